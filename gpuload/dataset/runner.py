"""Running a function on each of a data set's files, on local threads or on a Dask cluster."""

import functools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

from gpuload.storage.files import File
from gpuload.threads import thread_imap, thread_map
from gpuload.transform.pickling import pickle_for_workers, unpickle_on_worker
from gpuload.transform.progress import progress_bar

if TYPE_CHECKING:
    from gpuload.cluster.connection import Cluster

T = TypeVar("T")

_MOST_LOCAL_THREADS = 8
_FOOTER_REQUESTS, _SCAN_REQUESTS = 64, 16  # how many requests a remote store gets at once

# The command line sets this to show progress bars. It is given the results, their number and the work's name.
progress_hook: ContextVar[Callable[[Iterable[Any], int, str], Iterable[Any]]] = ContextVar("watcher")


@dataclass(frozen=True)
class FileRunner:
    """Each of the `jobs` is a file, or a tuple that starts with one. Results come in the order of the jobs."""

    cluster: "Cluster | None"
    slow_unit: str | None = None  # set if the jobs run a transform: what a job is, for the progress bar that they get

    def map_footers(self, function: Callable[[Any], T], jobs: Sequence[Any]) -> Iterator[T]:
        """Run a function that reads only a footer."""
        return self._run("footers", function, jobs, requests=_FOOTER_REQUESTS, jobs_per_task=_FOOTER_REQUESTS)

    def scan(self, name: str, function: Callable[[int, Any], T], jobs: Sequence[Any]) -> Iterator[T]:
        """Run a function that reads rows. Its first argument is the number of threads that it may use."""
        threads = 1 if self.cluster else max(1, _thread_count(jobs, _SCAN_REQUESTS) // max(1, len(jobs)))
        return self._run(
            name,
            functools.partial(function, threads),
            jobs,
            requests=_SCAN_REQUESTS,
            jobs_per_task=1 if self.slow_unit else 1 + min(15, len(jobs) // 256),
        )

    def _run(
        self, name: str, function: Callable[[Any], T], jobs: Sequence[Any], *, requests: int, jobs_per_task: int
    ) -> Iterator[T]:
        results: Iterable[T]
        if self.cluster:
            task = functools.partial(_dask_task, pickle_for_workers(function), requests)
            batches = (jobs[start : start + jobs_per_task] for start in range(0, len(jobs), jobs_per_task))
            results = (result for batch in self.cluster.map(name, task, batches) for result in batch)
        else:
            results = thread_imap(f"gpuload-{name}", _thread_count(jobs, requests), function, jobs)
        if self.slow_unit:
            results = progress_bar(results, len(jobs), f"transform, for the {name}", self.slow_unit)
        elif show_progress := progress_hook.get(None):
            results = show_progress(results, len(jobs), name)
        return iter(results)


def _dask_task(pickled_function: bytes, requests: int, jobs: Sequence[Any]) -> list[Any]:
    return thread_map("gpuload-task", _thread_count(jobs, requests), unpickle_on_worker(pickled_function), jobs)


def _thread_count(jobs: Sequence[Any], requests: int) -> int:
    is_remote = any((job if isinstance(job, File) else job[0]).store.remote for job in jobs)
    return requests if is_remote else min(_MOST_LOCAL_THREADS, os.cpu_count() or 1)
