"""After `gpuload compile`, an ordinary job has nothing left to compile."""

import pytest

from tests.support import python, run, write

SCRIPT = """
import sys
import gpuload as gl
from gpuload.cli.main import main
from numba.core.dispatcher import Dispatcher

def compiled():
    modules = [module for name, module in list(sys.modules.items()) if name.startswith("gpuload_kernels")]
    kernels = [value for module in modules for value in vars(module).values() if isinstance(value, Dispatcher)]
    return {(kernel.__name__, types) for kernel in kernels for types in kernel.signatures}

assert main(["compile"]) == 0
before = compiled()
columns = {
    "id": "id",
    "dense": gl.Stack("x_*", dtype="float32", fill=0),
    "ids": gl.Stack([gl.Hashed("word", 99), gl.Hashed("id", 99)], dtype="int32"),
    "tokens": gl.Padded("tokens"),
}
data = gl.Dataset(sys.argv[1]).split("id", [0.9, 0.1])[0]
list(gl.Loader(data, 4, columns=columns, shuffle=True))
list(gl.Loader(gl.Packed(data, "tokens", 4), 2, shuffle=True))
assert len(before) > 20
assert compiled() == before, compiled() - before
"""


@pytest.mark.slow
def test_an_ordinary_job_needs_no_other_kernel(tmp_path):
    write(tmp_path, {"x_0": [0.5, None] * 20, "x_1": [1.5] * 40, "word": ["a", "b"] * 20, "tokens": [[1, 2, 3]] * 40})
    run(python(SCRIPT, tmp_path))
