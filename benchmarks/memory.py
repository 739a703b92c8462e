"""Peak memory over an epoch, with the workload's files and with ten times as many."""

import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch

from benchmarks import jobs, probes
from benchmarks.report import Figure
from benchmarks.workloads import WORKLOADS


def measure(name: str, folder: Path, repeats: int) -> Iterator[Figure]:
    window = window_bytes(name, folder) / 1e6
    with tempfile.TemporaryDirectory() as more:
        for copy in range(10):
            for path in folder.glob("*.parquet"):
                os.symlink(path.resolve(), Path(more, f"{copy}-{path.name}"))
        for label, source in (("", folder), (", 10 times the files", Path(more))):
            peak = probes.run("peak_bytes", name, source) / 1e6
            yield Figure(
                f"{name}: peak memory{label}",
                peak,
                "MB",
                f"a window is {window:.0f} MB",
                at_most=3 * window + 200,
            )


def window_bytes(name: str, folder: Path) -> float:
    """A window's values in the types that the job delivers, without padding."""
    rows = nbytes = 0
    for batch in jobs.loader(name, folder, steps=100):
        rows += len(batch["id"])
        for value in batch.values():
            plain = isinstance(value, torch.Tensor)
            nbytes += value.nbytes if plain else int(value.lengths.sum()) * value.values.itemsize
    return nbytes / rows * jobs.WINDOW_GROUPS * WORKLOADS[name].rows_per_group
