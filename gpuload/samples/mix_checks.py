"""Checking that the sources of a Mix give the same outputs. One gather serves them all, so their blocks must match."""

import itertools
from collections.abc import Sequence

import pyarrow as pa

from gpuload.columns import arrow_types
from gpuload.columns.fields import Fields
from gpuload.columns.layout import Layout
from gpuload.columns.outputs import InputColumn, Output
from gpuload.columns.paths import format_column
from gpuload.errors import DataError, quoted_list


def check_same_columns(names: Sequence[str], schemas: Sequence[pa.Schema]) -> None:
    """Check the sources of a Mix that is to deliver every column."""
    for (name, schema), (other_name, other) in itertools.permutations(zip(names, schemas, strict=True), 2):
        if missing := sorted(set(schema.names) - set(other.names)):
            raise DataError(
                f"The sources of a Mix must match, but {name!r} has the column {quoted_list(missing)} and "
                f"{other_name!r} does not. Name the columns that they share with columns=."
            )


def check_same_outputs(names: Sequence[str], layouts: Sequence[Layout], schemas: Sequence[pa.Schema]) -> None:
    first, *others = (
        [_describe_output(output, fields) for output in layout.outputs]
        for layout, fields in zip(layouts, map(Fields, schemas), strict=True)
    )
    for name, outputs in zip(names[1:], others, strict=True):
        for ours, theirs in itertools.zip_longest(first, outputs, fillvalue="nothing"):
            if ours != theirs:
                raise DataError(
                    f"The sources of a Mix must match, but where {names[0]!r} gives {ours}, {name!r} gives {theirs}. "
                    "Make them alike with a spec's dtype=, a list in place of a glob, or Dataset.map."
                )


def _describe_output(output: Output, fields: Fields) -> str:
    description = output.describe()
    if output.inputs:
        description += " from " + ", ".join(_describe_input(column, fields) for column in output.inputs)
    return f"{format_column(output.key)} ({description})"


def _describe_input(column: InputColumn, fields: Fields) -> str:
    """Times are all integers in a batch, but their units must agree."""
    path, stored = fields.find(column.path)
    element = arrow_types.unwrap(stored.value_type) if arrow_types.is_list(stored) else stored
    description = format_column(path) + (f"[{getattr(stored, 'list_size', '')}]" if column.form == "list" else "")
    if not pa.types.is_temporal(element):
        return description
    unit = (column.conversion and column.conversion.unit) or getattr(element, "unit", "D")
    return f"{description} in {'days' if unit == 'D' else unit}"
