import os
import re
import shutil
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import gpuload as gl
from tests.bucket import Bucket
from tests.support import flat, ids, refused, write, write_at, write_shards


def rows(source):
    return flat(ids(gl.Loader(source, 5)))


@pytest.mark.parametrize("remote", [False, True], ids=["local", "remote"])
def test_a_folder_as_writers_leave_it_gives_every_row_once(tmp_path, remote):
    write_shards(tmp_path, [7, 1, 12, 3], [], [0], [4], [2])
    (tmp_path / "sub").mkdir()
    (tmp_path / "part-3.parquet").rename(tmp_path / "sub/000000_0")
    (tmp_path / "part-4.parquet").rename(tmp_path / "sub/z.PARQUET")
    pq.write_table(pa.table({"id": pa.array([], pa.null())}), tmp_path / "empty.parquet")
    write_shards(tmp_path / "_temporary", [5])
    shutil.copy(tmp_path / "part-0.parquet", tmp_path / ".part-0.parquet.crc")
    (tmp_path / "_SUCCESS").touch()
    (tmp_path / "README.md").write_text("data")
    shutil.copy(tmp_path / "part-0.parquet", tmp_path / "part-0.parquet.inprogress")
    (tmp_path / "sub_$folder$").touch()
    (tmp_path / "LICENSE").write_text("not Parquet")
    if not remote:
        (tmp_path / "sub/loop").symlink_to(tmp_path)
    source = gl.Dataset(tmp_path.name, filesystem=Bucket(tmp_path.parent)) if remote else tmp_path
    assert rows(source) == list(range(29))


@pytest.mark.parametrize("pattern", ["", "*/*.parquet", "**/*.parquet", "*/part-0.parquet"])
def test_a_folder_that_cannot_be_searched_is_not_passed_over_in_silence(tmp_path, monkeypatch, pattern):
    write_shards(tmp_path / "a", [2])
    (tmp_path / "b").symlink_to(tmp_path / "unmounted")
    with refused(OSError, "/b': it is a link to nothing.*exclude="):
        gl.Dataset(tmp_path / pattern)
    assert rows(gl.Dataset(tmp_path / pattern, exclude="b")) == [0, 1]

    def shut(real):  # by a stand-in, since root may read anything
        def search(path):
            if os.path.basename(path.rstrip("/")) == "b":
                raise PermissionError(13, "Permission denied")
            return real(path)

        return search

    (tmp_path / "b").unlink()
    write_shards(tmp_path / "b", [2])
    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", shut(os.scandir))
        patch.setattr(os, "listdir", shut(os.listdir))
        with refused(OSError, "/b': Permission denied"):
            gl.Dataset(tmp_path / pattern)
        assert len(gl.Dataset(tmp_path / pattern, exclude="b/")) == 2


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


def test_only_what_the_user_typed_is_a_pattern(tmp_path, monkeypatch):
    write_shards(tmp_path / "run[1]", [2])
    write_shards(tmp_path / "run1", [5], [5])
    monkeypatch.chdir(tmp_path / "run[1]")
    monkeypatch.setenv("HOME", str(tmp_path / "run[1]"))
    for source in "*.parquet", "**/*.parquet", "~/*.parquet", tmp_path / "run[1]/part-?.parquet":
        assert gl.Dataset(source).files == [str(tmp_path / "run[1]/part-0.parquet")]
    with refused(FileNotFoundError, "no file or folder"):
        gl.Dataset("part-1.parquet")
    assert len(gl.Dataset("../run[0-9]/*.parquet")) == 10


def test_a_file_url_is_unquoted(tmp_path):
    folder = write_shards(tmp_path / "my sét [1]" / "at=03%3A04", [3])
    for url in folder.as_uri(), f"file://{folder}", f"file://localhost{folder}", f"{folder.as_uri()}/*.parquet":
        assert gl.Dataset(url).files == [str(folder / "part-0.parquet")]


def test_an_iceberg_table_says_what_it_needs(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "gpuload.storage.tables.iceberg", None)
    write_shards(tmp_path / "data", [2])
    (metadata := tmp_path / "metadata/v1.metadata.json").parent.mkdir()
    metadata.write_text("{}")
    for source in tmp_path, metadata:
        with refused(ValueError, "is an Iceberg table.*pip install 'pyiceberg"):
            gl.Dataset(source)


