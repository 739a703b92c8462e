"""The pyarrow decoder: a piece as a few record batches."""

import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import CancelledError

import pyarrow as pa

from gpuload.decode.blocks import Piece
from gpuload.decode.footers import Footers
from gpuload.decode.rowgroup import RowGroup, View, open_piece
from gpuload.decode.slabs import Slab


class _Reader:
    """An open row group. pyarrow cannot seek in one, so the next piece goes on with the same reader."""

    def __init__(self, where: tuple[object, ...], group: RowGroup, step: int) -> None:
        self.where, self.step = where, step
        self.row = 0  # in the shard's samples
        self._group = group
        self._slabs: list[Iterator[pa.RecordBatch]] = []
        self._rests: list[list[pa.RecordBatch]] = []  # for each slab, rows that are decoded and not yet taken

    def begin(self, piece: Piece, slabs: Sequence[Slab]) -> None:
        if not self._slabs:
            kept = self._group.kept(piece)
            self._slabs = [self._group.batches(slab.names, self.step, kept) for slab in slabs]
            self._rests = [[] for _ in slabs]

    def take(self, slab: int, rows: int) -> pa.RecordBatch:
        parts = self._rests[slab]
        held = sum(map(len, parts))
        while held < rows:
            parts.append(next(self._slabs[slab]))
            held += len(parts[-1])
        batch = parts[0] if len(parts) == 1 else pa.concat_batches(parts)
        self._rests[slab] = [batch.slice(rows)] if held > rows else []
        return batch.slice(0, rows) if held > rows else batch

    def finish(self, slab: int) -> None:
        """Reach the slab's end, which checks its count and frees its buffers."""
        for _ in self._slabs[slab]:
            pass


class ArrowDecoder:
    def __init__(self, footers: Footers, view: View, open_readers: int) -> None:
        self._footers, self._view, self._most_paused = footers, view, open_readers
        self._paused: list[_Reader] = []
        self._lock = threading.Lock()

    def read(
        self, piece: Piece, slabs: Sequence[Slab], block_rows: int, stop: threading.Event, peek: bool = False
    ) -> Iterator[tuple[int, Slab, pa.RecordBatch]]:
        """For each stretch of about `block_rows` samples and each slab: the first sample, the slab and its columns.

        This call fetches, and the iterator decodes. With `peek`, no piece follows this one, so little is fetched ahead.
        """
        if stop.is_set():
            raise CancelledError
        step = -(-piece.samples // max(1, round(piece.samples / block_rows)))
        where = (piece.file, piece.group, piece.digest, step, [slab.names for slab in slabs])
        if not (reader := self._resume(where, piece.start)):
            names = [name for slab in slabs for name in slab.names]
            text = {source.path[0] for slab in slabs for source in slab.sources if source.form == "object"}
            group = open_piece(piece, self._footers.of(piece.file), self._view, names, text, peek)
            reader = _Reader(where, group, step)
        return self._decode(reader, piece, slabs, stop, peek)

    def _decode(
        self, reader: _Reader, piece: Piece, slabs: Sequence[Slab], stop: threading.Event, peek: bool
    ) -> Iterator[tuple[int, Slab, pa.RecordBatch]]:
        reader.begin(piece, slabs)
        while (start := reader.row) < piece.stop:
            end = piece.stop if start >= piece.start else piece.start
            reader.row = min(start - start % reader.step + reader.step, end)
            for number, slab in enumerate(slabs):
                if stop.is_set():
                    raise CancelledError
                batch = reader.take(number, reader.row - start)
                if reader.row == piece.samples:
                    reader.finish(number)
                if start >= piece.start:
                    yield start, slab, batch
        if piece.stop < piece.samples and not peek:
            with self._lock:
                self._paused = [*self._paused, reader][-self._most_paused :]

    def _resume(self, where: tuple[object, ...], start: int) -> _Reader | None:
        with self._lock:
            behind = [reader for reader in self._paused if reader.where == where and reader.row <= start]
            nearest = max(behind, key=lambda reader: reader.row, default=None)
            self._paused = [reader for reader in self._paused if reader is not nearest]
            return nearest
