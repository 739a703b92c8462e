"""gather: shuffle and collate one chunk, from blocks straight into its batches' tensors."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch

from gpuload.columns.batches import (
    BytesList,
    LeftPaddedBatch,
    MaskedBatch,
    PaddedBatch,
    RaggedBatch,
    ValueList,
)
from gpuload.columns.casts import as_bits, storage
from gpuload.columns.layout import Dense, Layout, Lists, Objects, Padding, shown
from gpuload.device.base import Buffer, Device, Fence, Shape
from gpuload.errors import DataError
from gpuload.pipeline.resident import Resident
from gpuload.plan.order import Ints, edges_of, expand
from gpuload.plan.schedule import Chunk
from gpuload_kernels import tables as t

Batch = dict[str, Any]


class Gathered(NamedTuple):
    batches: list[Batch]
    sizes: list[int]
    fence: Fence | None


def gather(chunk: Chunk, resident: Resident, layout: Layout, device: Device) -> Gathered:
    job = _Gather(chunk, resident, device)
    dense = job.dense([output for output in layout.outputs if isinstance(output, Dense)])
    batches: list[Batch] = [{} for _ in chunk.sizes]
    for number, output in enumerate(layout.outputs):
        if isinstance(output, Dense):
            values = dense.pop(0)
        elif isinstance(output, Lists):
            values = job.lists(number, output)
        elif isinstance(output, Objects):
            values = job.objects(number, output)
        else:
            values = job.numbers()
        *structs, name = output.key
        for batch, value in zip(batches, values, strict=True):
            for struct in structs:
                batch = batch.setdefault(struct, {})
            batch[name] = value
    return Gathered(batches, chunk.sizes, device.fence(job.exported))


class _Gather:
    """Each method returns one output's value for every batch of the chunk."""

    def __init__(self, chunk: Chunk, resident: Resident, device: Device) -> None:
        self._chunk, self._resident, self._device = chunk, resident, device
        self._sizes = np.array(chunk.sizes)
        self._edges = edges_of(self._sizes)
        self._slots = int(self._edges[-1])
        self.exported: list[Any] = []

    @functools.cached_property
    def _host_picks(self) -> Buffer:
        return self._resident.pick(Buffer.of(self._chunk.runs), self._slots, self._device.host)

    @functools.cached_property
    def _picks(self) -> Buffer:
        if self._device.on_host:
            return self._host_picks
        return self._resident.pick(Buffer.of(self._chunk.runs), self._slots, self._device)

    def dense(self, outputs: list[Dense]) -> list[Sequence[Any]]:
        """As the others, but for all dense outputs, in one launch."""
        if not outputs:
            return []
        device, slots = self._device, self._slots
        row_bytes = [
            o.width * size for o in outputs for size in ([o.itemsize, 1] if o.mask else [o.itemsize])
        ]
        targets = [device.empty(slots * size) for size in row_bytes]
        rows = [(target.address, size) for target, size in zip(targets, row_bytes, strict=True)]
        table, sources = device.upload(Buffer.of(np.array(rows))), self._resident.address("planes", device)
        segments = len(self._resident.blocks)
        device.kernels.gather_rows(self._picks.address, slots, table.address, len(rows), sources, segments)

        filled, results = iter(targets), list[Sequence[Any]]()
        for output in outputs:
            shapes = [(size, *output.shape) for size in self._chunk.sizes]
            values = self._export(next(filled), output.dtype, shapes)
            masks = self._export(next(filled), "bool", shapes) if output.mask else None
            results.append(values if masks is None else list(map(MaskedBatch, values, masks)))
        return results

    def numbers(self) -> Sequence[Any]:
        target, firsts = self._device.empty(8 * self._slots), self._resident.address("firsts", self._device)
        self._device.kernels.number(
            self._picks.address, self._slots, self._chunk.real, firsts, target.address
        )
        return self._export(target, "int64", [(size,) for size in self._chunk.sizes])

    def lists(self, number: int, output: Lists) -> Sequence[Any]:
        spans = np.zeros((self._slots + 1, t.SPAN_FIELDS), np.int64)
        offsets, values = self._resident.lists[number]
        picks = self._host_picks.address
        self._device.host.kernels.find_spans(
            picks, self._slots, offsets.address, values.address, output.itemsize, spans.ctypes.data
        )
        return self._padded(spans, output, output.padding) if output.padding else self._ragged(spans, output)

    def _ragged(self, spans: Ints, output: Lists) -> Sequence[Any]:
        starts = edges_of(spans[:-1, t.SPAN_LENGTH])
        target = self._copy_spans(spans, starts, as_bits(storage(output.dtype).type(0)), False)
        values = self._export(
            target, output.dtype, [(size,) for size in np.diff(starts[self._edges]).tolist()]
        )
        batch, row = expand(self._sizes + 1)
        offsets = starts[self._edges[batch] + row] - starts[self._edges[batch]]
        return list(map(RaggedBatch, values, self._export_counts(offsets, self._sizes + 1)))

    def _padded(self, spans: Ints, output: Lists, padding: Padding) -> Sequence[Any]:
        lengths = spans[:-1, t.SPAN_LENGTH]
        if padding.length is None:
            widths = np.maximum.reduceat(lengths, self._edges[:-1])
        else:
            widths = np.full(len(self._sizes), padding.length)
            excess = np.maximum(lengths - padding.length, 0)
            lengths -= excess
            if padding.truncate == "left":
                spans[:-1, t.SPAN_SOURCE] += excess * output.itemsize
        target = self._copy_spans(spans, edges_of(widths.repeat(self._sizes)), padding.value, padding.left)
        values = self._export(
            target, output.dtype, list(zip(self._chunk.sizes, widths.tolist(), strict=True))
        )
        kind = LeftPaddedBatch if padding.left else PaddedBatch
        return list(map(kind, values, self._export_counts(lengths.copy(), self._sizes)))

    def _copy_spans(self, spans: Ints, starts: Ints, padding: Any, left: bool) -> Buffer:
        spans[:, t.SPAN_START] = starts
        target, table = (
            self._device.empty(int(starts[-1]) * padding.itemsize),
            self._device.upload(Buffer.of(spans)),
        )
        self._device.kernels.gather_spans(table.address, self._slots, target.address, padding, left)
        return target

    def objects(self, number: int, output: Objects) -> Sequence[Any]:
        picks = self._host_picks.view(np.int64)
        order = picks.argsort()
        segments, rows = np.divmod(picks[order], 1 << t.ROW_BITS)
        values = np.empty(self._slots, object)
        for start, stop in itertools.pairwise([0, *np.flatnonzero(np.diff(segments)) + 1, self._slots]):
            block = self._resident.blocks[segments[start]]
            try:
                values[order[start:stop]] = _python_values(
                    block.objects[number].take(rows[start:stop]), output
                )
            except (pa.ArrowException, ValueError, OverflowError) as error:
                raise DataError(
                    f"Column {shown(output.sources[0].path)} has a value in {block.piece} that Python cannot "
                    f"hold: {str(error)!r}. Correct the value, or leave the column out."
                ) from error
        kind = BytesList if output.kind == "bytes" else ValueList
        return [kind(values[start:stop].tolist()) for start, stop in itertools.pairwise(self._edges)]

    def _export_counts(self, counts: Ints, sizes: Ints) -> list[torch.Tensor]:
        return self._export(
            self._device.upload(Buffer.of(counts)), "int64", [(size,) for size in sizes.tolist()]
        )

    def _export(self, buffer: Buffer, dtype: str, shapes: list[Shape]) -> list[torch.Tensor]:
        tensors, token = self._device.export(buffer, dtype, shapes)
        self.exported.append(token)
        return tensors


def _python_values(array: pa.Array, output: Objects) -> Any:
    if output.kind == "other":
        return np.fromiter(array.to_pylist(), object, len(array))
    if isinstance(array, pa.DictionaryArray):
        array = array.dictionary_decode()
    return array.to_numpy(zero_copy_only=False)
