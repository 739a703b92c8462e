"""Shuffled epochs of Groups, beside plain rows of the same columns and beside grouping by hand.

It writes its own data: an event log with narrow rows and short groups, and ranking data with wide rows.
"""

import functools
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import torch
from torch.nn.utils.rnn import pad_sequence

import gpuload as gl
from benchmarks import throughput
from benchmarks.report import Figure
from benchmarks.workloads import THREADS, WINDOW_GROUPS

TARGET = 0.7
LAST = 50
_MOST_REPEATS = 7
_FILES, _ROW_GROUPS = 4, 32


class Job(NamedTuple):
    make_table: Callable[[], pa.Table]  # its rows are sorted by the column "key", and "id" numbers them
    sorted_by: str | None
    scalars: tuple[str, ...]  # the float columns come too, in one Stack
    batch_size: int  # in groups


def event_log() -> pa.Table:
    """About 4 million events of 200,000 users. Half of them have up to 13 events, and a few have 500."""
    rng = np.random.default_rng(0)
    sizes = np.ceil(rng.lognormal(2.5, 1, 200_000)).astype(int).clip(max=500)
    users, rows = np.repeat(np.arange(len(sizes)), sizes), sizes.sum()
    columns = {
        "key": users,
        "id": np.arange(rows),
        "time": rng.integers(1, 10**6, rows).cumsum().view("M8[us]"),
        "item": np.power(1e6, rng.random(rows)).astype(int),
        "action": rng.integers(0, 5, rows, np.int32),
    }
    return pa.table(columns | {f"f_{i}": rng.random(rows, np.float32) for i in range(2)})


def ranking_data() -> pa.Table:
    """About 500,000 documents with 64 features, and 40 to 200 of them for each query."""
    rng = np.random.default_rng(0)
    sizes = rng.integers(40, 201, 4200)
    rows = sizes.sum()
    columns = {
        "key": np.repeat(np.arange(len(sizes)), sizes),
        "id": np.arange(rows),
        "relevance": rng.integers(0, 5, rows, np.int32),
    }
    return pa.table(columns | {f"f_{i}": rng.random(rows, np.float32) for i in range(64)})


JOBS = {
    "events": Job(event_log, "time", ("id", "time", "item", "action"), 256),
    "ranking": Job(ranking_data, None, ("id", "relevance"), 32),
}


def measure(name: str, folder: Path, repeats: int) -> Iterator[Figure]:
    if name != "clicks":  # it reads no workload, so it runs once
        return
    for label, job in JOBS.items():
        with tempfile.TemporaryDirectory() as scratch:
            write(job.make_table(), Path(scratch))
            yield from compare(label, job, gl.Dataset(scratch), min(repeats, _MOST_REPEATS))


