"""The cost of an epoch of a Sampled, beside that of a plain epoch over the same files."""

import statistics
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq

import gpuload as gl
from benchmarks import jobs, throughput
from benchmarks.report import Figure
from benchmarks.workloads import WINDOW_GROUPS, WORKLOADS

_TARGET = 1.1


def _rates_from_ids(table: Any) -> dict[str, Any]:
    return {"rate": (table["id"].to_numpy() & 7).astype(np.float32) / 7}


def measure(name: str, folder: Path, repeats: int) -> Iterator[Figure]:
    data = gl.Dataset(folder)
    labels = pq.read_table(data.files, columns=["label"])[0].to_numpy()
    commonest = np.bincount(labels).argmax()
    by_label = {label: 0.1 if label == commonest else 1 for label in np.unique(labels).tolist()}
    scaled = data.map(_rates_from_ids, reads=["id"], passthrough=True)
    cases: dict[str, tuple[gl.Sampled, Any]] = {  # each with the rates of its rows
        "a tenth of all rows": (gl.Sampled(data, 0.1), 0.1),
        "a tenth of the commonest label": (
            gl.Sampled(data, by_label, by="label"),
            np.where(labels == commonest, 0.1, 1),
        ),
        "rates of 0 to 1 from a transform": (gl.Sampled(scaled, "rate"), np.arange(len(data)) % 8 / 7),
        "every label at the rate 1": (gl.Sampled(data, dict.fromkeys(by_label, 1), by="label"), 1),
    }

    def loader(source: Any) -> gl.Loader:
        """Every window holds the same number of row groups."""
        window = WINDOW_GROUPS * WORKLOADS[name].rows_per_group * len(source) // len(data)
        return jobs.loader(name, source, shuffle_window=window)

    def seconds(source: Any) -> float:
        start = time.perf_counter()
        with loader(source) as batches:
            return len(source) / throughput.rate(lambda: throughput.count_rows(batches), len(source), start)

    for case, (source, rates) in cases.items():
        with loader(source) as batches:
            ids, delivered = np.hstack([np.stack([batch["id"], batch["label"]]) for batch in batches])
        draws = np.bincount(ids, minlength=len(data))
        if (abs(draws - rates) >= 1).any() or not np.array_equal(delivered, labels[ids]):
            raise SystemExit(f"{name}, {case}: some rows do not have their rate or their label")
        runs = [(seconds(source), seconds(data)) for _ in range(repeats)]
        ratios = [ours / plain for ours, plain in runs]
        detail = f"{len(source) / len(data):.0%} of the rows; ratios from {min(ratios):.2f} to {max(ratios):.2f}"
        yield Figure(f"{name}: time over plain, {case}", statistics.median(ratios), "", detail, at_most=_TARGET)
