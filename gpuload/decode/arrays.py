"""ArrayReader: decodes row groups into Arrow arrays, and not blocks, for the Petastorm layer."""

from collections.abc import Sequence

import pyarrow as pa

from gpuload.columns.casts import make_cast
from gpuload.columns.layout import Layout
from gpuload.columns.outputs import CastGroup, DenseOutput, InputColumn
from gpuload.decode.base import DecodeResources, DecoderFailure
from gpuload.decode.blocks import DecodedColumn
from gpuload.decode.context import LoadContext
from gpuload.decode.pages.decoder import PageDecoder
from gpuload.decode.spec import DecodeSpec
from gpuload.device.base import Buffer
from gpuload.device.cpu import CpuDevice
from gpuload.parquet.row_group import DatasetView, open_slice
from gpuload.parquet.slices import ShardSlice
from gpuload.storage.files import file_error_context

# With shorter columns, the page decoder takes more of the GIL from the training thread than its speed is worth.
_LEAST_ROWS = 50_000


class _ArrowMemory(CpuDevice):
    """Nothing bounds how many arrays the caller keeps, so they come from Arrow's pool, as pyarrow's own do."""

    def empty(self, nbytes: int) -> Buffer:
        memory = pa.allocate_buffer(nbytes)
        return Buffer(memory.address, nbytes, memory)


class ArrayReader:
    """The page decoder reads the flat integers and floats that it can, and pyarrow reads the other columns."""

    def __init__(self, view: DatasetView, names: Sequence[str], cores: int) -> None:
        self._view, self._names = view, names
        self._resources = DecodeResources(_ArrowMemory(), cores=cores, open_shards=0)
        outputs = [_unchanged_output(name, view.types[name]) for name in names if _is_plain_number(view.types[name])]
        self._outputs = range(len(outputs))
        self._decoder = PageDecoder(DecodeSpec(Layout(tuple(outputs), 1, 1, 1), view), self._resources)

    def read(self, shard: ShardSlice) -> dict[str, pa.Array]:
        """Return the columns of a whole shard. Nothing else uses their memory."""
        try:
            arrays = self._read_numbers(shard) if self._outputs and shard.shard_rows >= _LEAST_ROWS else {}
        except DecoderFailure:  # pyarrow will read the page, or say what is wrong with it
            arrays = {}
        if others := [name for name in self._names if name not in arrays]:
            with file_error_context(shard.file, shard.group):
                row_group = open_slice(shard, self._resources.footers.of(shard.file), self._view, others)
                batches = list(row_group.batches(others, row_group.rows, row_group.row_mask(shard)))
                batch = batches[0] if len(batches) == 1 else pa.concat_batches(batches)
            arrays.update(zip(batch.schema.names, batch.columns, strict=True))
        shard.file.check_unchanged()
        return arrays

    def _read_numbers(self, shard: ShardSlice) -> dict[str, pa.Array]:
        context = LoadContext(self._resources.device)
        (plan,) = self._decoder.plan([shard], context)
        refused = dict(plan.refused)
        if not (outputs := tuple(number for number in self._outputs if number not in refused)):
            return {}
        return {
            column.path[0]: _as_array(decoded, self._view.types[column.path[0]], shard.shard_rows)
            for _, columns in self._decoder.read_groups(shard, outputs, plan, context)
            for column, decoded in columns.items()
        }


def _is_plain_number(arrow_type: pa.DataType) -> bool:
    return bool(pa.types.is_integer(arrow_type) or arrow_type in (pa.float32(), pa.float64()))


def _unchanged_output(name: str, arrow_type: pa.DataType) -> DenseOutput:
    dtype = arrow_type.to_pandas_dtype().__name__
    inputs = (InputColumn((name,), "scalar", dtype),)
    group = CastGroup(make_cast(dtype, dtype, None), inputs, widths=(1,), positions=(0,))
    return DenseOutput((name,), inputs, dtype, (group,), shape=(), width=1, mask=False)


def _as_array(column: DecodedColumn, arrow_type: pa.DataType, rows: int) -> pa.Array:
    """Whatever lies in the decoder's scratch space is copied."""
    bitmap = bytearray(pa.foreign_buffer(column.validity, (rows + 7) // 8)) if column.validity else None
    values = (
        column.spare.owner
        if column.spare
        else bytearray(pa.foreign_buffer(column.address, rows * arrow_type.byte_width))
    )
    return pa.Array.from_buffers(arrow_type, rows, [bitmap and pa.py_buffer(bitmap), pa.py_buffer(values)])
