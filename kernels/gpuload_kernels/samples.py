"""Host loops that lay out samples which are not single rows of one source: packed sequences, and a mixture's turns."""

from typing import Any

import numpy as np

from gpuload_kernels import tables as t
from gpuload_kernels.jit import cpu_loop, shared
from gpuload_kernels.memory import pointer

SHARE_BITS = 31


@shared
def _document_at(block: Any, token: int) -> tuple[int, Any]:
    """The document of `block` that holds its `token`, BOS and EOS counted, and how far into it that lies."""
    offsets, extra = pointer(block[t.OFFSETS], np.int64), int(block[t.BOS] != 0) + int(block[t.EOS] != 0)
    first, count = 0, block[t.DOCUMENTS]
    while count > 1:
        half = count >> 1
        if offsets[first + half] + (first + half) * extra <= token:
            first += half
        count -= half
    return first, token - offsets[first] - first * extra


@cpu_loop
def _walk(starts: Any, length: int, edges: Any, blocks: Any, size: int, spans: Any, marks: Any) -> tuple[int, int]:
    """Count the rows of the two tables, and write those for which there is room."""
    span = mark = out = 0
    for start in starts:
        b = np.searchsorted(edges, start, "right") - 1
        document, skip = _document_at(blocks[b], start - edges[b])
        end, number = out + length, 0
        while out < end:
            if document == blocks[b, t.DOCUMENTS]:
                b, document = b + 1, 0
            offsets, before = pointer(blocks[b, t.OFFSETS] + 8 * document, np.int64), out
            for part in range(3):
                address = blocks[b, t.BOS + part]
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
            if out > before:
                if mark < len(marks):
                    marks[mark, t.MARK_START], marks[mark, t.MARK_NUMBER] = before, number
                mark, number = mark + 1, number + 1
            document += 1
    return span, mark


def plan_tokens(starts: Any, length: int, edges: Any, blocks: Any, size: int) -> tuple[Any, Any]:
    """The tables for `gather_spans` and `mark` that make a sequence of `length` tokens from each of `starts`.

    Those count along the `blocks`, which lie end to end with these `edges`.
    """
    counts = (-1, -1)
    for _ in range(2):  # the first walk only counts
        spans, marks = (
            np.zeros((n + 1, k), np.int64) for n, k in zip(counts, (t.SPAN_FIELDS, t.MARK_FIELDS), strict=True)
        )
        counts = _walk(starts, length, edges, blocks, size, spans, marks)
    spans[-1, t.SPAN_START] = marks[-1, t.MARK_START] = len(starts) * length
    return spans, marks


@shared
def portion(turns: Any, share: Any) -> Any:
    """`turns` x `share` / 2**SHARE_BITS to the nearest, within int64. Saved states depend on it."""
    low = turns & ((1 << SHARE_BITS) - 1)
    return (turns >> SHARE_BITS) * share + ((low * share + (1 << (SHARE_BITS - 1))) >> SHARE_BITS)


@cpu_loop
def interleave(starts: Any, counts: Any, forks: Any, firsts: Any) -> tuple[Any, Any]:
    """For each of the `counts` turns from each of `starts`: its place among all, sorted by source, and its source.

    `firsts` has each source's first place. The last of the `forks` is their root.
    """
    places, sources, cursors = np.empty(counts.sum(), np.int64), np.empty(counts.sum(), np.int64), firsts.copy()
    slot = 0
    for run in range(len(starts)):
        for turn in range(starts[run], starts[run] + counts[run]):
            fork = len(forks) - 1
            while fork >= 0:
                before = portion(turn, forks[fork, t.SHARE])
                goes_left = portion(turn + 1, forks[fork, t.SHARE]) - before
                turn, fork = before if goes_left else turn - before, forks[fork, t.RIGHT - goes_left]
            places[slot], sources[slot] = cursors[~fork], ~fork
            cursors[~fork] += 1
            slot += 1
    return places, sources
