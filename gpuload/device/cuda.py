"""A GPU with numba-cuda and CuPy: blocks live in device memory, and CUDA kernels work on them."""

from typing import Any

import cupy
import numpy as np
from numpy.typing import DTypeLike, NDArray

from gpuload.device.base import Buffer
from gpuload.device.cpu import CpuDevice
from gpuload.device.stream import Stream
from gpuload_kernels.cuda import Kernels


class CudaDevice(Stream):
    on_host = False
    kernels: Any = None
    chunk_bytes = 16 << 20
    load_bytes = 128 << 20  # small reads starve cuDF

    def __init__(self, index: int, keep: float) -> None:
        super().__init__(index)
        self.host = CpuDevice(keep)

    def attach(self) -> None:
        super().attach()
        cupy.cuda.runtime.setDevice(self.index)
        self.kernels = Kernels(self.index, self.stream.cuda_stream)

    def download(self, buffer: Buffer, dtype: DTypeLike) -> NDArray[Any]:
        # Through CuPy, which copies from any address: cuDF's buffers are not torch's.
        runtime, stream = cupy.cuda.runtime, self.stream.cuda_stream
        host = np.empty(buffer.nbytes, np.uint8)
        runtime.memcpyAsync(host.ctypes.data, buffer.address, buffer.nbytes, runtime.memcpyDeviceToHost, stream)
        self.stream.synchronize()
        return host.view(dtype)
