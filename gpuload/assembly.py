"""Joins a plan, a device and an executor into a running pipeline, and sizes its buffers."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from gpuload import world
from gpuload.checks import shown_size
from gpuload.columns.layout import Layout
from gpuload.dataset.index import ShardIndex
from gpuload.decode.choose import Load, choose_load
from gpuload.device.choose import install_hint, open_device, why_staged
from gpuload.errors import MemoryLimitError
from gpuload.options import Options
from gpuload.pipeline.prefetch import Pipeline
from gpuload.pipeline.producer import Job
from gpuload.pipeline.stats import Tally
from gpuload.plan.order import Order
from gpuload.plan.schedule import schedule
from gpuload.plan.sizing import Extent, Orders
from gpuload.plan.steps import Place, Stepping, lanes_per_rank

if TYPE_CHECKING:
    from gpuload.cluster.feed import Cluster

# The current window and the next, and a little of the one after, so that loads do not pause between windows.
_WINDOWS_HELD = 2.25
_MOST_GATHER_THREADS = 4  # more only contend for the GIL and the memory bus
_QUEUE_BYTES = 48 << 20
_KEPT_FOR_CHUNKS = 44 << 20


@dataclass(frozen=True)
class Setting:
    """What is resolved anew for each pass. A pipeline can go on into the next pass only if it is unchanged."""

    stepping: Stepping
    orders: Orders
    rank: int
    gpu: int | None


@dataclass(frozen=True)
class Parts:
    """All that a loader fixes at construction."""

    index: ShardIndex
    layout: Layout
    options: Options
    cluster: "Cluster | None"

    def stepping(self, world_size: int | None = None) -> Stepping:
        options = self.options
        size = world_size or world.world_size(options.world_size)
        return Stepping(self.index.extent.samples, options.batch_size, size, options.drop_last, options.pad_last)

    def start(self, setting: Setting, place: Place, tally: Tally) -> Pipeline:
        options, layout = self.options, self.layout
        size, orders = setting.stepping.world_size, [setting.orders.of(place.epoch), setting.orders.later]
        window_bytes = self._window_bytes(orders, size)
        device = open_device(
            setting.gpu,
            keep=min(options.memory_limit or math.inf, _WINDOWS_HELD * window_bytes) + _KEPT_FOR_CHUNKS,
        )
        limit = options.memory_limit or device.free_bytes()
        self._check_fits(window_bytes, limit)

        workers = options.workers or world.share_of_cores()
        if self.cluster:
            from gpuload.cluster.feed import FeedLoad

            load: Load = FeedLoad(self.cluster, layout, device)
            load_threads = FeedLoad.threads
        else:
            lanes = max(lanes_per_rank(order.lanes, size) for order in orders)
            load, load_threads = choose_load(layout, device, options.decoder, lanes), workers

        gather_threads = min(workers, _MOST_GATHER_THREADS)
        chunk_bytes = max(device.chunk_bytes, options.batch_size * layout.batch_bytes)
        load_bytes = min(device.load_bytes, window_bytes / 2)
        sizes = int(chunk_bytes / layout.batch_bytes), int(load_bytes / layout.block_bytes)
        tally.device = device.name
        job = Job(
            chunks=schedule(self.index.counts, setting.orders, setting.stepping, setting.rank, place, *sizes),
            piece_of=self.index.piece,
            layout=layout,
            device=device,
            load=load,
            load_threads=load_threads,
            loads_are_local=not self.cluster,
            load_bytes=load_bytes,
            gather_threads=gather_threads,
            depth=max(2, min(gather_threads + 2, int(_QUEUE_BYTES / chunk_bytes))),
            budget=min(limit, _WINDOWS_HELD * window_bytes),
            tally=tally,
        )
        return Pipeline(job)

    def _window_bytes(self, orders: list[Order], world_size: int) -> float:
        """The bytes in one window of each of a rank's lanes."""
        return max(_held(order, self.index.extent, world_size) for order in orders) * self.layout.block_bytes

    def _check_fits(self, needed: float, limit: int) -> None:
        if needed > limit:
            given = self.options.memory_limit
            room = f"memory_limit is {shown_size(limit)}" if given else f"only {shown_size(limit)} is free"
            raise MemoryLimitError(
                f"This rank's current windows take about {shown_size(needed)}, but {room}. Lower shuffle_window or "
                f"lanes, or load fewer columns{', or raise memory_limit' if given else ''}."
            )


def _held(order: Order, extent: Extent, world_size: int) -> int:
    lane = -(-extent.samples // order.lanes) + 2 * extent.largest_shard  # a split shard is loaded whole
    return min(extent.samples, min(order.window, lane) * lanes_per_rank(order.lanes, world_size))


def cautions(setting: Setting, place: Place, extent: Extent) -> Iterator[str]:
    """What a user should be told about a pass from `place`."""
    order, size = setting.orders.of(place.epoch), setting.stepping.world_size
    if setting.gpu is not None and (why := why_staged()):
        yield f"Batches are made on the CPU and then copied to the GPU ({why}). To go faster: {install_hint()}."
    if order.shuffle and extent.largest_shard > order.window:
        yield (
            f"A row group of {extent.largest_shard:,} rows is larger than the window of {order.window:,} samples, "
            "so it is only shuffled locally. Raise shuffle_window, or write smaller row groups."
        )
    reading = (order.lanes + size - math.gcd(order.lanes, size)) / order.lanes
    if reading >= 1.5 and extent.samples > order.window:
        yield (
            f"The world size, {size}, does not divide lanes={order.lanes}, so the ranks read the data about "
            f"{reading:.1f} times over. Pass a multiple of it as lanes=; after a restore that applies from the "
            "next epoch."
        )
