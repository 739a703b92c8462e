"""Host loops that lay out picked lists in batches, so that ragged shapes are known without waiting for a GPU."""

from typing import Any

import numpy as np

from gpuload_kernels import tables as t
from gpuload_kernels.jit import cpu_loop
from gpuload_kernels.memory import pointer
from gpuload_kernels.order import row_address
from gpuload_kernels.simd import PREFETCH_ROWS, prefetch


@cpu_loop
def plan_spans(
    picks: int, sizes: Any, offsets: Any, values: Any, size: int, width: int, keep_end: bool
) -> tuple[Any, Any, Any]:
    """Lay out the picked lists in batches of `sizes`.

    `offsets` and `values` hold one address for each segment, and `size` is the item size. `width` is RAGGED, LONGEST,
    or a length to pad and truncate to.

    Returns the table for `gather_spans` and two arrays. If ragged, they hold the batches' offsets, concatenated, and
    each batch's number of values. Otherwise they hold the lists' lengths and each batch's width.
    """
    picked, slots = pointer(picks, np.int64), sizes.sum()
    spans = np.empty((slots + 1, t.SPAN_FIELDS), np.int64)
    counts, extents = np.empty(slots + (len(sizes) if width == t.RAGGED else 0), np.int64), np.empty_like(sizes)
    first = start = 0
    for batch in range(len(sizes)):
        end, longest, batch_start = first + sizes[batch], 0, start
        for i in range(first, end):
            prefetch(row_address(picked[min(i + PREFETCH_ROWS, slots - 1)], offsets, 8))
            bounds = pointer(row_address(picked[i], offsets, 8), np.int64)
            length = min(bounds[1] - bounds[0], width) if width > 0 else bounds[1] - bounds[0]
            skip = bounds[1] - length if keep_end else bounds[0]
            spans[i, t.SPAN_SOURCE], spans[i, t.SPAN_LENGTH] = values[picked[i] >> t.ROW_BITS] + skip * size, length
            longest = max(longest, length)
        for i in range(first, end):
            spans[i, t.SPAN_START] = start
            if width == t.RAGGED:
                counts[i + batch] = start - batch_start
                start += spans[i, t.SPAN_LENGTH]
            else:
                counts[i] = spans[i, t.SPAN_LENGTH]
                start += max(width, longest)
        if width == t.RAGGED:
            counts[end + batch] = extents[batch] = start - batch_start
        else:
            extents[batch] = max(width, longest)
        first = end
    spans[slots, t.SPAN_SOURCE], spans[slots, t.SPAN_LENGTH], spans[slots, t.SPAN_START] = 0, 0, start
    return spans, counts, extents


@cpu_loop
def plan_jagged(
    picks: int, sizes: Any, offsets: Any, values: Any, size: int, limits: Any, keep_end: bool
) -> tuple[Any, Any, Any, Any]:
    """Like `plan_spans`, for several features that share an output. In each batch they follow one another.

    `offsets` and `values` have one row for each feature. An offsets address of 0 means one value in each row.
    `limits` has the length that each feature's lists are cut to, or 0.

    Returns the table for `gather_spans`, the batches' lengths and offsets, each concatenated, and the number of values
    by batch and feature.
    """
    picked, slots, features = pointer(picks, np.int64), sizes.sum(), len(offsets)
    spans, lengths = np.empty((features * slots + 1, t.SPAN_FIELDS), np.int64), np.empty(features * slots, np.int64)
    batch_offsets, counts = (
        np.empty(features * slots + len(sizes), np.int64),
        np.empty((len(sizes), features), np.int64),
    )
    first = span = start = 0
    for batch in range(len(sizes)):
        batch_start = start
        for feature in range(features):
            offset_bases, value_bases, feature_start = offsets[feature], values[feature], start
            limit = limits[feature]
            for i in range(first, first + sizes[batch]):
                segment, skip, length = picked[i] >> t.ROW_BITS, picked[i] & t.ROW_MASK, 1
                if offset_bases[segment]:
                    prefetch(row_address(picked[min(i + PREFETCH_ROWS, slots - 1)], offset_bases, 8))
                    bounds = pointer(offset_bases[segment] + 8 * skip, np.int64)
                    length = min(bounds[1] - bounds[0], limit) if limit else bounds[1] - bounds[0]
                    skip = bounds[1] - length if keep_end else bounds[0]
                lengths[span], batch_offsets[span + batch] = length, start - batch_start
                spans[span, t.SPAN_SOURCE] = value_bases[segment] + skip * size
                spans[span, t.SPAN_LENGTH], spans[span, t.SPAN_START] = length, start
                start, span = start + length, span + 1
            counts[batch, feature] = start - feature_start
        batch_offsets[span + batch], first = start - batch_start, first + sizes[batch]
    spans[span, t.SPAN_SOURCE], spans[span, t.SPAN_LENGTH], spans[span, t.SPAN_START] = 0, 0, start
    return spans, lengths, batch_offsets, counts
