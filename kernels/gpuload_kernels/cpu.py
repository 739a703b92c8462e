"""The CPU's loops. They work in tiles, prefetch, and release the GIL so that threads can run them in parallel."""

from typing import Any

import numpy as np

from gpuload_kernels import tables as t
from gpuload_kernels.cells import convert, fill_of, is_valid, problem_code, read_cell, row_start
from gpuload_kernels.decimals import nearest_float, power_of_ten
from gpuload_kernels.hashing import crossed_id, crossed_validity, encode_key, hash_bytes, hash_integer
from gpuload_kernels.jit import cpu_loop, shared
from gpuload_kernels.memory import pointer, size_of, table_row
from gpuload_kernels.order import feistel, pick, row_address, sample_number
from gpuload_kernels.simd import (
    CACHE_LINE,
    PREFETCH_ROWS,
    SQUARE_SIDE,
    copy_bytes,
    finish_streams,
    prefetch,
    stack_line,
    stream_bytes,
    transpose,
)
from gpuload_kernels.spans import mark_part, span_layout, widen_span, write_padding

_TILE_BYTES = 128 << 10  # This much output is transposed at a time, so that it stays in cache.
_STREAMED_ROOM = 1024  # Lists with this many bytes of room on average are written past the cache.


@shared
def _prefetch_all(address: int, nbytes: int) -> None:
    for cache_line in range(address & -CACHE_LINE, address + nbytes, CACHE_LINE):
        prefetch(cache_line)


@shared
def _convert_all(source: Any, target: Any, count: int, mode: int, cast: t.Cast) -> bool:
    fits = True
    for i in range(count):
        target[i], fit = convert(source[i], mode, cast)
        fits &= fit
    return fits


@cpu_loop
def _pack_run(column: Any, start: int, count: int, target: int, mask: int, cast: t.Cast, size: int) -> int:
    """Write `count` consecutive values of `column`, which are `size` bytes each. Return FINE or the worst problem."""
    out = pointer(target, type(cast.fill))
    worst = t.NO_PROBLEM
    fits = False
    if start >= 0:
        # Nulls are converted with the rest and then overwritten, which lets these loops vectorise.
        source = pointer(column[t.VALUES] + start * size, type(cast.low))
        if cast.mode <= t.PLAIN:
            fits = _convert_all(source, out, count, t.PLAIN, cast)
        elif cast.mode == t.TO_FLOAT:
            fits = _convert_all(source, out, count, t.TO_FLOAT, cast)
        else:
            fits = _convert_all(source, out, count, cast.mode, cast)
    if fits and not mask:
        validity, first_bit, fill = column[t.VALIDITY], column[t.BIT] + start, fill_of(column, cast)
        valid = True
        for i in range(count if validity else 0):
            value_is_valid = is_valid(validity, first_bit + i)
            out[i] = out[i] if value_is_valid else fill
            valid &= value_is_valid
        return t.NO_PROBLEM if valid or cast.has_fill else t.UNFILLED_NULL
    for i in range(count):  # A value that did not fit may have been junk under a null.
        out[i], valid, problem = read_cell(column, start, i, cast)
        worst = max(worst, problem)
        if mask:
            pointer(mask, np.uint8)[i] = valid
    return worst


@cpu_loop
def pack_vectors(tasks: int, count: int, columns: int, most_columns: int, most_values: int, cast: t.Cast) -> None:
    """For each of `count` tasks, copy its columns' rows of WIDTH values to their PLACE in its output's rows.

    No task has more than `most_columns` columns, and no column has more than `most_values` values. Only a GPU uses
    these two, to size its grid.
    """
    source_size, size = size_of(cast.low), size_of(cast.fill)
    for k in range(count):
        task = table_row(tasks, k, t.TASK_FIELDS)
        rows, target, mask, row_width = task[t.ROWS], task[t.OUT], task[t.MASK], task[t.ROW_WIDTH]
        for c in range(task[t.COUNT]):
            column = table_row(columns, task[t.COLUMN] + c, t.COLUMN_FIELDS)
            is_contiguous = column[t.WIDTH] == row_width and not column[t.STARTS]
            run_length = column[t.WIDTH] * (rows if is_contiguous else 1)
            for row in range(1 if is_contiguous else rows):
                start, offset = row_start(column, task[t.FIRST] + row), row * row_width + column[t.PLACE]
                problem = _pack_run(
                    column, start, run_length, target + offset * size, mask + offset if mask else 0, cast, source_size
                )
                task[t.PROBLEM] = task[t.PROBLEM] or problem_code(problem, c)


