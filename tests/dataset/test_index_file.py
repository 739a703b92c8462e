import gzip
import json
import os
import shutil
import subprocess

import pyarrow as pa
import pytest

import gpuload as gl
from gpuload.storage.local import LocalStore
from tests.bucket import Bucket
from tests.parquet.test_spark_vectors import VECTOR
from tests.support import ROOT, flat, ids, python, refused, write_at, write_shards
from tests.values import delivered

FILTERS = [("id", ">", 12)]


def everything(data):
    parts = [data, data.filter([("id", "<", 90)]), *data.split("id", [0.5, 0.5])]
    loaders = [gl.Loader(own, 5, shuffle=True) for own in parts]
    return [(own.schema, own.files, loader.state_dict()) for own, loader in zip(parts, loaders, strict=True)], loaders


@pytest.mark.parametrize("index", ["local", "remote"])
def test_with_an_index_nothing_is_listed_or_counted_again(tmp_path, index):
    write_shards(tmp_path / "data/k=1", [10, 20], [30, 40])
    bucket, index = Bucket(tmp_path), tmp_path / "a/b.index" if index == "local" else "bucket://data/_index"
    facts, loaders = everything(gl.Dataset("data", filesystem=bucket, filters=FILTERS, index=index))
    write_shards(tmp_path / "data/k=0", [5])
    bucket = Bucket(tmp_path)
    again, resumed = everything(gl.Dataset("data", filesystem=bucket, filters=FILTERS, index=index))
    assert (again, bucket.listings, {path for path, *_ in bucket.reads} - {"data/_index"}) == (facts, [], set())
    assert list(map(ids, resumed)) == list(map(ids, loaders))
    assert len(gl.Dataset("data", filesystem=bucket, index=index)) == 100  # other filters, and the same files


@pytest.mark.slow
def test_ranks_that_race_agree_and_leave_one_whole_file(tmp_path):
    script = """
        import pathlib, sys, time, gpuload, gpuload.dataset.catalog as catalog
        folder, rank, real = pathlib.Path(sys.argv[1]), int(sys.argv[2]), catalog.list_files
        def list_files(*args):  # each sees other files, and all have listed before any writes
            listing = real(*args)
            (folder / f"_listed{rank}").touch()
            while len(list(folder.glob("_listed*"))) < 3:
                time.sleep(0.001)
            return listing._replace(files=listing.files[: rank + 1])
        catalog.list_files = list_files
        print(len(gpuload.Dataset(folder, index=folder / "_index/file")))
    """
    write_shards(tmp_path, [1], [2], [4])
    racers = [subprocess.Popen(python(script, tmp_path, rank), stdout=subprocess.PIPE) for rank in range(3)]
    counts = {int(racer.communicate()[0]) for racer in racers}
    assert counts == {len(gl.Dataset(tmp_path, index=tmp_path / "_index/file"))}
    assert os.listdir(tmp_path / "_index") == ["file"]


def test_a_file_that_changed_since_is_an_error(tmp_path):
    gl.Dataset(write_shards(tmp_path, [5], [5]), index=tmp_path / "_index")
    write_shards(tmp_path, [2, 3])
    with refused(OSError, "part-0.parquet' changed after it was listed.*delete its index"):
        list(gl.Loader(gl.Dataset(tmp_path, index=tmp_path / "_index"), 5))


def test_a_file_that_is_not_this_source_s_index_is_refused_and_kept(tmp_path, data):
    index = tmp_path / "index"
    gl.Dataset(data, index=index)
    good = index.read_bytes()
    newer = gzip.compress(json.dumps(json.loads(gzip.decompress(good)) | {"version": 3}).encode())
    for contents, source, message in [
        (good, data / "part-0.parquet", "was made for another source"),
        (newer, data, "format version 3.*Upgrade gpuload"),
        *(
            (own, data, "is damaged, or is not an index")
            for own in (good[:-9], good[:99] + bytes([good[99] ^ 0xFF]) + good[100:], b"", b"notes")
        ),
    ]:
        index.write_bytes(contents)
        with refused(ValueError, message):
            gl.Dataset(source, index=index)
        assert index.read_bytes() == contents
    with refused(ValueError, "is a folder"):
        gl.Dataset(data, index=tmp_path)
    with refused(OSError, "Cannot write"):
        gl.Dataset(data, index=index / "below")


