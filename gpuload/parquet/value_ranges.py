"""Reading the least and greatest values of many column chunks from a footer, as plain Python values.

These are for estimates. Filters, which must be exact, read the statistics through pyarrow's types instead.
"""

import functools
import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from gpuload.columns import arrow_types
from gpuload.parquet.file_schema import FileSchema
from gpuload.parquet.footer import Footer
from gpuload_kernels import thrift

_DTYPES = {"BOOLEAN": "u1", "INT32": "<i4", "INT64": "<i8", "FLOAT": "<f4", "DOUBLE": "<f8", "BYTE_ARRAY": "O"}
_HEADER_BYTES = 64  # about what a chunk's pages take beside their values


class ValueRange(NamedTuple):
    low: Any  # a number, or the bytes of a string
    high: Any
    most_values: int  # a bound on the chunk's distinct values, from its size


def has_ranges(arrow_type: pa.DataType) -> bool:
    tests = (pa.types.is_integer, pa.types.is_boolean, pa.types.is_floating, arrow_types.is_text)
    return any(test(arrow_types.unwrap(arrow_type)) for test in tests)


def value_ranges(footer: Footer, names: Sequence[str], groups: Sequence[int]) -> dict[str, list[ValueRange | None]]:
    """Return each flat column's range in each of the row groups, or None where the footer does not give it."""
    ranges = {name: list[ValueRange | None]([None] * len(groups)) for name in names}
    for dtype, alike, chunks in _chunks_by_dtype(footer, names, groups):
        lows, highs, is_known = _bounds(footer, chunks, dtype)
        # A dictionary holds each distinct value in full.
        value_bytes = 4 + _lengths(chunks[..., thrift.MIN_VALUE]) if dtype.hasobject else dtype.itemsize
        fit = (chunks[..., thrift.PLAIN_BYTES] - _HEADER_BYTES) // value_bytes
        rows = np.array(footer.rows)[groups]
        most_values = np.where(chunks[..., thrift.DICTIONARY_PAGE] > 0, np.minimum(fit, rows), rows)
        for name, *arrays in zip(alike, *(one.tolist() for one in (is_known, lows, highs, most_values)), strict=True):
            ranges[name] = [ValueRange(*fields) if known else None for known, *fields in zip(*arrays, strict=True)]
    return ranges


def tightest_bounds(
    footer: Footer, names: Sequence[str], groups: Sequence[int]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the columns' greatest minimum and least maximum in the row groups. This is quick for wide tables."""
    greatest_lows, least_highs = dict[str, Any](), dict[str, Any]()
    for dtype, alike, chunks in _chunks_by_dtype(footer, names, groups):
        lows, highs, is_known = _bounds(footer, chunks, dtype)
        if is_known.any():
            has_range = is_known.any(axis=1)
            known = list(itertools.compress(alike, has_range))
            # Values that cannot win stand in for the unknown ones.
            lows[~is_known], highs[~is_known] = lows[is_known].min(), highs[is_known].max()
            greatest_lows.update(zip(known, lows.max(axis=1)[has_range].tolist(), strict=True))
            least_highs.update(zip(known, highs.min(axis=1)[has_range].tolist(), strict=True))
    return greatest_lows, least_highs


def _chunks_by_dtype(
    footer: Footer, names: Sequence[str], groups: Sequence[int]
) -> Iterator[tuple[np.dtype[Any], list[str], Any]]:
    """Yield the columns of each type together, since a table may have thousands, with their chunks by row group."""
    dtypes, by_dtype = _dtypes(footer.file_schema), defaultdict[np.dtype[Any], list[str]](list)
    for name in filter(dtypes.__contains__, names):
        by_dtype[dtypes[name]].append(name)
    for dtype, alike in by_dtype.items():
        yield dtype, alike, footer.chunks[np.ix_(groups, footer.leaves_of(alike))].swapaxes(0, 1)


@functools.lru_cache(8)
def _dtypes(file_schema: FileSchema) -> dict[str, np.dtype[Any]]:
    """Say for each column that has ranges how its statistics are to be read. Strings become Python objects."""
    dtypes = {}
    for name, arrow_type in file_schema.types.items():
        if has_ranges(arrow_type):
            dtype = _DTYPES.get(file_schema.leaves[file_schema.leaf_numbers[name][0]].physical_type)
            if dtype:
                is_unsigned = pa.types.is_unsigned_integer(arrow_types.unwrap(arrow_type))
                dtypes[name] = np.dtype(dtype.replace("i", "u") if is_unsigned else dtype)
    return dtypes


def _bounds(footer: Footer, chunks: Any, dtype: np.dtype[Any]) -> tuple[Any, Any, Any]:
    """Return the chunks' least values, their greatest, and where those are known."""
    references = chunks[..., [thrift.MIN_VALUE, thrift.MAX_VALUE]]
    if dtype.hasobject:
        is_set = references > 0
        values = np.frompyfunc(lambda reference: footer.bytes_at(reference) or b"", 1, 1)(references)
    else:
        if dtype.kind != "u" or dtype.itemsize == 1:  # Parquet's older fields order all numbers as signed
            references = np.where(references > 0, references, chunks[..., [thrift.SIGNED_MIN, thrift.SIGNED_MAX]])
        is_set = _lengths(references) == dtype.itemsize
        positions = np.where(is_set, references >> thrift.LENGTH_BITS, 0)[..., None] + np.arange(dtype.itemsize)
        values = np.frombuffer(footer.raw, np.uint8)[positions].view(dtype)[..., 0]
    lows, highs = values[..., 0], values[..., 1]
    return lows, highs, is_set.all(axis=-1) & (lows <= highs)  # a NaN fails that comparison


def _lengths(references: Any) -> Any:
    return np.where(references > 0, references & ((1 << thrift.LENGTH_BITS) - 1), 0)
