"""Segments: the scratch files that hold rows between stages. A *run* is a list of segments whose rows are in order.

A segment is a series of small *blocks*, each an Arrow record batch. Its description has the first key of every block,
so a later stage can tell which blocks hold a range of keys without reading any.
"""

import base64
import itertools
import uuid
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from gpuload.arrays import Ints, offsets_from_sizes
from gpuload.errors import DataError, ReadError
from gpuload.preparing.folders import WORK, TargetFolder
from gpuload.preparing.ordering import RowOrder
from gpuload.preparing.sizes import SizeLimits, count_leaves, even_cuts, row_ends
from gpuload.threads import thread_map

ROWS, PLAIN_BYTES, STORED_BYTES, START, CHECKSUM = range(5)  # the columns of `RunSegment.blocks`

_CODEC = "zstd"
_REQUESTS = 16  # at a time
_WORTHWHILE_RATIO = 4  # A local disk is faster than the codec, unless the rows shrink by this much.


@dataclass(frozen=True, eq=False)
class RunSegment:
    name: str  # in the work folder; it starts with the name of the task that wrote it
    size: int
    is_compressed: bool
    blocks: Ints
    first_keys: pa.Table | None  # None in the excerpts that tasks are given

    def excerpt(self, start: int, stop: int) -> "RunSegment":
        return replace(self, blocks=self.blocks[start:stop], first_keys=None)

    def to_json(self) -> dict[str, Any]:
        return vars(self) | {"blocks": self.blocks.tolist(), "first_keys": table_to_text(self.first_keys)}

    @classmethod
    def from_json(cls, record: dict[str, Any]) -> "RunSegment":
        decoded = {"blocks": np.array(record["blocks"], np.int64), "first_keys": table_from_text(record["first_keys"])}
        return cls(**record | decoded)


Run = list[RunSegment]


def write_segment(
    folder: TargetFolder, task_name: str, rows: pa.Table, order: RowOrder, limits: SizeLimits
) -> RunSegment:
    """Write rows that are in order. The file's name is new, since a task may run twice at once on a cluster."""
    rows, name = rows.combine_chunks(), f"{task_name}-{uuid.uuid4().hex}.blocks"
    (batch,), ends = rows.to_batches(), row_ends(rows)
    cuts = even_cuts(ends, limits.block(int(ends[-1]), count_leaves(rows.schema)))
    sample = batch[: cuts[1]].serialize()
    is_compressed = folder.store.remote or len(sample) >= _WORTHWHILE_RATIO * len(pa.compress(sample, _CODEC))
    blocks = np.zeros((len(cuts) - 1, 5), np.int64)

    def stored_blocks() -> Iterator[pa.Buffer]:
        for block, (start, stop) in zip(blocks, itertools.pairwise(cuts.tolist()), strict=True):
            plain = batch[start:stop].serialize()
            stored = pa.compress(plain, _CODEC) if is_compressed else plain
            block[:] = stop - start, len(plain), len(stored), 0, zlib.crc32(stored)
            yield stored

    folder.write(f"{WORK}/{name}", stored_blocks())
    offsets = offsets_from_sizes(blocks[:, STORED_BYTES])
    blocks[:, START] = offsets[:-1]
    first_keys = order.keys(rows).take(cuts[:-1]) if order.reorders else pa.table({})
    return RunSegment(name, int(offsets[-1]), is_compressed, blocks, first_keys)


def read_segments(folder: TargetFolder, excerpts: Sequence[RunSegment], schema: pa.Schema) -> pa.Table:
    """Read the blocks of each excerpt with one request."""
    threads = _REQUESTS if folder.store.remote else 1
    by_excerpt = thread_map("gpuload-fetch", threads, lambda part: list(_read_blocks(folder, part, schema)), excerpts)
    return pa.Table.from_batches(itertools.chain.from_iterable(by_excerpt), schema)


def _read_blocks(folder: TargetFolder, segment: RunSegment, schema: pa.Schema) -> Iterator[pa.RecordBatch]:
    blocks, name = segment.blocks.tolist(), f"{WORK}/{segment.name}"
    first, end = blocks[0][START], blocks[-1][START] + blocks[-1][STORED_BYTES]
    try:
        buffer = folder.read_range(name, segment.size, (first, end))
    except ReadError:
        if folder.size_of(name) == segment.size:
            raise
        raise _damage_error(folder, segment) from None
    if len(buffer) < end - first:
        raise _damage_error(folder, segment)
    for block in blocks:
        stored = buffer.slice(block[START] - first, block[STORED_BYTES])
        if zlib.crc32(stored) != block[CHECKSUM]:
            raise _damage_error(folder, segment)
        plain = pa.decompress(stored, block[PLAIN_BYTES], _CODEC) if segment.is_compressed else stored
        yield pa.ipc.read_record_batch(plain, schema)


def receipt_name(task_name: str) -> str:
    """A task writes its receipt last. It describes the task's files, and shows that the task need not run again."""
    return f"{WORK}/{task_name}.json"


def _damage_error(folder: TargetFolder, segment: RunSegment) -> DataError:
    folder.remove(receipt_name(segment.name.rpartition("-")[0]))
    return DataError(
        f"The scratch file {folder.path_of(f'{WORK}/{segment.name}')!r} is missing or damaged. Call prepare again in "
        "the same way, and it will write those rows anew."
    )


def table_to_text(table: pa.Table) -> str:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return base64.b64encode(sink.getvalue()).decode()


def table_from_text(text: str) -> pa.Table:
    return pa.ipc.open_stream(base64.b64decode(text)).read_all()
