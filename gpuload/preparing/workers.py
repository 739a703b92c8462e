"""Choosing where the tasks run: on threads, in processes, or on the user's cluster."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial

import psutil

from gpuload.cluster import executors
from gpuload.cluster.connection import Cluster
from gpuload.cluster.executors import CORES
from gpuload.errors import OptionTypeError, one_line, warn
from gpuload.preparing import tasks
from gpuload.preparing.probe import UnseenValueError
from gpuload.preparing.stages import Execute
from gpuload.preparing.tasks import PrepareJob, PrepareTask
from gpuload.transform.pickling import pickle_for_workers

_WORTH_PROCESSES_SECONDS = 4  # Starting them takes a second or two.
_BUSY_SHARE = 0.7  # A function that keeps this share of the workers' cores busy is not held back by the GIL.
_TASK_COPIES = 5  # A worker's memory, in units of the rows of a task.


@contextmanager
def start_workers(job: PrepareJob, cluster: Cluster | None, workers: int | None) -> Iterator[Execute]:
    if cluster:
        run_task = partial(tasks.run_pickled_task, pickle_for_workers(job))
        try:
            yield _bind(partial(executors.run_on_cluster, cluster), run_task)
        finally:
            cluster.run_on_workers(tasks.forget_job)
        return
    count = workers or max(1, min(CORES, psutil.virtual_memory().available // (_TASK_COPIES * job.limits.task)))
    pickled_job = _pickle_or_warn(job) if _is_worth_processes(job, count) else None
    with executors.local_threads(count) as run_on_threads:

        def execute(stage: Mapping[str, PrepareTask], on_receipt: Callable[[str, bytes], None]) -> None:
            is_read = any(isinstance(task, tasks.ReadTask) for task in stage.values())
            if not (pickled_job and is_read and _try_processes(pickled_job, count, stage, on_receipt)):
                _bind(run_on_threads, partial(tasks.run_task, job))(stage, on_receipt)

        yield execute


def _try_processes(
    pickled_job: bytes, count: int, stage: Mapping[str, PrepareTask], on_receipt: Callable[[str, bytes], None]
) -> bool:
    """Run a stage in processes, unless they would not run the same function as this one. Return whether they did."""
    processes, watch_parent = min(count, len(stage)), partial(tasks.exit_with_parent, os.getpid())
    try:
        with executors.local_processes(processes, max(1, CORES // processes), watch_parent) as run:
            _bind(run, partial(tasks.run_pickled_task, pickled_job, is_local=True))(stage, on_receipt)
    except UnseenValueError as error:
        name = str(error).partition("\n")[0]  # Dask appends the worker's traceback
        warn(
            f"transform uses {name!r}, which differs in a process that imports its module anew. So it runs on threads, "
            "which is slower if it holds the GIL. Pass such values with functools.partial."
        )
        return False
    return True


def _is_worth_processes(job: PrepareJob, workers: int) -> bool:
    """Arrow releases the GIL, so threads will do unless a transform is slow and leaves cores idle."""
    if not job.probe or workers == 1:
        return False
    seconds = job.probe.seconds_per_row * job.reader.total_rows
    return seconds >= _WORTH_PROCESSES_SECONDS and job.probe.cores <= _BUSY_SHARE * workers


def _bind(run: executors.RunTasks, run_task: Callable[[str, PrepareTask], bytes]) -> Execute:
    def execute(stage: Mapping[str, PrepareTask], on_receipt: Callable[[str, bytes], None]) -> None:
        run({name: partial(run_task, name, task) for name, task in stage.items()}, on_receipt)

    return execute


def _pickle_or_warn(job: PrepareJob) -> bytes | None:
    try:
        return pickle_for_workers(job)
    except OptionTypeError as error:
        warn(
            "transform cannot be pickled for other processes, so it runs on threads, which is slower if it holds the "
            f"GIL. Make what cannot be pickled inside it. pickle said: {one_line(error.__cause__ or error)!r}"
        )
    return None
