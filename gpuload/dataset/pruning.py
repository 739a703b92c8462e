"""Deciding a filter for whole files and row groups, from partition values and statistics, without reading rows.

What is known about the rows is written as a *guarantee*, which is an expression that is true for them. pyarrow's
simplifier then says whether the filter can be true under that guarantee.
"""

import enum
import itertools
import json
import math
from collections.abc import Iterable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpuload.columns import arrow_types
from gpuload.dataset.terms import all_of
from gpuload.errors import DataError
from gpuload.parquet.conform import cast_exactly, partition_value
from gpuload.parquet.footer import Footer
from gpuload.parquet.row_group import DatasetView
from gpuload.storage.files import File
from gpuload_kernels import thrift

_MOST_GUARANTEES = 32  # for one row group
_NUMPY_TYPES = {"BOOLEAN": "?", "INT32": "<i4", "INT64": "<i8", "FLOAT": "<f4", "DOUBLE": "<f8"}
_TIME_UNITS = {"milliseconds": "ms", "microseconds": "us", "nanoseconds": "ns"}


class Passing(enum.Enum):
    """Which rows of a row group pass a filter."""

    NONE, ALL, UNKNOWN = range(3)


def prune_by_partition(
    files: Sequence[File], expression: pc.Expression, schema: pa.Schema, keys: Iterable[str]
) -> list[File]:
    """Return the files whose values for the partition keys `keys` let some row pass."""
    fields = [schema.field(key) for key in keys]
    partitions = list(dict.fromkeys(file.partition for file in files))
    guarantees = [
        all_of([_has_value(key.name, dict(partition).get(key.name), key.type) for key in fields])
        for partition in partitions
    ]
    possible = {partitions[i] for i in _satisfiable(expression, guarantees, schema)}
    return [file for file in files if file.partition in possible]


def passing_by_statistics(footer: Footer, view: DatasetView) -> list[Passing]:
    """Say for each row group which of its rows pass the view's expression."""
    expression, reads, all_groups = view.selection.expression, view.selection.reads, range(len(footer.rows))
    if expression is None:
        return [Passing.ALL for _ in all_groups]
    text = str(expression)
    usable = [name for name in reads if name not in footer.leaves or _simplifies_correctly(text, view.types[name])]
    groups, guarantees = [], []  # each row of a group meets at least one of that group's guarantees
    for group in all_groups:
        by_column: list[list[pc.Expression]] = []
        for cases in (_column_cases(footer, group, name, view.types[name]) for name in usable):
            if cases and len(cases) * math.prod(map(len, by_column)) <= _MOST_GUARANTEES:
                by_column.append(cases)
        for combination in itertools.product(*by_column):
            groups.append(group)
            guarantees.append(all_of(combination))
    schema = pa.schema([view.schema.field(name) for name in reads])
    may_pass = {groups[i] for i in _satisfiable(expression, guarantees, schema)}
    may_fail = {groups[i] for i in _satisfiable(~expression | expression.is_null(), guarantees, schema)}
    return [
        Passing.NONE if group not in may_pass else Passing.UNKNOWN if group in may_fail else Passing.ALL
        for group in all_groups
    ]


def min_max_statistics(footer: Footer, group: int, name: str) -> pa.Array | None:
    """Return a flat column's minimum and maximum in its stored type, or None if the statistics cannot be trusted."""
    arrow_type, leaf = arrow_types.unwrap(footer.types[name]), footer.leaves[name][0]
    chunk, dtype = footer.chunks[group, leaf], _NUMPY_TYPES.get(footer.file_schema.leaves[leaf].physical_type)
    low, high = footer.bytes_at(chunk[thrift.MIN_VALUE]), footer.bytes_at(chunk[thrift.MAX_VALUE])
    is_unsigned = pa.types.is_unsigned_integer(arrow_type)
    if None in (low, high) and dtype and not is_unsigned:  # Parquet's older fields order all numbers as signed
        low, high = footer.bytes_at(chunk[thrift.SIGNED_MIN]), footer.bytes_at(chunk[thrift.SIGNED_MAX])
    if low is None or high is None or pa.types.is_nested(arrow_type):
        return None
    try:
        if arrow_types.is_text(arrow_type):
            return pa.array([low, high]).cast(arrow_type) if low <= high else None
        if not dtype or {len(low), len(high)} != {np.dtype(dtype).itemsize}:
            return None
        numbers = np.frombuffer(low + high, dtype.replace("i", "u") if is_unsigned else dtype)
        if not numbers[0] <= numbers[1]:  # a NaN fails this too
            return None
        if pa.types.is_timestamp(arrow_type):
            logical_type = json.loads(footer.metadata.schema.column(leaf).logical_type.to_json())
            unit = _TIME_UNITS.get(logical_type.get("timeUnit"))
            return pa.array(numbers).cast(pa.timestamp(unit, arrow_type.tz)).cast(arrow_type) if unit else None
        supported = pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean, pa.types.is_date32
        return pa.array(numbers).cast(arrow_type) if any(test(arrow_type) for test in supported) else None
    except pa.ArrowException:  # for example, a string was truncated inside a character
        return None


