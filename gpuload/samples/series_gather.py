"""Gathering the samples of Windows and Groups.

Numbers are copied as one span for each block that a sample lies in. Lists and Python values are gathered as a chunk of
plain rows would be, and then take the shape of the samples.
"""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from gpuload.arrays import Ints
from gpuload.columns.batches import LeftPaddedBatch, MaskedBatch, PaddedBatch, RaggedBatch, ValueList
from gpuload.columns.layout import Layout
from gpuload.columns.outputs import DenseOutput, JaggedFeature, ObjectOutput, Output
from gpuload.decode.blocks import Block, BlockPart
from gpuload.device.base import Buffer, Shape
from gpuload.gather.batches import BatchDeliverer
from gpuload.gather.chunk import Gather, GatheredJagged, SpanCopy
from gpuload.gather.tables import GatherTables, LoadedWindows
from gpuload.plan.schedule import Chunk
from gpuload.samples.series_jagged import plan_joined_features
from gpuload.samples.series_outputs import STATIC, RowArrangement, RowAxes, SeriesOutput
from gpuload.samples.series_rows import ArrangedRows, RowSpans
from gpuload.samples.strided import StridedKind
from gpuload.samples.strided_gather import ConcatenatedBlocks
from gpuload_kernels import tables as t


class SeriesTables:
    """What all the chunks that draw on some windows share."""

    def __init__(self, loaded: LoadedWindows, kinds: Sequence[StridedKind]) -> None:
        self.layout, self.outputs = loaded.layout, loaded.layout.outputs_of(SeriesOutput)
        as_rows = loaded._replace(layout=_as_rows(self.layout, self.outputs))
        self.rows = ConcatenatedBlocks(as_rows, kinds, [_empty_row(loaded.slices[0][0].blocks[0])])
        self.padding_pick = len(self.rows.blocks) << t.ROW_BITS
        self.dense = as_rows.layout.outputs_of(DenseOutput)

        # Each of these layouts is for one gather of plain rows. The joined features of all Jagged specs are under None.
        members: dict[RowArrangement | None, dict[int, SeriesOutput]] = {}
        for number, output in self.outputs.items():
            if number not in self.dense:
                members.setdefault(None if output.is_joined else output.arrangement, {})[number] = output
        self.row_layouts = {arrangement: _as_rows(self.layout, outputs) for arrangement, outputs in members.items()}


class SeriesGather(Gather):
    def __init__(self, series: SeriesTables, chunk: Chunk) -> None:
        super().__init__(series.rows.tables, chunk)
        self.layout, self._series = series.layout, series
        starts, lengths = series.rows.sample_spans(self.picks(self.device.host).view(np.int64))
        self._rows = {
            arrangement: ArrangedRows(arrangement, starts, lengths, series.rows.offsets, chunk.sizes)
            for arrangement in {output.arrangement for output in series.outputs.values()}
        }
        self._dense_parts = self._gather_dense()
        self._deliverers: dict[RowArrangement | None, BatchDeliverer] = {}

    def deliver(self, number: int, output: SeriesOutput, tokens: list[Any]) -> Sequence[Any]:
        """Return an output's value in each batch of the chunk. Add to `tokens` what the device's fence needs."""
        if number in self._dense_parts:
            return self._deliver_dense(number, output.arrangement, tokens)
        deliverer, rows = self._row_deliverer(output, tokens), self._rows[output.arrangement]
        batches = output.row_output.deliver(number, deliverer)
        if output.arrangement == STATIC:
            return batches
        if isinstance(output.row_output, ObjectOutput):
            return _split_by_sample(batches, rows.batch_offsets().tolist(), self.chunk.sizes)
        if isinstance(batches[0], PaddedBatch):
            pairs = zip(batches, rows.shapes, strict=True)
            return [batch._make(tensor.unflatten(0, shape) for tensor in batch) for batch, shape in pairs]
        return batches

    def _gather_dense(self) -> dict[int, BlockPart]:
        parts, addresses = {}, iter(self.tables.dense_addresses)
        copies, uploads = dict[int, list[SpanCopy]](), []
        for number, dense in self._series.dense.items():
            output = self._series.outputs[number]
            rows, buffers = self._rows[output.arrangement], []
            values_and_mask = [(dense.itemsize, output.pad_value), (1, 0)]
            for itemsize, pad_value in values_and_mask if dense.mask else values_and_mask[:1]:
                table = rows.span_table(next(addresses), dense.width, itemsize)
                uploads.append(self.device.upload(Buffer.of(table)))
                buffers.append(self.device.empty(rows.slots * dense.width * itemsize))
                copy = SpanCopy(uploads[-1].address, buffers[-1].address, itemsize, pad_value, rows.pads_left)
                copies.setdefault(len(table) - 1, []).append(copy)
            parts[number] = BlockPart(*buffers)
        self.copy_spans(copies)
        return parts

    def _deliver_dense(self, number: int, arrangement: RowArrangement, tokens: list[Any]) -> Sequence[Any]:
        def export(buffer: Buffer, dtype: str, shapes: Sequence[Shape]) -> list[Any]:
            tensors, token = self.device.export(buffer, dtype, shapes)
            tokens.append(token)
            return tensors

        def export_counts(counts: Ints, extra: int) -> list[Any]:
            return export(self.device.upload(Buffer.of(counts)), "int64", [(n + extra,) for n in self.chunk.sizes])

        dense, part, rows = self._series.dense[number], self._dense_parts[number], self._rows[arrangement]
        shapes = [shape + dense.shape for shape in rows.shapes]
        values = export(part.values, dense.dtype, shapes)
        if part.mask:
            return list(map(MaskedBatch, values, export(part.mask, "bool", shapes)))
        if arrangement.axes is RowAxes.RAGGED:
            return list(map(RaggedBatch, values, export_counts(rows.batch_offsets(), extra=1)))
        if arrangement.axes is RowAxes.PADDED:
            # Each output has its own lengths, so that changing those of one in place leaves the others alone.
            lengths = export_counts(rows.lengths.copy(), extra=0)
            return list(map(LeftPaddedBatch if rows.pads_left else PaddedBatch, values, lengths))
        return values

    def _row_deliverer(self, output: SeriesOutput, tokens: list[Any]) -> BatchDeliverer:
        key = None if output.is_joined else output.arrangement
        if key not in self._deliverers:
            layout = self._series.row_layouts[key]
            if key is None:
                spans = {number: self._rows[one.arrangement].spans for number, one in self._series.outputs.items()}
                gather: Gather = _JoinedGather(self.tables, self.chunk, layout, spans)
            else:
                rows = self._rows[key]
                chunk = replace(self.chunk, sizes=rows.batch_slots())
                gather = _RowGather(self.tables, chunk, layout, rows.row_picks(self._series.padding_pick))
            self._deliverers[key] = BatchDeliverer(gather)
            self._deliverers[key].tokens = tokens
        return self._deliverers[key]


