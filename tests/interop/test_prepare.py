"""prepare with an S3 server, Delta tables, pandas and other readers."""

from concurrent.futures import ThreadPoolExecutor

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.fs
import pyarrow.parquet as pq
import pytest
from deltalake import DeltaTable, write_deltalake

import gpuload as gl
from tests.interop.conftest import KEY, SECRET
from tests.preparing.conftest import ran, tiny_limits  # noqa: F401
from tests.preparing.support import table_of
from tests.support import flat, ids, refused, write_shards


@pytest.fixture
def source(tmp_path, tiny_limits):  # noqa: F811
    return write_shards(tmp_path / "in", [300] * 3)


@pytest.fixture
def expected(source, tmp_path):
    return table_of(gl.prepare(source, tmp_path / "expected", shuffle=True))["id"].to_pylist()


def test_from_s3_to_s3_with_an_outage_on_the_way(s3, source, expected, ran):  # noqa: F811
    s3.fs.put(str(source), f"{s3.bucket}/in", recursive=True)
    urls = f"s3://{s3.bucket}/in", f"s3://{s3.bucket}/out"
    s3.fault = lambda request: 403 if request["PATH_INFO"].endswith(".staged") else None
    ran.clear()
    with refused(PermissionError, "Cannot write") as caught:
        gl.prepare(*urls, shuffle=True, storage_options=s3.options)
    assert SECRET not in str(caught.value)
    s3.fault = None
    with refused(ValueError, "unfinished output"):
        gl.Dataset(urls[1], storage_options=s3.options)

    prepared = gl.prepare(*urls, shuffle=True, storage_options=s3.options)
    assert flat(ids(gl.Loader(prepared, 500))) == expected
    assert len(set(ran)) == len(ran)
    s3.fs.invalidate_cache()
    stored = [f"s3://{path}" for path in s3.fs.find(f"{s3.bucket}/out")]
    assert stored == [f"{urls[1]}/_gpuload_prepared.json", *prepared.files]
    s3.requests.clear()
    gl.prepare(*urls, shuffle=True, storage_options=s3.options)
    assert {method for method, _ in s3.requests} == {"GET", "HEAD"}
    with refused(ValueError, "lies inside the source"):
        gl.prepare(urls[0], f"{urls[0]}/out", storage_options=s3.options)


def test_callers_that_start_together_on_s3_do_the_work_once(s3, source, expected, ran):  # noqa: F811
    def call(_):
        prepared = gl.prepare(source, f"s3://{s3.bucket}/out", shuffle=True, storage_options=s3.options)
        return flat(ids(gl.Loader(prepared, 500)))

    ran.clear()
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(call, range(3))) == [expected] * 3
    assert len(set(ran)) == len(ran)


def test_pyarrows_s3_file_system_serves_too(s3, source, expected):
    filesystem = pa.fs.S3FileSystem(access_key=KEY, secret_key=SECRET, endpoint_override=s3.url, region="us-east-1")
    prepared = gl.prepare(gl.Dataset(source), f"{s3.bucket}/out", shuffle=True, filesystem=filesystem)
    assert flat(ids(gl.Loader(prepared, 500))) == expected


def test_a_missing_bucket_is_not_created(s3, source):
    with refused(OSError, "no such bucket"):
        gl.prepare(source, f"s3://{s3.bucket}-not/out", storage_options=s3.options)


def test_a_delta_table_gives_its_live_rows_and_a_new_version_is_a_different_call(tmp_path):
    write_deltalake(tmp_path / "in", pa.table({"id": range(100), "day": [1, 2] * 50}), partition_by=["day"])
    DeltaTable(tmp_path / "in").delete("id >= 4")
    prepared = gl.prepare(tmp_path / "in", tmp_path / "out", sort_by="id")
    assert table_of(prepared).to_pydict() == {"id": [0, 1, 2, 3], "day": [1, 2, 1, 2]}
    DeltaTable(tmp_path / "in").delete("id = 0")
    with refused(ValueError, "a different call"):
        gl.prepare(tmp_path / "in", tmp_path / "out", sort_by="id")
    assert len(gl.prepare(gl.Dataset(tmp_path / "in", version=1), tmp_path / "out", sort_by="id")) == 4


