"""Clean up after a dropped object without running Python code on the thread that drops it.

Python handles a signal in whatever code the main thread runs next. If that is a `__del__` or a weak reference's
callback, the KeyboardInterrupt is printed and ignored, and training goes on.
"""

import atexit
import functools
import os
import threading
import weakref
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any

_unfinished: set["Finalizer"] = set()


class Finalizer:
    """Calls `function(*args)` once, on a thread of its own: when `owner` is dropped, when this is called, or at exit.

    A forked child never calls it, since the threads and processes that it would stop are the parent's.
    """

    def __init__(self, owner: object, function: Callable[..., object], *args: Any) -> None:
        self._signals: SimpleQueue[object] = SimpleQueue()
        self._owner = weakref.ref(owner, self._signals.put)  # `put` is written in C.
        self._was_called, self._pid, self._done = False, os.getpid(), threading.Event()
        # The name must not start with "gpuload-", which marks the threads that a cleanup waits for.
        cleanup = [functools.partial(function, *args)]
        thread = threading.Thread(target=self._run, args=[cleanup], name="gpuload.finalizer", daemon=True)
        self._thread: threading.Thread | None = thread
        thread.start()
        _unfinished.add(self)

    def __call__(self) -> None:
        """Clean up now, and wait until that is done. gpuload's own threads do not wait: the cleanup may join them."""
        self._was_called, thread = True, self._thread
        self._signals.put(None)
        if thread and self._pid == os.getpid() and not threading.current_thread().name.startswith("gpuload"):
            self._done.wait()  # This comes first, because a thread looks ended after an interrupted join.
            thread.join()

    def _run(self, cleanup: list[Callable[[], object]]) -> None:
        try:
            self._signals.get()
            cleanup.pop()()  # Its arguments go now, while an exit would still wait: freeing a tensor is inside torch.
        finally:
            self._thread = None  # Dropping a Thread runs Python code too.
            _unfinished.discard(self)
            self._done.set()


def wait_for_dropped() -> None:
    """Wait until every dropped or closed object has been cleaned up, so that its memory is free."""
    for finalizer in list(_unfinished):
        if finalizer._was_called or finalizer._owner() is None:
            finalizer()


@atexit.register
def _finish_all() -> None:
    """Run every cleanup at exit, because a thread that is still inside torch then would abort the process."""
    for finalizer in list(_unfinished):
        finalizer()


os.register_at_fork(after_in_child=_unfinished.clear)