def may_contradict_its_folders(file: File) -> bool:
    """Say whether the file stores a partition key, and its statistics do not prove that it has its folder's value."""
    try:
        footer = Footer(file)
    except DataError:  # a partition that is still being written must not stop a job that leaves it out
        return False
    stored_keys = ((key, text) for key, text in file.partition if key in footer.leaves)
    for (key, text), group in itertools.product(stored_keys, range(len(footer.rows))):
        try:
            min_max = min_max_statistics(footer, group, key)
            if min_max is None or _may_have_nulls(footer, group, key):
                return True
            if list(min_max) != [partition_value(text, min_max.type)] * 2:
                return True
        except pa.ArrowException:
            return True
    return False


def _simplifies_correctly(expression: str, column_type: pa.DataType) -> bool:
    """The simplifier orders NaN among the numbers, and does not round the values of an `isin` as the kernel does."""
    if pa.types.is_floating(column_type) and (column_type == pa.float16() or "nan" in expression.lower()):
        return False
    may_round = pa.types.is_floating(column_type) or pa.types.is_temporal(column_type)
    return not may_round or expression.count("is_in(") == expression.count(f"value_set={column_type}:")


def _column_cases(footer: Footer, group: int, name: str, column_type: pa.DataType) -> list[pc.Expression]:
    """List expressions on one column, one of which is true for each row. The list is empty if nothing is known."""
    if name not in footer.leaves:
        return [_has_value(name, footer.value_if_missing(name), column_type)]
    if column_type != arrow_types.unwrap(column_type) or (min_max := min_max_statistics(footer, group, name)) is None:
        return []
    try:
        low, high = cast_exactly(min_max, column_type)
    except pa.ArrowException:
        return []
    cases = [(pc.field(name) >= low) & (pc.field(name) <= high)]
    if _may_have_nulls(footer, group, name):
        cases.append(pc.field(name).is_null())
    if pa.types.is_floating(column_type):  # statistics leave NaN out
        cases.append(pc.field(name) == pa.scalar(math.nan, column_type))
    return cases


def _may_have_nulls(footer: Footer, group: int, name: str) -> bool:
    return bool(footer.chunks[group, footer.leaves[name][0], thrift.NULLS])  # the count is -1 if it is unknown


def _has_value(name: str, text: str | None, column_type: pa.DataType) -> pc.Expression:
    """Guarantee that a column has the value of a partition or a default."""
    value = partition_value(text, column_type)
    return pc.field(name) == value if value.is_valid else pc.field(name).is_null()


def _satisfiable(expression: pc.Expression, guarantees: list[pc.Expression], schema: pa.Schema) -> Iterable[int]:
    """Return the numbers of the guarantees under which `expression` may be true.

    Python can reach the simplifier only through a pyarrow data set, so this makes one. Its files are never opened.
    """
    import pyarrow.dataset as ds
    import pyarrow.fs

    names, filesystem = list(map(str, range(len(guarantees)))), pyarrow.fs.LocalFileSystem()
    try:
        dataset = ds.FileSystemDataset.from_paths(names, schema, ds.ParquetFileFormat(), filesystem, guarantees)
        return [int(fragment.path) for fragment in dataset.get_fragments(expression)]
    except pa.ArrowException:
        return range(len(guarantees))
