"""Every CUDA kernel builds with the real compiler and assembler. That needs no GPU."""

import re
import subprocess
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import nvidia
import pytest
from numba import typeof

from gpuload.columns.casts import make_cast
from gpuload_kernels import cuda as kernels
from tests.support import python, run

PACKS = [("int8", "int8"), ("uint64", "int32"), ("float64", "float32"), ("int64", "float16")]
BUILDS = [
    ("_index", (0,) * 8),
    ("_number", (0,) * 5),
    ("_unscale", (0,) * 2),
    ("_encode", (0,) * 2),
    ("_cross", (0,) * 3),
    ("_gather_rows", (0,) * 6),
    ("_gather_spans", (0,) * 3),
    ("_widen_spans", (0,) * 3),
    ("_mark", (0,) * 4),
    *((name, (0, 0, 0, make_cast(*pair, None))) for name in ("_pack_scalars", "_pack_vectors") for pair in PACKS),
]


def test_no_kernel_is_left_out():
    launchable = {name for name, value in vars(kernels).items() if hasattr(value, "forall")}
    assert launchable == {name for name, _ in BUILDS}


@pytest.mark.parametrize("capability", [(8, 0), (9, 0)], ids=["sm_80", "sm_90"])
@pytest.mark.parametrize(("name", "args"), BUILDS, ids=[f"{name}-{i}" for i, (name, _) in enumerate(BUILDS)])
def test_a_kernel_compiles_and_assembles_without_spills(tmp_path, monkeypatch, name, args, capability):
    device = SimpleNamespace(compute_capability=capability)
    monkeypatch.setattr("numba.cuda.dispatcher.get_current_device", lambda: device)
    ptx, _ = kernels.cuda.compile_ptx(
        getattr(kernels, name).py_func, tuple(map(typeof, args)), cc=capability, abi="numba"
    )

    # Kernels write through bare addresses, and an optimiser that misjudges those leaves a kernel that does nothing.
    stores = re.findall(r"\bst\.(?:global\.)?(?:v4\.)?[ubf](\d+)", ptx)
    if name.startswith("_pack"):
        assert {"8", "64", str(8 * args[-1].fill.itemsize)} <= set(stores)  # masks, problems, values
    assert stores
    wide = "".join(re.findall(r"\b(l|s)[dt]\.(?:global\.)?v4\.[ub]32", ptx))
    assert ("ls" in wide) == (name in ("_gather_rows", "_gather_spans", "_pack_vectors"))
    assert ("llllssss" in wide) == (name == "_gather_rows")
    assert ("st.shared" in ptx) == (name == "_pack_scalars")
    assert ".f64" not in ptx or name == "_unscale" or np.float64 in (type(args[-1].low), type(args[-1].fill))

    (tmp_path / "kernel.ptx").write_text(ptx)
    ptxas = next(path for folder in nvidia.__path__ for path in Path(folder).glob("*/bin/ptxas"))
    command = [ptxas, "-v", "-arch=sm_{}{}".format(*capability), "kernel.ptx"]
    report = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stderr
    assert set(re.findall(r"(\d+) bytes (?:spill|stack frame)", report)) == {"0"}


def test_kernels_compile_without_the_function_that_numpy_2_5_removed():
    script = """
        import numpy
        vars(numpy).pop("row_stack", None)
        import numba, types, unittest.mock
        from gpuload_kernels import cuda as kernels
        device = types.SimpleNamespace(compute_capability=(8, 0))
        with unittest.mock.patch("numba.cuda.dispatcher.get_current_device", lambda: device):
            print(kernels.cuda.compile_ptx(kernels._number.py_func, (numba.int64,) * 5, cc=(8, 0), abi="numba")[0])
    """
    assert ".entry" in run(python(script)).stdout
