"""Packed's default: the documents are joined into one stream, which is cut wherever a sequence ends."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self, cast

import numpy as np

from gpuload.arrays import Ints, offsets_from_sizes
from gpuload.columns.layout import Layout
from gpuload.columns.paths import ColumnPath, format_column
from gpuload.dataset.dataset import Dataset
from gpuload.dataset.index import SampleCounts
from gpuload.dataset.scans import scan_shards
from gpuload.decode.blocks import Block
from gpuload.decode.chain import DecoderChain
from gpuload.decode.load import Load
from gpuload.digests import fields_beyond
from gpuload.gather.chunk import GatherFactory
from gpuload.gather.tables import LoadedWindows
from gpuload.plan.schedule import Chunk
from gpuload.samples.kind import OutputRequest
from gpuload.samples.list_lengths import count_tokens, offsets_in
from gpuload.samples.packed_format import SequenceFormat
from gpuload.samples.packed_gather import Documents, SequenceGather
from gpuload.samples.strided import StridedKind
from gpuload.samples.strided_gather import ConcatenatedBlocks
from gpuload.samples.strided_load import StridedLoad
from gpuload_kernels.packing import plan_tokens


@dataclass(frozen=True)
class StreamKind(StridedKind):
    """A unit is a token, and the whole stream is one run."""

    format: SequenceFormat

    units_are_rows = False
    delivers_columns = False

    def key(self) -> list[object]:
        tokens, later = self.format.columns[0], fields_beyond(self, "length", "stride", "format")
        return ["packed", self.length, self.stride, tokens.path, tokens.bos, tokens.eos, *later]

    def describe(self) -> str:
        (path, _, bos, eos, _), overlap = self.format.columns[0], self.length - self.stride
        return f"Packed({format_column(path)}, {self.length}, bos={bos}, eos={eos}, overlap={overlap})"

    def shape_name(self) -> str:
        return f"sequences of {self.length}"

    def count(self, dataset: Dataset) -> SampleCounts:
        rows, reader = dataset._index, dataset._table.reader(sorted(self.counted_columns()))
        count = functools.partial(count_tokens, self.format.paths)
        by_file = scan_shards(rows, reader, dataset._catalog.runner, "tokens", count)
        tokens = rows.counts * self.format.added_tokens
        tokens[rows.counts > 0] += np.array([count for shards in by_file for count in shards], np.int64)
        offsets = offsets_from_sizes(tokens)
        samples, first_tokens = self.samples_between(np.zeros(1, np.int64), offsets[-1:], offsets[:-1], offsets[1:])
        skips = np.where(samples > 0, first_tokens - offsets[:-1], 0)
        dropped = int(offsets[-1]) - self.units_covered(samples.sum(keepdims=True))
        return SampleCounts(
            samples, tokens, self.reach_of(skips, samples), dropped, {"skips": skips, "leading": samples}
        )

    def counted_columns(self) -> set[str]:
        return {path[0] for path in self.format.paths}

    def counted_lists(self) -> ColumnPath:
        return self.format.paths[0]

    def units_in(self, block: Block) -> int:
        return int(offsets_in(block, 0)[-1]) + block.rows * self.format.added_tokens

    def layouts(self, request: OutputRequest) -> tuple[Layout, Layout]:
        return self.format.layouts(request, [cast(StreamKind, index.kind).format for index in request.sources])

    def make_load(self, decoders: DecoderChain) -> Load:
        return self.format.checking_alignment(StridedLoad(self, decoders))

    def prepare_gather(self, loaded: LoadedWindows, kinds: Sequence[Self]) -> GatherFactory:
        stream = ConcatenatedBlocks(loaded, kinds)
        documents = Documents(stream.tables, stream.block_sources, [kind.format for kind in kinds])
        return functools.partial(_StreamGather, stream, documents)


class _StreamGather(SequenceGather):
    def __init__(self, stream: ConcatenatedBlocks, documents: Documents, chunk: Chunk) -> None:
        super().__init__(documents, chunk)
        self._block_offsets = stream.offsets
        self._starts = stream.first_units(self.picks(self.device.host).view(np.int64))

    def plan(self, length: int, block_table: Ints, itemsize: int) -> tuple[Ints, Ints]:
        return plan_tokens(self._starts, length, self._block_offsets, block_table, itemsize)
