"""The loader's CUDA stream and the memory on it, through torch alone.

The one rule: all of the loader's GPU work, cuDF's included, is queued on this stream, and its memory is
allocated there. A buffer may therefore be dropped as soon as its last reader has been queued. Only a chunk
leaves the stream, and `fence` covers that.
"""

import ctypes
import functools
import itertools
import math
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.utils.dlpack import from_dlpack, to_dlpack  # type: ignore[attr-defined]

from gpuload.device import nests
from gpuload.device.base import Buffer, Fence, Shape
from gpuload.device.cpu import CpuDevice


@functools.cache
def _stream_of(index: int) -> torch.cuda.Stream:
    """One for the process, since torch keeps freed memory for the stream that it was used on."""
    # torch hands out each priority's 32 streams in turn, so an ordinary one would sooner or later be the user's too.
    return torch.cuda.Stream(index, priority=-1)


def pinned(nbytes: int) -> Buffer:
    """Host memory that a GPU copies with no help from a thread. torch reuses it only after its own copies have run."""
    tensor = torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=True)
    return Buffer(tensor.data_ptr(), nbytes, tensor)


class PinnedHost(CpuDevice):
    """The CPU, writing straight into pinned memory, which spares an upload its first copy."""

    def empty(self, nbytes: int) -> Buffer:
        return pinned(nbytes)


class Stream:
    def __init__(self, index: int) -> None:
        self.name = f"cuda:{index}"
        self.index = index
        self.stream = _stream_of(index)

    def attach(self) -> None:
        # Not the context managers: on leaving, they would switch a new thread to GPU 0 and make a context there.
        torch.cuda.set_device(self.index)
        torch.cuda.set_stream(self.stream)

    def stage(self, name: str) -> AbstractContextManager[object]:
        marked: AbstractContextManager[object] = torch.cuda.nvtx.range(f"gpuload.{name}")
        return marked

    def free_bytes(self) -> int:
        idle = torch.cuda.memory_reserved(self.index) - torch.cuda.memory_allocated(self.index)
        return torch.cuda.mem_get_info(self.index)[0] + idle

    def empty(self, nbytes: int) -> Buffer:
        # torch's memory, since record_stream protects no other.
        tensor = torch.empty(nbytes, dtype=torch.uint8, device=self.name)
        return Buffer(tensor.data_ptr(), nbytes, tensor)

    def upload(self, host: Buffer) -> Buffer:
        target = self.empty(host.nbytes)
        if host.nbytes:
            staging = host
            if not isinstance(host.owner, torch.Tensor):  # the loader has no host tensors but pinned ones
                staging = pinned(host.nbytes)
                ctypes.memmove(staging.address, host.address, host.nbytes)
            target.owner.copy_(staging.owner, non_blocking=True)
        return target

    def export(self, buffer: Buffer, dtype: str, shapes: Sequence[Shape]) -> tuple[list[torch.Tensor], Any]:
        kind = getattr(torch, dtype)
        flat = buffer.owner.view(kind) if buffer.nbytes else torch.empty(0, dtype=kind, device=self.name)
        runs = [(len(list(run)), *shape) for shape, run in itertools.groupby(shapes)]
        slices = zip(flat.split([math.prod(run) for run in runs]), runs, strict=True)
        # A bare capsule, since the DLPack protocol would order the streams once for every tensor.
        tensors = [from_dlpack(to_dlpack(batch)) for own, run in slices for batch in own.view(run).unbind()]
        return tensors, buffer.owner

    def adopt(self, value: Any) -> tuple[Any, list[Any]]:
        value = nests.moved(value, self._moved, torch.device(self.name))
        return value, [own for own in nests.tensors_in(value) if own.is_cuda and own.layout == torch.strided]

    def _moved(self, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.is_cuda:
            return tensor
        if tensor.layout != torch.strided or tensor.is_nested or tensor.requires_grad:
            return tensor.to(self.name)
        # By way of pinned memory, or the copy would wait for all that is queued on the stream.
        staging = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True).copy_(tensor)
        return torch.empty(tensor.shape, dtype=tensor.dtype, device=self.name).copy_(staging, non_blocking=True)

    def fence(self, tokens: list[Any]) -> Fence | None:
        written = self.stream.record_event()
        fenced: set[int] = set()

        def before_use() -> None:
            consumer = torch.cuda.current_stream(self.index)
            if consumer.cuda_stream not in fenced:
                consumer.wait_event(written)
                for chunk in tokens:  # so that a dropped batch is not reused while the model still reads it
                    chunk.record_stream(consumer)
                fenced.add(consumer.cuda_stream)

        return before_use
