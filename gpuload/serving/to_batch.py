"""to_batch: writes a table into a block, and gathers that in order, as a loader does with a row group."""

from typing import Any, cast

import numpy as np
import pyarrow as pa
import torch

from gpuload.columns.layout import Layout
from gpuload.columns.outputs import NumericOutput, ObjectOutput
from gpuload.columns.resolve import Columns, columns_as_dict
from gpuload.decode.arrow.columns import decoded_columns
from gpuload.decode.blocks import Block
from gpuload.decode.load import LoadedSlice, SampleSlice
from gpuload.decode.write import write_blocks
from gpuload.device.choose import device_name, find_device
from gpuload.device.cpu import CpuDevice
from gpuload.device.stream import GpuStream
from gpuload.errors import DataError, OptionTypeError
from gpuload.gather.batches import make_batches
from gpuload.gather.chunk import Gather
from gpuload.gather.tables import GatherTables, LoadedWindows, Segment
from gpuload.parquet.slices import ShardSlice
from gpuload.plan.order import ShardSpan, Window
from gpuload.plan.schedule import Chunk
from gpuload.serving.plans import plan_for
from gpuload.serving.tables import WHERE, read_table
from gpuload.storage.files import File

_HOST = CpuDevice()


class _GivenRows(ShardSlice):
    """Stands for the row group that errors name."""

    __slots__ = ()

    def __str__(self) -> str:
        return WHERE


def to_batch(
    table: Any,
    columns: Columns,
    *,
    device: str | int | torch.device = "cpu",
    fill: float | None = None,
    schema: pa.Schema | None = None,
) -> dict[str, Any]:
    """Return the batch that a loader with these `columns` would make of the rows of `table`, in order.

    Args:
        table: an Arrow table or record batch, a pandas or Polars frame, a dict of columns, or a list of rows as dicts.
        columns: as for `Loader`. A vocabulary is read in the first call, so do not change it afterwards.
        device: where the tensors arrive. They are always made on the CPU, whose kernels give the same bits as a GPU's.
        fill: as for `Loader`.
        schema: the training data's `Dataset.schema`. Globs match its columns, and the table's are converted to its
            types, so the batch has the same form whatever types the table has.
    """
    if not isinstance(schema, pa.Schema | None):
        raise OptionTypeError(f"schema must be a pyarrow.Schema, such as Dataset.schema; got {schema!r:.100}.")
    gpu, specs = find_device(device_name(device)), columns_as_dict(columns)
    plan = plan_for(specs, fill, schema)
    given = read_table(table, plan.is_read, plan.types)
    if not (rows := len(given.batch)):
        raise DataError(f"There are no rows in {WHERE}, and a batch needs at least one.")
    table_plan = plan.for_table(specs, given.batch)
    layout, block = table_plan.layout, Block.empty(_GivenRows(cast(File, None), 0, 0, rows, 0, rows, 0))

    decoded = decoded_columns(table_plan.conformed(given), table_plan.inputs, block.shard_slice, plan.encoder)
    write_blocks([block], layout.outputs_of(NumericOutput), decoded, _HOST)
    block.objects.update({number: decoded[one.inputs[0]] for number, one in layout.outputs_of(ObjectOutput).items()})
    batch = _gather_in_order(block, layout)
    if gpu is not None:  # The copies go on the caller's current stream, so they need no fence.
        batch, _ = GpuStream(gpu).adopt(batch)
    return batch


def _gather_in_order(block: Block, layout: Layout) -> dict[str, Any]:
    rows = block.rows
    window = Window(lane=0, size=rows, key=None, spans=[ShardSpan(0, 0, rows, 0, rows)])
    loaded = LoadedWindows([window], [[LoadedSlice(SampleSlice.of_rows(block.shard_slice), [block])]], layout, _HOST)
    tables = GatherTables(loaded, lambda _: [Segment(0, rows, 0, block)])
    one_run = np.array([(0, 0, 0), (rows, 0, 0)])
    chunk = Chunk(epoch=0, sizes=[rows], real_samples=rows, windows=[window], runs=one_run)
    return cast(dict[str, Any], make_batches(Gather(tables, chunk)).batches[0])
