"""Running independent tasks under Dask's schedulers: on local threads, on local processes, or on a cluster."""

import os
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import BrokenExecutor, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any, Protocol

import dask.local
import dask.multiprocessing
import dask.system
import dask.threaded
import distributed
import loky

from gpuload.cluster.connection import MAX_TASKS_IN_FLIGHT, Cluster, timeout_seconds
from gpuload.errors import ClusterError, one_line

Tasks = Mapping[str, Callable[[], Any]]  # by name
OnResult = Callable[[str, Any], None]

CORES: int = dask.system.CPU_COUNT  # It heeds the process's affinity and a container's quota.
_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "RAYON_NUM_THREADS")


class RunTasks(Protocol):
    def __call__(self, tasks: Tasks, on_result: OnResult) -> None:
        """Run all the tasks, and pass each one's name and result to `on_result`. Raise the first error."""


@contextmanager
def local_threads(count: int) -> Iterator[RunTasks]:
    """One worker is the calling thread itself, where a debugger and Ctrl-C reach it."""
    if count == 1:
        yield partial(_run_locally, dask.local.get_sync)
        return
    with ThreadPoolExecutor(count, "gpuload-prepare") as pool:
        yield partial(_run_locally, partial(dask.threaded.get, pool=pool))


@contextmanager
def local_processes(count: int, threads_each: int, initializer: Callable[[], None]) -> Iterator[RunTasks]:
    """Unlike those of multiprocessing, loky's processes neither fork nor run the user's script again."""
    env = {name: os.environ.get(name, str(threads_each)) for name in _THREAD_VARIABLES}
    env["LOKY_MAX_MEMORY_LEAK_SIZE"] = (
        "1e18"  # or else it takes a large task's rows for a leak, and restarts the worker
    )
    pool = loky.ProcessPoolExecutor(count, initializer=initializer, env=env)
    try:
        yield partial(_run_locally, partial(dask.multiprocessing.get, pool=pool, chunksize=1, optimize_graph=False))
    except BrokenExecutor as error:
        raise ClusterError(
            "A worker process died. If memory ran out, call again with fewer "
            f"workers=. With workers=1, the work runs in this process. The pool said: {one_line(error)!r}"
        ) from error
    finally:
        pool.shutdown(kill_workers=True)


def run_on_cluster(cluster: Cluster, tasks: Tasks, on_result: OnResult) -> None:
    """Submit a few tasks for each of the cluster's threads at a time, since each carries its own copy of the job."""
    pending, token = deque[tuple[str, Any]](), os.urandom(8).hex()
    try:
        most_pending = max(MAX_TASKS_IN_FLIGHT, 4 * _count_threads(cluster))
        for number, (name, task) in enumerate(tasks.items(), 1):
            pending.append((name, cluster.submit((f"gpuload-{name.partition('-')[0]}-{token}", number), task)))
            while len(pending) >= most_pending or (pending and number == len(tasks)):
                oldest, future = pending.popleft()
                on_result(oldest, cluster.result(future, "the rows of one of prepare's tasks").value)
    finally:
        for _, future in pending:
            future.release()


@contextmanager
def connect(address: str) -> Iterator[distributed.Client]:
    try:
        client = distributed.Client(address, set_as_default=False)
    except (OSError, ValueError) as error:
        raise ClusterError(f"Cannot connect to a Dask scheduler at {address!r}: {one_line(error)!r}") from error
    with client:
        yield client


def _count_threads(cluster: Cluster) -> int:
    try:
        return sum(cluster.start(lambda client: client.scheduler.ncores()).result(timeout_seconds()).values())
    except OSError:  # waiting for the first result will say what is wrong
        return 0


def _run_locally(get: Callable[..., Any], tasks: Tasks, on_result: OnResult) -> None:
    def after_task(name: str, result: Any, *_: object) -> None:
        on_result(name, result)

    graph = {name: (task,) for name, task in tasks.items()}
    get(graph, list(graph), callbacks=[(None, None, None, after_task, None)])
