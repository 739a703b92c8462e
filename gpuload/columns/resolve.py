"""Resolving the `columns` option against the data's schema into a Layout. Every spec is checked here."""

import fnmatch
import functools
import math
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from gpuload import checks
from gpuload.columns import arrow_types, times
from gpuload.columns.casts import FLOATS, INTEGERS, dtype_name, make_cast, to_storage
from gpuload.columns.coders import Coder, CoderCache
from gpuload.columns.inputs import NumericColumn, NumericColumnFinder
from gpuload.columns.layout import Layout
from gpuload.columns.outputs import (
    CastGroup,
    DenseOutput,
    InputColumn,
    JaggedFeature,
    ListOutput,
    NumericOutput,
    ObjectOutput,
    Output,
    SampleNumberOutput,
)
from gpuload.columns.padding import check_fits, check_padding, check_width_groups
from gpuload.columns.paths import ColumnPath, dotted_name, format_column
from gpuload.columns.shapes import as_feature, check_shape, with_item_shape, with_shape
from gpuload.columns.specs import Column, Ids, Index, Jagged, Name, Padded, Ragged, Seed, Spec, Stack
from gpuload.columns.table_info import TableInfo
from gpuload.errors import DataError, OptionError, OptionTypeError, did_you_mean, quoted_list

Columns = Sequence[Name] | Mapping[str, Name | Spec]
_NumericSpec = Column | Stack | Ragged | Padded | Jagged


def resolve(
    columns: Columns | None,
    info: TableInfo,
    fill: object,
    source_outputs: Sequence[Output] = (),
    *,
    coders: CoderCache | None = None,
) -> Layout:
    """Make the outputs that `columns` asks for. `fill` is the loader's.

    `source_outputs` are made by the source, and held by no column. They are always delivered, and `columns` may
    rename them. `coders` may have the vocabularies' tables from an earlier call.
    """
    if fill is not None and to_storage(fill, "float64") is None:
        raise OptionTypeError(f"fill must be a number; got {fill!r}.")
    resolver, from_source = _SpecResolver(info, fill, coders), {output.key[0]: output for output in source_outputs}
    specs = dict(columns_as_dict([*info.schema.names, *from_source] if columns is None else columns))
    named = {spec for spec in specs.values() if isinstance(spec, str)}
    for name in (name for name in from_source if name not in named):
        if name in specs:
            raise OptionError(f"The source makes the output {name!r}, so columns can rename it but not define it.")
        specs[name] = name
    outputs: list[Output] = []
    for key, spec in specs.items():
        if isinstance(spec, str) and spec in from_source:
            outputs.append(replace(from_source[spec], key=(key,)))
        else:
            outputs += resolver.outputs((key,), spec)
    check_width_groups(outputs)
    return Layout.of(tuple(outputs), info)


def unfilled_null_error(path: ColumnPath, dtype: str, where: str, are_ids: bool) -> DataError:
    if are_ids:
        return DataError(
            f"Column {format_column(path)} has nulls in {where}, and they have no id. Give Category an unknown=, or "
            "put the spec inside one that has a fill=, as in Column(Hashed(name, 1000), fill=1000)."
        )
    return DataError(
        f"Column {format_column(path)} has nulls in {where}, and {dtype} has no value for them. Give the Loader or the "
        f"column's spec a fill= that fits {dtype}, or a float dtype; Column and Stack also take mask=True."
    )


def does_not_fit_error(path: ColumnPath, dtype: str, where: str) -> DataError:
    return DataError(
        f"Column {format_column(path)} has a value in {where} that does not fit {dtype}. Choose a wider dtype=."
    )


