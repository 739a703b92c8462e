"""Building a ShardIndex from the summaries of its files."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from gpuload.columns import arrow_types, roles
from gpuload.columns.paths import ColumnPath
from gpuload.columns.table_info import TableInfo
from gpuload.dataset.index import UNEVEN, ShardIndex
from gpuload.dataset.summary import FileSummary
from gpuload.dataset.unify import SchemaVariant, check_name_case
from gpuload.parquet.selection import Selection
from gpuload.storage.files import File

_KEY_BYTES = 8  # a guess at the size of a value in a column that no file stores

_Examples = dict[tuple[int, tuple[str, ...]], File]  # the first file for each schema's number and partition keys


class IndexBuilder:
    """Takes the summaries one at a time, since all of them together would be too large."""

    def __init__(self, files: Iterable[File] = (), summaries: Iterable[FileSummary] = ()) -> None:
        self._files: list[File] = []
        self._groups_per_file, self._counts, self._digests = list[int](), list[int](), list[int]()
        self._decoded_rows = 0
        self._values, self._bytes = Counter[ColumnPath](), Counter[ColumnPath]()
        self._nulls: dict[ColumnPath, str] = {}
        self._variants, self._first_empty_variant = list[SchemaVariant](), list[SchemaVariant]()
        self._examples: _Examples = {}
        # Only files with a wholly selected row group count here, and only the keys that are not null.
        self._examples_with_whole_group: _Examples = {}
        # The files' `row_bytes`, each with the number of the file's first shard, by their `variable_leaves`.
        self._row_bytes: dict[tuple[ColumnPath, ...], list[tuple[int, Any]]] = {}
        for file, summary in zip(files, summaries, strict=True):
            self.add(file, summary)

    def add(self, file: File, summary: FileSummary) -> None:
        self._files.append(replace(file, footer_digest=summary.footer_digest, content_digest=summary.content_digest))
        self._row_bytes.setdefault(summary.variable_leaves, []).append((len(self._counts), summary.row_bytes))
        self._groups_per_file.append(len(summary.counts))
        self._counts += summary.counts
        self._digests += summary.digests
        if not summary.decoded_rows:
            self._first_empty_variant = self._first_empty_variant or [SchemaVariant(file, summary.schema, set())]
            return
        variant = self._add_schema(file, summary)
        self._examples.setdefault((variant, tuple(key for key, _ in file.partition)), file)
        if summary.has_whole_group:
            keys_with_values = tuple(key for key, text in file.partition if text is not None)
            self._examples_with_whole_group.setdefault((variant, keys_with_values), file)
        self._values.update(summary.values)
        self._bytes.update(summary.bytes)
        self._nulls = dict.fromkeys(summary.nulls, file.path) | self._nulls
        self._decoded_rows += summary.decoded_rows

    def variants(self) -> list[SchemaVariant]:
        """List the distinct schemas. Writers give empty files odd ones, so those count only if all files are empty."""
        return self._variants or self._first_empty_variant

    def check_name_case(self, table_schema: pa.Schema | None = None) -> None:
        """Refuse names that differ only by case between the files, their partition keys, and a table's schema."""
        fields_by_origin = [
            (repr(file.path), [*self._variants[variant].schema, *(pa.field(key, pa.null()) for key in keys)])
            for (variant, keys), file in self._examples.items()
        ]
        if table_schema is not None:
            fields_by_origin.insert(0, ("the table's schema", list(table_schema)))
        check_name_case(fields_by_origin)

    def build(self, schema: pa.Schema, selection: Selection) -> ShardIndex:
        schema = roles.with_pandas_roles(schema, [variant.schema for variant in self._variants])
        rows, leaves = max(1, sum(self._counts)), dict(arrow_types.leaves(schema))
        info = TableInfo(
            schema=schema,
            values={path: self._values[path] / rows for path in leaves},
            bytes={path: self._bytes[path] / rows if path in self._bytes else _KEY_BYTES for path in leaves},
            nulls=self._missing_columns(leaves) | self._nulls,
        )
        return ShardIndex(
            files=self._files,
            groups_per_file=np.array(self._groups_per_file, np.int64),
            counts=np.array(self._counts, np.int64),
            digests=np.array(self._digests, np.int64),
            selection=selection,
            info=info,
            decoded_bytes=self._bytes.total(),
            decoded_rows=self._decoded_rows,
            relative_row_sizes=self._relative_row_sizes(info),
        )

    def _add_schema(self, file: File, summary: FileSummary) -> int:
        """Return the number of the file's schema among the distinct ones."""
        for number in reversed(range(len(self._variants))):  # a file most likely has the newest schema
            if self._variants[number].schema.equals(summary.schema):
                self._variants[number].weak_types.intersection_update(summary.weak_types.items())
                return number
        self._variants.append(SchemaVariant(file, summary.schema, set(summary.weak_types.items())))
        return len(self._variants) - 1

    def _relative_row_sizes(self, info: TableInfo) -> dict[ColumnPath, Any]:
        sizes = defaultdict[ColumnPath, Any](lambda: np.zeros(len(self._counts)))
        for paths, files in self._row_bytes.items():
            shards = np.concatenate([first_shard + np.arange(len(table)) for first_shard, table in files])
            for path, row_bytes in zip(paths, np.concatenate([table for _, table in files]).T, strict=True):
                sizes[path][shards] += row_bytes
        has_rows = np.array(self._counts) > 0
        ratios = {path: np.where(has_rows, sizes[path], 0) / info.bytes[path] for path in sizes if info.bytes.get(path)}
        return {path: ratio.round(2) for path, ratio in ratios.items() if ratio.max(initial=0) > UNEVEN}

    def _missing_columns(self, leaves: dict[ColumnPath, pa.DataType]) -> dict[ColumnPath, str]:
        """Find the columns that are sure to have nulls because some file lacks them, each with that file's path."""
        missing: dict[ColumnPath, str] = {}
        for (variant, keys), file in self._examples_with_whole_group.items():
            stored = arrow_types.leaves(self._variants[variant].schema)
            present = {path for path, arrow_type in stored if not pa.types.is_null(arrow_type)}
            for path in leaves.keys() - present - {(key,) for key in keys}:
                has_default = file.column_mapping and file.column_mapping.has_default(path)
                if not arrow_types.is_list(leaves[path]) and not has_default:
                    missing.setdefault(path, file.path)
        return missing
