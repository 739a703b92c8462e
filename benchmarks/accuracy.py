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
from gpuload.dataset.clustering import find_clustered_columns
from gpuload.dataset.runner import FileRunner

GROUPS, GROUP_ROWS, FEATURES, BATCH_SIZE = 400, 500, 32, 256
WINDOWS = 1, 4, 8, 16, 32, 64, 128, 200  # in row groups
POSITIVES = 0.25  # of the binary label


def measure(name: str, folder: Path, repeats: int) -> Iterator[Figure]:
    if name != "clicks":  # it has data of its own, so once is enough
        return
    for classes in 2, 10, 100:
        with tempfile.TemporaryDirectory() as scratch:
            x, labels = _write(Path(scratch, "sorted.parquet"), classes)
            ranges = find_clustered_columns(gl.Dataset(scratch)._index, FileRunner(None))["label"]
            for groups in GROUPS, *WINDOWS:
                window = "a full shuffle" if groups == GROUPS else f"a window of {groups} row groups"
                distance = ranges.distance(windows=-(-GROUPS // groups))
                yield Figure(f"{classes} classes: estimated distance with {window}", 100 * distance, "%", "")
                scores = [_train(scratch, classes, groups, seed)(x).detach() for seed in range(min(repeats, 5))]
                results = {"accuracy": [(one.argmax(1) == labels).float().mean() for one in scores]}
                if classes == 2:  # its accuracy can look well while its probabilities are off
                    results["mean prediction"] = [one.softmax(1)[:, 1].mean() for one in scores]
                for what, values in results.items():
                    percents = [100 * float(value) for value in values]
                    spread = f"from {min(percents):.1f} to {max(percents):.1f}"
                    yield Figure(f"{classes} classes: {what} with {window}", statistics.median(percents), "%", spread)


def _write(path: Path, classes: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Each class is four overlapping clouds. Returns rows that are held out, and their labels."""
    rng = np.random.default_rng(classes)
    separation = 0.2 if classes == 2 else 0.7  # so that two classes overlap, as clicks and other impressions do
    centres = separation * rng.standard_normal((classes, 4, FEATURES), np.float32)

    def draw(rows: int) -> tuple[np.ndarray, np.ndarray]:
        labels = np.arange(rows) * classes // rows
        if classes == 2:
            labels = (np.arange(rows) >= rows * (1 - POSITIVES)).astype(np.int64)
        return centres[labels, rng.integers(0, 4, rows)] + rng.standard_normal((rows, FEATURES), np.float32), labels

    x, labels = draw(GROUPS * GROUP_ROWS)
    table = pa.table({"x": pa.FixedSizeListArray.from_arrays(x.reshape(-1), FEATURES), "label": labels})
    pq.write_table(table, path, row_group_size=GROUP_ROWS)
    x, labels = draw(20_000)
    return torch.from_numpy(x), torch.from_numpy(labels)


def _train(source: str, classes: int, groups: int, seed: int) -> torch.nn.Module:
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
    return model
