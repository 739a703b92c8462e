"""The progress bars of `prepare`."""

import sys
from typing import Any

from tqdm import tqdm

_QUIET_SECONDS = 2.0  # By default, a stage that takes less shows nothing.
_LOG_SECONDS = 30.0  # between updates that do not go to a terminal or a notebook, since a log keeps them all


def progress_bar(name: str, rows: tuple[int, int] | None, is_shown: bool | None) -> Any:
    """`rows` has those that are done and the total. Without it, the bar shows only the time."""
    is_watched = "ipykernel" in sys.modules or bool(sys.stderr and sys.stderr.isatty())
    counts: dict[str, Any] = {"bar_format": "{desc} [{elapsed}]"}
    if rows:
        counts = {"initial": rows[0], "total": rows[1], "unit": " rows", "unit_scale": True}
    return tqdm(
        desc=f"gpuload: {name}",
        disable=is_shown is False or not sys.stderr,
        delay=0 if is_shown and rows else _QUIET_SECONDS,
        mininterval=0.1 if is_watched else _LOG_SECONDS,
        miniters=0,
        smoothing=0,
        **counts,
    )
