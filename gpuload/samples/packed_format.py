"""What a packed sequence holds, whichever way its documents were chosen: its outputs, and the blocks behind them."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import numpy as np
import pyarrow as pa

from gpuload.columns.casts import INTEGERS, storage_dtype, to_storage
from gpuload.columns.layout import Layout
from gpuload.columns.outputs import InputColumn, Output
from gpuload.columns.paths import ColumnPath
from gpuload.columns.resolve import Columns, columns_as_dict, resolve
from gpuload.columns.specs import Index, Ragged, Seed
from gpuload.columns.table_info import TableInfo
from gpuload.decode.load import Load
from gpuload.errors import ColumnError, DataError, OptionError, OptionTypeError, quoted_list
from gpuload.samples.kind import OutputRequest
from gpuload.samples.list_lengths import check_aligned, checking_lengths
from gpuload.samples.packed_columns import PackedColumn, stored_dtypes

# The outputs that `transformers_inputs` needs, by the option of Packed that makes each.
BOUNDARY_NAMES = {"positions": "position_ids", "segments": "segments", "cu_seqlens": "cu_seqlens"}


@dataclass(frozen=True)
class SequenceOutput(Output):
    """An output of a Packed. It is gathered from blocks that hold each column's documents as lists."""

    content: Literal["tokens", "positions", "segments", "cu_seqlens"]
    dtype: str
    length: int
    column: int = 0  # the number of its lists in the blocks
    block_dtype: str = ""  # of those lists

    def deliver(self, number: int, deliverer: Any) -> list[Any]:
        return list(deliverer.gather.deliver(self, deliverer))

    def batch_bytes(self, info: TableInfo) -> float:
        return 8 if self.content == "cu_seqlens" else 8 + self.length * storage_dtype(self.dtype).itemsize

    def describe(self) -> str:
        return f"{self.dtype} {self.content}"


@dataclass(frozen=True)
class SequenceFormat:
    length: int
    columns: tuple[PackedColumn, ...]  # the tokens come first
    outputs: tuple[SequenceOutput, ...]  # those of the columns come first
    keeps_end: bool  # of a document that is truncated

    @classmethod
    def of(cls, length: int, columns: tuple[PackedColumn, ...], keeps_end: bool) -> Self:
        outputs = (
            SequenceOutput((column.name,), (InputColumn(column.path, "list"),), "tokens", column.dtype, length, number)
            for number, column in enumerate(columns)
        )
        return cls(length, columns, tuple(outputs), keeps_end)

    def with_outputs(self, **names: object) -> Self:
        """Add the optional outputs that have a name. The keywords are the options of Packed."""
        outputs = list(self.outputs)
        option: Any
        for option, name in names.items():
            if not isinstance(name, str | None):
                raise OptionTypeError(f"{option} names an output, as in {option}={option!r}; got {name!r}.")
            if name is None or ((name,), option) in [(output.key, output.content) for output in outputs]:
                continue
            if (name,) in [output.key for output in outputs]:
                raise OptionError(f"{option}={name!r} is the name of another output. Choose a new one.")
            outputs.append(SequenceOutput((name,), (), option, "int64", self.length))
        return replace(self, outputs=tuple(outputs))

    @property
    def paths(self) -> tuple[ColumnPath, ...]:
        return tuple(column.path for column in self.columns)

    @property
    def added_tokens(self) -> int:
        return (self.columns[0].bos is not None) + (self.columns[0].eos is not None)

    def layouts(self, request: OutputRequest, formats: Sequence[Self]) -> tuple[Layout, Layout]:
        """`formats` are those of the request's sources."""
        _check_same_columns(formats)
        own = (self.with_outputs(**BOUNDARY_NAMES) if request.is_for_transformers else self).outputs
        source_outputs = request.source_outputs([output.key[0] for output in own])
        stored_dtypes(request.info.schema, self.paths)  # a transform may have changed them
        # Blocks hold int64 tokens as int32 where that is safe, which leaves half the memory to fill.
        dtypes = [
            "int32" if _fits_int32(number, request, formats) else column.dtype
            for number, column in enumerate(self.columns)
        ]
        specs = {one.name: Ragged(one.path, dtype=dtype) for one, dtype in zip(self.columns, dtypes, strict=True)}
        outputs = [*(replace(output, block_dtype=dtypes[output.column]) for output in own), *source_outputs]
        no_columns = TableInfo(pa.schema([]), {}, {}, {})
        batches = resolve(self._check_renames(request.columns, outputs), no_columns, None, outputs)
        return resolve(specs, request.info, request.fill), batches

    def checking_alignment(self, load: Load) -> Load:
        """Counting may have seen only the columns' totals, so each load checks its rows."""
        if len(self.columns) == 1:
            return load
        return checking_lengths(load, range(len(self.columns)), functools.partial(check_aligned, self.paths))

    def _check_renames(self, columns: Columns | None, outputs: Sequence[Output]) -> Any:
        """A Packed gives only its own outputs, so `columns` can do no more than rename them."""
        if columns is None:
            return None
        names = [output.key[0] for output in outputs]
        specs = {
            key: ".".join(spec) if isinstance(spec, tuple) and spec in self.paths else spec
            for key, spec in columns_as_dict(columns).items()
        }
        for spec in specs.values():
            if not (isinstance(spec, Index | Seed) or (isinstance(spec, str) and spec in names)):
                raise ColumnError(
                    f"A Packed gives {quoted_list(names)}, Index() and Seed(), and columns can only rename those; got "
                    f"{spec!r}. Its sequences join many rows, so the only columns that can go with them have a value "
                    "for each token. Give Packed a list of those."
                )
        return specs


def _check_same_columns(formats: Sequence[SequenceFormat]) -> None:
    """One gather serves all the sources of a Mix, and it finds a column in a block by its number."""
    for format in formats:
        if format.paths != formats[0].paths:
            ours, theirs = ([column.name for column in one.columns] for one in (formats[0], format))
            raise DataError(
                f"The sources of a Mix must pack the same columns in the same order, but one has {ours} and another "
                f"{theirs}. Give each Packed the same list. Dataset.map can rename or add a column."
            )


def _fits_int32(number: int, request: OutputRequest, formats: Sequence[SequenceFormat]) -> bool:
    """Whether every source delivers this column as int64, though all its values would fit int32."""
    if request.is_transformed:
        return False
    for index, format in zip(request.sources, formats, strict=True):
        column, stored = format.columns[number], stored_dtypes(index.rows.info.schema, format.paths)[number]
        extras = [value for value in (column.bos, column.eos, column.pad, request.fill) if value is not None]
        is_narrow = stored in INTEGERS and np.can_cast(stored, np.int32)
        if column.dtype != "int64" or not is_narrow or any(to_storage(value, "int32") is None for value in extras):
            return False
    return True
