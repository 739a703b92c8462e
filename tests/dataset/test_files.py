import os
import re
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import gpuload as gl
from tests.support import ROOT, flat, ids, refused, write, write_shards

PUBLIC = ROOT.parent / "shared/data/parquet-testing"


def rows(source):
    return flat(ids(gl.Loader(source, 5)))


def test_a_folder_as_writers_leave_it_gives_every_row_once(tmp_path):
    write_shards(tmp_path, [7, 1, 12, 3], [], [0], [4], [2])
    (tmp_path / "sub").mkdir()
    (tmp_path / "part-3.parquet").rename(tmp_path / "sub/000000_0")
    (tmp_path / "part-4.parquet").rename(tmp_path / "sub/z.PARQUET")
    pq.write_table(pa.table({"id": pa.array([], pa.null())}), tmp_path / "empty.parquet")
    write_shards(tmp_path / "_temporary", [5])
    shutil.copy(tmp_path / "part-0.parquet", tmp_path / ".part-0.parquet.crc")
    (tmp_path / "_SUCCESS").touch()
    (tmp_path / "README.md").write_text("data")
    (tmp_path / "sub/loop").symlink_to(tmp_path)
    assert rows(tmp_path) == list(range(29))


def test_files_folders_globs_and_lists_name_the_same_data(tmp_path, monkeypatch):
    folder = write_shards(tmp_path / "da[t]a", *[[2]] * 12)
    write_shards(folder / "_temporary", [5])
    files = [folder / f"part-{n}.parquet" for n in range(12)]
    monkeypatch.chdir(tmp_path)
    for source in (
        folder,
        f"file://{folder}",
        "da[t]a/",
        "*/*.parquet",
        "**",
        files,
        map(str, files[::-1]),
        ["*/part-?.*", "*/*-1?.*"],
    ):
        data = gl.Dataset(source)
        assert data.files == list(map(str, files))
    monkeypatch.chdir("/")
    assert rows(data) == list(range(24))
    assert rows(files[1]) == [2, 3]


def test_what_a_dataset_tells(tmp_path):
    pq.write_table(pa.table({"id": [1, 2]}, metadata={"by": "us"}), tmp_path / "a.parquet")
    data = gl.Dataset(tmp_path)
    assert (len(data), data.schema.names, data.metadata) == (2, ["id"], {b"by": b"us"})
    assert repr(data) == "<Dataset: 2 rows, 1 columns, 1 files, 1 shards>"


def test_columns_may_come_in_another_order(tmp_path):
    pq.write_table(pa.table({"id": [0], "x": [10]}), tmp_path / "a.parquet")
    pq.write_table(pa.table({"x": [11], "id": [1]}), tmp_path / "b.parquet")
    assert [batch["x"].tolist() for batch in gl.Loader(tmp_path, 2)] == [[10, 11]]


@pytest.mark.parametrize("other", [{"id": [1], "x": ["a"]}, {"id": [1]}])
def test_files_that_disagree_are_both_named(tmp_path, other):
    pq.write_table(pa.table({"id": [0], "x": [0]}), tmp_path / "a.parquet")
    pq.write_table(pa.table(other), tmp_path / "b.parquet")
    with refused(ValueError, r"Column 'x' is 'int64' in .*a\.parquet.* in .*b\.parquet"):
        gl.Dataset(tmp_path)


def test_sources_that_name_no_data(tmp_path):
    write_shards(tmp_path / "train", [1])
    (tmp_path / "empty").mkdir()
    for source, builtin, message in [
        (tmp_path / "trian", FileNotFoundError, "no file or folder .*trian.* Did you mean 'train'"),
        (tmp_path / "empty", FileNotFoundError, "no Parquet file in .*empty"),
        (tmp_path / "*.pq", FileNotFoundError, r"no Parquet file in .*\*\.pq"),
        ([], FileNotFoundError, "empty list"),
        ("", FileNotFoundError, "empty string"),
        (None, TypeError, "got NoneType"),
        (
            "s3://key:secret@bucket/x",
            ValueError,
            "^Only local files can be read, not 's3://' URLs. Copy or mount the data.$",
        ),
        ([tmp_path, tmp_path / "train"], ValueError, "part-0.parquet' twice"),
    ]:
        with refused(builtin, message):
            gl.Dataset(source)
    with refused(ValueError, "no rows in"):
        gl.Loader(write_shards(tmp_path / "none", [0]), 1)


