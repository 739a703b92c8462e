"""The recipes for recommenders and tables go from files to a trained model."""

import functools
import runpy

import pyarrow.parquet as pq
import pytest
import torch

from tests.support import ROOT, torchrun

pytestmark = pytest.mark.slow


def test_dlrm_learns_is_calibrated_after_down_sampling_and_serves_what_it_predicts(tmp_path, request):
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(1)  # on a busy machine, torch's threads spend most of their time waiting for each other
    torch.manual_seed(0)
    auc, calibration, difference = runpy.run_path(str(ROOT / "examples/train_dlrm.py"))["main"](tmp_path).values()
    assert auc > 0.78
    assert 0.8 < calibration < 1.25  # without the correction for down-sampling it is over 2
    assert difference < 1e-5


def test_three_ranks_write_one_prediction_for_each_id(tmp_path):
    torchrun(3, "examples/write_predictions.py", tmp_path)
    customers, predictions = (
        pq.read_table(tmp_path / name).sort_by("customer") for name in ("customers", "predictions")
    )
    assert predictions["customer"] == customers["customer"]
    assert ((predictions["churn"].to_numpy() > 0.5) == customers["churned"].to_numpy()).mean() > 0.9
    assert [pq.read_metadata(path).num_rows > 3000 for path in (tmp_path / "predictions").iterdir()] == [True] * 3
