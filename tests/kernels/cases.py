"""Calls of each kernel on awkward input. Each takes a device, and checks the result against NumPy or torch."""

import functools
import math

import numpy as np
import torch

from gpuload.columns.casts import make_cast, storage, stored
from gpuload.device.base import Buffer
from gpuload_kernels import tables as t
from gpuload_kernels.order import bijection
from tests.plan import reference


class Memory:
    """Arrays on a device, kept alive, with guard bytes around each output."""

    def __init__(self, device):
        self.device, self.held = device, []

    def put(self, values, dtype=np.int64):
        self.held.append(self.device.upload(Buffer.of(np.array(values, dtype))))
        return self.held[-1].address

    def output(self, count, dtype):
        nbytes = count * np.dtype(dtype).itemsize
        address, buffer = self.put(np.full(nbytes + 64, 0xA5), np.uint8), self.held[-1]

        def read():
            found = self.device.download(buffer, np.uint8)
            assert (found[:32] == 0xA5).all() and (found[32 + nbytes :] == 0xA5).all(), "written out of bounds"  # noqa: PT018
            return found[32 : 32 + nbytes].view(dtype)

        return address + 32, read


def index(device, sizes=(1, 300, 37)):
    memory, keys = Memory(device), [5, 2**64 - 9, None]
    edges = [0, 1, 2, 3, 150, 301, 330, 338]  # segments; the first rows are not 0, as in a split shard
    first_rows, shift = [4, 0, 9, 0, 0, 2, 0], 5
    runs = [(1, 100, 200), (0, 0, 1), (2, 5, 32), (1, 0, 100)]
    starts, slots = np.cumsum([0, *sizes]), np.cumsum([0] + [run[2] for run in runs])
    expected = []
    for window, start, count in runs:
        for i in range(start, start + count):
            x = starts[window] + (i if keys[window] is None else reference.permute(i, sizes[window], keys[window]))
            segment = max(s for s, edge in enumerate(edges) if edge <= x)
            expected.append(segment << t.ROW_BITS | int(x) - edges[segment] + first_rows[segment])
    picks, read = memory.output(len(expected), np.int64)
    device.kernels.index(
        picks,
        len(expected),
        memory.put([(slot, start, window) for slot, (window, start, _) in zip(slots, [*runs, (0, 0, 0)], strict=True)]),
        len(runs),
        memory.put([(*bijection(size, key), start) for size, key, start in zip(sizes, keys, starts, strict=False)]),
        memory.put(list(zip(edges, [*first_rows, 0], strict=True))),
        memory.put(np.searchsorted(edges, np.arange(0, 338, 1 << shift), "right") - 1),
        shift,
    )
    assert read().tolist() == expected


def number(device):
    memory = Memory(device)
    target, read = memory.output(4, np.int64)
    firsts = memory.put([10**11, -memory.put([4, 8, 7])])
    device.kernels.number(memory.put([1 << t.ROW_BITS | 2, 7, 0, 1]), 4, 3, firsts, target)
    assert read().tolist() == [7, 10**11 + 7, 10**11, -1]


def gather_rows(device, widths=(1, 2, 3, 4, 8, 12, 16, 52, 48, 1040)):
    memory, rng = Memory(device), np.random.default_rng(0)
    segments, rows = rng.integers(0, 3, 70), rng.integers(0, 9, 70)
    blocks = [rng.integers(0, 256, (3, 9, width), np.uint8) for width in widths]
    # The last segment starts one byte in, which no wide access may assume away.
    sources = [[memory.put([0] * (s == 2) + list(b[s].flat), np.uint8) + (s == 2) for s in range(3)] for b in blocks]
    targets, reads = zip(*(memory.output(70 * width, np.uint8) for width in widths), strict=True)
    outputs = memory.put(list(zip(targets, widths, strict=True)))
    device.kernels.gather_rows(
        memory.put(segments << t.ROW_BITS | rows), 70, outputs, len(widths), memory.put(sources), 3
    )
    for block, read in zip(blocks, reads, strict=True):
        assert np.array_equal(read(), block[segments, rows].ravel())


def gather_spans(device, dtype, left):
    memory, values = Memory(device), np.arange(200).astype(dtype)
    base, spans, expected = memory.put(values, dtype), [], []
    for first, length, spare in [(0, 16, 0), (3, 0, 0), (5, 70, 41), (199, 1, 2), (8, 0, 5), (32, 64, 0)]:
        spans.append((base + first * values.itemsize, length, len(expected)))
        own = values[first : first + length].tolist()
        expected += [9] * spare + own if left else own + [9] * spare
    target, read = memory.output(len(expected), dtype)
    device.kernels.gather_spans(memory.put([*spans, (0, 0, len(expected))]), len(spans), target, dtype(9), left)
    assert read().tolist() == expected


