"""ValueCounter: counts the strings or integers of many arrays in one hash table.

pyarrow cannot add to a table that it has built, so merging its counts would hash every value again and again.
"""

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from gpuload.arrays import Ints
from gpuload.columns.keys import Keys, hash_keys
from gpuload.errors import DataError
from gpuload_kernels import tables as t
from gpuload_kernels.counting import MOST_WORDS, count_keys, move_slots

_FIRST_WORDS = 4096
_MANY_WORDS = 1 << 20  # a smaller table grows faster, since its memory matters less than its speed
_SLOTS_PER_WORD = 2
_NO_WEIGHTS = np.empty(0, np.int64)


class ValueCounts(NamedTuple):
    values: pa.Array  # distinct; an integer is the int64 with its bits, and a string is large_binary
    counts: Ints


class ValueCounter:
    """`gpuload_kernels.counting` explains the arrays."""

    def __init__(self, is_integer: bool) -> None:
        self._is_integer, self._size = is_integer, 0
        self._slots = np.zeros(_SLOTS_PER_WORD * _FIRST_WORDS, np.int64)
        self._counts, self._words = np.empty(_FIRST_WORDS, np.int64), np.zeros(_FIRST_WORDS + 1, np.int64)
        self._text = np.empty(0, np.uint8)

    def add(self, values: pa.Array, counts: Ints = _NO_WEIGHTS) -> None:
        """Count each of `values` once, or else as often as `counts` says. None of them may be null."""
        keys, done = Keys.of(values), 0
        task, hashes = np.array(keys[: t.IDS]), hash_keys(values, 0).view(np.int64)
        weights = np.require(counts, requirements=("W", "A"))  # numba would compile again for Dask's read-only arrays
        while done < len(hashes):
            table = self._slots, self._counts, self._words, self._text
            done, self._size = count_keys(task, hashes, weights, done, *table, self._size)
            if done < len(hashes):
                self._grow()

    def result(self) -> ValueCounts:
        """Return views of the counter's arrays, once all has been added."""
        size, words = self._size, self._words[: self._size + 1]
        if self._is_integer:
            return ValueCounts(pa.array(words[:size]), self._counts[:size])
        buffers = [None, pa.py_buffer(words), pa.py_buffer(self._text[: words[size]])]
        return ValueCounts(pa.Array.from_buffers(pa.large_binary(), size, buffers), self._counts[:size])

    def _grow(self) -> None:
        """Make room for more words, or else for more of their text."""
        if self._size < len(self._counts):
            self._text = _enlarged(self._text, max(16 * _FIRST_WORDS, 2 * len(self._text)))
            return
        if (capacity := self._size * (4 if self._size < _MANY_WORDS else 2)) > MOST_WORDS:
            raise DataError(f"A column has over {MOST_WORDS:,} distinct values, too many for a vocabulary. Use Hashed.")
        self._counts, self._words = _enlarged(self._counts, capacity), _enlarged(self._words, capacity + 1)
        old, self._slots = self._slots, np.zeros(_SLOTS_PER_WORD * capacity, np.int64)
        move_slots(old, self._slots)


def _enlarged(array: Any, length: int) -> Any:
    larger = np.empty(length, array.dtype)
    larger[: len(array)] = array
    return larger
