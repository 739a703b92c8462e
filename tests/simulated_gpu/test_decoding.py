"""What goes through cuDF, what does not, and what happens when it is wrong."""

import datetime
from decimal import Decimal
from importlib import metadata

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pylibcudf as plc
import pytest

import gpuload as gl
from gpuload.decode.cudf import calls, decoder, empty_dictionaries, reader, support
from gpuload.selftest import every_kind, loaders
from tests.bucket import Bucket
from tests.parquet.test_spark_vectors import VECTOR, dense, sparse
from tests.support import flat, ids, refused, write, write_at, write_shards

pytestmark = pytest.mark.usefixtures("machine")


def decoders(path, **options):
    """Having checked that the batches are the CPU's."""
    whole = {"columns": None, "lanes": 1, "shuffle_window": "auto"}
    return loaders.compare_with_cpu(0, path, 4, **whole | options).decoders


@pytest.mark.parametrize("slices", [True, False])
def test_stats_say_which_output_went_where_and_why(machine, table, slices):
    machine.slices = slices
    stats = loaders.compare_with_cpu(0, table, 13)
    assert {key: used for key, used in stats.decoders.items() if used != ["cudf"]} == {
        "half": ["arrow: 'half' is halffloat, which cuDF gives as another type"],
        "coarse_clock": ["arrow: 'coarse_clock' is time32[ms], which cuDF gives as another type"],
        "huge": ["arrow: 'huge' is decimal256(50, 2) stored as FIXED_LEN_BYTE_ARRAY, which cuDF gives as a string"],
        "rescaled": [
            "arrow: 'when' is stored in another unit of time, and the host converts it; unit= can name the stored one"
        ],
        "point": ["arrow: Python values are made on the host", "cudf"],
        **{key: ["arrow: Python values are made on the host"] for key in ("text", "blob", "nested")},
    }
    assert set(stats.decoders) == set(every_kind.COLUMNS) - {"index", "seed", "short_seed"}
    assert "arrow decoded 'half': 'half' is halffloat" in str(stats)
    assert "cudf decoded 'capped', 'category', 'clock'" in str(stats)


