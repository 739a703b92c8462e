"""Finding strided samples in their blocks, for a gather."""

from collections.abc import Sequence

import numpy as np

from gpuload.arrays import Ints, offsets_from_sizes
from gpuload.decode.blocks import Block
from gpuload.gather.tables import GatherTables, LoadedWindows, slice_as_segment
from gpuload.samples.strided import StridedKind
from gpuload_kernels import tables as t


class ConcatenatedBlocks:
    """The blocks of some windows, laid end to end, so that one number names any unit in them."""

    def __init__(self, loaded: LoadedWindows, kinds: Sequence[StridedKind], spare_blocks: Sequence[Block] = ()) -> None:
        """`spare_blocks` hold no sample. They follow the others in `tables`, so that gathers can pick from them."""
        slices = [one for window in loaded.slices for one in window]  # each is one segment
        self.blocks = [block for one in slices for block in one.blocks]
        self.block_sources = [one.samples.source for one in slices for _ in one.blocks]
        self.tables = GatherTables(loaded, slice_as_segment, [*self.blocks, *spare_blocks])
        units = [kinds[source].units_in(block) for source, block in zip(self.block_sources, self.blocks, strict=True)]
        self.offsets = offsets_from_sizes(np.array(units))  # the first unit of each block
        slice_offsets = self.offsets[offsets_from_sizes(np.array([len(one.blocks) for one in slices]))]

        fields = 3 if kinds[0].lengths_vary else 2
        runs = [np.asarray(one.sample_table).reshape(-1, fields) for one in slices]
        run_counts, table = np.array(list(map(len, runs))), np.concatenate(runs)
        self._run_units = np.repeat(slice_offsets[:-1], run_counts) + table[:, 1]
        self._run_lengths = table[:, 2].copy() if kinds[0].lengths_vary else np.full(len(table), kinds[0].length)
        self._first_runs = offsets_from_sizes(run_counts)  # of each segment

        sizes = np.array([one.samples.stop - one.samples.start for one in slices])
        segment_picks = np.arange(len(slices)) << t.ROW_BITS
        self._has_one_sample_per_run = np.array_equal(sizes, run_counts)
        if not self._has_one_sample_per_run:
            self._run_picks = np.repeat(segment_picks, run_counts) | table[:, 0]
            self._run_strides = np.repeat([kinds[one.samples.source].stride for one in slices], run_counts)

        last_starts, last_lengths = self.sample_spans(segment_picks | sizes - 1)
        assert (last_starts + last_lengths <= slice_offsets[1:]).all(), "the blocks do not cover their samples"

    def first_units(self, picks: Ints) -> Ints:
        """Return the unit at which each picked sample starts."""
        return self.sample_spans(picks)[0]

    def sample_spans(self, picks: Ints) -> tuple[Ints, Ints]:
        """Return the unit at which each picked sample starts, and its number of units."""
        if self._has_one_sample_per_run:  # as groups have; a search among so many runs would be slow
            run = self._first_runs[picks >> t.ROW_BITS] + (picks & t.ROW_MASK)
            return self._run_units[run], self._run_lengths[run]
        run = self._run_picks.searchsorted(picks, "right") - 1
        return self._run_units[run] + (picks - self._run_picks[run]) * self._run_strides[run], self._run_lengths[run]
