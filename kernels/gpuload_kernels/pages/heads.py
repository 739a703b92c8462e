"""Finding the pages that hold the first few rows of flat columns, and decompressing only their start."""

from typing import Any

import numpy as np

from gpuload_kernels.jit import cpu_loop, shared
from gpuload_kernels.memory import pointer
from gpuload_kernels.pages import tables as t
from gpuload_kernels.pages.headers import find_pages
from gpuload_kernels.pages.runs import little_endian, varint
from gpuload_kernels.simd import copy_bytes

_SMALL_PAGE_BYTES = 16 << 10  # A page of this size is cheap to take whole.
_LEVEL_BYTES = 4 << 10  # that are expected before the values of a page of version 1
_MOST_PLAIN_BYTES = 2 << 20  # as in `find_pages`
_ANY_LEVELS = 1 << 62


@cpu_loop
def find_first_pages(
    stored: Any, address: int, position: int, columns: Any, pages: Any, header: Any, stack: Any, room: int, end: int
) -> tuple[int, int, int, int, int, int]:
    """Like `find_pages`, for only the first ROWS rows of flat columns, whose LEVELS must be the same number.

    Each page is described as if it ended with those rows. Where only the start of a page is decompressed, that is
    written to the memory from `room` to `end`.
    """
    count = plain_bytes = most_levels = 0
    for number in range(len(columns)):
        column, rows = columns[number], columns[number, t.ROWS]
        while column[t.LEVELS_FOUND] < rows:
            if count == len(pages) or plain_bytes >= _MOST_PLAIN_BYTES:
                return -1, column[t.NEXT_PAGE], 0, count, plain_bytes, most_levels
            column[t.LEVELS] = _ANY_LEVELS
            damaged, next_page, wanted, found, _, _ = find_pages(
                stored, address, position, columns[number : number + 1], pages[count : count + 1], header, stack
            )
            column[t.LEVELS] = rows
            if damaged >= 0:
                return number, -1, 0, 0, 0, 0
            if not found:
                return -1, next_page, wanted, count, plain_bytes, most_levels
            page = pages[count]
            page[t.COLUMN] = number
            if page[t.IS_DICTIONARY]:
                # Most writers list values in the order in which they first occur. With any other order, an index may
                # lie beyond this count, and `read_values` then refuses it.
                if max(page[t.SIZE], page[t.PLAIN_SIZE]) > _SMALL_PAGE_BYTES:
                    page[t.COUNT] = min(page[t.COUNT], rows)
            else:
                page[t.COUNT] -= max(0, column[t.LEVELS_FOUND] - rows)
                column[t.LEVELS_FOUND] = min(column[t.LEVELS_FOUND], rows)
                most_levels = max(most_levels, page[t.COUNT])
            room += _decompress_needed_part(page, column, room, end)
            count, plain_bytes = count + 1, plain_bytes + max(0, page[t.PLAIN_SIZE])
    return -1, -1, 0, count, plain_bytes, most_levels


@shared
def _decompress_needed_part(page: Any, column: Any, room: int, end: int) -> Any:
    """If a large page has plain numbers, decompress its levels and its first COUNT values. Return the room used.

    Any other page is left to be decompressed whole, and so is a damaged one, which will fail then.
    """
    has_numbers = (page[t.IS_DICTIONARY] or page[t.ENCODING] == t.PLAIN) and not column[t.IS_TEXT]
    has_levels = not page[t.IS_DICTIONARY] and page[t.DEFINITION_BYTES] < 0 and column[t.MAX_LEVEL] > 0
    nbytes = (page[t.COUNT] * column[t.VALUE_BYTES] + (8 + _LEVEL_BYTES if has_levels else 0) + 7) & -8
    is_worthwhile = page[t.PLAIN_SIZE] > max(_SMALL_PAGE_BYTES, 2 * nbytes) and nbytes <= end - room
    if not (has_numbers and is_worthwhile and page[t.PAGE_CODEC] == t.SNAPPY):
        return 0
    plain_size, start = varint(page[t.DATA], page[t.DATA] + page[t.SIZE])
    if plain_size != page[t.PLAIN_SIZE] or not _snappy_start(start, page[t.DATA] + page[t.SIZE], room, nbytes):
        return 0
    if has_levels and little_endian(room, 4) > _LEVEL_BYTES:
        return 0
    page[t.DATA], page[t.SIZE], page[t.PLAIN_SIZE] = room, nbytes, -1
    return nbytes


@shared
def _snappy_start(at: int, end: int, target: int, wanted: int) -> bool:
    """Decompress the first `wanted` bytes of some Snappy elements, which no library offers. Return False for damage."""
    plain, written = pointer(target, np.uint8), 0
    while written < wanted:
        if at >= end:
            return False
        tag = little_endian(at, 1)
        kind, upper_bits = tag & 3, tag >> 2
        number_bytes = max(0, upper_bits - 59) if kind == 0 else 1 << (kind - 1)
        if number_bytes >= end - at:
            return False
        number, at = little_endian(at + 1, number_bytes), at + 1 + number_bytes
        if kind == 0:  # a literal
            length = 1 + (number if number_bytes else upper_bits)
            if length > end - at:
                return False
            copy_bytes(target + written, at, min(length, wanted - written))
            at += length
        else:  # a copy of earlier bytes, which it may overlap
            length = 4 + (upper_bits & 7) if kind == 1 else 1 + upper_bits
            distance = (upper_bits >> 3) << 8 | number if kind == 1 else number
            if not 0 < distance <= written:
                return False
            for i in range(written, min(written + length, wanted)):
                plain[i] = plain[i - distance]
        written += length
    return True
