import datetime
import json
import shutil
import struct
import uuid
import zlib

import pyarrow as pa
import pytest
from deltalake import DeltaTable, write_deltalake

import gpuload as gl
from tests.bucket import Bucket
from tests.support import PUBLIC, flat, ids, needs_public, refused, write_at
from tests.values import FILL, delivered, expected

UTC = datetime.UTC


@pytest.fixture(params=["local", "remote"])
def dataset(request):
    def make(folder, **options):
        if request.param == "local":
            return gl.Dataset(folder, **options)
        return gl.Dataset(folder.name, filesystem=Bucket(folder.parent), **options)

    return make


def rows(data):
    return sorted(flat(ids(gl.Loader(data, 7, columns=["id"], shuffle=True))))


def commit(folder, version, *actions):
    (folder / "_delta_log").mkdir(exist_ok=True, parents=True)
    (folder / f"_delta_log/{version:020}.json").write_text("\n".join(map(json.dumps, actions)))


def by_hand(folder, features, configuration, metadata=None, **added):
    """A table of the ids 0 to 49, with what deltalake cannot write."""
    path = write_at(folder / "a b.parquet", {"id": range(50)}, 13)
    schema = {
        "type": "struct",
        "fields": [{"name": "id", "type": "long", "nullable": True, "metadata": metadata or {}}],
    }
    table = {"id": "x", "format": {"provider": "parquet", "options": {}}, "partitionColumns": []}
    file = {"path": "a%20b.parquet", "partitionValues": {}, "size": path.stat().st_size, "modificationTime": 0}
    versions = {"minReaderVersion": 3, "minWriterVersion": 7}
    commit(
        folder,
        0,
        {"protocol": versions | {"readerFeatures": features, "writerFeatures": features}},
        {"metaData": table | {"schemaString": json.dumps(schema), "configuration": configuration}},
        {"add": file | {"dataChange": True, "stats": '{"numRecords": 50}'} | added},
    )
    return folder


def test_the_log_is_followed_and_one_version_is_pinned(tmp_path, dataset):
    table = tmp_path / "table"
    for start in range(0, 50, 10):
        write_deltalake(table, pa.table({"id": range(start, start + 10)}), mode="append")
        DeltaTable(table).create_checkpoint()
    DeltaTable(table).delete("id % 10 = 3")
    pinned, live = dataset(table, index=tmp_path / "index"), [i for i in range(50) if i % 10 != 3]
    state = gl.Loader(pinned, 7).state_dict()
    write_deltalake(table, pa.table({"id": [99]}), mode="overwrite")

    assert (pinned.version, rows(pinned), rows(dataset(table, index=tmp_path / "index"))) == (5, live, live)
    assert (rows(dataset(table)), rows(dataset(table, version=1))) == ([99], list(range(20)))
    gl.Loader(dataset(table, version=5), 7).load_state_dict(state)
    with refused(ValueError, "saved for other data"):
        gl.Loader(dataset(table), 7).load_state_dict(state)
    with refused(ValueError, "holds version 5 of the source, and not version=6"):
        dataset(table, index=tmp_path / "index", version=6)
    with refused(ValueError, "version 77 of the Delta table"):
        dataset(table, version=77)
    DeltaTable(table).vacuum(retention_hours=0, dry_run=False, enforce_retention_duration=False)
    with refused(ValueError, "may have been vacuumed"):
        dataset(table, version=5)


def test_partitions_and_added_columns_have_the_table_s_types(tmp_path, dataset):
    when = datetime.datetime(1970, 1, 1, 0, 0, 0, 5, UTC)
    keys = {"zip": ["007", "a b/%é", None], "_n": pa.array([1, 2, 2], "int8"), "when": [when] * 3}
    write_deltalake(tmp_path / "t", pa.table({"id": [0, 1, 2], **keys}), partition_by=list(keys))
    later = pa.table({"id": [3, 4, 5], **keys, "new": [0.5] * 3})
    write_deltalake(tmp_path / "t", later, mode="append", schema_mode="merge")
    data = dataset(tmp_path / "t", filters=[("_n", "==", 2), ("id", "!=", 4)])
    assert data.schema.types == [pa.int64(), pa.string(), pa.int8(), pa.timestamp("us", "UTC"), pa.float64()]
    found = sorted(zip(*delivered(data).values(), strict=True))
    assert found == [(1, "a b/%é", 2, 5, "1.0"), (2, None, 2, 5, "1.0"), (5, None, 2, 5, "0.5")]
    assert delivered(dataset(tmp_path / "t", filters=[("zip", "==", "007")]))["zip"] == ["007"] * 2
    with refused(ValueError, "leave partition_types out"):
        dataset(tmp_path / "t", partition_types={"zip": "int64"})


def test_an_empty_table(tmp_path, dataset):
    DeltaTable.create(tmp_path / "t", pa.schema({"id": pa.int64(), "k": pa.string()}), partition_by=["k"])
    data = dataset(tmp_path / "t")
    assert (len(data), data.schema.names) == (0, ["id", "k"])


