"""The GPU's loops: grid-stride, with neighbouring threads on neighbouring bytes.

`cpu` states what each does. Loops that run once a row use `while`, since a `range` with a step costs a 64-bit
division.
"""

import threading
from typing import Any

import numpy as np

if not hasattr(np, "row_stack"):  # numba-cuda 0.30 names this, which NumPy 2.5 removed
    np.row_stack = np.vstack  # type: ignore[attr-defined,assignment]

from numba import cuda

from gpuload_kernels import tables as t
from gpuload_kernels.cells import cell, problem, row_start
from gpuload_kernels.decimals import nearest_float, power_of_ten
from gpuload_kernels.hashing import code
from gpuload_kernels.jit import cached, shared
from gpuload_kernels.memory import SIXTEEN_BYTES, load, pointer, size_of, store, table_row
from gpuload_kernels.order import feistel, locate, mark_part, pad, pick, sample_number, span_room, widen_span

THREADS = 256  # a block; a multiple of every team
MIN_BLOCKS = 128  # a launch; numba warns about smaller grids, and idle blocks cost next to nothing
MAX_BLOCKS = 16384  # many times what the largest GPUs hold at once
_TILE = 32
_TILE_PITCH = _TILE + 1  # so that a column of the tile lies in 32 different banks
# numba-cuda hands a cached kernel to the driver at its first launch, and fails if two threads do so at once.
_launching = threading.Lock()


def _kernel(function: Any) -> Any:
    return cached(cuda.jit, function)


@shared
def _team_bits(units: int) -> int:
    """log2 of the threads that share a row of `units` accesses: enough for one each, up to a warp."""
    bits = 0
    while bits < 5 and (1 << bits) < units:
        bits += 1
    return bits


@shared
def _copy_as(unit: Any, target: int, source: int, nbytes: int, member: int, team: int) -> None:
    at = member * size_of(unit)
    while at < nbytes:
        store(target + at, load(source + at, unit))
        at += team * size_of(unit)


@shared
def _copy_four_as(unit: Any, targets: Any, sources: Any, nbytes: int, member: int, team: int) -> None:
    """Four loads before the first store, since random reads are bound by latency."""
    at = member * size_of(unit)
    while at < nbytes:
        a, b = load(sources[0] + at, unit), load(sources[1] + at, unit)
        c, d = load(sources[2] + at, unit), load(sources[3] + at, unit)
        store(targets[0] + at, a)
        store(targets[1] + at, b)
        store(targets[2] + at, c)
        store(targets[3] + at, d)
        at += team * size_of(unit)


def _widest(copy_as: Any) -> Any:
    """One thread's share of a copy, in the widest accesses of which `extents` (addresses and size) is a multiple."""

    def copy(extents: int, target: Any, source: Any, nbytes: int, member: int, team: int) -> None:
        if extents & 15 == 0:
            copy_as(SIXTEEN_BYTES, target, source, nbytes, member, team)
        elif extents & 7 == 0:
            copy_as(np.uint64(0), target, source, nbytes, member, team)
        elif extents & 3 == 0:
            copy_as(np.uint32(0), target, source, nbytes, member, team)
        elif extents & 1 == 0:
            copy_as(np.uint16(0), target, source, nbytes, member, team)
        else:
            copy_as(np.uint8(0), target, source, nbytes, member, team)

    copy.__qualname__ += copy_as.__name__  # numba names compiled code by this
    return shared(copy)


_copy, _copy_four = _widest(_copy_as), _widest(_copy_four_as)


