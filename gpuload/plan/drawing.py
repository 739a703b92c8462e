"""Sample counts that differ between epochs, because each epoch draws its own rows.

A shard that expects 0.3 samples has one in three epochs out of ten. Every epoch has the same total. Saved states depend
on every detail here. docs/order.md states the rules.
"""

import functools
from dataclasses import dataclass

import numpy as np

from gpuload.arrays import Ints, offsets_from_sizes
from gpuload_kernels.mixing import ONE, draw


@dataclass(frozen=True, eq=False)
class DrawnCounts:
    """The plan takes this in place of an array of counts, so it has an array's `sum` and `max`. Arrays are by shard."""

    rows: Ints
    whole: Ints  # the sum of the whole parts of the rows' rates
    fractions: Ints  # the sum of their fractions, in units of 1 / ONE

    def sum(self) -> int:
        return int(self._least.sum()) + self._rounded_up

    def max(self, initial: int = 0) -> int:
        return int(np.diff(self.draw_offsets).max(initial=initial))

    def drawn(self, key: int) -> Ints:
        """Return one epoch's counts. Each is its shard's sum of rates, rounded up or down."""
        counts = self._least.copy()
        if self._rounded_up:
            counts[draw(self.fractions % ONE, self._rounded_up, np.uint64(key))] += 1
        return counts

    @functools.cached_property
    def typical(self) -> Ints:
        """The counts of an epoch that is the same for every seed. Sizes are estimated from these."""
        return self.drawn(0)

    @functools.cached_property
    def draw_offsets(self) -> Ints:
        """A number for each shard's first sample, such that the samples of no two shards ever share a number."""
        return offsets_from_sizes(self._least + (self.fractions % ONE > 0))

    @functools.cached_property
    def least_room(self) -> Ints:
        """The samples that each shard would have at the average rate. It takes at least so much room in a window.

        A shard is loaded whole. Without this, a window in which the rates are low would hold any number of them.
        """
        total, loaded_rows = self.sum(), max(1, int(self.rows[self.typical > 0].sum()))
        return np.array([rows * total // loaded_rows for rows in self.rows.tolist()], np.int64)

    @functools.cached_property
    def _least(self) -> Ints:
        return self.whole + self.fractions // ONE

    @functools.cached_property
    def _rounded_up(self) -> int:
        """The number of shards that get one more sample. It is not 0 if some rows could then never be drawn."""
        nearest = (int((self.fractions % ONE).sum()) + ONE // 2) // ONE
        return max(nearest, int(((self.fractions > 0) & (self.fractions < ONE)).any()))


ShardCounts = Ints | DrawnCounts  # the number of samples in each shard