def columns_as_dict(columns: object) -> Mapping[str, object]:
    """Check the `columns` option, and return it as a dict from each output's name to a column's name or a spec."""
    if isinstance(columns, str | bytes | set | frozenset) or not isinstance(columns, Iterable):
        raise OptionTypeError(
            f"columns must be a list of names, or a dict from output name to a name or a spec; got {columns!r}."
        )
    if not isinstance(columns, Mapping):
        names = list(columns)
        if specs := [name for name in names if isinstance(name, Spec)]:
            raise OptionTypeError(f"A spec needs an output name, so use a dict: columns={{'x': {specs[0]!r}}}.")
        keys = [".".join(map(str, name)) if isinstance(name, tuple) else str(name) for name in names]
        if duplicates := _duplicates(keys):
            raise OptionError(f"columns names {quoted_list(duplicates)} twice. Use a dict to deliver a column twice.")
        columns = dict(zip(keys, names, strict=True))
    if not_strings := [key for key in columns if not isinstance(key, str)]:
        raise OptionTypeError(f"The keys of columns name outputs, so they must be strings; got {not_strings[0]!r}.")
    if not columns:
        raise OptionError("columns is empty. Name at least one, or leave it out to get them all.")
    return columns


class _SpecResolver:
    """Turns specs into outputs. In its methods, `key` is the output's name in a batch."""

    def __init__(self, info: TableInfo, fill: object, coders: CoderCache | None) -> None:
        self._known_nulls, self._loader_fill = info.nulls, fill
        self._finder = NumericColumnFinder(info, coders)

    def outputs(self, key: ColumnPath, spec: object) -> Iterator[Output]:
        """Yield the outputs of one entry of `columns`. A struct or a Jagged has several."""
        if isinstance(spec, Index):
            yield SampleNumberOutput(key, (), is_seed=False)
        elif isinstance(spec, Seed):
            yield SampleNumberOutput(key, (), is_seed=True, seed_bits=checks.check_int("bits", spec.bits, 1, 63))
        elif isinstance(spec, Column):
            yield self._column(key, spec, self._finder.find_one(spec, spec.name))
        elif isinstance(spec, Stack):
            yield self._stack(key, spec)
        elif isinstance(spec, Ragged | Padded):
            if isinstance(spec.name, Column | Stack | Ragged | Padded):
                raise OptionError(
                    f"A {type(spec).__name__} around a {type(spec.name).__name__} is for the rows of Groups, but here "
                    f"each sample is one row. Give {format_column(key)} the {type(spec.name).__name__} alone."
                )
            yield self._lists(key, spec, self._finder.find_one(spec, spec.name))
        elif isinstance(spec, Jagged):
            yield from self._jagged(key, spec)
        elif isinstance(spec, Ids):
            yield self._default_numeric(key, self._finder.find_one(spec, spec))
        elif isinstance(spec, str | tuple):
            yield from self._bare_name(key, *self._finder.fields.find(spec))
        else:
            hint = f" To join columns, use Stack({spec!r})." if isinstance(spec, list) else ""
            raise OptionTypeError(
                f"columns[{key[0]!r}] must be a name or a spec such as Column(...); got {spec!r}.{hint}"
            )

    def _bare_name(self, key: ColumnPath, path: ColumnPath, arrow_type: pa.DataType) -> Iterator[Output]:
        """Choose the outputs of a column that has no spec, by its type."""
        if (column := self._finder.as_numbers(path)) and not column.is_nested:
            yield self._default_numeric(key, column)
        elif pa.types.is_struct(arrow_type):
            if _duplicates(field.name for field in arrow_type):
                raise DataError(
                    f"Column {format_column(path)} has several fields of one name. Leave it out of columns=."
                )
            for field in arrow_type:
                yield from self._bare_name((*key, field.name), (*path, field.name), arrow_types.unwrap(field.type))
        else:
            is_text, is_bytes = arrow_types.is_text(arrow_type), arrow_types.is_bytes(arrow_type)
            yield ObjectOutput(
                key, (InputColumn(path, "object"),), "text" if is_text else "bytes" if is_bytes else "other"
            )

    def _default_numeric(self, key: ColumnPath, column: NumericColumn) -> NumericOutput:
        if column.width is None:
            return self._lists(key, Ragged(column.path), column)
        return self._column(key, Column(column.path), column)

    def _column(self, key: ColumnPath, spec: Column, column: NumericColumn) -> DenseOutput:
        if spec.shape is not None:
            shape = check_shape(spec.shape)
            return self._dense(key, spec, [with_shape(column, shape)], shape)
        if column.width is None:
            raise OptionError(
                f"Column {format_column(column.path)} holds lists of any length. Give Column a shape= if they all have "
                "one length, or use Ragged or Padded."
            )
        return self._dense(key, spec, [column], tuple(side or 0 for side in column.shape))

    def _stack(self, key: ColumnPath, spec: Stack) -> DenseOutput:
        columns = self._finder.find_all(spec, spec.names)
        if ragged := [column.path for column in columns if column.width is None]:
            raise OptionError(
                f"Stack takes scalars and fixed-size lists, but column {format_column(ragged[0])} holds lists of any "
                "length. Deliver it apart, with Ragged, Padded or Column(shape=)."
            )
        return self._dense(key, spec, columns, (sum(column.width or 0 for column in columns),))

    def _dense(
        self, key: ColumnPath, spec: Column | Stack, columns: list[NumericColumn], shape: tuple[int, ...]
    ) -> DenseOutput:
        columns = _with_conversions(spec, columns)
        dtype, mask = _output_dtype(spec, columns), checks.check_bool("mask", spec.mask)
        fills = []
        for column, own in zip(columns, _fill_for_each(spec, columns), strict=True):
            fills.append(self._fill(key, own, column.coder, dtype, has_mask=mask))
            for path in (source.path for source in column.crossed or [column]):
                if fills[-1] is None and (file := self._known_nulls.get(path)):
                    raise unfilled_null_error(path, dtype, repr(file), are_ids=bool(column.coder))
        inputs, groups = _inputs_and_groups(columns, dtype, fills)
        return DenseOutput(key, inputs, dtype, groups, shape=shape, width=math.prod(shape), mask=mask)

    def _lists(self, key: ColumnPath, spec: Ragged | Padded, column: NumericColumn) -> ListOutput:
        if column.form != "list":
            raise OptionError(
                f"{type(spec).__name__} takes lists, but column {format_column(column.path)} holds scalars. Use Column."
            )
        column, item_shape = with_item_shape(spec, column)
        columns = _with_conversions(spec, [column._replace(shape=(1,))])
        dtype = _output_dtype(spec, columns)
        inputs, groups = _inputs_and_groups(columns, dtype, [self._fill(key, spec.fill, column.coder, dtype)])
        padding = check_padding(key, spec, dtype) if isinstance(spec, Padded) else None
        return ListOutput(key, inputs, dtype, groups, padding=padding, item_shape=item_shape)

    def _jagged(self, key: ColumnPath, spec: Jagged) -> Iterator[JaggedFeature]:
        """Yield an output for each feature's values, and then one for each feature's weights."""

        def feature(name: str, column: NumericColumn, dtype: str, is_weight: bool) -> JaggedFeature:
            fill = self._fill(key, None if is_weight else spec.fill, column.coder, dtype)
            inputs, groups = _inputs_and_groups([column], dtype, [fill])
            return JaggedFeature(
                key,
                inputs,
                dtype,
                groups,
                padding=None,
                name=name,
                is_weight=is_weight,
                max_length=max_lengths.get(name),
                keeps_end=keeps_end,
            )

        names, columns = self._jagged_columns(spec, spec.columns)
        if duplicates := _duplicates(names):
            raise OptionError(
                f"Jagged has the feature {duplicates[0]!r} twice. Use a dict to give each a name of its own."
            )
        max_lengths = _check_max_lengths(spec, names)
        keeps_end = checks.check_choice("truncate", spec.truncate, ("right", "left")) == "left"
        if keeps_end and not max_lengths:
            raise OptionError(f"truncate='left' needs a max_length= to cut the lists of {format_column(key)} to.")
        columns = _with_conversions(spec, columns)
        dtype = _output_dtype(spec, columns)
        yield from (feature(name, column, dtype, is_weight=False) for name, column in zip(names, columns, strict=True))
        if spec.weights is not None:
            weight_names, weights = self._jagged_columns(spec, spec.weights)
            if isinstance(spec.weights, Mapping):
                weights = (
                    [weights[weight_names.index(name)] for name in names] if set(weight_names) == set(names) else []
                )
            if len(weights) != len(names):
                raise OptionError(
                    f"Jagged needs a column of weights for each of {quoted_list(names)}; got "
                    f"{quoted_list(weight_names)}."
                )
            yield from (feature(*pair, "float32", is_weight=True) for pair in zip(names, weights, strict=True))

    def _jagged_columns(self, spec: Jagged, option: object) -> tuple[list[str], list[NumericColumn]]:
        """Return the features' names and columns, from a Jagged's `columns` or `weights`."""
        if isinstance(option, Mapping) and option:
            names, columns = list(map(str, option)), [self._finder.find_one(spec, name) for name in option.values()]
        else:
            columns = self._finder.find_all(spec, option)
            names = [column.name for column in columns]
        return names, [as_feature(column) for column in columns]

    def _fill(
        self, key: ColumnPath, spec_fill: object, coder: Coder | None, dtype: str, *, has_mask: bool = False
    ) -> Any:
        """Choose what a column's nulls become, as kernels store it. Return None if they are an error."""
        if spec_fill is not None:
            return check_fits(key, "fill", spec_fill, dtype)
        if coder and coder.unknown >= 0:
            return check_fits(key, "unknown", coder.unknown, dtype)
        # The loader's fill is meant for numbers. Among ids, it could turn a null into some real value.
        loader_fill = None if coder and coder.is_id(self._loader_fill) else self._loader_fill
        if dtype in FLOATS:
            return check_fits(key, "fill", math.nan if loader_fill is None else loader_fill, dtype)
        # The loader's fill need not fit every column: -1 is no reason to refuse a bool that has no nulls.
        fill = to_storage(loader_fill, dtype)
        return to_storage(0, dtype) if fill is None and has_mask else fill


