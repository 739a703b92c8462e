"""SplitMix64, from which the orders of epochs and of prepared data come. Stored states depend on every bit of it."""

from typing import Any

import numpy as np

GOLDEN_RATIO = np.uint64(0x9E3779B97F4A7C15)  # the step between its states


def finalise(states: Any) -> Any:
    """Mix an array of uint64 in place, and return it. Every step can be undone, so distinct values stay distinct."""
    for shift, multiplier in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB):
        states ^= states >> np.uint64(shift)
        states *= np.uint64(multiplier)
    states ^= states >> np.uint64(31)
    return states
