"""Fitting features, the specs for recommenders, and serving, each as a ratio to something simpler in the same run.

python -m benchmarks.features DIR [PART ...] [--repeats N]
"""

import argparse
import contextlib
import functools
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

import gpuload as gl
from benchmarks import workloads
from benchmarks.report import Figure
from benchmarks.workloads import THREADS
from gpuload.selftest.loaders import to_comparable

VOCABULARY_TARGET, SERVING_TARGET_MS = 1.2, 1.0
_SERVED_ROWS, _CALLS = 100, 300
_HISTORIES, _WIDTH = 400_000, 8


def _seconds(job: Callable[[], object]) -> float:
    start = time.perf_counter()
    job()
    return time.perf_counter() - start


def _ratio(name: str, ours: Callable[[], Any], other: Callable[[], Any], repeats: int, **target: float) -> Figure:
    """Time the two in turn. Call each once before, to load its kernels and warm the page cache."""
    runs = [(_seconds(ours), _seconds(other)) for _ in range(repeats)]
    ratios, seconds = [a / b for a, b in runs], list(map(statistics.median, zip(*runs, strict=True)))
    detail = f"from {min(ratios):.2f} to {max(ratios):.2f}; {seconds[0]:.3g} s against {seconds[1]:.3g} s"
    return Figure(name, statistics.median(ratios), "", detail, **target)


def _by_pyarrow(folder: Path, names: list[str], function: Callable[[pa.ChunkedArray], Any]) -> dict[str, Any]:
    """One pass: read the columns into memory, and apply a function to each, on as many threads as gpuload has."""
    with ThreadPoolExecutor(THREADS) as pool:
        return dict(zip(names, pool.map(function, pq.read_table(folder, columns=names).columns), strict=True))


def measure_vocabularies(root: Path, repeats: int) -> Iterator[Figure]:
    """pyarrow only counts. It neither ranks the values nor makes lists of them."""
    names = [f"cat_{i}" for i in range(26)]
    for workload in "clicks", "criteo":
        data = gl.Dataset(folder := workloads.write(workload, root))

        def count(folder: Path = folder) -> dict[str, Any]:
            return _by_pyarrow(folder, names, pc.value_counts)

        found, counted = data.vocabulary(names), count()
        for name in names:
            counts = counted[name].field("counts").take(pc.index_in(pa.array(found[name]), counted[name].field(0)))
            if len(counts) != len(counted[name]) or counts.null_count or (np.diff(counts.to_numpy()) > 0).any():
                raise SystemExit(f"the vocabulary of {name} disagrees with pyarrow's counts")
        del found, counted
        label = f"{workload}: 26 vocabularies, over pyarrow's counts"
        yield _ratio(label, functools.partial(data.vocabulary, names), count, repeats, at_most=VOCABULARY_TARGET)


def measure_statistics(root: Path, repeats: int) -> Iterator[Figure]:
    data, names = gl.Dataset(folder := workloads.write("clicks", root)), [f"dense_{i}" for i in range(13)]
    for label, quantiles in ("statistics", []), ("with 3 quantiles", [0.25, 0.5, 0.75]):

        def describe(column: pa.ChunkedArray, quantiles: list[float] = quantiles) -> tuple[Any, ...]:
            return pc.stddev(column), pc.mean(column), pc.min_max(column), quantiles and pc.tdigest(column, quantiles)

        ours = functools.partial(data.statistics, names, quantiles=quantiles)
        theirs = functools.partial(_by_pyarrow, folder, names, describe)
        if not np.allclose([one["std"] for one in ours().values()], [one[0].as_py() for one in theirs().values()]):
            raise SystemExit("the statistics disagree with pyarrow's")
        yield _ratio(f"clicks: 13 columns, {label}, over pyarrow's", ours, theirs, repeats)


