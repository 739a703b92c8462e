"""A loader's passes: iterators that move the cursor, and the pipeline that runs on from one to the next."""

import copy
import math
import os
import weakref
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, Self

from gpuload.cache.base import Cache
from gpuload.cache.memory import MemoryCache
from gpuload.checks import format_bytes
from gpuload.columns.outputs import SampleNumberOutput
from gpuload.device.choose import find_device, is_out_of_memory
from gpuload.errors import DataError, Error, MemoryLimitError, OptionError, UsageError, warn
from gpuload.finalizers import wait_for_dropped
from gpuload.loader import ranks, torch_workers
from gpuload.loader.advice import device_warnings, order_warnings
from gpuload.loader.factory import PassConfig, PipelineFactory
from gpuload.loader.progress import TransformMeter
from gpuload.loader.states import Restored
from gpuload.pipeline.prefetch import Pipeline
from gpuload.pipeline.stats import Stats, StatsRecorder
from gpuload.plan.cursor import Cursor, Pass
from gpuload.plan.mixing import Phase
from gpuload.plan.order import Order
from gpuload.plan.sizing import EpochOrders
from gpuload.plan.state import State
from gpuload.plan.steps import BEGINNING, EpochPosition, Stepping

_MOST_PEEKS = 2  # more than this is a loop that trains on one batch for ever
_PEEKED_IN_WORKER = 8  # batches; a DataLoader reads a few ahead of the one that is peeked at


@dataclass
class _RunningPass:
    """The latest pass. Its pipeline's next batch is the one after the last that the pass has delivered."""

    record: Pass
    config: PassConfig
    pipeline: Pipeline | None = None
    note: tuple[object, ...] = ()  # in a DataLoader's worker: what a later worker must not deliver again

    def position(self) -> EpochPosition:
        """Return where its next step starts."""
        return self.config.stepping.next_step_start(self.record.mark().place)

    def stop(self) -> None:
        pipeline, self.pipeline = self.pipeline, None
        if pipeline:
            pipeline.close()


