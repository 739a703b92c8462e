"""The order of a mixture: which source has each turn in a lane, and which of its samples comes then.

A run of a mixture is divided into *phases*. A new one starts wherever a state is loaded with other weights, sources,
lanes or sizes. Saved states depend on every detail here. docs/order.md states the rules, and golden values freeze them.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from gpuload.arrays import Ints
from gpuload.plan.drawing import ShardCounts
from gpuload.plan.order import Order, Window, hash_key
from gpuload.plan.source_order import SourceLocator, SourceProgress
from gpuload.plan.state import DataIdentity
from gpuload.plan.steps import BEGINNING, EpochPosition, Milestone, Runs
from gpuload.plan.turns import Interleaving, Turns
from gpuload_kernels import tables as t

_MAX_WINDOWS_PER_CHUNK = 64  # for each source


@dataclass(frozen=True, eq=False)
class Mixture:
    """What the order of a Mix depends on. The tuples have one entry for each source."""

    names: tuple[str, ...]
    weights: tuple[Fraction, ...]  # These add up to 1.
    counts: tuple[ShardCounts, ...]
    samples: int  # in an epoch of the mixture
    identities: tuple[DataIdentity, ...] = ()  # A loader adds these, since they may need footers to be read.

    def order_of(self, source: int, order: Order) -> Order:
        """Return the order of one source within the mixture's `order`.

        It has its own seed, because sources of equal size would otherwise be shuffled alike. Its window is its weight's
        share of the mixture's window, but holds its largest shard if the mixture's window does.
        """
        min_window = min(int(self.counts[source].max()), order.window)
        window = max(int(order.window * self.weights[source]), min_window)
        return replace(order, seed=hash_key("source", order.seed, self.names[source]), window=window)

    def chunk_samples(self, lanes: int) -> int:
        """Return a limit on a chunk. A small source has a new window every few samples, and each costs Python time."""
        turns_per_lane_epoch = (
            max(1, int(counts.sum()) // lanes) / weight
            for counts, weight in zip(self.counts, self.weights, strict=True)
            if weight
        )
        return int(_MAX_WINDOWS_PER_CHUNK * min(turns_per_lane_epoch))


class SourceRecord(NamedTuple):
    """What a phase knows of one source."""

    identity: DataIdentity
    weight: Fraction  # 0 if it has been removed
    window: int  # of the epochs that it begins in this phase
    progress: SourceProgress  # at the start of the phase


@dataclass(frozen=True)
class Phase:
    """A part of a run in which the mixture stays the same. With the position, it gives all the batches that follow."""

    sources: Mapping[str, SourceRecord]  # those of the Mix in its order, and then all that it ever had
    samples: int  # in an epoch of the mixture
    order: Order
    start: Milestone = BEGINNING
    samples_before: int = 0  # the positions of the run that come before `start`
    is_staggered: bool = True  # False in a run that was begun by release 0.1.0, until it changes

    @classmethod
    def first(cls, mixture: Mixture, order: Order) -> "Phase":
        records = (
            SourceRecord(identity, weight, mixture.order_of(number, order).window, SourceProgress())
            for number, (identity, weight) in enumerate(zip(mixture.identities, mixture.weights, strict=True))
        )
        return cls(dict(zip(mixture.names, records, strict=True)), mixture.samples, order)

    @property
    def shares(self) -> dict[str, Fraction]:
        return {name: source.weight for name, source in self.sources.items() if source.weight}

    def epoch_start(self, epoch: int) -> int:
        """Return the position in the run at which an epoch starts, or would have if it had all been in this phase."""
        return self.samples_before + (epoch - self.start.place.epoch) * self.samples - self.start.place.position

    def turns(self) -> Turns:
        return Turns([source.weight for source in self.sources.values()], self.order.lanes, self.is_staggered)

    def resumed(self, mixture: Mixture, order: Order, here: Milestone, epoch_is_over: bool) -> "Phase":
        """Return the phase in which `mixture` goes on from `here`. A new one starts only if something has changed."""
        wanted = Phase.first(mixture, order)
        if self._settings() == wanted._settings():
            phase, progress = self, {name: source.progress for name, source in self.sources.items()}
        else:
            samples_before = self.epoch_start(here.place.epoch) + here.place.position
            position = mixture.samples if epoch_is_over else min(here.place.position, mixture.samples)
            start = Milestone(EpochPosition(here.place.epoch, position), here.step)
            phase, progress = (
                replace(wanted, start=start, samples_before=samples_before),
                self._progress(samples_before),
            )

        sources = {}
        for name, source in wanted.sources.items():
            own = progress.get(name, SourceProgress())
            sources[name] = source._replace(
                progress=own.with_lanes(order.lanes, source.identity.samples) if source.weight else own
            )
        for name, source in self.sources.items():
            sources.setdefault(name, source._replace(weight=Fraction(0), progress=progress[name]))
        return replace(phase, sources=sources)

    def _settings(self) -> tuple[object, ...]:
        return list(self.shares.items()), self.samples, self.order  # The order of the names counts too.

    def _progress(self, position: int) -> dict[str, SourceProgress]:
        """Work out where each source stands at a position of the run."""
        turns = self.turns()
        taken = turns.before(position) - turns.before(self.samples_before)
        return {
            name: source.progress.after(by_lane, source.identity.samples, source.window)
            for (name, source), by_lane in zip(self.sources.items(), taken, strict=True)
        }


class MixtureLocator:
    """Does for runs of a mixture's turns what WindowLocator does for runs of one source's samples."""

    def __init__(self, mixture: Mixture, phase: Phase, load_samples: int) -> None:
        self._turns, self._sources = phase.turns(), {}
        # Adding this to a source's turns in a lane, as the phase's weights count them, gives the samples taken.
        self._offsets = -self._turns.before(phase.samples_before)
        for number, source in enumerate(phase.sources.values()):
            if source.weight:
                counts, order = mixture.counts[number], mixture.order_of(number, phase.order)
                self._sources[number] = SourceLocator(number, counts, order, source.progress, load_samples)
                self._offsets[number] += source.progress.taken or 0

    def locate(self, runs: Runs) -> tuple[list[Window], Ints, Interleaving]:
        """Return the windows, the table of runs sorted by source, and how to put the samples back in turn."""
        starts = self._turns.by_source(runs.lanes, runs.starts)
        counts = self._turns.by_source(runs.lanes, runs.starts + runs.counts) - starts
        starts += self._offsets[:, runs.lanes]
        window_numbers, tables, slot = dict[Window, int](), [], 0
        for source in np.flatnonzero(counts.any(axis=1)).tolist():
            used = counts[source] > 0
            source_runs = Runs(runs.lanes[used], starts[source, used], counts[source, used])
            for windows, table in self._sources[source].locate(source_runs):
                numbers = np.array([window_numbers.setdefault(window, len(window_numbers)) for window in windows])
                table[:, t.RUN_WINDOW] = numbers[table[:, t.RUN_WINDOW]]
                table[:, t.RUN_SLOT] += slot
                slot = table[-1, t.RUN_SLOT]
                tables.append(table[:-1])
        interleaving = self._turns.interleaving(runs, counts.sum(axis=1))
        return list(window_numbers), np.concatenate([*tables, [(slot, 0, 0)]]), interleaving
