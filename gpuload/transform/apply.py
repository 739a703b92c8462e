"""Calling the user's `transform`, and checking that it returns the same rows, in the same types each time."""

import functools
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from gpuload.columns import arrow_types
from gpuload.columns.paths import ColumnPath, format_column
from gpuload.errors import DataError, OptionTypeError, call_user_function, one_line, quoted_list
from gpuload.parquet.conform import cast_exactly
from gpuload.transform import frames
from gpuload.transform.convert import CONVERSION_ERRORS, to_arrow_array
from gpuload.transform.reordering import check_order
from gpuload.transform.spec import BoundTransform


def apply_transform(transform: BoundTransform, batch: pa.RecordBatch, where: object) -> pa.RecordBatch:
    """Transform decoded rows, with every check. `where` names the rows in errors."""
    inputs = transform_inputs(transform, batch, where)
    result = _call_on_batch(transform, where, inputs)
    if not transform.keeps_rows:
        return result
    # The check calls the function on a few rows, which may show other types than many do. For example, pandas turns
    # integers into floats only where it meets a null.
    result_types = dict(zip(result.schema.names, result.schema.types, strict=True))
    call_again = functools.partial(
        _call_on_batch, replace(transform, schema=result.schema, declared=result_types), where
    )
    check_order(inputs, result, call_again, may_reorder=transform.may_reorder, where=where)
    path = transform.counted_lists
    rewrites_lists = path and path[0] in transform.reads and path[0] in result.schema.names
    if path and rewrites_lists and not np.array_equal(_lengths(batch, path), _lengths(result, path)):
        raise token_count_error(path, where)
    return result


def transform_inputs(transform: BoundTransform, batch: pa.RecordBatch, where: object) -> pa.RecordBatch:
    """Select the columns that the function reads, and convert their times to its unit."""
    inputs = batch.select(transform.reads)
    for name, arrow_type in transform.time_types.items():
        try:
            inputs = inputs.set_column(transform.reads.index(name), name, cast_exactly(batch[name], arrow_type))
        except pa.ArrowInvalid as error:
            raise DataError(
                f"Column {name!r} has a time in {where} that does not fit {str(arrow_type)!r}. Give the "
                f"Transform another unit, as in Transform(fn, unit='ns'), or leave the column out of its reads=. "
                f"pyarrow said: {one_line(error)!r}"
            ) from error
    return inputs


def call_transform(transform: BoundTransform, table: Any, where: object) -> Any:
    """Call the function on an Arrow table or a data frame. Check the result's class, length and column names.

    The result is of the same class, or else it is a dict of columns.
    """
    rows, table_class = len(table), type(table)
    result = call_user_function("transform", transform.function, table, lambda: where)
    if isinstance(result, pa.RecordBatch) and table_class is pa.Table:
        result = pa.Table.from_batches([result])
    elif isinstance(result, Mapping) and not isinstance(result, table_class):  # a tokeniser's result is no dict
        result = table_class(dict(result)) if transform.format == "cudf" else dict(result)
    elif not isinstance(result, table_class):
        expected = "pyarrow.Table" if table_class is pa.Table else f"{transform.format}.DataFrame"
        raise OptionTypeError(
            f"transform must return a {expected} or a dict of columns; it gave {type(result).__name__} for {where}."
        )
    result_rows = _rows_in_dict(result, where) if type(result) is dict else len(result)
    if result_rows != rows and transform.keeps_rows:
        if transform.passthrough:
            reason = "With passthrough=True it must keep every row, since its results go beside the other columns."
        else:
            reason = "It must keep every row, since len() and resuming depend on the count."
        raise DataError(
            f"transform gave {result_rows} rows for {rows} of {where}. {reason} To drop rows, use Dataset.filter. A "
            "function that drops or adds rows can run once, as in gpuload.prepare(source, path, transform=fn)."
        )
    names = frames.column_names(result)
    if not_strings := [name for name in names if not isinstance(name, str)]:
        raise DataError(f"transform must name its columns by strings, but gave {quoted_list(not_strings)} for {where}.")
    if len(set(names)) < len(names):
        raise DataError(f"transform gave several columns of one name for {where}: {quoted_list(names)}.")
    if transform.schema is not None and (differing := sorted(set(names) ^ set(transform.schema.names))):
        rule = "give the columns of its schema" if transform.format == "cudf" else "always give the same columns"
        raise DataError(f"transform must {rule}, but for {where} it differs in {quoted_list(differing)}.")
    if missing := [name for name in transform.declared if name not in names]:
        raise DataError(f"The Transform's schema has {quoted_list(missing)}, which it did not give for {where}.")
    if not transform.keeps_rows and (lost := frames.names_only_in_index(result)):
        raise DataError(
            f"transform left {quoted_list(lost)} in its frame's index for {where}, and an index is not written. End "
            "with .reset_index() to keep that, or with .reset_index(drop=True) to drop it."
        )
    if transform.keeps_rows and frames.is_reordered(result):
        raise DataError(
            f"transform gave the rows of {where} in another order. It must keep their order, since a sample is "
            "known by its place: restore it with .sort_index(level=-1). If only the index is odd, reset it."
        )
    return result