@shared
def _pack_column(task: Any, c: int, column: Any, thread: int, threads: int, cast: t.Cast) -> None:
    rows, width, row_width = task[t.ROWS], column[t.WIDTH], task[t.ROW_WIDTH]
    target, mask = task[t.OUT], task[t.MASK]
    if cast.mode == t.COPY and width == row_width and not (mask or column[t.VALIDITY] or column[t.STARTS]):
        size = width * size_of(cast.fill)
        source, body = column[t.VALUES] + task[t.FIRST] * size, rows * size & -16
        _copy(target | source, target, source, body, thread, threads)
        _copy_as(np.uint8(0), target + body, source + body, rows * size - body, thread, threads)
        return
    bits = _team_bits(width)
    row = thread >> bits
    while row < rows:
        start, first = row_start(column, task[t.FIRST] + row), row * row_width + column[t.PLACE]
        i = thread & ((1 << bits) - 1)
        while i < width:
            value, valid, wrong = cell(column, start, i, cast)
            pointer(target, type(cast.fill))[first + i] = value
            if mask:
                pointer(mask, np.uint8)[first + i] = valid
            if wrong:
                task[t.PROBLEM] = problem(wrong, c)
            i += 1 << bits
        row += threads >> bits


@_kernel
def _pack_vectors(tasks: int, count: int, columns: int, cast: t.Cast) -> None:
    for k in range(cuda.blockIdx.z, count, cuda.gridDim.z):
        task = table_row(tasks, k, t.TASK_FIELDS)
        for c in range(cuda.blockIdx.y, task[t.COUNT], cuda.gridDim.y):
            column = table_row(columns, task[t.COLUMN] + c, t.COLUMN_FIELDS)
            _pack_column(task, c, column, cuda.grid(1), cuda.gridsize(1), cast)


@_kernel
def _pack_scalars(tasks: int, count: int, columns: int, cast: t.Cast) -> None:
    # A warp reads down a column into the tile and writes along a row out of it, so both are coalesced.
    tile = cuda.shared.array((_TILE, _TILE_PITCH), type(cast.fill))
    flags = cuda.shared.array((_TILE, _TILE_PITCH), np.uint8)
    lane, warp, warps = cuda.threadIdx.x & 31, cuda.threadIdx.x >> 5, cuda.blockDim.x >> 5
    for k in range(cuda.blockIdx.z, count, cuda.gridDim.z):
        task = table_row(tasks, k, t.TASK_FIELDS)
        rows, target, mask = task[t.ROWS], task[t.OUT], task[t.MASK]
        for left in range(cuda.blockIdx.y * _TILE, task[t.COUNT], cuda.gridDim.y * _TILE):
            own, width = task[t.COLUMN] + left, min(_TILE, task[t.COUNT] - left)
            place = table_row(columns, own + min(lane, width - 1), t.COLUMN_FIELDS)[t.PLACE]
            top = cuda.blockIdx.x * _TILE
            while top < rows:
                c = warp
                while c < width and top + lane < rows:
                    column = table_row(columns, own + c, t.COLUMN_FIELDS)
                    tile[c, lane], flags[c, lane], wrong = cell(column, task[t.FIRST] + top, lane, cast)
                    if wrong:
                        task[t.PROBLEM] = problem(wrong, left + c)
                    c += warps
                cuda.syncthreads()
                row = warp
                while lane < width and row < min(_TILE, rows - top):
                    at = (top + row) * task[t.ROW_WIDTH] + place
                    pointer(target, type(cast.fill))[at] = tile[lane, row]
                    if mask:
                        pointer(mask, np.uint8)[at] = flags[lane, row]
                    row += warps
                cuda.syncthreads()
                top += cuda.gridDim.x * _TILE


@_kernel
def _unscale(columns: int, count: int) -> None:
    for c in range(cuda.blockIdx.y, count, cuda.gridDim.y):
        column = table_row(columns, c, t.UNSCALE_FIELDS)
        out, power = pointer(column[t.FLOATS], np.float64), power_of_ten(column[t.SCALE])
        for i in range(cuda.grid(1), column[t.LENGTH], cuda.gridsize(1)):
            out[i] = nearest_float(column[t.DECIMALS], i, column[t.DECIMAL_BYTES], power)


@_kernel
def _encode(tasks: int, count: int) -> None:
    for k in range(cuda.blockIdx.y, count, cuda.gridDim.y):
        task = table_row(tasks, k, t.ENCODE_FIELDS)
        for i in range(cuda.grid(1), task[t.KEY_COUNT], cuda.gridsize(1)):
            pointer(task[t.IDS], np.int64)[i] = found = code(task, i)
            if found < 0 and task[t.SLOTS]:
                task[t.REFUSED] = i + 1