def _duplicates(names: Iterable[str]) -> list[str]:
    return [name for name, count in Counter(names).items() if count > 1]


def _check_max_lengths(spec: Jagged, names: list[str]) -> dict[str, int]:
    """Return the `max_length` of each feature that has one."""
    if spec.max_length is None:
        return {}
    lengths = spec.max_length if isinstance(spec.max_length, Mapping) else dict.fromkeys(names, spec.max_length)
    if unknown := [name for name in lengths if name not in names]:
        raise OptionError(f"max_length names {unknown[0]!r}, but the features of Jagged are {quoted_list(names)}.")
    return {name: checks.check_int("max_length", length, 1) for name, length in lengths.items()}


def _fill_for_each(spec: Column | Stack, columns: list[NumericColumn]) -> list[object]:
    """Return the spec's fill for each column. In a Stack's dict, a name counts first, and then the first glob."""
    if not (isinstance(spec, Stack) and isinstance(spec.fill, Mapping)):
        if isinstance(spec, Stack) and isinstance(spec.fill, Iterable) and not isinstance(spec.fill, str):
            raise OptionTypeError(
                f"fill must be a number, or a dict from each column's name to its number; got {spec.fill!r:.200}."
            )
        return [spec.fill] * len(columns)
    names, by_name, by_glob = dict.fromkeys(column.name for column in columns), {}, dict[str, object]()
    for key, fill in spec.fill.items():
        name = dotted_name(key) if isinstance(key, tuple) else str(key)
        if name in names:
            by_name[name] = fill
        elif matches := fnmatch.filter(names, name):
            by_glob = dict.fromkeys(matches, fill) | by_glob
        else:
            hint = did_you_mean(name, names) or f" It has {quoted_list(names)}."
            raise OptionError(f"fill names {key!r}, which is not a column of its Stack.{hint}")
    return [by_name.get(column.name, by_glob.get(column.name)) for column in columns]


