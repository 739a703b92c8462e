"""Sampled: rows that each epoch draws anew, each at its own rate."""

import functools
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gpuload.columns.fields import Fields
from gpuload.columns.layout import Layout
from gpuload.columns.specs import Name
from gpuload.dataset.dataset import Dataset, as_dataset
from gpuload.dataset.index import SampleCounts
from gpuload.dataset.reading import ShardReader
from gpuload.dataset.scans import scan_shards
from gpuload.decode.chain import DecoderChain
from gpuload.decode.context import LoadContext
from gpuload.decode.load import Load, LoadedSlice, SampleSlice
from gpuload.digests import fields_beyond
from gpuload.gather.chunk import GatherFactory
from gpuload.gather.tables import LoadedWindows
from gpuload.parquet.footer import Footer
from gpuload.parquet.slices import ShardSlice
from gpuload.plan.drawing import DrawnCounts
from gpuload.plan.order import ShardSpan
from gpuload.samples.kind import OutputRequest, SampleIndex, SampleKind, SampleSource
from gpuload.samples.sampled_gather import DrawnRows, SampledGather
from gpuload.samples.sampled_rates import RateSpec, RateSums
from gpuload.storage.listing import Paths


class Sampled(SampleSource):
    """A fresh sample of the rows in each epoch. Give it to a Loader or a Mix.

    A row with the rate 1 comes exactly once in each epoch, one with 0.1 in about one epoch of ten, and one with 2.5 two
    or three times. Every epoch has the same length. Making one reads the column of rates or labels, if there is one.
    The data set's `index` keeps the counts.

    Args:
        dataset: a `Dataset`, or anything that `Dataset` takes.
        rate: a number for all rows, the name of a column of rates, or a dict from each value of `by` to its rate.
        by: the column whose values are the dict's keys. The key for a null is None.
    """

    def __init__(
        self, dataset: Dataset | Paths, rate: float | Name | Mapping[Any, float], *, by: Name | None = None
    ) -> None:
        dataset = as_dataset(dataset, "Sampled")
        self._kind = SampledKind(RateSpec.check(Fields(dataset._table.info.schema), rate, by))
        self._samples = SampleIndex.of(dataset, self._kind)

    def __repr__(self) -> str:
        return f"<Sampled: {len(self):,} samples an epoch, from {len(self._samples.dataset):,} rows>"


@dataclass(frozen=True)
class SampledKind(SampleKind):
    """A load reads a whole shard as plain rows, with the value of each row's rate. The gather then draws from them."""

    rate: RateSpec

    may_shuffle_rows = True
    extra_sample_bytes = 8  # its place in the list of drawn rows
    too_short_hint = "Every row has the rate 0."

    def key(self) -> list[object]:
        return ["sampled", *self.rate.values_key(), self.rate.rates, *fields_beyond(self, "rate")]

    def cache_key(self) -> list[object]:
        return ["sampled", *self.rate.values_key()] if self.rate.column else []  # or else the entries of plain rows

    def describe(self) -> str:
        return f"Sampled({self.rate.describe()})"

    def shape_name(self) -> str:
        return "rows"

    def count(self, dataset: Dataset) -> SampleCounts:
        index, rows = dataset._index, dataset._index.counts
        if self.rate.column:
            reader = dataset._table.reader(self.counted_columns())
            by_file = scan_shards(index, reader, dataset._catalog.runner, "rates", self._sum_rates)
            by_shard = list(itertools.chain.from_iterable(by_file))
        else:
            by_shard = [self.rate.sums(None, shard) for shard in index.shards()]
        sums = np.zeros((len(rows), len(RateSums._fields)), np.int64)
        sums[rows > 0] = np.array(by_shard, np.int64).reshape(-1, sums.shape[1])
        whole, fractions, zeros = sums.T.copy()
        return SampleCounts(
            samples=DrawnCounts(rows, whole, fractions).typical,
            units=rows,
            reach=rows,
            dropped=int(zeros.sum()),
            details={"whole": whole, "fractions": fractions},
        )

    def shard_counts(self, counts: SampleCounts) -> DrawnCounts:
        return DrawnCounts(counts.units, counts.details["whole"], counts.details["fractions"])

    def counted_columns(self) -> set[str]:
        return {self.rate.column[0]} if self.rate.column else set()

    def layouts(self, request: OutputRequest) -> tuple[Layout, Layout]:
        layout = request.row_layout()
        value_bytes = 1 if self.rate.labels else 8 if self.rate.column else 0
        return replace(layout, block_bytes=layout.block_bytes + value_bytes), layout

    def sample_slice(self, index: SampleIndex, span: ShardSpan) -> SampleSlice:
        """Every span of a shard needs all of its rows, so this is the same in every epoch."""
        counts = index.shard_counts
        assert isinstance(counts, DrawnCounts)
        return SampleSlice.of_rows(index.rows.shard(span.shard))._replace(first=int(counts.draw_offsets[span.shard]))

    def make_load(self, decoders: DecoderChain) -> Load:
        return functools.partial(self._load, decoders)

    def prepare_gather(self, loaded: LoadedWindows, kinds: Sequence[SampleKind]) -> GatherFactory:
        rates = [kind.rate if isinstance(kind, SampledKind) else None for kind in kinds]
        return functools.partial(SampledGather, DrawnRows(loaded, rates))

    def _sum_rates(self, reader: ShardReader, shard: ShardSlice, footer: Footer) -> RateSums:
        return self.rate.sums(self.rate.read_values(reader, shard, footer), shard)

    def _load(self, decoders: DecoderChain, slices: Sequence[SampleSlice], context: LoadContext) -> list[LoadedSlice]:
        shards, spec, resources = [samples.rows[0] for samples in slices], decoders.spec, decoders.resources
        blocks = decoders.load(shards, context)
        if not self.rate.column:
            return list(map(LoadedSlice, slices, blocks))
        reader = ShardReader(spec.view, tuple(self.counted_columns()), spec.counted)

        def read_values(shard: ShardSlice) -> Any:
            with context.stage("transform" if spec.counted else "decode"):
                return self.rate.read_values(reader, shard, resources.footers.of(shard.file))

        return list(
            map(LoadedSlice, slices, blocks, resources.map_slices(read_values, shards, shards[0].file, context))
        )
