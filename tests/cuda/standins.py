"""Host stand-ins for what only a GPU has: its memory, streams and events, and cuDF's decoding itself.

Work is queued and runs only when something waits for it, so a missing wait reads memory that is not yet written.
Kernels run in numba's simulator, and may touch nothing but device allocations.
"""

import contextlib
import ctypes
import threading
import weakref
from collections import deque
from types import SimpleNamespace

import cupy
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pylibcudf as plc
import torch
from numba.core.compiler_lock import global_compiler_lock

from gpuload.decode import cudf
from gpuload.device import choose, stream
from gpuload_kernels import cells, memory, order
from gpuload_kernels import cuda as kernels

POISON = 0xEE


class Gpu:
    """One device with one side stream. The consumer's stream is the calling thread itself."""

    cuda_stream = 7

    def __init__(self):
        self.allocations = {}  # by address; never freed, so that a late reader finds poison and not a crash
        self.recorded = set()  # the addresses that record_stream was called on
        self.reads = []  # the row groups of each cuDF call
        self._queue, self._lock, self._attached = deque(), threading.RLock(), threading.local()
        self._queued = self._done = 0

    def enqueue(self, work):
        with self._lock:
            self._queue.append(work)
            self._queued += 1

    def record_event(self):
        return self._queued

    def wait_event(self, event):
        with self._lock:
            while self._done < event:
                self._done += 1
                self._queue.popleft()()

    def synchronize(self):
        self.wait_event(self._queued)

    def set_stream(self, which):
        self._attached.stream = which

    def allocate(self, nbytes):
        assert getattr(self._attached, "stream", None) is self, "allocated off the loader's stream"
        backing = np.full(nbytes + 256, POISON, np.uint8)
        start = -backing.ctypes.data % 256
        self.allocations[backing.ctypes.data + start] = block = backing[start : start + nbytes]
        handle = block[:]
        # As with a real stream-ordered allocator, freed memory is reused by the next work on the stream.
        weakref.finalize(handle, self.enqueue, lambda: block.fill(POISON)).atexit = False
        return handle, backing.ctypes.data + start

    def empty(self, nbytes, dtype, device, pin_memory=False):
        if device == "cpu" or not nbytes:
            return torch.empty(nbytes, dtype=dtype)
        handle, address = self.allocate(nbytes)
        tensor, target = torch.from_numpy(handle), self.allocations[address]

        def copy_(source, non_blocking):
            self.enqueue(lambda: np.copyto(target, source.numpy()))

        tensor.copy_, tensor.record_stream = copy_, lambda _: self.recorded.add(address)
        return tensor

    def pointer(self, address, element):
        """As the kernels' own, but it ends where the allocation does."""
        if not address:
            return None
        start = max((a for a in list(self.allocations) if a <= address), default=None)
        assert start is not None, "a kernel was given an address that is not on the device"
        rest, size = self.allocations[start][address - start :], np.dtype(element).itemsize
        assert address % size == 0, "misaligned"
        return rest[: len(rest) // size * size].view(element)

    def copy_16_bytes(self, target, source):
        assert target % 16 == source % 16 == 0, "misaligned"
        self.pointer(target, np.uint64)[[0, 1]] = self.pointer(source, np.uint64)[[0, 1]]

    def memcpy_async(self, target, source, nbytes, kind, handle):
        assert (kind, handle) == (cupy.cuda.runtime.memcpyDeviceToHost, self.cuda_stream)
        assert len(self.pointer(source, np.uint8)) >= nbytes
        self.enqueue(lambda: ctypes.memmove(target, source, nbytes))

    def span(self, array):
        """Device memory that will hold `array`, as pylibcudf sees memory."""
        handle, address = self.allocate(max(1, array.nbytes))
        target = self.allocations[address][: array.nbytes]
        self.enqueue(lambda: np.copyto(target, array.view(np.uint8)))
        interface = {"data": (address, False), "shape": (array.nbytes,), "typestr": "|u1", "version": 3}
        return plc.gpumemoryview(SimpleNamespace(__cuda_array_interface__=interface, handle=handle))

    def column(self, array, skip=3):
        """A real pylibcudf Column for `array`, as a slice that starts `skip` rows in, with junk under nulls."""
        padded = pa.concat_arrays([array[:1]] * skip + [array]) if len(array) else array
        skip, valid = len(padded) - len(array), padded.is_valid().to_numpy(zero_copy_only=False)
        bitmap = np.packbits(np.append(valid, np.zeros(512, bool)), bitorder="little")
        mask, data, children = self.span(bitmap) if array.null_count else None, None, []
        if hasattr(array, "flatten"):
            offsets = np.append(0, padded.value_lengths().fill_null(0).to_numpy().cumsum()).astype(np.int32)
            kind, children = (
                plc.DataType(plc.TypeId.LIST),
                [self.column(pa.array(offsets)), self.column(padded.flatten())],
            )
        else:
            kind = plc.DataType.from_arrow(array.type)
            data = self.span(padded.fill_null(pa.scalar(99).cast(array.type)).to_numpy(zero_copy_only=False).copy())
        return plc.Column(kind, len(array), data, mask, array.null_count, skip, children)


def install(patch):
    """Put the stand-ins in place, with pytest's monkeypatch."""
    gpu = Gpu()
    consumer = SimpleNamespace(cuda_stream=0, wait_event=gpu.wait_event)
    cuda = SimpleNamespace(
        is_available=lambda: True,
        current_device=lambda: 0,
        device_count=lambda: 1,
        set_device=lambda index: None,
        set_stream=gpu.set_stream,
        current_stream=lambda index: consumer,
        memory_reserved=lambda index: 0,
        memory_allocated=lambda index: 0,
        mem_get_info=lambda index: (10**9, 10**9),
        nvtx=SimpleNamespace(range=contextlib.nullcontext),
    )
    fake_torch = SimpleNamespace(**vars(torch) | {"cuda": cuda, "empty": gpu.empty})
    patch.setattr(stream, "torch", fake_torch)
    patch.setattr(choose, "torch", fake_torch)
    patch.setattr(stream, "_stream_of", lambda index: gpu)
    patch.setattr(cupy.cuda.runtime, "setDevice", lambda index: None)
    patch.setattr(cupy.cuda.runtime, "memcpyAsync", gpu.memcpy_async)
    _simulate_kernels(patch, gpu)
    _decode_with_pyarrow(patch, gpu)
    return gpu


def _simulate_kernels(patch, gpu):
    launch = kernels.Kernels._launch
    patch.setattr(kernels.Kernels, "_launch", lambda *args: gpu.enqueue(lambda: checked(launch, *args)))
    patch.setattr(kernels.Kernels, "__init__", lambda self, device, stream: setattr(self, "_stream", stream))
    for name, value in {"THREADS": 32, "MIN_BLOCKS": 1, "MAX_BLOCKS": 2}.items():  # so that every loop strides
        patch.setattr(kernels, name, value)

    def checked(launch, *args):
        # Only during a launch, and with numba's lock, so that no CPU kernel is compiled against the stand-ins.
        with global_compiler_lock, patch.context() as inner:
            for module in (kernels, cells, order, memory):
                inner.setattr(module, "pointer", gpu.pointer)
            inner.setattr(kernels, "copy_16_bytes", gpu.copy_16_bytes)
            launch(*args)


def _decode_with_pyarrow(patch, gpu):
    """pylibcudf's real options check each call, but cannot be read back, so the calls are noted on the way."""
    asked = threading.local()

    class Noting:
        def __init__(self, real):
            self.real = real

        def __getattr__(self, name):
            def call(*args):
                setattr(asked, name, args)
                return Noting(getattr(self.real, name)(*args))

            return call

    def source_info(paths):
        asked.paths = paths
        return plc.io.SourceInfo(paths)

    def read_parquet(options, stream):
        assert isinstance(options.real, plc.io.parquet.ParquetReaderOptions)
        assert stream is gpu
        assert asked.ignore_missing_columns == asked.use_pandas_metadata == (False,)
        (names,), (groups,) = asked.set_column_names, asked.set_row_groups
        gpu.reads.append(groups)
        files = zip(map(pq.ParquetFile, asked.paths), groups, strict=True)
        table = pa.concat_tables(file.read_row_group(group, names) for file, own in files for group in own)
        columns = [gpu.column(column.combine_chunks()) for column in table.columns]
        return plc.io.TableWithMetadata(plc.Table(columns), [(name, []) for name in table.schema.names])

    options = SimpleNamespace(builder=lambda source: Noting(plc.io.parquet.ParquetReaderOptions.builder(source)))
    io = SimpleNamespace(
        SourceInfo=source_info, parquet=SimpleNamespace(ParquetReaderOptions=options, read_parquet=read_parquet)
    )
    patch.setattr(cudf, "plc", SimpleNamespace(io=io, TypeId=plc.TypeId))
    patch.setattr(cudf, "Stream", lambda stream: stream)
