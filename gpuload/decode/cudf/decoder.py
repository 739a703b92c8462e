"""CudfDecoder: decodes many row groups in each call, straight into GPU memory."""

import itertools
from collections.abc import Sequence
from contextlib import ExitStack
from typing import cast

from gpuload.columns.outputs import NumericOutput
from gpuload.decode.base import Cause, DecodeJob, DecodePlan, Decoder, DecodeResources, DecoderFailure, Fallback
from gpuload.decode.context import LoadContext
from gpuload.decode.cudf.calls import CudfCall, prepare_call
from gpuload.decode.cudf.empty_dictionaries import rejected_chunks
from gpuload.decode.cudf.reader import CudfReader
from gpuload.decode.cudf.support import CudfPlan, plan_file, why_too_large
from gpuload.decode.cudf.verify import check_against_pyarrow
from gpuload.decode.spec import DecodeSpec
from gpuload.decode.write import write_blocks
from gpuload.device.choose import is_out_of_memory
from gpuload.device.cuda import CudaDevice
from gpuload.errors import one_line
from gpuload.parquet.slices import ShardSlice
from gpuload.storage.files import File, file_error_context
from gpuload.threads import thread_map


class CudfDecoder(Decoder):
    name = "cudf"

    def __init__(self, spec: DecodeSpec, resources: DecodeResources) -> None:
        self._spec, self._resources = spec, resources
        self._reader = CudfReader(cast(CudaDevice, resources.device))
        self._numeric = spec.layout.outputs_of(NumericOutput)
        self._file_plans: dict[File, CudfPlan] = {}
        self._rejected_chunks: dict[File, dict[int, set[int]]] = {}  # only for the files that have some
        self._distinct_plans: dict[CudfPlan, CudfPlan] = {}  # so that a million alike files share one object
        self._verified: set[tuple[CudfPlan, bool]] = set()  # with whether the call had several row groups

    def plan(self, slices: Sequence[ShardSlice], context: LoadContext) -> list[DecodePlan]:
        new_files = list(dict.fromkeys(one.file for one in slices if one.file not in self._file_plans))
        with context.fetching(slices[0].file):  # remote footers are fetched side by side
            thread_map("gpuload-fetch", self._resources.threads_for(slices[0].file), self._plan_file, new_files)
        return list(map(self._plan_slice, slices))

    def decode(self, job: DecodeJob, plan: DecodePlan, context: LoadContext) -> None:
        assert isinstance(plan, CudfPlan)
        with ExitStack() as staged:
            staged.enter_context(context.holding(self._resources.staging_turns))
            context.raise_if_stopped()
            call = self._prepare(job, plan, context)
            try:
                with context.holding(self._resources.cudf_turns):
                    context.raise_if_stopped()
                    self._read_into_blocks(call, job, plan, context)
                del call  # before another call takes its room
                staged.close()
                self._verify_once(job, plan, context)
            except Exception as error:
                if context.stop.is_set():
                    raise
                raise _failure(error, job.slices[0].file) from error

    def _prepare(self, job: DecodeJob, plan: CudfPlan, context: LoadContext) -> CudfCall:
        """An error here is not cuDF's, so only a lack of memory sends the job to pyarrow."""
        file = job.slices[0].file
        try:
            call = prepare_call(job.slices, plan, self._spec.view, self._resources, context)
        except Exception as error:
            if is_out_of_memory(error):
                raise _failure(error, file) from error
            raise
        with context.fetching(file):
            files = list({shard_slice.file for shard_slice in job.slices})
            thread_map("gpuload-fetch", self._resources.threads_for(file), File.check_unchanged, files)
        return call

    def _plan_file(self, file: File) -> None:
        with file_error_context(file):
            plan = plan_file(self._spec, footer := self._resources.footers.of(file))
            if rejected := rejected_chunks(footer, plan.leaves):
                self._rejected_chunks[file] = rejected
        self._file_plans[file] = self._distinct_plans.setdefault(plan, plan)

    def _plan_slice(self, shard_slice: ShardSlice) -> DecodePlan:
        file = shard_slice.file
        plan, footer = self._file_plans[file], self._resources.footers.of(file)
        if rejected_leaves := self._rejected_chunks.get(file, {}).get(shard_slice.group):
            with file_error_context(file):
                plan = plan_file(self._spec, footer, rejected_leaves)
            plan = self._distinct_plans.setdefault(plan, plan)
        if why := why_too_large(plan, footer, shard_slice):
            return DecodePlan(tuple((dict.fromkeys(self._numeric, why) | dict(plan.refused)).items()))
        return plan

    def _read_into_blocks(self, call: CudfCall, job: DecodeJob, plan: CudfPlan, context: LoadContext) -> None:
        transform, where = self._spec.transform, str(job.slices[0])
        if len(job.slices) > 1:
            where += f", or in one of the {len(job.slices) - 1} that were read with it"
        with ExitStack() as tables:
            with context.stage("decode"):
                table = tables.enter_context(self._reader.read(call)).renamed(plan.renames)
            if transform:
                table = tables.enter_context(self._reader.transformed(transform.steps[0], table, where, context))
            with context.stage("decode"):
                columns = self._reader.decoded_columns(table, dict(plan.types), where)
            with context.stage("pack"):
                outputs = {number: self._numeric[number] for number in job.outputs}
                write_blocks(list(itertools.chain(*job.blocks)), outputs, columns, context.device)

    def _verify_once(self, job: DecodeJob, plan: CudfPlan, context: LoadContext) -> None:
        """Check the first call for each kind of file. Its last row group shows that they all came in order."""
        if (kind_of_call := (plan, len(job.slices) > 1)) not in self._verified:
            with context.stage("decode"):
                for blocks in job.blocks[:1] + job.blocks[1:][-1:]:
                    check_against_pyarrow(blocks[0], job.outputs, self._spec, context)
            self._verified.add(kind_of_call)


def _failure(error: Exception, file: File) -> DecoderFailure:
    if is_out_of_memory(error):  # RMM cannot use what torch keeps idle, so pyarrow may find room where cuDF did not
        return DecoderFailure(
            Fallback(Cause.OUT_OF_MEMORY, "cuDF failed: it ran out of memory"),
            "cuDF ran out of GPU memory, so pyarrow decodes whenever it does. It cannot use the memory that torch "
            "keeps idle: call torch.cuda.empty_cache() before a pass, lower memory_limit, or pass decoder='arrow'.",
        )
    return DecoderFailure(
        Fallback(Cause.FAILED, f"cuDF failed: {one_line(error)}"),
        f"cuDF failed on {file.path!r}: {one_line(error)}. pyarrow decodes that file instead, and others written like "
        "it, so the batches are right but come more slowly. Please report this with the output of `gpuload doctor`.",
    )
