"""ShardReader: reads a data set's rows as Arrow batches, after its transforms, outside a loader's pipeline."""

from collections.abc import Iterator
from dataclasses import dataclass

import pyarrow as pa

from gpuload.parquet.footer import Footer
from gpuload.parquet.row_group import DatasetView, open_slice
from gpuload.parquet.slices import ShardSlice
from gpuload.storage.files import file_error_context
from gpuload.transform.chain import TransformChain

_CALL_BYTES = 4 << 20  # about this much is given to a function at a time, as in a loader


@dataclass(frozen=True)
class ShardReader:
    """It can be pickled for a task, and holds nothing that grows with the data."""

    view: DatasetView
    names: tuple[str, ...]  # the columns that it gives
    transform: TransformChain

    def read(self, shard: ShardSlice, footer: Footer | None = None) -> Iterator[pa.RecordBatch]:
        """Yield a whole shard's rows, a few megabytes at a time. No batch is empty."""
        return self.open(shard, footer or Footer(shard.file))[1]

    def open(self, shard: ShardSlice, footer: Footer) -> tuple[pa.Array | None, Iterator[pa.RecordBatch]]:
        """Return the mask of the shard's rows in its row group, or None if it has them all; and what `read` yields."""
        reads = self.transform.reads
        with file_error_context(shard.file, shard.group):
            group = open_slice(shard, footer, self.view, reads)
            mask = group.row_mask(shard)
            if self.transform:
                rows = min(group.rows_within(reads, _CALL_BYTES), int(_CALL_BYTES / self.transform.read_bytes))
                stored = group.batches(reads, max(1, rows), mask)
            else:
                stored = group.scan(reads, mask)
        return mask, self._transformed(stored, shard)

    def _transformed(self, stored: Iterator[pa.RecordBatch], shard: ShardSlice) -> Iterator[pa.RecordBatch]:
        while True:
            with file_error_context(shard.file, shard.group):  # which must not blame a function's error on the file
                batch = next(stored, None)
            if batch is None:
                return
            if len(batch) and len(result := self.transform.apply(batch, shard)):
                yield result.select(self.names)
