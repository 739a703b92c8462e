"""DecoderChain: gives each output to the first decoder that accepts it, and falls back if that one fails."""

import itertools
from collections.abc import Sequence

from gpuload.columns.outputs import NumericOutput
from gpuload.decode.arrow.decoder import ArrowDecoder
from gpuload.decode.base import Cause, DecodeJob, DecodePlan, Decoder, DecodeResources, DecoderFailure, Fallback
from gpuload.decode.blocks import Block
from gpuload.decode.context import LoadContext
from gpuload.decode.spec import DecodeSpec
from gpuload.device.choose import is_out_of_memory
from gpuload.errors import DataError, DeviceError, Error, is_from_user_function, one_line
from gpuload.parquet.slices import ShardSlice

_Plans = dict[Decoder, DecodePlan]  # in order of preference


class DecoderChain:
    """Decodes the rows of one data set into blocks. pyarrow comes last, and accepts every output."""

    def __init__(
        self,
        spec: DecodeSpec,
        resources: DecodeResources,
        preferred: Sequence[Decoder] = (),
        *,
        required: str | None = None,
        passed_over: Fallback | None = None,
    ) -> None:
        """The decoder named `required` may not fall back. `passed_over` says why a better decoder is not listed."""
        self.spec, self.resources, self._required = spec, resources, required
        self._arrow = ArrowDecoder(spec, resources)
        self._decoders = [*preferred, self._arrow]
        self._outputs = {number: passed_over for number, output in enumerate(spec.layout.outputs) if output.inputs}
        self._failed: dict[DecodePlan, DecodePlan] = {}  # each plan that has failed, and the one that replaces it

    def load(self, slices: Sequence[ShardSlice], context: LoadContext) -> list[list[Block]]:
        """Return the blocks of each slice."""
        # In stored order, so that nothing relies on a decoder keeping any other: cuDF 26.6 does not promise to.
        ordered, blocks = sorted(slices), dict[ShardSlice, list[Block]]()
        plans = zip(*(decoder.plan(ordered, context) for decoder in self._decoders), strict=True)
        for shared_plans, pairs in itertools.groupby(zip(ordered, plans, strict=True), lambda pair: pair[1]):
            alike = [shard_slice for shard_slice, _ in pairs]
            by_decoder = dict(zip(self._decoders, shared_plans, strict=True))
            blocks.update(zip(alike, self._decode(alike, by_decoder, context), strict=True))
        return [blocks[shard_slice] for shard_slice in slices]

    def load_head(self, shard_slice: ShardSlice, context: LoadContext) -> list[Block]:
        """Load the first few rows of a shard, and fetch little more than those."""
        parts = self._decoders[0].decode_head(shard_slice, context)
        others = tuple(number for number in self._outputs if number not in parts)
        (block,) = self._arrow.read_blocks(shard_slice, others, context, is_head=True)
        return [block._replace(parts=block.parts | parts)]

    def _decode(self, slices: list[ShardSlice], plans: _Plans, context: LoadContext) -> list[list[Block]]:
        plans = {decoder: self._failed.get(plan, plan) for decoder, plan in plans.items()}
        assigned, blocks = self._assign(plans, slices[0]), [list[Block]() for _ in slices]
        for decoder in reversed(self._decoders):
            if assigned[decoder] or decoder is self._arrow:
                job = DecodeJob(slices, blocks, tuple(assigned[decoder]))
                if failure := self._try(decoder, job, plans[decoder], context):
                    blocks.clear()  # all are decoded again: rows in a wrong order would pass in a column of one value
                    return self._fall_back(slices, plans, decoder, failure, context)
        context.report.decoders.update(
            (self.spec.layout.outputs[number].key[0], f"{decoder.name}: {why.reason}" if why else decoder.name)
            for decoder, outputs in assigned.items()
            for number, why in outputs.items()
        )
        return blocks

    def _assign(self, plans: _Plans, first: ShardSlice) -> dict[Decoder, dict[int, Fallback | None]]:
        """Give each decoder its outputs, each with the reason why the decoder before it refused."""
        assigned, remaining = {}, self._outputs
        for decoder, plan in plans.items():
            refused = dict(plan.refused)
            assigned[decoder] = {number: why for number, why in remaining.items() if number not in refused}
            remaining = {number: refused[number] for number in remaining if number in refused}
            if decoder.name == self._required:
                for number, why in plan.refused:
                    if self._must_decode(number, why):
                        raise _cannot_decode(decoder, first, why.reason)
        return assigned

    def _must_decode(self, number: int, why: Fallback) -> bool:
        """A required decoder owes only numbers. A lone column that the file does not store needs no decoding."""
        output = self.spec.layout.outputs_of(NumericOutput).get(number)
        return output is not None and not (why.cause is Cause.NOT_STORED and len(output.inputs) == 1)

    def _try(self, decoder: Decoder, job: DecodeJob, plan: DecodePlan, context: LoadContext) -> DecoderFailure | None:
        try:
            decoder.decode(job, plan, context)
        except DecoderFailure as failure:
            if decoder.name != self._required:
                return DecoderFailure(failure.fallback, failure.warning, failure.hint)  # its traceback holds no buffers
            error = failure.__cause__ or failure
            if isinstance(error, Error) or is_out_of_memory(error) or is_from_user_function(error):
                raise error from error.__cause__
            raise _cannot_decode(decoder, job.slices[0], one_line(error)) from error
        return None

    def _fall_back(
        self, slices: list[ShardSlice], plans: _Plans, decoder: Decoder, failure: DecoderFailure, context: LoadContext
    ) -> list[list[Block]]:
        refused = dict.fromkeys(self._outputs, failure.fallback) | dict(plans[decoder].refused)
        replacement = DecodePlan(tuple(refused.items()))
        try:
            blocks = self._decode(slices, plans | {decoder: replacement}, context)
        except DataError as error:  # the file is at fault, and not the decoder
            error.args = (f"{error} {failure.hint}".rstrip(),)
            raise
        # Memory may be free again for the next load. Any other failure would repeat on files that are written alike.
        is_news = (
            failure.fallback.cause is Cause.OUT_OF_MEMORY
            or self._failed.setdefault(plans[decoder], replacement) is replacement
        )
        if is_news and failure.warning:
            context.report.warnings.append(failure.warning)
        return blocks


def _cannot_decode(decoder: Decoder, shard_slice: ShardSlice, reason: str) -> DeviceError:
    return DeviceError(
        f"decoder={decoder.name!r} cannot decode {shard_slice}: {reason}. Pass decoder='auto', which sends such "
        "columns through pyarrow."
    )
