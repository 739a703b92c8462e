"""gather: shuffle and collate one chunk, from blocks straight into its batches' tensors."""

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
        self._slots = sum(chunk.sizes)
        self._picked: dict[bool, Buffer] = {}
        self.exported: list[Any] = []

    def _picks(self, device: Device) -> Buffer:
        if device.on_host not in self._picked:
            self._picked[device.on_host] = self._resident.pick(Buffer.of(self._chunk.runs), self._slots, device)
        return self._picked[device.on_host]

    def dense(self, outputs: list[Dense]) -> list[Sequence[Any]]:
        """As the others, but for all dense outputs, in one launch."""
        if not outputs:
            return []
        device, slots = self._device, self._slots
        row_bytes = [o.width * size for o in outputs for size in ([o.itemsize, 1] if o.mask else [o.itemsize])]
        targets = [device.empty(slots * size) for size in row_bytes]
        rows = [(target.address, size) for target, size in zip(targets, row_bytes, strict=True)]
        table, sources = device.upload(Buffer.of(np.array(rows))), self._resident.address("planes", device)
        segments = len(self._resident.blocks)
        device.kernels.gather_rows(
            self._picks(self._device).address, slots, table.address, len(rows), sources, segments
        )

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
            self._picks(self._device).address, self._slots, self._chunk.real, firsts, target.address
        )
        return self._export(target, "int64", [(size,) for size in self._chunk.sizes])

    def lists(self, number: int, output: Lists) -> Sequence[Any]:
        device, sizes = self._device, self._chunk.sizes
        padding = output.padding or Padding(t.RAGGED, as_bits(storage(output.dtype).type(0)), False, None)
        where = self._picks(self._device.host).address, np.array(sizes), *self._resident.lists[number]
        how = output.itemsize, padding.length or t.LONGEST, padding.truncate == "left"
        spans, counts, extents = device.host.kernels.plan_spans(*where, *how)
        table, target = (
            device.upload(Buffer.of(spans)),
            device.empty(int(spans[-1, t.SPAN_START]) * output.itemsize),
        )
        device.kernels.gather_spans(table.address, self._slots, target.address, padding.value, padding.left)

        kind: Any = LeftPaddedBatch if padding.left else PaddedBatch if output.padding else RaggedBatch
        shapes = list(zip(sizes, extents.tolist(), strict=True) if output.padding else zip(extents.tolist()))
        counted = [(size + (not output.padding),) for size in sizes]
        values = self._export(target, output.dtype, shapes)
        return list(map(kind, values, self._export(device.upload(Buffer.of(counts)), "int64", counted)))

    def objects(self, number: int, output: Objects) -> Sequence[Any]:
        picks = self._picks(self._device.host).view(np.int64)
        order = picks.argsort()
        segments, rows = np.divmod(picks[order], 1 << t.ROW_BITS)
        values = np.empty(self._slots, object)
        for start, stop in itertools.pairwise([0, *np.flatnonzero(np.diff(segments)) + 1, self._slots]):
            block = self._resident.blocks[segments[start]]
            try:
                values[order[start:stop]] = _python_values(block.objects[number], rows[start:stop], output)
            except (pa.ArrowException, ValueError, OverflowError) as error:
                raise DataError(
                    f"Column {shown(output.sources[0].path)} has a value in {block.piece} that Python cannot "
                    f"hold: {str(error)!r}. Correct the value, or leave the column out."
                ) from error
        edges = itertools.accumulate(self._chunk.sizes, initial=0)
        kind = BytesList if output.kind == "bytes" else ValueList
        return [kind(values[start:stop].tolist()) for start, stop in itertools.pairwise(edges)]

    def _export(self, buffer: Buffer, dtype: str, shapes: Sequence[Shape]) -> list[torch.Tensor]:
        tensors, token = self._device.export(buffer, dtype, shapes)
        self.exported.append(token)
        return tensors


def _python_values(array: pa.Array, rows: Any, output: Objects) -> Any:
    try:
        taken = array.take(rows)
    except pa.ArrowNotImplementedError:  # string and binary views
        return np.fromiter((array[row].as_py() for row in rows.tolist()), object, len(rows))
    if output.kind == "other":
        return np.fromiter(taken.to_pylist(), object, len(rows))
    if not isinstance(taken, pa.DictionaryArray):
        return taken.to_numpy(zero_copy_only=False)
    # Equal strings share one object, so that a chunk stays as small as its dictionary.
    used, places = np.unique(taken.indices.cast(pa.int64()).fill_null(-1).to_numpy(), return_inverse=True)
    return taken.dictionary.take(pa.array(used, mask=used < 0)).to_numpy(zero_copy_only=False)[places]
