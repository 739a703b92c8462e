"""to_batch gives what a loader gives, or else an error."""

import datetime
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pytest

import gpuload as gl
from gpuload.columns import coders
from gpuload.selftest import every_kind
from gpuload.selftest.loaders import to_comparable
from tests.support import refused, write, write_at

NOON = datetime.datetime(2024, 1, 2, 12)
TRAINING = pa.table(
    {
        "dense_0": pa.array([0.1, None, 3, 20_000_001.0], pa.float32()),
        "dense_1": pa.array([4, None, None, 7], pa.int32()),
        "item": pa.array([5, None, 7, 8], pa.int16()),
        "page": ["home", None, "new", "cart"],
        "history": pa.array([[1, 2], None, [], [3]], pa.list_(pa.int32())),
        "vector": pa.array([[1, 2]] * 4, pa.list_(pa.float32(), 2)),
        "scores": pa.array([[("a", 0.5)], None, [], [("b", 1), ("a", 2)]], pa.map_(pa.string(), pa.float32())),
        "when": pa.array([datetime.datetime(2024, 1, 2), None] * 2, pa.timestamp("ms")),
    }
)
TYPED = {  # every dtype follows from the spec
    "dense": gl.Stack("dense_*", dtype="float32", fill={"dense_0": -1, "dense_1": -2}),
    "ids": gl.Stack([gl.Hashed("item", 99), gl.Crossed(["item", "page"], 99)], fill=99),
    "page": gl.Category("page", ["cart", "home"], unknown=2),
    "history": gl.Padded("history", dtype="int64", length=2),
    "sparse": gl.Jagged(gl.Hashed("history", 50)),
}
UNTYPED = {
    "count": gl.Column("dense_1", fill=0),
    "real": "dense_0",
    "ragged": "history",
    "vector": "vector",
    "scores": gl.Jagged(gl.Hashed(("scores", "key"), 9), weights=("scores", "value")),
    "when": gl.Column("when", fill=0),
}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return gl.Dataset(write_at(tmp_path_factory.mktemp("serving") / "a.parquet", TRAINING))


def trained(data, columns, batch_size=1, **options):
    return list(map(to_comparable, gl.Loader(data, batch_size, columns=columns, **options)))


@pytest.mark.parametrize("with_schema", [False, True])
def test_every_spec_gives_the_loaders_batch_from_any_slice_of_a_table(tmp_path, with_schema):
    data, table = gl.Dataset(every_kind.write(tmp_path)), every_kind.table(60)
    table = pa.concat_tables([table[:31], table[31:]])
    columns = {key: spec for key, spec in every_kind.COLUMNS.items() if not isinstance(spec, gl.Index | gl.Seed)}
    schema = data.schema if with_schema else None
    served = [gl.to_batch(table[start : start + 13], columns, fill=1, schema=schema) for start in range(0, 60, 13)]
    assert list(map(to_comparable, served)) == trained(data, columns, 13, fill=1)


@pytest.mark.parametrize(
    "request_of",
    [
        lambda row: [row],
        lambda row: {name: [value] for name, value in row.items()},
        lambda row: pa.Table.from_pylist([row]),
    ],
    ids=["rows", "columns", "arrow"],
)
def test_a_single_row_with_inferred_types_gives_the_loaders_batch(data, request_of):
    check_single_rows(data, request_of)


def check_single_rows(data, request_of):
    rows = TRAINING.drop_columns("scores").to_pylist()
    assert [to_comparable(gl.to_batch(request_of(row), TYPED)) for row in rows] == trained(data, TYPED)
    columns = TYPED | {key: spec for key, spec in UNTYPED.items() if key != "scores"}
    served = [gl.to_batch(request_of(row | {"dense_9": 1}), columns, schema=data.schema) for row in rows]
    assert list(map(to_comparable, served)) == trained(data, columns)


