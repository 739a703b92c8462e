"""The folder that `prepare` writes to, on this machine or in a store. Names are relative to it."""

import errno
import os
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import pyarrow as pa
import pyarrow.fs
from fsspec.implementations.arrow import ArrowFSWrapper

from gpuload.errors import OptionError, ReadError, WriteError, one_line
from gpuload.storage.access import Location, StoreOpener
from gpuload.storage.files import File, Range, find_file
from gpuload.storage.remote import RemoteStore

WORK = "_gpuload_work"  # Parquet readers skip names that start with an underscore.

_READ_ONLY_URLS = ("http://", "https://", "hf://")


class TargetFolder(ABC):
    def __init__(self, location: Location) -> None:
        self.path, self.store = location

    def path_of(self, name: str) -> str:
        return f"{self.path}/{name}" if name else self.path

    def names(self, subfolder: str = "") -> list[str]:
        return self.store.names(self.path_of(subfolder))

    def has(self, name: str) -> bool:
        return self.size_of(name) is not None

    def size_of(self, name: str) -> int | None:
        file = find_file(self.store, self.path_of(name))
        return file.size if file else None

    def read(self, name: str) -> bytes | None:
        """Return a small file's contents, or None if it is not there."""
        if (file := find_file(self.store, self.path_of(name))) is None:
            return None
        try:
            return bytes(file.read(0, file.size))
        except ReadError:
            if self.has(name):
                raise
        return None

    def publish(self, name: str, contents: bytes) -> None:
        """Write a file so that readers see all of it or none."""
        temporary = f"{os.path.dirname(name) or WORK}/{uuid.uuid4().hex}.tmp"
        self.write(temporary, [contents])
        self.move(temporary, name)

    @abstractmethod
    def read_range(self, name: str, size: int, span: Range) -> pa.Buffer:
        """Read part of a file of `size` bytes. Raise a ReadError if that fails."""

    @abstractmethod
    def write(self, name: str, chunks: Iterable[Any]) -> None:
        """Write a new file durably, and make the folders above it."""

    @abstractmethod
    def move(self, name: str, new_name: str) -> None: ...

    @abstractmethod
    def remove(self, name: str) -> None:
        """Delete a file, if it is there."""

    @abstractmethod
    def remove_if_empty(self, subfolder: str) -> None: ...

    @abstractmethod
    def sync(self) -> None:
        """Make the moves so far survive a power cut."""


class LocalFolder(TargetFolder):
    def read_range(self, name: str, size: int, span: Range) -> pa.Buffer:
        """This reads into Arrow's memory pool, because fresh pages for Python's bytes cost more than the read."""
        try:
            with pa.OSFile(self.path_of(name)) as file:
                file.seek(span[0])
                return file.read_buffer(span[1] - span[0])
        except OSError as error:
            raise ReadError(f"Cannot read {self.path_of(name)!r}: {one_line(error)}.") from error

    def write(self, name: str, chunks: Iterable[Any]) -> None:
        path = self.path_of(name)
        with self._write_errors(name):
            os.makedirs(os.path.dirname(path), exist_ok=True)
            try:
                with open(path, "xb") as stream:
                    stream.writelines(chunks)
                    stream.flush()
                    os.fsync(stream.fileno())
            except BaseException:
                self.remove(name)  # on a full disk, it would hold the last of the space
                raise

    def move(self, name: str, new_name: str) -> None:
        with self._write_errors(new_name):
            os.replace(self.path_of(name), self.path_of(new_name))

    def remove(self, name: str) -> None:
        with self._write_errors(name), suppress(FileNotFoundError):
            os.remove(self.path_of(name))

    def remove_if_empty(self, subfolder: str) -> None:
        with suppress(OSError):
            os.rmdir(self.path_of(subfolder))

    def sync(self) -> None:
        with suppress(OSError):  # not every file system can do this for a folder
            descriptor = os.open(self.path, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)

    @contextmanager
    def _write_errors(self, name: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            fix = "Free some space" if error.errno in (errno.ENOSPC, errno.EDQUOT) else "Mend that"
            raise WriteError(
                f"Cannot write {self.path_of(name)!r}: {error.strerror or error}. {fix}, and call prepare again in "
                "the same way. It goes on from the work that has finished."
            ) from error


class RemoteFolder(TargetFolder):
    store: RemoteStore

    def read_range(self, name: str, size: int, span: Range) -> pa.Buffer:
        return pa.py_buffer(File(self.path_of(name), size, "", self.store).read(*span))

    def publish(self, name: str, contents: bytes) -> None:
        if self.store.has_folders:
            super().publish(name, contents)
        else:
            self.write(name, [contents])

    def write(self, name: str, chunks: Iterable[Any]) -> None:
        path = self.path_of(name)
        if self.store.has_folders:  # elsewhere, this could create a bucket
            self.store.change(lambda fs, folder: fs.makedirs(folder, exist_ok=True), path.rpartition("/")[0])
        self.store.publish(path, b"".join(chunks), replace=True)

    def move(self, name: str, new_name: str) -> None:
        def copy_and_delete(fs: Any, old: str, new: str) -> None:  # `mv` would take some names for globs
            fs.cp_file(old, new)
            fs.rm_file(old)

        move = (lambda fs, old, new: fs.mv(old, new)) if self.store.has_folders else copy_and_delete
        try:
            self.store.change(move, self.path_of(name), self.path_of(new_name))
        except FileNotFoundError:
            if not self.has(new_name):  # or else an earlier try did it, and only its answer was lost
                raise WriteError(f"Cannot move {self.path_of(name)!r}, which is not there.") from None

    def remove(self, name: str) -> None:
        with suppress(FileNotFoundError):
            self.store.change(lambda fs, path: fs.rm_file(path), self.path_of(name))

    def remove_if_empty(self, subfolder: str) -> None:
        if self.store.has_folders and not self.names(subfolder):
            with suppress(OSError):
                self.store.change(lambda fs, path: fs.rmdir(path), self.path_of(subfolder))

    def sync(self) -> None:
        """A store has made a change durable by the time that it answers."""


class _ArrowFileSystem(ArrowFSWrapper):  # type: ignore[misc]
    def cat_file(self, path: str, start: int, end: int) -> bytes:
        """fsspec's own opens a stream that cannot seek."""
        with self.fs.open_input_file(path) as file:
            return bytes(file.read_at(end - start, start))


def open_folder(path: object, storage_options: Mapping[str, Any] | None, filesystem: Any) -> TargetFolder:
    if isinstance(path, str) and path.startswith(_READ_ONLY_URLS):
        raise OptionError(
            f"prepare cannot write to {path.partition(':')[0] + '://'!r} URLs. Give a local folder, or one in an "
            "object store, and upload the result afterwards."
        )
    if isinstance(filesystem, pa.fs.FileSystem):
        filesystem = _ArrowFileSystem(filesystem, skip_instance_cache=True)
    location = StoreOpener(storage_options, filesystem).place(path, "prepare's path")
    if find_file(location.store, location.path):
        raise OptionError(f"{location.path!r} is a file. prepare writes a folder: name one that is new or empty.")
    return RemoteFolder(location) if location.store.remote else LocalFolder(location)
