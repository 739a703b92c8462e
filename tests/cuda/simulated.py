"""The GPU path in numba's simulator. Run by test_simulated."""

import numpy as np
import pyarrow as pa
import pytest

import gpuload as gl
from gpuload.decode.blocks import Values
from gpuload.device import choose
from gpuload.device.stream import Stream
from tests.columns import every_kind
from tests.cuda import compare, standins
from tests.kernels.cases import CASES
from tests.support import flat, ids, refused, write, write_shards

# The simulator computes with NumPy scalars, which warn where hardware does not.
pytestmark = pytest.mark.filterwarnings("ignore:.* encountered in:RuntimeWarning")

FEW = {"id": "id", "ragged": gl.Ragged("tokens", fill=0)}


@pytest.fixture(autouse=True)
def gpu(monkeypatch):
    return standins.install(monkeypatch)


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    return every_kind.write(tmp_path_factory.mktemp("kinds"))


def without(monkeypatch, module):
    real = choose.importlib.import_module

    def import_module(name):
        if name == module:
            raise ImportError(f"No module named {name!r}")
        return real(name)

    monkeypatch.setattr(choose, "importlib", type("", (), {"import_module": import_module}))


@pytest.mark.parametrize("case", CASES)
def test_kernel(case):
    compare.kernel(case)


def test_pyarrow_with_an_upload_equals_the_cpu(table, gpu):
    stats = compare.loader(table, 13, decoder="arrow")
    assert (stats.device, gpu.reads) == ("cuda:0", [])
    assert "upload" in stats.busy


def test_cudf_equals_the_cpu(table):
    decoders = compare.loader(table, 13).decoders
    on_gpu = {key for key, used in decoders.items() if used == ["cudf"]}
    assert on_gpu == {"id", "flag", "count", "dense", "narrow", "vector", "matrix", "ragged", "padded", "cut"}
    assert decoders["half"] == ["arrow: 'half' is halffloat"]


def test_cudf_decodes_several_row_groups_a_call(tmp_path, gpu):
    options = {"shuffle": True, "shuffle_window": 60}
    found = ids(gl.Loader(write_shards(tmp_path, [5] * 12, [5] * 12), 40, decoder="cudf", **options))
    assert found == ids(gl.Loader(tmp_path, 40, device="cpu", **options))
    assert max(len(flat(groups)) for groups in gpu.reads) == 6


def test_what_cudf_cannot_read_goes_through_pyarrow_unless_it_is_insisted_on(tmp_path):
    path = write(tmp_path, {"x": np.arange(9)}, compression={"x": "lz4", "id": "snappy"})
    for options, decoders in [({}, "cudf"), ({"shuffle_window": 4}, "arrow: the row group is larger than a window")]:
        loader = gl.Loader(path, 9, **options)
        assert [batch["x"].tolist() for batch in loader] == [list(range(9))]
        assert loader.stats().decoders["id"][0].startswith(decoders)
    with refused(RuntimeError, "'x' is compressed with LZ4. Pass decoder='auto'"):
        list(gl.Loader(path, 9, decoder="cudf"))


def test_when_cudf_fails_pyarrow_takes_over_unless_it_is_insisted_on(table, monkeypatch):
    monkeypatch.setattr(standins.cudf.plc.io.parquet, "read_parquet", lambda options, stream: 1 / 0)
    assert compare.loader(table, 30, columns=FEW).decoders["id"] == ["arrow: cuDF failed: division by zero"]
    with refused(RuntimeError, r"cannot decode row group 0 of .*a\.parquet.*division by zero"):
        list(gl.Loader(table, 5, columns=FEW, decoder="cudf"))


@pytest.mark.parametrize(
    ("values", "spec", "message"),
    [([[1], [2], [None]], "x", "has nulls"), (pa.array([1, 2, 300]), gl.Column("x", dtype="int8"), "has a value")],
)
def test_a_gpu_kernel_s_complaint_names_the_row_group(tmp_path, values, spec, message):
    with refused(ValueError, f"'x' {message} in row group 1"):
        list(gl.Loader(write(tmp_path, {"x": values}, 2), 3, columns={"x": spec}, decoder="cudf"))


def test_every_delivered_chunk_is_recorded_on_the_consumer_s_stream(table, gpu):
    batch = next(iter(gl.Loader(table, 5, columns=FEW)))
    assert {tensor.data_ptr() for tensor in (batch["id"], *batch["ragged"])} == gpu.recorded


def test_torch_alone_gets_batches_to_the_gpu(table, monkeypatch, gpu):
    without(monkeypatch, "numba_cuda")
    with pytest.warns(gl.LoaderWarning, match=r"made on the CPU .*numba_cuda.* pip install"):
        assert compare.loader(table, 13).device == "cuda:0"
    assert gpu.recorded


def test_without_cudf_pyarrow_decodes_and_insisting_says_what_to_install(table, monkeypatch):
    without(monkeypatch, "pylibcudf")
    assert compare.loader(table, 30, columns=FEW).decoders["id"] == ["arrow"]
    with refused(RuntimeError, r"pylibcudf cannot be imported.*pip install \".\[cuda13\]\""):
        list(gl.Loader(table, 5, columns=FEW, decoder="cudf"))


@pytest.mark.parametrize(
    ("owner", "name", "fault"),
    [(Stream, "fence", lambda self, tokens: None), (Values, "skip", lambda self, values, itemsize: self)],
    ids=["missing event", "ignored offset"],
)
def test_the_stand_ins_show_a_planted_fault(table, monkeypatch, owner, name, fault):
    monkeypatch.setattr(owner, name, fault)
    with pytest.raises(AssertionError, match="differs from the CPU's"):
        compare.loader(table, 30, columns=FEW)
