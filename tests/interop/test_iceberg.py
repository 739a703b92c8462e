"""Iceberg tables. pyiceberg's own scan is the oracle."""

import datetime
import gzip
import json
import math
import pickle
import random
import re
import shutil
import uuid
from decimal import Decimal
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from pyiceberg import transforms
from pyiceberg import types as t
from pyiceberg.manifest import DataFile, DataFileContent, FileFormat
from pyiceberg.table import StaticTable
from pyiceberg.typedef import Record
from werkzeug.wrappers import Response

import gpuload as gl
from gpuload.cli.main import main
from gpuload.dataset.shell_arguments import source_arguments
from gpuload.parquet import footer
from gpuload.petastorm import make_batch_reader
from gpuload.storage.tables.iceberg_source import store_options
from tests.bucket import Bucket
from tests.interop import iceberg
from tests.interop.conftest import KEY, SECRET
from tests.interop.iceberg import (
    append,
    as_table,
    create,
    data_files,
    delete_positions,
    edit_metadata,
    folder_of,
    keep_only_ids,
)
from tests.support import ROOT, flat, ids, local_cluster, refused, write_at
from tests.values import delivered, expected

UTC = datetime.UTC
POINT = pa.struct({"x": pa.int32(), "y": pa.int32()})


@pytest.fixture
def catalog(tmp_path):
    opened = iceberg.open_catalog(tmp_path / "warehouse")
    yield opened
    opened.close()


@pytest.fixture
def table(catalog):
    """Two files of ten rows, in which `a` is 100 more than `id`, and `b` 200 more."""
    made = create(catalog, pa.schema({"id": pa.int64(), "a": pa.int64(), "b": pa.int64()}))
    for start in 0, 10:
        append(made, {name: range(start + 100 * i, start + 100 * i + 10) for i, name in enumerate(["id", "a", "b"])})
    return made


@pytest.fixture
def footers(monkeypatch):
    """The files whose footers have been read."""
    paths, real = set(), footer.fetch_footer
    monkeypatch.setattr(footer, "fetch_footer", lambda file: paths.add(file.path) or real(file))
    return paths


def swap(table, first="a", second="b"):
    for old, new in (first, "spare"), (second, first), ("spare", second):
        with table.update_schema() as update:
            update.rename_column(old, new.rpartition(".")[2])


def by_id(columns):
    rows = (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))
    return sorted(rows, key=lambda row: row["id"])


def check(data, scan, **options):
    """Compare the rows that transforms see, and the batches of both decoders, with pyiceberg's."""
    oracle = scan.to_arrow()
    assert (len(data), data.schema.names) == (len(oracle), oracle.schema.names)
    assert by_id(as_table(data).to_pydict()) == by_id(oracle.to_pydict())
    for decoder in "auto", "arrow":
        assert by_id(delivered(data, decoder=decoder, **options)) == by_id(expected(oracle))


def rows(data):
    return sorted(as_table(data)["id"].to_pylist())


def test_columns_go_by_field_id(table):
    swap(table)
    append(table, {"id": [20], "a": [220], "b": [120]})
    assert delivered(gl.Dataset(table, filters=[("id", "==", 3)])) == {"id": [3], "b": [103], "a": [203]}
    check(gl.Dataset(table), table.scan())

    with table.update_schema() as update:
        update.delete_column("a").rename_column("b", "B")
    with table.update_schema() as update:
        update.add_column("a", t.DoubleType()).add_column("b", t.StringType()).move_first("B")
    append(table, {"id": [21], "B": [121], "a": [0.5], "b": ["new"]})
    assert as_table(table)["a"].null_count == 21
    check(gl.Dataset(table), table.scan())
    for snapshot in table.snapshots():  # each has the schema of its time
        data = gl.Dataset(table, version=snapshot.snapshot_id)
        assert data.version == snapshot.snapshot_id
        check(data, table.scan(snapshot_id=snapshot.snapshot_id))


def test_nested_fields_go_by_field_id(catalog):
    kinds = {"point": pa.struct({"x": pa.int32(), "y": pa.int32(), "tag": pa.string()}), "path": pa.list_(POINT)}
    table = create(catalog, pa.schema({"id": pa.int64(), **kinds, "marks": pa.map_(pa.string(), POINT)}))
    points = [{"x": i, "y": -i} for i in range(9)]
    append(
        table,
        {
            "id": range(9),
            "point": [None, *(point | {"tag": "t"} for point in points[1:])],
            "path": [points[:i] for i in range(9)],
            "marks": [[(str(j), points[j]) for j in range(i % 3)] for i in range(9)],
        },
    )
    for parent in "point", "path", "marks":
        for old, new in ("x", "z"), ("y", "x"), ("z", "y"):
            with table.update_schema() as update:
                update.rename_column((parent, old) if parent != "marks" else (parent, "value", old), new)
    assert as_table(table)["point"][2].as_py() == {"y": 2, "x": -2, "tag": "t"}
    check(gl.Dataset(table), table.scan())
    loader = gl.Loader(table, 9, columns={"x": ("point", "x")}, fill=0)
    assert ([batch["x"].tolist() for batch in loader], loader.stats().decoders) == (
        [[-i for i in range(9)]],
        {"x": ["pages"]},
    )

    for decoder in "auto", "arrow":
        fields = {"path": gl.Ragged(("path", "x")), "marks": gl.Ragged(("marks", "value", "x"))}
        wanted = {
            name: [[-j for j in range(i % period)] for i in range(9)] for name, period in (("path", 9), ("marks", 3))
        }
        assert delivered(table, columns=fields, decoder=decoder) == wanted

    for parent in ("point",), ("path", "element"), ("marks", "value"):
        with table.update_schema() as update:
            update.delete_column((*parent, "x")).update_column((*parent, "y"), t.LongType())
        with table.update_schema() as update:
            update.add_column((parent[0], "x"), t.StringType())
    with table.update_schema() as update:
        update.rename_column("point", "spot")
    assert as_table(table)["marks"][2].as_py()[1] == ("1", {"y": 1, "x": None})
    check(gl.Dataset(table), table.scan())
    assert rows(gl.Dataset(table, filters=[(("spot", "y"), ">", 6)])) == [7, 8]


