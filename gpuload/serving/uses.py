"""What specs say about the types of their columns. Without the training data's schema, nothing else says it."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from gpuload.columns import arrow_types
from gpuload.columns.casts import FLOATS, dtype_name
from gpuload.columns.specs import Category, Column, Crossed, Hashed, Jagged, Padded, Ragged, Stack
from gpuload.errors import DataError
from gpuload.serving.tables import WHERE

_FIX = "Pass schema= with the training data's schema, or give the column's spec a dtype=."


class ColumnUse(NamedTuple):
    """How one spec reads the top-level columns that `pattern` names."""

    pattern: str = ""
    dtype: Any = None
    unit: str | None = None
    key_type: pa.DataType | None = None  # if it makes ids: a type of key that it takes
    list_depth: int = 0  # how deep it needs the values to lie in lists

    def matches(self, name: str) -> bool:
        return name == self.pattern or fnmatchcase(name, self.pattern)


def uses_of(spec: object, around: ColumnUse = ColumnUse()) -> Iterator[ColumnUse]:  # noqa: B008
    """List the uses in a spec, or in any of its parts. This checks nothing, since `resolve` does."""
    if isinstance(spec, Column | Stack | Ragged | Padded | Jagged):
        depth = isinstance(spec, Ragged | Padded) + (getattr(spec, "shape", None) is not None)
        around = ColumnUse(dtype=spec.dtype, unit=spec.unit, list_depth=depth)
    match spec:
        case str():
            yield around._replace(pattern=spec)
        case Column(name) | Ragged(name) | Padded(name) | Stack(name):
            yield from uses_of(name, around)
        case Jagged():
            yield from uses_of(spec.columns, around)
            yield from uses_of(spec.weights, ColumnUse(dtype="float32"))
        case Category():
            yield from uses_of(spec.name, around._replace(key_type=_key_type(spec.vocabulary)))
        case Hashed():
            yield from uses_of(spec.name, around._replace(key_type=pa.int64()))
        case Crossed():  # any of its columns may be the list
            yield from uses_of(spec.names, around._replace(key_type=pa.int64(), list_depth=0))
        case Collection() if not isinstance(
            spec, bytes
        ):  # a tuple may be a path, whose further parts then match no column
            for part in spec.values() if isinstance(spec, Mapping) else spec:
                yield from uses_of(part, around)


def assumed_type(field: pa.Field, uses: list[ColumnUse]) -> pa.DataType:
    """Return the type that a column must have had in training, if its own cannot have been that type."""
    element, depth = arrow_types.unwrap(field.type), 0
    while arrow_types.is_list(element):
        element, depth = arrow_types.element_type(element), depth + 1
    if not uses or not (pa.types.is_null(element) or pa.types.is_floating(element)):
        return with_plain_dictionaries(field.type)
    # pandas has floats for integers with a null, and for a column of any type that has only nulls.
    if key_types := [use.key_type for use in uses if use.key_type is not None]:
        assumed = next((key_type for key_type in key_types if key_type != pa.int64()), pa.int64())
    elif units := [use.unit for use in uses if use.unit]:
        assumed = pa.timestamp(units[0]) if pa.types.is_null(element) else element
    elif pa.types.is_floating(element) or all(use.dtype is not None for use in uses):
        assumed = element if pa.types.is_floating(element) else pa.float64()
    else:
        raise DataError(f"Column {field.name!r} has no values in {WHERE}, so its type is not known. {_FIX}")
    result = field.type if assumed == element else arrow_types.map_leaf_types(field.type, lambda _: assumed)
    if pa.types.is_null(element) or not depth:
        for _ in range(max(use.list_depth for use in uses) - depth):
            result = pa.list_(result)
    return result


def with_plain_dictionaries(arrow_type: pa.DataType) -> pa.DataType:
    """Polars keeps the words of its categories as views, and pyarrow cannot decode such a dictionary."""

    def plain(leaf: pa.DataType) -> pa.DataType:
        words = arrow_types.WITHOUT_VIEWS.get(leaf.value_type.id) if pa.types.is_dictionary(leaf) else None
        return leaf if words is None else pa.dictionary(leaf.index_type, words, leaf.ordered)

    return arrow_types.map_leaf_types(arrow_type, plain)


def check_not_integers(name: str, floats: pa.Array, uses: list[ColumnUse]) -> None:
    """Refuse a float64 column from pandas that may once have held integers, if the batch would then differ."""
    values = floats.drop_null().to_numpy()
    if (values != np.trunc(values)).any():
        return
    if any(use.dtype is None for use in uses):
        raise DataError(
            f"Column {name!r} in {WHERE} has nulls and only whole numbers, so pandas may have turned integers into "
            f"floats, and the batch would have another type than in training. {_FIX}"
        )
    if any(dtype_name(use.dtype) not in FLOATS for use in uses):
        check_exact(name, values)


def check_exact(name: str, floats: Any) -> None:
    """Refuse floats that stand for integers, if they are too large to have kept every digit."""
    if (np.abs(floats) >= 2.0 ** (np.finfo(floats.dtype).nmant + 1)).any():
        raise DataError(
            f"Column {name!r} in {WHERE} holds integers as floats, and some are so large that they may have lost "
            "digits. Keep them as integers; in pandas, the type 'Int64' allows nulls."
        )


def _key_type(vocabulary: object) -> pa.DataType:
    first = next(iter(vocabulary), 0) if isinstance(vocabulary, Iterable) else 0
    first = first.as_py() if isinstance(first, pa.Scalar) else first
    return (
        pa.large_string() if isinstance(first, str) else pa.large_binary() if isinstance(first, bytes) else pa.int64()
    )
