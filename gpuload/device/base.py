"""What the rest of gpuload asks of a device. Everything above this is the same code on the CPU and on CUDA."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import DTypeLike, NDArray

Shape = tuple[int, ...]
Fence = Callable[[], None]


@dataclass(slots=True, eq=False)  # not frozen, which would treble the cost of making one
class Buffer:
    """Bytes on the host or a GPU. Kernels see only the address, so hold the Buffer until they are launched."""

    address: int
    nbytes: int
    owner: Any

    @classmethod
    def of(cls, array: NDArray[Any]) -> "Buffer":
        array = np.ascontiguousarray(array)
        return cls(pa.py_buffer(array).address, array.nbytes, array)  # several times as quick as `array.ctypes`

    def view(self, dtype: DTypeLike) -> NDArray[Any]:
        """The bytes of a host buffer, read-only."""
        if not self.nbytes:
            return np.empty(0, dtype)
        return np.frombuffer(pa.foreign_buffer(self.address, self.nbytes, self.owner), dtype)

    def __reduce__(self) -> tuple[Any, ...]:
        return _received, (self.view(np.uint8),)


def _received(array: NDArray[np.uint8]) -> Buffer:
    # Dask hands out slices of its frames, which may start at any byte.
    return Buffer.of(array.copy() if array.ctypes.data % 8 else array)


class Device(Protocol):
    name: str
    on_host: bool  # whether its buffers are host memory
    kernels: Any  # the functions of gpuload_kernels.cpu
    chunk_bytes: int  # how much to gather in one go

    @property
    def host(self) -> "Device":
        """Where the host's share of the work is done. What it allocates is cheap to upload."""

    def attach(self) -> None:
        """Prepare the calling thread. Each of the loader's threads calls this before anything else."""

    def stage(self, name: str) -> AbstractContextManager[object]:
        """Show a profiler that stage `name` runs inside."""

    def free_bytes(self) -> int: ...

    def empty(self, nbytes: int) -> Buffer: ...

    def upload(self, host: Buffer) -> Buffer: ...

    def download(self, buffers: Sequence[Buffer]) -> list[Buffer]:
        """The buffers on the host, once all that was launched before has run. This alone waits for a GPU."""

    def export(self, buffer: Buffer, dtype: str, shapes: Sequence[Shape]) -> tuple[list[torch.Tensor], Any]:
        """Tensors that lie end to end in `buffer`, which is then the user's; and a token for `fence`."""

    def adopt(self, value: Any) -> tuple[Any, list[Any]]:
        """What `collate` has made, with its tensors on this device; and tokens for `fence`."""

    def fence(self, tokens: list[Any]) -> Fence | None:
        """What the training thread must call before it uses those tensors."""
