"""`read_parquet` and `gather` by pyarrow, giving real pylibcudf columns, typed by libcudf's own footer parser.

The columns are as awkward as cuDF's may be: slices at every level, with junk under nulls.
"""

import threading
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pylibcudf as plc


def install(patch, machine):
    real = SimpleNamespace(source=plc.io.SourceInfo, options=plc.io.parquet.ParquetReaderOptions)
    asked = threading.local()

    class Noting:
        """The real options check each call but cannot be read back, so the calls are noted on the way."""

        def __init__(self, inner):
            self.inner = inner

        def __getattr__(self, name):
            def call(*args):
                asked.calls[name] = args[0] if args else None
                return Noting(getattr(self.inner, name)(*args))

            return call

    def source_info(sources):
        if isinstance(sources[0], str):
            asked.calls = {"paths": sources}
        else:
            (span,) = sources
            asked.calls = {"span": (span.ptr, span.size)}  # like the real options, this keeps nothing alive
        return real.source(sources)

    def read_parquet(options, stream=None):
        assert isinstance(options.inner, real.options)
        calls = asked.calls
        assert calls["use_pandas_metadata"] is calls["use_arrow_schema"] is False
        stream = machine.by_handle(stream.__cuda_stream__()[1]) if stream else machine.stream()
        if "span" in calls:
            # cuDF fetches the footer on a stream of its own, so this read waits for nothing.
            address, size = calls["span"]
            assert not machine.find(address)[0].freed, "the source has been freed"
            contents = [machine.on_device(address)[:size].tobytes()]
        else:  # the benchmark's hand-written loader
            contents = [Path(path).read_bytes() for path in calls["paths"]]
        # Which raises, as a read would, if the files' schemas differ.
        root = plc.io.parquet_metadata.read_parquet_metadata(real.source(contents)).schema().root()
        files = list(map(pq.ParquetFile, map(pa.BufferReader, contents)))
        groups = calls.get("set_row_groups") or [range(file.num_row_groups) for file in files]
        parts = [file.read_row_group(group) for file, listed in zip(files, groups, strict=True) for group in listed]
        table = pa.concat_tables(parts)
        machine.reads.append(list(map(len, parts)))
        machine.sources += contents
        machine.read_streams.append(stream)

        pages = machine.allocate(sum(map(len, contents)) + table.nbytes, stream)  # compressed and plain
        stream.synchronize()  # cuDF waits several times, but not for its last kernels
        nodes = {node.name(): node for node in root.children()}
        found = _table(machine, stream, table, nodes)
        asked.latest = table, nodes, id(found)
        del pages
        return plc.io.TableWithMetadata(found, list(map(_names, table.schema)))

    def gather(source, numbers, policy, stream):
        table, nodes, known = asked.latest
        assert (id(source), numbers.type().id(), type(policy)) == (
            known,
            plc.TypeId.INT32,
            plc.copying.OutOfBoundsPolicy,
        )
        stream = machine.by_handle(stream.__cuda_stream__()[1])
        stream.synchronize()
        rows = machine.on_device(numbers.data().ptr)[: 4 * numbers.size()].view(np.int32)
        return _table(machine, stream, table.take(rows), nodes)

    patch.setattr(plc.copying, "gather", gather)
    patch.setattr(plc.io, "SourceInfo", source_info)
    builder = SimpleNamespace(builder=lambda source: Noting(real.options.builder(source)))
    patch.setattr(plc.io.parquet, "ParquetReaderOptions", builder)
    patch.setattr(plc.io.parquet, "read_parquet", read_parquet)


def _table(machine, stream, table, nodes):
    return plc.Table(
        [column(machine, stream, table[name].combine_chunks(), nodes[name]) for name in table.schema.names]
    )


def _names(field):
    if pa.types.is_nested(field.type) and not pa.types.is_struct(field.type):
        return field.name, [("offsets", []), _names(field.type.field(0))]
    return field.name, [_names(field.type.field(i)) for i in range(field.type.num_fields)]


def _span(machine, stream, array):
    """Device memory that will hold `array`, as pylibcudf sees memory."""
    handle = machine.allocate(max(1, array.nbytes), stream)
    target = machine.on_device(handle.ctypes.data)[: array.nbytes]
    stream.submit(lambda: np.copyto(target, array.ravel().view(np.uint8)))
    interface = {"data": (handle.ctypes.data, False), "shape": (array.nbytes,), "typestr": "|u1", "version": 3}
    return plc.gpumemoryview(SimpleNamespace(__cuda_array_interface__=interface, handle=handle))


def column(machine, stream, array, node, nullable=True):
    if pa.types.is_map(array.type):
        array = array.view(pa.list_(array.type.field(0)))
    kind = node.cudf_type() if node else plc.DataType(plc.TypeId.INT32)
    skip = 3 if machine.slices and len(array) else 0
    padded = pa.concat_arrays([array[-1:]] * skip + [array])
    valid = padded.is_valid().to_numpy(zero_copy_only=False)
    nulls, data, children = array.null_count * nullable, None, []
    if kind.id() == plc.TypeId.STRUCT:
        nodes = {child.name(): child for child in node.children()}
        # cuDF adds a struct's nulls to a required field's, but does not promise to.
        fields = [(pc.struct_field(padded, [f.name]), nodes[f.name], f.nullable) for f in array.type]
        children = [column(machine, stream, *field) for field in fields]
    elif kind.id() == plc.TypeId.LIST:
        node = node.child(0)  # the repeated group, which is itself the element unless it has only one child
        node = node.child(0) if node.num_children() == 1 else node
        offsets = pa.array(np.append(0, padded.value_lengths().fill_null(0).to_numpy().cumsum()), pa.int32())
        children = [column(machine, stream, offsets, None), column(machine, stream, padded.flatten(), node)]
    elif kind.id() == plc.TypeId.STRING and len(array):
        texts = [text or b"" for text in padded.cast(pa.large_binary()).to_pylist()]
        wide = len(array) % 2  # cuDF's offsets are 64 bits wide only for large columns
        edges = np.cumsum([0, *map(len, texts)]).astype(np.int64 if wide else np.int32)
        width = plc.DataType(plc.TypeId.INT64 if wide else plc.TypeId.INT32)
        children = [plc.Column(width, len(edges), _span(machine, stream, edges), None, 0, 0, [])]
        data = _span(machine, stream, np.frombuffer(b"".join(texts), np.uint8))
    elif len(array):
        padded = padded.cast(pa.uint8()) if padded.type == pa.bool_() else padded
        raw = np.frombuffer(padded.buffers()[1], np.uint8)[: len(padded) * padded.type.byte_width]
        size = plc.types.size_of(kind)
        assert size == padded.type.byte_width or pa.types.is_decimal(padded.type), "the stand-in does not convert"
        data = _span(machine, stream, np.where(valid[:, None], raw.reshape(len(padded), -1)[:, :size], np.uint8(99)))
    bitmap = np.packbits(np.append(valid, np.zeros(-len(valid) % 512, bool)), bitorder="little")
    return plc.Column(kind, len(array), data, _span(machine, stream, bitmap) if nulls else None, nulls, skip, children)
