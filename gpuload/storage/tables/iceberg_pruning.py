"""Translating what a filter implies into pyiceberg's expression, with which it skips manifests and files.

pyarrow still evaluates the filter, so the expression may be true for more rows than the filter, but never for fewer.
"""

from collections.abc import Sequence
from typing import Any

import pyarrow as pa
from pyiceberg import expressions as iceberg
from pyiceberg.types import DoubleType

from gpuload.storage.tables.iceberg_schema import once_optional_ids

# A column, an operator as in `filters`, and values that have the column's own type.
Condition = tuple[str, str, pa.Array]

_COMPARISONS = {
    "=": iceberg.EqualTo,
    "==": iceberg.EqualTo,
    "<": iceberg.LessThan,
    "<=": iceberg.LessThanOrEqual,
    ">": iceberg.GreaterThan,
    ">=": iceberg.GreaterThanOrEqual,
}


def row_filter(alternatives: Sequence[Sequence[Condition]], metadata: Any) -> Any:
    """Every row that is wanted meets all the conditions of at least one of `alternatives`."""
    names = {name for conditions in alternatives for name, _, _ in conditions}
    usable = {name for name in names if _has_reliable_statistics(name, metadata)}
    always, never = iceberg.AlwaysTrue(), iceberg.AlwaysFalse()
    branches = (
        iceberg.And(always, always, *(_predicate(*condition) for condition in conditions if condition[0] in usable))
        for conditions in alternatives
    )
    return iceberg.Or(never, never, *branches)


def _has_reliable_statistics(name: str, metadata: Any) -> bool:
    schema = metadata.schema()
    field = next(field for field in schema.fields if field.name == name)
    if schema.find_field(name).field_id != field.field_id:  # pyiceberg takes "a.b" for a field of the struct "a"
        return False
    if field.required and field.field_id in once_optional_ids(schema, metadata.schemas):  # pyiceberg expects no null
        return False
    is_partition_key = any(spec.fields_by_source_id(field.field_id) for spec in metadata.partition_specs)
    if is_partition_key and field.field_type == DoubleType():  # pyiceberg rounds those values to float32
        return False
    if not metadata.name_mapping():
        return True
    # An imported file's statistics keep the ids that its names had then, while its values follow the name mapping.
    history = [earlier for version in metadata.schemas for earlier in version.fields]
    names = {earlier.name for earlier in history if earlier.field_id == field.field_id}
    return all(earlier.field_id == field.field_id for earlier in history if earlier.name in names)


def _predicate(name: str, operator: str, values: pa.Array) -> Any:
    if operator == "!=":  # Like a comparison, it is never true for a null.
        return iceberg.NotNull(name)
    if operator == "not in" or (literals := _literals(values.drop_null())) is None:
        return iceberg.AlwaysTrue()
    if operator == "in":
        is_listed = iceberg.In(name, literals)
        return iceberg.Or(is_listed, iceberg.IsNull(name)) if values.null_count else is_listed
    return _COMPARISONS[operator](name, literals[0]) if literals else iceberg.IsNull(name)


def _literals(values: pa.Array) -> list[Any] | None:
    """Return None for values that Iceberg may not compare as pyarrow does."""
    kind = values.type
    if not len(values):
        return []
    if pa.types.is_temporal(kind):
        return values.view(f"int{kind.bit_width}").to_pylist() if getattr(kind, "unit", "us") == "us" else None
    literals: list[Any] = values.to_pylist()
    if pa.types.is_floating(kind):
        return literals if all(value == value for value in literals) else None  # that is false for NaN
    tests = (pa.types.is_integer, pa.types.is_decimal, pa.types.is_boolean, pa.types.is_string)
    return literals if any(test(kind) for test in tests) else None
