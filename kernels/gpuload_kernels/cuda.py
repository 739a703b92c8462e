"""The GPU's loops. They stride over the grid, with neighbouring threads on neighbouring bytes.

`cpu` documents what each kernel does. A team is a group of threads that share one row, and a member is one of them.
Loops that run once for each row use `while`, because a `range` with a step costs a 64-bit division.
"""

import threading
from typing import Any

import numpy as np

if not hasattr(np, "row_stack"):  # numba-cuda 0.30 refers to this function, which NumPy 2.5 removed.
    np.row_stack = np.vstack  # type: ignore[attr-defined,assignment]

from numba import cuda

from gpuload_kernels import tables as t
from gpuload_kernels.cells import problem_code, read_cell, row_start
from gpuload_kernels.decimals import nearest_float, power_of_ten
from gpuload_kernels.hashing import crossed_id, crossed_validity, encode_key
from gpuload_kernels.jit import cached, shared
from gpuload_kernels.memory import SIXTEEN_BYTES, load, pointer, size_of, store, table_row
from gpuload_kernels.order import feistel, pick, row_address, sample_number
from gpuload_kernels.spans import mark_part, span_layout, widen_span, write_padding

THREADS = 256  # per block; a multiple of every team's size
MIN_BLOCKS = 128  # per launch; numba warns about smaller grids, and idle blocks cost almost nothing
MAX_BLOCKS = 16384  # many times what the largest GPUs hold at once
_TILE = 32
_TILE_PITCH = _TILE + 1  # so that a column of the tile lies in 32 different banks
# numba-cuda hands a cached kernel to the driver at its first launch, and fails if two threads do so at once.
_launch_lock = threading.Lock()


def _kernel(function: Any) -> Any:
    return cached(cuda.jit, function)


@shared
def _team_bits(units: int) -> int:
    """Return log2 of the team size for a row of `units` accesses: one thread for each, up to a warp."""
    bits = 0
    while bits < 5 and (1 << bits) < units:
        bits += 1
    return bits


@shared
def _copy_as(unit: Any, target: int, source: int, nbytes: int, member: int, team_size: int) -> None:
    """Do one member's share of a copy, in accesses of the size of `unit`."""
    offset = member * size_of(unit)
    while offset < nbytes:
        store(target + offset, load(source + offset, unit))
        offset += team_size * size_of(unit)


@shared
def _copy_four_as(unit: Any, targets: Any, sources: Any, nbytes: int, member: int, team_size: int) -> None:
    """Like `_copy_as` for four rows. All loads come before the stores, because latency limits random reads."""
    offset = member * size_of(unit)
    while offset < nbytes:
        a, b = load(sources[0] + offset, unit), load(sources[1] + offset, unit)
        c, d = load(sources[2] + offset, unit), load(sources[3] + offset, unit)
        store(targets[0] + offset, a)
        store(targets[1] + offset, b)
        store(targets[2] + offset, c)
        store(targets[3] + offset, d)
        offset += team_size * size_of(unit)


def _with_widest_access(copy_as: Any) -> Any:
    """Wrap `copy_as` so that it uses the widest access that divides `alignment`, the OR of the addresses and size."""

    def copy(alignment: int, target: Any, source: Any, nbytes: int, member: int, team_size: int) -> None:
        if alignment & 15 == 0:
            copy_as(SIXTEEN_BYTES, target, source, nbytes, member, team_size)
        elif alignment & 7 == 0:
            copy_as(np.uint64(0), target, source, nbytes, member, team_size)
        elif alignment & 3 == 0:
            copy_as(np.uint32(0), target, source, nbytes, member, team_size)
        elif alignment & 1 == 0:
            copy_as(np.uint16(0), target, source, nbytes, member, team_size)
        else:
            copy_as(np.uint8(0), target, source, nbytes, member, team_size)

    copy.__qualname__ += copy_as.__name__  # numba names compiled code after this.
    return shared(copy)


