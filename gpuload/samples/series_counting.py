"""Counting the samples in series: each shard is reduced to an outline, and runs are then joined across shards."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from gpuload.arrays import Bools, Ints, offsets_from_sizes
from gpuload.dataset.dataset import Dataset
from gpuload.dataset.index import SampleCounts
from gpuload.dataset.reading import ShardReader
from gpuload.dataset.scans import scan_shards
from gpuload.parquet.footer import Footer
from gpuload.parquet.slices import ShardSlice
from gpuload.samples.series import Hashes, is_gap, keys_with_hash, runs_in_shard
from gpuload.samples.series_errors import SeriesErrors, sort_command
from gpuload.samples.series_kind import SeriesKind
from gpuload.storage.listing import Listing


class _Outline(NamedTuple):
    """What counting needs of one shard. Only its first and last runs can go on in other shards."""

    head: int  # the rows of its first run
    tail: int = 0  # the rows of its last run, unless that is the first
    inner_samples: int = 0  # in the runs between those two
    inner_rows: int = 0  # that those samples cover
    inner_reach: int = 0  # the row after the last of those samples
    inner_longest: int = 0  # the rows of the longest of those samples
    keys: Hashes = np.zeros(1, np.uint64)
    first_time: Any = None
    last_time: Any = None
    # The file's row numbers at which the shard starts and stops, and the file's rows. None if no row is dropped.
    stored_rows: tuple[int, int, int] | None = None


class _OuterSamples(NamedTuple):
    """For each shard, the samples that start in its first run; or those that start in its last."""

    samples: Ints
    skip: Ints  # the rows of the shard before the first of them
    reach: Ints
    length: Ints


def count_samples_in_series(dataset: Dataset, kind: SeriesKind) -> SampleCounts:
    index, listing, series = dataset._index, dataset._catalog.listing, kind.series
    shards, selection = list(index.shards()), index.selection
    reader = dataset._table.reader(sorted(kind.counted_columns()))
    drops_rows = selection.reads or selection.expression is not None or any(file.deleted for file in listing.files)
    has_filter_breaks = drops_rows and not series.skip_filtered
    # A copy of the rows that pass would not show where the others were, so its samples would run across them.
    errors = kind.errors("" if has_filter_breaks else sort_command(dataset, series))
    if series.sort_order or has_filter_breaks:
        scan = functools.partial(_scan_shard, kind, errors)
        by_file, outlines = scan_shards(index, reader, dataset._catalog.runner, "series", scan), []
        for shard, (outline, offsets) in zip(shards, itertools.chain.from_iterable(by_file), strict=True):
            outlines.append(outline)
            if outline.tail and not reader.transform:
                kind.known_runs.put(shard, offsets)
    else:
        outlines = [_Outline(shard.shard_rows) for shard in shards]
    if series.by and shards:
        _check_series_are_together(shards, [outline.keys for outline in outlines], errors, reader)
    continues = np.zeros(len(shards), bool)
    continues[1:] = list(_continues_run(shards, outlines, errors, dataset._table.info.schema, listing))
    return _join_outlines(kind, outlines, continues, index.counts)


def _join_outlines(kind: SeriesKind, outlines: list[_Outline], continues: Bools, shard_rows: Ints) -> SampleCounts:
    """Only shards that have rows have an outline. `continues` says whose first run goes on from the one before."""
    table = np.array([outline[:6] for outline in outlines], np.int64).reshape(-1, 6)
    head, tail, inner_samples, inner_rows, inner_reach, inner_longest = table.T
    offsets = offsets_from_sizes(shard_rows[shard_rows > 0])
    starts, stops = offsets[:-1], offsets[1:]
    # These breaks bound the first and last runs of shards. The ones that lie deeper in a shard do not matter here.
    tail_starts = (stops - tail)[tail > 0]
    breaks = np.unique(np.concatenate([starts[~continues], (starts + head)[tail > 0], tail_starts, offsets[-1:]]))

    def samples_between(lows: Ints, highs: Ints) -> _OuterSamples:
        """The rows from `lows` to `highs` are a part of one run in each shard."""
        run = np.minimum(breaks.searchsorted(lows, "right"), len(breaks) - 1) - 1
        run_starts, run_stops = breaks[run], breaks[run + 1]
        count, first_rows = kind.samples_between(run_starts, run_stops, lows, highs)
        skip = np.where(count > 0, first_rows - starts, 0)
        reach = np.where(count > 0, np.minimum(kind.reach_of(skip, count), run_stops - starts), 0)
        return _OuterSamples(
            count, skip, reach, np.where(count > 0, np.minimum(run_stops - run_starts, kind.length), 0)
        )

    def for_all_shards(values: Ints) -> Ints:
        spread = np.zeros(len(shard_rows), np.int64)
        spread[shard_rows > 0] = values
        return spread

    leading, trailing = samples_between(starts, starts + head), samples_between(stops - tail, stops)
    details = {"skips": leading.skip, "leading": leading.samples}
    if kind.lengths_vary:
        details["longest"] = np.max([leading.length, inner_longest, trailing.length], axis=0)
    outer_runs = np.unique(breaks.searchsorted(np.append(starts, tail_starts), "right") - 1)
    return SampleCounts(
        samples=for_all_shards(leading.samples + inner_samples + trailing.samples),
        units=shard_rows,
        reach=for_all_shards(np.max([leading.reach, inner_reach, trailing.reach], axis=0)),
        dropped=int(offsets[-1]) - kind.rows_covered(np.diff(breaks)[outer_runs]) - int(inner_rows.sum()),
        details={name: for_all_shards(values) for name, values in details.items()},
    )


def _scan_shard(
    kind: SeriesKind, errors: SeriesErrors, reader: ShardReader, shard: ShardSlice, footer: Footer
) -> tuple[_Outline, Ints]:
    """Return a shard's outline, and the offsets of its runs."""
    runs, rows_before = runs_in_shard(kind.series, errors, reader, shard, footer), sum(footer.rows[: shard.group])
    # A log that is sorted by time alone fails here, before a hash has been kept for nearly every row of it.
    _check_series_are_together([shard], [runs.keys], errors, reader)
    sizes, starts, stops = np.diff(runs.offsets), runs.offsets[1:-2], runs.offsets[2:-1]
    inner = kind.samples_in(sizes[1:-1])
    outline = _Outline(
        head=sizes[0],
        tail=sizes[-1] if len(sizes) > 1 else 0,
        inner_samples=inner.sum(),
        inner_rows=kind.rows_covered(sizes[1:-1]),
        inner_reach=np.minimum(kind.reach_of(kind.first_rows(starts, stops), inner), stops).max(initial=0),
        inner_longest=min(kind.length, sizes[1:-1][inner > 0].max(initial=0)),
        keys=runs.keys,
        first_time=runs.first_time,
        last_time=runs.last_time,
        stored_rows=(rows_before + runs.first_row, rows_before + runs.last_row + 1, sum(footer.rows)),
    )
    return outline, runs.offsets


