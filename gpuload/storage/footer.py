"""A file's footer: fetched in one request, held to limits, and parsed."""

import hashlib
import weakref
import zlib
from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from gpuload.checks import shown_size
from gpuload.errors import DataError, listed
from gpuload.storage.files import File, Range, Store, blaming
from gpuload_kernels import thrift

MOST_FOOTER_BYTES = 256 * 10**6
MOST_NESTING = 64  # levels of Parquet's schema, where a list takes two
_MOST_SCHEMAS = 8
_FIRST_GUESS = 32 << 10
_KEPT_BYTES = 256 << 20  # of a remote store's footers, compressed


class FileSchema:
    """What a footer's schema says. Files that share a schema share one of these, which spares most of the parsing."""

    def __init__(self, file: File, children: list[int], raw: bytes) -> None:
        edges = _leaf_edges(file, children)
        opened = _parsed(raw)
        self.schema, stored = opened.schema_arrow, opened.metadata.schema
        names = self.schema.names
        if (edges[-1], len(edges) - 1) != (len(stored), len(names)):
            raise pa.ArrowInvalid("Its schema does not add up.")
        if twice := [name for name, count in Counter(names).items() if count > 1]:
            raise DataError(f"{file.path!r} has several columns named {listed(twice)}. Write it with distinct names.")
        self.types: dict[str, pa.DataType] = dict(zip(names, self.schema.types, strict=True))
        self.leaves = {name: range(edges[i], edges[i + 1]) for i, name in enumerate(names)}
        self.stored = [
            Leaf(leaf.physical_type, leaf.length, leaf.max_repetition_level > 0)
            for leaf in map(stored.column, range(len(stored)))
        ]


class Leaf(NamedTuple):
    physical_type: str
    length: int
    repeated: bool


class Footer:
    def __init__(self, file: File) -> None:
        self.file, self._metadata = file, None
        with blaming(file):
            self._raw = _tail(file)
            self.seal = int.from_bytes(hashlib.sha256(self._raw).digest()[:7]) | 1
            if file.seal and file.seal != self.seal:
                raise file.changed()
            table = parse(memoryview(self._raw)[:-8], thrift.FILE)[0]
            self.columns = self._columns(table)
            self.schema, self.types, self.leaves = self.columns.schema, self.columns.types, self.columns.leaves
            rows, chunks = table[table[:, 0] == thrift.GROUP, thrift.GROUP_ROWS], table[table[:, 0] == thrift.CHUNK]
            if len(chunks) != len(rows) * len(self.columns.stored):
                raise pa.ArrowInvalid("The footer's row groups do not match its schema.")
            self.rows: list[int] = rows.tolist()
            self.chunks = chunks.reshape(len(rows), len(self.columns.stored), thrift.FIELDS)
            if (rows < 0).any() or (self.chunks[:, :, thrift.VALUES] < rows[:, None]).any():
                raise pa.ArrowInvalid("The footer's counts of rows and of values disagree.")
        if any(map(self.text, set(chunks[:, thrift.OTHER_FILE].tolist()))):
            raise DataError(f"{file.path!r} only describes other files. Give their folder as the source.")

    @property
    def nbytes(self) -> int:
        return len(self._raw)

    @property
    def metadata(self) -> pq.FileMetaData:
        """Never ask this about a column chunk: that can abort the process. `chunks` has the answers."""
        if self._metadata is None:
            with blaming(self.file):
                if (found := _parsed(self._raw).metadata).num_row_groups != len(self.rows):
                    raise pa.ArrowInvalid("The footer's row groups do not add up.")
            self._metadata = found
        return self._metadata

    def leaves_of(self, names: Iterable[str]) -> list[int]:
        """A column that the file lacks has none."""
        return [leaf for name in names for leaf in self.leaves.get(name, ())]

    def ranges(self, group: int, names: Iterable[str]) -> list[Range]:
        """Where the chunks of these columns lie, in order."""
        chunks = self.chunks[group, self.leaves_of(names)]
        data, dictionary = chunks[:, thrift.DATA_PAGE], chunks[:, thrift.DICTIONARY_PAGE]
        starts = np.where((dictionary > 0) & (dictionary < data), dictionary, data)
        stops = starts + chunks[:, thrift.STORED_BYTES]
        if ((starts < 0) | (stops < starts) | (stops > self.file.size)).any():
            raise pa.ArrowInvalid("A column chunk lies outside the file.")
        return sorted(zip(starts.tolist(), stops.tolist(), strict=True))

    def text(self, field: int) -> bytes | None:
        """A string field of `chunks`."""
        start, length = divmod(int(field), 1 << thrift.LENGTH_BITS)
        return self._raw[start : start + length] if start > 0 else None

    def tail(self) -> tuple[int, bytes]:
        """The end of the file, and where it starts."""
        return self.file.size - len(self._raw), self._raw

    def open(self, source: Any, **options: Any) -> pq.ParquetFile:
        return _ByNumber(
            source,
            metadata=self.metadata,
            pre_buffer=False,
            coerce_int96_timestamp_unit="us",  # nanoseconds wrap after the year 2262
            page_checksum_verification=True,
            **options,
        )

    def _columns(self, table: Any) -> FileSchema:
        key = self.text(table[0, thrift.SCHEMA]), self.text(table[0, thrift.KEY_VALUES])
        if not (found := _recent.get(key)):
            found = FileSchema(self.file, table[table[:, 0] == thrift.ELEMENT, thrift.CHILDREN].tolist(), self._raw)
            _recent[key] = found
            for old in list(_recent)[:-_MOST_SCHEMAS]:
                _recent.pop(old, None)
        return found


