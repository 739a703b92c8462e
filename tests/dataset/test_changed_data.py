"""States, indexes and caches know a file by its content: a copy is the same file, and a rewrite is not."""

import json
import os
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import gpuload as gl
from tests.bucket import Bucket
from tests.support import ROOT, flat, ids, refused, write_at, write_shards

ROWS = 20_000


def write_in_order(path, seed, last, **options):
    """The same rows in an order of their own. Size, footer and modification time are the same for every seed."""
    rng = np.random.default_rng(0)
    table = pa.table({"id": rng.integers(0, 2**62, ROWS), "x": rng.random(ROWS)})
    table = table.take(np.random.default_rng(seed).permutation(ROWS))
    write_at(path, table if last is None else table.append_column("last", [last]), compression=None, **options)
    os.utime(path, (1, 1))
    contents = path.read_bytes()
    return len(contents), contents[-8 - int.from_bytes(contents[-8:-4], "little") :]


@pytest.fixture(
    params=[(True, None), (False, None), (True, ["web"] * ROWS), (False, range(ROWS))],
    ids=["dictionary", "plain", "constant last", "row number last"],
)
def rewrite(request, tmp_path):
    path, options = tmp_path / "data/a.parquet", {"use_dictionary": request.param[0], "last": request.param[1]}
    first = write_in_order(path, 1, **options)

    def rewrite():
        assert write_in_order(path, 2, **options) == first

    return rewrite


def test_a_state_fits_a_copy_and_not_a_rewrite(tmp_path, rewrite):
    loader = gl.Loader(tmp_path / "data", 5000, shuffle=True)
    batches = iter(loader)
    ids(batches, 2)
    state, rest = loader.state_dict(), ids(batches)
    shutil.copytree(tmp_path / "data", tmp_path / "copy", copy_function=shutil.copy)
    for copy in tmp_path / "copy", gl.Dataset("copy", filesystem=Bucket(tmp_path)):
        resumed = gl.Loader(copy, 5000)
        resumed.load_state_dict(state)
        assert ids(resumed) == rest
    rewrite()
    with refused(ValueError, "same names and sizes, but other contents"):
        gl.Loader(tmp_path / "data", 5000).load_state_dict(state)


def test_an_index_fits_a_copy_and_not_a_rewrite(tmp_path, rewrite):
    def epoch():
        return ids(gl.Loader(gl.Dataset(tmp_path / "data", index=tmp_path / "index"), ROWS))

    first = epoch()
    os.utime(tmp_path / "data/a.parquet", (9, 9))
    assert epoch() == first
    rewrite()
    with refused(OSError, "a.parquet' changed after it was listed"):
        epoch()


def test_a_cache_gives_a_rewritten_file_s_rows(tmp_path, rewrite):
    first = ids(gl.Loader(tmp_path / "data", ROWS, cache=tmp_path / "cache"))
    rewrite()
    assert (
        first
        != ids(gl.Loader(tmp_path / "data", ROWS, cache=tmp_path / "cache"))
        == ids(gl.Loader(tmp_path / "data", ROWS))
    )


@pytest.mark.parametrize(
    "source",
    [
        gl.Dataset,
        lambda path: gl.Packed(path, "t", 2),
        lambda path: gl.Windows(path, 2),
        lambda path: gl.Mix({"a": (path, 1)}),
    ],
    ids=["rows", "packed", "windows", "mix"],
)
def test_training_s_state_does_not_load_into_a_validation_set_of_the_same_shape(tmp_path, source):
    train, val = (write_at(tmp_path / name / "0.parquet", {"t": [[1], [n], [9]]}) for n, name in [(4, "a"), (5, "b")])
    with refused(ValueError, "other contents"):
        gl.Loader(source(val), 1).load_state_dict(gl.Loader(source(train), 1).state_dict())


@pytest.mark.parametrize("what", ["last row group", "total"])
def test_a_footer_whose_row_counts_disagree_is_an_error(tmp_path, what):
    path = write_shards(tmp_path, [100] * 3) / "part-0.parquet"
    contents = path.read_bytes()
    old, new = (b"\x16\xc8\x01", b"\x16\xc8\x00") if what == "last row group" else (b"\x16\xd8\x04", b"\x16\xd8\x05")
    at = contents.rindex(old)
    path.write_bytes(contents[:at] + new + contents[at + 3 :])
    metadata = pq.read_metadata(path)
    assert (metadata.num_rows, metadata.row_group(2).num_rows) in [(300, 36), (364, 100)]
    with refused(ValueError, "part-0.parquet.*The footer counts"):
        gl.Dataset(path)


def test_an_index_without_contents_gets_them_once(tmp_path):
    bucket, index = Bucket(ROOT / "tests/frozen"), shutil.copy(ROOT / "tests/frozen/index-v1", tmp_path)
    state = gl.Loader(ROOT / "tests/frozen/data", 8).state_dict()
    for footers in 2, 0:
        bucket.reads.clear()
        indexed = gl.Loader(gl.Dataset("data", filesystem=bucket, index=index), 8).state_dict()
        assert json.loads(indexed["extra"]) == json.loads(state["extra"]) | {"index": index}
        assert indexed | {"extra": None} == state | {"extra": None}
        assert (len(bucket.reads), bucket.listings) == (footers, [])


def test_a_frozen_state_and_index_with_contents_open(tmp_path):
    frozen, bucket = ROOT / "tests/frozen", Bucket(ROOT / "tests/frozen")
    saved = json.loads((frozen / "contents-v1.json").read_text())
    indexed = gl.Dataset(
        "probed", filesystem=bucket, exclude="*.bak", index=shutil.copy(frozen / "index-contents-v1", tmp_path)
    )
    cache = shutil.copytree(frozen / "cache-contents-v1", tmp_path / "cache")
    for data in indexed, gl.Dataset(frozen / "probed"):
        loader = gl.Loader(data, 1500, columns=["id"], cache=cache)
        loader.load_state_dict(saved["state"])
        assert flat(ids(loader))[::100] == saved["every hundredth"]
        assert bucket.reads == []
