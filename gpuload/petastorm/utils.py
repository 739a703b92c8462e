"""Decoding one stored row."""

from collections.abc import Mapping
from decimal import Decimal
from typing import Any

import numpy as np

from gpuload.errors import OptionError, one_line
from gpuload.petastorm.errors import DecodeFieldError
from gpuload.petastorm.unischema import Unischema, UnischemaField

__all__ = ["DecodeFieldError", "decode_row"]


def decode_row(row: Mapping[str, Any], schema: Unischema) -> dict[str, Any]:
    """The values of `row` that `schema` has fields for, decoded."""
    return {name: _decoded([value], schema.fields[name])[0] for name, value in row.items() if name in schema.fields}


def _decoded(values: list[Any], field: UnischemaField, where: object = "a row") -> list[Any]:
    kind, codec = field.numpy_dtype, field.codec
    try:
        if codec:
            return [None if value is None else codec.decode(field, value) for value in values]
        if isinstance(kind, type) and issubclass(kind, np.generic | Decimal) and kind is not np.object_:
            return [None if value is None else kind(value) for value in values]
    except (OptionError, MemoryError):
        raise
    except Exception as error:
        raise DecodeFieldError(f"Field {field.name!r} does not decode in {where}: {one_line(error)!r}") from error
    return values
