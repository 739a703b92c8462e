"""Runs each kernel on awkward input, and compares its result with that of NumPy, torch or plain Python.

`gpuload_kernels.tables` describes the tables of integers that the kernels take.
"""

import functools
import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import DTypeLike, NDArray

from gpuload.columns.casts import make_cast, storage_dtype, to_storage
from gpuload.columns.coders import coder_for
from gpuload.columns.keys import hash_keys
from gpuload.columns.specs import Category
from gpuload.device.base import Buffer, Device
from gpuload.selftest.verdict import expect
from gpuload_kernels import tables
from gpuload_kernels.order import bijection, feistel

_GUARD, _GUARD_BYTES = 0xA5, 32
ReadOutput = Callable[[], NDArray[Any]]


class CheckBuffers:
    """Holds a check's arrays on a device. Each output has guard bytes around it, to catch writes out of bounds."""

    def __init__(self, device: Device) -> None:
        self.device, self.kernels = device, device.kernels
        self.results: list[bytes] = []  # This has every output that has been read back.
        self._buffers: list[Buffer] = []
        self.expectations: list[tuple[ReadOutput, Any]] = []

    def put(self, values: Any, dtype: DTypeLike = np.int64) -> int:
        """Copy `values` to the device, and return their address."""
        self._buffers.append(self.device.upload(Buffer.of(np.array(values, dtype))))
        return self._buffers[-1].address

    def output(self, count: int, dtype: DTypeLike) -> tuple[int, ReadOutput]:
        """Allocate an output, and return its address and a function that reads it back."""
        guarded = np.full(count * np.dtype(dtype).itemsize + 2 * _GUARD_BYTES, _GUARD, np.uint8)
        address, buffer = self.put(guarded, np.uint8), self._buffers[-1]

        def read() -> NDArray[Any]:
            raw = self.device.download([buffer])[0].view(np.uint8)
            expect((np.append(raw[:_GUARD_BYTES], raw[-_GUARD_BYTES:]) == _GUARD).all(), "written out of bounds")
            self.results.append(raw.tobytes())
            return raw[_GUARD_BYTES:-_GUARD_BYTES].view(dtype)

        return address + _GUARD_BYTES, read

    def expect_output(self, expected: Any, dtype: DTypeLike = np.int64) -> int:
        """Allocate an output and return its address. At the end of the check, `run` compares it with `expected`."""
        address, read = self.output(np.size(expected), dtype)
        self.expectations.append((read, expected))
        return address

    def pack(self, kernel: str, tasks: list[Any], columns: list[Any], most_values: int, cast: tables.Cast) -> list[int]:
        """Run a pack kernel, and return the problem code that it reports for each task."""
        table, buffer = self.put([(*task, 0) for task in tasks]), self._buffers[-1]
        most_columns = max(task[tables.COUNT] for task in tasks)
        getattr(self.kernels, kernel)(table, len(tasks), self.put(columns), most_columns, most_values, cast)
        return list(self.device.download([buffer])[0].view(np.int64)[tables.PROBLEM :: tables.TASK_FIELDS])


def _expect_equal(actual: Any, expected: Any) -> None:
    wrong = np.flatnonzero(np.ravel(actual) != np.ravel(expected))
    expect(not len(wrong), f"{len(wrong)} of {np.size(actual)} values are wrong, from number {wrong[:1]} on")


def _check_index(memory: CheckBuffers) -> None:
    sizes, keys = (1, 300, 37), (5, 2**64 - 9, None)
    edges = [0, 1, 2, 3, 150, 301, 330, 338]  # These divide the windows into segments.
    first_rows = [4, 0, 9, 0, 0, 2, 0, 0]  # Some segments start within a block, as in a shard that is split.
    shift = 5
    runs = [(1, 100, 200), (0, 0, 1), (2, 5, 32), (1, 0, 100)]  # Each is (window, start, count).
    windows = [(*bijection(sizes[i], keys[i]), sum(sizes[:i])) for i in range(3)]
    expected, table = list[int](), []
    for number, start, count in runs:
        table.append((len(expected), start, number))
        size, *network, origin = windows[number]
        for x in range(start, start + count):
            # Apply the Feistel network until the result falls inside the window.
            while network[0] and (x := feistel(x, *network)) >= size:
                pass
            segment = max(s for s, edge in enumerate(edges) if edge <= origin + x)
            expected.append(segment << tables.ROW_BITS | origin + x - edges[segment] + first_rows[segment])
    picks = memory.expect_output(expected)
    guide = np.searchsorted(edges, range(0, 338, 1 << shift), "right") - 1
    addresses = map(memory.put, (windows, np.transpose([edges, first_rows]), guide))
    memory.kernels.index(
        picks, len(expected), memory.put([*table, (len(expected), 0, 0)]), len(runs), *addresses, shift
    )


