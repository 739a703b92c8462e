"""One shuffled epoch of each workload, as a ratio to pyarrow decoding the same row groups in the same run."""

import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import gpuload as gl
from benchmarks import jobs
from benchmarks.report import Figure

TARGETS = {"clicks": 0.45, "tokens": 0.6, "vectors": 0.7, "wide": 0.55}


def measure(name: str, folder: Path, repeats: int) -> Iterator[Figure]:
    data = gl.Dataset(folder)
    jobs.verify(name, data)  # which also loads the kernels and warms the page cache
    yardstick = jobs.decode_only(data.files)
    yardstick()

    def epoch() -> int:
        with jobs.loader(name, data) as loader:
            return sum(batch["id"].shape[0] for batch in loader)

    # In turn, so that a noisy moment on the machine falls on both.
    pairs = [(rate(yardstick, len(data)), rate(epoch, len(data))) for _ in range(repeats)]
    ratios = [ours / theirs for theirs, ours in pairs]
    theirs, ours = map(statistics.median, zip(*pairs, strict=True))
    detail = f"{ours:,.0f} against {theirs:,.0f} rows/s; ratios from {min(ratios):.2f} to {max(ratios):.2f}"
    yield Figure(f"{name}: speed over decode-only", statistics.median(ratios), "", detail, at_least=TARGETS[name])


def rate(run: Callable[[], int], rows: int) -> float:
    start = time.perf_counter()
    if (delivered := run()) != rows:
        raise SystemExit(f"{delivered} rows were delivered, not {rows}")
    return rows / (time.perf_counter() - start)
