"""Host loops that lay picked lists out in batches, so that ragged shapes are known without waiting for a GPU."""

from typing import Any

import numpy as np

from gpuload_kernels import tables as t
from gpuload_kernels.jit import cpu_loop
from gpuload_kernels.memory import pointer
from gpuload_kernels.order import locate
from gpuload_kernels.simd import AHEAD, prefetch


@cpu_loop
def plan_spans(
    picks: int, sizes: Any, offsets: Any, values: Any, size: int, width: int, keep_end: bool
) -> tuple[Any, Any, Any]:
    """Lay the picked lists out in batches of `sizes`.

    `offsets` and `values` hold an address a segment. `width` is RAGGED, LONGEST or a length to pad and cut to.
    Returns the table for `gather_spans`; each batch's offsets if ragged, and else its lengths, end to end; and
    each batch's count of values if ragged, and else its width.
    """
    picked, slots = pointer(picks, np.int64), sizes.sum()
    spans = np.empty((slots + 1, t.SPAN_FIELDS), np.int64)
    counts, extents = np.empty(slots + len(sizes) * (width == t.RAGGED), np.int64), np.empty_like(sizes)
    first = start = 0
    for batch in range(len(sizes)):
        end, longest, origin = first + sizes[batch], 0, start
        for i in range(first, end):
            prefetch(locate(picked[min(i + AHEAD, slots - 1)], offsets, 8))
            edges = pointer(locate(picked[i], offsets, 8), np.int64)
            length = min(edges[1] - edges[0], width) if width > 0 else edges[1] - edges[0]
            skip = edges[1] - length if keep_end else edges[0]
            spans[i, t.SPAN_SOURCE], spans[i, t.SPAN_LENGTH] = (
                values[picked[i] >> t.ROW_BITS] + skip * size,
                length,
            )
            longest = max(longest, length)
        for i in range(first, end):
            spans[i, t.SPAN_START] = start
            if width == t.RAGGED:
                counts[i + batch] = start - origin
                start += spans[i, t.SPAN_LENGTH]
            else:
                counts[i] = spans[i, t.SPAN_LENGTH]
                start += max(width, longest)
        if width == t.RAGGED:
            counts[end + batch] = extents[batch] = start - origin
        else:
            extents[batch] = max(width, longest)
        first = end
    spans[slots, t.SPAN_SOURCE], spans[slots, t.SPAN_LENGTH], spans[slots, t.SPAN_START] = 0, 0, start
    return spans, counts, extents


@cpu_loop
def plan_jagged(picks: int, sizes: Any, offsets: Any, values: Any, size: int) -> tuple[Any, Any, Any, Any]:
    """As `plan_spans`, for several features that share an output: in each batch, one after the other.

    `offsets` and `values` have a row a feature; offsets at address 0 stand for one value a row. Returns the table for
    `gather_spans`; each batch's lengths, and its offsets, end to end; and by batch and feature, the count of values.
    """
    picked, slots, features = pointer(picks, np.int64), sizes.sum(), len(offsets)
    spans, lengths = np.empty((features * slots + 1, t.SPAN_FIELDS), np.int64), np.empty(features * slots, np.int64)
    edges, counts = np.empty(features * slots + len(sizes), np.int64), np.empty((len(sizes), features), np.int64)
    first = at = start = 0
    for batch in range(len(sizes)):
        origin = start
        for feature in range(features):
            own, bases, before = offsets[feature], values[feature], start
            for i in range(first, first + sizes[batch]):
                segment, skip, length = picked[i] >> t.ROW_BITS, picked[i] & t.ROW_MASK, 1
                if own[segment]:
                    prefetch(locate(picked[min(i + AHEAD, slots - 1)], own, 8))
                    ends = pointer(own[segment] + 8 * skip, np.int64)
                    skip, length = ends[0], ends[1] - ends[0]
                lengths[at], edges[at + batch], spans[at, t.SPAN_SOURCE] = (
                    length,
                    start - origin,
                    bases[segment] + skip * size,
                )
                spans[at, t.SPAN_LENGTH], spans[at, t.SPAN_START] = length, start
                start, at = start + length, at + 1
            counts[batch, feature] = start - before
        edges[at + batch], first = start - origin, first + sizes[batch]
    spans[at, t.SPAN_SOURCE], spans[at, t.SPAN_LENGTH], spans[at, t.SPAN_START] = 0, 0, start
    return spans, lengths, edges, counts
