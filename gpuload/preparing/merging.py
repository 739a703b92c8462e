"""Dividing the merge of sorted runs into tasks of bounded size, however skewed the keys are.

Rows have one total order: by key, then by run, then by place in the run. The blocks are sorted by their first rows and
cut into ranges of equal size. So a range starts at a real row, and even a single key can be divided among tasks.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from gpuload.arrays import Bools, Ints, offsets_from_sizes
from gpuload.preparing.ordering import RowOrder
from gpuload.preparing.segments import PLAIN_BYTES, ROWS, START, Run, RunSegment
from gpuload.preparing.sizes import SizeLimits, even_cuts


class RangeBound(NamedTuple):
    row: int  # the row at which a range starts, by its number among all the rows that the task reads
    starts_key: bool  # whether the range really starts earlier, at the first row with the same first key


class KeyRange(NamedTuple):
    """One task's share of a merge. The excerpts hold its rows, and some others at both ends."""

    excerpts: list[RunSegment]
    start: RangeBound | None
    stop: RangeBound | None
    rows: int  # of the blocks that start in the range, which is close to its own

    def describe(self) -> object:
        spans = [(part.name, int(part.blocks[0, START]), len(part.blocks)) for part in self.excerpts]
        return [spans, self.start, self.stop]

    def select(self, order: Ints, key_changes: Bools) -> slice:
        """Find the range among the rows that were read. `order` sorts them, and `key_changes` is in that order."""

        def position(bound: RangeBound) -> int:
            place = int(np.argmax(order == bound.row))
            return int(np.flatnonzero(key_changes[: place + 1])[-1]) if bound.starts_key else place

        return slice(position(self.start) if self.start else 0, position(self.stop) if self.stop else len(order))


def total(runs: Sequence[Run], column: int) -> int:
    return sum(int(segment.blocks[:, column].sum()) for run in runs for segment in run)


def group_runs(runs: Sequence[Run], limits: SizeLimits) -> list[list[Run]]:
    """Group neighbouring runs so that a task can merge each group. Only neighbours keep the sort stable."""
    overlaps = [total([run], PLAIN_BYTES) / sum(len(segment.blocks) for segment in run) for run in runs]
    groups = max(int(np.ceil(sum(overlaps) / limits.merge_overlap)), -(-len(runs) // limits.most_merged_runs))
    groups = max(1, min(groups, len(runs) // 2))  # even with huge rows, each pass must make progress
    return [list(runs[len(runs) * i // groups : len(runs) * (i + 1) // groups]) for i in range(groups)]


def key_ranges(runs: Sequence[Run], order: RowOrder, size: int) -> list[KeyRange]:
    """Divide the merged rows into consecutive ranges of about `size` bytes."""
    table = _BlockTable(runs)
    if not order.reorders:
        cuts = even_cuts(table.blocks[:, PLAIN_BYTES].cumsum(), size).tolist()
        return [
            KeyRange(list(table.excerpts(start, stop)), None, None, int(table.blocks[start:stop, ROWS].sum()))
            for start, stop in itertools.pairwise(cuts)
        ]

    keys = pa.concat_tables([segment.first_keys for segment in table.segments])
    ranked = order.argsort(keys)
    # If no earlier block starts with a key, then its earlier rows are all in the blocks that overlap the cut.
    starts_key = order.first_key_changes(keys, ranked)
    cuts = even_cuts(table.blocks[ranked, PLAIN_BYTES].cumsum(), size, starts_key).tolist()
    run_of_block = np.repeat(np.arange(len(runs)), np.diff(table.run_starts))
    ranges, firsts = [], table.run_starts[:-1]  # for each run, its first block that starts in this range or later
    for start, stop in itertools.pairwise(cuts):
        ends = firsts + np.bincount(run_of_block[ranked[start:stop]], minlength=len(runs))
        lows, highs = np.maximum(firsts - 1, table.run_starts[:-1]), ends.copy()
        if stop < len(ranked):
            highs[run_of_block[ranked[stop]]] += 1  # the task needs the next range's first row, to find its own end
        # Added to a row's number among all the runs' rows, this gives its number among those that the task reads.
        shifts = offsets_from_sizes(table.row_starts[highs] - table.row_starts[lows])[:-1] - table.row_starts[lows]
        lower, upper = [
            RangeBound(int(table.row_starts[ranked[cut]] + shifts[run_of_block[ranked[cut]]]), bool(starts_key[cut]))
            if 0 < cut < len(ranked)
            else None
            for cut in (start, stop)
        ]
        spans = zip(lows.tolist(), highs.tolist(), strict=True)
        excerpts = [excerpt for span in spans for excerpt in table.excerpts(*span)]
        ranges.append(KeyRange(excerpts, lower, upper, int(table.blocks[ranked[start:stop], ROWS].sum())))
        firsts = ends
    return ranges


class _BlockTable:
    """All the blocks of some runs, numbered in one sequence."""

    def __init__(self, runs: Sequence[Run]) -> None:
        self.segments = [segment for run in runs for segment in run]
        self.blocks = np.concatenate([segment.blocks for segment in self.segments])
        self.row_starts = offsets_from_sizes(self.blocks[:, ROWS])
        self._segment_starts = offsets_from_sizes(np.array([len(segment.blocks) for segment in self.segments]))
        self.run_starts = self._segment_starts[offsets_from_sizes(np.array(list(map(len, runs))))]

    def excerpts(self, start: int, stop: int) -> Iterator[RunSegment]:
        number = int(np.searchsorted(self._segment_starts, start, side="right")) - 1
        while start < stop:
            first, end = self._segment_starts[number : number + 2].tolist()
            yield self.segments[number].excerpt(start - first, stop - first)
            start, number = end, number + 1
