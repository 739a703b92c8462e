"""Reads one snapshot of an Iceberg table: its live files, their partition values and their deleted rows.

pyiceberg parses the metadata and plans the scan. All its requests go through our stores, so they have the same options,
retries and errors as those for the data.
"""

import functools
import gzip
import io
import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

from pyiceberg.expressions import AlwaysTrue
from pyiceberg.manifest import DataFileContent, FileFormat, ManifestContent, read_manifest_list
from pyiceberg.table import ManifestGroupPlanner
from pyiceberg.table.metadata import TableMetadataUtil
from pyiceberg.transforms import IdentityTransform
from pyiceberg.types import DoubleType

from gpuload.errors import DataError, Error, OptionError
from gpuload.storage import names
from gpuload.storage.access import Location, StoreOpener
from gpuload.storage.files import File, Partition, find_file
from gpuload.storage.secrets import Url, redact
from gpuload.storage.tables import iceberg_deletes, iceberg_pruning, iceberg_schema
from gpuload.storage.tables.iceberg_source import plain_path, store_kind
from gpuload.threads import thread_map

_REQUESTS = 64
_REWRITE = "Have them merged into Parquet data files, as Spark's rewrite_data_files does."


def read_metadata(file: File) -> Any:
    contents = bytes(file.read(0, file.size))
    with _reading(file.path):
        return TableMetadataUtil.parse_raw(gzip.decompress(contents) if contents[:2] == b"\x1f\x8b" else contents)


