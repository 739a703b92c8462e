"""What a user gets with less installed, or with something broken, and what `gpuload doctor` says of it."""

import pytest

import gpuload as gl
from gpuload.cli import doctor
from gpuload.cli.main import main
from gpuload.device.stream import GpuStream
from gpuload.selftest import checks, loaders
from gpuload_kernels import cuda as kernels
from tests.support import refused

pytestmark = pytest.mark.usefixtures("machine")


@pytest.fixture(autouse=True)
def _small_tables(monkeypatch):
    monkeypatch.setattr(doctor, "checks", lambda: checks.checks(rows=200))


def test_the_lite_extra_uploads_what_the_host_decodes(machine, table, uninstall):
    uninstall("pylibcudf")
    stats = loaders.compare_with_cpu(0, table, 13)
    assert stats.decoders["id"] == ["pages: pylibcudf cannot be imported: No module named 'pylibcudf'"]
    assert "gather_rows" in machine.launches
    with refused(RuntimeError, r"pylibcudf cannot be imported.*pip install \".\[cuda13\]\""):
        list(gl.Loader(table, 5, fill=0, decoder="cudf"))


def test_torch_alone_gets_batches_to_the_gpu_with_one_line_of_advice(machine, table, uninstall, tmp_path):
    uninstall("numba_cuda")
    with pytest.warns(gl.LoaderWarning, match=r"made on the CPU .*numba_cuda.* pip install") as caught:
        assert loaders.compare_with_cpu(0, table, 13, epochs=2, cache="device").device == "cuda:0"
    assert (len(caught), machine.launches) == (1, [])
    for slow in "consumer", "loader":
        with pytest.warns(gl.LoaderWarning):
            loaders.check_streams(0, tmp_path, 200, slow)


@pytest.mark.parametrize(
    ("number", "why"), [(lambda *args: 1 / 0, "division by zero"), (lambda *args: None, "it gave 0")]
)
def test_kernels_that_import_but_do_not_run_leave_the_work_to_the_cpu(table, monkeypatch, capsys, number, why):
    monkeypatch.setattr(kernels.Kernels, "number", number)
    with pytest.warns(gl.LoaderWarning, match=f"a CUDA kernel cannot be run: {why}.*gpuload doctor"):
        assert loaders.compare_with_cpu(0, table, 13).device == "cuda:0"
    assert main(["doctor", "--only", "streams"]) == 1
    assert f"installed, but do not work: a CUDA kernel cannot be run: {why}" in capsys.readouterr().out


def test_cudf_for_another_cuda_than_torch_s_gives_a_warning_and_the_cure(table, uninstall, monkeypatch):
    uninstall("pylibcudf", ImportError("libcudf.so: cannot open shared object file"))
    monkeypatch.setattr("torch.version.cuda", "12.8")
    cure = r"torch is built for CUDA 12, so uninstall cupy-cuda13x and pylibcudf-cu13, and run pip install ..\[cuda12"
    with pytest.warns(gl.LoaderWarning, match=f"cuDF is installed, but the CPU has to decode .*libcudf.so.*{cure}"):
        loaders.compare_with_cpu(0, table, 13)
    with refused(RuntimeError, cure):
        list(gl.Loader(table, 5, decoder="cudf", columns=["id"]))


def test_an_allocator_that_cannot_protect_batches_is_refused(data, monkeypatch):
    monkeypatch.setattr("torch.cuda.get_allocator_backend", lambda: "pluggable")
    with refused(RuntimeError, "ignores record_stream.*change_current_allocator"):
        list(gl.Loader(data, 5))


def test_a_gpu_that_is_not_there_is_refused(data):
    with refused(RuntimeError, "device='cuda:2' cannot be had: torch sees 2 GPUs"):
        list(gl.Loader(data, 5, device="cuda:2"))


@pytest.fixture
def small_tables(monkeypatch, rows):
    monkeypatch.setattr(checks.checks, "__defaults__", (rows,))


def test_the_doctor_runs_every_check(machine, capsys, small_tables):
    assert main(["doctor", "--require-gpu", "--device", "cuda:1"]) == 0
    report = capsys.readouterr().out
    assert f"{len(checks.checks())} passed, 0 failed, 0 skipped." in report
    for fact in "cuDF decodes, and CUDA kernels shuffle and collate on cuda:1", "pylibcudf-cu13 26.", "Stand-in, sm_90":
        assert fact in report
    assert ("warning" in report, machine.contexts) == (False, {1})


def test_the_doctor_skips_what_is_not_installed(capsys, uninstall, small_tables):
    uninstall("cupy")
    assert main(["doctor"]) == 0
    report = capsys.readouterr().out
    assert "17 passed, 0 failed" in report
    assert 'pip install ".[cuda13]"' in report


def test_the_doctor_shows_a_fault_and_goes_on(capsys, monkeypatch):
    fence = GpuStream.fence
    monkeypatch.setattr(GpuStream, "fence", lambda self, chunks: fence(self, []))
    assert main(["doctor", "--only", "streams"]) == 1
    report = capsys.readouterr().out
    assert "1 passed, 1 failed" in report
    assert "differs from the CPU's at step" in report


def test_the_doctor_does_not_let_a_fallback_hide_cudf_s_fault(capsys, monkeypatch):
    monkeypatch.setattr("pylibcudf.io.parquet.read_parquet", lambda options, stream: 1 / 0)
    assert main(["doctor", "--only", "snappy"]) == 1
    assert "warning: cuDF failed on" in capsys.readouterr().out
