"""Presenting a record batch's columns as the plain buffers that kernels read, after any conversion."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from gpuload.arrays import Bools, Ints, arrow_struct_addresses, offsets_from_sizes
from gpuload.columns import spellings
from gpuload.columns.arrow_types import column_at
from gpuload.columns.keys import Keys, plain_keys
from gpuload.columns.outputs import InputColumn
from gpuload.columns.resolve import does_not_fit_error
from gpuload.decode.arrow.tensors import in_row_major_order
from gpuload.decode.blocks import DecodedColumn
from gpuload.decode.decimals import MOST_DIGITS, DecimalColumn, check_digits, decimals_to_floats
from gpuload.decode.encode import IdEncoder
from gpuload.device.cpu import CpuDevice
from gpuload.parquet.slices import ShardSlice
from gpuload.parquet.spark_vectors import to_dense_lists
from gpuload.parquet.times import convert_unit
from gpuload_kernels.arrow import number_columns

_MANY_COLUMNS = 8
_DECIMAL_ARRAYS = {getattr(pa, name) for name in dir(pa) if name.startswith("Decimal") and name.endswith("Array")}
_ARRAYS_TO_CONVERT = {pa.BooleanArray, pa.HalfFloatArray, pa.DictionaryArray, *_DECIMAL_ARRAYS}


def decoded_columns(
    batch: pa.RecordBatch, columns: Sequence[InputColumn], where: ShardSlice, encoder: IdEncoder
) -> dict[InputColumn, DecodedColumn | pa.Array]:
    """Columns that become Python values stay Arrow arrays."""
    decoded, keys, ready = {}, {}, _plain_numbers(batch) if len(columns) >= _MANY_COLUMNS else {}
    for column in columns:
        name, is_plain_scalar = column.path[0], column.form == "scalar" and not column.conversion
        if is_plain_scalar and column.coder:  # one launch encodes them all
            keys[column] = Keys.of(column_at(batch[name], column.path))
        elif is_plain_scalar and name in ready:
            decoded[column] = ready[name]
        elif column.form == "object":
            decoded[column] = _without_views(column_at(batch[name], column.path))
        else:
            decoded[column] = _numeric_column(column_at(batch[name], column.path), column, where, encoder)
    return decoded | encoder.encode(keys, where) if keys else decoded


def _plain_numbers(batch: pa.RecordBatch) -> dict[str, DecodedColumn]:
    """Find the columns that need no conversion, in one call. Asking pyarrow about each holds the GIL for longer."""
    batch.validate()  # kernels do not check bounds
    capsules = batch.__arrow_c_array__()
    rows = zip(batch.schema.names, number_columns(*arrow_struct_addresses(*capsules)).tolist(), strict=True)
    return {name: DecodedColumn(address, validity, bit, capsules) for name, (address, validity, bit) in rows if address}


def _numeric_column(array: pa.Array, column: InputColumn, where: ShardSlice, encoder: IdEncoder) -> DecodedColumn:
    offsets, present, conversion = None, None, column.conversion
    if column.form == "list":
        lists = to_dense_lists(array, column.path, where) if isinstance(array, pa.StructArray) else array
        array, offsets, present = _flatten(lists)
        if conversion:
            array, offsets = in_row_major_order(array, offsets, conversion, column.path, where)
    values = converted_values(array, column, where, encoder)
    return values if offsets is None else values._replace(offsets=offsets, present=present)


def converted_values(array: pa.Array, column: InputColumn, where: ShardSlice, encoder: IdEncoder) -> DecodedColumn:
    """Convert a column's values, or those of its lists, to their unit or their ids."""
    conversion = column.conversion
    if conversion and conversion.spelled_key:
        array = spellings.bytes_to_hash(conversion.spelled_key, array)
    elif conversion and conversion.unit:
        array = convert_unit(plain_keys(array), conversion.unit, column.path, where)

    if column.coder:
        return encoder.encode({column: Keys.of(array)}, where)[column]
    values = _buffers_of(array, column, where)
    if conversion and conversion.checks_digits:
        check_digits(plain_keys(array), values, column.path, where)
    return values


def _buffers_of(array: pa.Array, column: InputColumn, where: ShardSlice) -> DecodedColumn:
    if type(array) in _ARRAYS_TO_CONVERT or isinstance(array, pa.ExtensionArray):
        array = _readable_by_kernels(getattr(array, "storage", array), column, where)
    if not len(array):
        return DecodedColumn(0, 0, 0, None)
    (validity, data), offset, itemsize = array.buffers(), array.offset, array.type.byte_width
    if data.size < (offset + len(array)) * itemsize:  # kernels do not check bounds
        raise pa.ArrowInvalid("A decoded column is shorter than its length.")
    values = DecodedColumn(data.address + offset * itemsize, validity.address if array.null_count else 0, offset, array)
    if type(array) in _DECIMAL_ARRAYS:
        return decimals_to_floats([DecimalColumn(values, len(array), itemsize, array.type.scale)], CpuDevice())[0]
    return values


def _readable_by_kernels(array: pa.Array, column: InputColumn, where: ShardSlice) -> pa.Array:
    if isinstance(array, pa.DictionaryArray):
        return _readable_by_kernels(array.dictionary_decode(), column, where)
    if type(array) in _DECIMAL_ARRAYS and column.dtype != "float64":
        try:
            return array.cast(column.dtype)
        except pa.ArrowInvalid as error:
            raise does_not_fit_error(column.path, column.dtype, str(where)) from error
    if type(array) in _DECIMAL_ARRAYS:  # pyarrow's direct cast can miss the nearest float
        fits_kernel = array.type.byte_width <= 16 and 0 <= array.type.scale <= MOST_DIGITS
        return array if fits_kernel else array.cast(pa.string()).cast(pa.float64())
    if isinstance(array, pa.BooleanArray):
        return array.cast(pa.uint8())
    return array.cast(pa.float32()) if column.dtype == "float32" else array


def _flatten(lists: pa.Array) -> tuple[pa.Array, Ints, Bools | None]:
    """Return a list column's values, its offsets from 0, and which lists are not null if any is null."""
    present = None
    if lists.null_count or isinstance(lists, pa.ListViewArray | pa.LargeListViewArray):
        present = lists.is_valid().to_numpy(zero_copy_only=False)
        offsets, values = offsets_from_sizes(lists.value_lengths().fill_null(0).to_numpy()), lists.flatten()
    else:  # the same without compute calls, each of which gives up the GIL
        if isinstance(lists, pa.FixedSizeListArray):
            stored = np.arange(lists.offset, lists.offset + len(lists) + 1) * lists.type.list_size
        else:
            stored = np.frombuffer(lists.offsets.buffers()[1], f"i{lists.offsets.type.byte_width}")
            stored = stored[lists.offset : lists.offset + len(lists) + 1].astype(np.int64)
        offsets, values = stored - stored[0], lists.values.slice(stored[0], stored[-1] - stored[0])
    if offsets[-1] != len(values) or (offsets[1:] < offsets[:-1]).any():
        raise pa.ArrowInvalid("A list column's offsets do not match its values.")
    return values, offsets, present


def _without_views(array: pa.Array) -> pa.Array:
    """Gathering uses `take`, which has no kernel for views."""
    if pa.types.is_string_view(array.type):
        return array.cast(pa.large_string())
    return array.cast(pa.large_binary()) if pa.types.is_binary_view(array.type) else array
