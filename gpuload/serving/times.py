"""Checking what pyarrow has made of Python's dates and times."""

import datetime
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from gpuload.columns import arrow_types
from gpuload.dataset.fitting import innermost_type


def with_exact_times(array: pa.Array, values: Any) -> pa.Array:
    """`array` was inferred from the Python `values`. Raise a ValueError if that changed what a time means.

    pyarrow forces every time into the type of the first, in microseconds. So a number becomes a time, a datetime among
    dates loses its hours, and pandas' times lose their nanoseconds.
    """
    if not pa.types.is_temporal(innermost_type(array.type)):
        return array
    is_series = hasattr(values, "iloc")
    times = list(_innermost(values.dropna() if is_series else values))
    if len(kinds := sorted(set(map(_kind, times)))) > 1:
        raise ValueError(f"it has values of the types {' and '.join(kinds)}")
    if not any(getattr(time, "nanosecond", 0) or getattr(time, "nanoseconds", 0) for time in times):
        return array
    return pa.array(values, arrow_types.map_leaf_types(array.type, _in_nanoseconds), from_pandas=is_series)


def _innermost(values: Iterable[Any]) -> Iterator[Any]:
    for value in values:
        if isinstance(value, list | tuple):
            yield from _innermost(value)
        elif not isinstance(value, np.ndarray | None):  # an array says its own type
            yield value


def _kind(value: Any) -> str:
    """pandas' times count as the classes that they extend, apart from its NaT, which differs from itself."""
    if isinstance(value, datetime.datetime) and value == value:
        return "datetime with a time zone" if value.tzinfo else "datetime"
    return "timedelta" if isinstance(value, datetime.timedelta) else type(value).__name__


def _in_nanoseconds(time_type: pa.DataType) -> pa.DataType:
    return pa.timestamp("ns", time_type.tz) if pa.types.is_timestamp(time_type) else pa.duration("ns")
