"""Decoding the values of pages whose levels have been read."""

from typing import Any

import numpy as np

from gpuload_kernels.jit import cpu_loop, shared
from gpuload_kernels.memory import pointer
from gpuload_kernels.pages import tables as t
from gpuload_kernels.pages.runs import little_endian, look_up_runs
from gpuload_kernels.simd import copy_bytes, finish_streams, move_bytes, stream_bytes

_STREAMED_BYTES = 512 << 10  # The values of so large a page would leave the cache before they are used.


@cpu_loop
def read_values(columns: Any, pages: Any, identity: int) -> int:
    """Decode each page into its slots. `identity` is as for `read_levels`."""
    for number in range(len(pages)):
        page, column = pages[number], columns[pages[number, t.COLUMN]]
        data, end, count, size = page[t.DATA], page[t.DATA] + page[t.SIZE], page[t.COUNT], column[t.VALUE_BYTES]
        if page[t.IS_DICTIONARY]:
            column[t.DICTIONARY], column[t.DICTIONARY_COUNT] = data, count
            continue
        target, encoding = column[t.VALUES] + page[t.FIRST_SLOT] * size, page[t.ENCODING]
        if encoding == t.PLAIN and size > 1 and count * size >= _STREAMED_BYTES:
            stream_bytes(target, data, count * size, 1)
            finish_streams()
        elif encoding == t.PLAIN and size > 1:
            copy_bytes(target, data, count * size)
        elif encoding == t.BYTE_STREAM_SPLIT:
            for byte in range(size):
                for i in range(count):
                    pointer(target, np.uint8)[i * size + byte] = pointer(data, np.uint8)[byte * count + i]
        elif encoding == t.RLE and end - data >= 4 and little_endian(data, 4) > end - data - 4:
            return int(page[t.COLUMN])  # Even without values, since damaged levels may have made them all look null.
        elif count:
            table, entries, bit_width = identity, 2, -1  # for PLAIN bools
            if encoding == t.RLE:  # bools, after the number of their bytes
                data, end, bit_width = data + 4, min(end, data + 4 + little_endian(data, min(4, end - data))), 1
            elif encoding != t.PLAIN:
                table, entries = column[t.DICTIONARY], column[t.DICTIONARY_COUNT]
                data, bit_width = data + 1, little_endian(data, min(1, end - data))
            if not look_up_runs(data, end, bit_width, count, table, entries, target, size):
                return int(page[t.COLUMN])

        # A page holds no nulls, so its values now move up to their slots, from the last one down.
        valid, slot = pointer(column[t.VALID] + page[t.FIRST_SLOT], np.uint8), page[t.SLOTS]
        while count < slot:
            slot -= 1
            count -= valid[slot]
            _move(target, count, slot, size, valid[slot])
    return -1


@shared
def _move(values: int, source: int, target: int, size: int, factor: Any) -> None:
    """Copy one value, or with a `factor` of 0 write a zero. The compiler takes the branches out of a caller's loop."""
    if size == 8:
        pointer(values, np.uint64)[target] = pointer(values, np.uint64)[source] * factor
    elif size == 4:
        pointer(values, np.uint32)[target] = pointer(values, np.uint32)[source] * factor
    else:
        pointer(values, np.uint8)[target] = pointer(values, np.uint8)[source] * factor


@cpu_loop
def split_strings(pages: Any, offsets: Any, text: int) -> bool:
    """Copy the strings of PLAIN pages end to end to `text`, which is as large as the pages, and note their offsets."""
    strings = offsets[0] = 0
    for number in range(len(pages)):
        at, end = pages[number, t.DATA], pages[number, t.DATA] + pages[number, t.SIZE]
        for _ in range(pages[number, t.COUNT]):
            nbytes = little_endian(at, 4) if at + 4 <= end else 0
            if at + 4 + nbytes > end:
                return False
            copy_bytes(text + offsets[strings], at + 4, nbytes)
            offsets[strings + 1], strings, at = offsets[strings] + nbytes, strings + 1, at + 4 + nbytes
    return True


@cpu_loop
def keep_rows(columns: Any, rows: Any) -> None:
    """Move these rows, which are in order, to the front of each column."""
    for column in columns:
        values, valid, size = column[t.VALUES], pointer(column[t.VALID], np.uint8), column[t.VALUE_BYTES]
        if not column[t.SLOT_LEVEL]:
            for i in range(len(rows)):
                _move(values, rows[i], i, size, np.uint8(1))
            for i in range(len(rows) if column[t.HAS_NULLS] else 0):
                valid[i] = valid[rows[i]]
            column[t.SLOTS_READ] = len(rows)
            continue
        offsets, present, slots = pointer(column[t.OFFSETS], np.int64), pointer(column[t.PRESENT], np.uint8), 0
        for i in range(len(rows)):
            start, length = offsets[rows[i]], offsets[rows[i] + 1] - offsets[rows[i]]
            move_bytes(values + slots * size, values + start * size, length * size)
            if column[t.HAS_NULLS]:
                move_bytes(column[t.VALID] + slots, column[t.VALID] + start, length)
            offsets[i], present[i], slots = slots, present[rows[i]], slots + length
        offsets[len(rows)] = column[t.SLOTS_READ] = slots
