"""This machine's files."""

import glob
import os
import stat
import uuid
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from gpuload.errors import ReadError, warn
from gpuload.storage.files import Data, File, Range
from gpuload.storage.names import fixed_folder, folders_above, is_bookkeeping, is_named_as_other, is_named_as_parquet


class LocalStore:
    remote = False

    def stat(self, path: str) -> File | None:
        with _translated(path):
            status = os.stat(path)
        if stat.S_ISDIR(status.st_mode):
            return None
        return File(path, status.st_size, str(status.st_mtime_ns), self)

    def walk(self, folder: str) -> list[File]:
        return list(self._walk(folder, ()))

    def glob(self, pattern: str) -> tuple[list[File], list[str]]:
        matches, found = set(map(os.path.abspath, glob.iglob(pattern, recursive=True))), dict[str, File]()
        for path in (own for own in matches if os.path.dirname(own) not in matches):
            file = self._entry(path)
            found |= {own.path: own for own in ([file] if file else self.walk(path))}
        top = fixed_folder(pattern)
        _check_searched(pattern, top)
        folders = {top, *(folder for path in matches for folder in folders_above(path, top))}
        return list(found.values()), [f"{folder}/{name}" for folder in folders for name in self.names(folder)]

    def names(self, folder: str) -> list[str]:
        with suppress(OSError):
            return os.listdir(folder)
        return []

    def read(self, file: File, ranges: Sequence[Range]) -> list[Data]:
        found: list[Data] = []
        try:
            with _translated(file.path), open(file.path, "rb") as opened:
                for start, stop in ranges:
                    opened.seek(start)
                    found.append(opened.read(stop - start))
        except FileNotFoundError:
            raise file.missing() from None
        if [len(part) for part in found] != [stop - start for start, stop in ranges]:
            raise file.changed()
        return found

    def publish(self, path: str, contents: bytes, replace: bool) -> None:
        folder, name = os.path.split(path)
        draft = os.path.join(folder, f".{name}.{uuid.uuid4().hex}.tmp")
        try:
            os.makedirs(folder, exist_ok=True)
            with open(draft, "xb") as opened:
                opened.write(contents)
                opened.flush()
                os.fsync(opened.fileno())
            if not replace:
                with suppress(OSError):  # it is there already, or the file system has no links
                    os.link(draft, path)
                    return
                if os.path.exists(path):
                    return
            os.replace(draft, path)
        except OSError as error:
            raise ReadError(f"Cannot write {path!r}: {error.strerror}.") from error
        finally:
            with suppress(OSError):
                os.remove(draft)

    def _walk(self, folder: str, above: tuple[str, ...]) -> Iterator[File]:
        real = os.path.realpath(folder)
        if real in above:  # a link back up the tree
            return
        with _translated(folder):
            names = os.listdir(folder)
        for name in names:
            path = os.path.join(folder, name)
            file = File(path, 0, "", self) if is_bookkeeping(name) else self._entry(path)
            yield from [file] if file else self._walk(path, (*above, real))

    def _entry(self, path: str) -> File | None:
        try:
            return self.stat(path)
        except FileNotFoundError:  # a dead link, or a file that has just gone
            empty = File(path, 0, "", self)
            if is_named_as_parquet(path):
                raise empty.missing() from None
            _mention_if_dead(path)
            return empty


def twins(files: Sequence[File]) -> tuple[str, str] | None:
    """Two paths that links make into one file, if there are any."""
    alike = Counter((file.size, file.version) for file in files)
    seen: dict[tuple[int, int], str] = {}
    for file in files:
        if file.store is LOCAL and alike[file.size, file.version] > 1:
            with suppress(OSError):  # reading it will tell
                status = os.stat(file.path)
                if status.st_ino and (first := seen.setdefault((status.st_dev, status.st_ino), file.path)) != file.path:
                    return first, file.path
    return None


def _check_searched(pattern: str, top: str) -> None:
    """glob passes over a folder that it cannot list, and so would lose its rows in silence."""
    for above in (top, *folders_above(pattern, top)):
        for path in glob.iglob(above, recursive=True):
            if is_bookkeeping(name := os.path.basename(path)) and name not in pattern.split("/"):
                continue
            if os.path.isdir(path):
                with suppress(FileNotFoundError), _translated(path):
                    os.scandir(path).close()
            elif not is_named_as_parquet(path):
                _mention_if_dead(path)


def _mention_if_dead(path: str) -> None:
    if not is_named_as_other(path) and os.path.islink(path) and not os.path.exists(path):
        warn(f"{path!r} is a link to nothing, and is passed over. If it stands for data, mend it or mount its target.")


@contextmanager
def _translated(path: str) -> Iterator[None]:
    try:
        yield
    except (FileNotFoundError, NotADirectoryError, ValueError):
        raise FileNotFoundError(path) from None
    except OSError as error:
        raise ReadError(f"Cannot read {path!r}: {error.strerror}.") from error


LOCAL = LocalStore()
