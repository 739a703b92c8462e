"""The interface of a kind of sample. The rest of the loader calls it, and never asks which kind it has.

To add a kind, write one module with a `SampleKind` and the `SampleSource` that users construct, and export that.
"""

import functools
from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import ClassVar, NamedTuple, Self

import numpy as np

from gpuload.arrays import Ints, offsets_from_sizes
from gpuload.columns.layout import Layout
from gpuload.columns.outputs import Output, SourceNumberOutput
from gpuload.columns.paths import ColumnPath
from gpuload.columns.resolve import Columns, resolve
from gpuload.columns.table_info import TableInfo
from gpuload.dataset.dataset import Dataset
from gpuload.dataset.index import SampleCounts, ShardIndex
from gpuload.decode.chain import DecoderChain
from gpuload.decode.load import Load, SampleSlice
from gpuload.digests import json_digest
from gpuload.errors import OptionError
from gpuload.gather.chunk import GatherFactory
from gpuload.gather.tables import LoadedWindows
from gpuload.plan.drawing import ShardCounts
from gpuload.plan.order import ShardSpan
from gpuload.plan.sizing import DatasetSize
from gpuload.plan.state import DataIdentity


class OutputRequest(NamedTuple):
    """What a loader asks one of its sources to deliver."""

    columns: Columns | None
    fill: object
    info: TableInfo  # after any transform
    is_transformed: bool  # whether any of the loader's sources is
    source_column: str | None  # the name of a Mix's output for source numbers
    sources: "Sequence[SampleIndex]"  # all those of the loader, whose blocks must hold the same types
    is_for_transformers: bool = False  # whether `transformers_inputs` collates, which must know where examples end

    def source_outputs(self, taken_names: Collection[str]) -> list[Output]:
        if self.source_column in taken_names:
            raise OptionError(f"source_column={self.source_column!r} is the name of a column. Choose a new one.")
        return [] if self.source_column is None else [SourceNumberOutput((self.source_column,), ())]

    def row_layout(self) -> Layout:
        """Resolve the columns as if each sample were one row."""
        return resolve(self.columns, self.info, self.fill, self.source_outputs(self.info.schema.names))


class SampleKind(ABC):
    """Says what a sample is. It is sent to Dask workers, so it holds its options and no data set."""

    delivers_columns: ClassVar[bool] = True  # False if batches hold only the kind's own outputs
    samples_are_rows: ClassVar[bool] = False  # whether sample i is row i of a block, so rows can be carried over
    samples_are_batches: ClassVar[bool] = False  # if so, its loader has no batch size, and takes one sample a step
    may_shuffle_rows: ClassVar[bool] = False  # False if shuffling the stored rows would tear the samples apart
    too_short_hint: ClassVar[str] = "Lower length."  # what to do when the data has no sample
    extra_sample_bytes: ClassVar[int] = 0  # that are held for each sample of a window, beside its blocks

    # What identifies it

    @abstractmethod
    def key(self) -> list[object]:
        """Identify the samples in states and index files, as JSON: a name, then each option that decides them.

        Stored files depend on this. End it with `fields_beyond`, so that an option added later counts too.
        """

    def cache_key(self) -> list[object]:
        return self.key()

    @abstractmethod
    def describe(self) -> str:
        """Spell out the options for messages, and for the saved state."""

    @abstractmethod
    def shape_name(self) -> str:
        """Name what a sample is, such as "windows of 8". The sources of a Mix must agree on this."""

    # How many samples each shard has

    @abstractmethod
    def count(self, dataset: Dataset) -> SampleCounts:
        """Count the samples. The data set's index file keeps the result."""

    def pool_samples(self, counts: SampleCounts) -> int:
        """If samples are formed in pools that must be loaded whole, count those of the largest. Otherwise give 0."""
        return 0

    def can_halve(self, counts: SampleCounts) -> bool:
        """Say whether two ranks can share any one of the samples. The gather must then heed `Chunk.half`."""
        return False

    def keeps_rows_apart(self, counts: SampleCounts) -> bool:
        """Say whether rows that are stored far apart never meet in a batch, whatever the shuffle."""
        return False

    def counted_columns(self) -> set[str]:
        """Name the columns that counting reads. The counts depend on the transforms that give them."""
        return set()

    def shard_counts(self, counts: SampleCounts) -> ShardCounts:
        """Return the counts that the plan works with. Override this only if they differ between epochs."""
        return counts.samples

    def counted_lists(self) -> ColumnPath | None:
        """Name a column whose lists were counted, so that the loader's own transform must keep their lengths."""
        return None

    # Which outputs it gives

    @abstractmethod
    def layouts(self, request: OutputRequest) -> tuple[Layout, Layout]:
        """Return the layout of a block, with the sizes of a row; and that of a batch."""

    def check_memory(self, index: "SampleIndex", layout: Layout, batch_size: int, limit: int) -> None:  # noqa: B027
        """Refuse a sample that cannot fit `limit` bytes. The budget itself goes by the sizes of shards."""

    # Which rows a load reads

    @abstractmethod
    def sample_slice(self, index: "SampleIndex", span: ShardSpan) -> SampleSlice:
        """Say which rows hold the samples of the span's slice."""

    @abstractmethod
    def make_load(self, decoders: DecoderChain) -> Load:
        """Make the load that turns such slices into blocks."""

    # How picks become spans to gather

    @abstractmethod
    def prepare_gather(self, loaded: LoadedWindows, kinds: Sequence[Self]) -> GatherFactory:
        """Prepare to gather chunks from some windows. `kinds` has the kind of each source of a Mix."""