def test_null_lists_and_maps_stay_null_when_their_fields_change(catalog):
    """pyiceberg makes them empty, so it is no oracle here."""
    table = create(catalog, pa.schema({"path": pa.list_(POINT), "marks": pa.map_(pa.string(), POINT)}))
    location = write_at(
        folder_of(table) / "imported.parquet",
        pa.table([[None, [{"x": 1}], []] * 2, [[("a", {"x": 1})], None, []] * 2], table.schema().as_arrow()),
    )
    table.add_files([str(location)])
    with table.update_schema() as update:
        update.delete_column("path.element.y").delete_column("marks.value.y")
    assert as_table(table).to_pydict() == {
        "path": [None, [{"x": 1}], []] * 2,
        "marks": [[("a", {"x": 1})], None, []] * 2,
    }


def test_promotions(catalog):
    kinds = {"id": pa.int32(), "f": pa.float32(), "d": pa.decimal128(5, 2), "tokens": pa.list_(pa.int32())}
    table = create(catalog, pa.schema(kinds))
    append(table, {"id": [1, 2], "f": [0.1, None], "d": [Decimal("1.25")] * 2, "tokens": [[1, 2], [3]]})
    with table.update_schema() as update:
        update.update_column("id", t.LongType()).update_column("f", t.DoubleType())
        update.update_column("d", t.DecimalType(12, 2)).update_column("tokens.element", t.LongType())
    append(table, {"id": [2**40], "f": [0.1], "d": [Decimal("1234567890.25")], "tokens": [[2**40]]})
    check(gl.Dataset(table), table.scan())
    assert rows(gl.Dataset(table, filters=[("f", ">", 0.1)])) == [1]  # as a float32, it was rounded up


VALUES = {
    "long": (t.LongType(), 7),
    "flag": (t.BooleanType(), True),
    "float": (t.FloatType(), 0.5),
    "double": (t.DoubleType(), 0.1),
    "text": (t.StringType(), "NULL"),
    "empty": (t.StringType(), ""),
    "decimal": (t.DecimalType(9, 3), Decimal("-0.010")),
    "date": (t.DateType(), datetime.date(1969, 12, 31)),
    "time": (t.TimeType(), datetime.time(1, 2, 3, 4)),
    "local": (t.TimestampType(), datetime.datetime(2024, 1, 2, 3, 4, 5, 6)),
    "instant": (t.TimestamptzType(), datetime.datetime(2024, 1, 2, 3, 4, 5, 6, UTC)),
    "bytes": (t.BinaryType(), b"\xff\0a"),
    "fixed": (t.FixedType(4), b"NULL"),
    "uuid": (t.UUIDType(), uuid.UUID(int=2**127 + 5)),
}


def test_a_required_column_may_be_null_in_older_files(catalog, tmp_path):
    required = pa.field("id", pa.int64(), nullable=False)
    table = create(catalog, pa.schema([required, ("made", pa.int64()), ("point", POINT)]))
    append(table, {"id": [0, 1], "made": [None, 5], "point": [{"x": 1, "y": None}] * 2})
    with table.update_schema(allow_incompatible_changes=True) as update:
        update.update_column("made", required=True).update_column(("point", "y"), required=True)
        update.add_column("added", t.LongType(), required=True).add_column(("point", "z"), t.LongType(), required=True)
    for name, nulls in ("made", [0]), ("added", [0, 1]):
        assert rows(gl.Dataset(table, filters=[(name, "==", None)])) == nulls
        assert rows(gl.Dataset(table, filters=pc.field(name).is_valid())) == sorted({0, 1}.difference(nulls))
    prepared = as_table(gl.prepare(table, tmp_path / "out", workers=1))
    point = {"x": 1, "y": None, "z": None}
    assert prepared.to_pylist()[0] == {"id": 0, "made": None, "point": point, "added": None}
    with table.update_schema() as update:
        update.add_column("new", t.StructType(t.NestedField(1, "inner", t.LongType(), required=True)))
    schema = gl.Dataset(table).schema
    assert (schema.field("id").nullable, schema.field("new").type.field("inner").nullable) == (False, False)


