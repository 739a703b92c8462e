"""Turning repetition and definition levels into list offsets and nulls, and finding each page's values."""

from typing import Any

import numpy as np

from gpuload_kernels.jit import cpu_loop, shared
from gpuload_kernels.memory import pointer
from gpuload_kernels.pages import tables as t
from gpuload_kernels.pages.runs import PACKED, little_endian, look_up_runs, next_run


@cpu_loop
def read_levels(columns: Any, pages: Any, plain: int, identity: int, scratch: int) -> int:
    """Read the levels of pages. Those that were compressed now lie end to end at `plain`.

    `identity` is the address of the bytes 0 to 255. `scratch` has two bytes for each level of the largest page.
    """
    for number in range(len(pages)):
        page, column = pages[number], columns[pages[number, t.COLUMN]]
        if page[t.PLAIN_SIZE] >= 0:
            page[t.DATA], page[t.SIZE], plain = plain, page[t.PLAIN_SIZE], plain + page[t.PLAIN_SIZE]
        if not page[t.IS_DICTIONARY]:
            column[t.LEVELS_READ] += page[t.COUNT]
            rows, slots = _read_page(column, page, column[t.ROWS_READ], column[t.SLOTS_READ], identity, scratch)
            if rows < 0 or (column[t.LEVELS_READ] == column[t.LEVELS] and rows != column[t.ROWS]):
                return int(page[t.COLUMN])
            page[t.FIRST_SLOT], page[t.SLOTS] = column[t.SLOTS_READ], slots - column[t.SLOTS_READ]
            column[t.ROWS_READ], column[t.SLOTS_READ] = rows, slots
            if column[t.SLOT_LEVEL]:
                pointer(column[t.OFFSETS], np.int64)[rows] = slots
        if not _can_hold_values(column, page):
            return int(page[t.COLUMN])
    return -1


@shared
def _take_levels(page: Any, is_there: bool, v2_start: int, v2_bytes: int) -> tuple[int, int]:
    """Return where one kind of level starts and ends. If the page is cut short, that range is empty."""
    if v2_bytes >= 0 or not is_there:
        return v2_start, v2_start + v2_bytes
    start, nbytes = page[t.DATA] + 4, little_endian(page[t.DATA], min(4, page[t.SIZE]))
    if nbytes > page[t.SIZE] - 4:
        return start, start
    page[t.DATA], page[t.SIZE] = start + nbytes, page[t.SIZE] - 4 - nbytes
    return start, start + nbytes


@shared
def _read_page(column: Any, page: Any, rows: int, slots: int, identity: int, scratch: int) -> tuple[int, int]:
    """Read one page's levels. Return the rows and slots so far, or -1 rows for damage."""
    count, top, slot_level = page[t.COUNT], column[t.MAX_LEVEL], column[t.SLOT_LEVEL]
    stored, repetition_bytes = page[t.STORED], page[t.REPETITION_BYTES]
    repetitions, repetitions_end = _take_levels(page, slot_level > 0, stored, repetition_bytes)
    definitions, definitions_end = _take_levels(page, top > 0, stored + repetition_bytes, page[t.DEFINITION_BYTES])
    bit_width, valid = 0, pointer(column[t.VALID], np.uint8)
    while top >> bit_width:
        bit_width += 1

    one: Any = np.int64(1)  # for a plain 1, numba would compile the function again
    if column[t.INNER_SIZE]:
        if not (
            look_up_runs(definitions, definitions_end, bit_width, count, identity, top + 1, scratch, one)
            and look_up_runs(repetitions, repetitions_end, 2 * one, count, identity, 3 * one, scratch + count, one)
        ):
            return -1, 0
        return _read_nested_lists(column, page, rows, slots, scratch)

    length, level, _, _ = next_run(definitions, definitions_end, bit_width)
    if top == 0 or (length >= count and level == top):  # nothing is null or empty, which is the usual case
        for slot in range(slots, slots + count if column[t.HAS_NULLS] else 0):
            valid[slot] = 1
        rows = _start_lists(column, repetitions, repetitions_end, count, rows, slots) if slot_level else rows + count
        return rows, slots + count

    if not look_up_runs(definitions, definitions_end, bit_width, count, identity, top + 1, scratch, one):
        return -1, 0
    levels, values, first_slot = pointer(scratch, np.uint8), 0, slots
    if not slot_level:
        for i in range(count):
            valid[slots + i] = levels[i] == top
            values += levels[i] == top
        rows, slots = rows + count, slots + count
    elif look_up_runs(repetitions, repetitions_end, one, count, identity, 2 * one, scratch + count, one):
        offsets, present = pointer(column[t.OFFSETS], np.int64), pointer(column[t.PRESENT], np.uint8)
        for i in range(count):
            if not levels[count + i]:
                if rows == column[t.ROWS]:
                    return -1, 0
                offsets[rows], present[rows], rows = slots, levels[i] >= slot_level - 1, rows + 1
            elif levels[i] < slot_level or not rows or offsets[rows - 1] == slots:  # only a list with values goes on
                return -1, 0
            valid[slots] = levels[i] == top
            values, slots = values + (levels[i] == top), slots + (levels[i] >= slot_level)
    else:
        return -1, 0
    _note_values(column, page, values, first_slot, slots)
    return rows, slots


