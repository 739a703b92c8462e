"""Fetching the bytes of a footer, in one request where possible, and only once from a remote store."""

import weakref
import zlib
from typing import NamedTuple

import pyarrow as pa

from gpuload.checks import format_bytes
from gpuload.errors import DataError
from gpuload.storage.files import File, Store

MOST_FOOTER_BYTES = 256 * 10**6
# So many bytes before the footer are part of a file's content digest, on which states, indexes and caches depend.
DATA_TAIL_BYTES = 8192
_TRAILER_BYTES = 8  # the footer's length and the magic bytes
_FIRST_GUESS_BYTES = 32 << 10
_SMALL_FILE_BYTES = 128 << 10  # fetching so much costs less than the further requests that identify a file
_MOST_REMEMBERED_BYTES = 256 << 20  # of one store's footers, compressed


class RawFooter(NamedTuple):
    raw: bytes  # the footer, with the trailer that follows it
    data_tail: bytes = b""  # the bytes before the footer, if they were fetched
    content_digest: int = 0  # if the footer was remembered instead
    whole_file: bytes = b""  # if it is so small that all of it was fetched


class _StoreFooters:
    """What is remembered of one remote store. It fills once, and has no lock, which a fork could leave held.

    A race only costs a request.
    """

    def __init__(self) -> None:
        self.size_guess = _FIRST_GUESS_BYTES  # follows the last footer, so that the next one takes a single request
        self.compressed: dict[tuple[str, int, str], RawFooter] = {}
        self.nbytes = 0


_stores: weakref.WeakKeyDictionary[Store, _StoreFooters] = weakref.WeakKeyDictionary()


def fetch_footer(file: File) -> RawFooter:
    if not file.store.remote:
        return _read(file, _TRAILER_BYTES)
    store = _stores.setdefault(file.store, _StoreFooters())
    if footer := store.compressed.get((file.path, file.size, file.version)):
        return footer._replace(raw=zlib.decompress(footer.raw))
    return _read(file, file.size if file.size <= _SMALL_FILE_BYTES else store.size_guess)


def remember_footer(file: File, raw: bytes, content_digest: int) -> None:
    """Keep a remote file's footer, once it has passed its checks."""
    if store := _stores.get(file.store):
        store.size_guess = len(raw) * 9 // 8 + 256
        if store.nbytes < _MOST_REMEMBERED_BYTES:
            footer = RawFooter(zlib.compress(raw, 1), content_digest=content_digest)
            store.compressed[file.path, file.size, file.version] = footer
            store.nbytes += len(footer.raw)


def _read(file: File, size_guess: int) -> RawFooter:
    tail = bytes(file.store.read(file, [(max(0, file.size - size_guess - DATA_TAIL_BYTES), file.size)])[0])
    if tail.endswith(b"PARE"):
        raise DataError(f"{file.path!r} is encrypted, and cannot be read. Write a plain copy.")
    size = int.from_bytes(tail[-8:-4], "little") + _TRAILER_BYTES
    if not tail.endswith(b"PAR1") or size + 4 > file.size:
        raise pa.ArrowInvalid("It does not end in a Parquet footer.")
    if size > MOST_FOOTER_BYTES:
        raise DataError(
            f"The footer of {file.path!r} takes {format_bytes(size)}, and the limit is "
            f"{format_bytes(MOST_FOOTER_BYTES)}. Write smaller files, or larger row groups."
        )
    needed = min(size + DATA_TAIL_BYTES, file.size)
    if needed > len(tail):
        tail = bytes(file.store.read(file, [(file.size - needed, file.size - len(tail))])[0]) + tail
    return RawFooter(tail[-size:], data_tail=tail[-needed:-size], whole_file=tail if len(tail) == file.size else b"")
