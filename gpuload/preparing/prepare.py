"""prepare, the public function that rewrites a data set."""

import json
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from gpuload import checks
from gpuload.columns import roles
from gpuload.columns.specs import Name
from gpuload.dataset.dataset import Dataset, as_dataset
from gpuload.dataset.runner import FileRunner
from gpuload.dataset.transform_trial import MappedTable
from gpuload.errors import DataError, OptionError, OptionTypeError, quoted_list
from gpuload.preparing import target
from gpuload.preparing.call import PrepareCall
from gpuload.preparing.claims import Claim
from gpuload.preparing.folders import WORK, TargetFolder, open_folder
from gpuload.preparing.int96 import exact_view
from gpuload.preparing.ordering import RowOrder
from gpuload.preparing.parquet_files import check_writable
from gpuload.preparing.probe import TransformProbe
from gpuload.preparing.progress import progress_bar
from gpuload.preparing.sizes import SizeLimits
from gpuload.preparing.source import SourceReader, plan_reads
from gpuload.preparing.stages import Stages
from gpuload.preparing.target import StagedFile, TargetState
from gpuload.preparing.tasks import PrepareJob
from gpuload.storage.listing import PathLike, Paths
from gpuload.transform.spec import Transform, check_transform

if TYPE_CHECKING:
    import distributed

    from gpuload.cluster.connection import Cluster

LIMITS = SizeLimits()
_LONGEST_PAUSE_SECONDS = 2


def prepare(
    source: Dataset | Paths,
    path: PathLike,
    *,
    transform: Callable[[Any], Any] | Transform | None = None,
    shuffle: bool = False,
    seed: int = 0,
    sort_by: str | Sequence[Name] | None = None,
    workers: int | None = None,
    client: "distributed.Client | None" = None,
    storage_options: Mapping[str, Any] | None = None,
    filesystem: Any = None,
    progress: bool | None = None,
) -> Dataset:
    """Rewrite a data set as Parquet that loads well, and return the new data set.

    The data may be far larger than memory. After an interruption, the same call goes on from the work that had
    finished, and once the output is complete it returns at once. All the ranks of a job may make the call together.

    Args:
        source: a `Dataset`, or anything that a `Dataset` accepts.
        path: a folder or a URL that is new or empty, and lies outside the source.
        transform: a function or a `Transform`, as for `Dataset.map`, except that it may drop rows or add them.
        shuffle: whether to put all the rows in a uniformly random order, which `seed` determines.
        sort_by: a column of the result, or a list of them, to sort by. The sort is ascending and stable.
        workers: the number of threads or processes. The default is one for each core.
        client: a `distributed.Client` whose workers do the work. They must all reach the source and `path`.
        storage_options, filesystem: how to reach `path`, and `source` too unless that is a `Dataset`.
        progress: whether to show progress bars. By default, they show if the work takes a while.
    """
    order = _check_order(shuffle, seed, sort_by)
    own_transform = None if transform is None else check_transform(transform)
    progress = None if progress is None else checks.check_bool("progress", progress)
    workers = None if workers is None else checks.check_int("workers", workers, 1)
    if workers and client is not None:
        raise OptionError("workers counts local threads or processes, and client names a cluster. Pass only one.")
    cluster = None
    if client is not None:
        from gpuload.cluster.connection import Cluster

        cluster = Cluster(client)
    folder = open_folder(path, storage_options, filesystem)
    access: dict[str, Any] = {"storage_options": storage_options, "filesystem": filesystem, "client": client}
    if type(source).__module__.startswith("gpuload."):
        data = as_dataset(source, "prepare")
    else:
        data = Dataset(source, **access)  # type: ignore[arg-type]
    target.check_outside_source(folder, data._catalog.source)
    state = target.read_state(folder)

    data._upgrade_index()
    call = PrepareCall(data._index, data._transforms, own_transform, order, FileRunner(cluster))
    order.check_sortable(call.table.info.schema)
    check_writable(call.table.info.schema)
    if state.call:
        call.check_same(state.call, folder.path, state.is_complete)
    if not state.is_complete:
        state = _Preparation(call, folder, cluster=cluster, workers=workers, progress=progress).complete()
    elif WORK in folder.names():
        Claim(folder).release()

    assert state.files
    target.check_files(folder, state.files)
    prepared = Dataset(path, **access)
    if others := sorted(set(prepared.files) - {folder.path_of(file["name"]) for file in state.files}):
        raise DataError(f"{quoted_list(others, 3)} was added to the folder after prepare wrote it. Move it away.")
    return prepared


