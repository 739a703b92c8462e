"""From raw files to a trained model, with one kill while the data is prepared and another during training."""

import numpy as np
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
import torch

import gpuload as gl
from tests.preparing import recipes
from tests.preparing.support import USE_TINY_LIMITS, receipts, run_until_killed, table_of
from tests.support import refused

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("tiny_limits")]

JOB = f"""{USE_TINY_LIMITS}
from pathlib import Path
from tests.preparing import recipes
recipes.run(sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3]), kill_at=60)
"""


def train_with_two_kills(name, tmp_path):
    """Return the raw folder, the prepared data and the model, which must be those of a job that was never killed."""
    raw, folder = tmp_path / "raw", tmp_path / "job"
    recipes.RECIPES[name].write_raw(raw)
    run_until_killed(4, JOB, name, raw, folder)
    assert len(receipts(folder / "prepared")) >= 4
    with refused(ValueError, "unfinished output"):
        gl.Dataset(folder / "prepared")
    run_until_killed(0, JOB, name, raw, folder)
    assert len(torch.load(folder / "checkpoint.pt")["losses"]) == 50

    data, model, losses = recipes.run(name, raw, folder)
    calm_data, _, calm_losses = recipes.run(name, raw, tmp_path / "never killed")
    assert table_of(data) == table_of(calm_data)
    assert losses == calm_losses
    assert len(losses) == recipes.STEPS
    assert np.mean(losses[-10:]) < recipes.RECIPES[name].good_loss
    return raw, data, model


def test_text_to_packed(tmp_path):
    raw, data, _ = train_with_two_kills("text", tmp_path)
    texts = ["".join(chr(ord("a") + token - 1) for token in tokens) for tokens in table_of(data)["tokens"].to_pylist()]
    assert sorted(texts) == sorted(filter(None, pq.read_table(raw)["text"].to_pylist()))


def test_images_in_order_of_class(tmp_path):
    raw, data, model = train_with_two_kills("images", tmp_path)
    assert pc.value_counts(table_of(data)["label"]).field("counts").to_pylist() == [200] * 10
    images = recipes.RECIPES["images"]
    pixels, labels = next(iter(images.job(raw, batch_size=2000, window=2000)[1]))
    unprepared, loader, loss_of = images.job(raw)
    recipes.train(tmp_path, unprepared, loader, loss_of)
    with_prepare, without = ((one(pixels).argmax(1) == labels).float().mean() for one in (model, unprepared))
    assert with_prepare > 0.88 > 0.82 > without


def test_a_log_partitioned_by_day_to_windows(tmp_path):
    raw, data, _ = train_with_two_kills("events", tmp_path)
    events = recipes.RECIPES["events"]
    assert len(events.windows(data)) == 30 * (6 * 24 - 30)
    with pytest.raises(gl.Error, match="Windows needs"):
        events.windows(gl.Dataset(raw))
