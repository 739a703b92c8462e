"""What a loader reads, with its columns resolved: one source, or those of a Mix."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import pyarrow as pa

from gpuload.columns.layout import Layout
from gpuload.columns.resolve import Columns
from gpuload.dataset.dataset import Dataset
from gpuload.dataset.transform_trial import try_transforms
from gpuload.decode.load import LoadRecipe, SampleSlice
from gpuload.decode.spec import DecodeSpec
from gpuload.errors import DataError, Error, quoted_list
from gpuload.gather.chunk import GatherFactory
from gpuload.gather.tables import LoadedWindows
from gpuload.loader.new_files import tag_files
from gpuload.loader.options import Options
from gpuload.loader.progress import TransformMeter
from gpuload.loader.shard_sizes import ShardSizes
from gpuload.pipeline.model_inputs import transformers_inputs
from gpuload.plan.drawing import ShardCounts
from gpuload.plan.mix_state import mixture_identity
from gpuload.plan.mixing import Mixture
from gpuload.plan.order import Order, ShardSpan
from gpuload.plan.sizing import DatasetSize
from gpuload.plan.state import DataIdentity
from gpuload.samples.kind import OutputRequest, SampleIndex, SampleKind, SampleSource
from gpuload.samples.mix import Mix
from gpuload.samples.mix_checks import check_same_columns, check_same_outputs
from gpuload.samples.rows import samples_of
from gpuload.transform.chain import TransformChain
from gpuload.transform.spec import BoundTransform

_CHUNK_BYTES = 16 << 20
_SMALL_DATA_BYTES = 10**7  # this costs little, however often it is decoded


@dataclass(frozen=True, eq=False)
class ResolvedSource:
    index: SampleIndex
    spec: DecodeSpec  # of its blocks
    layout: Layout  # of its batches, with the sizes of one sample
    schema: pa.Schema  # after any transform
    shard_sizes: ShardSizes


@dataclass(frozen=True, eq=False)
class Sources:
    all: tuple[ResolvedSource, ...]
    mixture: Mixture | None = None

    @classmethod
    def of(
        cls, source: Dataset | SampleSource | Mix, columns: Columns | None, fill: object, options: Options
    ) -> "Sources":
        if not isinstance(source, Mix):
            return cls((_SourceResolver([source], fill, options).resolve(0, columns),))
        resolver = _SourceResolver(list(source._sources.values()), fill, options, source._source_column)
        columns = list(columns) if isinstance(columns, Iterator) else columns  # each source goes through them
        resolved = []
        for number, name in enumerate(source.names):
            with _naming_source(name):
                resolved.append(resolver.resolve(number, columns))
        schemas = [one.schema for one in resolved]
        if columns is None and resolved[0].index.kind.delivers_columns:
            check_same_columns(source.names, schemas)
            for number, schema in enumerate(schemas):
                if schema.names != schemas[0].names:  # the same columns, in another order
                    resolved[number] = resolver.resolve(number, schemas[0].names)
        check_same_outputs(source.names, [one.layout for one in resolved], schemas)
        return cls(tuple(resolved), replace(source._mixture, identities=tuple(one.index.identity for one in resolved)))

    def held_weakly(self, meter: TransformMeter) -> "Sources":
        """Return a copy for the pipeline's threads. They must not keep alive an object whose method is a transform."""
        weak = []
        for source in self.all:
            index = replace(source.index, dataset=source.index.dataset._without_transforms())
            transform, counted = meter.watching(source.spec.transform), source.spec.counted.held_weakly()
            weak.append(replace(source, index=index, spec=source.spec._replace(transform=transform, counted=counted)))
        return replace(self, all=tuple(weak))

    @property
    def is_transformed(self) -> bool:
        return any(source.spec.transform for source in self.used)

    @functools.cached_property
    def used(self) -> list[ResolvedSource]:
        """The sources whose weight is not 0."""
        weights = self.mixture.weights if self.mixture else [1]
        return [source for source, weight in zip(self.all, weights, strict=True) if weight]

    @property
    def kind(self) -> SampleKind:
        """The first source's kind of sample. Those of the others differ only in their options.

        Plain rows may be mixed with sampled ones. The sampled kind then gathers both.
        """
        return min((source.index.kind for source in self.all), key=lambda kind: kind.samples_are_rows)

    @property
    def largest_pool(self) -> int:
        return max(source.index.kind.pool_samples(source.index.counts) for source in self.used)

    @property
    def can_halve(self) -> bool:
        return all(source.index.kind.can_halve(source.index.counts) for source in self.used)

    @property
    def epoch_samples(self) -> int:
        return self.mixture.samples if self.mixture else self.size.samples

    @property
    def shard_counts(self) -> ShardCounts | Mixture:
        """The number of samples in each shard, as `schedule` takes it."""
        return self.mixture or self.all[0].index.shard_counts

    @property
    def recipes(self) -> list[LoadRecipe]:
        return [LoadRecipe(source.spec, source.index.kind.make_load) for source in self.all]

    @property
    def is_remote(self) -> bool:
        return any(source.index.rows.remote for source in self.used)

    @property
    def dropped(self) -> int:
        return sum(source.index.counts.dropped for source in self.used)

    @functools.cached_property
    def layout(self) -> Layout:
        """The layout of every source's batches, with the largest of their sizes."""
        layouts = [source.layout for source in self.used]
        return replace(
            layouts[0],
            batch_bytes=max(layout.batch_bytes for layout in layouts),
            decoded_bytes=max(layout.decoded_bytes for layout in layouts),
        )

    @functools.cached_property
    def size(self) -> DatasetSize:
        samples, shards, largest_shards, nbytes = zip(*(source.index.size for source in self.used), strict=True)
        return DatasetSize(sum(samples), sum(shards), max(largest_shards), sum(nbytes))

    @functools.cached_property
    def identity(self) -> DataIdentity:
        return mixture_identity(self.mixture) if self.mixture else self.all[0].index.identity

    @functools.cached_property
    def file_tags(self) -> list[str]:
        return tag_files(self.all[0].index.rows)

    def orders(self, order: Order) -> list[Order]:
        """Return the order of each used source, given the loader's."""
        if not (mixture := self.mixture):
            return [order]
        return [mixture.order_of(number, order) for number, weight in enumerate(mixture.weights) if weight]

    def sample_slice(self, number: int, span: ShardSpan) -> SampleSlice:
        """Say what to load for a span of source `number`, and estimate its size."""
        index, sizes = self.all[number].index, self.all[number].shard_sizes
        samples = index.kind.sample_slice(index, span)
        own_rows = samples.rows[0]._replace(relative_row_size=float(sizes.relative_row_sizes[span.shard]))
        nbytes = float(sizes.nbytes[span.shard]) * (samples.stop - samples.start) / samples.shard_samples
        return samples._replace(rows=(own_rows, *samples.rows[1:]), source=number, nbytes=nbytes)

    def prepare_gather(self, loaded: LoadedWindows) -> GatherFactory:
        return self.kind.prepare_gather(loaded, [source.index.kind for source in self.all])

    def average_bytes(self, samples: Sequence[int]) -> float:
        """Estimate the size of the blocks for so many samples of each used source."""
        return sum(count * source.layout.block_bytes for count, source in zip(samples, self.used, strict=True))

    def most_bytes(self, samples: Sequence[int]) -> float:
        """Estimate that size if a shuffle brings the largest samples together."""
        return sum(source.shard_sizes.most_bytes(count) for count, source in zip(samples, self.used, strict=True))

    def layout_for_large_rows(self) -> Layout:
        """Return the layout with the sizes that chunks and cuDF must allow for: those of the largest rows."""
        if not self.kind.samples_are_rows:  # the size of a shard then says little about that of a sample
            return self.layout
        layout, samples = self.layout, max(1, int(_CHUNK_BYTES / self.layout.batch_bytes))
        ratio = max(one.shard_sizes.most_bytes(samples) / (samples * one.layout.block_bytes) for one in self.used)
        return replace(layout, batch_bytes=layout.batch_bytes * ratio, decoded_bytes=layout.decoded_bytes * ratio)

    def warnings(self) -> Iterator[str]:
        for index in (source.index for source in self.used):
            if index.rereads >= 2 and index.rows.decoded_bytes > _SMALL_DATA_BYTES:
                yield (
                    f"The row groups are short beside the samples of {index.kind.describe()}, so each row is decoded "
                    f"and held about {float(index.rereads):.0f} times. Write larger row groups."
                )


