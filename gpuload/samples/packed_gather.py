"""Gathering packed sequences. Each is a few spans: the parts of its documents, their BOS and EOS, and any padding."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from gpuload.arrays import Ints, expand_repeats
from gpuload.columns.casts import storage_dtype, to_storage
from gpuload.decode.blocks import Block
from gpuload.device.base import Buffer, Device
from gpuload.gather.batches import BatchDeliverer
from gpuload.gather.chunk import Gather, SpanCopy
from gpuload.gather.tables import GatherTables
from gpuload.plan.schedule import Chunk
from gpuload.samples.packed_format import SequenceFormat, SequenceOutput
from gpuload_kernels import tables as t


class CumulativeLengths(NamedTuple):
    """Where the documents of a packed batch start, as FlashAttention's variable-length call takes that.

    They count through the batch's sequences, end to end. The padding of a sequence is one more document.
    """

    cu_seqlens: Any  # an int32 tensor that starts with 0, and ends with the batch's number of positions
    max_seqlen: int


class Documents:
    """For each packed column, the table that tells kernels where its documents lie in some blocks."""

    def __init__(self, tables: GatherTables, block_sources: Sequence[int], formats: Sequence[SequenceFormat]) -> None:
        """`formats` has an item for each source."""
        self.tables, self.length = tables, formats[0].length
        outputs = tables.layout.outputs_of(SequenceOutput).values()
        self.block_dtypes = {output.column: output.block_dtype for output in outputs}
        self._extras: list[Buffer] = []  # `block_tables` point into these
        self.block_tables = {}
        for number, dtype in self.block_dtypes.items():
            by_source = {
                one: self._source_row(formats[one], number, dtype, tables.device) for one in set(block_sources)
            }
            table = np.array([by_source[source] for source in block_sources])
            table[:, [t.OFFSETS, t.DOCUMENTS, t.TOKENS]] = [_lists_in(block, number) for block in tables.blocks]
            self.block_tables[number] = table

    def _source_row(self, format: SequenceFormat, number: int, dtype: str, device: Device) -> Ints:
        """Upload the values that a source adds to a column. Return a row of the table that points to them."""
        column, row = format.columns[number], np.zeros(t.BLOCK_FIELDS, np.int64)
        for field, value in {t.BOS: column.bos, t.EOS: column.eos, t.PADS: column.pad}.items():
            if value is not None:
                values = np.full(self.length if field == t.PADS else 1, to_storage(value, dtype))
                self._extras.append(device.upload(Buffer.of(values)))
                row[field] = self._extras[-1].address
        row[t.KEEPS_END] = format.keeps_end
        return row


class SequenceGather(Gather, ABC):
    def __init__(self, documents: Documents, chunk: Chunk) -> None:
        super().__init__(documents.tables, chunk)
        self._documents = documents
        self._plans: dict[int, tuple[Ints, Ints]] = {}  # by column

    @abstractmethod
    def plan(self, length: int, block_table: Ints, itemsize: int) -> tuple[Ints, Ints]:
        """Return one column's table for the kernel `gather_spans`, and that for `mark`."""

    def deliver(self, output: SequenceOutput, deliverer: BatchDeliverer) -> Iterable[Any]:
        if (column := output.column) not in self._plans:
            itemsize = storage_dtype(output.block_dtype).itemsize
            self._plans[column] = self.plan(output.length, self._documents.block_tables[column], itemsize)
        spans, marks = self._plans[column]
        if output.content == "cu_seqlens":
            return self._cumulative_lengths(marks[:, t.MARK_START], deliverer)
        values = self._sequences(output, spans if output.content == "tokens" else marks)
        return deliverer.export_samples(values, output.dtype, (output.length,))

    def _sequences(self, output: SequenceOutput, rows: Ints) -> Buffer:
        kernels, itemsize = self.device.kernels, storage_dtype(output.dtype).itemsize
        table, target = self.device.upload(Buffer.of(rows)), self.device.empty(self.samples * output.length * itemsize)
        if output.content != "tokens":
            kernels.mark(table.address, len(rows) - 1, target.address, int(output.content == "positions"))
        elif output.dtype != output.block_dtype:
            kernels.widen_spans(table.address, len(rows) - 1, target.address)
        else:
            self.copy_spans({len(rows) - 1: [SpanCopy(table.address, target.address, itemsize)]})
        return target

    def _cumulative_lengths(self, starts: Ints, deliverer: BatchDeliverer) -> Iterable[CumulativeLengths]:
        """`starts` has each document's first position in the chunk, and then the chunk's end."""
        batch_starts = np.array([0, *itertools.accumulate(self.chunk.sizes)]) * self._documents.length
        firsts = starts.searchsorted(batch_starts)
        batch, nth = expand_repeats(counts := np.diff(firsts) + 1)
        values = self.device.upload(Buffer.of((starts[firsts[batch] + nth] - batch_starts[batch]).astype(np.int32)))
        longest = np.maximum.reduceat(np.diff(starts), firsts[:-1])
        return map(CumulativeLengths, deliverer.export(values, "int32", list(zip(counts.tolist()))), longest.tolist())


def _lists_in(block: Block, number: int) -> tuple[int, int, int]:
    values, _, offsets = block.parts[number]
    assert offsets
    return offsets.address, block.rows, values.address
