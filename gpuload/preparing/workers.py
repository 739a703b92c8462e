"""Choosing where the tasks run: on threads, in processes, or on the user's cluster."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial

import cloudpickle
import psutil

from gpuload.cluster import executors
from gpuload.cluster.connection import Cluster
from gpuload.cluster.executors import CORES
from gpuload.errors import OptionTypeError, one_line, warn
from gpuload.preparing import tasks
from gpuload.preparing.source import TransformCost
from gpuload.preparing.stages import Execute
from gpuload.preparing.tasks import PrepareJob, PrepareTask

_WORTH_PROCESSES_SECONDS = 4  # Starting them takes a second or two.
_BUSY_SHARE = 0.7  # A function that keeps this share of the workers' cores busy is not held back by the GIL.
_TASK_COPIES = 5  # A worker's memory, in units of the rows of a task.


@contextmanager
def start_workers(
    job: PrepareJob, cluster: Cluster | None, workers: int | None, cost: TransformCost
) -> Iterator[Execute]:
    """Arrow releases the GIL, so threads will do unless a transform is slow and leaves cores idle."""
    if cluster:
        pickled_job = _pickle(job)
        try:
            yield _bind(partial(executors.run_on_cluster, cluster), partial(tasks.run_pickled_task, pickled_job))
        finally:
            cluster.run_on_workers(tasks.forget_job)
        return
    count = workers or max(1, min(CORES, psutil.virtual_memory().available // (_TASK_COPIES * job.limits.task)))
    with executors.local_threads(count) as run_on_threads:
        on_threads = _bind(run_on_threads, partial(tasks.run_task, job))
        if count == 1 or cost.seconds < _WORTH_PROCESSES_SECONDS or cost.cores > _BUSY_SHARE * count:
            yield on_threads
            return
        try:
            pickled_job = _pickle(job)
        except OptionTypeError as error:
            warn(f"{error} It runs on threads instead, which is slower if it holds the GIL.")
            yield on_threads
            return

        def execute(stage: Mapping[str, PrepareTask], on_receipt: Callable[[str, bytes], None]) -> None:
            if not any(isinstance(task, tasks.ReadTask) for task in stage.values()):
                return on_threads(stage, on_receipt)
            processes, watch_parent = min(count, len(stage)), partial(tasks.exit_with_parent, os.getpid())
            with executors.local_processes(processes, max(1, CORES // processes), watch_parent) as run:
                return _bind(run, partial(tasks.run_pickled_task, pickled_job))(stage, on_receipt)

        yield execute


def _bind(run: executors.RunTasks, run_task: Callable[[str, PrepareTask], bytes]) -> Execute:
    def execute(stage: Mapping[str, PrepareTask], on_receipt: Callable[[str, bytes], None]) -> None:
        run({name: partial(run_task, name, task) for name, task in stage.items()}, on_receipt)

    return execute


def _pickle(job: PrepareJob) -> bytes:
    try:
        return bytes(cloudpickle.dumps(job))
    except Exception as error:
        raise OptionTypeError(
            f"The transform cannot be pickled for other processes: {one_line(error)!r}. Have it open files, locks and "
            "connections itself."
        ) from error
