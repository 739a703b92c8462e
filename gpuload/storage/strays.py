"""Separates a folder's data files from the rest, and refuses files that suggest repeated or missing rows."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Sequence
from contextlib import suppress

from gpuload.errors import DataError, ReadError, quoted_list
from gpuload.storage import names
from gpuload.storage.files import File, Unreadable
from gpuload.storage.local import LOCAL
from gpuload.threads import thread_map

# `prepare` keeps this file in its target until that is complete. Its name makes other readers fail on the folder too.
UNFINISHED = "UNFINISHED-gpuload-prepare.parquet"

_MAGIC = (b"PAR1", b"PARE")
_ZEROS = bytes(4)
_HIVE_BUCKET = re.compile(r"[0-9]{6}_[0-9]+($|[_.])|.*bucket[-_][0-9]{5}")
_NUMBERED = re.compile("(.*)-([0-9]{5})-of-([0-9]{5})[^/]*$")
_NUMBER = re.compile("[0-9a-f]*[0-9][0-9a-f]*")

# People, editors and file managers add these marks to a copy's name. Hive's `_copy_1` is not one: it holds new rows.
_BACKUP = "(?:bak|bkp|backup|old|orig|original|copy|save)"
_COPY_MARK = re.compile(
    rf"""
    ^copy\ of\ (?=.)
    | (?: \ ?\([0-9]+\)                         # part (1)
        | \ \([^()]*copy[^()]*\)                # part (conflicted copy)
        | (?:\ -)?\ copy\ [0-9]+                # part copy 2
        | (?:\ -\ |[-_.\ ]){_BACKUP}[0-9]*      # part_old
        | ~
      )+ (?=\.|$)
    """,
    re.IGNORECASE | re.VERBOSE,
)
_BACKUP_FOLDER = re.compile(rf"{_BACKUP}s?", re.IGNORECASE)
_BACKUP_SUFFIX = re.compile(rf"(\.{_BACKUP}|~)$", re.IGNORECASE)
# These weaker signs count only if the bytes agree: such a word anywhere, or a number after a space.
_COPY_HINT = re.compile(rf"(?<![a-z=])(?:{_BACKUP}s?|te?mp)(?![a-z])| [0-9]+\.[a-z]+$|\.pa?r?q$", re.IGNORECASE)
_COMPARED_BYTES = 64 << 10
_AFTER_PARQUET = re.compile(r"(.*\.(?:parquet|parq|pq))[^a-z]", re.IGNORECASE)


def data_files(files: Sequence[File], threads: int) -> list[File]:
    """Return the files that are named as Parquet or have its magic bytes, since Hive and Athena write no suffix."""
    candidates = [file for file in files if not names.is_named_as_non_data(file.path)]
    for file in candidates:
        if isinstance(file, Unreadable):
            raise ReadError(f"Cannot read {file.path!r}: {file.reason}. Mend it, or {_exclude_hint(file)}.")
    unsure = [file for file in candidates if file.size and not names.is_named_as_parquet(file.path)]
    magic = dict(zip(unsure, thread_map("gpuload-list", threads, _magic_bytes, unsure), strict=True))
    data = [file for file in candidates if file.size and (file not in magic or not magic[file].isdisjoint(_MAGIC))]
    _check_failed_writes(sorted(set(candidates) - set(data)), data, magic)
    return data


def check_finished(paths: Iterable[str], folders: Container[str]) -> None:
    """Raise if `paths` show that one of `folders` is an output that `prepare` has not completed."""
    for path in paths:
        if names.basename(path) == UNFINISHED and names.parent(path) in folders:
            raise DataError(
                f"{names.parent(path)!r} is an unfinished output of prepare, so rows would be missing. Wait for that "
                "call to end. If it has stopped, call prepare again in the same way, and it will go on."
            )


def check_copies(files: Sequence[File], root: str) -> None:
    """Refuse a file that is named as a copy of another below `root`."""
    by_path = {file.path[len(root) + 1 :]: file for file in files}
    by_stem = {_stem(path): file for path, file in by_path.items() if names.is_named_as_parquet(path)}
    by_size = defaultdict[int, list[File]](list)
    for file in files:
        by_size[file.size].append(file)
    for path, file in sorted(by_path.items()):
        if original := _original_by_name(path, by_path, by_stem) or _original_by_content(
            path, file, by_size[file.size]
        ):
            what = f"a copy of {original.path!r}, so their rows would come twice"
        elif _BACKUP_SUFFIX.search(path):
            what = "a backup, but holds Parquet and would be read as data"
        else:
            continue
        raise DataError(
            f"{file.path!r} is named like {what}. Move it away, or {_exclude_hint(file)}. If it is data of its own, "
            "rename it, or list the files one by one as the source."
        )


def check_numbering(data: Sequence[File], listed_files: Sequence[File]) -> None:
    """Refuse a gap among files named like `train-00000-of-00003`.

    Files may be missing at either end, because people download only a few on purpose. An excluded file is no gap.
    """
    present = _numbers_by_series(listed_files)
    for (prefix, total), numbers in _numbers_by_series(data).items():
        if gaps := set(range(min(numbers), max(numbers))) - present[prefix, total]:
            raise DataError(
                f"There is no {f'{prefix}-{min(gaps):05}-of-{total}'!r} between the shards before and after it, so its "
                "rows would be missing. Download it, or end the source in '/**/*.parquet' to read those that are there."
            )


def check_links(files: Sequence[File]) -> None:
    """Refuse two local paths that links make into one file."""
    alike = Counter((file.size, file.version) for file in files)
    by_inode: dict[tuple[int, int], File] = {}
    for file in files:
        if file.store is LOCAL and alike[file.size, file.version] > 1:
            with suppress(OSError):  # Reading the file will report this.
                status = os.stat(file.path)
                if status.st_ino and (first := by_inode.setdefault((status.st_dev, status.st_ino), file)) is not file:
                    target, link = (file, first) if os.path.islink(first.path) else (first, file)
                    raise DataError(
                        f"{target.path!r} and {link.path!r} are the same file, by a link, so its rows would come "
                        f"twice. Remove the link, or leave one out: Dataset(source, exclude={link.path!r}). To weight "
                        "data, use Mix."
                    )


def _numbers_by_series(files: Sequence[File]) -> dict[tuple[str, str], set[int]]:
    """Group the numbers of files named like `prefix-00000-of-total` by their prefix and total."""
    numbers = defaultdict[tuple[str, str], set[int]](set)
    for match in filter(None, (_NUMBERED.match(file.path) for file in files)):
        numbers[match[1], match[3]].add(int(match[2]))
    return numbers


def _magic_bytes(file: File) -> set[bytes]:
    """Return the first four bytes, and also the last four unless the first show that the file is Parquet."""
    head = bytes(file.read(0, min(4, file.size)))
    return {head} if head in _MAGIC else {head, _last_bytes(file, 4)}


def _last_bytes(file: File, count: int) -> bytes:
    return bytes(file.read(max(0, file.size - count), file.size))


def _check_failed_writes(others: list[File], data: list[File], magic: dict[File, set[bytes]]) -> None:
    """Refuse a file that holds no Parquet, if its name or its zeros show that it was meant to."""
    if not others:
        return
    data_name_patterns = {_NUMBER.sub("0", names.basename(file.path)) for file in data}
    folders = {folder for file in data for folder in names.folders_above(file.path, "")}
    failed = []
    for file in others:
        name = names.basename(file.path)
        is_bucket = bool(_HIVE_BUCKET.match(name))
        is_part = names.is_named_as_parquet(name) or _NUMBER.sub("0", name) in data_name_patterns
        if file.size:
            has_failed = is_part or is_bucket or ("." not in name and magic[file] == {_ZEROS})
        else:  # Hive leaves a bucket with no rows empty, and some stores mark a folder with an empty file.
            has_failed = is_part and not is_bucket and file.path not in folders
        if has_failed:
            failed.append(file)
    if failed:
        first, more = failed[0], [file.path for file in failed[1:]]
        state = "is empty" if not first.size else "is all zeros" if magic[first] == {_ZEROS} else "is not Parquet"
        also = f" The same goes for {quoted_list(more, 3)}." if more else ""
        raise DataError(
            f"{first.path!r} {state}, as after a failed copy or write, so its rows would be missing. Write it again, "
            f"or {_exclude_hint(first)}.{also}"
        )


def _original_by_name(path: str, by_path: dict[str, File], by_stem: dict[str, File]) -> File | None:
    """Return the file that `path` is named as a copy of, if there is one."""
    file, (*folders, name) = by_path[path], path.split("/")
    plain_names = [_COPY_MARK.sub("", name)]
    if not names.is_named_as_parquet(name) and (match := _AFTER_PARQUET.match(name)):
        plain_names.append(match[1])
    for plain_path in ("/".join([*folders, plain_name]) for plain_name in plain_names if plain_name != name):
        if original := by_path.get(plain_path) or by_stem.get(plain_path):
            return original
    for number, folder in enumerate(folders):
        renamed = [] if _BACKUP_FOLDER.fullmatch(folder) else [_COPY_MARK.sub("", folder)]
        original = by_path.get("/".join([*folders[:number], *renamed, *folders[number + 1 :], name]))
        # A partition's value may look like anything, so there the name alone proves little.
        if original and original is not file and (not names.is_partition_name(folder) or original.size == file.size):
            return original
    return None


def _original_by_content(path: str, file: File, same_size: list[File]) -> File | None:
    """If `path` hints at a copy, find a file whose name is part of its name and that ends in the same bytes."""
    name, hints = names.basename(path), len(_COPY_HINT.findall(file.path))
    if not _COPY_HINT.search(path) or _HIVE_BUCKET.match(name):
        return None
    for other in same_size:
        other_name = names.basename(other.path)
        is_candidate = len(_COPY_HINT.findall(other.path)) < hints and (_stem(other_name) or other_name) in name
        if is_candidate and _last_bytes(other, _COMPARED_BYTES) == _last_bytes(file, _COMPARED_BYTES):
            return other
    return None


def _stem(path: str) -> str:
    return path.rpartition(".")[0]


def _exclude_hint(file: File) -> str:
    return f"leave it out with Dataset(source, exclude={file.path!r})"
