"""The whole loader against the written rules, over random shards, batch sizes, worlds, lanes and windows."""

import json

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import gpuload as gl
from tests.plan import reference
from tests.support import flat, global_batches, ids, ranks, refused, write_shards

pytestmark = pytest.mark.filterwarnings("ignore::gpuload.LoaderWarning")

shards = st.lists(st.integers(0, 24), min_size=1, max_size=9).filter(sum)
orders = st.fixed_dictionaries(
    {
        "shuffle": st.sampled_from([True, True, False, "local"]),
        "seed": st.integers(-2, 2**70),
        "lanes": st.integers(1, 7),
        "shuffle_window": st.integers(1, 70),
    }
)
endings = st.sampled_from([{}, {}, {"drop_last": True}, {"pad_last": True}])
sizes, worlds = st.integers(1, 9), st.integers(1, 5)


def is_possible(total, batch_size, world_size, ending):
    if ending:
        return "pad_last" in ending or total >= batch_size * world_size
    return total >= world_size and (batch_size > 1 or total % world_size == 0)


def dataset(tmp_path_factory, counts):
    return gl.Dataset(write_shards(tmp_path_factory.mktemp("shards"), counts[:3], counts[3:]))


@settings(max_examples=120)
@given(shards, orders, sizes, worlds, endings)
def test_batches_follow_the_rules(tmp_path_factory, counts, order, batch_size, world_size, ending):
    data = dataset(tmp_path_factory, counts)
    options = {**order, **ending, "columns": {"id": "id", "index": gl.Index()}}
    if not is_possible(sum(counts), batch_size, world_size, ending):
        with refused(ValueError, "drop_last"):
            ranks(data, batch_size, world_size, **options)
        return
    loaders = ranks(data, batch_size, world_size, **options)
    for epoch in range(2):
        lanes, window = order["lanes"], order["shuffle_window"]
        samples = reference.epoch_order(counts, order["shuffle"], order["seed"], epoch, lanes, window)
        assert sorted(samples) == list(range(sum(counts)))
        for loader, expected in zip(
            loaders, reference.batches(samples, lanes, batch_size, world_size, **ending), strict=True
        ):
            batches = list(loader)
            assert [batch["index"].tolist() for batch in batches] == expected
            assert len(loader) == len(expected)
            for index, row in zip(flat(expected), flat(ids(batches)), strict=True):
                assert row == index or (index == -1 and 0 <= row < sum(counts))


@settings(max_examples=60)
@given(shards, orders, sizes, worlds, endings, st.none() | st.integers(1, 12), st.integers(0, 30))
def test_a_resume_goes_on_with_the_same_batches(tmp_path_factory, counts, order, size, world, ending, steps, stop):
    assume(is_possible(sum(counts), size, world, ending))
    data = dataset(tmp_path_factory, counts)
    options = {**ending, "steps": steps, "rank": stop % world, "world_size": world}
    unbroken = gl.Loader(data, size, **options, **order)
    states, batches = [unbroken.state_dict()], []
    for _ in range(3):
        for batch in unbroken:
            states.append(unbroken.state_dict())
            batches.append(batch["id"].tolist())
    stop %= len(batches)

    resumed, sought = gl.Loader(data, size, **options), gl.Loader(data, size, **options, **order)
    resumed.load_state_dict(json.loads(json.dumps(states[stop])))
    sought.seek(stop)
    for loader in (resumed, sought):
        assert loader.state_dict() == states[stop]
        assert flat(ids(loader) for _ in range(loader.epoch, 3)) == batches[stop:]
        assert loader.state_dict() == states[-1]
    resumed.load_state_dict(unbroken.state_dict(rewind=len(batches) - stop))
    assert flat(ids(resumed) for _ in range(resumed.epoch, 3)) == batches[stop:]


@settings(max_examples=60)
@given(shards, orders, st.lists(st.tuples(sizes, worlds, st.integers(0, 4)), min_size=2, max_size=4))
def test_no_row_is_lost_or_repeated_as_the_world_changes(tmp_path_factory, counts, order, legs):
    assume(all(is_possible(sum(counts), size, world, {}) for size, world, _ in legs))
    data = dataset(tmp_path_factory, counts)
    samples = reference.epoch_order(counts, order["shuffle"], order["seed"], 0, order["lanes"], order["shuffle_window"])
    state, seen = gl.Loader(data, 1, **order).state_dict(), []
    for leg, (size, world, steps) in enumerate(legs, 1):
        loaders = ranks(data, size, world)
        for loader in loaders:
            loader.load_state_dict(state)
            loader.set_epoch(0)
        before, iterators = len(seen), list(map(iter, loaders))
        seen += flat(global_batches(iterators, steps if leg < len(legs) else None))
        state = loaders[0].state_dict()
        assert all(loader.state_dict() == state for loader in loaders)
        assert sorted(seen) == sorted(samples[: state["position"]])
    left = len(samples) - before
    cannot_borrow = left < world or size == 1
    assert len(samples) - len(seen) == (left % world if cannot_borrow else 0)
