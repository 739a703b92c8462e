"""Windows: samples that are a fixed number of consecutive rows of one series."""

import datetime
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpuload import checks
from gpuload.columns.fields import Fields
from gpuload.columns.specs import Name
from gpuload.dataset.dataset import Dataset, as_dataset
from gpuload.dataset.index import SampleCounts
from gpuload.errors import OptionError
from gpuload.samples.kind import SampleIndex, SampleSource
from gpuload.samples.series_counting import count_samples_in_series
from gpuload.samples.series_kind import SeriesKind
from gpuload.samples.series_options import SeriesSpec, names_as_list
from gpuload.samples.series_outputs import RowAxes
from gpuload.samples.series_resolve import SeriesStyle
from gpuload.storage.listing import Paths


class Windows(SampleSource):
    """Sliding windows of `length` rows, so that each column arrives as `[B, length, ...]`. Give it to a Loader.

    A window crosses row groups and files, but never a series, a gap in time or rows that filters have dropped. Making
    one reads the columns `by` and `time`, and fails unless they are sorted. The data set's `index` keeps the counts.

    Args:
        dataset: a `Dataset`, or anything that `Dataset` takes.
        stride: the rows from one window's start to the next. After each break, windows start afresh.
        by: the column that tells series apart, or a list of them. Each series' rows must lie together.
        time: a column of numbers or times that never decrease within a series.
        max_gap: the longest step in `time` that a window may contain: a timedelta, or a number for numbers.
        static: columns that arrive as `[B, ...]`, with the value of the window's first row. Globs work.
        min_length: a series with fewer rows than `length`, but at least this many, gives one window, which is padded.
            Numbers then arrive as a `PaddedBatch`.
        skip_filtered: let windows pass over the rows that filters, a split or deletion vectors have removed.
    """

    def __init__(
        self,
        dataset: Dataset | Paths,
        length: int,
        stride: int = 1,
        *,
        by: Name | Sequence[Name] | None = None,
        time: Name | None = None,
        max_gap: float | datetime.timedelta | np.timedelta64 | None = None,
        static: Name | Sequence[Name] = (),
        min_length: int | None = None,
        skip_filtered: bool = False,
    ) -> None:
        length, stride = checks.check_int("length", length, 1, 1 << 32), checks.check_int("stride", stride, 1, 1 << 32)
        min_length = None if min_length is None else checks.check_int("min_length", min_length, 1, length)
        skip_filtered = checks.check_bool("skip_filtered", skip_filtered)
        if max_gap is not None and time is None:
            raise OptionError("max_gap is measured in a column of times. Name that with time=.")
        dataset = as_dataset(dataset, "Windows")
        fields = Fields(dataset._table.info.schema)  # with times in their stored units, in which gaps are found
        series = SeriesSpec.check(fields, by, time, max_gap)._replace(skip_filtered=skip_filtered)
        self._kind = WindowsKind(length, stride, series, tuple(names_as_list("static", static, fields)), min_length)
        self._samples = SampleIndex.of(dataset, self._kind)

    @property
    def dropped(self) -> int:
        """The number of rows that are in no window: those of short series, and those that the stride passes over."""
        return self._samples.counts.dropped

    def __repr__(self) -> str:
        shortest = f"{self._kind.min_length:,} to " if self._kind.lengths_vary else ""
        return (
            f"<Windows: {len(self):,} of {shortest}{self._kind.length:,} rows, from "
            f"{len(self._samples.dataset):,} rows; {self.dropped:,} are in none>"
        )


@dataclass(frozen=True)
class WindowsKind(SeriesKind):
    min_length: int | None = None

    source_name, series_noun = "Windows", "series"
    too_short_hint = (
        "Windows stop at each new series, gap and row that filters drop. Lower length, or pass min_length= or "
        "skip_filtered=True."
    )

    @property
    def lengths_vary(self) -> bool:
        return self.min_length is not None

    @property
    def style(self) -> SeriesStyle:
        return SeriesStyle(RowAxes.PADDED if self.lengths_vary else RowAxes.FULL, self.length, joins_jagged=False)

    def key(self) -> list[object]:
        return ["windows", self.length, self.stride, *self.series_key()]

    def describe(self) -> str:
        options = f"{self.length}, {self.stride}, {self.series.describe()}, max_gap={self.series.max_gap}"
        if self.lengths_vary:
            options += f", min_length={self.min_length}"
        if self.series.skip_filtered:
            options += ", skip_filtered=True"
        return f"Windows({options})"

    def shape_name(self) -> str:
        return f"windows of up to {self.length}" if self.lengths_vary else f"windows of {self.length}"

    def count(self, dataset: Dataset) -> SampleCounts:
        return count_samples_in_series(dataset, self)

    def samples_in(self, units: Any) -> Any:
        full = super().samples_in(units)
        return full if self.min_length is None else np.maximum(full, units >= self.min_length)
