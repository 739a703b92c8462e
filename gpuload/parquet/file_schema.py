"""The schema of one Parquet file: its columns' Arrow types, and the leaf columns in which they are stored."""

import functools
from collections import Counter
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from gpuload.errors import DataError, quoted_list
from gpuload.parquet.renaming import find_renames, rename_fields
from gpuload.storage.files import File

MOST_NESTING = 64  # levels of Parquet's schema, where a list takes two


class Leaf(NamedTuple):
    """One of Parquet's leaf columns."""

    physical_type: str
    length: int  # of a FIXED_LEN_BYTE_ARRAY
    repeated: bool  # whether it lies in a list or a map


class FileSchema:
    """If the file has a column mapping, all names here are its table's, and `renames` says how the file's differ.

    `child_counts` has the number of children of each element of the footer's schema.
    """

    def __init__(self, file: File, child_counts: list[int], raw_footer: bytes, is_from_spark: bool) -> None:
        path, mapping = file.path, file.column_mapping
        offsets = _leaf_offsets(path, child_counts)
        parsed = parse_with_pyarrow(raw_footer)
        self.schema, parquet_schema = parsed.schema_arrow, parsed.metadata.schema
        self.renames = find_renames(self.schema, mapping.fields, path) if mapping else ()
        if self.renames:
            self.schema = pa.schema(rename_fields(self.schema, self.renames))
        names = self.schema.names
        if (offsets[-1], len(offsets) - 1) != (len(parquet_schema), len(names)):
            raise pa.ArrowInvalid("Its schema does not add up.")
        if duplicates := [name for name, count in Counter(names).items() if count > 1]:
            raise DataError(
                f"{path!r} has several columns named {quoted_list(duplicates)}. Write it with distinct names."
            )
        self.types: dict[str, pa.DataType] = dict(zip(names, self.schema.types, strict=True))
        self.leaf_numbers = {name: range(offsets[i], offsets[i + 1]) for i, name in enumerate(names)}
        self.leaves = [
            Leaf(leaf.physical_type, leaf.length, leaf.max_repetition_level > 0)
            for leaf in map(parquet_schema.column, range(len(parquet_schema)))
        ]
        self.is_repeated = np.array([leaf.repeated for leaf in self.leaves], bool)
        # INT96 can hold nanoseconds, but Spark writes only whole microseconds.
        self.nanosecond_int96 = {
            name
            for name, arrow_type in self.types.items()
            if not is_from_spark
            and pa.types.is_timestamp(arrow_type)
            and self.leaves[self.leaf_numbers[name][0]].physical_type == "INT96"
        }

    @functools.cached_property
    def serialised_types(self) -> bytes:
        return bytes(self.schema.remove_metadata().serialize().to_pybytes())


class UnindexedParquetFile(pq.ParquetFile):  # type: ignore[misc]
    """We ask for columns by number, so pyarrow need not index their names, in Python, for each row group."""

    def _build_nested_paths(self) -> None:
        pass


def parse_with_pyarrow(raw_footer: bytes) -> pq.ParquetFile:
    return UnindexedParquetFile(pa.BufferReader(raw_footer), coerce_int96_timestamp_unit="us")


def _leaf_offsets(path: str, child_counts: list[int]) -> list[int]:
    """Return the number of each column's first leaf, followed by the total.

    This also limits the depth of the schema. It must run before pyarrow's parser, which recurses.
    """
    offsets, leaves, children_left = [], 0, list[int]()  # the last has an item for each open group
    for count in child_counts[1:]:
        if children_left:
            children_left[-1] -= 1
        else:
            offsets.append(leaves)
        leaves += count <= 0
        children_left.append(max(count, 0))
        if len(children_left) > MOST_NESTING:
            raise DataError(f"{path!r} has a column nested over {MOST_NESTING} levels deep. Write it flatter.")
        while children_left and not children_left[-1]:
            children_left.pop()
    return [*offsets, leaves]
