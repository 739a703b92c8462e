"""Iceberg tables for tests. pyiceberg writes them, apart from delete files, which are written here as the spec says."""

import json
import struct
import uuid
import zlib
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from pyiceberg.catalog.sql import SqlCatalog
from pyiceberg.manifest import (
    DataFile,
    DataFileContent,
    FileFormat,
    ManifestContent,
    ManifestEntry,
    ManifestEntryStatus,
    ManifestWriterV2,
)
from pyiceberg.table.snapshots import Operation
from pyiceberg.table.update.snapshot import _FastAppendFiles
from pyroaring import BitMap

import gpuload as gl
from gpuload.dataset.scans import first_rows


def open_catalog(folder, **properties):
    """Call `close` on it."""
    folder.mkdir(exist_ok=True, parents=True)
    catalog = SqlCatalog("test", uri=f"sqlite:///{folder}/catalog.db", **{"warehouse": folder.as_uri()} | properties)
    catalog.create_namespace("db")
    return catalog


def create(catalog, schema, **properties):
    return catalog.create_table(
        f"db.t{uuid.uuid4().hex[:8]}", schema, properties={"write.parquet.row-group-limit": "4"} | properties
    )


def append(table, rows):
    """`rows` is a dict of columns. Return the location of each new file."""
    before = set(data_files(table))
    schema = table.schema().as_arrow()
    table.append(pa.table(rows, pa.schema(map(schema.field, rows))))
    return sorted(set(data_files(table)) - before)


def data_files(table):
    return {task.file.file_path: task.file for task in table.scan().plan_files()}


def folder_of(table):
    return Path(table.location().removeprefix("file://"))


def as_table(data):
    """A data set's rows, as filters and transforms see them."""
    index = gl.Dataset(data)._index if not isinstance(data, gl.Dataset) else data._index
    batches = [batch for _, batch in first_rows(index, index.info.schema.names, 3)]
    return pa.Table.from_batches([batch.cast(index.info.schema) for batch in batches], index.info.schema)


def edit_metadata(table, change):
    """Write a copy of the metadata file, in which `change` has done what pyiceberg cannot. Return its path."""
    path = Path(table.metadata_location.removeprefix("file://"))
    change(metadata := json.loads(path.read_text()))
    (edited := path.with_name(f"edited-{uuid.uuid4().hex}.metadata.json")).write_text(json.dumps(metadata))
    return edited


def keep_only_ids(table):
    """Replace each file by one that has only the column `id`, in the same partition."""
    with table.transaction() as transaction, transaction.update_snapshot().overwrite() as overwrite:
        for location, file in data_files(table).items():
            path = Path(location.removeprefix("file://"))
            pq.write_table(pq.ParquetFile(path).read(["id"]), path := path.with_name("ids.parquet"))
            kept = {name: getattr(file, name) for name in ("content", "file_format", "partition", "record_count")}
            overwrite.delete_data_file(file)
            overwrite.append_data_file(
                DataFile.from_args(**kept, file_path=str(path), file_size_in_bytes=path.stat().st_size)
            )


def delete_positions(table, positions, as_vectors=False, **entry):
    """Commit one delete file. `positions` has rows by the location of their data file; those share a partition."""
    location = f"{table.location()}/data/{uuid.uuid4().hex}-deletes.{'puffin' if as_vectors else 'parquet'}"
    contents = _puffin(positions) if as_vectors else _parquet(positions)
    with table.io.new_output(location).create() as stream:
        stream.write(contents)
    example = data_files(table)[next(iter(positions))]
    defaults = {
        "content": DataFileContent.POSITION_DELETES,
        "file_path": location,
        "file_format": FileFormat.PUFFIN if as_vectors else FileFormat.PARQUET,
        "partition": example.partition,
        "record_count": sum(map(len, positions.values())),
        "file_size_in_bytes": len(contents),
    }
    with table.transaction() as transaction, _AddDeletes(Operation.DELETE, transaction, table.io) as commit:
        commit.file, commit.spec = DataFile.from_args(**defaults | entry), table.specs()[example.spec_id]
    return location


def _parquet(positions):
    rows = sorted((location, row) for location, numbers in positions.items() for row in numbers)
    fields = [("file_path", pa.string(), "2147483546"), ("pos", pa.int64(), "2147483545")]
    schema = pa.schema(pa.field(name, kind, False, {"PARQUET:field_id": number}) for name, kind, number in fields)
    pq.write_table(pa.table(list(map(list, zip(*rows, strict=True))), schema), sink := pa.BufferOutputStream(), 3)
    return sink.getvalue().to_pybytes()


def _puffin(positions):
    contents, blobs = b"PFA1", []
    for location, rows in positions.items():
        vector = b"\xd1\xd3\x39\x64" + struct.pack("<QI", 1, 0) + BitMap(rows).serialize()
        blob = struct.pack(">I", len(vector)) + vector + struct.pack(">I", zlib.crc32(vector))
        blobs.append(
            {"type": "deletion-vector-v1", "fields": [2147483645], "snapshot-id": -1, "sequence-number": -1}
            | {"offset": len(contents), "length": len(blob)}
            | {"properties": {"referenced-data-file": location, "cardinality": str(len(rows))}}
        )
        contents += blob
    footer = json.dumps({"blobs": blobs}).encode()
    return contents + b"PFA1" + footer + struct.pack("<II", len(footer), 0) + b"PFA1"


class _DeleteManifestWriter(ManifestWriterV2):
    def content(self):
        return ManifestContent.DELETES

    @property
    def _meta(self):
        return super()._meta | {"content": "deletes"}


class _AddDeletes(_FastAppendFiles):
    def _manifests(self):
        metadata, output = self._transaction.table_metadata, self.new_manifest_output()
        with _DeleteManifestWriter(self.spec, metadata.schema(), output, self.snapshot_id, "null") as writer:
            writer.add(
                ManifestEntry.from_args(
                    status=ManifestEntryStatus.ADDED, snapshot_id=self.snapshot_id, data_file=self.file
                )
            )
        return [writer.to_manifest_file(), *self._existing_manifests()]
