"""Loading strided samples: the blocks of the rows that they lie in, and a table of where they start.

Nothing is copied to form a sample. The blocks are those of plain rows, and the gather takes the samples out of them.
"""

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
from gpuload.errors import DataError
from gpuload.parquet.slices import ShardSlice
from gpuload.samples.strided import StridedKind, miscount_error, placement_of
from gpuload.transform.apply import token_count_error

_SPARE_UNITS = 4096  # a few more tokens cost next to nothing beside opening a row group again
_MOST_HEAD_BYTES = 4 << 20  # a head is decoded in one piece, so more rows than this are loaded as any others are


class _Progress(NamedTuple):
    """How far a shard that exceeds a window has been read. Its slices overlap, so the last blocks are kept."""

    runs: Ints
    blocks: list[Block]
    first_unit: int  # of those blocks
    next_row: int


class _Extent(NamedTuple):
    """The units at which a slice's first and last samples start, and the one after the last sample."""

    first: int
    last: int
    stop: int


class StridedLoad:
    """Its sample table has the rows that `find_runs` gives, counted from the slice's first sample and first block."""

    def __init__(self, kind: StridedKind, decoders: DecoderChain) -> None:
        self._kind, self._decoders, self._row_bytes = kind, decoders, decoders.spec.layout.block_bytes
        self._progress = cachetools.FIFOCache[object, _Progress](decoders.resources.open_shards)
        self._lock = threading.Lock()

    def __call__(self, slices: Sequence[SampleSlice], context: LoadContext) -> list[LoadedSlice]:
        whole = [samples for samples in slices if samples.is_whole]
        shard_blocks = self._decoders.load([samples.rows[0] for samples in whole], context) if whole else []
        blocks_of = dict(zip(whole, shard_blocks, strict=True))

        def finish(samples: SampleSlice) -> LoadedSlice:
            return self._finish(samples, blocks_of.get(samples), context)

        if len(whole) < len(slices):  # the slices of a large shard must follow each other
            return list(map(finish, slices))
        return self._decoders.resources.map_slices(finish, slices, slices[0].rows[0].file, context)

    def _finish(self, samples: SampleSlice, blocks: list[Block] | None, context: LoadContext) -> LoadedSlice:
        """Load what the slice still lacks. `blocks` are those of its whole shard, or None if it is part of one."""
        kind, units = self._kind, placement_of(samples).units
        with self._lock:
            progress = self._progress.pop(samples.position(samples.start), None)
        all_runs = progress.runs if progress else kind.find_runs(samples, self._decoders, context)
        run_starts = all_runs[:, 0]
        runs = all_runs[
            run_starts.searchsorted(samples.start, "right") - 1 : run_starts.searchsorted(samples.stop)
        ].copy()
        runs[0, :2] += (samples.start - runs[0, 0]) * np.array([1, kind.stride])
        first, last = int(runs[0, 1]), int(runs[-1, 1] + (samples.stop - 1 - runs[-1, 0]) * kind.stride)
        stop = last + (int(runs[-1, 2]) if kind.lengths_vary else kind.length)

        first_unit = 0
        if blocks is None:
            skipped = first if kind.units_are_rows else 0  # only reading shows which row a token is in
            progress = progress or _Progress(all_runs, [], skipped, skipped)
            progress = self._read_on(samples, progress, _Extent(first, last, stop), context)
            blocks, first_unit = progress.blocks, progress.first_unit
        elif self._units_in(blocks) != units[0]:
            raise self._miscount_error(samples.rows[0])

        lacking = stop - units[0]
        for shard, shard_units in zip(samples.rows[1:], units[1:], strict=True):
            if lacking > 0:
                blocks = blocks + self._borrow(samples, shard, shard_units, min(lacking, shard_units), context)
            lacking -= shard_units
        runs[:, 0] -= samples.start
        runs[:, 1] -= first_unit
        return LoadedSlice(samples, blocks, runs.ravel())

    def _read_on(self, samples: SampleSlice, progress: _Progress, extent: _Extent, context: LoadContext) -> _Progress:
        """Read a large shard as far as the slice's samples need."""
        first, last, stop = extent
        kind, shard, units = self._kind, samples.rows[0], placement_of(samples).units[0]
        checks_total = samples.stop == samples.shard_samples and not kind.units_are_rows
        needed = units if checks_total else min(units, stop)
        progress = self._drop_before(progress, first)
        while (
            end := progress.first_unit + self._units_in(progress.blocks)
        ) < needed and progress.next_row < shard.stop:
            # End a block near `last`, so that the next slice, which starts there, shares only small blocks.
            wanted = min((last if end < last else needed) - end, needed - first)
            rows = wanted if kind.units_are_rows else max(1, int(0.9 * wanted * shard.stop / units))
            more = shard._replace(start=progress.next_row, stop=min(shard.stop, progress.next_row + rows))
            (blocks,) = self._decoders.load([more], context)
            progress = self._drop_before(progress._replace(blocks=progress.blocks + blocks, next_row=more.stop), first)
        if end > units or (progress.next_row == shard.stop and end < units):
            raise self._miscount_error(shard)
        if samples.stop < samples.shard_samples:
            with self._lock:
                self._progress[samples.position(samples.stop)] = self._drop_before(progress, last)
        return progress

    def _drop_before(self, progress: _Progress, unit: int) -> _Progress:
        """Drop the blocks that end before `unit`."""
        offsets = progress.first_unit + offsets_from_sizes(np.array(list(map(self._kind.units_in, progress.blocks))))
        dropped = max(0, int(offsets.searchsorted(unit, "right")) - 1)
        return progress._replace(blocks=progress.blocks[dropped:], first_unit=int(offsets[dropped]))

    def _borrow(
        self, samples: SampleSlice, shard: ShardSlice, units: int, wanted: int, context: LoadContext
    ) -> list[Block]:
        """Load at least the first `wanted` of the `units` that a following shard has."""
        # A head is read from only the start of each page, so it relies on a later load to notice damage to the rest.
        is_checked_later = shard is samples.rows[-1] and placement_of(samples).last_has_samples
        is_small = wanted < units and wanted * self._row_bytes <= _MOST_HEAD_BYTES
        if self._kind.units_are_rows and not (is_small and is_checked_later):
            return self._decoders.load([shard._replace(stop=wanted)], context)[0]
        rows = wanted if self._kind.units_are_rows else (2 * wanted + _SPARE_UNITS) * shard.stop // units + 1
        while True:
            head = shard._replace(stop=min(shard.stop, rows))
            blocks = self._decoders.load_head(head, context)
            loaded = self._units_in(blocks)
            if loaded > units or (head == shard and loaded < units):
                raise self._miscount_error(shard)
            if loaded >= wanted:
                return blocks
            rows *= 4

    def _units_in(self, blocks: list[Block]) -> int:
        return sum(map(self._kind.units_in, blocks))

    def _miscount_error(self, shard: ShardSlice) -> DataError:
        spec = self._decoders.spec
        error = miscount_error(shard, is_mapped=bool(spec.counted))
        lists = spec.transform and spec.transform.steps[-1].counted_lists
        return token_count_error(lists, shard) if lists else error
