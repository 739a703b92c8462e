"""Reading an Iceberg table's position deletes: the Parquet files of format 2, and the deletion vectors of format 3."""

import zlib
from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pyiceberg.manifest import FileFormat
from pyiceberg.table.deletion_vector import deletion_vectors_from_puffin_file
from pyiceberg.table.puffin import PuffinFile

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
