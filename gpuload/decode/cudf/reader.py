"""Calling pylibcudf, and presenting its columns as the plain buffers that kernels read."""

import functools
import importlib
import itertools
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import pylibcudf as plc
import rmm.mr
import torch
from numpy.typing import NDArray
from rmm.pylibrmm.stream import Stream

from gpuload.arrays import unpack_bitmap
from gpuload.columns.keys import Keys
from gpuload.columns.outputs import InputColumn
from gpuload.columns.paths import ColumnPath, format_column
from gpuload.decode.blocks import DecodedColumn
from gpuload.decode.context import LoadContext
from gpuload.decode.cudf.calls import CudfCall
from gpuload.decode.cudf.support import CudfType
from gpuload.decode.decimals import DecimalColumn, decimals_to_floats
from gpuload.decode.encode import IdEncoder
from gpuload.device.base import Buffer
from gpuload.device.cuda import CudaDevice
from gpuload.device.stream import wait_for
from gpuload.parquet.renaming import Rename, Renames
from gpuload.transform.apply import call_transform
from gpuload.transform.spec import BoundTransform

_POOL_BYTES = 2 << 30  # idle memory that the pool may keep: enough for two large calls
_pool_lock = threading.Lock()


class CudfTable(NamedTuple):
    table: Any  # a pylibcudf.Table
    names: Mapping[str, Any]  # each column's name, with the names of its fields

    def renamed(self, renames: Renames) -> "CudfTable":
        return self._replace(names=_renamed(self.names, self.table.columns(), renames)) if renames else self


class _StreamHandle(NamedTuple):
    handle: int

    def __cuda_stream__(self) -> tuple[int, int]:
        """Implement the protocol by which RMM takes a stream. Older torch streams lack it."""
        return 0, self.handle


class _Column(NamedTuple):
    """A column of cuDF's table, with the slicing and the nulls of the structs above it."""

    column: Any
    first: int  # the position of its row 0 in its buffers
    mask: Any  # None if no row is null
    bit: int  # the position of its row 0 in `mask`
    names: Mapping[str, Any] = {}  # of its children, each with the names of its own
    rest: ColumnPath = ()  # in a list: the part of the path that names a field of its elements


