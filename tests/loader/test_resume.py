import json
import math
import shutil

import pytest

import gpuload as gl
from tests.support import flat, global_batches, ids, python, ranks, refused, run, write_shards

SHUFFLED = {"shuffle": True, "seed": 3, "shuffle_window": 40}


@pytest.fixture(scope="module")
def epochs(data):
    loader = gl.Loader(data, 10, **SHUFFLED)
    return [ids(loader) for _ in range(4)]


def state_after(data, count, **options):
    loader = gl.Loader(data, 10, **SHUFFLED | options)
    loader.seek(count)
    return loader.state_dict()


def restored(data, state, batch_size=10, **options):
    loader = gl.Loader(data, batch_size, **options)
    loader.load_state_dict(state)
    return loader


def test_every_step_resumes_in_a_new_process(data, epochs):
    loader = gl.Loader(data, 10, **SHUFFLED)
    states = [loader.state_dict() for _ in range(2) for _ in loader]
    script = """
        import json, sys, gpuload as gl
        tails = []
        for state in json.loads(sys.argv[2]):
            for workers in (1, 7):
                loader = gl.Loader(sys.argv[1], 10, workers=workers)
                loader.load_state_dict(state)
                tails.append([batch["id"].tolist() for _ in range(loader.epoch, 3) for batch in loader])
        print(json.dumps(tails))
    """
    tails = json.loads(run(python(script, data, json.dumps(states))).stdout)
    assert tails == [flat(epochs[:3])[step:] for step in range(1, 23) for _ in (1, 7)]


def test_a_resume_near_the_end_is_followed_by_whole_epochs(data, epochs):
    loader = restored(data, state_after(data, 8))
    next(iter(loader))
    assert [ids(loader) for _ in range(3)] == [epochs[0][8:], epochs[1], epochs[2]]


def test_naming_the_restored_epoch_keeps_the_position_once(data, epochs):
    loader = restored(data, state_after(data, 15))
    for expected in (epochs[1][4:], epochs[1]):
        loader.set_epoch(1)
        assert ids(loader) == expected
    loader.load_state_dict(state_after(data, 15))
    loader.set_epoch(2)
    assert ids(loader) == epochs[2]


def test_a_state_at_the_very_end_of_an_epoch(data, epochs):
    loader = restored(data, state_after(data, 11))
    assert (loader.epoch, ids(loader)) == (1, epochs[1])
    loader = restored(data, state_after(data, 11))
    loader.set_epoch(0)
    assert [ids(loader), ids(loader)] == [[], epochs[1]]


def test_a_restore_ends_a_running_pass(data, epochs):
    loader = gl.Loader(data, 10, **SHUFFLED)
    running = iter(loader)
    ids(running, 5)
    loader.load_state_dict(loader.state_dict(rewind=2))
    with refused(RuntimeError, "stale"):
        next(running)
    assert ids(loader) == epochs[0][3:]
    with refused(ValueError, "rewind=9 reaches back past the 8 batches"):
        loader.state_dict(rewind=9)


def test_another_world_size_gets_the_same_global_batches(tmp_path):
    options = {"shuffle": True, "shuffle_window": 100}
    data = write_shards(tmp_path / "a", [50] * 8, [37] * 7)
    unbroken, loaders = global_batches(ranks(data, 8, 4, **options)), ranks(data, 8, 4, **options)
    head = global_batches(loaders, 5)
    moved = shutil.move(data, tmp_path / "moved")
    smaller = [restored(moved, loaders[r].state_dict(), 16, rank=r, world_size=2) for r in range(2)]
    assert head + global_batches(smaller) == unbroken


def test_with_steps_later_passes_count_on_from_the_restored_position(data, epochs):
    loader, rows = restored(data, state_after(data, 6, steps=4), 5, steps=4), flat(flat(epochs))
    assert loader.epoch == 1
    assert [flat(ids(loader)), flat(ids(loader))] == [rows[60:70], rows[70:90]]


