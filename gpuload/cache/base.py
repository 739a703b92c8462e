"""What the two caches have in common, and the load that asks a cache before it decodes.

A cache fills once. On a repeated scan, evicting the least recently used entry would drop each just before its turn.
"""

import os
from abc import ABC, abstractmethod
from collections.abc import Sequence

from gpuload.decode.blocks import download_blocks
from gpuload.decode.context import LoadContext
from gpuload.decode.load import Load, LoadedSlice, SampleSlice
from gpuload.device.base import Device


class Cache(ABC):
    def __init__(self, location: str, transform_digest: str | None) -> None:
        """`location` is "host", a folder, or the name of the device whose blocks are kept as they are."""
        self.location, self.transform_digest, self.pid = location, transform_digest, os.getpid()
        self.nbytes = 0
        self.limit = 0.0
        self.warnings: set[str] = set()

    @abstractmethod
    def get(self, samples: SampleSlice, host: Device) -> LoadedSlice | None: ...

    @abstractmethod
    def has_room(self, nbytes: int) -> bool:
        """Make room if that is possible, and say whether there is enough."""

    @abstractmethod
    def put(self, loaded: LoadedSlice) -> None: ...

    def begin_job(self, job: object) -> None:  # noqa: B027
        """Say whose loads follow. Another rank or window needs other slices, which may then push the old ones out."""


def cached_load(load: Load, cache: Cache, slices: Sequence[SampleSlice], context: LoadContext) -> list[LoadedSlice]:
    """Take what the cache has, `load` the rest, and offer that to the cache."""
    device, results = context.device, dict[SampleSlice, LoadedSlice]()
    must_copy = cache.location != device.name and not device.on_host
    for samples in slices:
        with context.stage("cache"):
            hit = cache.get(samples, device.host)
        if hit:
            results[samples] = hit._replace(blocks=list(map(context.upload, hit.blocks))) if must_copy else hit
    context.report.cache_hits += len(results)
    for file in {rows.file for samples in results for rows in samples.rows}:
        with context.stage("fetch" if file.store.remote else "cache"):
            file.check_unchanged()  # or old rows would mix with new ones
    if misses := [samples for samples in slices if samples not in results]:
        for samples, loaded in zip(misses, load(misses, context), strict=True):
            results[samples] = loaded
            with context.stage("cache"):
                if cache.has_room(loaded.memory_held()):
                    cache.put(loaded._replace(blocks=download_blocks(loaded.blocks, device)) if must_copy else loaded)
    context.report.warnings += cache.warnings
    return [results[samples] for samples in slices]
