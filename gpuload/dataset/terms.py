"""Term: one (column, operator, value) of a filter. Its expression has the value in the column's own type.

Left to itself, pyarrow converts the column instead, which fails on large integers and on decimals. And `isin` converts
anything to anything, without an error.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from datetime import date, datetime
from operator import and_, eq, ge, gt, le, lt, ne, or_
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from gpuload.columns import arrow_types
from gpuload.errors import OptionError, OptionTypeError, quoted_list

COMPARISONS = {"=": eq, "==": eq, "!=": ne, "<": lt, "<=": le, ">": gt, ">=": ge}
OPERATORS = (*COMPARISONS, "in", "not in")
_FLOAT16_OVERFLOW = 65520  # the smallest number that float16 rounds to infinity
_FAMILIES = {  # a column can be compared with the values of its own family of types
    "number": (types.is_integer, types.is_floating, types.is_decimal),
    "text": (arrow_types.is_text, arrow_types.is_bytes),
    "instant": (types.is_date, types.is_timestamp),
    "time": (types.is_time,),
    "duration": (types.is_duration,),
    "bool": (types.is_boolean,),
}


class Term(NamedTuple):
    name: Any  # a string, or a tuple for a struct's field
    operator: str
    values: pa.Array  # a comparison has one

    @classmethod
    def of(cls, name: object, operator: str, value: Any) -> "Term":
        """Check a term as the user wrote it, as far as that needs no schema."""
        if not isinstance(name, str) and not (isinstance(name, tuple) and all(isinstance(part, str) for part in name)):
            raise OptionTypeError(
                f"A filter names a column by a string, and a struct's field by a tuple; got {name!r}."
            )
        if operator not in OPERATORS:
            raise OptionError(f"The filter on {name!r} has the operator {operator!r}. Use {quoted_list(OPERATORS, 9)}.")
        if operator not in COMPARISONS and (isinstance(value, str | bytes) or not isinstance(value, Iterable)):
            raise OptionTypeError(f"The filter on {name!r} needs a list of values after {operator!r}; got {value!r}.")
        items = [value] if operator in COMPARISONS else list(value) if isinstance(value, Iterator) else value
        if isinstance(items, list | tuple | set | frozenset):
            dates = (item for item in items if isinstance(item, date))
            date_kinds = {(isinstance(item, datetime), bool(getattr(item, "tzinfo", None))) for item in dates}
            if len(date_kinds) > 1:  # pyarrow would make them all like the first
                raise OptionTypeError(
                    f"The filter on {name!r} mixes dates and datetimes, or zoned and plain ones. Use one kind."
                )
        try:
            values = _to_array(items)
        except (pa.ArrowException, OverflowError, TypeError, ValueError):
            raise OptionTypeError(
                f"The filter on {name!r} has a value that Arrow cannot hold: {value!r:.200}."
            ) from None
        if COMPARISONS.get(operator) in (lt, le, gt, ge) and values.null_count:
            raise OptionError(f"The filter on {name!r} compares with None by {operator!r}. Use '==' or '!=' for nulls.")
        return cls(name, operator, values)

    def expression(self, column_type: pa.DataType | None) -> pc.Expression:
        """Make the term's expression. If `column_type` is None, the values keep the type that they were given in."""
        column, values, compare = pc.field(self.name), self.values, COMPARISONS.get(self.operator)
        if compare and values.null_count:
            return column.is_valid() if compare is ne else column.is_null()
        if column_type is not None and _family(column_type) and values.null_count < len(values):
            values = self._values_in_family(column_type)
            if types.is_float16(column_type):  # pyarrow cannot compare it, and float32 holds each of its values
                column, column_type = column.cast(pa.float32()), pa.float32()
                values = values if compare else _round_to_float16(values)
            if compare:
                return _comparison(column, column_type, compare, values)
            values = _representable(values, column_type)
        elif column_type is not None and arrow_types.is_text(column_type):  # pyarrow does not cast nulls to text
            values = pa.nulls(len(values), column_type)
        if compare:
            return compare(column, values[0])
        is_member = column.isin(values) if len(values) else pc.scalar(False)
        return is_member if self.operator == "in" else ~is_member

    def exact_values(self, column_type: pa.DataType) -> pa.Array | None:
        """Return the values in the column's own type, or None if that would round or change one."""
        if self.values.null_count == len(self.values):
            return pa.nulls(len(self.values))
        with suppress(pa.ArrowException, OptionTypeError):
            values = self._values_in_family(column_type)
            cast = _cast_exactly(values, column_type) if _family(column_type) else None
            if cast is not None and cast.cast(values.type).equals(values):
                return cast
        return None

    def _values_in_family(self, column_type: pa.DataType) -> pa.Array:
        """Parse times that are given as strings, and put plain ones in the column's zone. Refuse another family."""
        values, zone = self.values, getattr(column_type, "tz", None)
        if values.type == pa.string() and _family(column_type) in ("instant", "time"):
            # pyarrow takes date partitions for strings, so its users write dates that way.
            unit = getattr(column_type, "unit", "us")
            for time_type in column_type, pa.timestamp(unit), pa.timestamp("ns", zone), pa.timestamp("ns"):
                with suppress(pa.ArrowException):
                    values = self.values.cast(time_type)
                    break
        if _family(values.type) == "instant" and zone and not getattr(values.type, "tz", None):
            with suppress(pa.ArrowException):
                values = pc.assume_timezone(values.cast(pa.timestamp(getattr(values.type, "unit", "s"))), zone)
        if _family(values.type) != _family(column_type) or bool(getattr(values.type, "tz", None)) != bool(zone):
            raise OptionTypeError(
                f"filters cannot be applied: {self.name!r} is {column_type}, and is compared with "
                f"{self.values[:3].to_pylist()!r:.200} of type {self.values.type}. Give a value of the column's type."
            )
        return values


