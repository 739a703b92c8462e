"""Decoding whole column chunks. Their pages are read, decompressed and decoded a few megabytes at a time."""

import zlib
from collections.abc import Callable
from typing import Any

import cramjam
import numpy as np

from gpuload.arrays import Ints
from gpuload.decode.pages.codecs import DECOMPRESSORS
from gpuload.decode.pages.scratch import Allocate, Scratch
from gpuload.decode.pages.stored import Piece, StoredBytes
from gpuload.device.base import Buffer
from gpuload_kernels import thrift
from gpuload_kernels.pages import tables as t
from gpuload_kernels.pages.headers import find_pages
from gpuload_kernels.pages.levels import read_levels
from gpuload_kernels.pages.values import read_values, split_strings

_MOST_PAGES = 512  # at a time
_IDENTITY = Buffer.of(np.arange(256, dtype=np.uint8))  # the "dictionary" of levels and bools

EncodeStrings = Callable[[int, Ints, Buffer], Buffer]  # from a column's number, offsets and text to int64 ids


class PageError(Exception):
    """This column is damaged, or has something else that pyarrow must judge."""

    def __init__(self, column: int) -> None:
        self.column = column


class ChunkDecoder:
    """Decodes the chunks of one row group, on one thread."""

    def __init__(self, source: StoredBytes, allocate: Allocate) -> None:
        self._source, self._allocate = source, allocate
        self._plain, self._levels = Scratch(allocate), Scratch(allocate)
        self._pages = np.empty((_MOST_PAGES, t.PAGE_FIELDS), np.int64)
        self._thrift_scratch = np.empty((1, thrift.FIELDS), np.int64), np.empty(thrift.STACK, np.int64)

    def decode(self, columns: Ints, encode_strings: EncodeStrings) -> None:
        """Fill the arrays that the table of `columns` points to. Its rows are in the order of the file."""
        position, wanted, has_text = int(columns[0, t.NEXT_PAGE]), 0, columns[:, t.IS_TEXT].any()
        dictionary: Buffer | None = None
        while position >= 0:
            piece = self._source.read(position, wanted)
            stored = np.asarray(piece.data.toreadonly())  # as for footers, so that `thrift.walk` is compiled once
            damaged, position, wanted, count, plain_bytes, most_levels = self._find_pages(stored, piece, columns)
            _raise_if(damaged)
            if not count:
                continue
            pages, (plain_address, plain) = self._pages[:count], self._plain.take(plain_bytes)
            _unpack(pages, piece, plain)
            _raise_if(
                read_levels(columns, pages, plain_address, _IDENTITY.address, self._levels.take(2 * most_levels)[0])
            )
            ids = _replace_strings_by_ids(pages, columns, self._allocate, encode_strings) if has_text else None
            _raise_if(read_values(columns, pages, _IDENTITY.address))

            # The last column may have more pages, and its dictionary lies in a buffer that is about to be used again.
            last = columns[pages[-1, t.COLUMN]]
            is_kept = last[t.DICTIONARY] == (dictionary.address if dictionary else 0)
            if not is_kept and last[t.LEVELS_FOUND] < last[t.LEVELS]:
                nbytes = int(last[t.DICTIONARY_COUNT] * last[t.VALUE_BYTES])
                dictionary = Buffer.of(Buffer(int(last[t.DICTIONARY]), nbytes, ids).view(np.uint8).copy())
                last[t.DICTIONARY] = dictionary.address

    def _find_pages(self, stored: Any, piece: Piece, columns: Ints) -> tuple[int, int, int, int, int, int]:
        return find_pages(stored, piece.address, piece.position, columns, self._pages, *self._thrift_scratch)


def _unpack(pages: Ints, piece: Piece, plain: memoryview) -> None:
    """Verify the pages, and decompress those that need it end to end into `plain`."""
    end = 0
    for column, crc, stored, stored_size, codec, data, size, plain_size in pages[:, : t.PLAIN_SIZE + 1].tolist():
        if crc >= 0 and zlib.crc32(piece.at(stored, stored_size)) != crc:
            raise PageError(column)
        if plain_size >= 0:
            start, end = end, end + plain_size
            try:
                written = DECOMPRESSORS[codec](piece.at(data, size), plain[start:end])
            except cramjam.DecompressionError as error:
                raise PageError(column) from error
            if written != plain_size:
                raise PageError(column)


def _raise_if(damaged_column: int) -> None:
    if damaged_column >= 0:
        raise PageError(damaged_column)


def _replace_strings_by_ids(pages: Ints, columns: Ints, allocate: Allocate, encode: EncodeStrings) -> list[Buffer]:
    """Turn dictionaries and PLAIN pages of strings into pages of ids. Each string of a dictionary is encoded once."""
    has_strings, buffers = (pages[:, t.ENCODING] == t.PLAIN) & (columns[pages[:, t.COLUMN], t.IS_TEXT] == 1), []
    for column in np.unique(pages[has_strings, t.COLUMN]).tolist():
        chosen = np.flatnonzero(has_strings & (pages[:, t.COLUMN] == column))
        counts, text = pages[chosen, t.COUNT], allocate(int(pages[chosen, t.SIZE].sum()))
        offsets = np.empty(counts.sum() + 1, np.int64)
        if not split_strings(pages[chosen], offsets, text.address):
            raise PageError(column)
        buffers.append(encode(column, offsets, text))
        pages[chosen, t.DATA], pages[chosen, t.SIZE] = buffers[-1].address + 8 * (counts.cumsum() - counts), 8 * counts
    return buffers