def measure_serving(root: Path, repeats: int) -> Iterator[Figure]:
    for workload in "clicks", "criteo":
        data = gl.Dataset(workloads.write(workload, root))
        table = pa.Table.from_batches([next(pq.ParquetFile(data.files[0]).iter_batches(_SERVED_ROWS))])
        dense = gl.Stack("dense_*", dtype="float32", fill=0)
        jobs = {"hashed": (table, {"dense": dense, "sparse": gl.Stack(gl.Hashed("cat_*", 10**6))})}
        if workload == "clicks":
            jobs = {"ids as they are": (table, {"dense": dense, "sparse": gl.Stack("cat_*")})} | jobs
            jobs["hashed, from Python rows"] = table.to_pylist(), jobs["hashed"][1]
            with contextlib.suppress(ImportError):
                jobs["hashed, from pandas"] = table.to_pandas(), jobs["hashed"][1]
        else:
            words = gl.Dataset(data.files[0]).vocabulary("cat_*", min_count=2)
            ids = [gl.Category(name, words[name], unknown=len(words[name])) for name in words]
            jobs["26 vocabularies, Jagged"] = table, {"dense": dense, "sparse": gl.Jagged(ids)}
        for label, (given, columns) in jobs.items():
            serve = functools.partial(gl.to_batch, given, columns, schema=data.schema)
            with gl.Loader(data, _SERVED_ROWS, columns=columns, device="cpu") as loader:
                if to_comparable(serve()) != to_comparable(next(iter(loader))):
                    raise SystemExit("to_batch disagrees with the loader")
            times = 1000 * np.array([_seconds(serve) for _ in range(_CALLS * repeats)])
            detail = f"{np.quantile(times, 0.99):.2f} ms at the 99th percentile"
            target = SERVING_TARGET_MS if workload == "clicks" and not isinstance(given, list) else None
            yield Figure(f"{workload}: to_batch, {label}", float(np.median(times)), "ms", detail, at_most=target)


def _write_histories(path: Path) -> None:
    """The same items in a list, a list of structs and a map; and the same floats in a list and a list of vectors."""
    rng = np.random.default_rng(0)
    offsets = np.append(0, rng.integers(0, 40, _HISTORIES).cumsum()).astype(np.int32)
    items = (1e6 ** rng.random(offsets[-1]) - 1).astype(np.int32)
    times, floats = np.arange(len(items)), rng.standard_normal(len(items) * _WIDTH, np.float32)
    columns = {
        "items": pa.ListArray.from_arrays(offsets, items),
        "events": pa.ListArray.from_arrays(offsets, pa.StructArray.from_arrays([times, items], ["time", "item"])),
        "by_time": pa.MapArray.from_arrays(offsets, times, items),
        "floats": pa.ListArray.from_arrays(offsets * _WIDTH, floats),
        "vectors": pa.ListArray.from_arrays(offsets, pa.FixedSizeListArray.from_arrays(floats, _WIDTH)),
    }
    pq.write_table(pa.table(columns), path, row_group_size=_HISTORIES // 20)


def _epoch(data: gl.Dataset, spec: Any, batch_size: int) -> Callable[[], None]:
    def run() -> None:
        options = {"shuffle": True, "workers": THREADS, "device": "cpu", "shuffle_window": len(data) // 8}
        with gl.Loader(data, batch_size, columns={"x": spec, "row": gl.Index()}, **options) as loader:
            if sum(len(batch["row"]) for batch in loader) != len(data):
                raise SystemExit("an epoch lost rows")

    run()
    return run


def measure_specs(root: Path, repeats: int) -> Iterator[Figure]:
    clicks, wide = (gl.Dataset(workloads.write(name, root)) for name in ("clicks", "wide"))
    pairs = [[f"cat_{i}", f"cat_{i + 13}"] for i in range(13)]
    crosses, hashes = gl.Stack([gl.Crossed(pair, 10**6) for pair in pairs]), gl.Stack(gl.Hashed("cat_*", 10**6))
    own_fills, one_fill = (gl.Stack("f_*", dtype="float32", fill=f) for f in ({f"f_{i}": i for i in range(500)}, 0))
    with tempfile.TemporaryDirectory() as folder:
        _write_histories(path := Path(folder, "histories.parquet"))
        lists = gl.Dataset(path)
        for label, data, spec, simpler, batch_size in [
            ("clicks: 13 crosses, over their 26 columns hashed", clicks, crosses, hashes, 8192),
            ("wide: 500 fills, over one", wide, own_fills, one_fill, 512),
            (
                "a field of a list of structs, over a list",
                lists,
                gl.Padded(("events", "item")),
                gl.Padded("items"),
                1024,
            ),
            ("a map's values, over a list", lists, gl.Padded(("by_time", "value")), gl.Padded("items"), 1024),
            ("lists of 8 floats in a list, over a flat list", lists, gl.Padded("vectors"), gl.Padded("floats"), 1024),
        ]:
            yield _ratio(label, _epoch(data, spec, batch_size), _epoch(data, simpler, batch_size), repeats)


PARTS = {
    "vocabularies": measure_vocabularies,
    "statistics": measure_statistics,
    "serving": measure_serving,
    "specs": measure_specs,
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("root", type=Path, help="where the workloads are kept")
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()
    if unknown := set(args.parts) - set(PARTS):
        parser.error(f"there is no part {unknown.pop()!r}")
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:THREADS])
    pa.set_cpu_count(THREADS)
    missed = False
    for part in args.parts or PARTS:
        for figure in PARTS[part](args.root, args.repeats):
            print(figure, flush=True)
            missed |= figure.missed
    return missed


if __name__ == "__main__":
    raise SystemExit(main())
