import threading
import time
import traceback

import pytest

import gpuload as gl
from gpuload.decode import arrow
from gpuload.decode.pack import Packer
from gpuload.pipeline import producer
from tests.support import eventually, flat, ids, refused, write_shards

OPTIONS = {"shuffle": True, "shuffle_window": 40, "device": "cpu"}


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    return write_shards(tmp_path_factory.mktemp("shards"), [10] * 40)


def settled(loads):
    count = -1
    while count != len(loads):
        count = len(loads)
        time.sleep(0.1)
    return count


@pytest.mark.parametrize(("limit", "most"), [(None, 9), (8 * 80, 8)])
def test_it_reads_ahead_by_a_window_or_up_to_the_limit(shards, loads, limit, most):
    batches = iter(gl.Loader(shards, 5, memory_limit=limit, **OPTIONS))
    next(batches)
    eventually(lambda: len(loads) >= most)
    assert settled(loads) == most


def test_the_next_epoch_is_ready_before_it_is_asked_for(shards, loads):
    loader = gl.Loader(shards, 10, **OPTIONS)
    ids(loader)
    settled(loads)
    gate = threading.Event()
    loads.before = lambda _: gate.wait()
    batches, waited = iter(loader), loader.stats().waited
    assert len(ids(batches, 3)) == 3  # with every load held up
    assert loader.stats().waited == waited
    gate.set()


def test_data_that_fits_one_window_is_decoded_once(shards, loads):
    loader = gl.Loader(shards, 50, shuffle=True)
    assert len({tuple(flat(ids(loader))) for _ in range(5)}) == 5
    assert len(loads) == loader.stats().shards == 40


@pytest.mark.parametrize(("lanes", "world"), [(3, 3), (6, 3), (12, 1)])
def test_ranks_decode_only_their_own_lanes(tmp_path, loads, lanes, world):
    data = write_shards(tmp_path, [10] * 200)
    for rank in range(world):
        loads.clear()
        loader = gl.Loader(data, 2, lanes=lanes, rank=rank, world_size=world, **OPTIONS)
        own = {row // 10 for row in flat(ids(loader))}
        loader.close()
        groups = [piece.group for piece in loads]
        # What comes after is the next epoch's.
        this_epoch = groups[: max(map(groups.index, own)) + 1]
        assert len(this_epoch) <= len(own) + lanes // world + 1


def test_a_row_group_larger_than_the_window_is_read_once(tmp_path, monkeypatch):
    opened, real = [], arrow._open
    monkeypatch.setattr(arrow, "_open", lambda piece, *args: opened.append(piece.start) or real(piece, *args))
    loader = gl.Loader(write_shards(tmp_path, [5000]), 64, shuffle_window=100, workers=4)
    assert flat(ids(loader)) == list(range(5000))
    assert set(opened) == {0}
    assert len(opened) <= 2  # the second for the next epoch


def test_a_worker_s_exception_arrives_in_order_with_its_traceback(shards, loads):
    def faulty_disk(piece):
        if piece.group == 20:
            raise ZeroDivisionError("boom")

    loads.before = faulty_disk
    batches, seen = iter(gl.Loader(shards, 10, shuffle_window=10)), []
    with pytest.raises(ZeroDivisionError, match="boom") as caught:
        seen.extend(batch["id"].tolist() for batch in batches)
    assert "faulty_disk" in "".join(traceback.format_tb(caught.tb))
    assert flat(seen) == list(range(200))
    loads.before = None
    assert flat(ids(batches)) == list(range(200, 400))


def test_closing_wakes_a_waiting_iterator(shards, loads):
    loads.before = lambda _: time.sleep(0.5)
    loader = gl.Loader(shards, 10, **OPTIONS)
    closer = threading.Timer(0.1, loader.close)
    closer.start()
    with refused(RuntimeError, "closed"):
        next(iter(loader))
    closer.join()


@pytest.mark.parametrize(
    ("stage", "owner", "name"), [("decode", arrow, "_open"), ("pack", Packer, "pack"), ("gather", producer, "gather")]
)
def test_stats_name_the_stage_that_training_waited_for(shards, monkeypatch, stage, owner, name):
    ids(gl.Loader(shards, 10, **OPTIONS))  # compiled
    real = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: time.sleep(0.02) or real(*args))
    loader = gl.Loader(shards, 10, workers=1, **OPTIONS)
    assert (loader.stats().bottleneck, str(loader.stats())) == (None, "No batch has been delivered.")
    ids(loader)
    stats = loader.stats()
    assert (stats.bottleneck, stats.batches, stats.samples, stats.device) == (stage, 40, 400, "cpu")
    assert 0 < stats.startup < stats.waited <= stats.elapsed
    assert sum(stats.waited_for.values()) == pytest.approx(stats.waited)
    assert stats.decoders == {"id": ["arrow"]}
    assert f"The slowest stage is {stage}." in str(stats)
