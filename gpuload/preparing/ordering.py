"""The order of the output's rows. A shuffle is a sort too: by a hash of the seed and of each row's number."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpuload.arrays import Bools, Ints
from gpuload.columns import arrow_types
from gpuload.columns.fields import Fields
from gpuload.columns.paths import ColumnPath, format_column
from gpuload.errors import OptionTypeError
from gpuload.plan.splitmix import GOLDEN_RATIO, finalise


@dataclass(frozen=True)
class RowOrder:
    """With neither a seed nor columns, rows stay in stored order."""

    seed: int | None = None
    sort_by: tuple[ColumnPath, ...] = ()

    @property
    def reorders(self) -> bool:
        return self.seed is not None or bool(self.sort_by)

    def check_sortable(self, schema: pa.Schema) -> None:
        fields = Fields(schema)
        for path in self.sort_by:
            if pa.types.is_nested(arrow_type := fields.find(path)[1]):
                raise OptionTypeError(
                    f"sort_by names column {format_column(path)}, which is {str(arrow_type)!r} and has no order. Sort "
                    "by numbers, times or strings. A struct's field is named by a tuple inside the list."
                )

    def extend_schema(self, schema: pa.Schema) -> pa.Schema:
        """Add the column that carries a shuffle's keys. It is found by its place, so any name may clash with its."""
        return schema if self.seed is None else schema.append(pa.field("shuffle key", pa.uint64()))

    def extra_columns(self, row_numbers: Ints) -> list[pa.Array]:
        """Return the values of the columns that `extend_schema` adds."""
        return [] if self.seed is None else [pa.array(shuffle_keys(row_numbers, self.seed))]

    def keys(self, table: pa.Table) -> pa.Table:
        """Return the columns to sort by, in types that Arrow can compare. `table` has the extended schema."""
        if self.seed is not None:
            return pa.table({"0": table.column(table.num_columns - 1)})
        columns = (_comparable(table.column(table.schema.names.index(path[0])), path) for path in self.sort_by)
        return pa.table({str(number): column for number, column in enumerate(columns)})

    def argsort(self, keys: pa.Table) -> Ints:
        """Sort stably, with NaN and then nulls last. Nothing else compares keys, so no two steps can disagree."""
        if self.seed is not None:  # the keys are distinct, so the faster, unstable sort gives the same result
            return np.argsort(keys.column(0).to_numpy())
        indices = pc.sort_indices(keys.combine_chunks(), [(name, "ascending") for name in keys.column_names])
        return np.asarray(indices.to_numpy().view(np.int64))

    def first_key_changes(self, keys: pa.Table, order: Ints) -> Bools:
        """Flag the rows, taken in `order`, whose first key differs from the row before. The first row is flagged."""
        changes = np.ones(len(order), bool)
        if self.sort_by and len(order) > 1:
            column = keys.column(0).take(order).combine_chunks()
            changes[1:] = ~_are_same(column[1:], column[:-1])
        return changes


def shuffle_keys(row_numbers: Ints, seed: int) -> Any:
    """Hash each number. Every step can be undone, so distinct numbers get distinct keys."""
    offset = finalise(np.array([seed], np.uint64) + GOLDEN_RATIO)
    return finalise(finalise(row_numbers.astype(np.uint64) * GOLDEN_RATIO) + offset)


def _comparable(column: pa.ChunkedArray, path: ColumnPath) -> pa.Array:
    keys = arrow_types.column_at(column.combine_chunks(), path)
    return keys.cast(pa.float32()) if pa.types.is_float16(keys.type) else keys


def _are_same(a: pa.Array, b: pa.Array) -> Bools:
    """Compare as the sort does: a null is the same as a null, and a NaN as a NaN."""
    same = pc.and_(a.is_null(), b.is_null())
    if not pa.types.is_null(a.type):
        same = pc.or_(same, pc.equal(a, b).fill_null(False))
    if pa.types.is_floating(a.type):
        same = pc.or_(same, pc.and_(a.is_nan(), b.is_nan()).fill_null(False))
    return np.asarray(same.to_numpy(zero_copy_only=False))
