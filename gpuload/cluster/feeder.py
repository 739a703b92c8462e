"""Feeding from Dask, on a worker's side: running loads, and keeping their decoders while some loader wants them."""

import socket
import threading
import time
from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

import distributed

from gpuload.decode.base import DecodeResources
from gpuload.decode.blocks import download_blocks
from gpuload.decode.choose import can_use_cudf
from gpuload.decode.context import LoadContext, LoadReport
from gpuload.decode.load import LoadedSlice, SampleSlice, make_load
from gpuload.device.choose import find_device, open_device
from gpuload.threads import ThreadPool
from gpuload.transform.pickling import unpickle_on_worker

_IDLE_SECONDS = 60.0  # a loader that is killed never says goodbye, and one that was only slow sends its recipe again
_POOL_BYTES = 128 << 20
_OPEN_SHARDS = 8
_CUDF_CALLS = 2


class Requester(NamedTuple):
    """Which loader a task is for."""

    loader: str
    recipe_digest: bytes
    host: str


@dataclass(frozen=True)
class LoadResult:
    slices: list[LoadedSlice]
    report: LoadReport

    def __sizeof__(self) -> int:  # for Dask's accounts
        return sum(loaded.memory_held() for loaded in self.slices)


class _WorkerLoad:
    """The load for one recipe. Ranks that have the same recipe share it."""

    def __init__(self, recipe: bytes, beside_rank: bool) -> None:
        recipes, decoder = unpickle_on_worker(recipe)
        specs = [source.spec for source in recipes]
        needs_gpu = any(spec.transforms_on_gpu for spec in specs)
        # The GPUs of the rank's own machine are for training, unless the user insists.
        wants_cudf = decoder == "cudf" or (
            decoder == "auto" and not beside_rank and not all(one.transform for one in specs)
        )
        gpu = find_device("cuda" if decoder == "cudf" else "auto") if wants_cudf or needs_gpu else None
        cudf_calls = _CUDF_CALLS if max(can_use_cudf(spec, decoder, gpu) for spec in specs) else 0
        self._gpu = gpu if cudf_calls or needs_gpu else None
        self._device, cores = open_device(self._gpu, _POOL_BYTES), distributed.get_worker().state.nthreads
        resources = DecodeResources(self._device, cores=cores, open_shards=_OPEN_SHARDS, cudf_calls=cudf_calls)
        self._load = make_load(recipes, resources, decoder, self._gpu)
        self.loaders: dict[str, float] = {}  # when each last asked

    def run(self, slices: list[SampleSlice]) -> LoadResult:
        if self._gpu is None:
            return self._load_to_host(slices)
        with ThreadPool("gpuload-load", 1, self._device.attach) as thread:  # other tasks must not get our stream
            return thread.submit(lambda: self._load_to_host(slices)).result()

    def _load_to_host(self, slices: list[SampleSlice]) -> LoadResult:
        context = LoadContext(self._device)
        loaded = [one._replace(blocks=download_blocks(one.blocks, self._device)) for one in self._load(slices, context)]
        return LoadResult(loaded, context.report)


_lock = threading.Lock()
_making = threading.Lock()  # a lock of its own, since `forget` runs on the worker's event loop and must not wait
_jobs: dict[tuple[bytes, bool], _WorkerLoad] = {}
_closed: deque[str] = deque(maxlen=4096)  # loaders whose last tasks may still arrive
_sweeper: threading.Thread | None = None


def load(requester: Requester, recipe: bytes | None, slices: list[SampleSlice]) -> LoadResult | None:
    """Run one load. Return None to ask for the recipe, if this worker does not have it."""
    global _sweeper
    beside_rank = requester.host == socket.gethostname()
    key = requester.recipe_digest, beside_rank
    with _making:
        job = _jobs.get(key) or (
            _WorkerLoad(recipe, beside_rank) if recipe and requester.loader not in _closed else None
        )
        with _lock:
            if not job or requester.loader in _closed:
                return None
            _jobs[key], job.loaders[requester.loader] = job, time.monotonic()
            if not _sweeper:
                _sweeper = threading.Thread(target=_sweep, name="gpuload-sweep", daemon=True)
                _sweeper.start()
    return job.run(slices)


def forget(loader: str) -> None:
    with _lock:
        _closed.append(loader)
        _drop_unwanted()


def _drop_unwanted() -> None:
    for key, job in list(_jobs.items()):
        recent = time.monotonic() - _IDLE_SECONDS
        job.loaders = {
            loader: asked for loader, asked in job.loaders.items() if asked > recent and loader not in _closed
        }
        if not job.loaders:
            del _jobs[key]


def _sweep() -> None:
    global _sweeper
    while True:
        time.sleep(1)
        with _lock:
            _drop_unwanted()
            if not _jobs:
                _sweeper = None
                return
