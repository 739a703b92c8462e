"""Loading a state after files have been added to the data."""

import ast
import json
import re
import shutil

import pytest

import gpuload as gl
from tests.support import flat, ids, ranks, refused, write_at

SHUFFLED = {"columns": ["id"], "shuffle": True, "shuffle_window": 12}


def write_day(folder, day, part=0, first=None):
    """Ten rows. Every file has the same size and row groups."""
    first = 100 * day + 10 * part if first is None else first
    return write_at(folder / f"day={day}/{part}.parquet", {"id": range(first, first + 10)}, 4, compression="none")


@pytest.fixture
def days(tmp_path):
    for day in 2, 4:
        write_day(tmp_path / "a [b]", day)
    return tmp_path / "a [b]"


def state_after(source, step, **options):
    loader = gl.Loader(source, 3, **SHUFFLED, **options)
    loader.seek(step)
    return json.loads(json.dumps(loader.state_dict()))


def restored(source, state, **options):
    loader = gl.Loader(source, 3, **SHUFFLED, **options)
    loader.load_state_dict(state)
    return loader


def epoch_of(source, epoch, **options):
    loader = gl.Loader(source, 3, **SHUFFLED, **options)
    loader.set_epoch(epoch)
    return ids(loader)


@pytest.mark.parametrize(("steps", "options", "epoch"), [(0, {}, 0), (7, {}, 1), (12, {"drop_last": True}, 2)])
def test_between_epochs_the_next_one_includes_the_new_files_wherever_they_sort(days, steps, options, epoch):
    state = state_after(days, steps, **options)
    write_day(days, 1), write_day(days, 2, 1), write_day(days, 5)
    moved = shutil.move(days, days.with_name("moved"))
    loader = restored(moved, state, **options)
    saved_again = restored(moved, loader.state_dict(), **options)
    assert loader.epoch == epoch
    assert ids(loader) == ids(saved_again) == epoch_of(moved, epoch, **options)


def test_naming_the_finished_epoch_delivers_nothing_and_ranks_share_the_next(days):
    state = state_after(days, 7)
    write_day(days, 5)
    loaders = ranks(days, 2, 3, columns=["id"], lanes=3)
    for loader in loaders:
        loader.load_state_dict(state)
        loader.set_epoch(0)
        assert ids(loader) == []
    assert sorted(flat(flat(map(ids, loaders)))) == [100 * day + row for day in (2, 4, 5) for row in range(10)]


def test_passes_of_steps_count_on(days):
    state = state_after(days, 7, steps=5)
    write_day(days, 5)
    loader = restored(days, state, steps=5)
    assert (loader.epoch, ids(loader), ids(loader)) == (1, epoch_of(days, 1)[:3], epoch_of(days, 1)[3:8])


@pytest.mark.parametrize(
    "source", [lambda path: gl.Windows(path, 2), lambda path: gl.Dataset(path, filters=[("id", "!=", 203)])]
)
def test_one_partition_may_gain_others_under_any_kind_of_sample(tmp_path, source):
    write_day(tmp_path, 2)
    state = state_after(source(tmp_path), 3)
    write_day(tmp_path, 3)
    assert ids(restored(source(tmp_path), state)) == epoch_of(source(tmp_path), 1)
    with refused(ValueError, "its samples were .* Make the samples as they were"):
        restored(gl.Windows(tmp_path, 3), state)


def advised_options(caught):
    name, value = re.search(r"ive the Dataset (\w+)=(.*?)(\. A state|\. Later|, or start)", str(caught.value)).groups()[
        :2
    ]
    return {name: ast.literal_eval(value)}


@pytest.mark.parametrize("has_index", [False, True])
def test_in_mid_epoch_the_error_gives_the_option_that_finishes_it(days, tmp_path, has_index):
    index = {"index": str(tmp_path / "index")} if has_index else {}
    state, rest = state_after(gl.Dataset(days, **index), 2), epoch_of(days, 0)[2:]
    new = write_day(days, 2, 1)
    write_day(days, 3), write_day(days, 3, 1)
    with refused(ValueError, "in the middle of epoch 0, and files have been added since") as caught:
        restored(days, state)
    options = advised_options(caught)
    assert options == (index or {"exclude": [str(new), f"{tmp_path}/a [[]b]/day=3/*"]})
    loader = restored(gl.Dataset(days, **options), state)
    assert ids(loader) == rest
    assert ids(restored(days, loader.state_dict())) == epoch_of(days, 1)


def test_the_advice_keeps_the_exclusions_so_far_and_reaches_any_number_of_files(days):
    skipped = write_day(days, 2, 1)
    state = state_after(gl.Dataset(days, exclude=skipped), 2)
    for part in range(2, 60):
        write_day(days, 2, part)
    with refused(ValueError, "Later errors add the other 8") as caught:
        restored(gl.Dataset(days, exclude=skipped), state)
    with refused(ValueError, "files have been added since") as again:
        restored(gl.Dataset(days, **advised_options(caught)), state)
    assert len(flat(ids(restored(gl.Dataset(days, **advised_options(again)), state)))) == 14


def test_a_loader_with_steps_is_told_how_to_stop_at_the_end_of_the_epoch(days):
    state = state_after(days, 5, steps=5)
    new = write_day(days, 5)
    with refused(ValueError, "To finish that epoch, leave out the Loader's steps, and give the Dataset exclude="):
        restored(days, state, steps=5)
    assert len(ids(finishing := restored(gl.Dataset(days, exclude=new), state))) == 2
    assert ids(restored(days, finishing.state_dict(), steps=5)) == epoch_of(days, 1)[:5]


def test_samples_that_no_step_can_take_do_not_end_the_epoch(days):
    state = restored(days, state_after(days, 6), rank=0, world_size=3).state_dict()
    write_day(days, 5)
    with refused(ValueError, "in the middle of epoch 0"):
        restored(days, state)


@pytest.mark.parametrize(
    "change",
    [
        lambda days: shutil.rmtree(days / "day=4"),
        lambda days: write_day(days, 4, first=900),
        lambda days: (days / "day=4").rename(days / "day=3"),
        lambda days: [("id", "!=", 403)],
    ],
    ids=["removed", "rewritten", "of another partition", "filtered"],
)
def test_data_that_has_lost_rows_is_refused_although_it_has_grown(days, change):
    state, result = state_after(days, 7), change(days)
    write_day(days, 5), write_day(days, 6)
    with refused(ValueError, "other data: .*; 1 of its files are gone or give other rows"):
        restored(gl.Dataset(days, filters=result if isinstance(result, list) else None), state)


def test_unrelated_data_is_refused_and_so_is_grown_data_for_a_state_without_tags(days, tmp_path):
    state = state_after(days, 7)
    for day in 2, 4, 5:
        write_day(tmp_path / "other", day, first=7)
    with refused(ValueError, "other data: that had 2 files and 20 rows, and this has 3 files and 30 rows. Its"):
        restored(tmp_path / "other", state)
    write_day(days, 5)
    extra = {key: value for key, value in json.loads(state["extra"]).items() if key != "tags"}
    with refused(ValueError, "other data"):
        restored(days, state | {"extra": json.dumps(extra)})


def test_a_source_of_a_mix_may_not_grow_and_the_error_gives_its_index(days, tmp_path):
    state = state_after(gl.Mix({"a": (gl.Dataset(days, index=tmp_path / "index"), 1)}), 7)
    write_day(days, 5)
    with refused(ValueError, f"source 'a' of the Mix: .* Pass index='{tmp_path}/index' to that source's Dataset"):
        restored(gl.Mix({"a": (days, 1)}), state)
