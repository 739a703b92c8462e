"""SeriesSpec: the options that say which rows form a series, checked against the schema."""

import datetime
import math
import numbers
from fractions import Fraction
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from gpuload.columns.fields import Fields
from gpuload.columns.keys import is_key
from gpuload.columns.paths import ColumnPath, format_column
from gpuload.digests import fields_beyond
from gpuload.errors import OptionError, OptionTypeError

_NANOSECONDS = {"D": 86_400 * 10**9, "s": 10**9, "ms": 10**6, "us": 1000, "ns": 1}


class SeriesSpec(NamedTuple):
    by: tuple[ColumnPath, ...]
    time: ColumnPath | None
    max_gap: float | None  # in the time column's stored unit
    skip_filtered: bool = False  # whether a run goes on across the rows that filters drop

    @classmethod
    def check(cls, fields: Fields, by: object, time: object, max_gap: object) -> "SeriesSpec":
        keys = tuple(_check_key(*fields.find(name)) for name in names_as_list("by", by, fields))
        if time is None:
            return cls(keys, None, None)
        path, stored = fields.find(time)
        if not (pa.types.is_integer(stored) or pa.types.is_floating(stored) or pa.types.is_temporal(stored)):
            raise OptionTypeError(f"time takes numbers or times, but column {format_column(path)} is {str(stored)!r}.")
        return cls(keys, path, None if max_gap is None else _check_gap(max_gap, path, stored))

    @property
    def sort_order(self) -> list[ColumnPath]:
        """The columns by which the rows must be sorted."""
        return [*self.by, self.time] if self.time else list(self.by)

    def describe(self) -> str:
        return f"by=[{', '.join(map(format_column, self.by))}], time={self.time and format_column(self.time)}"

    def key(self) -> list[object]:
        return [self.by, self.time, self.max_gap, *fields_beyond(self, "by", "time", "max_gap")]


def names_as_list(option: str, names: object, fields: Fields) -> list[object]:
    """A tuple names a struct's field if it starts with a struct, and is otherwise a list of names."""
    if isinstance(names, str) or (isinstance(names, tuple) and len(names) > 1 and fields.is_struct(names[0])):
        return [names]
    if not isinstance(names, list | tuple | None):
        raise OptionTypeError(f"{option} must be a column's name or a list of them; got {names!r}.")
    return list(names or ())


def _check_key(path: ColumnPath, stored: pa.DataType) -> ColumnPath:
    if not (is_key(stored) or pa.types.is_temporal(stored) or pa.types.is_boolean(stored)):
        raise OptionTypeError(
            f"by takes integers, strings or dates, but column {format_column(path)} is {str(stored)!r}."
        )
    return path


def _check_gap(max_gap: object, path: ColumnPath, stored: pa.DataType) -> float:
    """Return `max_gap` in the column's own unit."""
    gap: Fraction | float
    if pa.types.is_temporal(stored):
        unit = "D" if pa.types.is_date32(stored) else getattr(stored, "unit", "ms")
        gap = Fraction(_to_nanoseconds(max_gap, path, stored), _NANOSECONDS[unit])
    elif isinstance(max_gap, numbers.Real) and not isinstance(max_gap, bool | np.timedelta64):
        gap = int(max_gap) if isinstance(max_gap, numbers.Integral) else float(max_gap)
    else:
        raise OptionTypeError(
            f"Column {format_column(path)} holds plain numbers, so max_gap must be one; got {max_gap!r}."
        )
    if not 0 <= gap < math.inf:
        raise OptionError(f"max_gap must be finite and not negative; got {max_gap!r}. Leave it out to allow any gap.")
    return float(min(gap, 1e308)) if pa.types.is_floating(stored) else min(math.floor(gap), 2**64 - 1)


def _to_nanoseconds(gap: object, path: ColumnPath, stored: pa.DataType) -> int:
    if isinstance(gap, datetime.timedelta):  # pandas's subclass has nanoseconds too
        microseconds = datetime.timedelta(gap.days, gap.seconds, gap.microseconds) // datetime.timedelta(microseconds=1)
        return 1000 * microseconds + int(getattr(gap, "nanoseconds", 0))
    if isinstance(gap, np.timedelta64) and np.datetime_data(gap.dtype)[0] not in ("Y", "M", "generic"):
        one_unit = np.ones((), np.int64).view(gap.dtype)
        return int(gap.astype(np.int64)) * int(one_unit.astype("m8[ns]").astype(np.int64))
    raise OptionTypeError(
        f"Column {format_column(path)} is {str(stored)!r}, so max_gap must be a length of time, such as "
        f"datetime.timedelta(hours=1); got {gap!r}."
    )
