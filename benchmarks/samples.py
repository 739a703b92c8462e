"""Packed sequences, windows and mixtures, each beside the plain way to read the same rows."""

import functools
import statistics
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq

import gpuload as gl
from benchmarks import jobs, probes, throughput
from benchmarks.report import Figure
from benchmarks.workloads import WORKLOADS

LENGTH, EOS, SEQUENCES = 2048, 50_256, 8  # about as many tokens a batch as the tokens job has


def measure(name: str, folder: Path, repeats: int) -> Iterator[Figure]:
    data = gl.Dataset(folder)
    if name == "tokens":
        yield from _packed(data, repeats)
    if name == "clicks":
        yield from _windows(folder)
    yield from _mix(name, data, repeats)


def _packed(data: gl.Dataset, repeats: int) -> Iterator[Figure]:
    yardstick, shards = jobs.decode_only(data.files), len(data) // WORKLOADS["tokens"].rows_per_group

    def loader(**marks: Any) -> gl.Loader:
        source = gl.Packed(data, "input_ids", LENGTH, eos=EOS, **marks)
        window = jobs.WINDOW_GROUPS * len(source) // shards
        columns = {"id": gl.Index(), "input_ids": "input_ids"}
        options: dict[str, Any] = {"shuffle": True, "workers": jobs.THREADS, "device": "cpu"}
        return gl.Loader(source, SEQUENCES, columns=columns, shuffle_window=window, **options)

    lists = pq.read_table(data.files, columns=["input_ids"])[0].combine_chunks()
    stream = np.insert(lists.flatten().to_numpy(), lists.offsets.to_numpy()[1:], EOS)
    expected = stream[: len(stream) // LENGTH * LENGTH].reshape(-1, LENGTH)
    seen = np.zeros(len(expected), int)
    for batch in loader(positions="positions"):
        np.add.at(seen, batch["id"], 1)
        if not np.array_equal(batch["input_ids"], expected[batch["id"]]):
            raise SystemExit("tokens: a packed sequence differs from what pyarrow reads")
    if not (seen == 1).all():
        raise SystemExit("tokens: some packed sequences are missing or repeated")
    del lists, stream, expected

    def epoch(**marks: Any) -> float:
        """Documents a second, counting and all."""
        start = time.perf_counter()
        with loader(**marks) as batches:
            return throughput.rate(lambda: throughput.count_rows(batches), len(seen), start) * len(data) / len(seen)

    runs = [
        (throughput.rate(yardstick, len(data)), epoch(), epoch(positions="p", segments="s")) for _ in range(repeats)
    ]
    yield throughput.ratio("tokens: Packed over decode-only", [(run[1], run[0]) for run in runs], 0.5)
    yield throughput.ratio("tokens: the same with positions and segments", [(run[2], run[0]) for run in runs])


def _windows(folder: Path) -> Iterator[Figure]:
    """Peak memory, with the batches left in."""
    windows, rows = (probes.run(probe, "clicks", folder) / 1e6 for probe in ("peak_in_windows", "peak_in_rows"))
    yield Figure(
        "clicks: peak memory of Windows over plain rows",
        windows / rows,
        "",
        f"{windows:.0f} against {rows:.0f} MB",
        at_most=3,
    )
    with jobs.windows_loader(folder, True, steps=2000) as loader:
        ids = np.concatenate([batch["id"] for batch in loader])
        if (np.diff(ids) != 1).any() or len(np.unique(ids[:, 0])) < len(ids):
            raise SystemExit("clicks: a window's rows are not consecutive, or it came twice")
        epoch = functools.partial(throughput.count_rows, loader)
        rate = statistics.median(throughput.rate(epoch, len(ids)) for _ in range(3))
    yield Figure("clicks: windows of 128 steps and 14 columns", rate / 1e6, "M/s", f"{rate * 128 * 60 / 1e9:.1f} GB/s")


def _mix(name: str, data: gl.Dataset, repeats: int) -> Iterator[Figure]:
    """Two sources, weighted by their sizes, so that an epoch of the mixture is one of each."""
    cut = len(data.files) * 3 // 4
    parts = gl.Dataset(data.files[:cut]), gl.Dataset(data.files[cut:])
    mix = gl.Mix({str(number): (part, len(part)) for number, part in enumerate(parts)})
    with jobs.loader(name, mix) as loader:
        jobs.verify(name, data, loader.columns, loader)

    def epoch(*sources: Any) -> float:
        return len(data) / sum(len(own) / throughput.epochs(name, own, 1)[0] for own in sources)

    runs = [(epoch(mix), epoch(*parts), epoch(data)) for _ in range(repeats)]
    yield throughput.ratio(f"{name}: Mix over its sources, one after the other", [run[:2] for run in runs], 0.9)
    yield throughput.ratio(f"{name}: Mix over one data set of the same files", [run[::2] for run in runs])
