"""Turns a source (files, folders, globs or a table) into a list of Parquet files in one fixed order."""

import importlib
import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from itertools import compress, pairwise, product
from types import ModuleType
from typing import Any, NamedTuple

import pyarrow as pa

from gpuload.errors import DataError, OptionError, OptionTypeError, PathError, did_you_mean
from gpuload.storage import names, splits, strays
from gpuload.storage.access import Location, StoreOpener
from gpuload.storage.files import File, find_file
from gpuload.storage.local import local_glob_root
from gpuload.storage.tables import commit_logs
from gpuload.storage.tables.iceberg_source import (
    METADATA_FILE,
    IcebergTable,
    current_metadata_file,
    is_table_object,
    plain_path,
)
from gpuload.threads import thread_map

PathLike = str | os.PathLike[str]
Paths = PathLike | Iterable[PathLike] | IcebergTable  # all that a source may be

_REQUESTS = 64


class _TableFormat(NamedTuple):
    name: str  # with its article, for messages
    metadata_path: re.Pattern[str]
    fix: str = "Such tables cannot be read yet: write its rows as plain Parquet, with Spark or its own Python package."


_DELTA = _TableFormat(
    "a Delta",
    re.compile("/_delta_log(/|$)"),
    fix="Pass that folder as the only source, and choose its rows with filters=.",
)
_HUDI = _TableFormat("a Hudi", re.compile(r"/\.hoodie(/|$)"))
_ICEBERG = _TableFormat(
    "an Iceberg",
    re.compile(f"/metadata/[^/]*{METADATA_FILE.pattern}"),
    fix="Pass the table or its metadata file as the only source, and choose its rows with filters=.",
)


class Listing(NamedTuple):
    files: Sequence[File]  # a `tables.iceberg.Snapshot` lists them when it is first asked
    # Only a Delta or an Iceberg table has a schema and a version.
    table: pa.Schema | None = None
    version: int | None = None
    # For Iceberg: the metadata file and the option `version` that give these rows and this schema again.
    iceberg_source: tuple[str, int | None] | None = None


class FileSelection(NamedTuple):
    """The options `split` and `exclude`."""

    splits: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()

    @classmethod
    def checked(cls, split: object, exclude: object) -> "FileSelection":
        patterns: list[Any] = [] if exclude is None else [exclude]
        if isinstance(exclude, Iterable) and not isinstance(exclude, str):
            patterns = list(exclude)
        if not all(isinstance(pattern, str | os.PathLike) for pattern in patterns):
            raise OptionTypeError(f"exclude must be a glob such as '*.bak', or a list of them; got {exclude!r}.")
        normalized = {re.sub(r"^(\./|\*\*/)|/+$", "", os.fspath(pattern)) for pattern in patterns}
        return cls(splits.parse_option(split), tuple(sorted(normalized)))

    @property
    def wanted_splits(self) -> tuple[str, ...]:
        """The splits to select. It is empty if files of any split will do."""
        return () if self.splits == (splits.ALL,) else self.splits

    def excludes(self, path: str, root: str) -> bool:
        """Return whether a pattern matches the file or one of its folders below `root`.

        A pattern may give the name, the path from `root`, the whole path, or the path from the working directory.
        """
        if not self.exclude:
            return False
        paths = [path, *names.folders_above(path, root)]
        spellings = [text for whole_path in paths for text in (names.basename(whole_path), whole_path[len(root) + 1 :])]
        if any(os.path.abspath(pattern) in paths for pattern in self.exclude if "/" in pattern):
            return True
        return any(
            text == pattern or fnmatchcase(text, pattern)
            for pattern in self.exclude
            for text in (paths if pattern.startswith(("/", f"{root}/")) or "://" in pattern else spellings)
        )


def locations_of(source: Paths, access: StoreOpener) -> list[Location]:
    if hasattr(source, "batched_output"):  # Iterating over it would read all its rows.
        raise OptionTypeError("A source is a path or a URL; got a Petastorm reader. Pass the URL that it was given.")
    if is_table_object(source):  # Its folder stands for it, since each commit makes another metadata file.
        return [access.place(plain_path(source.metadata.location))]
    entries = list(source) if isinstance(source, Iterable) and not isinstance(source, str | bytes) else [source]
    if not entries:
        raise PathError("The source is an empty list. Give at least one Parquet file, folder or glob.")
    for entry in entries:
        if type(entry).__module__.startswith("pyiceberg."):
            raise OptionTypeError(
                f"The source has pyiceberg's {type(entry).__name__}. Pass one table by itself, and choose its rows "
                "with filters= and version=. To join tables, use Mix."
            )
    return list(map(access.place, entries))


