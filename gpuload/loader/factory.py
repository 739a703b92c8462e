"""PipelineFactory: joins the plan, a device, the loads and a cache into a running pipeline."""

import functools
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from gpuload.cache.base import Cache, cached_load
from gpuload.cache.folder import FolderCache
from gpuload.cache.keys import recipe_key
from gpuload.cache.memory import MemoryCache
from gpuload.dataset.runner import FileRunner
from gpuload.decode.base import FETCH_THREADS, DecodeResources
from gpuload.decode.choose import can_use_cudf
from gpuload.decode.load import LoadRecipe, make_load
from gpuload.device.base import Device
from gpuload.device.choose import open_device, why_staged
from gpuload.digests import json_digest
from gpuload.errors import MemoryLimitError, quoted_list
from gpuload.loader import ranks
from gpuload.loader.auto_window import AutoWindow, UnmixedLabel
from gpuload.loader.options import Options
from gpuload.loader.progress import TransformMeter
from gpuload.loader.sources import Sources
from gpuload.pipeline.budget import Budget, MemoryNeeds, divide_memory
from gpuload.pipeline.collate import CollateOptions
from gpuload.pipeline.prefetch import Pipeline
from gpuload.pipeline.producer import Job, LoadRunner
from gpuload.pipeline.stats import StatsRecorder
from gpuload.plan.drawing import DrawnCounts
from gpuload.plan.mixing import Phase
from gpuload.plan.order import Order
from gpuload.plan.schedule import Chunk, schedule
from gpuload.plan.sizing import EpochOrders
from gpuload.plan.steps import EpochPosition, Stepping, lanes_per_rank
from gpuload.samples.kind import SampleIndex
from gpuload.threads import WeakFunction

if TYPE_CHECKING:
    from gpuload.cluster.connection import Cluster

_MOST_GATHER_THREADS = 4  # more only contend for the GIL and the memory bus
_SINGLE_ROW_HINT = " Or raise max_tokens until every bucket has two rows, so that ranks can share the last ones."


@dataclass(frozen=True)
class PassConfig:
    """What is worked out anew for each pass. A pipeline can go on into the next pass only if this is unchanged."""

    stepping: Stepping
    orders: EpochOrders
    phase: Phase | None  # of a mixture
    rank: int
    gpu: int | None


