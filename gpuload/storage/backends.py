"""The few calls that a remote store needs, on an fsspec or a pyarrow file system.

Paths here are native: they are spelled as the file system spells them, usually without a protocol.
"""

import functools
import os
import threading
from collections.abc import Callable, Mapping
from datetime import datetime
from typing import Any, NamedTuple

import fsspec
import pyarrow.fs
from fsspec.asyn import AsyncFileSystem

from gpuload.storage.files import Data
from gpuload.storage.secrets import Url

# A file's version is the first of these keys that its details have. Listings and single lookups must agree on it.
_VERSION_KEYS = (
    *("generation", "ETag", "etag", "blob_id", "Content-MD5"),
    *("last_modified", "LastModified", "Last-Modified", "mtime", "modify", "modification_time", "updated", "created"),
)
_hub_listing_lock = threading.Lock()


class PathInfo(NamedTuple):
    path: str
    size: int
    version: str
    is_folder: bool


class FsspecBackend:
    """Wraps the user's fsspec file system, or else opens one in each process from a URL and options."""

    def __init__(self, url: Url, options: Mapping[str, Any], user_fs: Any = None) -> None:
        self._url, self._options, self._user_fs = url, dict(options), user_fs
        self._pid_and_fs: tuple[int, Any] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_pid_and_fs": None}

    @property
    def fs(self) -> Any:
        if self._user_fs is None and (not self._pid_and_fs or self._pid_and_fs[0] != os.getpid()):
            self._pid_and_fs = os.getpid(), self._open()
        return self._user_fs if self._pid_and_fs is None else self._pid_and_fs[1]

    def is_hub_repository(self) -> bool:
        """Return whether the URL is in a Hugging Face repository. The Hub's buckets have no commits and don't count."""
        return self.fs.protocol == "hf" and not self.native_path(self._url.public).startswith("buckets/")

    def native_path(self, public: str) -> str:
        return public if self._is_http() else str(self.fs._strip_protocol(public))

    def info(self, path: str) -> PathInfo:
        if self.fs.protocol == "hf":  # By default it lists the whole folder, and leaves out the version.
            return _path_info(path, self.fs.info(path, refresh=True, expand_info=True))
        return _path_info(path, self._uncached_fs().info(self._request_path(path)))

    def children(self, folder: str) -> list[PathInfo]:
        listing = [] if self._is_http() else self._uncached_fs().ls(folder, detail=True)
        return [_path_info(item["name"].rstrip("/"), item) for item in listing if item["name"].rstrip("/") != folder]

    def find(self, folder: str) -> list[PathInfo]:
        """List everything below `folder`."""
        if self._overrides("find"):  # The store can give one flat listing.
            return [_path_info(*item) for item in self._uncached_fs().find(folder, detail=True).items()]
        # fsspec's generic walk, and therefore its glob, silently leaves out the folders that it fails to list.
        return walk_files(self.children, folder)

    def reader(self, path: str, size: int) -> Callable[[int, int], Data]:
        """Return a function that reads the file's bytes from `start` to `stop`."""
        options = {} if self._overrides("cat_file") else {"cache_type": "none"}  # The generic one reads far ahead.
        if self.fs.protocol == "hf":  # The first read lists the folder, and only one thread should do that.
            with _hub_listing_lock:
                self.fs.info(path)
        return lambda start, stop: self.fs.cat_file(self._request_path(path), start=start, end=stop, **options)

    def write(self, path: str, contents: bytes) -> None:
        self.fs.pipe_file(self._request_path(path), contents)

    def _open(self) -> Any:
        protocol, options = self._url.public.partition("://")[0], self._options
        if self._is_http():
            from gpuload.storage.http_urls import SESSION_OPTIONS  # aiohttp is optional.

            options = options | {"client_kwargs": SESSION_OPTIONS | dict(options.get("client_kwargs") or {})}
        elif protocol in ("az", "abfs", "abfss") and self._url.query:  # adlfs does not look for a token in the URL.
            options = {"sas_token": self._url.query} | options
        url = self._url.public if self._is_http() else self._with_login(self._url.public)
        return fsspec.url_to_fs(url, **options)[0]

    def _overrides(self, method: str) -> bool:
        """Return whether the file system has its own implementation of `method`, rather than fsspec's generic one."""
        base, name = (AsyncFileSystem, f"_{method}") if self.fs.async_impl else (fsspec.AbstractFileSystem, method)
        return getattr(type(self.fs), name) is not getattr(base, name)

    def _uncached_fs(self) -> Any:
        """Return the file system with its cached listings dropped, since they would hide a changed file.

        All are dropped because some clients, when given a path, forget only that exact path.
        """
        self.fs.invalidate_cache()
        return self.fs

    def _is_http(self) -> bool:
        return self._url.public.startswith(("http://", "https://"))

    def _with_login(self, url: str) -> str:
        return url.replace("://", f"://{self._url.login}@", 1) if self._url.login else url

    def _request_path(self, path: str) -> Any:
        """Return what to pass to the file system for `path`. An HTTP URL gets its login and query back."""
        if not self._is_http():
            return path
        url = self._with_login(path) + (f"?{self._url.query}" if self._url.query else "")
        if not hasattr(type(self.fs), "encode_url"):  # Only fsspec's HTTP file system takes a URL object.
            return url
        from gpuload.storage.http_urls import verbatim_url  # aiohttp is optional.

        return verbatim_url(url)