@pytest.mark.parametrize("saved", [None, 4, math.inf])
@pytest.mark.parametrize("steps", [None, 6, math.inf])
def test_a_state_fits_a_loader_with_other_steps(data, epochs, saved, steps):
    state = state_after(data, 14, steps=saved)
    assert json.loads(json.dumps(state, allow_nan=False)).keys() == state_after(data, 0).keys()
    assert ids(restored(data, state, steps=steps), 3) == epochs[1][3:6]


def test_explicit_lanes_or_window_apply_from_the_next_epoch(data, epochs):
    for change in ({"lanes": 2}, {"shuffle_window": 60}):
        loader, fresh = restored(data, state_after(data, 4), **change), gl.Loader(data, 10, **SHUFFLED | change)
        fresh.set_epoch(1)
        assert [ids(loader), ids(loader)] == [epochs[0][4:], ids(fresh)]
        assert loader.state_dict() == fresh.state_dict()


def test_samples_that_no_step_can_take_are_not_dropped_unasked(data, epochs):
    state = state_after(data, 10, shuffle_window=103)
    loader = restored(data, state, rank=0, world_size=4)
    batches = iter(loader)
    for _ in range(2):
        with refused(ValueError, "last 3 samples .* pad_last=True"):
            next(batches)
    loader.set_epoch(1)
    assert len(ids(loader)) == 3
    padded = [restored(data, state, rank=r, world_size=4, pad_last=True, columns={"id": gl.Index()}) for r in range(4)]
    assert len(set(flat(global_batches(padded))) - {-1}) == 3


def test_a_resume_reads_only_the_windows_that_it_lands_in(tmp_path, loads):
    data, options = write_shards(tmp_path, [10] * 100), {"shuffle": True, "shuffle_window": 40}
    epoch = flat(ids(gl.Loader(data, 10, **options)))
    loads.clear()
    batches = iter(restored(data, state_after(data, 89, seed=0, **options), workers=1))
    assert next(batches)["id"].tolist() == epoch[890:900]
    assert {shard_slice.group for shard_slice in loads[:4]} == {row // 10 for row in epoch[880:920]}


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (([5, 5], [5], [5]), "that had 2 files and 15 rows, and this has 3 files and 20 rows"),
        (([4, 6], [5]), "same names, but other sizes or row groups"),
        (([5, 5], [5]), "other names"),
    ],
)
def test_a_state_from_other_data_says_what_changed(tmp_path, files, message):
    state = state_after(write_shards(tmp_path / "a", [5, 5], [5]), 1)
    other = write_shards(tmp_path / "b", *files)
    if message == "other names":
        (other / "part-1.parquet").rename(other / "part-2.parquet")
    with refused(ValueError, message):
        restored(other, state)


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({}, {"seed": 0}, "saved with seed=3, but this loader was given seed=0"),
        ({}, {"shuffle": False}, "saved with shuffle=True"),
        ({"version": 3}, {}, "Upgrade gpuload"),
        ({"position": 104}, {}, "'position' is 104"),
        ({"lanes": 0}, {}, "'lanes' is 0"),
        ({"epoch": "1"}, {}, "'epoch' is '1'"),
        ({"shuffle": 1}, {}, "'shuffle' is 1"),
        ({"extra": "["}, {}, "'extra'"),
    ],
)
def test_a_bad_state_is_refused_and_changes_nothing(data, change, options, message):
    loader = gl.Loader(data, 10, **options)
    running = iter(loader)
    ids(running, 2)
    with refused(ValueError, message):
        loader.load_state_dict(state_after(data, 4) | change)
    assert flat(ids(running)) == list(range(20, 103))


@pytest.mark.parametrize("state", [None, {}, {"data": {}}, "{}"])
def test_something_else_is_not_a_state(data, state):
    with refused(ValueError, "not a loader's state"):
        restored(data, state)
