"""Converting Arrow rows to the table or data frame that a transform asks for."""

import importlib
from typing import Any

import numpy as np
import pyarrow as pa

from gpuload.errors import DataError, one_line
from gpuload.transform.spec import TableFormat


def to_format(batch: pa.RecordBatch, table_format: TableFormat, where: object) -> Any:
    table = pa.Table.from_batches([batch])
    if table_format == "arrow":
        return table
    table = table.replace_schema_metadata()  # pandas's metadata would turn some columns into an index
    library, columns = importlib.import_module(table_format), {}
    if table_format == "cudf":
        return library.DataFrame.from_arrow(table)
    for name, column in zip(table.column_names, table.columns, strict=True):
        try:
            columns[name] = _to_series(library, column)
        except (pa.ArrowException, ValueError, OverflowError) as error:
            raise DataError(
                f"Column {name!r} has a value in {where} that pandas cannot hold: {one_line(error)!r}. Leave it out "
                "of the Transform's reads=, or use format='arrow'."
            ) from error
    return library.DataFrame(columns, copy=True)  # a copy, since Arrow's memory is read-only


def _to_series(pandas: Any, column: pa.ChunkedArray) -> Any:
    """Use pandas's nullable types where there are nulls. By default, it would convert such integers to float64."""
    is_boolean = pa.types.is_boolean(column.type)
    if column.null_count and (is_boolean or pa.types.is_integer(column.type)):
        dtype = "boolean" if is_boolean else str(column.type).replace("u", "U").replace("int", "Int")
        return pandas.Series(pandas.api.types.pandas_dtype(dtype).__from_arrow__(column))
    return column.to_pandas(integer_object_nulls=True, use_threads=False)


def column_names(table: Any) -> list[str]:
    if type(table) is dict:
        return list(table)
    return list(table.column_names if isinstance(table, pa.Table) else table.columns)


def names_only_in_index(frame: Any) -> list[Any]:
    """List the named levels of a frame's index that are not also columns, as after `set_index` or `groupby`."""
    levels = getattr(getattr(frame, "index", None), "names", ())
    return [name for name in levels if name is not None and name not in frame.columns]


def is_reordered(frame: Any) -> bool:
    """Say whether a frame's index still has the rows' numbers, but out of order. A reset index shows nothing."""
    if type(frame) is dict:
        return any(map(is_reordered, frame.values()))
    if not hasattr(getattr(frame, "index", None), "nlevels"):  # it is neither a frame nor a Series
        return False
    index = frame.index if frame.index.nlevels == 1 else frame.index.get_level_values(-1)  # as from groupby().apply
    if index.name is not None or index.dtype != np.int64 or (index.is_monotonic_increasing and index.is_unique):
        return False
    return bool(index.min() >= 0 and index.max() < len(index))
