"""Reading the tables, frames and Python values that `to_batch` is given, as one record batch."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from types import NoneType
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from gpuload.errors import DataError, OptionTypeError, one_line, quoted_list
from gpuload.serving.times import with_exact_times
from gpuload.transform.convert import CONVERSION_ERRORS, to_arrow_array

WHERE = "the table given to to_batch"
_PLAIN_TYPES = {
    frozenset(): pa.null(),
    frozenset([int]): pa.int64(),
    frozenset([float]): pa.float64(),
    frozenset([int, float]): pa.float64(),  # pyarrow refuses an integer that would lose digits
    frozenset([str]): pa.string(),
}


class GivenTable(NamedTuple):
    batch: pa.RecordBatch
    is_pandas: bool = False  # which turns integers into floats when one of them is missing


def read_table(table: Any, is_read: Callable[[str], bool], types: Mapping[str, pa.DataType]) -> GivenTable:
    """Convert the columns that are read. `types` helps where Python values do not show their type."""
    if isinstance(table, pa.RecordBatch):
        return GivenTable(table)
    is_pandas = type(table).__module__.startswith("pandas") and hasattr(table, "columns")
    if not is_pandas and hasattr(table, "__arrow_c_stream__"):
        return GivenTable(_one_batch(table if isinstance(table, pa.Table) else pa.table(table)))
    if isinstance(table, Sequence) and all(isinstance(row, Mapping) for row in table):
        keys = dict.fromkeys(itertools.chain.from_iterable(table))
        table = {key: [row.get(key) for row in table] for key in keys}
    if not (is_pandas or isinstance(table, Mapping)):
        raise OptionTypeError(
            "to_batch takes an Arrow table, a pandas or Polars frame, a dict of columns or a list of rows; got a "
            f"{type(table).__name__}."
        )
    columns = [(str(name), values) for name, values in table.items()]
    arrays = {name: _to_array(name, values, types.get(name)) for name, values in columns if is_read(name)}
    if len(lengths := {len(array): name for name, array in arrays.items()}) > 1:
        (one, first), (other, second) = list(lengths.items())[:2]
        raise DataError(f"In {WHERE}, column {first!r} has {one} values and {second!r} has {other}.")
    # The other columns keep their names, so that an error can suggest one of them.
    unread = pa.nulls(next(iter(lengths), len(table) if is_pandas else min(1, len(columns))))
    names = [name for name, _ in columns]
    return GivenTable(pa.RecordBatch.from_arrays([arrays.get(name, unread) for name in names], names), is_pandas)


def check_distinct_names(schema: pa.Schema) -> None:
    if duplicates := [name for name in dict.fromkeys(schema.names) if len(schema.get_all_field_indices(name)) > 1]:
        raise DataError(f"There are several columns named {quoted_list(duplicates)} in {WHERE}. Keep one of each.")


def _one_batch(table: pa.Table) -> pa.RecordBatch:
    if len(batches := table.to_batches()) == 1:
        return batches[0]
    return pa.concat_batches(batches) if batches else pa.RecordBatch.from_pylist([], table.schema)


def _to_array(name: str, values: Any, known_type: pa.DataType | None) -> pa.Array:
    if isinstance(values, str | bytes | Mapping) or not hasattr(values, "__len__"):
        raise OptionTypeError(
            f"Column {name!r} in {WHERE} must be a list or an array; got {values!r:.100}. Put a single row in a list."
        )
    try:
        if hasattr(values, "iloc") and isinstance(values.dtype, np.dtype) and values.dtype.kind in "biuf":
            return pa.array(values.values, from_pandas=True)  # several times quicker than converting the Series
        try:
            # Saying the type of plain values saves inferring it, which takes far longer than converting a few of them.
            plain_type = _PLAIN_TYPES.get(frozenset(map(type, values)) - {NoneType}) if type(values) is list else None
            array = pa.array(values, plain_type) if plain_type else to_arrow_array(values, None)
        except CONVERSION_ERRORS:  # as for the largest integers
            if known_type is None:
                raise
            return to_arrow_array(values, known_type)
        if not plain_type and (isinstance(values, list | tuple) or getattr(values, "dtype", None) == "object"):
            array = with_exact_times(array, values)
        needs_map = known_type is not None and pa.types.is_map(known_type) and not pa.types.is_map(array.type)
        return to_arrow_array(values, known_type) if needs_map else array  # dicts are taken for structs
    except CONVERSION_ERRORS as error:
        raise DataError(f"Column {name!r} in {WHERE} does not hold values of one type: {one_line(error)!r}") from error
