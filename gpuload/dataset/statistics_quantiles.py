"""QuantileSketch: approximate quantiles of any number of values, in little memory and with no randomness."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from gpuload.arrays import Ints

_POINTS = 4096


class _Summary(NamedTuple):
    """Sorted values of the data, each of which stands for as many as its weight."""

    values: Any
    weights: Ints


class QuantileSketch:
    """Keeps evenly spaced values of each array, and merges summaries in pairs, as a binary counter carries.

    Each thinning moves a rank by at most half of 1 / _POINTS of the values that it covers. A value goes through one for
    each level, so a million arrays are ranked to within 0.3%. Up to _POINTS values in all are kept exactly.
    """

    def __init__(self) -> None:
        self._levels: dict[int, _Summary] = {}

    def add(self, values: Any) -> None:
        if len(values) <= _POINTS:
            self._carry(0, _Summary(np.sort(values), np.ones(len(values), np.int64)))
        else:
            middles, weights = _equal_shares(len(values))
            self._carry(0, _Summary(np.sort(values)[middles], weights))

    def merge(self, other: "QuantileSketch") -> None:
        for level, summary in sorted(other._levels.items()):
            self._carry(level, summary)

    def quantiles(self, fractions: Sequence[float]) -> list[Any]:
        """For each fraction, return the smallest value that at least that share of the values do not exceed."""
        values, weights = _joined(list(self._levels.values()))
        ranks = weights.cumsum()
        return list(values[ranks.searchsorted(np.multiply(fractions, ranks[-1]))].tolist())

    def _carry(self, level: int, summary: _Summary) -> None:
        while level in self._levels:
            summary, level = _joined([self._levels.pop(level), summary]), level + 1
            if len(summary.values) > _POINTS:
                ranks = summary.weights.cumsum()
                middles, weights = _equal_shares(int(ranks[-1]))
                summary = _Summary(summary.values[ranks.searchsorted(middles, "right")], weights)
        self._levels[level] = summary


def _equal_shares(count: int) -> tuple[Ints, Ints]:
    """Divide `count` ranks into _POINTS shares, and return the middle rank and the size of each."""
    edges = np.arange(_POINTS + 1) * count // _POINTS
    return (edges[:-1] + edges[1:] - 1) // 2, np.diff(edges)


def _joined(summaries: list[_Summary]) -> _Summary:
    values, weights = map(np.concatenate, zip(*summaries, strict=True))
    order = np.argsort(values, kind="stable")
    return _Summary(values[order], weights[order])
