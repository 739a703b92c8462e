"""What the training thread sees, and the jobs in which making tensors is most of the work."""

import functools
import statistics
import time
from collections.abc import Iterator
from pathlib import Path

import gpuload as gl
from benchmarks import jobs, throughput
from benchmarks.peers import by_hand
from benchmarks.peers.job import Job
from benchmarks.report import Figure
from benchmarks.workloads import WORKLOADS

_EPOCHS = 2


def measure_waits(name: str, folder: Path, repeats: int) -> Iterator[Figure]:
    """A step sleeps, as one that waits for a GPU does, for twice the time that the loader needs for a batch."""
    data, takes, drops = gl.Dataset(folder), [], []
    step = 2 * WORKLOADS[name].batch_size / statistics.median(throughput.epochs(name, data, 4)[1:])
    with jobs.loader(name, data) as loader:
        late = 0.0
        for _ in range(_EPOCHS):
            batches = iter(loader)
            for _ in range(len(loader)):
                start = time.perf_counter()
                batch = next(batches)
                taken = time.perf_counter()
                time.sleep(max(0, step - late))  # so that oversleeping does not lengthen steps
                slept = time.perf_counter()
                del batch
                takes.append(taken - start)
                drops.append(time.perf_counter() - slept)
                late += slept - taken - step
        stats = loader.stats()
    detail = f"the mean is {1e6 * statistics.mean(takes[1:]):.0f} us"
    yield Figure(f"{name}: taking a batch", 1e6 * statistics.median(takes), "us", detail, at_most=20)
    detail = f"the mean is {1e6 * statistics.mean(drops):.0f} us"
    yield Figure(f"{name}: freeing its tensors", 1e6 * statistics.median(drops), "us", detail)
    waited = 100 * (stats.waited - stats.startup) / (stats.elapsed - stats.startup)
    detail = f"{_EPOCHS} epochs of {1e3 * step:.2f} ms steps, from the first batch on"
    yield Figure(f"{name}: waiting, with a step of twice the loader's time", waited, "%", detail, at_most=1)


def measure_tensors(name: str, folder: Path, repeats: int) -> Iterator[Figure]:
    data = gl.Dataset(sorted(folder.glob("*.parquet"))[: 2 if name == "clicks" else None])
    theirs = functools.partial(by_hand.epoch, Job(name, data.files, folder))
    cases = {"batches of 32": ({"batch_size": 32}, {"batch_size": 32})}
    if name == "wide":
        cases["500 columns delivered apart"] = {"columns": None, "fill": 0}, {"apart": True}
    for label, (options, by_hand_options) in cases.items():

        def run(options: dict = options, by_hand_options: dict = by_hand_options) -> tuple[float, float]:
            ours = throughput.epochs(name, data, 1, **options)[0]
            return ours, throughput.rate(lambda: throughput.count_rows(theirs(**by_hand_options)), len(data))

        with jobs.loader(name, data, **options) as loader:
            next(iter(loader))  # which loads the kernels
        yield throughput.ratio(f"{name}: {label} over hand-written", [run() for _ in range(min(repeats, 5))], 1)
