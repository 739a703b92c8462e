"""Decorators that compile a function for both targets, or as a cached CPU loop."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from numba.extending import register_jitable

F = TypeVar("F", bound=Callable[..., Any])

_SOURCES = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
_DIGEST = hashlib.sha256(_SOURCES).hexdigest()[:12]


def shared(function: F) -> F:
    """Make `function` callable from CPU loops, CUDA kernels and plain Python."""
    return cast(F, register_jitable(forceinline=True)(function))


class _Labelled:
    """A function's entries in numba's cache, each holding its own key.

    numba numbers entries as it saves them, with no lock. Ranks that start together can so leave the code for one
    type under the key of another, and it would be run.
    """

    def __init__(self, entries: Any) -> None:
        self._entries, self.flush = entries, entries.flush

    def save(self, key: object, code: object) -> None:
        self._entries.save(key, (key, code))

    def load(self, key: object) -> object:
        label, code = self._entries.load(key) or (None, None)
        return code if label == key else None


def cached(jit: Any, function: F, **options: Any) -> F:
    """Compile `function` on first use, and keep the result on disk if there is a place for it."""
    # numba's cache watches only a function's own file, and names entries by __qualname__. With the digest
    # there, an edit to a helper in another file cannot leave stale code running.
    function.__qualname__ += f"_{_DIGEST}"
    try:
        compiled = jit(cache=True, **options)(function)
        compiled._cache._cache_file = _Labelled(compiled._cache._cache_file)
    except (RuntimeError, AttributeError):  # nowhere to write; or the simulator, or a numba whose cache is not this one
        compiled = jit(**options)(function)
    return cast(F, compiled)


def cpu_loop(function: F) -> F:
    return cached(numba.njit, function, nogil=True, error_model="numpy")