def test_initial_defaults_of_every_type(catalog, tmp_path):
    table = create(catalog, pa.schema({"id": pa.int64(), "point": POINT, "path": pa.list_(POINT)}))
    append(table, {"id": [0, 1], "point": [{"x": 1, "y": 2}, None], "path": [[{"x": 1, "y": 2}], []]})
    with table.update_schema() as update:
        for name, (kind, value) in VALUES.items():
            update.add_column(name, kind, default_value=value)
        update.add_column(("point", "z"), t.IntegerType(), default_value=5)
        update.add_column(("path", "z"), t.IntegerType(), default_value=6)
    without_nulls = gl.Loader(table, 2, columns=["long"])
    assert next(iter(without_nulls))["long"].tolist() == [7, 7]

    append(table, {"id": [2, 3], "path": [[], []], "long": [None, 8]})
    for _ in range(2):
        data = gl.Dataset(table, index=tmp_path / "index")
        first = by_id(as_table(data).to_pydict())[0]
        assert {name: first[name] for name in VALUES} == {name: value for name, (_, value) in VALUES.items()}
        assert (first["point"]["z"], first["path"][0]["z"]) == (5, 6)
        check(data, table.scan())
    assert rows(gl.Dataset(table, filters=[("long", "==", 7)])) == [0, 1]
    assert rows(gl.Dataset(table, filters=[("long", "==", None)])) == [2]


def test_identity_partitions_of_every_type_stand_in_for_a_missing_column(catalog):
    """This is how the files of a migrated Hive table look."""
    table = create(catalog, pa.schema({"id": pa.int64()}))
    values = {name: pair for name, pair in VALUES.items() if name not in ("uuid", "double")}  # pyiceberg's limits
    with table.update_schema() as update:
        for name, (kind, _) in values.items():
            update.add_column(name, kind)
    with table.update_spec() as update:
        for name in values:
            update.add_identity(name)
    append(table, {"id": [0, 1]} | {name: [value, None] for name, (_, value) in values.items()})
    oracle = table.scan().to_arrow()
    keep_only_ids(table)
    assert by_id(as_table(table).to_pydict()) == by_id(oracle.to_pydict())
    with table.update_schema() as update:
        update.rename_column("long", "number")
    check(gl.Dataset(table), table.scan())
    assert rows(gl.Dataset(table, filters=[("number", "==", 7), ("time", ">", datetime.time(1))])) == [0]


def test_a_partition_of_doubles_is_not_rounded(catalog):
    table = create(catalog, pa.schema({"id": pa.int64(), "rate": pa.float64()}))
    with table.update_spec() as update:
        update.add_identity("rate")
    append(table, {"id": [0, 1, 2], "rate": [0.1, 0.2, None]})
    assert delivered(gl.Dataset(table, filters=[("rate", "<=", 0.1)])) == {"id": [0], "rate": ["0.1"]}
    keep_only_ids(table)
    with refused(ValueError, "has 'rate' only as a partition of doubles"):
        gl.Dataset(table)


def test_imported_files_go_by_the_name_mapping(catalog, tmp_path):
    columns = {"id": [0, 1], "a": [10, 11], "b": [20, 21], "path": pa.array([[{"x": 1, "y": 2}], []], pa.list_(POINT))}
    table = create(catalog, pa.table(columns).schema)
    pandas = json.dumps({"index_columns": ["a"], "columns": [], "column_indexes": []})
    table.add_files(
        [str(write_at(tmp_path / "imported 100%25.parquet", pa.table(columns, metadata={"pandas": pandas})))]
    )
    assert list(delivered(table)) == list(columns)
    with table.update_schema() as update:
        update.rename_column("a", "c").rename_column("path.x", "z")
    append(table, {"id": [2], "c": [12], "b": [22]})
    assert by_id(as_table(table).to_pydict())[0] == {"id": 0, "c": 10, "b": 20, "path": [{"z": 1, "y": 2}]}
    check(gl.Dataset(table, filters=[("id", "<", 2)]), table.scan("id < 2"))

    swap(table, "id", "b")  # The mapping now gives the imported file's `b` to the new `b`, and the statistics do not.
    oracle = table.scan().to_arrow()
    for name in "id", "b", "c":
        for value in oracle[name].drop_null().to_pylist():
            assert len(gl.Dataset(table, filters=[(name, "==", value)])) == oracle[name].to_pylist().count(value)

    table.transaction().remove_properties("schema.name-mapping.default").commit_transaction()
    with refused(ValueError, "imported 100%25.parquet' gives no field id for 'id'.*name-mapping"):
        gl.Dataset(table)


def test_large_arrow_types_in_the_files_keep_the_page_decoder(catalog):
    columns = pa.table(
        {"tokens": pa.array([[1, 2], [3]], pa.large_list(pa.int32())), "word": pa.array(["a", "b"], pa.large_string())}
    )
    (table := create(catalog, columns.schema)).append(columns)
    loader = gl.Loader(table, 2, columns={"tokens": "tokens", "word": gl.Category("word", ["b", "a"])})
    assert [batch["word"].tolist() for batch in loader] == [[1, 0]]
    assert loader.stats().decoders == {"tokens": ["pages"], "word": ["pages"]}


def test_statistics_go_by_field_id(table):
    first = table.snapshots()[1].snapshot_id
    swap(table)
    for condition, wanted in (("a", ">=", 217), [17, 18, 19]), (("b", "<", 102), [0, 1]), (("a", "<", 200), []):
        assert rows(gl.Dataset(table, filters=[condition])) == rows(gl.Dataset(table).filter([condition])) == wanted
    assert rows(gl.Dataset(table, filters=[("a", "<", 102)], version=first)) == [0, 1]


