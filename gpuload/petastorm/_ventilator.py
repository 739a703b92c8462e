"""`reader.ventilator`: hands a reader's tasks to threads or processes, and returns their results in order."""

import functools
import itertools
import os
import pickle
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, Future
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import loky

from gpuload.finalizers import Finalizer
from gpuload.parquet.slices import ShardSlice
from gpuload.petastorm._worker import RowGroupTask, RowGroupWorker
from gpuload.petastorm.errors import NoDataAvailableError
from gpuload.plan.order import hash_key, permutation
from gpuload.threads import ThreadPool
from gpuload.transform.pickling import pickle_for_workers

_EXTRA_PREFETCH = 2  # This many tasks are submitted ahead, in addition to one for each worker.
_STOP_SECONDS = 10


@dataclass(frozen=True)
class TaskSchedule:
    """The order of a reader's tasks in each epoch."""

    row_groups: Sequence[ShardSlice]
    parts_per_group: int
    num_epochs: int | None
    seed: int
    shuffle_row_groups: bool
    shuffle_rows: bool

    @property
    def tasks_per_epoch(self) -> int:
        return len(self.row_groups) * self.parts_per_group

    def tasks(self, first_epoch: int) -> Iterator[tuple[int, RowGroupTask]]:
        """Yield each task with the number of its epoch."""
        count = self.tasks_per_epoch
        for epoch in itertools.islice(itertools.count(first_epoch), self.num_epochs if count else 0):
            order = (
                permutation(count, hash_key("shards", self.seed, epoch)).tolist()
                if self.shuffle_row_groups
                else range(count)
            )
            for number in order:
                group, part = divmod(number, self.parts_per_group)
                shuffle_key = hash_key("rows", self.seed, epoch, number) if self.shuffle_rows else None
                yield epoch, RowGroupTask(self.row_groups[group], part, shuffle_key)


class _WorkerPool(NamedTuple):
    submit: Callable[[RowGroupTask], Future[list[Any]]]
    close: Callable[[], Any]
    owner_pid: int


class Ventilator:
    """The pool starts when the first result is asked for. It ends with the pass, or when this object is dropped."""

    def __init__(self, worker: RowGroupWorker, schedule: TaskSchedule, *, pool_size: int, use_processes: bool) -> None:
        """If `pool_size` is 0, tasks run on the calling thread."""
        self._worker, self._schedule, self._pool_size = worker, schedule, pool_size
        problem, fix = "The transform or the predicate cannot be sent to processes", "Use reader_pool_type='thread'."
        self._pickled_worker = pickle_for_workers(worker, problem, fix) if use_processes else None
        self._pool: _WorkerPool | None = None
        self._last_epoch, self._stopped, self.consumed = -1, False, 0
        self.reset()

    def reset(self) -> None:
        """Start again, at the epoch after the last one that returned a result."""
        self._close_pool()
        self._tasks = self._schedule.tasks(self._last_epoch + 1)
        self._empty_results_in_a_row = 0
        self._queue: deque[tuple[int, RowGroupTask]] = deque()
        self._futures: deque[Future[list[Any]]] = deque()  # These belong to the first tasks in the queue.

    def reseed(self, seed: int) -> None:
        """Start again, in another order."""
        self._schedule = replace(self._schedule, seed=seed)
        self.reset()

    def stop(self) -> None:
        self._stopped = True
        self._close_pool()

    def completed(self) -> bool:
        return self._stopped or not self._fill_queue()

    @property
    def diagnostics(self) -> dict[str, Any]:
        done = sum(future.done() for future in list(self._futures))
        return {
            "output_queue_size": done,
            "items_consumed": self.consumed,
            "items_produced": self.consumed + done,
            "items_inprocess": len(self._futures) - done,
        }

    def next_result(self) -> list[Any] | None:
        """Return the next task's result, or None at the end. After an error, the next call tries the same task."""
        if self._schedule.num_epochs is None and self._empty_results_in_a_row >= 2 * self._schedule.tasks_per_epoch:
            raise NoDataAvailableError(
                "This reader is endless, but a whole epoch has given no row. Check its predicate, filters and shard."
            )
        if not self._fill_queue():
            self._close_pool()
            return None
        epoch, task = self._queue[0]
        try:
            result = self._result_from_pool() if self._pool_size else self._worker(task)
        except BaseException:
            self._close_pool()
            raise
        self._queue.popleft()
        self._last_epoch, self.consumed = epoch, self.consumed + 1
        self._empty_results_in_a_row = 0 if result else self._empty_results_in_a_row + 1
        return result

    def _fill_queue(self) -> bool:
        """Top up the queue, and return whether any task is left."""
        self._queue += itertools.islice(self._tasks, self._pool_size + _EXTRA_PREFETCH - len(self._queue))
        return bool(self._queue)

    def _result_from_pool(self) -> list[Any]:
        if not (pool := self._pool) or pool.owner_pid != os.getpid():  # A pool does not survive a fork.
            self._futures.clear()
            pool = (
                _start_threads(self._worker, self._pool_size)
                if self._pickled_worker is None
                else _start_processes(self._pickled_worker, self._pool_size)
            )
            self._pool = pool._replace(close=Finalizer(self, pool.close))
        futures = self._futures
        futures.extend(pool.submit(task) for _, task in list(self._queue)[len(futures) :])
        if self._stopped:  # Another thread has called `stop` in the meantime.
            raise CancelledError
        futures[0].result()  # The future stays in the queue while we wait, so that `diagnostics` counts it.
        return futures.popleft().result()

    def _close_pool(self) -> None:
        pool, self._pool = self._pool, None
        if pool:
            pool.close()


def _start_threads(worker: RowGroupWorker, count: int) -> _WorkerPool:
    stop = threading.Event()
    threads = ThreadPool("gpuload-petastorm", count, stop=stop)

    def close() -> None:
        stop.set()
        threads.join(_STOP_SECONDS)

    return _WorkerPool(lambda task: threads.submit(functools.partial(worker, task)), close, os.getpid())


def _start_processes(pickled_worker: bytes, count: int) -> _WorkerPool:
    """Start loky's processes. Unlike those of multiprocessing, they do not run the user's script again."""
    pool = loky.ProcessPoolExecutor(count, initializer=_init_process, initargs=(pickled_worker,))
    return _WorkerPool(
        submit=functools.partial(pool.submit, _run_in_process),
        close=functools.partial(pool.shutdown, kill_workers=True),
        owner_pid=os.getpid(),
    )


_process_worker: list[RowGroupWorker] = []  # In a process of the pool, this holds its one worker.


def _init_process(pickled_worker: bytes) -> None:
    _process_worker.append(pickle.loads(pickled_worker))


def _run_in_process(task: RowGroupTask) -> list[Any]:
    return _process_worker[0](task)
