"""Mutates pages and footers, and holds the page decoder to pyarrow. Prints a count of the outcomes.

    NUMBA_BOUNDSCHECK=1 NUMBA_CACHE_DIR=$(mktemp -d) python -m tests.decode.fuzz 1000000 [FIRST_CASE] [--heads]

Each buffer ends or starts at a page that may not be touched, so a kernel that leaves one kills the process. The two
variables make numba check the kernels' other arrays too. With `--heads`, only the first rows of larger files are read.
"""

import argparse
import ctypes
import faulthandler
import io
import itertools
import json
import mmap
import random
import tempfile
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import gpuload as gl
from gpuload.columns.arrow_types import column_at
from gpuload.decode.arrow.columns import decoded_columns
from gpuload.decode.column_groups import group_columns
from gpuload.decode.encode import IdEncoder
from gpuload.decode.pages.chunks import ChunkDecoder, PageError
from gpuload.decode.pages.columns import GroupReader, OpenShard
from gpuload.decode.pages.heads import HeadDecoder
from gpuload.decode.pages.scratch import Scratch
from gpuload.decode.pages.stored import StoredBytes
from gpuload.decode.pages.support import SchemaSupport
from gpuload.device.base import Buffer
from gpuload.device.cpu import CpuDevice
from gpuload.parquet.footer import Footer
from gpuload.storage.files import file_error_context
from gpuload_kernels.pages.heads import _LEVEL_BYTES
from tests.decode.pages import SHAPES, TYPES, write_random_file

_ARENA_BYTES, _CASES_PER_FILE = 1 << 20, 100
# pyarrow takes a map's offsets from its keys, so it cannot say what damaged levels of the values mean.
_SHAPES = [shape for shape in SHAPES if shape != "map value"]
ENCODER = IdEncoder(CpuDevice())


class GuardedMemory:
    """Stands in for a device, and for a remote store that holds `contents`."""

    remote, at_end, contents = True, True, b""

    def __init__(self):
        self._arenas, self._used = [], 0

    def reset(self, contents, at_end):
        self.contents, self.at_end, self._used = contents, at_end, 0

    def empty(self, nbytes):
        if nbytes > _ARENA_BYTES:  # these files are small, so only a damaged footer asks for this much
            raise MemoryError
        if self._used == len(self._arenas):
            arena = np.frombuffer(mmap.mmap(-1, _ARENA_BYTES + 2 * mmap.PAGESIZE), np.uint8)
            for guard in arena[: mmap.PAGESIZE], arena[-mmap.PAGESIZE :]:
                assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(guard.ctypes.data), mmap.PAGESIZE, 0) == 0
            self._arenas.append(arena[mmap.PAGESIZE : -mmap.PAGESIZE])
        arena, self._used = self._arenas[self._used], self._used + 1
        return Buffer.of(arena[len(arena) - nbytes :] if self.at_end else arena[:nbytes])

    def read(self, file, ranges):
        copies = [self.empty(stop - start).owner for start, stop in ranges]
        for copy, (start, stop) in zip(copies, ranges, strict=True):
            copy[:] = np.frombuffer(self.contents[start:stop], np.uint8)
        return [copy.data for copy in copies]

    def stat(self, path):
        return self.file


def mutated(rng, contents, start, stop, changes):
    """Headers and levels come first in a page, so the start of a chunk is hit more often."""
    changed = bytearray(contents)
    for _ in range(changes):
        at = rng.randrange(start, min(stop, start + 80) if rng.random() < 0.3 else stop)
        choices = [changed[at] ^ 1 << rng.randrange(8), changed[at] + rng.choice([-2, 2]), 0, 255, rng.randrange(256)]
        changed[at] = rng.choice(choices) % 256
        if rng.random() < 0.1:  # a long varint
            length = min(rng.randrange(2, 11), stop - at)
            changed[at : at + length] = b"\xff" * (length - 1) + bytes([rng.randrange(128)])
    return bytes(changed)


