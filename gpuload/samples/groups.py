"""Groups: samples that are all the rows of one key, or the last few of them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpuload import checks
from gpuload.columns.fields import Fields
from gpuload.columns.layout import Layout
from gpuload.columns.outputs import ListOutput
from gpuload.columns.specs import Name
from gpuload.dataset.dataset import Dataset, as_dataset
from gpuload.dataset.index import SampleCounts
from gpuload.errors import MemoryLimitError, OptionError
from gpuload.samples.kind import SampleIndex, SampleSource
from gpuload.samples.series_counting import count_samples_in_series
from gpuload.samples.series_kind import SeriesKind
from gpuload.samples.series_options import SeriesSpec, names_as_list
from gpuload.samples.series_outputs import RowAxes, SeriesOutput
from gpuload.samples.series_resolve import SeriesStyle
from gpuload.storage.listing import Paths

_ALL_ROWS = 1 << 60  # the length of a sample without `last`, which no group reaches


class Groups(SampleSource):
    """All the rows of one key as one sample, such as a user's events or a query's documents. Give it to a Loader.

    Numbers arrive as a `PaddedBatch`, whose values are `[B, T, ...]`. Put `Padded` or `Ragged` around a column to
    choose otherwise. A group crosses row groups and files, and filters remove rows from it without splitting it. Making
    one reads the columns `by` and `time`, and fails unless they are sorted. The data set's `index` keeps the counts.

    Args:
        dataset: a `Dataset`, or anything that `Dataset` takes.
        by: the column of the key, or a list of them. The rows of each key must lie together.
        time: a column of numbers or times that never decrease within a group. It is only checked.
        last: keep only this many rows from the end of each group.
        static: columns that arrive as `[B, ...]`, with the value of the sample's first row. Globs work.
    """

    def __init__(
        self,
        dataset: Dataset | Paths,
        by: Name | Sequence[Name],
        *,
        time: Name | None = None,
        last: int | None = None,
        static: Name | Sequence[Name] = (),
    ) -> None:
        length = _ALL_ROWS if last is None else checks.check_int("last", last, 1, 1 << 32)
        dataset = as_dataset(dataset, "Groups")
        fields = Fields(dataset._table.info.schema)
        series = SeriesSpec.check(fields, by, time, None)._replace(skip_filtered=True)
        if not series.by:
            raise OptionError(f"Groups needs a key. Name its column with by=, as in by='user'; got {by!r}.")
        self._kind = GroupsKind(length, 1, series, tuple(names_as_list("static", static, fields)))
        self._samples = SampleIndex.of(dataset, self._kind)

    @property
    def dropped(self) -> int:
        """The number of rows that `last` leaves out."""
        return self._samples.counts.dropped

    @property
    def longest(self) -> int:
        """The number of rows in the longest sample."""
        return _longest(self._samples.counts)

    def __repr__(self) -> str:
        summary = f"{len(self):,} of up to {self.longest:,} rows, from {len(self._samples.dataset):,} rows"
        return f"<Groups: {summary}; {self.dropped:,} are in none>" if self.dropped else f"<Groups: {summary}>"


@dataclass(frozen=True)
class GroupsKind(SeriesKind):
    """Each run is a group, and gives one sample: its last `length` rows. The stride plays no part.

    A sample belongs to the shard of the first row that it keeps, so the shards before that need not be loaded for it.
    """

    source_name, series_noun = "Groups", "group"

    @property
    def lengths_vary(self) -> bool:
        return True

    @property
    def style(self) -> SeriesStyle:
        return SeriesStyle(RowAxes.PADDED, width=None, joins_jagged=True)

    @property
    def last(self) -> int | None:
        return None if self.length == _ALL_ROWS else self.length

    def key(self) -> list[object]:
        return ["groups", self.last, *self.series_key()]

    def cache_key(self) -> list[object]:
        return self.key()

    def describe(self) -> str:
        return f"Groups({self.series.describe()}, last={self.last})"

    def shape_name(self) -> str:
        return "groups"

    def count(self, dataset: Dataset) -> SampleCounts:
        return count_samples_in_series(dataset, self)

    def samples_in(self, units: Any) -> Any:
        return np.minimum(units, 1)

    def first_rows(self, run_starts: Any, run_stops: Any) -> Any:
        return np.maximum(run_starts, run_stops - self.length)

    def check_memory(self, index: SampleIndex, layout: Layout, batch_size: int, limit: int) -> None:
        """One long group makes its whole batch as long. Without this check, that could end a run after hours."""
        longest, samples = _longest(index.counts), min(batch_size, index.size.samples)
        outputs = layout.outputs_of(SeriesOutput).values()
        in_blocks = longest * sum(output.row_bytes for output in outputs)
        padded = [output for output in outputs if output.arrangement.padding]
        own_rows = sum(output.bytes_for(longest) for output in outputs)
        padding = (samples - 1) * sum(output.bytes_for(longest) for output in padded)
        if (total := in_blocks + own_rows + padding) > limit:
            fixes = "Keep only the newest rows with last=, or filter that group out."
            if padding > total / 2:
                fixes += " Ragged or Padded(max_length=) around each column, or a lower batch_size, makes less padding."
                if any(isinstance(output.row_output, ListOutput) for output in padded):
                    fixes += " For a column of lists, nest two specs, as in Ragged(Ragged(name))."
            raise MemoryLimitError(
                f"The longest group has {longest:,} rows. It and its batch of {samples:,} take about "
                f"{checks.format_bytes(total)}, but the loader may use only "
                f"{checks.format_bytes(limit)}. {fixes}"
            )


def _longest(counts: SampleCounts) -> int:
    return int(counts.details["longest"].max(initial=0))
