"""Decorators that compile a function for both the CPU and CUDA, or as a cached CPU loop."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from numba.extending import register_jitable

F = TypeVar("F", bound=Callable[..., Any])

_SOURCE_FILES = sorted(Path(__file__).parent.rglob("*.py"))
_SOURCE_DIGEST = hashlib.sha256(b"".join(path.read_bytes() for path in _SOURCE_FILES)).hexdigest()[:12]


def shared(function: F) -> F:
    """Make `function` callable from CPU loops, CUDA kernels and plain Python."""
    return cast(F, register_jitable(forceinline=True)(function))


class _KeyCheckedCacheFile:
    """Wraps a function's file in numba's cache, and stores each entry's key with its code.

    numba numbers entries as it saves them, with no lock. Ranks that start together can therefore leave the code for one
    type under the key of another, and numba would run it. Its public settings choose only where the cache lies.
    """

    def __init__(self, cache_file: Any) -> None:
        self._cache_file, self.flush = cache_file, cache_file.flush

    def save(self, key: object, code: object) -> None:
        self._cache_file.save(key, (key, code))

    def load(self, key: object) -> object:
        saved_key, code = self._cache_file.load(key) or (None, None)
        return code if saved_key == key else None


def cached(jit: Any, function: F, **options: Any) -> F:
    """Compile `function` on first use, and keep the result on disk if there is a place for it."""
    # numba's cache watches only a function's own file, and names entries by __qualname__. With the digest
    # there, an edit to a helper in another file cannot leave stale code running.
    function.__qualname__ += f"_{_SOURCE_DIGEST}"
    try:
        compiled = jit(cache=True, **options)(function)
        compiled._cache._cache_file = _KeyCheckedCacheFile(compiled._cache._cache_file)
    except (RuntimeError, AttributeError):  # No folder is writable, this is the simulator, or numba's cache differs.
        compiled = jit(**options)(function)
    return cast(F, compiled)


def cpu_loop(function: F) -> F:
    """Compile `function` as a cached CPU loop that releases the GIL."""
    return cached(numba.njit, function, nogil=True, no_cfunc_wrapper=True, error_model="numpy")
