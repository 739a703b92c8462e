"""From a source (files, folders and globs) to a list of Parquet files in one fixed order."""

import glob
import os
import re
from collections.abc import Iterable, Iterator
from itertools import pairwise

from fsspec.core import split_protocol

from gpuload.errors import OptionError, OptionTypeError, PathError, ReadError, did_you_mean
from gpuload.storage.files import File

PathLike = str | os.PathLike[str]
Source = PathLike | Iterable[PathLike]

_SUFFIXES = (".parquet", ".parq", ".pq")
_TABLE_LOGS = {"_delta_log": "Delta", ".hoodie": "Hudi"}


def list_files(source: Source) -> list[File]:
    """The files of `source`, sorted, so that ranks agree however their lists or listings were ordered."""
    entries = list(source) if isinstance(source, Iterable) and not isinstance(source, str | bytes) else [source]
    if not entries:
        raise PathError("The source is an empty list. Give at least one Parquet file, folder or glob.")
    try:
        paths = sorted((path for entry in entries for path in _expand(_local_path(entry))), key=_natural)
        files = [File.at(path) for path in paths]
    except PathError:
        raise
    except OSError as error:
        raise ReadError(f"Cannot read {error.filename!r}: {error.strerror}.") from error
    for path, following in pairwise(paths):
        if path == following:
            raise OptionError(f"The source names {path!r} twice, which would repeat its rows. Name it once.")
    return files


def _natural(path: str) -> tuple[list[list[str | int]], str]:
    """Numbers compare as numbers, so part-2 comes before part-10."""
    names = (re.split("([0-9]+)", name) for name in path.split(os.sep))
    return [[int(word) if i % 2 else word for i, word in enumerate(words)] for words in names], path


def _local_path(entry: object) -> str:
    path = os.fspath(entry) if isinstance(entry, os.PathLike) else entry
    if not isinstance(path, str):
        raise OptionTypeError(
            f"A source is a path to a file, a folder or a glob, or a list of them; got {type(entry).__name__}."
        )
    protocol, rest = split_protocol(path)
    if protocol not in (None, "file", "local"):
        raise OptionError(f"Only local files can be read, not {protocol + '://'!r} URLs. Copy or mount the data.")
    if not rest:
        raise PathError("The source is an empty string. Give a Parquet file, folder or glob.")
    return os.path.expanduser(str(rest))


def _expand(path: str) -> list[str]:
    if os.path.isfile(path):
        return [os.path.abspath(path)]
    if os.path.isdir(path):
        found = list(_walk(path))
    elif re.search(r"[*?[]", path):
        found = list(_match(path))
    else:
        folder, name = os.path.split(os.path.abspath(path))
        hint = did_you_mean(name, os.listdir(folder)) if os.path.isdir(folder) else ""
        raise PathError(f"There is no file or folder {os.path.abspath(path)!r}.{hint or ' Check the path.'}")
    if not found:
        raise PathError(
            f"There is no Parquet file in {os.path.abspath(path)!r}. Check the path; names that start "
            "with '.' or '_' are passed over."
        )
    return list({os.path.abspath(file) for file in found})  # '**' matches a folder and its files too


def _match(pattern: str) -> Iterator[str]:
    spelled = pattern.split(os.sep)
    for match in glob.iglob(pattern, recursive=True):
        if any(_is_bookkeeping(name) and name not in spelled for name in match.split(os.sep)):
            continue
        if os.path.isdir(match):
            yield from _walk(match)
        elif _is_parquet(match):
            yield match


def _walk(folder: str, above: tuple[str, ...] = ()) -> Iterator[str]:
    real = os.path.realpath(folder)
    if real in above:  # a link back up the tree
        return
    for name in os.listdir(folder):
        path = os.path.join(folder, name)
        if name in _TABLE_LOGS:
            raise OptionError(
                f"{folder!r} is a {_TABLE_LOGS[name]} table, whose files include deleted rows. Pass the list of "
                "its live files instead."
            )
        if _is_bookkeeping(name):
            continue
        if os.path.isdir(path):
            yield from _walk(path, (*above, real))
        elif _is_parquet(path):
            yield path


def _is_bookkeeping(name: str) -> bool:
    return name.startswith(".") or (name.startswith("_") and "=" not in name)


def _is_parquet(path: str) -> bool:
    """By name, so that a damaged file is an error; or by its first bytes, since Hive uses no suffix."""
    if path.lower().endswith(_SUFFIXES):
        return True
    if not os.path.isfile(path):
        return False
    with open(path, "rb") as file:
        return file.read(4) == b"PAR1"
