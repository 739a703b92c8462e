"""Catalog: a source's files, listed once. It builds the index of each subset of their rows, or finds a saved one."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import compress
from typing import Any

import pyarrow as pa

from gpuload.dataset import partitions, pruning
from gpuload.dataset.clustering import find_clustered_columns
from gpuload.dataset.counting import count_selected_rows
from gpuload.dataset.filters import Filter
from gpuload.dataset.index import SampleCounts, ShardIndex
from gpuload.dataset.index_builder import IndexBuilder
from gpuload.dataset.index_file import IndexFile
from gpuload.dataset.runner import FileRunner
from gpuload.dataset.scans import with_vector_sizes
from gpuload.dataset.subsets import SubsetSpec
from gpuload.dataset.summary import summarise_counted_file, summarise_file
from gpuload.dataset.unify import SchemaVariant, merge_schemas
from gpuload.digests import json_digest
from gpuload.errors import Error, OptionError
from gpuload.parquet.footer import Footer
from gpuload.parquet.row_group import DatasetView
from gpuload.parquet.selection import Selection
from gpuload.plan.class_mix import ClassRanges
from gpuload.storage.access import Location, StoreOpener
from gpuload.storage.files import File
from gpuload.storage.listing import FileSelection, Listing, Paths, list_files, list_iceberg_table, locations_of
from gpuload.storage.names import natural_sort_key
from gpuload.storage.tables.iceberg_source import is_table_object


class Catalog:
    """A Dataset shares its catalog with all that its `filter` and `split` return."""

    def __init__(
        self,
        source: Paths,
        access: StoreOpener,
        file_choice: FileSelection,
        *,
        index: Location | None,
        version: int | None,
        runner: FileRunner,
    ) -> None:
        self.source, self.runner = locations_of(source, access), runner  # `self.source` stays in the user's order
        self.file_choice = file_choice
        self.index_path = index.path if index else None
        locations = sorted(self.source, key=lambda location: natural_sort_key(location.path))
        self._index_file = index_file = index and IndexFile(index, locations, file_choice, access)
        self._snapshot: Any = None  # of an Iceberg table, if this process has read its metadata
        if not (listing := index_file and index_file.listing()):
            if is_table_object(source):
                fresh = list_iceberg_table(source, access, file_choice, version)
            else:
                fresh = list_files(locations, access, file_choice, version)
            listing = index_file.create(fresh) if index_file else fresh
            # Another process may have written the index file first, from another snapshot.
            if fresh.iceberg_source and fresh.iceberg_source == listing.iceberg_source:
                self._snapshot = fresh.files
        if index and version not in (None, listing.version):
            raise OptionError(
                f"index={index.path!r} holds version {listing.version} of the source, and not version={version}. "
                "Name another index file, or leave version out."
            )
        self.listing: Listing = listing

    @property
    def has_index_file(self) -> bool:
        return bool(self._index_file)

    @property
    def newer_metadata_path(self) -> str | None:
        """An Iceberg table's metadata file, if its columns have changed since the snapshot.

        With an index file it is None, because only one rank would know it.
        """
        snapshot = None if self._index_file else self._snapshot
        return snapshot.metadata_path if snapshot is not None and snapshot.has_newer_schema else None

    def indexes(self, subsets: Sequence[SubsetSpec], parent: ShardIndex | None = None) -> list[ShardIndex]:
        """Return an index for each subset. They are the parts of one split of `parent`, or else there is only one."""
        if (index_file := self._index_file) and self._keys(subsets[0]):
            saved = [index_file.index(self._keys(subset), self.listing, subset.selection) for subset in subsets]
            if all(saved):
                return [index for index in saved if index]
        if parent:
            indexes = self._count(parent.files, parent.info.schema, subsets)
        elif self.listing.table is not None:
            indexes = [self._index_of_table(subsets[0], self.listing.table)]
        else:
            indexes = [self._index_of_files(subsets[0])]
        return self._save(subsets, list(map(with_vector_sizes, indexes)))

    def sample_counts(self, subset: SubsetSpec, kind_key: object, count: Callable[[], SampleCounts]) -> SampleCounts:
        """Return the counts that the index file has for a kind of sample, or else call `count` and store its result."""
        if not self._index_file or not self._keys(subset):
            return count()
        keys = [json_digest([key, kind_key]) for key in self._keys(subset)]
        if not (counts := self._index_file.sample_counts(keys)):
            counts = count()
            self._index_file.add_sample_counts(keys[0], counts)
        return counts

    def clustered_columns(self, subset: SubsetSpec, index: ShardIndex, runner: FileRunner) -> dict[str, ClassRanges]:
        """Return the columns that a subset's rows are clustered by, from the index file or else from the footers."""
        if not self._index_file or not (keys := self._keys(subset)):
            return find_clustered_columns(index, runner)
        if (columns := self._index_file.clustered_columns(keys[0])) is None:
            columns = find_clustered_columns(index, runner)
            self._index_file.add_clustered_columns(keys[0], columns)
        return columns

    def upgrade(self, subset: SubsetSpec, index: ShardIndex) -> ShardIndex:
        """Add to `index` what an index file from release 0.1.0 lacks. This reads the footers, but no rows."""
        jobs = list(zip(index.files, index.by_file(index.counts), index.by_file(index.digests), strict=True))
        builder = IndexBuilder(index.files, self.runner.map_footers(summarise_counted_file, jobs))
        builder.check_name_case(self.listing.table)
        rebuilt = builder.build(index.info.schema, index.selection)
        info = replace(index.info, schema=rebuilt.info.schema)
        return self._save([subset], [replace(rebuilt, info=info)])[0]

    def _keys(self, subset: SubsetSpec) -> list[str]:
        """Return the subset's key in the index file, followed by any key that earlier code stored it under.

        The list is empty if the subset cannot be stored.
        """
        values = partitions.key_values(self.listing.files) if self.listing.table is None else {}
        if values and (subset.initial_filter or not partitions.are_unambiguous(values, subset.key_types)):
            # Release 0.1.0 may have got these counts wrong, so the ones that it stored must not be found.
            return [json_digest([key, "partitions"]) for key in subset.index_keys()]
        return subset.index_keys()

    def _save(self, subsets: Sequence[SubsetSpec], indexes: list[ShardIndex]) -> list[ShardIndex]:
        if self._index_file and self._keys(subsets[0]):
            by_key = {self._keys(subset)[0]: index for subset, index in zip(subsets, indexes, strict=True)}
            self._index_file.add_indexes(by_key, self.listing)
        return indexes

    def _index_of_table(self, subset: SubsetSpec, schema: pa.Schema) -> ShardIndex:
        """Index a Delta or an Iceberg table, whose log gives the schema and the partition values."""
        if subset.key_types:
            raise OptionError("A table's log gives the types of its keys, so leave partition_types out.")
        if row_filter := subset.initial_filter:
            return self._count(self._prune_table(row_filter, schema), schema, [subset])[0]
        files = list(self.listing.files)
        if any(file.deleted for file in files):
            return self._count(files, schema, [subset])[0]
        builder = self._read_footers(files)
        builder.check_name_case(schema)
        return builder.build(schema, Selection())

    def _prune_table(self, row_filter: Filter, schema: pa.Schema) -> Sequence[File]:
        """Return the files that the filter cannot rule out by the table's manifests or its partition values."""
        expression, _ = row_filter.bind(schema)
        files = self.listing.files if self._snapshot is None else self._snapshot.matching(row_filter.conditions(schema))
        # The files of an Iceberg table may have been written under different partition specs.
        key_sets = {frozenset(key for key, _ in file.partition) for file in files}
        keys = [name for name in schema.names if key_sets and all(name in key_set for key_set in key_sets)]
        return pruning.prune_by_partition(files, expression, schema, keys) if keys else files

    def _index_of_files(self, subset: SubsetSpec) -> ShardIndex:
        """Index plain files. The schema is merged from those that the filter cannot rule out by their folders."""
        files, row_filter = self.listing.files, subset.initial_filter
        keys = partitions.key_fields(files, subset.key_types)
        candidates = self._prune_by_folders(row_filter, keys) if row_filter and keys else files
        builder = self._read_footers(candidates or files[:1])
        stores_a_key = any(key.name in variant.schema.names for variant in builder.variants() for key in keys)
        if stores_a_key and len(candidates) < len(files):
            with_doubtful = self._add_doubtful_files(candidates)
            if len(with_doubtful) > len(candidates):
                candidates, builder = with_doubtful, self._read_footers(with_doubtful)
        builder.check_name_case()
        schema = merge_schemas(builder.variants(), keys)
        partitions.check_stored_types(subset.key_types, schema)
        return self._count(candidates, schema, [subset])[0] if row_filter else builder.build(schema, Selection())

    def _prune_by_folders(self, row_filter: Filter, keys: Sequence[pa.Field]) -> Sequence[File]:
        """Return the files whose partition values let some row pass, before the schema is known."""
        files, key_types = self.listing.files, {key.name: key.type for key in keys}
        if not (bound := row_filter.bind_to_keys(key_types)):  # it needs the types of other columns too
            schema = merge_schemas([SchemaVariant(files[-1], Footer(files[-1]).schema, set())], keys)
            try:
                bound = row_filter.bind(schema)[0], schema
            except Error:
                return files
            if any(schema.field(key.name).type != key.type for key in keys):
                return files
        return pruning.prune_by_partition(files, *bound, key_types)

    def _add_doubtful_files(self, candidates: Sequence[File]) -> list[File]:
        """Add the files that may store other values for a key than their folders name, since stored values count."""
        chosen = set(candidates)
        others = [file for file in self.listing.files if file not in chosen]
        chosen.update(compress(others, self.runner.map_footers(pruning.may_contradict_its_folders, others)))
        return [file for file in self.listing.files if file in chosen]

    def _read_footers(self, files: Sequence[File]) -> IndexBuilder:
        return IndexBuilder(files, self.runner.map_footers(summarise_file, files))

    def _count(self, files: Sequence[File], schema: pa.Schema, subsets: Sequence[SubsetSpec]) -> list[ShardIndex]:
        """Build each subset's index, by counting its rows in `files`."""
        views = [DatasetView(schema, subset.selection(schema)) for subset in subsets]
        builders = [IndexBuilder() for _ in views]
        runner = replace(self.runner, slow_unit=" files") if subsets[0].mapped else self.runner
        by_file = runner.scan("counts", functools.partial(count_selected_rows, views), files)
        for file, summaries in zip(files, by_file, strict=True):
            for builder, summary in zip(builders, summaries, strict=True):
                if summary.decoded_rows:  # so that the fingerprint does not depend on how well pruning works
                    builder.add(file, summary)
        return [builder.build(schema, view.selection) for builder, view in zip(builders, views, strict=True)]
