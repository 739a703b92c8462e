"""Finds the store for a path or URL, given the options `storage_options` and `filesystem`."""

import os
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from gpuload.errors import OptionError, OptionTypeError, PathError
from gpuload.storage.files import Store
from gpuload.storage.local import LOCAL, path_in_url
from gpuload.storage.secrets import Url, secrets_in_options

if TYPE_CHECKING:
    from gpuload.storage.backends import ArrowBackend, FsspecBackend
    from gpuload.storage.remote import RemoteStore

_PACKAGE_BY_PROTOCOL = {
    "s3": "s3fs",
    "s3a": "s3fs",
    "gs": "gcsfs",
    "gcs": "gcsfs",
    "hf": "huggingface_hub",
    **dict.fromkeys(("az", "abfs", "abfss"), "adlfs"),
    **dict.fromkeys(("http", "https"), "aiohttp requests"),
}


class Location(NamedTuple):
    path: str  # without credentials, so it may be shown and stored
    store: Store


class StoreOpener:
    """Opens stores with one set of options. Paths with the same origin and credentials share a store."""

    def __init__(self, options: Mapping[str, Any] | None = None, filesystem: Any = None) -> None:
        if options is not None and not isinstance(options, Mapping):
            raise OptionTypeError(f"storage_options must be a dict; got a {type(options).__name__}.")
        if options and filesystem is not None:
            raise OptionError("storage_options makes a file system, and filesystem gives one. Pass only one.")
        self._options, self._filesystem = options or {}, filesystem
        self._stores: dict[tuple[str, ...], RemoteStore] = {}

    @property
    def has_filesystem(self) -> bool:
        return self._filesystem is not None

    def place(self, entry: object, what: str = "A source", by_url: bool = False) -> Location:
        """Resolve a path or URL. `what` names it in errors.

        With `by_url`, a plain path is local even if the user has passed a file system.
        """
        text = os.fspath(entry) if isinstance(entry, os.PathLike) else entry
        if not isinstance(text, str):
            hint = " To join data sets, list their paths, or use Mix." if type(entry).__name__ == "Dataset" else ""
            raise OptionTypeError(f"{what} is a path or a URL; got {type(entry).__name__}.{hint}")
        protocol, is_url, rest = text.partition("://")
        if not (rest if is_url else text):
            raise PathError(f"{what} is an empty string. Give a path or a URL.")
        if is_url and "::" in text.partition("?")[0].replace("[::", ""):
            raise OptionError(f"{what} cannot be a chain of URLs. Make that file system, and pass it as filesystem=.")
        uses_filesystem = self._filesystem is not None and (is_url or not by_url)
        if not uses_filesystem and (not is_url or protocol in ("file", "local")):
            path = path_in_url(re.sub("^localhost/", "/", rest)) if is_url else text
            return Location(os.path.abspath(os.path.expanduser(path)), LOCAL)

        from gpuload.storage.remote import RemoteStore  # Local data should not wait for these imports.

        url = Url.parse(text)
        origin = (*url.public.split("/")[:3], url.login, url.query)
        if origin not in self._stores:
            secrets = [*url.secrets(), *secrets_in_options(getattr(self._filesystem, "storage_options", self._options))]
            self._stores[origin] = RemoteStore(self._backend(url, protocol), url, secrets)
        return Location(self._stores[origin].canonical(url.public), self._stores[origin])

    def _backend(self, url: Url, protocol: str) -> "FsspecBackend | ArrowBackend":
        import fsspec
        import pyarrow.fs

        from gpuload.storage.backends import ArrowBackend, FsspecBackend

        if isinstance(filesystem := self._filesystem, pyarrow.fs.FileSystem):
            return ArrowBackend(filesystem)
        if isinstance(filesystem, fsspec.AbstractFileSystem):
            return FsspecBackend(url, {}, filesystem)
        if filesystem is not None:
            raise OptionTypeError(
                f"filesystem must be one of fsspec's or pyarrow's; got a {type(filesystem).__name__}."
            )
        try:
            fsspec.get_filesystem_class(protocol)
        except ImportError as error:
            fix = (
                f"Run: pip install {_PACKAGE_BY_PROTOCOL[protocol]}"
                if protocol in _PACKAGE_BY_PROTOCOL
                else f"fsspec says: {error}"
            )
            raise OptionError(f"Reading {protocol + '://'!r} URLs needs another package. {fix}") from None
        except ValueError:
            raise OptionError(
                f"fsspec knows no {protocol + '://'!r} URLs. Try 's3://', 'gs://', 'az://', 'https://' or 'hf://'."
            ) from None
        if protocol in ("s3", "s3a"):
            from gpuload.storage.s3 import S3Backend

            return S3Backend(url, self._options)
        return FsspecBackend(url, self._options)