@pytest.fixture
def events(catalog):
    """Four days, partitioned by day at first, and then by buckets of users and by country as well."""
    kinds = {"id": pa.int64(), "at": pa.timestamp("us", "UTC"), "user": pa.int32(), "country": pa.string()}
    table = create(catalog, pa.schema(kinds | {"score": pa.float32(), "price": pa.decimal128(6, 2)}))
    with table.update_spec() as update:
        update.add_field("at", transforms.DayTransform())
    for day in range(4):
        if day == 2:
            with table.update_spec() as update:
                update.add_field("user", transforms.BucketTransform(2)).add_identity("country")
        numbers = range(12 * day, 12 * day + 12)
        append(
            table,
            {
                "id": numbers,
                "at": [datetime.datetime(1969, 12, 30, tzinfo=UTC) + datetime.timedelta(hours=2 * i) for i in numbers],
                "user": [i % 5 if i % 7 else None for i in numbers],
                "country": [["DE", "a/b é", None][i % 3] for i in numbers],
                "score": [[0.1, math.nan, -0.0, None, i][i % 5] for i in numbers],
                "price": [Decimal(i) / 4 for i in numbers],
            },
        )
    return table


@pytest.mark.parametrize("with_index", [False, True])
def test_filters_prune_through_the_manifests(events, footers, tmp_path, with_index):
    cases = [
        ([("at", "<", "1969-12-31")], "at < '1969-12-31T00:00:00+00:00'"),
        ([("user", "==", 3), ("id", ">=", 24)], "user = 3 and id >= 24"),
        ([[("country", "in", ["DE"]), ("id", ">", 40)], [("id", "<", 3)]], "(country = 'DE' and id > 40) or id < 3"),
        (
            (pc.field("id") > 35) & pc.field("country").is_null() & (pc.field("id") * 2 > 0),
            "id > 35 and country is null",
        ),
        ((pc.scalar(12) > pc.field("id")) | pc.field("price").isin([Decimal("3.25")]), "id < 12 or id = 13"),
    ]
    for number, (filters, in_iceberg) in enumerate(cases):
        footers.clear()
        data = gl.Dataset(events, filters=filters, index=tmp_path / f"{number}" if with_index else None)
        scan = events.scan(in_iceberg)
        assert footers == {task.file.file_path.removeprefix("file://") for task in scan.plan_files()}
        assert 0 < len(footers) < len(data_files(events)) / 2
        assert rows(data) == sorted(scan.to_arrow()["id"].to_pylist())


def test_manifests_that_a_filter_rules_out_are_not_opened(events):
    Path(events.current_snapshot().manifests(events.io)[0].manifest_path.removeprefix("file://")).unlink()
    assert rows(gl.Dataset(events, filters=[("at", "<", datetime.date(1970, 1, 1))])) == list(range(24))
    with refused(ValueError, "names .*avro', which is not there. Its snapshot may have expired"):
        gl.Dataset(events)


def test_pruning_never_changes_the_rows(events):
    whole, choice = gl.Dataset(events), random.Random(0).choice
    start = datetime.datetime(1969, 12, 31, tzinfo=UTC)
    values = {
        "id": [0, 11, 12, 11.5, 47, 2**63],
        "at": [start, start - datetime.timedelta(microseconds=1), start + datetime.timedelta(days=1)],
        "user": [0, 3, 4, 2**40],
        "country": ["DE", "a/b é", "D", ""],
        "score": [0.1, 0.0, math.nan, 44, math.inf],
        "price": [Decimal("2.75"), 3, 2.751],
    }

    def term():
        name, operator = choice(list(values)), choice(["==", "!=", "<", "<=", ">", ">=", "in", "not in"])
        value = choice(values[name] + ([None] if operator in ("==", "!=") else []))
        return name, operator, choice([[], [value], [value, None], [None]]) if "in" in operator else value

    for _ in range(120):
        filters = [[term() for _ in range(choice([1, 1, 2]))] for _ in range(choice([1, 1, 2]))]
        assert rows(gl.Dataset(events, filters=filters)) == rows(whole.filter(filters)), filters
    score, user = pc.field("score"), pc.field("user")
    for expression in (
        *(score.is_null(nan_is_null=True), ~(score < 1), score > 0.1, score.isin([0.1]), score == 0, user.is_valid()),
        *(user.isin([None, 3]), user.isin(["3"]), user > 3.5, (user == 1) | ~(user < 4), user == pc.field("id")),
    ):
        assert rows(gl.Dataset(events, filters=expression)) == rows(whole.filter(expression)) != [], expression


@pytest.mark.parametrize("as_vectors", [False, True], ids=["files", "vectors"])
def test_position_deletes(table, tmp_path, as_vectors):
    first, second = sorted(data_files(table), key=lambda location: pq.read_table(location)["id"][0].as_py())
    before = gl.Dataset(table, index=tmp_path / "before")
    delete_positions(table, {first: [0, 3], second: [4, 5, 6, 7]}, as_vectors)
    location = delete_positions(table, {first: [0, 3, 9]}, as_vectors)
    append(table, {"id": [20]})
    live = [1, 2, 4, 5, 6, 7, 8, 10, 11, 12, 13, 18, 19, 20]
    for _ in range(2):
        data = gl.Dataset(table, index=tmp_path / "after")
        assert rows(data) == live
        check(data, table.scan())
    assert rows(gl.Dataset(table, filters=[("a", ">", 107)])) == live[6:-1]
    assert sorted(flat(map(rows, data.split("id", [0.5, 0.5])))) == live
    assert (
        rows(gl.Dataset(table, index=tmp_path / "before"))
        == rows(gl.Dataset(table, version=before.version))
        == list(range(20))
    )
    delete_positions(table, {first: range(10)}, as_vectors)
    assert rows(table) == live[7:]

    path = Path(location.removeprefix("file://"))
    contents = path.read_bytes()
    path.write_bytes(contents[:40] + b"\x08" + contents[41:] if as_vectors else contents[:-9])
    with refused(ValueError, "delete file .*deletes.* cut short or damaged"):
        gl.Dataset(table)
    path.unlink()
    with refused(ValueError, "names .*deletes.*, which is not there"):
        gl.Dataset(table)


