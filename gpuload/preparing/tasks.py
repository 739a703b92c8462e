"""What the workers run. A task writes its files into the work folder, then its receipt, and returns the receipt."""

import functools
import json
import os
import threading
import time
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from gpuload.arrays import Bools, Ints
from gpuload.errors import WriteError
from gpuload.parquet.conform import cast_exactly
from gpuload.parquet.slices import ShardSlice
from gpuload.preparing import dictionaries, segments
from gpuload.preparing.dictionaries import Categories
from gpuload.preparing.folders import WORK, TargetFolder
from gpuload.preparing.merging import KeyRange
from gpuload.preparing.ordering import RowOrder
from gpuload.preparing.parquet_files import encode_file
from gpuload.preparing.probe import TransformProbe
from gpuload.preparing.segments import RunSegment
from gpuload.preparing.sizes import SizeLimits, count_leaves
from gpuload.preparing.source import SourceReader
from gpuload.transform.pickling import unpickle_on_worker

Receipt = dict[str, Any]


@dataclass(frozen=True)
class PrepareJob:
    """What all the tasks of one call share."""

    folder: TargetFolder
    claim: str
    reader: SourceReader
    probe: TransformProbe | None  # None if there is no transform, or it is sure to run in the calling process
    schema: pa.Schema  # of the output
    order: RowOrder
    limits: SizeLimits

    @functools.cached_property
    def block_schema(self) -> pa.Schema:
        """The schema in which rows travel between the stages."""
        return self.order.extend_schema(dictionaries.plain_schema(self.schema))


@dataclass(frozen=True)
class ReadTask:
    """Read and transform some of the source's rows, and write them as sorted segments."""

    slices: Sequence[ShardSlice]

    @property
    def rows(self) -> int:
        return sum(part.stop - part.start for part in self.slices)

    def describe(self) -> object:
        return [self.slices[0].first, self.rows]

    def run(self, job: PrepareJob, name: str) -> Receipt:
        written, categories = list[RunSegment](), Categories()
        held, held_bytes = list[pa.RecordBatch](), 0
        for batch, row_numbers in job.reader.read(self.slices):
            categories = dictionaries.merge_categories([categories, dictionaries.categories_in(batch, job.schema)])
            columns = [*batch.select(job.schema.names).columns, *job.order.extra_columns(row_numbers)]
            plain = list(map(cast_exactly, columns, job.block_schema.types))
            held.append(pa.RecordBatch.from_arrays(plain, schema=job.block_schema))
            # The source's sizes are estimates. A little slack saves a second, tiny segment.
            if (held_bytes := held_bytes + held[-1].nbytes) > 1.25 * job.limits.task:
                written.append(_write_sorted(job, name, held))
                held_bytes = 0
        if held:
            written.append(_write_sorted(job, name, held))
        texts = {column: segments.table_to_text(pa.table([values], [""])) for column, values in categories.items()}
        return {"segments": [segment.to_json() for segment in written], "categories": texts}


@dataclass(frozen=True)
class MergeTask:
    """Merge one range of several runs into a segment of a longer run."""

    key_range: KeyRange

    @property
    def rows(self) -> int:
        return self.key_range.rows

    def describe(self) -> object:
        return self.key_range.describe()

    def run(self, job: PrepareJob, name: str) -> Receipt:
        rows, _ = _merge(job, self.key_range)
        return {"segments": [segments.write_segment(job.folder, name, rows, job.order, job.limits).to_json()]}


@dataclass(frozen=True)
class WriteTask(MergeTask):
    """Merge one range of all the runs into a Parquet file."""

    schema: pa.Schema  # the job's, except that a dictionary's indices may be wider
    categories: Categories

    def run(self, job: PrepareJob, name: str) -> Receipt:
        rows, key_changes = _merge(job, self.key_range)
        size = job.limits.row_group_for(count_leaves(self.schema))
        contents = encode_file(rows, self.schema, self.categories, row_group_bytes=size, key_changes=key_changes)
        staged = f"{name}-{uuid.uuid4().hex}.staged"
        job.folder.write(f"{WORK}/{staged}", [contents])
        return {"name": staged, "rows": len(rows), "size": len(contents)}


PrepareTask = ReadTask | MergeTask


def run_task(job: PrepareJob, name: str, task: PrepareTask) -> bytes:
    # This also stops the tasks that a cluster still has from a caller that was killed.
    if not job.folder.has(job.claim):
        raise WriteError(
            f"A worker does not see this call's files in {job.folder.path!r}. Every worker must reach the same folder "
            "at that path, so use a shared file system or an object store. If they do, then the folder was deleted, "
            "or another process has taken the work over."
        )
    receipt = json.dumps(task.run(job, name)).encode()
    job.folder.publish(segments.receipt_name(name), receipt)
    return receipt


_last_job: dict[bytes, PrepareJob] = {}  # Unpickling may load a tokeniser or a model, so a worker does it once.


def run_pickled_task(pickled_job: bytes, name: str, task: PrepareTask, *, is_local: bool = False) -> bytes:
    if (job := _last_job.get(pickled_job)) is None:
        forget_job()
        job = unpickle_on_worker(pickled_job)
        if job.probe:
            if is_local:  # Another machine may rightly have other values, such as a device or a path.
                job.probe.check_values(job.reader.transform)
            job.probe.check_results(job.reader.transform)
        _last_job[pickled_job] = job
    return run_task(job, name, task)


def forget_job() -> None:
    _last_job.clear()


def exit_with_parent(parent: int) -> None:
    """Start a thread that ends this worker process if its parent is killed."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=watch, name="gpuload-parent-watch", daemon=True).start()


def _write_sorted(job: PrepareJob, name: str, batches: list[pa.RecordBatch]) -> RunSegment:
    """This empties `batches`, so that each column's memory can go as soon as it has been copied."""
    rows = pa.Table.from_batches(batches)
    batches.clear()
    if job.order.reorders:
        ranked, columns = job.order.argsort(job.order.keys(rows)), rows.columns
        del rows
        rows = _take(columns, job.block_schema, ranked)
    return segments.write_segment(job.folder, name, rows, job.order, job.limits)


def _merge(job: PrepareJob, key_range: KeyRange) -> tuple[pa.Table, Bools | None]:
    """Return a range's rows in order, and which of them start a new first key."""
    rows = segments.read_segments(job.folder, key_range.excerpts, job.block_schema)
    if not job.order.reorders or not len(rows):
        return rows, None
    keys = job.order.keys(rows)
    ranked = job.order.argsort(keys)
    key_changes = job.order.first_key_changes(keys, ranked)
    own = key_range.select(ranked, key_changes)
    return _take(rows.columns, rows.schema, ranked[own]), key_changes[own]


def _take(columns: list[pa.ChunkedArray], schema: pa.Schema, rows: Ints) -> pa.Table:
    """Reorder one column at a time, while it is in the CPU's cache. This empties `columns`."""
    indices, taken = pa.array(rows), []
    while columns:
        taken.append(pc.take(columns.pop(0).combine_chunks(), indices, boundscheck=False))
    return pa.Table.from_arrays(taken, schema=schema)
