"""Dividing the source's rows among tasks, and reading them exactly as they are stored."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from gpuload.arrays import Ints
from gpuload.parquet.footer import Footer
from gpuload.parquet.row_group import DatasetView, open_slice
from gpuload.parquet.slices import ShardSlice
from gpuload.preparing.sizes import even_cuts
from gpuload.storage.files import file_error_context
from gpuload.transform.chain import TransformChain

# Each slice of a row group has to decode the rows before it too. So row groups are divided only if there are few.
_ENOUGH_SLICES, _MOST_SLICES_OF_ONE = 32, 16


@dataclass(frozen=True)
class SourceReader:
    view: DatasetView
    transform: TransformChain
    batch_rows: int
    total_rows: int

    def read(self, slices: Sequence[ShardSlice]) -> Iterator[tuple[pa.RecordBatch, Ints]]:
        """Yield the transformed rows, with a distinct number for each.

        That is the row's number in the data set, if the transform keeps the rows. The numbers of any further rows that
        it returns lie beyond the data set's end.
        """
        for shard, first, batch in self._stored_batches(slices):
            result = self.transform.apply(batch, shard)
            if len(result) > len(batch):
                laps, offsets = np.divmod(np.arange(len(result)), len(batch))
                yield result, first + offsets + laps * self.total_rows
            elif len(result):
                yield result, np.arange(first, first + len(result))

    def first_batch(self, shard: ShardSlice) -> pa.RecordBatch:
        """Return the first rows of `shard`, before the transforms."""
        return next(self._stored_batches([shard]))[2]

    def _stored_batches(self, slices: Sequence[ShardSlice]) -> Iterator[tuple[ShardSlice, int, pa.RecordBatch]]:
        """Yield batches of rows, each after its slice and the number of its first row in the data set."""
        for file, slices_of_file in itertools.groupby(slices, lambda shard: shard.file):
            footer = Footer(file)
            for shard in slices_of_file:
                with file_error_context(file, shard.group):
                    yield from self._read_slice(shard, footer)
            file.check_unchanged()

    def _read_slice(self, shard: ShardSlice, footer: Footer) -> Iterator[tuple[ShardSlice, int, pa.RecordBatch]]:
        names, start = self.transform.reads, 0
        group = open_slice(shard, footer, self.view, names)
        for batch in group.batches(names, self.batch_rows, group.row_mask(shard)):
            if (skipped := max(0, shard.start - start)) < len(batch):
                yield shard, shard.first - shard.start + start + skipped, batch[skipped : shard.stop - start]
            start += len(batch)
            if shard.stop <= start and shard.stop < shard.shard_rows:  # The last slice checks the count of rows.
                return


def plan_reads(shards: Iterator[ShardSlice], reader: SourceReader, task_rows: int) -> list[list[ShardSlice]]:
    """Give each task consecutive rows. A transform may be slow, so then several tasks may share a row group."""
    if not (slices := list(shards)):
        return []
    if reader.transform:
        task_rows = max(task_rows, reader.batch_rows)
        slices = [part for shard in slices for part in _split_shard(shard, task_rows, reader)]
    cuts = even_cuts(np.cumsum([part.stop - part.start for part in slices]), max(1, task_rows)).tolist()
    return [slices[start:stop] for start, stop in itertools.pairwise(cuts)]


def _split_shard(shard: ShardSlice, task_rows: int, reader: SourceReader) -> list[ShardSlice]:
    rows = max(task_rows, reader.total_rows / _ENOUGH_SLICES, shard.stop / _MOST_SLICES_OF_ONE)
    step = reader.batch_rows * math.ceil(rows / reader.batch_rows)
    return [
        shard._replace(start=start, stop=min(start + step, shard.stop), first=shard.first + start)
        for start in range(0, shard.stop, step)
    ]