def test_a_delta_table_is_not_read_as_a_folder(tmp_path):
    (write_shards(tmp_path, [1]) / "_delta_log").mkdir()
    with refused(ValueError, "is a Delta table"):
        gl.Dataset(tmp_path)


def test_partition_keys_do_not_vanish_in_silence(tmp_path):
    for day in (1, 2):
        write_shards(tmp_path / f"day={day}", [1])
    with pytest.warns(gl.LoaderWarning, match="will lack 'day'"):
        gl.Dataset(tmp_path)


@pytest.mark.parametrize("damage", [lambda b: b[:-20], lambda b: b"", lambda b: b"id,x\n1,2\n3,4\n5,6\n"])
def test_a_truncated_or_foreign_file_is_named(tmp_path, damage):
    path = write_shards(tmp_path, [5], [5]) / "part-1.parquet"
    path.write_bytes(damage(path.read_bytes()))
    for source in (tmp_path, path):
        with refused(ValueError, re.escape(f"'{path}': it is cut short, damaged or not Parquet")):
            gl.Dataset(source)


def test_a_damaged_page_is_named_and_what_came_before_is_delivered(tmp_path):
    path = write(tmp_path, {"x": np.arange(4000)}, 1000, write_page_checksum=True, compression=None)
    contents = bytearray(path.read_bytes())
    contents[pq.read_metadata(path).row_group(2).column(0).data_page_offset + 500] ^= 1
    path.write_bytes(contents)
    batches = iter(gl.Loader(path, 1000, shuffle_window=1000))
    assert flat(ids(batches, 2)) == list(range(2000))
    for _ in range(2):  # it is never skipped
        with refused(ValueError, "row group 2 of .*data.parquet"):
            next(batches)


@pytest.mark.parametrize(
    ("change", "message"), [(lambda p: os.utime(p, (1, 1)), "changed after"), (os.remove, "No such file")]
)
def test_a_file_that_changes_under_a_loader_is_an_error(tmp_path, change, message):
    batches = iter(gl.Loader(write_shards(tmp_path, [10] * 20, [10]), 10, shuffle_window=10))
    next(batches)
    change(tmp_path / "part-1.parquet")
    with refused(OSError, f"part-1.parquet.*{message}"):
        list(batches)


@pytest.mark.skipif(not PUBLIC.exists(), reason="apache/parquet-testing is not beside the checkout")
@pytest.mark.parametrize("path", sorted(PUBLIC.glob("*.parquet")), ids=lambda path: path.stem)
def test_other_writers_files_give_every_row_and_column_or_a_clear_error(path):
    try:
        table = pq.ParquetFile(path, page_checksum_verification=True).read()
    except (pa.ArrowException, OSError):
        with refused(ValueError, path.name):
            list(gl.Loader(path, 1000, fill=0))
        return
    if not len(table):
        assert not len(gl.Dataset(path))
        return
    (batch,) = gl.Loader(path, len(table), fill=0, device="cpu")
    assert list(batch) == table.schema.names
    for name, column in zip(table.schema.names, table.columns, strict=True):
        if pa.types.is_integer(column.type) or column.type in (pa.float32(), pa.float64()):
            np.testing.assert_array_equal(batch[name].numpy(), column.fill_null(0).to_numpy())
        elif column.type in (pa.string(), pa.binary()):
            assert batch[name] == column.to_pylist()
