"""Finding the columns with few values by which a data set's rows are clustered, from footers and partition values.

The default window depends on the result. So every choice here, such as which footers to read, follows from the index
alone, and every rank comes to the same result.
"""

import functools
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from gpuload.arrays import Ints, expand_repeats
from gpuload.columns import naming
from gpuload.dataset.index import ShardIndex
from gpuload.dataset.runner import FileRunner
from gpuload.parquet.footer import Footer
from gpuload.parquet.value_ranges import ValueRange, has_ranges, tightest_bounds, value_ranges
from gpuload.plan.class_mix import ClassRanges
from gpuload.plan.order import hash_key
from gpuload.storage.files import File

T = TypeVar("T")

_FIRST_LOOK_SHARDS = 32  # these rule out most columns, so that well-mixed data costs few footers
_MOST_FILES = 2048  # whose footers are read for the columns that remain
_MOST_VALUES = 1024  # in a column that is not known to hold classes
_LEAST_ROWS_PER_VALUE = 8
# A year or a date, as in 2024, 2024-01-31 or 20240131. A partition key named y is often a year.
_DATE = re.compile(r"(19|20)\d\d([-/][01]\d.*|[01]\d([0-3]\d)?\d*)?", re.DOTALL)

_Ranges = list[ValueRange | None]  # by shard
_FooterFunction = Callable[[Footer, Sequence[str], Sequence[int]], T]  # takes columns and row groups


def find_clustered_columns(index: ShardIndex, runner: FileRunner) -> dict[str, ClassRanges]:
    """Columns of ids and times are left out, however few values they have."""
    schema, shards = index.info.schema, np.flatnonzero(index.counts)
    classes, file_of_shard = naming.class_columns(schema), expand_repeats(index.groups_per_file)[0]
    names = [field.name for field in schema if has_ranges(field.type)]
    names = [name for name in names if name in classes or not naming.names_id_or_time(name)]
    partitions = [dict(file.partition) for file in index.files]
    if any(not partition.keys().isdisjoint(("m", "month")) for partition in partitions):
        names = [name for name in names if name != "y" or name not in partitions[0]]  # a year, as in y=24/m=01
    keys = [name for name in names if all(name in partition for partition in partitions)]

    def may_be_clustered(name: str, ranges: _Ranges) -> bool:
        known = [one for one in ranges if one]
        if not known or max(one.low for one in known) <= min(one.high for one in known):
            return False  # one value lies in every range, so the footers cannot show that any shards differ
        if name not in classes and all(_is_date(one.low) for one in known):
            return False
        most_values = index.size.samples // _LEAST_ROWS_PER_VALUE
        holds_classes = name in classes or (naming.is_label_name(name) and _are_mostly_constant(known))
        return _count_values(known) <= (most_values if holds_classes else min(most_values, _MOST_VALUES))

    surveys = {}
    for key in keys:
        texts = [(partition[key] or "").encode(errors="replace") for partition in partitions]
        by_file = [ValueRange(text, text, 1) for text in texts]
        surveys[key] = shards, list[ValueRange | None](by_file[file] for file in file_of_shard[shards])
    # Each stage costs more for a column than the one before, and leaves fewer columns.
    first_look = _spread(shards, _FIRST_LOOK_SHARDS)
    suspects = _with_disjoint_ranges(index, runner, [name for name in names if name not in keys], first_look)
    first_ranges = _read_ranges(index, runner, suspects, first_look)
    suspects = [name for name in suspects if may_be_clustered(name, first_ranges[name])]
    surveyed = shards[np.isin(file_of_shard[shards], _spread(np.unique(file_of_shard[shards]), _MOST_FILES))]
    surveys |= {name: (surveyed, ranges) for name, ranges in _read_ranges(index, runner, suspects, surveyed).items()}

    clustered = {}
    for name, (its_shards, ranges) in surveys.items():
        if may_be_clustered(name, ranges):
            lows, highs = _number_values(ranges)
            # A measurement that drifts with time also has ranges that differ, but they overlap. Sorted ones only touch.
            if name in classes or np.median(highs - lows) <= 1:
                clustered[name] = ClassRanges(lows, highs, index.counts[its_shards], index.size.samples)
    return clustered