def _check_number(memory: CheckBuffers) -> None:
    target = memory.expect_output([7, 10**11 + 7, 10**11, -1])
    firsts = memory.put([10**11, -memory.put([4, 8, 7])])
    memory.kernels.number(memory.put([1 << tables.ROW_BITS | 2, 7, 0, 1]), 4, 3, firsts, target)


def _check_gather_rows(memory: CheckBuffers, slots: int = 150) -> None:
    rng, widths = np.random.default_rng(0), (1, 2, 3, 4, 8, 12, 16, 52, 48, 1040)
    segments, rows = rng.choice(3, slots, p=[0.45, 0.45, 0.1]), rng.integers(0, 9, slots)
    blocks = [rng.integers(0, 256, (3, 9, width), np.uint8) for width in widths]
    # The last segment's address is odd, so a kernel that assumes alignment for wide loads fails.
    sources = [
        [memory.put(first, np.uint8), memory.put(second, np.uint8), memory.put([0, *last.flat], np.uint8) + 1]
        for first, second, last in blocks
    ]
    targets = [memory.expect_output(block[segments, rows], np.uint8) for block in blocks]
    picks, outputs = memory.put(segments << tables.ROW_BITS | rows), memory.put(list(zip(targets, widths, strict=True)))
    memory.kernels.gather_rows(picks, slots, outputs, len(widths), memory.put(sources), 3)


def _check_gather_spans(memory: CheckBuffers) -> None:
    shapes = [
        (0, 16, 0),
        (3, 0, 0),
        (5, 70, 41),
        (99, 1, 2),
        (8, 0, 5),
        (32, 64, 0),
    ]  # Each is (start, length, padding).
    outputs, values = [], np.arange(100)
    for size, pad_left in [(1, False), (2, True), (4, False), (8, True)]:
        base, spans, expected = memory.put(values, f"i{size}"), [], list[int]()
        for first, length, padding in shapes:
            spans.append((base + first * size, length, len(expected)))
            span = values[first : first + length].tolist()
            expected += [-9] * padding + span if pad_left else span + [-9] * padding
        target = memory.expect_output(expected, f"i{size}")
        outputs.append((memory.put([*spans, (0, 0, len(expected))]), target, size, -9, pad_left))
    memory.kernels.gather_spans(memory.put(outputs), len(outputs), len(shapes))


def _check_widen_spans(memory: CheckBuffers) -> None:
    values, firsts, lengths = np.arange(-50, 50) * 2**25, [99, 1, 7, 0], [1, 70, 3, 32]
    edges, base = np.cumsum([0, *lengths]), memory.put(values, np.int32)
    expected = np.concatenate([values[first:][:length] for first, length in zip(firsts, lengths, strict=True)])
    spans = memory.put(np.transpose([base + 4 * np.array([*firsts, 0]), [*lengths, 0], edges]))
    memory.kernels.widen_spans(spans, len(lengths), memory.expect_output(expected))


def _check_mark(memory: CheckBuffers) -> None:
    lengths, numbers = [1, 70, 3, 32, 1], [0, 1, 2, 0, 1]
    marks = memory.put(np.transpose([np.cumsum([0, *lengths]), [*numbers, 0]]))
    for counts_up, expected in enumerate([np.repeat(numbers, lengths), [i for n in lengths for i in range(n)]]):
        memory.kernels.mark(marks, len(lengths), memory.expect_output(expected), counts_up)


