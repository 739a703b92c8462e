"""Deciding from a footer which outputs cuDF can decode faithfully, and which types it must then give."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

import pyarrow as pa
import pylibcudf as plc

from gpuload.columns import arrow_types
from gpuload.columns.nesting import stored_leaves
from gpuload.columns.outputs import Conversion, InputColumn, NumericOutput, ObjectOutput
from gpuload.columns.paths import ColumnPath, dotted_name, format_column
from gpuload.decode.base import Cause, DecodePlan, Fallback
from gpuload.decode.cudf.compact_schema import compact_schema
from gpuload.decode.decimals import MOST_DIGITS
from gpuload.decode.spec import DecodeSpec
from gpuload.parquet.file_schema import Leaf
from gpuload.parquet.footer import Footer
from gpuload.parquet.renaming import Renames, stored_names
from gpuload.parquet.slices import ShardSlice
from gpuload.transform.chain import TransformChain
from gpuload_kernels import thrift

_Codec = plc.io.types.CompressionType
# The keys are Parquet's numbers. Its LZ4 is 7; 5 has Hadoop's framing, which cuDF cannot read.
_CODECS = {0: _Codec.NONE, 1: _Codec.SNAPPY, 2: _Codec.GZIP, 4: _Codec.BROTLI, 6: _Codec.ZSTD, 7: _Codec.LZ4}
_UNITS = {"ms": "MILLISECONDS", "us": "MICROSECONDS", "ns": "NANOSECONDS"}
_DECIMAL_BYTES = {"INT32": 4, "INT64": 8}
_TEXT_LEAF = Leaf("BYTE_ARRAY", 0, False)  # stands for a column that a transform makes, and no file holds
_MOST_VALUES = 2**31 - 1  # in a cuDF column


class CudfType(NamedTuple):
    name: str  # of a pylibcudf TypeId
    itemsize: int
    scale: int | None = None  # of a decimal


@dataclass(frozen=True)
class CudfPlan(DecodePlan):
    """Files with equal plans can share a cuDF call, and one check of its results."""

    writer: tuple[object, ...] = ()  # how the file was written: its writer, its kind of store and its codecs
    leaves: tuple[int, ...] = ()  # the file's leaf columns that are read, in its own order
    schema: bytes = b""  # their compact schema
    types: tuple[tuple[InputColumn, CudfType], ...] = ()  # for the inputs of the outputs that are not refused
    list_leaves: tuple[int, ...] = ()  # those of `leaves` that are in lists
    renames: Renames = ()  # from the names in `schema` to those of the files' table


def plan_file(spec: DecodeSpec, footer: Footer, empty_dictionaries: Collection[int] = ()) -> CudfPlan:
    """Plan for the row groups in which cuDF would reject the chunks of the leaves `empty_dictionaries`."""
    columns, transform, file = _FileColumns(spec, footer, empty_dictionaries), spec.transform, footer.file
    python_values = Fallback(Cause.HOST_WORK, "Python values are made on the host")
    refused, types = dict.fromkeys(spec.layout.outputs_of(ObjectOutput), python_values), dict[InputColumn, CudfType]()
    for number, output in spec.layout.outputs_of(NumericOutput).items():
        verdicts = {column: columns.cudf_type(column) for column in output.inputs}
        reasons = [why.led_by(format_column(one.path)) for one, why in verdicts.items() if isinstance(why, Fallback)]
        if reasons:
            refused[number] = reasons[0]
        else:
            types |= {column: verdict for column, verdict in verdicts.items() if isinstance(verdict, CudfType)}
    if transform and refused:  # the function must run only once, so pyarrow takes all of its outputs
        others = (number for number, output in enumerate(spec.layout.outputs) if output.inputs)
        refused, types = dict.fromkeys(others, refused[min(refused)]) | refused, {}

    read = [(name,) for name in transform.reads] if transform and types else [column.path for column in types]
    leaves = tuple(sorted({leaf for path in read for leaf in columns.leaves_to_read(path)}))
    return CudfPlan(
        refused=tuple(sorted(refused.items())),
        writer=(footer.metadata.created_by, file.store.remote, *sorted(columns.codecs)),
        leaves=leaves,
        schema=compact_schema(footer, leaves),
        types=tuple(types.items()),
        list_leaves=tuple(leaf for leaf in leaves if footer.file_schema.is_repeated[leaf]),
        renames=footer.file_schema.renames,
    )


def why_too_large(plan: CudfPlan, footer: Footer, shard_slice: ShardSlice) -> Fallback | None:
    if not shard_slice.is_whole:
        return _unsupported("the row group is larger than a window, and cuDF cannot stream it")
    list_values = footer.chunks[shard_slice.group, list(plan.list_leaves), thrift.VALUES]
    if list_values.max(initial=footer.rows[shard_slice.group]) > _MOST_VALUES:
        return _unsupported("the row group has more values than a cuDF column holds")
    return None


class _FileColumns:
    """Judges the columns of one file. Each reason completes a sentence that starts with the column's name."""

    def __init__(self, spec: DecodeSpec, footer: Footer, empty_dictionaries: Collection[int]) -> None:
        self._spec, self._footer, self._empty_dictionaries = spec, footer, empty_dictionaries
        self.leaves = {leaf.path: (number, leaf) for number, leaf in enumerate(stored_leaves(footer.schema))}
        self._outside_lists = {path for path, _ in arrow_types.leaves(footer.schema)}
        self.codecs: set[int] = set()  # of the columns that have been judged
        self._why_no_frame = self._why_not_transformable(spec.transform) if spec.transform else None

    def cudf_type(self, column: InputColumn) -> CudfType | Fallback:
        if transform := self._spec.transform:
            verdict = self._why_no_frame or _type_in_frame(transform.steps[0].declared[column.path[0]], column)
        elif why := self._why_unreadable(column.path):
            return why
        else:
            number, leaf = self.leaves[column.path]
            if not all(inner.size for inner in leaf.lists[1:]):
                return Fallback(Cause.HOST_WORK, "has nested lists, which the host lays out")
            verdict = _cudf_type(leaf.type, self._footer.file_schema.leaves[number], column)
        if column.conversion and column.conversion.changes_values and isinstance(verdict, CudfType):
            return Fallback(Cause.HOST_WORK, _describe_conversion(column.conversion))
        return verdict

    def leaves_to_read(self, path: ColumnPath) -> list[int]:
        """A map's keys and values are read together, since the schema of either alone would be that of a list."""
        number, leaf = self.leaves[path]
        if not leaf.map_path:
            return [number]
        return [other for other, sibling in self.leaves.values() if sibling.map_path == leaf.map_path]

    def _is_plain_field(self, path: ColumnPath) -> bool:
        """Say whether a field lies in one list or map, which is stored in the standard way and under the same names."""
        (number, leaf), stored = self.leaves[path], self._footer.metadata.schema
        stored_path = stored.column(number).path
        own_names = dotted_name(stored_names(path, self._footer.file_schema.renames))
        added_names = stored_path.count(".") - own_names.count(".")  # "list.element", or "key_value"
        if leaf.map_path:
            is_whole_entry = path[:-1] == leaf.map_path and len(self.leaves_to_read(path)) == 2
            return is_whole_entry and len(leaf.lists) == added_names == 1 and stored_path.endswith(f".{path[-1]}")
        return len(leaf.lists) == 1 and added_names == 2

    def _why_unreadable(self, path: ColumnPath) -> Fallback | None:
        name, footer = path[0], self._footer
        if name not in footer.leaves:
            return Fallback(Cause.NOT_STORED, "is a partition key, or is not in the file")
        if not self._spec.view.is_as_stored(name, footer):
            return Fallback(Cause.HOST_WORK, f"is stored as {footer.types[name]}, and pyarrow converts it")
        if path not in self.leaves:
            return Fallback(Cause.HOST_WORK, "is a Spark ML vector, which is made dense on the host")
        if path not in self._outside_lists and not self._is_plain_field(path):
            return Fallback(
                Cause.HOST_WORK, "is a field in nested lists or in an old form of list, which the host reads"
            )
        numbers = self.leaves_to_read(path)
        self.codecs |= (codecs := set(footer.chunks[:, numbers, thrift.CODEC].ravel().tolist()))
        for codec in codecs:
            if codec not in _CODECS:
                return _unsupported("is compressed with LZO or Hadoop-framed LZ4")
            if not plc.io.parquet.is_supported_read_parquet(_CODECS[codec]):
                return _unsupported(f"is compressed with {_CODECS[codec].name}")
        if any(number in self._empty_dictionaries for number in numbers):
            return _unsupported("has an empty dictionary page in a row group, which cuDF reads only from 26.8 on")
        return None

    def _why_not_transformable(self, transform: TransformChain) -> Fallback | None:
        if self._spec.transforms_on_host:  # in a Mix, another source may have brought cuDF in
            return Fallback(Cause.HOST_WORK, "comes from a data set whose transform runs on the host")
        if len(transform.steps) > 1 or transform.steps[0].passthrough:
            return Fallback(
                Cause.HOST_WORK, "comes from several transforms, or one with passthrough, which the host joins"
            )
        if not transform.reads:
            return Fallback(Cause.NOT_STORED, "comes from a transform that reads no column")
        for name in transform.reads:
            if why := _why_not_in_frame(self._spec.view.types[name]) or self._why_unreadable((name,)):
                return why.led_by(f"comes from a transform of {name!r}, which")
        if transform.steps[0].may_reorder:
            reason = "comes from a transform that joins or sorts, and the host checks the order of its rows"
            return Fallback(Cause.HOST_WORK, reason)
        return None


