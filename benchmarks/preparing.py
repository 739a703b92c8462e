"""`prepare` beside pyarrow, dask.dataframe and `datasets`. It needs the packages of the group `peers`.

Each job runs in a process of its own, as `python -m benchmarks.preparing JOB SOURCE TARGET`. The clock starts after
that process's imports, and covers the start of any workers. Every output is checked for all its rows and columns.
"""

import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from benchmarks.report import Figure
from benchmarks.workloads import THREADS, WINDOW_GROUPS

DOCUMENTS, VOCABULARY = 200_000, 30_000
_NOISE = 1.15  # allowed for in the two ratios of growth
_ENVIRONMENT = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "HF_DATASETS_DISABLE_PROGRESS_BARS": "1"}

Job = Callable[[Path, Path], object]


class Timing(NamedTuple):
    seconds: float
    peak_bytes: float  # of the job's own process, above what its imports took


def measure_shuffle(name: str, folder: Path, repeats: int) -> Iterator[Figure]:
    if name == "clicks":
        seconds = _race(["prepare_shuffle", "pyarrow_copy"], folder, repeats, _column_sums(folder))
        yield _ratio("clicks: shuffle, over pyarrow's plain copy", *seconds, at_most=2.5)


def measure_peers(name: str, folder: Path, repeats: int) -> Iterator[Figure]:
    if name != "clicks":
        return
    seconds = _race(["prepare_shuffle", "dask_shuffle"], folder, repeats, _column_sums(folder))
    yield _ratio("clicks: shuffle, over dask.dataframe's", *seconds, at_most=1)
    with tempfile.TemporaryDirectory() as head:  # `datasets` takes minutes for a million rows of this many columns
        pq.write_table(pq.ParquetFile(min(folder.glob("*.parquet"))).read_row_group(0), Path(head, "a.parquet"))
        seconds = _race(["prepare_shuffle", "datasets_shuffle"], Path(head), repeats, _column_sums(Path(head)))
    yield _ratio("clicks, one row group: shuffle, over datasets'", *seconds, at_most=1)


def measure_growth(name: str, folder: Path, repeats: int) -> Iterator[Figure]:
    if name != "clicks":
        return
    sums = _column_sums(folder)
    with tempfile.TemporaryDirectory() as more:
        for copy in range(10):
            for path in folder.glob("*.parquet"):
                os.symlink(path.resolve(), Path(more, f"{copy}-{path.name}"))
        small = _run("prepare_shuffle", folder, sums)
        large = _run("prepare_shuffle", Path(more), {column: 10 * total % 2**64 for column, total in sums.items()})
    detail = f"{large.peak_bytes / 1e6:.0f} MB against {small.peak_bytes / 1e6:.0f} MB"
    yield Figure(
        "clicks: shuffle's memory for 10 times the files",
        large.peak_bytes / small.peak_bytes,
        "x",
        detail,
        at_most=_NOISE,
    )
    yield _ratio("clicks: shuffle's time for 10 times the files", large.seconds, small.seconds, at_most=10 * _NOISE)


def measure_tokenising(name: str, folder: Path, repeats: int) -> Iterator[Figure]:
    if name != "tokens":  # it has data of its own, so once is enough
        return
    with tempfile.TemporaryDirectory() as scratch:
        sums = _write_text(Path(scratch))
        for kind in "python", "rust":
            seconds = _race([f"prepare_{kind}", f"datasets_{kind}"], Path(scratch), repeats, sums)
            yield _ratio(f"text: tokenising in {kind.title()}, over datasets.map", *seconds, at_most=1)


