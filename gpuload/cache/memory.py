"""A cache of blocks in the memory of the host or of a GPU."""

from threading import Lock

from gpuload.cache.base import Cache
from gpuload.decode.load import LoadedSlice, SampleSlice
from gpuload.device import pool
from gpuload.device.base import Device


class MemoryCache(Cache):
    def __init__(self, location: str, transform_digest: str | None) -> None:
        super().__init__(location, transform_digest)
        self._job: object = None
        self._used: dict[SampleSlice, LoadedSlice] = {}  # by the present job
        self._unused: dict[SampleSlice, LoadedSlice] = {}  # only these can be evicted
        self._lock = Lock()

    def begin_job(self, job: object) -> None:
        with self._lock:
            if job != self._job:
                self._job, self._used, self._unused = job, {}, self._unused | self._used

    def get(self, samples: SampleSlice, host: Device) -> LoadedSlice | None:
        with self._lock:
            if samples in self._unused:
                self._used[samples] = self._unused.pop(samples)
            return self._used.get(samples)

    def has_room(self, nbytes: int) -> bool:
        with self._lock:
            return self._make_room(nbytes)

    def put(self, loaded: LoadedSlice) -> None:
        nbytes = loaded.memory_held()
        with self._lock:
            if loaded.samples in self._used or loaded.samples in self._unused or not self._make_room(nbytes):
                return
            self._used[loaded.samples] = loaded
            self.nbytes += nbytes
        for block in loaded.blocks:
            for buffer in block.device_buffers():
                pool.withdraw(buffer.owner)

    def _make_room(self, nbytes: int) -> bool:
        while self._unused and nbytes <= self.limit < self.nbytes + nbytes:
            self.nbytes -= self._unused.popitem()[1].memory_held()
        return self.nbytes + nbytes <= self.limit