def test_position_deletes_in_a_partition_of_nan(catalog, tmp_path):
    table = create(catalog, pa.schema({"id": pa.int64(), "score": pa.float32()}))
    with table.update_spec() as update:
        update.add_identity("score")
    path = write_at(tmp_path / "a.parquet", pa.table([[0, 1, 2], [math.nan] * 3], schema=table.schema().as_arrow()))
    entry = {"content": DataFileContent.DATA, "file_format": FileFormat.PARQUET, "partition": Record(math.nan)}
    with table.transaction() as transaction, transaction.update_snapshot().fast_append() as commit:
        commit.append_data_file(
            DataFile.from_args(**entry, record_count=3, file_path=str(path), file_size_in_bytes=path.stat().st_size)
        )
    delete_positions(table, {str(path): [1]})
    assert rows(table) == [0, 2]


def test_position_deletes_in_a_partition_that_a_filter_keeps(events):
    (task,) = events.scan("id < 12").plan_files()
    delete_positions(events, {task.file.file_path: [1, 2]})
    assert rows(gl.Dataset(events, filters=[("at", "<", "1969-12-31"), ("id", "<", 5)])) == [0, 3, 4]


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"content": DataFileContent.EQUALITY_DELETES, "equality_ids": [1]}, "has equality deletes, as in"),
        ({"file_format": FileFormat.ORC}, "has ORC files"),
        ({"file_format": FileFormat.AVRO}, "has AVRO files"),
        ({"key_metadata": b"key"}, "has encrypted files"),
    ],
)
def test_other_files_are_refused_by_name(table, entry, message):
    earlier = gl.Dataset(table).version
    delete_positions(table, {next(iter(data_files(table))): [0]}, **entry)
    for filters in None, [("id", ">=", 0)]:
        with refused(ValueError, message):
            gl.Dataset(table, filters=filters)
    assert len(gl.Dataset(table, version=earlier)) == 20


def test_a_filter_does_not_hide_an_equality_delete_that_may_apply(catalog):
    """An upsert's delete file may hold the new row, of which only the key says what it deletes."""
    table = create(catalog, pa.schema({"id": pa.int64(), "label": pa.int64(), "day": pa.int64()}))
    with table.update_spec() as update:
        update.add_identity("day")
    append(table, {"id": [0], "label": [1], "day": [1]})
    (file,) = append(table, {"id": [1], "label": [1], "day": [2]})
    bounds = {1: (1).to_bytes(8, "little"), 2: bytes(8)}
    upsert = {"equality_ids": [1], "lower_bounds": bounds, "upper_bounds": bounds}
    delete_positions(table, {file: [0]}, content=DataFileContent.EQUALITY_DELETES, **upsert)
    with refused(ValueError, "has equality deletes"):
        gl.Dataset(table, filters=[("label", "==", 1)])
    assert rows(gl.Dataset(table, filters=[("day", "==", 1)])) == [0]


def test_equality_deletes_that_compaction_has_left_behind_do_no_harm(table):
    with table.update_spec() as update:
        update.add_identity("a")
    (location,) = append(table, {"id": [20], "a": [1]})
    file = data_files(table)[location]
    delete_positions(table, {location: [0]}, content=DataFileContent.EQUALITY_DELETES, equality_ids=[1])
    with table.transaction() as transaction, transaction.update_snapshot().overwrite() as overwrite:
        overwrite.delete_data_file(file)
    table.append(pa.table({"id": [21], "a": [1]}))
    assert rows(table) == [*range(20), 21]


def test_an_equality_delete_without_a_partition_applies_to_every_partition(table):
    unpartitioned, _ = data_files(table)
    with table.update_spec() as update:
        update.add_identity("a")
    append(table, {"id": [20], "a": [1]})
    delete_positions(table, {unpartitioned: [0]}, content=DataFileContent.EQUALITY_DELETES, equality_ids=[1])
    with refused(ValueError, "has equality deletes"):
        gl.Dataset(table, filters=[("a", "==", 1)])


def test_other_metadata_and_options_are_refused_by_name(table, tmp_path):
    variant = {"id": 9, "name": "v", "type": "variant", "required": False}
    for change, message in [
        (lambda metadata: metadata["schemas"][0]["fields"].append(variant), "pyiceberg lacks.*variant"),
        (lambda metadata: metadata.update({"format-version": 9}), "format-version.*9|9.*format-version"),
        (lambda metadata: metadata["properties"].update({"encryption.key-id": "k"}), "is encrypted"),
        (lambda metadata: metadata.update({"snapshots": {"key": SECRET}}), "metadata is damaged"),
    ]:
        with refused(ValueError, message) as caught:
            gl.Dataset(edit_metadata(table, change))
        assert SECRET not in str(caught.value)
    for source, options, builtin, message in [
        (table, {"version": 5}, ValueError, f"no snapshot 5.*current one: {table.current_snapshot().snapshot_id}"),
        (table, {"exclude": "*"}, ValueError, "is an Iceberg table.*Leave split= and exclude= out"),
        (table, {"partition_types": {"a": "int64"}}, ValueError, "leave partition_types out"),
        (table, {"filters": [("c", "==", 1)]}, KeyError, "'c'"),
        ([table, table], {}, TypeError, "Pass one table by itself"),
        (table.scan(), {}, TypeError, "DataScan.*filters= and version="),
        ([table.metadata_location, folder_of(table) / "data"], {}, ValueError, "as the only source"),
    ]:
        with refused(builtin, message):
            gl.Dataset(source, **options)


