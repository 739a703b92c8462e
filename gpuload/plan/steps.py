"""Divides an epoch's positions into steps, and a step's positions among the ranks."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gpuload.arrays import Ints, expand_repeats
from gpuload.errors import OptionError


class EpochPosition(NamedTuple):
    """A point `position` samples into an epoch, counted over all ranks."""

    epoch: int
    position: int


class Milestone(NamedTuple):
    """A position, and the number of steps that lead to it from the start of the run."""

    place: EpochPosition
    step: int


BEGINNING = Milestone(EpochPosition(0, 0), 0)


class Runs(NamedTuple):
    """Runs of consecutive samples of a lane, in the order of delivery. Each array has one entry for each run."""

    lanes: Ints
    starts: Ints
    counts: Ints


@dataclass(frozen=True)
class Stepping:
    """Says where steps begin and end. That follows from the position alone, so a resume needs no history."""

    samples: int  # in an epoch
    batch_size: int
    world_size: int
    drop_last: bool
    pad_last: bool
    can_halve: bool = False  # whether two ranks can share a sample, as they can share the rows of a bucket
    hint: str = ""  # another way out, if the samples cannot be dealt

    def __post_init__(self) -> None:
        if self.drop_last and not self.count():
            raise OptionError(
                f"An epoch has no step: drop_last=True drops all {self.samples} samples, since a step takes "
                f"{self.step_samples} (batch_size {self.batch_size} x {self.world_size} ranks). Lower batch_size, or "
                "leave drop_last out."
            )
        if self.stranded(0):
            raise OptionError(
                f"{self.samples} samples cannot be dealt to {self.world_size} ranks in batches of up to "
                f"{self.batch_size} without leaving a rank an empty batch. Pass pad_last=True to fill the last "
                f"step with marked repeats, or drop_last=True to drop it.{self.hint}"
            )

    @property
    def step_samples(self) -> int:
        return self.batch_size * self.world_size

    @property
    def least_step_samples(self) -> int:
        """The fewest samples that give every rank a batch."""
        return -(-self.world_size // 2) if self.can_halve else self.world_size

    def count(self, position: int = 0) -> int:
        """Count the steps from `position` to the end of the epoch."""
        full, tail = divmod(self.samples - position, self.step_samples)
        if self.drop_last or not tail:
            return full
        # A short last step may take samples from the step before.
        can_borrow = full > 0 and (self.batch_size > 1 or self.can_halve)
        return full + 1 if self.pad_last or tail >= self.least_step_samples or can_borrow else full

    def position_after(self, position: int, steps: int) -> int:
        """Return the position `steps` steps after `position`, within the epoch."""
        stop = min(position + steps * self.step_samples, self.samples)
        if 0 < steps < self.count(position) and not self.pad_last:
            return min(stop, self.samples - self.least_step_samples)
        return stop

    def stranded(self, position: int) -> int:
        """Count the samples after `position` that no step takes, although the user did not ask to drop any."""
        return 0 if self.drop_last else self.samples - self.position_after(position, self.count(position))

    def next_step_start(self, place: EpochPosition) -> EpochPosition:
        """Return where the next step starts: at `place`, or in the next epoch if this one has no step left."""
        return place if self.count(place.position) else EpochPosition(place.epoch + 1, 0)

    def steps_before(self, place: EpochPosition) -> int:
        """Count the steps from the start of training to `place`, as if they had all been of this size."""
        return place.epoch * self.count() + max(0, self.count() - self.count(place.position))

    def advance(self, place: EpochPosition, steps: int) -> EpochPosition:
        """Move `place` on by `steps` steps.

        After an epoch's last step the result is the end of that epoch, not the start of the next.
        """
        steps_left = self.count(place.position)
        if steps <= steps_left:
            return EpochPosition(place.epoch, self.position_after(place.position, steps))
        epochs, earlier_steps = divmod(steps - steps_left - 1, self.count())
        return EpochPosition(place.epoch + 1 + epochs, self.position_after(0, earlier_steps + 1))


def lanes_per_rank(lanes: int, world_size: int) -> int:
    """Return the largest number of lanes that a rank reads at a time."""
    return min(lanes, -(-lanes // world_size) + (lanes % world_size > 0))


def runs_for_rank(positions: Ints, lanes: int, world_size: int, rank: int) -> tuple[Runs, Ints]:
    """Return one rank's share of the steps between consecutive `positions`, and its batch size in each step."""
    if has_whole_lanes := lanes % world_size == 0:
        lane_order = np.arange(rank, lanes, world_size)
    else:
        lane_order = np.argsort(np.arange(lanes) % world_size, kind="stable")
    reached = (positions[:, None] - lane_order + lanes - 1) // lanes  # each lane's samples before each position
    starts, counts = reached[:-1], np.diff(reached, axis=0)  # by step and lane
    if not has_whole_lanes:
        # Of each step's samples, listed in `lane_order`, this rank takes those from `low` to `high`.
        low, high = (
            np.diff(positions // world_size * r + np.minimum(positions % world_size, r))[:, None]
            for r in (rank, rank + 1)
        )
        ends = counts.cumsum(axis=1)
        skipped = np.maximum(low - (ends - counts), 0)
        starts, counts = starts + skipped, np.maximum(counts - skipped - np.maximum(ends - high, 0), 0)
    used = counts > 0
    return Runs(np.broadcast_to(lane_order, used.shape)[used], starts[used], counts[used]), counts.sum(axis=1)


def share_of_short_step(start: int, stop: int, lanes: int, world_size: int, rank: int) -> tuple[Runs, int | None]:
    """Deal a step of fewer samples than ranks. Return this rank's sample, and its half of it if it is shared.

    The ranks that have no sample of their own take the second halves of the step's first samples.
    """
    nth, samples = (rank - start) % world_size, stop - start
    half = 1 if nth >= samples else 0 if nth < world_size - samples else None
    index, lane = np.divmod([start + nth % samples], lanes)
    return Runs(lane, index, np.ones(1, np.int64)), half


def pad_last_batch(runs: Runs, last_size: int, stepping: Stepping, lanes: int, rank: int, epoch: range) -> Runs:
    """Extend `runs`, whose last batch has only `last_size` samples, with repeats of the `epoch`'s positions."""
    if last_size:
        run, offset = (column[-last_size:] for column in expand_repeats(runs.counts))
        lane, start = runs.lanes[run], runs.starts[run] + offset
    else:  # Repeat the last position that falls to this rank. It lies in a window that the rank has just read.
        start, lane = np.divmod([max(epoch[0], epoch[-1] - (epoch[-1] - rank) % stepping.world_size)], lanes)
    missing = stepping.batch_size - last_size
    repeats = (np.resize(column, missing) for column in (lane, start, np.ones(1, np.int64)))
    return Runs(*map(np.concatenate, zip(runs, repeats, strict=True)))
