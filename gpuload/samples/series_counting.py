"""Counting the samples in series: each shard is reduced to an outline, and runs are then joined across shards."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from gpuload.arrays import Ints, offsets_from_sizes
from gpuload.columns.paths import format_column
from gpuload.dataset.dataset import Dataset
from gpuload.dataset.index import SampleCounts
from gpuload.dataset.reading import ShardReader
from gpuload.dataset.scans import scan_shards
from gpuload.errors import DataError
from gpuload.parquet.footer import Footer
from gpuload.parquet.slices import ShardSlice
from gpuload.samples.series import Hashes, is_gap, keys_with_hash, runs_in_shard, unsorted_error
from gpuload.samples.series_options import SeriesSpec
from gpuload.samples.strided import StridedKind
from gpuload.storage.listing import Listing

_DELTA_HINT = " A Delta table's files have random names, so rewrite it with each series in one file."


class _Outline(NamedTuple):
    """What counting needs of one shard. Only its first and last runs can go on in other shards."""

    head: int  # the rows of its first run
    tail: int = 0  # the rows of its last run, unless that is the first
    inner_samples: int = 0  # in the runs between those two
    inner_rows: int = 0  # that those samples cover
    inner_reach: int = 0  # the row after the last of those samples
    keys: Hashes = np.zeros(1, np.uint64)
    first_time: Any = None
    last_time: Any = None
    # The file's row numbers at which the shard starts and stops, and the file's rows. None if no row is dropped.
    stored_rows: tuple[int, int, int] | None = None


def count_samples_in_series(dataset: Dataset, kind: StridedKind, series: SeriesSpec) -> SampleCounts:
    index, listing = dataset._index, dataset._catalog.listing
    shards, selection = list(index.shards()), index.selection
    reader = dataset._table.reader(sorted(kind.counted_columns()))
    drops_rows = selection.reads or selection.expression is not None or any(file.deleted for file in listing.files)
    if series.sort_order or drops_rows:
        outline = functools.partial(_outline, kind, series)
        by_file = scan_shards(index, reader, dataset._catalog.runner, "series", outline)
        outlines = list(itertools.chain.from_iterable(by_file))
    else:
        outlines = [_Outline(shard.shard_rows) for shard in shards]
    continues = np.zeros(len(shards), bool)
    continues[1:] = list(_continues_run(shards, outlines, series, dataset._table.info.schema, listing))
    if series.by and shards:
        _check_series_are_together(shards, outlines, series, reader)

    table = np.array([outline[:5] for outline in outlines], np.int64).reshape(-1, 5)
    head, tail, inner_samples, inner_rows, inner_reach = table.T
    offsets = offsets_from_sizes(index.counts[index.counts > 0])
    starts, stops = offsets[:-1], offsets[1:]
    # These breaks bound the first and last runs of shards. The ones that lie deeper in a shard do not matter here.
    tail_starts = (stops - tail)[tail > 0]
    breaks = np.unique(np.concatenate([starts[~continues], (starts + head)[tail > 0], tail_starts, offsets[-1:]]))

    def count_between(lows: Ints, highs: Ints) -> tuple[Ints, Ints, Ints]:
        """For a part of one run in each shard: the samples that start there, their skip, and their reach."""
        run = np.minimum(breaks.searchsorted(lows, "right"), len(breaks) - 1) - 1
        samples, first_rows = kind.samples_between(breaks[run], breaks[run + 1], lows, highs)
        skips = np.where(samples > 0, first_rows - starts, 0)
        return samples, skips, kind.reach_of(skips, samples)

    def for_all_shards(values: Ints) -> Ints:
        spread = np.zeros(len(index.counts), np.int64)
        spread[index.counts > 0] = values
        return spread

    leading, skips, head_reach = count_between(starts, starts + head)
    trailing, _, tail_reach = count_between(stops - tail, stops)
    outer_runs = np.unique(breaks.searchsorted(np.append(starts, tail_starts), "right") - 1)
    covered = kind.units_covered(kind.samples_in(np.diff(breaks)[outer_runs])) + int(inner_rows.sum())
    return SampleCounts(
        samples=for_all_shards(leading + inner_samples + trailing),
        units=index.counts,
        reach=for_all_shards(np.max([head_reach, inner_reach, tail_reach], axis=0)),
        dropped=int(offsets[-1]) - covered,
        details={"skips": for_all_shards(skips), "leading": for_all_shards(leading)},
    )


def _outline(kind: StridedKind, series: SeriesSpec, reader: ShardReader, shard: ShardSlice, footer: Footer) -> _Outline:
    runs, rows_before = runs_in_shard(series, reader, shard, footer), sum(footer.rows[: shard.group])
    sizes = np.diff(runs.offsets)
    inner = kind.samples_in(sizes[1:-1])
    return _Outline(
        head=sizes[0],
        tail=sizes[-1] if len(sizes) > 1 else 0,
        inner_samples=inner.sum(),
        inner_rows=kind.units_covered(inner),
        inner_reach=kind.reach_of(runs.offsets[1:-2], inner).max(initial=0),
        keys=runs.keys,
        first_time=runs.first_time,
        last_time=runs.last_time,
        stored_rows=(rows_before + runs.first_row, rows_before + runs.last_row + 1, sum(footer.rows)),
    )


def _continues_run(
    shards: list[ShardSlice], outlines: list[_Outline], series: SeriesSpec, schema: pa.Schema, listing: Listing
) -> Iterator[bool]:
    """Say for each shard but the first whether its first run goes on from the shard before."""
    file_numbers = {file.path: number for number, file in enumerate(listing.files)}
    for (previous, before), (shard, after) in itertools.pairwise(zip(shards, outlines, strict=True)):
        is_new_file, continues = shard.file != previous.file, before.keys[-1] == after.keys[0]
        has_random_order = is_new_file and listing.table is not None
        if continues and series.time:
            if after.first_time[0] < before.last_time[0]:
                where, hint = f"{shard}, which follows {previous}", _DELTA_HINT if has_random_order else ""
                raise unsorted_error(series, schema, before.last_time[0], after.first_time[0], where, hint)
            continues = not is_gap(before.last_time, after.first_time, series)[0]
        elif continues and has_random_order:
            raise DataError(
                f"Windows cannot tell whether {shard} follows {previous}. Name a column with time=.{_DELTA_HINT}"
            )
        if before.stored_rows and after.stored_rows:
            (_, stop, file_rows), (start, _, _) = before.stored_rows, after.stored_rows
            continues = continues and ((stop, start) == (file_rows, 0) if is_new_file else stop == start)
        # A file that filters have left out ends a run, unless it is empty.
        skipped_files = listing.files[file_numbers[previous.file.path] + 1 : file_numbers[shard.file.path]]
        yield bool(continues and not any(sum(Footer(file).rows) for file in skipped_files))


def _check_series_are_together(
    shards: list[ShardSlice], outlines: list[_Outline], series: SeriesSpec, reader: ShardReader
) -> None:
    """A series that comes back would lose its windows in silence, as when rows are sorted by time alone."""
    goes_on = [False, *(before.keys[-1] == after.keys[0] for before, after in itertools.pairwise(outlines))]
    begun = [outline.keys[int(skip) :] for outline, skip in zip(outlines, goes_on, strict=True)]
    hashes = np.concatenate(begun)
    hashes.sort()
    for repeated in hashes[1:][hashes[1:] == hashes[:-1]]:
        seen: dict[tuple[Any, ...], ShardSlice] = {}  # by value, since two series may share a hash
        for shard, outline, begun_here, skip in zip(shards, outlines, begun, goes_on, strict=True):
            if repeated in begun_here:
                is_continued = bool(skip and outline.keys[0] == repeated)
                for key in itertools.islice(keys_with_hash(repeated, series, reader, shard), is_continued, None):
                    if key in seen:
                        raise _scattered_error(series, key, seen[key], shard)
                    seen[key] = shard


def _scattered_error(series: SeriesSpec, key: tuple[Any, ...], first: ShardSlice, again: ShardSlice) -> DataError:
    values = " and ".join(f"{format_column(path)} is {value!r}" for path, value in zip(series.by, key, strict=True))
    where = f"twice in {first}" if first == again else f"in {first}, and again in {again}"
    return DataError(
        f"Windows needs each series' rows together, but the series in which {values} begins {where}. {series.sort_hint}"
    )
