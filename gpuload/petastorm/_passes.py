"""The passes that loaders and TensorFlow data sets make over one reader. Each is whole, and ends the one before."""

import threading
from collections.abc import Iterator
from typing import Any

from gpuload.errors import UsageError
from gpuload.petastorm.reader import _stopped

_END = object()


class _Passes:
    def __init__(self) -> None:
        self.lock, self.count = threading.Lock(), 0


def is_endless(reader: Any) -> bool:
    return getattr(reader, "num_epochs", 1) is None


def check_open(reader: Any) -> None:
    if getattr(reader, "stopped", False):
        raise _stopped()


def stale() -> UsageError:
    return UsageError("This iterator is stale: a newer pass over its reader has begun.")


def whole_pass(reader: Any) -> Iterator[Any]:
    """Its items. An endless reader goes on where it is, and so does one that only its user has read from."""
    check_open(reader)
    if is_endless(reader):
        yield from reader
        return
    # On the reader, which may be of the user's own class. The lock holds off TensorFlow's prefetching threads.
    passes = vars(reader).setdefault("_gpuload_passes", _Passes())
    with passes.lock:
        if passes.count or getattr(reader, "last_row_consumed", False):
            reader.reset()
        passes.count = number = passes.count + 1
        items = iter(reader)
    while True:
        with passes.lock:
            if number != passes.count:
                raise stale()
            item = next(items, _END)
        if item is _END:
            return
        yield item
