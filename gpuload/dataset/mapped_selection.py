"""Selecting rows by the columns that transforms compute."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from gpuload.arrays import Bools
from gpuload.parquet.filtering import as_mask, filter_batch
from gpuload.parquet.selection import Selection
from gpuload.transform.chain import TransformChain

_CALL_BYTES = 4 << 20


class MappedCondition(NamedTuple):
    transform: TransformChain  # gives the columns that `selection` reads
    selection: Selection


@dataclass(frozen=True, eq=False)
class MappedSelection(Selection):
    """The selected rows that also meet every condition. Its `reads` include what their transforms read."""

    conditions: tuple[MappedCondition, ...] = ()

    def matches(self, batch: pa.RecordBatch) -> Bools:
        flags = super().matches(batch)
        for transform, selection in self.conditions:
            # A function sees only the rows that are still selected, since it may fail on those that were dropped.
            rows, inputs = np.flatnonzero(flags), filter_batch(batch.select(transform.reads), as_mask(flags))
            step = max(1, int(_CALL_BYTES / transform.read_bytes))
            for start in range(0, len(rows), step):
                result = transform.apply(inputs.slice(start, step), "the rows that a filter or a split chooses from")
                flags[rows[start : start + step]] = selection.matches(result.select(selection.reads))
        return flags
