"""Keeping Python's garbage collector quiet while thousands of tensors are made."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_RAISED_THRESHOLD = 200_003  # a number that no program would choose for itself


@contextmanager
def postponed_collections(new_objects: int) -> Iterator[None]:
    """Let the garbage collector run once for many new objects, rather than many times.

    Tensors that survive several collections count as long-lived, and those set off collections of the whole heap.
    This changes the threshold, since `gc.enable()` afterwards would undo a `gc.disable()` in the training thread.
    """
    threshold = gc.get_threshold()[0]
    if not 0 < 4 * threshold < new_objects or threshold >= _RAISED_THRESHOLD:
        yield
        return
    gc.set_threshold(_RAISED_THRESHOLD)
    try:
        yield
    finally:
        if gc.get_threshold()[0] == _RAISED_THRESHOLD:
            gc.set_threshold(threshold)
