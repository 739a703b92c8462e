"""GroupReader: decodes a group of a row group's columns, and presents them as `write_blocks` takes them."""

import dataclasses
import functools
import threading
import weakref
from typing import NamedTuple

import cachetools
import numpy as np
import pyarrow as pa

from gpuload.arrays import Ints, offsets_from_sizes
from gpuload.columns.coders import Coder
from gpuload.columns.keys import Keys
from gpuload.columns.outputs import InputColumn
from gpuload.decode.arrow.columns import converted_values
from gpuload.decode.blocks import DecodedColumn
from gpuload.decode.column_groups import ColumnGroup
from gpuload.decode.encode import IdEncoder
from gpuload.decode.pages.chunks import ChunkDecoder, PageError
from gpuload.decode.pages.support import LEAST_FULL, SchemaSupport
from gpuload.device.base import Buffer, Device
from gpuload.parquet.footer import Footer, chunk_starts
from gpuload.parquet.slices import ShardSlice
from gpuload_kernels import thrift
from gpuload_kernels.pages import tables as t
from gpuload_kernels.pages.values import keep_rows

_NO_ID = 2**63 - 1  # for a string that is not in a vocabulary; that is an error only if a delivered row has it
# No page may be larger than its chunk, but some JavaScript writers give a chunk's compressed size in place of that.
_LEAST_PAGE_LIMIT, _MOST_PAGE_LIMIT = 128 << 20, 2**31 - 1


class OpenShard(NamedTuple):
    shard: ShardSlice
    footer: Footer
    chunks: ChunkDecoder
    kept_rows: Ints | None  # the numbers of the rows that pass the filters, unless all do
    scratch: Device  # allocates what is needed only while decoding
    host: Device  # allocates what may become part of a block


class _GroupMemory(NamedTuple):
    own: dict[int, Buffer]  # the values of the columns that may go straight into a block
    shared: Buffer  # the values of the others, and then the bytes that mark every column's nulls
    lists: dict[int, tuple[Buffer, Buffer]]  # a list column's offsets, and which of its lists are not null


