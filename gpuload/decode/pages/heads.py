"""Decoding a shard's *head*: the first few rows, which the last sample of the shard before it reaches into.

A row group's first pages are often most of it, so decompressing them whole would nearly double an epoch's decoding.
"""

from typing import Any

from gpuload.arrays import Ints
from gpuload.decode.pages.chunks import ChunkDecoder
from gpuload.decode.pages.scratch import Allocate
from gpuload.decode.pages.stored import Piece, StoredBytes
from gpuload_kernels.pages.heads import find_first_pages

_ROOM_BYTES = 1 << 20  # for the starts of pages; those that do not fit are decompressed whole


class HeadDecoder(ChunkDecoder):
    """Decodes only the first ROWS rows of flat columns."""

    def __init__(self, source: StoredBytes, allocate: Allocate) -> None:
        super().__init__(source, allocate)
        self._room = allocate(_ROOM_BYTES)

    def _find_pages(self, stored: Any, piece: Piece, columns: Ints) -> tuple[int, int, int, int, int, int]:
        room = self._room.address, self._room.address + self._room.nbytes
        return find_first_pages(
            stored, piece.address, piece.position, columns, self._pages, *self._thrift_scratch, *room
        )
