"""Producer: the thread that keeps loads and gathers ahead of training. It only decides, and pools do the work."""

import functools
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from enum import Enum, auto
from queue import SimpleQueue
from typing import Any, NamedTuple, TypeVar

from gpuload.columns.layout import Layout
from gpuload.decode.context import LoadContext
from gpuload.decode.load import Load, LoadedSlice, SampleSlice
from gpuload.device.base import Device
from gpuload.gather.batches import ReadyBatches, make_batches
from gpuload.gather.carry import carry_rows, split_chunk
from gpuload.gather.chunk import Gather, GatherFactory
from gpuload.gather.tables import LoadedWindows
from gpuload.pipeline.held import HeldSlices, RunningLoad
from gpuload.pipeline.stats import StatsRecorder
from gpuload.plan.order import ShardSpan, Window
from gpuload.plan.schedule import Chunk
from gpuload.threads import ThreadPool

T = TypeVar("T")

_MOST_SPARE_WINDOWS = 1024


class LoadRunner(NamedTuple):
    """How loads are run: on threads here, or by Dask."""

    load: Load
    threads: int
    nbytes: float  # small slices are loaded together, up to this size
    is_local: bool = True  # whether loads share this machine's cores with gathers
    close: Callable[[], None] | None = None  # called after the last load


@dataclass(frozen=True)
class Job:
    """Everything that a pipeline needs. Nothing here refers to the loader, so dropping the loader stops it."""

    chunks: Iterator[Chunk]
    slice_of: Callable[[int, ShardSpan], SampleSlice]  # takes a source's number and a span
    loads: LoadRunner
    prepare_gather: Callable[[LoadedWindows], GatherFactory]
    layout: Layout
    device: Device
    gather_threads: int
    chunks_ahead: int  # that are gathered ahead of the one being delivered
    block_budget: float  # in bytes
    can_carry: bool  # whether a window's last rows may be copied out, so as to drop it early
    reloads_each_epoch: bool  # even slices that are still held, since a transform may give other values each time
    recorder: StatsRecorder


class _Signal(Enum):
    CHUNK_TAKEN = auto()
    STOP = auto()


