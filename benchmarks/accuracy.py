"""What window is enough: a small model trained for one epoch on rows that are stored in order of their label."""

import statistics
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

import gpuload as gl
from benchmarks.report import Figure

GROUPS, GROUP_ROWS, FEATURES, BATCH_SIZE = 400, 500, 32, 256
WINDOWS = 1, 4, 8, 16, 32, 64, 128  # in row groups


def measure(name: str, folder: Path, repeats: int) -> Iterator[Figure]:
    if name != "clicks":  # it has data of its own, so once is enough
        return
    for classes in 10, 100:
        with tempfile.TemporaryDirectory() as scratch:
            held_out, seeds = _write(Path(scratch, "sorted.parquet"), classes), range(min(repeats, 5))
            for groups in GROUPS, *WINDOWS:
                found = [100 * _accuracy(scratch, classes, groups, seed, *held_out) for seed in seeds]
                label = "a full shuffle" if groups == GROUPS else f"a window of {groups} row groups"
                spread = f"from {min(found):.1f} to {max(found):.1f}"
                yield Figure(f"{classes} classes: accuracy with {label}", statistics.median(found), "%", spread)


def _write(path: Path, classes: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Each class is four overlapping clouds. Returns rows that are held out, and their labels."""
    rng = np.random.default_rng(classes)
    centres = 0.7 * rng.standard_normal((classes, 4, FEATURES), np.float32)

    def draw(rows: int) -> tuple[np.ndarray, np.ndarray]:
        labels = np.arange(rows) * classes // rows
        return centres[labels, rng.integers(0, 4, rows)] + rng.standard_normal((rows, FEATURES), np.float32), labels

    x, labels = draw(GROUPS * GROUP_ROWS)
    table = pa.table({"x": pa.FixedSizeListArray.from_arrays(x.reshape(-1), FEATURES), "label": labels})
    pq.write_table(table, path, row_group_size=GROUP_ROWS)
    x, labels = draw(20_000)
    return torch.from_numpy(x), torch.from_numpy(labels)


def _accuracy(source: str, classes: int, groups: int, seed: int, x: torch.Tensor, labels: torch.Tensor) -> float:
    torch.manual_seed(seed)
    model = torch.nn.Sequential(torch.nn.Linear(FEATURES, 128), torch.nn.ReLU(), torch.nn.Linear(128, classes))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    options = {"shuffle": True, "seed": seed, "shuffle_window": groups * GROUP_ROWS, "device": "cpu"}
    with gl.Loader(source, BATCH_SIZE, **options) as loader:
        decay = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, len(loader))
        for batch in loader:
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(batch["x"]), batch["label"]).backward()
            optimizer.step()
            decay.step()
    return float((model(x).argmax(1) == labels).float().mean())
