"""Batches are whole across the end of a window, and are the user's to keep or change."""

import gc
import io

import numpy as np
import pytest
import torch

import gpuload as gl
from gpuload.gather.garbage import postponed_collections
from gpuload.pipeline import producer
from gpuload.selftest import every_kind
from gpuload.selftest.loaders import to_comparable
from tests.support import write


def test_rows_that_are_carried_over_a_window_s_end_are_unchanged(tmp_path, monkeypatch):
    carried, carry_rows = [], producer.carry_rows
    monkeypatch.setattr(producer, "carry_rows", lambda *args: carried.append(1) or carry_rows(*args))
    options = {"columns": every_kind.COLUMNS, "shuffle": True, "shuffle_window": 70, "lanes": 2, "pad_last": True}
    data = gl.Dataset(every_kind.write(tmp_path, rows=300))
    tight = gl.Loader(data, 13, workers=1, **options)
    found = [to_comparable(batch) for _ in range(2) for batch in tight]
    assert carried
    monkeypatch.setattr(producer.Producer, "_start_carry", lambda self: False)
    ample = gl.Loader(data, 13, **options)
    assert found == [to_comparable(batch) for _ in range(2) for batch in ample]


def test_a_batch_belongs_to_the_user(tmp_path):
    """It is never overwritten, and changing it touches no other batch, now or in a later epoch."""
    path = write(tmp_path, {"x": np.arange(60_000), "y": [[i] for i in range(60_000)]}, 5000)
    loader = gl.Loader(path, 5000, shuffle=True, shuffle_window=30_000, device="cpu")
    kept = [(batch, to_comparable(batch)) for batch in loader][::3]
    for _ in range(3):
        for batch in loader:
            assert torch.equal(batch["x"], batch["id"])
            assert torch.equal(batch["y"].values, batch["id"])
            batch["x"].zero_(), batch["y"].values.zero_()
    assert all(to_comparable(batch) == before for batch, before in kept)


def test_batches_of_one_chunk_are_separate_tensors(tmp_path):
    batches = [batch["x"] for batch in gl.Loader(write(tmp_path, {"x": np.ones(10_000)}), 10, device="cpu")]
    loss = (batches[500] * torch.ones(10, requires_grad=True)).sum()
    batches[501].add_(1)
    loss.backward()  # which a shared version counter would refuse
    torch.save(batches[500], saved := io.BytesIO())
    assert saved.tell() < 2000


@pytest.mark.parametrize("dtype", ["int8", "int16", "float32", "int64"])
@pytest.mark.parametrize("side", ["left", "right"])
def test_long_lists_start_and_end_at_every_place_in_a_cache_line(tmp_path, dtype, side):
    rng = np.random.default_rng(0)
    lengths = [*range(70), *rng.integers(1000, 4000, 130)]
    lists = [rng.integers(0, 100, length).astype(dtype) for length in lengths]
    columns = {"id": "id", "padded": gl.Padded("x", value=-3, side=side), "ragged": gl.Ragged("x")}
    write(tmp_path, {"x": lists})
    seen = []
    for batch in gl.Loader(tmp_path, 23, columns=columns, shuffle=True):
        seen += (rows := batch["id"].tolist())
        assert np.array_equal(batch["ragged"].values, np.concatenate([lists[row] for row in rows]))
        for padded, row in zip(batch["padded"].values.numpy(), rows, strict=True):
            gap = len(padded) - lengths[row]
            assert np.array_equal(
                padded, np.pad(lists[row], (gap, 0) if side == "left" else (0, gap), constant_values=-3)
            )
    assert sorted(seen) == list(range(200))


def test_many_tensors_set_off_few_collections():
    def collections(context):
        before = gc.get_stats()[0]["collections"]
        with context:
            kept = [torch.empty(0) for _ in range(30_000)]
        assert kept
        return gc.get_stats()[0]["collections"] - before

    threshold = gc.get_threshold()
    assert collections(postponed_collections(30_000)) <= 2 < collections(postponed_collections(10))
    assert gc.get_threshold() == threshold


def test_the_program_s_own_settings_for_the_collector_stay():
    threshold = gc.get_threshold()
    try:
        with postponed_collections(10**6), postponed_collections(10**6):
            gc.disable()
            gc.set_threshold(1234)
        assert (gc.isenabled(), gc.get_threshold()[0]) == (False, 1234)
    finally:
        gc.enable()
        gc.set_threshold(*threshold)