@shared
def _run_of(slot: int, runs: int, count: int) -> Any:
    first = 0
    while count > 1:
        half = count >> 1
        if table_row(runs, first + half, t.RUN_FIELDS)[t.RUN_SLOT] <= slot:
            first += half
        count -= half
    return table_row(runs, first, t.RUN_FIELDS)


@_kernel
def _index(picks: int, slots: int, runs: int, count: int, windows: int, segments: int, guide: int, shift: int) -> None:
    for slot in range(cuda.grid(1), slots, cuda.gridsize(1)):
        run = _run_of(slot, runs, count)
        window = table_row(windows, run[t.RUN_WINDOW], t.WINDOW_FIELDS)
        x = run[t.RUN_START] + slot - run[t.RUN_SLOT]
        if window[t.LOW_BITS]:
            x = feistel(x, window[t.LOW_BITS], window[t.HIGHS], window[t.KEY], window[t.KEY_STEP])
        pointer(picks, np.int64)[slot] = pick(x, window, segments, guide, shift)


@_kernel
def _number(picks: int, slots: int, real: int, firsts: int, target: int) -> None:
    picked, first, out = pointer(picks, np.int64), pointer(firsts, np.int64), pointer(target, np.int64)
    for i in range(cuda.grid(1), slots, cuda.gridsize(1)):
        out[i] = sample_number(picked[i], first) if i < real else -1


@shared
def _gather_four(slots: Any, picked: Any, bases: Any, target: int, row_bytes: int, member: int, team: int) -> None:
    a, b = locate(picked[slots[0]], bases, row_bytes), locate(picked[slots[1]], bases, row_bytes)
    c, d = locate(picked[slots[2]], bases, row_bytes), locate(picked[slots[3]], bases, row_bytes)
    first, second = target + slots[0] * row_bytes, target + slots[1] * row_bytes
    third, fourth = target + slots[2] * row_bytes, target + slots[3] * row_bytes
    extents = target | row_bytes | a | b | c | d
    _copy_four(extents, (first, second, third, fourth), (a, b, c, d), row_bytes, member, team)


@_kernel
def _gather_rows(picks: int, slots: int, outputs: int, count: int, sources: int, segments: int) -> None:
    o = cuda.blockIdx.y
    while o < count:
        output, bases = table_row(outputs, o, t.OUTPUT_FIELDS), table_row(sources, o, segments)
        units, width = output[t.ROW_BYTES], 1
        while width < 16 and units & 1 == 0:
            units, width = units >> 1, width << 1
        bits = _team_bits(units)
        member, teams = cuda.threadIdx.x & ((1 << bits) - 1), cuda.blockDim.x >> bits
        i = 4 * teams * cuda.blockIdx.x + (cuda.threadIdx.x >> bits)
        while i < slots:  # a team takes four rows; where the chunk ends it takes its first one again
            j, k, m = i + teams, i + 2 * teams, i + 3 * teams
            four = i, j if j < slots else i, k if k < slots else i, m if m < slots else i
            _gather_four(
                four, pointer(picks, np.int64), bases, output[t.TARGET], output[t.ROW_BYTES], member, 1 << bits
            )
            i += 4 * teams * cuda.gridDim.x
        o += cuda.gridDim.y


