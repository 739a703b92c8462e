"""Detecting a transform that returns its rows in another order, as `Table.join` does.

Nothing in a table says which row is which. So where there is cause for doubt, the function is called again on a few
of the rows. Its result must match what the first call gave at those positions.
"""

from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpuload.arrays import Ints
from gpuload.columns import arrow_types
from gpuload.columns.keys import hash_keys, is_key, plain_keys
from gpuload.errors import DataError

# A function whose code has one of these names is checked on every call.
REORDERING_NAMES = frozenset(
    {"join", "join_asof", "merge", "merge_asof", "sort", "sort_by", "sort_values", "group_by", "groupby", "sql"}
)
_RANDOM_ROWS = 32
_RARE_ROWS, _RARE_COLUMNS = 8, 16  # rows with unusual values are checked too, in the first new columns
_TOLERANCE = 0.05  # of the usual spread of a column's floats, since a model's arithmetic varies with its batch size


def check_order(
    inputs: pa.RecordBatch,
    result: pa.RecordBatch,
    call_again: Callable[[pa.RecordBatch], pa.RecordBatch],
    *,
    may_reorder: bool,
    where: object,
) -> None:
    """Raise if `result`, which the function gave for `inputs`, has its rows in another order."""
    if len(inputs) < 2:
        return
    if (displaced := _displaced_row(inputs, result)) is None and not may_reorder:
        return
    for rows in _spot_checks(inputs, result) if displaced is None else [displaced]:
        second_result = call_again(inputs.take(rows))
        for name in result.schema.names:
            if not _values_agree(result[name].take(rows), second_result[name]):
                raise DataError(
                    f"transform gave the rows of {where} in another order, or values in column {name!r} that depend "
                    "on chance or on other rows. A sample is known by its place, so the order must be kept, which "
                    "Table.join does not do. Look rows up instead:\n"
                    "    rows = pyarrow.compute.index_in(table['key'], value_set=side['key'])\n"
                    "    table.append_column('value', side['value'].take(rows))\n"
                    "In pandas, merge with how='left'. Put randomness in collate=, with Seed()."
                )


def _spot_checks(inputs: pa.RecordBatch, result: pa.RecordBatch) -> list[Ints]:
    """Choose the rows for each further call. They stay in order, since a function may restore the order by sorting."""
    if (rows := len(inputs)) <= 2 * _RANDOM_ROWS:  # one call on all of them would only repeat the first call
        return [np.arange(0, rows, 2), np.arange(1, rows, 2)]
    random_rows = np.random.default_rng(0).integers(rows, size=_RANDOM_ROWS)
    chosen = [np.array([0, rows - 1]), random_rows]
    # A joined column may have one value nearly everywhere. Then only its other rows can show a new order.
    new_names = [name for name in result.schema.names if inputs.schema.get_field_index(name) < 0]
    for name in new_names[:_RARE_COLUMNS]:
        if (hashes := _row_hashes(result[name])) is not None:
            usual_hash = np.sort(hashes[random_rows])[_RANDOM_ROWS // 2]
            rare_rows = np.flatnonzero(hashes != usual_hash)
            chosen.append(rare_rows[:: max(1, len(rare_rows) // _RARE_ROWS)])
    return [np.unique(np.concatenate(chosen))]


def _displaced_row(inputs: pa.RecordBatch, result: pa.RecordBatch) -> Ints | None:
    """Find a row that has changed, in a column that as a whole still has the same values."""
    for name in (name for name in result.schema.names if inputs.schema.get_field_index(name) >= 0):
        before, after = inputs[name], result[name]
        if before.type == after.type and memory_location(before) == memory_location(after):
            continue
        old, new = _row_hashes(before), _row_hashes(after)
        if old is not None and new is not None and old.sum() == new.sum() and (old != new).any():
            return np.flatnonzero(old != new)[:1]
    return None


def memory_location(array: pa.Array) -> tuple[object, ...]:
    return array.offset, *(None if buffer is None else buffer.address for buffer in array.buffers())


def _row_hashes(column: pa.Array) -> np.ndarray | None:
    """Hash each value. A list is hashed by its length, and a column of other nested values gives None."""
    column = plain_keys(column)
    if arrow_types.is_list(column.type):
        column = column.value_lengths()
    elif pa.types.is_boolean(column.type):
        column = column.cast(pa.uint8())
    elif pa.types.is_floating(column.type) or pa.types.is_temporal(column.type):
        column = column.view(f"int{column.type.bit_width}")
    return hash_keys(column, 0) if is_key(column.type) else None


def _values_agree(first: pa.Array, second: pa.Array) -> bool:
    first, second = plain_keys(first), plain_keys(second)
    if first.equals(second):
        return True
    if not first.is_valid().equals(second.is_valid()):
        return False
    if arrow_types.is_list(first.type):
        # Lists of different lengths prove nothing, since the function may pad them to the longest in its call.
        same_length = pc.equal(first.value_lengths(), second.value_lengths())
        return _values_agree(first.filter(same_length).flatten(), second.filter(same_length).flatten())
    if pa.types.is_struct(first.type):
        return all(map(_values_agree, first.flatten(), second.flatten()))
    if not pa.types.is_floating(first.type):
        return bool(pa.types.is_nested(first.type))  # maps pass, since a NaN alone makes them unequal
    old, new = (array.to_numpy(zero_copy_only=False).astype(np.float64) for array in (first, second))
    finite = old[np.isfinite(old)]
    spread = np.median(np.abs(finite - np.median(finite))) if len(finite) else 0  # a median ignores sentinel values
    return bool(np.allclose(old, new, rtol=1e-5, atol=_TOLERANCE * spread, equal_nan=True))