def test_files_that_would_repeat_or_change_rows_are_refused(catalog, tmp_path):
    table, path = create(catalog, pa.schema({"id": pa.int64()})), write_at(tmp_path / "a.parquet", {"id": [1]})
    assert (len(gl.Dataset(table)), gl.Dataset(table).version, gl.Dataset(table).schema.names) == (0, None, ["id"])
    table.add_files([str(path)])
    write_at(path, {"id": [1, 2]})
    with refused(ValueError, "a.parquet' has .* bytes, but had"):
        gl.Dataset(table)
    write_at(path, {"id": [1]})
    table.add_files([str(path)], check_duplicate_files=False)
    with refused(ValueError, "a.parquet' twice"):
        gl.Dataset(table)


def test_a_metadata_file_a_folder_and_a_copy(table, tmp_path):
    folder, metadata = folder_of(table), Path(table.metadata_location.removeprefix("file://"))
    version, everything = table.current_snapshot().snapshot_id, list(range(20))
    for source in metadata, table.metadata_location, StaticTable.from_metadata(str(metadata)):
        assert (rows(source), gl.Dataset(source).version) == (everything, version)
    with refused(ValueError, f"only its catalog knows which metadata file is current.*The newest is '{metadata}'"):
        gl.Dataset(folder)
    assert rows(gl.Dataset(folder, version=table.snapshots()[0].snapshot_id)) == everything[:10]

    copy = shutil.move(folder, tmp_path / "copy")
    (copy / "metadata/version-hint.text").write_text(metadata.name.removesuffix(".metadata.json"))
    assert rows(copy) == rows(gl.Dataset("copy", filesystem=Bucket(tmp_path))) == everything
    for path in sorted((copy / "metadata").glob("*.json")):  # as a file-system table names them, past a stale hint
        path.with_name(f"v{int(path.name[:5]) + 8}.gz.metadata.json").write_bytes(gzip.compress(path.read_bytes()))
        path.unlink()
    (copy / "metadata/version-hint.text").write_text("9")
    assert rows(copy) == everything
    assert rows(copy / "metadata/v9.gz.metadata.json") == everything[:10]


def test_a_table_from_the_java_library():
    """It has an imported file, position deletes, a dropped partition key, renames, a drop and a promotion."""
    data, live = gl.Dataset(ROOT / "tests/frozen/iceberg"), [1, 2, 3, 5, 6, 8, 9, 10]
    days = [19723] * 4 + [19724] * 4
    assert delivered(data) == {"id": live, "c": [10 + i for i in live], "date": days, "e": [None] * 8}
    assert rows(gl.Dataset(ROOT / "tests/frozen/iceberg", filters=[("date", "<", "2024-01-02")])) == live[:4]
    first = gl.Dataset(ROOT / "tests/frozen/iceberg", version=5503460190511260944)
    assert (first.schema.names, delivered(first)["b"]) == (["id", "a", "b", "day"], list(range(20, 32)))