class _SourceResolver:
    """Checks the loader's options against each of its sources."""

    def __init__(
        self,
        sources: Sequence[Dataset | SampleSource],
        fill: object,
        options: Options,
        source_column: str | None = None,
    ) -> None:
        self._sources, self._indexes = sources, list(map(samples_of, sources))
        self._fill, self._options, self._source_column = fill, options, source_column
        self._first_trials: dict[int, BoundTransform] = {}  # by the function's id

    def resolve(self, number: int, columns: Columns | None) -> ResolvedSource:
        index, kind, options = self._indexes[number], self._indexes[number].kind, self._options
        options.check_batch_size(kind.samples_are_batches)
        index.dataset._upgrade_index()
        rows, samples = index.rows, index.size.samples
        if not rows.size.samples:
            files = [file.path for file in rows.files]
            where = f"in {quoted_list(files, 3)}" if files else "that the filters, split or table's log keep"
            raise DataError(f"There are no rows {where}, so an epoch has no step. Check the source.")
        if not samples:
            raise DataError(
                f"The data is too short for one sample, so an epoch has no step: {self._sources[number]!r}. "
                f"{kind.too_short_hint}"
            )
        maps = index.dataset._transforms
        transforms = index.dataset.map(options.transform)._transforms if options.transform else maps
        table = try_transforms(transforms, rows, identify=bool(options.cache))
        info, steps = table.info, list(map(self._with_shared_mutations, table.steps))
        if options.transform:  # it runs after the samples were counted
            steps[-1] = replace(steps[-1], counted_lists=kind.counted_lists())
        blocks, batches = kind.layouts(
            OutputRequest(
                columns=columns,
                fill=self._fill,
                info=info,
                is_transformed=bool(options.transform) or any(one.dataset._transforms for one in self._indexes),
                source_column=self._source_column,
                sources=self._indexes,
                is_for_transformers=options.collate is transformers_inputs,
            )
        )
        batches = replace(
            batches,
            block_bytes=blocks.block_bytes * (rows.size.samples * float(index.rereads) / samples)
            + kind.extra_sample_bytes,
            decoded_bytes=blocks.decoded_bytes
            * rows.decoded_rows
            / samples,  # filters drop rows after they are decoded
        )
        transform = TransformChain.giving((column.path[0] for one in blocks.outputs for column in one.inputs), steps)
        counted = TransformChain.giving(sorted(kind.counted_columns()), steps[: len(maps)])
        for step in (*transform.steps, *counted.steps):
            options.check_can_run(step)
        spec = DecodeSpec(blocks, rows.view, transform, counted).with_timestamp_units()
        return ResolvedSource(index, spec, batches, info.schema, ShardSizes(index, spec, info, batches.block_bytes))

    def _with_shared_mutations(self, step: BoundTransform) -> BoundTransform:
        """A function that loads its model in its first call changes nothing when it is tried on the next source."""
        first = self._first_trials.setdefault(id(step.function), step)
        return replace(step, mutated_values=first.mutated_values)


@contextmanager
def _naming_source(name: str) -> Iterator[None]:
    try:
        yield
    except Error as error:
        error.args = (f"In source {name!r} of the Mix: {error}",)
        raise
