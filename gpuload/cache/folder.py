"""A cache of blocks in a folder that processes and jobs share.

There are no locks between processes, so none waits for another. An entry appears by a rename, and is verified when it
is read. Two processes that miss at once both decode, and write the same bytes.
"""

import functools
import os
import re
import shutil
import time
import uuid
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from threading import Lock
from typing import NamedTuple

from gpuload.cache import entry_format
from gpuload.cache.base import Cache
from gpuload.cache.keys import entry_name, file_key
from gpuload.decode.load import LoadedSlice, SampleSlice
from gpuload.device.base import Device
from gpuload.storage.files import File

_ENTRY_NAME = re.compile(r"([0-9a-f]{32})-[0-9]+-[0-9]+-[0-9]+-[0-9a-f]+\.blocks(\.[0-9a-f]{32}\.tmp)?")
_DRAFT_SECONDS = 600  # the writer of an older draft is dead; and if it is not, its rename only fails
_RECOUNTS = 32  # how often a process that fills the cache alone stops to see what others have written
_REST_SECONDS = 60  # between tries to write to a cache that was full


class StoredEntry(NamedTuple):
    used: float  # when it was last read or written
    nbytes: int
    path: Path
    file_key: str
    is_draft: bool


def stored_in(folder: str) -> list[StoredEntry]:
    """List the entries and drafts of every format version, and no other file."""
    entries = []
    with suppress(OSError):
        for path in Path(folder).glob("gpuload-blocks-v*/??/*"):
            with suppress(OSError):
                if name := _ENTRY_NAME.fullmatch(path.name):
                    status = path.stat()
                    entries.append(StoredEntry(status.st_mtime, status.st_size, path, name[1], bool(name[2])))
    return entries


class FolderCache(Cache):
    """Its `nbytes` is the size of the whole folder, as far as this process knows."""

    def __init__(
        self, folder: str, recipes: Sequence[str], files: Sequence[Sequence[File]], transform_digest: str | None = None
    ) -> None:
        """`recipes` has each source's `recipe_key`, and `files` each source's files."""
        super().__init__(folder, transform_digest)
        self._recipes, self._files, self._opened_at = recipes, files, time.time()
        self._written_since_count = 0
        self._rests_until = 0.0
        self._lock = Lock()
        self._recount()

    def default_limit(self) -> float:
        """Half of the room that the cache could have on its disk."""
        for folder in (Path(self.location), *Path(self.location).parents):
            with suppress(OSError):
                return (shutil.disk_usage(folder).free + self.nbytes) / 2
        return 0

    def get(self, samples: SampleSlice, host: Device) -> LoadedSlice | None:
        if not _has_versions(samples):
            self.warnings.add("The store gives no ETag or time by which to tell a changed file, so nothing is cached.")
            return None
        # An entry of release 0.1.0 moves to a name that covers the file's content. It is looked for first, so that
        # one which another process is moving is found under one name or the other.
        old_path, path = self._path(samples, by_content=False), self._path(samples)
        if not (loaded := self._read(old_path, samples, host)):
            return self._read(path, samples, host)
        if self.has_room(loaded.memory_held()):
            self.put(loaded)
        if path.exists():
            self.nbytes -= _remove(old_path)
        return loaded

    def has_room(self, nbytes: int) -> bool:
        with self._lock:
            return self._make_room(nbytes)

    def put(self, loaded: LoadedSlice) -> None:
        if not _has_versions(loaded.samples):
            return
        path = self._path(loaded.samples)
        draft = path.with_name(f"{path.name}.{uuid.uuid4().hex}.tmp")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with open(draft, "xb") as target:
                entry_format.write_entry(target, path.name, loaded)
                nbytes = target.tell()
            with self._lock:  # so that a recount does not count it twice
                if self._make_room(nbytes):
                    draft.replace(path)
                    self.nbytes, self._written_since_count = self.nbytes + nbytes, self._written_since_count + nbytes
        except FileNotFoundError:  # the cache is being cleared
            pass
        except OSError as error:
            self._rests_until = time.monotonic() + _REST_SECONDS
            self.warnings.add(
                f"Cannot write to the cache in {self.location!r}: {error.strerror}. What it lacks is decoded every "
                "epoch."
            )
        finally:
            _remove(draft)

    def _read(self, path: Path, samples: SampleSlice, host: Device) -> LoadedSlice | None:
        try:
            with open(path, "rb") as source:
                loaded = entry_format.read_entry(source, path.name, samples, host)
        except OSError:
            return None
        except entry_format.DamagedEntryError:
            self.nbytes -= _remove(path)
            return None
        with suppress(OSError):
            os.utime(path)  # this tells other jobs that it is in use
        return loaded

    def _path(self, samples: SampleSlice, by_content: bool = True) -> Path:
        name = entry_name(self._recipes[samples.source], samples, by_content)
        return Path(self.location, f"gpuload-blocks-v{entry_format.VERSION}", name[:2], name)

    @functools.cached_property
    def _our_file_keys(self) -> set[str]:
        return {
            file_key(recipe, file, by_content)
            for recipe, files in zip(self._recipes, self._files, strict=True)
            for file in files
            for by_content in (True, False)
        }

    def _make_room(self, nbytes: int) -> bool:
        if nbytes > self.limit or time.monotonic() < self._rests_until:
            return False
        if self.nbytes + nbytes > self.limit or self._written_since_count > self.limit / _RECOUNTS:
            self._recount(nbytes)
        if is_full := self.nbytes + nbytes > self.limit:
            self._rests_until = time.monotonic() + _REST_SECONDS
        return not is_full

    def _recount(self, wanted: int = 0) -> None:
        """Measure the folder, and free `wanted` bytes from the entries that no running job is known to use."""
        oldest_first = sorted(stored_in(self.location))
        for entry in oldest_first:
            if entry.is_draft and entry.used < time.time() - _DRAFT_SECONDS:
                _remove(entry.path)
        self.nbytes, self._written_since_count = sum(entry.nbytes for entry in oldest_first if not entry.is_draft), 0
        if wanted and self.nbytes + wanted > self.limit:
            for entry in oldest_first:  # free a little more than is wanted, so that the next entry needs no recount
                if entry.used >= self._opened_at or self.nbytes + wanted <= self.limit - self.limit / _RECOUNTS:
                    break
                if not entry.is_draft and entry.file_key not in self._our_file_keys:
                    self.nbytes -= _remove(entry.path)


def _has_versions(samples: SampleSlice) -> bool:
    return all(rows.file.version for rows in samples.rows)


def _remove(path: Path) -> int:
    """Delete a file if it is there, and return the bytes that this has freed."""
    with suppress(OSError):
        nbytes = path.stat().st_size
        path.unlink()
        return nbytes
    return 0
