"""What `Dataset.vocabulary` and `Dataset.statistics` share: choosing columns, and summarising them in one pass."""

import functools
import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import pyarrow as pa

from gpuload.columns import arrow_types
from gpuload.columns.fields import Fields
from gpuload.columns.paths import ColumnPath, dotted_name
from gpuload.dataset.reading import ShardReader
from gpuload.dataset.runner import FileRunner
from gpuload.dataset.scans import scan_shards
from gpuload.dataset.transform_trial import MappedTable
from gpuload.errors import OptionError, OptionTypeError
from gpuload.parquet.footer import Footer
from gpuload.parquet.slices import ShardSlice


class Accumulator(ABC):
    """Summarises one column. Unless it is shared, each shard has its own, and those are merged."""

    @abstractmethod
    def add(self, column: pa.Array, where: ShardSlice) -> None: ...

    @abstractmethod
    def merge(self, partial: Any) -> None:
        """Add another accumulator's `partial`. They come in stored order, so threads and Dask give the same bits."""

    @abstractmethod
    def partial(self) -> Any:
        """Return what has been found so far, in a form that is cheap to hold and to pickle."""


AccumulatorFactories = Mapping[ColumnPath, Callable[[], Accumulator]]


def choose_columns(fields: Fields, columns: object) -> dict[ColumnPath, pa.DataType]:
    """Find the columns of a name, a glob, or a list of them, in order."""
    is_one = isinstance(columns, str) or is_field_path(fields, columns)
    names = [columns] if is_one else list(columns) if isinstance(columns, Iterable) else []
    if not names:
        raise OptionTypeError(f"columns must be a name, a glob or a list of them; got {columns!r}.")
    chosen = dict(match for name in names for match in fields.match(name))
    by_name: dict[str, ColumnPath] = {}
    for path in chosen:
        if (other := by_name.setdefault(dotted_name(path), path)) != path:
            raise OptionError(f"{other!r} and {path!r} would have the same name in the result. Ask for them apart.")
    return chosen


def is_field_path(fields: Fields, columns: object) -> bool:
    """Say whether this is a tuple that names one column or field, and not several columns."""
    return isinstance(columns, tuple) and bool(columns) and (len(columns) == 1 or fields.has_fields(columns[0]))


def innermost_type(arrow_type: pa.DataType) -> pa.DataType:
    return innermost_type(arrow_types.element_type(arrow_type)) if arrow_types.is_list(arrow_type) else arrow_type


def innermost_values(column: pa.Array) -> pa.Array:
    """Return the values inside all of a column's lists, without any extension or dictionary around them."""
    if isinstance(column, pa.ExtensionArray):
        return innermost_values(column.storage)
    if isinstance(column, pa.DictionaryArray):
        return innermost_values(column.dictionary_decode())
    return innermost_values(column.flatten()) if arrow_types.is_list(column.type) else column


def accumulate(
    table: MappedTable, runner: FileRunner, name: str, factories: AccumulatorFactories, *, in_any_order: bool = False
) -> list[Any]:
    """Read the columns once, and return the `partial` of each one's accumulator. The progress bar shows `name`.

    With `in_any_order`, local threads all add to the same accumulators, so that there is nothing to merge.
    """
    reader, merge = table.reader(path[0] for path in factories), functools.partial(_merge, factories)
    if not table.rows.size.samples:
        return merge([])
    if in_any_order and not runner.cluster:
        shared = _Accumulators(factories)
        list(scan_shards(table.rows, reader, runner, name, shared.add_shard, shows_progress=True))
        return shared.partials()
    read_shard = functools.partial(_read_shard, factories)
    return merge(scan_shards(table.rows, reader, runner, name, read_shard, merge, shows_progress=True))


class _Accumulators:
    """One for each column. Several threads may add shards at once."""

    def __init__(self, factories: AccumulatorFactories) -> None:
        self._columns = [(path, make(), threading.Lock()) for path, make in factories.items()]

    def add_shard(self, reader: ShardReader, shard: ShardSlice, footer: Footer) -> None:
        for batch in reader.read(shard, footer):
            waiting, tries = deque(self._columns), 0
            while waiting:
                path, accumulator, lock = column = waiting.popleft()
                # A column that another thread has is put off, unless that holds for all that are left.
                if not lock.acquire(blocking=tries > len(waiting)):
                    waiting.append(column)
                    tries += 1
                    continue
                try:
                    accumulator.add(arrow_types.column_at(batch[path[0]], path), shard)
                finally:
                    lock.release()
                tries = 0

    def partials(self) -> list[Any]:
        return [accumulator.partial() for _, accumulator, _ in self._columns]


def _read_shard(factories: AccumulatorFactories, reader: ShardReader, shard: ShardSlice, footer: Footer) -> list[Any]:
    accumulators = _Accumulators(factories)
    accumulators.add_shard(reader, shard, footer)
    return accumulators.partials()


def _merge(factories: AccumulatorFactories, results: Iterable[list[Any]]) -> list[Any]:
    accumulators = [make() for make in factories.values()]
    for partials in results:
        for accumulator, partial in zip(accumulators, partials, strict=True):
            accumulator.merge(partial)
    return [accumulator.partial() for accumulator in accumulators]
