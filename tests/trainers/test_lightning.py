import json
import sys

import pytest

from tests.support import flat, ids, ranks, run

RESUMES = [("argument", "step=8", 8), ("hook", "step=8", 8), ("hook", "step=12", 12), ("argument", "epoch=0", 6)]


def fit(data, out, *arguments):
    command = [sys.executable, "tests/trainers/fit.py", data, out, *arguments]
    run(command, MASTER_ADDR="127.0.0.1", GLOO_SOCKET_IFNAME="lo")


def results(out):
    return [json.loads((out / f"rank{rank}.json").read_text()) for rank in range(2)]


@pytest.fixture(scope="module")
def unbroken(data, tmp_path_factory):
    out = tmp_path_factory.mktemp("unbroken")
    fit(data, out)
    return out / "0", results(out / "0")


@pytest.fixture(scope="module")
def resumed(data, unbroken, tmp_path_factory):
    out = tmp_path_factory.mktemp("resumed")
    fit(data, out, *flat((how, unbroken[0] / f"{checkpoint}.ckpt") for how, checkpoint, _ in RESUMES))
    return {resume: results(out / str(number)) for number, resume in enumerate(RESUMES)}


def test_loaders_made_before_the_ranks_start_give_each_its_share(data, unbroken):
    for result, loader in zip(unbroken[1], ranks(data, 10, 2, shuffle=True, shuffle_window=20), strict=True):
        assert result["train"] == flat(ids(loader) for _ in range(3))
    assert sorted(flat(flat(result["valid"] for result in unbroken[1]))) == sorted(list(range(103)) * 3)


@pytest.mark.parametrize(("how", "checkpoint", "done"), RESUMES)
def test_a_resumed_run_goes_on_as_if_unbroken(unbroken, resumed, how, checkpoint, done):
    for rest, whole in zip(resumed[how, checkpoint, done], unbroken[1], strict=True):
        assert rest["train"] == whole["train"][done:]
        assert rest["weight"] == whole["weight"]
