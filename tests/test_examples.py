"""The examples run, and their models learn."""

import runpy
import sys
from collections import Counter

import pyarrow.parquet as pq
import pytest
import torch

from tests.support import ROOT, flat, run, torchrun

pytestmark = pytest.mark.slow


def test_the_demo_resumes_to_the_same_batches_and_weights():
    assert run([sys.executable, "examples/train_clicks.py"]).stdout.count(": True") == 2


@pytest.mark.parametrize(
    ("name", "has_learnt"),
    [
        ("classify_text", lambda accuracy: accuracy > 0.95),
        ("classify_images", lambda accuracy: accuracy > 0.95),
        ("forecast", lambda error: error < 0.1),  # the readings' variance is 3
        ("train_language_model", lambda losses: max(losses["web"], losses["code"]) < 1),  # guessing gives 4.2
    ],
)
def test_an_example_learns(name, has_learnt, tmp_path):
    torch.manual_seed(0)
    assert has_learnt(runpy.run_path(str(ROOT / "examples" / f"{name}.py"))["main"](tmp_path))


def test_a_mixture_that_is_reweighted_twice_has_each_stages_shares_and_repeats_nothing(tmp_path):
    torch.manual_seed(0)
    example = runpy.run_path(str(ROOT / "examples/reweight_mixture.py"))
    seen, loss = example["main"](tmp_path)
    for stage, weights in zip(seen, example["STAGES"], strict=True):
        shares = {name: count / len(stage) for name, count in Counter(name for name, _ in stage).items()}
        assert shares == pytest.approx(weights, abs=0.005)
    assert len(set(flat(seen))) == len(flat(seen)) == 3 * 40 * 16
    assert loss < 0.5  # guessing gives 4.1


@pytest.mark.parametrize("crash_after", [16, 19, 24], ids=["a day's last batch", "mid-day", "the very last batch"])
def test_training_in_day_order_resumes_to_the_same_batches_and_weights_after_a_new_day(tmp_path, crash_after):
    example, days = runpy.run_path(str(ROOT / "examples/train_in_day_order.py")), tmp_path / "days"
    for day in range(3):
        example["write_day"](days, day)
    _, before = example["train"](days, tmp_path / "broken.pt", crash_after)
    example["write_day"](days, 3)
    model, after = example["train"](days, tmp_path / "broken.pt")
    unbroken, batches = example["train"](days, tmp_path / "unbroken.pt")
    assert before + after == batches
    assert [row // 1000 for row in flat(batches)] == [row // 1000 for row in range(4000)]
    assert sorted(flat(batches)) == list(range(4000)) != flat(batches)
    assert model.weight.equal(unbroken.weight)
    assert model.weight[0, 1].atan2(model.weight[0, 0]).item() == pytest.approx(1, abs=0.15)  # the last day's direction


def test_evaluation_on_three_ranks_counts_each_row_once(tmp_path):
    output = torchrun(3, "examples/evaluate_ddp.py", tmp_path).stdout
    rows, predicted = pq.read_table(tmp_path / "valid.parquet"), pq.read_table(tmp_path / "predictions.parquet")[0]
    expected = rows["x"].to_numpy() > 0
    assert predicted.to_pylist() == expected.tolist()
    assert f"Right: {(expected == rows['label'].to_numpy()).sum()} of 1003" in output
