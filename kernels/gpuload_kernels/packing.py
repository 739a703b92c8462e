"""Host loops that lay out samples which hold several rows: packed sequences, and batches by a token budget.

Saved states depend on every detail of `best_fit` and `fill_buckets`.
"""

from typing import Any

import numpy as np

from gpuload_kernels import tables as t
from gpuload_kernels.jit import cpu_loop, shared
from gpuload_kernels.memory import pointer


@shared
def _document_at(block: Any, token: int) -> tuple[int, Any]:
    """Return the document of `block` that holds `token`, and the token's index in it. BOS and EOS are counted."""
    offsets, extra = pointer(block[t.OFFSETS], np.int64), int(block[t.BOS] != 0) + int(block[t.EOS] != 0)
    first, count = 0, block[t.DOCUMENTS]
    while count > 1:
        half = count >> 1
        if offsets[first + half] + (first + half) * extra <= token:
            first += half
        count -= half
    return first, token - offsets[first] - first * extra


@cpu_loop
def _fill_token_tables(
    starts: Any, length: int, block_offsets: Any, blocks: Any, size: int, spans: Any, marks: Any
) -> tuple[int, int]:
    """Return how many rows `spans` and `marks` need, and write the rows that they have room for."""
    span = mark = out = 0
    for start in starts:
        block = np.searchsorted(block_offsets, start, "right") - 1
        document, skip = _document_at(blocks[block], start - block_offsets[block])
        end, number = out + length, 0
        while out < end:
            if document == blocks[block, t.DOCUMENTS]:
                block, document = block + 1, 0
            offsets, part_start = pointer(blocks[block, t.OFFSETS] + 8 * document, np.int64), out
            for part in range(3):  # BOS, the document's tokens, and EOS
                address = blocks[block, t.BOS + part]
                count = int(address != 0)
                if t.BOS + part == t.TOKENS:
                    address, count = address + offsets[0] * size, offsets[1] - offsets[0]
                taken = min(count - skip, end - out)
                if taken > 0:
                    if span < len(spans):
                        spans[span, t.SPAN_SOURCE] = address + skip * size
                        spans[span, t.SPAN_LENGTH], spans[span, t.SPAN_START] = taken, out
                    span, out = span + 1, out + taken
                skip = max(0, skip - count)
            if out > part_start:
                if mark < len(marks):
                    marks[mark, t.MARK_START], marks[mark, t.MARK_NUMBER] = part_start, number
                mark, number = mark + 1, number + 1
            document += 1
    return span, mark


def plan_tokens(starts: Any, length: int, edges: Any, blocks: Any, size: int) -> tuple[Any, Any]:
    """Return the tables for `gather_spans` and `mark` that make a sequence of `length` tokens from each of `starts`.

    `starts` count tokens through the concatenated `blocks`, which begin at `edges`. `size` is a token's size in bytes.
    """
    no_rows = np.empty((0, 0), np.int64)  # The first call only counts.
    span_count, mark_count = _fill_token_tables(starts, length, edges, blocks, size, spans=no_rows, marks=no_rows)
    spans = np.zeros((span_count + 1, t.SPAN_FIELDS), np.int64)
    marks = np.zeros((mark_count + 1, t.MARK_FIELDS), np.int64)
    _fill_token_tables(starts, length, edges, blocks, size, spans=spans, marks=marks)
    spans[-1, t.SPAN_START] = marks[-1, t.MARK_START] = len(starts) * length
    return spans, marks


@cpu_loop
def plan_examples(rows: Any, counts: Any, length: int, blocks: Any, size: int) -> tuple[Any, Any]:
    """Like `plan_tokens`, for sequences of whole documents. `rows` has their picks, and `counts` how many each takes.

    The padding of a sequence is one more span, and is marked with the number -1.
    """
    spans = np.empty((3 * len(rows) + len(counts) + 1, t.SPAN_FIELDS), np.int64)
    marks = np.empty((len(rows) + len(counts) + 1, t.MARK_FIELDS), np.int64)
    span = mark = out = first = 0
    for sequence in range(len(counts)):
        for number in range(counts[sequence]):
            block, document = blocks[rows[first + number] >> t.ROW_BITS], rows[first + number] & t.ROW_MASK
            offsets = pointer(block[t.OFFSETS] + 8 * document, np.int64)
            kept = min(offsets[1] - offsets[0], length - int(block[t.BOS] != 0) - int(block[t.EOS] != 0))
            tokens = block[t.TOKENS] + (offsets[1] - kept if block[t.KEEPS_END] else offsets[0]) * size
            marks[mark, t.MARK_START], marks[mark, t.MARK_NUMBER] = out, number
            mark += 1
            for address, count in (block[t.BOS], 1), (tokens, kept), (block[t.EOS], 1):
                if address and count:
                    spans[span, t.SPAN_SOURCE], spans[span, t.SPAN_LENGTH], spans[span, t.SPAN_START] = (
                        address,
                        count,
                        out,
                    )
                    span, out = span + 1, out + count
        room = (sequence + 1) * length - out
        if room > 0:
            padding = blocks[rows[first] >> t.ROW_BITS, t.PADS]
            spans[span, t.SPAN_SOURCE], spans[span, t.SPAN_LENGTH], spans[span, t.SPAN_START] = padding, room, out
            marks[mark, t.MARK_START], marks[mark, t.MARK_NUMBER] = out, -1
            span, mark, out = span + 1, mark + 1, out + room
        first += counts[sequence]
    spans[span, t.SPAN_SOURCE], spans[span, t.SPAN_LENGTH], spans[span, t.SPAN_START] = 0, 0, out
    marks[mark, t.MARK_START], marks[mark, t.MARK_NUMBER] = out, 0
    return spans[: span + 1], marks[: mark + 1]


