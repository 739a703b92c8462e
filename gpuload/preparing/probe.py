"""Trying the transforms on the first rows, to see what they cost, and whether another process gets the same results."""

import time
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from gpuload.columns import arrow_types
from gpuload.errors import DataError
from gpuload.transform.chain import TransformChain
from gpuload.transform.inspection import FunctionInspector, ValuePath
from gpuload.transform.value_digests import digest

_FEW_ROWS = 32
_TIMED_SECONDS = 0.05
_TOLERANCE = 0.01  # of a column's largest float, since machines differ in their arithmetic
_WHERE = "the first rows"


class UnseenValueError(DataError):
    """A worker process has another value than the caller for something that a transform uses."""


@dataclass(frozen=True)
class TransformProbe:
    seconds_per_row: float
    cores: float  # how many the transforms keep busy by themselves
    rows: pa.RecordBatch
    result: pa.RecordBatch | None  # None if it is random
    values: list[dict[ValuePath, str]]  # that each step uses

    @classmethod
    def of(cls, transform: TransformChain, first_batch: pa.RecordBatch) -> "TransformProbe":
        few = pa.concat_batches([first_batch[:_FEW_ROWS]])  # a copy, since a slice is pickled with all its buffers
        result: pa.RecordBatch | None = transform.apply(few, _WHERE)
        for sample in few, first_batch:  # A few rows say little about the speed of a quick function.
            started, cpu_started = time.perf_counter(), time.process_time()
            again = transform.apply(sample, _WHERE)
            seconds, cpu_seconds = time.perf_counter() - started, time.process_time() - cpu_started
            if sample is few and not _are_alike(result, again):
                result = None
            if seconds > _TIMED_SECONDS:
                break
        return cls(seconds / len(sample), cpu_seconds / seconds, few, result, _used_values(transform))

    def check_values(self, transform: TransformChain) -> None:
        """Call this in a worker. It imports a function's module anew, without the values that the caller set there."""
        for ours, callers in zip(_used_values(transform), self.values, strict=True):
            if differing := [path for path, text in ours.items() if callers.get(path, text) != text]:
                raise UnseenValueError(".".join(differing[0]) or "its own code")

    def check_results(self, transform: TransformChain) -> None:
        """Call this in a worker. It also finds differences in libraries and files, if the first rows show them."""
        if self.result is None or _are_alike(self.result, result := transform.apply(self.rows, _WHERE)):
            return
        if _are_alike(result, transform.apply(self.rows, _WHERE)):
            raise DataError(
                "transform gives other results in a worker process than in this one. A worker imports the function's "
                "module again, and does not see what the program has changed in it. Pass such values with "
                "functools.partial, and install the same libraries everywhere. Or run it here, with workers=1."
            )


def _used_values(transform: TransformChain) -> list[dict[ValuePath, str]]:
    """Describe the values that each function can reach, apart from those that it changes itself."""
    return [
        {
            path: digest(text)
            for path, text in FunctionInspector(step.function).snapshot().items()
            if not any(path[: len(prefix)] == prefix for prefix in step.mutated_values)
        }
        for step in transform.steps
    ]


def _are_alike(a: pa.RecordBatch, b: pa.RecordBatch) -> bool:
    return len(a) == len(b) and all(map(_have_like_values, a.columns, b.columns))


def _have_like_values(a: pa.Array, b: pa.Array) -> bool:
    if isinstance(a, pa.ExtensionArray):
        return _have_like_values(a.storage, b.storage)
    if len(a) != len(b):
        return False
    if isinstance(a, pa.StructArray):
        return all(map(_have_like_values, a.flatten(), b.flatten()))
    if arrow_types.is_list(a.type):
        return _have_like_values(a.flatten(), b.flatten())
    if not pa.types.is_floating(a.type):
        return bool(a.equals(b))
    x, y = (array.to_numpy(zero_copy_only=False).astype(np.float64) for array in (a, b))
    return bool(np.allclose(x, y, 0, _TOLERANCE * np.abs(x[np.isfinite(x)]).max(initial=0), equal_nan=True))
