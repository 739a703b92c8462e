"""Host loops that decide which samples an epoch has: whose turn it is in a mixture, and which rows are drawn.

Saved states depend on all of this, bit for bit.
"""

from typing import Any

import numpy as np

from gpuload_kernels import tables as t
from gpuload_kernels.jit import cpu_loop, shared

SHARE_BITS = 31  # Shares and rates are fixed-point numbers with so many bits after the point.
ONE = 1 << SHARE_BITS

_U = np.uint64


@shared
def portion(turns: Any, share: Any, stagger: Any) -> Any:
    """Return `(turns * share + stagger) // ONE`, within int64."""
    return (turns >> SHARE_BITS) * share + (((turns & (ONE - 1)) * share + stagger) >> SHARE_BITS)


@cpu_loop
def interleave(starts: Any, counts: Any, staggers: Any, forks: Any, firsts: Any) -> tuple[Any, Any]:
    """For `counts` turns from each of `starts`, return each turn's index when sorted by source, and its source.

    `firsts` has each source's first index. The last of the `forks` is the root of their tree. `staggers` has a row for
    each run of turns, with its lane's stagger at each depth of that tree.
    """
    indices, sources, cursors = np.empty(counts.sum(), np.int64), np.empty(counts.sum(), np.int64), firsts.copy()
    slot = 0
    for run in range(len(starts)):
        for turn in range(starts[run], starts[run] + counts[run]):
            fork, depth = len(forks) - 1, 0
            while fork >= 0:
                went_left = portion(turn, forks[fork, t.SHARE], staggers[run, depth])
                goes_left = portion(turn + 1, forks[fork, t.SHARE], staggers[run, depth]) - went_left
                turn, fork = went_left if goes_left else turn - went_left, forks[fork, t.RIGHT - goes_left]
                depth += 1
            indices[slot], sources[slot] = cursors[~fork], ~fork
            cursors[~fork] += 1
            slot += 1
    return indices, sources


@shared
def _splitmix(index: Any, key: Any) -> Any:
    x = _U(index) * _U(0x9E3779B97F4A7C15) + key
    x = (x ^ (x >> _U(30))) * _U(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> _U(27))) * _U(0x94D049BB133111EB)
    return x ^ (x >> _U(31))


@cpu_loop
def draw(rates: Any, total: int, key: Any) -> Any:
    """Return `total` indices in order, each as often as its rate, rounded up or down at random. `key` is a uint64.

    `total` must be the sum of the rates, rounded up or down. The fractions are rounded by ordered pivotal sampling
    (Deville and Tillé, 1998): one item holds the fraction that is left over so far, and meets each next item. One of
    the two is settled, and the other holds what remains. That keeps every item's mean, and spreads the draws evenly.
    """
    count = len(rates)
    rounds_up = np.zeros(count, np.uint8)
    item = holder = int(np.int64(_splitmix(count, key) % _U(count)))  # so that no item is always the last
    held = settled = 0
    for _ in range(count):
        fraction = rates[item] & (ONE - 1)
        together = held + fraction
        is_full = together >> SHARE_BITS
        odds, out_of = (ONE - fraction, 2 * ONE - together) if is_full else (fraction, together)
        takes_over = np.int64(_splitmix(item, key) >> _U(64 - SHARE_BITS)) * out_of < odds * ONE
        rounds_up[holder if takes_over else item] = is_full
        holder, held = item if takes_over else holder, together & (ONE - 1)
        settled += (rates[item] >> SHARE_BITS) + is_full
        item = item + 1 if item + 1 < count else 0
    if not 0 <= total - settled <= (held > 0):
        raise ValueError("the total is not that of the rates")
    rounds_up[holder] += total - settled

    drawn, slot = np.empty(total + 1, np.int64), 0
    for item in range(count):
        times = (rates[item] >> SHARE_BITS) + rounds_up[item]
        drawn[slot] = item  # It is overwritten if `times` is 0. A branch on that would be mispredicted.
        for repeat in range(1, times):
            drawn[slot + repeat] = item
        slot += times
    return drawn[:total]