class Snapshot(Sequence[File]):
    """The snapshot's data files. They are listed only when they are needed, since `matching` may spare most of them.

    Args:
        metadata: pyiceberg's `TableMetadata`.
        origin: the file that holds it.
        version: the snapshot's id. Without one, this is the current snapshot in the current schema.
    """

    def __init__(self, metadata: Any, origin: Location, access: StoreOpener, version: int | None) -> None:
        self.metadata_path, self._store, self._access = origin.path, origin.store, access
        self._snapshot = metadata.current_snapshot() if version is None else metadata.snapshot_by_id(version)
        if version is not None and not self._snapshot:
            raise OptionError(
                f"The Iceberg table {origin.path!r} has no snapshot {version}, which may have expired. Give version= "
                f"the id of one that it has, such as the current one: {metadata.current_snapshot_id}."
            )
        if metadata.properties.get("encryption.key-id"):
            raise self._unsupported("is encrypted", "Write a plain copy.")
        self.version: int | None = self._snapshot and self._snapshot.snapshot_id
        with _reading(origin.path):
            schema = metadata.schema()
            own_schema = (self._snapshot and metadata.schema_by_id(self._snapshot.schema_id)) or schema
            schema = schema if version is None else own_schema
            self.has_newer_schema: bool = schema.schema_id != own_schema.schema_id
            # pyiceberg binds a filter's names in the current schema, even for an earlier snapshot.
            self._metadata = metadata.model_copy(update={"current_schema_id": schema.schema_id})
            self.schema = iceberg_schema.arrow_schema(schema, metadata.schemas)
            self.column_mapping = iceberg_schema.column_mapping(schema, metadata.name_mapping(), own_schema)
        self._move = self._find_move()

    def __len__(self) -> int:
        return len(self._all_files)

    def __getitem__(self, index: Any) -> Any:
        return self._all_files[index]

    def matching(self, alternatives: Sequence[Sequence[iceberg_pruning.Condition]]) -> list[File]:
        """Return the files in which, by the manifests, a row may meet all the conditions of one of `alternatives`."""
        with _reading(self.metadata_path):
            try:
                tasks = self._plan(iceberg_pruning.row_filter(alternatives, self._metadata))
            except (Error, MemoryError):
                raise
            except Exception:  # pyiceberg cannot evaluate some valid statistics, such as those of a promoted date.
                return self._all_files
            return self._files_of(tasks)

    def new_input(self, location: str) -> "_Input":
        """This is all that pyiceberg's planner asks of a `FileIO`."""
        return _Input(self._find(location))

    @functools.cached_property
    def _all_files(self) -> list[File]:
        with _reading(self.metadata_path):
            return self._files_of(self._plan(AlwaysTrue()))

    def _plan(self, row_filter: Any) -> list[Any]:
        if not self._snapshot:
            return []
        manifests = list(read_manifest_list(self.new_input(self._snapshot.manifest_list)))
        data_entries, delete_entries = list[Any](), list[Any]()

        def admit(entry: Any) -> bool:
            if entry.data_file.content == DataFileContent.EQUALITY_DELETES:
                return False
            self._check_readable(entry.data_file)
            (data_entries if entry.data_file.content == DataFileContent.DATA else delete_entries).append(entry)
            return True

        tasks = list(ManifestGroupPlanner(self._metadata, self, row_filter).plan_files(manifests, admit))
        self._check_equality_deletes(manifests, data_entries)
        iceberg_deletes.add_deletes_of_nan_partitions(tasks, delete_entries, self._metadata.specs())
        return tasks

    def _check_equality_deletes(self, manifests: Sequence[Any], data_entries: Sequence[Any]) -> None:
        """They are listed without the filter, since their values beside the key need not be the deleted rows'."""
        of_deletes = [manifest for manifest in manifests if manifest.content == ManifestContent.DELETES]
        entries = itertools.chain(*ManifestGroupPlanner(self._metadata, self).plan_manifest_entries(of_deletes))
        if file := iceberg_deletes.find_equality_delete(entries, data_entries, self._metadata.specs()):
            raise self._unsupported(f"has equality deletes, as in {Url.parse(file.file_path).public!r}", _REWRITE)

    def _check_readable(self, file: Any) -> None:
        example = f"as in {Url.parse(file.file_path).public!r}"
        if file.file_format not in (FileFormat.PARQUET, FileFormat.PUFFIN):
            raise self._unsupported(f"has {file.file_format.name} files, {example}", _REWRITE)
        if file.key_metadata:
            raise self._unsupported(f"has encrypted files, {example}", "Write a plain copy.")

    def _files_of(self, tasks: Sequence[Any]) -> list[File]:
        threads = _REQUESTS if self._store.remote or store_kind(plain_path(self._metadata.location)) else 1
        delete_files = list({entry.file_path: entry for task in tasks for entry in task.delete_files}.values())

        def read_deletes(entry: Any) -> tuple[str, dict[str, Any]]:
            return entry.file_path, iceberg_deletes.read_positions(self._find(entry.file_path), entry.file_format)

        deletes = dict(thread_map("gpuload-fetch", threads, read_deletes, delete_files))
        key_fields = {number: self._identity_fields(spec) for number, spec in self._metadata.specs().items()}

        def data_file(task: Any) -> File:
            entry, file = task.file, self._find(task.file.file_path)
            if file.size != entry.file_size_in_bytes:
                raise DataError(
                    f"{file.path!r} has {file.size:,} bytes, but had {entry.file_size_in_bytes:,} when it was added to "
                    "its Iceberg table. Restore it, or remove it from the table."
                )
            by_delete_file = (deletes[other.file_path].get(entry.file_path) for other in task.delete_files)
            positions = (rows for rows in by_delete_file if rows is not None)
            return replace(
                file,
                partition=self._partition(entry, key_fields[entry.spec_id]),
                deleted=iceberg_deletes.bitmap_of(positions, entry.record_count),
                column_mapping=self.column_mapping,
            )

        by_path: dict[str, File] = {}
        for file in thread_map("gpuload-list", threads, data_file, tasks):
            if by_path.setdefault(file.path, file) is not file:
                raise DataError(
                    f"The Iceberg table {self.metadata_path!r} names {file.path!r} twice, which would repeat its rows. "
                    "Remove the file from the table, and add it once."
                )
        return [by_path[path] for path in sorted(by_path, key=names.natural_sort_key)]

    def _identity_fields(self, spec: Any) -> dict[int, Any]:
        """Return the columns whose values a spec's partitions hold, by their positions in those.

        Other transforms, such as days or buckets, only help to prune. Their columns are stored in the files.
        """
        columns = {field.field_id: field for field in self._metadata.schema().fields}
        return {
            position: columns[field.source_id]
            for position, field in enumerate(spec.fields)
            if isinstance(field.transform, IdentityTransform) and field.source_id in columns
        }

    def _partition(self, entry: Any, key_fields: dict[int, Any]) -> Partition:
        pairs = []
        for position, field in key_fields.items():
            value = entry.partition[position]
            if value is None or field.field_type != DoubleType():
                pairs.append((field.name, iceberg_schema.value_text(value, field.field_type)))
            elif field.field_id not in (entry.column_sizes or {}):  # If the file stores it, the value is not needed.
                what = f"has {field.name!r} only as a partition of doubles, which pyiceberg rounds to float32"
                raise self._unsupported(what, "Have its files rewritten, as Spark's rewrite_data_files does.")
        return tuple(pairs)

    def _find_move(self) -> tuple[str, str] | None:
        """If the table's folder has been copied or moved, return the folder that its metadata names, and the new one.

        The locations in a table are absolute. The sign of a copy is that the manifest list lies beside the metadata.
        """
        old, new = plain_path(self._metadata.location).rstrip("/"), names.parent(names.parent(self.metadata_path))
        manifest_list = plain_path(self._snapshot.manifest_list) if self._snapshot else ""
        if old != new and names.parent(manifest_list) == f"{old}/metadata":
            with suppress(Error):  # The user may be allowed to read nothing else there.
                if find_file(self._store, new + manifest_list.removeprefix(old)):
                    return old, new
        return None

    def _find(self, location: str) -> File:
        path = plain_path(location)
        if self._move and path.startswith(f"{self._move[0]}/"):
            path, store = self._move[1] + path.removeprefix(self._move[0]), self._store
        elif (
            self._store.remote
            and not self._access.has_filesystem
            and store_kind(path) != store_kind(self.metadata_path)
        ):
            where = f"has files in another kind of store, as in {Url.parse(path).public!r}"
            raise self._unsupported(where, "Rewrite it with all its files in one kind.")
        else:
            path, store = self._access.place(path)
        if file := find_file(store, path):
            return file
        raise DataError(
            f"The Iceberg table {self.metadata_path!r} names {path!r}, which is not there. Its snapshot may have "
            "expired. If so, load the table again, and leave version= out."
        )

    def _unsupported(self, what: str, fix: str) -> OptionError:
        return OptionError(f"The Iceberg table {self.metadata_path!r} {what}, and cannot be read. {fix}")


@dataclass(frozen=True)
class _Input:
    """What pyiceberg's Avro reader asks of an `InputFile`."""

    file: File

    def open(self, seekable: bool = True) -> io.BytesIO:
        return io.BytesIO(self.file.read(0, self.file.size))


@contextmanager
def _reading(metadata_path: str) -> Iterator[None]:
    try:
        yield
    except (Error, MemoryError):
        raise
    except Exception as error:
        # pydantic goes on to quote its input, and a table's properties may hold credentials.
        message = redact(" ".join(str(error).partition("[type=")[0].split())[:500], [])
        raise DataError(
            f"Cannot read the Iceberg table {metadata_path!r}: its metadata is damaged, or uses a feature that "
            f"pyiceberg lacks. pyiceberg said: {f'{type(error).__name__}: {message}'!r}"
        ) from None