def _with_conversions(spec: _NumericSpec, columns: list[NumericColumn]) -> list[NumericColumn]:
    """Convert times to the spec's unit. Unless it has a dtype, check that a float64 keeps every digit of a decimal."""
    if (unit := spec.unit) is not None:
        unit = checks.check_choice("unit", unit, times.UNITS)
        if not any(times.has_unit(column.element_type) for column in columns):
            raise OptionError(
                f"unit={unit!r} is for timestamps, durations and times of day, but column "
                f"{format_column(columns[0].path)} holds {str(columns[0].element_type)!r}. Leave it out."
            )
        columns = [column.with_unit(unit) if times.has_unit(column.element_type) else column for column in columns]
    if spec.dtype is not None:
        return columns
    return [
        column.with_conversion(checks_digits=True)
        if pa.types.is_decimal(column.element_type) and column.element_type.precision > sys.float_info.dig
        else column
        for column in columns
    ]


def _output_dtype(spec: _NumericSpec, columns: list[NumericColumn]) -> str:
    """Return the spec's dtype, or else the narrowest that holds every column. Integers never become floats unasked."""
    if spec.dtype is not None:
        return dtype_name(spec.dtype)
    first_columns = {column.dtype: column.path for column in reversed(columns)}
    dtype: str = functools.reduce(np.promote_types, first_columns, np.dtype(bool)).name
    if dtype in FLOATS and any(name in INTEGERS for name in first_columns):
        examples = " and ".join(f"{format_column(path)} is {name}" for name, path in first_columns.items())
        raise OptionError(f"{type(spec).__name__} needs one type, but {examples}. Give it a dtype=, such as 'float32'.")
    return dtype


