"""Blocks, which hold decoded rows in their output types, and the columns that decoders write into them."""

import itertools
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import pyarrow as pa

from gpuload.arrays import Bools, Ints
from gpuload.device.base import Buffer, Device
from gpuload.device.pool import held_bytes
from gpuload.parquet.slices import ShardSlice


class DecodedColumn(NamedTuple):
    """A numeric column in Arrow's layout, in host or device memory. A bool takes a whole byte."""

    address: int  # of value 0
    validity: int  # the address of the null bitmap, or 0 if no value is null
    bit: int  # the position of value 0 in that bitmap
    owner: Any  # keeps the memory alive
    offsets: Ints | None = None  # of a list column, always on the host; a null list is empty
    present: Bools | None = None  # which lists are not null, if any of them is null
    spare: Buffer | None = None  # exactly the values, in memory that a block may keep rather than copy


class BlockPart(NamedTuple):
    """The buffers of one numeric output in a block, in row-major order."""

    values: Buffer
    mask: Buffer | None = None
    offsets: Buffer | None = None  # on the host, so that ragged shapes are known without waiting for a GPU

    def device_buffers(self) -> list[Buffer]:
        return [self.values, self.mask] if self.mask else [self.values]


class Block(NamedTuple):
    """Consecutive rows of a shard, ready to gather. A block depends on neither the seed nor the epoch."""

    shard_slice: ShardSlice
    start: int  # its first row in the shard
    rows: int
    parts: dict[int, BlockPart]  # by output number, as `objects` is
    objects: dict[int, pa.Array]

    @classmethod
    def empty(cls, shard_slice: ShardSlice) -> "Block":
        """A block for all the rows of a slice, with no outputs in it yet."""
        return cls(shard_slice, shard_slice.start, shard_slice.stop - shard_slice.start, {}, {})

    @property
    def first(self) -> int:
        """The number of its first row in the whole data set."""
        return self.shard_slice.first + self.start - self.shard_slice.start

    def device_buffers(self) -> list[Buffer]:
        return [buffer for part in self.parts.values() for buffer in part.device_buffers()]

    def with_buffers(self, copies: Iterator[Buffer]) -> "Block":
        """Return this block with each of its `device_buffers` replaced by the next of `copies`."""
        parts = {
            number: BlockPart(next(copies), part.mask and next(copies), part.offsets)
            for number, part in self.parts.items()
        }
        return self._replace(parts=parts)


def slice_at(blocks: Sequence[Block], row: int) -> ShardSlice:
    """Find where a row came from, for an error. `row` is counted through the blocks, end to end."""
    return blocks[bisect_right(list(itertools.accumulate(block.rows for block in blocks)), row)].shard_slice


def download_blocks(blocks: Sequence[Block], device: Device) -> list[Block]:
    """Copy blocks to the host, with one wait for the GPU."""
    copies = iter(device.download([buffer for block in blocks for buffer in block.device_buffers()]))
    return [block.with_buffers(copies) for block in blocks]


def memory_held(blocks: Iterable[Block]) -> int:
    total = 0
    for block in blocks:
        buffers = (buffer for part in block.parts.values() for buffer in part if buffer)
        total += sum(max(buffer.nbytes, held_bytes(buffer.owner)) for buffer in buffers)
        total += sum(array.get_total_buffer_size() for array in block.objects.values())
    return total
