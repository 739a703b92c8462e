"""Turns one row group into a reader's items: it reads, filters, shuffles, decodes and transforms the rows."""

import functools
import os
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from gpuload.decode.arrays import ArrayReader
from gpuload.errors import DataError, OptionTypeError, call_user_function, quoted_list
from gpuload.loader.ranks import share_of_cores
from gpuload.parquet.row_group import DatasetView
from gpuload.parquet.slices import ShardSlice
from gpuload.petastorm._values import check_times_of_day, series_to_array, to_batch_array, to_frame, to_row_values
from gpuload.petastorm.local_disk_cache import LocalDiskCache
from gpuload.petastorm.ngram import NGram
from gpuload.petastorm.predicates import PredicateBase
from gpuload.petastorm.transform import TransformSpec
from gpuload.petastorm.unischema import Unischema, UnischemaField, _row_type
from gpuload.plan.order import permutation
from gpuload.storage.files import file_error_context

ArrowColumns = dict[str, pa.Array]
_VIEW_REPLACEMENTS = {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}


class RowGroupTask(NamedTuple):
    row_group: ShardSlice
    part: int = 0  # `shuffle_row_drop_partitions` divides each row group into parts.
    shuffle_key: int | None = None  # None keeps the rows in stored order.


@dataclass(kw_only=True)
class RowGroupWorker:
    """A function from a task to its items. Threads share one worker, and each process gets a pickled copy."""

    view: DatasetView
    stored_schema: Unischema  # This has all the fields of the data set.
    input_names: list[str]  # These are the stored fields that are delivered or transformed.
    output_schema: Unischema
    batched: bool
    parts_per_group: int = 1
    predicate: PredicateBase | None = None
    transform: TransformSpec | None = None
    ngram: NGram | None = None
    cache: LocalDiskCache | None = None
    durations: frozenset[str] = frozenset()  # fastparquet has stored these columns as times of day.
    optional_fields: frozenset[str] = frozenset()  # Petastorm never gave these to `func`, so it may leave them out.
    # By process, since a fork may copy their locks while they are held.
    _readers: dict[int, ArrayReader] = field(default_factory=dict, repr=False)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_readers": {}}

    @functools.cached_property
    def column_names(self) -> list[str]:
        """The columns to read from the files: the inputs, and those that the predicate needs."""
        return list(dict.fromkeys([*self.input_names, *sorted(self.predicate.get_fields() if self.predicate else ())]))

    def __call__(self, task: RowGroupTask) -> list[Any]:
        """Return the task's rows, its NGram windows, or a list of one batch. The list is empty if no row is left."""
        row_group = task.row_group
        columns = self._load_columns(row_group)
        if self.ngram:
            return self._make_windows(self.ngram, columns, task)
        start, stop = (-(-row_group.shard_rows * part // self.parts_per_group) for part in (task.part, task.part + 1))
        rows = np.arange(start, stop)
        with file_error_context(row_group.file, row_group.group):
            if self.predicate and len(rows):
                rows = rows[self._predicate_mask(self.predicate, _take(columns, rows), row_group)]
            if not len(rows):
                return []
            if task.shuffle_key is not None:
                rows = rows[permutation(len(rows), task.shuffle_key)]
            if len(rows) < row_group.shard_rows or task.shuffle_key is not None:
                columns = _take({name: columns[name] for name in self.input_names}, rows)
        if self.batched:
            arrays = self._make_batch(columns, row_group)
            return [_row_type(self.output_schema._name, tuple(arrays))._make(arrays.values())] if arrays else []
        values = self._make_row_values(columns, self.output_schema.fields, row_group)
        return list(map(_row_type(self.output_schema._name, tuple(values))._make, zip(*values.values(), strict=True)))

    def _load_columns(self, row_group: ShardSlice) -> ArrowColumns:
        columns = self._read_through_cache(row_group)
        for name in self.durations.intersection(columns):
            columns[name] = columns[name].view(pa.duration(columns[name].type.unit))
        for name in self._time_of_day_columns:
            check_times_of_day(columns[name], name, row_group)
        return columns

    @functools.cached_property
    def _time_of_day_columns(self) -> list[str]:
        return [name for name in self.column_names if re.search(r"time(32|64)\[", str(self.view.types[name]))]

    def _read_through_cache(self, row_group: ShardSlice) -> ArrowColumns:
        names = self.column_names
        if self.cache and (cached := self.cache._get(row_group, names)) is not None:
            row_group.file.check_unchanged()
            return cached
        if not (reader := self._readers.get(os.getpid())):
            reader = self._readers.setdefault(os.getpid(), ArrayReader(self.view, names, share_of_cores()))
        columns = reader.read(row_group)
        if self.cache:
            self.cache._put(row_group, [columns[name] for name in names])
        return columns

    def _predicate_mask(self, predicate: PredicateBase, columns: ArrowColumns, row_group: ShardSlice) -> Any:
        """Return an array that says whether each row passes."""

        def evaluate(part: PredicateBase) -> Any:
            include, names = part.do_include, sorted(part.get_fields())
            if self.batched and not part._accepts_rows():
                frame = to_frame({name: columns[name] for name in names}, row_group)
                return call_user_function("predicate", include, frame, lambda: row_group)
            rows = _to_dicts(self._decode(columns, names, row_group))
            return np.array(_call_on_rows("predicate", lambda row: bool(include(row)), rows, row_group), bool)

        mask = np.asarray(predicate._evaluate_batch(evaluate) if self.batched else evaluate(predicate))
        if mask.shape != (len(next(iter(columns.values()))),) or mask.dtype != bool:
            raise OptionTypeError(
                f"make_batch_reader gives a predicate whole columns, so it must return a bool for each row; for "
                f"{row_group} it gave {mask.dtype} of the shape {mask.shape}."
            )
        return mask

    def _decode(self, columns: ArrowColumns, names: Iterable[str], row_group: ShardSlice) -> dict[str, list[Any]]:
        return {name: to_row_values(columns[name], self.stored_schema.fields[name], row_group) for name in names}

    def _make_row_values(
        self, columns: ArrowColumns, names: Iterable[str], row_group: ShardSlice
    ) -> dict[str, list[Any]]:
        """Return, for each of `names`, the decoded and transformed value of every row."""
        if not (self.transform and self.transform.func):
            return self._decode(columns, names, row_group)
        inputs = _to_dicts(self._decode(columns, self.input_names, row_group))
        rows = _call_on_rows("func", self.transform.func, inputs, row_group)
        if self.optional_fields:
            returned = {name for row in rows if isinstance(row, dict) for name in row}
            names = [name for name in names if name in returned or name not in self.optional_fields] or names
        checked_keys = None
        for row in rows:
            if not isinstance(row, dict):
                raise OptionTypeError(f"func must return a row's dict; it gave {type(row).__name__} for {row_group}.")
            if row.keys() != checked_keys:
                checked_keys = row.keys()
                _check_returned_fields(self.transform, checked_keys, names, row_group)
        return {name: [row[name] for row in rows] for name in names}

    def _make_batch(self, columns: ArrowColumns, row_group: ShardSlice) -> dict[str, Any]:
        """Return each field's NumPy array, or an empty dict if the transform leaves no row."""
        fields = self.output_schema.fields
        if not (self.transform and self.transform.func):
            return {name: _reshape(to_batch_array(columns[name], name, row_group), fields[name]) for name in fields}
        frame = to_frame({name: columns[name] for name in self.input_names}, row_group)
        result = call_user_function("func", self.transform.func, frame, lambda: row_group)
        if not isinstance(result, type(frame)):
            raise OptionTypeError(f"func must return a DataFrame; it gave {type(result).__name__} for {row_group}.")
        names = [name for name in fields if name in result.columns or name not in self.optional_fields] or list(fields)
        _check_returned_fields(self.transform, result.columns, names, row_group)
        return {name: series_to_array(result[name], fields[name], row_group) for name in names} if len(result) else {}

    def _make_windows(self, ngram: NGram, columns: ArrowColumns, task: RowGroupTask) -> list[Any]:
        """Return `{offset: row}` for each of the task's windows. A window belongs to the part that it starts in."""
        row_group, timestamp = task.row_group, ngram._timestamp_field.name
        if self.predicate:
            columns = _take(columns, np.flatnonzero(self._predicate_mask(self.predicate, columns, row_group)))
        if not len(columns[timestamp]):
            return []
        values = self._make_row_values(columns, dict.fromkeys([*self.output_schema.fields, timestamp]), row_group)
        starts, parts = ngram._window_starts(values[timestamp], row_group), self.parts_per_group
        starts = starts[len(starts) * task.part // parts : len(starts) * (task.part + 1) // parts]
        if task.shuffle_key is not None:
            starts = [starts[number] for number in permutation(len(starts), task.shuffle_key)]
        rows_by_timestep = []
        for distance, offset in enumerate(ngram._offsets):
            schema = ngram.get_schema_at_timestep(self.output_schema, offset)
            make_row, selected = schema._get_namedtuple()._make, [values[name] for name in schema.fields]
            rows_by_timestep.append([make_row([column[start + distance] for column in selected]) for start in starts])
        return [dict(zip(ngram._offsets, window, strict=True)) for window in zip(*rows_by_timestep, strict=True)]


def _check_returned_fields(
    transform: TransformSpec, returned: Iterable[Any], expected: Iterable[str], row_group: ShardSlice
) -> None:
    if missing := [name for name in expected if name not in returned]:
        raise DataError(
            f"func gave no {quoted_list(missing)} for {row_group}. If that is meant, list it in removed_fields."
        )
    extra = set(returned) - set(expected) - set(transform.removed_fields)
    if extra and transform.selected_fields is None:
        raise DataError(
            f"func gave {quoted_list(sorted(extra, key=str))} for {row_group}. Declare that in edit_fields."
        )


def _take(columns: ArrowColumns, rows: Any) -> ArrowColumns:
    # Arrow's `take` has no kernel for the view types.
    return {
        name: column.cast(_VIEW_REPLACEMENTS.get(column.type, column.type)).take(rows)
        for name, column in columns.items()
    }


def _to_dicts(values: dict[str, list[Any]]) -> list[dict[str, Any]]:
    return [dict(zip(values, row, strict=True)) for row in zip(*values.values(), strict=True)]


def _call_on_rows(name: str, function: Callable[[Any], Any], rows: Sequence[Any], row_group: ShardSlice) -> Any:
    # This is not `map`, which would take a StopIteration from the user's function for the end of the rows.
    return call_user_function(name, lambda rows: [function(row) for row in rows], rows, lambda: row_group)


def _reshape(array: Any, field: UnischemaField) -> Any:
    """Give a column of lists the shape that its field declares, if that has several fixed dimensions."""
    if len(field.shape) > 1 and None not in field.shape and array.ndim == 2:
        return array.reshape(len(array), *field.shape)
    return array