@cpu_loop
def best_fit(sizes: Any, capacity: int) -> Any:
    """Put each of `sizes` in turn into the bin that has the least room for it, or into a new one. Return their bins.

    Among bins with equal room, it takes the one that was added to last. Each size is from 1 to `capacity`.
    """
    leaves = 1
    while leaves <= capacity:
        leaves *= 2
    # The bins with a given room form a stack. A binary tree over the rooms says where there are any.
    top, below, has_bins = np.full(capacity + 1, -1), np.empty(len(sizes), np.int64), np.zeros(2 * leaves, np.bool_)
    bins, opened = np.empty(len(sizes), np.int64), 0
    for i in range(len(sizes)):
        room = _first_leaf_from(has_bins, sizes[i])
        if room >= 0:
            bins[i], top[room] = top[room], below[top[room]]
            _set_leaf(has_bins, room, top[room] >= 0)
        else:
            bins[i], room, opened = opened, capacity, opened + 1
        room -= sizes[i]
        below[bins[i]], top[room] = top[room], bins[i]
        _set_leaf(has_bins, room, True)
    return bins


@shared
def _first_leaf_from(tree: Any, leaf: int) -> int:
    """Return the first leaf from `leaf` on that is set, or -1. The children of node n are 2n and 2n + 1."""
    leaves = len(tree) // 2
    node = leaves + leaf
    while not tree[node]:
        while node & 1:
            node >>= 1
        if node == 0:
            return -1
        node += 1
    while node < leaves:
        node = 2 * node + int(not tree[2 * node])
    return node - leaves


@shared
def _set_leaf(tree: Any, leaf: int, is_set: bool) -> None:
    node = len(tree) // 2 + leaf
    tree[node] = is_set
    while node > 1:
        node >>= 1
        tree[node] = tree[2 * node] or tree[2 * node + 1]


@cpu_loop
def fill_buckets(widths: Any, max_tokens: int, max_rows: int) -> Any:
    """Divide rows of these descending widths into buckets that are as full as can be. Return each row's bucket."""
    buckets, start, number = np.empty(len(widths), np.int64), 0, 0
    while start < len(widths):
        rows = min(max_tokens // widths[start], max_rows)
        if rows > 2 and start + rows == len(widths) - 1:  # A last row is not left by itself.
            rows -= 1
        for row in range(start, min(start + rows, len(widths))):
            buckets[row] = number
        start, number = start + rows, number + 1
    return buckets


@cpu_loop
def rows_of_samples(picks: Any, tables: Any, first_blocks: Any) -> tuple[Any, Any]:
    """Return the picks of the rows that the picked samples hold, and how many each sample has.

    `tables` has the address of each segment's sample table, whose picks count blocks from that one's `first_blocks`.
    """
    counts, total = np.empty(len(picks), np.int64), 0
    for i in range(len(picks)):
        bounds = pointer(tables[picks[i] >> t.ROW_BITS] + 8 * (picks[i] & t.ROW_MASK), np.int64)
        counts[i] = bounds[1] - bounds[0]
        total += counts[i]
    rows, out = np.empty(total, np.int64), 0
    for i in range(len(picks)):
        segment, table = picks[i] >> t.ROW_BITS, pointer(tables[picks[i] >> t.ROW_BITS], np.int64)
        first = table[picks[i] & t.ROW_MASK]
        for row in range(first, first + counts[i]):
            rows[out] = table[row] + (first_blocks[segment] << t.ROW_BITS)
            out += 1
    return rows, counts
