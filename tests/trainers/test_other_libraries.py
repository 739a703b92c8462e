"""The recipes for torchvision and JAX in docs/trainers.md. Each runs in a process of its own."""

import io
import sys

import numpy as np
from PIL import Image

from tests.support import python, recipe, run, write


def test_augmentation_repeats_after_a_resume_and_changes_with_the_epoch(tmp_path):
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (30, 40, 3), np.uint8)).save(png := io.BytesIO(), "png")
    write(tmp_path / "images", {"image": [{"bytes": png.getvalue(), "path": ""}] * 150, "label": range(150)})
    script = """
        import sys, types
        import torch
        import gpuload as gl

        # This module describes torchvision's compiled operators. They need a CUDA build, and no transform uses them.
        sys.modules["torchvision._meta_registrations"] = types.ModuleType("")
        sys.path.append(sys.argv[2])

        def make_loader():
            exec(sys.argv[1], globals())
            return loader

        def by_label(batches):
            return {int(n): image.numpy().tobytes() for batch in batches for image, n in zip(*batch)}

        unbroken, resumed = make_loader(), make_loader()
        first = by_label([next(batches := iter(unbroken))])
        resumed.load_state_dict(unbroken.state_dict())
        assert by_label(resumed) == (rest := by_label(batches)) and len(first | rest) == 150
        assert sum((first | rest)[label] == image for label, image in by_label(unbroken).items()) < 5
    """
    run(python(script, recipe("trainers.md", "torchvision"), f"{sys.prefix}/apart"), cwd=tmp_path)


def test_jax_gets_the_same_values(tmp_path):
    columns = {"dense_0": np.arange(20.0), "dense_1": -np.arange(20.0), "tokens": [[n] * (n % 8) for n in range(20)]}
    write(tmp_path / "clicks", columns)
    script = """
        import sys
        import gpuload as gl

        batches = []
        train_step = batches.append
        exec(sys.argv[1])
        assert len(batches) == 2 and isinstance(batches[0]["tokens"].values, jax.Array)
        for batch in batches:
            for (n, minus_n), tokens, length in zip(batch["dense"].tolist(), *batch["tokens"]):
                assert (minus_n, tokens.tolist()) == (-n, [n] * int(length) + [0] * (8 - int(n) % 8))
    """
    run(python(script, recipe("trainers.md", "JAX")), cwd=tmp_path, JAX_PLATFORMS="cpu")