_copy, _copy_four = _with_widest_access(_copy_as), _with_widest_access(_copy_four_as)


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
            value, valid, problem = read_cell(column, start, i, cast)
            pointer(target, type(cast.fill))[first + i] = value
            if mask:
                pointer(mask, np.uint8)[first + i] = valid
            if problem:
                task[t.PROBLEM] = problem_code(problem, c)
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
            first_column, width = task[t.COLUMN] + left, min(_TILE, task[t.COUNT] - left)
            place = table_row(columns, first_column + min(lane, width - 1), t.COLUMN_FIELDS)[t.PLACE]
            top = cuda.blockIdx.x * _TILE
            while top < rows:
                c = warp
                while c < width and top + lane < rows:
                    column = table_row(columns, first_column + c, t.COLUMN_FIELDS)
                    tile[c, lane], flags[c, lane], problem = read_cell(column, task[t.FIRST] + top, lane, cast)
                    if problem:
                        task[t.PROBLEM] = problem_code(problem, left + c)
                    c += warps
                cuda.syncthreads()
                row = warp
                while lane < width and row < min(_TILE, rows - top):
                    offset = (top + row) * task[t.ROW_WIDTH] + place
                    pointer(target, type(cast.fill))[offset] = tile[lane, row]
                    if mask:
                        pointer(mask, np.uint8)[offset] = flags[lane, row]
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
            pointer(task[t.IDS], np.int64)[i] = key_id = encode_key(task, i)
            if key_id < 0 and task[t.SLOTS]:
                task[t.REFUSED] = i + 1


@_kernel
def _cross(tasks: int, count: int, inputs: int) -> None:
    for k in range(cuda.blockIdx.y, count, cuda.gridDim.y):
        task = table_row(tasks, k, t.CROSS_FIELDS)
        for i in range(cuda.grid(1), task[t.CROSS_COUNT], cuda.gridsize(1)):
            pointer(task[t.CROSS_IDS], np.int64)[i] = crossed_id(task, inputs, i)
            if task[t.CROSS_VALIDITY] and i & 7 == 0:  # One thread writes each byte, so that none of them race.
                pointer(task[t.CROSS_VALIDITY], np.uint8)[i >> 3] = crossed_validity(task, inputs, i)


@shared
def _run_of(slot: int, runs: int, count: int) -> Any:
    """Find the row of `runs` that fills `slot`, by binary search."""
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
def _gather_four(slots: Any, picked: Any, bases: Any, target: int, row_bytes: int, member: int, team_size: int) -> None:
    a, b = row_address(picked[slots[0]], bases, row_bytes), row_address(picked[slots[1]], bases, row_bytes)
    c, d = row_address(picked[slots[2]], bases, row_bytes), row_address(picked[slots[3]], bases, row_bytes)
    first, second = target + slots[0] * row_bytes, target + slots[1] * row_bytes
    third, fourth = target + slots[2] * row_bytes, target + slots[3] * row_bytes
    alignment = target | row_bytes | a | b | c | d
    _copy_four(alignment, (first, second, third, fourth), (a, b, c, d), row_bytes, member, team_size)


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
        while i < slots:  # A team takes four rows. Past the end of the chunk it repeats its first row.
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
            values_at, padding_at, padding_count = span_layout(span, output[t.PAD_LEFT])
            target, nbytes = output[t.SPANS_TARGET] + values_at * size, span[t.SPAN_LENGTH] * size
            _copy(target | span[t.SPAN_SOURCE] | nbytes, target, span[t.SPAN_SOURCE], nbytes, member, 1 << bits)
            write_padding(output, padding_at, padding_count, member, 1 << bits)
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
    """Launches the functions of `cpu` on the stream with the given handle. None of them waits.

    Creating an instance also selects `device` for numba on the calling thread.
    """

    def __init__(self, device: int, stream: int) -> None:
        cuda.select_device(device)
        self._stream = cuda.external_stream(stream)

    def _launch(self, kernel: Any, threads: int, layers: tuple[int, int], *args: Any) -> None:
        """Launch up to `threads` threads for each (y, z) in `layers`. Kernels stride over what the grid leaves out."""
        y, z = (min(count, MAX_BLOCKS) for count in layers)
        if threads and y and z:
            x = min(max(-(-threads // THREADS), -(-MIN_BLOCKS // (y * z))), -(-MAX_BLOCKS // (y * z)))
            with _launch_lock:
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

    def cross(self, tasks: int, count: int, inputs: int, most_values: int) -> None:
        self._launch(_cross, most_values, (count, 1), tasks, count, inputs)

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
