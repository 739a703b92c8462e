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


def cached(jit: Any, function: F, **options: Any) -> F:
    """Compile `function` on first use, and keep the result on disk if there is a place for it."""
    # numba's cache watches only a function's own file, and names entries by __qualname__. With the digest
    # there, an edit to a helper in another file cannot leave stale code running.
    function.__qualname__ += f"_{_DIGEST}"
    try:
        return cast(F, jit(cache=True, **options)(function))
    except RuntimeError:  # a read-only install, and no writable home
        return cast(F, jit(**options)(function))


def cpu_loop(function: F) -> F:
    return cached(numba.njit, function, nogil=True, error_model="numpy")
