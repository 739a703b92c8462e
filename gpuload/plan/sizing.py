"""Turns the user's options, which may be left out or given in bytes, into an Order."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from gpuload.errors import StateError
from gpuload.plan.order import MAX_SAMPLES, Order, Shuffle

# The default window holds this many average shards, within these limits. For clustered rows it grows to the upper one.
_AUTO_SHARDS, _AUTO_MIN_BYTES, _AUTO_MAX_BYTES = 8, 256 * 10**6, 2 * 10**9


class Bytes(int):
    """A window given in decoded bytes rather than samples."""


class DatasetSize(NamedTuple):
    """The size of a data set, over all its columns."""

    samples: int
    shards: int  # Empty shards are not counted.
    largest_shard: int  # in samples
    decoded_bytes: int

    def samples_in(self, nbytes: int) -> int:
        return min(max(1, nbytes * self.samples // max(1, self.decoded_bytes)), MAX_SAMPLES)

    def window_samples(self, window: int) -> int:
        return self.samples_in(window) if isinstance(window, Bytes) else min(window, MAX_SAMPLES)


def usual_auto_window(size: DatasetSize) -> int:
    """Return the default window in samples, for rows that are not clustered."""
    window = -(-_AUTO_SHARDS * size.samples // size.shards)
    return min(max(window, size.samples_in(_AUTO_MIN_BYTES)), largest_auto_window(size))


def largest_auto_window(size: DatasetSize) -> int:
    return size.samples_in(_AUTO_MAX_BYTES)


class EpochOrders(NamedTuple):
    """The order of each epoch: `first` up to and including epoch `until`, and `later` after it."""

    first: Order
    until: int
    later: Order

    def of(self, epoch: int) -> Order:
        return self.first if epoch <= self.until else self.later


@dataclass(frozen=True)
class OrderOptions:
    """The options as the user gave them. None stands for a default, which a saved state may override."""

    shuffle: Shuffle | None
    seed: int | None
    lanes: int | None
    window: int | None

    @property
    def shuffles_in_auto_window(self) -> bool:
        return bool(self.shuffle) and self.window is None

    def fresh(self, size: DatasetSize, world_size: int, auto_window: int | None = None) -> EpochOrders:
        """Return the orders of a loader that has no saved state. `auto_window` replaces the usual default."""
        lanes, window = self._lanes_and_window(size, world_size, auto_window or usual_auto_window(size))
        order = Order(self.shuffle or False, self.seed or 0, lanes, window)
        return EpochOrders(order, 0, order)

    def restored(self, size: DatasetSize, saved: Order, epoch: int) -> EpochOrders:
        """Return `saved` for every epoch, except that explicit lanes or an explicit window apply after `epoch`."""
        window = saved.window if self.window is None else size.window_samples(self.window)
        return EpochOrders(saved, epoch, replace(saved, lanes=self.lanes or saved.lanes, window=window))

    def check_agrees(self, saved: Order) -> None:
        """Refuse a state that was saved with another shuffle or seed."""
        for name, requested, in_state in (("shuffle", self.shuffle, saved.shuffle), ("seed", self.seed, saved.seed)):
            if requested is not None and requested != in_state:
                raise StateError(
                    f"The state was saved with {name}={in_state!r}, but this loader was given {name}={requested!r}. "
                    f"Pass {name}={in_state!r}, or leave it out."
                )

    def _lanes_and_window(self, size: DatasetSize, world_size: int, auto_window: int) -> tuple[int, int]:
        if self.window is None:
            window = auto_window
            if self.lanes:
                window = max(window // self.lanes, min(size.largest_shard, window))
        else:
            window = size.window_samples(self.window)
        return self.lanes or (1 if size.samples <= window else world_size), window
