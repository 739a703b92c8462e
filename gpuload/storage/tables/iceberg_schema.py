"""Translating an Iceberg schema into an Arrow schema and a column mapping."""

import uuid
from collections.abc import Container, Iterable, Iterator, Sequence
from typing import Any

import pyarrow as pa
from pyiceberg.io.pyarrow import schema_to_pyarrow
from pyiceberg.schema import index_by_id, index_by_name
from pyiceberg.types import ListType, MapType, StructType

from gpuload.storage.tables.column_mapping import ColumnMapping, MappedField

# pyiceberg prefers large types. These are what Parquet's own types are read as, so the decoders need not convert them.
_AS_STORED = {pa.large_string(): pa.string(), pa.large_binary(): pa.binary()}


def arrow_schema(schema: Any, all_schemas: Iterable[Any]) -> pa.Schema:
    nullable = once_optional_ids(schema, all_schemas)
    return pa.schema(_arrow_field(field, nullable) for field in schema.fields)


def once_optional_ids(schema: Any, all_schemas: Iterable[Any]) -> set[int]:
    """Return the required fields that may be null all the same, in files from when they were optional or absent."""
    fields = index_by_id(schema)
    structs = {id_: field.field_type for id_, field in fields.items() if isinstance(field.field_type, StructType)}
    required = {id_ for id_, field in fields.items() if field.required}
    found = set[int]()
    for earlier in map(index_by_id, all_schemas if required else ()):
        found.update(id_ for id_, field in earlier.items() if field.optional)
        # A field that came together with its struct was never absent from it.
        for struct in schema, *(struct for id_, struct in structs.items() if id_ in earlier):
            added = (field for field in struct.fields if field.field_id not in earlier)
            found.update(field.field_id for field in added if field.initial_default is None)
    return found & required


def column_mapping(schema: Any, name_mapping: Any, snapshot_schema: Any) -> ColumnMapping:
    """`name_mapping` is the table's, for imported files, or None. `snapshot_schema` is the one of the last commit."""
    earlier_ids = index_by_name(snapshot_schema)
    reused = [f"{name}={id_}" for name, id_ in index_by_name(schema).items() if earlier_ids.get(name, id_) != id_]
    return ColumnMapping.of(_mapped_fields(schema.fields, list(name_mapping or ())), reused)


def value_text(value: Any, field_type: Any) -> str | None:
    """Spell a partition's value or a default in the way that `parquet.conform.partition_value` parses."""
    if value is None:
        return None
    if isinstance(value, bytes | uuid.UUID):
        return (value if isinstance(value, bytes) else value.bytes).decode(errors="surrogateescape")
    return str(pa.scalar(value, _arrow_type(field_type)).cast(pa.string()).as_py())


def _arrow_field(field: Any, nullable: Container[int]) -> pa.Field:
    return pa.field(field.name, _arrow_type(field.field_type, nullable), field.optional or field.field_id in nullable)


def _arrow_type(field_type: Any, nullable: Container[int] = ()) -> pa.DataType:
    if isinstance(field_type, StructType):
        return pa.struct(_arrow_field(field, nullable) for field in field_type.fields)
    if isinstance(field_type, ListType):
        return pa.list_(_arrow_field(field_type.element_field, nullable))
    if isinstance(field_type, MapType):
        return pa.map_(_arrow_field(field_type.key_field, ()), _arrow_field(field_type.value_field, nullable))
    arrow_type = schema_to_pyarrow(field_type)
    return arrow_type if isinstance(arrow_type, pa.BaseExtensionType) else _AS_STORED.get(arrow_type, arrow_type)


def _mapped_fields(fields: Iterable[Any], entries: Sequence[Any]) -> Iterator[MappedField]:
    """`entries` are the name mapping's, at the level of `fields`. If several have one name, the first counts."""
    by_id = {entry.field_id: entry for entry in entries}
    owners = {name: entry.field_id for entry in reversed(entries) for name in entry.names}
    for field in fields:
        entry = by_id.get(field.field_id)
        names, inner_entries = ((), ()) if entry is None else (entry.names, entry.fields)
        yield MappedField(
            name=field.name,
            id=field.field_id,
            stored_names=tuple(name for name in names if owners[name] == field.field_id),
            default=value_text(field.initial_default, field.field_type),
            children=_children(field.field_type, inner_entries),
        )


def _children(field_type: Any, entries: Sequence[Any]) -> tuple[MappedField, ...]:
    if isinstance(field_type, StructType):
        return tuple(_mapped_fields(field_type.fields, entries))
    if isinstance(field_type, MapType):
        return tuple(_mapped_fields([field_type.key_field, field_type.value_field], entries))
    if isinstance(field_type, ListType):
        return next(_mapped_fields([field_type.element_field], entries)).children
    return ()
