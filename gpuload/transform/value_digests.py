"""Describing a value that a user's function can reach, by a text that is the same for equal values in any process."""

import datetime
import decimal
import enum
import hashlib
import inspect
import marshal
import pathlib
import re
from collections import ChainMap, UserDict
from contextlib import suppress
from types import MappingProxyType, ModuleType
from typing import Any

import numpy as np
import pyarrow as pa

from gpuload.transform.tensors import is_torch, tensor_to_numpy

MAPPINGS = (dict, ChainMap, MappingProxyType, UserDict)  # other mappings may load their items on access
MOST_ITEMS = 256  # the items of a container that are followed one by one

_MOST_BYTES = 64 << 20  # a larger array is described by its type alone, since this runs for every pass
_SCALARS = (
    *(type(None), bool, int, float, complex, str, bytes, range, slice, enum.Enum, pathlib.PurePath, decimal.Decimal),
    *(datetime.date, datetime.time, datetime.timedelta, np.generic, np.dtype, pa.DataType, pa.Scalar),
)
_ARRAYS = (np.ndarray, pa.Array, pa.ChunkedArray, pa.RecordBatch, pa.Table)
_FRAMES = {(package, name) for package in ("pandas", "polars") for name in ("DataFrame", "Series")}


def is_plain(value: object) -> bool:
    """Say whether `describe` covers the whole value, so that there is nothing inside it to follow."""
    is_from_library = _is_frame(value) or is_torch(value) or is_torch(value, "dtype")
    return is_from_library or isinstance(value, (*_SCALARS, *_ARRAYS, re.Pattern, set, frozenset))


def is_large_mapping(value: object) -> bool:
    return isinstance(value, MAPPINGS) and len(value) > MOST_ITEMS


def describe(value: Any) -> str:
    """Describe plain data by its contents, and anything else by its name, or by its type and length."""
    if isinstance(value, _SCALARS) or is_torch(value, "dtype"):
        return repr(value)
    if isinstance(value, re.Pattern):
        return repr((value.pattern, value.flags))
    with suppress(ValueError, TypeError, RuntimeError, ImportError, pa.ArrowException):  # it is not plain data
        if (contents := _serialise(value)) is not None:
            return digest(contents)
    if isinstance(value, type | ModuleType) or inspect.isroutine(value):
        return str(getattr(value, "__name__", ""))
    return f"{type(value).__name__}{len(value) if isinstance(value, (*MAPPINGS, list, tuple)) else ''}"


def digest(data: str | bytes | pa.Buffer) -> str:
    return hashlib.sha256(data.encode(errors="backslashreplace") if isinstance(data, str) else data).hexdigest()


def _serialise(value: Any) -> str | bytes | pa.Buffer | None:
    """Serialise a container or an array. Return None for other values, and for arrays that are too large."""
    if isinstance(value, set | frozenset):
        return repr(sorted(map(describe, list(value))))
    # A small dict's entries are followed one by one instead, since the function may count its calls in one of them.
    if isinstance(value, list | tuple) or is_large_mapping(value):
        items = list(value if isinstance(value, list | tuple) else value.items())
        return marshal.dumps(items, 2)  # later versions also record which objects are shared
    if _is_frame(value):
        value = pa.table(value.to_frame() if type(value).__name__ == "Series" else value)
    if not (isinstance(value, _ARRAYS) or is_torch(value)) or value.nbytes > _MOST_BYTES:
        return None
    if is_torch(value):
        value = tensor_to_numpy(value)
    if isinstance(value, np.ndarray):
        data = marshal.dumps(value.tolist(), 2) if value.dtype.hasobject else value.tobytes()
        return f"{value.dtype}{value.shape}{digest(data)}"
    table = pa.table([value], [""]) if isinstance(value, pa.Array | pa.ChunkedArray) else value
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write(table)
    return sink.getvalue()


def _is_frame(value: object) -> bool:
    return (type(value).__module__.partition(".")[0], type(value).__name__) in _FRAMES