@dataclass(frozen=True)
class PipelineFactory:
    """It holds all that a loader fixes when it is made."""

    sources: Sources
    options: Options
    cluster: "Cluster | None"

    def stepping(self, world_size: int | None = None) -> Stepping:
        options = self.options
        world_size = world_size or ranks.world_size(options.world_size)
        return Stepping(
            samples=self.sources.epoch_samples,
            batch_size=options.batch_size or 1,
            world_size=world_size,
            drop_last=options.drop_last,
            pad_last=options.pad_last,
            can_halve=self.sources.can_halve and not (options.drop_last or options.pad_last),
            hint="" if options.batch_size or self.sources.can_halve else _SINGLE_ROW_HINT,
        )

    @functools.cached_property
    def auto_window(self) -> AutoWindow:
        return AutoWindow(self.sources, FileRunner(self.cluster))

    def fresh_orders(self, world_size: int) -> EpochOrders:
        """Return the orders of a loader that has no saved state."""
        order = self.options.order
        auto_window = self.auto_window.samples if order.shuffles_in_auto_window else None
        return order.fresh(self.sources.size, world_size, auto_window)

    def unmixed_label(self, orders: EpochOrders) -> UnmixedLabel | None:
        """Judge the default shuffle. A window that the user has given is their choice."""
        return self.auto_window.unmixed_label(orders.first) if self.options.order.shuffles_in_auto_window else None

    @property
    def reads_across_passes(self) -> bool:
        """Whether a pipeline may read into the next pass. Between two passes, a transform may be changed."""
        return not self.sources.is_transformed

    def cache_for(self, config: PassConfig, existing: Cache | None) -> Cache | None:
        """Return the existing cache, or a new one if that has blocks of another device, process or transform."""
        options, sources = self.options, self.sources.all
        if not options.cache:
            return None
        location = options.cache
        if location == "device":
            location = "host" if config.gpu is None or why_staged(config.gpu) else f"cuda:{config.gpu}"
        by_source = [source.spec.transform.function_digests() for source in sources]
        # Blocks also say where their samples start, which may depend on a transform that gives no delivered column.
        counted = [[source.spec.counted.digest()] if source.spec.counted else [] for source in sources]
        digest = json_digest([by_source, counted]) if any([*by_source, *counted]) else None
        if existing and (existing.location, existing.transform_digest, existing.pid) == (location, digest, os.getpid()):
            return existing
        if options.caches_in_folder:
            recipes = [
                recipe_key(source.spec, [*source.index.kind.cache_key(), *counted_by], digests)
                for source, digests, counted_by in zip(sources, by_source, counted, strict=True)
            ]
            return FolderCache(location, recipes, [source.index.rows.files for source in sources], digest)
        return MemoryCache(location, digest)

    def start(
        self,
        config: PassConfig,
        start: EpochPosition,
        *,
        steps_left: float,
        recorder: StatsRecorder,
        cache: Cache | None,
        meter: TransformMeter,
    ) -> Pipeline:
        options, sources = self.options, self.sources
        if any(source.index.dataset._transforms or source.spec.transform for source in sources.all):
            sources = sources.held_weakly(meter)
        orders, workers = (
            [config.orders.of(start.epoch), config.orders.later],
            options.workers or ranks.share_of_cores(),
        )
        needs = self._memory_needs(orders, config, workers)
        device = open_device(config.gpu, needs.pool_bytes)
        limit = options.memory_limit or device.free_bytes()
        for source in sources.used:
            source.index.kind.check_memory(source.index, source.layout, config.stepping.batch_size, limit)
        with self._explaining_grown_window(config):
            budget = divide_memory(
                needs,
                device,
                may_use_cudf=not self.cluster
                and max(can_use_cudf(source.spec, options.decoder, config.gpu) for source in sources.used),
                must_use_cudf=options.decoder == "cudf",
            )

        lanes = max(lanes_per_rank(order.lanes, config.stepping.world_size) for order in orders)
        resources = DecodeResources(device, cores=workers, open_shards=lanes + 1, cudf_calls=budget.cudf_calls)
        load_bytes = budget.load_samples * needs.layout.block_bytes
        loads = self._load_runner(sources.recipes, resources, config.gpu, load_bytes)
        if cache:
            cache.limit = cache.limit or options.cache_limit or _default_cache_limit(cache, device, budget)
            cache.begin_job((config.rank, config.stepping.world_size, config.orders))
            loads = loads._replace(load=functools.partial(cached_load, loads.load, cache))

        chunks = schedule(
            sources.shard_counts,
            config.orders,
            config.stepping,
            config.rank,
            start,
            budget.chunk_samples,
            budget.load_samples,
            config.phase,
        )
        if sources.is_transformed:
            chunks = meter.watching_chunks(chunks, sources.sample_slice)
            loads = loads._replace(load=meter.watching_load(loads.load))
        recorder.device = device.name
        job = Job(
            chunks=chunks if self.reads_across_passes else _first_steps(chunks, steps_left),
            slice_of=sources.sample_slice,
            loads=loads,
            prepare_gather=sources.prepare_gather,
            layout=needs.layout,
            device=device,
            gather_threads=needs.gather_threads,
            chunks_ahead=budget.chunks_ahead,
            block_budget=budget.block_bytes,
            can_carry=self._can_carry,
            reloads_each_epoch=sources.is_transformed,
            recorder=recorder,
        )
        if options.collate is None:
            return Pipeline(job, None)
        name_step = functools.partial(_name_step, config.stepping, start)
        return Pipeline(job, CollateOptions(WeakFunction(options.collate), workers, name_step))

    @property
    def _can_carry(self) -> bool:
        return self.sources.kind.samples_are_rows and not self.sources.mixture

    def _memory_needs(self, orders: list[Order], config: PassConfig, workers: int) -> MemoryNeeds:
        """`orders` are those of the first epoch and of later ones. Memory must allow for both."""
        sources, options = self.sources, self.options
        # For each source: the orders that it will have, each with the number of lanes that the rank reads of it.
        by_source = [list[tuple[Order, int]]() for _ in sources.used]
        for order in orders:
            lanes = lanes_per_rank(order.lanes, config.stepping.world_size)
            for own, source_order in zip(by_source, sources.orders(order), strict=True):
                own.append((source_order, lanes))
        if phase := config.phase:  # an epoch that began before a change keeps its windows
            for own, name in zip(by_source, phase.shares, strict=True):
                begun = phase.sources[name].progress.begun
                own += [(replace(phase.order, lanes=epoch.lanes, window=epoch.window), lanes) for epoch in begun]

        def samples_held(windows: int) -> list[int]:
            """For each source, count the samples in so many windows of each of the rank's lanes."""
            return [
                max(_samples_held(order, source.index, windows * lanes) for order, lanes in own)
                for source, own in zip(sources.used, by_source, strict=True)
            ]

        window, at_once = samples_held(1), samples_held(1 if self._can_carry else 2)
        return MemoryNeeds(
            layout=replace(sources.layout_for_large_rows(), block_bytes=sources.average_bytes(window) / sum(window)),
            batch_size=options.batch_size or 1,
            memory_limit=options.memory_limit,
            window_samples=sum(window),
            window_option="pool_tokens" if sources.largest_pool > orders[0].window else "shuffle_window",
            largest_slice=min(sources.size.largest_shard, max(order.window for order in orders)),
            gather_threads=min(workers, _MOST_GATHER_THREADS),
            # A limit is a promise for every order. Without one, a window that may never come is no reason to refuse.
            least_block_bytes=sources.most_bytes(at_once) if options.memory_limit else sources.average_bytes(at_once),
        )

    @contextmanager
    def _explaining_grown_window(self, config: PassConfig) -> Iterator[None]:
        """A user who gave no window cannot guess why it does not fit."""
        try:
            yield
        except MemoryLimitError as error:
            world_size = config.stepping.world_size
            usual = self.options.order.fresh(self.sources.size, world_size)
            if config.orders == usual or config.orders != self.fresh_orders(world_size):
                raise
            raise MemoryLimitError(
                f"{error} The default window has grown because the rows are clustered by "
                f"{quoted_list(self.auto_window.grown_for, 3)}. Shuffle them once with gpuload.prepare, or pass "
                f"shuffle_window={usual.first.window} for the usual window, which mixes them less well."
            ) from None

    def _load_runner(
        self, recipes: list[LoadRecipe], resources: DecodeResources, gpu: int | None, load_bytes: float
    ) -> LoadRunner:
        if self.cluster:
            from gpuload.cluster.feed import FeedLoad

            feed = FeedLoad(self.cluster, recipes, self.options.decoder)
            return LoadRunner(feed, feed.threads, load_bytes, is_local=False, close=feed.close)
        load = make_load(recipes, resources, self.options.decoder, gpu)
        if not self.sources.is_remote:
            return LoadRunner(load, resources.cores, load_bytes)
        # Without cuDF, the slices of one load are read in turn, and so would wait for each other's requests.
        return LoadRunner(load, resources.cores + FETCH_THREADS, load_bytes if resources.cudf_calls else 0)