class Producer:
    def __init__(self, job: Job) -> None:
        self.ready: SimpleQueue[Future[ReadyBatches]] = SimpleQueue()  # in order of delivery
        self._job = job
        self._stop = threading.Event()
        # Other threads change nothing here. They post what has happened, which is safe even in a finalizer.
        self._events: SimpleQueue[Future[Any] | _Signal] = SimpleQueue()
        self._load_pool = ThreadPool("gpuload-load", job.loads.threads, job.device.attach, self._stop)
        self._gather_pool = ThreadPool("gpuload-gather", job.gather_threads, job.device.attach, self._stop)
        self._held = HeldSlices(job.slice_of, job.block_budget, job.loads.nbytes)
        self._planned: deque[Chunk] = deque()
        self._planned_bytes = 0.0
        self._lane_windows: dict[tuple[int, int], Window] = {}  # by source and lane, at the far end of the plan
        self._lane_epoch = -1
        self._prepared: tuple[list[Window], GatherFactory] | None = None  # this keeps the windows' blocks alive
        self._gathering: dict[Future[Any], Chunk] = {}
        self._carry: Future[LoadedSlice] | None = None  # for the first planned chunk
        self._undelivered = 0

    def taken(self) -> None:
        """Say that the training thread has taken a chunk from `ready`."""
        self._events.put(_Signal.CHUNK_TAKEN)

    def stop(self) -> None:
        self._events.put(_Signal.STOP)

    def run(self) -> None:
        last: Future[ReadyBatches] = Future()
        try:
            self._job.device.attach()  # this thread drops the device's buffers
            while not self._stop.is_set():
                if not self._events.empty() or not self._start_something():
                    self._handle(self._events.get())
            last.cancel()
        except BaseException as error:
            last.set_exception(error)
        self.ready.put(last)
        self._gather_pool.join()  # first, since the chunks before a failure are still delivered
        self._stop.set()
        self._load_pool.join()
        if self._job.loads.close:
            self._job.loads.close()
        while not self._events.empty():  # a future in there refers back to the queue, which would make a cycle
            self._events.get()
        del self._held, self._prepared, self._carry, self._job, self._load_pool, self._gather_pool

    def _start_something(self) -> bool:
        """Take the most urgent step that is possible now. Return False if there is none."""
        return self._start_gather() or self._start_carry() or self._start_load() or self._plan_next_chunk()

    def _handle(self, event: Future[Any] | _Signal) -> None:
        if event is _Signal.STOP:
            self._stop.set()
        elif event is _Signal.CHUNK_TAKEN:
            self._undelivered -= 1
        elif event in self._gathering:
            if event is self._carry:
                self._held.hold_carried(self._planned[0].windows[-1], event.result())
                self._carry = None
            if self._prepared and not (self._planned and self._planned[0].windows == self._prepared[0]):
                self._prepared = None
            self._held.release(self._gathering.pop(event).windows)
        else:
            self._held.finish_load(event)

    def _plan_next_chunk(self) -> bool:
        """Look one chunk further ahead, if that may start a load."""
        if self._planned and (
            self._held.is_full
            or self._held.spare_windows > _MOST_SPARE_WINDOWS
            or self._planned_bytes >= self._job.block_budget
            or self._planned[-1].epoch > self._planned[0].epoch + 1
        ):
            return False
        if not (chunk := next(self._job.chunks, None)):
            return False
        generation = chunk.epoch if self._job.reloads_each_epoch else 0
        self._planned.append(chunk)
        self._planned_bytes += sum(chunk.sizes) * self._job.layout.block_bytes
        self._held.hold(chunk.windows, generation)
        if chunk.half == 1:  # its window belongs to another rank's lane, which this rank will not go on with
            return True
        # A lane keeps its window until it moves on, even through chunks that take nothing from it. The sources of a
        # mixture take no notice of its epochs.
        kept = self._lane_windows if chunk.epoch == self._lane_epoch or chunk.interleaving else {}
        lane_windows = kept | {(window.source, window.lane): window for window in chunk.windows}
        self._held.hold(lane_windows.values(), generation)
        self._held.release(self._lane_windows.values())
        self._lane_windows, self._lane_epoch = lane_windows, chunk.epoch
        return True

    def _start_gather(self) -> bool:
        if not self._planned or self._carry or self._undelivered >= self._job.chunks_ahead:
            return False
        chunk = self._planned[0]
        if not self._prepared or self._prepared[0] != chunk.windows:
            self._prepared = None
            if not all(map(self._held.is_ready, chunk.windows)):
                return False
            self._prepared = chunk.windows, self._prepare_gather(chunk)
        self._planned.popleft()
        self._planned_bytes -= sum(chunk.sizes) * self._job.layout.block_bytes
        self._undelivered += 1
        self.ready.put(self._submit_gather(make_batches, self._prepared[1], chunk))
        return True

    def _start_carry(self) -> bool:
        """While the next chunk waits for a load, let go of the windows that only this chunk still needs."""
        if not (self._job.can_carry and self._planned) or self._gathering or len(self._planned[0].windows) < 2:
            return False
        chunk = self._planned[0]
        ready = list(filter(self._held.is_ready, chunk.windows))
        leaving = list(filter(self._held.is_last_use, ready))
        # A chunk that is as large as those windows would gain nothing.
        if len(ready) == len(chunk.windows) or sum(window.size for window in leaving) <= sum(chunk.sizes):
            return False
        carried, self._planned[0] = split_chunk(chunk, leaving)
        self._carry = self._submit_gather(carry_rows, self._prepare_gather(carried), carried)
        return True

    def _start_load(self) -> bool:
        # Gathers go first: training waits for them, and they free memory that loads can use again.
        busy_threads = self._held.running_loads + (len(self._gathering) if self._job.loads.is_local else 0)
        if busy_threads >= self._job.loads.threads:
            return False
        # Going over the budget is the last resort, and a running gather may yet make room.
        needed = self._planned[0].windows if self._planned and not self._gathering else ()
        return self._held.start_load(self._submit_load, needed)

    def _prepare_gather(self, chunk: Chunk) -> GatherFactory:
        slices = list(map(self._held.slices, chunk.windows))
        return self._job.prepare_gather(LoadedWindows(chunk.windows, slices, self._job.layout, self._job.device))

    def _submit_gather(self, finish: Callable[[Gather], T], gather_for: GatherFactory, chunk: Chunk) -> Future[T]:
        future = self._gather_pool.submit(functools.partial(_run_gather, self._job, finish, gather_for, chunk))
        self._gathering[future] = chunk
        future.add_done_callback(self._events.put)
        return future

    def _submit_load(self, slices: list[SampleSlice], after: RunningLoad | None) -> RunningLoad:
        future = self._load_pool.submit(functools.partial(_run_load, self._job, slices, after, self._stop))
        future.add_done_callback(self._events.put)
        return future


def _run_load(
    job: Job, slices: list[SampleSlice], after: RunningLoad | None, stop: threading.Event
) -> list[LoadedSlice]:
    if after:
        after.exception()  # this waits for it
    context = LoadContext(job.device, stop)
    loaded = job.loads.load(slices, context)
    job.recorder.record_load(context.report, len(slices))
    return loaded


def _run_gather(job: Job, finish: Callable[[Gather], T], gather_for: GatherFactory, chunk: Chunk) -> T:
    start = time.perf_counter()
    with job.device.stage("gather"):
        result = finish(gather_for(chunk))
    job.recorder.record_work("gather", time.perf_counter() - start)
    return result