class _RowGather(Gather):
    """Treats each of `picks` as a sample. The chunk's sizes count those."""

    def __init__(self, tables: GatherTables, chunk: Chunk, layout: Layout, picks: Ints) -> None:
        super().__init__(tables, replace(chunk, interleaving=None))
        self.layout, self._row_picks = layout, Buffer.of(picks)

    def row_picks(self, output: Output) -> tuple[Buffer, Ints]:
        return self._row_picks, np.array(self.chunk.sizes)


class _JoinedGather(Gather):
    """Gathers each feature of a Jagged as one list for each sample. `spans` has the rows that each output takes."""

    joins_rows = True

    def __init__(self, tables: GatherTables, chunk: Chunk, layout: Layout, spans: Mapping[int, RowSpans]) -> None:
        super().__init__(tables, replace(chunk, interleaving=None))
        self.layout, self._spans = layout, spans

    def jagged(self, features: Mapping[int, JaggedFeature]) -> GatheredJagged:
        plan = plan_joined_features(features, self._spans, self.tables, self.chunk.sizes)
        itemsize = next(iter(features.values())).itemsize
        table, target = self.device.upload(Buffer.of(plan.spans)), self.device.empty(int(plan.counts.sum()) * itemsize)
        self.copy_spans({len(plan.spans) - 1: [SpanCopy(table.address, target.address, itemsize)]})
        return GatheredJagged(target, plan.lengths, plan.offsets, plan.counts.tolist())


def _as_rows(layout: Layout, outputs: Mapping[int, SeriesOutput]) -> Layout:
    """Put the outputs of plain rows in the place of `outputs`. A gather of rows passes over those that remain."""
    swapped = (outputs[number].row_output if number in outputs else one for number, one in enumerate(layout.outputs))
    return replace(layout, outputs=tuple(swapped))


def _empty_row(model: Block) -> Block:
    """Make a block of one row in which every list is empty. The rows that pad a sample are picked from it."""
    offsets = Buffer.of(np.zeros(2, np.int64))
    parts = {
        number: part._replace(values=Buffer(part.values.address, 0, None), offsets=offsets if part.offsets else None)
        for number, part in model.parts.items()
    }
    return Block(model.shard_slice, 0, 1, parts, {})


def _split_by_sample(batches: Sequence[Any], offsets: list[int], sizes: Sequence[int]) -> list[ValueList]:
    """Divide each batch's Python values into a list for each sample. `offsets` has those of one batch after another."""
    split, remaining = [], iter(offsets)
    for values, size in zip(batches, sizes, strict=True):
        bounds = itertools.pairwise(itertools.islice(remaining, size + 1))
        split.append(ValueList(type(values)(values[start:stop]) for start, stop in bounds))
    return split
