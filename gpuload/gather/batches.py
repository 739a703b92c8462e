"""Turning a gathered chunk into batches: a tensor for each batch and output, handed to torch and put in dicts."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from gpuload.columns.batches import (
    BytesList,
    JaggedBatch,
    LeftPaddedBatch,
    MaskedBatch,
    PaddedBatch,
    RaggedBatch,
    ValueList,
)
from gpuload.columns.outputs import DenseOutput, JaggedFeature, ListOutput, ObjectOutput, SampleNumberOutput
from gpuload.columns.paths import format_column
from gpuload.device.base import Buffer, Fence, Shape
from gpuload.errors import DataError
from gpuload.gather.chunk import Gather
from gpuload.gather.garbage import postponed_collections

Batch = dict[str, Any]


class ReadyBatches(NamedTuple):
    batches: list[Any]  # dicts, or what `collate` has made of them
    sizes: list[int]
    fence: Fence | None


def make_batches(gather: Gather) -> ReadyBatches:
    deliverer, values_by_key = BatchDeliverer(gather), dict[str, Any]()
    with postponed_collections(len(gather.layout.outputs) * len(gather.chunk.sizes)):
        for number, output in enumerate(gather.layout.outputs):
            level = values_by_key
            for struct in output.key[:-1]:
                level = level.setdefault(struct, {})
            if output.key[-1] not in level:  # a Jagged's first feature brings the others
                level[output.key[-1]] = output.deliver(number, deliverer)
        batches = _split_by_batch(values_by_key)
    return ReadyBatches(batches, gather.chunk.sizes, gather.device.fence(deliverer.tokens))


def _split_by_batch(values_by_key: dict[str, Any]) -> list[Batch]:
    """Turn a dict of lists into a list of dicts. The key of a struct holds such a dict of its own."""
    columns = (_split_by_batch(values) if isinstance(values, dict) else values for values in values_by_key.values())
    return [dict(zip(values_by_key, batch, strict=False)) for batch in zip(*columns, strict=True)]


class BatchDeliverer:
    """Implements `OutputDeliverer`: each method returns one output's value in each batch of the chunk."""

    def __init__(self, gather: Gather) -> None:
        self.gather, self._device, self._sizes = gather, gather.device, gather.chunk.sizes
        self.tokens: list[Any] = []  # for the device's fence
        self._dense, self._lists = gather.dense(), gather.lists()
        self._shapes: dict[Shape, list[Shape]] = {}

    def export_samples(self, buffer: Buffer, dtype: str, sample_shape: Shape = ()) -> list[Any]:
        """Hand over a buffer in which every sample has the same shape."""
        if sample_shape not in self._shapes:
            self._shapes[sample_shape] = [(size, *sample_shape) for size in self._sizes]
        return self.export(buffer, dtype, self._shapes[sample_shape])

    def dense(self, number: int, output: DenseOutput) -> list[Any]:
        part, shape = self._dense[number], output.shape
        values = self.export_samples(part.values, output.dtype, shape)
        return list(map(MaskedBatch, values, self.export_samples(part.mask, "bool", shape))) if part.mask else values

    def lists(self, number: int, output: ListOutput) -> list[Any]:
        values, counts, extents = self._lists[number]
        counts = self._device.upload(counts)
        if not output.padding:
            offsets = self.export(counts, "int64", [(rows + 1,) for rows in self._sizes])
            shapes = [(items, *output.item_shape) for items in extents]
            return list(map(RaggedBatch, self.export(values, output.dtype, shapes), offsets))
        sizes_and_widths = zip(self._sizes, extents, strict=True)
        shapes = [(size, width, *output.item_shape) for size, width in sizes_and_widths]
        padded = self.export(values, output.dtype, shapes)
        lengths = self.export_samples(counts, "int64")
        return list(map(LeftPaddedBatch if output.padding.left else PaddedBatch, padded, lengths))

    def jagged(self, output: JaggedFeature) -> list[Any]:
        members = self.gather.layout.outputs_of(JaggedFeature).items()
        features = {number: one for number, one in members if one.key == output.key and not one.is_weight}
        weights = {number: one for number, one in members if one.key == output.key and one.is_weight}
        values, lengths, offsets, counts = self.gather.jagged(features)
        names, shapes = [feature.name for feature in features.values()], [(sum(by_feature),) for by_feature in counts]
        batch_rows, weight_tensors = self._sizes, [None] * len(shapes)
        if weights:
            gathered, is_cut = self.gather.jagged(weights), any(one.max_length for one in weights.values())
            # Cutting or joining lists would hide a difference.
            if is_cut or self.gather.joins_rows or not np.array_equal(gathered.lengths, lengths):
                self._check_weights(features, weights)
            weight_tensors = self.export(gathered.values, "float32", shapes)
        upload = self._device.upload
        fields = zip(
            self.export(values, output.dtype, shapes),
            weight_tensors,
            self.export(upload(Buffer.of(lengths)), "int64", [(len(names) * rows,) for rows in batch_rows]),
            self.export(upload(Buffer.of(offsets)), "int64", [(len(names) * rows + 1,) for rows in batch_rows]),
            batch_rows,
            strict=True,
        )
        return [
            JaggedBatch(ValueList(names), *batch, None, None, ValueList(by_feature))
            for batch, by_feature in zip(fields, counts, strict=True)
        ]

    def objects(self, number: int, output: ObjectOutput) -> list[Any]:
        values = self.gather.objects(number, output)
        container = BytesList if output.value_type == "bytes" else ValueList
        batches = itertools.pairwise(itertools.accumulate(self._sizes, initial=0))
        return [container(values[start:stop].tolist()) for start, stop in batches]

    def sample_numbers(self, number: int, output: SampleNumberOutput) -> list[Any]:
        if output.is_seed:
            return self.export_samples(self.gather.seeds(number, output.seed_bits), "int64")
        return self.export_samples(self.gather.sample_numbers(number, is_seed=False), "int64")

    def source_numbers(self) -> list[Any]:
        return self.export_samples(self.gather.source_numbers(), "int64")

    def export(self, buffer: Buffer, dtype: str, shapes: Sequence[Shape]) -> list[Any]:
        """Hand over a buffer as one tensor for each batch."""
        tensors, token = self._device.export(buffer, dtype, shapes)
        self.tokens.append(token)
        return tensors

    def _check_weights(self, features: Mapping[int, JaggedFeature], weights: Mapping[int, JaggedFeature]) -> None:
        """Name the block in which some list has more or fewer weights than values."""
        for (number, feature), (weight_number, weight) in zip(features.items(), weights.items(), strict=True):
            if weight_number in self.gather.tables.checked_weights:
                continue
            for block in self.gather.tables.blocks:
                ours, theirs = block.parts[number].offsets, block.parts[weight_number].offsets
                if ours and theirs and not np.array_equal(ours.view(np.int64), theirs.view(np.int64)):
                    raise DataError(
                        f"Column {format_column(weight.column.path)} does not have a weight for each value of "
                        f"{format_column(feature.column.path)} in {block.shard_slice}. Their lists must be equally "
                        "long."
                    )
            self.gather.tables.checked_weights.add(weight_number)
