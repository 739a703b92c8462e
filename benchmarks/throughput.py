"""Shuffled epochs of each workload, as a ratio to pyarrow decoding the same row groups in the same run."""

import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

import gpuload as gl
from benchmarks import jobs
from benchmarks.report import Figure

TARGETS = {"clicks": 0.45, "tokens": 0.6, "vectors": 0.7, "wide": 0.55}  # for a new loader on the CPU


def measure(name: str, folder: Path, repeats: int, device: str = "cpu") -> Iterator[Figure]:
    data = gl.Dataset(folder)
    jobs.verify(name, data, device=device)  # which also loads the kernels and warms the page cache
    yardstick = jobs.decode_only(data.files)
    yardstick()

    def epoch(loader: gl.Loader) -> int:
        rows = sum(batch["id"].shape[0] for batch in loader)
        if device != "cpu":
            torch.cuda.synchronize()
        return rows

    runs = []
    for _ in range(repeats):  # in turn, so that a noisy moment on the machine falls on all
        theirs = rate(yardstick, len(data))
        start = time.perf_counter()
        with jobs.loader(name, data, device=device) as loader:
            first = rate(lambda: epoch(loader), len(data), start)
            runs.append((theirs, first, rate(lambda: epoch(loader), len(data))))

    for column, label in ((1, "a new loader's epoch"), (2, "its next epoch")):
        ratios = [run[column] / run[0] for run in runs]
        ours, theirs = (statistics.median(run[i] for run in runs) for i in (column, 0))
        detail = f"{ours:,.0f} against {theirs:,.0f} rows/s; ratios from {min(ratios):.2f} to {max(ratios):.2f}"
        target = TARGETS[name] if (column, device) == (1, "cpu") else None
        yield Figure(f"{name}: {label} over decode-only", statistics.median(ratios), "", detail, at_least=target)


def rate(run: Callable[[], int], rows: int, start: float | None = None) -> float:
    start = start or time.perf_counter()
    if (delivered := run()) != rows:
        raise SystemExit(f"{delivered} rows were delivered, not {rows}")
    return rows / (time.perf_counter() - start)
