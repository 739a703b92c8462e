"""Trying transforms on a data set's first rows, to learn the schema and the sizes of their results."""

import functools
import hashlib
import itertools
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple, TypeVar

import pyarrow as pa

from gpuload.columns import arrow_types, roles, times
from gpuload.columns.fields import Fields
from gpuload.columns.paths import ColumnPath
from gpuload.columns.table_info import TableInfo
from gpuload.dataset.index import ShardIndex
from gpuload.dataset.reading import ShardReader
from gpuload.dataset.scans import first_rows, with_vector_size
from gpuload.errors import DataError, OptionTypeError, one_line
from gpuload.transform import frames
from gpuload.transform.apply import apply_transform, call_transform, is_untyped, transform_inputs
from gpuload.transform.chain import TransformChain, with_passthrough
from gpuload.transform.convert import CONVERSION_ERRORS, to_arrow_array
from gpuload.transform.inspection import FunctionInspector
from gpuload.transform.reordering import REORDERING_NAMES, memory_location
from gpuload.transform.spec import BoundTransform, Transform, function_name

T = TypeVar("T")

_TRIAL_ROWS, _TRIAL_BYTES = 256, 4 << 20
_MOST_TRIALS = 64  # for a function that drops rows, and may show no types until it keeps one
_LEAST_KEPT_ROWS, _REPEATED_CALLS = 8, 3  # a random sample is very unlikely to keep so many, and then none so often
_VERSION_ROWS = 16  # of the trial's result, which go into a folder cache's key


class MappedTable(NamedTuple):
    """A data set's rows as its transforms leave them."""

    rows: ShardIndex  # as they are stored
    steps: tuple[BoundTransform, ...]
    info: TableInfo

    def chain(self, names: Iterable[str]) -> TransformChain:
        return TransformChain.giving(names, self.steps)

    def reader(self, names: Iterable[str] | None = None) -> ShardReader:
        """Make a reader of some columns, or of all. It decodes and runs only what those depend on."""
        wanted = tuple(self.info.schema.names if names is None else dict.fromkeys(names))
        return ShardReader(self.rows.view, wanted, self.chain(wanted))


class _TrialRows(NamedTuple):
    where: object  # names them in errors
    batch: pa.RecordBatch


def try_transforms(
    transforms: Sequence[Transform], index: ShardIndex, *, identify: bool = False, last_keeps_rows: bool = True
) -> MappedTable:
    """Bind `transforms` to a data set, and describe the table that they return.

    Args:
        identify: also find what a digest of the transforms needs, so that their results can be stored.
        last_keeps_rows: if False, the last transform may drop, add and reorder rows. No loader can run that.
    """
    if not transforms:
        return MappedTable(index, (), index.info)
    snapshots = [FunctionInspector(transform.fn).snapshot() for transform in transforms if identify]
    names = _stored_reads(transforms, index.info.schema)
    trials = _trial_rows(index, names)
    info, steps = index.info, list[BoundTransform]()
    for number, transform in enumerate(transforms, 1):
        step = _bind(transform, info, keeps_rows=last_keeps_rows or number < len(transforms))
        if transform.format == "cudf":  # it is not called, since making a loader touches no GPU
            result, made = None, _guess_sizes(pa.schema(step.declared), info, step.read_bytes)
            made = replace(made, schema=roles.carry_over(info.schema, made.schema, {}))
        else:
            step, rows, result = _call_on_first_rows(step, trials)
            made, old_names = _measure_sizes(result), _renamed_mixed_keys(info.schema, rows.batch, result)
            made = replace(made, schema=roles.carry_over(info.schema, made.schema, old_names))
            step = replace(step, renames=_renames(rows.batch.select(step.reads), result))
            passed_on = rows._replace(batch=with_passthrough(step, rows.batch, result))
            trials = itertools.chain([passed_on], map(functools.partial(_apply, step), trials))
        version = _version_digest(transform, result) if identify else None
        steps.append(replace(step, schema=made.schema, version=version))
        info = _merge(info, made) if step.passthrough else made
    for number, snapshot in enumerate(snapshots):  # only now, since one function may change a value that another uses
        mutated_values = FunctionInspector(transforms[number].fn).changed_since(snapshot)
        steps[number] = replace(steps[number], mutated_values=mutated_values)
    return MappedTable(index, tuple(steps), info)


