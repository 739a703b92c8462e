"""Random files for the page decoder, and comparing it with pyarrow, which is its oracle."""

import itertools

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import gpuload as gl
from gpuload.selftest.loaders import to_comparable

TYPES = [
    *map(pa.type_for_alias, ["bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"]),
    *(pa.float32(), pa.float64(), pa.date32(), pa.time32("ms"), pa.time64("us"), pa.duration("us"), pa.duration("s")),
    *(pa.timestamp("s"), pa.timestamp("ms"), pa.timestamp("us", "UTC"), pa.string()),
]
SHAPES = ["flat", "list", "fixed", "field", "list field", "field in list", "map value", "nested list"]


def random_values(rng, arrow_type, count):
    """With any bit pattern, few or many distinct values, and short or long runs."""
    distinct = int(rng.choice([1, 2, 5, 300, 10**5]))
    picks = rng.integers(distinct, size=count)[np.arange(count) // rng.choice([1, 1, 3, 40])]
    if arrow_type == pa.string():
        return pa.array([f"{pick * 2654435761 % 2**32:x}é"[: pick % 11] for pick in picks.tolist()], arrow_type)
    if arrow_type == pa.bool_():
        return pa.array(picks % 2 == 1)
    bits = np.frombuffer(rng.bytes(distinct * arrow_type.byte_width), f"i{arrow_type.byte_width}")[picks]
    return pa.array(bits % 86_400 if pa.types.is_temporal(arrow_type) else bits).view(arrow_type)


def random_nulls(rng, count):
    share, run = rng.choice([0, 0, 0.01, 0.5, 1]), rng.choice([1, 100])
    return pa.array((rng.random(count) < share)[np.arange(count) // run])


def random_field(rng, arrow_type, count):
    values, nullable = random_values(rng, arrow_type, count), rng.random() < 0.7
    if nullable:
        values = values.take(pa.array(np.arange(count), mask=random_nulls(rng, count).to_numpy(zero_copy_only=False)))
    return pa.field("item", arrow_type, nullable), values


def random_column(rng, arrow_type, shape, rows):
    """Return a field named "x" and its array. Its values are at the path ("x",), or for a struct at ("x", "x")."""
    nullable = rng.random() < 0.7
    nulls = random_nulls(rng, rows) if nullable else None
    if shape == "flat":
        field, array = random_field(rng, arrow_type, rows)
        return field.with_name("x"), array
    if shape == "fixed":  # not with null lists, which older pyarrow cannot read back
        field, values = random_field(rng, arrow_type, 3 * rows)
        array = pa.FixedSizeListArray.from_arrays(values, type=pa.list_(field, 3))
    elif shape in ("list", "field in list", "map value", "nested list"):
        lengths = rng.integers(rng.choice([0, 1]), rng.choice([2, 5, 90]), rows)
        lengths[nulls.to_numpy(zero_copy_only=False) if nullable else []] = 0
        offsets, count = np.append(0, lengths.cumsum()).astype("i4"), int(lengths.sum())
        if inner_shape := {"field in list": "field", "nested list": "fixed"}.get(shape):
            field, values = random_column(rng, arrow_type, inner_shape, count)
        else:
            field, values = random_field(rng, arrow_type, count)
        if shape == "map value":
            map_type = pa.map_(pa.int64(), field.with_name("value"))
            array = pa.MapArray.from_arrays(offsets, pa.array(np.arange(count)), values, map_type, mask=nulls)
        else:
            array = pa.ListArray.from_arrays(offsets, values, pa.list_(field.with_name("item")), mask=nulls)
    else:
        field, inner = random_column(rng, arrow_type, "list" if shape == "list field" else "flat", rows)
        array = pa.StructArray.from_arrays([inner], fields=[field], mask=nulls)
    return pa.field("x", array.type, nullable), array


def random_options(rng, arrow_type):
    options = {
        "compression": str(rng.choice(["none", "snappy", "zstd", "gzip", "brotli", "lz4"])),
        "data_page_version": str(rng.choice(["1.0", "2.0"])),
        "data_page_size": int(rng.choice([1, 300, 1 << 20])),
        "write_batch_size": int(rng.choice([7, 64, 1024])),
        "dictionary_pagesize_limit": int(rng.choice([40, 1 << 20])),
        "write_page_checksum": rng.random() < 0.3,
        "write_statistics": rng.random() < 0.5,
        "use_dictionary": rng.random() < 0.6,
    }
    can_split = arrow_type not in (pa.bool_(), pa.string()) and not options["use_dictionary"]
    return options | {"use_byte_stream_split": can_split and rng.random() < 0.4}


def write_random_file(rng, target, arrow_type, shape, rows, **options):
    """Return a spec for its column that takes every value as it is, and shows the nulls."""
    field, array = random_column(rng, arrow_type, shape, rows)
    table = pa.table([array, pa.array(range(rows))], pa.schema([field, pa.field("id", pa.int64())]))
    while True:  # with tiny pages, pyarrow may write an empty one, at which its own reader stops
        pq.write_table(table, target, **random_options(rng, arrow_type) | options)
        file = pq.ParquetFile(target)
        if sum(len(file.read_row_group(group, ["x"])) for group in range(file.num_row_groups)) == rows:
            break
    path = ("x", "x") if "field" in shape else ("x", "value") if "map" in shape else "x"
    return _spec_for(path, arrow_type, shape, mask=bool(rng.random() < 0.5))


def _spec_for(path, arrow_type, shape, mask):
    name, fill = (gl.Hashed(path, 2**40), -1) if arrow_type == pa.string() else (path, 1)
    return gl.Ragged(name, fill=fill) if "list" in shape or "map" in shape else gl.Column(name, fill=fill, mask=mask)


def decoders_if_same_as_pyarrow(source, columns, **options):
    """Compare an epoch bit for bit, and return which decoders read each output."""
    ours, theirs = (gl.Loader(source, 999, columns=columns, decoder=name, **options) for name in ("auto", "arrow"))
    assert list(map(to_comparable, ours)) == list(map(to_comparable, theirs))
    return ours.stats().decoders


def ordinary_table(rows=20_000):
    """Return a table that other programs can write too, and specs for its columns that show the nulls."""
    rng, arrays, columns = np.random.default_rng(0), {}, {}
    types = [*map(pa.type_for_alias, ["bool", "int8", "int32", "int64", "float32", "float64", "string"])]
    for arrow_type, shape, copy in itertools.product(types, ["flat", "list", "field"], range(2)):
        name = f"{arrow_type}_{shape}_{copy}"
        arrays[name] = random_column(rng, arrow_type, shape, rows)[1]
        columns[name] = _spec_for((name, "x") if shape == "field" else name, arrow_type, shape, mask=True)
    return pa.table(arrays), columns


def assert_pages_give_pyarrow_s_values(path, columns):
    """For every column without a delta encoding, which must be at least a third of them."""
    for group in pq.read_metadata(path).to_dict()["row_groups"]:
        delta = {
            chunk["path_in_schema"].split(".")[0] for chunk in group["columns"] if "DELTA" in str(chunk["encodings"])
        }
        columns = {name: spec for name, spec in columns.items() if name not in delta}
    assert 3 * len(columns) >= len(pq.read_schema(path))
    assert decoders_if_same_as_pyarrow(path, columns) == {name: ["pages"] for name in columns}