def test_the_manual_s_example(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    exec(re.search(r"```py\n(.*?)```", (ROOT / "docs/tables.md").read_text(), re.DOTALL)[1], {})
    assert sum(map(int, re.findall("[0-9]+", capsys.readouterr().out))) == 40


def test_petastorm_s_filters_take_only_a_key_that_every_file_has(events):
    with refused(ValueError, "filters choose partitions only"):
        make_batch_reader(events.metadata_location, filters=[("country", "=", "DE")])


@pytest.mark.parametrize(
    ("location", "properties", "options"),
    [
        ("s3a://b/t", {"client.access-key-id": "k", "s3.anonymous": "false"}, {"key": "k"}),
        ("gs://b/t", {"gcs.oauth2.token": "t", "s3.endpoint": "e"}, {"token": "t"}),
        ("abfss://c@a.dfs.core.windows.net/t", {"adls.sas-token.a.dfs.core.windows.net": "s"}, {"sas_token": "s"}),
        ("file:/t", {"s3.endpoint": "e", "s3.signer": "s"}, {}),
    ],
)
def test_a_table_gives_only_the_options_of_its_own_store(table, location, properties, options):
    table.metadata, table.io.properties = table.metadata.model_copy(update={"location": location}), properties
    assert store_options(table) == options


def test_format_version_1(catalog):
    table = create(catalog, pa.schema({"id": pa.int64(), "a": pa.int64(), "b": pa.int64()}), **{"format-version": "1"})
    append(table, {"id": [0, 1], "a": [2, 3], "b": [4, 5]})
    swap(table)
    check(gl.Dataset(table), table.scan())


@pytest.mark.parametrize("cache", ["folder", "memory"])
def test_a_cache_serves_no_column_or_row_of_another_version(table, tmp_path, cache):
    options = {"columns": ["id", "a"], "cache": tmp_path / "cache" if cache == "folder" else "host"}
    before = gl.Dataset(table)
    assert by_id(delivered(before, **options))[0] == {"id": 0, "a": 100}
    swap(table)
    assert by_id(delivered(table, **options))[0] == {"id": 0, "a": 200}
    both = delivered(
        gl.Mix({"before": (before, 1), "after": (table, 1)}), **options
    )  # one file, with two meanings in one loader
    assert sorted(both["a"]) == [*range(100, 120), *range(200, 220)]
    with table.update_schema() as update:
        update.delete_column("a")
    with table.update_schema() as update:
        update.add_column("a", t.LongType(), default_value=-1)
    delete_positions(table, dict.fromkeys(data_files(table), (0, 5)))
    assert by_id(delivered(table, **options)) == [{"id": i, "a": -1} for i in range(20) if i % 5]


def test_an_index_pins_the_snapshot_and_its_schema(table, tmp_path):
    index, before = tmp_path / "index", table.scan()
    version = gl.Dataset(table, index=index).version
    swap(table)
    append(table, {"id": [20]})
    shutil.move(folder_of(table) / "metadata", tmp_path / "away")
    data = gl.Dataset(table, index=index)
    assert (data.version, rows(gl.Dataset(table, index=index, filters=[("a", "<", 102)]))) == (version, [0, 1])
    shutil.move(tmp_path / "away", folder_of(table) / "metadata")
    check(data, before)
    with refused(ValueError, f"holds version {version} of the source"):
        gl.Dataset(table, index=index, version=table.current_snapshot().snapshot_id)
    assert json.loads(gzip.decompress(index.read_bytes()))["version"] == 2  # or release 0.1.0 would go by the names


def test_a_state_outlasts_a_rename_but_not_a_name_that_changes_its_meaning(table):
    def loader(**options):
        return gl.Loader(gl.Dataset(table, **options), 3, columns=["id"], shuffle=True, seed=1)

    def resumed(state, **options):
        (fresh := loader(**options)).load_state_dict(state)
        return ids(fresh)

    running, version = loader(), gl.Dataset(table).version
    batches = iter(running)
    next(batches), next(batches)
    state, rest = running.state_dict(), ids(batches)
    with table.update_schema() as update:
        update.rename_column("a", "c").add_column("d", t.StringType())
    assert resumed(state) == rest
    swap(table, "c", "b")
    with refused(ValueError, "saved for other data"):
        resumed(state)
    append(table, {"id": [20]})
    with refused(ValueError, "The state was saved"):
        resumed(state)
    assert resumed(state, version=version) == rest


def test_a_state_of_a_table_that_has_grown_and_renamed_its_partition_key(events):
    def loader(**options):
        return gl.Loader(gl.Dataset(events, **options), 4, columns=["id"], shuffle=True)

    running, version = loader(), gl.Dataset(events).version
    next(batches := iter(running))
    middle, rest, end = running.state_dict(), ids(batches), running.state_dict()
    with events.update_schema() as update:
        update.rename_column("country", "region")
    append(events, {"id": range(48, 52), "at": [None] * 4, "user": [1] * 4, "region": ["FR"] * 4})

    (grown := loader()).load_state_dict(end)
    assert sorted(flat(ids(grown))) == list(range(52))
    with refused(ValueError, f"give the Dataset version={version}"):
        loader().load_state_dict(middle)
    (pinned := loader(version=version)).load_state_dict(middle)
    assert ids(pinned) == rest


def test_a_state_names_the_metadata_file_if_its_snapshot_has_older_names(table):
    with table.update_schema() as update:
        update.rename_column("id", "key")
    running, path = gl.Loader(table, 3, columns={"id": "key"}), table.metadata_location.removeprefix("file://")
    next(batches := iter(running))
    state, rest = running.state_dict(), ids(batches)
    table.append(pa.table({"key": [20]}))
    with refused(ValueError, re.escape(f"give the Dataset source={path!r}")):
        gl.Loader(table, 3, columns={"id": "key"}).load_state_dict(state)
    (pinned := gl.Loader(gl.Dataset(source=path), 3, columns={"id": "key"})).load_state_dict(state)
    assert ids(pinned) == rest


def test_packed_transforms_and_vocabularies(catalog):
    table = create(catalog, pa.schema({"a": pa.list_(pa.int32()), "b": pa.list_(pa.int32()), "word": pa.string()}))
    append(table, {"a": [[1]] * 6, "b": [[2, 3, 4]] * 6, "word": list("xyxzxy")})
    swap(table)
    with table.update_schema() as update:
        update.rename_column("word", "text")
    data = gl.Dataset(table)
    assert flat(batch["a"].tolist() for batch in gl.Loader(gl.Packed(data, "a", 6), 2)) == [[2, 3, 4] * 2] * 3
    whole = gl.Loader(gl.Packed(data, "a", 7, whole=True), 1)
    assert flat(batch["a"].tolist() for batch in whole) == [[2, 3, 4, 2, 3, 4, 0]] * 3
    buckets = gl.Loader(gl.Buckets(data, "a", 6), None)
    assert flat(batch["a"].values.tolist() for batch in buckets) == [[2, 3, 4]] * 6
    assert data.vocabulary("text") == ["x", "y", "z"]
    assert data.statistics(["a"])["a"]["max"] == 4
    assert delivered(data.map(lambda rows: {"n": pc.list_value_length(rows["a"])}, reads=["a"])) == {"n": [3] * 6}


def test_windows_do_not_cross_a_file_that_the_manifests_ruled_out(catalog, tmp_path):
    table = create(catalog, pa.schema({"id": pa.int64(), "keep": pa.bool_()}))
    parts = [{"id": range(3 * i, 3 * i + 3), "keep": [i != 1] * 3} for i in range(3)]
    table.add_files([str(write_at(tmp_path / f"{i}.parquet", part)) for i, part in enumerate(parts)])
    windows = gl.Windows(gl.Dataset(table, filters=[("keep", "==", True)]), 3, time="id")
    assert flat(ids(gl.Loader(windows, 1))) == [[0, 1, 2], [6, 7, 8]]


def test_prepare(table, tmp_path):
    swap(table)
    delete_positions(table, dict.fromkeys(data_files(table), (1,)))
    check(gl.prepare(table, tmp_path / "out", shuffle=True, workers=1), table.scan())
    with table.update_schema() as update:
        update.delete_column("a")
    with table.update_schema() as update:
        update.add_column("a", t.LongType())
    append(table, {"id": []})  # a snapshot of the same files, in a schema of the same names and types
    with refused(ValueError, "output of a different call"):
        gl.prepare(table, tmp_path / "out", shuffle=True, workers=1)
    with refused(ValueError, "lies inside the source"):
        gl.prepare(table, folder_of(table) / "out")


def test_the_commands(table, capsys):
    first = table.snapshots()[0].snapshot_id
    swap(table)
    for options, wanted in ({}, 20), ({"version": first}, 0):
        paths, arguments = source_arguments(gl.Dataset(table, filters=[("a", ">=", 200)], **options))
        main(["inspect", *paths, *arguments, "--json"])
        report = json.loads(capsys.readouterr().out)
        assert (report["rows"], report["table_version"]) == (wanted, gl.Dataset(table, **options).version)


@pytest.mark.slow
def test_dask_workers(table):
    from distributed import Client

    swap(table)
    delete_positions(table, dict.fromkeys(data_files(table), (1, 8)))
    with local_cluster(1) as cluster, Client(cluster) as client:
        data = gl.Dataset(table, filters=[("a", ">", 204)], client=client)
        assert by_id(delivered(data, client=client)) == by_id(expected(table.scan("a > 204").to_arrow()))


def test_a_data_set_can_be_pickled_without_its_catalog(table):
    data = pickle.loads(pickled := pickle.dumps(gl.Dataset(table, filters=[("id", "<", 12)])))
    assert (rows(data.filter([("id", ">", 9)])), b"catalog.db" in pickled) == ([10, 11], False)


def test_a_table_on_s3_brings_its_credentials_and_keeps_them_secret(tmp_path, s3):
    properties = {
        "s3.endpoint": s3.url,
        "s3.access-key-id": KEY,
        "s3.secret-access-key": SECRET,
        "s3.region": "us-east-1",
    }
    properties |= {"warehouse": f"s3://{s3.bucket}/lake", "py-io-impl": "pyiceberg.io.fsspec.FsspecFileIO"}
    catalog = iceberg.open_catalog(tmp_path / "catalog", **properties)
    s3.fs.mkdir(other := f"{s3.bucket}-data")
    schema = pa.schema({"id": pa.int64(), "a": pa.string(), "b": pa.string()})
    table = create(catalog, schema, **{"write.data.path": f"s3://{other}/files", "s3.session-token": "a-token-value"})
    with table.update_spec() as update:
        update.add_identity("a")
    (first, _) = append(table, {"id": range(4), "a": ["a b/é", "a b/é", "z", "z"], "b": list("pqrs")})
    delete_positions(table, {first: [0]})
    with table.update_schema() as update:
        update.rename_column("b", "c")
    catalog.close()

    for _ in range(2):
        check(data := gl.Dataset(table, index=tmp_path / "index"), table.scan(), cache=tmp_path / "cache")
    check(gl.Dataset(table.metadata_location, storage_options=s3.options), table.scan())
    stored = [gzip.decompress((tmp_path / "index").read_bytes()), *map(Path.read_bytes, tmp_path.glob("cache/*/*/*"))]
    shown = [
        *map(repr, stored),
        repr(data),
        repr(data.files),
        repr(data.metadata),
        repr(gl.Loader(data, 1).state_dict()),
    ]
    denial = f"<Error><Code>AccessDenied</Code><Message>no such key {KEY} {SECRET} a-token-value</Message></Error>"
    s3.fault = lambda environ: Response(denial, 403) if environ["REQUEST_METHOD"] == "GET" else None
    with refused(OSError, "Check the credentials.*no such key") as caught:
        gl.Dataset(table)
    assert len(stored) > 1
    for secret in KEY, SECRET, "a-token-value":
        assert not any(secret in text for text in [*shown, str(caught.value), repr(caught.value.__context__)])

    s3.fault = None
    metadata = json.loads(s3.fs.cat_file(table.metadata_location))
    metadata["snapshots"][-1]["manifest-list"] = str(tmp_path / "index")
    s3.fs.pipe_file(edited := f"s3://{s3.bucket}/edited.metadata.json", json.dumps(metadata).encode())
    with refused(ValueError, "has files in another kind of store"):
        gl.Dataset(edited, storage_options=s3.options)
    table.io.properties["s3.signer"] = "S3V4RestSigner"
    with refused(ValueError, "through 's3.signer'.*storage_options="):
        gl.Dataset(table)
    assert len(gl.Dataset(table, storage_options=s3.options)) == 3