def list_iceberg_table(table: IcebergTable, access: StoreOpener, choice: FileSelection, version: int | None) -> Listing:
    origin = access.place(plain_path(table.metadata_location))
    return _iceberg_snapshot(table.metadata, origin, access, choice, version)


def list_files(
    locations: Sequence[Location], access: StoreOpener, choice: FileSelection, version: int | None
) -> Listing:
    """List the source's data files. They are sorted, so that ranks agree however their listings were ordered."""
    threads = _REQUESTS if any(location.store.remote for location in locations) else 1
    scans = thread_map("gpuload-list", threads, _scan, locations)
    if len(locations) == 1 and scans[0].root == locations[0].path:
        log = f"{locations[0].path}/_delta_log/"
        if any(f"{file.path}/".startswith(log) for file in scans[0].files):
            return _delta_table(locations[0], scans[0], choice, version)
    if len(locations) == 1 and (file := _iceberg_metadata_file(locations[0], scans[0], version)):
        metadata = _iceberg_reader(file.path).read_metadata(file)
        return _iceberg_snapshot(metadata, Location(file.path, file.store), access, choice, version)
    if version is not None:
        raise OptionError(
            f"version={version} picks a version of a Delta or Iceberg table, and {locations[0].path!r} is not one."
        )

    files, existing_splits = list[File](), set[str]()
    for location, scan in zip(locations, scans, strict=True):
        data = _named_file(scan, choice) if scan.is_single_file else _data_files(location, scan, choice, threads)
        paths, root = [file.path for file in data], names.strip_partitions(scan.root)
        file_splits = splits.splits_of(paths, scan.root)
        if data and (wanted := choice.wanted_splits):
            file_splits = splits.require_splits(location.path, file_splits, root, wanted)
            existing_splits.update(name for split in file_splits if split for name in split.split("/"))
            data = list(compress(data, splits.wanted_mask(paths, file_splits, wanted)))
        elif not choice.splits:
            splits.check_single(location.path, file_splits)
        if scan.root == location.path:  # Only a folder must be complete. A glob skips files on purpose.
            strays.check_numbering(data, scan.files)
        files += [replace(file, partition=names.partition_of(file.path, root)) for file in data]
    splits.check_all_exist(choice.wanted_splits, existing_splits)
    if not files:
        raise PathError(f"exclude={list(choice.exclude)!r} leaves out every file of the source. Narrow it.")

    files.sort(key=lambda file: names.natural_sort_key(file.path))
    for file, following in pairwise(files):
        if file.path == following.path:
            hint = " A URL's query does not tell files apart." if file.path.startswith("http") else ""
            raise OptionError(f"The source names {file.path!r} twice, which would repeat its rows. Name it once.{hint}")
    strays.check_links(files)
    return Listing(files)


class _Scan(NamedTuple):
    """Everything that the store lists for one entry of the source."""

    root: str  # the folder itself, a single file's folder, or the folder at which a glob starts
    files: list[File]  # including bookkeeping files
    nearby_paths: Sequence[str] = ()  # all paths in the folders that a glob went through
    is_single_file: bool = False


def _scan(location: Location) -> _Scan:
    path, store = location
    try:
        file = store.stat(path)
        return _Scan(names.parent(path), [file], is_single_file=True) if file else _Scan(path, store.walk(path))
    except FileNotFoundError:
        root = names.glob_root(path) if store.remote else local_glob_root(path)
        if not names.GLOB.search(path[len(root) :]):
            hint = did_you_mean(names.basename(path), store.names(names.parent(path)))
            raise PathError(f"There is no file or folder {path!r}.{hint or ' Check the path.'}") from None
    return _Scan(root, *store.glob(path))


def _delta_table(location: Location, scan: _Scan, choice: FileSelection, version: int | None) -> Listing:
    from gpuload.storage.tables.delta import read_table

    _check_whole_table(_DELTA, location.path, choice)
    return Listing(*read_table(location, scan.files, version))


def _iceberg_metadata_file(location: Location, scan: _Scan, version: int | None) -> File | None:
    if scan.is_single_file:
        return scan.files[0] if METADATA_FILE.search(location.path) else None
    return current_metadata_file(scan.root, scan.files, version) if scan.root == location.path else None


