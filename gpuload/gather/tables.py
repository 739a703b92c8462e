"""GatherTables: the tables that tell kernels where the samples of some windows lie in memory.

The `index` kernel turns each position of a chunk into a *pick*: a segment's number, and a sample within the segment.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from gpuload.arrays import Ints, offsets_from_sizes
from gpuload.columns.layout import Layout
from gpuload.columns.outputs import DenseOutput, JaggedFeature, ListOutput, SampleNumberOutput
from gpuload.decode.blocks import Block
from gpuload.decode.load import LoadedSlice
from gpuload.device.base import Buffer, Device
from gpuload.plan.order import Window
from gpuload_kernels.order import bijection

_GUIDE_ENTRIES_PER_SEGMENT = 32


class LoadedWindows(NamedTuple):
    """The windows that a chunk draws on. Consecutive chunks mostly share them."""

    windows: Sequence[Window]
    slices: Sequence[list[LoadedSlice]]  # for each window, one for each of its spans
    layout: Layout  # of a batch
    device: Device


class Segment(NamedTuple):
    """Consecutive samples of one shard, which picks refer to together."""

    start: int  # its first sample in the shard
    samples: int
    first: int  # the number of that sample in its source
    block: Block | None = None  # if each sample is one row of a block


def slice_as_segment(loaded: LoadedSlice) -> list[Segment]:
    """For samples that are not rows of a block: a pick then names a slice, and a sample within it."""
    samples = loaded.samples
    return [Segment(samples.start, samples.stop - samples.start, samples.first)]


class GatherTables:
    """It holds the blocks, so their addresses stay valid for as long as it lives."""

    def __init__(
        self,
        loaded: LoadedWindows,
        segments_of: Callable[[LoadedSlice], Iterable[Segment]],
        blocks: Sequence[Block] | None = None,
    ) -> None:
        """`blocks` are those that gathers read. By default they are the segments' own, so a pick names a row."""
        self.layout, self.device = loaded.layout, loaded.device
        segments, skipped, sizes, salts = list[Segment](), [], [], []
        for window, slices in zip(loaded.windows, loaded.slices, strict=True):
            for span, loaded_slice in zip(window.spans, slices, strict=True):
                for segment in segments_of(loaded_slice):
                    start, stop = max(span.start, segment.start), min(span.stop, segment.start + segment.samples)
                    if start < stop:
                        segments.append(segment)
                        salts.append(window.salt)
                        skipped.append(start - segment.start)
                        sizes.append(stop - start)
        self.blocks = blocks or [segment.block for segment in segments if segment.block]
        offsets = offsets_from_sizes(np.array(sizes))
        window_offsets = offsets_from_sizes(np.array([window.size for window in loaded.windows]))
        assert offsets[-1] == window_offsets[-1], "the segments do not cover their windows"
        self._guide_shift = (int(offsets[-1]) // (_GUIDE_ENTRIES_PER_SEGMENT * len(sizes))).bit_length()

        dense = self.layout.outputs_of(DenseOutput)
        addresses = [
            [buffer.address for number in dense for buffer in block.parts[number].device_buffers()]
            for block in self.blocks
        ]
        self.dense_addresses = np.array(addresses, np.int64).T  # for each dense buffer, its address in each block
        self.list_addresses = {number: self._list_addresses(number) for number in self.layout.outputs_of(ListOutput)}
        permutations = zip(loaded.windows, window_offsets, strict=False)
        self._host_tables: dict[str | int, Ints] = {
            "windows": np.array([(*bijection(window.size, window.key), start) for window, start in permutations]),
            "segments": np.stack([offsets, [*skipped, 0]], axis=1),
            "guide": offsets.searchsorted(np.arange(0, offsets[-1], 1 << self._guide_shift), "right") - 1,
            "dense": self.dense_addresses,
        }
        for number, output in self.layout.outputs_of(SampleNumberOutput).items():
            pairs = zip(segments, salts, strict=True)
            bases = [_number_base(segment, number, salt if output.is_seed else 0) for segment, salt in pairs]
            self._host_tables[number] = np.array(bases)
        self._uploaded: dict[tuple[str | int, bool], Buffer] = {}
        self._jagged: dict[tuple[int, ...], tuple[Ints, Ints]] = {}
        self.checked_weights: set[int] = set()  # the outputs whose lists are known to be as long as their features'

    def address(self, table: str | int, device: Device) -> int:
        """Return a table's address on `device`. The table of an Index or a Seed is named by the output's number."""
        key = (table, device.on_host)
        if key not in self._uploaded:  # two threads may both upload it, and then both use the copy that is kept
            self._uploaded.setdefault(key, device.upload(Buffer.of(self._host_tables[table])))
        return self._uploaded[key].address

    def picks(self, runs: Ints, samples: int, device: Device) -> Buffer:
        """Run the `index` kernel on a chunk's runs."""
        picks, uploaded_runs = device.empty(8 * samples), device.upload(Buffer.of(runs))
        tables = (self.address(name, device) for name in ("windows", "segments", "guide"))
        device.kernels.index(picks.address, samples, uploaded_runs.address, len(runs) - 1, *tables, self._guide_shift)
        return picks

    def jagged_addresses(self, features: Mapping[int, JaggedFeature]) -> tuple[Ints, Ints]:
        """Stack the features' `list_addresses`, as `plan_jagged` takes them."""
        if (key := tuple(features)) not in self._jagged:
            offsets, values = map(np.stack, zip(*(self.list_addresses[number] for number in features), strict=True))
            for by_block, (number, feature) in zip(offsets, features.items(), strict=True):
                if feature.column.form == "scalar":  # without nulls it needs no offsets, which saves a random read
                    has_no_null = [b.parts[number].values.nbytes == b.rows * feature.itemsize for b in self.blocks]
                    by_block[has_no_null] = 0
            self._jagged[key] = offsets, values
        return self._jagged[key]

    def _list_addresses(self, number: int) -> tuple[Ints, Ints]:
        """Return the address of a list output's offsets in each block, and that of its values."""
        parts = [block.parts[number] for block in self.blocks]
        offsets = [part.offsets.address for part in parts if part.offsets]
        return np.array(offsets), np.array([part.values.address for part in parts])


def _number_base(segment: Segment, number: int, salt: int) -> int:
    """The `number` kernel counts from this. A carried block stores its scattered numbers, at minus this address."""
    if segment.block and number in segment.block.parts:
        return -segment.block.parts[number].values.address
    return segment.first + salt
