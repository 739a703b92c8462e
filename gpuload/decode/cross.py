"""Making the ids of a Crossed from the hashes of its columns, on the device that holds them."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from gpuload.columns.outputs import InputColumn
from gpuload.columns.paths import format_column
from gpuload.decode.blocks import Block, DecodedColumn, slice_at
from gpuload.device.base import Buffer, Device
from gpuload.errors import DataError
from gpuload_kernels import tables as t


def crossed_columns(
    crosses: Iterable[InputColumn],
    columns: Mapping[InputColumn, DecodedColumn],
    blocks: Sequence[Block],
    device: Device,
) -> dict[InputColumn, DecodedColumn]:
    """Make all of `crosses` in one launch. `columns` has their hashes, for the rows of `blocks`."""
    rows, crossed = sum(block.rows for block in blocks), {}
    tasks, inputs, uploads = list[tuple[int, ...]](), list[tuple[int, ...]](), []
    for cross in crosses:
        assert cross.coder
        members, lists = [columns[member] for member in cross.crossed], _common_lists(cross, columns, blocks)
        count, row_of_value = rows if lists.offsets is None else int(lists.offsets[-1]), 0
        if lists.offsets is not None and any(member.offsets is None for member in members):
            uploads.append(device.upload(Buffer.of(np.repeat(np.arange(rows), np.diff(lists.offsets)))))
            row_of_value = uploads[-1].address
        ids = device.empty(8 * count)
        bitmap = device.empty((count + 7) // 8) if count and any(member.validity for member in members) else None
        validity = bitmap.address if bitmap else 0
        tasks.append((len(inputs), len(members), count, cross.coder.seed, cross.coder.buckets, ids.address, validity))
        inputs += [(one.address, one.validity, one.bit, row_of_value if one.offsets is None else 0) for one in members]
        crossed[cross] = DecodedColumn(ids.address, validity, 0, (ids, bitmap), lists.offsets, lists.present)
    task_table, input_table = (device.upload(Buffer.of(np.array(table, np.int64))) for table in (tasks, inputs))
    most_values = max(task[t.CROSS_COUNT] for task in tasks)
    device.kernels.cross(task_table.address, len(tasks), input_table.address, most_values)
    return crossed


def _common_lists(
    cross: InputColumn, columns: Mapping[InputColumn, DecodedColumn], blocks: Sequence[Block]
) -> DecodedColumn:
    """Return the member whose offsets the ids have, after checking that any other lists have them too."""
    first, *others = [member for member in cross.crossed if member.form == "list"] or cross.crossed[:1]
    for other in others:
        ours, theirs = columns[first].offsets, columns[other].offsets
        assert ours is not None
        assert theirs is not None
        if not np.array_equal(ours, theirs):
            row = int((ours != theirs).argmax()) - 1
            raise DataError(
                f"Crossed pairs the values of its lists, but in {slice_at(blocks, row)} column "
                f"{format_column(first.path)} has a list of {ours[row + 1] - ours[row]} where "
                f"{format_column(other.path)} has one of {theirs[row + 1] - theirs[row]}. Cross lists of equal "
                "lengths, or a list with scalars."
            )
    return columns[first]
