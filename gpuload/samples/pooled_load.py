"""Loading pooled samples: the blocks of their pools' plain rows, and a table of which rows each sample holds."""

import threading
from collections.abc import Sequence
from typing import NamedTuple

import cachetools
import numpy as np

from gpuload.arrays import Ints, offsets_from_sizes
from gpuload.decode.blocks import Block
from gpuload.decode.chain import DecoderChain
from gpuload.decode.context import LoadContext
from gpuload.decode.load import LoadedSlice, SampleSlice
from gpuload.device.base import Buffer
from gpuload.gather.tables import GatherTables, LoadedWindows, slice_as_segment
from gpuload.samples.list_lengths import lengths_in_blocks
from gpuload.samples.pooled import Arrangement, Pool, PooledKind, Pools, rows_between
from gpuload.samples.strided import miscount_error
from gpuload.transform.apply import token_count_error
from gpuload_kernels import tables as t
from gpuload_kernels.packing import rows_of_samples


class _LoadedPool(NamedTuple):
    blocks: list[Block]
    arrangement: Arrangement


class PooledLoad:
    """For n samples, its sample table starts with n + 1 offsets into the table itself, at which their rows are listed.

    A row is given as a pick, which counts the blocks of the slice.
    """

    def __init__(self, kind: PooledKind, decoders: DecoderChain) -> None:
        self._kind, self._decoders, self._outputs = kind, decoders, kind.list_outputs(decoders.spec)
        # A slice of a large shard may end inside a pool. That pool is kept here for the next slice.
        self._kept = cachetools.FIFOCache[Pool, _LoadedPool](decoders.resources.open_shards)
        self._lock = threading.Lock()

    def __call__(self, slices: Sequence[SampleSlice], context: LoadContext) -> list[LoadedSlice]:
        whole = [rows for samples in slices if samples.is_whole for rows in samples.rows]
        blocks_of = dict(zip(whole, self._decoders.load(whole, context) if whole else [], strict=True))
        return [
            self._with_table(samples, [block for rows in samples.rows for block in blocks_of[rows]])
            if samples.is_whole
            else self._load_part(samples, context)
            for samples in slices
        ]

    def _with_table(self, samples: SampleSlice, blocks: list[Block]) -> LoadedSlice:
        pools, lengths = _placement_of(samples).pools, lengths_in_blocks(blocks, self._outputs)
        by_pool = np.split(lengths, np.cumsum([pool.rows for pool in pools[:-1]], dtype=np.int64), axis=1)
        arrangements = [self._arrange(samples, *pair) for pair in zip(pools, by_pool, strict=True)]
        return LoadedSlice(samples, blocks, _sample_table(samples, blocks, arrangements))

    def _load_part(self, samples: SampleSlice, context: LoadContext) -> LoadedSlice:
        """Load a pool at a time, so that the last one has blocks of its own."""
        pools, skip, _ = _placement_of(samples)
        with self._lock:
            kept = self._kept.pop(pools[0], None) if skip else None
        loaded = [kept] if kept else []
        for pool in pools[len(loaded) :]:
            rows = list(rows_between(samples.rows, pool.first_row, pool.first_row + pool.rows))
            blocks = [block for blocks in self._decoders.load(rows, context) for block in blocks]
            loaded.append(_LoadedPool(blocks, self._arrange(samples, pool, lengths_in_blocks(blocks, self._outputs))))
        if skip + samples.stop - samples.start < sum(pool.samples for pool in pools):
            with self._lock:
                self._kept[pools[-1]] = loaded[-1]
        blocks = [block for pool in loaded for block in pool.blocks]
        return LoadedSlice(samples, blocks, _sample_table(samples, blocks, [pool.arrangement for pool in loaded]))

    def _arrange(self, samples: SampleSlice, pool: Pool, lengths: Ints) -> Arrangement:
        if self._kind.digest(lengths) != pool.digest:
            shard, spec = next(rows_between(samples.rows, pool.first_row, pool.first_row + 1)), self._decoders.spec
            error = miscount_error(shard, is_mapped=bool(spec.counted))
            lists = spec.transform and spec.transform.steps[-1].counted_lists
            raise token_count_error(lists, shard) if lists else error
        return self._kind.arrange(lengths)


class PooledBlocks:
    """The blocks of some windows, and what a gather needs in order to find the rows of the samples that it picks."""

    def __init__(self, loaded: LoadedWindows) -> None:
        slices = [one for window in loaded.slices for one in window]  # each is one segment
        self.tables = GatherTables(loaded, slice_as_segment, [block for one in slices for block in one.blocks])
        block_counts = np.array([len(one.blocks) for one in slices])
        self._first_blocks = offsets_from_sizes(block_counts)
        self._sample_tables = [Buffer.of(np.asarray(one.sample_table)) for one in slices]
        self._addresses = np.array([table.address for table in self._sample_tables])
        # These have an item for each block.
        self.block_sources = [one.samples.source for one in slices for _ in one.blocks]
        self.salts = np.repeat([window.salt for window in loaded.windows for _ in window.spans], block_counts)
        self.first_rows = np.concatenate(
            [one.samples.rows[0].first + _block_offsets(one.blocks)[:-1] for one in slices]
        )

    def rows_of(self, picks: Ints) -> tuple[Ints, Ints]:
        """Return the picks of the rows that the picked samples hold, and how many each sample has."""
        return rows_of_samples(picks, self._addresses, self._first_blocks)


def _block_offsets(blocks: Sequence[Block]) -> Ints:
    return offsets_from_sizes(np.array([block.rows for block in blocks]))


def _placement_of(samples: SampleSlice) -> Pools:
    assert isinstance(samples.placement, Pools)
    return samples.placement


def _sample_table(samples: SampleSlice, blocks: list[Block], arrangements: Sequence[Arrangement]) -> Ints:
    (pools, skip, _), count = _placement_of(samples), samples.stop - samples.start
    offsets = offsets_from_sizes(np.concatenate([np.diff(one.offsets) for one in arrangements]))[skip:][: count + 1]
    shifted = (one.rows + (pool.first_row - pools[0].first_row) for one, pool in zip(arrangements, pools, strict=True))
    rows = np.concatenate(list(shifted))[offsets[0] : offsets[-1]]
    block_offsets = _block_offsets(blocks)
    numbers = block_offsets.searchsorted(rows, "right") - 1
    return np.concatenate([offsets - offsets[0] + count + 1, numbers << t.ROW_BITS | rows - block_offsets[numbers]])
