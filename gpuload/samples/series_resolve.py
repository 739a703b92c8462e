"""Resolving `columns` for Windows and Groups. Blocks hold plain rows, and each output says how it arranges them."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from gpuload.columns.inputs import NumericColumnFinder
from gpuload.columns.layout import Layout
from gpuload.columns.outputs import DenseOutput, JaggedFeature, ListOutput, NumericOutput, ObjectOutput, Output, Padding
from gpuload.columns.padding import check_padding
from gpuload.columns.paths import ColumnPath, format_column
from gpuload.columns.resolve import columns_as_dict
from gpuload.columns.specs import Column, Jagged, Padded, Ragged, Stack
from gpuload.dataset.index import SampleCounts
from gpuload.errors import DataError, OptionError
from gpuload.samples.kind import OutputRequest
from gpuload.samples.series_outputs import RAGGED, STATIC, RowArrangement, RowAxes, SeriesOutput

_LONGEST_OVER_MEAN = 8  # a guess for a batch; it only sizes chunks
_ROW_TABLE_BYTES = 40  # Lists and Python values are gathered row by row, each with a pick, a span and a count.


class SeriesStyle(NamedTuple):
    """How a kind of sample arranges rows where no spec says otherwise."""

    axes: RowAxes  # FULL or PADDED
    width: int | None  # None pads to each batch's longest sample
    joins_jagged: bool  # whether a Jagged has one list for each sample, rather than one for each row


class SampleLengths(NamedTuple):
    """What is known of the number of rows in a sample."""

    mean: float
    longest_in_batch: float  # an estimate
    longest: int

    @classmethod
    def fixed(cls, length: int) -> "SampleLengths":
        return cls(length, length, length)

    @classmethod
    def of(cls, counts: SampleCounts) -> "SampleLengths":
        by_shard = counts.details["longest"]
        longest, covered = int(by_shard.max()), int(counts.units.sum()) - counts.dropped
        mean = covered / int(counts.samples.sum())
        # The guess is too low if a few samples are far longer, and a shard's longest is too high for a small batch.
        guess, in_shard = min(longest, _LONGEST_OVER_MEAN * mean), float(np.average(by_shard, weights=counts.samples))
        return cls(mean, max(guess, math.sqrt(guess * in_shard)), longest)


class SeriesResolver:
    def __init__(
        self, request: OutputRequest, style: SeriesStyle, static: Sequence[object], lengths: SampleLengths
    ) -> None:
        self._request, self._style, self._lengths = request, style, lengths
        self._finder = NumericColumnFinder(request.info)
        self._static = [path for name in static for path, _ in self._finder.fields.match(name)]
        self._usual = RowArrangement(style.axes, Padding(style.width, 0, False, None))

    def layouts(self) -> tuple[Layout, Layout]:
        """Return the layouts of a block and of a batch."""
        request, arrangers = self._request, dict[str, Padded | Ragged]()
        if request.columns is not None:
            specs = dict(columns_as_dict(request.columns))
            for key, spec in specs.items():
                if isinstance(spec, Padded | Ragged) and (row_spec := self._row_spec(key, spec)):
                    specs[key], arrangers[key] = row_spec, spec
            request = request._replace(columns=specs)  # type: ignore[arg-type]
        blocks = request.row_layout()

        # The features of a Jagged are static together, unless each has its own list for the whole sample.
        per_row = {self._part_of(output) for output in blocks.outputs if not self._has_static_inputs(output)}
        outputs = (
            self._arranged(output, arrangers.get(output.key[0]), is_static=self._part_of(output) not in per_row)
            if output.inputs
            else output
            for output in blocks.outputs
        )
        batches = Layout.of(tuple(outputs), request.info)
        _check_width_groups(batches)
        return blocks, batches

    def _row_spec(self, key: str, spec: Padded | Ragged) -> object:
        """If `spec` arranges a sample's rows, return the spec of one row. Return None if it is about a list column."""
        name: Any = spec.name
        if isinstance(name, Jagged):
            raise OptionError(f"{type(spec).__name__} cannot go around a Jagged. Give {key!r} the Jagged alone.")
        inner = name if isinstance(name, Column | Stack | Ragged | Padded) else None
        if self._style.axes is RowAxes.FULL:
            if inner:
                raise OptionError(
                    f"Every window has {self._style.width} rows, so {key!r} needs no {type(spec).__name__} around its "
                    f"{type(inner).__name__}. That is for Groups, and for Windows with min_length=."
                )
            return None
        if inner:
            for option in "dtype", "fill", "shape", "unit":
                if getattr(spec, option) is not None:
                    raise OptionError(
                        f"The outer {type(spec).__name__} of {key!r} only arranges rows. Give {option}= to the "
                        f"{type(inner).__name__} inside it."
                    )
            return inner
        column = self._finder.find_one(spec, name)
        paths = [member.path for member in column.crossed or [column]]
        if column.width is None or (column.form == "list" and all(map(self._is_static, paths))):
            return None
        return Column(name, dtype=spec.dtype, fill=spec.fill, shape=spec.shape, unit=spec.unit)

    def _arranged(self, output: Output, arranger: Padded | Ragged | None, *, is_static: bool) -> SeriesOutput:
        is_joined, pad_value = isinstance(output, JaggedFeature) and self._style.joins_jagged, 0
        if is_static and arranger:
            raise OptionError(
                f"{format_column(output.key)} is static, so a sample has only one row of it. Leave out the "
                f"{type(arranger).__name__} around it, or take it out of static=."
            )
        if is_static:
            arrangement = STATIC
        elif isinstance(arranger, Padded):
            padding = self._padding(output, arranger)
            arrangement, pad_value = RowArrangement(RowAxes.PADDED, padding._replace(value=0)), padding.value
        elif arranger or is_joined or isinstance(output, ObjectOutput):
            arrangement = RAGGED
        else:
            arrangement = self._usual
        lengths, info = self._lengths, self._request.info
        table_bytes = 0 if isinstance(output, DenseOutput) else _ROW_TABLE_BYTES
        return SeriesOutput(
            output.key,
            output.inputs,
            row_output=output,
            arrangement=arrangement,
            usual_rows=arrangement.rows_for(lengths.longest_in_batch if arrangement.padding else lengths.mean),
            row_bytes=output.block_bytes(info),
            slot_bytes=output.block_bytes(info) if is_joined else output.batch_bytes(info) + table_bytes,
            pad_value=pad_value,
            is_joined=is_joined,
        )

    def _padding(self, output: Output, spec: Padded) -> Padding:
        assert isinstance(output, NumericOutput)
        padding, name = check_padding(output.key, spec, output.dtype), format_column(output.key)
        if padding.width_group is not None:
            raise OptionError(
                f"{name} pads a sample's rows, so it takes no width_group=. Such outputs have the same width if they "
                "have the same max_length and multiple_of."
            )
        if padding.value and not isinstance(output, DenseOutput):
            raise OptionError(f"{name} is padded with empty lists, so its outer Padded takes no value=.")
        if padding.length and not padding.truncate and self._lengths.longest > padding.length:
            raise DataError(
                f"The longest sample has {self._lengths.longest:,} rows, but the Padded of {name} was given "
                f"length={padding.length}. Raise it, or pass truncate='left' to keep the last rows."
            )
        if self._style.width and not padding.limit:
            return padding._replace(length=int(padding.widths(np.array([self._style.width]))[0]))
        return padding

    def _part_of(self, output: Output) -> tuple[object, ...]:
        """Name the part of a batch that an output belongs to. It is static only if all of its columns are."""
        if isinstance(output, JaggedFeature) and self._style.joins_jagged:
            return output.key, output.name
        return (output.key,)

    def _has_static_inputs(self, output: Output) -> bool:
        return all(self._is_static(column.path) for column in output.inputs)

    def _is_static(self, column: ColumnPath) -> bool:
        return any(column[: len(path)] == path for path in self._static)


def _check_width_groups(batches: Layout) -> None:
    """The rows of each arrangement are gathered apart, so only lists of one arrangement can share a width."""
    first_members: dict[str, SeriesOutput] = {}
    for output in batches.outputs_of(SeriesOutput).values():
        padding = output.row_output.padding if isinstance(output.row_output, ListOutput) else None
        if padding and padding.width_group is not None:
            first = first_members.setdefault(padding.width_group, output)
            if first.arrangement != output.arrangement:
                raise OptionError(
                    f"{format_column(first.key)} and {format_column(output.key)} share "
                    f"width_group={padding.width_group!r}, so they must take the same rows of a sample. Make both "
                    "static or neither, or give each a length=."
                )