def _continues_run(
    shards: list[ShardSlice], outlines: list[_Outline], errors: SeriesErrors, schema: pa.Schema, listing: Listing
) -> Iterator[bool]:
    """Say for each shard but the first whether its first run goes on from the shard before."""
    series, file_numbers = errors.series, {file.path: number for number, file in enumerate(listing.files)}
    for (previous, before), (shard, after) in itertools.pairwise(zip(shards, outlines, strict=True)):
        is_new_file, continues = shard.file != previous.file, before.keys[-1] == after.keys[0]
        has_random_order = is_new_file and listing.table is not None
        if continues and series.time:
            if after.first_time[0] < before.last_time[0]:
                where = f"{shard}, which follows {previous}"
                raise errors.unsorted(schema, before.last_time[0], after.first_time[0], where, has_random_order)
            continues = not is_gap(before.last_time, after.first_time, series)[0]
        elif continues and has_random_order:
            raise errors.unknown_order(previous, shard)
        if series.skip_filtered:
            yield bool(continues)
            continue
        if before.stored_rows and after.stored_rows:
            (_, stop, file_rows), (start, _, _) = before.stored_rows, after.stored_rows
            continues = continues and ((stop, start) == (file_rows, 0) if is_new_file else stop == start)
        # A file that filters have left out ends a run, unless it is empty.
        skipped_files = listing.files[file_numbers[previous.file.path] + 1 : file_numbers[shard.file.path]]
        yield bool(continues and not any(sum(Footer(file).rows) for file in skipped_files))


def _check_series_are_together(
    shards: list[ShardSlice], keys: list[Hashes], errors: SeriesErrors, reader: ShardReader
) -> None:
    """A series that comes back would be split in silence. `keys` has the hashes of each shard's series."""
    goes_on = [False, *(before[-1] == after[0] for before, after in itertools.pairwise(keys))]
    begun = [in_shard[int(skip) :] for in_shard, skip in zip(keys, goes_on, strict=True)]
    hashes = np.concatenate(begun)
    hashes.sort()
    for repeated in hashes[1:][hashes[1:] == hashes[:-1]]:
        seen: dict[tuple[Any, ...], ShardSlice] = {}  # by value, since two series may share a hash
        for shard, in_shard, begun_here, skip in zip(shards, keys, begun, goes_on, strict=True):
            if repeated in begun_here:
                is_continued = bool(skip and in_shard[0] == repeated)
                for key in itertools.islice(keys_with_hash(repeated, errors.series, reader, shard), is_continued, None):
                    if key in seen:
                        raise errors.scattered(key, seen[key], shard)
                    seen[key] = shard
