"""The interface of a store, the record of a listed file, and errors that name the file."""

import os
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
import pyarrow as pa

from gpuload.arrays import Bools
from gpuload.errors import DataError, Error, ReadError
from gpuload.storage.tables.column_mapping import ColumnMapping, Defaults

Range = tuple[int, int]  # start and stop, in bytes
Data = bytes | memoryview
Partition = tuple[tuple[str, str | None], ...]  # each key with its value as text, or None for a null


class Store(Protocol):
    """A place that holds files. Its paths are the ones that users see, so they contain no credentials."""

    remote: bool

    def stat(self, path: str) -> "File | None":
        """Return the file, or None for a folder. Raise FileNotFoundError if it is missing, or else a gpuload error."""

    def walk(self, folder: str) -> list["File"]:
        """Return the files below `folder`. A bookkeeping folder may appear as an empty file, without its contents."""

    def glob(self, pattern: str) -> tuple[list["File"], list[str]]:
        """Return the files that match or lie below a match, and all paths in the folders on the way to them."""

    def names(self, folder: str) -> list[str]:
        """Return the names directly in `folder`, or none if it cannot be listed."""

    def read(self, file: "File", ranges: Sequence[Range]) -> list[Data]:
        """Return exactly the bytes of each range."""

    def publish(self, path: str, contents: bytes, replace: bool) -> None:
        """Write a file atomically. Without `replace`, an existing file is kept."""


@dataclass(frozen=True, order=True, slots=True)
class File:
    """A file as it was when it was listed."""

    path: str  # absolute, or a URL
    size: int
    version: str  # a modification time or an ETag; empty if the store gives none
    store: Store = field(compare=False, repr=False)
    partition: Partition = field(default=(), compare=False, repr=False)
    deleted: bytes = field(default=b"", compare=False, repr=False)  # the rows that its table deletes: a zlib bitmap
    # This counts in comparisons, because one file has other columns in two versions of a table.
    column_mapping: ColumnMapping | None = field(default=None, repr=False)
    # The two digests come from the file's Footer, and are 0 until that has been read.
    footer_digest: int = field(default=0, compare=False, repr=False)
    content_digest: int = field(default=0, compare=False, repr=False)

    @property
    def defaults(self) -> Defaults:
        """The values that its table gives to columns which the file lacks."""
        return self.column_mapping.defaults if self.column_mapping else {}

    def read(self, start: int, stop: int) -> Data:
        return self.store.read(self, [(start, stop)])[0]

    def check_unchanged(self) -> None:
        try:
            current = self.store.stat(self.path)
        except FileNotFoundError:
            raise self.missing_error() from None
        if not current or (current.size, current.version) != (self.size, self.version):
            raise self.changed_error()

    def missing_error(self) -> ReadError:
        return ReadError(
            f"Cannot read {self.path!r}: No such file or directory. Every process that loads data must see the "
            "file at this path, and it must stay there during the run."
        )

    def changed_error(self) -> ReadError:
        return ReadError(
            f"{self.path!r} changed after it was listed. Leave files alone while a loader reads them. To read the "
            "new contents, make a new Dataset, and delete its index file if it has one."
        )


@dataclass(frozen=True, slots=True)
class Unreadable(File):
    """A broken link, or a folder that cannot be listed. It is an error unless the user has excluded it."""

    reason: str = ""


def find_file(store: Store, path: str) -> File | None:
    """Return the file at `path`, or None if there is none or it is a folder."""
    with suppress(FileNotFoundError):
        return store.stat(path)
    return None


def deleted_bitmap(is_deleted: Bools) -> bytes:
    """Return the value of `File.deleted`, given a flag for each row."""
    return zlib.compress(np.packbits(is_deleted).tobytes()) if is_deleted.any() else b""


@contextmanager
def file_error_context(file: File, group: int | None = None) -> Iterator[None]:
    """Turn a reader's exception into a gpuload error that names the file, and the row group if one is given."""
    try:
        yield
    except (Error, MemoryError):
        raise
    except (pa.ArrowException, OSError, UnicodeError) as error:
        file.check_unchanged()
        what = repr(file.path) if group is None else f"row group {group} of {file.path!r}"
        if isinstance(error, OSError) and error.errno:
            raise ReadError(f"Cannot read {what}: {os.strerror(error.errno)}.") from error
        raise DataError(
            f"Cannot read {what}: it is cut short, damaged or not Parquet. Write it again, or leave it out with "
            f"Dataset's exclude=. The reader said: {str(error).strip()[:500]!r}"
        ) from error