def test_an_index_that_cannot_be_written_to_still_serves(tmp_path, data, monkeypatch):
    gl.Dataset(data, index=tmp_path / "index")
    real = LocalStore.publish
    monkeypatch.setattr(LocalStore, "publish", lambda self, path, *args: real(self, f"{path}/below", *args))
    with pytest.warns(gl.LoaderWarning, match="does not get these counts"):
        assert len(gl.Dataset(data, index=tmp_path / "index", filters=FILTERS)) == 90


def test_vectors_nulls_and_partitions_are_remembered(tmp_path):
    vector = {"type": 1, "size": None, "indices": None, "values": [1.0, 2.0]}
    write_at(tmp_path / "k=a/0.parquet", {"v": pa.array([vector], VECTOR), "n": pa.array([None], "int8")})
    for _ in range(2):
        data = gl.Dataset(tmp_path, index=tmp_path / "_index")
        assert delivered(data) == {"v": [["1.0", "2.0"]], "n": [1], "k": ["a"]}
        with refused(ValueError, "'n' has nulls"):
            gl.Loader(data, 1)


def test_an_index_of_format_1_opens(tmp_path):
    bucket, index = Bucket(ROOT / "tests/frozen"), shutil.copy(ROOT / "tests/frozen/index-v1", tmp_path)
    data = gl.Dataset("data", filesystem=bucket, index=index)
    train, _ = data.split("id", [0.75, 0.25], seed=3)
    assert (bucket.reads, bucket.listings) == ([], [])
    frozen = json.loads((ROOT / "tests/frozen/selected-v1.json").read_text())
    for own in train, gl.Dataset(ROOT / "tests/frozen/data").split("id", [0.75, 0.25], seed=3)[0]:
        loader = gl.Loader(own, 8, columns=["id"])
        loader.load_state_dict(frozen["state"])
        assert flat(ids(loader)) == frozen["ids"]


def test_an_index_of_format_2_opens_with_its_column_mapping(tmp_path):
    """It is of an Iceberg table with renamed columns and deleted rows, which then needs no pyiceberg."""
    bucket, index = Bucket(ROOT / "tests/frozen"), shutil.copy(ROOT / "tests/frozen/index-iceberg-v2", tmp_path)
    data, live = gl.Dataset("iceberg", filesystem=bucket, index=index), [1, 2, 3, 5, 6, 8, 9, 10]
    assert (bucket.reads, bucket.listings) == ([], [])
    assert delivered(data) == {
        "id": live,
        "c": [10 + i for i in live],
        "date": [19723] * 4 + [19724] * 4,
        "e": [None] * 8,
    }
    frozen = json.loads((ROOT / "tests/frozen/iceberg-state-v1.json").read_text())
    loader = gl.Loader(data.filter([("date", "==", "2024-01-02")]), 1, columns=["id"], shuffle=True)
    loader.load_state_dict(frozen["state"])
    assert flat(ids(loader)) == frozen["ids"]


def test_an_index_of_format_1_opens_with_given_types_and_a_filter(tmp_path):
    bucket, index = Bucket(ROOT / "tests/frozen"), shutil.copy(ROOT / "tests/frozen/index-keys-v1", tmp_path)
    data = gl.Dataset("kinds", filesystem=bucket, index=index, partition_types={"day": "string"})
    assert (bucket.reads, bucket.listings) == ([], [])
    chosen = data.filter([("day", "==", "7"), ("id", ">", 1)])
    assert delivered(chosen, columns=["id", "day"]) == {"id": [2, 3, 4], "day": ["7"] * 3}
