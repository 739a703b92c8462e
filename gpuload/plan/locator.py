"""Finds the windows that runs of a lane's samples lie in, and builds the table that the index kernel takes."""

from bisect import bisect_left, bisect_right
from typing import Protocol

import numpy as np

from gpuload.arrays import Ints, expand_repeats, offsets_from_sizes
from gpuload.plan.order import Window
from gpuload.plan.steps import Runs
from gpuload_kernels import tables as t


class LanesOfWindows(Protocol):
    """An EpochOrder, or what is left of one."""

    def window_offsets(self, lane: int) -> list[int]:
        """Return the sample of the lane at which each of its windows starts, and the end."""

    def window(self, lane: int, number: int) -> Window: ...


class WindowLocator:
    """Splits runs at the boundaries of windows. Consecutive chunks get the same Window object for the same window."""

    def __init__(self, order: LanesOfWindows) -> None:
        self._order = order
        self._latest: dict[int, tuple[int, Window]] = {}  # by lane, its latest window and that window's number

    def locate(self, runs: Runs) -> tuple[list[Window], Ints]:
        """Return the windows that `runs` touch, and the table of runs, in which each row lies within one window."""
        lane, start, count = int(runs.lanes[0]), int(runs.starts[0]), int(runs.counts.sum())
        # Usually the runs are consecutive and lie in one window. This shortcut costs a fifth of the general case.
        if (runs.lanes == lane).all() and (runs.starts[1:] == (runs.starts + runs.counts)[:-1]).all():
            offsets = self._order.window_offsets(lane)
            number = bisect_right(offsets, start) - 1
            if start + count <= offsets[number + 1]:
                window = self._window(lane, number)
                return [window], np.array([(0, window.skipped + start - offsets[number], 0), (count, 0, 0)])
        return self._locate_any(runs)

    def _locate_any(self, runs: Runs) -> tuple[list[Window], Ints]:
        # Lay the lanes out on one axis, `pitch` apart, so that a single search serves every run. Join adjacent runs.
        lanes, lane_index = np.unique(runs.lanes, return_inverse=True)
        pitch = int((runs.starts + runs.counts).max()) + 1
        starts = lane_index * pitch + runs.starts
        stops = starts + runs.counts
        adjacent = starts[1:] == stops[:-1]
        starts, stops = starts[np.append(True, ~adjacent)], stops[np.append(~adjacent, True)]

        # Put the windows that the runs may touch on the same axis.
        lowest = int(runs.starts.min())
        candidates, window_starts = [], []
        for i, lane in enumerate(lanes.tolist()):
            offsets = self._order.window_offsets(lane)
            for number in range(bisect_right(offsets, lowest) - 1, min(bisect_left(offsets, pitch), len(offsets) - 1)):
                candidates.append((lane, number))
                window_starts.append(i * pitch + offsets[number])
        bounds = np.array([*window_starts, len(lanes) * pitch])

        # Split each run into one row for each window that it touches.
        first_window = bounds.searchsorted(starts, "right") - 1
        run, nth_window = expand_repeats(bounds.searchsorted(stops) - first_window)
        window = first_window[run] + nth_window
        starts, stops = np.maximum(starts[run], bounds[window]), np.minimum(stops[run], bounds[window + 1])
        touched, index_in_touched = np.unique(window, return_inverse=True)
        windows = [self._window(*candidates[i]) for i in touched]

        table = np.zeros((len(window) + 1, t.RUN_FIELDS), np.int64)
        table[:, t.RUN_SLOT] = offsets_from_sizes(stops - starts)
        table[:-1, t.RUN_START] = np.array([one.skipped for one in windows])[index_in_touched] + starts - bounds[window]
        table[:-1, t.RUN_WINDOW] = index_in_touched
        return windows, table

    def _window(self, lane: int, number: int) -> Window:
        if lane not in self._latest or self._latest[lane][0] != number:
            self._latest[lane] = number, self._order.window(lane, number)
        return self._latest[lane][1]
