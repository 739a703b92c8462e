"""Host loops that lay out packed sequences."""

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
