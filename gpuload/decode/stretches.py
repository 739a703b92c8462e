"""load, for samples that are stretches of tokens or rows: the rows that they lie in, and where each one starts.

Nothing is copied to form a sample. The blocks are those of plain rows, and gather cuts the samples out of them.
"""

import functools
import threading
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from gpuload.columns.layout import Form, Layout, Packing, Sliding
from gpuload.decode.blocks import RUNS, Block, Cut, Load, Loaded, Piece
from gpuload.decode.clock import Clock
from gpuload.decode.footers import Footers
from gpuload.decode.load import HostLoad
from gpuload.decode.rowgroup import View
from gpuload.decode.series import series_in, windows_in
from gpuload.decode.transform import recounted
from gpuload.device.base import Device
from gpuload.errors import DataError
from gpuload.plan.order import Ints, edges_of
from gpuload.threads import Threads

_SPARE_TOKENS = 4096  # a few more cost next to nothing beside opening a row group again


def units_in(block: Block, form: Form) -> int:
    if isinstance(form, Sliding):
        return block.rows
    offsets = block.parts[0].offsets
    assert offsets
    return int(offsets.view(np.int64)[-1]) + block.rows * form.extra


class _Reached(NamedTuple):
    """How far a shard that is larger than a window has been read. Its pieces overlap, so the last blocks are kept."""

    runs: Ints
    blocks: list[Block]
    first: int  # the unit at which those start
    row: int  # and the row after them


class _Work:
    """What the loads of rows that make up one load have to report."""

    def __init__(self, device: Device, stop: threading.Event) -> None:
        self.clock, self.stop = Clock(device), stop
        self.decoders: set[tuple[str, str]] = set()
        self.cautions: list[str] = []

    def run(self, load: Load, pieces: list[Piece]) -> list[list[Block]]:
        if not pieces:
            return []
        loaded = load(pieces, self.stop)
        self.clock.include(loaded.seconds)
        self.decoders |= loaded.decoders
        self.cautions += loaded.cautions
        return loaded.blocks


