"""Fitting a column's lists to the shape that its spec asks for."""

import math
from collections.abc import Sequence
from typing import Any

from gpuload import checks
from gpuload.columns.inputs import NumericColumn
from gpuload.columns.paths import format_column
from gpuload.columns.specs import Padded, Ragged
from gpuload.errors import OptionError, OptionTypeError


def with_shape(column: NumericColumn, shape: tuple[int, ...]) -> NumericColumn:
    """Fit a column to a spec's `shape`. Each level of nested lists is one side of it, and the last takes the rest."""
    levels = len(column.conversion.inner_sides) + 1
    if levels == 1 or (len(shape) < levels and column.width):
        if column.width not in (None, math.prod(shape)):
            raise OptionError(
                f"shape={shape!r} needs {math.prod(shape)} values a row, but column {format_column(column.path)} "
                f"has {column.width}."
            )
        return column._replace(shape=(math.prod(shape),)) if column.shape else column
    sides = (*shape[: levels - 1], math.prod(shape[levels - 1 :]))
    if len(shape) < levels or any(stored not in (None, side) for stored, side in zip(column.shape, sides, strict=True)):
        stored_sides = ", ".join("any" if side is None else str(side) for side in column.shape)
        raise OptionError(
            f"shape={shape!r} does not fit column {format_column(column.path)}, whose lists are ({stored_sides})."
        )
    return column._replace(shape=sides).with_conversion(inner_sides=sides[1:])


def check_shape(shape: Any) -> tuple[int, ...]:
    sides = shape if isinstance(shape, Sequence) else [shape]
    return tuple(checks.check_int("Each side of shape", side, 1) for side in sides)


def with_item_shape(spec: Ragged | Padded, column: NumericColumn) -> tuple[NumericColumn, tuple[int, ...]]:
    """Find the shape of one item of a column's lists, which is () unless they have lists inside them."""
    name, kind = format_column(column.path), type(spec).__name__
    if not column.is_nested:
        if spec.shape is not None:
            raise OptionError(f"In {kind}, shape= is that of the lists inside lists, but column {name} has none.")
        return column, ()
    if spec.shape is None:
        if not all(column.conversion.inner_sides):
            raise OptionTypeError(
                f"{kind} takes lists of numbers or of fixed-size lists, but column {name} has lists inside its lists "
                f"that may have any length. If they all have one, give it as in {kind}({name}, shape=4). Otherwise "
                "give its bare name."
            )
        return column, column.conversion.inner_sides
    shape, inner = check_shape(spec.shape), column._replace(shape=column.shape[1:])
    inner = with_shape(inner.with_conversion(inner_sides=column.conversion.inner_sides[1:]), shape)
    return column.with_conversion(inner_sides=inner.shape), shape


def as_feature(column: NumericColumn) -> NumericColumn:
    """An output of lists takes a column value by value, so its width counts as 1."""
    if column.is_nested:
        raise OptionTypeError(
            f"Jagged takes lists of numbers, but column {format_column(column.path)} has lists inside its lists. Use "
            "Padded or Ragged if they all have one length, or give its bare name."
        )
    return column._replace(shape=(1,)) if column.shape else column
