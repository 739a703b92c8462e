"""Laying out the rows of a chunk's samples: which spans of which blocks they are, and where they go in the batches."""

from typing import NamedTuple

import numpy as np

from gpuload.arrays import Ints, expand_repeats, offsets_from_sizes
from gpuload.device.base import Shape
from gpuload.samples.series_outputs import RowArrangement, RowAxes
from gpuload_kernels import tables as t


class RowSpans(NamedTuple):
    """The rows of some samples, split where blocks end. Each array has an item for each span, in order of sample."""

    samples: Ints
    blocks: Ints
    first_rows: Ints  # in the block
    lengths: Ints
    rows_before: Ints  # in the sample's earlier spans

    @classmethod
    def of(cls, starts: Ints, lengths: Ints, block_offsets: Ints) -> "RowSpans":
        """`starts` count rows through the blocks, which begin at `block_offsets`. No sample is empty."""
        blocks, stops = block_offsets.searchsorted(starts, "right") - 1, starts + lengths
        span_counts, crossing = np.ones_like(blocks), np.flatnonzero(stops > block_offsets[blocks + 1])
        if not len(crossing):
            return cls(np.arange(len(starts)), blocks, starts - block_offsets[blocks], lengths, np.zeros_like(blocks))
        span_counts[crossing] = block_offsets.searchsorted(stops[crossing]) - blocks[crossing]
        samples, later = expand_repeats(span_counts)
        blocks, starts = blocks[samples] + later, starts[samples]
        block_starts = block_offsets[blocks]
        lows, highs = np.maximum(starts, block_starts), np.minimum(stops[samples], block_offsets[blocks + 1])
        return cls(samples, blocks, lows - block_starts, highs - lows, lows - starts)

    @property
    def picks(self) -> Ints:
        """The pick of each span's first row."""
        return self.blocks << t.ROW_BITS | self.first_rows


class ArrangedRows:
    """The rows of a chunk in one arrangement. A *slot* is a row's position in the chunk, counting any padding."""

    def __init__(
        self, arrangement: RowArrangement, starts: Ints, lengths: Ints, block_offsets: Ints, batch_sizes: list[int]
    ) -> None:
        """Sample i is `lengths[i]` rows from row `starts[i]` of the blocks, which begin at `block_offsets`."""
        padding, sizes = arrangement.padding, np.array(batch_sizes)
        self._batch_offsets = offsets_from_sizes(sizes)
        self.lengths = lengths  # of the samples, after any cut
        if arrangement.axes is RowAxes.FIRST:
            self.lengths = np.ones_like(lengths)
        elif padding and padding.limit and padding.truncate:
            self.lengths = np.minimum(lengths, padding.limit)
            starts = starts + lengths - self.lengths if padding.truncate == "left" else starts
        self.spans = RowSpans.of(starts, self.lengths, block_offsets)
        self.pads_left = bool(padding and padding.left)

        self.shapes: list[Shape]  # the leading axes of each batch
        if padding:
            widths = padding.widths(np.maximum.reduceat(self.lengths, self._batch_offsets[:-1]))
            self._sample_slots = offsets_from_sizes(np.repeat(widths, sizes))
            self.shapes = list(zip(batch_sizes, widths.tolist(), strict=True))
        else:
            self._sample_slots = offsets_from_sizes(self.lengths)
            self.shapes = list(zip(self.batch_slots()))
        self.slots = int(self._sample_slots[-1])

        first_slots = self._sample_slots[1:] - self.lengths if self.pads_left else self._sample_slots[:-1]
        self._span_slots = first_slots[self.spans.samples] + self.spans.rows_before
        # The kernel pads the room that a span leaves. On the left, that belongs to a sample's first span.
        rooms = self._span_slots
        if self.pads_left:
            rooms = np.where(self.spans.rows_before, rooms, self._sample_slots[self.spans.samples])
        self._room_offsets = np.append(rooms, self.slots)

    def batch_slots(self) -> list[int]:
        """Count the slots of each batch."""
        return list(np.diff(self._sample_slots[self._batch_offsets]).tolist())

    def batch_offsets(self) -> Ints:
        """For each batch in turn, list the slots at which its samples start and the last one ends, counted from 0."""
        batches, samples = expand_repeats(np.diff(self._batch_offsets) + 1)
        first_samples = self._batch_offsets[batches]
        return np.asarray(self._sample_slots[first_samples + samples] - self._sample_slots[first_samples])

    def span_table(self, block_addresses: Ints, width: int, itemsize: int) -> Ints:
        """Return the table with which `gather_spans` copies rows of `width` values from these blocks."""
        spans, table = self.spans, np.empty((len(self._room_offsets), t.SPAN_FIELDS), np.int64)
        table[:-1, t.SPAN_SOURCE] = block_addresses[spans.blocks] + spans.first_rows * (width * itemsize)
        table[:-1, t.SPAN_LENGTH] = spans.lengths * width
        table[-1] = 0
        table[:, t.SPAN_START] = self._room_offsets * width
        return table

    def row_picks(self, padding_pick: int) -> Ints:
        """Return a pick for each slot."""
        span, row_in_span = expand_repeats(self.spans.lengths)
        picks = self.spans.picks[span] + row_in_span
        if len(picks) == self.slots:
            return picks
        padded = np.full(self.slots, padding_pick)
        padded[self._span_slots[span] + row_in_span] = picks
        return padded
