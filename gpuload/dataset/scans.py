"""Reading a data set's rows outside a loader: all of its shards, or its first rows."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import pyarrow as pa

from gpuload.columns import arrow_types
from gpuload.columns.paths import ColumnPath
from gpuload.columns.table_info import TableInfo
from gpuload.dataset.index import ShardIndex
from gpuload.dataset.reading import ShardReader
from gpuload.dataset.runner import FileRunner
from gpuload.parquet.footer import Footer
from gpuload.parquet.row_group import open_slice
from gpuload.parquet.slices import ShardSlice
from gpuload.parquet.spark_vectors import vector_sizes
from gpuload.storage.files import File, file_error_context
from gpuload.threads import thread_imap
from gpuload.transform.progress import progress_bar

_VECTOR_BATCH_ROWS = 256
_MOST_JOB_SHARDS = 32


def scan_shards(
    index: ShardIndex,
    reader: ShardReader,
    runner: FileRunner,
    name: str,
    function: Callable[[ShardReader, ShardSlice, Footer], Any],
    merge: Callable[[Iterable[Any]], Any] = list,
    *,
    shows_progress: bool = False,
) -> Iterator[Any]:
    """Call `function` on each shard that has rows, on threads or on Dask, and yield one result for each run of them.

    `merge` makes that from the results of the run's shards, where they were read. Progress bars show `name`. Work
    that runs a transform always gets a bar once it has taken a while, and other work does with `shows_progress`.
    """
    if reader.transform:  # it may be slow, so the work is divided finely and shows its progress
        jobs, runner = [(shard.file, [shard]) for shard in index.shards()], replace(runner, slow_unit=" row groups")
    else:
        jobs = [(file, list(shards)) for file, shards in itertools.groupby(index.shards(), lambda shard: shard.file)]
    if shows_progress:  # so that a large file shows progress too, and is shared among Dask's workers
        size = _MOST_JOB_SHARDS
        jobs = [(file, shards[start : start + size]) for file, shards in jobs for start in range(0, len(shards), size)]
    results = runner.scan(name, functools.partial(_scan_file, functools.partial(function, reader), merge), jobs)
    if shows_progress and not reader.transform:
        return _with_progress(results, [sum(shard.shard_rows for shard in shards) for _, shards in jobs], name)
    return results


def _with_progress(results: Iterator[Any], rows: list[int], name: str) -> Iterator[Any]:
    with progress_bar(None, sum(rows), name, " rows", unit_scale=True) as bar:
        for result, count in zip(results, rows, strict=True):
            bar.update(count)
            yield result


def _scan_file(
    function: Callable[[ShardSlice, Footer], Any],
    merge: Callable[[Iterable[Any]], Any],
    threads: int,
    job: tuple[File, list[ShardSlice]],
) -> Any:
    file, shards = job
    footer = Footer(file)
    merged = merge(thread_imap("gpuload-scan", threads, lambda shard: function(shard, footer), shards))
    file.check_unchanged()
    return merged


def scan_column(reader: ShardReader, shard: ShardSlice, footer: Footer, path: ColumnPath) -> Iterator[pa.Array]:
    """Read one column or struct field of a whole shard, a few megabytes at a time."""
    return (arrow_types.column_at(batch[path[0]], path) for batch in reader.read(shard, footer))


def first_rows(index: ShardIndex, names: Sequence[str], rows: int) -> Iterator[tuple[ShardSlice, pa.RecordBatch]]:
    """Yield the data set's rows from the start, up to `rows` at a time, each with its shard. Fetch little ahead."""
    for shard in index.shards():
        with file_error_context(shard.file, shard.group):
            group = open_slice(shard, Footer(shard.file), index.view, names, head_only=True)
            for batch in filter(len, group.batches(names, rows, group.row_mask(shard))):
                yield shard, batch.select(names)


def with_vector_sizes(index: ShardIndex) -> ShardIndex:
    """Add the sizes of Spark ML vectors, which footers do not give."""
    info = index.info
    for path in arrow_types.vector_paths(info.schema):
        info = with_vector_size(info, path, (batch[0] for _, batch in first_rows(index, path[:1], _VECTOR_BATCH_ROWS)))
    return replace(index, info=info)


def with_vector_size(info: TableInfo, path: ColumnPath, arrays: Iterable[pa.Array]) -> TableInfo:
    """Record the size of the first vector at `path` that is not null. `arrays` are parts of its top-level column."""
    first_sizes = (vector_sizes(arrow_types.column_at(array, path).drop_null()[:1]) for array in arrays)
    if (size := next((int(sizes[0]) for sizes in first_sizes if len(sizes)), 0)) <= 0:
        return info
    return replace(
        info,
        values=info.values | {path: size},
        bytes=info.bytes | {path: 8 * size},
        vectors=info.vectors | {path: size},
    )