def write(table: pa.Table, folder: Path) -> None:
    group_rows = -(-len(table) // _ROW_GROUPS)
    file_rows = group_rows * _ROW_GROUPS // _FILES
    for number in range(_FILES):
        pq.write_table(table.slice(number * file_rows, file_rows), folder / f"{number}.parquet", group_rows)


def contenders(job: Job, data: gl.Dataset) -> dict[str, Callable[[], Iterator[dict[str, Any]]]]:
    """Each gives one shuffled epoch of the same columns, with as many rows in a batch and in a window on average."""
    specs = {name: gl.Column(name) for name in job.scalars} | {"floats": gl.Stack("f_*")}
    ragged = {name: gl.Ragged(spec) for name, spec in specs.items()}
    make_groups = functools.partial(gl.Groups, data, "key", time=job.sorted_by)
    groups, recent = make_groups(), make_groups(last=LAST)

    def epoch(source: Any, batch_size: int, columns: dict[str, Any]) -> Iterator[dict[str, Any]]:
        window = -(-WINDOW_GROUPS * len(source) // _ROW_GROUPS)
        options: dict[str, Any] = {"shuffle": True, "shuffle_window": window, "workers": THREADS, "device": "cpu"}
        with gl.Loader(source, batch_size, columns=columns, **options) as loader:
            yield from loader

    return {
        "plain rows": lambda: epoch(data, job.batch_size * len(data) // len(groups), specs),
        "padded": lambda: epoch(groups, job.batch_size, specs),
        "ragged": lambda: epoch(groups, job.batch_size, ragged),
        f"last={LAST}": lambda: epoch(recent, job.batch_size, specs),
        "padded, with counting": lambda: epoch(make_groups(), job.batch_size, specs),
        "by hand": lambda: _by_hand(job, data.files),
    }


def compare(label: str, job: Job, data: gl.Dataset, repeats: int) -> Iterator[Figure]:
    runs, table = contenders(job, data), pq.read_table(data.files)
    for name, run in runs.items():  # this also loads the kernels and warms the page cache
        _verify(f"{label}, {name}", job, table, run(), last=LAST if name.startswith("last") else len(table))
    del table

    def rate(run: Callable[[], Iterator[dict[str, Any]]]) -> float:
        """The stored rows a second, which with `last` are more than those delivered."""
        start = time.perf_counter()
        for _ in run():
            pass
        return len(data) / (time.perf_counter() - start)

    # In turn, so that a noisy moment on the machine falls on all. Grouping by hand is slow, and so runs less often.
    by_hand = runs.pop("by hand")
    turns = [{name: rate(run) for name, run in runs.items()} for _ in range(repeats)]
    for name, target in (
        ("padded", TARGET),
        ("ragged", TARGET),
        (f"last={LAST}", TARGET),
        ("padded, with counting", None),
    ):
        pairs = [(turn[name], turn["plain rows"]) for turn in turns]
        yield throughput.ratio(f"{label}: Groups, {name}, over plain rows", pairs, target)
    pairs = [(rate(runs["padded"]), rate(by_hand)) for _ in range(min(repeats, 2))]
    yield throughput.ratio(f"{label}: Groups, padded, over grouping by hand", pairs)


def _by_hand(job: Job, files: list[str]) -> Iterator[dict[str, Any]]:
    """What users write without Groups: read a file, split it where the key changes, shuffle, and pad each batch."""
    rng, unfinished = np.random.default_rng(0), None
    for path in files:
        table = pq.read_table(path)
        table = table if unfinished is None else pa.concat_tables([unfinished, table])
        offsets = _group_offsets(table)
        if path != files[-1]:  # the last group may go on in the next file
            offsets, unfinished = offsets[:-1], table.slice(offsets[-2])
        arrays, sizes = _arrays(job, table), np.diff(offsets)
        split = {name: torch.tensor(array[: offsets[-1]]).split(sizes.tolist()) for name, array in arrays.items()}
        order = rng.permutation(len(sizes))
        for start in range(0, len(order), job.batch_size):
            chosen = order[start : start + job.batch_size].tolist()
            lengths = torch.from_numpy(sizes[chosen])
            yield {
                name: gl.PaddedBatch(pad_sequence([groups[i] for i in chosen], batch_first=True), lengths)
                for name, groups in split.items()
            }


def _verify(label: str, job: Job, table: pa.Table, batches: Iterator[dict[str, Any]], last: int) -> None:
    """The `last` rows of every group must come once and together, with the values that pyarrow reads."""
    expected, seen = _arrays(job, table), np.zeros(len(table), int)
    sizes = np.diff(_group_offsets(table))
    group_stops, sample_sizes = sizes.cumsum().repeat(sizes), sizes.clip(max=last).repeat(sizes)  # for each row
    for batch in batches:
        rows = {name: _without_padding(value).numpy() for name, value in batch.items()}
        np.add.at(seen, ids := rows["id"], 1)
        if not all(np.array_equal(rows[name], values[ids]) for name, values in expected.items()):
            raise SystemExit(f"{label}: a value differs from what pyarrow reads")
        if not isinstance(grouped := batch["id"], torch.Tensor):
            lengths = (grouped.lengths if isinstance(grouped, gl.PaddedBatch) else grouped.offsets.diff()).numpy()
            rows_left = lengths.cumsum().repeat(lengths) - np.arange(len(ids))
            if (sample_sizes[ids] != lengths.repeat(lengths)).any() or (group_stops[ids] != ids + rows_left).any():
                raise SystemExit(f"{label}: a sample is not the rows of one group, in order")
    if not np.array_equal(seen, group_stops - np.arange(len(table)) <= last):
        raise SystemExit(f"{label}: some rows are missing or repeated")


def _without_padding(value: Any) -> Any:
    if isinstance(value, gl.PaddedBatch):
        return value.values[value.mask]
    return value.values if isinstance(value, gl.RaggedBatch) else value


def _group_offsets(table: pa.Table) -> Any:
    return np.append(0, pc.run_end_encode(table["key"].combine_chunks()).run_ends)


def _arrays(job: Job, table: pa.Table) -> dict[str, Any]:
    floats = [table[name].to_numpy() for name in table.column_names if name.startswith("f_")]
    arrays = {name: table[name].to_numpy() for name in job.scalars} | {"floats": np.stack(floats, axis=1)}
    return {name: array.view(np.int64) if array.dtype.kind == "M" else array for name, array in arrays.items()}
