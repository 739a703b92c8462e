"""What every contender must deliver, and how that is checked. This imports no loader, so it runs in any environment."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

from benchmarks.workloads import THREADS, WINDOW_GROUPS, WORKLOADS

Batch = Mapping[str, Any]
STACKS = {"dense": "dense_", "cat": "cat_", "f": "f_"}


@dataclass(frozen=True)
class Job:
    """A shuffled epoch of `id`, `label` and the features: as matrices, with nulls and padding as 0."""

    name: str
    files: list[str]
    scratch: Path  # for a contender's own copy of the data
    workers: int = THREADS

    @property
    def batch_size(self) -> int:
        return WORKLOADS[self.name].batch_size

    @property
    def window(self) -> int:
        return WINDOW_GROUPS * WORKLOADS[self.name].rows_per_group

    @property
    def rows(self) -> int:
        return len(self.files) * WORKLOADS[self.name].rows_per_file


def stacked(columns: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    """The job's batch, from one array or tensor for each column, with NaN for a null."""
    batch = {name: torch.as_tensor(own) for name, own in columns.items() if not name.startswith(tuple(STACKS.values()))}
    for key, prefix in STACKS.items():
        if members := [np.asarray(own).reshape(-1) for name, own in columns.items() if name.startswith(prefix)]:
            matrix = torch.from_numpy(np.array(members, np.float32 if key == "f" else None))
            batch[key] = (matrix.nan_to_num_(0) if key == "f" else matrix).T.contiguous()
    return batch


def padded(values: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    matrix = np.zeros((len(lengths), lengths.max()), values.dtype)
    matrix[np.arange(matrix.shape[1]) < lengths[:, None]] = values
    return matrix


def from_arrow(table: pa.Table) -> dict[str, torch.Tensor]:
    columns = {}
    for name, chunks in zip(table.column_names, table.columns, strict=True):
        array = chunks.combine_chunks()
        if name == "input_ids":
            columns[name] = padded(array.flatten().to_numpy(), array.value_lengths().to_numpy())
        elif name == "vector":
            columns[name] = array.flatten().to_numpy().reshape(len(array), -1)
        else:
            columns[name] = array.to_numpy(zero_copy_only=False)
    return stacked(columns)


def stored(files: Iterable[str]) -> Iterable[Batch]:
    """The right answer, in stored order."""
    for path in files:
        yield from (from_arrow(pa.table(batch)) for batch in pq.ParquetFile(path).iter_batches(4096))


def checksums(batch: Batch) -> dict[str, int]:
    """By key, a sum over rows that ties each value to its column and its row's id. Padding with 0 leaves it alone."""
    ids, sums = np.asarray(batch["id"]).reshape(-1).astype(np.uint64), {}
    for key, tensor in batch.items():
        matrix = np.asarray(tensor).reshape(len(ids), -1)
        bits = matrix.astype(np.float32).view(np.uint32) if matrix.dtype.kind == "f" else matrix
        weights = np.arange(1, 2 * matrix.shape[1], 2, dtype=np.uint64) ** np.uint64(3)
        mixed = (bits.astype(np.uint64) @ weights + np.uint64(1)) * (2 * ids + np.uint64(1)) * _ODD
        sums[key] = int(((mixed ^ mixed >> np.uint64(29)) * _ODD).sum())
    return sums


_ODD = np.uint64(0x9E3779B97F4A7C15)
