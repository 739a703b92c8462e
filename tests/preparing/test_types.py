"""Types, nulls and metadata come through exactly, in files that load well."""

import decimal
import uuid

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import gpuload as gl
from tests.preparing.support import row_groups, table_of
from tests.support import needs_new_pyarrow, refused, write, write_at

ROWS = 300


def every_type():
    def column(arrow_type, make):
        return pa.array([None if row % 7 == 3 else make(row) for row in range(ROWS)], arrow_type)

    word = "w{}".format
    tensors = pa.FixedShapeTensorArray.from_numpy_ndarray(np.arange(ROWS * 6, dtype=np.float32).reshape(ROWS, 2, 3))
    category = pa.dictionary(pa.int32(), pa.string())
    columns = {
        "int64": column(pa.int64(), lambda row: 2**62 + row),
        "uint64": column(pa.uint64(), lambda row: 2**64 - 1 - row),
        "int8": column(pa.int8(), lambda row: row % 100),
        "half": pa.array(np.arange(ROWS, dtype=np.float16)),
        "bool": column(pa.bool_(), lambda row: row % 3 == 0),
        "decimal": column(pa.decimal128(30, 5), lambda row: decimal.Decimal(row) / 8),
        "nanoseconds": column(pa.timestamp("ns", "Asia/Tokyo"), lambda row: 10**18 + row),
        "milliseconds": column(pa.timestamp("ms"), int),
        "duration": column(pa.duration("ns"), int),
        "time": column(pa.time64("ns"), int),
        "date": column(pa.date32(), int),
        "null": pa.nulls(ROWS),
        "string": column(pa.large_string(), word),
        "bytes": column(pa.binary(), bytes),
        "uuid": column(pa.binary(16), lambda row: uuid.UUID(int=row).bytes).cast(pa.uuid()),
        "dictionary": column(category, lambda row: word(row % 9)),
        "dictionaries": column(pa.list_(category), lambda row: [word(row % 9), None]),
        "lists": column(pa.list_(pa.large_list(pa.int16())), lambda row: [[row] * (row % 3), None]),
        "names": pa.array([[word(row), None] for row in range(ROWS)], pa.list_(pa.string(), 2)),
        "struct": column(pa.struct({"a": category, "b": pa.list_(pa.string())}), lambda row: {"a": word(row % 2)}),
        "map": column(pa.map_(pa.string(), pa.float32()), lambda row: [(word(i), i) for i in range(row % 3)]),
        "tensor": tensors,
        "shuffle key": column(pa.int32(), int),
    }
    table = pa.table(columns, metadata={"origin": "a test"})
    return table.append_column(pa.field("id", pa.int64(), False, {"unit": "row"}), pa.array(range(ROWS)))


def comparable(table):
    """Equal dictionary columns may have different dictionaries."""
    has_dictionary = ["dictionary" in str(field.type) for field in table.schema]
    return [column.to_pylist() if has else column for column, has in zip(table.columns, has_dictionary, strict=True)]


@pytest.mark.parametrize("options", [{}, {"shuffle": True}, {"sort_by": ["dictionary", "decimal", "uuid"]}], ids=str)
def test_every_type_survives(tmp_path, monkeypatch, options):
    from gpuload.preparing import prepare, sizes

    limits = sizes.SizeLimits(task=30_000, least_task=10_000, row_group=5000, least_block=500, most_merged_runs=3)
    monkeypatch.setattr(prepare, "LIMITS", limits)
    pq.write_table(every_type(), source := tmp_path / "a.parquet", 40)
    stored, prepared = pq.read_table(source), gl.prepare(source, tmp_path / "out", **options)
    table = table_of(prepared)
    assert table.schema.equals(stored.schema, check_metadata=True)
    assert prepared.schema == gl.Dataset(source).schema
    assert sorted(table["id"].to_pylist()) == list(range(ROWS))
    assert comparable(table) == comparable(stored.take(table["id"]))


def test_columns_that_a_transform_passes_through_keep_their_types(tmp_path):
    pq.write_table(every_type(), source := tmp_path / "a.parquet", 40)
    double = gl.Transform(lambda table: {"double": table["id"].to_numpy() * 2}, reads=["id"], passthrough=True)
    stored, table = pq.read_table(source), table_of(gl.prepare(source, tmp_path / "out", transform=double))
    assert table["double"].to_pylist() == list(range(0, 2 * ROWS, 2))
    assert table.drop_columns("double").schema.equals(stored.schema, check_metadata=True)
    assert comparable(table.drop_columns("double")) == comparable(stored)


