"""A *load*: the one task that threads or Dask workers run. It turns some samples into the blocks that hold them."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from gpuload.arrays import Ints
from gpuload.decode.base import DecodeResources
from gpuload.decode.blocks import Block, memory_held
from gpuload.decode.chain import DecoderChain
from gpuload.decode.choose import choose_decoders
from gpuload.decode.context import LoadContext
from gpuload.decode.spec import DecodeSpec
from gpuload.parquet.slices import ShardSlice


class SamplePlacement(Protocol):
    """Where the samples of a shard lie in its rows. Only their kind of sample looks inside."""

    def key(self) -> list[object]:
        """Identify this in the name of a cache entry."""


class SampleSlice(NamedTuple):
    """Samples `start` to `stop` of a shard. That is all of them, unless they exceed a window."""

    rows: tuple[ShardSlice, ...]  # what a load may read: the shard's own rows, then those of following shards
    start: int
    stop: int
    first: int  # the number of sample `start` in its source
    shard_samples: int
    placement: SamplePlacement | None = None  # None if sample i is row i
    source: int = 0  # its number in a Mix
    nbytes: float = 0  # an estimate of the size of its blocks

    @classmethod
    def of_rows(cls, rows: ShardSlice) -> "SampleSlice":
        return cls((rows,), rows.start, rows.stop, rows.first, rows.shard_rows)

    @property
    def is_whole(self) -> bool:
        return self.stop - self.start == self.shard_samples

    def position(self, sample: int) -> tuple[object, ...]:
        """Identify a point in the shard. One slice's `stop` has the same position as the next one's `start`."""
        return self.source, self.rows[0].file, self.rows[0].group, sample


class LoadedSlice(NamedTuple):
    samples: SampleSlice
    blocks: list[Block]
    sample_table: Ints | None = None  # tells the kind of sample where in the blocks its samples are

    def memory_held(self) -> int:
        return memory_held(self.blocks) + (0 if self.sample_table is None else self.sample_table.nbytes)


# A load returns one result for each slice. It gives up with CancelledError once the context says to stop.
Load = Callable[[Sequence[SampleSlice], LoadContext], list[LoadedSlice]]


class LoadRecipe(NamedTuple):
    """How to load one source. It can be pickled, and holds nothing that grows with the data."""

    spec: DecodeSpec
    make_load: Callable[[DecoderChain], Load]  # its kind of sample's method


def make_load(recipes: Sequence[LoadRecipe], resources: DecodeResources, option: str, gpu: int | None) -> Load:
    """Make one load for all the sources of a loader. `option` is the `decoder` option."""
    loads = [recipe.make_load(choose_decoders(recipe.spec, resources, option, gpu)) for recipe in recipes]

    def load_by_source(slices: Sequence[SampleSlice], context: LoadContext) -> list[LoadedSlice]:
        loaded = dict[SampleSlice, LoadedSlice]()
        for source in {samples.source for samples in slices}:
            from_source = [samples for samples in slices if samples.source == source]
            loaded.update(zip(from_source, loads[source](from_source, context), strict=True))
        return [loaded[samples] for samples in slices]

    return loads[0] if len(loads) == 1 else load_by_source
