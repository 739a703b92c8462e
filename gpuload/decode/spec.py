"""DecodeSpec: everything that decides what the blocks of one data set hold."""

from collections import defaultdict
from typing import NamedTuple

import pyarrow as pa

from gpuload.columns.layout import Layout
from gpuload.parquet.row_group import DatasetView
from gpuload.transform.chain import TransformChain


class DecodeSpec(NamedTuple):
    layout: Layout  # of a block, with the sizes of one row
    view: DatasetView
    transform: TransformChain = TransformChain((), ())  # gives the columns of `layout`
    counted: TransformChain = TransformChain((), ())  # gives the columns by which samples were counted

    @property
    def transforms_on_gpu(self) -> bool:
        return any(step.format == "cudf" for step in self.transform.steps)

    @property
    def transforms_on_host(self) -> bool:
        return any(step.format != "cudf" for step in self.transform.steps)

    def with_timestamp_units(self) -> "DecodeSpec":
        """Decode a timestamp column in nanoseconds only if some output wants those.

        Otherwise one file of nanoseconds would make another file's year 9999 overflow, and INT96 could not give them.
        The columns of filters, and those of `counted`, keep the type in which samples were counted.
        """
        schema, wanted = self.view.schema, self._wanted_units()
        for name in wanted.keys() - {*self.view.selection.reads, *self.counted.reads}:
            stored = self.view.types[name]
            # An output that wants the data set's own unit does not convert, so that unit must stay.
            if stored.unit not in wanted[name] and "ns" in (stored.unit, *wanted[name]):
                retyped = schema.field(name).with_type(pa.timestamp("us" if stored.unit == "ns" else "ns", stored.tz))
                schema = schema.set(schema.get_field_index(name), retyped)
        return self._replace(view=DatasetView(schema, self.view.selection, tuple(wanted)))

    def _wanted_units(self) -> dict[str, set[str]]:
        """For each timestamp column that is read, the units that its readers want."""
        timestamps = {name: stored for name, stored in self.view.types.items() if pa.types.is_timestamp(stored)}
        wanted = defaultdict[str, set[str]](set)
        for step in self.transform.steps:
            for name in (name for name in step.reads if name in timestamps):
                wanted[name].add(step.time_types.get(name, timestamps[name]).unit)
            timestamps = {
                name: timestamps[name] for name in timestamps if step.passthrough and name not in step.results
            }
        for column in (column for output in self.layout.outputs for column in output.inputs):
            if (name := column.path[0]) in timestamps:
                wanted[name].add((column.conversion and column.conversion.unit) or timestamps[name].unit)
        return wanted
