"""Laying out a *compact file*: a Parquet file that holds only the column chunks of one cuDF call.

Its row groups may come from several files. The chunks are copied unchanged and lie end to end, so cuDF takes them in
one read. The footer is written anew, without statistics, page indexes or key-value metadata, so it is quick to parse.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from gpuload.arrays import Ints, offsets_from_sizes
from gpuload.decode.cudf import thrift_writing as wire
from gpuload.parquet.footer import Footer, chunk_extents
from gpuload.storage.files import File, file_error_context
from gpuload_kernels import thrift

MAGIC = b"PAR1"
_RUN_BYTES = 8 << 20  # worth a thread's Python, yet small enough that a call's runs keep many threads busy

_TYPE, _PATH = thrift.INNER_BASE + 1, thrift.INNER_BASE + 3  # fields of ColumnMetaData
# A ColumnChunk starts with `file_offset`, which is required but unused, and goes on with its ColumnMetaData.
_CHUNK_START = wire.field(2, wire.I64) + wire.integer(0) + wire.field(1, wire.STRUCT)
_NEXT_I32, _NEXT_I64, _NEXT_LIST = (wire.field(1, wire_type) for wire_type in (wire.I32, wire.I64, wire.LIST))
# These start num_values, total_uncompressed_size, total_compressed_size, data_page_offset and dictionary_page_offset.
_NUMBER_FIELDS = np.frombuffer(b"".join(wire.field(step, wire.I64) for step in (1, 1, 1, 2, 2)), np.uint8)
_NUMBER_BYTES = 1 + wire.PADDED_BYTES


class ChunkRun(NamedTuple):
    """Column chunks of one file, which lie end to end in the compact file from `offset` on."""

    file: File
    offset: int
    starts: Ints  # in `file`
    sizes: Ints
    groups: Ints  # the row group of each chunk, for errors

    @property
    def nbytes(self) -> int:
        return int(self.sizes.sum())


class CompactFile(NamedTuple):
    """The file consists of MAGIC, the runs and the tail."""

    runs: list[ChunkRun]
    tail: bytes  # the footer, its length and MAGIC
    nbytes: int
    rows: int


def lay_out(sources: Iterable[tuple[Footer, Sequence[int]]], leaves: Sequence[int], schema: bytes) -> CompactFile:
    """Lay out these leaves of some row groups of each file. `schema` is their `compact_schema`."""
    runs, row_groups, offset, rows = list[ChunkRun](), list[bytes](), len(MAGIC), 0
    for footer, groups in sources:
        with file_error_context(footer.file):
            chunks = footer.chunks[np.ix_(groups, leaves)].reshape(-1, thrift.FIELDS)
            starts, sizes = chunk_extents(chunks, footer.file)
            offsets = offset + offsets_from_sizes(sizes)
            encoded = _encode_chunks(footer, chunks, starts, offsets[:-1])
        for first, group in zip(range(0, len(chunks), len(leaves)), groups, strict=True):
            in_group = slice(first, first + len(leaves))
            plain_bytes = int(chunks[in_group, thrift.PLAIN_BYTES].sum())
            row_groups.append(_encode_row_group(encoded[in_group], plain_bytes, footer.rows[group]))
            rows += footer.rows[group]
        chunk_groups = np.repeat(groups, len(leaves))
        for run in _divide(offsets):
            runs.append(ChunkRun(footer.file, int(offsets[run.start]), starts[run], sizes[run], chunk_groups[run]))
        offset = int(offsets[-1])
    tail = _encode_tail(schema, row_groups, rows)
    return CompactFile(runs, tail, offset + len(tail), rows)


def _divide(offsets: Ints) -> Iterator[slice]:
    """Divide chunks into runs of at most _RUN_BYTES. A larger chunk is not cut, so that it can be verified."""
    first = 0
    while first < len(offsets) - 1:
        stop = max(first + 1, int(np.searchsorted(offsets, offsets[first] + _RUN_BYTES, "right")) - 1)
        yield slice(first, stop)
        first = stop


def _encode_chunks(footer: Footer, chunks: Ints, old_starts: Ints, new_starts: Ints) -> list[bytes]:
    """A wide call has thousands of chunks, so NumPy encodes their long numbers."""
    dictionary_bytes = chunks[:, thrift.DATA_PAGE] - old_starts
    counts = chunks[:, [thrift.VALUES, thrift.PLAIN_BYTES, thrift.STORED_BYTES]]
    numbers = np.empty((len(chunks), len(_NUMBER_FIELDS), _NUMBER_BYTES), np.uint8)
    numbers[:, :, 0] = _NUMBER_FIELDS
    numbers[:, :, 1:] = wire.padded_integers(np.column_stack([counts, new_starts + dictionary_bytes, new_starts]))
    short_fields = chunks[:, [_TYPE, thrift.ENCODINGS, _PATH, thrift.CODEC]].tolist()
    enums = {value: _NEXT_I32 + wire.integer(value) for value in np.unique(chunks[:, [_TYPE, thrift.CODEC]]).tolist()}
    encoded = []
    for (physical_type, encodings, path, codec), row, has_dictionary in zip(
        short_fields, numbers, (dictionary_bytes > 0).tolist(), strict=True
    ):
        encoding_list, path_list = footer.bytes_at(encodings), footer.bytes_at(path)
        if not encoding_list or not path_list:
            raise pa.ArrowInvalid("A column chunk lacks its encodings or its path.")
        head = _CHUNK_START, enums[physical_type], _NEXT_LIST, encoding_list, _NEXT_LIST, path_list, enums[codec]
        encoded.append(b"".join((*head, (row if has_dictionary else row[:-1]).tobytes(), wire.STOP, wire.STOP)))
    return encoded


def _encode_row_group(chunks: list[bytes], plain_bytes: int, rows: int) -> bytes:
    sizes = _NEXT_I64 + wire.integer(plain_bytes) + _NEXT_I64 + wire.integer(rows)
    return _NEXT_LIST + wire.struct_list(chunks) + sizes + wire.STOP


def _encode_tail(schema: bytes, row_groups: list[bytes], rows: int) -> bytes:
    fields = [
        _NEXT_I32 + wire.integer(1),  # the format's version
        _NEXT_LIST + schema,
        _NEXT_I64 + wire.integer(rows),
        _NEXT_LIST + wire.struct_list(row_groups),
    ]
    footer = b"".join(fields) + wire.STOP
    return footer + len(footer).to_bytes(4, "little") + MAGIC