@_kernel
def _gather_spans(outputs: int, count: int, slots: int) -> None:
    for o in range(cuda.blockIdx.y, count, cuda.gridDim.y):
        output = table_row(outputs, o, t.LIST_FIELDS)
        spans, size = output[t.SPANS], output[t.ITEM_BYTES]
        bits = _team_bits(table_row(spans, slots, t.SPAN_FIELDS)[t.SPAN_START] // slots)
        member, i = cuda.grid(1) & ((1 << bits) - 1), cuda.grid(1) >> bits
        while i < slots:
            span = table_row(spans, i, t.SPAN_FIELDS)
            values_at, padding_at, spare = span_room(span, output[t.PAD_LEFT])
            target, nbytes = output[t.SPANS_TARGET] + values_at * size, span[t.SPAN_LENGTH] * size
            _copy(target | span[t.SPAN_SOURCE] | nbytes, target, span[t.SPAN_SOURCE], nbytes, member, 1 << bits)
            pad(output, padding_at, spare, member, 1 << bits)
            i += cuda.gridsize(1) >> bits


@_kernel
def _widen_spans(spans: int, count: int, target: int) -> None:
    bits = _team_bits(table_row(spans, count, t.SPAN_FIELDS)[t.SPAN_START] // count)
    i = cuda.grid(1) >> bits
    while i < count:
        widen_span(table_row(spans, i, t.SPAN_FIELDS), target, cuda.grid(1) & ((1 << bits) - 1), 1 << bits)
        i += cuda.gridsize(1) >> bits


@_kernel
def _mark(marks: int, count: int, target: int, counts_up: int) -> None:
    bits = _team_bits(table_row(marks, count, t.MARK_FIELDS)[t.MARK_START] // count)
    i = cuda.grid(1) >> bits
    while i < count:
        mark_part(table_row(marks, i, t.MARK_FIELDS), target, counts_up, cuda.grid(1) & ((1 << bits) - 1), 1 << bits)
        i += cuda.gridsize(1) >> bits


class Kernels:
    """The functions of `cpu`, launched on the stream with the given handle. None of them waits.

    Making one also points numba at `device` on the calling thread.
    """

    def __init__(self, device: int, stream: int) -> None:
        cuda.select_device(device)
        self._stream = cuda.external_stream(stream)

    def _launch(self, kernel: Any, threads: int, layers: tuple[int, int], *args: Any) -> None:
        """A grid of up to `threads` threads in each of the `layers`. Kernels stride over whatever it leaves out."""
        y, z = (min(count, MAX_BLOCKS) for count in layers)
        if threads and y and z:
            x = min(max(-(-threads // THREADS), -(-MIN_BLOCKS // (y * z))), -(-MAX_BLOCKS // (y * z)))
            with _launching:
                kernel[(x, y, z), THREADS, self._stream](*args)

    def pack_vectors(
        self, tasks: int, count: int, columns: int, most_columns: int, most_values: int, cast: t.Cast
    ) -> None:
        self._launch(_pack_vectors, most_values, (most_columns, count), tasks, count, columns, cast)

    def pack_scalars(
        self, tasks: int, count: int, columns: int, most_columns: int, most_values: int, cast: t.Cast
    ) -> None:
        threads, bands = -(-most_values // _TILE) * THREADS, -(-most_columns // _TILE)
        self._launch(_pack_scalars, threads, (bands, count), tasks, count, columns, cast)

    def unscale(self, columns: int, count: int, most_values: int) -> None:
        self._launch(_unscale, most_values, (count, 1), columns, count)

    def encode(self, tasks: int, count: int, most_values: int) -> None:
        self._launch(_encode, most_values, (count, 1), tasks, count)

    def index(self, picks: int, slots: int, *rest: int) -> None:
        self._launch(_index, slots, (1, 1), picks, slots, *rest)

    def number(self, picks: int, slots: int, *rest: int) -> None:
        self._launch(_number, slots, (1, 1), picks, slots, *rest)

    def gather_rows(self, picks: int, slots: int, outputs: int, count: int, *rest: int) -> None:
        self._launch(_gather_rows, slots * 8, (count, 1), picks, slots, outputs, count, *rest)

    def gather_spans(self, outputs: int, count: int, slots: int) -> None:
        self._launch(_gather_spans, slots * 32, (count, 1), outputs, count, slots)

    def widen_spans(self, spans: int, count: int, target: int) -> None:
        self._launch(_widen_spans, count * 32, (1, 1), spans, count, target)

    def mark(self, marks: int, count: int, *rest: int) -> None:
        self._launch(_mark, count * 32, (1, 1), marks, count, *rest)
