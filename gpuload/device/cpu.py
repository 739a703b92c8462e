"""The CPU: host memory, and kernels that run on the calling thread."""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import pyarrow as pa
import torch
from numpy.typing import DTypeLike, NDArray

from gpuload.device.base import Buffer, Fence, Shape
from gpuload_kernels import cpu

_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


class CpuDevice:
    name = "cpu"
    on_host = True
    kernels: Any = cpu
    chunk_bytes = 4 << 20
    load_bytes = 4 << 20

    def attach(self) -> None:
        pass

    def stage(self, name: str) -> AbstractContextManager[object]:
        return nullcontext()

    def free_bytes(self) -> int:
        free = int(psutil.virtual_memory().available)
        for path in _CGROUP_LIMITS:  # a container sees the whole machine's memory
            with suppress(OSError, ValueError):
                free = min(free, int(Path(path).read_text()))
        return free

    def empty(self, nbytes: int) -> Buffer:
        # Arrow's pool hands back pages that were just freed, where malloc would fault in fresh ones.
        return Buffer.of(np.frombuffer(pa.allocate_buffer(nbytes), np.uint8))

    def upload(self, host: Buffer) -> Buffer:
        return host

    def download(self, buffer: Buffer, dtype: DTypeLike) -> NDArray[Any]:
        return buffer.view(dtype)

    def export(self, buffer: Buffer, dtype: str, shapes: Sequence[Shape]) -> tuple[list[torch.Tensor], Any]:
        flat = buffer.owner.reshape(-1).view("int16" if dtype == "bfloat16" else dtype)
        tensors, start = [], 0
        for shape in shapes:
            # One DLPack call each: views of one tensor would share a version counter and be saved whole.
            stop = start + math.prod(shape)
            tensors.append(torch.from_dlpack(flat[start:stop].reshape(shape).__dlpack__()))
            start = stop
        return [tensor.view(torch.bfloat16) for tensor in tensors] if dtype == "bfloat16" else tensors, None

    def fence(self, tokens: list[Any]) -> Fence | None:
        return None


CPU = CpuDevice()
