"""Noticing a source file that was edited in its middle, which the digest of its content only samples."""

import functools
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

from gpuload.dataset.runner import FileRunner
from gpuload.digests import json_digest
from gpuload.storage.files import File

_READ_BYTES = 4 << 20


class SourceFiles:
    """A local file is read whole, since a copy has another modification time. A store's own version has to do."""

    def __init__(self, files: Sequence[File], runner: FileRunner) -> None:
        self._files, self._runner = files, runner
        self._paths = json_digest([file.path for file in files])
        self._versions = json_digest([[file.path, file.version] for file in files])

    def record(self) -> dict[str, Any]:
        return {"paths": self._paths, "versions": self._versions, "checksum": self._checksum}

    def differ_from(self, stored: Mapping[str, Any]) -> bool:
        if stored["versions"] == self._versions:
            return False
        if stored["checksum"] and self._checksum:
            return bool(stored["checksum"] != self._checksum)
        return bool(stored["paths"] == self._paths)

    @functools.cached_property
    def _checksum(self) -> str | None:
        if any(file.store.remote for file in self._files):
            return None
        return json_digest(list(self._runner.scan("checksums", _file_checksum, self._files)))


def _file_checksum(threads: int, file: File) -> int:
    checksum = 0
    for start in range(0, file.size, _READ_BYTES):
        checksum = zlib.crc32(file.read(start, min(start + _READ_BYTES, file.size)), checksum)
    file.check_unchanged()
    return checksum
