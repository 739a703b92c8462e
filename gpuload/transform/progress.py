"""Showing the progress of a slow transform, on a terminal or in a job's log."""

import sys
from collections.abc import Iterable
from typing import Any

QUIET_SECONDS = 5.0  # work that takes less shows nothing
_LOG_SECONDS = 30.0  # between updates that do not go to a terminal, since a log keeps them all


def progress_bar(
    items: Iterable[Any] | None, total: int | None, name: str, unit: str = " files", **options: Any
) -> Any:
    """Return a bar on stderr, which appears only once the work has taken a while. `options` are tqdm's."""
    from tqdm import tqdm

    is_terminal = bool(sys.stderr and sys.stderr.isatty())
    return tqdm(
        items,
        desc=f"gpuload: {name}",
        total=total,
        unit=unit,
        file=sys.stderr,
        disable=not sys.stderr,
        leave=not is_terminal,
        mininterval=0.1 if is_terminal else _LOG_SECONDS,
        miniters=0,
        smoothing=0,
        **{"delay": QUIET_SECONDS} | options,
    )