def _check_pack(
    memory: CheckBuffers, *, kernel: str, widths: list[int], rows: int, source: str, target: str, gap: int, mask: bool
) -> None:
    """Pack columns of these widths, and check that `gap` positions after the second column stay untouched.

    Every other column has nulls, and the validity bitmaps start in the middle of a byte. Some have their own fill.
    """
    rng, dtype = np.random.default_rng(rows), storage_dtype(target)
    row_width, position = sum(widths) + gap, 0
    columns = [(0,) * tables.COLUMN_FIELDS]  # The tasks start at column 1, after this unused one.
    expected = np.full((rows, row_width * dtype.itemsize), _GUARD, np.uint8).view(dtype)
    expected_mask = np.full((rows, row_width), _GUARD, np.uint8)
    for number, width in enumerate(widths):
        has_nulls, first_bit = number % 2 == 1, number + 3
        values = rng.integers(0, 100, (rows, width))
        valid = rng.random((rows, width)) > (0.3 if has_nulls else 0)
        present = rng.random(rows) > (0.3 if width > 1 and number == 1 else 0)  # The other rows are null lists.
        starts = 0 if present.all() else memory.put(np.where(present, (np.cumsum(present) - 1) * width, -1))
        bitmap = np.packbits(np.append(np.zeros(first_bit, bool), valid[present]), bitorder="little")
        # Nulls hide junk values, which the kernel must neither copy nor report as too large.
        stored = np.where(valid, values, 100 if storage_dtype(source).itemsize == 1 else 30_000)[present]
        own_fill = memory.put([8], dtype) if number % 4 == 1 else 0
        validity = memory.put(bitmap, np.uint8) if has_nulls else 0
        columns.append((memory.put(stored, source), validity, first_bit, starts, width, position, own_fill))
        valid = valid & present[:, None]
        expected[:, position : position + width] = np.where(valid, values, 8 if own_fill else 7)
        expected_mask[:, position : position + width] = valid if mask else _GUARD
        position += width + (gap if number == 1 else 0)
    tasks = []
    for start, stop in (0, rows // 3), (rows // 3, rows):  # One cuDF call may fill two blocks like this.
        out = memory.expect_output(expected[start:stop], dtype)
        mask_out = memory.expect_output(expected_mask[start:stop], np.uint8)
        tasks.append((1, len(widths), start, stop - start, out, mask_out if mask else 0, row_width))
    cast = make_cast(source, target, to_storage(7, target))
    _expect_equal(memory.pack(kernel, tasks, columns, most_values=rows * max(widths), cast=cast), tables.NO_PROBLEM)


def _check_convert(
    source: str, target: str, fitting: Sequence[Any], misfits: Sequence[Any], memory: CheckBuffers
) -> None:
    """Check that `fitting` values convert as in torch, and that `misfits` are reported. Each value is its own task."""
    values, size = np.array([*fitting, *misfits], storage_dtype(source)), storage_dtype(target).itemsize
    out, read = memory.output(len(fitting), storage_dtype(target))
    scratch = memory.put(np.zeros(len(values)))
    tasks = [(0, 1, i, 1, (out if i < len(fitting) else scratch) + i * size, 0, 1) for i in range(len(values))]
    column = (memory.put(values, values.dtype), 0, 0, 0, 1, 0, 0)
    problems = memory.pack("pack_vectors", tasks, [column], most_values=1, cast=make_cast(source, target, None))
    _expect_equal(
        problems, [tables.NO_PROBLEM] * len(fitting) + [tables.DOES_NOT_FIT << tables.PROBLEM_BITS] * len(misfits)
    )
    actual = torch.from_numpy(read().copy()).view(getattr(torch, target))
    expected = torch.from_numpy(values[: len(fitting)]).to(actual.dtype)
    # As text, a NaN equals a NaN, and -0.0 differs from 0.0.
    _expect_equal(list(map(repr, actual.tolist())), list(map(repr, expected.tolist())))


def _check_unscale(memory: CheckBuffers) -> None:
    rng, rows = np.random.default_rng(0), []
    for size, digits, scale in [(4, 9, 2), (8, 18, 0), (8, 18, 4), (16, 38, 0), (16, 38, 18), (16, 38, 38)]:
        # The values include those half-way between two floats, and their neighbours.
        ties = [(2**53 + odd) * 10**scale + step for odd in (1, 3) for step in (-1, 0, 1)]
        drawn = [int.from_bytes(rng.bytes(16)) % 10**length for length in range(1, digits, 3)]
        values = [sign * v for v in (0, 1, 57, 10**digits - 1, *ties, *drawn) if v < 10**digits for sign in (1, -1)]
        raw = np.frombuffer(b"".join(v.to_bytes(size, "little", signed=True) for v in values), np.uint8)
        target = memory.expect_output([float(Fraction(v, 10**scale)) for v in values], np.float64)
        rows.append((memory.put(raw, np.uint8), target, len(values), size, scale))
    memory.kernels.unscale(memory.put(rows), len(rows), max(row[tables.LENGTH] for row in rows))


def _check_encode(memory: CheckBuffers) -> None:
    """Check hashing and vocabulary lookup, with lengths on both sides of each step of XXH64."""
    texts = [b"", b"a", b"abc", *(bytes(range(n)) for n in (4, 7, 8, 13, 31, 32, 77))]
    published_hashes = [0xEF46DB3751D8E999, 0xD24EC4F1A98C6E5B, 0x44BC2CF5AD770999]  # These are of the first three.
    edges = np.cumsum([0, *map(len, texts)])
    words = memory.put(list(b"?" + b"".join(texts)), np.uint8) + 1
    strings = (words, 0, 0, memory.put(edges, np.int32), 4, edges[-1], len(texts))
    coder = coder_for(Category("", {text: 5 * i for i, text in enumerate(texts[:-1])}), "", pa.binary())
    lookup = (0, coder.buckets, *(memory.put(part, part.dtype) for part in coder.vocabulary or ()))
    numbers = [(memory.put([-2, 100], f"i{n}"), 0, 0, 0, n, 0, 2) for n in (1, 2, 4, 8)]
    numbers.append((memory.put([7, 100], np.uint8), memory.put([0b100], np.uint8), 1, 0, -1, 0, 2))
    tasks = [(strings, (0,) * 7), (strings, (*lookup, 1)), (strings, (*lookup, -1))]
    tasks += [(keys, (3, 1000, 0, 0, 0, 0, 0)) for keys in numbers]
    targets, reads = zip(*(memory.output(keys[-1], np.int64) for keys, _ in tasks), strict=True)
    table = memory.put([(*keys, target, *encoding, 0) for (keys, encoding), target in zip(tasks, targets, strict=True)])
    table_buffer = Buffer(table, 8 * tables.ENCODE_FIELDS * len(tasks), None)
    memory.kernels.encode(table, len(tasks), len(texts))
    hashed, lenient, strict, *bucketed, masked = (read() for read in reads)
    _expect_equal(hashed[:3].view(np.uint64), np.array(published_hashes, np.uint64))
    _expect_equal([lenient, strict], [[*range(0, 45, 5), unknown] for unknown in (1, -1)])
    _expect_equal([*bucketed, masked], [*[bucketed[-1]] * 4, [0, bucketed[-1][1]]])
    refused = memory.device.download([table_buffer])[0].view(np.int64)[tables.REFUSED :: tables.ENCODE_FIELDS]
    _expect_equal(refused, [0, 0, len(texts), 0, 0, 0, 0, 0])


def _check_cross(memory: CheckBuffers, count: int = 43) -> None:
    """Cross a column with one whose hashes are repeated, as a scalar's are beside a list. Both have nulls."""
    rng, seed, buckets = np.random.default_rng(0), -5, 10**15 + 7
    hashes, valid = rng.integers(-(2**63), 2**63, (2, count)), rng.random((2, count)) > 0.2
    indices, expected = rng.integers(0, count, count), []
    for words in zip(hashes[0], hashes[1, indices], strict=True):
        state = seed
        for word in words:
            state = int(hash_keys(pa.array([word]), state)[0])
        expected.append(state % buckets)
    bitmaps = [memory.put(np.packbits([0, 0, 0, *flags], bitorder="little"), np.uint8) for flags in valid]
    inputs = [(0,) * tables.HASH_FIELDS, (memory.put(hashes[0]), bitmaps[0], 3, 0)]
    inputs.append((memory.put(hashes[1]), bitmaps[1], 3, memory.put(indices)))
    both_valid = np.packbits([*(valid[0] & valid[1, indices]), *[True] * (-count % 8)], bitorder="little")
    validities = memory.expect_output(both_valid, np.uint8), 0
    tasks = [(1, 2, count, seed, buckets, memory.expect_output(expected), validity) for validity in validities]
    memory.kernels.cross(memory.put(tasks), len(tasks), memory.put(inputs), count)


_SPECIAL_FLOATS = [
    0.0,
    -0.0,
    math.inf,
    -math.inf,
    math.nan,
    1 / 3,
    -1e-7,
    6e-5,
    2.0**-25,
    1.5 * 2.0**-24,
    1e-40,
    2049,
    257,
    259,
]
# One of these NaNs has a sign, and the other has a payload.
_NANS = list(np.array([0xFFF8 << 48, 0x7FFC << 48 | 1], np.uint64).view(np.float64))
_CONVERSIONS: list[Any] = [  # Each has a source, a target, values that fit, and values that do not.
    ("int64", "int32", [2**31 - 1, -(2**31), 0], [2**31, -(2**31) - 1, 2**53 + 1]),
    ("int64", "uint8", [0, 255], [-1, 256]),
    ("uint64", "int64", [2**63 - 1], [2**63, 2**64 - 1]),
    ("int64", "float32", [2**63 - 1, -3, 2**24 + 1], []),
    ("int64", "float16", [65519, -2049], [65520, -(2**40)]),
    ("int64", "bool", [0, 256, -1], []),
    ("float64", "int64", [-(2.0**63), 3.0, 2.0**62], [2.0**63, 0.5, math.nan, math.inf]),
    ("float32", "int32", [2.0**31 - 128], [2.0**31]),
    ("float64", "float32", [*_SPECIAL_FLOATS, *_NANS, 3e38], [1e300, -3.5e38]),
    ("float32", "float64", [*_SPECIAL_FLOATS, *_NANS], []),
    ("float32", "float16", [*_SPECIAL_FLOATS, 65519], [65520, -1e30]),
    ("float32", "bfloat16", [*_SPECIAL_FLOATS, 3e38], [3.4e38]),
]
_PACK_CASES: list[Any] = [  # Each is (kernel, widths, rows, source, target, gap, mask).
    ("pack_scalars", [1] * 13, 275, "float32", "float32", 0, False),
    ("pack_scalars", [1] * 35, 41, "float64", "float32", 0, True),
    ("pack_scalars", [1] * 17, 33, "int64", "int64", 2, False),
    ("pack_scalars", [1] * 9, 24, "int64", "uint8", 0, False),
    ("pack_scalars", [1] * 9, 17, "int32", "float32", 0, False),  # The sizes are equal, but not the bits.
    ("pack_scalars", [1] * 8, 16, "int16", "int16", 0, False),
    ("pack_scalars", [1] * 3, 1, "int64", "int32", 1, True),
    ("pack_vectors", [3, 40, 1, 5], 19, "float64", "float32", 2, True),
    ("pack_vectors", [7], 50, "int64", "int64", 0, False),
    ("pack_vectors", [5], 49, "int8", "int8", 0, False),  # This is a wide copy with a remainder.
]
CASES: dict[str, Callable[[CheckBuffers], None]] = {
    "index": _check_index,
    "number": _check_number,
    "gather_rows": _check_gather_rows,
    "gather_spans": _check_gather_spans,
    "widen_spans": _check_widen_spans,
    "mark": _check_mark,
    "unscale": _check_unscale,
    "encode": _check_encode,
    "cross": _check_cross,
    **{
        f"{kernel} {source} to {target}": functools.partial(
            _check_pack, kernel=kernel, widths=widths, rows=rows, source=source, target=target, gap=gap, mask=mask
        )
        for kernel, widths, rows, source, target, gap, mask in _PACK_CASES
    },
    **{f"convert {case[0]} to {case[1]}": functools.partial(_check_convert, *case) for case in _CONVERSIONS},
}


def run(case: str, device: Device) -> list[bytes]:
    """Run one of `CASES`, and return all that its kernel wrote.

    Call this on a thread that may be attached to `device`.
    """
    device.attach()
    CASES[case](memory := CheckBuffers(device))
    for read, expected in memory.expectations:
        _expect_equal(read(), expected)
    return memory.results