def walk_files(children: Callable[[str], list[PathInfo]], folder: str) -> list[PathInfo]:
    """List the files below `folder`, by calling `children` for one folder at a time."""
    return [
        file
        for child in children(folder)
        for file in (walk_files(children, child.path) if child.is_folder else [child])
    ]


def _path_info(path: str, details: Mapping[str, Any]) -> PathInfo:
    value = next((details[key] for key in _VERSION_KEYS if details.get(key)), "")
    version = str(value.timestamp() if isinstance(value, datetime) else value).strip('"')
    size = details.get("size")
    return PathInfo(path, -1 if size is None else int(size), version, details["type"] == "directory")


def read_range(file: pyarrow.NativeFile, start: int, stop: int) -> Data:
    """Read into Arrow's memory pool, because fresh pages for Python's bytes cost more than the transfer."""
    return memoryview(file.get_stream(start, stop - start).read_buffer(stop - start)).cast("B")


class ArrowBackend:
    """Wraps the user's pyarrow file system. The methods are those of FsspecBackend."""

    def __init__(self, fs: pyarrow.fs.FileSystem) -> None:
        self._fs = fs
        while isinstance(fs, pyarrow.fs.SubTreeFileSystem):
            fs = fs.base_fs
        # Object stores give whole seconds in a single lookup, while some are more precise in a listing.
        self._mtime_unit = 1 if fs.type_name == "local" else 10**9

    def native_path(self, public: str) -> str:
        return public.split("://", 1)[-1].rstrip("/")

    def info(self, path: str) -> PathInfo:
        if (file_info := self._fs.get_file_info(path)).type == pyarrow.fs.FileType.NotFound:
            raise FileNotFoundError(path)
        return self._path_info(file_info)

    def children(self, folder: str, recursive: bool = False) -> list[PathInfo]:
        return list(map(self._path_info, self._fs.get_file_info(pyarrow.fs.FileSelector(folder, recursive=recursive))))

    def find(self, folder: str) -> list[PathInfo]:
        return self.children(folder, recursive=True)

    def reader(self, path: str, size: int) -> Callable[[int, int], Data]:
        return functools.partial(read_range, self._fs.open_input_file(path))

    def write(self, path: str, contents: bytes) -> None:
        with self._fs.open_output_stream(path, compression=None) as stream:
            stream.write(contents)

    def _path_info(self, file_info: pyarrow.fs.FileInfo) -> PathInfo:
        version = "" if file_info.mtime_ns is None else str(file_info.mtime_ns // self._mtime_unit)
        return PathInfo(file_info.path, file_info.size or 0, version, file_info.type == pyarrow.fs.FileType.Directory)
