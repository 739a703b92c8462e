"""Dividing a rank's memory between blocks, chunks and cuDF's own buffers."""

import math
from dataclasses import dataclass

from gpuload.checks import format_bytes
from gpuload.columns.layout import Layout
from gpuload.columns.outputs import ListOutput
from gpuload.decode.arrow.decoder import BLOCK_BYTES
from gpuload.decode.base import staged_calls
from gpuload.device.base import Device
from gpuload.errors import MemoryLimitError

# The current window and the next, and a little of the one after, so that loads do not pause between windows.
WINDOWS_HELD = 2.25
_POOL_BYTES_FOR_CHUNKS = 44 << 20
_LEAST_OUTPUT_BYTES = 96 << 10  # in a chunk: each output costs Python time in each chunk, however small it is
_QUEUED_CHUNKS = 3  # of full size
_OTHER_CHUNKS = 3  # beside the queue: the one being delivered, the one before it, and a carried block

# cuDF takes a whole window in a call where it can, since small reads starve a GPU. Two overlap each other's waits.
_CUDF_CALLS = 2
_CUDF_CALL_BYTES = 256 << 20
_CUDF_COPIES = 3  # that cuDF makes of what a call decodes: compressed pages, plain pages and columns


@dataclass(frozen=True)
class MemoryNeeds:
    layout: Layout
    batch_size: int
    memory_limit: int | None
    window_samples: int  # in one window of each of the rank's lanes
    largest_slice: int  # in samples
    gather_threads: int
    least_block_bytes: float  # for those windows, and for the next ones too unless rows can be carried over
    window_option: str = "shuffle_window"  # what the user can lower to hold less

    @property
    def window_bytes(self) -> float:
        return self.window_samples * self.layout.block_bytes

    @property
    def pool_bytes(self) -> float:
        """The host memory that is worth keeping for reuse."""
        return min(self.memory_limit or math.inf, WINDOWS_HELD * self.window_bytes) + _POOL_BYTES_FOR_CHUNKS


@dataclass(frozen=True)
class Budget:
    block_bytes: float
    total_bytes: float
    load_samples: int
    chunk_samples: int
    chunks_ahead: int  # that are gathered ahead of the one being delivered
    cudf_calls: int = 0  # at a time; 0 if the host decodes


def divide_memory(needs: MemoryNeeds, device: Device, *, may_use_cudf: bool, must_use_cudf: bool) -> Budget:
    """On the host the limit covers blocks. A GPU's memory is the model's too, so there it covers everything."""
    layout, limit, held = needs.layout, needs.memory_limit or device.free_bytes(), needs.least_block_bytes
    chunk_bytes = max(device.chunk_bytes, _LEAST_OUTPUT_BYTES * len(layout.outputs))
    chunk_samples = max(needs.batch_size, int(chunk_bytes / layout.batch_bytes))
    chunks_that_fit = int(_QUEUED_CHUNKS * device.chunk_bytes / (chunk_samples * layout.batch_bytes))
    chunks_ahead = max(2, min(needs.gather_threads + 2, chunks_that_fit))
    load_samples = int(min(BLOCK_BYTES, needs.window_bytes / 2) / layout.block_bytes)
    if device.on_host:
        _check_fits(held, limit, needs, "This rank's current windows take", f"{needs.window_option} or lanes")
        block_bytes = min(limit, WINDOWS_HELD * needs.window_bytes)
        return Budget(block_bytes, block_bytes, load_samples, chunk_samples, chunks_ahead)

    # In every chunk that is alive, a sample also has its pick, and for each list its span and its offset.
    chunk_cost = (layout.batch_bytes + 8 + 32 * len(layout.outputs_of(ListOutput))) * (chunks_ahead + _OTHER_CHUNKS)
    least, options = held + needs.batch_size * chunk_cost, f"{needs.window_option}, lanes or batch_size"
    _check_fits(least, limit, needs, "On the GPU, this rank's current windows and a few batches take", options)

    # Spare memory goes to cuDF's smallest call first. Then up to a quarter goes to chunks, and half the rest to cuDF.
    smallest_call = needs.largest_slice * _cudf_cost(layout, calls=1)
    if may_use_cudf and must_use_cudf:
        what = "These windows and cuDF's buffers for one row group take"
        _check_fits(least + smallest_call, limit, needs, what, options)
    uses_cudf = may_use_cudf and least + smallest_call <= limit
    spare = limit - least - (smallest_call if uses_cudf else 0)
    chunk_samples = min(chunk_samples, needs.batch_size + int(spare / 4 / chunk_cost))
    left, calls = limit - held - chunk_samples * chunk_cost, 0
    if uses_cudf:
        room = smallest_call + (left - smallest_call) / 2
        calls = _CUDF_CALLS if room >= needs.largest_slice * _cudf_cost(layout, _CUDF_CALLS) else 1
        wanted = min(needs.window_samples, _CUDF_CALL_BYTES / max(layout.decoded_bytes, layout.block_bytes))
        load_samples = max(needs.largest_slice, int(min(wanted, room / _cudf_cost(layout, calls))))
    cudf_bytes = load_samples * _cudf_cost(layout, calls)
    block_bytes = min(held + left - cudf_bytes, (1 + _CUDF_CALLS if uses_cudf else WINDOWS_HELD) * needs.window_bytes)
    total_bytes = block_bytes + chunk_samples * chunk_cost + cudf_bytes
    return Budget(block_bytes, total_bytes, load_samples, chunk_samples, chunks_ahead, cudf_calls=calls)


def _cudf_cost(layout: Layout, calls: int) -> float:
    """Return the bytes that one more sample in each call takes. Its stored bytes are counted as if uncompressed."""
    return (_CUDF_COPIES * calls + staged_calls(calls)) * layout.decoded_bytes


def _check_fits(nbytes: float, limit: int, needs: MemoryNeeds, what: str, options: str) -> None:
    if nbytes > limit:
        room = f"memory_limit is {format_bytes(limit)}" if needs.memory_limit else f"only {format_bytes(limit)} is free"
        raise MemoryLimitError(
            f"{what} about {format_bytes(nbytes)}, but {room}. Lower {options}, or load fewer "
            f"columns{', or raise memory_limit' if needs.memory_limit else ''}."
        )
