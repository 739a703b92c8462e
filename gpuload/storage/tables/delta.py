"""Reads one version of a Delta table: its live files, their partition values and their deleted rows."""

import re
import tempfile
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import pyarrow as pa

from gpuload.errors import DataError, Error, OptionError, one_line, quoted_list
from gpuload.storage.access import Location
from gpuload.storage.files import File, deleted_bitmap, find_file
from gpuload.storage.names import natural_sort_key
from gpuload.storage.tables.column_mapping import ColumnMapping, MappedField
from gpuload.threads import thread_map

# A variant column is refused later, by its type.
_SUPPORTED_FEATURES = {
    "columnMapping",
    "deletionVectors",
    "timestampNtz",
    "v2Checkpoint",
    "vacuumProtocolCheck",
    "variantType",
    "typeWidening",
    "typeWidening-preview",
    "variantType-preview",
}
_REQUESTS = 32


def read_table(location: Location, listed_files: list[File], version: int | None) -> tuple[list[File], pa.Schema, int]:
    """Return the table's files, schema and version. `listed_files` has everything in the table's folder."""
    try:
        import deltalake
    except ImportError:
        raise OptionError(
            f"{location.path!r} is a Delta table, whose log needs another package. Run: pip install deltalake"
        ) from None
    # A remote log is downloaded first, so that all requests go through our client, with its options and retries.
    with tempfile.TemporaryDirectory() as scratch:
        folder = scratch if location.store.remote else location.path
        by_name = {file.path[len(location.path) + 1 :]: file for file in listed_files}
        try:
            if location.store.remote:
                _download(by_name, _needed_log_files(list(by_name), version), scratch)
            table = deltalake.DeltaTable(folder, version=version)
            _check_readable(location.path, table)
            schema, added = pa.schema(table.schema().to_arrow()), pa.table(table.get_add_actions())
            mapping = _column_mapping(location.path, table, schema)
            if location.store.remote and _has_deletion_vectors(added):
                _download(
                    by_name, [name for name in by_name if re.search(r"deletion_vector_[^/]*\.bin$", name)], scratch
                )
            deleted = _deleted_rows(location.path, table, added)
            keys = {key: _partition_values(added, key) for key in table.metadata().partition_columns if len(added)}
        except (Error, MemoryError):
            raise
        except Exception as error:
            which = "" if version is None else f"version {version} of "
            message = one_line(error).replace(scratch, location.path)
            raise DataError(
                f"Cannot read {which}the Delta table {location.path!r}. deltalake said: {message!r}"
            ) from None

    files = []
    for row, name in enumerate(map(unquote, added["path"].to_pylist())):
        if re.match(r"/|\w+:/", name) or ".." in name.split("/"):
            raise OptionError(
                f"The Delta table {location.path!r} has files outside its folder, as a shallow clone does, and those "
                "cannot be read. Use a deep clone."
            )
        # The listing lacks a file that was added after it, or whose name looks like bookkeeping.
        path = f"{location.path}/{name}"
        if not (file := by_name.get(name) or find_file(location.store, path)):
            raise DataError(
                f"The log of the Delta table names {path!r}, which is not there. It may have been vacuumed."
            )
        partition = tuple((key, values[row]) for key, values in keys.items())
        files.append(replace(file, partition=partition, deleted=deleted[row], column_mapping=mapping))
    return sorted(files, key=lambda file: natural_sort_key(file.path)), schema, int(table.version())


def _needed_log_files(names: list[str], version: int | None) -> list[str]:
    """Return the log's files from the second-last checkpoint on, since the last one may be unfinished."""
    log = [name for name in names if name.startswith("_delta_log/")]
    numbers = {name: int(match[1]) for name in log if (match := re.match(r"_delta_log/([0-9]{20})\.", name))}
    numbers = {name: number for name, number in numbers.items() if version is None or number <= version}
    checkpoints = sorted({number for name, number in numbers.items() if ".checkpoint." in name})
    first = checkpoints[-2] if len(checkpoints) > 1 else 0
    return [name for name in log if numbers.get(name, -1) >= first or name.startswith("_delta_log/_sidecars/")]


