"""Holds the GPU path to the CPU's results, bit for bit: `python -m tests.cuda.compare`.

It needs no pytest, and passes over the decoders that are not installed. Without a GPU, test_simulated runs it.
"""

import tempfile
from pathlib import Path

import gpuload as gl
from gpuload.device.choose import missing, open_device
from tests.columns import every_kind
from tests.kernels.cases import CASES
from tests.plain import plain


def kernel(case):
    device = open_device(0, keep=0)
    assert not device.on_host, "numba-cuda or CuPy is missing"
    device.attach()
    CASES[case](device)


def loader(folder, batch_size, **options):
    """Every batch is kept until the end, so one that is overwritten later shows too."""
    common = {"columns": every_kind.COLUMNS, "shuffle": True, "lanes": 2, "pad_last": True, "workers": 2}
    common["shuffle_window"] = len(gl.Dataset(folder)) // 3
    on_gpu = gl.Loader(folder, batch_size, device="cuda", **common | options)
    batches = list(on_gpu)
    on_gpu.close()
    found = [plain(batch) for batch in batches]
    expected = [
        plain(batch) for batch in gl.Loader(folder, batch_size, device="cpu", **common | options | {"decoder": "arrow"})
    ]
    for step, (ours, theirs) in enumerate(zip(found, expected, strict=True)):
        for key in theirs:
            assert ours[key] == theirs[key], f"{key!r} differs from the CPU's at step {step}"
    return on_gpu.stats()


if __name__ == "__main__":
    for case in CASES:
        kernel(case)
    print(f"{len(CASES)} kernel cases agree")
    with tempfile.TemporaryDirectory() as temporary:
        data = every_kind.write(Path(temporary), rows=50_000)
        for decoder in ["arrow"] if missing("pylibcudf") else ["arrow", "auto"]:
            stats = loader(data, 1001, decoder=decoder)
            print(f"decoder={decoder!r} agrees", stats, stats.decoders, sep="\n")
