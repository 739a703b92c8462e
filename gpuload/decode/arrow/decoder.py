"""ArrowDecoder: decodes with pyarrow, writes blocks on the host, and uploads them if they belong on a GPU."""

import functools
from collections.abc import Iterator, Sequence

from gpuload.decode.arrow.columns import decoded_columns
from gpuload.decode.arrow.reader import GroupBatch, SliceReader
from gpuload.decode.base import DecodeJob, DecodePlan, Decoder, DecodeResources
from gpuload.decode.blocks import Block
from gpuload.decode.column_groups import ColumnGroup, group_columns
from gpuload.decode.context import LoadContext
from gpuload.decode.encode import IdEncoder
from gpuload.decode.spec import DecodeSpec
from gpuload.decode.write import write_blocks
from gpuload.device.cpu import CpuDevice
from gpuload.parquet.slices import ShardSlice
from gpuload.storage.files import file_error_context
from gpuload.transform.chain import TransformChain

# Decoded rows should still be in the CPU's cache when they are written, yet be worth the Python spent on each column.
BLOCK_BYTES = 4 << 20
_COLUMN_BYTES = 512 << 10


class ArrowDecoder(Decoder):
    name = "arrow"

    def __init__(self, spec: DecodeSpec, resources: DecodeResources) -> None:
        self._spec, self._resources = spec, resources
        self._reader = SliceReader(resources.footers, spec.view, resources.open_shards)
        self._encoder = IdEncoder(CpuDevice())
        self._groups_for = functools.cache(functools.partial(group_columns, spec.layout))

    def plan(self, slices: Sequence[ShardSlice], context: LoadContext) -> list[DecodePlan]:
        return [DecodePlan()] * len(slices)

    def decode(self, job: DecodeJob, plan: DecodePlan, context: LoadContext) -> None:
        if job.outputs:
            read = functools.partial(self.read_blocks, outputs=job.outputs, context=context)
            job.blocks[:] = self._resources.map_slices(read, job.slices, job.slices[0].file, context)
        else:
            job.blocks[:] = [[Block.empty(shard_slice)] for shard_slice in job.slices]

    def read_blocks(
        self, shard_slice: ShardSlice, outputs: tuple[int, ...], context: LoadContext, is_head: bool = False
    ) -> list[Block]:
        """Decode these outputs of one slice. With `is_head`, it is a shard's first few rows, and makes one block."""
        if not (groups := self._groups_for(outputs)):
            return [Block.empty(shard_slice)]
        transform = TransformChain.giving(
            (name for group in groups for name in group.names), self._spec.transform.steps
        )
        names = [transform.reads] if transform else [group.names for group in groups]
        block_bytes = max(BLOCK_BYTES, _COLUMN_BYTES * sum(map(len, names)))
        row_bytes = self._spec.layout.block_bytes * max(1, shard_slice.relative_row_size)
        row_bytes = max(row_bytes, transform.read_bytes) if transform else row_bytes
        as_objects = [column.path[0] for group in groups for column in group.objects.values()]
        # Any number of threads may fetch, but only as many as there are cores decode.
        with context.fetching(shard_slice.file), file_error_context(shard_slice.file, shard_slice.group):
            batches = self._reader.read(
                shard_slice,
                names,
                context,
                text=transform.passed_through(as_objects),
                block_rows=shard_slice.stop if is_head else max(1, int(block_bytes / row_bytes)),
                is_head=is_head,
            )
        with context.holding(self._resources.core_turns):
            transformed = self._transformed(batches, transform, shard_slice, len(groups), context)
            blocks = self._write(transformed, shard_slice, groups, context)
        with context.fetching(shard_slice.file):
            shard_slice.file.check_unchanged()
        return blocks

    def _transformed(
        self,
        batches: Iterator[GroupBatch],
        transform: TransformChain,
        shard_slice: ShardSlice,
        groups: int,
        context: LoadContext,
    ) -> Iterator[GroupBatch]:
        """Decode the batches, and apply any transform. Its result has the columns of every group."""
        while True:
            with context.stage("decode"), file_error_context(shard_slice.file, shard_slice.group):
                decoded = next(batches, None)
            if decoded is None:
                return
            if transform:
                with context.stage("transform"):
                    result = transform.apply(decoded.batch, shard_slice)
                yield from (GroupBatch(decoded.start, number, result) for number in range(groups))
            else:
                yield decoded

    def _write(
        self, batches: Iterator[GroupBatch], shard_slice: ShardSlice, groups: list[ColumnGroup], context: LoadContext
    ) -> list[Block]:
        blocks: list[Block] = []
        for start, number, batch in batches:
            group = groups[number]
            if number == 0:
                blocks.append(Block(shard_slice, start, len(batch), {}, {}))
            with context.stage("pack"), file_error_context(shard_slice.file, shard_slice.group):
                columns = decoded_columns(batch, group.inputs, shard_slice, self._encoder)
                write_blocks(blocks[-1:], group.numeric, columns, context.device.host)
                blocks[-1].objects.update({output: columns[column] for output, column in group.objects.items()})
            if group is groups[-1]:  # upload at once, so that the copy overlaps decoding and little stays pinned
                blocks[-1] = context.upload(blocks[-1])
        return blocks
