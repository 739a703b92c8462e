"""What Packed, Windows and Groups share: a sample is `length` consecutive units, and the next starts `stride` later.

A unit is a token or a row. Units lie in *runs*, and no sample crosses from one run into the next. Some kinds also make
one shorter sample of a run that has fewer than `length` units.
"""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np

from gpuload.arrays import Ints
from gpuload.decode.blocks import Block
from gpuload.decode.chain import DecoderChain
from gpuload.decode.context import LoadContext
from gpuload.decode.load import SampleSlice
from gpuload.errors import DataError
from gpuload.parquet.slices import ShardSlice
from gpuload.plan.order import ShardSpan
from gpuload.samples.kind import SampleIndex, SampleKind


class ShardSamples(NamedTuple):
    """Where the samples of one shard lie."""

    units: tuple[int, ...]  # in the shard, and in each following one that its last sample reaches into
    skip: int  # the units before the first sample of the shard's first run
    leading: int  # the number of samples that start in that run
    reach: int  # the units up to the end of the shard's last sample
    last_has_samples: bool  # whether the last of those shards has samples of its own, and so is loaded whole too

    def key(self) -> list[object]:
        return [self.units, self.skip, self.leading, self.reach]


@dataclass(frozen=True)
class StridedKind(SampleKind):
    """`count` must give the details "skips" and "leading", as `ShardSamples` explains them."""

    length: int
    stride: int

    units_are_rows: ClassVar[bool]

    @property
    def lengths_vary(self) -> bool:
        """Whether a sample may have fewer than `length` units."""
        return False

    @abstractmethod
    def units_in(self, block: Block) -> int: ...

    def find_runs(self, samples: SampleSlice, decoders: DecoderChain, context: LoadContext) -> Ints:
        """For each of the shard's runs that has samples, return its first sample and that sample's first unit.

        If lengths vary, a third column has the length of the run's samples.
        """
        placement = placement_of(samples)
        if self.lengths_vary:
            return np.array([(0, placement.skip, min(self.length, placement.reach - placement.skip))])
        return np.array([(0, placement.skip)])

    def cache_key(self) -> list[object]:
        return self.key()[1:]  # version 1 of the cache leaves out the name

    def sample_slice(self, index: SampleIndex, span: ShardSpan) -> SampleSlice:
        shard, counts = span.shard, index.counts
        reached = index.shards_reached(shard)
        return SampleSlice(
            rows=tuple(map(index.rows.shard, reached)),
            start=span.slice_start,
            stop=span.slice_stop,
            first=index.first_sample(shard) + span.slice_start,
            shard_samples=int(counts.samples[shard]),
            placement=ShardSamples(
                units=tuple(counts.units[reached].tolist()),
                skip=int(counts.details["skips"][shard]),
                leading=int(counts.details["leading"][shard]),
                reach=int(counts.reach[shard]),
                last_has_samples=bool(counts.samples[reached[-1]]),
            ),
        )

    def samples_in(self, units: Any) -> Any:
        """Count the samples in runs of so many units."""
        return np.maximum(0, (units - self.length) // self.stride + 1)

    def samples_between(self, run_starts: Ints, run_stops: Ints, lows: Ints, highs: Ints) -> tuple[Ints, Ints]:
        """Count each run's samples that start from unit `lows` up to `highs`. Also return where the first starts."""
        total = self.samples_in(run_stops - run_starts)
        before, until = (np.clip(-((run_starts - edge) // self.stride), 0, total) for edge in (lows, highs))
        return until - before, run_starts + before * self.stride

    def reach_of(self, first_unit: Ints, samples: Ints) -> Ints:
        """Return the unit after the last of so many samples from `first_unit`, or 0 where there are none."""
        return np.where(samples > 0, first_unit + (samples - 1) * self.stride + self.length, 0)

    def units_covered(self, samples: Ints) -> int:
        """Count the units that are in some sample, given the number of samples in each run."""
        return int(((samples[samples > 0] - 1) * min(self.stride, self.length) + self.length).sum())


def placement_of(samples: SampleSlice) -> ShardSamples:
    assert isinstance(samples.placement, ShardSamples)
    return samples.placement


def miscount_error(shard: ShardSlice, is_mapped: bool) -> DataError:
    """`is_mapped` says that what was counted came from `Dataset.map`."""
    shard.file.check_unchanged()
    if is_mapped:
        return DataError(
            f"The data set's transform gives other results for {shard} than when they were counted. It must be "
            "deterministic, and treat each row by itself, so it cannot pad to the longest row of a call. If it has "
            "changed, make the samples again, and give it a new version."
        )
    return DataError(
        f"The rows of {shard} are not those that were counted. Make a new Dataset, and delete its index file if "
        "it has one. If that does not help, the file's statistics are wrong: write it again."
    )
