"""An Iceberg table's delete files.

Position deletes are read: the Parquet files of format 2, and the deletion vectors of format 3. Equality deletes are
only found, to be refused.
"""

import math
import zlib
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pyiceberg.manifest import DataFileContent, FileFormat
from pyiceberg.table.deletion_vector import deletion_vectors_from_puffin_file
from pyiceberg.table.puffin import PuffinFile
from pyiceberg.transforms import VoidTransform

from gpuload.arrays import Ints
from gpuload.errors import DataError, Error, one_line
from gpuload.storage.files import File, deleted_bitmap


def read_positions(file: File, file_format: Any) -> dict[str, Ints]:
    """Return the rows that a delete file deletes, by the data file's location as the table spells it."""
    contents = bytes(file.read(0, file.size))
    try:
        return _read_vectors(contents) if file_format == FileFormat.PUFFIN else _read_parquet(contents)
    except (Error, MemoryError):
        raise
    except Exception as error:
        raise DataError(
            f"Cannot read the Iceberg table's delete file {file.path!r}: it is cut short or damaged. Restore it. The "
            f"reader said: {one_line(error)!r}"
        ) from None


def bitmap_of(positions: Iterable[Ints], rows: int) -> bytes:
    """Return the value of `File.deleted` for a data file of so many rows."""
    if not (parts := [part[part < rows] for part in positions]):
        return b""
    is_deleted = np.zeros(rows, bool)
    is_deleted[np.concatenate(parts)] = True
    return deleted_bitmap(is_deleted)


def find_equality_delete(deletes: Iterable[Any], data: Iterable[Any], specs: Mapping[int, Any]) -> Any:
    """Given the manifests' entries, return a file of equality deletes that applies to some data file, or None.

    It applies to the older files of its partition, or of the whole table if it has none. Compaction often leaves behind
    files that apply to nothing.
    """
    equality = [entry for entry in deletes if entry.data_file.content == DataFileContent.EQUALITY_DELETES]
    oldest: dict[object, float] = {}  # the least sequence number in each partition, and for None in the whole table
    for entry in data if equality else ():
        for scope in None, _partition_of(entry.data_file, specs):
            oldest[scope] = min(oldest.get(scope, math.inf), entry.sequence_number or 0)
    for entry in equality:
        if entry.sequence_number > oldest.get(_partition_of(entry.data_file, specs), math.inf):
            return entry.data_file
    return None


def add_deletes_of_nan_partitions(tasks: Iterable[Any], deletes: Iterable[Any], specs: Mapping[int, Any]) -> None:
    """pyiceberg finds a scan task's delete files by comparing partitions, so it misses those of one that has a NaN."""
    by_partition = defaultdict[object, set[Any]](set)
    for file in (entry.data_file for entry in deletes):
        values = (file.partition[position] for position in range(len(specs[file.spec_id].fields)))
        if any(isinstance(value, float) and math.isnan(value) for value in values):
            by_partition[_partition_of(file, specs)].add(file)
    for task in tasks if by_partition else ():
        task.delete_files = task.delete_files | by_partition[_partition_of(task.file, specs)]


def _partition_of(file: Any, specs: Mapping[int, Any]) -> object:
    if all(isinstance(field.transform, VoidTransform) for field in specs[file.spec_id].fields):
        return None
    return file.spec_id, repr(file.partition)  # as text, a NaN is equal to itself


def _read_parquet(contents: bytes) -> dict[str, Ints]:
    reader = pq.ParquetFile(pa.BufferReader(contents), read_dictionary=["file_path"], page_checksum_verification=True)
    table = reader.read(["file_path", "pos"], use_threads=False).unify_dictionaries()
    locations, positions = table["file_path"].combine_chunks(), table["pos"].combine_chunks().to_numpy()
    if (positions < 0).any():
        raise ValueError("a position is negative")
    numbers = locations.indices.to_numpy()
    ends = np.bincount(numbers, minlength=len(locations.dictionary)).cumsum()
    by_location = np.split(positions[np.argsort(numbers, kind="stable")], ends)[:-1]
    return dict(zip(locations.dictionary.to_pylist(), by_location, strict=True))


def _read_vectors(contents: bytes) -> dict[str, Ints]:
    """The file may also hold a vector that has been replaced. That does no harm, as its successor must include it."""
    puffin = PuffinFile(contents)
    for blob in map(puffin.get_blob_payload, puffin.footer.blobs):
        if zlib.crc32(blob[4:-4]) != int.from_bytes(blob[-4:]):  # pyiceberg does not check this
            raise ValueError("a deletion vector has a wrong checksum")
    return {
        vector.referenced_data_file: np.array(vector.to_vector().to_pylist(), np.int64)
        for vector in deletion_vectors_from_puffin_file(puffin)
    }