class CudfReader:
    """A result that is not what the footers promise raises ValueError. Nothing is passed on unchecked."""

    def __init__(self, device: CudaDevice) -> None:
        self._device, self._encoder = device, IdEncoder(device)

    @contextmanager
    def read(self, call: CudfCall) -> Iterator[CudfTable]:
        """Decode the call's rows on a stream of their own. The main stream may read them in the `with` block."""
        with _pool_lock:
            install_pool(self._device.index)
        with self._device.call_stream() as stream:
            try:
                with torch.cuda.stream(stream):
                    table = self._decode(call, Stream(_StreamHandle(stream.cuda_stream)))
            finally:
                # If the main stream waited instead, gathers would queue behind cuDF. And the call may now be dropped.
                wait_for(stream)
            try:
                yield table
            finally:  # RMM frees the table in the order of the call's stream, so that must wait for its readers.
                stream.wait_event(self._device.stream.record_event())

    @contextmanager
    def transformed(
        self, transform: BoundTransform, table: CudfTable, where: object, context: LoadContext
    ) -> Iterator[CudfTable]:
        """Apply the user's function. The main stream may read its result in the `with` block.

        The cudf package works on the default stream, as training usually does. Neither should wait for the other's
        stream, so this thread waits each time that the data changes hands.
        """
        package, columns = importlib.import_module("cudf"), dict(zip(table.names, table.table.columns(), strict=True))
        try:
            with context.stage("transform"):
                in_order = plc.Table([columns[name] for name in transform.reads])
                frame = package.DataFrame.from_pylibcudf(in_order, {"columns": list(transform.reads)})
                result, metadata = call_transform(transform, frame, where).to_pylibcudf()
        finally:  # This also covers a per-thread default stream, since the legacy one waits for those.
            wait_for(torch.cuda.default_stream(self._device.index))
        try:
            yield CudfTable(result, {name: {} for name in metadata["columns"]})
        finally:
            wait_for(self._device.stream)

    def decoded_columns(
        self, table: CudfTable, types: Mapping[InputColumn, CudfType], where: object
    ) -> dict[InputColumn, DecodedColumn]:
        top_level, rows = _by_name(table.names, table.table.columns()), table.table.num_rows()
        located = {column: _locate(column.path, column.path, _Column(None, 0, None, 0), top_level) for column in types}
        # List lengths decide the shapes of batches, so the host needs them. One wait serves all the columns.
        lists = [self._list_buffers(located[column], column.path, rows) for column in types if column.form == "list"]
        host_copies = iter(self._device.download(list(itertools.chain(*lists))) if lists else ())

        decoded, decimals, keys = {}, {}, {}
        for column, expected in types.items():
            values, count, offsets, present = located[column], rows, None, None
            if column.form == "list":
                offsets, bitmap = next(host_copies).view(np.int32).astype(np.int64), next(host_copies)
                present = unpack_bitmap(bitmap.view(np.uint8), values.bit, rows) if bitmap.nbytes else None
                lengths = np.diff(offsets)
                if (lengths < 0).any() or (present is not None and lengths[~present].any()):
                    raise ValueError(f"it gave offsets for {format_column(column.path)} that do not match its lists")
                values = _elements(values, int(offsets[0]), column.path)
                count, offsets = int(offsets[-1] - offsets[0]), offsets - offsets[0]
                for size in column.conversion.inner_sides if column.conversion else ():
                    values = self._inner_values(values, count, size, column.path)
                    count, offsets = count * size, offsets * size
            numbers = self._numbers(values, count, expected, column.path)
            decoded[column] = numbers._replace(offsets=offsets, present=present)
            if column.coder:
                keys[column] = self._keys(values, count, expected, numbers)
            if expected.scale is not None:
                decimals[column] = DecimalColumn(decoded[column], count, expected.itemsize, expected.scale)
        if decimals:
            decoded.update(zip(decimals, decimals_to_floats(list(decimals.values()), self._device), strict=True))
        if keys:
            for column, ids in self._encoder.encode(keys, where).items():
                decoded[column] = decoded[column]._replace(address=ids.address, owner=ids.owner)
        return decoded

    def _decode(self, call: CudfCall, stream: Stream) -> CudfTable:
        """The compact file has only what is wanted, so cuDF is asked for all of it, and reads it in file order."""
        span: Any = SimpleNamespace(ptr=call.contents.address, size=call.contents.nbytes)  # the stubs leave spans out
        builder = plc.io.parquet.ParquetReaderOptions.builder(plc.io.SourceInfo([span]))
        options = builder.use_pandas_metadata(False).use_arrow_schema(False).build()
        result = plc.io.parquet.read_parquet(options, stream=stream)
        table, child_names = result.tbl, result.child_names
        if table.num_rows() != call.rows:
            raise ValueError(f"it gave {table.num_rows()} rows where the footers say {call.rows}")
        return CudfTable(table if call.kept is None else self._take(table, call.kept, stream), child_names)

    def _take(self, table: Any, rows: NDArray[np.int32], stream: Stream) -> Any:
        """`stream` must be torch's current one too, since the rows are uploaded on that."""
        uploaded = self._device.upload(Buffer.of(rows))
        interface = {"data": (uploaded.address, False), "shape": (uploaded.nbytes,), "typestr": "|u1", "version": 3}
        data = plc.gpumemoryview(SimpleNamespace(__cuda_array_interface__=interface, owner=uploaded))
        indices = plc.Column(plc.DataType(plc.TypeId.INT32), len(rows), data, None, 0, 0, [])
        return plc.copying.gather(table, indices, plc.copying.OutOfBoundsPolicy.DONT_CHECK, stream)

    def _keys(self, values: _Column, count: int, expected: CudfType, numbers: DecodedColumn) -> Keys:
        if expected.name != "STRING" or not count:
            size = -expected.itemsize if expected.name.startswith("U") else expected.itemsize
            return Keys(numbers.address, numbers.validity, numbers.bit, 0, size, 0, count, numbers.owner)
        child, data = values.column.children()[0], values.column.data()
        dtype = np.dtype({"INT32": np.int32, "INT64": np.int64}[child.type().id().name])
        offsets = self._device.view(child.data(), dtype, child.offset() + values.first, count + 1)
        text = self._device.view(data, np.uint8, 0, 0 if data is None else data.size)
        nulls, owner = (numbers.validity, numbers.bit), (text, offsets, numbers.owner)
        return Keys(text.address, *nulls, offsets.address, dtype.itemsize, text.nbytes, count, owner)

    def _list_buffers(self, lists: _Column, path: ColumnPath, rows: int) -> tuple[Buffer, Buffer]:
        """Return a list column's offsets and its null bitmap."""
        _check_type(lists.column, "LIST", path)
        offsets = lists.column.children()[0]
        _check_type(offsets, "INT32", path)
        first = offsets.offset() + lists.first
        return self._device.view(offsets.data(), np.int32, first, rows + 1), self._bitmap(lists, rows)

    def _inner_values(self, lists: _Column, count: int, size: int, path: ColumnPath) -> _Column:
        """Return the values of `count` lists inside lists, which must all have `size` of them."""
        if not count:
            return _elements(lists, 0, path)
        offsets = self._device.download(self._list_buffers(lists, path, count)[:1])[0].view(np.int32)
        if (np.diff(offsets) != size).any():
            raise ValueError(f"it gave an inner list in {format_column(path)} that does not have {size} values")
        return _elements(lists, int(offsets[0]), path)

    def _numbers(self, values: _Column, count: int, expected: CudfType, path: ColumnPath) -> DecodedColumn:
        _check_type(values.column, expected.name, path)
        if expected.scale is not None and (scale := -values.column.type().scale()) != expected.scale:
            raise ValueError(f"it gave a scale of {scale} for {format_column(path)}, not {expected.scale}")
        itemsize, bitmap = expected.itemsize, self._bitmap(values, count)
        data = self._device.view(values.column.data(), np.uint8, values.first * itemsize, count * itemsize)
        return DecodedColumn(data.address, bitmap.address, values.bit, (data, bitmap))

    def _bitmap(self, values: _Column, count: int) -> Buffer:
        return self._device.view(values.mask, np.uint8, 0, 0 if values.mask is None else (values.bit + count + 7) // 8)


@functools.cache
def install_pool(index: int) -> None:
    """Give RMM a pool unless the user has chosen its resource. Without one, each free waits for the whole GPU."""
    if type(rmm.mr.get_per_device_resource(index)) is rmm.mr.CudaMemoryResource:
        with suppress(RuntimeError):  # some virtual GPUs have no pools
            rmm.mr.set_per_device_resource(index, rmm.mr.CudaAsyncMemoryResource(release_threshold=_POOL_BYTES))


def _by_name(names: Mapping[str, Any], columns: Sequence[Any]) -> dict[str, tuple[Any, Any]]:
    """Map each name to its column and to the names of that column's fields."""
    return dict(zip(names, zip(columns, names.values(), strict=True), strict=True))


def _renamed(names: Mapping[str, Any], columns: Sequence[Any], renames: Renames) -> dict[str, Any]:
    changes, result = {stored_name: (name, inner) for stored_name, name, inner in renames}, dict[str, Any]()
    for stored_name, (column, inner_names) in _by_name(names, columns).items():
        name, inner = changes.get(stored_name, (stored_name, ()))
        if inner and column.type().id().name == "LIST":  # `inner` is for the fields of its last child, the elements
            *_, elements = inner_names
            inner = (Rename(elements, elements, inner),)
        result[name] = _renamed(inner_names, column.children(), inner) if inner else inner_names
    return result


def _locate(path: ColumnPath, rest: ColumnPath, parent: _Column, fields: dict[str, tuple[Any, Any]]) -> _Column:
    """Follow `rest`, which is the end of `path`, from the fields of `parent` through structs. Stop at a list."""
    if rest[0] not in fields:
        raise ValueError(f"it left out {format_column(path)}")
    column, names = fields[rest[0]]
    located = _from_row(column, parent.first)._replace(names=names, rest=rest[1:])
    if located.mask is None:  # A field's own mask covers its struct's nulls, but a required field may have no mask.
        located = located._replace(mask=parent.mask, bit=parent.bit)
    return located if column.type().id().name == "LIST" else _field_in(located, path)


def _field_in(located: _Column, path: ColumnPath) -> _Column:
    if not located.rest:
        return located
    _check_type(located.column, "STRUCT", path)
    return _locate(path, located.rest, located, _by_name(located.names, located.column.children()))


def _elements(lists: _Column, start: int, path: ColumnPath) -> _Column:
    """Return the elements of lists from number `start` on, or the field of them that the rest of the path names."""
    _check_type(lists.column, "LIST", path)
    # A list's last child has its elements, whatever its name.
    names: Mapping[str, Any] = next(reversed(list(lists.names.values())), {})
    return _field_in(_from_row(lists.column.children()[1], start)._replace(names=names, rest=lists.rest), path)


def _from_row(column: Any, start: int) -> _Column:
    """Return `column` from row `start` on. Slicing a column leaves its children as they are, so offsets add up."""
    first = column.offset() + start
    return _Column(column, first, column.null_mask() if column.null_count() else None, first)


def _check_type(column: Any, expected: str, path: ColumnPath) -> None:
    if (actual := column.type().id().name) != expected:
        raise ValueError(f"it gave {actual} in {format_column(path)}, not {expected}")