class StretchLoad:
    def __init__(
        self,
        form: Form,
        layout: Layout,
        view: View,
        rows: Load,
        host: HostLoad,
        footers: Footers,
        device: Device,
        threads: int,
        open_shards: int,
    ) -> None:
        """`rows` loads a shard's own rows, and `host` the few that it borrows."""
        self._form, self._layout, self._view, self._rows, self._host = form, layout, view, rows, host
        self._footers, self._device, self._threads, self._open_shards = footers, device, threads, open_shards
        self._reached: dict[tuple[Piece, int], _Reached] = {}  # by the shard and the sample that comes next
        self._lock = threading.Lock()

    def __call__(self, pieces: Sequence[Piece], stop: threading.Event) -> Loaded:
        work = _Work(self._device, stop)
        whole = [piece for piece in pieces if piece.stop - piece.start == piece.samples]
        own = dict(zip(whole, work.run(self._rows, [_cut(piece).shards[0] for piece in whole]), strict=True))
        jobs = [functools.partial(self._load, piece, own.get(piece), work) for piece in pieces]
        if self._device.on_host or len(whole) < len(pieces):
            blocks = [job() for job in jobs]
        else:  # cuDF has taken a whole window in one call, and one thread would take longer over what it borrows
            with Threads("gpuload-load", self._threads, self._device.attach, stop) as threads:
                futures = list(map(threads.submit, jobs))
            blocks = [future.result() for future in futures]
        return Loaded(blocks, work.clock.seconds, work.decoders, tuple(work.cautions))

    def _load(self, piece: Piece, blocks: list[Block] | None, work: _Work) -> list[Block]:
        cut, form = _cut(piece), self._form
        with self._lock:
            reached = self._reached.pop((cut.shards[0], piece.start), None)
        runs = reached.runs if reached else self._runs(piece, work)
        own = runs[runs[:, 0].searchsorted(piece.start, "right") - 1 : runs[:, 0].searchsorted(piece.stop)].copy()
        own[0] += (piece.start - own[0, 0]) * np.array([1, form.stride])
        low, last = int(own[0, 1]), int(own[-1, 1] + (piece.stop - 1 - own[-1, 0]) * form.stride)

        first = 0
        if blocks is None:
            skipped = low if isinstance(form, Sliding) else 0  # which row a token is in shows only by reading
            reached = self._read_on(piece, reached or _Reached(runs, [], skipped, skipped), low, last, work)
            blocks, first = reached.blocks, reached.first
        elif self._units(blocks) != cut.units[0]:
            raise self._miscounted(cut.shards[0])

        wanted = last + form.length - cut.units[0]
        for rows, units in zip(cut.shards[1:], cut.units[1:], strict=True):
            if wanted > 0:
                blocks = blocks + self._borrowed(rows, units, min(wanted, units), work)
            wanted -= units
        where = pa.array((own - [piece.start, first]).ravel())
        return [Block(piece, piece.start, piece.stop - piece.start, {}, {RUNS: where}), *blocks]

    def _runs(self, piece: Piece, work: _Work) -> Ints:
        """For each of the shard's runs that has samples, its first sample and that sample's first unit."""
        cut, form = _cut(piece), self._form
        if isinstance(form, Packing) or cut.leading == piece.samples:
            return np.array([(0, cut.skip)])
        with work.clock("decode"):
            edges = series_in(cut.shards[0], self._footers.of(piece.file), self._view, form).edges
        # The first run may have begun in another shard, and the last may go on in one; the index knows how far.
        counts, starts = windows_in(np.diff(edges), form), edges[:-1].copy()
        counts[0], starts[0] = cut.leading, cut.skip
        counts[-1] = piece.samples - counts[:-1].sum()
        if len(counts) < 2 or counts[-1] < 0 or (counts[-1] - 1) * form.stride >= edges[-1] - edges[-2]:
            raise self._miscounted(cut.shards[0])
        runs: Ints = np.stack([edges_of(counts)[:-1], starts], axis=1)[counts > 0]
        return runs

    def _read_on(self, piece: Piece, reached: _Reached, low: int, last: int, work: _Work) -> _Reached:
        """The shard's blocks for the samples that start from unit `low` to unit `last`."""
        cut, form = _cut(piece), self._form
        rows, units = cut.shards[0], cut.units[0]
        to_the_end = piece.stop == piece.samples and isinstance(form, Packing)  # which checks the count
        high = units if to_the_end else min(units, last + form.length)
        reached = self._from(reached, low)
        while (end := reached.first + self._units(reached.blocks)) < high and reached.row < rows.stop:
            # A block ends near `last`, so that the next piece, which starts there, shares only small ones.
            wanted = min((last if end < last else high) - end, high - low)
            count = wanted if isinstance(form, Sliding) else max(1, int(0.9 * wanted * rows.stop / units))
            more = rows._replace(start=reached.row, stop=min(rows.stop, reached.row + count))
            (blocks,) = work.run(self._rows, [more])
            reached = self._from(reached._replace(blocks=reached.blocks + blocks, row=more.stop), low)
        if end > units or (reached.row == rows.stop and end < units):
            raise self._miscounted(rows)
        if piece.stop < piece.samples:
            with self._lock:
                self._reached[rows, piece.stop] = self._from(reached, last)
                for old in list(self._reached)[: -self._open_shards]:
                    del self._reached[old]
        return reached

    def _from(self, reached: _Reached, unit: int) -> _Reached:
        """Without the blocks that end before `unit`."""
        edges = reached.first + edges_of(np.array([units_in(block, self._form) for block in reached.blocks]))
        past = max(0, int(edges.searchsorted(unit, "right")) - 1)
        return reached._replace(blocks=reached.blocks[past:], first=int(edges[past]))

    def _borrowed(self, rows: Piece, units: int, wanted: int, work: _Work) -> list[Block]:
        """The first blocks of a shard that has `units`, with at least `wanted` of them."""
        count, outputs = wanted, range(len(self._layout.outputs))
        if isinstance(self._form, Packing):
            count = (2 * wanted + _SPARE_TOKENS) * rows.stop // units + 1
        while True:
            head = rows._replace(stop=min(rows.stop, count))
            blocks = self._host.blocks(head, outputs, work.clock, work.stop, True)
            found = self._units(blocks)
            if found > units or (head == rows and found < units):
                raise self._miscounted(rows)
            if found >= wanted:
                return blocks
            count *= 4

    def _units(self, blocks: list[Block]) -> int:
        return sum(units_in(block, self._form) for block in blocks)

    def _miscounted(self, rows: Piece) -> DataError:
        rows.file.check_unchanged()
        if isinstance(self._form, Packing) and self._layout.rewrite:
            return recounted(self._form.path, rows)
        return DataError(
            f"The rows of {rows} are not those that were counted. Make a new Dataset, and delete its index file if "
            "it has one. If that does not help, the file's statistics are wrong: write it again."
        )


def _cut(piece: Piece) -> Cut:
    assert piece.cut
    return piece.cut