def _stored_reads(transforms: Sequence[Transform], schema: pa.Schema) -> list[str]:
    """List the stored columns that reach some function."""
    names = list(_check_reads(transforms[0].reads, schema))
    for earlier, transform in itertools.pairwise(transforms):
        if not earlier.passthrough:
            break
        names += [name for name in schema.names if transform.reads is None or name in transform.reads]
    return list(dict.fromkeys(names))


def _trial_rows(index: ShardIndex, names: Sequence[str]) -> Iterator[_TrialRows]:
    if not index.size.samples:
        fields = [index.info.schema.field(name) for name in names]
        return iter([_TrialRows("a data set with no rows", pa.RecordBatch.from_pylist([], pa.schema(fields)))])
    rows = max(1, min(_TRIAL_ROWS, int(_TRIAL_BYTES / _row_bytes(index.info, names))))
    return itertools.starmap(_TrialRows, itertools.islice(first_rows(index, names, rows), _MOST_TRIALS))


def _row_bytes(info: TableInfo, names: Sequence[str]) -> float:
    wanted = set(names)
    return max(1.0, sum(nbytes for path, nbytes in info.bytes.items() if path[0] in wanted))


def _bind(transform: Transform, given: TableInfo, keeps_rows: bool) -> BoundTransform:
    """Check a transform against the table that it is given. This does not call it."""
    reads = _check_reads(transform.reads, given.schema)
    input_fields = map(times.schema_with_unit(given.schema, transform.unit).field, reads)
    return BoundTransform(
        function=transform.fn,
        format=transform.format,
        reads=reads,
        read_bytes=_row_bytes(given, reads),
        time_types={field.name: field.type for field in input_fields if field != given.schema.field(field.name)},
        declared=_check_schema(transform.schema),
        may_reorder=not REORDERING_NAMES.isdisjoint(FunctionInspector(transform.fn).calls),
        passthrough=transform.passthrough,
        keeps_rows=keeps_rows or transform.passthrough,  # its results must fit beside the other columns
        is_versioned=transform.version is not None,
    )


def _call_on_first_rows(
    step: BoundTransform, trials: Iterator[_TrialRows]
) -> tuple[BoundTransform, _TrialRows, pa.RecordBatch]:
    for rows in trials:
        if not step.keeps_rows:
            _check_forgets_rows(step, rows)
        typed = _keep_stored_types(step, rows.batch, rows.where) if step.format == "pandas" else step
        result = apply_transform(typed, rows.batch, rows.where)
        if step.keeps_rows or (len(result) and not any(map(is_untyped, result.schema.types))):
            break
    return typed, rows, result


def _check_forgets_rows(step: BoundTransform, rows: _TrialRows) -> None:
    """A function that drops the rows that it has seen before would lose all those that it was tried on."""
    kept = (_count_kept(step, rows) for _ in range(1 + _REPEATED_CALLS))
    if next(kept) >= _LEAST_KEPT_ROWS and not any(kept):
        raise DataError(
            f"transform kept rows of {rows.where} once, and none when it was given them again. It must not remember "
            "earlier calls, as with a set of the values that it has seen: it may be given any rows twice, and each "
            "worker has its own copy. To drop duplicates, find the rows to keep first, and look them up in it."
        )


def _count_kept(step: BoundTransform, rows: _TrialRows) -> int:
    inputs = frames.to_format(transform_inputs(step, rows.batch, rows.where), step.format, rows.where)
    result = call_transform(step, inputs, rows.where)
    return len(next(iter(result.values())) if type(result) is dict else result)


def _apply(step: BoundTransform, rows: _TrialRows) -> _TrialRows:
    return rows._replace(batch=with_passthrough(step, rows.batch, apply_transform(step, rows.batch, rows.where)))


def _merge(given: TableInfo, made: TableInfo) -> TableInfo:
    """Describe the given table, with the columns that a function has made put in or added."""
    fields = {field.name: field for field in (*given.schema, *made.schema)}
    made_names = set(made.schema.names)

    def merged(old: dict[ColumnPath, T], new: dict[ColumnPath, T]) -> dict[ColumnPath, T]:
        return {path: value for path, value in old.items() if path[0] not in made_names} | new

    return TableInfo(
        schema=pa.schema(fields.values(), given.schema.metadata),
        values=merged(given.values, made.values),
        bytes=merged(given.bytes, made.bytes),
        nulls=merged(given.nulls, made.nulls),
        vectors=merged(given.vectors, made.vectors),
    )