class GroupReader:
    """Here a column is known by its position in `inputs`, which is in the order of the file."""

    def __init__(self, group: ColumnGroup, support: SchemaSupport, encoder: IdEncoder) -> None:
        self.inputs = sorted(group.inputs, key=lambda column: support.leaves[column].number)
        self.outputs, self._encoder = group.numeric, encoder
        self._leaves = [support.leaves[column] for column in self.inputs]
        self.leaf_numbers = [leaf.number for leaf in self._leaves]
        self._template = np.zeros((len(self.inputs), t.COLUMN_FIELDS), np.int64)
        self._template[:, [t.MAX_LEVEL, t.SLOT_LEVEL, t.INNER_SIZE, t.INNER_LEVEL, t.VALUE_BYTES, t.IS_TEXT]] = [
            (leaf.max_level, leaf.slot_level, leaf.inner_size, leaf.inner_level, leaf.value_bytes, leaf.is_text)
            for leaf in self._leaves
        ]
        direct = {output.inputs[0] for output in self.outputs.values() if support.is_direct(output)}
        self._direct = [number for number, column in enumerate(self.inputs) if column in direct]
        self._lists = [number for number, leaf in enumerate(self._leaves) if leaf.slot_level]
        self._converted = [number for number, leaf in enumerate(self._leaves) if leaf.needs_conversion]
        self._lenient = {
            number: column._replace(coder=_lenient_coder(column.coder))
            for number, column in enumerate(self.inputs)
            if self._leaves[number].is_text and column.coder and column.coder.vocabulary and column.coder.unknown < 0
        }

    def read(self, opened: OpenShard) -> dict[InputColumn, DecodedColumn]:
        table = self._chunk_table(opened)
        memory = self._allocate(table, opened)
        opened.chunks.decode(table, functools.partial(self._encode_strings, opened.shard))
        if opened.kept_rows is not None:
            keep_rows(table, opened.kept_rows)

        slots, columns = table[:, t.SLOTS_READ].tolist(), _with_null_bitmaps(table, (memory.shared, memory.own))
        for number, buffer in memory.own.items():
            if (nbytes := slots[number] * self._leaves[number].value_bytes) >= LEAST_FULL * buffer.nbytes:
                columns[number] = columns[number]._replace(spare=buffer.head(nbytes))
        for number in self._lenient:
            if (Buffer(columns[number].address, 8 * slots[number], None).view(np.int64) == _NO_ID).any():
                raise PageError(number)
        for number in self._converted:
            columns[number] = self._convert(number, columns[number], slots[number], opened.shard)
        for number, (offsets, present) in memory.lists.items():
            rows = opened.shard.shard_rows
            kept_offsets, is_present = offsets.view(np.int64)[: rows + 1].copy(), present.view(bool)[:rows]
            if (size := self._leaves[number].list_size) and (np.diff(kept_offsets)[is_present] != size).any():
                raise PageError(number)
            columns[number] = columns[number]._replace(offsets=kept_offsets, present=is_present)
        return dict(zip(self.inputs, columns, strict=True))

    def _allocate(self, table: Ints, opened: OpenShard) -> _GroupMemory:
        """Make room for what the kernels write, and enter its addresses in `table`."""
        stored_rows, scratch = opened.footer.rows[opened.shard.group], opened.scratch
        value_bytes = table[:, t.LEVELS] * table[:, t.VALUE_BYTES]
        direct = self._direct if opened.shard.shard_rows >= LEAST_FULL * stored_rows else []
        own = {number: opened.host.empty(int(value_bytes[number])) for number in direct}
        value_bytes[direct] = 0
        starts = offsets_from_sizes((np.concatenate([value_bytes, table[:, t.LEVELS]]) + 127) // 64 * 64)
        shared = scratch.empty(int(starts[-1]))
        table[:, t.VALUES], table[:, t.VALID] = (shared.address + starts[:-1]).reshape(2, -1)
        table[direct, t.VALUES] = [buffer.address for buffer in own.values()]
        lists = {number: (scratch.empty(8 * stored_rows + 8), scratch.empty(stored_rows)) for number in self._lists}
        for number, (offsets, present) in lists.items():
            table[number, t.OFFSETS], table[number, t.PRESENT] = offsets.address, present.address
        return _GroupMemory(own, shared, lists)

    def _chunk_table(self, opened: OpenShard) -> Ints:
        table, chunks = self._template.copy(), opened.footer.chunks[opened.shard.group, self.leaf_numbers]
        table[:, t.CODEC], table[:, t.LEVELS] = chunks[:, thrift.CODEC], chunks[:, thrift.VALUES]
        table[:, t.MOST_PAGE_BYTES] = chunks[:, thrift.PLAIN_BYTES].clip(_LEAST_PAGE_LIMIT, _MOST_PAGE_LIMIT)
        table[:, t.ROWS], table[:, t.NEXT_PAGE] = opened.footer.rows[opened.shard.group], chunk_starts(chunks)
        table[:, t.CHUNK_END] = table[:, t.NEXT_PAGE] + chunks[:, thrift.STORED_BYTES]
        if not (head := opened.shard).is_whole:
            stored_rows = head.stop if opened.kept_rows is None else opened.kept_rows[-1] + 1
            table[:, t.ROWS] = table[:, t.LEVELS] = stored_rows
        return table

    def _encode_strings(self, where: ShardSlice, number: int, offsets: Ints, text: Buffer) -> Buffer:
        column, count = self._lenient.get(number, self.inputs[number]), len(offsets) - 1
        keys = Keys(text.address, 0, 0, offsets.ctypes.data, 8, text.nbytes, count, (text, offsets))
        ids = self._encoder.encode({column: keys}, where)[column]
        return Buffer(ids.address, 8 * count, ids.owner)

    def _convert(self, number: int, column: DecodedColumn, count: int, where: ShardSlice) -> DecodedColumn:
        """Narrow small integers. Convert times and make ids with the code that pyarrow's columns go through."""
        leaf = self._leaves[number]
        values = Buffer(column.address, count * leaf.value_bytes, column.owner).view(f"u{leaf.value_bytes}")
        values = values.astype(f"u{leaf.arrow_type.byte_width}", copy=False)
        if not (self.inputs[number].coder or self.inputs[number].conversion):
            narrowed = Buffer.of(values)
            return column._replace(address=narrowed.address, owner=(narrowed, column.owner), spare=narrowed)
        bitmap = pa.foreign_buffer(column.validity, (count + 7) // 8, column.owner) if column.validity else None
        array = pa.Array.from_buffers(leaf.arrow_type, count, [bitmap, pa.py_buffer(values)])
        return converted_values(array, self.inputs[number], where, self._encoder)


@cachetools.cached(weakref.WeakKeyDictionary(), lambda coder: coder, threading.Lock())
def _lenient_coder(coder: Coder) -> Coder:
    """There is only one for each coder, since an encoder keeps a table for every coder that it has met."""
    return dataclasses.replace(coder, unknown=_NO_ID)


def _with_null_bitmaps(table: Ints, owner: object) -> list[DecodedColumn]:
    """Describe each decoded column. The kernels mark nulls with a byte each, and one call packs all those into bits."""
    bitmaps, has_nulls = np.zeros(len(table), np.int64), table[:, t.HAS_NULLS] == 1
    if has_nulls.any():
        starts = table[has_nulls, t.VALID]  # they are multiples of 64 bytes apart
        marks = Buffer(int(starts[0]), int(starts[-1] + table[has_nulls, t.SLOTS_READ][-1] - starts[0]), owner)
        packed = Buffer.of(np.packbits(marks.view(bool), bitorder="little"))
        bitmaps[has_nulls], owner = packed.address + (starts - starts[0]) // 8, (owner, packed)
    pairs = zip(table[:, t.VALUES].tolist(), bitmaps.tolist(), strict=True)
    return [DecodedColumn(address, bitmap, 0, owner) for address, bitmap in pairs]
