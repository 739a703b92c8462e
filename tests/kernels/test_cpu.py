import math
import random
import shutil
from fractions import Fraction

import numpy as np
import pytest
import torch

from gpuload.columns.casts import make_cast
from gpuload.device.cpu import CpuDevice
from gpuload.selftest import kernels
from tests.support import ROOT, python, run


@pytest.mark.parametrize("case", kernels.CASES)
def test_kernel(case):
    assert kernels.run(case, CpuDevice())


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_16_bit_floats_round_as_torch_does(dtype):
    """At every value of the type, half-way to the next, and one float32 to either side of that."""
    kind = getattr(torch, dtype)
    exact = torch.arange(2**15, dtype=torch.int32).short().view(kind).double()
    exact = exact[exact.isfinite()][:-1]
    middle = ((exact[1:] + exact[:-1]) / 2).float().numpy()
    values = np.concatenate([exact.float().numpy(), middle, np.nextafter(middle, 0), -np.nextafter(middle, np.inf)])
    memory = kernels.CheckBuffers(CpuDevice())
    out, read = memory.output(len(values), np.int16)
    task, column = (0, 1, 0, len(values), out, 0, 1), (memory.put(values, np.float32), 0, 0, 0, 1, 0, 0)
    memory.pack("pack_vectors", [task], [column], len(values), make_cast("float32", dtype, None))
    assert np.array_equal(read(), torch.from_numpy(values).to(kind).view(torch.int16).numpy())


@pytest.mark.parametrize("scale", [0, 1, 7, 18, 22, 23, 30, 38])
def test_a_decimal_becomes_the_nearest_float(scale):
    """Of every length, and beside the points half-way between two floats."""
    rng = random.Random(scale)
    values = [rng.getrandbits(bits) for bits in range(1, 127) for _ in range(20)]
    for value in values[::3]:
        low = float(Fraction(value, 10**scale))
        middle = int((Fraction(low) + Fraction(math.nextafter(low, math.inf))) / 2 * 10**scale)
        values += [middle - 1, middle, middle + 1]
    values += [-value for value in values]
    memory = kernels.CheckBuffers(CpuDevice())
    raw = b"".join(value.to_bytes(16, "little", signed=True) for value in [*values, -(2**127)])  # the last is junk
    out, read = memory.output(len(values) + 1, np.float64)
    table = memory.put([memory.put(list(raw), np.uint8), out, len(values) + 1, 16, scale])
    memory.kernels.unscale(table, 1, len(values) + 1)
    assert read()[:-1].tolist() == [float(Fraction(value, 10**scale)) for value in values]


NUMBER = """
    import numpy as np
    from gpuload_kernels import cpu
    table, out = np.array([0, 40]), np.zeros(1, np.int64)
    cpu.number(table.ctypes.data, 1, 1, table.ctypes.data + 8, out.ctypes.data)
    print(out[0], sum(cpu.number.stats.cache_hits.values()))
"""


@pytest.fixture
def copy(tmp_path):
    ignore = shutil.ignore_patterns("__pycache__")
    return shutil.copytree(ROOT / "kernels/gpuload_kernels", tmp_path / "gpuload_kernels", ignore=ignore)


def test_the_cache_is_used_but_not_after_an_edit_to_a_helper(copy):
    def result():
        return run(python(NUMBER), cwd=copy.parent, NUMBA_CACHE_DIR="").stdout.split()

    assert [result(), result()] == [["40", "0"], ["40", "1"]]
    (copy / "order.py").write_text((copy / "order.py").read_text().replace("first + row if", "first + row + 2 if"))
    assert result() == ["42", "0"]


def test_the_cache_is_not_used_after_an_edit_in_a_subfolder(copy):
    def cache_hits():
        return run(python(NUMBER), cwd=copy.parent, NUMBA_CACHE_DIR="").stdout.split()[1]

    (copy / "inner").mkdir()
    (copy / "inner/helper.py").write_text("WIDTH = 1")
    assert [cache_hits(), cache_hits()] == ["0", "1"]
    (copy / "inner/helper.py").write_text("WIDTH = 2")
    assert cache_hits() == "0"


def test_code_that_a_race_has_cached_under_another_type_is_not_run(tmp_path):
    (tmp_path / "loop.py").write_text("from gpuload_kernels.jit import cpu_loop\ndouble = cpu_loop(lambda x: 2 * x)")
    program = python("from loop import double; print(double(2), double(1.25), sum(double.stats.cache_hits.values()))")

    def result():
        return run(program, cwd=tmp_path, NUMBA_CACHE_DIR="").stdout.split()

    assert result() == ["4", "2.5", "0"]
    first, second = sorted(tmp_path.glob("__pycache__/*.nbc"))
    second.write_bytes(first.read_bytes())
    assert [result(), result()] == [["4", "2.5", "1"], ["4", "2.5", "2"]]


def test_kernels_run_where_nothing_can_be_written(copy):
    (copy / "__pycache__").touch()  # a file in the way stops root too
    nowhere = str(copy / "__pycache__/x")
    done = run(python(NUMBER), cwd=copy.parent, NUMBA_CACHE_DIR=nowhere, HOME=nowhere, XDG_CACHE_HOME=nowhere)
    assert done.stdout.split() == ["40", "0"]
