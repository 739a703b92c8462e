"""`gpuload compile`: fills numba's cache with the CPU's kernels, by running small loaders that need them."""

import argparse
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from gpuload.columns.specs import Column, Stack
from gpuload.dataset.dataset import Dataset
from gpuload.loader.loader import Loader
from gpuload.selftest import every_kind, samples

# Each pair of types has kernels of its own. The table of `every_kind` has some others.
_CASTS = [
    *((dtype, dtype) for dtype in ("int8", "int16", "int32", "int64")),  # which serve the floats of those sizes too
    *((source, "float32") for source in ("float64", "int32", "int64")),
    *(("int32", "int64"), ("int64", "int32"), ("float32", "bfloat16"), ("float32", "float16")),
]


def run(args: argparse.Namespace) -> None:
    print("Compiling the CPU's kernels. That takes a few minutes, unless they are in numba's cache.", flush=True)
    start = time.perf_counter()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        data = Dataset(every_kind.write(folder / "every_kind"))
        jobs: list[tuple[Any, dict[str, Any]]] = [
            samples.make_source(sample_kind, data, 8) for sample_kind in samples.KINDS
        ]
        jobs += [(data, {"columns": every_kind.COLUMNS, "decoder": decoder}) for decoder in ("auto", "arrow")]
        jobs += [_casting_job(folder / "casts.parquet")]
        for source, options in jobs:
            options.setdefault("batch_size", 8)
            with Loader(source, shuffle=True, device="cpu", rank=0, world_size=1, **options) as loader:
                list(loader)
    print(f"Done in {time.perf_counter() - start:.0f} s.")


def _casting_job(path: Path) -> tuple[Dataset, dict[str, Any]]:
    # A null makes even a column that needs no cast go through a kernel.
    values = {source: pa.array(np.ones(8, source), mask=np.arange(8) == 0) for source, _ in _CASTS}
    pq.write_table(pa.table({f"{source}_{copy}": values[source] for source in values for copy in range(2)}), path)
    columns: dict[str, Any] = {}
    for source, target in _CASTS:
        columns[f"one {source} to {target}"] = Column(f"{source}_0", dtype=target)
        columns[f"two {source} to {target}"] = Stack(f"{source}_*", dtype=target)
    return Dataset(path), {"columns": columns, "fill": 0, "cache": path.with_name("cache")}
