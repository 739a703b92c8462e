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

PACKS = [("int8", "int8"), ("int64", "int64"), ("uint64", "int32"), ("int32", "bool")]
FLOAT_PACKS = [("float64", "float32"), ("float32", "bfloat16"), ("int64", "float16"), ("float64", "int64")]
BUILDS = [
    ("_index", (0,) * 8),
    ("_number", (0,) * 5),
    ("_gather_rows", (0,) * 6),
    *(("_gather_spans", (0, 0, 0, kind(0), False)) for kind in (np.uint8, np.uint16, np.uint32, np.uint64)),
    *(
        (name, (*(0,) * 7, make_cast(*pair, None)))
        for name in ("_pack_scalars", "_pack_vectors")
        for pair in PACKS + FLOAT_PACKS
    ),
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
    assert ("st.v4.u32" in ptx or "st.v4.b32" in ptx) == name.startswith("_gather")
    assert ("st.shared" in ptx) == (name == "_pack_scalars")
    assert ".f64" not in ptx or np.float64 in (type(args[-1].low), type(args[-1].fill))

    (tmp_path / "kernel.ptx").write_text(ptx)
    ptxas = next(path for folder in nvidia.__path__ for path in Path(folder).glob("*/bin/ptxas"))
    command = [ptxas, "-v", "-arch=sm_{}{}".format(*capability), "kernel.ptx"]
    report = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stderr
    assert set(re.findall(r"(\d+) bytes (?:spill|stack frame)", report)) == {"0"}