def test_values_as_json_has_them_are_converted_to_the_schemas_types(data):
    row = {"dense_0": 20_000_001, "dense_1": 7.0, "history": [3], "vector": [1, 2], "scores": {"b": 1, "a": 2}}
    served = gl.to_batch([row | {"when": None}], UNTYPED, schema=data.schema)
    assert to_comparable(served) == trained(data, UNTYPED)[3]
    assert gl.to_batch([{"when": "2024-01-02"}], ["when"], schema=data.schema)["when"] == 19_724 * 86_400 * 10**6


def test_floats_with_nan_are_hashed_as_the_integers_that_they_were(data):
    columns = {"item": gl.Column(gl.Hashed("item", 10**9), fill=-1)}
    assert [to_comparable(gl.to_batch({"item": np.array([5, np.nan, 7, 8])}, columns))] == trained(data, columns, 4)


def test_a_partition_key_that_spells_numbers_keeps_its_ids(tmp_path):
    for user in "7", "abc":
        write(tmp_path / f"user={user}", {"x": [1]})
    data, columns = gl.Dataset(tmp_path), {"user": gl.Hashed("user", 10**9)}
    schema = pa.ipc.read_schema(data.schema.serialize())
    assert [to_comparable(gl.to_batch({"user": ["7", "abc"]}, columns, schema=schema))] == trained(data, columns, 2)


def test_index_counts_the_rows_and_unread_columns_may_hold_anything():
    batch = gl.to_batch({"x": [5, 6], "junk": [object(), 1]}, {"x": "x", "row": gl.Index(), "seed": gl.Seed()})
    assert (batch["x"].tolist(), batch["row"].tolist(), len(batch["seed"])) == ([5, 6], [0, 1], 2)


def test_a_vocabulary_is_read_once_and_changed_specs_are_noticed(monkeypatch):
    made, words, fills = [], ["a", "b"], {"x": 1}
    monkeypatch.setattr(coders, "coder_for", lambda *args, make=coders.coder_for: made.append(1) or make(*args))

    def serve(word, x):
        columns = {"word": gl.Category("word", words, unknown=9), "x": gl.Stack(["x"], dtype="int8", fill=fills)}
        return [value.item() for value in gl.to_batch([{"word": word, "x": x}], columns).values()]

    assert [serve("b", 5), serve("c", None), serve("a", 2.0), len(made)] == [[1, 5], [9, 1], [0, 2], 1]
    words.append("c")
    assert serve("c", None) == [2, 1]
    fills["x"] = 3
    assert serve("c", None) == [2, 3]


def test_threads_may_serve_at_once(data):
    rows = TRAINING.drop_columns("scores").to_pylist() * 50
    with ThreadPoolExecutor(4) as pool:
        served = list(pool.map(lambda row: to_comparable(gl.to_batch([row], TYPED, schema=data.schema)), rows))
    assert served == trained(data, TYPED) * 50


