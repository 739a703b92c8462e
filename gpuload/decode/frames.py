"""Arrow tables as the pandas or cuDF frames that a transform asks for, and their columns as Arrow arrays again."""

import importlib
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa

from gpuload.columns import schema as arrow
from gpuload.columns.layout import Format


def frame_of(table: pa.Table, form: Format) -> Any:
    if form == "arrow":
        return table
    table = table.replace_schema_metadata()  # pandas's own would turn columns into an index
    library = importlib.import_module(form)
    if form == "cudf":
        return library.DataFrame.from_arrow(table)
    columns = {name: _series(library, column) for name, column in zip(table.column_names, table.columns, strict=True)}
    return library.DataFrame(columns, copy=True)  # a copy, since Arrow's memory is read-only


def _series(pandas: Any, column: pa.ChunkedArray) -> Any:
    """pandas's nullable types where there are nulls: by default it takes such integers through float64."""
    kind = column.type
    if column.null_count and (pa.types.is_integer(kind) or pa.types.is_boolean(kind)):
        name = "boolean" if pa.types.is_boolean(kind) else str(kind).replace("u", "U").replace("int", "Int")
        return pandas.Series(pandas.api.types.pandas_dtype(name).__from_arrow__(column))
    return column.to_pandas(integer_object_nulls=True, use_threads=False)


def names_of(result: Any) -> list[str]:
    return list(result.column_names if isinstance(result, pa.Table) else result.columns)


def is_reordered(frame: Any) -> bool:
    """Whether the index shows the rows 0, 1, 2... in another order. One that was made anew shows nothing."""
    index = frame.index
    if index.nlevels > 1 or index.name is not None or index.dtype != np.int64 or index.is_monotonic_increasing:
        return False
    return bool(index.min() == 0 and index.max() == len(index) - 1 and index.is_unique)


def array_of(values: Any, declared: pa.DataType | None) -> pa.Array:
    """A column of a table or a pandas frame. A cast that would change more than a float's precision raises."""
    if not isinstance(values, pa.ChunkedArray):
        if declared is not None and values.dtype == object and not arrow.number_dtype(_element(declared)):
            return _whole(pa.array(values, declared, from_pandas=True))  # such as maps, which cannot be inferred
        try:
            values = pa.array(values, from_pandas=True)
        except (pa.ArrowException, OverflowError):
            if declared is None:
                raise
            values = pa.array(values, declared, from_pandas=True)
    column = _whole(values)
    if declared is None and pa.types.is_dictionary(column.type):  # pandas fits the codes' width to each call's count
        declared = pa.dictionary(pa.int32(), column.type.value_type)
    if declared is None or column.type == declared:
        return column
    cast = column.cast(declared)
    with suppress(pa.ArrowNotImplementedError):
        if pa.types.is_floating(_element(declared)) and _infinities(cast) > _infinities(column):
            raise OverflowError(f"a value is too large for {declared}")
    return cast


def _whole(values: pa.Array | pa.ChunkedArray) -> pa.Array:
    return values.combine_chunks() if isinstance(values, pa.ChunkedArray) else values


def _element(kind: pa.DataType) -> pa.DataType:
    return _element(kind.value_type) if arrow.is_list(kind) else kind


def _infinities(column: pa.Array) -> int:
    while arrow.is_list(column.type):
        column = column.flatten()
    return int(np.isinf(column.to_numpy(zero_copy_only=False)).sum()) if pa.types.is_floating(column.type) else 0
