"""The GPU's loops: grid-stride, with neighbouring threads on neighbouring bytes.

`cpu` states what each does. Loops that run once a row use `while`, since a `range` with a step costs a 64-bit
division.
"""

from typing import Any

import numpy as np

if not hasattr(np, "row_stack"):  # numba-cuda 0.30 names this, which NumPy 2.5 removed
    np.row_stack = np.vstack  # type: ignore[attr-defined,assignment]

from numba import cuda

from gpuload_kernels import tables as t
from gpuload_kernels.cells import cell, row_start
from gpuload_kernels.jit import cached, shared
from gpuload_kernels.memory import copy_16_bytes, pointer, size_of, table_row
from gpuload_kernels.order import feistel, locate, pick, sample_number, span_room

THREADS = 256  # a block; a multiple of every team
MIN_BLOCKS = 128  # numba warns about smaller grids, and idle blocks cost next to nothing
MAX_BLOCKS = 4096  # several times what the largest GPUs hold at once
_TILE = 32
_TILE_PITCH = _TILE + 1  # so that a column of the tile lies in 32 different banks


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
def _copy_as(element: Any, target: int, source: int, count: int, member: int, team: int) -> None:
    out, values = pointer(target, element), pointer(source, element)
    while member < count:
        out[member] = values[member]
        member += team


@shared
def _team_copy(target: int, source: int, nbytes: int, member: int, team: int) -> None:
    """One thread's share of a copy, in the widest accesses that the addresses and the size allow."""
    ragged = target | source | nbytes
    if ragged & 15 == 0:
        while member * 16 < nbytes:
            copy_16_bytes(target + member * 16, source + member * 16)
            member += team
    elif ragged & 7 == 0:
        _copy_as(np.uint64, target, source, nbytes >> 3, member, team)
    elif ragged & 3 == 0:
        _copy_as(np.uint32, target, source, nbytes >> 2, member, team)
    elif ragged & 1 == 0:
        _copy_as(np.uint16, target, source, nbytes >> 1, member, team)
    else:
        _copy_as(np.uint8, target, source, nbytes, member, team)


@_kernel
def _pack_vectors(
    columns: int, count: int, rows: int, target: int, mask: int, row_width: int, problems: int, cast: t.Cast
) -> None:
    thread, threads = cuda.grid(1), cuda.gridsize(1)
    for c in range(cuda.blockIdx.y, count, cuda.gridDim.y):
        column = table_row(columns, c, t.COLUMN_FIELDS)
        bits = _team_bits(column[t.WIDTH])
        for row in range(thread >> bits, rows, threads >> bits):
            start, first = row_start(column, row), row * row_width + column[t.PLACE]
            i = thread & ((1 << bits) - 1)
            while i < column[t.WIDTH]:
                value, valid, wrong = cell(column, start, i, cast)
                pointer(target, type(cast.fill))[first + i] = value
                if mask:
                    pointer(mask, np.uint8)[first + i] = valid
                if wrong:
                    pointer(problems, np.int64)[c] = wrong
                i += 1 << bits


@_kernel
def _pack_scalars(
    columns: int, count: int, rows: int, target: int, mask: int, row_width: int, problems: int, cast: t.Cast
) -> None:
    # A warp reads down a column into the tile and writes along a row out of it, so both are coalesced.
    tile = cuda.shared.array((_TILE, _TILE_PITCH), type(cast.fill))
    flags = cuda.shared.array((_TILE, _TILE_PITCH), np.uint8)
    for left in range(cuda.blockIdx.y * _TILE, count, cuda.gridDim.y * _TILE):
        for top in range(cuda.blockIdx.x * _TILE, rows, cuda.gridDim.x * _TILE):
            for k in range(cuda.threadIdx.x, _TILE * _TILE, cuda.blockDim.x):
                c, row = k >> 5, k & 31
                if left + c < count and top + row < rows:
                    value, valid, wrong = cell(table_row(columns, left + c, t.COLUMN_FIELDS), top, row, cast)
                    tile[c, row], flags[c, row] = value, valid
                    if wrong:
                        pointer(problems, np.int64)[left + c] = wrong
            cuda.syncthreads()
            for k in range(cuda.threadIdx.x, _TILE * _TILE, cuda.blockDim.x):
                row, c = k >> 5, k & 31
                if left + c < count and top + row < rows:
                    at = (top + row) * row_width + table_row(columns, left + c, t.COLUMN_FIELDS)[t.PLACE]
                    pointer(target, type(cast.fill))[at] = tile[c, row]
                    if mask:
                        pointer(mask, np.uint8)[at] = flags[c, row]
            cuda.syncthreads()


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


