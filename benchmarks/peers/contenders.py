"""Each loader's epoch, set up as its documentation advises for speed, with the job's threads and window."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from benchmarks.peers import by_hand
from benchmarks.peers.job import Batch, Job, from_arrow, padded, stacked, stored
from benchmarks.workloads import WINDOW_GROUPS

_LONGEST = 2048  # list in the tokens workload


def _gpuload(job: Job, **options: Any) -> Iterator[Batch]:
    from benchmarks import jobs

    with jobs.loader(job.name, job.files, **options) as loader:
        for batch in loader:
            yield batch | {"input_ids": batch["input_ids"].values} if "input_ids" in batch else batch


def _petastorm(job: Job) -> Iterator[Batch]:
    from petastorm import TransformSpec, make_batch_reader
    from petastorm.pytorch import BatchedDataLoader

    def pad(frame: Any) -> Any:  # it refuses lists of unequal lengths
        return frame.assign(input_ids=[np.pad(own, (0, _LONGEST - len(own))) for own in frame["input_ids"]])

    spec = TransformSpec(pad) if job.name == "tokens" else None
    urls = [f"file://{path}" for path in job.files]
    with make_batch_reader(
        urls, workers_count=job.workers, results_queue_size=job.workers, transform_spec=spec
    ) as rows:
        yield from map(stacked, BatchedDataLoader(rows, job.batch_size, shuffling_queue_capacity=job.window))


def _merlin(job: Job) -> Iterator[Batch]:
    from merlin.dataloader.torch import Loader
    from merlin.io import Dataset

    data = Dataset(job.files, engine="parquet", cpu=True, row_groups_per_part=1)
    with Loader(data, job.batch_size, shuffle=True, parts_per_chunk=WINDOW_GROUPS, device="cpu") as loader:
        for columns, _ in loader:
            for key in [name.removesuffix("__values") for name in columns if name.endswith("__values")]:
                values, offsets = columns.pop(f"{key}__values").numpy(), columns.pop(f"{key}__offsets").numpy()
                columns[key] = padded(values, np.diff(offsets))
            yield stacked(columns)


class _Shards(torch.utils.data.IterableDataset):
    """In Arrow's format, `datasets` shuffles and batches without making a Python object of each row."""

    def __init__(self, rows: Any, job: Job) -> None:
        self._rows, self._job = rows.with_format("arrow"), job

    def __iter__(self) -> Iterator[Batch]:
        job, worker = self._job, torch.utils.data.get_worker_info()
        rows = self._rows.shard(worker.num_workers, worker.id) if worker else self._rows
        return map(from_arrow, rows.shuffle(buffer_size=job.window // job.workers).iter(job.batch_size))


def _in_workers(rows: Any, job: Job) -> Iterable[Batch]:
    return torch.utils.data.DataLoader(_Shards(rows, job), batch_size=None, num_workers=job.workers)


def _datasets_streaming(job: Job) -> Iterable[Batch]:
    import datasets

    return _in_workers(datasets.IterableDataset.from_parquet(job.files, cache_dir=str(job.scratch)).reshard(), job)


def _datasets_cache(job: Job) -> Any:
    import datasets

    return datasets.Dataset.from_parquet(job.files, cache_dir=str(job.scratch))


def _datasets_cached(job: Job) -> Iterable[Batch]:
    return _in_workers(_datasets_cache(job).to_iterable_dataset(num_shards=WINDOW_GROUPS * len(job.files)), job)


def _litdata_rows(path: str) -> Iterator[dict[str, Any]]:
    for batch in stored([path]):
        columns = {key: own.tolist() if own.ndim == 1 else own.numpy() for key, own in batch.items()}
        for values in zip(*columns.values(), strict=True):
            yield dict(zip(columns, values, strict=True))


def _litdata_tokens(path: str) -> Iterator[dict[str, Any]]:
    import pyarrow.parquet as pq

    for ids, tokens, label in zip(*(own.to_numpy() for own in pq.read_table(path).columns), strict=True):
        yield {"id": int(ids), "input_ids": tokens, "label": int(label)}


def _litdata_convert(job: Job) -> None:
    import litdata

    rows = _litdata_tokens if job.name == "tokens" else _litdata_rows
    workers = min(job.workers, len(job.files))
    litdata.optimize(rows, job.files, str(job.scratch), chunk_bytes="64MB", num_workers=workers, start_method="fork")


def _litdata_collate(rows: list[dict[str, Any]]) -> Batch:
    columns = {key: [row[key] for row in rows] for key in rows[0]}
    if lists := columns.get("input_ids"):
        columns["input_ids"] = padded(np.concatenate(lists), np.array(list(map(len, lists))))
    return {key: torch.from_numpy(np.asarray(own)) for key, own in columns.items()}


def _litdata(job: Job) -> Iterable[Batch]:
    import litdata

    # A chunk at a time was the fastest way to decode. With the default, two workers all but stall on these rows.
    rows = litdata.StreamingDataset(str(job.scratch), shuffle=True, drop_last=False, batch_decode="all")
    return litdata.StreamingDataLoader(
        rows, batch_size=job.batch_size, num_workers=job.workers, collate_fn=_litdata_collate
    )


class Contender(NamedTuple):
    environment: str  # as the Makefile makes it
    package: str  # whose version is reported
    modules: tuple[str, ...]  # imported before memory is measured
    epoch: Callable[[Job], Iterable[Batch]]
    convert: Callable[[Job], object] | None = None  # once, and not counted in its speed


OURS = "gpuload"
CONTENDERS = {
    OURS: Contender(".venv-peers", "gpuload", ("benchmarks.jobs",), _gpuload),
    "hand-written": Contender(".venv-peers", "pyarrow", (), by_hand.epoch),
    "Petastorm": Contender(".venv-original", "petastorm", ("petastorm.pytorch",), _petastorm),
    "Merlin": Contender(".venv-merlin", "merlin-dataloader", ("merlin.dataloader.torch",), _merlin),
    "datasets, streaming": Contender(".venv-peers", "datasets", ("datasets",), _datasets_streaming),
    "datasets, converted": Contender(".venv-peers", "datasets", ("datasets",), _datasets_cached, _datasets_cache),
    "LitData, converted": Contender(".venv-peers", "litdata", ("litdata",), _litdata, _litdata_convert),
}
