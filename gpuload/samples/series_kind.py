"""SeriesKind: what Windows and Groups share. A sample is consecutive rows of one series."""

import functools
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

import numpy as np

from gpuload.arrays import Ints, offsets_from_sizes
from gpuload.columns.layout import Layout
from gpuload.dataset.reading import ShardReader
from gpuload.decode.blocks import Block
from gpuload.decode.chain import DecoderChain
from gpuload.decode.context import LoadContext
from gpuload.decode.load import Load, SampleSlice
from gpuload.digests import fields_beyond
from gpuload.gather.chunk import GatherFactory
from gpuload.gather.tables import LoadedWindows
from gpuload.samples.kind import OutputRequest
from gpuload.samples.series import KnownRuns, runs_in_shard
from gpuload.samples.series_errors import SeriesErrors
from gpuload.samples.series_gather import SeriesGather, SeriesTables
from gpuload.samples.series_options import SeriesSpec
from gpuload.samples.series_resolve import SampleLengths, SeriesResolver, SeriesStyle
from gpuload.samples.strided import StridedKind, miscount_error, placement_of
from gpuload.samples.strided_load import StridedLoad
from gpuload.transform.chain import TransformChain

_SAMPLE_TABLE_BYTES = 40  # for a run: its row in a slice's sample table, and in `ConcatenatedBlocks`


@dataclass(frozen=True)
class SeriesKind(StridedKind):
    """A unit is a row. A run ends at a new series, at a gap in time, and perhaps at rows that filters drop.

    If lengths vary, `count` must also give the detail "longest": the rows of each shard's longest sample.
    """

    series: SeriesSpec
    static: tuple[object, ...]  # names and globs, which are looked up after any transform
    known_runs: KnownRuns = field(default_factory=KnownRuns, kw_only=True, compare=False, repr=False)

    units_are_rows = True
    source_name: ClassVar[str]  # these two are for messages
    series_noun: ClassVar[str]

    @property
    @abstractmethod
    def style(self) -> SeriesStyle: ...

    def series_key(self) -> list[object]:
        """Return the end of `key`: the options of the series, and any that the kind has beyond those of this class."""
        return [*self.series.key(), *fields_beyond(self, "length", "stride", "series", "static", "known_runs")]

    def first_rows(self, run_starts: Any, run_stops: Any) -> Any:
        """Return the row at which each run's first sample starts."""
        return run_starts

    def samples_between(self, run_starts: Ints, run_stops: Ints, lows: Ints, highs: Ints) -> tuple[Ints, Ints]:
        return super().samples_between(self.first_rows(run_starts, run_stops), run_stops, lows, highs)

    def rows_covered(self, run_sizes: Ints) -> int:
        """Count the rows of these runs that are in some sample."""
        samples, is_short = self.samples_in(run_sizes), run_sizes < self.length
        return self.units_covered(samples[~is_short]) + int((run_sizes * samples)[is_short].sum())

    def counted_columns(self) -> set[str]:
        return {path[0] for path in self.series.sort_order}

    def units_in(self, block: Block) -> int:
        return block.rows

    def errors(self, sort_command: str = "") -> SeriesErrors:
        return SeriesErrors(self.source_name, self.series_noun, self.series, sort_command)

    def layouts(self, request: OutputRequest) -> tuple[Layout, Layout]:
        index = next(index for index in request.sources if index.kind is self)
        lengths = SampleLengths.of(index.counts) if self.lengths_vary else SampleLengths.fixed(self.length)
        blocks, batches = SeriesResolver(request, self.style, self.static, lengths).layouts()
        if self.lengths_vary:  # a sample may be so short that its place in the tables takes more than its rows
            table_bytes = _SAMPLE_TABLE_BYTES / max(lengths.mean, len(index.dataset) / index.size.samples)
            blocks = replace(blocks, block_bytes=blocks.block_bytes + table_bytes)
        return blocks, batches

    def make_load(self, decoders: DecoderChain) -> Load:
        return StridedLoad(self, decoders)

    def find_runs(self, samples: SampleSlice, decoders: DecoderChain, context: LoadContext) -> Ints:
        placement = placement_of(samples)
        if placement.leading == samples.shard_samples:
            return super().find_runs(samples, decoders, context)
        offsets = self._run_offsets(samples, decoders, context)
        # The first run may have begun in another shard, and the last may go on in one. The index knows how far.
        starts, stops = offsets[:-1], offsets[1:].copy()
        stops[-1] = max(starts[-1], placement.reach)
        counts, first_rows = self.samples_in(stops - starts), self.first_rows(starts, stops).copy()
        counts[-1:] = self.samples_between(starts[-1:], stops[-1:], starts[-1:], offsets[-1:])[0]
        counts[0], first_rows[0] = placement.leading, placement.skip
        if len(counts) < 2 or counts.sum() != samples.shard_samples:
            raise miscount_error(samples.rows[0], is_mapped=bool(decoders.spec.counted))
        columns = [offsets_from_sizes(counts)[:-1], first_rows]
        if self.lengths_vary:
            columns.append(np.minimum(self.length, stops - first_rows))
        return np.stack([column[counts > 0] for column in columns], axis=1)

    def prepare_gather(self, loaded: LoadedWindows, kinds: Sequence[Self]) -> GatherFactory:
        return functools.partial(SeriesGather, SeriesTables(loaded, kinds))

    def _run_offsets(self, samples: SampleSlice, decoders: DecoderChain, context: LoadContext) -> Ints:
        """Find where the shard's runs start. Keys that a transform gives are read anew, in case they have changed."""
        shard, spec = samples.rows[0], decoders.spec
        if not spec.counted and (offsets := self.known_runs.get(shard)) is not None:
            return offsets
        # Counting has checked the order of the times, so they are needed only to find gaps.
        series = self.series._replace(time=None) if self.series.max_gap is None else self.series
        names = sorted({path[0] for path in series.sort_order})
        reader = ShardReader(spec.view, tuple(names), TransformChain.giving(names, spec.counted.steps))
        with context.stage("transform") if reader.transform else context.fetching(shard.file):
            footer = decoders.resources.footers.of(shard.file)
            offsets = runs_in_shard(series, self.errors(), reader, shard, footer).offsets
        if not spec.counted:
            self.known_runs.put(shard, offsets)
        return offsets
