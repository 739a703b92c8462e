"""One rank's endless sequence of batches, as chunks that name the windows and positions to gather."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from gpuload.arrays import Ints
from gpuload.errors import OptionError
from gpuload.plan.drawing import ShardCounts
from gpuload.plan.locator import WindowLocator
from gpuload.plan.mixing import Mixture, MixtureLocator, Phase
from gpuload.plan.order import EpochOrder, Window, shrink_unshuffled_window
from gpuload.plan.sizing import EpochOrders
from gpuload.plan.steps import EpochPosition, Stepping, pad_last_batch, runs_for_rank, share_of_short_step
from gpuload.plan.turns import Interleaving

_MAX_CHUNK_STEPS = 256  # A chunk's batches are all made in one go, under the GIL.
_MAX_MIXTURE_SAMPLES = 1 << 62  # Sums of positions must stay within int64.
_MAX_TABLE_CELLS = 1 << 20  # `runs_for_rank` works on a table of steps by lanes.


@dataclass(frozen=True)
class Chunk:
    """Consecutive batches of one epoch."""

    epoch: int
    sizes: list[int]  # of the batches
    real_samples: int  # the number of samples, without padding
    windows: list[Window]
    runs: Ints  # the index kernel's table
    interleaving: Interleaving | None = None  # Only a mixture has one.
    half: int | None = None  # 0 on one rank and 1 on another, if the chunk is one sample that they share


def schedule(
    source: ShardCounts | Mixture,
    orders: EpochOrders,
    stepping: Stepping,
    rank: int,
    place: EpochPosition,
    chunk_samples: int,
    load_samples: int,
    phase: Phase | None = None,
) -> Iterator[Chunk]:
    """Yield chunks from `place` on. The first has one batch, and their size doubles up to `chunk_samples`.

    `source` is a mixture, which comes with its `phase`, or the number of samples in each shard of a single source.
    """
    steps, mixture_locator = 1, None
    locator: WindowLocator | MixtureLocator
    while True:
        epoch, position = stepping.next_step_start(place)
        order = orders.of(epoch)
        # A chunk is at most a quarter of a window, so that it keeps few windows in memory.
        max_steps = min(chunk_samples, order.window // 4) // stepping.batch_size
        max_steps = max(1, min(max_steps, _MAX_CHUNK_STEPS, _MAX_TABLE_CELLS // order.lanes))
        if isinstance(source, Mixture):  # Its sources run on across its epochs, so it keeps one locator.
            assert phase
            locator = mixture_locator = mixture_locator or MixtureLocator(source, phase, load_samples)
            epoch_start, earliest = phase.epoch_start(epoch), phase.samples_before
            if epoch_start + stepping.samples > _MAX_MIXTURE_SAMPLES:
                raise OptionError(
                    f"A Mix ends after 2**62 samples, and epoch {epoch} goes beyond. Seek an earlier step."
                )
            max_steps = max(1, min(max_steps, source.chunk_samples(order.lanes) // stepping.batch_size))
        else:
            epoch_order = EpochOrder(source, shrink_unshuffled_window(order, source, load_samples), epoch)
            locator, epoch_start, earliest = WindowLocator(epoch_order), 0, 0
        while steps_left := stepping.count(position):
            steps = min(steps, max_steps)
            chunk_steps = min(steps, steps_left)
            if stepping.can_halve:  # Either of the last two steps may be short, so each is a chunk by itself.
                chunk_steps = max(1, min(chunk_steps, steps_left - 2))
            positions = position + stepping.step_samples * np.arange(chunk_steps + 1)
            positions[-2:] = (
                stepping.position_after(position, chunk_steps - 1),
                stepping.position_after(position, chunk_steps),
            )
            runs, sizes = runs_for_rank(epoch_start + positions, order.lanes, stepping.world_size, rank)
            half = None
            if stepping.can_halve and positions[1] - position < stepping.world_size:
                start, stop = (epoch_start + positions).tolist()
                runs, half = share_of_short_step(start, stop, order.lanes, stepping.world_size, rank)
                sizes[0] = 1
            real_samples = int(sizes.sum())
            if stepping.pad_last and sizes[-1] < stepping.batch_size:
                known = range(max(epoch_start, earliest), epoch_start + stepping.samples)
                runs = pad_last_batch(runs, int(sizes[-1]), stepping, lanes=order.lanes, rank=rank, epoch=known)
                sizes[-1] = stepping.batch_size
            yield replace(Chunk(epoch, sizes.tolist(), real_samples, *locator.locate(runs)), half=half)
            position, steps = int(positions[-1]), steps * 2
        place = EpochPosition(epoch + 1, 0)
