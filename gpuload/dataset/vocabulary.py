"""Counting and ranking the distinct values of columns, for `Dataset.vocabulary`."""

import functools
import os
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpuload.arrays import Ints
from gpuload.columns import arrow_types
from gpuload.columns.fields import Fields
from gpuload.columns.keys import is_key, plain_keys
from gpuload.columns.paths import dotted_name, format_column
from gpuload.dataset import fitting
from gpuload.dataset.runner import FileRunner
from gpuload.dataset.transform_trial import MappedTable
from gpuload.dataset.value_counts import ValueCounter, ValueCounts
from gpuload.errors import OptionTypeError
from gpuload.parquet.slices import ShardSlice
from gpuload.threads import thread_imap

_MOST_SORTING_THREADS = 8
_PREFIX_MASKS = np.array([2**64 - 256 ** (8 - length) for length in range(9)], np.uint64)


def vocabulary(
    table: MappedTable, runner: FileRunner, columns: object, *, min_count: int, max_size: int | None
) -> list[Any] | dict[str, list[Any]]:
    fields = Fields(table.info.schema)
    chosen = fitting.choose_columns(fields, columns)
    types = {path: fitting.innermost_type(arrow_type) for path, arrow_type in chosen.items()}
    if wrong := [path for path, key_type in types.items() if not is_key(key_type)]:
        raise OptionTypeError(
            f"A vocabulary is of strings or integers, or lists of them, but column {format_column(wrong[0])} is "
            f"{str(chosen[wrong[0]])!r}."
        )
    factories = {path: functools.partial(_Counts, pa.types.is_integer(key_type)) for path, key_type in types.items()}
    counts = fitting.accumulate(table, runner, "vocabulary", factories, in_any_order=True)
    counted = list(zip(counts, types.values(), strict=True))
    threads = min(_MOST_SORTING_THREADS, os.cpu_count() or 1)
    rank = functools.partial(_ranked, min_count=min_count, max_size=max_size)
    ranked = thread_imap("gpuload-vocabulary", threads, lambda pair: rank(*pair), counted)
    lists = {dotted_name(path): list(words.to_pylist()) for path, words in zip(types, ranked, strict=True)}
    is_one_name = fitting.is_field_path(fields, columns) or (isinstance(columns, str) and (columns,) in chosen)
    return next(iter(lists.values())) if is_one_name else lists


class _Counts(fitting.Accumulator):
    def __init__(self, is_integer: bool) -> None:
        self._counter = ValueCounter(is_integer)

    def add(self, column: pa.Array, where: ShardSlice) -> None:
        values = plain_keys(fitting.innermost_values(column))
        self._counter.add(values.drop_null() if values.null_count else values)

    def merge(self, partial: ValueCounts) -> None:
        self._counter.add(*partial)

    def partial(self) -> ValueCounts:
        return self._counter.result()


def _ranked(counted: ValueCounts, key_type: pa.DataType, min_count: int, max_size: int | None) -> pa.Array:
    """Put the most frequent values first, and equally frequent ones in order of value."""
    values, counts = counted
    if max_size and max_size < len(counts):  # rarer values need not be sorted
        min_count = max(min_count, int(np.partition(counts, -max_size)[-max_size]))
    if min_count > 1:
        values, counts = values.filter(counts >= min_count), counts[counts >= min_count]
    if key_type == pa.uint64():
        values = values.view(key_type)
    by_value = np.argsort(values.to_numpy()) if pa.types.is_integer(key_type) else _string_order(values)
    ranked = values.take(by_value[np.argsort(-counts[by_value], kind="stable")[:max_size]])
    return ranked.view(pa.large_string()) if arrow_types.is_text(key_type) else ranked


def _string_order(strings: pa.Array) -> Ints:
    """Sort by the first eight bytes, as numbers. That is several times quicker, and usually leaves few ties."""
    if not len(strings):
        return np.empty(0, np.int64)
    offsets = np.frombuffer(strings.buffers()[1], np.int64)[strings.offset : strings.offset + len(strings) + 1]
    text = np.append(np.frombuffer(strings.buffers()[2] or b"", np.uint8)[: offsets[-1]], np.zeros(8, np.uint8))
    prefixes = np.ndarray(len(text) - 7, ">u8", text, strides=1)[offsets[:-1]].astype(np.uint64)
    prefixes &= _PREFIX_MASKS[np.minimum(np.diff(offsets), 8)]
    order = np.argsort(prefixes)
    repeats = np.diff(prefixes[order]) == 0
    is_tied = np.append(repeats, False) | np.append(False, repeats)
    tied = order[is_tied]
    order[is_tied] = tied[pc.sort_indices(strings.take(tied)).to_numpy()]
    return order