def _iceberg_snapshot(
    metadata: Any, origin: Location, access: StoreOpener, choice: FileSelection, version: int | None
) -> Listing:
    _check_whole_table(_ICEBERG, origin.path, choice)
    snapshot = _iceberg_reader(origin.path).Snapshot(metadata, origin, access, version)
    return Listing(snapshot, snapshot.schema, snapshot.version, iceberg_source=(origin.path, version))


def _iceberg_reader(path: str) -> ModuleType:
    try:
        return importlib.import_module("gpuload.storage.tables.iceberg")
    except ImportError:
        raise OptionError(
            f"{path!r} is an Iceberg table, whose metadata needs another package. Run: pip install 'pyiceberg>=0.12'"
        ) from None


def _check_whole_table(table_format: _TableFormat, path: str, choice: FileSelection) -> None:
    if choice.wanted_splits or choice.exclude:
        raise OptionError(
            f"{path!r} is {table_format.name} table, whose log says which files it has. Leave split= and exclude= out, "
            "and choose its rows with filters=."
        )


def _named_file(scan: _Scan, choice: FileSelection) -> list[File]:
    (file,) = scan.files
    if METADATA_FILE.search(file.path):
        raise _table_error(_ICEBERG, file.path)
    return [] if choice.excludes(file.path, scan.root) else [file]


def _data_files(location: Location, scan: _Scan, choice: FileSelection, threads: int) -> list[File]:
    """Return the data files of a folder or a glob."""
    names_in_source = set(location.path.split("/"))
    visible = [
        file
        for file in scan.files
        if not any(map(names.is_bookkeeping, set(file.path[len(scan.root) :].split("/")) - names_in_source))
    ]
    wanted = [file for file in visible if not choice.excludes(file.path, scan.root)]
    parents = {names.parent(file.path) for file in wanted if not names.is_named_as_non_data(file.path)}
    folders = parents | {folder for parent in parents for folder in names.folders_above(parent, "")}
    paths = {
        *(file.path for file in scan.files),
        *scan.nearby_paths,
        *_paths_where_logs_may_be(location, scan, folders, threads),
    }
    _refuse_tables(paths, folders)
    strays.check_finished(paths, folders | {scan.root})

    live, absent = commit_logs.committed_files(wanted, paths, location.store, threads)
    if scan.root == location.path:  # Only a folder must be complete. A glob skips files on purpose.
        expected = (path for path in sorted(absent) if path.startswith(f"{scan.root}/"))
        live += [
            _unlisted_file(location, path, absent[path]) for path in expected if not choice.excludes(path, scan.root)
        ]
    if not (files := strays.data_files(live, threads)):
        why = "names that start with '.' or '_' are passed over"
        if len(live) < len(visible):
            why = "exclude= leaves files out" if len(live) == len(wanted) else "its commit log holds no file live"
        raise PathError(f"There is no Parquet file in {location.path!r}. Check the path; {why}.")
    strays.check_copies(files, scan.root)
    return files


def _paths_where_logs_may_be(location: Location, scan: _Scan, folders: set[str], threads: int) -> list[str]:
    """List the folders outside the scan that may hold a table's log. A source may start below its table's folder."""
    outside = [folder for folder in folders if len(names.strip_partitions(scan.root)) <= len(folder) < len(scan.root)]
    outside += [f"{names.parent(folder)}/metadata" for folder in folders if folder.endswith("/data")]  # Iceberg
    listings = zip(outside, thread_map("gpuload-list", threads, location.store.names, outside), strict=True)
    return [f"{folder}/{name}" for folder, listing in listings for name in listing]


def _unlisted_file(location: Location, path: str, log: str) -> File:
    """Look up a file that a commit log names but the listing lacks. It may have been written after the listing."""
    if file := find_file(location.store, path):
        return file
    raise DataError(
        f"The commit log {log!r} names {path!r}, which is not there, so its rows would be missing. Restore it, or "
        f"leave it out with Dataset(source, exclude={path!r})."
    )


def _refuse_tables(paths: Iterable[str], folders: set[str]) -> None:
    """Raise if `paths` show that one of `folders` is a table, which must not be read as plain files."""
    for path, table_format in product(paths, (_DELTA, _HUDI, _ICEBERG)):
        if (match := table_format.metadata_path.search(path)) and path[: match.start()] in folders:
            raise _table_error(table_format, path[: match.start()])


def _table_error(table_format: _TableFormat, path: str) -> OptionError:
    return OptionError(f"{path!r} is {table_format.name} table, whose files include deleted rows. {table_format.fix}")
