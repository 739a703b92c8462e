"""Finding the runs in one shard. A run ends at a new series, at a gap in time, and at rows that filters drop."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from gpuload.arrays import Bools, Ints
from gpuload.columns.arrow_types import column_at
from gpuload.columns.keys import hash_keys, plain_keys
from gpuload.columns.paths import ColumnPath
from gpuload.dataset.reading import ShardReader
from gpuload.parquet.footer import Footer
from gpuload.parquet.slices import ShardSlice
from gpuload.samples.series_errors import SeriesErrors
from gpuload.samples.series_options import SeriesSpec

Hashes = NDArray[np.uint64]
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_MOST_KEPT_BYTES = 64 << 20  # for one source, which is enough for 16 million runs
_ENTRY_BYTES = 400  # of the Python objects around one shard's offsets


class ShardRuns(NamedTuple):
    offsets: Ints  # where each run starts among the shard's rows, followed by the end
    keys: Hashes  # a hash of each series' key, in order
    first_time: Any  # this and `last_time` are arrays of one value, or None without a time column
    last_time: Any
    first_row: int  # this and `last_row` count the row group's stored rows; they matter only where filters make breaks
    last_row: int


class KnownRuns:
    """A cache of where the runs of shards start, so that loads need not read the keys again.

    Like `RowMasks`, it fills once, evicts nothing and has no lock.
    """

    def __init__(self) -> None:
        self._offsets: dict[tuple[object, ...], NDArray[np.uint32]] = {}
        self._nbytes = 0

    def get(self, shard: ShardSlice) -> Ints | None:
        offsets = self._offsets.get(self._key(shard))
        return None if offsets is None else offsets.astype(np.int64)

    def put(self, shard: ShardSlice, offsets: Ints) -> None:
        nbytes = 4 * len(offsets) + _ENTRY_BYTES
        if self._nbytes + nbytes <= _MOST_KEPT_BYTES and shard.shard_rows < 1 << 32:
            self._offsets[self._key(shard)] = offsets.astype(np.uint32)
            self._nbytes += nbytes

    @staticmethod
    def _key(shard: ShardSlice) -> tuple[object, ...]:
        return shard.file.path, shard.file.content_digest, shard.group, shard.digest

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process starts with none. They are large, and Dask's workers know a job by its pickle."""
        return KnownRuns, ()


def runs_in_shard(
    series: SeriesSpec, errors: SeriesErrors, reader: ShardReader, shard: ShardSlice, footer: Footer
) -> ShardRuns:
    """`reader` gives the columns that the series are sorted by. A time that goes backwards in a series is an error."""
    breaks, keys, row = list[Ints](), list[Hashes](), 0
    last_key, last_time, first_time = None, None, None
    mask, batches = reader.open(shard, footer)
    for batch in batches if reader.names else ():
        columns = [plain_keys(_plain_column(batch, path)) for path in series.by]
        starts_run = _starts_of_series(columns, len(batch))
        hashes = _hash_rows(columns, np.flatnonzero(starts_run))
        if hashes[0] == last_key:  # the series goes on from the batch before
            starts_run[0] = False
        keys.append(hashes if starts_run[0] else hashes[1:])
        if series.time:
            times = _times(batch, series.time, shard, errors)
            previous = np.concatenate([times[:1] if last_time is None else last_time, times[:-1]])
            if (goes_back := (times < previous) & ~starts_run).any():
                raise errors.unsorted(batch.schema, previous[goes_back][0], times[goes_back][0], str(shard))
            starts_run |= is_gap(previous, times, series)
            last_time, first_time = times[-1:].copy(), times[:1].copy() if first_time is None else first_time
        breaks.append(row + np.flatnonzero(starts_run))
        last_key, row = hashes[-1], row + len(batch)
    offsets = np.append(np.concatenate(breaks) if breaks else 0, shard.shard_rows)

    first_row, last_row = 0, footer.rows[shard.group] - 1
    if mask is not None and not series.skip_filtered:
        stored_rows = np.flatnonzero(mask.to_numpy(zero_copy_only=False))
        offsets = np.union1d(offsets, np.flatnonzero(np.diff(stored_rows) > 1) + 1)
        first_row, last_row = int(stored_rows[0]), int(stored_rows[-1])
    all_keys = np.concatenate(keys) if keys else np.zeros(1, np.uint64)
    return ShardRuns(offsets, all_keys, first_time, last_time, first_row, last_row)


def is_gap(earlier: Any, later: Any, series: SeriesSpec) -> Any:
    """Compare two arrays of times, and say where they are more than `max_gap` apart."""
    if series.max_gap is None:
        return np.zeros(len(later), bool)
    if later.dtype.kind == "f":  # rounding must not turn a regular step into a gap
        slack = np.spacing(np.maximum(abs(earlier), abs(later))).astype(np.float64)
        return later.astype(np.float64) - earlier > series.max_gap + slack
    return later.astype(np.uint64) - earlier.astype(np.uint64) > series.max_gap  # this wraps to the true distance


def keys_with_hash(
    key_hash: int, series: SeriesSpec, reader: ShardReader, shard: ShardSlice
) -> Iterator[tuple[Any, ...]]:
    """Yield the values of `by` for the series in a shard whose key has this hash."""
    is_inside = False
    for batch in reader.read(shard):
        columns = [plain_keys(_plain_column(batch, path)) for path in series.by]
        matches = _hash_rows(columns, np.arange(len(batch))) == key_hash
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


def _starts_of_series(keys: Sequence[pa.Array], rows: int) -> Bools:
    """Flag the first row, and each whose key differs from that of the row before. A null equals a null."""
    starts = np.zeros(rows, bool)
    starts[0] = True
    for column in keys:
        if pa.types.is_integer(column.type) and not column.null_count:
            values = column.to_numpy()
            starts[1:] |= values[1:] != values[:-1]
        else:
            is_null = column.is_null().to_numpy(zero_copy_only=False)
            differs = pc.not_equal(column[1:], column[:-1]).fill_null(False).to_numpy(zero_copy_only=False)
            starts[1:] |= differs | (is_null[1:] != is_null[:-1])
    return starts


def _hash_rows(keys: Sequence[pa.Array], rows: Ints) -> Hashes:
    hashes = np.zeros(len(rows), np.uint64)
    for column in keys:
        hashes = hashes * _MULTIPLIER + hash_keys(column.take(rows), 0)
    return hashes


def _times(batch: pa.RecordBatch, path: ColumnPath, shard: ShardSlice, errors: SeriesErrors) -> Any:
    column = _plain_column(batch, path)
    times = column.to_numpy(zero_copy_only=False)
    if column.null_count or (times.dtype.kind == "f" and not np.isfinite(times).all()):
        raise errors.missing_time(shard)
    return times
