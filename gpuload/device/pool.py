"""Host memory that is used again once nothing refers to it.

Allocators give freed windows back to the system, and clearing fresh pages then costs as much as decoding.
"""

import threading
import weakref
from bisect import bisect_left, insort_left
from collections import deque
from operator import attrgetter

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

_SMALLEST = 32 << 10  # malloc does well below this
_size = attrgetter("size")


class Pool:
    """Unused memory is kept only while the pool's total, in use or not, is within `keep` bytes."""

    def __init__(self, keep: float) -> None:
        self._keep = keep
        self._returned: deque[pa.Buffer] = deque()
        self._idle: list[pa.Buffer] = []  # by size
        self._total = 0
        self._lock = threading.Lock()

    def take(self, nbytes: int) -> NDArray[np.uint8]:
        if nbytes < _SMALLEST:
            return np.empty(nbytes, np.uint8)
        with self._lock:
            self._shelve()
            place = bisect_left(self._idle, nbytes, key=_size)
            if place < len(self._idle) and self._idle[place].size <= nbytes * 3 // 2:
                memory = self._idle.pop(place)
            else:
                grain = 1 << (nbytes.bit_length() - 5)  # so that lists of about one size can share
                memory = pa.allocate_buffer(-(-nbytes // grain) * grain)
                self._total += memory.size
                self._shelve()
        return np.asarray(_Lease(self, memory, nbytes))

    def give_back(self, memory: pa.Buffer) -> None:
        self._returned.append(memory)
        if self._lock.acquire(blocking=False):  # a finalizer may run while its own thread holds the lock
            try:
                self._shelve()
            finally:
                self._lock.release()

    def _shelve(self) -> None:
        while self._returned:  # on the left, so that the latest is taken first, while it may be in cache
            insort_left(self._idle, self._returned.popleft(), key=_size)
        while self._idle and self._total > self._keep:
            self._total -= self._idle.pop(0).size


class _Lease:
    """The base of every array and tensor over `memory`, so it is dropped only after the last of them."""

    def __init__(self, pool: Pool, memory: pa.Buffer, nbytes: int) -> None:
        self._pool, self._memory = weakref.ref(pool), memory
        self.__array_interface__ = {
            "data": (memory.address, False),
            "shape": (nbytes,),
            "typestr": "|u1",
            "version": 3,
        }

    def __del__(self) -> None:
        if pool := self._pool():
            pool.give_back(self._memory)
