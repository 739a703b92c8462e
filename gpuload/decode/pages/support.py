"""Deciding from a footer which outputs the page decoder can read."""

import json
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from gpuload.arrays import Ints
from gpuload.columns.nesting import StoredLeaf, stored_leaves
from gpuload.columns.outputs import Conversion, DenseOutput, InputColumn, NumericOutput, ObjectOutput
from gpuload.columns.paths import format_column
from gpuload.decode.base import Cause, Fallback
from gpuload.decode.pages.codecs import DECOMPRESSORS
from gpuload.decode.spec import DecodeSpec
from gpuload.parquet.footer import Footer
from gpuload.parquet.slices import ShardSlice
from gpuload_kernels import thrift
from gpuload_kernels.pages import tables as t
from gpuload_kernels.tables import COPY

_VALUE_BYTES = {"BOOLEAN": 1, "INT32": 4, "FLOAT": 4, "INT64": 8, "DOUBLE": 8}
_UNITS = {"ms": "milliseconds", "us": "microseconds", "ns": "nanoseconds"}
_KNOWN_CODECS = np.isin(np.arange(128), [t.UNCOMPRESSED, *DECOMPRESSORS])
_KNOWN_ENCODINGS = np.isin(
    np.arange(128), [t.PLAIN, t.PLAIN_DICTIONARY, t.RLE, t.BIT_PACKED, t.RLE_DICTIONARY, t.BYTE_STREAM_SPLIT]
)
# Decoded columns wait in scratch space until they are written into a block. This limit is for a group of the usual
# width; `group_columns` may make one twice as wide. A transposition is slow with fewer than eight columns.
_MOST_SCRATCH_BYTES, _TRANSPOSED_COLUMNS = 64 << 20, 8
_GROUP_VALUES = 1 << 20  # in the columns that are decoded together; they should still be in cache when they are written
LEAST_FULL = 0.85  # a block keeps a decoded column's buffer, rather than a copy, if it uses this much of it
_MOST_DIRECT_BYTES = 16 << 30  # so that no count in a damaged footer can make a sum of sizes overflow
_MOST_FETCHED_BYTES = 128 << 20
_NOT_STORED = Fallback(Cause.NOT_STORED, "is a partition key, or is not in the file")


class LeafColumn(NamedTuple):
    """How a file stores an input column. `gpuload_kernels.pages.tables` explains the levels."""

    number: int  # among the file's leaf columns
    arrow_type: pa.DataType  # of a value
    list_size: int | None  # the number of values in a row, if the Arrow schema promises one
    max_level: int
    slot_level: int
    inner_size: int
    inner_level: int
    value_bytes: int  # as it is decoded; a string is decoded as its id
    is_text: bool
    needs_conversion: bool  # after decoding: to ids, to another unit, or from 32 bits to the 8 or 16 of its type


class Verdict(NamedTuple):
    refused: dict[int, Fallback]  # by output number
    group_width: int = 1  # how many columns to decode together; a power of two


