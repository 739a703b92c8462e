"""The warnings that a pass may start with, about settings that make it slow or weaken its shuffle."""

import math
from collections.abc import Iterator

from gpuload.decode.choose import why_no_cudf
from gpuload.device.choose import fix_hint, why_staged
from gpuload.loader.options import Options
from gpuload.loader.sources import Sources
from gpuload.plan.order import Order


def device_warnings(gpu: int, options: Options) -> Iterator[str]:
    if why := why_staged(gpu):
        yield f"Batches are made on the CPU and then copied to the GPU ({why}). To go faster: {fix_hint(why)}."
    elif options.decoder == "auto" and (why := why_no_cudf(gpu)) and why.is_fault:
        yield f"cuDF is installed, but the CPU has to decode ({why}). To go faster: {fix_hint(why)}."


def order_warnings(order: Order, world_size: int, sources: Sources, options: Options) -> Iterator[str]:
    size = sources.size
    if options.cache and not options.caches_in_folder and order.shuffle is True and min(world_size, order.lanes) > 1:
        yield (
            f"With shuffle=True, shards change rank every epoch, so each of the {world_size} ranks' caches must hold "
            "all the data to save all the decoding. shuffle='local' keeps each shard on its rank."
        )
    if order.shuffle and sources.largest_pool > order.window:
        yield (
            f"A pool of {sources.largest_pool:,} samples is larger than the window of {order.window:,}. It is held "
            "whole, but only shuffled one slice at a time. Raise shuffle_window, or lower pool_tokens."
        )
    elif order.shuffle and size.largest_shard > order.window:
        yield (
            f"A row group of {size.largest_shard:,} samples is larger than the window of {order.window:,}, so it is "
            "only shuffled one slice at a time. Raise shuffle_window, or write smaller row groups."
        )
    rereads = (order.lanes + world_size - math.gcd(order.lanes, world_size)) / order.lanes
    if rereads >= 1.5 and size.samples > order.window:
        yield (
            f"The world size, {world_size}, does not divide lanes={order.lanes}, so the ranks read the data about "
            f"{rereads:.1f} times over. Pass a multiple of it as lanes=; after a restore that applies from the "
            "next epoch, or in a Mix at once."
        )