def comparable(column, rows, itemsize):
    """A decoded column as plain data, without what lies under its nulls."""
    count = rows if column.offsets is None else int(column.offsets[-1])
    values, valid = Buffer(column.address, count * itemsize, column).view(f"u{itemsize}"), np.ones(count, bool)
    if column.validity:
        bitmap = Buffer(column.validity, (column.bit + count + 7) // 8, column).view(np.uint8)
        valid = np.unpackbits(bitmap, bitorder="little")[column.bit :][:count].view(bool)
    present = np.ones(rows, bool) if column.present is None else column.present
    return (
        values[valid].tobytes(),
        valid.tobytes(),
        present.tobytes(),
        column.offsets is None or column.offsets.tobytes(),
    )


class Victim:
    """A small random file with one row group."""

    def __init__(self, number, folder, memory, shapes=_SHAPES):
        rng, path = np.random.default_rng(number), folder / f"{number}.parquet"
        spec = self.write(number, rng, path, shapes)
        data = gl.Dataset(path)
        self.spec = gl.Loader(data, 1, columns={"x": spec})._factory.sources.all[0].spec
        (self.shard,), self.contents, self.memory = data._index.shards(), path.read_bytes(), memory
        self.footer = Footer(self.shard.file)
        (self.chunk,), self.column = (
            self.footer.leaf_ranges(0, self.footer.leaves["x"][-1:]),
            self.spec.layout.outputs[0].inputs[0],
        )
        self.file = replace(self.shard.file, store=memory, footer_digest=0, content_digest=0)
        self.reader = self.reader_for(self.footer)
        self.original = self.by_pyarrow(self.contents)
        path.unlink()

    def write(self, number, rng, path, shapes):
        options = {"compression": "none", "write_page_checksum": False} if number % 4 else {}
        arrow_type, shape = TYPES[rng.integers(len(TYPES))], shapes[rng.integers(len(shapes))]
        return write_random_file(rng, path, arrow_type, shape, int(rng.choice([3, 20, 70])), **options)

    def reader_for(self, footer):
        support = SchemaSupport(self.spec, footer)
        if not support.judge(footer, self.shard).refused:
            return GroupReader(*group_columns(self.spec.layout, [0]), support, ENCODER)
        return None

    def by_pages(self, footer, reader):
        stored = StoredBytes(self.file, footer.leaf_ranges(0, reader.leaf_numbers), Scratch(self.memory.empty))
        chunks = ChunkDecoder(stored, self.memory.empty)
        return self._comparable(reader.read(OpenShard(self.shard, footer, chunks, None, self.memory, self.memory)))

    def by_pyarrow(self, contents):
        try:
            table = pq.ParquetFile(io.BytesIO(contents), page_checksum_verification=True).read_row_group(
                0, ["x"], False
            )
            table.validate()
            if len(table) != self.shard.shard_rows or not len(column_at(table[0].chunk(0), self.column.path)):
                return None
            return self._comparable(decoded_columns(table.to_batches()[0], [self.column], self.shard, ENCODER))
        except (pa.ArrowException, OSError, ValueError, IndexError):
            return None

    def _comparable(self, columns):
        return comparable(columns[self.column], self.shard.shard_rows, np.dtype(self.column.dtype).itemsize)


class HeadVictim(Victim):
    """Its column is flat, and most have Snappy pages that are large enough for only their start to be decompressed."""

    def write(self, number, rng, path, shapes):
        large = {"compression": "snappy", "data_page_size": int(rng.choice([20_000, 1 << 20]))}
        options = large | {"write_page_checksum": False, "use_byte_stream_split": False} if number % 4 else {}
        arrow_type, shape = TYPES[rng.integers(len(TYPES))], rng.choice(["flat", "field"])
        return write_random_file(rng, path, arrow_type, shape, 12_000 if options else 200, **options)

    def head_by_pages(self, rows, is_filtered, room_bytes):
        chunks = HeadDecoder(StoredBytes(self.file, [self.chunk], Scratch(self.memory.empty)), self.memory.empty)
        chunks._room = self.memory.empty(room_bytes)
        head, kept = self.shard._replace(stop=len(rows)), rows if is_filtered else None
        (column,) = self.reader.read(OpenShard(head, self.footer, chunks, kept, self.memory, self.memory)).values()
        return comparable(column, len(rows), np.dtype(self.column.dtype).itemsize)[:2]

    def rows_of(self, whole, rows):
        """Take some rows from what `by_pyarrow` gave."""
        valid = np.frombuffer(whole[1], bool)
        values = np.frombuffer(whole[0], f"u{np.dtype(self.column.dtype).itemsize}")
        return values[valid.cumsum()[rows[valid[rows]]] - 1].tobytes(), valid[rows].tobytes()


def run_head_case(case, victim):
    rng, changes = random.Random(case), (0, 1, 1, 1, 1, 2, 5)[case % 7]
    rows = np.arange(rng.randrange(1, min(rng.choice([3, 50, 3000]), victim.shard.shard_rows)))
    if is_filtered := rng.random() < 0.3:
        rows = rows[:: -rng.randrange(1, 9)][::-1].copy()
    # What matters is the start of the dictionary, or that of the first page of data.
    start = rng.choice([victim.chunk[0], victim.footer.metadata.row_group(0).column(0).data_page_offset])
    contents = mutated(rng, victim.contents, start, min(start + rng.choice([400, 30_000]), victim.chunk[1]), changes)
    victim.memory.reset(contents, at_end=rng.random() < 0.8)
    # In a room that just holds the start of one page, a step beyond that start reaches the guard.
    values_bytes = (int(rows[-1] + 1) * int(victim.reader._leaves[0].value_bytes) + 7) & -8
    room_bytes = rng.choice([values_bytes, values_bytes + 8 + _LEVEL_BYTES, 1 << 16])
    try:
        with file_error_context(victim.file):
            ours = victim.head_by_pages(rows, is_filtered, room_bytes)
    except (PageError, gl.Error, MemoryError):
        assert changes or "SPLIT" in str(victim.footer.metadata.row_group(0).column(0).encodings), f"case {case}"
        return "refused"
    if theirs := victim.by_pyarrow(contents) if changes else victim.original:
        assert ours == victim.rows_of(theirs, rows), f"case {case} differs from pyarrow"
        return "as pyarrow"
    # Damage to a page's start may show only at its end, as a wrong total size, which a head does not reach.
    return "as the original" if ours == victim.rows_of(victim.original, rows) else "unknown"


def run_case(case, victim):
    rng, footer, reader = random.Random(case), victim.footer, victim.reader
    hits_footer, changes = case % 8 == 0, rng.choice([1, 1, 1, 2, 5])
    where = (len(victim.contents) - footer.nbytes, len(victim.contents)) if hits_footer else victim.chunk
    contents = mutated(rng, victim.contents, *where, changes)
    victim.memory.reset(contents, at_end=rng.random() < 0.8)
    victim.memory.file = victim.file = replace(victim.file, version=str(case))  # so that no footer is remembered
    try:
        with file_error_context(victim.file):
            if hits_footer:
                footer = Footer(victim.file)
                if footer.rows != victim.footer.rows or not (reader := victim.reader_for(footer)):
                    return "footer refused"
            ours = victim.by_pages(footer, reader)
    except (PageError, gl.Error, MemoryError):
        return "footer refused" if hits_footer else "refused"
    theirs = victim.by_pyarrow(contents)
    if not theirs and changes > 1:  # one change may be to a header's unused field, and another to a value
        return "unknown"
    # Where only pyarrow objects, the damage must have missed the values.
    assert ours == (theirs or victim.original), f"case {case} differs from {'pyarrow' if theirs else 'the original'}"
    return "as pyarrow" if theirs else "as the original"


def main(count, first, heads):
    faulthandler.enable()
    make_victim, run = (HeadVictim, run_head_case) if heads else (Victim, run_case)
    outcomes, memory = Counter(), GuardedMemory()
    with tempfile.TemporaryDirectory() as folder:
        for number, cases in itertools.groupby(range(first, first + count), lambda case: case // _CASES_PER_FILE):
            faulthandler.dump_traceback_later(300, exit=True)  # for a hang
            victim = make_victim(number, Path(folder), memory)
            outcomes.update(run(case, victim) for case in cases)
    print(json.dumps(outcomes))


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("count", type=int)
    parser.add_argument("first", type=int, nargs="?", default=0)
    parser.add_argument("--heads", action="store_true")
    main(**vars(parser.parse_args()))
