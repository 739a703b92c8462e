"""Windows: samples that are consecutive rows of one series."""

import datetime
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from gpuload import checks
from gpuload.arrays import Ints, expand_repeats, offsets_from_sizes
from gpuload.columns.fields import Fields
from gpuload.columns.layout import Layout
from gpuload.columns.outputs import DenseOutput, Output
from gpuload.columns.paths import format_column
from gpuload.columns.specs import Name
from gpuload.dataset.dataset import Dataset, as_dataset
from gpuload.dataset.index import SampleCounts
from gpuload.dataset.reading import ShardReader
from gpuload.decode.blocks import Block, BlockPart
from gpuload.decode.chain import DecoderChain
from gpuload.decode.context import LoadContext
from gpuload.decode.load import Load, SampleSlice
from gpuload.device.base import Buffer
from gpuload.digests import fields_beyond
from gpuload.errors import OptionError
from gpuload.gather.chunk import Gather, GatherFactory, SpanCopy
from gpuload.gather.tables import LoadedWindows
from gpuload.plan.schedule import Chunk
from gpuload.samples.kind import OutputRequest, SampleIndex, SampleSource
from gpuload.samples.series import runs_in_shard
from gpuload.samples.series_counting import count_samples_in_series
from gpuload.samples.series_options import SeriesSpec, names_as_list
from gpuload.samples.strided import StridedKind, miscount_error, placement_of
from gpuload.samples.strided_gather import ConcatenatedBlocks
from gpuload.samples.strided_load import StridedLoad
from gpuload.storage.listing import Paths
from gpuload_kernels import tables as t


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
    ) -> None:
        length, stride = checks.check_int("length", length, 1, 1 << 32), checks.check_int("stride", stride, 1, 1 << 32)
        if max_gap is not None and time is None:
            raise OptionError("max_gap is measured in a column of times. Name that with time=.")
        dataset = as_dataset(dataset, "Windows")
        fields = Fields(dataset._table.info.schema)  # with times in their stored units, in which gaps are found
        series = SeriesSpec.check(fields, by, time, max_gap)
        self._kind = WindowsKind(length, stride, series, tuple(names_as_list("static", static, fields)))
        self._samples = SampleIndex.of(dataset, self._kind)

    @property
    def dropped(self) -> int:
        """The number of rows that are in no window: those of short series, and those that the stride passes over."""
        return self._samples.counts.dropped

    def __repr__(self) -> str:
        return (
            f"<Windows: {len(self):,} of {self._kind.length:,} rows, from {len(self._samples.dataset):,} rows; "
            f"{self.dropped:,} are in none>"
        )


@dataclass(frozen=True)
class WindowsKind(StridedKind):
    """A unit is a row. A run ends at a new series, at a gap in time, and at rows that filters drop."""

    series: SeriesSpec
    static: tuple[object, ...]  # names and globs, which are looked up after any transform

    units_are_rows = True
    too_short_hint = "Windows stop at each new series, gap and row that filters drop. Lower length."

    def key(self) -> list[object]:
        later = fields_beyond(self, "length", "stride", "series", "static")
        return ["windows", self.length, self.stride, *self.series.key(), *later]

    def describe(self) -> str:
        by, time = ", ".join(map(format_column, self.series.by)), self.series.time and format_column(self.series.time)
        return f"Windows({self.length}, {self.stride}, by=[{by}], time={time}, max_gap={self.series.max_gap})"

    def shape_name(self) -> str:
        return f"windows of {self.length}"

    def count(self, dataset: Dataset) -> SampleCounts:
        return count_samples_in_series(dataset, self, self.series)

    def counted_columns(self) -> set[str]:
        return {path[0] for path in self.series.sort_order}

    def units_in(self, block: Block) -> int:
        return block.rows

    def layouts(self, request: OutputRequest) -> tuple[Layout, Layout]:
        """An output is static, and takes only a window's first row, if all of its columns are."""
        blocks, fields = request.row_layout(), Fields(request.info.schema)
        static = [path for name in self.static for path, _ in fields.match(name)]
        windowed = {
            output.key
            for output in blocks.outputs
            for column in output.inputs
            if not any(column.path[: len(path)] == path for path in static)
        }
        outputs = (replace(one, rows_shape=(self.length,)) if one.key in windowed else one for one in blocks.outputs)
        return blocks, Layout.of(tuple(outputs), request.info)

    def make_load(self, decoders: DecoderChain) -> Load:
        return StridedLoad(self, decoders)

    def find_runs(self, samples: SampleSlice, decoders: DecoderChain, context: LoadContext) -> Ints:
        shard, placement = samples.rows[0], placement_of(samples)
        if placement.leading == samples.shard_samples:
            return super().find_runs(samples, decoders, context)
        spec = decoders.spec
        reader = ShardReader(spec.view, tuple(sorted(self.counted_columns())), spec.counted)
        with context.stage("transform" if spec.counted else "decode"):
            offsets = runs_in_shard(self.series, reader, shard, decoders.resources.footers.of(shard.file)).offsets
        # The first run may have begun in another shard, and the last may go on in one. The index knows how far.
        counts, first_rows = self.samples_in(np.diff(offsets)), offsets[:-1].copy()
        counts[0], first_rows[0] = placement.leading, placement.skip
        counts[-1] = samples.shard_samples - counts[:-1].sum()
        if len(counts) < 2 or counts[-1] < 0 or (counts[-1] - 1) * self.stride >= offsets[-1] - offsets[-2]:
            raise miscount_error(shard, is_mapped=bool(spec.counted))
        return np.asarray(np.stack([offsets_from_sizes(counts)[:-1], first_rows], axis=1)[counts > 0])

    def prepare_gather(self, loaded: LoadedWindows, kinds: Sequence[Self]) -> GatherFactory:
        return functools.partial(WindowsGather, ConcatenatedBlocks(loaded, kinds))


