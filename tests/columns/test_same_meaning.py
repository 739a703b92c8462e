"""What a row becomes depends on that row and its spec, and not on the other files of the data set."""

import datetime
import json
import random
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

import gpuload as gl
from tests.bucket import Bucket
from tests.support import refused, write_at

INSTANT = datetime.datetime(2024, 1, 2, 3, 4, 5, 6000)
MICROSECONDS = 1_704_164_645_006_000


def output(source, spec, **options):
    (batch,) = gl.Loader(source, 1000, columns={"x": spec}, **options)
    return batch["x"]


def as_float32(table):
    return table.cast(pa.schema(dict.fromkeys(table.column_names, pa.float32())))


def test_a_glob_takes_its_columns_in_natural_order_whatever_the_files_have(tmp_path):
    train = write_at(tmp_path / "a.parquet", {"f10": [10], "f2": [2], "f1": [1]})
    validation = write_at(tmp_path / "b.parquet", {"f1": [1], "f10": [10], "f2": [2]})
    for source in train, validation:
        assert output(source, gl.Stack("f*")).tolist() == [[1, 2, 10]]
        assert output(source, gl.Jagged("f*")).keys == ["f1", "f2", "f10"]


@pytest.mark.parametrize("index", ["__index_level_0__", "user"])
@pytest.mark.parametrize("transform", [None, as_float32], ids=["plain", "transformed"])
def test_no_glob_takes_pandas_index(tmp_path, index, transform):
    write_at(tmp_path / "a.parquet", {"f": [1.0]})
    metadata = {"pandas": json.dumps({"index_columns": [index]})}
    pq.write_table(pa.table({"f": [2.0], index: [9.0]}, metadata=metadata), tmp_path / "b.parquet")
    assert output(tmp_path, gl.Stack("*"), transform=transform).tolist() == [[1], [2]]
    assert output(tmp_path / "b.parquet", gl.Stack(["*", index]), transform=transform).tolist() == [[2, 9]]
    with refused(KeyError, "matches only pandas' index"):
        output(tmp_path, gl.Stack(f"{index[:3]}*"))


