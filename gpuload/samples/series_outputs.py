"""The outputs of Windows and Groups: an output of plain rows, and how a batch arranges the rows of its samples."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple

from gpuload.columns.outputs import Output, Padding
from gpuload.columns.table_info import TableInfo


class RowAxes(Enum):
    """The leading axes that the rows of B samples have in a batch."""

    FIRST = auto()  # [B]: only the first row of each sample
    FULL = auto()  # [B, length], where every sample has that many rows
    PADDED = auto()  # [B, T]
    RAGGED = auto()  # [N]: all the rows, end to end


class RowArrangement(NamedTuple):
    """Outputs that have the same arrangement share the work of laying out their rows."""

    axes: RowAxes
    padding: Padding | None = None  # for FULL and PADDED; its value is 0, since each output has its own

    def rows_for(self, longest: float) -> float:
        """Return the rows that a sample takes in a batch if it has `longest` rows, and no other sample has more."""
        if self.axes is RowAxes.FIRST:
            return 1
        if not self.padding:
            return longest
        return self.padding.length or min(longest, self.padding.limit or longest) + self.padding.multiple_of - 1


STATIC, RAGGED = RowArrangement(RowAxes.FIRST), RowArrangement(RowAxes.RAGGED)


@dataclass(frozen=True)
class SeriesOutput(Output):
    row_output: Output  # what a batch of plain rows would have
    arrangement: RowArrangement
    usual_rows: float  # an estimate of the rows that a sample takes in a batch, with its padding
    row_bytes: float  # in a block
    slot_bytes: float  # that a row, or the padding in its place, takes while a batch is made
    pad_value: int = 0  # its bits, as in `Padding`
    is_joined: bool = False  # for a feature of a Jagged: whether the lists of a sample's rows make one list

    def deliver(self, number: int, deliverer: Any) -> list[Any]:
        return list(deliverer.gather.deliver(number, self, deliverer.tokens))

    def batch_bytes(self, info: TableInfo) -> float:
        return self.usual_rows * self.row_output.batch_bytes(info)

    def bytes_for(self, longest: int) -> float:
        """Estimate what a sample takes while a batch is made, if it has `longest` rows and no other has more."""
        return self.slot_bytes * self.arrangement.rows_for(longest)

    def describe(self) -> str:
        if self.arrangement == STATIC:
            return f"static, {self.row_output.describe()}"
        return self.row_output.describe()
