"""Converting a column that a transform has returned to an Arrow array of the right type."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from gpuload.columns import arrow_types
from gpuload.transform.tensors import is_torch, tensor_to_numpy

CONVERSION_ERRORS = (pa.ArrowException, ValueError, TypeError, OverflowError)


def to_arrow_array(values: Any, declared: pa.DataType | None, exact: bool = False) -> pa.Array:
    """Convert an Arrow array, a pandas Series, a NumPy array, a tensor or a list.

    Raise one of CONVERSION_ERRORS if a value would change. Floats may lose precision, unless `exact` is set.
    """
    is_series = hasattr(values, "iloc")  # in which a NaN stands for a null
    try:
        column = _infer_array(values, is_series)
        return _normalise_dictionary(column) if declared is None else _checked_cast(column, declared, exact)
    except CONVERSION_ERRORS:
        if declared is None or not (isinstance(values, list | tuple) or getattr(values, "dtype", None) == "object"):
            raise
        # pyarrow cannot infer maps or the largest integers. When it is given a type, it truncates and drops silently.
        column = _combine_chunks(pa.array(values, declared, from_pandas=is_series))
        if not _is_unchanged(list(values), column.to_pylist(), exact):
            raise
        return column


def _infer_array(values: Any, is_series: bool) -> pa.Array:
    """The further dimensions of an array become part of the type, so that rows arrive as a dense tensor."""
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return _combine_chunks(values)
    if is_torch(values):
        values = tensor_to_numpy(values)
    elif isinstance(values, list | tuple) and values and is_torch(values[0]):
        values = [tensor_to_numpy(row)[()] if is_torch(row) else row for row in values]
    if not isinstance(values, np.ndarray):
        return _combine_chunks(pa.array(values, from_pandas=is_series))
    flat = pa.array(values.flatten())  # a copy, since the function may fill the same array in its next call
    if values.ndim == 1:
        return _combine_chunks(flat)
    lists = pa.FixedSizeListArray.from_arrays(flat, math.prod(values.shape[1:]))
    if values.ndim == 2:
        return lists
    return pa.ExtensionArray.from_storage(pa.fixed_shape_tensor(flat.type, values.shape[1:]), lists)


def _combine_chunks(values: pa.Array | pa.ChunkedArray) -> pa.Array:
    if not isinstance(values, pa.ChunkedArray):
        return values
    return values.chunk(0) if values.num_chunks == 1 else values.combine_chunks()  # which would copy even one


def _normalise_dictionary(column: pa.Array) -> pa.Array:
    """Give a dictionary the same type in every call. pandas fits the width of the codes to the number of categories."""
    if not isinstance(column, pa.DictionaryArray):
        return column
    if pa.types.is_nested(arrow_types.unwrap(column.type)):
        return column.dictionary_decode()
    return column.cast(pa.dictionary(pa.int32(), column.type.value_type))


def _checked_cast(column: pa.Array, declared: pa.DataType, exact: bool) -> pa.Array:
    """Cast, and check for the losses that pyarrow's safe cast allows."""
    if column.type == declared:
        return column
    cast = column.cast(declared)
    cast_leaves = dict(_leaf_arrays(cast))
    for path, before in _leaf_arrays(column):
        if before.null_count == len(before):
            continue
        if (after := cast_leaves.get(path)) is None:  # a cast drops a struct's other fields
            raise ValueError(f"there is no place for the field {'.'.join(path)}")
        if exact and any(test(before.type) != test(after.type) for test in (pa.types.is_floating, arrow_types.is_text)):
            raise ValueError(f"{before.type} is not {after.type}")
        if pa.types.is_floating(before.type) and pa.types.is_floating(after.type):
            old, new = before.to_numpy(zero_copy_only=False), after.to_numpy(zero_copy_only=False)
            if not (np.array_equal(old, new, equal_nan=True) if exact else (np.isinf(old) == np.isinf(new)).all()):
                raise ValueError(f"a value is too {'precise' if exact else 'large'} for {after.type}")
    return cast


def _leaf_arrays(column: pa.Array, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], pa.Array]]:
    """Yield the flat arrays inside a nested one, each with the names of the fields that lead to it."""
    column = column.storage if isinstance(column, pa.ExtensionArray) else column
    if isinstance(column, pa.MapArray):
        yield from (*_leaf_arrays(column.keys, (*path, "key")), *_leaf_arrays(column.items, (*path, "value")))
    elif isinstance(column, pa.StructArray):
        for field, child in zip(column.type, column.flatten(), strict=True):
            yield from _leaf_arrays(child, (*path, field.name))
    elif arrow_types.is_list(column.type):
        yield from _leaf_arrays(column.flatten(), path)
    else:
        yield path, column


def _is_unchanged(before: Any, after: Any, exact: bool) -> bool:
    """Compare a Python value with what it has become on the way to Arrow and back."""
    if isinstance(before, dict) and isinstance(after, dict):
        return all(key in after and _is_unchanged(value, after[key], exact) for key, value in before.items())
    if isinstance(after, list | tuple):
        items = list(before.items()) if isinstance(before, dict) else before  # a map comes back as a list of pairs
        is_same_length = isinstance(items, list | tuple | np.ndarray) and len(items) == len(after)
        return is_same_length and all(_is_unchanged(*pair, exact) for pair in zip(items, after, strict=True))
    if after is None or (isinstance(after, float) and not exact):
        return after is None or math.isinf(after) == math.isinf(before)
    return bool(before == after or (before != before and after != after))  # a NaN differs from itself
