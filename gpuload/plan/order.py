"""The order of one epoch: shards are divided into lanes, and lanes into windows.

Saved states depend on every detail here. docs/order.md states the rules, and golden values freeze them.
"""

import hashlib
from bisect import bisect_left
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np

from gpuload.arrays import Ints, expand_repeats, offsets_from_sizes
from gpuload.plan.drawing import DrawnCounts, ShardCounts
from gpuload.plan.splitmix import GOLDEN_RATIO, finalise

Shuffle = bool | Literal["local"]
MAX_LANES = 1 << 20
MAX_SAMPLES = 1 << 60  # This is more than any data set has, and sums of it stay within int64.


@dataclass(frozen=True)
class Order:
    """The settings that an order depends on, besides the shards' sample counts and the epoch."""

    shuffle: Shuffle
    seed: int
    lanes: int
    window: int  # in samples


class ShardSpan(NamedTuple):
    """Samples `start` to `stop` of a shard, and the slice of the shard that they lie in.

    A span may change with the epoch, when a lane ends inside a shard. The slice is the same in every epoch.
    """

    shard: int
    slice_start: int
    slice_stop: int
    start: int
    stop: int


@dataclass(frozen=True, eq=False)
class Window:
    """Consecutive samples of a lane that are held in memory and shuffled together."""

    lane: int
    size: int
    key: int | None  # the key of its permutation, or None if it is not shuffled
    spans: list[ShardSpan]
    salt: int = 0  # The base of `Seed()`. It is below 2**62, so that a sample's number can be added to it.
    source: int = 0  # the number of its source in a mixture
    skipped: int = 0  # the positions that come before those which this lane takes, if the lanes changed in mid-epoch
    shard_counts: Ints | None = None  # the number of samples that each shard has in this epoch


@dataclass(frozen=True)
class Lane:
    """A lane's spans, grouped into windows. Each list of offsets has one entry for each window, and one for the end."""

    spans: Ints  # Each row holds the fields of a ShardSpan.
    span_offsets: list[int]
    sample_offsets: list[int]