@pytest.mark.parametrize("units", [["ms"], ["us"], ["ns"], ["ms", "ns"], ["us", "ns"]], ids="+".join)
def test_times_are_microseconds_whatever_the_files_store(tmp_path, units):
    for unit in units:
        when = pa.array([INSTANT], pa.timestamp(unit))
        clock = pa.array([datetime.time(0, 0, 2)], pa.time32(unit) if unit == "ms" else pa.time64(unit))
        lasted = pa.array([datetime.timedelta(seconds=3)], pa.duration(unit))
        nested = {"all": pa.ListArray.from_arrays([0, 1], when), "s": pa.StructArray.from_arrays([when], ["t"])}
        write_at(tmp_path / f"{unit}.parquet", {"when": when, "clock": clock, "lasted": lasted, **nested})
    stamp, data, rows = pa.timestamp("us"), gl.Dataset(tmp_path), len(units)
    assert data.schema.types == [stamp, pa.time64("us"), pa.duration("us"), pa.list_(stamp), pa.struct({"t": stamp})]

    together = gl.Stack(["when", "clock", "lasted", ("s", "t")])
    assert output(data, together).tolist() == [[MICROSECONDS, 2 * 10**6, 3 * 10**6, MICROSECONDS]] * rows
    assert output(data, "all").values.tolist() == [MICROSECONDS] * rows
    assert output(data, gl.Column("when", unit="ns")).tolist() == [MICROSECONDS * 1000] * rows
    assert output(data, gl.Padded("all", unit="ms")).values.tolist() == [[MICROSECONDS // 1000]] * rows
    as_number = output(data, "n", transform=lambda table: pa.table({"n": table["when"].cast(pa.int64())}))
    assert as_number.tolist() == [MICROSECONDS] * rows


def test_dates_are_days_whatever_the_files_store(tmp_path):
    path = write_at(tmp_path / "a.parquet", {"x": [datetime.date(1970, 1, 3)]})
    assert output(path, "x", transform=lambda table: table.cast(pa.schema({"x": pa.date64()}))).tolist() == [2]


def test_digits_of_a_time_are_never_lost(tmp_path):
    path = write_at(tmp_path / "a.parquet", {"t": pa.array([1000, 2001, None], pa.timestamp("ns"))})
    with refused(ValueError, r"'t' has a time in .*a.parquet.* finer digits.*Column\('t', unit='ns'\)"):
        output(path, "t", fill=0)
    with refused(ValueError, r"'t' has a time .*Transform\(fn, unit='ns'\)"):
        output(path, "t", transform=lambda table: table)
    exact = gl.Column("t", unit="ns", fill=0)
    assert output(path, exact, transform=gl.Transform(lambda table: table, unit="ns")).tolist() == [1000, 2001, 0]
    later = gl.Dataset(path, filters=[("t", ">", np.datetime64(2000, "ns"))])
    assert output(later, exact).tolist() == [2001]

    late = write_at(tmp_path / "b.parquet", {"t": [datetime.datetime(9999, 1, 1)], "n": [1]})
    with refused(ValueError, "more digits than int64.*unit='us'"):
        output(late, exact)
    with refused(ValueError, "unit='ms' is for timestamps"):
        output(late, gl.Column("n", unit="ms"))


def test_a_file_of_nanoseconds_does_not_make_another_s_late_year_overflow(tmp_path):
    write_at(tmp_path / "a.parquet", {"t": pa.array([5000], pa.timestamp("ns"))})
    late = pa.array([datetime.datetime(9999, 12, 31)])
    write_at(tmp_path / "b.parquet", {"t": late})
    for transform in None, lambda table: table:
        assert output(tmp_path, "t", transform=transform).tolist() == [5, late[0].value]


@pytest.mark.parametrize("remote", [False, True], ids=["local", "remote"])
def test_int96_loses_no_digits_either(tmp_path, remote):
    stamps = pa.array([5000, None, -7000, 8001], pa.timestamp("ns"))
    write_at(tmp_path / "a.parquet", {"t": stamps, "n": range(4)}, 3, use_deprecated_int96_timestamps=True)
    data = gl.Dataset("a.parquet", filesystem=Bucket(tmp_path)) if remote else gl.Dataset(tmp_path)
    with refused(ValueError, r"row group 1 .* finer digits.*Column\('t', unit='ns'\)"):
        output(data, "t", fill=0)
    assert output(data, gl.Column("t", unit="ns"), fill=0).tolist() == [5000, 0, -7000, 8001]
    assert output(data.filter([("n", "in", [0, 2])]), "t").tolist() == [5, -7]
    assert output(data.filter([("t", "!=", None)]), "n").tolist() == [0, 2, 3]


def test_seconds_that_fastparquet_did_not_scale_are_refused(tmp_path):
    described = {"index_columns": [], "columns": [{"name": "t", "numpy_type": "timedelta64[s]"}]}
    table = pa.table({"t": pa.array([8], pa.time64("us")), "n": [1]}, metadata={"pandas": json.dumps(described)})
    pq.write_table(table, tmp_path / "a.parquet")
    with refused(ValueError, r"'t' was timedelta64\[s\].*engine='pyarrow'"):
        output(tmp_path, "t")
    assert output(tmp_path, "n").tolist() == [1]


def test_a_filter_cannot_depend_on_the_stored_unit(tmp_path):
    data = gl.Dataset(write_at(tmp_path / "a.parquet", {"t": pa.array([1000, 5000], pa.timestamp("ns"))}))
    with refused(ValueError, r"cast it to 'timestamp\[us\]' first"):
        data.filter(pc.field("t").cast("int64") > 2)
    assert len(data.filter(pc.field("t").cast(pa.timestamp("us")).cast("int64") > 2)) == 1


def test_a_cache_keeps_units_apart(tmp_path):
    path = write_at(tmp_path / "a.parquet", {"t": pa.array([7], pa.timestamp("ms"))})
    for unit, value in [("ms", 7), (None, 7000), ("ns", 7_000_000)] * 2:
        assert output(path, gl.Column("t", unit=unit), cache=tmp_path / "cache").tolist() == [value]


def test_decimals_that_a_float_cannot_tell_apart_need_a_dtype(tmp_path):
    ids = range(1234567890123456789, 1234567890123456889)
    path = write_at(tmp_path / "a.parquet", {"x": pa.array(map(Decimal, ids), pa.decimal128(38, 0))})
    for spec in "x", gl.Stack(["x"]), gl.Jagged(["x"]):
        with refused(ValueError, "'x' has the value 1234567890123456789 in .*dtype='int64'"):
            output(path, spec)
    assert output(path, gl.Column("x", dtype="int64")).tolist() == list(ids)
    assert output(path, gl.Column("x", dtype="float64")).tolist() == list(map(float, ids))


@pytest.mark.parametrize(("precision", "scale"), [(18, 0), (20, 4), (38, 18), (38, 0), (38, 37), (60, 20)])
def test_a_decimal_is_refused_exactly_when_its_float_does_not_give_it_back(tmp_path, precision, scale):
    rng, kind = random.Random(scale), (pa.decimal128 if precision <= 38 else pa.decimal256)(precision, scale)
    values = []
    for _ in range(40):
        digits = rng.choice([1, 14, 15, 16, 17, 18])
        values.append(
            Decimal(f"{rng.randrange(1 - 10**digits, 10**digits)}e{rng.randint(0, precision - digits) - scale}")
        )
    kept = [value for value in values if Decimal(repr(float(value))) == value]
    path = write_at(tmp_path / "a.parquet", {"x": pa.array([None, *kept], kind)})
    assert output(path, "x").tolist()[1:] == list(map(float, kept))
    for lost in set(values) - set(kept):
        with refused(ValueError, "cannot tell it from its neighbours"):
            output(write_at(path, {"x": pa.array([kept[0], None, lost], kind)}), "x")
    assert 0 < len(kept) < len(values)


def test_the_loader_s_fill_never_gives_a_null_a_real_id(tmp_path):
    path = write_at(tmp_path / "a.parquet", {"w": ["the", "cat", None], "n": [5, 6, None], "l": [["the", None]] * 3})
    words = gl.Category("w", ["the", "cat"])
    for spec in words, gl.Category("n", {5: 3, 6: 0}), gl.Hashed("w", 10), gl.Category("l", ["the"]):
        with refused(ValueError, "has nulls in .* and they have no id"):
            output(path, spec, fill=0)
    assert output(path, words, fill=2).tolist() == [0, 1, 2]
    assert output(path, gl.Stack([gl.Hashed("w", 10), "n"]), fill=-1)[2].tolist() == [-1, -1]
    assert output(path, gl.Column(words, fill=0)).tolist() == [0, 1, 0]
    assert output(path, gl.Column(words, dtype="float32"), fill=0)[2].isnan()


def tensors(values, order):
    """`values` as a tensor column that stores its dimensions in `order`."""
    stored = values.transpose(0, *(side + 1 for side in order))
    permutation = np.argsort(order).tolist()
    kind = pa.fixed_shape_tensor(pa.int64(), stored.shape[1:], permutation=permutation)
    return pa.ExtensionArray.from_storage(kind, pa.FixedSizeListArray.from_arrays(stored.ravel(), stored[0].size))


@pytest.mark.parametrize("order", [(0, 1, 2), (0, 2, 1), (1, 2, 0), (2, 0, 1)])
def test_a_tensor_column_keeps_its_shape_and_permutation(tmp_path, order):
    values = np.arange(5 * 24).reshape(5, 2, 3, 4)
    column = tensors(values, order)
    path = write_at(tmp_path / "a.parquet", {"t": column, "s": pa.StructArray.from_arrays([column], ["t"])}, 2)
    for spec in "t", ("s", "t"), gl.Column("t", shape=(2, 3, 4)):
        assert output(path, spec).tolist() == values.tolist()
    for spec in gl.Stack(["t"]), gl.Column("t", shape=24):
        assert output(path, spec).tolist() == values.reshape(5, 24).tolist()
    assert output(path, gl.Padded("t")).values.tolist() == values.reshape(5, 24).tolist()


def test_a_transposed_array_comes_back_as_it_was_saved(tmp_path):
    values = np.arange(12).reshape(2, 2, 3).transpose(0, 2, 1)
    write_at(tmp_path / "a.parquet", {"t": pa.FixedShapeTensorArray.from_numpy_ndarray(values)})
    assert output(tmp_path, gl.Column("t", shape=(3, 2))).tolist() == values.tolist()
    write_at(tmp_path / "b.parquet", {"t": pa.FixedShapeTensorArray.from_numpy_ndarray(values.astype(np.int8))})
    assert output(tmp_path, "t").tolist() == values.tolist() * 2
    write_at(tmp_path / "b.parquet", {"t": pa.FixedShapeTensorArray.from_numpy_ndarray(values.copy())})
    with refused(ValueError, "Column 't' is .*a.parquet.*b.parquet.*no type holds both"):
        gl.Dataset(tmp_path)


@pytest.mark.parametrize("size", [-1, 2], ids=["any length", "fixed"])
def test_nested_lists_take_a_shape(tmp_path, size):
    rows = [[[1, 2], [3, 4]], [[5, None], [7, 8]]] + [[None, [1, 2]], None] * (size < 0)
    path = write_at(tmp_path / "a.parquet", {"x": pa.array(rows, pa.list_(pa.list_(pa.int32(), size), size))})
    expected = [[[1, 2], [3, 4]], [[5, 0], [7, 8]], [[0, 0], [1, 2]], [[0, 0], [0, 0]]][: len(rows)]
    assert output(path, gl.Column("x", shape=(2, 2), fill=0)).tolist() == expected
    assert list(output(path, "x")) == rows
    with refused(ValueError, "does not fit column 'x'|inner list of 2 values .* needs 1"):
        output(path, gl.Column("x", shape=(4, 1), fill=0))
    with refused(TypeError, "has lists inside its lists"):
        output(path, gl.Jagged("x"))
    if size > 0:
        assert output(path, gl.Column("x", fill=0)).tolist() == expected


def test_ragged_inner_lists_are_not_poured_into_a_shape(tmp_path):
    with refused(ValueError, "'x' has an inner list of 1 values in .*a.parquet"):
        output(write_at(tmp_path / "a.parquet", {"x": [[[1], [2, 3, 4]]]}), gl.Column("x", shape=(2, 2)))


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        (("a", {"Price": [1.0]}), ("b", {"price": [2.0]}), "'Price' in .*a.parquet' is spelled 'price' in .*b.parquet"),
        (("a", {"s": [[{"X": 1}]]}), ("b", {"s": [[{"x": 1}]]}), r"\('s', 'X'\) in .* is spelled \('s', 'x'\)"),
        (("Day=1/a", {"x": [1]}), ("day=2/a", {"x": [1]}), "'Day' in .* is spelled 'day'"),
    ],
)
def test_names_that_differ_only_by_case_between_files_are_an_error(tmp_path, first, second, message):
    for name, columns in first, second:
        write_at(tmp_path / f"{name}.parquet", columns)
    with refused(ValueError, message):
        gl.Dataset(tmp_path)


def test_a_file_may_have_both_spellings(tmp_path):
    write_at(tmp_path / "date=1/a.parquet", {"x": [1.0], "X": [2.0], "Date": [3]})
    write_at(tmp_path / "date=1/b.parquet", {"x": [1.0], "Date": [3]})
    assert gl.Dataset(tmp_path).schema.names == ["x", "X", "Date", "date"]