def _unsupported(reason: str) -> Fallback:
    return Fallback(Cause.UNSUPPORTED, reason)


def _describe_conversion(conversion: Conversion) -> str:
    if conversion.unit:
        return "is stored in another unit of time, and the host converts it; unit= can name the stored one"
    if conversion.checks_digits:
        return "is a decimal of over 15 digits, which the host checks unless it is given a dtype"
    return "is a permuted tensor, which the host lays out"


def _why_not_in_frame(arrow_type: pa.DataType) -> Fallback | None:
    """Say why a column of this type cannot pass through a cuDF DataFrame, if it cannot."""
    is_list = pa.types.is_list(arrow_type) or pa.types.is_large_list(arrow_type)
    element = arrow_type.value_type if is_list else arrow_type
    if (
        pa.types.is_integer(element)
        or arrow_types.is_text(element)
        or element in (pa.bool_(), pa.float32(), pa.float64())
    ):
        return None
    return _unsupported(f"is {arrow_type}, and only numbers, strings and lists of them stay on the GPU")


def _type_in_frame(declared: pa.DataType, column: InputColumn) -> CudfType | Fallback:
    """Say how a DataFrame holds a column that a transform is declared to return."""
    element = declared.value_type if arrow_types.is_list(declared) else declared
    in_frame = pa.list_(element) if arrow_types.is_list(declared) else declared
    return _why_not_in_frame(in_frame) or _cudf_type(element, _TEXT_LEAF, column)


