"""Footer: a Parquet file's parsed and checked metadata, and the digests that identify the file."""

import functools
import hashlib
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from gpuload.errors import DataError, one_line, quoted_list
from gpuload.parquet.file_schema import FileSchema, UnindexedParquetFile, parse_with_pyarrow
from gpuload.parquet.footer_fetch import DATA_TAIL_BYTES, fetch_footer, remember_footer
from gpuload.storage.files import Data, File, Range, file_error_context
from gpuload.storage.tables.column_mapping import ColumnMapping, default_text
from gpuload_kernels import thrift

# Saved states, index files and caches depend on these two, through `Footer.content_digest`.
_PROBE_BYTES, _PROBES = 1024, 2
_EMPTY_LIST = b"\x0c"  # of structs, in Thrift


class Footer:
    """Making one reads the footer, and checks it against any digests that `file` already has.

    Attributes:
        raw: the footer's bytes, up to the end of the file.
        rows: the number of rows in each row group.
        leaves: for each column's name, the numbers of its leaf columns.
        chunks: the metadata of the column chunks, indexed by row group, by leaf, and by a field of `thrift`.
        footer_digest: a digest of `raw`.
        content_digest: a digest that covers some of the data too, and identifies the file.
    """

    def __init__(self, file: File) -> None:
        self.file, self._metadata = file, None
        with file_error_context(file):
            self.raw, data_tail, remembered_digest, whole_file = fetch_footer(file)
            self.footer_digest = _digest(self.raw)
            if file.footer_digest and file.footer_digest != self.footer_digest:
                raise file.changed_error()
            structs, _ = parse_thrift(memoryview(self.raw)[:-8], thrift.FILE)
            self._parquet_schema = self.bytes_at(structs[0, thrift.SCHEMA])
            self._key_values = int(structs[0, thrift.KEY_VALUES])
            self.file_schema = shared = self._shared_schema(structs)
            self.schema, self.types, self.leaves = shared.schema, shared.types, shared.leaf_numbers
            self.rows: list[int] = structs[structs[:, 0] == thrift.GROUP, thrift.GROUP_ROWS].tolist()
            self.chunks = self._checked_chunks(structs)
            self.content_digest = remembered_digest or _digest(data_tail, self.raw, *self._read_probes(whole_file))
        if file.content_digest and file.content_digest != self.content_digest:
            raise file.changed_error()
        if not remembered_digest:
            remember_footer(file, self.raw, self.content_digest)

    @property
    def nbytes(self) -> int:
        return len(self.raw)

    @property
    def metadata(self) -> pq.FileMetaData:
        """pyarrow's view of the footer. Asking it about a column chunk can abort the process, so use `chunks`."""
        if self._metadata is None:
            with file_error_context(self.file):
                if (metadata := parse_with_pyarrow(self._raw_for_pyarrow()).metadata).num_row_groups != len(self.rows):
                    raise pa.ArrowInvalid("The footer's row groups do not add up.")
            self._metadata = metadata
        return self._metadata

    def schema_key(self) -> tuple[bytes | None, bytes]:
        """Return a key that is equal for files with the same columns and types, whatever their other metadata."""
        return self._parquet_schema, self.file_schema.serialised_types

    def leaves_of(self, names: Iterable[str]) -> list[int]:
        """List the numbers of these columns' leaves. A column that the file lacks has none."""
        return [leaf for name in names for leaf in self.leaves.get(name, ())]

    def value_if_missing(self, name: str) -> str | None:
        """Return as text what a column that the file lacks holds: its partition's value, its default, or a null."""
        return dict(self.file.partition).get(name, default_text(self.file.defaults, name))

    def byte_ranges(self, group: int, names: Iterable[str]) -> list[Range]:
        """List where the chunks of these columns lie in the file, in order."""
        return self.leaf_ranges(group, self.leaves_of(names))

    def leaf_ranges(self, group: int, leaves: Sequence[int]) -> list[Range]:
        starts, sizes = chunk_extents(self.chunks[group, leaves], self.file)
        return sorted(zip(starts.tolist(), (starts + sizes).tolist(), strict=True))

    def bytes_at(self, reference: int) -> bytes | None:
        """Look up a string field of `chunks`, which holds only its position and length. None if it is not set."""
        start, length = divmod(int(reference), 1 << thrift.LENGTH_BITS)
        return self.raw[start : start + length] if start > 0 else None

    def open(self, source: Any, int96_unit: str = "us", **options: Any) -> pq.ParquetFile:
        """Open the file without parsing its footer again. In nanoseconds, INT96 wraps around after the year 2262."""
        return UnindexedParquetFile(
            source,
            metadata=self.metadata,
            pre_buffer=False,
            coerce_int96_timestamp_unit=int96_unit,
            page_checksum_verification=True,
            **options,
        )

    def _raw_for_pyarrow(self) -> bytes:
        """Leave out a mapped file's key-value metadata, which describes its columns under their old names.

        Without the writer's Arrow schema, the columns are also read in the table's own types, and need no conversion.
        """
        if not self.file.column_mapping or self._key_values <= 0:
            return self.raw
        start, length = divmod(self._key_values, 1 << thrift.LENGTH_BITS)
        body = self.raw[:start] + _EMPTY_LIST + self.raw[start + length : -8]
        return body + len(body).to_bytes(4, "little") + self.raw[-4:]

    def _shared_schema(self, structs: Any) -> FileSchema:
        """Files that have the same schema share one FileSchema, which saves most of the parsing."""
        key_values = self.bytes_at(self._key_values)
        slot = _schema_slot(self._parquet_schema, key_values, self.file.column_mapping)
        if not slot:
            elements = structs[structs[:, 0] == thrift.ELEMENT]
            child_counts, is_from_spark = (
                elements[:, thrift.CHILDREN].tolist(),
                b"org.apache.spark." in (key_values or b""),
            )
            try:
                slot.append(FileSchema(self.file, child_counts, self._raw_for_pyarrow(), is_from_spark))
            except pa.ArrowNotImplementedError as error:
                raise self._unsupported_type_error(elements, error) from error
        return slot[0]

    def _unsupported_type_error(self, elements: Any, error: Exception) -> DataError:
        what = f"a column of a type that pyarrow cannot read: {one_line(error)!r}"
        # pyarrow does not say which column it is. Polars stores a 128-bit integer as 16 bytes with no annotation.
        suspects = (elements[:, thrift.TYPE_LENGTH] == 16) & (elements[:, thrift.CONVERTED_TYPE] < 0)
        if "more than 64 bits" in str(error) and suspects.any():
            names = ((self.bytes_at(name) or b"").decode(errors="replace") for name in elements[suspects, thrift.NAME])
            what = (
                f"a 128-bit integer (Polars' Int128) in column {quoted_list(names)}, and pyarrow cannot read that type"
            )
        return DataError(f"{self.file.path!r} has {what}. Write it as another type, such as Int64, Decimal or String.")

    def _checked_chunks(self, structs: Any) -> Any:
        """Arrange the column chunks by row group and leaf, and check that the three counts of rows agree."""
        chunks, rows = structs[structs[:, 0] == thrift.CHUNK], np.array(self.rows, np.int64)
        if len(chunks) != len(rows) * len(self.file_schema.leaves):
            raise pa.ArrowInvalid("The footer's row groups do not match its schema.")
        if any(map(self.bytes_at, set(chunks[:, thrift.OTHER_FILE].tolist()))):
            raise DataError(f"{self.file.path!r} only describes other files. Give their folder as the source.")
        if (total := int(structs[0, thrift.FILE_ROWS])) not in (0, sum(self.rows)):  # some old writers leave it at 0
            raise pa.ArrowInvalid(f"The footer counts {total} rows in all, but {sum(self.rows)} in its row groups.")
        chunks = chunks.reshape(len(rows), len(self.file_schema.leaves), thrift.FIELDS)
        surplus = chunks[:, :, thrift.VALUES] - rows[:, None]
        if (rows < 0).any() or (surplus < 0).any() or surplus[:, ~self.file_schema.is_repeated].any():
            raise pa.ArrowInvalid("The footer's counts of rows and of values disagree.")
        return chunks

    def _read_probes(self, whole_file: bytes) -> Sequence[Data]:
        """Read the first bytes of the last row group's largest chunks, unless the data's tail has chunks as large.

        The tail alone often stays the same when rows are reordered. It may be a constant column, a row number, Bloom
        filters, or indices into a dictionary of distinct values, which count 0, 1, 2.
        """
        group = max((number for number, rows in enumerate(self.rows) if rows), default=None)
        if group is None or not len(chunks := self.chunks[group]):
            return []
        sizes, starts = chunks[:, thrift.STORED_BYTES], chunk_starts(chunks)
        is_in_tail = starts >= self.file.size - len(self.raw) - DATA_TAIL_BYTES
        if np.count_nonzero(is_in_tail & (sizes >= sizes.max() // 2)) >= _PROBES:
            return []
        largest = np.argsort(-sizes, kind="stable")[:_PROBES]
        probe_starts = starts[largest[~is_in_tail[largest]]].clip(0, self.file.size).tolist()
        ranges = [(start, min(start + _PROBE_BYTES, self.file.size)) for start in probe_starts]
        if whole_file or not ranges:
            return [whole_file[start:stop] for start, stop in ranges]
        return self.file.store.read(self.file, ranges)


def parse_thrift(data: bytes | memoryview, root: int) -> tuple[Any, int]:
    """Parse the struct at the start of `data`. Return the table that `thrift.walk` makes of it, and its size."""
    array, stack = np.frombuffer(data, np.uint8), np.empty(thrift.STACK, np.int64)
    array.flags.writeable = False  # so that one compiled copy of the kernel serves
    rows = 1 + len(array) // 48 if root == thrift.FILE else 1  # a guess, which usually saves the second walk
    for _ in range(2):
        table = np.full((rows, thrift.FIELDS), -1)
        rows, size = thrift.walk(array, root, table, stack)
        if size < 0 or rows > 10**5 + len(array) // 16:
            raise pa.ArrowInvalid("Its Thrift metadata does not parse.")
        if rows <= len(table):
            break
    return table[:rows], size


@functools.lru_cache(8)
def _schema_slot(schema: bytes | None, key_values: bytes | None, mapping: ColumnMapping | None) -> list[FileSchema]:
    """Return the list, empty at first, in which callers keep what they have parsed from these bytes.

    Parsing needs the whole footer, which must not become part of the key. `lru_cache` is safe for threads without a
    lock that a fork could leave held, and a race only costs a second parse.
    """
    return []


def chunk_starts(chunks: Any) -> Any:
    data, dictionary = chunks[:, thrift.DATA_PAGE], chunks[:, thrift.DICTIONARY_PAGE]
    return np.where((dictionary > 0) & (dictionary < data), dictionary, data)


def chunk_extents(chunks: Any, file: File) -> tuple[Any, Any]:
    """Return the chunks' starts and sizes, which are checked."""
    starts, sizes = chunk_starts(chunks), chunks[:, thrift.STORED_BYTES]
    if ((starts < 0) | (sizes < 0) | (sizes > file.size - starts)).any():
        raise pa.ArrowInvalid("A column chunk lies outside the file.")
    return starts, sizes


def _digest(*parts: Data) -> int:
    """The result is never 0, which stands for an unknown digest."""
    return int.from_bytes(hashlib.sha256(b"".join(parts)).digest()[:7]) | 1