def _first_steps(chunks: Iterator[Chunk], steps: float) -> Iterator[Chunk]:
    while steps > 0:
        chunk = next(chunks)
        steps -= len(chunk.sizes)
        yield chunk


def _name_step(stepping: Stepping, start: EpochPosition, steps_later: int) -> str:
    epoch, position = stepping.next_step_start(stepping.advance(start, steps_later))
    return f"step {stepping.steps_before(EpochPosition(0, position))} of epoch {epoch}"


def _default_cache_limit(cache: Cache, device: Device, budget: Budget) -> float:
    """In memory, take half of what the pipeline leaves of this rank's share. The model has yet to take its own."""
    if isinstance(cache, FolderCache):
        return cache.default_limit()
    if cache.location != "host":
        return max(0, device.free_bytes() - budget.total_bytes) / 2
    return max(0, device.host.free_bytes() / ranks.ranks_here() - (budget.total_bytes if device.on_host else 0)) / 2


def _samples_held(order: Order, index: SampleIndex, windows: int) -> int:
    size, window = index.size, max(order.window, index.kind.pool_samples(index.counts))
    if isinstance(index.shard_counts, DrawnCounts):  # its shards are never loaded in slices
        window = max(window, size.largest_shard)
    lane = -(-size.samples // order.lanes) + 2 * size.largest_shard  # a shard that two lanes share is loaded whole
    return min(size.samples, windows * min(window, lane))
