"""From a source (files, folders, globs or a Delta table) to a list of Parquet files in one fixed order."""

import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import chain, compress, pairwise
from typing import NamedTuple

import pyarrow as pa

from gpuload.errors import OptionError, OptionTypeError, PathError, did_you_mean, listed, warn
from gpuload.storage import names
from gpuload.storage.access import Access, Location
from gpuload.storage.files import File
from gpuload.storage.local import twins
from gpuload.threads import in_parallel

PathLike = str | os.PathLike[str]
Paths = PathLike | Iterable[PathLike]

_REQUESTS = 64
_MAGIC = (b"PAR1", b"PARE")
_DELTA_LOG = re.compile("/_delta_log(/|$)")
_TABLE_MARKS = {
    "Delta": _DELTA_LOG,
    "Hudi": re.compile(r"/\.hoodie(/|$)"),
    "Iceberg": re.compile(r"/metadata/[^/]*\.metadata\.json(\.gz)?$"),
}


class Listing(NamedTuple):
    files: list[File]
    table: pa.Schema | None = None  # these two are a Delta table's
    version: int | None = None


def places_of(source: Paths, access: Access) -> list[Location]:
    if hasattr(source, "batched_output"):  # listing it would read all its rows
        raise OptionTypeError("A source is a path or a URL; got a Petastorm reader. Pass the URL that it was given.")
    entries = list(source) if isinstance(source, Iterable) and not isinstance(source, str | bytes) else [source]
    if not entries:
        raise PathError("The source is an empty list. Give at least one Parquet file, folder or glob.")
    return sorted(map(access.place, entries), key=lambda place: names.natural(place.path))


def list_files(places: Sequence[Location], version: int | None = None) -> Listing:
    """The files are sorted, so that ranks agree however their lists or listings were ordered."""
    threads = _REQUESTS if any(place.store.remote for place in places) else 1
    seen = in_parallel("gpuload-list", threads, _look, places)
    if len(places) == 1 and seen[0].root == places[0].path:
        log = f"{places[0].path}/_delta_log/"
        if any(f"{file.path}/".startswith(log) for file in seen[0].files):
            from gpuload.storage.delta import read_table

            return Listing(*read_table(places[0], seen[0].files, version))
    if version is not None:
        raise OptionError(f"version={version} picks a version of a Delta table, and {places[0].path!r} is not one.")
    files = [file for place, own in zip(places, seen, strict=True) for file in _data(place, own, threads)]
    files.sort(key=lambda file: names.natural(file.path))
    for file, following in pairwise(files):
        if file.path == following.path:
            hint = " A URL's query does not tell files apart." * file.path.startswith("http")
            raise OptionError(f"The source names {file.path!r} twice, which would repeat its rows. Name it once.{hint}")
    if pair := twins(files):  # which may be meant, as a way to weight a file
        warn(f"{pair[0]!r} and {pair[1]!r} are the same file, by a link, so its rows come twice. Leave one out.")
    return Listing(files)


class _Seen(NamedTuple):
    root: str  # the folder that the source spells out
    files: list[File]  # bookkeeping included
    around: Sequence[str] = ()  # what a glob has passed over
    named: bool = False  # the source is this very file


def _look(place: Location) -> _Seen:
    path, store = place
    try:
        file = store.stat(path)
        return _Seen(names.parent(path), [file], named=True) if file else _Seen(path, store.walk(path))
    except FileNotFoundError:
        if not names.GLOB.search(path):
            hint = did_you_mean(path.rpartition("/")[2], store.names(names.parent(path)))
            raise PathError(f"There is no file or folder {path!r}.{hint or ' Check the path.'}") from None
    return _Seen(names.fixed_folder(path), *store.glob(path))


def _data(place: Location, seen: _Seen, threads: int) -> list[File]:
    files, root = seen.files, names.above_partitions(seen.root)
    if not seen.named:
        if not (files := _parquet_files(place, seen, threads)):
            raise PathError(
                f"There is no Parquet file in {place.path!r}. Check the path; names that start with '.' or '_' are "
                "passed over."
            )
        _refuse_tables(place, seen, files, threads)
    return [replace(file, partition=names.partition_of(file.path, root)) for file in files]


def _parquet_files(place: Location, seen: _Seen, threads: int) -> list[File]:
    """By name, so that a damaged file is an error; or by their magic bytes, since Hive and Athena use no suffix."""
    spelled, sure, unsure = set(place.path.split("/")), [], []
    for file in seen.files:
        if any(map(names.is_bookkeeping, set(file.path[len(seen.root) :].split("/")) - spelled)):
            continue
        if names.is_named_as_parquet(file.path):
            sure.append(file)
        elif file.size >= 4 and not names.is_named_as_other(file.path):
            unsure.append(file)
    if blank := [file.path for file in sure if not file.size]:  # Hadoop's writers leave them, but so does a failed copy
        warn(
            f"These files have no bytes, and are passed over: {listed(sorted(blank), 3)}. Check that they had no rows."
        )
    sure = [file for file in sure if file.size]
    found = list(compress(unsure, in_parallel("gpuload-list", threads, _has_magic, unsure)))
    paths = {file.path for file in sure}
    if copies := [file.path for file in found if re.sub(r"(\.[^./~]*|~)$", "", file.path) in paths]:
        warn(
            f"These files are named like backups of others, but are read as data: {listed(sorted(copies), 3)}. If "
            "they repeat rows, move them or end the source in '*.parquet'."
        )
    return [*sure, *found]


def _has_magic(file: File) -> bool:
    return any(file.store.read(file, [(start, start + 4)])[0] in _MAGIC for start in (0, file.size - 4))


def _refuse_tables(place: Location, seen: _Seen, files: list[File], threads: int) -> None:
    """If a folder above the files is a table. A source may start below its log, or match its files alone."""
    parents = {names.parent(file.path) for file in files}
    folders = parents | {folder for own in parents for folder in names.folders_above(own, "")}
    unseen = [own for own in folders if len(names.above_partitions(seen.root)) <= len(own) < len(seen.root)]
    unseen += [f"{names.parent(own)}/metadata" for own in folders if own.endswith("/data")]
    listings = zip(unseen, in_parallel("gpuload-list", threads, place.store.names, unseen), strict=True)
    beside = (f"{folder}/{name}" for folder, own in listings for name in own)
    for path in chain((file.path for file in seen.files), seen.around, beside):
        for kind, mark in _TABLE_MARKS.items():
            if (found := mark.search(path)) and path[: found.start()] in folders:
                fix = "Pass the list of its live files instead, if it has no row-level deletes."
                if mark is _DELTA_LOG:
                    fix = "Pass that folder as the only source, and choose its rows with filters=."
                raise OptionError(
                    f"{path[: found.start()]!r} is {'an' if kind == 'Iceberg' else 'a'} {kind} table, whose files "
                    f"include deleted rows. {fix}"
                )
