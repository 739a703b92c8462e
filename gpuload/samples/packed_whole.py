"""Packed with `whole=True`: the documents of a pool are packed by best fit, from the longest to the shortest."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Self, cast

import numpy as np

from gpuload.arrays import Ints
from gpuload.columns.layout import Layout
from gpuload.columns.paths import format_column
from gpuload.decode.chain import DecoderChain
from gpuload.decode.load import Load
from gpuload.decode.spec import DecodeSpec
from gpuload.digests import fields_beyond
from gpuload.errors import DataError
from gpuload.gather.chunk import GatherFactory
from gpuload.gather.tables import LoadedWindows
from gpuload.parquet.slices import ShardSlice
from gpuload.plan.schedule import Chunk
from gpuload.samples.kind import OutputRequest
from gpuload.samples.list_lengths import check_aligned
from gpuload.samples.packed_format import SequenceFormat
from gpuload.samples.packed_gather import Documents, SequenceGather
from gpuload.samples.pooled import Arrangement, PooledKind, Tally
from gpuload.samples.pooled_load import PooledBlocks, PooledLoad
from gpuload_kernels.packing import best_fit, plan_examples


@dataclass(frozen=True)
class WholeKind(PooledKind):
    """Only the first column decides the samples, so that others can be added to a run that is resumed."""

    format: SequenceFormat
    overlong: Literal["refuse", "cut", "drop"]

    delivers_columns = False
    too_short_hint = "Every document is empty, or is dropped for its length."

    def key(self) -> list[object]:
        tokens, later = self.format.columns[0], fields_beyond(self, "columns", "capacity", "pool_tokens", "format")
        return ["whole", self.capacity, tokens.path, tokens.bos, tokens.eos, self.pool_tokens, *later]

    def describe(self) -> str:
        path, _, bos, eos, _ = self.format.columns[0]
        options = f"bos={bos}, eos={eos}, overlong={self.overlong}, pool_tokens={self.pool_tokens}"
        return f"Packed({format_column(path)}, {self.capacity}, whole=True, {options})"

    def shape_name(self) -> str:
        return f"sequences of {self.capacity} with whole documents"

    def check_lengths(self, lengths: Ints, shard: ShardSlice) -> None:
        check_aligned(self.columns, lengths, shard, shard.first)
        added, row = self.format.added_tokens, int(lengths[0].argmax())
        if self.overlong == "refuse" and lengths[0, row] + added > self.capacity:
            raise DataError(
                f"Row {shard.first + row} of the data set, in {shard}, has {lengths[0, row] + added:,} tokens in "
                f"column {format_column(self.columns[0])}{' with bos and eos' if added else ''}, so it does not fit "
                f"whole in length={self.capacity}. Raise length, or say what to do with such rows: truncate='right' "
                "cuts off their end, 'left' their start, and 'drop' leaves them out."
            )

    def sizes(self, lengths: Ints) -> Ints:
        sizes = lengths[0] + self.format.added_tokens
        return np.where(sizes > self.capacity, 0 if self.overlong == "drop" else self.capacity, sizes)

    def assign(self, lengths: Ints) -> tuple[Ints, Ints]:
        sizes = self.sizes(lengths)
        rows = np.argsort(-sizes, kind="stable")[: np.count_nonzero(sizes)]
        return rows, best_fit(sizes[rows], min(self.capacity, int(sizes.sum())))

    def digest(self, lengths: Ints) -> int:
        return super().digest(lengths[:1])

    def tally(self, lengths: Ints, arrangement: Arrangement) -> Tally:
        kept, total = int(self.sizes(lengths).sum()), int((lengths[0] + self.format.added_tokens).sum())
        return Tally(tokens=kept, slots=(len(arrangement.offsets) - 1) * self.capacity, dropped=total - kept)

    def list_outputs(self, spec: DecodeSpec) -> list[int]:
        return list(range(len(self.columns)))

    def layouts(self, request: OutputRequest) -> tuple[Layout, Layout]:
        return self.format.layouts(request, [cast(WholeKind, index.kind).format for index in request.sources])

    def make_load(self, decoders: DecoderChain) -> Load:
        return self.format.checking_alignment(PooledLoad(self, decoders))

    def prepare_gather(self, loaded: LoadedWindows, kinds: Sequence[Self]) -> GatherFactory:
        pools = PooledBlocks(loaded)
        documents = Documents(pools.tables, pools.block_sources, [kind.format for kind in kinds])
        return functools.partial(_WholeGather, pools, documents)


class _WholeGather(SequenceGather):
    def __init__(self, pools: PooledBlocks, documents: Documents, chunk: Chunk) -> None:
        super().__init__(documents, chunk)
        self._rows, self._counts = pools.rows_of(self.picks(self.device.host).view(np.int64))

    def plan(self, length: int, block_table: Ints, itemsize: int) -> tuple[Ints, Ints]:
        return plan_examples(self._rows, self._counts, length, block_table, itemsize)
