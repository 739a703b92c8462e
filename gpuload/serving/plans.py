"""Resolving specs once for many calls of `to_batch`. Making a vocabulary's table takes far longer than a call may."""

import functools
import numbers
import threading
from collections.abc import Hashable, Mapping, Sized
from typing import Any, NamedTuple

import cachetools
import pyarrow as pa

from gpuload.columns import arrow_types, roles
from gpuload.columns.coders import CoderCache
from gpuload.columns.layout import Layout
from gpuload.columns.outputs import InputColumn
from gpuload.columns.resolve import resolve
from gpuload.columns.specs import Category, Spec
from gpuload.columns.table_info import TableInfo
from gpuload.dataset.scans import with_vector_size
from gpuload.decode.encode import IdEncoder
from gpuload.device.cpu import CpuDevice
from gpuload.errors import ColumnError, OptionTypeError, did_you_mean, quoted_list
from gpuload.serving.conform import conform, is_read_alike
from gpuload.serving.tables import WHERE, GivenTable, check_distinct_names
from gpuload.serving.uses import ColumnUse, assumed_type, check_not_integers, uses_of

_MOST_PLANS, _MOST_SCHEMAS, _MOST_NAMES = 16, 64, 1 << 16


class TablePlan(NamedTuple):
    """How to make a batch from the tables that have one schema."""

    layout: Layout
    inputs: list[InputColumn]
    conversions: dict[str, pa.DataType]  # for the columns that do not have the type which the layout expects
    doubtful: dict[str, list[ColumnUse]]  # the float64 columns whose type in training is not known

    def conformed(self, given: GivenTable) -> pa.RecordBatch:
        batch = given.batch
        for name, uses in self.doubtful.items() if given.is_pandas else ():
            if (floats := batch[name]).null_count:
                check_not_integers(name, floats, uses)
        if not self.conversions:
            return batch
        names, arrays = batch.schema.names, batch.columns
        for number, name in enumerate(names):
            if name in self.conversions:
                arrays[number] = conform(name, arrays[number], self.conversions[name])
        return pa.RecordBatch.from_arrays(arrays, names)


class SpecPlan:
    """What is kept for one choice of specs. Its methods take them again, since the caller may change the first ones."""

    def __init__(self, specs: Mapping[str, object], fill: object, schema: pa.Schema | None) -> None:
        self._fill, self._uses, self._coders = fill, list(uses_of(specs)), CoderCache()
        self._schema = None if schema is None else roles.with_pandas_roles(schema, [schema])
        self.types = {} if schema is None else dict(zip(schema.names, schema.types, strict=True))
        self.encoder = IdEncoder(CpuDevice())
        self._lock, self._tables = threading.Lock(), cachetools.LRUCache[bytes, TablePlan](_MOST_SCHEMAS)
        self.uses_of_column = functools.lru_cache(_MOST_NAMES)(self._uses_of_column)

    def is_read(self, name: str) -> bool:
        return bool(self.uses_of_column(name))

    def for_table(self, specs: Mapping[str, object], batch: pa.RecordBatch) -> TablePlan:
        key = batch.schema.remove_metadata().serialize().to_pybytes()
        with self._lock:
            if key not in self._tables:
                self._tables[key] = self._plan_table(specs, batch)
            return self._tables[key]

    def _uses_of_column(self, name: str) -> list[ColumnUse]:
        return [use for use in self._uses if use.matches(name)]

    def _plan_table(self, specs: Mapping[str, Any], batch: pa.RecordBatch) -> TablePlan:
        check_distinct_names(batch.schema)
        given, schema = dict(zip(batch.schema.names, batch.schema.types, strict=True)), self._schema_for(batch.schema)
        no_sizes = {path: 0.0 for path, _ in arrow_types.leaves(schema)}
        info = TableInfo(schema, no_sizes, no_sizes, nulls={})
        for path in arrow_types.vector_paths(one for one in schema if one.name in given and self.is_read(one.name)):
            info = with_vector_size(info, path, [conform(path[0], batch[path[0]], schema.field(path[0]).type)])
        layout = resolve(specs, info, self._fill, coders=self._coders)
        inputs = list(dict.fromkeys(column for output in layout.outputs for column in output.inputs))
        read = {column.path[0]: schema.field(column.path[0]).type for column in inputs}
        if not all(map(self.is_read, read)):
            raise OptionTypeError("to_batch reads its specs in every call, so give them lists of names, not iterators.")
        if missing := [name for name in read if name not in given]:
            raise ColumnError(
                f"There is no column {quoted_list(missing)} in {WHERE}.{did_you_mean(missing[0], given)} Add it, with "
                "nulls if it has no values, or leave its output out of columns."
            )
        floats = [name for name in read if read[name] == given[name] == pa.float64() and self._schema is None]
        return TablePlan(
            layout,
            inputs,
            conversions={name: arrow_type for name, arrow_type in read.items() if arrow_type != given[name]},
            doubtful={name: self.uses_of_column(name) for name in floats},
        )

    def _schema_for(self, given: pa.Schema) -> pa.Schema:
        """Return the schema that the specs are resolved against: the training data's, as far as that is known."""
        if self._schema is None:
            assumed = pa.schema(
                field.with_type(assumed_type(field, self.uses_of_column(field.name))) for field in given
            )
            return roles.with_pandas_roles(assumed, [])
        kept = {one.name: one.type for one in given if is_read_alike(one.type, self.types.get(one.name, one.type))}
        return pa.schema(field.with_type(kept.get(field.name, field.type)) for field in self._schema)


_plans, _plans_lock = cachetools.LRUCache[Hashable, SpecPlan](_MOST_PLANS), threading.Lock()


def plan_for(specs: Mapping[str, object], fill: object, schema: pa.Schema | None) -> SpecPlan:
    key = _frozen(specs), _frozen(fill), None if schema is None else schema.serialize().to_pybytes()
    with _plans_lock:
        if (plan := _plans.get(key)) is None:
            plan = _plans[key] = SpecPlan(specs, fill, schema)
        return plan


class _Identity:
    """Equals only another that holds the same object. Holding the object keeps its id from being used again."""

    def __init__(self, value: object) -> None:
        self._value = value

    def __hash__(self) -> int:
        return id(self._value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other._value is self._value


def _frozen(value: Any) -> Any:
    """Return a key that is equal for equal specs. A vocabulary counts by its identity and length, which is quick."""
    if value is None or type(value) is str:
        return value
    if isinstance(value, numbers.Number):
        return type(value), repr(value)  # 1 is not True, and a NaN is a NaN
    if isinstance(value, Category):
        size = len(value.vocabulary) if isinstance(value.vocabulary, Sized) else None
        return Category, _frozen(value.name), _Identity(value.vocabulary), size, _frozen(value.unknown)
    if isinstance(value, Spec):
        return type(value), *map(_frozen, vars(value).values())
    if isinstance(value, Mapping):
        return dict, *map(_frozen, value), *map(_frozen, value.values())
    if isinstance(value, list | tuple):
        return type(value), *map(_frozen, value)
    return _Identity(value)
