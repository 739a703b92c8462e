"""The arithmetic of index: which sample of its window a position holds, and where that sample lies.

Saved states depend on `feistel` and `bijection`, bit for bit. Every product stays below 2**63, so Python,
NumPy and both compiled targets agree without relying on overflow.
"""

from typing import Any

import numpy as np

from gpuload_kernels import tables as t
from gpuload_kernels.jit import shared
from gpuload_kernels.memory import pointer, table_row

_WORD = 0xFFFFFFFF


def bijection(size: int, key: int | None) -> tuple[int, int, int, int, int]:
    """The first five fields of a window's row: a permutation of range(size), or for no key the identity.

    The network's domain is `highs` x 2**`low_bits`, just above `size`, so that a walk is rare. It is never
    below 16 x 16, since narrower halves give visibly uneven permutations.
    """
    if key is None:
        return size, 0, 0, 0, 0
    low_bits = max(4, size.bit_length() // 2)
    return size, low_bits, max(16, -(-size >> low_bits)), key & _WORD, key >> 32


@shared
def _scramble(half: int, key: int) -> int:
    x = (((half ^ key) & _WORD) * 0x21F0AAAD) & _WORD
    return ((x ^ (x >> 15)) * 0x735A2D97) & _WORD


@shared
def feistel(x: int, low_bits: int, highs: int, key: int, key_step: int) -> int:
    """Eight rounds, each adding a hash of one half to the other, modulo that half's range."""
    low_mask = (1 << low_bits) - 1
    high, low = x >> low_bits, x & low_mask
    for pair in range(4):
        high += (_scramble(low, key + 2 * pair * key_step) * (highs & _WORD)) >> 32
        high = high - highs if high >= highs else high
        low = (low + (_scramble(high, key + (2 * pair + 1) * key_step) >> (32 - low_bits))) & low_mask
    return (high << low_bits) | low


@shared
def pick(x: int, window: Any, segments: int, guide: int, shift: int) -> int:
    """The pick for `x`, a position of `window` that has been through the network once if it is shuffled."""
    while x >= window[t.SIZE]:
        x = feistel(x, window[t.LOW_BITS], window[t.HIGHS], window[t.KEY], window[t.KEY_STEP])
    x += window[t.WINDOW_START]
    # The guide is nearly always right; a binary search mispredicts, and took five times as long.
    segment = pointer(guide, np.int64)[x >> shift]
    while x >= table_row(segments, segment + 1, t.SEGMENT_FIELDS)[t.SEGMENT_START]:
        segment += 1
    found = table_row(segments, segment, t.SEGMENT_FIELDS)
    return int((segment << t.ROW_BITS) | (x - found[t.SEGMENT_START] + found[t.SEGMENT_ROW]))


@shared
def locate(picked: int, bases: Any, row_size: int) -> int:
    """The picked row's address, given each segment's block address."""
    return int(bases[picked >> t.ROW_BITS] + (picked & t.ROW_MASK) * row_size)


@shared
def sample_number(picked: int, firsts: Any) -> Any:
    """`firsts` has each segment's first number or, for scattered rows, minus the address of all their numbers."""
    first, row = firsts[picked >> t.ROW_BITS], picked & t.ROW_MASK
    return first + row if first >= 0 else pointer(-first, np.int64)[row]


@shared
def _fill_as(element: Any, target: int, bits: int, count: int, first: int, step: int) -> None:
    while first < count:
        pointer(target, element)[first] = element(bits)
        first += step


@shared
def pad(output: Any, start: int, count: int, first: int, step: int) -> None:
    """Write a list output's padding to every `step`th of `count` places from `start`, beginning with the `first`."""
    size, bits = output[t.ITEM_BYTES], output[t.PADDING]
    target = output[t.SPANS_TARGET] + start * size
    if size == 8:
        _fill_as(np.int64, target, bits, count, first, step)
    elif size == 4:
        _fill_as(np.int32, target, bits, count, first, step)
    elif size == 2:
        _fill_as(np.int16, target, bits, count, first, step)
    else:
        _fill_as(np.int8, target, bits, count, first, step)


@shared
def span_room(span: Any, pad_left: bool) -> tuple[int, int, int]:
    """Where a span's values start in the output, where its padding starts, and how long that is."""
    start, length = span[t.SPAN_START], span[t.SPAN_LENGTH]
    spare = span[t.SPAN_FIELDS + t.SPAN_START] - start - length
    return (start + spare, start, spare) if pad_left else (start, start + length, spare)


@shared
def mark_part(part: Any, target: int, counts_up: int, first: int, step: int) -> None:
    """Write every `step`th position or document id of one row of mark's table, beginning with the `first`."""
    out, length = table_row(target, part[t.MARK_START], 1), part[t.MARK_FIELDS + t.MARK_START] - part[t.MARK_START]
    number = part[t.MARK_NUMBER]
    while first < length:
        out[first] = first if counts_up else number
        first += step


@shared
def widen_span(span: Any, target: int, first: int, step: int) -> None:
    """Write every `step`th int32 of a span as an int64, beginning with the `first`."""
    values, out = pointer(span[t.SPAN_SOURCE], np.int32), table_row(target, span[t.SPAN_START], 1)
    length = span[t.SPAN_LENGTH]
    while first < length:
        out[first] = values[first]
        first += step
