"""Which source of a mixture has each turn. A turn is a position counted within its lane, from the start of the run.

Saved states depend on every detail here. docs/order.md states the rules, and golden values freeze them.
"""

import itertools
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from gpuload.arrays import Ints, offsets_from_sizes
from gpuload.plan.steps import Runs
from gpuload_kernels.mixing import ONE, portion


class Interleaving(NamedTuple):
    """The arguments of `interleave`, which puts a chunk's samples, listed by source, into the order of turns."""

    starts: Ints
    counts: Ints
    staggers: Ints
    forks: Ints
    firsts: Ints


class Turns:
    """A balanced tree over the sources that have weight. Each fork sends its share of the turns, evenly spaced, left.

    Each lane starts a fork at another point of its cycle, so that the lanes together have the shares at every turn.
    """

    def __init__(self, weights: Sequence[Fraction], lanes: int, is_staggered: bool) -> None:
        self._sources, self._forks = len(weights), _forks(weights)
        depth = max(1, (sum(map(bool, weights)) - 1).bit_length())
        self._staggers = _staggers(lanes, depth) if is_staggered else np.full((lanes, depth), ONE // 2)

    def by_source(self, lanes: Ints, turns: Ints) -> Ints:
        """Count how many of the first `turns[i]` turns of lane `lanes[i]` go to each source. A row is a source."""
        counts, staggers = np.zeros((self._sources, len(turns)), np.int64), self._staggers[lanes]
        stack = [(len(self._forks) - 1, 0, turns)]
        while stack:
            fork, depth, fork_turns = stack.pop()
            if fork < 0:
                counts[~fork] += fork_turns
            else:
                share, left, right = self._forks[fork].tolist()
                went_left = portion(fork_turns, share, staggers[:, depth])
                stack += [(left, depth + 1, went_left), (right, depth + 1, fork_turns - went_left)]
        return counts

    def before(self, position: int) -> Ints:
        """Count the turns of each source (a row) in each lane (a column) that come before a position of the run."""
        lanes = np.arange(len(self._staggers))
        return self.by_source(lanes, (position - lanes + len(lanes) - 1) // len(lanes))

    def interleaving(self, runs: Runs, samples_by_source: Ints) -> Interleaving:
        return Interleaving(
            starts=runs.starts,
            counts=runs.counts,
            staggers=self._staggers[runs.lanes],
            forks=self._forks,
            firsts=offsets_from_sizes(samples_by_source),
        )


def _forks(weights: Sequence[Fraction]) -> Ints:
    """Return the tree as the table that `interleave` takes. The root is the last row."""
    rows = []

    def add_subtree(sources: list[int]) -> int:
        if len(sources) == 1:
            return ~sources[0]
        left, right = sources[: len(sources) // 2], sources[len(sources) // 2 :]
        share = sum(weights[s] for s in left) * ONE // sum(weights[s] for s in sources)
        rows.append((max(1, share), add_subtree(left), add_subtree(right)))
        return len(rows) - 1

    root = add_subtree([source for source, weight in enumerate(weights) if weight])
    return np.array(rows or [(ONE, root, root)], np.int64)


def _staggers(lanes: int, depth: int) -> Ints:
    """Return each lane's stagger (a row) at each depth. At one depth they are evenly spaced between 0 and ONE.

    The lanes take them in the order of a Halton sequence. That spreads them among neighbouring lanes, and also among
    the lanes that take the same branch at the forks above.
    """
    staggers, evenly_spaced = np.empty((lanes, depth), np.int64), (2 * np.arange(lanes) + 1) * ONE // (2 * lanes)
    for level, base in enumerate(itertools.islice(_primes(), depth)):
        rest, reversed_digits = np.arange(lanes), np.zeros(lanes, np.int64)
        while rest.any():
            rest, reversed_digits = rest // base, reversed_digits * base + rest % base
        staggers[reversed_digits.argsort(), level] = evenly_spaced
    return staggers


def _primes() -> Iterator[int]:
    return (number for number in itertools.count(2) if all(number % factor for factor in range(2, number)))
