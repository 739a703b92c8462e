"""Giving a file's columns the names that its table has for them now.

A `Footer` applies this to the file's schema, so the code that plans, prunes and decodes sees only the table's names.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import pyarrow as pa

from gpuload.errors import DataError
from gpuload.storage.tables.column_mapping import MappedField


class Rename(NamedTuple):
    """What changes in one stored field. As in a `MappedField`, lists are passed through and maps have two children."""

    stored_name: str
    name: str
    children: "Renames"


Renames = tuple[Rename, ...]  # fields in which nothing changes are left out


def find_renames(stored: Iterable[pa.Field], fields: Sequence[MappedField], path: str) -> Renames:
    """Match the columns of the file at `path`, or the fields of one of its structs, with the table's."""
    stored = list(stored)
    by_id = {field.id: field for field in fields if field.id is not None}
    by_name = {name: field for field in fields for name in field.stored_names}
    ids = [_field_id(field) if by_id else None for field in stored]
    if stored and not by_name and ids.count(None) == len(ids):
        raise DataError(
            f"{path!r} gives no field id for {stored[0].name!r}, and its table has no name mapping for it, so its "
            "columns cannot be told apart. Rewrite the file through the table, or in Iceberg set the table's property "
            "'schema.name-mapping.default'."
        )
    if not by_id:
        _check_name_case(stored, by_name, path)
    renames = []
    for field, field_id in zip(stored, ids, strict=True):
        if match := by_name.get(field.name) if field_id is None else by_id.get(field_id):
            renames.append(Rename(field.name, match.name, _renames_inside(field.type, match.children, path)))
        else:  # Another column may have taken its name.
            renames.append(Rename(field.name, f"{field.name} (not in the table)", ()))
    return _changed(renames)


def stored_names(path: Sequence[str], renames: Renames) -> tuple[str, ...]:
    """Return the file's own names for a column and for the fields that `path` names inside it."""
    if not path or not (rename := next((one for one in renames if one.name == path[0]), None)):
        return tuple(path)
    return rename.stored_name, *stored_names(path[1:], rename.children)


def rename_fields(fields: Iterable[pa.Field], renames: Renames) -> list[pa.Field]:
    by_stored_name = {rename.stored_name: rename for rename in renames}
    return [_rename_field(field, by_stored_name.get(field.name)) for field in fields]


def rename_batch(batch: pa.RecordBatch, renames: Renames) -> pa.RecordBatch:
    """This copies no values."""
    fields = rename_fields(batch.schema, renames)
    columns = [
        column if column.type == field.type else pa.array(_Retyped(column, field.type))
        for column, field in zip(batch.columns, fields, strict=True)
    ]
    return pa.RecordBatch.from_arrays(columns, schema=pa.schema(fields))


class _Retyped(NamedTuple):
    """An array's buffers under another type. `cast` would match fields by name, and `view` refuses some nulls."""

    array: pa.Array
    arrow_type: pa.DataType

    def __arrow_c_array__(self, requested_schema: object = None) -> tuple[Any, Any]:
        return self.arrow_type.__arrow_c_schema__(), self.array.__arrow_c_array__()[1]


def _field_id(field: pa.Field) -> int | None:
    text = (field.metadata or {}).get(b"PARQUET:field_id")
    return None if text is None else int(text)


def _check_name_case(stored: Sequence[pa.Field], names: Iterable[str], path: str) -> None:
    """Delta ignores case, so a column that is spelled in another way must not be taken for a dropped one."""
    stored_names, names = {field.name for field in stored}, set(names)
    missing = {name.casefold(): name for name in names - stored_names}
    for name in sorted(stored_names - names):
        if name.casefold() in missing:
            raise DataError(
                f"Column {missing[name.casefold()]!r} in the table's schema is spelled {name!r} in {path!r}, so it "
                "would be null for that file's rows. Rewrite the file through the table."
            )


def _renames_inside(stored: pa.DataType, fields: Sequence[MappedField], path: str) -> Renames:
    if not fields:
        return ()
    if pa.types.is_struct(stored):
        return find_renames(stored, fields, path)
    if pa.types.is_map(stored):
        parts = {"key": stored.key_type, "value": stored.item_type}
        return _changed(
            Rename(field.name, field.name, _renames_inside(parts[field.name], field.children, path))
            for field in fields
            if field.name in parts
        )
    return _renames_inside(stored.value_type, fields, path) if pa.types.is_list(stored) else ()


def _changed(renames: Iterable[Rename]) -> Renames:
    return tuple(rename for rename in renames if rename.children or rename.name != rename.stored_name)


def _rename_field(field: pa.Field, rename: Rename | None) -> pa.Field:
    return field.with_name(rename.name).with_type(_rename_type(field.type, rename.children)) if rename else field


def _rename_type(stored: pa.DataType, renames: Renames) -> pa.DataType:
    if not renames:
        return stored
    if pa.types.is_struct(stored):
        return pa.struct(rename_fields(stored, renames))
    if pa.types.is_map(stored):
        return pa.map_(
            *rename_fields([stored.key_field.with_name("key"), stored.item_field.with_name("value")], renames)
        )
    return pa.list_(stored.value_field.with_type(_rename_type(stored.value_type, renames)))
