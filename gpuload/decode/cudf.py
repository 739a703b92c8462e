"""The cuDF decoder: many row groups a call, straight into device memory, as Values."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import pylibcudf as plc
from rmm.pylibrmm.stream import Stream

from gpuload.columns.casts import storage
from gpuload.columns.layout import Source, shown
from gpuload.decode.blocks import Piece, Values
from gpuload.device.base import Buffer
from gpuload.device.cuda import CudaDevice
from gpuload.errors import DataError


class CudfDecoder:
    def __init__(self, device: CudaDevice) -> None:
        self._device = device

    def read(self, pieces: Sequence[Piece], sources: Sequence[Source]) -> dict[Source, Values]:
        """Whole row groups of files with one physical schema, end to end in the order given."""
        # cuDF keeps the order of sources, and of row groups within one; a file may be a source more than once.
        runs = [(file, [p.group for p in run]) for file, run in itertools.groupby(pieces, lambda p: p.file)]
        builder = plc.io.parquet.ParquetReaderOptions.builder(plc.io.SourceInfo([file.path for file, _ in runs]))
        options = builder.use_pandas_metadata(False).ignore_missing_columns(False).build()
        options.set_column_names(list(dict.fromkeys(source.path[0] for source in sources)))
        options.set_row_groups([groups for _, groups in runs])
        table = plc.io.parquet.read_parquet(options, stream=Stream(self._device.stream))

        rows = sum(piece.stop for piece in pieces)
        if table.tbl.num_rows() != rows:
            raise DataError(f"cuDF gave {table.tbl.num_rows()} rows where the footers say {rows}")
        columns = dict(zip(table.column_names(include_children=False), table.columns, strict=True))
        return {source: self._values(columns[source.path[0]], source) for source in sources}

    def _values(self, column: Any, source: Source) -> Values:
        if source.form == "scalar":
            return _numbers(column, source)
        if column.type().id() != plc.TypeId.LIST:
            raise DataError(f"cuDF gave {column.type().id().name} for the lists of {shown(source.path)}")
        edges, elements = column.children()
        first, rows = column.offset(), column.size()
        kind = np.dtype(edges.type().id().name.lower())
        offsets = self._download(edges.data(), edges.offset() + first, rows + 1, kind).astype(np.int64)
        present = None
        if column.null_count():
            bitmap = self._download(column.null_mask(), 0, (first + rows + 7) // 8, np.dtype(np.uint8))
            present = np.unpackbits(bitmap, bitorder="little")[first : first + rows].astype(bool)
        lengths = np.diff(offsets)
        outside = offsets[0] < 0 or offsets[-1] > elements.size() or (lengths < 0).any()
        if outside or (present is not None and lengths[~present].any()):
            raise DataError(f"cuDF gave offsets for {shown(source.path)} that do not match its values")
        values = _numbers(elements, source)._replace(offsets=offsets, present=present)
        return values.rows(0, rows, storage(source.dtype).itemsize)

    def _download(self, span: Any, start: int, count: int, kind: np.dtype[Any]) -> Any:
        buffer = Buffer(span.ptr + start * kind.itemsize, count * kind.itemsize, span)
        return self._device.download(buffer, kind)


def _numbers(column: Any, source: Source) -> Values:
    if (found := column.type().id().name) != ("BOOL8" if source.dtype == "bool" else source.dtype.upper()):
        raise DataError(f"cuDF gave {found} for {shown(source.path)}, which is {source.dtype}")
    if not column.size():
        return Values(0, 0, 0, None)
    validity = column.null_mask().ptr if column.null_count() else 0
    return Values(column.data().ptr, validity, 0, column).skip(column.offset(), storage(source.dtype).itemsize)
