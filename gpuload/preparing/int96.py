"""Choosing the unit of INT96 timestamps, which name none. A data set takes them for microseconds."""

from dataclasses import replace

import pyarrow as pa

from gpuload.dataset.index import ShardIndex
from gpuload.dataset.reading import ShardReader
from gpuload.dataset.runner import FileRunner
from gpuload.dataset.scans import scan_shards
from gpuload.errors import DataError
from gpuload.parquet.footer import Footer
from gpuload.parquet.row_group import DatasetView, open_slice
from gpuload.parquet.slices import ShardSlice
from gpuload.transform.chain import TransformChain


def exact_view(index: ShardIndex, runner: FileRunner, names: tuple[str, ...]) -> DatasetView:
    """Return a view of the columns `names` that loses no digit. It has nanoseconds only where a value needs them."""
    view = index.view
    if not (times := tuple(name for name in names if pa.types.is_timestamp(view.types[name]))):
        return view
    needs_nanoseconds: dict[str, bool] = {}
    reader = ShardReader(view, times, TransformChain((), times))
    for by_shard in scan_shards(index, reader, runner, "times", _find_nanoseconds):
        for name, has_them in (item for found in by_shard for item in found.items()):
            needs_nanoseconds[name] = needs_nanoseconds.get(name, False) or has_them
    fields = [
        field.with_type(pa.timestamp("ns", field.type.tz)) if needs_nanoseconds.get(field.name) else field
        for field in view.schema
    ]
    return replace(view, schema=pa.schema(fields, view.schema.metadata), exact_times=tuple(needs_nanoseconds))


def _find_nanoseconds(reader: ShardReader, shard: ShardSlice, footer: Footer) -> dict[str, bool]:
    """For each INT96 column of a shard, say whether it has digits that the view's unit lacks."""
    found = {}
    for name in footer.file_schema.nanosecond_int96.intersection(reader.names):
        try:
            for _ in open_slice(shard, footer, replace(reader.view, exact_times=(name,)), [name]).scan([name]):
                pass
            found[name] = False
        except DataError:  # If it has another cause, it will come again when the rows are read.
            found[name] = True
    return found
