"""What a check is, and how it fails."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple


class Mismatch(AssertionError):
    """A result that is not the expected one."""


def expect(condition: object, complaint: str) -> None:
    """As `assert`, but `python -O` leaves it in."""
    if not condition:
        raise Mismatch(complaint)


class Check(NamedTuple):
    name: str
    run: Callable[[int, Path], object]  # given a GPU's index and an empty folder
    needs: str = "torch"  # or "kernels", "cudf", or "frames" for the whole cudf package
