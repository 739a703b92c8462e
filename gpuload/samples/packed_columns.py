"""Checking the columns of a Packed, and the options that have a value for each of them."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from gpuload import checks
from gpuload.columns import arrow_types
from gpuload.columns.casts import INTEGERS, dtype_name, to_storage
from gpuload.columns.fields import Fields
from gpuload.columns.paths import ColumnPath, format_column
from gpuload.columns.specs import Number
from gpuload.errors import OptionError, OptionTypeError, quoted_list

IGNORED_LABEL = -100  # torch's cross entropy, and so every model of `transformers`, skips it


class PackedColumn(NamedTuple):
    path: ColumnPath
    dtype: str
    bos: Number | None
    eos: Number | None
    pad: Number | None

    @property
    def name(self) -> str:
        return ".".join(self.path)


def check_columns(
    schema: pa.Schema, column: object, *, dtype: Any, bos: object, eos: object, pad: object
) -> tuple[PackedColumn, ...]:
    """Check Packed's arguments of these names. `pad` is None if there is no padding."""
    fields, names = Fields(schema), column if isinstance(column, list) else [column]
    paths = [fields.find(name)[0] for name in names]
    if not paths or len(set(paths)) < len(paths):
        raise OptionError(f"Packed takes a column, or a list that names each of some columns once; got {column!r}.")
    stored = stored_dtypes(schema, paths)

    if not isinstance(dtype, Mapping):
        dtype = {path: dtype for path, own in zip(paths, stored, strict=True) if own in INTEGERS}
    dtypes = _by_path("dtype", dtype, fields, paths)
    markers = {option: _markers(option, value, fields, paths) for option, value in {"bos": bos, "eos": eos}.items()}
    pads = _by_path("pad", pad, fields, paths) if isinstance(pad, Mapping) else {}
    columns = []
    for path, own in zip(paths, stored, strict=True):
        name = dtype_name(dtypes.get(path, "int64" if own in INTEGERS else own))
        if path == paths[0] and name not in INTEGERS:
            raise OptionError(f"Packed delivers tokens, so dtype must be an integer type; got {name!r}.")
        values = {option: by_path.get(path) for option, by_path in markers.items()}
        values["pad"] = None if pad is None else pads.get(path, _usual_pad(path, pad, is_first=path == paths[0]))
        columns.append(PackedColumn(path, name, *(_check_value(*item, path, name) for item in values.items())))
    return tuple(columns)


def stored_dtypes(schema: pa.Schema, paths: Sequence[ColumnPath]) -> list[str]:
    """Return the type of each column's values. The first holds tokens, and the others any numbers."""
    dtypes = []
    for path in paths:
        arrow_type = Fields(schema).find(path)[1]
        values = arrow_types.unwrap(arrow_type.value_type) if arrow_types.is_list(arrow_type) else pa.null()
        if path == paths[0] and not pa.types.is_integer(values):
            is_text = arrow_types.is_text(arrow_type)
            hint = " Tokenise it once with gpuload.prepare, or on the fly with Dataset.map." if is_text else ""
            raise OptionTypeError(
                f"Packed takes lists of integers, but column {format_column(path)} is {str(arrow_type)!r}.{hint}"
            )
        if not (dtype := arrow_types.number_dtype(values)):
            raise OptionTypeError(
                f"Column {format_column(path)} is {str(arrow_type)!r}, but each column of a Packed must hold a list "
                "with a number for each token. For batches of rows with any other columns, use Buckets."
            )
        dtypes.append(dtype)
    return dtypes


def _by_path(
    option: str, by_name: Mapping[Any, Any], fields: Fields, paths: Sequence[ColumnPath]
) -> dict[ColumnPath, Any]:
    by_path = {fields.find(name)[0]: value for name, value in by_name.items()}
    if strangers := [path for path in by_path if path not in paths]:
        raise OptionError(f"{option} names column {format_column(strangers[0])}, which this Packed does not take.")
    return by_path


def _markers(option: str, value: object, fields: Fields, paths: Sequence[ColumnPath]) -> dict[ColumnPath, Any]:
    """A token's label or mask cannot be guessed, so with several columns each needs a value."""
    if value is None:
        return {}
    by_path = _by_path(option, value, fields, paths) if isinstance(value, Mapping) else {paths[0]: value}
    if missing := [".".join(path) for path in paths if by_path.get(path) is None]:
        example = ", ".join(f"{format_column(path)}: {by_path.get(path, ...)!r}" for path in paths)
        raise OptionError(
            f"{option} adds a token to each document, so it needs a value for {quoted_list(missing)} too. Give a "
            f"dict: {option}={{{example.replace('Ellipsis', '...')}}}."
        )
    return by_path


def _usual_pad(path: ColumnPath, pad: object, is_first: bool) -> object:
    """Padding must not be learnt, as it would be with the tokens' padding in its label or its mask."""
    if not is_first and path[-1] == "labels":
        return IGNORED_LABEL
    return 0 if isinstance(pad, Mapping) or (not is_first and path[-1].endswith(("mask", "masks"))) else pad


def _check_value(option: str, value: Any, path: ColumnPath, dtype: str) -> Any:
    if value is not None and dtype in INTEGERS and not isinstance(value, bool):
        limits, name = np.iinfo(dtype), f"For column {format_column(path)}, {option}"
        return checks.check_int(name, value, limits.min, limits.max)
    if value is not None and (to_storage(value, dtype) is None or dtype in INTEGERS):
        raise OptionError(f"{option}={value!r} does not fit column {format_column(path)}, which is {dtype}.")
    return value
