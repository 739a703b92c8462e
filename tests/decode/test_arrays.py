"""ArrayReader gives pyarrow's arrays, whichever decoder reads them."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import gpuload as gl
from gpuload.decode import arrays
from gpuload.selftest import every_kind
from tests.support import refused, write_at


@pytest.fixture(autouse=True)
def by_pages(monkeypatch):
    """The types of the arrays that the page decoder has made."""
    types, real = set(), arrays._as_array
    monkeypatch.setattr(arrays, "_LEAST_ROWS", 1)
    monkeypatch.setattr(arrays, "_as_array", lambda *args: types.add(str(args[1])) or real(*args))
    return types


def read_all(data):
    names = data.schema.names
    reader = arrays.ArrayReader(data._index.view, names, cores=1)
    return pa.concat_tables(pa.table(reader.read(shard)).select(names) for shard in data._index.shards())


@pytest.mark.parametrize("filters", [None, [("x_0", ">", -1.5)], [("x_0", ">", 0.5)]])
def test_every_type_with_and_without_nulls(tmp_path, by_pages, filters):
    ours = read_all(gl.Dataset(every_kind.write(tmp_path, rows=900), filters=filters))
    theirs = pq.read_table(tmp_path, filters=filters)
    assert [name for name in theirs.column_names if not ours[name].equals(theirs[name])] == []
    assert by_pages == {"double", *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))}


def test_an_array_outlives_the_decoder_s_scratch_space(tmp_path, by_pages):
    values = pa.array(np.arange(200_000), mask=np.arange(200_000) % 7 == 0)
    write_at(tmp_path / "a.parquet", {"x": values, "keep": np.arange(200_000) % 2}, 50_000)
    assert read_all(gl.Dataset(tmp_path, filters=[("keep", "=", 0)]))["x"].to_pylist() == values.to_pylist()[::2]
    assert by_pages


def test_a_damaged_page_is_an_error_that_names_the_file(tmp_path):
    path = write_at(tmp_path / "a.parquet", {"x": np.arange(20_000)}, write_page_checksum=True)
    contents = bytearray(path.read_bytes())
    contents[5000] ^= 1
    path.write_bytes(contents)
    with refused(ValueError, "row group 0 of .*a.parquet"):
        read_all(gl.Dataset(path))