class _Preparation:
    def __init__(
        self,
        call: PrepareCall,
        folder: TargetFolder,
        *,
        cluster: "Cluster | None",
        workers: int | None,
        progress: bool | None,
    ) -> None:
        self._call, self._folder, self._claim = call, folder, Claim(folder)
        self._cluster, self._workers, self._progress = cluster, workers, progress

    def complete(self) -> TargetState:
        """Do what is left of the work, or wait while another process does it."""
        try:
            if not (state := self._wait_for_turn()).is_complete:
                recorded = state.call["source_files"] if state.call else self._call.source_files.record()
                source_files = {"source_files": recorded}
                if not state.call:
                    target.mark_unfinished(self._folder, self._call.record() | source_files)
                if not (files := state.files):
                    staged = self._write_rows()
                    self._claim.check_held()
                    files = target.write_manifest(self._folder, self._call.record() | source_files, staged)
                target.complete(self._folder, files)
                state = target.read_state(self._folder)
            return state
        finally:
            self._claim.release()

    def _wait_for_turn(self) -> TargetState:
        """Wait until this process holds the claim, or the output is complete. Return the folder's state then."""
        pause, checked = 0.05, None
        with progress_bar("waiting for another process to prepare the data", None, self._progress) as bar:
            while True:
                is_ours, state = self._claim.try_to_hold(), target.read_state(self._folder)
                if state.call and state.call != checked:
                    self._call.check_same(checked := state.call, self._folder.path, state.is_complete)
                if is_ours or state.is_complete:
                    return state
                time.sleep(pause := min(1.5 * pause, _LONGEST_PAUSE_SECONDS))
                bar.update(0)

    def _write_rows(self) -> list[StagedFile]:
        from gpuload.preparing.workers import start_workers  # A call that finds its output need not import Dask.

        index, table = self._call.index, self._call.table
        reads = table.chain(table.info.schema.names).reads
        view = exact_view(index, FileRunner(self._cluster), reads)
        if view.schema != index.info.schema:
            table = self._call.bind(replace(index, info=replace(index.info, schema=view.schema)))
        chain, rows = table.chain(table.info.schema.names), index.size.samples
        row_bytes = max(1.0, sum(nbytes for path, nbytes in index.info.bytes.items() if path[0] in reads))
        reader = SourceReader(view, chain, LIMITS.batch_rows(rows, row_bytes, bool(chain)), rows)
        slices = plan_reads(index.shards(), reader, LIMITS.task_rows(rows, row_bytes, bool(chain)))
        probe = None
        if chain and slices and self._workers != 1:
            probe = TransformProbe.of(chain, reader.first_batch(slices[0][0]))
        job = PrepareJob(
            folder=self._folder,
            claim=self._claim.name,
            reader=reader,
            probe=probe,
            schema=_output_schema(table),
            order=self._call.order,
            limits=LIMITS,
        )
        with start_workers(job, self._cluster, self._workers) as execute:
            return Stages(job, execute, self._progress).run(slices)


def _check_order(shuffle: object, seed: object, sort_by: object) -> RowOrder:
    checked_seed = checks.check_int("seed", seed, 0, 2**64 - 1)
    if sort_by is None:
        return RowOrder(seed=checked_seed if checks.check_bool("shuffle", shuffle) else None)
    if checks.check_bool("shuffle", shuffle):
        raise OptionError("shuffle and sort_by each choose the order of the rows. Pass only one.")
    names = [sort_by] if isinstance(sort_by, str) else sort_by
    if isinstance(names, list | tuple) and names:
        paths = tuple((name,) if isinstance(name, str) else name for name in names)
        if all(isinstance(path, tuple) and path and all(isinstance(part, str) for part in path) for path in paths):
            return RowOrder(sort_by=paths)
    raise OptionTypeError(f"sort_by must be a column's name, or a list of them; got {sort_by!r}.")


def _output_schema(table: MappedTable) -> pa.Schema:
    """Give the result the source's metadata, also for each column that has kept its name and type."""
    stored, fields = {field.name: field for field in table.rows.info.schema}, []
    for field in table.info.schema:
        if (original := stored.get(field.name)) and original.metadata and original.type == field.type:
            field = field.with_metadata(original.metadata)
        # pandas' own metadata gives these roles again. A partition key's is stored, so that it hashes as before.
        if roles.role_of(field) in (roles.PANDAS_INDEX, roles.UNSCALED_SECONDS):
            field = roles.without_roles(pa.schema([field])).field(0)
        fields.append(field)
    metadata = table.rows.info.schema.metadata
    retyped = {field.name for field in fields if field.type != stored.get(field.name, field).type}
    return pa.schema(fields, metadata and _without_pandas_types(metadata, retyped))


def _without_pandas_types(metadata: dict[bytes, bytes], names: set[str]) -> dict[bytes, bytes]:
    """pandas would convert these columns back to the types that they had before the transform."""
    with suppress(ValueError, KeyError, TypeError):
        frame = json.loads(metadata[b"pandas"])
        if stale := [column for column in frame["columns"] if column.get("field_name", column["name"]) in names]:
            for column in stale:
                column.update(pandas_type="object", numpy_type="object", metadata=None)
            return metadata | {b"pandas": json.dumps(frame).encode()}
    return metadata
