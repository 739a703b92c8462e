"""Encoding the output's Parquet files."""

import itertools

import pyarrow as pa
import pyarrow.parquet as pq

from gpuload.arrays import Bools
from gpuload.errors import DataError, one_line
from gpuload.preparing.dictionaries import Categories, restore_types
from gpuload.preparing.sizes import even_cuts, row_ends

# Every decoder reads Snappy and pyarrow's default encodings, and cuDF's Snappy needs no optional library.
_OPTIONS = {"compression": "snappy", "write_page_checksum": True}


def check_writable(schema: pa.Schema) -> None:
    """Refuse a type that Parquet has no way to store, before any work is spent on it."""
    for field in schema:
        try:
            pq.ParquetWriter(pa.MockOutputStream(), pa.schema([field])).close()
        except pa.ArrowException as error:
            raise DataError(
                f"Column {field.name!r} is {str(field.type)!r}, which Parquet cannot store. Have the transform give "
                f"another type. pyarrow said: {one_line(error)!r}"
            ) from error


def encode_file(
    rows: pa.Table, schema: pa.Schema, categories: Categories, *, row_group_bytes: int, key_changes: Bools | None
) -> pa.Buffer:
    """Row groups end where `key_changes` says that a new first key starts, if there is such a row nearby."""
    sink = pa.BufferOutputStream()
    cuts = even_cuts(row_ends(rows), row_group_bytes, key_changes).tolist() if len(rows) else []
    with pq.ParquetWriter(sink, schema, **_OPTIONS) as writer:
        for start, stop in itertools.pairwise(cuts):
            writer.write_table(restore_types(rows[start:stop], schema, categories), row_group_size=stop - start)
    return sink.getvalue()