@pytest.mark.parametrize("written", [{}, {"store_decimal_as_integer": True, "version": "1.0"}, {"store_schema": False}])
def test_the_types_that_we_expect_are_those_of_libcudf_s_footer_parser(tmp_path, written):
    kinds = [pa.timestamp(unit, zone) for unit in ("s", "ms", "us", "ns") for zone in (None, "UTC")]
    kinds += [pa.date32(), pa.date64(), pa.time64("us"), pa.time64("ns"), pa.duration("ns"), pa.uint32()]
    kinds += [pa.decimal128(digits, digits // 2) for digits in range(1, 39)] + [pa.decimal256(20, 3)]
    values = {f"c{i}": pa.array([0, None], kind) for i, kind in enumerate(kinds)}
    values["dictionary"] = pa.array([5, 5]).dictionary_encode()
    values["large"] = pa.array([[True], None], pa.large_list(pa.bool_()))
    path, columns = write(tmp_path, values, **written), {}
    for field in pq.read_schema(path):  # as they are stored, since the host converts units and checks long decimals
        options = (
            {"dtype": "float64"} if pa.types.is_decimal(field.type) else {"unit": getattr(field.type, "unit", None)}
        )
        columns[field.name] = field.name if field.name == "large" else gl.Column(field.name, **options)
    assert set(flat(decoders(path, columns=columns, fill=0).values())) == {"cudf"}


def test_what_the_host_must_convert_or_check_does_not_go_through_cudf(tmp_path):
    values = {
        "ns": pa.array([1000, 2000], pa.timestamp("ns")),
        "long": pa.array([1, 2], pa.decimal128(30, 2)),
        "nested": [[[1], [2]], [[3], [4]]],
        "tensor": pa.FixedShapeTensorArray.from_numpy_ndarray(np.arange(12).reshape(2, 2, 3).transpose(0, 2, 1)),
    }
    columns = {name: name for name in values} | {"nested": gl.Column("nested", shape=(2, 1)), "id": "id"}
    used = decoders(write(tmp_path, values), columns=columns)
    assert {name for name, (decoder,) in used.items() if decoder == "cudf"} == {"id"}


@pytest.mark.parametrize("slices", [True, False])
def test_cudf_reads_only_the_wanted_fields_of_a_list_and_both_sides_of_a_map(machine, tmp_path, slices):
    machine.slices = slices
    event = {"item": 1, "note": "long", "at": {"x": 0.5, "y": 2}, "tags": [3]}
    values = {
        "events": [[event, None], None, [], [{"item": 4}, event]] * 3,
        "scores": pa.array([[(1, 2), (3, None)], [], None, [(5, 6)]] * 3, pa.map_(pa.int8(), pa.int64())),
        "places": pa.array([[(1, {"x": 2})]] * 12, pa.map_(pa.int8(), pa.struct({"x": pa.int8()}))),
    }
    columns = {"item": ("events", "item"), "y": ("events", "at", "y"), "scores": ("scores", "value")}
    on_host = {"tags": gl.Ragged(("events", "tags"), shape=1), "x": ("places", "value", "x")}
    used = decoders(write(tmp_path, values, 5), columns=columns | on_host, fill=-1)
    assert {name for name, (decoder,) in used.items() if decoder == "cudf"} == set(columns)
    row = pq.read_table(pa.BufferReader(machine.sources[0])).to_pylist()[0]
    assert row == {"events": [{"item": 1, "at": {"y": 2}}, None], "scores": [(1, 2), (3, None)]}


def test_many_row_groups_are_decoded_in_one_call(machine, tmp_path):
    assert decoders(write_shards(tmp_path, [5] * 12, [5] * 12), shuffle_window=60) == {"id": ["cudf"]}
    assert machine.reads[0] == [5] * 12
    stored_ids = pq.read_table(pa.BufferReader(machine.sources[0]))["id"].to_pylist()
    assert {row // 60 for row in stored_ids} == {0, 1}  # both files


def test_cudf_is_only_ever_asked_for_row_groups_in_stored_order(machine, tmp_path):
    decoders(write_shards(tmp_path, [3, 5, 2] * 10), shuffle_window=20, epochs=2)
    assert max(map(len, machine.reads)) > 2
    stored_ids = [pq.read_table(pa.BufferReader(source))["id"].to_pylist() for source in machine.sources]
    assert all(rows == sorted(rows) for rows in stored_ids)


def test_cudf_gets_only_the_wanted_leaves_and_in_file_order(machine, tmp_path):
    path = write(tmp_path, {"a": [1], "unused": [2], "s": [{"x": 3, "blob": b"large", "y": 4}], "z": [[5]]})
    decoders(path, columns={"z": "z", "y": ("s", "y"), "x": ("s", "x"), "a": "a"}, decoder="cudf")
    (row,) = pq.read_table(pa.BufferReader(machine.sources[0])).to_pylist()
    assert repr(row) == repr({"a": 1, "s": {"x": 3, "y": 4}, "z": [5]})


@pytest.mark.parametrize("written", [{"compression": None}, {"compression": None, "write_page_checksum": True}, {}])
@pytest.mark.parametrize("is_old", [True, False])
def test_an_empty_dictionary_page_goes_alone_through_pyarrow_on_26_6(machine, tmp_path, monkeypatch, written, is_old):
    monkeypatch.setattr(empty_dictionaries, "_ARE_REJECTED", is_old)
    path = write(tmp_path, {"x": [0.5] * 4 + [None] * 4 + [1.5] * 4}, 4, **written)
    used = decoders(path)
    given = [pq.read_table(pa.BufferReader(source)).column_names for source in machine.sources]
    if is_old and written:  # Snappy turns no bytes into one
        reason = "arrow: 'x' has an empty dictionary page in a row group, which cuDF reads only from 26.8 on"
        assert used == {"x": [reason, "cudf"], "id": ["cudf"]}
        assert list(map(set, given)) == [{"x", "id"}, {"id"}, {"x", "id"}]
    else:
        assert (used, len(given)) == ({"x": ["cudf"], "id": ["cudf"]}, 1)


def test_the_release_that_rejects_empty_dictionary_pages_is_recognised():
    (package,) = metadata.packages_distributions()["pylibcudf"]
    assert metadata.version(package).startswith("26.6.") == empty_dictionaries._ARE_REJECTED


def test_when_only_cudf_runs_out_of_memory_pyarrow_takes_that_call(data, monkeypatch):
    read, calls = plc.io.parquet.read_parquet, []

    def short_at_first(options, stream):
        calls.append(1)
        if len(calls) == 1:
            raise MemoryError("std::bad_alloc: out_of_memory")
        return read(options, stream)

    monkeypatch.setattr(plc.io.parquet, "read_parquet", short_at_first)
    with pytest.warns(gl.LoaderWarning, match="cuDF ran out of GPU memory.*decoder='arrow'"):
        assert decoders(data, shuffle_window=20, workers=1)["id"] == [
            "arrow: cuDF failed: it ran out of memory",
            "cudf",
        ]


def test_files_that_are_laid_out_differently_get_calls_of_their_own(machine, tmp_path):
    table = pa.table({"id": [0, 1], "list": [[1], [2, 3]]})
    pq.write_table(table, tmp_path / "a.parquet")
    pq.write_table(table.select(["list", "id"]), tmp_path / "b.parquet")
    pq.write_table(table, tmp_path / "c.parquet", use_compliant_nested_type=False)
    assert decoders(tmp_path) == {"id": ["cudf"], "list": ["cudf"]}
    assert machine.reads == [[2]] * 3


def test_names_with_dots_are_plain_names(tmp_path):
    path = write(tmp_path, {"a": [{"b": 1, "c": 2}], "a.b": [[3]], "x.1": [4]})
    columns = {"field": ("a", "b"), "column": "a.b", "other": ("a", "c"), "x": "x.1"}
    assert set(flat(decoders(path, columns=columns).values())) == {"cudf"}


def test_lists_and_columns_with_no_values(tmp_path):
    kind = pa.list_(pa.decimal128(5, 1))
    path = write(tmp_path, {"empty": pa.array([[], None, []], kind), "null": pa.array([None] * 3, pa.float32())})
    assert set(flat(decoders(path).values())) == {"cudf"}


def hadoop_lz4(tmp_path):
    """Only the footer's codec is changed: pyarrow tries both framings."""
    path = write(tmp_path, {"x": np.arange(9)}, compression={"x": "lz4", "id": "lz4"})
    path.write_bytes(path.read_bytes().replace(b"\x01x\x15\x0e", b"\x01x\x15\x0a"))
    return path


def int96(tmp_path):
    return write(tmp_path, {"x": [datetime.datetime(9999, 1, 1)] * 9}, use_deprecated_int96_timestamps=True)


@pytest.mark.parametrize(
    ("make", "spec", "why"),
    [
        (hadoop_lz4, "x", "'x' is compressed with LZO or Hadoop-framed LZ4"),
        (int96, "x", "'x' is INT96"),
        (
            lambda path: write(path, {"x": [Decimal(2**60 + 1)]}),
            gl.Column("x", dtype="int64"),
            "'x' is a decimal bound",
        ),
    ],
)
def test_what_cudf_would_refuse_or_change_goes_through_pyarrow_unless_it_is_insisted_on(tmp_path, make, spec, why):
    path, columns = make(tmp_path), {"id": "id", "x": spec}
    found = decoders(path, columns=columns)
    assert (found["id"], found["x"][0][: len(why) + 7]) == (["cudf"], f"arrow: {why}")
    with refused(RuntimeError, f"cannot decode row group 0 of .*data.parquet.*: {why}.* Pass decoder='auto'"):
        list(gl.Loader(path, 9, columns=columns, decoder="cudf"))


@pytest.mark.filterwarnings("ignore:A row group")
def test_row_groups_that_are_too_large_go_through_pyarrow(tmp_path, monkeypatch):
    path = write(tmp_path, {"x": [[1]] * 9 + [[2] * 9] * 3}, 9)
    assert decoders(path, shuffle_window=4)["x"] == [
        "arrow: the row group is larger than a window, and cuDF cannot stream it",
        "cudf",
    ]
    monkeypatch.setattr(support, "_MOST_VALUES", 20)
    assert decoders(path)["x"] == ["arrow: the row group has more values than a cuDF column holds", "cudf"]


@pytest.mark.parametrize(
    ("values", "spec", "message"),
    [
        ([[1], [2], [None]], "x", "has nulls"),
        ([1, 2, 300], gl.Column("x", dtype="int8"), "has a value"),
        ([[1], [2], [3, 4]], gl.Column("x", shape=1), "has a list of 2 values"),
        ([[1], [2], [3, 4]], gl.Padded("x", length=1), "has a list of 2 values"),
    ],
)
@pytest.mark.parametrize("decoder", ["auto", "cudf"])
def test_bad_values_are_the_data_s_fault_and_name_their_row_group(tmp_path, values, spec, message, decoder):
    with refused(ValueError, f"'x' {message} in row group 1"):
        list(gl.Loader(write(tmp_path, {"x": values}, 2), 3, columns={"x": spec}, decoder=decoder))


def test_a_damaged_file_is_named(tmp_path):
    path = write(tmp_path, {"x": np.arange(999)})
    raw = path.read_bytes()
    path.write_bytes(raw[:4] + bytes(100) + raw[104:])
    with refused(ValueError, "Cannot read row group 0 of .*data.parquet"):
        list(gl.Loader(path, 9))


def fails(monkeypatch):
    monkeypatch.setattr(plc.io.parquet, "read_parquet", lambda options, stream: 1 / 0)


def reorders(monkeypatch):
    """All but the first row group."""
    lay_out = calls.lay_out

    def reordered(sources, *args):
        return lay_out([(footer, groups[:1] + groups[:0:-1]) for footer, groups in sources], *args)

    monkeypatch.setattr(calls, "lay_out", reordered)


def drops_a_row_group(monkeypatch):
    read = plc.io.parquet.read_parquet

    def read_fewer(options, stream):
        options.set_row_groups([[0]])
        return read(options, stream)

    monkeypatch.setattr(plc.io.parquet, "read_parquet", read_fewer)


def shifts(monkeypatch):
    child = reader._from_row
    monkeypatch.setattr(reader, "_from_row", lambda column, start: child(column, start - 1))


def overruns(monkeypatch):
    child = reader._from_row
    monkeypatch.setattr(reader, "_from_row", lambda column, start: child(column, start + 1))


def retypes(monkeypatch):
    monkeypatch.setattr(support, "_cudf_type", lambda *args: support.CudfType("UINT64", 8))


@pytest.mark.parametrize(
    ("fault", "failure"),
    [
        (fails, "division by zero"),
        (reorders, "it disagrees with pyarrow on 'id' in row group 2"),
        (shifts, "it disagrees with pyarrow on 'id' in row group 0"),
        (drops_a_row_group, "it gave 5 rows where the footers say 15"),
        (overruns, "a buffer of 144 bytes has no 120 values"),
        (retypes, "it gave INT64 in 'id', not UINT64"),
    ],
)
def test_when_cudf_is_wrong_pyarrow_takes_over_with_a_warning(tmp_path, monkeypatch, fault, failure):
    path = write(tmp_path, {"same": [7] * 15}, 5)
    fault(monkeypatch)
    columns = ["id", "same"]
    with pytest.warns(gl.LoaderWarning, match=f"cuDF failed on .*data.parquet.: {failure}.*gpuload doctor") as caught:
        found = decoders(path, columns=columns)
    assert [warning.filename for warning in caught] == [__file__]
    assert found["same"][0].startswith(f"arrow: cuDF failed: {failure}")
    with refused(RuntimeError, f"decoder='cudf' cannot decode row group 0 .*: {failure}"):
        list(gl.Loader(path, 5, columns=columns, decoder="cudf"))


def test_cudf_is_not_tried_again_where_it_has_failed(tmp_path, monkeypatch):
    calls = []
    monkeypatch.setattr(plc.io.parquet, "read_parquet", lambda options, stream: calls.append(1) or 1 / 0)
    with pytest.warns(gl.LoaderWarning, match="cuDF failed") as caught:
        found = ids(gl.Loader(write_shards(tmp_path, [5] * 9, [5] * 9), 5, shuffle_window=10, workers=1))
    assert (flat(found), len(calls), len(caught)) == (list(range(90)), 1, 1)


def test_each_way_of_writing_is_checked_once(tmp_path, loads):
    for name, codec in ("a", "snappy"), ("b", "snappy"), ("c", "zstd"):
        pq.write_table(pa.table({"id": range(40)}), tmp_path / f"{name}.parquet", 5, compression=codec)
    assert len(ids(gl.Loader(tmp_path, 5, shuffle_window=20, workers=1))) == 24
    assert [(load.file.path[-9], load.group) for load in loads] == [("a", 0), ("a", 3), ("c", 0), ("c", 3)]


def test_rmm_gets_a_pool_unless_the_user_has_chosen_a_resource(machine, data):
    machine.resources[1] = theirs = object()
    for index in 0, 1:
        list(gl.Loader(data, 50, device=index))
    assert (machine.resources[0].pool_of, machine.resources[1]) == (0, theirs)


def test_cudf_s_buffers_are_viewed_and_not_copied(machine, data, monkeypatch):
    tables, read = [], plc.io.parquet.read_parquet
    monkeypatch.setattr(plc.io.parquet, "read_parquet", lambda *a, **k: tables.append(read(*a, **k)) or tables[-1])
    seen, pack = [], decoder.write_blocks
    monkeypatch.setattr(decoder, "write_blocks", lambda *args: seen.extend(args[2].values()) or pack(*args))
    list(gl.Loader(data, 50, shuffle=True))
    (column,) = tables[0].columns
    assert seen[0].address == column.data().ptr + 8 * column.offset()


def test_partitions_drift_and_vectors_go_through_pyarrow_and_leave_the_rest_on_the_gpu(gpu, tmp_path):
    vectors = pa.array([dense(1, 2), sparse(2, [1], [5])] * 5, VECTOR)
    write_at(tmp_path / "day=1/a.parquet", {"id": range(10), "x": pa.array(range(10), "int32"), "v": vectors}, 4)
    write_at(tmp_path / "day=2/a.parquet", {"id": range(10, 20), "x": range(10), "v": vectors, "new": [0.5] * 10}, 4)
    data = gl.Dataset(tmp_path, filters=[("x", "!=", 5)])
    used = loaders.compare_with_cpu(gpu, data, 4, columns=None).decoders
    assert used["id"] == ["cudf"]
    assert used["x"] == ["arrow: 'x' is stored as int32, and pyarrow converts it", "cudf"]
    assert used["new"] == ["arrow: 'new' is a partition key, or is not in the file", "cudf"]
    assert used["v"] == ["arrow: 'v' is a Spark ML vector, which is made dense on the host"]
    loaders.compare_with_cpu(gpu, data, 4, columns=["id", "day"], decoder="cudf")


def test_cudf_gets_only_the_wanted_chunks_of_a_remote_file(gpu, machine, tmp_path):
    path = write_at(tmp_path / "a.parquet", {"id": range(9000), "other": np.arange(9000) / 7}, 3000)
    data = gl.Dataset("a.parquet", filesystem=Bucket(tmp_path))
    assert loaders.compare_with_cpu(gpu, data, 999, columns=["id"], decoder="cudf").decoders == {"id": ["cudf"]}
    assert machine.sources
    chunks = [pq.read_metadata(path).row_group(group).column(0).total_compressed_size for group in range(3)]
    for source, groups in zip(machine.sources, machine.reads, strict=True):
        assert len(groups) * min(chunks) < len(source) < len(groups) * max(chunks) + 500


@pytest.mark.parametrize("version", ["1.0", "2.0"])
def test_page_checksums_are_verified_before_cudf_decodes(gpu, machine, tmp_path, monkeypatch, version):
    monkeypatch.setattr(decoder, "check_against_pyarrow", lambda *args: None)  # which would see it too
    options = {"write_page_checksum": True, "compression": None, "data_page_size": 999, "data_page_version": version}
    path = write_at(tmp_path / "a.parquet", {"id": range(9000)}, **options)
    loaders.compare_with_cpu(gpu, path, 999, columns=["id"], decoder="cudf", shuffle_window=9000)
    chunk, contents = pq.read_metadata(path).row_group(0).column(0), bytearray(path.read_bytes())
    contents[chunk.dictionary_page_offset + chunk.total_compressed_size - 9] ^= 1
    path.write_bytes(contents)
    with refused(ValueError, "a.parquet.*A page does not match its checksum"):
        list(gl.Loader(path, 999, device=gpu, decoder="cudf"))


@pytest.mark.parametrize(("values", "shown"), [(["a", "b"], "'b'"), ([1, -2], "-2")])
def test_a_value_outside_a_vocabulary_is_named_from_the_device(gpu, tmp_path, values, shown):
    path = write_at(tmp_path / "a.parquet", {"x": values})
    for name in "cudf", "auto":
        with refused(ValueError, f"Column 'x' has the value {shown} in row group 0"):
            list(gl.Loader(path, 2, device=gpu, decoder=name, columns={"x": gl.Category("x", values[:1])}))