@_kernel
def _gather_rows(picks: int, slots: int, outputs: int, count: int, sources: int, segments: int) -> None:
    thread, threads = cuda.grid(1), cuda.gridsize(1)
    picked = pointer(picks, np.int64)
    for o in range(cuda.blockIdx.y, count, cuda.gridDim.y):
        output, bases = table_row(outputs, o, t.OUTPUT_FIELDS), table_row(sources, o, segments)
        target, row_bytes = output[t.TARGET], output[t.ROW_BYTES]
        units, width = row_bytes, 1
        while width < 16 and units & 1 == 0:
            units, width = units >> 1, width << 1
        bits = _team_bits(units)
        for i in range(thread >> bits, slots, threads >> bits):
            source = locate(picked[i], bases, row_bytes)
            _team_copy(target + i * row_bytes, source, row_bytes, thread & ((1 << bits) - 1), 1 << bits)


@_kernel
def _gather_spans(spans: int, slots: int, target: int, padding: Any, pad_left: bool) -> None:
    thread, threads = cuda.grid(1), cuda.gridsize(1)
    size = size_of(padding)
    bits = _team_bits(table_row(spans, slots, t.SPAN_FIELDS)[t.SPAN_START] // slots)
    member, team = thread & ((1 << bits) - 1), 1 << bits
    for i in range(thread >> bits, slots, threads >> bits):
        span = table_row(spans, i, t.SPAN_FIELDS)
        values_at, padding_at, spare = span_room(span, pad_left)
        _team_copy(target + values_at * size, span[t.SPAN_SOURCE], span[t.SPAN_LENGTH] * size, member, team)
        j = member
        while j < spare:
            pointer(target, type(padding))[padding_at + j] = padding
            j += team


class Kernels:
    """The functions of `cpu`, launched on the stream with the given handle. None of them waits.

    Making one also points numba at `device` on the calling thread.
    """

    def __init__(self, device: int, stream: int) -> None:
        cuda.select_device(device)
        self._stream = cuda.external_stream(stream)

    def _launch(self, kernel: Any, threads: int, layers: int, *args: Any) -> None:
        if threads and layers:
            layers = min(layers, MAX_BLOCKS)
            blocks = min(max(-(-threads // THREADS), MIN_BLOCKS), MAX_BLOCKS)
            kernel[(blocks, layers), THREADS, self._stream](*args)

    def pack_vectors(self, columns: int, count: int, rows: int, target: int, mask: int, *rest: Any) -> None:
        threads = rows * min(rest[0], 32)
        self._launch(_pack_vectors, threads, count, columns, count, rows, target, mask, *rest)

    def pack_scalars(self, columns: int, count: int, rows: int, *rest: Any) -> None:
        self._launch(_pack_scalars, -(-rows // _TILE) * THREADS, -(-count // _TILE), columns, count, rows, *rest)

    def index(self, picks: int, slots: int, *rest: int) -> None:
        self._launch(_index, slots, 1, picks, slots, *rest)

    def number(self, picks: int, slots: int, *rest: int) -> None:
        self._launch(_number, slots, 1, picks, slots, *rest)

    def gather_rows(self, picks: int, slots: int, outputs: int, count: int, *rest: int) -> None:
        self._launch(_gather_rows, slots * max(1, 32 // count), count, picks, slots, outputs, count, *rest)

    def gather_spans(self, spans: int, slots: int, *rest: Any) -> None:
        self._launch(_gather_spans, slots * 32, 1, spans, slots, *rest)
