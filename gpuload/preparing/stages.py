"""The work itself, which is an external merge sort.

1. *Read* tasks read and transform consecutive rows of the source, sort them, and write them as runs.
2. If there are too many runs for one task to take a little of each, *merge* tasks join them into longer ones.
3. *Write* tasks each take one range of keys from all the runs, and write it as a Parquet file.

Rows that keep their order take the same way, as a single run. Only after the first stage is their size known, and with
it the number of files. Tasks are planned from the data alone and are named by
what they read, so a later call plans the same ones, and skips those that have left a receipt.
"""

import itertools
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from typing import Any

import pyarrow as pa

from gpuload.digests import json_digest
from gpuload.errors import DataError
from gpuload.parquet.slices import ShardSlice
from gpuload.preparing import dictionaries, merging, segments, target
from gpuload.preparing.dictionaries import Categories
from gpuload.preparing.folders import WORK
from gpuload.preparing.progress import progress_bar
from gpuload.preparing.segments import PLAIN_BYTES, ROWS, Run, RunSegment
from gpuload.preparing.sizes import count_leaves
from gpuload.preparing.target import StagedFile
from gpuload.preparing.tasks import MergeTask, PrepareJob, PrepareTask, ReadTask, Receipt, WriteTask
from gpuload.threads import thread_map

Execute = Callable[[Mapping[str, PrepareTask], Callable[[str, bytes], None]], None]

# Change this with the format of segments or receipts, or with the shuffle. Unfinished work is then done anew.
_WORK_VERSION = 1


class Stages:
    """`execute` runs tasks, and passes the name and the receipt of each to a callback."""

    def __init__(self, job: PrepareJob, execute: Execute, shows_progress: bool | None) -> None:
        self._job, self._execute, self._shows_progress = job, execute, shows_progress

    def run(self, reads: Sequence[Sequence[ShardSlice]]) -> list[StagedFile]:
        runs, categories = self._read(reads)
        rows = merging.total(runs, ROWS)
        while len(groups := merging.group_runs(runs, self._job.limits)) > 1:
            runs = self._merge(groups)
        files = self._write(runs, *dictionaries.widen_full_indices(self._job.schema, categories))
        if (written := sum(file.rows for file in files)) != rows:
            raise DataError(f"prepare read {rows:,} rows but wrote {written:,}. This is a bug in gpuload: report it.")
        return files

    def _read(self, reads: Sequence[Sequence[ShardSlice]]) -> tuple[list[Run], Categories]:
        written, categories = list[RunSegment](), Categories()
        for receipt in self._run_stage("read", list(map(ReadTask, reads))):
            written += map(RunSegment.from_json, receipt["segments"])
            texts = receipt["categories"].items()
            values = {name: segments.table_from_text(text)[0].combine_chunks() for name, text in texts}
            categories = dictionaries.merge_categories([categories, values])
        if self._job.order.reorders or not written:
            return [[segment] for segment in written], categories
        return [written], categories

    def _merge(self, groups: Sequence[Sequence[Run]]) -> list[Run]:
        by_group = [merging.key_ranges(group, self._job.order, self._job.limits.task) for group in groups]
        receipts = self._run_stage("merge", [MergeTask(key_range) for ranges in by_group for key_range in ranges])
        merged = (RunSegment.from_json(receipt["segments"][0]) for receipt in receipts)
        # Their receipts stay, so that a later call plans the same merge, and finds it done.
        inputs = [segment.name for group in groups for run in group for segment in run]
        target.remove_work_files(self._job.folder, inputs)
        return [list(itertools.islice(merged, len(ranges))) for ranges in by_group]

    def _write(self, runs: Sequence[Run], schema: pa.Schema, categories: Categories) -> list[StagedFile]:
        size = self._job.limits.file(merging.total(runs, PLAIN_BYTES), count_leaves(schema))
        # With no rows, one empty file still gives the schema.
        ranges = merging.key_ranges(runs, self._job.order, size) if runs else [merging.KeyRange([], None, None, 0)]
        receipts = self._run_stage("write", [WriteTask(key_range, schema, categories) for key_range in ranges])
        return [StagedFile(**receipt) for receipt in receipts]

    def _run_stage(self, stage: str, tasks: Sequence[PrepareTask]) -> Iterator[Receipt]:
        """Run the tasks that have no receipt yet, and return all the receipts in order."""
        settings = [_WORK_VERSION, asdict(self._job.limits), self._job.reader.batch_rows]
        by_name = {f"{stage}-{json_digest([settings, task.describe()])}": task for task in tasks}
        receipts = self._stored_receipts(list(by_name))
        if to_run := {name: task for name, task in by_name.items() if name not in receipts}:
            rows = sum(by_name[name].rows for name in receipts), sum(task.rows for task in tasks)
            with progress_bar(f"prepare, {stage}", rows, self._shows_progress) as bar:

                def on_receipt(name: str, receipt: bytes) -> None:
                    receipts[name] = receipt
                    bar.update(by_name[name].rows)

                self._execute(to_run, on_receipt)
        return (json.loads(receipts.pop(name)) for name in by_name)

    def _stored_receipts(self, names: Sequence[str]) -> dict[str, bytes]:
        folder = self._job.folder
        listed = {f"{WORK}/{name}" for name in folder.names(WORK)}
        finished = [name for name in names if segments.receipt_name(name) in listed]
        stored = thread_map(
            "gpuload-receipts", target.REQUESTS, folder.read, list(map(segments.receipt_name, finished))
        )
        return {name: text for name, text in zip(finished, stored, strict=True) if text and _is_usable(text, listed)}


def _is_usable(text: bytes, listed: set[str]) -> bool:
    """A segment may be gone because it has been merged, but a Parquet file must still be there."""
    with suppress(ValueError):
        receipt: dict[str, Any] = json.loads(text)
        return "segments" in receipt or f"{WORK}/{receipt['name']}" in listed
    return False