def test_pandas_gets_its_frame_back(tmp_path, tiny_limits):  # noqa: F811
    columns = {
        "count": pd.array([2**60 + 1, None] * 200, "Int64"),
        "size": pd.Categorical(["L", "S"] * 200, ["S", "M", "L"], ordered=True),
        "time": pd.date_range("2026-01-01", periods=400, freq="ns", tz="Europe/Paris"),
    }
    frame = pd.DataFrame(columns, pd.Index(np.arange(400) * 3, name="key"))
    frame.to_parquet(source := tmp_path / "a.parquet", row_group_size=50)
    prepared = gl.prepare(source, tmp_path / "out", shuffle=True)
    assert pq.read_schema(prepared.files[-1]).equals(pq.read_schema(source), check_metadata=True)
    pd.testing.assert_frame_equal(pd.read_parquet(tmp_path / "out").sort_index(), frame)


def test_a_column_that_is_left_in_pandas_index_is_not_lost(tmp_path):
    pq.write_table(pa.table({"id": [1, 2], "x": [3, 4]}), source := tmp_path / "a.parquet")
    with pytest.raises(gl.Error, match=r"left 'id' in its frame's index.*reset_index"):
        gl.prepare(source, tmp_path / "out", transform=gl.Transform(lambda df: df.set_index("id"), format="pandas"))
    kept = gl.Transform(lambda df: df.set_index("id", drop=False), format="pandas")
    assert gl.prepare(source, tmp_path / "out", transform=kept).schema.names == ["id", "x"]


def test_a_pandas_transform_may_drop_and_add_rows(tmp_path):
    pq.write_table(pa.table({"id": [0, 1, 2], "text": ["a b", None, "c"]}), tmp_path / "a.parquet")
    words = gl.Transform(lambda df: df.dropna().assign(text=df["text"].str.split()).explode("text"), format="pandas")
    prepared = gl.prepare(tmp_path / "a.parquet", tmp_path / "out", transform=words)
    assert table_of(prepared).to_pydict() == {"id": [0, 0, 2], "text": ["a", "b", "c"]}


def test_other_readers_fail_on_an_unfinished_output_and_read_a_complete_one(source, expected, tmp_path, ran):  # noqa: F811
    pattern = str(tmp_path / "out/*.parquet")
    readers = [
        lambda: pd.read_parquet(tmp_path / "out")["id"].tolist(),
        lambda: pl.read_parquet(pattern)["id"].to_list(),
        lambda: flat(duckdb.execute("select id from read_parquet(?)", [pattern]).fetchall()),
    ]
    ran.before = lambda name: 1 / (not name.startswith("write"))
    with pytest.raises(ZeroDivisionError):
        gl.prepare(source, tmp_path / "out", shuffle=True)
    for read in readers:
        with pytest.raises(Exception, match=r"(?i)magic bytes|PAR1"):
            read()
    ran.before = None
    gl.prepare(source, tmp_path / "out", shuffle=True)
    assert [read() for read in readers] == [expected] * 3


def test_pandas_reads_the_types_that_a_transform_gave(tmp_path):
    counts, times = pd.array([1, 2], "Int64"), pd.date_range("2020", periods=2, tz="Europe/Paris")
    frame = pd.DataFrame({"share": counts, "kept": counts, "month": pd.period_range("2020", periods=2), "time": times})
    frame.to_parquet(tmp_path / "in.parquet")

    def retype(table):
        return {"share": [0.5, 0.5], "month": [1, 1], "time": table["time"].cast("timestamp[us]")}

    gl.prepare(tmp_path / "in.parquet", tmp_path / "out", transform=gl.Transform(retype, passthrough=True))
    dtypes = pd.read_parquet(tmp_path / "out").dtypes
    assert list(map(str, dtypes)) == ["float64", "Int64", "int64", "datetime64[us]"]


def test_a_target_inside_the_source_is_refused_however_the_bucket_is_spelled(s3, tmp_path):
    pq.write_table(pa.table({"id": [1]}), tmp_path / "a.parquet")
    s3.fs.put_file(str(tmp_path / "a.parquet"), f"{s3.bucket}/in/a.parquet")
    options = {"endpoint_url": s3.url, "key": KEY, "secret": SECRET}
    for source in f"s3a://{s3.bucket}/in", gl.Dataset(f"{s3.bucket}/in", filesystem=s3.fs):
        with refused(ValueError, "lies inside the source"):
            gl.prepare(source, f"s3://{s3.bucket}/in/out", storage_options=options)