def test_deletion_vectors_are_honoured(tmp_path, dataset):
    gone, name = [0, 12, 13, 14, 30, *range(39, 50)], uuid.UUID(int=0)
    bitmap = struct.pack(f"<IQI IIHHI{len(gone)}H", 1681511377, 1, 0, 12346, 1, 0, len(gone) - 1, 16, *gone)
    vector = {
        "storageType": "u",
        "pathOrInlineDv": "0" * 20,
        "offset": 1,
        "sizeInBytes": len(bitmap),
        "cardinality": len(gone),
    }
    table = by_hand(tmp_path / "a table", ["deletionVectors"], {}, deletionVector=vector)
    stored = b"\1" + struct.pack(">I", len(bitmap)) + bitmap + struct.pack(">I", zlib.crc32(bitmap))
    (table / f"deletion_vector_{name}.bin").write_bytes(stored)
    live = [i for i in range(50) if i not in gone]
    for _ in range(2):
        data = dataset(table, index=tmp_path / "index")
        assert (len(data), rows(data), rows(data.filter([("id", ">", 12)]))) == (len(live), live, live[11:])
    keyed = data.map(lambda batch: {"key": batch["id"].to_numpy() // 20}, passthrough=True)
    (batch,) = gl.Loader(gl.Groups(keyed, "key"), 9, columns={"id": gl.Ragged("id")})
    assert [part.tolist() for part in batch["id"]] == [live, [0, 16, 34]]
    assert len(gl.Windows(data, 20, skip_filtered=True)) == len(live) - 19
    widened = by_hand(tmp_path / "widened", ["deletionVectors", "typeWidening"], {}, deletionVector=vector)
    (widened / f"deletion_vector_{name}.bin").write_bytes(stored)
    with refused(ValueError, "has deletion vectors and uses 'typeWidening'.* REORG TABLE"):
        dataset(widened)
    (table / f"deletion_vector_{name}.bin").unlink()
    with refused(ValueError, "Cannot read the Delta table"):
        dataset(table)


def alter(folder, change):
    """Commit what `change` does to the schema's fields and the rest of the metadata, as ALTER TABLE would."""
    commits = sorted(folder.glob("_delta_log/*.json"))
    actions = [json.loads(line) for path in commits for line in path.read_text().splitlines()]
    metadata = [action["metaData"] for action in actions if "metaData" in action][-1]
    schema = json.loads(metadata["schemaString"])
    change(schema["fields"], metadata)
    commit(folder, len(commits), {"metaData": metadata | {"schemaString": json.dumps(schema)}})


@pytest.mark.parametrize(
    ("stored", "old", "new", "value"),
    [
        (pa.int32(), "integer", "long", 2),
        (pa.int32(), "integer", "double", 2.0),
        (pa.int32(), "integer", "decimal(12,2)", 2),
        (pa.int8(), "byte", "decimal(10,0)", 2),
        (pa.date32(), "date", "timestamp_ntz", datetime.datetime(1970, 1, 3)),
    ],
)
def test_type_widening_in_a_table_that_allows_deletion_vectors(tmp_path, stored, old, new, value):
    features, changes = ["deletionVectors", "timestampNtz", "typeWidening"], [{"fromType": old, "toType": new}]
    table = by_hand(tmp_path / "t", features, {}, {"delta.typeChanges": changes})
    write_at(table / "a b.parquet", {"id": pa.array([1, 2], stored)})
    alter(table, lambda fields, _: fields[0].update(type=new))
    wanted = pa.table({"id": [value]}, gl.Dataset(table).schema)
    assert delivered(gl.Dataset(table, filters=[("id", ">=", value)])) == expected(wanted)


def swap_names(first, second):
    first["name"], second["name"] = second["name"], first["name"]


@pytest.mark.parametrize("mode", ["name", "id"])
def test_column_mapping(tmp_path, dataset, mode):
    point, table = pa.struct({"x": pa.int64(), "y": pa.int64()}), tmp_path / "t"
    points = [{"x": i, "y": -i} for i in range(4)]
    columns = {"id": [0, 1, 2, 3], "a": [10, 11, 12, 13], "b": [20, 21, 22, 23], "day": [1, 1, 2, 2], "point": points}
    columns["path"] = [[one] for one in points]
    columns["marks"] = pa.array([[("m", one)] for one in points], pa.map_(pa.string(), point))
    write_deltalake(table, pa.table(columns), partition_by=["day"], configuration={"delta.columnMapping.mode": mode})

    def row(number, **options):
        data = dataset(table, filters=[("id", "==", number)], **options)
        return {name: values[0] for name, values in delivered(data, cache=tmp_path / "cache").items()}

    original = {
        "id": 2,
        "a": 12,
        "b": 22,
        "day": 2,
        "point": points[2],
        "path": [points[2]],
        "marks": [["m", points[2]]],
    }
    assert row(2) == row(2, index=tmp_path / "index") == original

    def rename(fields, metadata):
        swap_names(fields[1], fields[2])
        fields[3]["name"], metadata["partitionColumns"] = "the day", ["the day"]
        for inner in fields[4]["type"], fields[5]["type"]["elementType"], fields[6]["type"]["valueType"]:
            swap_names(*inner["fields"])

    alter(table, rename)
    swapped = {"x": -2, "y": 2}
    nested = {"point": swapped, "path": [swapped], "marks": [["m", swapped]]}
    assert row(2) == {"id": 2, "a": 22, "b": 12, "the day": 2} | nested
    assert rows(dataset(table, filters=[("a", ">", 20), ("the day", "==", 1)])) == [1]

    def drop_and_add(fields, metadata):
        fields[2]["metadata"] = {"delta.columnMapping.id": 99, "delta.columnMapping.physicalName": "col-99"}
        metadata["configuration"]["delta.columnMapping.maxColumnId"] = "99"

    alter(table, drop_and_add)
    assert rows(dataset(table, filters=[("a", "==", None)])) == [0, 1, 2, 3]
    assert row(2)["a"] == FILL
    assert row(2, version=0) == row(2, index=tmp_path / "index") == original


def test_column_mapping_by_name_of_files_from_before_it_was_turned_on(tmp_path, dataset):
    mapped = {"delta.columnMapping.id": 7, "delta.columnMapping.physicalName": "id"}
    table = by_hand(tmp_path / "t", ["columnMapping"], {"delta.columnMapping.mode": "name"}, mapped)
    alter(table, lambda fields, _: fields[0].update(name="key"))
    assert delivered(dataset(table)) == {"key": list(range(50))}


def test_a_renamed_int96_column_keeps_its_nanoseconds(tmp_path):
    mapped = {"delta.columnMapping.id": 1, "delta.columnMapping.physicalName": "id"}
    table = by_hand(tmp_path / "t", ["columnMapping"], {"delta.columnMapping.mode": "name"}, mapped)
    write_at(
        table / "a b.parquet", {"id": pa.array([1000, 1500], "timestamp[ns]")}, use_deprecated_int96_timestamps=True
    )
    alter(table, lambda fields, _: fields[0].update(name="at", type="timestamp"))
    with refused(ValueError, "'at' has a time .* with finer digits"):
        delivered(table)


def test_what_cannot_be_honoured_is_refused_by_name(tmp_path, dataset):
    mapped = {"delta.columnMapping.id": 1, "delta.columnMapping.physicalName": "col-1"}
    with refused(ValueError, "a b.parquet' gives no field id for 'id'"):
        dataset(by_hand(tmp_path / "a", ["columnMapping"], {"delta.columnMapping.mode": "id"}, mapped))
    mapped["delta.columnMapping.physicalName"] = "ID"
    with refused(ValueError, "Column 'ID' in the table's schema is spelled 'id' in"):
        dataset(by_hand(tmp_path / "d", ["columnMapping"], {"delta.columnMapping.mode": "name"}, mapped))
    with refused(ValueError, "fromTheFuture"):
        dataset(by_hand(tmp_path / "b", ["fromTheFuture"], {}))
    with refused(ValueError, "shallow clone"):
        dataset(by_hand(tmp_path / "c", [], {}, path=(tmp_path / "a/a b.parquet").as_uri()))


def test_a_table_on_s3(tmp_path, s3):
    write_deltalake(tmp_path / "t", pa.table({"id": range(9), "k": ["a:b", "c", "d"] * 3}), partition_by=["k"])
    DeltaTable(tmp_path / "t").delete("id < 2")
    s3.fs.put(str(tmp_path / "t"), f"{s3.bucket}/t", recursive=True)
    assert rows(gl.Dataset(f"s3://{s3.bucket}/t", storage_options=s3.options)) == list(range(2, 9))


@needs_public
@pytest.mark.parametrize(
    ("name", "column", "values"),
    [
        ("simple_table", "id", [5, 7, 9]),
        ("table-with-dv-small", "value", list(range(1, 9))),
        ("simple_table_with_checkpoint", "version", [0, *range(10)]),
        ("delta-0.8.0-partitioned", "day", ["1", "20", "20", "3", "4", "5", "5"]),
        ("delta-0.8.0-null-partition", "k", ["A", None]),
        ("table_with_edge_timestamps", "BIG_DATE", [253402128000000000, 253402214400000000]),
    ],
)
def test_tables_that_spark_wrote(tmp_path, dataset, name, column, values):
    found = delivered(dataset(shutil.copytree(PUBLIC / "delta" / name, tmp_path / name)))
    assert sorted(found[column], key=str) == values


def test_windows_do_not_join_files_whose_order_is_unknown(tmp_path):
    for start in 0, 5:
        write_deltalake(tmp_path, pa.table({"s": [start] * 5, "id": range(5)}), mode="append")
    assert len(gl.Windows(tmp_path, 3, by="s")) == 6
    with refused(ValueError, "Name a column with time=. A Delta table's files have random names"):
        gl.Windows(tmp_path, 3)
