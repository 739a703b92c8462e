"""The simplest kind of sample: one row. This is what a Loader makes of a plain Dataset."""

import functools
from collections.abc import Iterator, Sequence
from typing import Self

from gpuload.columns.layout import Layout
from gpuload.dataset.dataset import Dataset
from gpuload.dataset.index import SampleCounts
from gpuload.decode.chain import DecoderChain
from gpuload.decode.context import LoadContext
from gpuload.decode.load import Load, LoadedSlice, SampleSlice
from gpuload.gather.chunk import Gather, GatherFactory
from gpuload.gather.tables import GatherTables, LoadedWindows, Segment
from gpuload.plan.order import ShardSpan
from gpuload.samples.kind import OutputRequest, SampleIndex, SampleKind, SampleSource


class Rows(SampleKind):
    samples_are_rows = True
    may_shuffle_rows = True

    def key(self) -> list[object]:
        return []  # the data set's own identity says it all

    def describe(self) -> str:
        return "rows"

    shape_name = describe

    def count(self, dataset: Dataset) -> SampleCounts:
        rows = dataset._index.counts
        return SampleCounts(samples=rows, units=rows, reach=rows, dropped=0, details={})

    def layouts(self, request: OutputRequest) -> tuple[Layout, Layout]:
        layout = request.row_layout()
        return layout, layout

    def sample_slice(self, index: SampleIndex, span: ShardSpan) -> SampleSlice:
        return SampleSlice.of_rows(index.rows.shard_slice(span))

    def make_load(self, decoders: DecoderChain) -> Load:
        def load(slices: Sequence[SampleSlice], context: LoadContext) -> list[LoadedSlice]:
            return list(map(LoadedSlice, slices, decoders.load([samples.rows[0] for samples in slices], context)))

        return load

    def prepare_gather(self, loaded: LoadedWindows, kinds: Sequence[Self]) -> GatherFactory:
        return functools.partial(Gather, GatherTables(loaded, _one_segment_per_block))


def _one_segment_per_block(loaded: LoadedSlice) -> Iterator[Segment]:
    return (Segment(block.start, block.rows, block.first, block) for block in loaded.blocks)


def samples_of(source: Dataset | SampleSource) -> SampleIndex:
    if isinstance(source, SampleSource):
        return source._samples
    return SampleIndex(source, Rows(), Rows().count(source))  # the index file has these counts already
