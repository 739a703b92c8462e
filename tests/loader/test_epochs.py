import copy
import math
import os
import pickle
import random
import time

import numpy as np
import pytest
import torch

import gpuload as gl
from tests.support import flat, global_batches, ids, ranks, refused, write_shards

SHUFFLED = {"shuffle": True, "shuffle_window": 40}


@pytest.fixture(scope="module")
def epochs(data):
    loader = gl.Loader(data, 10, **SHUFFLED)
    return [ids(loader) for _ in range(5)]


@pytest.fixture
def loader(data):
    return gl.Loader(data, 10, **SHUFFLED)


def test_ten_loops_over_ten_rows_give_one_batch_each(tmp_path):
    loader = gl.Loader(write_shards(tmp_path, [10]), 32)
    assert [ids(loader) for _ in range(10)] == [[list(range(10))]] * 10
    assert loader.epoch == 10


def test_batches_are_full_across_row_groups(tmp_path):
    batches = ids(gl.Loader(write_shards(tmp_path, [25, 7, 16]), 6, shuffle=True, shuffle_window=25))
    assert list(map(len, batches)) == [6] * 8
    assert sorted(flat(batches)) == list(range(48))


def test_an_abandoned_pass_leaves_nothing_over(loader, epochs):
    old = iter(loader)
    assert ids(old, 2) == epochs[0][:2]
    unused = iter(loader)
    assert (loader.epoch, ids(old, 1)) == (0, epochs[0][2:3])
    assert ids(loader) == epochs[1]
    for stale in (old, unused):
        with refused(RuntimeError, "stale"):
            next(stale)


def test_a_break_keeps_the_position_in_the_state(loader):
    ids(loader, 3)
    assert (loader.state_dict()["epoch"], loader.state_dict()["position"], loader.epoch) == (0, 30, 1)


@pytest.mark.parametrize("held", [False, True])
def test_a_peek_leaves_no_trace(loader, epochs, held):
    fresh, iterators = loader.state_dict(), []
    for _ in range(2):
        iterators.append(iter(loader))
        assert next(iterators[-1])["id"].tolist() == epochs[0][0]
        if not held:
            iterators.clear()
            assert (loader.state_dict(), loader.epoch) == (fresh, 0)
    assert ids(loader) == epochs[0]
    next(iter(loader))  # only the first pass can be a peek
    assert ids(loader) == epochs[2]


def test_a_loop_of_peeks_is_told_that_it_does_not_move(loader, epochs):
    assert [ids(loader, 1) for _ in range(3)] == [epochs[0][:1]] * 3
    with pytest.warns(gl.LoaderWarning, match="still at its first batch"):
        next(iter(loader))


def test_a_peek_keeps_set_epoch(loader, epochs):
    loader.set_epoch(3)
    next(iter(loader))
    assert ids(loader) == epochs[3]


def test_set_epoch_replays_and_reaches_an_iterator_that_has_not_begun(loader, epochs):
    waiting = iter(loader)
    loader.sampler.set_epoch(2)
    assert (loader.epoch, loader.state_dict()["epoch"]) == (2, 2)
    assert [ids(waiting), ids(loader)] == epochs[2:4]
    loader.set_epoch(2)
    running = iter(loader)
    head = ids(running, 4)
    loader.set_epoch(0)  # for the next pass; this one goes on
    assert loader.state_dict()["position"] == 40
    assert [head + ids(running), ids(loader)] == [epochs[2], epochs[0]]
    assert ids(running) == []


def test_steps_cuts_passes_from_the_endless_run(data, epochs):
    loader, run = gl.Loader(data, 10, steps=7, **SHUFFLED), flat(epochs)
    assert (len(loader), ids(loader), ids(loader), loader.epoch) == (7, run[:7], run[7:14], 2)
    ids(loader, 2)
    assert ids(loader) == run[21:28]
    loader.set_epoch(1)
    assert ids(loader) == run[7:14]


def test_an_endless_loader_goes_on_until_it_is_closed(data, epochs):
    loader, run = gl.Loader(data, 10, steps=math.inf, **SHUFFLED), flat(epochs)
    assert loader
    with refused(TypeError, "steps=n"):
        len(loader)
    with refused(ValueError, "steps=n"):
        loader.set_epoch(1)
    next(iter(loader))
    assert ids(loader, 25) == run[:25]
    loader.set_epoch(0)
    batches = iter(loader)
    assert (ids(batches, 30), loader.epoch) == (run[25:], 0)
    loader.close()
    for use in (lambda: next(batches), lambda: iter(loader), lambda: loader.seek(0)):
        with refused(RuntimeError, "closed"):
            use()


def test_the_state_outlasts_a_with_block(data):
    with gl.Loader(data, 10) as loader:
        ids(loader, 2)
    assert loader.state_dict()["position"] == 20


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda loader: pickle.loads(pickle.dumps(loader))])
def test_a_copy_is_independent_even_after_a_peek(loader, epochs, clone):
    next(held := iter(loader))
    assert ids(clone(loader)) == epochs[0]
    assert ids(held) == epochs[0][1:]
    assert ids(clone(loader)) == ids(loader) == epochs[1]


def test_timing_listing_and_global_seeds_do_not_matter(data, epochs, loads, monkeypatch):
    delays, listdir = random.Random(0), os.listdir
    loads.before = lambda _: time.sleep(delays.random() * 0.02)
    monkeypatch.setattr(os, "listdir", lambda path: sorted(listdir(path), reverse=True))
    torch.manual_seed(123)

    def generators():
        return torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()

    before = generators()
    loader = gl.Loader(data, 10, workers=7, memory_limit=640, **SHUFFLED)
    assert [ids(loader), ids(loader)] == epochs[:2]
    assert generators() == before


def test_one_row_group_feeds_eight_ranks(tmp_path):
    steps = global_batches(ranks(write_shards(tmp_path, [100]), 4, 8, shuffle=True, drop_last=True))
    assert list(map(len, steps)) == [32] * 3
    assert len(set(flat(steps))) == 96


def test_evaluation_sees_each_row_once(data):
    assert sorted(flat(global_batches(ranks(data, 10, 4)))) == list(range(103))
    padded = flat(map(ids, ranks(data, 10, 4, pad_last=True, columns={"id": gl.Index()})))
    assert list(map(len, padded)) == [10] * 12
    assert sorted(flat(padded)) == [-1] * 17 + list(range(103))


def test_explicit_lanes_give_the_same_global_batches_at_any_world_size(data):
    options = {"shuffle": True, "shuffle_window": 20, "lanes": 4, "drop_last": True}
    one, two, four = (global_batches(ranks(data, 16 // size, size, **options)) for size in (1, 2, 4))
    assert one == two == four
