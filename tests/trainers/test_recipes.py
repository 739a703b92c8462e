"""The recipes in docs/trainers.md, on two ranks."""

import json

import pytest

from tests.support import flat, ids, ranks, torchrun


@pytest.fixture(scope="module")
def results(data, tmp_path_factory):
    out, quiet = tmp_path_factory.mktemp("recipes"), {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    torchrun(2, "tests/trainers/recipes.py", data, out, ACCELERATE_USE_CPU="true", CUDA_VISIBLE_DEVICES="", **quiet)
    return [json.loads((out / f"rank{rank}.json").read_text()) for rank in range(2)]


@pytest.mark.parametrize(
    ("recipe", "done"),
    [
        ("Accelerate", [8, 12]),
        ("Hugging Face's Trainer", [10, 12]),
        ("Hugging Face's Trainer, endless", [6]),
        ("torch.distributed.checkpoint", [8, 12]),
    ],
)
def test_each_rank_gets_its_share_and_resumes_in_and_between_epochs(data, results, recipe, done):
    for result, loader in zip(results, ranks(data, 10, 2, shuffle=True, shuffle_window=20), strict=True):
        whole, *resumed = result[recipe]
        assert whole["seen"] == flat(ids(loader) for _ in range(3))
        assert whole["weight"] == results[0][recipe][0]["weight"] != 1
        assert resumed == [{"seen": whole["seen"][batches:], "weight": whole["weight"]} for batches in done]