def _download(by_name: dict[str, File], names: list[str], folder: str) -> None:
    def copy(name: str) -> None:
        file, target = by_name[name], Path(folder, name)
        if ".." not in target.parts:
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_bytes(file.read(0, file.size))

    thread_map("gpuload-fetch", _REQUESTS, copy, names)


def _check_readable(path: str, table: Any) -> None:
    if unknown := sorted(set(table.protocol().reader_features or ()) - _SUPPORTED_FEATURES):
        raise OptionError(
            f"The Delta table {path!r} uses {quoted_list(unknown)}, which cannot be read. Write a copy without that "
            "feature."
        )


def _column_mapping(path: str, table: Any, schema: pa.Schema) -> ColumnMapping | None:
    mode, protocol = table.metadata().configuration.get("delta.columnMapping.mode", "none").lower(), table.protocol()
    # The property means nothing unless the protocol has the feature.
    if mode == "none" or not (protocol.min_reader_version == 2 or "columnMapping" in (protocol.reader_features or ())):
        return None
    if mode not in ("name", "id"):
        raise OptionError(
            f"The Delta table {path!r} uses column mapping in mode {mode!r}, which cannot be read. Write a copy "
            "without it."
        )
    return ColumnMapping.of(_mapped_fields(schema, mode))


def _mapped_fields(fields: Iterable[pa.Field], mode: str) -> tuple[MappedField, ...]:
    def mapped(field: pa.Field) -> MappedField:
        children = _children(field.type, mode)
        if mode == "id":
            return MappedField(field.name, id=int(field.metadata[b"delta.columnMapping.id"]), children=children)
        stored_name = field.metadata[b"delta.columnMapping.physicalName"].decode()
        return MappedField(field.name, stored_names=(stored_name,), children=children)

    return tuple(map(mapped, fields))


def _children(arrow_type: pa.DataType, mode: str) -> tuple[MappedField, ...]:
    if pa.types.is_struct(arrow_type):
        return _mapped_fields(arrow_type, mode)
    if pa.types.is_map(arrow_type):
        parts = {"key": arrow_type.key_type, "value": arrow_type.item_type}
        return tuple(MappedField(name, children=_children(part, mode)) for name, part in parts.items())
    return _children(arrow_type.value_type, mode) if pa.types.is_list(arrow_type) else ()


def _partition_values(added: pa.Table, key: str) -> list[str | None]:
    return list(added["partition"].combine_chunks().field(key).cast(pa.string()).to_pylist())


def _has_deletion_vectors(added: pa.Table) -> bool:
    """The column is there whenever the table allows them, as Databricks' tables do by default."""
    return "deletion_vector" in added.schema.names and any(added["deletion_vector"].to_pylist())


def _read_deletion_vectors(path: str, table: Any) -> pa.RecordBatchReader:
    try:
        return pa.RecordBatchReader.from_stream(table.deletion_vectors())
    except Exception as error:
        if "TypeWidening" not in str(error):
            raise
        raise OptionError(
            f"The Delta table {path!r} has deletion vectors and uses 'typeWidening', and deltalake cannot read both. "
            "Have the deleted rows removed from its files, as REORG TABLE ... APPLY (PURGE) does."
        ) from None


def _deleted_rows(path: str, table: Any, added: pa.Table) -> list[bytes]:
    """Return the value of `File.deleted` for each added file."""
    if not _has_deletion_vectors(added):
        if "deletionVectors" in (table.protocol().reader_features or ()) and not hasattr(table, "deletion_vectors"):
            raise NotImplementedError("deletion vectors need a newer deltalake")
        return [b""] * len(added)
    root, by_name = unquote(table.table_uri.rstrip("/")), {}
    for batch in _read_deletion_vectors(path, table):
        for uri, kept in zip(batch["filepath"].to_pylist(), batch["selection_vector"], strict=True):
            mask = ~kept.values.to_numpy(zero_copy_only=False)
            by_name[unquote(uri)[len(root) + 1 :]] = int(mask.sum()), deleted_bitmap(mask)
    deleted = []
    for name, vector in zip(added["path"].to_pylist(), added["deletion_vector"].to_pylist(), strict=True):
        count, bitmap = by_name.get(unquote(name), (0, b""))
        if count != (vector["cardinality"] if vector else 0):
            raise ValueError(f"the deletion vector of {name!r} does not match the log")
        deleted.append(bitmap)
    return deleted
