"""One rank's endless run of batches, as chunks that name the windows and positions to gather."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from gpuload.plan.order import EpochOrder, Ints, Window, edges_of, expand
from gpuload.plan.sizing import Orders
from gpuload.plan.steps import Place, Runs, Stepping, deal, pad
from gpuload_kernels import tables as t

_MOST_STEPS = 256  # a chunk's batches are all made in one go, under the GIL
_MOST_CELLS = 1 << 20  # dealing works on a table of steps by lanes


@dataclass(frozen=True)
class Chunk:
    """Consecutive batches of one epoch."""

    epoch: int
    sizes: list[int]
    real: int  # the samples before any padding
    windows: list[Window]
    runs: Ints  # the index kernel's table


def schedule(
    counts: Ints,
    orders: Orders,
    stepping: Stepping,
    rank: int,
    place: Place,
    chunk_samples: int,
    load_samples: int,
) -> Iterator[Chunk]:
    """Chunks from `place` on: one batch first, then doubling up to `chunk_samples`."""
    steps = 1
    while True:
        epoch, position = stepping.settle(place)
        order = orders.of(epoch)
        most = min(chunk_samples, order.window // 4) // stepping.batch_size  # so that it holds few windows
        most = max(1, min(most, _MOST_STEPS, _MOST_CELLS // order.lanes))
        if not order.shuffle:  # then windows do not show in the order, and small ones are ready sooner
            order = replace(order, window=min(order.window, max(int(counts.max()), load_samples)))
        cutter = _Cutter(EpochOrder(counts, order, epoch))
        while left := stepping.count(position):
            steps = min(steps, most)
            taken = min(steps, left)
            edges = position + stepping.stride * np.arange(taken + 1)
            edges[-2:] = stepping.edge(position, taken - 1), stepping.edge(position, taken)
            runs, sizes = deal(edges, order.lanes, stepping.world_size, rank)
            real = int(sizes.sum())
            if stepping.pad_last and sizes[-1] < stepping.batch_size:
                runs = pad(runs, int(sizes[-1]), stepping, order.lanes, rank)
                sizes[-1] = stepping.batch_size
            yield Chunk(epoch, sizes.tolist(), real, *cutter.cut(runs))
            position, steps = int(edges[-1]), steps * 2
        place = Place(epoch + 1, 0)


class _Cutter:
    """Cuts runs at the edges of windows. Consecutive chunks get the same Window object for the same window."""

    def __init__(self, order: EpochOrder) -> None:
        self._order = order
        self._latest: dict[int, tuple[int, Window]] = {}

    def cut(self, runs: Runs) -> tuple[list[Window], Ints]:
        lane, start, count = int(runs.lanes[0]), int(runs.starts[0]), int(runs.counts.sum())
        if (runs.lanes == lane).all() and (runs.starts[1:] == (runs.starts + runs.counts)[:-1]).all():
            own = self._order.lane(lane).edges
            number = bisect_right(own, start) - 1
            if start + count <= own[number + 1]:  # the usual case, at a fifth of the cost
                return [self._window(lane, number)], np.array([(0, start - own[number], 0), (count, 0, 0)])
        return self._cut(runs)

    def _cut(self, runs: Runs) -> tuple[list[Window], Ints]:
        # With the lanes laid apart on one line, a single search serves every run.
        lanes, lane_of = np.unique(runs.lanes, return_inverse=True)
        pitch = int((runs.starts + runs.counts).max()) + 1
        starts = lane_of * pitch + runs.starts
        stops = starts + runs.counts
        joined = starts[1:] == stops[:-1]
        starts, stops = starts[np.append(True, ~joined)], stops[np.append(~joined, True)]

        lowest = int(runs.starts.min())
        names, edges = [], []
        for i, lane in enumerate(lanes.tolist()):
            own = self._order.lane(lane).edges
            for number in range(bisect_right(own, lowest) - 1, min(bisect_left(own, pitch), len(own) - 1)):
                names.append((lane, number))
                edges.append(i * pitch + own[number])
        line = np.array([*edges, len(lanes) * pitch])

        first = line.searchsorted(starts, "right") - 1
        owner, later = expand(line.searchsorted(stops) - first)
        window = first[owner] + later
        starts, stops = np.maximum(starts[owner], line[window]), np.minimum(stops[owner], line[window + 1])
        used, place = np.unique(window, return_inverse=True)

        table = np.zeros((len(window) + 1, t.RUN_FIELDS), np.int64)
        table[:, t.RUN_SLOT] = edges_of(stops - starts)
        table[:-1, t.RUN_START] = starts - line[window]
        table[:-1, t.RUN_WINDOW] = place
        return [self._window(*names[i]) for i in used], table

    def _window(self, lane: int, number: int) -> Window:
        if lane not in self._latest or self._latest[lane][0] != number:
            self._latest[lane] = number, self._order.window(lane, number)
        return self._latest[lane][1]