def measure_accuracy(name: str, folder: Path, repeats: int) -> Iterator[Figure]:
    """Train on the 100-class data of the suite `accuracy`, which is stored in order of its label."""
    if name != "clicks":
        return
    import gpuload as gl  # not at the top, so that the peers' processes do without it
    from benchmarks import accuracy

    with tempfile.TemporaryDirectory() as scratch:
        held_out, seeds = accuracy._write(raw := Path(scratch, "sorted.parquet"), 100), range(min(repeats, 5))

        def median(sources: list[Path], groups: int) -> float:
            runs = zip(map(str, sources), seeds, strict=True)
            return statistics.median(
                100 * accuracy._accuracy(path, 100, groups, seed, *held_out) for path, seed in runs
            )

        prepared = [Path(scratch, str(seed)) for seed in seeds]
        for seed, path in enumerate(prepared):
            gl.prepare(raw, path, shuffle=True, seed=seed)
        full = median([raw] * len(seeds), accuracy.GROUPS)
        with warnings.catch_warnings(action="ignore", category=gl.LoaderWarning):  # of a window below a row group
            after = median(prepared, WINDOW_GROUPS)
        yield Figure("100 classes: accuracy with a full shuffle", full, "%")
        yield Figure("100 classes: with a window of 4,000 rows", median([raw] * len(seeds), WINDOW_GROUPS), "%")
        yield Figure("100 classes: with that window, after prepare", after, "%", at_least=full - 1)


def _ratio(name: str, ours: float, other: float, at_most: float) -> Figure:
    return Figure(name, ours / other, "x", f"{ours:.1f} s against {other:.1f} s", at_most=at_most)


def _race(jobs: list[str], source: Path, repeats: int, sums: dict[str, int]) -> list[float]:
    """Run the jobs in turn, and return the median seconds of each."""
    rounds = [[_run(job, source, sums).seconds for job in jobs] for _ in range(min(repeats, 3))]
    return [statistics.median(seconds) for seconds in zip(*rounds, strict=True)]


def _run(job: str, source: Path, sums: dict[str, int]) -> Timing:
    with tempfile.TemporaryDirectory() as scratch:
        command = [sys.executable, "-m", "benchmarks.preparing", job, str(source), f"{scratch}/out"]
        environment = os.environ | _ENVIRONMENT | {"HF_HOME": f"{scratch}/hf", "DASK_TEMPORARY_DIRECTORY": scratch}
        output = subprocess.run(
            command, check=True, stdout=subprocess.PIPE, env=environment, cwd=Path(__file__).parents[1]
        )
        if _column_sums(Path(scratch, "out")) != sums:
            raise AssertionError(f"{job} lost or changed rows")
        return Timing(*json.loads(output.stdout))


def _column_sums(folder: Path) -> dict[str, int]:
    """Add up the bits of each column, which does not depend on the order of the rows."""
    sums: dict[str, int] = {}
    for path in [*folder.glob("*.parquet"), *folder.glob("*.arrow")]:
        batches = pq.ParquetFile(path).iter_batches() if path.suffix == ".parquet" else pa.ipc.open_stream(path)
        for batch in batches:
            for name, column in zip(batch.schema.names, batch.columns, strict=True):
                values = (pc.list_flatten(column) if pa.types.is_list(column.type) else column).to_numpy()
                sums[name] = (sums.get(name, 0) + int(values.view(f"u{values.itemsize}").sum(dtype=np.uint64))) % 2**64
    return sums


def _words() -> list[str]:
    return [np.base_repr(number * 7919, 36).lower() for number in range(VOCABULARY)]


