"""PageDecoder: decodes whole row groups on the host, a group of columns at a time, and writes them into blocks."""

import functools
import threading
from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import dataclass

import cachetools
import numpy as np

from gpuload.columns.outputs import InputColumn, NumericOutput
from gpuload.columns.paths import format_column
from gpuload.decode.base import Cause, DecodeJob, DecodePlan, Decoder, DecodeResources, DecoderFailure, Fallback
from gpuload.decode.blocks import Block, BlockPart, DecodedColumn
from gpuload.decode.column_groups import group_columns
from gpuload.decode.context import LoadContext
from gpuload.decode.encode import IdEncoder
from gpuload.decode.pages.chunks import ChunkDecoder, PageError
from gpuload.decode.pages.columns import GroupReader, OpenShard
from gpuload.decode.pages.heads import HeadDecoder
from gpuload.decode.pages.scratch import Scratch
from gpuload.decode.pages.stored import StoredBytes
from gpuload.decode.pages.support import SchemaSupport
from gpuload.decode.spec import DecodeSpec
from gpuload.decode.write import write_blocks
from gpuload.device.cpu import CpuDevice
from gpuload.parquet.footer import Footer
from gpuload.parquet.row_group import open_slice
from gpuload.parquet.slices import ShardSlice
from gpuload.storage.files import file_error_context

_MOST_SCHEMAS = 8
_SCRATCH_BYTES = 32 << 20  # that are kept for reuse, for each core


@dataclass(frozen=True)
class PagePlan(DecodePlan):
    support: SchemaSupport | None = None
    group_width: int = 1


class PageDecoder(Decoder):
    name = "pages"

    def __init__(self, spec: DecodeSpec, resources: DecodeResources) -> None:
        self._spec, self._resources = spec, resources
        self._scratch, self._encoder = CpuDevice(_SCRATCH_BYTES * resources.cores), IdEncoder(CpuDevice())
        by_schema = cachetools.cached(cachetools.LRUCache(_MOST_SCHEMAS), Footer.schema_key, threading.Lock())
        self._support_for = by_schema(functools.partial(SchemaSupport, spec))
        self._readers_for = functools.lru_cache(8 * _MOST_SCHEMAS)(functools.partial(_readers, spec, self._encoder))
        numeric = spec.layout.outputs_of(NumericOutput).items()
        self._head_outputs = [number for number, one in numeric if all(c.form == "scalar" for c in one.inputs)]

    def plan(self, slices: Sequence[ShardSlice], context: LoadContext) -> list[DecodePlan]:
        plans: list[DecodePlan] = []
        for shard_slice in slices:
            with context.fetching(shard_slice.file), file_error_context(shard_slice.file):
                footer = self._resources.footers.of(shard_slice.file)
                support = self._support_for(footer)
                refused, group_width = support.judge(footer, shard_slice)
                plans.append(PagePlan(tuple(sorted(refused.items())), support, group_width))
        return plans

    def decode(self, job: DecodeJob, plan: DecodePlan, context: LoadContext) -> None:
        for shard, blocks in zip(job.slices, job.blocks, strict=True):
            on_host = [block._replace(parts={}) for block in blocks]
            with closing(self.read_groups(shard, job.outputs, plan, context)) as groups:
                for outputs, columns in groups:
                    with context.stage("pack"):
                        write_blocks(on_host, outputs, columns, context.device.host)
                    del columns  # so that the next group can use the same scratch space
            for block, decoded in zip(blocks, on_host, strict=True):
                block.parts.update(context.upload(decoded).parts)
            with context.fetching(shard.file):
                shard.file.check_unchanged()

    def decode_head(self, head: ShardSlice, context: LoadContext) -> dict[int, BlockPart]:
        if head.file.store.remote or not self._head_outputs:  # pyarrow fetches only the start of each column chunk
            return {}
        (plan,), block = self.plan([head._replace(stop=head.shard_rows)], context), Block.empty(head)
        refused = dict(plan.refused)
        if outputs := tuple(number for number in self._head_outputs if number not in refused):
            try:
                self.decode(DecodeJob([head], [[block]], outputs), plan, context)
            except DecoderFailure:  # this need not be damage: the writer may have sorted its dictionaries
                self._head_outputs = []
        return block.parts

    def read_groups(
        self, shard: ShardSlice, outputs: tuple[int, ...], plan: DecodePlan, context: LoadContext
    ) -> Generator[tuple[dict[int, NumericOutput], dict[InputColumn, DecodedColumn]], None, None]:
        """Decode a group of columns at a time, and yield it with the parts of `outputs` that it makes."""
        assert isinstance(plan, PagePlan)
        context.raise_if_stopped()
        readers = self._readers_for(plan.support, outputs, plan.group_width)
        leaves = sorted({leaf for reader in readers for leaf in reader.leaf_numbers})
        with file_error_context(shard.file, shard.group):
            # Any number of threads may fetch, but only as many as there are cores decode.
            with context.fetching(shard.file):
                footer = self._resources.footers.of(shard.file)
                row_group = open_slice(shard, footer, self._spec.view, ())
                stored = StoredBytes(shard.file, footer.leaf_ranges(shard.group, leaves), Scratch(self._scratch.empty))
            with stored, context.holding(self._resources.core_turns):
                with context.stage("decode"):
                    mask = row_group.row_mask(shard)
                    kept_rows = (
                        None if mask is None else np.flatnonzero(mask.to_numpy(zero_copy_only=False))[: shard.stop]
                    )
                chunks = (ChunkDecoder if shard.is_whole else HeadDecoder)(stored, self._scratch.empty)
                opened = OpenShard(shard, footer, chunks, kept_rows, self._scratch, context.device.host)
                for reader in readers:
                    context.raise_if_stopped()
                    yield reader.outputs, _read_group(reader, opened, context)


def _read_group(reader: GroupReader, opened: OpenShard, context: LoadContext) -> dict[InputColumn, DecodedColumn]:
    try:
        with context.stage("decode"):
            return reader.read(opened)
    except PageError as error:
        raise _failure(reader.inputs[error.column], opened.shard) from error


def _readers(
    spec: DecodeSpec, encoder: IdEncoder, support: SchemaSupport, outputs: tuple[int, ...], width: int
) -> list[GroupReader]:
    return [GroupReader(group, support, encoder) for group in group_columns(spec.layout, outputs, width)]


def _failure(failed: InputColumn, shard: ShardSlice) -> DecoderFailure:
    column = format_column(failed.path)
    if failed.conversion and failed.conversion.inner_sides:  # A null inner list is no damage, so there is no warning.
        return DecoderFailure(Fallback(Cause.UNSUPPORTED, f"{column} has irregular inner lists, such as null ones"), "")
    return DecoderFailure(
        Fallback(Cause.FAILED, f"the page decoder could not read {column}"),
        f"gpuload's page decoder could not read column {column} in {shard}, though pyarrow could. pyarrow decodes "
        "that file instead, and others like it, so batches come more slowly. Check that the file is not damaged.",
        f"The problem is in column {column}.",
    )
