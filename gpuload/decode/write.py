"""Writing decoded columns into blocks, on the device that holds them. `stats()` calls this stage "pack"."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from gpuload.arrays import offsets_from_sizes, unpack_bitmap
from gpuload.columns.outputs import CastGroup, DenseOutput, InputColumn, ListOutput, NumericOutput
from gpuload.columns.paths import format_column
from gpuload.columns.resolve import does_not_fit_error, unfilled_null_error
from gpuload.decode.blocks import Block, BlockPart, DecodedColumn, slice_at
from gpuload.decode.cross import crossed_columns
from gpuload.device.base import Buffer, Device
from gpuload.errors import DataError
from gpuload.parquet.slices import ShardSlice
from gpuload_kernels import tables as t

_TableRow = tuple[int, ...]  # `gpuload_kernels.tables` explains the fields


def write_blocks(
    blocks: Sequence[Block],
    outputs: Mapping[int, NumericOutput],
    columns: Mapping[InputColumn, DecodedColumn],
    device: Device,
) -> None:
    """Cast, fill and transpose `columns` into `blocks`, whose rows lie end to end in those columns.

    This takes one launch for each kind of cast, however many blocks and outputs there are. Even a column that needs
    no cast is copied, since the decoder's buffer would keep every row group of its call alive, past any budget.
    """
    members = (column for output in outputs.values() for group in output.groups for column in group.inputs)
    if crosses := dict.fromkeys(column for column in members if column.crossed):
        columns = {**columns, **crossed_columns(crosses, columns, blocks, device)}
    writer = _BlockWriter(blocks, columns, device)
    for number, output in outputs.items():
        output.write(number, writer)
    writer.launch()


@dataclass
class _Launch:
    transposes: bool
    cast: t.Cast
    tasks: list[_TableRow] = field(default_factory=list)
    origins: list[tuple[NumericOutput, CastGroup, ShardSlice]] = field(default_factory=list)  # to name a failed task
    most_columns: int = 0
    most_values: int = 0


class _BlockWriter:
    """Collects the tasks of all outputs, and then launches them together."""

    def __init__(self, blocks: Sequence[Block], columns: Mapping[InputColumn, DecodedColumn], device: Device) -> None:
        self._blocks, self._columns, self._device = blocks, columns, device
        self._first_rows = list(itertools.accumulate((block.rows for block in blocks), initial=0))
        self._column_table: list[_TableRow] = []
        self._uploads: list[Buffer] = []  # the tables point into these
        self._launches: dict[tuple[bool, int], _Launch] = {}
        self._may_fail = False

    def write_dense(self, number: int, output: DenseOutput) -> None:
        for group in output.groups:
            members = [self._columns[column] for column in group.inputs]
            are_lists = group.inputs[0].form == "list"
            starts = list(map(self._list_starts, group.inputs, group.widths)) if are_lists else [0] * len(members)
            if not (output.mask or starts[0]) and (values := self._spare_values(output, members[0])):
                self._blocks[0].parts[number] = BlockPart(values)
                return
            first_column, launch = self._add_columns(group, members, starts, not are_lists and output.width > 1)
            for block, first_row in zip(self._blocks, self._first_rows, strict=False):
                if number not in block.parts:  # a Stack's other groups may have been written already
                    count = block.rows * output.width
                    mask = self._device.empty(count) if output.mask else None
                    block.parts[number] = BlockPart(self._device.empty(count * output.itemsize), mask)
                values, mask, _ = block.parts[number]
                targets = values.address, mask.address if mask else 0
                launch.tasks.append((first_column, len(members), first_row, block.rows, *targets, output.width, 0))
                launch.origins.append((output, group, block.shard_slice))
                launch.most_values = max(launch.most_values, block.rows * max(group.widths))

    def write_lists(self, number: int, output: ListOutput) -> None:
        column, starts = self._columns[output.column], 0
        if column.offsets is None:
            column, starts = self._scalars_as_lists(column)
        assert column.offsets is not None
        width = output.item_width  # a decoder's offsets count values, and a block's count items
        item_offsets = column.offsets if width == 1 else column.offsets // width
        if longest := output.longest_allowed:
            lengths = np.diff(item_offsets)
            if lengths[row := int(lengths.argmax())] > longest:
                raise DataError(
                    f"Column {format_column(output.column.path)} has a list of {lengths[row]} values in "
                    f"{slice_at(self._blocks, row)}, but Padded was given length={longest}. Raise it, or pass "
                    "truncate=True."
                )
        if not starts and (values := self._spare_values(output, column)):
            self._blocks[0].parts[number] = BlockPart(values, None, Buffer.of(item_offsets))
            return
        first_column, launch = self._add_columns(output.groups[0], [column], [starts], transposes=False)
        for block, first_row in zip(self._blocks, self._first_rows, strict=False):
            offsets = item_offsets[first_row : first_row + block.rows + 1]
            first_value, count = int(offsets[0]) * width, int(offsets[-1] - offsets[0]) * width
            values = self._device.empty(count * output.itemsize)
            block.parts[number] = BlockPart(values, None, Buffer.of(offsets - offsets[0]))
            launch.tasks.append((first_column, 1, first_value, count, values.address, 0, 1, 0))
            launch.origins.append((output, output.groups[0], block.shard_slice))
            launch.most_values = max(launch.most_values, count)

    def launch(self) -> None:
        """Launch everything. This waits for a GPU only if some value may be impossible to deliver."""
        device, launches = self._device, self._launches.values()
        if not launches:
            return
        tasks = [task for launch in launches for task in launch.tasks]
        table = device.upload(Buffer.of(np.fromiter(itertools.chain(*tasks, *self._column_table), np.int64)))
        next_task, task_bytes = table.address, 8 * t.TASK_FIELDS * len(tasks)
        for launch in launches:
            kernel = device.kernels.pack_scalars if launch.transposes else device.kernels.pack_vectors
            count = len(launch.tasks)
            kernel(next_task, count, table.address + task_bytes, launch.most_columns, launch.most_values, launch.cast)
            next_task += 8 * t.TASK_FIELDS * count
        if self._may_fail:
            (finished,) = device.download([Buffer(table.address, task_bytes, table)])
            if (problems := finished.view(np.int64)[t.PROBLEM :: t.TASK_FIELDS]).any():
                raise self._error_for(task := int(np.flatnonzero(problems)[0]), int(problems[task]))

    def _spare_values(self, output: NumericOutput, column: DecodedColumn) -> Buffer | None:
        """Return the column's own buffer if that is already what the block must hold."""
        is_copy = len(output.inputs) == 1 and output.groups[0].cast.mode == t.COPY and not column.validity
        return column.spare if is_copy and len(self._blocks) == 1 else None

    def _error_for(self, task: int, code: int) -> DataError:
        output, group, shard_slice = [origin for launch in self._launches.values() for origin in launch.origins][task]
        problem, member = divmod(code, 1 << t.PROBLEM_BITS)
        column = group.inputs[member]
        if problem == t.UNFILLED_NULL:
            path = next((hashes for hashes in column.crossed if self._columns[hashes].validity), column).path
            return unfilled_null_error(path, output.dtype, str(shard_slice), bool(column.coder))
        return does_not_fit_error(column.path, output.dtype, str(shard_slice))

    def _add_columns(
        self, group: CastGroup, members: list[DecodedColumn], starts: list[int], transposes: bool
    ) -> tuple[int, _Launch]:
        """Add a group to the table of columns. Return its first row there, and the launch that will write it."""
        first_column, cast = len(self._column_table), group.cast
        fills: Sequence[int] = [0] * len(members)
        if group.fills:
            address, size = self._upload(np.array(group.fills)), cast.fill.itemsize
            fills = range(address, address + size * len(members), size)
        self._column_table += [
            (member.address, member.validity, member.bit, *rest)
            for member, *rest in zip(members, starts, group.widths, group.positions, fills, strict=True)
        ]
        may_meet_null = not cast.has_fill and (any(starts) or any(member.validity for member in members))
        self._may_fail |= may_meet_null or cast.mode not in (t.COPY, t.PLAIN, t.TO_BOOL)
        key = transposes, id(cast)
        launch = self._launches.get(key) or self._launches.setdefault(key, _Launch(transposes, cast))
        launch.most_columns = max(launch.most_columns, len(members))
        return first_column, launch

    def _scalars_as_lists(self, scalars: DecodedColumn) -> tuple[DecodedColumn, int]:
        """Make each value a list of one, and each null an empty list.

        With nulls, also return the address of a table of the rows that have values. Otherwise that is 0.
        """
        rows = self._first_rows[-1]
        if not scalars.validity:
            return scalars._replace(offsets=np.arange(rows + 1)), 0
        (bitmap,) = self._device.download([Buffer(scalars.validity, (scalars.bit + rows + 7) // 8, scalars.owner)])
        valid = unpack_bitmap(bitmap.view(np.uint8), scalars.bit, rows)
        lists = scalars._replace(offsets=offsets_from_sizes(valid.astype(np.int64)), validity=0)
        return lists, self._upload(np.flatnonzero(valid))

    def _list_starts(self, column: InputColumn, width: int) -> int:
        """Check that each list has `width` values.

        If some lists are null, return the address of a table of where the others start. Otherwise return 0.
        """
        lists = self._columns[column]
        assert lists.offsets is not None
        lengths = np.diff(lists.offsets)
        is_wrong = lengths != width
        if not is_wrong.any():
            return 0
        if lists.present is not None:
            is_wrong &= lists.present
        if is_wrong[row := int(is_wrong.argmax())]:
            raise DataError(
                f"Column {format_column(column.path)} has a list of {lengths[row]} values in "
                f"{slice_at(self._blocks, row)}, where its shape needs {width}. Use Ragged or Padded for lists of "
                "different lengths."
            )
        return self._upload(np.where(lengths == width, lists.offsets[:-1], -1))

    def _upload(self, table: np.ndarray) -> int:
        self._uploads.append(self._device.upload(Buffer.of(table)))
        return self._uploads[-1].address