class SchemaSupport:
    """What the page decoder can read of the files that have one schema."""

    def __init__(self, spec: DecodeSpec, footer: Footer) -> None:
        self._outputs = spec.layout.outputs_of(NumericOutput)
        python_values = Fallback(Cause.HOST_WORK, "pyarrow makes Python values")
        self._refused = dict.fromkeys(spec.layout.outputs_of(ObjectOutput), python_values)
        self.leaves: dict[InputColumn, LeafColumn] = {}
        stored = {leaf.path: (number, leaf) for number, leaf in enumerate(stored_leaves(footer.schema))}
        for number, output in self._outputs.items():
            for column in output.inputs:
                if (name := column.path[0]) not in footer.leaves:
                    verdict: LeafColumn | Fallback = _NOT_STORED
                elif not spec.view.is_as_stored(name, footer) or column.path not in stored:
                    verdict = Fallback(Cause.HOST_WORK, f"is stored as {footer.types[name]}, and pyarrow converts it")
                else:
                    verdict = _judge_leaf(column, *stored[column.path], footer)
                if isinstance(verdict, Fallback):
                    self._refused.setdefault(number, verdict.led_by(format_column(column.path)))
                else:
                    self.leaves[column] = verdict
        # One entry for each input of an accepted output, so that a wide row group is judged by a few array operations.
        self._inputs = [
            (number, column)
            for number, output in self._outputs.items()
            if number not in self._refused
            for column in output.inputs
        ]
        leaves = [self.leaves[column] for _, column in self._inputs]
        outputs = [self._outputs[number] for number, _ in self._inputs]
        self._leaf_numbers = np.array([leaf.number for leaf in leaves], np.int64)
        self._value_bytes = np.array([leaf.value_bytes for leaf in leaves], float)  # a product must not overflow
        self._levels = np.array(
            [(1 + bool(leaf.slot_level) + bool(leaf.inner_size), 1 + leaf.max_level) for leaf in leaves]
        ).reshape(-1, 2)
        self._least_together = np.array([min(len(output.inputs), _TRANSPOSED_COLUMNS) for output in outputs], np.int64)
        self._are_direct = np.array(list(map(self.is_direct, outputs)), bool)

    def is_direct(self, output: NumericOutput) -> bool:
        """Whether an output's block holds just what its one column decodes to, unless that has nulls."""
        is_copy = len(output.inputs) == 1 and output.groups[0].cast.mode == COPY
        has_mask = isinstance(output, DenseOutput) and output.mask
        return is_copy and not has_mask and not self.leaves[output.inputs[0]].needs_conversion

    def judge(self, footer: Footer, shard: ShardSlice) -> Verdict:
        """Judge one row group, since the codecs, encodings and sizes may differ from one to the next."""
        chunks, refused = footer.chunks[shard.group, self._leaf_numbers], dict(self._refused)
        if not shard.is_whole:
            why = Fallback(Cause.UNSUPPORTED, "the row group is larger than a window, and pyarrow streams it")
            return Verdict(dict.fromkeys(self._outputs, why) | refused)
        if shard.file.store.remote and chunks[:, thrift.STORED_BYTES].sum() > _MOST_FETCHED_BYTES:
            why = Fallback(Cause.UNSUPPORTED, "the row group is too large to fetch at once, and pyarrow streams it")
            return Verdict(dict.fromkeys(self._outputs, why) | refused)

        histograms = chunks[:, [thrift.REPETITION_HISTOGRAM, thrift.DEFINITION_HISTOGRAM]]
        for applies, reason in (
            (~_KNOWN_CODECS[chunks[:, thrift.CODEC].clip(-1, 127)], "is compressed with LZO or Hadoop-framed LZ4"),
            (_has_other_encodings(footer, chunks[:, thrift.ENCODINGS]), "has a delta encoding"),
            (_contradicts_levels(footer, histograms, self._levels), "has statistics that contradict its schema"),
        ):
            self._refuse(refused, applies, reason)
        return self._judge_sizes(refused, chunks[:, thrift.VALUES], shard.shard_rows, footer.rows[shard.group])

    def _judge_sizes(self, refused: dict[int, Fallback], values: Ints, kept_rows: int, rows: int) -> Verdict:
        """Refuse the columns that would take too much scratch space, and choose how many to decode together."""
        scratch_bytes = values * self._value_bytes
        is_too_large = scratch_bytes * self._least_together > _MOST_SCRATCH_BYTES
        # If pyarrow has any output, it cuts the rows into several blocks, and no column can go straight into one.
        fit = np.where(self._are_direct, scratch_bytes <= _MOST_DIRECT_BYTES, ~is_too_large)
        if not refused and kept_rows >= LEAST_FULL * rows and fit.all():
            scratch_bytes[self._are_direct] = 0
        else:
            self._refuse(refused, is_too_large, "is too large to decode a whole row group at a time")
            scratch_bytes[is_too_large] = 0
        width = min(max(16, _GROUP_VALUES // rows), int(_MOST_SCRATCH_BYTES / scratch_bytes.max(initial=1)))
        return Verdict(refused, 1 << width.bit_length() - 1)

    def _refuse(self, refused: dict[int, Fallback], applies: np.ndarray, reason: str) -> None:
        for position in applies.nonzero()[0].tolist():
            number, column = self._inputs[position]
            refused.setdefault(number, Fallback(Cause.UNSUPPORTED, f"{format_column(column.path)} {reason}"))


def _judge_leaf(column: InputColumn, number: int, leaf: StoredLeaf, footer: Footer) -> LeafColumn | Fallback:
    stored, element, conversion = footer.metadata.schema.column(number), leaf.type, column.conversion or Conversion()
    if len(leaf.lists) > 2 or conversion.permutation:
        return Fallback(Cause.HOST_WORK, "has lists three deep or is a permuted tensor")
    if (stored.max_repetition_level, stored.max_definition_level) != (len(leaf.lists), leaf.max_level):
        return Fallback(Cause.UNSUPPORTED, "has levels that its Arrow type does not explain")
    is_nested = len(leaf.lists) == 2
    inner_size = conversion.inner_sides[0] if is_nested else 0
    if is_nested and not inner_size:
        return Fallback(Cause.UNSUPPORTED, "has inner lists of size 0")
    outer_size = leaf.lists[0].size if leaf.lists else None
    is_text = bool(stored.physical_type == "BYTE_ARRAY" and column.coder and not conversion.changes_values)
    value_bytes = 8 if is_text else _VALUE_BYTES.get(stored.physical_type, 0)
    if not is_text and not _holds_arrow_values(stored, element):
        return Fallback(Cause.UNSUPPORTED, f"is {element} stored as {stored.physical_type}")
    return LeafColumn(
        number,
        element,
        list_size=outer_size and outer_size * (inner_size or 1),
        max_level=leaf.max_level,
        slot_level=leaf.lists[-1].level if leaf.lists else 0,
        inner_size=inner_size,
        inner_level=leaf.lists[0].level if is_nested else 0,
        value_bytes=value_bytes,
        is_text=is_text,
        needs_conversion=not is_text
        and bool(column.coder or conversion.changes_values or element.bit_width in (8, 16)),
    )


def _holds_arrow_values(stored: pq.ColumnSchema, element: pa.DataType) -> bool:
    """Whether the stored numbers are Arrow's own, apart from any narrowing."""
    if stored.physical_type not in _VALUE_BYTES or pa.types.is_decimal(element):
        return False
    if pa.types.is_timestamp(element) or pa.types.is_time(element):
        return bool(json.loads(stored.logical_type.to_json()).get("timeUnit") == _UNITS.get(element.unit, ""))
    return bool(element.bit_width == 8 * _VALUE_BYTES[stored.physical_type] or element.bit_width <= 16)


def _has_other_encodings(footer: Footer, fields: Ints) -> np.ndarray:
    """Read each chunk's list of encodings: a byte for the list, then one for each, which holds twice its number."""
    starts, sizes = np.divmod(fields, 1 << thrift.LENGTH_BITS)
    steps = np.minimum(np.arange(1, 9), sizes[:, None] - 1)
    encodings = np.frombuffer(footer.raw, np.uint8).take(starts[:, None] + steps, mode="clip") >> 1
    return np.asarray(~_KNOWN_ENCODINGS[encodings].all(axis=1))


def _contradicts_levels(footer: Footer, histograms: Ints, levels: Ints) -> np.ndarray:
    """A histogram is empty, or has a count for each level. This is often the only sign that a schema is damaged."""
    lengths = np.frombuffer(footer.raw, np.uint8).take(histograms >> thrift.LENGTH_BITS, mode="clip") >> 4
    return np.asarray(((histograms > 0) & (lengths > 0) & (lengths != np.minimum(levels, 15))).any(axis=1))