def test_what_a_dataset_tells(tmp_path):
    pq.write_table(pa.table({"id": [1, 2]}, metadata={"by": "us"}), tmp_path / "a.parquet")
    data = gl.Dataset(tmp_path)
    assert (len(data), data.schema.names, data.metadata) == (2, ["id"], {b"by": b"us"})
    assert repr(data) == "<Dataset: 2 rows, 1 columns, 1 files, 1 shards>"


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
        ("nosuch://key:secret@bucket/x", ValueError, "^fsspec knows no 'nosuch://' URLs"),
        ("zip://a::memory://b", ValueError, "chain of URLs"),
        ([tmp_path, tmp_path / "train"], ValueError, "part-0.parquet' twice"),
    ]:
        with refused(builtin, message):
            gl.Dataset(source)
    with refused(ValueError, "no rows in"):
        gl.Loader(write_shards(tmp_path / "none", [0]), 1)


@pytest.mark.parametrize("remote", [False, True], ids=["local", "remote"])
@pytest.mark.parametrize(
    ("kind", "mark"),
    [("a Delta", "_delta_log/0.json"), ("a Hudi", ".hoodie/x.properties"), ("an Iceberg", "metadata/v1.metadata.json")],
)
def test_a_table_is_never_read_as_a_plain_folder(tmp_path, kind, mark, remote):
    below = "data/day=1" if "Iceberg" in kind else "day=1"
    write_shards(tmp_path / "lake/table" / below, [2])
    (path := tmp_path / "lake/table" / mark).parent.mkdir()
    path.write_text("{}")
    lake, options = ("lake", {"filesystem": Bucket(tmp_path)}) if remote else (tmp_path / "lake", {})
    sources = ["", f"/table/{below}", f"/table/{below}/*.parquet", "/**/*.parquet", f"/table/{below.split('/')[0]}"]
    for source in sources + ["/table"] * ("Hudi" in kind):
        with refused(ValueError, f"lake/table' is {kind} table"):
            gl.Dataset(f"{lake}{source}", **options)
    assert len(gl.Dataset(f"{lake}/table/{below}/part-0.parquet", **options)) == 2


@pytest.mark.parametrize("remote", [False, True], ids=["local", "remote"])
@pytest.mark.parametrize(
    ("mark", "files", "source"),
    [
        ("v=1/_delta_log/0.json", "v=1", "v=1/*.parquet"),
        ("v=1/_delta_log/0.json", "v=1/k=2", "v=1/k=2"),
        ("t/_delta_log/0.json", "t/Ab", "t/*/*.parquet"),
        ("t/metadata/1.metadata.json", "t/data/01/10", "t/data/**/*.parquet"),
        ("t/metadata/1.metadata.json", "t/data/01/10", "t/data/01"),
    ],
)
def test_nor_is_one_with_another_layout_but_its_neighbours_are(tmp_path, remote, mark, files, source):
    for folder in files, "plain":
        write_shards(tmp_path / "lake" / folder, [2])
    write_at(tmp_path / "lake" / mark, {"any": [0]})
    lake, options = ("lake", {"filesystem": Bucket(tmp_path)}) if remote else (tmp_path / "lake", {})
    with refused(ValueError, "table, whose files include deleted rows"):
        gl.Dataset(f"{lake}/{source}", **options)
    assert len(gl.Dataset(f"{lake}/p*/*.parquet", **options)) == 2


def test_a_delta_table_says_what_it_needs(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "deltalake", None)
    (write_shards(tmp_path, [1]) / "_delta_log").mkdir()
    with refused(ValueError, "is a Delta table.*pip install deltalake"):
        gl.Dataset(tmp_path)
    with refused(ValueError, "version=3 picks a version of a Delta or Iceberg table"):
        gl.Dataset(tmp_path / "part-0.parquet", version=3)


@pytest.mark.parametrize("damage", [lambda b: b[:-20], lambda b: b[:1], lambda b: b"id,x\n1,2\n3,4\n5,6\n"])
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