def _rows_in_dict(columns: dict[Any, Any], where: object) -> int:
    if not columns:
        raise DataError(f"transform gave a dict with no columns for {where}.")
    for name, values in columns.items():
        is_one_value = isinstance(values, str | bytes | Mapping | set | pa.Scalar) or getattr(values, "ndim", 1) == 0
        if is_one_value or not hasattr(values, "__len__"):
            raise OptionTypeError(
                f"transform must give an array or a list for each column, with one item a row; it gave "
                f"{type(values).__name__} in column {name!r} for {where}."
            )
    (first, rows), *others = ((name, len(values)) for name, values in columns.items())
    for name, length in others:
        if length != rows:
            raise DataError(f"transform gave {rows} rows in column {first!r}, but {length} in {name!r}, for {where}.")
    return rows


def token_count_error(path: ColumnPath, where: object) -> DataError:
    return DataError(
        f"transform changes the number of tokens in column {format_column(path)} of {where}. The tokens have been "
        "counted already, so each list must keep its length. To count the results, give Packed or Buckets "
        "dataset.map(fn)."
    )


def _lengths(batch: pa.RecordBatch, path: ColumnPath) -> pa.Array:
    return arrow_types.column_at(batch[path[0]], path).value_lengths().fill_null(0)


def _call_on_batch(transform: BoundTransform, where: object, inputs: pa.RecordBatch) -> pa.RecordBatch:
    """Convert `inputs` to the function's format, call it, and convert its result back."""
    result = call_transform(transform, frames.to_format(inputs, transform.format, where), where)
    if transform.format == "cudf":
        result = result.to_arrow(preserve_index=False)
    names = transform.schema.names if transform.schema is not None else frames.column_names(result)
    return pa.RecordBatch.from_arrays([_result_column(transform, result[name], name, where) for name in names], names)


def _result_column(transform: BoundTransform, values: Any, name: str, where: object) -> pa.Array:
    """Convert one returned column to its declared type, or check that it has the type that the first rows had."""
    declared, keeps_stored_type = transform.declared.get(name), name in transform.keeps_stored_type
    try:
        column = to_arrow_array(values, declared, exact=keeps_stored_type)
    except CONVERSION_ERRORS as error:
        hint = "Give the Transform a schema= with its type"
        if declared:
            reason = f", as it is stored. {hint}" if keeps_stored_type else ""
            hint = f"Its type is to be {str(declared)!r}{reason}"
        raise DataError(
            f"transform gave values in column {name!r} for {where} that do not convert. {hint}. pyarrow said: "
            f"{one_line(error)!r}"
        ) from error
    if transform.schema is None or column.type == (expected := transform.schema.field(name).type):
        return column
    # Only a type that was inferred from nulls, empty lists or no rows may differ. Any other cast could change values.
    if is_untyped(column.type) or not len(column):
        with suppress(pa.ArrowException):
            return column.cast(expected) if len(column) else pa.nulls(0, expected)
    example = "pyarrow.list_(...)" if pa.types.is_fixed_size_list(expected) else "..."
    raise DataError(
        f"transform gave column {name!r} as {str(expected)!r} for the first rows, but as {str(column.type)!r} for "
        f"{where}. Name its type: Transform(fn, schema={{{name!r}: {example}}})."
    )


def is_untyped(arrow_type: pa.DataType) -> bool:
    return bool(pa.types.is_null(arrow_type) or (pa.types.is_list(arrow_type) and is_untyped(arrow_type.value_type)))
