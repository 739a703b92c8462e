"""The records of an index file, as docs/formats.md describes them.

Every stored name is spelled out here, so that renaming a class or a field cannot change the format.
"""

import base64
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from gpuload.columns.paths import ColumnPath
from gpuload.columns.table_info import TableInfo
from gpuload.dataset.index import SampleCounts, ShardIndex
from gpuload.parquet.selection import Selection
from gpuload.plan.class_mix import ClassRanges
from gpuload.storage.access import Location, StoreOpener
from gpuload.storage.files import File
from gpuload.storage.listing import Listing
from gpuload.storage.tables.column_mapping import ColumnMapping

FORMAT, VERSION = "gpuload-index", 2
INDEXES, SAMPLE_COUNTS, CLUSTERS = "choices", "cuts", "clusters"  # the sections, in which records lie under their keys

Record = dict[str, Any]


def encode_listing(listing: Listing, source: Sequence[Location], source_record: Record) -> Record:
    """Return a whole index file that has no counts yet."""
    entries = {id(location.store): number for number, location in enumerate(source)}
    document = {
        "format": FORMAT,
        "version": 1,
        "source": source_record,
        "files": [
            (entries.get(id(file.store)), file.path, file.size, file.version, file.partition, _to_base64(file.deleted))
            for file in listing.files
        ],
        "table": listing.table and _to_base64(listing.table.serialize()),
        "table_version": listing.version,
        INDEXES: {},
    }
    mapping = listing.files[0].column_mapping if listing.files else None
    if mapping or listing.iceberg_source:  # Only these need version 2. A reader of version 1 would ignore the mapping.
        document |= {"version": 2, "column_mapping": mapping and mapping.text, "iceberg": listing.iceberg_source}
    return document


def decode_listing(document: Record, source: Sequence[Location], access: StoreOpener) -> Listing:
    """Files get the digests that any record has for them, unless it is from release 0.1.0."""
    mapping = ColumnMapping(text) if (text := document.get("column_mapping")) else None
    files = [
        File(
            path=path,
            size=size,
            version=version,
            store=(access.place(path) if entry is None else source[entry]).store,
            partition=tuple(map(tuple, partition)),
            deleted=base64.b64decode(deleted),
            column_mapping=mapping,
        )
        for entry, path, size, version, partition, deleted in document["files"]
    ]
    for record in document[INDEXES].values():
        for (number, footer_digest), content_digest in zip(record["files"], record.get("contents", ()), strict=False):
            if not files[number].content_digest:
                files[number] = replace(files[number], footer_digest=footer_digest, content_digest=content_digest)
    return Listing(
        files,
        table=document["table"] and _decode_schema(document["table"]),
        version=document["table_version"],
        iceberg_source=tuple(document["iceberg"]) if document.get("iceberg") else None,
    )


def encode_index(index: ShardIndex, file_numbers: Mapping[str, int]) -> Record:
    """`file_numbers` gives each path's position in the listing."""
    return {
        "files": [(file_numbers[file.path], file.footer_digest) for file in index.files],
        "contents": [file.content_digest for file in index.files],
        "bulk": [(path, ratios.tolist()) for path, ratios in index.relative_row_sizes.items()],
        "schema": _to_base64(index.info.schema.serialize()),
        "values": list(index.info.values.items()),
        "bytes": list(index.info.bytes.items()),
        "nulls": list(index.info.nulls.items()),
        "vectors": list(index.info.vectors.items()),
        "groups": index.groups_per_file.tolist(),
        "counts": index.counts.tolist(),
        "digests": index.digests.tolist(),
        "decoded_bytes": index.decoded_bytes,
        "rows": index.decoded_rows,
    }


def decode_index(record: Record, listing: Listing, make_selection: Callable[[pa.Schema], Selection]) -> ShardIndex:
    """The selection itself is not stored. `make_selection` makes it from the stored schema."""
    schema = _decode_schema(record["schema"])
    content_digests = record.get("contents") or [0] * len(record["files"])
    return ShardIndex(
        files=[
            replace(listing.files[number], footer_digest=footer_digest, content_digest=content_digest)
            for (number, footer_digest), content_digest in zip(record["files"], content_digests, strict=True)
        ],
        groups_per_file=np.array(record["groups"], np.int64),
        counts=np.array(record["counts"], np.int64),
        digests=np.array(record["digests"], np.int64),
        selection=make_selection(schema),
        info=TableInfo(
            schema=schema,
            values=_by_column(record["values"]),
            bytes=_by_column(record["bytes"]),
            nulls=_by_column(record["nulls"]),
            vectors=_by_column(record["vectors"]),
        ),
        decoded_bytes=record["decoded_bytes"],
        decoded_rows=record["rows"],
        relative_row_sizes={tuple(path): np.array(ratios) for path, ratios in record.get("bulk", ())},
    )


def encode_sample_counts(counts: SampleCounts) -> Record:
    arrays = {"counts": counts.samples, "units": counts.units, "reaches": counts.reach, **counts.details}
    return {name: array.tolist() for name, array in arrays.items()} | {"dropped": counts.dropped}


def decode_sample_counts(record: Record) -> SampleCounts:
    arrays = {name: np.array(values, np.int64) for name, values in record.items() if name != "dropped"}
    return SampleCounts(
        samples=arrays.pop("counts"),
        units=arrays.pop("units"),
        reach=arrays.pop("reaches"),
        dropped=record["dropped"],
        details=arrays,
    )


def encode_clusters(columns: Mapping[str, ClassRanges]) -> Record:
    return {
        "columns": {
            name: {
                "lows": one.lows.tolist(),
                "highs": one.highs.tolist(),
                "rows": one.rows.tolist(),
                "total": one.total_rows,
            }
            for name, one in columns.items()
        }
    }


def decode_clusters(record: Record) -> dict[str, ClassRanges]:
    return {
        name: ClassRanges(
            lows=np.array(one["lows"], np.int64),
            highs=np.array(one["highs"], np.int64),
            rows=np.array(one["rows"], np.int64),
            total_rows=one["total"],
        )
        for name, one in record["columns"].items()
    }


def _by_column(pairs: list[Any]) -> dict[ColumnPath, Any]:
    return {tuple(path): value for path, value in pairs}


def _to_base64(data: Any) -> str:
    return base64.b64encode(data).decode()


def _decode_schema(text: str) -> pa.Schema:
    return pa.ipc.read_schema(pa.py_buffer(base64.b64decode(text)))
