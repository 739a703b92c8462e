"""The store for any remote file system, with concurrent reads, bounded retries, and errors free of credentials."""

import functools
import random
import re
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, TypeVar

from fsspec.utils import glob_translate

from gpuload.errors import AccessError, Error, PathError, ReadError, one_line
from gpuload.storage import names
from gpuload.storage.backends import ArrowBackend, FsspecBackend, PathInfo
from gpuload.storage.failures import http_status, permanent_failure, requested_wait
from gpuload.storage.files import Data, File, Range, find_file
from gpuload.storage.secrets import Url, redact
from gpuload.threads import thread_map

if TYPE_CHECKING:
    from gpuload.storage.hub import HubBackend

T = TypeVar("T")

_MAX_TRIES = 7
_FIRST_PAUSE = 0.1  # in seconds; it doubles with each try
_RETRY_SECONDS = 60  # There is a time limit too, because each try may include the client's own retries.
_MAX_REQUESTED_WAIT = 600  # in seconds, in total; the Hub counts requests over five minutes
_REQUESTS_PER_READ = 16  # at a time
_OBJECT_STORES = {"s3", "gs", "gcs", "az", "abfs", "memory"}  # They have no folders, and write a file atomically.
_jitter = random.Random()  # The global generator belongs to the user.


class RemoteStore:
    remote = True

    def __init__(self, backend: FsspecBackend | ArrowBackend, url: Url, secrets: list[str]) -> None:
        self._backend: FsspecBackend | ArrowBackend | HubBackend = backend
        self._secrets = secrets
        if isinstance(backend, FsspecBackend) and self._with_retries(url.public, backend.is_hub_repository):
            from gpuload.storage import hub  # huggingface_hub is optional.

            self._backend = hub.HubBackend(backend)
        # Users and the backend spell a path alike, except for these two prefixes.
        public, native = url.public.rstrip("/"), self._open_source(url.public).rstrip("/")
        self._public_prefix, self._native_prefix = public.removesuffix(native), ""
        if not public.endswith(native):  # as in abfs://container@account
            self._public_prefix, self._native_prefix = "/".join(public.split("/")[:3]), native.partition("/")[0]

    def canonical(self, public: str) -> str:
        """Return a URL in the spelling that listings use."""
        return self._to_public(self._open_source(public).rstrip("/"))

    def stat(self, path: str) -> File | None:
        return self._to_file(self._call_backend(self._backend.info, path))

    def walk(self, folder: str) -> list[File]:
        # S3 consoles make folders as empty objects whose names end in a slash.
        infos = (info for info in self._call_backend(self._backend.find, folder) if not info.path.endswith("/"))
        return [file for file in map(self._to_file, infos) if file]

    def glob(self, pattern: str) -> tuple[list[File], list[str]]:
        root, matches = names.glob_root(pattern), re.compile(glob_translate(pattern)).match
        try:
            if "**" in pattern or "/" in pattern[len(root) + 1 :]:
                listed = self.walk(root)
                files = [
                    file for file in listed if any(map(matches, [file.path, *names.folders_above(file.path, root)]))
                ]
                return files, [file.path for file in listed]
            children = {self._to_public(info.path): info for info in self._call_backend(self._backend.children, root)}
        except FileNotFoundError:
            return [], []
        files = []
        for path in filter(matches, children):
            files += [file] if (file := self._to_file(children[path])) else self.walk(path)
        return files, list(children)

    def names(self, folder: str) -> list[str]:
        with suppress(FileNotFoundError, AccessError):  # The folder may lie above what these credentials can list.
            if folder.startswith(self._public_prefix) and self._to_native(folder):
                return [names.basename(info.path) for info in self._call_backend(self._backend.children, folder)]
        return []

    def read(self, file: File, ranges: Sequence[Range]) -> list[Data]:
        reader = functools.cache(lambda: self._backend.reader(self._to_native(file.path), file.size))

        def fetch(start: int, stop: int) -> Data:
            try:
                data = reader()(start, stop) if start < stop else b""
            except Exception as error:
                if http_status(error) != 416:
                    raise
                data = b""  # The range lies past the end of the file.
            if len(data) == file.size:  # A server may ignore the range, and send the whole file.
                data = data[start:stop]
            if len(data) != stop - start:
                file.check_unchanged()
                raise OSError(f"it gave {len(data)} bytes of {stop - start}")
            return data

        try:
            self._with_retries(file.path, reader)
            return thread_map(
                "gpuload-fetch", _REQUESTS_PER_READ, lambda span: self._with_retries(file.path, fetch, *span), ranges
            )
        except FileNotFoundError:
            raise file.missing_error() from None

    def publish(self, path: str, contents: bytes, replace: bool) -> None:
        if hasattr(self._backend, "unpin"):
            self._backend.unpin(self._to_native(path))
        if not replace and find_file(self, path):
            return
        try:
            self._with_retries(path, self._backend.write, self._to_native(path), contents, verb="write")
        except FileNotFoundError:
            raise ReadError(f"Cannot write {path!r}: there is no such bucket or folder.") from None

    @property
    def has_folders(self) -> bool:
        assert isinstance(self._backend, FsspecBackend)
        protocol = self._backend.fs.protocol
        return _OBJECT_STORES.isdisjoint([protocol] if isinstance(protocol, str) else protocol)

    def change(self, call: Callable[..., object], *paths: str) -> None:
        """Call `call` with the fsspec file system and its spelling of `paths`, with the retries that reads get."""
        assert isinstance(self._backend, FsspecBackend)
        self._with_retries(paths[-1], call, self._backend.fs, *map(self._to_native, paths), verb="write")

    def _open_source(self, public: str) -> str:
        """Return the backend's spelling of a source's path. Only the Hub makes requests for this."""
        try:
            return self._with_retries(public, self._backend.native_path, public)
        except FileNotFoundError:
            raise PathError(
                f"There is no repository or revision for {public!r}. Check its name, as in 'hf://datasets/owner/name"
                "@revision/folder'. For a private one, log in or give a token in storage_options."
            ) from None

    def _to_native(self, path: str) -> str:
        return self._native_prefix + path.removeprefix(self._public_prefix)

    def _to_public(self, path: str) -> str:
        return self._public_prefix + path.removeprefix(self._native_prefix)

    def _to_file(self, info: PathInfo) -> File | None:
        """Return the file, or None for a folder."""
        path = self._to_public(info.path)
        if not info.is_folder and info.size < 0:
            raise ReadError(f"The store does not give the size of {path!r}, without which Parquet cannot be read.")
        return None if info.is_folder else File(path, info.size, info.version, self)

    def _call_backend(self, call: Callable[[str], T], path: str) -> T:
        return self._with_retries(path, call, self._to_native(path))

    def _with_retries(self, path: str, call: Callable[..., T], *args: Any, verb: str = "read") -> T:
        """Return `call(*args)`, retrying while a failure may be temporary. `path` and `verb` are for the error."""
        tries, waited, deadline = 0, 0.0, time.monotonic() + _RETRY_SECONDS
        while True:
            try:
                return call(*args)
            except (Error, MemoryError):
                raise
            except Exception as error:
                failure, message = permanent_failure(error), redact(f"{type(error).__name__}: {error}", self._secrets)
                wait = 0 if failure else requested_wait(error)
            # Raising outside `except` avoids chaining the client's error, which may quote credentials.
            if "not fork-safe" in message:
                raise ReadError(f"Cannot {verb} {path!r}: filesystem= was made before a fork. Make it in this process.")
            if failure is FileNotFoundError:
                raise FileNotFoundError(path)
            if wait:  # This is not counted as a try, because threads share a rate limit and one may lose often.
                if waited + wait > _MAX_REQUESTED_WAIT:
                    raise ReadError(
                        f"Cannot {verb} {path!r}. The store asks for a wait of {waited + wait:.0f} seconds in all, "
                        f"and the limit is {_MAX_REQUESTED_WAIT}. Try again later, or with credentials that have a "
                        f"higher rate limit. The store said: {one_line(OSError(message))!r}"
                    )
                pause = wait + _FIRST_PAUSE * _jitter.uniform(1, 10)  # The threads should not all retry at once.
                time.sleep(pause)
                waited, deadline = waited + pause, deadline + pause
                continue
            tries += 1
            if failure or tries == _MAX_TRIES or (tries > 1 and time.monotonic() > deadline):
                fix = "Check the credentials and storage_options" if failure else f"It was tried {tries} times"
                raise (AccessError if failure else ReadError)(
                    f"Cannot {verb} {path!r}. {fix}. The store said: {one_line(OSError(message))!r}"
                )
            time.sleep(_FIRST_PAUSE * 2 ** (tries - 1) * _jitter.uniform(0.5, 1))
