"""A column's *role* says what its type does not. It is kept in the field's metadata, so it travels with the schema."""

import json
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress

import pyarrow as pa

# Index files store these values with their schemas.
PANDAS_INDEX = "pandas index"  # globs do not match it
MIXED_KEY = "mixed key"  # a partition key that is a string, although some of its values spell numbers or nulls
SPELLED_KEY = "spelled key"  # a partition key that has the type which all its values spell
GIVEN_UNIT = "given unit"  # a partition key whose unit of time the user has chosen
UNSCALED_SECONDS = "unscaled seconds"  # fastparquet stores timedelta64[s] as if it were microseconds

_METADATA_KEY = b"gpuload.role"
_INDEX_NAME = re.compile("__index_level_[0-9]+__|__null_dask_index__")


def role_of(field: pa.Field) -> str:
    """Return the field's role, or "" if it has none."""
    return str((field.metadata or {}).get(_METADATA_KEY, b"").decode(errors="replace"))


def with_role(field: pa.Field, role: str) -> pa.Field:
    return field.with_metadata((field.metadata or {}) | {_METADATA_KEY: role})


def without_roles(schema: pa.Schema, keep: str = "") -> pa.Schema:
    def without_role(field: pa.Field) -> pa.Field:
        others = {key: value for key, value in field.metadata.items() if key != _METADATA_KEY}
        return field.with_metadata(others) if others else field.remove_metadata()

    return pa.schema(
        [without_role(field) if role_of(field) not in ("", keep) else field for field in schema], schema.metadata
    )


def with_pandas_roles(schema: pa.Schema, file_schemas: Iterable[pa.Schema]) -> pa.Schema:
    """Add the roles that follow from the files' metadata, in which pandas describes the frames that they came from."""
    roles = {name: PANDAS_INDEX for name in schema.names if _INDEX_NAME.fullmatch(name)}
    files = [(file_schema, _pandas_roles(file_schema)) for file_schema in file_schemas]
    for name, role in (item for _, file_roles in files for item in file_roles.items()):
        # A column is not an index if some frame had it as an ordinary column.
        if role != PANDAS_INDEX or all(name in its_roles or name not in other.names for other, its_roles in files):
            roles[name] = role
    fields = [with_role(field, roles[field.name]) if field.name in roles else field for field in schema]
    return pa.schema(fields, schema.metadata)


def carry_over(before: pa.Schema, after: pa.Schema, old_names: Mapping[str, str]) -> pa.Schema:
    """Copy to a transform's result the roles of the columns that it passed on. `old_names` has those it renamed."""
    originals, fields = {field.name: field for field in before}, []
    for field in after:
        original = originals.get(old_names.get(field.name, field.name))
        role = role_of(original) if original else ""
        applies = role and (role == PANDAS_INDEX or field.name in old_names or field.type == originals[field.name].type)
        fields.append(with_role(field, role) if applies else field)
    return pa.schema(fields, after.metadata)


def _pandas_roles(schema: pa.Schema) -> dict[str, str]:
    roles = {}
    with suppress(ValueError, KeyError, TypeError):
        frame = json.loads((schema.metadata or {})[b"pandas"])
        # A range index is described by a dict, and is not stored.
        roles = {name: PANDAS_INDEX for name in frame["index_columns"] if isinstance(name, str)}
        times_of_day = {field.name for field in schema if pa.types.is_time64(field.type)}
        for column in frame["columns"]:
            if column["name"] in times_of_day and column["numpy_type"] == "timedelta64[s]":
                roles[column["name"]] = UNSCALED_SECONDS
    return roles