def _renames(inputs: pa.RecordBatch, result: pa.RecordBatch) -> tuple[tuple[str, str], ...]:
    """Find the results that are the very arrays which the function was given, and pair their new and old names."""
    old_names = {memory_location(inputs[name]): name for name in inputs.schema.names}
    pairs = ((name, old_names.get(memory_location(result[name]))) for name in result.schema.names)
    return tuple((new, old) for new, old in pairs if old and old != new)


def _renamed_mixed_keys(schema: pa.Schema, inputs: pa.RecordBatch, result: pa.RecordBatch) -> dict[str, str]:
    """Map each result that holds the same text as a partition key with the role MIXED_KEY to that key's name."""
    keys = [name for name in inputs.schema.names if roles.role_of(schema.field(name)) == roles.MIXED_KEY]
    texts = [field.name for field in result.schema if arrow_types.is_text(arrow_types.unwrap(field.type))]
    return {name: key for key in keys for name in texts if result[name].to_pylist() == inputs[key].to_pylist()}


def _keep_stored_types(transform: BoundTransform, batch: pa.RecordBatch, where: object) -> BoundTransform:
    """pandas holds lists, decimals and the like as Python objects. Results that fit their stored types keep them."""
    inputs = transform_inputs(transform, batch, where)
    frame, stored_types = frames.to_format(inputs, "pandas", where), {}
    names = [name for name in frame.columns[frame.dtypes == "object"] if name not in transform.declared]
    result = call_transform(transform, frame, where)
    for name in (name for name in names if name in result and getattr(result[name], "dtype", None) == "object"):
        with suppress(*CONVERSION_ERRORS):
            stored_types[name] = to_arrow_array(result[name], inputs[name].type, exact=True).type
    return replace(transform, declared=stored_types | transform.declared, keeps_stored_type=frozenset(stored_types))


def _measure_sizes(result: pa.RecordBatch) -> TableInfo:
    values, nbytes = {}, {}
    for path, arrow_type in arrow_types.leaves(result.schema):
        array = arrow_types.column_at(result[path[0]], path)
        count = len(array.flatten()) if arrow_types.is_list(arrow_type) else len(array)
        values[path], nbytes[path] = count / max(1, len(array)), array.nbytes / max(1, len(array))
    info = TableInfo(result.schema, values, nbytes, nulls={})
    for path in arrow_types.vector_paths(result.schema):
        info = with_vector_size(info, path, [result[path[0]]])
    return info


def _guess_sizes(schema: pa.Schema, stored: TableInfo, read_bytes: float) -> TableInfo:
    """Sizes only steer reading ahead. A new list column is taken for tokens, with one for every four bytes read."""
    values, nbytes = {}, {}
    for path, arrow_type in arrow_types.leaves(schema):
        count = getattr(arrow_type, "list_size", read_bytes / 4) if arrow_types.is_list(arrow_type) else 1
        values[path], nbytes[path] = stored.values.get(path, count), stored.bytes.get(path, 8 * count)
    return TableInfo(schema, values, nbytes, nulls={})


def _version_digest(transform: Transform, result: pa.RecordBatch | None) -> str:
    """Two jobs may both give a lambda version 1, so the function's name and its first results count too."""
    rows = None
    with suppress(pa.ArrowException, ValueError, OverflowError):  # Python cannot hold every value
        rows = None if result is None else result[:_VERSION_ROWS].to_pydict()
    name = function_name(transform.fn)
    return hashlib.sha256(json.dumps([transform.version, name, rows], default=str).encode()).hexdigest()


def _check_schema(option: object) -> dict[str, pa.DataType]:
    rule = "A Transform's schema must be a pyarrow.Schema, or a dict from name to pyarrow type"
    if not isinstance(option, pa.Schema | Mapping | None):
        raise OptionTypeError(f"{rule}; got {option!r}.")
    try:
        return {field.name: field.type for field in pa.schema(option or {})}
    except (TypeError, ValueError) as error:
        raise OptionTypeError(f"{rule}. pyarrow said: {one_line(error)!r}") from error


def _check_reads(option: Sequence[str] | None, schema: pa.Schema) -> tuple[str, ...]:
    if option is None:
        return tuple(schema.names)
    fields = Fields(schema)
    return tuple(dict.fromkeys(fields.find(name)[0][0] for name in option))
