"""The endless order of one source of a mixture, which goes on when the mixture changes.

The source's epochs lie end to end. With L lanes, the sample that lane l takes after c others is position c * L + l of
that sequence. Saved states depend on every detail here. docs/order.md states the rules.
"""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gpuload.arrays import Ints, expand_repeats, offsets_from_sizes
from gpuload.plan.drawing import ShardCounts
from gpuload.plan.locator import WindowLocator
from gpuload.plan.order import EpochOrder, Order, Window, shrink_unshuffled_window
from gpuload.plan.steps import Runs

_USUAL_LAG = 8  # in samples of one source, between the first and the last lane


class LaneRange(NamedTuple):
    """Samples `start` to `stop` of one lane of an epoch."""

    lane: int
    start: int
    stop: int


class BegunEpoch(NamedTuple):
    """An epoch that had begun when the mixture changed. It keeps the settings that ordered it."""

    number: int
    lanes: int
    window: int
    shift: int  # as `EpochOrder` takes it
    ranges: tuple[LaneRange, ...] = ()  # What was left of it when the lanes last changed. Empty if they have not.

    def size(self, epoch_size: int) -> int:
        return sum(part.stop - part.start for part in self.ranges) or epoch_size

    def ranges_by_lane(self, epoch_size: int, lanes: int) -> list[list[LaneRange]]:
        """Lay its ranges end to end, and divide them into consecutive lanes, as a whole epoch is divided."""
        if not self.ranges:
            return [[LaneRange(lane, 0, _lane_size(epoch_size, lanes, lane))] for lane in range(lanes)]
        size, waiting, by_lane = self.size(epoch_size), list(reversed(self.ranges)), []
        for lane in range(lanes):
            wanted, own = _lane_size(size, lanes, lane), []
            while wanted:
                part = waiting.pop()
                if (cut := part.start + wanted) < part.stop:
                    waiting.append(part._replace(start=cut))
                own.append(part._replace(stop=min(cut, part.stop)))
                wanted -= own[-1].stop - own[-1].start
            by_lane.append(own)
        return by_lane


class SourceProgress(NamedTuple):
    """Where a source stands. Its sequence has the `begun` epochs from position `offset` on, and then whole ones."""

    taken: tuple[int, ...] = ()  # the samples that each lane has taken; empty before the first
    offset: int = 0
    begun: tuple[BegunEpoch, ...] = ()
    next_epoch: int = 0  # the number of the first whole epoch

    def after(self, more: Ints, epoch_size: int, window: int) -> "SourceProgress":
        """Return the progress once each lane has taken `more` samples. New epochs have begun with this `window`."""
        if not more.any():
            return self
        lanes, taken = len(more), more + np.array(self.taken or 0)
        next_positions = taken * lanes + np.arange(lanes)
        first_untaken, last_taken = int(next_positions.min()), int(next_positions.max()) - lanes

        offset, begun, number = self.offset, list(self.begun), self.next_epoch
        while begun and offset + begun[0].size(epoch_size) <= first_untaken:
            offset += begun.pop(0).size(epoch_size)
        if not begun:
            finished = (first_untaken - offset) // epoch_size
            offset, number = offset + finished * epoch_size, number + finished
        end = offset + sum(epoch.size(epoch_size) for epoch in begun)
        while end <= last_taken:
            begun.append(BegunEpoch(number, lanes, window, shift=end % lanes))
            end, number = end + epoch_size, number + 1
        return SourceProgress(tuple(taken.tolist()), offset, tuple(begun), number)

    def with_lanes(self, lanes: int, epoch_size: int) -> "SourceProgress":
        """Return the progress from which `lanes` lanes share what is left of the begun epochs."""
        if len(self.taken) in (0, lanes):
            return self
        old_lanes, start, begun = len(self.taken), self.offset, []
        for epoch in self.begun:
            left = []
            for lane, ranges in enumerate(epoch.ranges_by_lane(epoch_size, old_lanes)):
                first_turn, reader = divmod(start + lane, old_lanes)
                done = max(0, self.taken[reader] - first_turn)
                for part in ranges:
                    if part.start + done < part.stop:
                        left.append(part._replace(start=part.start + done))
                    done = max(0, done - (part.stop - part.start))
            if left:
                begun.append(epoch._replace(ranges=tuple(left)))
            start += epoch.size(epoch_size)
        return SourceProgress((0,) * lanes, 0, tuple(begun), self.next_epoch)


