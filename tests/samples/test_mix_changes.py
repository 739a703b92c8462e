"""Mixtures whose weights, sources, lanes or sizes change at a checkpoint."""

import itertools
import json
import math
import pickle
import random

import pytest

import gpuload as gl
from tests.plan import reference
from tests.samples.checks import NUMBER, QUIET
from tests.support import flat, ranks, refused, write_at, write_shards

pytestmark = pytest.mark.filterwarnings(QUIET)
SHARDS = {"a": [13, 5, 13, 2, 9, 13], "b": [5, 1, 7], "c": [2], "d": [13] * 9, "e": [1, 30]}
SHUFFLED = {"shuffle": True, "seed": 5, "shuffle_window": 30}


@pytest.fixture(scope="module")
def datasets(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    return {name: gl.Dataset(write_shards(folder / name, counts)) for name, counts in SHARDS.items()}


@pytest.fixture
def mix(datasets):
    def make(samples=None, **weights):
        sources = {name: (datasets[name], weight) for name, weight in weights.items()}
        return gl.Mix(sources, samples=samples, source_column="source")

    return make


def resumed(source, state, batch_size=4, **options):
    loader = gl.Loader(source, batch_size, **options)
    loader.load_state_dict(json.loads(json.dumps(state, allow_nan=False)))
    return loader


def take(loader, source, steps=None):
    """Each batch as a list of (source's name, row), without padding."""
    return [
        [
            (source.names[number], row)
            for number, row in zip(batch["source"].tolist(), batch["id"].tolist(), strict=True)
            if row >= 0
        ]
        for batch in itertools.islice(loader, steps)
    ]


def rows_of(name, batches):
    return [row for own, row in flat(batches) if own == name]


@pytest.mark.parametrize("seed", range(30))
def test_any_series_of_changes_gives_the_references_batches(mix, seed):
    rng = random.Random(seed)
    shuffle, lanes, window = rng.choice([False, True, True, "local"]), rng.randint(1, 5), rng.randint(1, 40)
    expected = state = None
    position, samples, weights = 0, 1, {}
    for _ in range(6):
        if not weights or rng.random() < 0.8:
            names = rng.sample(sorted(SHARDS), rng.randint(1, 5))
            weights = {name: rng.choice([1, 2, 0.05, 0.3, 7, 0]) for name in names} | {names[0]: 1}
        lanes, window = rng.choice([lanes, rng.randint(1, 9)]), rng.choice([window, rng.randint(1, 40)])
        source = mix(rng.choice([None, samples, rng.randint(3, 200)]), **weights)
        counts = {name: (SHARDS[name], weight) for name, weight in weights.items()}
        expected = expected or reference.Mixture(counts, shuffle, seed, lanes, window)
        expected.change(counts, lanes, window)
        position, samples = (0 if position >= min(samples, len(source)) else position), len(source)

        size, world = rng.randint(1, 9), rng.randint(1, 4)
        options = {"shuffle": shuffle, "seed": seed, "lanes": lanes, "shuffle_window": window, "pad_last": True}
        loaders = ranks(source, size, world, columns={"id": gl.Index()}, workers=1, **options)
        for loader in loaders if state else []:
            loader.load_state_dict(state)
        steps = rng.randint(2, 12)
        count, before = min(steps * size * world, samples - position), expected.position
        order = [(name, row) for name, _, row in itertools.islice(expected, count)]
        dealt = reference.batches(order, lanes, size, world, pad_last=True, before=before)
        running = list(map(iter, loaders))  # They stay alive, so that a pass of one step is no peek.
        assert [take(batches, source, steps) for batches in running] == [
            [[sample for sample in batch if sample != -1] for batch in batches] for batches in dealt
        ]
        states = [loader.state_dict() for loader in loaders]
        state, position = json.loads(json.dumps(states[0])), position + count
        assert all(other == state for other in states)
        assert state["position"] == position


def test_kept_new_removed_and_returning_sources_go_on_where_they_were(mix):
    state, batches = None, []
    for weights in {"a": 1, "d": 1}, {"d": 3, "e": 1}, {"e": 1, "a": 5, "d": 0}, {"a": 1, "d": 9}:
        source = mix(10**6, **weights)
        loader = resumed(source, state) if state else gl.Loader(source, 4, **SHUFFLED)
        batches += take(loader, source, 8)
        state = loader.state_dict()
    for name in "ade":
        rows = rows_of(name, batches)
        assert len(rows) == len(set(rows)) > 10


def test_a_kept_source_has_the_samples_that_it_would_have_had(mix):
    old, new = mix(a=1, d=1), mix(e=1, d=4)
    loader = gl.Loader(old, 4, lanes=1, **SHUFFLED)
    loader.seek(5)
    changed, unchanged = (rows_of("d", take(resumed(one, loader.state_dict()), one, 15)) for one in (new, old))
    assert changed[:30] == unchanged


def test_a_rare_source_gets_its_share_however_often_the_weights_change(mix):
    state, batches = None, []
    for number in range(50):  # Each phase alone would round the rare source's 0.2 samples to none.
        source = mix(10**6, d=49 + number % 2 / 10, e=1)
        loader = resumed(source, state, 5) if state else gl.Loader(source, 5)
        batches += take(loader, source, 2)
        state = loader.state_dict()
    assert 9 <= len(rows_of("e", batches)) <= 11


def test_a_state_does_not_grow_with_the_changes(mix):
    state, sizes = None, []
    for number in range(30):
        source, lanes = mix(10**6, a=1 + number % 3, e=1), 2 + number % 2
        loader = resumed(source, state, 12, lanes=lanes) if state else gl.Loader(source, 12)
        take(loader, source, 3)
        sizes.append(len((state := loader.state_dict())["extra"]))
    assert max(sizes) < 1.5 * sizes[1]
    assert state.keys() == gl.Loader(mix(b=1), 1).state_dict().keys()


def test_equal_weights_written_otherwise_and_a_source_without_weight_are_no_change(mix):
    loader = gl.Loader(old := mix(a=0.95, d=0.05), 4, lanes=3, **SHUFFLED)
    batches = take(loader, old, 9)
    again = resumed(new := mix(c=0, a=19, d=1), loader.state_dict())
    again.seek(0)
    assert take(again, new, 9) == batches


def test_a_grown_job_reads_little_more_than_a_fresh_one(tmp_path, loads):
    sources = {name: (write_shards(tmp_path / name, [20] * 124), 1) for name in "ab"}
    source, options = gl.Mix(sources), {"shuffle": True, "shuffle_window": 80, "workers": 1}
    small = gl.Loader(source, 16, rank=0, world_size=2, **options)
    small.seek(5)

    def decoded(state, **more):
        loads.clear()
        for loader in ranks(source, 2, 16, **options, **more):
            with loader:
                loader.load_state_dict(state or loader.state_dict())
                assert len(list(loader)) == (150 if state else 155)
        return len(loads)

    with pytest.warns(gl.LoaderWarning, match="Pass a multiple of it as lanes=.* in a Mix at once"):
        assert decoded(small.state_dict()) > 1800
    assert decoded(small.state_dict(), lanes=16) < 1.3 * decoded(None)


@pytest.mark.parametrize(
    ("step", "samples", "options", "epoch", "steps_left"),
    [
        (13, 80, {}, 1, 17),  # The epoch keeps its position, and takes the new length.
        (13, 20, {}, 1, 2),
        (16, 20, {}, 2, 5),  # It has run beyond that length, so it ends here.
        (20, 80, {}, 2, 20),  # An epoch that was over stays over.
        (20, 80, {"drop_last": True}, 2, 20),
    ],
)
def test_a_new_length_moves_the_end_of_the_epoch_and_no_sample(mix, step, samples, options, epoch, steps_left):
    old, new = mix(42 if options else 40, a=1, d=2), mix(samples, a=1, d=2)
    loader = gl.Loader(old, 4, **SHUFFLED, **options)
    loader.seek(step)
    changed = resumed(new, loader.state_dict(), **options)
    assert (changed.epoch, len(changed)) == (epoch, samples // 4)
    endless = flat(take(gl.Loader(mix(10**6, a=1, d=2), 4, **SHUFFLED), old, 99))
    start = 4 * step + (2 if options else 0)  # The first epoch dropped two samples.
    assert flat(take(changed, new)) == endless[start : start + 4 * steps_left]


@pytest.mark.parametrize("steps", [None, 7, math.inf])
def test_steps_count_on_through_changes_and_none_before_the_last_can_be_reached(mix, steps):
    loader = gl.Loader(mix(30, a=1, d=1), 4, steps=steps, **SHUFFLED)
    loader.seek(11)
    loader = resumed(mix(50, a=1, e=1), loader.state_dict(), steps=steps)
    loader.seek(30)
    source = mix(26, d=1, e=2)
    loader = resumed(source, loader.state_dict(), steps=steps)
    batches = take(itertools.chain.from_iterable(itertools.repeat(loader)), source, 20)
    rewound, later = loader.state_dict(rewind=5), loader.state_dict()
    assert take(resumed(source, rewound, steps=steps), source, 1) == batches[15:16]

    loader = resumed(source, later, steps=steps)
    for step in 30, 31, 38, 49:
        loader.seek(step)
        assert take(loader, source, 1) == batches[step - 30 : step - 29]
    with refused(ValueError, "Step 29 lies before step 30, at which the Mix last changed"):
        loader.seek(29)
    assert take(pickle.loads(pickle.dumps(loader)), source, 1) == batches[19:]


@pytest.mark.parametrize(("steps", "what"), [(None, "epoch"), (10, "pass")])
def test_set_epoch_keeps_the_changed_epochs_position_and_cannot_return_to_its_start(mix, steps, what):
    loader = gl.Loader(mix(40, a=1, d=1), 4, steps=steps, **SHUFFLED)
    loader.seek(13)
    loader = resumed(source := mix(40, a=1, d=3), loader.state_dict(), steps=steps)
    loader.set_epoch(1)
    passes = [take(loader, source) for _ in range(3)]
    assert list(map(len, passes)) == [7, 10, 10]
    loader = resumed(source, loader.state_dict(), steps=steps)
    loader.set_epoch(2)
    assert take(loader, source) == passes[1]
    loader.set_epoch(1)
    with refused(ValueError, f"The start of {what} 1 lies before step 13"):
        next(iter(loader))


def test_a_source_with_other_data_is_refused_even_if_it_was_removed_in_between(mix, datasets, tmp_path):
    first = gl.Loader(mix(a=1, b=1), 4).state_dict()
    other = gl.Mix({"a": (datasets["a"], 1), "b": (datasets["c"], 1)})
    for state in first, resumed(mix(a=1), first).state_dict():
        with refused(ValueError, "in source 'b' of the Mix: that had 1 files and 13 rows, .* give it a new name"):
            resumed(other, state)
    resumed(gl.Mix({"a": (datasets["a"], 1), "b, again": (datasets["c"], 1)}), first)

    tokens = write_at(tmp_path / "tokens.parquet", {"tokens": [list(range(9))]})
    state = gl.Loader(gl.Mix({"a": (gl.Packed(tokens, "tokens", 2), 1)}), 1).state_dict()
    with refused(ValueError, r"source 'a' of the Mix: its samples were \"Packed\('tokens', 2"):
        resumed(gl.Mix({"a": (gl.Packed(tokens, "tokens", 3), 1)}), state)


def test_the_states_of_a_mix_and_of_a_data_set_are_not_taken_for_each_other(mix, datasets):
    with refused(ValueError, "saved for a Mix, and this loader has one source"):
        resumed(datasets["a"], gl.Loader(mix(a=1), 4).state_dict())
    with refused(ValueError, r"its samples were 'rows', and these are 'Mix\(a: rows x 1\)'. Its position"):
        resumed(mix(a=1), gl.Loader(datasets["a"], 4).state_dict())


def test_an_edited_state_is_refused(mix):
    loader = gl.Loader(mix(a=1, d=1), 4, lanes=2, columns=NUMBER)
    loader.seek(5)
    state = resumed(source := mix(a=1, d=2), loader.state_dict()).state_dict()
    for change in {"lanes": 3}, {"extra": state["extra"].replace('"taken": [5', '"taken": [9')}, {"position": 19}:
        with refused(ValueError, "not a loader's state"):
            resumed(source, state | change)
