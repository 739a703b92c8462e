"""Which outputs cuDF may decode from a file, judged by its footer."""

from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from gpuload.columns import schema as arrow
from gpuload.columns.layout import Layout, Numbers, Objects, Path, shown

# pyarrow calls both LZ4 framings "LZ4", and cuDF reads only one of them.
_CODECS = {"UNCOMPRESSED", "SNAPPY", "GZIP", "BROTLI", "ZSTD"}


class Route(NamedTuple):
    """Files with equal routes can share a cuDF call."""

    physical_schema: tuple[object, ...]
    refused: tuple[tuple[int, str], ...]  # the outputs that go through pyarrow, by number, and why


def route(layout: Layout, footer: pq.FileMetaData, schema: pa.Schema) -> Route:
    leaves = [footer.schema.column(i) for i in range(footer.num_columns)]
    wanted = {source.path for output in layout.outputs if isinstance(output, Numbers) for source in output.sources}
    objections: dict[Path, str | None] = {}
    for i, (path, kind) in enumerate(arrow.leaves(schema)):
        if path in wanted:
            objections[path] = _objection(path, kind, footer.row_group(0).column(i).compression)
    refused = []
    for number, output in enumerate(layout.outputs):
        if isinstance(output, Objects):
            refused.append((number, "Python values are made on the host"))
        elif why := next(filter(None, (objections[source.path] for source in output.sources)), None):
            refused.append((number, why))
    physical = tuple((c.path, c.physical_type, c.length, str(c.logical_type), c.max_definition_level) for c in leaves)
    return Route(physical, tuple(refused))


def _objection(path: Path, kind: pa.DataType, codec: str) -> str | None:
    if codec not in _CODECS:
        return f"{shown(path)} is compressed with {codec}"
    if len(path) > 1:
        return f"{shown(path)} is a struct's field"
    element = arrow.plain(kind.value_type) if arrow.is_list(kind) else kind
    if pa.types.is_integer(element) or element in (pa.bool_(), pa.float32(), pa.float64()):
        return None
    return f"{shown(path)} is {element}"