@shared
def _note_values(column: Any, page: Any, values: int, first_slot: int, end_slot: int) -> None:
    """Record how many of a page's slots are not null. At a column's first null, mark the earlier pages' slots."""
    page[t.COUNT] = values
    if values < end_slot - first_slot and not column[t.HAS_NULLS]:
        column[t.HAS_NULLS] = 1
        for slot in range(first_slot):
            pointer(column[t.VALID], np.uint8)[slot] = 1


@cpu_loop
def _read_nested_lists(column: Any, page: Any, rows: int, slots: int, levels: int) -> tuple[int, int]:
    """Read lists of lists as flat lists, an inner list at a time. One that is null or has another length gives -1 rows.

    `levels` is the address of the page's definition levels, which its repetition levels follow. A repetition level of 0
    starts a row, 1 starts an inner list, and 2 goes on with one. A page may start or end inside an inner list.
    """
    count, size, top, slot_level = page[t.COUNT], column[t.INNER_SIZE], column[t.MAX_LEVEL], column[t.SLOT_LEVEL]
    definitions, repetitions = pointer(levels, np.uint8), pointer(levels + count, np.uint8)
    offsets, present = pointer(column[t.OFFSETS], np.int64), pointer(column[t.PRESENT], np.uint8)
    first_slot, missing, i, continued, expected = slots, -slots % size, 0, 0, 0
    while i < count:
        if (repetitions[i] == 2) != (missing > 0):
            return -1, 0
        if not repetitions[i]:
            if rows == column[t.ROWS]:
                return -1, 0
            offsets[rows], present[rows], rows = slots, definitions[i] >= column[t.INNER_LEVEL] - 1, rows + 1
            if definitions[i] < column[t.INNER_LEVEL]:  # an empty or a null row
                i += 1
                continue
        elif not rows or offsets[rows - 1] == slots:  # only a list with values goes on
            return -1, 0
        length = min(missing or size, count - i)
        expected += length - (missing == 0)
        i, slots, missing = i + length, slots + length, (missing or size) - length
    # Each jump above must have passed over nothing but values that go on with an inner list. Totals prove that, since
    # every other level has been looked at, and loops that only count are vectorised.
    filled = values = 0
    for i in range(count):
        continued += repetitions[i] == 2
        filled += definitions[i] >= slot_level
        values += definitions[i] == top
    if continued != expected or filled != slots - first_slot or (missing and column[t.LEVELS_READ] == column[t.LEVELS]):
        return -1, 0
    if values < filled or column[t.HAS_NULLS]:
        valid, slot = pointer(column[t.VALID], np.uint8), first_slot
        for i in range(count):
            if definitions[i] >= slot_level:
                valid[slot], slot = definitions[i] == top, slot + 1
    _note_values(column, page, values, first_slot, slots)
    return rows, slots


@shared
def _start_lists(column: Any, at: int, end: int, count: int, rows: int, slots: int) -> int:
    """Note the slot of each repetition level 0, which starts a row, without expanding the runs of 1 between them."""
    offsets, present = pointer(column[t.OFFSETS], np.int64), pointer(column[t.PRESENT], np.uint8)
    first_row, first_slot, end_slot = rows, slots, slots + count
    while slots < end_slot:
        length, level, bits, at = next_run(at, end, 1)
        if length <= 0 or level > 1:
            return -1
        length = min(length, end_slot - slots)
        for i in range(0 if level == 1 else length):
            if level != PACKED or not pointer(bits, np.uint8)[i >> 3] >> (i & 7) & 1:
                if rows == column[t.ROWS]:
                    return -1
                offsets[rows], present[rows], rows = slots + i, 1, rows + 1
        slots += length
    # A page may go on with the last row of the page before, if that is a list with values.
    starts_row = rows > first_row and offsets[first_row] == first_slot
    return rows if starts_row or not count or (first_row and offsets[first_row - 1] < first_slot) else -1


@shared
def _can_hold_values(column: Any, page: Any) -> bool:
    """Check a page's encoding, and that it is large enough. Runs are checked as they are read."""
    encoding, count, size, is_bool = page[t.ENCODING], page[t.COUNT], page[t.SIZE], column[t.VALUE_BYTES] == 1
    if page[t.IS_DICTIONARY]:
        if is_bool or (encoding != t.PLAIN and encoding != t.PLAIN_DICTIONARY):
            return False
        encoding = page[t.ENCODING] = t.PLAIN
    if encoding == t.PLAIN:  # each string takes at least the four bytes of its length
        return bool(8 * size >= count * (1 if is_bool else 32 if column[t.IS_TEXT] else 8 * column[t.VALUE_BYTES]))
    if encoding == t.BYTE_STREAM_SPLIT:
        return bool(size == count * column[t.VALUE_BYTES] and not is_bool and not column[t.IS_TEXT])
    if encoding == t.RLE:
        return bool(is_bool)
    if little_endian(page[t.DATA], min(1, size)) > 32:  # the width of an index, in bits
        return False
    return bool((encoding == t.RLE_DICTIONARY or encoding == t.PLAIN_DICTIONARY) and column[t.HAS_DICTIONARY])
