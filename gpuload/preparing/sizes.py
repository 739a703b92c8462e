"""How large tasks, blocks, row groups and files are. Sizes depend only on the data, and never on the workers."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpuload.arrays import Bools, Ints, offsets_from_sizes
from gpuload.columns import arrow_types

MB = 1 << 20

_PLAIN_TASKS, _TRANSFORM_TASKS = 8, 128  # A stage has at least about this many, if the data allows.
_MOST_BATCH_ROWS = 1 << 17
_LEAST_CALL_ROWS, _MOST_CALL_ROWS, _CALL_BYTES = 64, 4096, MB


@dataclass(frozen=True)
class SizeLimits:
    """All are in bytes of decoded rows, except for the count of runs."""

    task: int = 128 * MB  # the rows that a task holds at a time, and those of an output file
    least_task: int = 4 * MB
    row_group: int = 16 * MB  # The loader's default window holds 16 of these.
    least_block: int = 16 << 10
    most_merged_runs: int = 256

    def batch_rows(self, rows: int, row_bytes: float, has_transform: bool) -> int:
        """The rows that are read, and given to a transform, at a time."""
        if not has_transform:
            return max(1, min(_MOST_BATCH_ROWS, int(self.task / 4 / row_bytes)))
        call_rows = min(max(rows // _TRANSFORM_TASKS, _LEAST_CALL_ROWS), _MOST_CALL_ROWS)
        return max(1, min(call_rows, int(_CALL_BYTES / row_bytes)))

    def task_rows(self, rows: int, row_bytes: float, has_transform: bool) -> int:
        """A transform may be slow, and small tasks then keep all the workers busy, and lose little to a kill."""
        wanted = rows / _TRANSFORM_TASKS if has_transform else max(rows / _PLAIN_TASKS, self.least_task / row_bytes)
        return int(np.ceil(min(wanted, self.task / row_bytes)))

    def block(self, segment: int, leaves: int) -> int:
        """Small blocks let a task merge many runs. But each column of a block has a fixed cost."""
        return max(segment // 512, self.least_block * (1 + leaves // 8))

    @property
    def merge_overlap(self) -> int:
        """The most that a task should read beyond its own rows. It reads one such block of each run."""
        return self.task // 4

    def row_group_for(self, leaves: int) -> int:
        """A wide table gets larger row groups, so that its column chunks are still worth a read each."""
        return min(max(self.row_group, self.row_group * leaves // 256), self.task)

    def file(self, total: int, leaves: int) -> int:
        return min(max(total // _PLAIN_TASKS, self.row_group_for(leaves)), self.task)


def count_leaves(schema: pa.Schema) -> int:
    return sum(1 for _ in arrow_types.leaves(schema))


def even_cuts(ends: Any, size: float, preferred: Bools | None = None) -> Ints:
    """Divide items into parts of at most about `size`. Return where each part starts, followed by the count.

    `ends` is the running total of the items' sizes. A cut moves on to the next `preferred` item, if that is near.
    """
    parts = max(1, int(np.ceil(ends[-1] / size)))
    cuts = np.searchsorted(ends, ends[-1] * np.arange(1, parts) / parts, side="left") + 1
    if preferred is not None:
        choices = np.append(np.flatnonzero(preferred), len(ends))
        moved = choices[np.searchsorted(choices, cuts)]
        cuts = np.where(ends[moved - 1] - ends[cuts - 1] <= size, moved, cuts)
    return np.unique(np.concatenate([[0], cuts, [len(ends)]]))


def row_ends(table: pa.Table) -> Any:
    """Return the running total of the rows' sizes. An average would not do, since a sort may gather the large rows."""
    fixed, variable = 1, np.zeros(len(table), np.int64)
    for column in table.columns:
        if width := _fixed_width(column.type):
            fixed += width
        else:
            variable += np.concatenate([_value_sizes(chunk) for chunk in column.chunks])
    return np.cumsum(variable + fixed)


def _fixed_width(arrow_type: pa.DataType) -> int:
    """Return the bytes of each value, or 0 if they vary."""
    arrow_type = arrow_types.unwrap(arrow_type)
    if pa.types.is_fixed_size_list(arrow_type):
        return int(arrow_type.list_size * _fixed_width(arrow_type.value_type))
    try:
        return max(1, int(arrow_type.bit_width) // 8)
    except ValueError:
        return int(pa.types.is_null(arrow_type))


def _value_sizes(array: pa.Array) -> Any:
    array = array.storage if isinstance(array, pa.ExtensionArray) else array
    if width := _fixed_width(array.type):
        return np.full(len(array), width)
    if isinstance(array, pa.StructArray):
        return sum(map(_value_sizes, array.flatten()), np.zeros(len(array), np.int64))
    if not pa.types.is_nested(array.type):
        return 4 + pc.binary_length(array).fill_null(0).to_numpy().astype(np.int64)
    if isinstance(array, pa.FixedSizeListArray):
        offsets = (array.offset + np.arange(len(array) + 1)) * array.type.list_size
    else:
        offsets = array.offsets.to_numpy().astype(np.int64)
    if width := _fixed_width(array.values.type):
        return 4 + width * np.diff(offsets)
    values = array.values[offsets[0] : offsets[-1]]
    return 4 + np.diff(offsets_from_sizes(_value_sizes(values))[offsets - offsets[0]])
