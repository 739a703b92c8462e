"""Finding the runs in one shard. A run ends at a new series, at a gap in time, and at rows that filters drop."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from gpuload.arrays import Ints
from gpuload.columns.arrow_types import column_at
from gpuload.columns.fields import Fields
from gpuload.columns.keys import hash_keys
from gpuload.columns.paths import ColumnPath, format_column
from gpuload.dataset.reading import ShardReader
from gpuload.errors import DataError
from gpuload.parquet.footer import Footer
from gpuload.parquet.slices import ShardSlice
from gpuload.samples.series_options import SeriesSpec

Hashes = NDArray[np.uint64]
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


class ShardRuns(NamedTuple):
    offsets: Ints  # where each run starts among the shard's rows, followed by the end
    keys: Hashes  # a hash of each series' key, in order
    first_time: Any  # this and `last_time` are arrays of one value, or None without a time column
    last_time: Any
    first_row: int  # this and `last_row` count the row group's stored rows, before any filter
    last_row: int


def runs_in_shard(series: SeriesSpec, reader: ShardReader, shard: ShardSlice, footer: Footer) -> ShardRuns:
    """`reader` gives the columns that the series are sorted by. A time that goes backwards in a series is an error."""
    breaks, keys, row = [np.array([0, shard.shard_rows])], list[Hashes](), 0
    last_key, last_time, first_time = np.empty(0, np.uint64), None, None
    mask, batches = reader.open(shard, footer)
    first_row, last_row = 0, footer.rows[shard.group] - 1
    if mask is not None:
        stored_rows = np.flatnonzero(mask.to_numpy(zero_copy_only=False))
        breaks.append(np.flatnonzero(np.diff(stored_rows) > 1) + 1)
        first_row, last_row = int(stored_rows[0]), int(stored_rows[-1])
    for batch in batches if reader.names else ():
        hashes = _hash_rows(batch, series.by)
        starts_run = hashes != np.concatenate([last_key if row else ~hashes[:1], hashes[:-1]])
        keys.append(hashes[starts_run])
        if series.time:
            times = _times(batch, series.time, shard)
            previous = np.concatenate([times[:1] if last_time is None else last_time, times[:-1]])
            if (goes_back := (times < previous) & ~starts_run).any():
                raise unsorted_error(series, batch.schema, previous[goes_back][0], times[goes_back][0], str(shard))
            starts_run |= is_gap(previous, times, series)
            last_time, first_time = times[-1:], times[:1] if first_time is None else first_time
        breaks.append(row + np.flatnonzero(starts_run))
        last_key, row = hashes[-1:], row + len(batch)
    all_keys = np.concatenate(keys) if keys else np.zeros(1, np.uint64)
    return ShardRuns(np.unique(np.concatenate(breaks)), all_keys, first_time, last_time, first_row, last_row)


def is_gap(earlier: Any, later: Any, series: SeriesSpec) -> Any:
    """Compare two arrays of times, and say where they are more than `max_gap` apart."""
    if series.max_gap is None:
        return np.zeros(len(later), bool)
    if later.dtype.kind == "f":  # rounding must not turn a regular step into a gap
        slack = np.spacing(np.maximum(abs(earlier), abs(later))).astype(np.float64)
        return later.astype(np.float64) - earlier > series.max_gap + slack
    return later.astype(np.uint64) - earlier.astype(np.uint64) > series.max_gap  # this wraps to the true distance


def unsorted_error(
    series: SeriesSpec, schema: pa.Schema, before: Any, after: Any, where: str, hint: str = ""
) -> DataError:
    assert series.time
    times = pa.array(np.array([before, after]))
    if pa.types.is_temporal(stored := Fields(schema).find(series.time)[1]):
        with suppress(pa.ArrowException):
            times = times.view(stored).cast(pa.string())
    hint += "" if series.by else " If the data has several series, name their column with by=."
    return DataError(
        f"Windows needs sorted rows, but column {format_column(series.time)} goes back from {times[0]} to {times[1]} "
        f"in {where}. {series.sort_hint}{hint}"
    )


def keys_with_hash(
    key_hash: int, series: SeriesSpec, reader: ShardReader, shard: ShardSlice
) -> Iterator[tuple[Any, ...]]:
    """Yield the values of `by` for the series in a shard whose key has this hash."""
    is_inside = False
    for batch in reader.read(shard):
        matches = _hash_rows(batch, series.by) == key_hash
        for row in np.flatnonzero(matches & ~np.append(is_inside, matches[:-1]))[:2].tolist():
            yield tuple(column_at(batch[path[0]], path)[row].as_py() for path in series.by)
        is_inside = matches[-1]


def _plain_column(batch: pa.RecordBatch, path: ColumnPath) -> pa.Array:
    """Return a column without any dictionary, with times as integers and bools as bytes."""
    column = column_at(batch[path[0]], path)
    column = column.dictionary_decode() if isinstance(column, pa.DictionaryArray) else column
    if pa.types.is_temporal(column.type):
        return column.view(pa.int32() if column.type.bit_width == 32 else pa.int64())
    return column.cast(pa.uint8()) if pa.types.is_boolean(column.type) else column


def _hash_rows(batch: pa.RecordBatch, paths: tuple[ColumnPath, ...]) -> Hashes:
    hashes = np.zeros(len(batch), np.uint64)
    for path in paths:
        hashes = hashes * _MULTIPLIER + hash_keys(_plain_column(batch, path), 0)
    return hashes


def _times(batch: pa.RecordBatch, path: ColumnPath, shard: ShardSlice) -> Any:
    column = _plain_column(batch, path)
    times = column.to_numpy(zero_copy_only=False)
    if column.null_count or (times.dtype.kind == "f" and not np.isfinite(times).all()):
        raise DataError(
            f"Windows needs a time for every row, but column {format_column(path)} has a null, NaN or infinity in "
            f"{shard}. Drop such rows with filters=."
        )
    return times