def test_floats_keep_their_bits(tmp_path):
    bits = np.array([0x8000000000000000, 0, 0x7FF8000000000001, 0x7FF8000000000002, 1] * 3, np.uint64)
    table = table_of(gl.prepare(write(tmp_path / "in", {"x": bits.view(np.float64)}), tmp_path / "out", sort_by="id"))
    assert table["x"].to_numpy().view(np.uint64).tolist() == bits.tolist()


def test_ordered_categories_keep_their_order_in_every_row_group(tmp_path, tiny_limits):
    sizes = pa.DictionaryArray.from_arrays(pa.array([2, None, 0] * 300, pa.int8()), ["S", "M", "L"], ordered=True)
    source = write(tmp_path / "in", {"size": sizes}, 100)
    groups = list(row_groups(gl.prepare(source, tmp_path / "out", shuffle=True)))
    assert len(groups) > 3
    for group in groups:
        assert group.schema == pq.read_schema(source)
        assert group["size"].chunk(0).dictionary.to_pylist() == ["S", "M", "L"]
        assert group["size"].to_pylist() == sizes.take(group["id"]).to_pylist()


@needs_new_pyarrow
def test_dictionary_indices_grow_when_the_files_categories_together_need_it(tmp_path):
    for file in range(3):
        words = pa.array([f"{file}-{i}" for i in range(100)]).cast(pa.dictionary(pa.int8(), pa.string()))
        write_at(tmp_path / f"in/{file}.parquet", {"word": words})
    with pytest.warns(gl.LoaderWarning, match="'word' has 300 distinct values"):
        table = table_of(gl.prepare(tmp_path / "in", tmp_path / "out", shuffle=True))
    assert table.schema.field("word").type == pa.dictionary(pa.int32(), pa.string())
    assert len(set(table["word"].to_pylist())) == 300


def test_int96_times_keep_their_nanoseconds_or_their_far_years(tmp_path):
    columns = {
        "fine": pa.array([1000, 10**18 + 1], "timestamp[ns]"),
        "far": pa.array([1, 25 * 10**16], "timestamp[us]"),
    }
    source = write(tmp_path / "in", columns, 1, use_deprecated_int96_timestamps=True, store_schema=False)
    assert table_of(gl.prepare(source, tmp_path / "out")).select(list(columns)) == pa.table(columns)
    with refused(ValueError, "unit='ns'"):
        gl.prepare(source, tmp_path / "mapped", transform=lambda table: table)


def test_files_with_different_schemas_are_written_in_the_merged_one(tmp_path):
    write_at(tmp_path / "in/zip=01234/a.parquet", {"x": pa.array([1], pa.int8())})
    write_at(tmp_path / "in/zip=other/a.parquet", {"y": ["b"], "x": [2**40]})
    data = gl.Dataset(tmp_path / "in")
    prepared = gl.prepare(data, tmp_path / "out")
    assert prepared.schema == data.schema
    assert table_of(prepared).to_pydict() == {"x": [1, 2**40], "y": [None, "b"], "zip": ["01234", "other"]}


def test_a_split_by_a_partition_key_takes_the_same_rows_afterwards(tmp_path):
    for number, shop in enumerate([*range(20), "web"]):
        write_at(tmp_path / f"in/shop={shop}/a.parquet", {"id": [number]})
    before, after = gl.Dataset(tmp_path / "in"), gl.prepare(tmp_path / "in", tmp_path / "out")
    ids = [next(iter(gl.Loader(data.split("shop", [0.5, 0.5])[0], 99)))["id"].tolist() for data in (before, after)]
    assert ids[0] == ids[1]


def test_the_page_decoder_reads_the_output_and_notices_damage(tmp_path):
    rng = np.random.default_rng(0)
    source = write(tmp_path / "in", {"x": rng.random(5000), "tokens": [[1, 2]] * 5000}, compression="brotli")
    prepared = gl.prepare(source, tmp_path / "out", shuffle=True)
    with gl.Loader(prepared, 5000) as loader:
        assert len(next(iter(loader))["x"]) == 5000
        assert loader.stats().decoders == {"x": ["pages"], "tokens": ["pages"], "id": ["pages"]}
    with open(prepared.files[0], "r+b") as file:
        file.seek(20_000)  # among the random floats, which any bytes can stand for
        file.write(b"damage")
    with refused(ValueError, "damaged"):
        list(gl.Loader(tmp_path / "out", 5000))


@needs_new_pyarrow
def test_unsigned_indices_count_twice_as_many_categories_as_in_an_enum_of_polars(tmp_path):
    words = pa.DictionaryArray.from_arrays(pa.array(range(200), pa.uint8()), list(map(str, range(200))), ordered=True)
    stored = pq.read_table(source := write(tmp_path / "in", {"word": words}, 200))
    assert table_of(gl.prepare(source, tmp_path / "out")) == stored
