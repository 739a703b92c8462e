"""One workload through every contender: checked first, and then timed in turn."""

import collections
import functools
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from benchmarks.peers.contenders import CONTENDERS
from benchmarks.peers.job import checksums, stored
from benchmarks.peers.process import Failure, Process
from benchmarks.workloads import WORKLOADS

_EPOCH_SECONDS = 6  # a slow contender gets as many files as it reads in about this, and at least one


@dataclass
class Result:
    workload: str
    contender: str
    version: str = ""
    failure: str | None = None
    files: int = 0
    convert_seconds: float | None = None
    peak_bytes: int = 0
    runs: list[dict[str, float]] = field(default_factory=list)  # rate, first and groups


def race(name: str, folder: Path, scratch: Path, processes: Mapping[str, Process], repeats: int) -> list[Result]:
    files = sorted(map(str, folder.glob("*.parquet")))
    results = [Result(name, contender) for contender in processes]

    def ask(result: Result, action: str, watch: bool = False) -> Any:
        own = scratch / f"{list(processes).index(result.contender)}-{result.files}"
        return processes[result.contender].ask(action, name, files[: result.files], str(own), watch=watch)

    def check(result: Result, count: int) -> float:
        result.files = count
        if CONTENDERS[result.contender].convert:
            result.convert_seconds = ask(result, "convert")
        start = time.perf_counter()
        compare(ask(result, "check", watch=True), files[:count])
        return time.perf_counter() - start

    def qualify(result: Result) -> None:
        process, result.version = processes[result.contender], ask(result, "import")
        before, seconds = process.memory(), check(result, 1)
        if seconds < _EPOCH_SECONDS * 2:  # without the check, and with its code warm
            seconds = WORKLOADS[name].rows_per_file / ask(result, "time")["rate"]
        if (count := min(len(files), int(_EPOCH_SECONDS / seconds))) > 1:
            check(result, count)
        result.peak_bytes = process.peak - before

    def each(step: Callable[[Result], object]) -> None:
        for result in (own for own in results if not own.failure):
            try:
                step(result)
            except Failure as failure:
                result.failure, result.runs = str(failure), []
                processes[result.contender].close()

    each(qualify)
    for _ in range(repeats):
        each(lambda result: result.runs.append(ask(result, "time")))
    return results


def compare(sums: Mapping[str, int], files: list[str]) -> None:
    """Fail unless these are the checksums of the files' rows."""
    for key in _stored_sums(files[0]):
        if key not in sums:
            raise Failure(f"drops {key!r}")
        if sums[key] != sum(_stored_sums(path)[key] for path in files) % 2**64:
            raise Failure(f"changes {key!r}")


@functools.cache
def _stored_sums(path: str) -> Mapping[str, int]:
    sums = collections.Counter[str]()
    for batch in stored([path]):
        sums.update(checksums(batch))
    return sums