class Passes:
    """The changing state of a loader.

    During a pass only its iterator holds the running pass, so dropping the iterator stops the pipeline. That needs
    no `__del__`, in which a Ctrl-C would be lost.
    """

    def __init__(self, factory: PipelineFactory) -> None:
        self._cursor = Cursor(factory.options.steps)
        self.recorder = StatsRecorder()
        self._factory = factory
        self._restored: Restored | None = None
        self._run: weakref.ref[_RunningPass] | None = None
        self._kept_run: _RunningPass | None = None  # holds the run, if the next pass may go on with its pipeline
        self._latest: tuple[weakref.ref[_PassIterator], Pass] | None = None  # the iterator that began last
        self._cache: Cache | None = None
        self._iterators_made = self._newest_begun = 0  # iterators are numbered from 1
        self._warned: set[str] = set()
        self._closed = False
        self._made_in_pid, self._began_in_pid = os.getpid(), 0
        self._is_restored = False

    @property
    def cursor(self) -> Cursor:
        """The cursor, which is first told if the latest iterator has been dropped."""
        if self._latest and self._latest[0]() is None:
            self._latest[1].dropped = True
        return self._cursor

    def iterator(self) -> "_PassIterator":
        self.check_open()
        self._iterators_made += 1
        return _PassIterator(self, self._iterators_made)

    def state(self, rewind: int) -> tuple[State, Phase | None]:
        stepping = self._factory.stepping()
        state = self.cursor.state(stepping, self._orders(stepping), rewind)
        return state, self._phase(state.order)

    def stats(self) -> Stats:
        return self.recorder.stats(self._cache.nbytes if self._cache else 0, self._factory.sources.dropped)

    def restore(self, restored: Restored) -> None:
        self.check_open()
        self._restored = restored
        self._move_to(restored.state)

    def seek(self, step: int) -> None:
        self.check_open()
        self.cursor.check_reachable(step)
        self._move_to(step)

    def close(self) -> None:
        self._closed = True
        self._end_run()
        self._cache = None

    def check_open(self) -> None:
        if self._closed:
            raise UsageError(
                "This loader is closed: close() was called, or its `with` block has ended. Make a new one; it "
                "can take this one's state_dict()."
            )

    def begin(self, iterator: "_PassIterator") -> _RunningPass:
        """Start a pass. It takes over the previous pass's pipeline if that has read ahead to the right position."""
        if iterator.number < self._newest_begun:
            raise self._stale_error()
        self.check_open()
        options, stepping = self._factory.options, self._factory.stepping()
        if (workers := torch_workers.dataloader_workers()) > 1 and not options.shards_workers:
            raise _repeated_rows_error(workers)
        rank = ranks.rank(options.rank, stepping.world_size)
        orders = self._orders(stepping)
        config = PassConfig(stepping, orders, self._phase(orders.first), rank, find_device(options.device))
        self._check_labels_are_mixed(config)
        previous, run = self._running_pass(), _RunningPass(self.cursor.begin(stepping, config.orders), config)
        if workers and self._began_in_pid != os.getpid():
            self._check_first_pass_in_worker(run)
        self._began_in_pid = os.getpid()
        if (
            self._factory.reads_across_passes
            and previous
            and previous.config == config
            and previous.position() == run.position()
        ):
            run.pipeline, previous.pipeline = previous.pipeline, None
        self._end_run()
        self._run, self._latest, self._newest_begun = (
            weakref.ref(run),
            (weakref.ref(iterator), run.record),
            iterator.number,
        )
        self.recorder.begin_pass()
        return run

    def give_warnings(self, run: _RunningPass) -> None:
        config, stepping, options, sources = (
            run.config,
            run.config.stepping,
            self._factory.options,
            self._factory.sources,
        )
        try:
            messages = [] if config.gpu is None else list(device_warnings(config.gpu, options))
        except Exception as error:  # this is the first use of a GPU
            self._explain_if_out_of_memory(error)
            raise
        messages += order_warnings(config.orders.of(run.position().epoch), stepping.world_size, sources, options)
        messages += sources.warnings()
        if stepping.world_size > 1 and self.cursor.skipped_steps() and not self.cursor.uses_set_epoch:
            messages.append(
                "The last pass was abandoned, and this one takes the next epoch. Unless every rank did the same, "
                "they now disagree and rows will repeat. Call loader.set_epoch(epoch) before each pass."
            )
        if self.cursor.peeks > _MOST_PEEKS:
            messages.append(
                "The loader is still at its first batch: a first pass that is left after one batch is a peek, and "
                "does not count. To move on, keep one iterator, or pass steps=1 and let each loop end."
            )
        for message in messages:
            self._warn_once(message)

    def next_batch(self, run: _RunningPass) -> Any:
        if run is not self._running_pass():
            raise self._stale_error()
        record = run.record
        if not record.delivered:
            self._check_none_stranded(run.config.stepping)
        if record.delivered >= record.length:
            record.exhausted, self._kept_run = True, run
            raise StopIteration
        try:
            if not run.pipeline or run.pipeline.pid != os.getpid():  # threads do not survive a fork
                batch = self._first_batch(run)
            else:
                batch = run.pipeline.next_batch()
            while self.recorder.warnings:
                self._warn_once(self.recorder.warnings.popleft())
            record.delivered += 1
            if run.note and record.delivered == min(record.length, _PEEKED_IN_WORKER):
                torch_workers.leave_note(*run.note)
            if record.length in (record.delivered, math.inf):
                self._kept_run = run
        except BaseException as error:
            run.stop()  # another next() starts afresh from the cursor, so nothing is skipped
            self._explain_if_out_of_memory(error)
            raise
        return batch

    def _first_batch(self, run: _RunningPass) -> Any:
        """Start a pipeline at the run's position, and wait for its first batch."""
        factory, meter = self._factory, TransformMeter()
        self._cache = factory.cache_for(run.config, self._cache)
        run.pipeline = factory.start(
            run.config,
            run.position(),
            steps_left=run.record.length - run.record.delivered,
            recorder=self.recorder,
            cache=self._cache,
            meter=meter,
        )
        with meter.showing() if factory.sources.is_transformed and run.config.rank == 0 else nullcontext():
            return run.pipeline.next_batch()

    def _check_none_stranded(self, stepping: Stepping) -> None:
        if stranded := self.cursor.stranded(stepping):
            raise OptionError(
                f"The last {stranded} samples of the restored epoch cannot be dealt to {stepping.world_size} ranks "
                "without leaving one an empty batch. Pass pad_last=True to keep them, with marked repeats; or give "
                "them up, with drop_last=True or by set_epoch() of the next epoch."
            )

    def _check_first_pass_in_worker(self, run: _RunningPass) -> None:
        """Refuse to repeat an epoch: a DataLoader's worker takes the loader's position with it when it ends."""
        options, sources, config, place = self._factory.options, self._factory.sources, run.config, run.position()
        rows = sources.identity, config.rank, config.stepping
        if torch_workers.is_read_by_another_worker(*rows):
            raise _repeated_rows_error(torch_workers.dataloader_workers())
        order = config.orders.of(place.epoch)
        has_seeds = any(output.is_seed for output in sources.layout.outputs_of(SampleNumberOutput).values())
        # A new loader is meant to start at the start. A copy is meant to go on, as it would in its own process.
        goes_on = self._made_in_pid != os.getpid() and (options.steps or place.position or sources.mixture or has_seeds)
        if self.cursor.uses_set_epoch or not (order.shuffle or goes_on):
            return
        # The user may change the seed or the position for each epoch. Only a second start at one place shows otherwise.
        may_move = options.order.seed is not None or self._is_restored or options.steps == math.inf
        run.note = (*rows, order, place, sources.layout.columns())
        if torch_workers.has_note(*run.note) or not (may_move or torch_workers.is_persistent_worker()):
            raise UsageError(
                "A gpuload.Loader in a DataLoader's worker process starts at the same place in every epoch, so every "
                "epoch would have the same batches in the same order. Iterate the loader directly: it has threads of "
                "its own. Or call its set_epoch(epoch) before each epoch; or keep one loader, and give the DataLoader "
                "persistent_workers=True."
            )

    def _explain_if_out_of_memory(self, error: BaseException) -> None:
        if is_out_of_memory(error) and not isinstance(error, Error):
            held = self._cache.nbytes if isinstance(self._cache, MemoryCache) else 0
            first = f"cache_limit (the cache holds {format_bytes(held)}), " if held else ""
            raise MemoryLimitError(
                f"The loader ran out of memory. Lower {first}memory_limit, which bounds reading ahead, or "
                "shuffle_window, batch_size or a Padded length."
            ) from error

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warn(message)

    def _stale_error(self) -> UsageError:
        self.check_open()
        return UsageError(
            "This iterator is stale: a newer pass over its loader has begun, or the loader was restored. A loader "
            "has one pass at a time, so make a second loader to read two at once."
        )

    def _move_to(self, where: State | int) -> None:
        self._end_run()
        phase = self._restored and self._restored.phase
        self.cursor.restore(where, phase.start if phase else BEGINNING)
        self._is_restored = True

    def _phase(self, order: Order) -> Phase | None:
        if self._restored:
            return self._restored.phase
        mixture = self._factory.sources.mixture
        return Phase.first(mixture, order) if mixture else None

    def _orders(self, stepping: Stepping) -> EpochOrders:
        if self._restored:
            state = self._restored.state
            return self._factory.options.order.restored(self._factory.sources.size, state.order, state.mark.place.epoch)
        return self._factory.fresh_orders(stepping.world_size)

    def _check_labels_are_mixed(self, config: PassConfig) -> None:
        """This cannot be done when the loader is made, since a saved state or the world size may come later."""
        factory, restored, may_refuse = self._factory, self._restored, True
        if restored:
            # A run that has begun goes on as it was. But a job may save a state, be refused, and restart from that.
            may_refuse = (
                restored.state.mark.place == EpochPosition(0, 0)
                and restored.state.order == factory.fresh_orders(config.stepping.world_size).first
            )
            if not (may_refuse or restored.has_new_data):
                return
        if label := factory.unmixed_label(config.orders):
            # Series have to be stored in order, so there is no command to offer for them.
            if may_refuse and factory.sources.kind.may_shuffle_rows:
                raise DataError(label.message)
            self._warn_once(label.message)

    def _end_run(self) -> None:
        run, self._run, self._kept_run = self._running_pass(), None, None
        if run:
            run.stop()
        wait_for_dropped()

    def _running_pass(self) -> _RunningPass | None:
        return self._run() if self._run else None

    def __getstate__(self) -> dict[str, Any]:
        cursor = copy.deepcopy(self.cursor)
        cursor.abandon()  # the copy has no iterators
        return vars(self) | {"_cursor": cursor} | dict.fromkeys(["recorder", "_run", "_kept_run", "_latest", "_cache"])

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, recorder=StatsRecorder())


def _repeated_rows_error(workers: int) -> UsageError:
    return UsageError(
        f"A gpuload.Loader is running in each of a DataLoader's {workers} worker processes, which would repeat every "
        "row. Iterate the loader directly: it has threads of its own."
    )


class _PassIterator:
    """One pass. Where it starts is decided when its first batch is asked for."""

    def __init__(self, passes: Passes, number: int) -> None:
        self._passes, self.number = passes, number
        self._run: _RunningPass | None = None

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        if self._run is None:
            self._run = self._passes.begin(self)
            self._passes.give_warnings(self._run)
        elif self._run.record.exhausted:
            raise StopIteration
        return self._passes.next_batch(self._run)
