"""Reading and updating an index file, which many processes may share. docs/formats.md describes its format."""

import gzip
import hashlib
import json
import zlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

import pyarrow as pa

from gpuload.dataset import index_format
from gpuload.dataset.index import SampleCounts, ShardIndex
from gpuload.dataset.index_format import CLUSTERS, FORMAT, INDEXES, SAMPLE_COUNTS, VERSION, Record
from gpuload.errors import DataError, Error, OptionError, warn
from gpuload.parquet.selection import Selection
from gpuload.plan.class_mix import ClassRanges
from gpuload.storage.access import Location, StoreOpener
from gpuload.storage.files import File
from gpuload.storage.listing import FileSelection, Listing


class IndexFile:
    """Holds one listing, which never changes, and the counts of each subset and kind of sample that was made from it.

    A record is looked up by a list of `keys`: its current key, followed by any that earlier releases used.
    """

    def __init__(
        self, location: Location, source: Sequence[Location], file_choice: FileSelection, access: StoreOpener
    ) -> None:
        self._location, self._source, self._access = location, source, access
        self._source_digest = hashlib.sha256(json.dumps([entry.path for entry in source]).encode()).hexdigest()
        self._options = {"split": list(file_choice.wanted_splits), "exclude": list(file_choice.exclude)}
        self._document = self._read()

    def listing(self) -> Listing | None:
        """Return the stored listing, or None if the file does not exist yet."""
        if not self._document:
            return None
        listing = index_format.decode_listing(self._document, self._source, self._access)
        return listing._replace(files=list(map(_with_current_version, listing.files)))

    def create(self, listing: Listing) -> Listing:
        """Write `listing`, unless another process has written one first. Return the one that the file has."""
        source_record = {"first": self._source[0].path, "digest": self._source_digest, **self._options}
        self._write(index_format.encode_listing(listing, self._source, source_record), overwrite=False)
        self._document = self._read()
        return self.listing() or listing

    def index(
        self, keys: Sequence[str], listing: Listing, make_selection: Callable[[pa.Schema], Selection]
    ) -> ShardIndex | None:
        record = self._find(INDEXES, keys)
        return index_format.decode_index(record, listing, make_selection) if record else None

    def add_indexes(self, indexes: Mapping[str, ShardIndex], listing: Listing) -> None:
        file_numbers = {file.path: number for number, file in enumerate(listing.files)}
        self._add(INDEXES, {key: index_format.encode_index(index, file_numbers) for key, index in indexes.items()})

    def sample_counts(self, keys: Sequence[str]) -> SampleCounts | None:
        record = self._find(SAMPLE_COUNTS, keys)
        return index_format.decode_sample_counts(record) if record else None

    def add_sample_counts(self, key: str, counts: SampleCounts) -> None:
        self._add(SAMPLE_COUNTS, {key: index_format.encode_sample_counts(counts)})

    def clustered_columns(self, key: str) -> dict[str, ClassRanges] | None:
        record = self._find(CLUSTERS, [key])
        return index_format.decode_clusters(record) if record else None

    def add_clustered_columns(self, key: str, columns: Mapping[str, ClassRanges]) -> None:
        with suppress(Error):  # a read-only file serves as it is, since this is soon found again
            if self._refresh():
                self._merge_and_write(CLUSTERS, {key: index_format.encode_clusters(columns)})

    def _find(self, section: str, keys: Sequence[str]) -> Record | None:
        # On a miss, read the file again, since another process may have counted meanwhile.
        is_refreshed = keys[0] not in self._document.get(section, {}) and self._refresh()
        records: dict[str, Record] = self._document.get(section, {})
        record = next((records[key] for key in keys if key in records), None)
        if record and is_refreshed and keys[0] not in records:
            # Copy it to the current key, which outlasts an upgrade of pyarrow. A read-only file serves as it is.
            with suppress(Error):
                self._merge_and_write(section, {keys[0]: record})
        return record

    def _add(self, section: str, records: dict[str, Record]) -> None:
        try:
            if self._refresh():
                self._merge_and_write(section, records)
        except Error as error:
            warn(f"The index file does not get these counts, so they will be made again next time. {error}")

    def _refresh(self) -> bool:
        """Read the file again. Return False, and keep what was read before, if it was deleted or made anew."""
        document = self._read()
        if is_same_listing := bool(document) and document["files"] == self._document["files"]:
            self._document = document
        return is_same_listing

    def _merge_and_write(self, section: str, records: dict[str, Record]) -> None:
        """If two processes write at once, one may lose its records. Those are then only counted again."""
        self._document = self._document | {section: self._document.get(section, {}) | records}
        self._write(self._document, overwrite=True)

    def _write(self, document: Record, overwrite: bool) -> None:
        contents = gzip.compress(json.dumps(document, separators=(",", ":")).encode(), 3, mtime=0)
        self._location.store.publish(self._location.path, contents, overwrite)

    def _read(self) -> Record:
        """Return the file's checked contents, or an empty dict if it does not exist."""
        path, store = self._location
        for is_last_try in (False, False, True):  # the file may be replaced between the stat and the read
            try:
                if (file := store.stat(path)) is None:
                    raise OptionError(f"index={path!r} is a folder. Name a file, which need not exist yet.")
                document: Record = json.loads(gzip.decompress(store.read(file, [(0, file.size)])[0]))
                if document["format"] == FORMAT:
                    self._check_version_and_source(document)
                    return document
            except FileNotFoundError:
                return {}
            except (OSError, EOFError, zlib.error, ValueError, KeyError, TypeError) as error:
                if isinstance(error, OptionError) or (is_last_try and isinstance(error, Error)):
                    raise
        raise DataError(f"index={path!r} is damaged, or is not an index file. Delete it, or name another.")

    def _check_version_and_source(self, document: Record) -> None:
        path = self._location.path
        if document["version"] > VERSION:
            raise OptionError(
                f"index={path!r} has format version {document['version']}, and this gpuload reads up to {VERSION}. "
                "Upgrade gpuload."
            )
        if (source := document["source"])["digest"] != self._source_digest:
            raise OptionError(
                f"index={path!r} was made for another source, which starts with {source['first']!r}. Name "
                "another index file, or delete this one to have it made again."
            )
        for option, value in self._options.items():
            if (stored := source.get(option, [])) != value:
                raise OptionError(
                    f"index={path!r} was made with {option}={stored or None!r}, and this has {option}="
                    f"{value or None!r}. Name another index file, or delete this one to have it made again."
                )


def _with_current_version(file: File) -> File:
    """A copy of a local file has another modification time. Its content digest shows whether it is the same file."""
    with suppress(OSError):  # reading the file will explain this
        if file.content_digest and not file.store.remote and (current := file.store.stat(file.path)):
            return replace(file, version=current.version)
    return file