def _cudf_type(element: pa.DataType, leaf: Leaf, column: InputColumn) -> CudfType | Fallback:
    """Say how cuDF gives values of this type, or else why it cannot."""
    if column.coder:
        if pa.types.is_integer(element):
            return CudfType(str(element).upper(), element.byte_width)
        return (
            CudfType("STRING", 0) if leaf.physical_type == "BYTE_ARRAY" else _unsupported("has bytes of a fixed size")
        )
    if leaf.physical_type == "INT96":
        return _unsupported("is INT96, which cuDF gives in nanoseconds that wrap")
    if pa.types.is_decimal(element):
        if column.dtype != "float64":
            return Fallback(Cause.HOST_WORK, "is a decimal bound for an integer")
        size = _DECIMAL_BYTES.get(leaf.physical_type, leaf.length)
        if not 0 < size <= 16 or not 0 <= element.scale <= MOST_DIGITS:
            return _unsupported(f"is {element} stored as {leaf.physical_type}, which cuDF gives as a string")
        size = max(4, 1 << (size - 1).bit_length())
        return CudfType(f"DECIMAL{8 * size}", size, element.scale)
    if pa.types.is_timestamp(element) and element.unit in _UNITS:
        return CudfType(f"TIMESTAMP_{_UNITS[element.unit]}", 8)
    if pa.types.is_time64(element):
        return CudfType(f"DURATION_{_UNITS[element.unit]}", 8)
    if pa.types.is_date32(element):
        return CudfType("TIMESTAMP_DAYS", 4)
    if pa.types.is_boolean(element):
        return CudfType("BOOL8", 1)
    # Parquet has no durations: they are INT64, as long as cuDF is not told of the Arrow schema.
    if pa.types.is_integer(element) or pa.types.is_duration(element) or element in (pa.float32(), pa.float64()):
        return CudfType(column.dtype.upper(), element.byte_width)
    return _unsupported(f"is {element}, which cuDF gives as another type")
