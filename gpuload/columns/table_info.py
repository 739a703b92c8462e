"""What is known about a table's columns before any of them is loaded."""

from dataclasses import dataclass, field

import pyarrow as pa

from gpuload.columns.nesting import stored_leaves
from gpuload.columns.paths import ColumnPath


@dataclass(frozen=True)
class TableInfo:
    schema: pa.Schema
    values: dict[ColumnPath, float]  # the average number of values in a row, which is above 1 for lists
    bytes: dict[ColumnPath, float]  # the average decoded size of a row
    nulls: dict[ColumnPath, str]  # the columns that are sure to have a null, each with a file in which it does
    vectors: dict[ColumnPath, int] = field(default_factory=dict)  # the sizes of Spark ML vectors

    def values_of(self, path: ColumnPath) -> float:
        return self._share(self.values, path)

    def bytes_of(self, path: ColumnPath) -> float:
        return self._share(self.bytes, path)

    def measured_path(self, path: ColumnPath) -> ColumnPath:
        """Sizes are kept for a whole list or map, and not for each of the fields inside it."""
        return next(path[:end] for end in range(len(path), 0, -1) if path[:end] in self.values)

    def _share(self, sizes: dict[ColumnPath, float], path: ColumnPath) -> float:
        if path in sizes:
            return sizes[path]
        whole = self.measured_path(path)
        leaves = [leaf for leaf in stored_leaves([self.schema.field(path[0])]) if leaf.path[: len(whole)] == whole]
        return sizes[whole] * sum(leaf.path[: len(path)] == path for leaf in leaves) / len(leaves)
