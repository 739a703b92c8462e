"""Finding the pages in some bytes of a file."""

from typing import Any

from gpuload_kernels import thrift
from gpuload_kernels.jit import cpu_loop, shared
from gpuload_kernels.pages import tables as t
from gpuload_kernels.pages.runs import little_endian, varint

_DATA_V1, _DICTIONARY, _DATA_V2 = 0, 2, 3
# Where `thrift.walk` notes the fields of a page's header, and those of the struct inside it.
_PLAIN_BYTES = 2
_COUNT, _ENCODING, _V1_DEFINITION_ENCODING, _V1_REPETITION_ENCODING = (thrift.INNER_BASE + n for n in (1, 2, 3, 4))
_V2_ENCODING, _V2_DEFINITION_BYTES, _V2_REPETITION_BYTES, _V2_IS_COMPRESSED = (
    thrift.INNER_BASE + n for n in (4, 5, 6, 7)
)
_V2_NULLS, _V2_ROWS = thrift.INNER_BASE + 2, thrift.INNER_BASE + 3
_MOST_PLAIN_BYTES = 2 << 20  # that are decompressed at a time, so that they are still in cache when they are decoded


@cpu_loop
def find_pages(
    stored: Any, address: int, position: int, columns: Any, pages: Any, header: Any, stack: Any
) -> tuple[int, int, int, int, int, int]:
    """List the columns' next pages, as far as they lie in `stored`: the file's bytes from `position` on, at `address`.

    Return the number of any damaged column; the position of the page after those, or -1 if there is none; how many
    bytes that page needs; the number of pages; their size after decompression; and the most levels in any of them.
    `header` and `stack` are scratch space for `thrift.walk`.
    """
    count = plain_bytes = most_levels = 0
    for number in range(len(columns)):
        column = columns[number]
        while column[t.LEVELS_FOUND] < column[t.LEVELS]:
            at, chunk_end = column[t.NEXT_PAGE] - position, column[t.CHUNK_END] - position
            if count == len(pages) or plain_bytes >= _MOST_PLAIN_BYTES or not 0 <= at <= len(stored):
                return -1, position + at, 0, count, plain_bytes, most_levels
            for field in range(thrift.FIELDS):
                header[0, field] = -1
            header_bytes = thrift.walk(stored[at:chunk_end], thrift.PAGE, header, stack)[1]
            if header_bytes < 0 and chunk_end > len(stored):  # the rest of the header may be still to come
                return -1, position + at, 2 * (len(stored) - at) + 1, count, plain_bytes, most_levels
            size, page = header[0, thrift.PAGE_BYTES], pages[count]
            if header_bytes < 0 or not 0 <= size <= chunk_end - at - header_bytes:
                return number, -1, 0, 0, 0, 0
            if at + header_bytes + size > len(stored):
                return -1, position + at, header_bytes + size, count, plain_bytes, most_levels
            page[t.COLUMN], page[t.STORED], page[t.STORED_SIZE] = number, address + at + header_bytes, size
            if not _describe(page, header[0], column):
                return number, -1, 0, 0, 0, 0
            column[t.NEXT_PAGE] += header_bytes + size
            count, plain_bytes = count + 1, plain_bytes + max(0, page[t.PLAIN_SIZE])
            most_levels = max(most_levels, 0 if page[t.IS_DICTIONARY] else page[t.COUNT])
    return -1, -1, 0, count, plain_bytes, most_levels


@shared
def _describe(page: Any, header: Any, column: Any) -> bool:
    """Fill in a page's row from its header. Return False if the header makes no sense."""
    page_type, count = header[thrift.PAGE_TYPE], header[_COUNT]
    size, plain_size = page[t.STORED_SIZE], header[_PLAIN_BYTES]
    is_compressed, level_bytes = column[t.CODEC] != t.UNCOMPRESSED, 0
    page[t.IS_DICTIONARY], page[t.COUNT], page[t.ENCODING] = page_type == _DICTIONARY, count, header[_ENCODING]
    page[t.REPETITION_BYTES] = page[t.DEFINITION_BYTES] = -1
    if page_type == _DICTIONARY:  # there is at most one, and it comes first
        is_sound = not (column[t.HAS_DICTIONARY] or column[t.LEVELS_FOUND])
        column[t.HAS_DICTIONARY] = 1
    elif page_type == _DATA_V2:
        repetitions, definitions = header[_V2_REPETITION_BYTES], header[_V2_DEFINITION_BYTES]
        is_sound = 0 <= repetitions <= size and 0 <= definitions <= min(size, plain_size) - repetitions
        is_sound = is_sound and header[_V2_NULLS] != -1 and header[_V2_ROWS] != -1  # unused, but required
        page[t.REPETITION_BYTES], page[t.DEFINITION_BYTES] = repetitions, definitions
        page[t.ENCODING], level_bytes = header[_V2_ENCODING], repetitions + definitions
        is_compressed = is_compressed and header[_V2_IS_COMPRESSED] != thrift.IS_FALSE and size > level_bytes
    else:
        is_sound = page_type == _DATA_V1 and min(header[_V1_DEFINITION_ENCODING], header[_V1_REPETITION_ENCODING]) >= 0
        is_sound = is_sound and (not column[t.MAX_LEVEL] or header[_V1_DEFINITION_ENCODING] == t.RLE)
        is_sound = is_sound and (not column[t.SLOT_LEVEL] or header[_V1_REPETITION_ENCODING] == t.RLE)
    inner = thrift.DICTIONARY_HEADER if page_type == _DICTIONARY else thrift.V1_HEADER
    is_sound = is_sound and header[thrift.V2_HEADER if page_type == _DATA_V2 else inner] == 1
    if not (is_sound and 0 <= count < 1 << 31 and 0 <= plain_size <= column[t.MOST_PAGE_BYTES]):
        return False
    column[t.LEVELS_FOUND] += 0 if page_type == _DICTIONARY else count
    page[t.CRC] = header[thrift.PAGE_CRC] & 0xFFFFFFFF if header[thrift.PAGE_CRC] != -1 else -1
    page[t.DATA], page[t.SIZE] = page[t.STORED] + level_bytes, size - level_bytes
    page[t.PAGE_CODEC], page[t.PLAIN_SIZE] = column[t.CODEC], plain_size - level_bytes if is_compressed else -1
    if is_compressed and column[t.CODEC] == t.SNAPPY:
        _unwrap_literal(page)
    return bool(column[t.LEVELS_FOUND] <= column[t.LEVELS] and (is_compressed or size == plain_size))


@shared
def _unwrap_literal(page: Any) -> None:
    """Snappy stores what does not compress, such as dictionary indices, as one literal. That needs no copy."""
    end = page[t.DATA] + page[t.SIZE]
    length, at = varint(page[t.DATA], end)
    tag = little_endian(at, min(1, end - at))
    length_bytes = max(0, (tag >> 2) - 59)
    if length == page[t.PLAIN_SIZE] and tag & 3 == 0 and at + 1 + length_bytes + length == end:  # noqa: SIM102
        if length == 1 + (little_endian(at + 1, length_bytes) if length_bytes else tag >> 2):
            page[t.DATA], page[t.SIZE], page[t.PLAIN_SIZE] = end - length, length, -1