def _spread(items: Ints, count: int) -> Ints:
    """Choose both ends, and one item from each of `count` equal parts. Even steps could match the data's period."""
    if len(items) <= count:
        return items
    bounds = [len(items) * part // count for part in range(count + 1)]
    chosen = [start + hash_key("survey", start) % (stop - start) for start, stop in itertools.pairwise(bounds)]
    return items[sorted({0, *chosen, len(items) - 1})]


def _with_disjoint_ranges(index: ShardIndex, runner: FileRunner, names: Sequence[str], shards: Ints) -> list[str]:
    """Select the columns whose ranges in some two of the shards do not overlap."""
    by_file = list(_map_footers(index, runner, tightest_bounds, names, shards))

    def is_disjoint(name: str) -> bool:
        known = [(lows[name], highs[name]) for lows, highs in by_file if name in lows]
        return bool(known) and max(low for low, _ in known) > min(high for _, high in known)

    return list(filter(is_disjoint, names))


def _read_ranges(index: ShardIndex, runner: FileRunner, names: Sequence[str], shards: Ints) -> dict[str, _Ranges]:
    ranges: dict[str, _Ranges] = {name: [] for name in names}
    for by_column in _map_footers(index, runner, value_ranges, names, shards):
        for name, in_file in by_column.items():
            ranges[name] += in_file
    return ranges


def _map_footers(
    index: ShardIndex, runner: FileRunner, function: _FooterFunction[T], names: Sequence[str], shards: Ints
) -> Iterator[T]:
    """Call `function` for each file that has some of the shards. With no columns, no footer is read."""
    by_file = itertools.groupby(map(index.shard, shards.tolist() if names else ()), lambda shard: shard.file)
    jobs = [(file, [shard.group for shard in its_shards]) for file, its_shards in by_file]
    return runner.map_footers(functools.partial(_call_on_footer, function, names), jobs)


def _call_on_footer(function: _FooterFunction[T], names: Sequence[str], job: tuple[File, list[int]]) -> T:
    file, groups = job
    return function(Footer(file), names, groups)


def _are_mostly_constant(ranges: Sequence[ValueRange]) -> bool:
    return 2 * sum(one.low == one.high for one in ranges) >= len(ranges)


def _count_values(ranges: Sequence[ValueRange]) -> int:
    """Estimate a column's distinct values. If most shards have only one, the ranges' ends are about all of them."""
    ends = {end for one in ranges for end in (one.low, one.high)}
    if _are_mostly_constant(ranges):
        return len(ends)
    inner = [0 if one.low == one.high else max(0, one.most_values - 2) for one in ranges]
    if not all(isinstance(end, int) for end in ends):
        return len(ends) + sum(inner)
    inner = [min(count, max(0, one.high - one.low - 1)) for count, one in zip(inner, ranges, strict=True)]
    return int(min(len(ends) + sum(inner), max(ends) - min(ends) + 1))


def _is_date(value: Any) -> bool:
    return bool(_DATE.fullmatch(value.decode(errors="replace") if isinstance(value, bytes) else str(value)))


def _number_values(ranges: _Ranges) -> tuple[Ints, Ints]:
    """Number the ranges' ends in order. A shard whose range is not known may hold any of them."""
    ends = sorted({end for one in ranges if one for end in (one.low, one.high)})
    numbers = {end: number for number, end in enumerate(ends)}
    pairs = [(numbers[one.low], numbers[one.high]) if one else (0, len(ends) - 1) for one in ranges]
    lows, highs = np.array(pairs, np.int64).T
    return lows, highs
