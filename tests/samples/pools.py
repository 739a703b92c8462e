"""Pools, best fit and buckets in plain Python, as docs/language-models.md states them."""

import itertools
import struct
import zlib

from tests.plan import reference


def pools_of(shard_rows, sizes, pool_tokens):
    """Return the pools of each shard, as ranges of rows. `sizes` has the room that each row takes."""
    ends, runs, start = list(itertools.accumulate(shard_rows)), [], 0
    for end in ends:
        if sum(sizes[start:end]) >= pool_tokens:
            runs.append([start, end])
            start = end
    runs = runs or [[0, 0]]
    runs[-1][1] = ends[-1]
    by_shard = [[] for _ in shard_rows]
    for start, end in runs:
        count = min(end - start, max(1, sum(sizes[start:end]) // pool_tokens))
        edges = [start + (end - start) * i // count for i in range(count + 1)]
        by_shard[next(i for i, stop in enumerate(ends) if stop > start)] = list(map(range, edges, edges[1:]))
    return by_shard


def best_fit(rows, sizes, capacity):
    bins, latest_first = [], []
    for row in sorted((row for row in rows if sizes[row]), key=lambda row: -sizes[row]):
        room = {id(one): capacity - sum(sizes[member] for member in one) for one in bins}
        fitting = [one for one in latest_first if room[id(one)] >= sizes[row]]
        if not fitting:
            bins.append([])
        chosen = min(fitting, key=lambda one: room[id(one)]) if fitting else bins[-1]
        chosen.append(row)
        latest_first = [chosen, *(one for one in latest_first if one is not chosen)]
    return bins


def fill_buckets(rows, sizes, widths, max_tokens, max_rows):
    """`widths` has for each row its width in each column."""
    waiting = sorted(rows, key=lambda row: [-sizes[row], *(-one for one in widths[row] if len(widths[row]) > 1)])
    buckets = []
    while waiting:
        count = min(max_tokens // sizes[waiting[0]], max_rows or max_tokens)
        count -= count > 2 and len(waiting) == count + 1
        buckets.append(waiting[:count])
        del waiting[:count]
    return buckets


def samples_of(pool, columns, form):
    """`columns` have the length of each row's list. `form` makes samples from a list of rows."""
    lengths = [column[row] for column in columns for row in pool]
    key = zlib.crc32(struct.pack(f"<{len(lengths)}q", *lengths))
    samples = form(reference.shuffled(pool, key))
    places = reference.shuffled(range(len(samples)), key)
    return [sorted(sample) for _, sample in sorted(zip(places, samples, strict=True))]


def kept_per_shard(sizes, keeps):
    """Count the rows that a filter keeps in each row group."""
    keeps = iter(keeps)
    return [sum(itertools.islice(keeps, size)) for size in sizes]