class WindowsGather(Gather):
    """Gathers each window as one span of rows for each block that it lies in."""

    def __init__(self, rows: ConcatenatedBlocks, chunk: Chunk) -> None:
        super().__init__(rows.tables, chunk)
        self._block_offsets = rows.offsets
        self._starts = rows.first_units(self.picks(self.device.host).view(np.int64))
        self._spans: dict[int, tuple[Ints, Ints, Ints]] = {}  # by the number of rows in a sample, as `_row_picks` is
        self._row_picks: dict[int, Buffer] = {}

    def dense(self) -> dict[int, BlockPart]:
        parts, addresses = self.empty_dense_parts(), iter(self.tables.dense_addresses)
        copies, uploads = dict[int, list[SpanCopy]](), []
        for number, output in self.layout.outputs_of(DenseOutput).items():
            blocks, rows, offsets = self._spans_of(math.prod(output.rows_shape))
            for target, itemsize in zip(parts[number].device_buffers(), (output.itemsize, 1), strict=False):
                spans = np.zeros((len(offsets), t.SPAN_FIELDS), np.int64)
                spans[:-1, t.SPAN_SOURCE] = next(addresses)[blocks] + rows * (output.width * itemsize)
                spans[:, t.SPAN_START] = offsets * output.width
                spans[:-1, t.SPAN_LENGTH] = np.diff(spans[:, t.SPAN_START])
                uploads.append(self.device.upload(Buffer.of(spans)))
                copies.setdefault(len(blocks), []).append(SpanCopy(uploads[-1].address, target.address, itemsize))
        self.copy_spans(copies)
        return parts

    def row_picks(self, output: Output) -> tuple[Buffer, Ints]:
        if (length := math.prod(output.rows_shape)) not in self._row_picks:
            blocks, rows, offsets = self._spans_of(length)
            span, row_in_span = expand_repeats(np.diff(offsets))
            self._row_picks[length] = Buffer.of((blocks << t.ROW_BITS | rows)[span] + row_in_span)
        return self._row_picks[length], np.array(self.chunk.sizes) * length

    def _spans_of(self, length: int) -> tuple[Ints, Ints, Ints]:
        """Split the first `length` rows of each window where blocks end.

        Return each span's block, its first row in that block, and the spans' offsets in the chunk.
        """
        if length not in self._spans:
            offsets, starts, stops = self._block_offsets, self._starts, self._starts + length
            first_blocks = offsets.searchsorted(starts, "right") - 1
            sample, later = expand_repeats(offsets.searchsorted(stops) - first_blocks)
            blocks = first_blocks[sample] + later
            lows, highs = np.maximum(starts[sample], offsets[blocks]), np.minimum(stops[sample], offsets[blocks + 1])
            self._spans[length] = blocks, lows - offsets[blocks], offsets_from_sizes(highs - lows)
        return self._spans[length]