def _inputs_and_groups(
    columns: list[NumericColumn], dtype: str, fills: list[Any]
) -> tuple[tuple[InputColumn, ...], tuple[CastGroup, ...]]:
    """Say how decoders must present each column, and group the columns that need the same cast to `dtype`."""
    inputs, position = list[InputColumn](), 0
    grouped: dict[tuple[str, str, bool], list[tuple[InputColumn, int, int, Any]]] = {}
    for column, fill in zip(columns, fills, strict=True):
        member, width = _input_column(column, dtype), column.width or 0
        inputs += member.decoded
        grouped.setdefault((member.form, member.dtype, fill is None), []).append((member, width, position, fill))
        position += width
    groups = []
    for (_, read_as, has_no_fill), rows in grouped.items():
        members, widths, positions, own_fills = zip(*rows, strict=True)
        are_alike = has_no_fill or len({fill.tobytes() for fill in own_fills}) == 1  # a NaN does not equal itself
        cast = make_cast(read_as, dtype, own_fills[0])
        groups.append(CastGroup(cast, members, widths, positions, () if are_alike else own_fills))
    return tuple(inputs), tuple(groups)


def _input_column(column: NumericColumn, dtype: str) -> InputColumn:
    # Kernels can copy a float16, but cannot convert one.
    read_as = "float32" if column.dtype == "float16" and dtype != "float16" else column.dtype
    if pa.types.is_decimal(column.element_type) and dtype in INTEGERS:
        read_as = dtype  # not by way of float64, which holds only 53 bits
    return InputColumn(
        column.path,
        column.form,
        read_as,
        coder=column.coder,
        conversion=column.conversion if any(column.conversion) else None,
        crossed=tuple(_input_column(member, "int64") for member in column.crossed),
    )
