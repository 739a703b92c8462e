"""The errors for rows that are not in the order that Windows and Groups need."""

import shlex
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from gpuload.columns.fields import Fields
from gpuload.columns.paths import format_column
from gpuload.dataset.dataset import Dataset
from gpuload.dataset.shell_arguments import source_arguments
from gpuload.errors import DataError
from gpuload.parquet.slices import ShardSlice
from gpuload.samples.series_options import SeriesSpec


@dataclass(frozen=True)
class SeriesErrors:
    """It goes with the tasks that read shards, so it holds no data set."""

    source: str  # the public class's name
    noun: str  # what that class calls the rows of one key
    series: SeriesSpec
    command: str = ""  # that sorts the data

    def unsorted(self, schema: pa.Schema, before: Any, after: Any, where: str, in_table: bool = False) -> DataError:
        """`in_table` says that the two rows are in different files of a table, whose order means nothing."""
        assert self.series.time
        times = pa.array(np.array([before, after]))
        if pa.types.is_temporal(stored := Fields(schema).find(self.series.time)[1]):
            with suppress(pa.ArrowException):
                times = times.view(stored).cast(pa.string())
        hint = self._random_names if in_table else ""
        if not self.series.by:
            hint += " If the data has several series, name their column with by=."
        return DataError(
            f"{self.source} needs sorted rows, but column {format_column(self.series.time)} goes back from {times[0]} "
            f"to {times[1]} in {where}.{hint} {self._how_to_sort}"
        )

    def scattered(self, key: tuple[Any, ...], first: ShardSlice, again: ShardSlice) -> DataError:
        pairs = zip(self.series.by, key, strict=True)
        values = " and ".join(f"{format_column(path)} is {value!r}" for path, value in pairs)
        where = f"twice in {first}" if first == again else f"in {first}, and again in {again}"
        return DataError(
            f"{self.source} needs the rows of each {self.noun} together, but the {self.noun} in which {values} begins "
            f"{where}. {self._how_to_sort}"
        )

    def unknown_order(self, previous: ShardSlice, shard: ShardSlice) -> DataError:
        return DataError(
            f"{self.source} cannot tell whether {shard} follows {previous}. Name a column with time=."
            + self._random_names
        )

    def missing_time(self, shard: ShardSlice) -> DataError:
        assert self.series.time
        return DataError(
            f"{self.source} needs a time for every row, but column {format_column(self.series.time)} has a null, NaN "
            f"or infinity in {shard}. Drop such rows with filters=."
        )

    @property
    def _random_names(self) -> str:
        return f" A Delta table's files have random names, as do Iceberg's, so keep each {self.noun} in one file."

    @property
    def _how_to_sort(self) -> str:
        order = " and then ".join(map(format_column, self.series.sort_order))
        hint = f"Sort the data by {order}; files are read in order of their paths."
        return f"{hint} This writes a sorted copy to load instead:\n    {self.command}" if self.command else hint


def sort_command(dataset: Dataset, series: SeriesSpec) -> str:
    """Spell a `gpuload prepare` command that sorts the data set, or a call where a command cannot name its rows."""
    names = [path[0] if len(path) == 1 else path for path in series.sort_order]
    words = [name for name in names if isinstance(name, str) and name.isprintable() and not name.startswith("-")]
    if words == names and (arguments := source_arguments(dataset)):
        paths, options = arguments
        return shlex.join(["gpuload", "prepare", *paths, "sorted", "--sort-by", *words, *options])
    return f'dataset = gl.prepare(dataset, "sorted", sort_by={names!r})'