@pytest.mark.parametrize(
    ("table", "spec", "with_schema", "message"),
    [
        ({"dense_0": [1.0]}, gl.Stack("dense_*", dtype="float32"), True, "There is no column 'dense_1' in the table"),
        ({"itme": [1]}, "item", False, "Did you mean 'itme'"),
        ({"item": [None]}, gl.Column("item", fill=0), False, "its type is not known. Pass schema="),
        ({"history": [[]]}, "history", False, "its type is not known"),
        ({"item": [None]}, "item", True, "has nulls in the table given to to_batch"),
        ({"item": [1.5]}, gl.Hashed("item", 9), False, "'item' is 'double' in the table given to to_batch, but must"),
        ({"item": [2.0**53]}, gl.Hashed("item", 9), False, "may have lost digits"),
        ({"item": [40_000]}, "item", True, "must be 'int16'"),
        ({"page": [7]}, gl.Hashed("page", 9), True, "must be 'string'"),
        ({"when": [7]}, "when", True, "must be 'timestamp[us]'"),
        ({"when": [datetime.datetime(2024, 1, 2), 7]}, "when", True, "datetime and int"),
        ({"day": [datetime.date(2024, 1, 2), datetime.datetime(2024, 1, 2, 5)]}, "day", False, "date and datetime"),
        ({"when": [[NOON, NOON.replace(tzinfo=datetime.UTC)]]}, "when", False, "datetime with a time zone"),
        ({"when": [NOON.replace(tzinfo=datetime.UTC)]}, "when", True, "must be 'timestamp[us]'"),
        ({"dense_0": [1e300]}, "dense_0", True, "too large"),
        ({"dense_0": ["1e300"]}, "dense_0", True, "too large"),
        ({"item": [1]}, gl.Padded(gl.Stack(["item"])), False, "is for the rows of Groups"),
        ({"vector": [[1, 2, 3]]}, "vector", True, "must be 'fixed_size_list"),
        ({"page": ["x"]}, gl.Category("page", ["a"]), True, "has the value 'x' in the table given to to_batch"),
        ({"item": [1, "a"]}, "item", False, "does not hold values of one type"),
        ({"dense_0": [1], "dense_1": [1, 2]}, gl.Stack("dense_*"), False, "'dense_0' has 1 values and 'dense_1' has 2"),
        ({"item": 5}, "item", False, "Put a single row in a list"),
        ({"item": [5]}, gl.Stack(iter(["item"]), dtype="int8"), True, "not iterators"),
        (TRAINING[:0], "item", False, "no rows"),
        ([], "item", False, "no rows"),
        (pa.table([[1], [2]], ["item", "item"]), "item", False, "several columns named 'item'"),
        ("clicks.parquet", "item", False, "to_batch takes an Arrow table"),
    ],
)
def test_what_could_differ_from_training_is_refused(data, table, spec, with_schema, message):
    with refused(ValueError, re.escape(message)):
        gl.to_batch(table, {"x": spec}, schema=data.schema if with_schema else None)


def test_only_0_and_1_become_bools():
    schema = pa.schema({"flag": pa.bool_()})
    assert gl.to_batch({"flag": [0, 1, None]}, ["flag"], schema=schema, fill=0)["flag"].tolist() == [False, True, False]
    for number in 2, 0.5:
        with refused(ValueError, "must be 'bool'"):
            gl.to_batch({"flag": [number]}, ["flag"], schema=schema)


def test_a_column_whose_values_are_all_too_rare_has_only_the_unknown_id(data):
    words = data.vocabulary(["item", "page"], min_count=9)
    columns = {name: gl.Category(name, rare, unknown=len(rare)) for name, rare in words.items()}
    served = gl.to_batch(TRAINING, columns)
    assert served["item"].tolist() == served["page"].tolist() == [0] * 4
    assert [to_comparable(served)] == trained(data, columns, 4)


def test_a_group_is_served_as_a_row_of_lists(tmp_path):
    groups = gl.Groups(write(tmp_path, {"user": [1, 1, 1, 2], "item": [7, None, 9, 5]}), "user")
    columns = {
        "padded": gl.Padded(gl.Hashed("item", 99), fill=99, length=2, truncate="left", side="left"),
        "ragged": gl.Ragged("item", fill=-1),
    }
    served = gl.to_batch({"item": [[7, None, 9], [5]]}, columns, schema=pa.schema({"item": pa.list_(pa.int64())}))
    assert [to_comparable(served)] == trained(groups, columns, 2)
    columns = {"jagged": gl.Jagged("item", max_length=2)}
    assert [to_comparable(gl.to_batch({"item": [[7, 9], [5]]}, columns))] == trained(groups, columns, 2)


def test_a_time_without_a_zone_is_not_taken_for_utc():
    schema = pa.schema({"when": pa.timestamp("us", "+02:00")})
    with refused(ValueError, re.escape("must be 'timestamp[us, tz=+02:00]'")):
        gl.to_batch({"when": [NOON]}, ["when"], schema=schema)
    in_utc = NOON.replace(tzinfo=datetime.UTC)
    assert gl.to_batch({"when": [in_utc]}, ["when"], schema=schema)["when"].item() == in_utc.timestamp() * 10**6