def pack(device, kernel, widths, rows, source, target, gap, mask):
    """Columns with nulls in every other one, sliced bitmaps, and `gap` untouched places after the second."""
    memory, rng = Memory(device), np.random.default_rng(rows)
    row_width, table, place = sum(widths) + gap, [], 0
    expected = np.full((rows, row_width * storage(target).itemsize), 0xA5, np.uint8).view(storage(target))
    expected_mask = np.full((rows, row_width), 0xA5, np.uint8)
    for c, width in enumerate(widths):
        values, valid = rng.integers(0, 100, (rows, width)), rng.random((rows, width)) > 0.3 * (c % 2)
        present = rng.random(rows) > (0.3 if width > 1 and c == 1 else 0)
        starts = 0 if present.all() else memory.put(np.where(present, (np.cumsum(present) - 1) * width, -1))
        bitmap = np.packbits(np.append(np.zeros(c + 3, bool), valid[present]), bitorder="little")
        junk = np.where(valid, values, 100 if storage(source).itemsize == 1 else 30_000)[present]
        table.append((memory.put(junk, source), memory.put(bitmap, np.uint8) * (c % 2), c + 3, starts, width, place))
        expected_mask[:, place : place + width] = valid = valid & present[:, None]
        expected[:, place : place + width] = np.where(valid, values, 7)
        place += width + gap * (c == 1)
    out, read = memory.output(expected.size, storage(target))
    flags, read_mask = memory.output(expected.size, np.uint8)
    cast = make_cast(source, target, stored(7, target))
    problems, buffer = memory.put([0] * len(widths)), memory.held[-1]
    getattr(device.kernels, kernel)(memory.put(table), len(widths), rows, out, flags * mask, row_width, problems, cast)
    assert np.array_equal(read().view(np.uint8), expected.ravel().view(np.uint8))
    assert np.array_equal(read_mask(), expected_mask.ravel()) == mask
    assert not device.download(buffer, np.int64).any()


def convert(device, source, target, fitting, misfits):
    """Each value is a column of its own, so that each has its own verdict."""
    memory, values = Memory(device), np.array([*fitting, *misfits], storage(source))
    base, count = memory.put(values, values.dtype), len(values)
    table = memory.put([(base + i * values.itemsize, 0, 0, 0, 1, i) for i in range(count)])
    out, read = memory.output(count, storage(target))
    problems, buffer = memory.put([0] * count), memory.held[-1]
    device.kernels.pack_vectors(table, count, 1, out, 0, count, problems, make_cast(source, target, None))
    assert device.download(buffer, np.int64).tolist() == [t.FINE] * len(fitting) + [t.MISFIT] * len(misfits)
    found = torch.from_numpy(read()[: len(fitting)].copy()).view(getattr(torch, target))
    assert repr(found.tolist()) == repr(torch.from_numpy(values[: len(fitting)]).to(found.dtype).tolist())


_ODD = [0.0, -0.0, math.inf, -math.inf, math.nan, 1 / 3, -1e-7, 6e-5, 2.0**-25, 1.5 * 2.0**-24, 1e-40, 2049, 257, 259]
CONVERSIONS = [
    ("int64", "int32", [2**31 - 1, -(2**31), 0], [2**31, -(2**31) - 1, 2**53 + 1]),
    ("int64", "uint8", [0, 255], [-1, 256]),
    ("uint64", "int64", [2**63 - 1], [2**63, 2**64 - 1]),
    ("int64", "float32", [2**63 - 1, -3, 2**24 + 1], []),
    ("int64", "float16", [65519, -2049], [65520, -(2**40)]),
    ("int64", "bool", [0, 256, -1], []),
    ("float64", "int64", [-(2.0**63), 3.0, 2.0**62], [2.0**63, 0.5, math.nan, math.inf]),
    ("float32", "int32", [2.0**31 - 128], [2.0**31]),
    ("float64", "float32", [*_ODD, 3e38], [1e300, -3.5e38]),
    ("float32", "float16", [*_ODD, 65519], [65520, -1e30]),
    ("float32", "bfloat16", [*_ODD, 3e38], [3.4e38]),
]
_PACKS = [
    ("pack_scalars", [1] * 13, 275, "float32", "float32", 0, False),
    ("pack_scalars", [1] * 35, 41, "float64", "float32", 0, True),
    ("pack_scalars", [1] * 17, 33, "int64", "int64", 2, False),
    ("pack_scalars", [1] * 9, 24, "int64", "uint8", 0, False),
    ("pack_scalars", [1] * 9, 17, "int32", "float32", 0, False),  # one width, but not the same bits
    ("pack_scalars", [1] * 8, 16, "int16", "int16", 0, False),
    ("pack_scalars", [1] * 3, 1, "int64", "int32", 1, True),
    ("pack_vectors", [3, 40, 1, 5], 19, "float64", "float32", 2, True),
    ("pack_vectors", [7], 50, "int64", "int64", 0, False),
]
CASES = {
    "index": index,
    "number": number,
    "gather_rows": gather_rows,
    **{
        f"gather_spans-{dtype.__name__}": functools.partial(gather_spans, dtype=dtype, left=left)
        for dtype, left in [(np.uint8, False), (np.uint16, True), (np.uint32, False), (np.uint64, True)]
    },
    **{f"{a[0]}-{a[3]}-{a[4]}": lambda device, a=a: pack(device, *a) for a in _PACKS},
    **{f"convert-{a[0]}-{a[1]}": lambda device, a=a: convert(device, *a) for a in CONVERSIONS},
}
