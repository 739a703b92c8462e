"""Counting the distinct values of a column, for `Dataset.vocabulary`."""

import functools
from collections.abc import Iterable
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from gpuload.columns import arrow_types
from gpuload.columns.fields import Fields
from gpuload.columns.keys import is_key, plain_keys
from gpuload.columns.paths import ColumnPath, format_column
from gpuload.dataset.reading import ShardReader
from gpuload.dataset.runner import FileRunner
from gpuload.dataset.scans import scan_column, scan_shards
from gpuload.dataset.transform_trial import MappedTable
from gpuload.errors import OptionTypeError
from gpuload.parquet.footer import Footer
from gpuload.parquet.slices import ShardSlice

_MERGED_ROWS = 1 << 20


def vocabulary(
    table: MappedTable, runner: FileRunner, name: object, *, min_count: int, max_size: int | None
) -> list[Any]:
    path, arrow_type = Fields(table.info.schema).find(name)
    if not is_key(arrow_types.element_type(arrow_type)):
        raise OptionTypeError(
            f"A vocabulary is of strings or integers, or lists of them, but column {format_column(path)} is "
            f"{str(arrow_type)!r}."
        )
    if not table.rows.size.samples:
        return []
    count_shard = functools.partial(_count_values_in_shard, path)
    reader = table.reader(path[:1])
    counts = _sum_counts(scan_shards(table.rows, reader, runner, "vocabulary", count_shard, merge=_sum_counts))
    counts = counts.filter(pc.greater_equal(counts["counts"], min_count))
    return list(counts.sort_by([("counts", "descending"), ("values", "ascending")])["values"][:max_size].to_pylist())


def _count_values_in_shard(path: ColumnPath, reader: ShardReader, shard: ShardSlice, footer: Footer) -> pa.Table:
    return _sum_counts(map(_count_values, scan_column(reader, shard, footer, path)))


def _count_values(column: pa.Array) -> pa.Table:
    """Return a table with the columns "values" and "counts"."""
    is_text = arrow_types.is_text(arrow_types.element_type(arrow_types.unwrap(column.type)))
    values = plain_keys(column.flatten() if arrow_types.is_list(column.type) else column)
    if not pa.types.is_integer(values.type):  # all the distinct strings together may take over 2 GB
        values = values.cast(pa.large_string() if is_text else pa.large_binary())
    return pa.Table.from_struct_array(pc.value_counts(values.drop_null()))


def _sum_counts(tables: Iterable[pa.Table]) -> pa.Table:
    """Add up tables of counts. Merging whenever the waiting ones outgrow the sum keeps memory near the sum's size."""

    def merge(parts: list[pa.Table]) -> pa.Table:
        sums = pa.concat_tables(parts).group_by("values", use_threads=False).aggregate([("counts", "sum")])
        return pa.table({"values": sums["values"], "counts": sums["counts_sum"]})

    parts, waiting_rows = [], 0
    for table in tables:
        parts.append(table)
        if (waiting_rows := waiting_rows + len(table)) > max(_MERGED_ROWS, 2 * len(parts[0])):
            parts, waiting_rows = [merge(parts)], 0
    return merge(parts) if len(parts) > 1 else parts[0]
