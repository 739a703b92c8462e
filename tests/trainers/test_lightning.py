import json
import sys

import pytest

from tests.support import flat, ids, ranks, run


def fit(data, out, *arguments):
    command = [sys.executable, "tests/trainers/fit.py", data, out, *arguments]
    run(command, MASTER_ADDR="127.0.0.1", GLOO_SOCKET_IFNAME="lo")
    return [json.loads((out / f"rank{rank}.json").read_text()) for rank in range(2)]


@pytest.fixture(scope="module")
def unbroken(data, tmp_path_factory):
    out = tmp_path_factory.mktemp("unbroken")
    return out, fit(data, out, "argument")


def test_loaders_made_before_the_ranks_start_give_each_its_share(data, unbroken):
    for result, loader in zip(unbroken[1], ranks(data, 10, 2, shuffle=True, shuffle_window=20), strict=True):
        assert result["train"] == flat(ids(loader) for _ in range(3))
    assert sorted(flat(flat(result["valid"] for result in unbroken[1]))) == sorted(list(range(103)) * 3)


@pytest.mark.parametrize(
    ("how", "checkpoint", "done"),
    [("argument", "step=8", 8), ("hook", "step=8", 8), ("hook", "step=12", 12), ("argument", "epoch=0", 6)],
)
def test_a_resumed_run_goes_on_as_if_unbroken(data, unbroken, tmp_path, how, checkpoint, done):
    out, results = unbroken
    for resumed, whole in zip(fit(data, tmp_path, how, out / f"{checkpoint}.ckpt"), results, strict=True):
        assert resumed["train"] == whole["train"][done:]
        assert resumed["weight"] == whole["weight"]
