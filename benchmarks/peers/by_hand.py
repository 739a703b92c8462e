"""The loader that a careful engineer would write around pyarrow.

Threads decode a window of shuffled row groups ahead, and another shuffles it and cuts it up. It has no resume and no
ranks, and ends each window with a short batch.
"""

import itertools
import random
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import Any

import numpy as np
import pyarrow.parquet as pq
import torch

from benchmarks.peers.job import STACKS, Job
from benchmarks.workloads import WINDOW_GROUPS

Arrays = dict[str, np.ndarray]


def epoch(job: Job, batch_size: int | None = None, apart: bool = False) -> Iterator[dict[str, torch.Tensor]]:
    """With `apart`, each column is delivered by itself."""
    footers = {path: pq.read_metadata(path) for path in job.files}
    groups = [(path, group) for path in job.files for group in range(footers[path].num_row_groups)]
    random.shuffle(groups)
    windows = [groups[start : start + WINDOW_GROUPS] for start in range(0, len(groups), WINDOW_GROUPS)]

    def decode(where: tuple[str, int]) -> Arrays:
        file = pq.ParquetFile(where[0], metadata=footers[where[0]], memory_map=True)
        return _arrays(file.read_row_group(where[1], use_threads=False), apart)

    with ThreadPoolExecutor(job.workers) as decoders, ThreadPoolExecutor(1) as reader, ThreadPoolExecutor(1) as mixer:
        decoded = _ahead(reader, lambda window: list(decoders.map(decode, window)), windows)
        for outputs in _ahead(mixer, lambda parts: _shuffled(parts, batch_size or job.batch_size), decoded):
            for values in zip(*outputs.values(), strict=True):
                yield dict(zip(outputs, values, strict=True))


def _ahead(pool: Executor, function: Callable[[Any], Any], items: Iterable[Any]) -> Iterator[Any]:
    futures = itertools.chain((pool.submit(function, item) for item in items), [None])
    return (future.result() for future, _ in itertools.pairwise(futures))


def _arrays(table: Any, apart: bool) -> Arrays:
    arrays = {}
    for name, chunks in zip(table.column_names, table.columns, strict=True):
        array = chunks.chunk(0) if chunks.num_chunks == 1 else chunks.combine_chunks()
        if name == "input_ids":
            arrays["lengths"], arrays[name] = array.value_lengths().to_numpy(), array.flatten().to_numpy()
        elif name == "vector":
            arrays[name] = array.flatten().to_numpy().reshape(len(array), -1)
        else:
            arrays[name] = (array.fill_null(0) if array.null_count else array).to_numpy()
    for key, prefix in {} if apart else STACKS.items():
        if members := [arrays.pop(name) for name in list(arrays) if name.startswith(prefix)]:
            arrays[key] = np.ascontiguousarray(np.array(members, np.float32 if key == "f" else None).T)
    return arrays


def _shuffled(parts: list[Arrays], size: int) -> dict[str, Iterable[torch.Tensor]]:
    order, outputs = np.random.default_rng().permutation(sum(len(part["id"]) for part in parts)), {}
    for key in parts[0].keys() - {"lengths"}:
        whole = np.concatenate([part[key] for part in parts])
        if key == "input_ids":
            outputs[key] = _padded(whole, np.concatenate([part["lengths"] for part in parts]), order, size)
        else:
            outputs[key] = torch.from_numpy(whole.take(order, axis=0)).split(size)
    return outputs


def _padded(values: np.ndarray, lengths: np.ndarray, order: np.ndarray, size: int) -> Iterator[torch.Tensor]:
    starts, lengths = (lengths.cumsum() - lengths)[order].tolist(), lengths[order].tolist()
    for first in range(0, len(order), size):
        own = lengths[first : first + size]
        matrix = np.zeros((len(own), max(own)), values.dtype)
        for row, start, length in zip(matrix, starts[first : first + size], own, strict=True):
            row[:length] = values[start : start + length]
        yield torch.from_numpy(matrix)