def all_of(expressions: Sequence[pc.Expression]) -> pc.Expression:
    return _balanced_tree(and_, expressions) if expressions else pc.scalar(True)


def any_of(expressions: Sequence[pc.Expression]) -> pc.Expression:
    return _balanced_tree(or_, expressions)


def _balanced_tree(join: Any, expressions: Sequence[pc.Expression]) -> pc.Expression:
    """pyarrow takes quadratic time over a long chain."""
    if not (half := len(expressions) // 2):
        return expressions[0]
    return join(_balanced_tree(join, expressions[:half]), _balanced_tree(join, expressions[half:]))


def _comparison(column: pc.Expression, column_type: pa.DataType, compare: Any, values: pa.Array) -> pc.Expression:
    """Compare a column with the one value in `values`, which is of the column's family."""
    if types.is_floating(column_type):
        return compare(column, values.cast(pa.float64(), safe=False)[0])
    if exact := _cast_exactly(values, column_type):
        return compare(column, exact[0])
    if types.is_integer(column_type):
        return _integer_comparison(column, column_type, compare, values[0].as_py())
    if types.is_decimal(column_type):
        return compare(column.cast(pa.float64(), safe=False), values.cast(pa.float64(), safe=False)[0])
    return compare(column, values[0])


def _integer_comparison(column: pc.Expression, column_type: pa.DataType, compare: Any, value: Any) -> pc.Expression:
    """Compare integers with a value that their type cannot hold. As floats, large integers would be rounded."""
    limits = np.iinfo(str(column_type))
    if compare not in (eq, ne) and limits.min <= value <= limits.max:
        return compare(column, pa.scalar(math.ceil(value) if compare in (lt, ge) else math.floor(value), column_type))
    # Now every integer passes, or none does. Comparing with the smallest one says that, and keeps a null a null.
    smallest = pa.scalar(limits.min, column_type)
    return column >= smallest if compare(limits.min, value) else column < smallest


def _representable(values: pa.Array, column_type: pa.DataType) -> pa.Array:
    """Cast the values of an `in`, and drop those that the column cannot hold, since they match nothing."""
    one_by_one = (_cast_exactly(values[i : i + 1], column_type) for i in range(len(values)))
    return _cast_exactly(values, column_type) or pa.concat_arrays(
        [pa.array([], column_type), *filter(None, one_by_one)]
    )


def _round_to_float16(values: pa.Array) -> pa.Array:
    """Round as `isin` does for a float32 column, and return float32. A value that is too large matches nothing."""
    wide = values.cast(pa.float64(), safe=False)
    fits = pc.or_(pc.less(pc.abs(wide), _FLOAT16_OVERFLOW), pc.invert(pc.is_finite(wide)))
    return wide.filter(fits.fill_null(True)).cast(pa.float16(), safe=False).cast(pa.float32())


def _family(arrow_type: pa.DataType) -> str | None:
    return next((name for name, tests in _FAMILIES.items() if any(test(arrow_type) for test in tests)), None)


def _cast_exactly(values: pa.Array, target: pa.DataType) -> pa.Array | None:
    """Cast the values, or return None if that would change one. Floats are rounded, as `isin` rounds them."""
    with suppress(pa.ArrowException):
        if types.is_floating(target):
            return values.cast(target, safe=False)
        if types.is_decimal(target):  # through text, so that 0.1 counts as it is written
            return values.cast(pa.string()).cast(target)
        cast = values.cast(target)  # this refuses to drop a decimal's fraction, but drops a timestamp's time of day
        if types.is_decimal(values.type) or cast.cast(values.type, safe=False).equals(values):
            return cast
    return None


def _to_array(items: Any) -> pa.Array:
    """Convert a term's values, which may come from Python, NumPy, pandas or Arrow."""
    if isinstance(items, pa.Array | pa.ChunkedArray) or getattr(items, "dtype", object) is not object:
        array = items if isinstance(items, pa.Array | pa.ChunkedArray) else pa.array(items)
        array = array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array
        return array.cast(pa.string() if arrow_types.is_text(plain := arrow_types.unwrap(array.type)) else plain)
    values = sorted(items, key=repr) if isinstance(items, set | frozenset) else list(items)
    if values and all(isinstance(value, np.datetime64) for value in values):
        return pa.array(np.array(values))
    try:
        array = pa.array(values)
    except OverflowError:  # pyarrow does not infer uint64
        return pa.array(values, pa.uint64())
    # Nor does it infer nanoseconds from pandas's Timestamp and Timedelta.
    if any(getattr(value, "nanosecond", 0) or getattr(value, "nanoseconds", 0) for value in values):
        return pa.array(
            values, pa.timestamp("ns", array.type.tz) if types.is_timestamp(array.type) else pa.duration("ns")
        )
    return array
