"""ShardIndex: all that planning needs to know about a data set. A *shard* is the selected rows of one row group."""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from gpuload.arrays import Ints, expand_repeats, offsets_from_sizes
from gpuload.columns.paths import ColumnPath
from gpuload.columns.table_info import TableInfo
from gpuload.digests import json_digest
from gpuload.parquet.row_group import DatasetView
from gpuload.parquet.selection import Selection
from gpuload.parquet.slices import ShardSlice
from gpuload.plan.order import ShardSpan
from gpuload.plan.sizing import DatasetSize
from gpuload.plan.state import DataIdentity
from gpuload.storage.files import File
from gpuload.storage.tables.column_mapping import ColumnMapping

UNEVEN = 1.25  # rows are uneven if some shard's average row is this many times as large as the data set's


@dataclass(frozen=True, eq=False, kw_only=True)
class ShardIndex:
    files: list[File]
    groups_per_file: Ints
    counts: Ints  # the number of rows in each shard
    digests: Ints  # which rows each shard has, as `RowMaskDigest` gives it
    selection: Selection
    info: TableInfo
    decoded_bytes: int
    decoded_rows: int  # in the row groups that have a selected row, since rows are dropped after they are decoded
    # For each column with uneven rows: the size of each shard's average row, over that of the data set's.
    relative_row_sizes: dict[ColumnPath, Any]

    @property
    def has_content_digests(self) -> bool:
        """An index from release 0.1.0 has none, and no `relative_row_sizes` either."""
        return all(file.content_digest for file in self.files)

    @property
    def column_mapping(self) -> ColumnMapping | None:
        return self.files[0].column_mapping if self.files else None

    @functools.cached_property
    def view(self) -> DatasetView:
        return DatasetView(self.info.schema, self.selection)

    @functools.cached_property
    def size(self) -> DatasetSize:
        return DatasetSize(
            samples=int(self.counts.sum()),
            shards=int(np.count_nonzero(self.counts)),
            largest_shard=int(self.counts.max(initial=0)),
            decoded_bytes=self.decoded_bytes,
        )

    @functools.cached_property
    def identity(self) -> DataIdentity:
        """What a saved state knows the data by. Filters count only through the rows that they select."""
        names = self._relative_names()
        parts = [names, [file.size for file in self.files], self.by_file(self.counts)]
        if self.digests.any():
            parts.append(self.digests.tolist())
        # An Iceberg snapshot's id does not say which schema it was read in. This matters if a name has two meanings.
        reused_names = self.column_mapping.reused_names if self.column_mapping else []
        return DataIdentity(
            fingerprint=json_digest(parts),
            contents=json_digest([*(file.content_digest for file in self.files), *reused_names]),
            files=len(self.files),
            samples=self.size.samples,
            names=json_digest(names),
        )

    @functools.cached_property
    def remote(self) -> bool:
        return any(file.store.remote for file in self.files)

    def by_file(self, by_shard: Ints) -> list[list[int]]:
        """Split an array that has an item for each shard into a list for each file."""
        return [part.tolist() for part in np.split(by_shard, self.groups_per_file.cumsum()[:-1])]

    def shard_slice(self, span: ShardSpan) -> ShardSlice:
        file_number, group, first_row = (int(array[span.shard]) for array in self._shard_positions)
        return ShardSlice(
            file=self.files[file_number],
            group=group,
            start=span.slice_start,
            stop=span.slice_stop,
            first=first_row + span.slice_start,
            shard_rows=int(self.counts[span.shard]),
            digest=int(self.digests[span.shard]),
        )

    def shard(self, number: int) -> ShardSlice:
        """Return the slice that covers a whole shard."""
        count = int(self.counts[number])
        return self.shard_slice(ShardSpan(number, 0, count, 0, count))

    def shards(self) -> Iterator[ShardSlice]:
        """Yield the shards that have rows, whole and in stored order."""
        return map(self.shard, np.flatnonzero(self.counts).tolist())

    @functools.cached_property
    def _shard_positions(self) -> tuple[Ints, Ints, Ints]:
        """For each shard: its file's number, its row group's number in that file, and the number of its first row."""
        return *expand_repeats(self.groups_per_file), offsets_from_sizes(self.counts)

    def _relative_names(self) -> list[str]:
        """List the files' paths below their common folder, so that data may move, and the partitions they all share.

        A shared partition may lie above that folder, and the files of another partition may look just the same.
        """
        paths = [file.path.split("/") for file in self.files]
        folders_by_depth = zip(*(path[:-1] for path in paths), strict=False)
        common_depth = len(list(itertools.takewhile(lambda names: len(set(names)) == 1, folders_by_depth)))
        first_partition = dict(self.files[0].partition if self.files else ()).items()
        shared = [pair for pair in first_partition if all(pair in file.partition for file in self.files)]
        if self.column_mapping:  # a key may be renamed
            shared = [("", text) for _, text in shared]
        return ["/".join(path[common_depth:]) for path in paths] + [f"{key}={text}" for key, text in shared]


class SampleCounts(NamedTuple):
    """What counting a kind of sample finds. Samples are made of *units*, such as rows or tokens.

    A sample belongs to the shard in which it starts, and may reach into the following ones. Arrays are by shard.
    """

    samples: Ints
    units: Ints
    reach: Ints  # the units from the start of the shard to the end of its last sample
    dropped: int  # the units that are in no sample
    details: dict[str, Ints]  # whatever else the kind needs to find its samples; the index file stores these names