class SourceLocator:
    """Does for runs of a source's endless sequence what WindowLocator does for runs of one epoch."""

    def __init__(
        self, source: int, counts: ShardCounts, order: Order, progress: SourceProgress, load_samples: int
    ) -> None:
        self._source, self._counts, self._order, self._progress = source, counts, order, progress
        self._size, self._load_samples = int(counts.sum()), load_samples
        # An epoch is known here by its index in the sequence. These are the starts up to that of the first whole one.
        sizes = np.array([epoch.size(self._size) for epoch in progress.begun], np.int64)
        self._starts = progress.offset + offsets_from_sizes(sizes)
        self._locators: dict[int, WindowLocator] = {}

    def locate(self, runs: Runs) -> Iterator[tuple[list[Window], Ints]]:
        """Split the runs at the ends of epochs, and locate each part in its epoch."""
        lanes = self._order.lanes
        first = runs.starts * lanes + runs.lanes
        last = first + (runs.counts - 1) * lanes
        first_index = self._index_at(first)
        run, nth_epoch = expand_repeats(self._index_at(last) - first_index + 1)
        indices = first_index[run] + nth_epoch
        # `low` and `high` bound each part's positions within its epoch.
        starts = self._start_of(indices)
        low, high = first[run] - starts, np.minimum(last[run], self._start_of(indices + 1) - 1) - starts
        low = np.where(low < 0, low % lanes, low)
        indices, low, high = (array[low <= high] for array in (indices, low, high))  # A small epoch misses some lanes.
        parts = Runs(lanes=low % lanes, starts=low // lanes, counts=(high - low) // lanes + 1)

        for start, stop in itertools.pairwise([0, *np.flatnonzero(np.diff(indices)) + 1, len(indices)]):
            if (index := int(indices[start])) not in self._locators:
                self._locators[index] = WindowLocator(self._epoch_order(index))
            yield self._locators[index].locate(Runs(*(column[start:stop] for column in parts)))
        # Lanes stay within a few samples of each other. One that is further behind only has its epoch ordered again.
        if len(self._locators) > 1:
            oldest = self._index_at(np.maximum(last.max() - _USUAL_LAG * lanes, self._progress.offset))
            self._locators = {index: locator for index, locator in self._locators.items() if index >= oldest}

    def _index_at(self, positions: Ints) -> Ints:
        whole_epochs = (positions - self._starts[-1]) // self._size
        if not self._progress.begun:
            return np.asarray(whole_epochs)
        return np.asarray(self._starts.searchsorted(positions, "right") - 1 + np.maximum(whole_epochs, 0))

    def _start_of(self, indices: Ints) -> Ints:
        begun = np.minimum(indices, len(self._progress.begun))
        return np.asarray(self._starts[begun] + (indices - begun) * self._size)

    def _epoch_order(self, index: int) -> "EpochOrder | _LeftoverOrder":
        progress, lanes = self._progress, self._order.lanes
        shift = int(self._start_of(np.array(index))) % lanes
        if index < len(progress.begun):
            epoch = progress.begun[index]
        else:
            epoch = BegunEpoch(progress.next_epoch + index - len(progress.begun), lanes, self._order.window, shift)
        order = replace(self._order, lanes=epoch.lanes, window=epoch.window)
        order = shrink_unshuffled_window(order, self._counts, self._load_samples)
        whole = EpochOrder(self._counts, order, epoch.number, self._source, epoch.shift)
        return _LeftoverOrder(whole, epoch.ranges_by_lane(self._size, lanes), shift) if epoch.ranges else whole


class _LeftoverOrder:
    """What is left of an epoch, in other lanes. It has the epoch's own windows, of which a lane may take only part."""

    def __init__(self, epoch: EpochOrder, ranges_by_lane: list[list[LaneRange]], shift: int) -> None:
        self._epoch, self._ranges_by_lane, self._shift = epoch, ranges_by_lane, shift
        self._lanes: dict[int, tuple[list[int], list[tuple[int, int, int]]]] = {}

    def window_offsets(self, lane: int) -> list[int]:
        return self._lane(lane)[0]

    def window(self, lane: int, number: int) -> Window:
        old_lane, old_number, skipped = self._lane(lane)[1][number]
        reader = (lane + self._shift) % len(self._ranges_by_lane)
        return replace(self._epoch.window(old_lane, old_number), lane=reader, skipped=skipped)

    def _lane(self, lane: int) -> tuple[list[int], list[tuple[int, int, int]]]:
        """Return the lane's window offsets. For each window, also give its old lane and number, and what it skips."""
        if lane not in self._lanes:
            offsets, windows = [0], []
            for part in self._ranges_by_lane[lane]:
                for number, (start, stop) in enumerate(itertools.pairwise(self._epoch.window_offsets(part.lane))):
                    if (first := max(start, part.start)) < (end := min(stop, part.stop)):
                        offsets.append(offsets[-1] + end - first)
                        windows.append((part.lane, number, first - start))
            self._lanes[lane] = offsets, windows
        return self._lanes[lane]


def _lane_size(samples: int, lanes: int, lane: int) -> int:
    return (samples - lane + lanes - 1) // lanes