def _write_text(folder: Path) -> dict[str, int]:
    """Documents of about 270 words, whose frequencies follow Zipf's law. Returns the sum of their tokens."""
    rng, words, total = np.random.default_rng(0), pa.array(_words()), 0
    for file in range(4):
        offsets = np.append(0, np.clip(rng.lognormal(5.3, 0.8, DOCUMENTS // 4), 4, 2048).astype(np.int32).cumsum())
        ids = (VOCABULARY ** rng.random(offsets[-1]) - 1).astype(np.int32)
        text = pc.binary_join(pa.ListArray.from_arrays(offsets.astype(np.int32), words.take(ids)), " ")
        pq.write_table(pa.table({"text": text}), folder / f"part-{file}.parquet", row_group_size=5000)
        total += int(ids.sum(dtype=np.int64))
    return {"input_ids": total}


def _tokeniser(kind: str) -> Callable[[list[str]], list[list[int]]]:
    vocabulary = {word: number for number, word in enumerate(_words())}
    if kind == "python":
        return lambda texts: [[vocabulary[word] for word in text.split()] for text in texts]
    from tokenizers import Tokenizer, models, pre_tokenizers

    tokeniser = Tokenizer(models.WordPiece(vocabulary, unk_token="0"))
    tokeniser.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    return lambda texts: [encoding.ids for encoding in tokeniser.encode_batch_fast(texts)]


def _prepare(kind: str) -> Job:
    from unittest import mock

    import gpuload.preparing.workers  # noqa: F401  It is imported on first use, and the peers' imports are not timed.
    from gpuload import Transform, prepare
    from gpuload.storage import strays

    mock.patch.object(strays, "check_links").start()  # the larger source repeats files by links
    options: dict[str, Any] = {"shuffle": True}
    if kind != "shuffle":
        encode, schema = _tokeniser(kind), {"input_ids": pa.list_(pa.int32())}  # the type that `datasets` chooses
        options = {
            "transform": Transform(lambda table: {"input_ids": encode(table["text"].to_pylist())}, schema=schema)
        }
    return lambda source, target: prepare(source, target, workers=THREADS, progress=False, **options)


def _pyarrow(kind: str) -> Job:
    def copy(source: Path, target: Path) -> None:
        def copy_file(path: Path) -> None:
            file = pq.ParquetFile(path)
            with pq.ParquetWriter(target / path.name, file.schema_arrow) as writer:
                for group in range(file.num_row_groups):
                    writer.write_table(file.read_row_group(group, use_threads=False))

        target.mkdir()
        with ThreadPoolExecutor(THREADS) as pool:
            list(pool.map(copy_file, source.glob("*.parquet")))

    return copy


def _dask(kind: str) -> Job:
    import dask.dataframe as dd

    def add_keys(frame: Any, partition_info: Any = None) -> Any:
        rng = np.random.default_rng(partition_info["number"] if partition_info else 0)
        return frame.assign(key=rng.integers(0, 2**63, len(frame)))

    def shuffle(source: Path, target: Path) -> None:
        frame = dd.read_parquet(source).map_partitions(add_keys).shuffle("key", ignore_index=True)
        frame = frame.map_partitions(lambda part: part.sort_values("key").drop(columns="key"))
        frame.to_parquet(target, write_index=False, compute_kwargs={"num_workers": THREADS})

    return shuffle


def _datasets(kind: str) -> Job:
    import datasets

    def load(source: Path) -> Any:
        files = sorted(map(str, source.glob("*.parquet")))
        return datasets.Dataset.from_parquet(files, num_proc=THREADS if len(files) > 1 else None)

    def shuffle(source: Path, target: Path) -> None:
        target.mkdir()
        load(source).shuffle(seed=0).flatten_indices(num_proc=THREADS).to_parquet(target / "all.parquet")

    if kind == "shuffle":
        return shuffle
    encode = _tokeniser(kind)

    def tokenise(source: Path, target: Path) -> None:
        """The result stays in its Arrow cache, and is not exported as Parquet."""
        target.mkdir()
        options = {"batched": True, "num_proc": THREADS, "remove_columns": ["text"]}
        for file in load(source).map(lambda rows: {"input_ids": encode(rows["text"])}, **options).cache_files:
            shutil.move(file["filename"], target)

    return tokenise


def _status(field: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * next(int(line.split()[1]) for line in lines if line.startswith(field))


if __name__ == "__main__":
    library, _, kind = sys.argv[1].partition("_")
    job = {"prepare": _prepare, "pyarrow": _pyarrow, "dask": _dask, "datasets": _datasets}[library](kind)
    resident, started = _status("VmRSS"), time.perf_counter()
    job(Path(sys.argv[2]), Path(sys.argv[3]))
    print(json.dumps([time.perf_counter() - started, _status("VmHWM") - resident]))
