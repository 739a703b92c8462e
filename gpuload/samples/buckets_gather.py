"""Gathering buckets. The picked buckets are expanded into their rows, which are then gathered as plain rows are."""

from dataclasses import replace

import numpy as np

from gpuload.device.base import Buffer, Device
from gpuload.gather.chunk import Gather
from gpuload.plan.schedule import Chunk
from gpuload.samples.pooled_load import PooledBlocks
from gpuload_kernels import tables as t


class BucketsGather(Gather):
    def __init__(self, pools: PooledBlocks, chunk: Chunk) -> None:
        picks = Gather(pools.tables, chunk).picks(pools.tables.device.host).view(np.int64)
        rows, counts = pools.rows_of(picks)
        if chunk.half is not None:
            rows = rows[chunk.half :: 2].copy()
            counts[0] = len(rows)
        real_rows = int(counts[: chunk.real_samples].sum())
        super().__init__(pools.tables, replace(chunk, sizes=counts.tolist(), real_samples=real_rows, interleaving=None))
        self._pools, self._rows = pools, rows

    def picks(self, device: Device) -> Buffer:
        if device.on_host not in self._picks:
            self._picks[device.on_host] = device.upload(Buffer.of(self._rows))
        return self._picks[device.on_host]

    def sample_numbers(self, number: int, is_seed: bool) -> Buffer:
        """Number the rows, and not their buckets."""
        firsts = self._pools.first_rows + self._pools.salts if is_seed else self._pools.first_rows
        numbers = firsts[self._rows >> t.ROW_BITS] + (self._rows & t.ROW_MASK)
        if not is_seed:
            numbers[self.chunk.real_samples :] = -1
        return self.device.upload(Buffer.of(numbers))

    def source_numbers(self) -> Buffer:
        return self.device.upload(Buffer.of(np.array(self._pools.block_sources)[self._rows >> t.ROW_BITS]))