class EpochOrder:
    """The lanes of one epoch. Each is computed when it is first asked for."""

    def __init__(self, counts: ShardCounts, order: Order, epoch: int, source: int = 0, shift: int = 0) -> None:
        """`counts` has the samples in each shard. In a mixture, the mixture's lane l + `shift` reads lane l."""
        self._least_room = None
        if isinstance(counts, DrawnCounts):
            self._least_room, counts = counts.least_room, counts.drawn(hash_key("counts", order.seed, epoch))
        self.order, self._counts, self._epoch, self._source, self._shift = order, counts, epoch, source, shift
        self._salt = hash_key("seed", order.seed, epoch) >> 2
        self._shards = np.flatnonzero(counts)  # Empty shards do not affect the order.
        if order.shuffle:
            words = ("shards", order.seed) if order.shuffle == "local" else ("shards", order.seed, epoch)
            self._shards = self._shards[permutation(len(self._shards), hash_key(*words))]
        self._shard_offsets = offsets_from_sizes(counts[self._shards])
        self._lanes: dict[int, Lane] = {}

    def lane(self, lane: int) -> Lane:
        if lane not in self._lanes:
            spans = _slice_shards(*self._shards_in_lane(lane), counts=self._counts, window=self.order.window)
            sizes = spans[:, 4] - spans[:, 3]  # stop - start
            offsets = room = offsets_from_sizes(sizes)
            if self._least_room is not None:
                shards = spans[:, 0]
                least = np.minimum(self._least_room[shards] * sizes // self._counts[shards], self.order.window)
                room = offsets_from_sizes(np.maximum(sizes, least))
            span_offsets = _group_into_windows(room, self.order.window)
            self._lanes[lane] = Lane(spans, span_offsets, sample_offsets=offsets[span_offsets].tolist())
        return self._lanes[lane]

    def window_offsets(self, lane: int) -> list[int]:
        return self.lane(lane).sample_offsets

    def window(self, lane: int, number: int) -> Window:
        layout = self.lane(lane)
        spans = layout.spans[layout.span_offsets[number] : layout.span_offsets[number + 1]].tolist()
        return Window(
            lane=(lane + self._shift) % self.order.lanes,
            size=layout.sample_offsets[number + 1] - layout.sample_offsets[number],
            key=hash_key("window", self.order.seed, self._epoch, lane, number) if self.order.shuffle else None,
            spans=[ShardSpan(*span) for span in spans],
            salt=self._salt,
            source=self._source,
            shard_counts=self._counts,
        )

    def _shards_in_lane(self, lane: int) -> tuple[Ints, Ints, Ints]:
        """Return the lane's shards in order, and where its part of each shard starts and stops."""
        # A local shuffle keeps each shard with the lane of the mixture that reads it.
        lanes, shift = self.order.lanes, self._shift if self.order.shuffle == "local" else 0
        size, longer_lanes = divmod(int(self._shard_offsets[-1]), lanes)

        def samples_before(lane: int) -> int:
            """Count the samples in the lanes before this one. Lane numbers wrap around in both directions."""
            return lane * size + lane // lanes * longer_lanes + min(lane % lanes, longer_lanes)

        start = samples_before((lane + shift) % lanes - shift) - samples_before(-shift)
        stop = start + size + (lane < longer_lanes)
        indices = np.arange(
            self._shard_offsets.searchsorted(start, "right") - 1, self._shard_offsets.searchsorted(stop)
        )
        if self.order.shuffle == "local":
            indices = indices[permutation(len(indices), hash_key("lane", self.order.seed, self._epoch, lane))]
        shard_starts, shard_stops = self._shard_offsets[indices], self._shard_offsets[indices + 1]
        return (
            self._shards[indices],
            np.maximum(shard_starts, start) - shard_starts,
            np.minimum(shard_stops, stop) - shard_starts,
        )


def shrink_unshuffled_window(order: Order, counts: ShardCounts, load_samples: int) -> Order:
    """Without a shuffle, use small windows. They do not affect the order, and are ready sooner."""
    if order.shuffle:
        return order
    return replace(order, window=min(order.window, max(int(counts.max(initial=1)), load_samples)))


def hash_key(*words: str | int) -> int:
    """Hash `words` to a 64-bit key."""
    return int.from_bytes(
        hashlib.blake2b(" ".join(map(str, words)).encode(errors="surrogatepass"), digest_size=8).digest(), "little"
    )


def permutation(size: int, key: int) -> Ints:
    """Return range(size) sorted by SplitMix64. That is a bijection, so there are no ties and every sort agrees."""
    return np.argsort(finalise(np.arange(size, dtype=np.uint64) * GOLDEN_RATIO + np.uint64(key)))


def _slice_shards(shards: Ints, starts: Ints, stops: Ints, counts: Ints, window: int) -> Ints:
    """Return the spans for these parts of shards. Each shard is split into the fewest even slices that fit a window."""
    sizes = counts[shards]
    if sizes.max() <= window:
        return np.stack([shards, np.zeros_like(shards), sizes, starts, stops], axis=1)
    slice_counts = -(-sizes // window)
    part, number = expand_repeats(slice_counts)
    slice_size, longer_slices = np.divmod(sizes[part], slice_counts[part])
    slice_start, slice_stop = (i * slice_size + np.minimum(i, longer_slices) for i in (number, number + 1))
    start, stop = np.maximum(slice_start, starts[part]), np.minimum(slice_stop, stops[part])
    spans: Ints = np.stack([shards[part], slice_start, slice_stop, start, stop], axis=1)[start < stop]
    return spans


def _group_into_windows(offsets: Ints, window: int) -> list[int]:
    """Group spans with these sample offsets into the fewest windows. Return each window's first span, and the end.

    Of the boundaries that keep the windows so few, each is the one nearest to an even share of the remaining samples.
    """
    count = len(offsets) - 1
    if offsets[-1] <= window:
        return [0, count]
    # These are memoryviews, which give Python ints several times faster than an array does.
    reach_back = offsets.searchsorted(offsets - window).data
    reach_ahead = (offsets.searchsorted(offsets + window, "right") - 1).data
    samples_before = offsets.data
    earliest = [count]  # earliest[k] is the first boundary from which k windows reach the end.
    while earliest[-1]:
        earliest.append(reach_back[earliest[-1]])
    boundaries = [0]
    for windows_left in range(len(earliest) - 1, 0, -1):
        low, boundary = earliest[windows_left - 1], reach_ahead[boundaries[-1]]
        if low < boundary:
            done = samples_before[boundaries[-1]]
            ideal = done + (samples_before[count] - done) // windows_left
            boundary = bisect_left(samples_before, ideal, low, boundary)
            if boundary > low and ideal - samples_before[boundary - 1] < samples_before[boundary] - ideal:
                boundary -= 1
        boundaries.append(boundary)
    return boundaries