class _ByNumber(pq.ParquetFile):  # type: ignore[misc]
    """We ask for columns by number, so pyarrow is spared indexing their names, in Python, for each row group."""

    def _build_nested_paths(self) -> None:
        pass


def _parsed(raw: bytes) -> pq.ParquetFile:
    return _ByNumber(pa.BufferReader(raw), coerce_int96_timestamp_unit="us")


def parse(data: bytes | memoryview, root: int) -> tuple[Any, int]:
    """The table that `thrift.walk` makes of the struct at the start of `data`, and that struct's size."""
    array, stack = np.frombuffer(data, np.uint8), np.empty(thrift.STACK, np.int64)
    array.flags.writeable = False  # so that one compiled copy serves
    rows = 1 + len(array) // 48 if root == thrift.FILE else 1  # a guess that mostly saves the second walk
    for _ in range(2):
        table = np.full((rows, thrift.FIELDS), -1)
        rows, size = thrift.walk(array, root, table, stack)
        if size < 0 or rows > 10**5 + len(array) // 16:
            raise pa.ArrowInvalid("Its Thrift metadata does not parse.")
        if rows <= len(table):
            break
    return table[:rows], size


def _leaf_edges(file: File, children: list[int]) -> list[int]:
    """Each column's first leaf, and the end. This comes before pyarrow, which recurses."""
    edges, leaves, open_groups = [], 0, list[int]()
    for count in children[1:]:
        if open_groups:
            open_groups[-1] -= 1
        else:
            edges.append(leaves)
        leaves += count <= 0
        open_groups.append(max(count, 0))
        if len(open_groups) > MOST_NESTING:
            raise DataError(f"{file.path!r} has a column nested over {MOST_NESTING} levels deep. Write it flatter.")
        while open_groups and not open_groups[-1]:
            open_groups.pop()
    return [*edges, leaves]


class _Kept:
    """What a remote store's footers have cost, so that each is fetched once and in one request."""

    def __init__(self) -> None:
        self.footers: dict[tuple[str, int, str], bytes] = {}
        self.nbytes, self.guess = 0, _FIRST_GUESS


# Neither has a lock, which a fork could leave held. A race only costs a request or a parse.
_kept: weakref.WeakKeyDictionary[Store, _Kept] = weakref.WeakKeyDictionary()
_recent: dict[object, FileSchema] = {}


def _tail(file: File) -> bytes:
    """The footer, and the length and magic bytes that follow it."""
    if not file.store.remote:
        return _fetch(file, 8)
    kept, key = _kept.setdefault(file.store, _Kept()), (file.path, file.size, file.version)
    if key in kept.footers:
        return zlib.decompress(kept.footers[key])
    raw = _fetch(file, kept.guess)
    small = zlib.compress(raw, 1)
    kept.guess = len(raw) * 9 // 8 + 256
    if kept.nbytes < _KEPT_BYTES:
        kept.footers[key], kept.nbytes = small, kept.nbytes + len(small)
    return raw


def _fetch(file: File, guess: int) -> bytes:
    raw = bytes(file.store.read(file, [(max(0, file.size - guess), file.size)])[0])
    if raw.endswith(b"PARE"):
        raise DataError(f"{file.path!r} is encrypted, and cannot be read. Write a plain copy.")
    size = int.from_bytes(raw[-8:-4], "little") + 8
    if not raw.endswith(b"PAR1") or size + 4 > file.size:
        raise pa.ArrowInvalid("It does not end in a Parquet footer.")
    if size > MOST_FOOTER_BYTES:
        raise DataError(
            f"The footer of {file.path!r} takes {shown_size(size)}, and the limit is {shown_size(MOST_FOOTER_BYTES)}. "
            "Write smaller files, or larger row groups."
        )
    if size > len(raw):
        raw = bytes(file.store.read(file, [(file.size - size, file.size - len(raw))])[0]) + raw
    return raw[-size:]
