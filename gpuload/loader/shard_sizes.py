"""Estimating the memory that each shard's blocks take. Lists and strings can make some far larger than others."""

from typing import Any

import numpy as np

from gpuload.columns.outputs import ListOutput, ObjectOutput
from gpuload.columns.table_info import TableInfo
from gpuload.dataset.index import UNEVEN, ShardIndex
from gpuload.decode.spec import DecodeSpec
from gpuload.plan.drawing import DrawnCounts
from gpuload.samples.kind import SampleIndex
from gpuload.transform.chain import TransformChain


class ShardSizes:
    def __init__(self, index: SampleIndex, spec: DecodeSpec, info: TableInfo, average_sample_bytes: float) -> None:
        """`info` describes the columns after any transform."""
        self._samples, self._average_sample_bytes = index.counts.samples, average_sample_bytes
        self.relative_row_sizes = _relative_row_sizes(index.rows, spec, info)
        # A shard is loaded whole, however few samples it has, along with what they borrow from the next shards.
        rows_loaded = index.rows.counts * np.maximum(1, index.counts.reach / index.counts.units.clip(1))
        self.nbytes = rows_loaded * self.relative_row_sizes * spec.layout.block_bytes
        self.nbytes += self._samples * index.kind.extra_sample_bytes
        if isinstance(drawn := index.shard_counts, DrawnCounts):
            self._samples = np.maximum(self._samples, drawn.least_room)

    def most_bytes(self, samples: int) -> float:
        """Return the most that the blocks of so many samples can take; or the average, if that is close to it."""
        counts, nbytes = self._samples[self._samples > 0], self.nbytes[self._samples > 0]
        order = np.argsort(-nbytes / counts)
        most = float(np.interp(samples, np.append(0, counts[order].cumsum()), np.append(0, nbytes[order].cumsum())))
        average = samples * self._average_sample_bytes
        return most if most > UNEVEN * average else average


def _relative_row_sizes(rows: ShardIndex, spec: DecodeSpec, info: TableInfo) -> Any:
    """For each shard, return the size of its average row in a block, over that of the whole data set's."""
    layout, sizes = spec.layout, np.ones(len(rows.counts))
    for output in [*layout.outputs_of(ListOutput).values(), *layout.outputs_of(ObjectOutput).values()]:
        ratios = rows.relative_row_sizes.get(path := info.measured_path(output.inputs[0].path), 1)
        if rows.relative_row_sizes and (transform := TransformChain.giving(path[:1], spec.transform.steps)):
            ratios = _relative_read_sizes(rows, transform.reads)
        sizes += (ratios - 1) * output.block_bytes(info) / layout.block_bytes
    return sizes.clip(1 / layout.block_bytes)


def _relative_read_sizes(rows: ShardIndex, reads: tuple[str, ...]) -> Any:
    """A transform's results were measured on the first shard, and are taken to grow as what it reads does."""
    read = {path: nbytes for path, nbytes in rows.info.bytes.items() if path[0] in reads}
    sizes = np.ones(len(rows.counts)) + sum(
        nbytes * rows.relative_row_sizes.get(path, 1.0) for path, nbytes in read.items()
    )
    return sizes / sizes[np.flatnonzero(rows.counts)[0]]
