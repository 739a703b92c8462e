"""Counts, ranges, means and quantiles of columns, for `Dataset.statistics`."""

import functools
import math
import numbers
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pyarrow as pa

from gpuload.columns import arrow_types
from gpuload.columns.inputs import NumericColumn, NumericColumnFinder
from gpuload.columns.paths import dotted_name
from gpuload.dataset import fitting
from gpuload.dataset.runner import FileRunner
from gpuload.dataset.statistics_quantiles import QuantileSketch
from gpuload.dataset.transform_trial import MappedTable
from gpuload.errors import OptionError
from gpuload.parquet.slices import ShardSlice
from gpuload.parquet.spark_vectors import to_dense_lists
from gpuload.parquet.times import convert_unit


def statistics(table: MappedTable, runner: FileRunner, columns: object, quantiles: object) -> dict[str, dict[str, Any]]:
    finder, fractions = NumericColumnFinder(table.info), _check_quantiles(quantiles)
    factories = {
        path: functools.partial(_ColumnStatistics, finder.as_numbers(path), arrow_types.is_list(arrow_type), fractions)
        for path, arrow_type in fitting.choose_columns(finder.fields, columns).items()
    }
    results = fitting.accumulate(table, runner, "statistics", factories)
    return {dotted_name(path): result.as_dict() for path, result in zip(factories, results, strict=True)}


def _check_quantiles(quantiles: Any) -> list[float]:
    plain = quantiles.tolist() if hasattr(quantiles, "tolist") else quantiles  # an array or a tensor
    fractions: list[Any] = list(plain) if isinstance(plain, Iterable) else [None]
    if not all(isinstance(fraction, numbers.Real) and 0 <= float(fraction) <= 1 for fraction in fractions):
        raise OptionError(f"quantiles must be a list of numbers from 0 to 1, such as [0.5]; got {quantiles!r}.")
    return list(map(float, fractions))


@dataclass
class _Moments:
    """Deviations are summed around each part's own mean, since a sum of squares loses the digits of large values."""

    count: int = 0
    min: Any = None
    max: Any = None
    mean: float = 0.0
    squares: float = 0.0  # of the deviations from the mean

    @classmethod
    def of(cls, values: Any, least: Any, most: Any) -> "_Moments":
        with np.errstate(over="ignore", invalid="ignore"):
            deviations = values.astype(np.float64)
            deviations -= (mean := float(deviations.mean()))
            return cls(len(values), least, most, mean, float(np.square(deviations, out=deviations).sum()))

    def merge(self, other: "_Moments") -> None:
        """This is the formula of Chan, Golub and LeVeque."""
        if not other.count:
            return
        self.min = min(self.min, other.min) if self.count else other.min
        self.max = max(self.max, other.max) if self.count else other.max
        gap, share = other.mean - self.mean, other.count / (self.count + other.count)
        self.squares += other.squares + self.count * share * gap * gap
        self.count, self.mean = self.count + other.count, self.mean + share * gap


class _Distribution:
    """Describes the finite ones among some numbers."""

    def __init__(self, fractions: list[float]) -> None:
        self.moments, self._sketch, self._fractions = _Moments(), QuantileSketch(), fractions

    def add(self, values: Any) -> None:
        if not len(values):
            return
        least, most = values.min().item(), values.max().item()
        if not (math.isfinite(least) and math.isfinite(most)):
            self.add(values[np.isfinite(values)])
            return
        self.moments.merge(_Moments.of(values, least, most))
        if self._fractions:
            self._sketch.add(values)

    def merge(self, other: "_Distribution") -> None:
        self.moments.merge(other.moments)
        self._sketch.merge(other._sketch)

    def as_dict(self) -> dict[str, Any]:
        """JSON has no NaN and no infinity, so what is undefined or overflows is None."""
        moments, fractions = self.moments, self._fractions
        mean, std = (moments.mean, math.sqrt(moments.squares / moments.count)) if moments.count else (math.nan,) * 2
        if moments.count and moments.min == moments.max:  # rounding must not make a constant column vary
            mean, std = float(moments.min), 0.0
        result = {"min": moments.min, "max": moments.max}
        result |= {name: value if math.isfinite(value) else None for name, value in (("mean", mean), ("std", std))}
        if fractions:
            found = self._sketch.quantiles(fractions) if moments.count else [None] * len(fractions)
            ends = {0.0: moments.min, 1.0: moments.max}  # which a sketch may have dropped
            result["quantiles"] = [ends.get(fraction, value) for fraction, value in zip(fractions, found, strict=True)]
        return result


class _ColumnStatistics(fitting.Accumulator):
    """`numeric` is None if the column does not hold numbers."""

    def __init__(self, numeric: NumericColumn | None, is_list: bool, fractions: list[float]) -> None:
        self._numeric, self._count, self._nulls = numeric, 0, 0
        self._values, self._lengths = _Distribution(fractions), _Distribution(fractions) if is_list else None

    def add(self, column: pa.Array, where: ShardSlice) -> None:
        if self._lengths:
            self._lengths.add(column.value_lengths().fill_null(0).to_numpy())
        if self._numeric and isinstance(column, pa.StructArray):
            column = to_dense_lists(column, self._numeric.path, where)
        values = fitting.innermost_values(column)
        self._count += len(values) - values.null_count
        self._nulls += values.null_count
        if self._numeric:
            self._values.add(_as_numpy(values, self._numeric, where))

    def merge(self, partial: Self) -> None:
        self._count += partial._count
        self._nulls += partial._nulls
        self._values.merge(partial._values)
        if self._lengths and partial._lengths:
            self._lengths.merge(partial._lengths)

    def partial(self) -> Self:
        return self

    def as_dict(self) -> dict[str, Any]:
        not_finite = self._count - self._values.moments.count if self._numeric else 0
        result = {"count": self._count, "nulls": self._nulls, "not_finite": not_finite, **self._values.as_dict()}
        return result | {"lengths": self._lengths.as_dict()} if self._lengths else result


def _as_numpy(values: pa.Array, column: NumericColumn, where: ShardSlice) -> Any:
    """Return the values that are not null, as the numbers that a batch would hold."""
    values = values.drop_null() if values.null_count else values
    if column.conversion.unit and getattr(values.type, "unit", None) == "ns":  # a summary may drop nanoseconds
        return values.view(pa.int64()).to_numpy() // 1000
    if column.conversion.unit:
        values = convert_unit(values, column.conversion.unit, column.path, where)
    if pa.types.is_temporal(values.type):
        values = values.view(column.dtype)
    elif pa.types.is_decimal(values.type):  # pyarrow's direct cast can miss the nearest float
        values = values.cast(pa.string()).cast(pa.float64())
    elif pa.types.is_boolean(values.type):
        values = values.cast(pa.uint8())
    return values.to_numpy(zero_copy_only=False)
