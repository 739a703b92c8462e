"""Estimating how far the mix of classes in a window is from that of a full shuffle. docs/order.md explains it."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpuload.arrays import Ints

_FITTING_ROUNDS = 200


@dataclass(frozen=True, eq=False)
class ClassRanges:
    """Which classes each surveyed shard may hold. Classes are numbered from 0, and the arrays are by shard."""

    lows: Ints
    highs: Ints  # inclusive
    rows: Ints
    total_rows: int  # of the data set, since a survey of very many files takes only some

    def distance(self, windows: int) -> float:
        """Estimate the share of a window's rows that would have to change class to give it the data set's mix.

        The shards are dealt at random into `windows` windows. What a full shuffle would leave to chance is not counted.
        """
        shares, variances = self._shares_and_variances
        by_chance = shares * (1 - shares) / self.total_rows

        def total_variation(variances: Any) -> float:
            mean_deviations = np.sqrt(2 / math.pi * (windows - 1) * variances)  # as for a normal distribution
            return math.fsum(np.minimum(mean_deviations, 2 * shares * (1 - shares))) / 2

        return max(0.0, total_variation(variances) - total_variation(by_chance))

    @functools.cached_property
    def _shares_and_variances(self) -> tuple[Any, Any]:
        """Return each class's share of the rows, and the variance of its share in one of two windows.

        A range does not say how many rows each of its classes has. So each shard is taken to be as well mixed as its
        range allows, with the classes in the same proportions as the data set has them. Those proportions are found
        by Turnbull's iteration. So a rare class, which never fills a shard, counts for nothing.
        """
        classes = int(self.highs.max()) + 1
        ranges, range_of_shard = np.unique(self.lows * classes + self.highs, return_inverse=True)
        lows, highs = np.divmod(ranges, classes)
        shard_weights = self.rows / self.rows.sum()
        weights = np.bincount(range_of_shard, shard_weights)
        squared_weights = np.bincount(range_of_shard, shard_weights * self.rows / self.total_rows)

        def sum_by_range(by_class: Any) -> Any:
            totals = np.append(0, by_class.cumsum())
            return totals[highs + 1] - totals[lows]

        def sum_by_class(by_range: Any) -> Any:
            changes = np.bincount(lows, by_range, classes + 1) - np.bincount(highs + 1, by_range, classes + 1)
            return changes.cumsum()[:-1].clip(0)

        shares = np.full(classes, 1 / classes)
        for _ in range(_FITTING_ROUNDS):
            shares = (shares * sum_by_class(weights / sum_by_range(shares))).clip(0, 1)
        # A shard's share of a class is `shares * scale` inside its range, and 0 outside.
        scale = 1 / sum_by_range(shares)
        inside = sum_by_class(squared_weights * (scale - 1) ** 2)
        outside = (squared_weights.sum() - sum_by_class(squared_weights)).clip(0)
        return shares, shares**2 * (inside + outside)