@shared
def _scatter(target: int, row_width: int, source: int, count: int, like: Any) -> None:
    """Write `count` consecutive values down a column of `target`. They have the type of `like`."""
    out, values = pointer(target, type(like)), pointer(source, type(like))
    for i in range(count):
        out[i * row_width] = values[i]


@cpu_loop
def pack_scalars(tasks: int, count: int, columns: int, most_columns: int, most_values: int, cast: t.Cast) -> None:
    """Like `pack_vectors`, for columns of WIDTH 1 in order of PLACE. This is a transposition."""
    for k in range(count):
        task = table_row(tasks, k, t.TASK_FIELDS)
        _pack_scalar_task(task, columns + 8 * t.COLUMN_FIELDS * task[t.COLUMN], cast)


@shared
def _pack_scalar_task(task: Any, columns: int, cast: t.Cast) -> None:
    """Transpose one tile of rows at a time, in squares of SQUARE_SIDE columns.

    A column that needs converting or has nulls is first packed into scratch memory. What does not fill a square is
    scattered one value at a time.
    """
    count, first_row, rows = task[t.COUNT], task[t.FIRST], task[t.ROWS]
    target, mask, row_width = task[t.OUT], task[t.MASK], task[t.ROW_WIDTH]
    source_size, size = size_of(cast.low), size_of(cast.fill)
    is_plain_copy = cast.mode == t.COPY and not mask
    tile_rows = min(256, max(32, _TILE_BYTES // (count * size) & -SQUARE_SIDE))
    scratch = np.empty(SQUARE_SIDE * 8 + (SQUARE_SIDE * 8 + 1) * tile_rows, np.uint8)
    base: Any = np.int64(scratch.ctypes.data)
    sources, staged = pointer(base, np.int64), base + SQUARE_SIDE * 8
    staged_mask = staged + SQUARE_SIDE * 8 * tile_rows if mask else 0
    side = min(SQUARE_SIDE, count)
    for top in range(0, rows, tile_rows):
        height = min(tile_rows, rows - top)
        for group in range(0, count, SQUARE_SIDE):
            left = min(group, count - side)  # The last group overlaps the one before, to stay square.
            for i in range(side):
                column = table_row(columns, left + i, t.COLUMN_FIELDS)
                # Hundreds of short streams are too many for the hardware to follow.
                ahead = left + i + SQUARE_SIDE
                upcoming = table_row(columns, ahead % count, t.COLUMN_FIELDS)[t.VALUES]
                _prefetch_all(
                    upcoming + (first_row + top + ahead // count * tile_rows) * source_size, tile_rows * source_size
                )
                if is_plain_copy and not column[t.VALIDITY]:
                    sources[i] = column[t.VALUES] + (first_row + top) * size
                    continue
                sources[i] = staged + i * 8 * tile_rows
                problem = _pack_run(column, first_row + top, height, sources[i], staged_mask, cast, source_size)
                task[t.PROBLEM] = task[t.PROBLEM] or problem_code(problem, left + i)
                if mask:
                    _scatter(mask + top * row_width + column[t.PLACE], row_width, staged_mask, height, np.uint8(0))
            first_place = table_row(columns, left, t.COLUMN_FIELDS)[t.PLACE]
            last_place = table_row(columns, left + side - 1, t.COLUMN_FIELDS)[t.PLACE]
            transposed_rows = (
                height - height % SQUARE_SIDE
                if side == SQUARE_SIDE and last_place - first_place == SQUARE_SIDE - 1
                else 0
            )
            for row in range(0, transposed_rows, SQUARE_SIDE):
                corner = target + ((top + row) * row_width + first_place) * size
                for below in range(tile_rows, tile_rows + SQUARE_SIDE):
                    prefetch(corner + below * row_width * size)
                transpose(corner, row_width * size, sources, row * size, cast.fill)
            for i in range(side):
                offset = (top + transposed_rows) * row_width + table_row(columns, left + i, t.COLUMN_FIELDS)[t.PLACE]
                _scatter(
                    target + offset * size,
                    row_width,
                    sources[i] + transposed_rows * size,
                    height - transposed_rows,
                    cast.fill,
                )
    scratch[0] = 0  # numba frees an array after its last use, so this keeps it alive.


@cpu_loop
def unscale(columns: int, count: int, most_values: int) -> None:
    """Write the nearest float64 to each decimal of `count` columns."""
    for c in range(count):
        column = table_row(columns, c, t.UNSCALE_FIELDS)
        out, power = pointer(column[t.FLOATS], np.float64), power_of_ten(column[t.SCALE])
        for i in range(column[t.LENGTH]):
            out[i] = nearest_float(column[t.DECIMALS], i, column[t.DECIMAL_BYTES], power)


@cpu_loop
def encode(tasks: int, count: int, most_values: int) -> None:
    """Write the id of each key of `count` columns."""
    for k in range(count):
        task = table_row(tasks, k, t.ENCODE_FIELDS)
        ids = pointer(task[t.IDS], np.int64)
        if not (task[t.KEY_EDGES] or task[t.SLOTS]):  # Hashed integers are the usual case.
            # The task's fields are read once, outside the loop.
            keys, size, validity, bit = task[t.KEYS], task[t.KEY_SIZE], task[t.KEY_VALIDITY], task[t.KEY_BIT]
            seed, buckets = np.uint64(task[t.SEED]), np.uint64(task[t.BUCKETS])
            for i in range(task[t.KEY_COUNT]):
                is_null = validity != 0 and not is_valid(validity, bit + i)
                hashed = hash_integer(keys, i, size, seed)
                ids[i] = 0 if is_null else np.int64(hashed % buckets if buckets else hashed)
            continue
        if task[t.KEY_SIZE] == 4 and not (task[t.SLOTS] or task[t.KEY_VALIDITY]):  # And so are Arrow's usual strings.
            keys, offsets, text_bytes = task[t.KEYS], pointer(task[t.KEY_EDGES], np.int32), task[t.TEXT_BYTES]
            seed, buckets = np.uint64(task[t.SEED]), np.uint64(task[t.BUCKETS])
            for i in range(task[t.KEY_COUNT]):
                start = min(max(offsets[i], 0), text_bytes)
                hashed = hash_bytes(keys + start, min(max(offsets[i + 1], start), text_bytes) - start, seed)
                ids[i] = np.int64(hashed % buckets if buckets else hashed)
            continue
        for i in range(task[t.KEY_COUNT]):
            ids[i] = encode_key(task, i)
            if ids[i] < 0 and task[t.SLOTS] and not task[t.REFUSED]:
                task[t.REFUSED] = i + 1


@cpu_loop
def cross(tasks: int, count: int, inputs: int, most_values: int) -> None:
    """For each of `count` tasks, combine its columns of hashes into one column of ids."""
    for k in range(count):
        task = table_row(tasks, k, t.CROSS_FIELDS)
        for i in range(task[t.CROSS_COUNT]):
            pointer(task[t.CROSS_IDS], np.int64)[i] = crossed_id(task, inputs, i)
        for first in range(0, task[t.CROSS_COUNT] if task[t.CROSS_VALIDITY] else 0, 8):
            pointer(task[t.CROSS_VALIDITY], np.uint8)[first >> 3] = crossed_validity(task, inputs, first)


@cpu_loop
def checksum(address: int, nbytes: int, seed: int) -> Any:
    """Return the XXH64 of host memory, as an int64."""
    return np.int64(hash_bytes(address, nbytes, np.uint64(seed)))


@cpu_loop
def index(picks: int, slots: int, runs: int, count: int, windows: int, segments: int, guide: int, shift: int) -> None:
    """Write a pick for each of the `slots` that the `count` runs fill."""
    for r in range(count):
        run = table_row(runs, r, t.RUN_FIELDS)
        window = table_row(windows, run[t.RUN_WINDOW], t.WINDOW_FIELDS)
        start, length = run[t.RUN_START], run[t.RUN_FIELDS + t.RUN_SLOT] - run[t.RUN_SLOT]
        out = table_row(picks, run[t.RUN_SLOT], 1)
        low_bits, highs, key, key_step = window[t.LOW_BITS], window[t.HIGHS], window[t.KEY], window[t.KEY_STEP]
        for i in range(length):  # This loop is separate from `pick` so that it vectorises.
            out[i] = feistel(start + i, low_bits, highs, key, key_step) if low_bits else start + i
        for i in range(length):
            out[i] = pick(out[i], window, segments, guide, shift)


@cpu_loop
def number(picks: int, slots: int, real: int, firsts: int, target: int) -> None:
    """Write each pick's number in stored order, and -1 from slot `real` on."""
    picked, first, out = pointer(picks, np.int64), pointer(firsts, np.int64), pointer(target, np.int64)
    for i in range(slots):
        out[i] = sample_number(picked[i], first) if i < real else -1


@shared
def _copy_rows(picked: Any, slots: int, bases: Any, target: int, row_bytes: int) -> None:
    ahead = PREFETCH_ROWS if row_bytes <= 256 else 8
    reach = min(row_bytes, 512)  # The hardware's prefetcher takes over from there.
    for i in range(slots):
        upcoming = row_address(picked[min(i + ahead, slots - 1)], bases, row_bytes)
        prefetch(upcoming)
        if row_bytes > 8:  # Every row gets as many prefetches, wherever it starts, so that the branch is predicted.
            for cache_line in range((reach + 62) >> 6):
                prefetch(upcoming + min(64 * cache_line + 64, reach - 1))
                prefetch(target + (i + ahead) * row_bytes + 64 * cache_line)  # A missed store stalls the rest.
        copy_bytes(target + i * row_bytes, row_address(picked[i], bases, row_bytes), row_bytes)


@cpu_loop
def gather_rows(picks: int, slots: int, outputs: int, count: int, sources: int, segments: int) -> None:
    """Copy the picked rows of `count` outputs. `sources` is a table of addresses, by output and segment."""
    picked = pointer(picks, np.int64)
    for o in range(count):
        output, bases = table_row(outputs, o, t.OUTPUT_FIELDS), table_row(sources, o, segments)
        target, row_bytes = output[t.TARGET], output[t.ROW_BYTES]
        if row_bytes == 1:  # A constant size makes the copy a single move.
            _copy_rows(picked, slots, bases, target, 1)
        elif row_bytes == 4:
            _copy_rows(picked, slots, bases, target, 4)
        elif row_bytes == 8:
            _copy_rows(picked, slots, bases, target, 8)
        else:
            _copy_rows(picked, slots, bases, target, row_bytes)


@cpu_loop
def gather_spans(outputs: int, count: int, slots: int) -> None:
    """For each of `count` list outputs, copy each span to its start, and pad the rest of its room."""
    for o in range(count):
        output = table_row(outputs, o, t.LIST_FIELDS)
        spans, target, size = output[t.SPANS], output[t.SPANS_TARGET], output[t.ITEM_BYTES]
        nbytes = table_row(spans, slots, t.SPAN_FIELDS)[t.SPAN_START] * size
        if nbytes >= _STREAMED_ROOM * slots:
            _stream_spans(output, slots)
            continue
        is_short = nbytes < 64 * slots
        for i in range(slots):
            upcoming = table_row(spans, min(i + (PREFETCH_ROWS if is_short else 4), slots - 1), t.SPAN_FIELDS)
            _prefetch_all(upcoming[t.SPAN_SOURCE], min(upcoming[t.SPAN_LENGTH] * size, 512))
            span = table_row(spans, i, t.SPAN_FIELDS)
            values_at, padding_at, padding_count = span_layout(span, output[t.PAD_LEFT])
            copy_bytes(target + values_at * size, span[t.SPAN_SOURCE], span[t.SPAN_LENGTH] * size)
            write_padding(output, padding_at, padding_count, 0, 1)


@shared
def _stream_spans(output: Any, slots: int) -> None:
    spans, target, size = output[t.SPANS], output[t.SPANS_TARGET], output[t.ITEM_BYTES]
    padding = stack_line()
    for byte in range(CACHE_LINE):
        pointer(padding, np.uint8)[byte] = output[t.PADDING] >> 8 * (byte % size)
    for i in range(slots):
        upcoming = table_row(spans, min(i + 4, slots - 1), t.SPAN_FIELDS)
        _prefetch_all(upcoming[t.SPAN_SOURCE], min(upcoming[t.SPAN_LENGTH] * size, 4096))
        values_at, padding_at, _ = span_layout(upcoming, output[t.PAD_LEFT])
        prefetch(target + values_at * size)  # The lines where values meet padding get ordinary stores.
        prefetch(target + padding_at * size)
        span = table_row(spans, i, t.SPAN_FIELDS)
        values_at, padding_at, padding_count = span_layout(span, output[t.PAD_LEFT])
        stream_bytes(target + values_at * size, span[t.SPAN_SOURCE], span[t.SPAN_LENGTH] * size, 1)
        stream_bytes(target + padding_at * size, padding, padding_count * size, 0)
    finish_streams()


@cpu_loop
def widen_spans(spans: int, count: int, target: int) -> None:
    """Like `gather_spans` for one output with no padding, but converting int32 to int64."""
    for i in range(count):
        upcoming = table_row(spans, min(i + 4, count - 1), t.SPAN_FIELDS)
        _prefetch_all(upcoming[t.SPAN_SOURCE], min(4 * upcoming[t.SPAN_LENGTH], 512))
        widen_span(table_row(spans, i, t.SPAN_FIELDS), target, 0, 1)


@cpu_loop
def mark(marks: int, count: int, target: int, counts_up: int) -> None:
    """For each token of `count` parts of documents, write the part's number, or with `counts_up` the token's index."""
    for i in range(count):
        mark_part(table_row(marks, i, t.MARK_FIELDS), target, counts_up, 0, 1)
