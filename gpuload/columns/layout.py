"""Layout: the outputs of a batch or a block, in order, with estimates of their size."""

from dataclasses import dataclass
from typing import TypeVar

from gpuload.columns.outputs import NumericOutput, Output
from gpuload.columns.paths import ColumnPath
from gpuload.columns.table_info import TableInfo

T = TypeVar("T", bound=Output)


@dataclass(frozen=True)
class Layout:
    """An output is known everywhere by its *number*: its position in `outputs`. The sizes are for one sample."""

    outputs: tuple[Output, ...]
    block_bytes: float
    batch_bytes: float
    decoded_bytes: float  # of the numeric columns, as a decoder gives them

    @classmethod
    def of(cls, outputs: tuple[Output, ...], info: TableInfo) -> "Layout":
        numeric = (output for output in outputs if isinstance(output, NumericOutput))
        decoded_columns = {column.path for output in numeric for column in output.inputs}
        return cls(
            outputs,
            block_bytes=max(1.0, sum(output.block_bytes(info) for output in outputs)),
            batch_bytes=max(1.0, sum(output.batch_bytes(info) for output in outputs)),
            decoded_bytes=max(1.0, sum(info.bytes_of(path) for path in decoded_columns)),
        )

    def outputs_of(self, output_type: type[T]) -> dict[int, T]:
        """Select the outputs of one type, by number."""
        return {number: output for number, output in enumerate(self.outputs) if isinstance(output, output_type)}

    def columns(self) -> dict[str, list[str | ColumnPath]]:
        """For each key of a batch, list the columns that it is made from, in order."""
        names: dict[str, list[str | ColumnPath]] = {}
        for output in self.outputs:
            paths = (column.path for column in output.inputs)
            names.setdefault(output.key[0], []).extend(path[0] if len(path) == 1 else path for path in paths)
        return names
