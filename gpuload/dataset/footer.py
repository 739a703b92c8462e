"""One file's footer, reduced to the little that planning needs."""

from collections import Counter
from typing import NamedTuple

import pyarrow as pa

from gpuload.columns import schema as arrow
from gpuload.columns.layout import Path
from gpuload.errors import DataError, listed
from gpuload.storage.files import File, reading

# These turn a window in bytes into samples, so the default order depends on them. A string counts its stored
# bytes as well, which is what it takes when read as a dictionary.
_WIDTHS = {"BOOLEAN": 1, "INT32": 4, "INT64": 8, "INT96": 8, "FLOAT": 4, "DOUBLE": 8, "BYTE_ARRAY": 8}


class Summary(NamedTuple):
    schema: pa.Schema
    rows: list[int]  # by row group
    values: Counter[Path]
    bytes: Counter[Path]  # decoded
    nulls: set[Path]


def summarise(file: File) -> Summary:
    with reading(file):
        opened = file.open()
        footer, schema = opened.metadata, opened.schema_arrow
        groups = [footer.row_group(i) for i in range(footer.num_row_groups)]
        summary = Summary(schema, [group.num_rows for group in groups], Counter(), Counter(), set())
        rows = sum(summary.rows)
        for i, (path, kind) in enumerate(arrow.leaves(schema)):
            leaf = footer.schema.column(i)
            repeated = leaf.max_repetition_level > 0
            values = sum(group.column(i).num_values for group in groups) if repeated else rows
            summary.values[path] += values
            summary.bytes[path] += values * _WIDTHS.get(leaf.physical_type, leaf.length)
            if leaf.physical_type == "BYTE_ARRAY":
                summary.bytes[path] += sum(group.column(i).total_uncompressed_size for group in groups)
            # Not in lists, where an empty one counts as a null.
            elif leaf.max_definition_level and not repeated and not pa.types.is_floating(kind):
                statistics = (group.column(i).statistics for group in groups)
                if any(found is not None and found.null_count for found in statistics):
                    summary.nulls.add(path)
    if twice := [name for name, count in Counter(schema.names).items() if count > 1]:
        raise DataError(f"{file.path!r} has several columns named {listed(twice)}. Write it with distinct names.")
    if min(summary.rows, default=0) < 0:
        raise DataError(f"The footer of {file.path!r} gives a negative row count. Write the file again.")
    return summary