@dataclass(frozen=True, eq=False)
class SampleIndex:
    """The samples of one kind in one data set."""

    dataset: Dataset
    kind: SampleKind
    counts: SampleCounts

    @classmethod
    def of(cls, dataset: Dataset, kind: SampleKind) -> "SampleIndex":
        key, transform = kind.key(), dataset._table.chain(sorted(kind.counted_columns()))
        if not (dataset._catalog.has_index_file and transform.is_versioned):
            return cls(dataset, kind, kind.count(dataset))
        if transform:
            key = [*key, transform.digest()]
        count = functools.partial(kind.count, dataset)
        return cls(dataset, kind, dataset._catalog.sample_counts(dataset._subset, key, count))

    @property
    def rows(self) -> ShardIndex:
        return self.dataset._index

    @functools.cached_property
    def shard_counts(self) -> ShardCounts:
        return self.kind.shard_counts(self.counts)

    @functools.cached_property
    def rereads(self) -> Fraction:
        """The units that an epoch loads, with those that shards borrow from the next, over the units that there are."""
        loaded = np.maximum(self.counts.units, self.counts.reach)[self.counts.samples > 0]
        return Fraction(int(loaded.sum()), max(1, int(self.counts.units.sum())))

    @functools.cached_property
    def size(self) -> DatasetSize:
        samples, nbytes = self.counts.samples, int(self.rows.decoded_bytes * self.rereads)
        nbytes += int(samples.sum()) * self.kind.extra_sample_bytes
        return DatasetSize(int(samples.sum()), int(np.count_nonzero(samples)), int(samples.max(initial=0)), nbytes)

    @functools.cached_property
    def identity(self) -> DataIdentity:
        catalog = self.dataset._catalog
        rows = self.rows.identity._replace(
            table_version=self.dataset.version, index_path=catalog.index_path, metadata_path=catalog.newer_metadata_path
        )
        if not (key := self.kind.key()):
            return rows
        fingerprint = json_digest([rows.fingerprint, key, self.counts.samples.tolist()])
        return rows._replace(fingerprint=fingerprint, samples=self.size.samples, sample_kind=self.kind.describe())

    def first_sample(self, shard: int) -> int:
        return int(self._sample_offsets[shard])

    def shards_reached(self, shard: int) -> list[int]:
        """List the shards that hold part of this shard's samples, starting with itself."""
        end = int(self._unit_offsets.searchsorted(self._unit_offsets[shard] + self.counts.reach[shard]))
        return list((shard + np.flatnonzero(self.counts.units[shard:end])).tolist())

    @functools.cached_property
    def _sample_offsets(self) -> Ints:
        return offsets_from_sizes(self.counts.samples)

    @functools.cached_property
    def _unit_offsets(self) -> Ints:
        return offsets_from_sizes(self.counts.units)


class SampleSource:
    """The base of the public classes, such as Packed, that make samples from a data set for a Loader or a Mix."""

    _samples: SampleIndex

    def __len__(self) -> int:
        return self._samples.size.samples
