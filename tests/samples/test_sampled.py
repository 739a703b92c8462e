"""Rows that each epoch draws anew."""

import datetime
import decimal
import itertools
import math
import random
from collections import Counter

import numpy as np
import pyarrow as pa
import pytest
import torch

import gpuload as gl
from gpuload.samples.sampled_rates import RateSpec
from tests.loader.test_auto_window import SORTED, write_large
from tests.plan import reference
from tests.samples.checks import NUMBER, QUIET, any_order, check_resumes, real, write_randomly
from tests.support import flat, ids, ranks, refused, write, write_shards

pytestmark = pytest.mark.filterwarnings(QUIET)
RATES = {"none": 0, "rare": 0.07, "most": 0.9, "all": 1, "more": 2.5, None: 0.3}
DAYS = [datetime.date(2020, 1, day) for day in (1, 2, 3)]


def random_case(folder, rng):
    """Return a Sampled, the rates of each shard's rows, and the labels. `id` is a row's number."""
    count = rng.randint(20, 70)
    labels = ["more", *rng.choices(list(RATES), [rng.random() ** 3 for _ in RATES], k=count - 2), "all"]
    columns = {"id": range(count), "label": labels, "weight": [float(RATES[label]) for label in labels]}
    table = pa.table(columns | {"list": [[row] * (row % 3) for row in range(count)]})
    sizes, constant = write_randomly(folder, table, rng, 15), rng.choice([0.3, 1.7])
    source, rates = rng.choice(
        [
            (lambda: gl.Sampled(folder, RATES, by="label"), iter(columns["weight"])),
            (lambda: gl.Sampled(folder, "weight"), iter(columns["weight"])),
            (lambda: gl.Sampled(folder, constant), itertools.repeat(constant)),
        ]
    )
    return source(), [list(itertools.islice(rates, size)) for size in sizes], labels


@pytest.mark.parametrize("seed", range(24))
def test_it_has_the_references_rows_and_order(tmp_path, seed, request):
    if seed % 2:
        request.getfixturevalue("small_blocks")
    rng = random.Random(seed)
    (source, rates, labels), order = random_case(tmp_path, rng), any_order(rng)
    size, world, lanes = rng.randint(2, 7), rng.randint(1, 3), order["lanes"]
    columns = NUMBER | {"id": "id", "label": "label", "list": gl.Ragged("list")}
    loaders = ranks(source, size, world, columns=columns, **order)
    for epoch in range(2):
        rows = reference.sampled_order(rates, order["shuffle"], order["seed"], epoch, lanes, order["shuffle_window"])
        assert len(rows) == len(source)
        for loader, batches in zip(loaders, reference.batches(rows, lanes, size, world), strict=True):
            assert len(loader) == len(batches)
            for batch, expected in zip(loader, batches, strict=True):
                assert batch["id"].tolist() == batch["number"].tolist() == expected
                assert batch["label"] == [labels[row] for row in expected]
                assert batch["list"].values.tolist() == flat([row] * (row % 3) for row in expected)


def read(batch):
    return real(batch, list(zip(batch["id"].tolist(), batch["seed"].tolist(), strict=True)))


@pytest.mark.parametrize("seed", range(3))
def test_it_resumes_from_every_step_at_another_world_size(tmp_path, seed):
    rng = random.Random(seed)
    check_resumes(random_case(tmp_path, rng)[0], read, rng, columns=NUMBER | {"id": "id", "seed": gl.Seed()})


def draws_by_epoch(source, rows, epochs, **options):
    loader = gl.Loader(source, len(source), columns=["id"], steps=epochs, **options)
    return np.array([np.bincount(batch["id"], minlength=rows) for batch in loader])


def test_every_row_has_its_rate_even_in_a_row_group_that_expects_less_than_one(tmp_path):
    rates = np.array([[0.02, 0.05, 0.1], [1, 0, 2.5], [0.9, 0.7, 0.6], [0.03, 1, 0], [0.5, 0.35, 0.25]]).ravel()
    source = gl.Sampled(write(tmp_path, {"rate": rates}, 3), "rate")
    draws = draws_by_epoch(source, 15, 1500)
    assert len(source) == 8
    assert ((np.floor(rates) <= draws) & (draws <= np.ceil(rates))).all()
    assert (abs(draws.mean(axis=0) - rates) <= 4 * np.sqrt(rates % 1 * (1 - rates % 1) / len(draws))).all()


@pytest.mark.parametrize(("rates", "length"), [([1, 1, 0.2], 3), ([0.1] * 13, 1), ([0.9, 0.7], 2), ([1e-12], 1)])
def test_rounding_the_length_leaves_out_no_row_for_good_and_repeats_none(tmp_path, rates, length):
    source = gl.Sampled(write(tmp_path, {"rate": rates}), "rate")
    assert len(source) == length
    assert (draws_by_epoch(source, len(rates), 150).max(axis=0) == 1).all()


def test_every_day_has_its_share_of_negatives_and_they_are_new_in_each_epoch(tmp_path):
    labels = np.arange(10_000) % 20 == 0  # With a period, taking every tenth row would not be a fair sample.
    data = gl.Dataset(write(tmp_path, {"label": labels}, 1000))
    source = gl.Sampled(data, {np.int64(0): 0.1, 1: 1}, by="label")
    assert repr(source) == "<Sampled: 1,450 samples an epoch, from 10,000 rows>"
    draws = draws_by_epoch(source, len(labels), 4, shuffle=True)
    assert (draws[:, labels] == 1).all()
    assert (draws[:, ~labels].reshape(4, 10, -1).sum(axis=2) == 95).all()
    assert all(60 < (one & other)[~labels].sum() < 140 for one, other in itertools.combinations(draws, 2))


def test_the_rate_1_gives_the_plain_batches_and_a_row_that_is_drawn_twice_has_two_seeds(data):
    options = {"columns": NUMBER | {"id": "id", "seed": gl.Seed()}, "shuffle": True, "shuffle_window": 30}
    assert list(map(read, gl.Loader(gl.Sampled(data, 1), 9, **options))) == list(
        map(read, gl.Loader(data, 9, **options))
    )
    loader = gl.Loader(gl.Sampled(data, 2.3), 9, **options)
    samples = flat(read(batch) for _ in range(8) for batch in loader)
    assert len({seed for _, seed in samples}) == len(samples) == 8 * 237


def test_rates_follow_filters_and_transforms_and_the_index_numbers_the_rows_that_pass(data):
    kept = gl.Dataset(data, filters=[("id", ">=", 10)])
    mapped = kept.map(lambda table: {"times": table["id"].to_numpy() % 3}, passthrough=True)
    loader = gl.Loader(gl.Sampled(mapped, "times"), 500, columns=NUMBER | {"id": "id"})
    (batch,) = loader
    assert batch["id"].tolist() == (batch["number"] + 10).tolist() == flat([row] * (row % 3) for row in range(10, 103))
    assert loader.stats().dropped == 31


@pytest.mark.parametrize(
    ("column", "rate"),
    [
        (pa.array(["a", None, "b"]).dictionary_encode(), {"a": 2, None: 0, "b": 1, "unused": 5}),
        (pa.array([0.0, 1.0, 2.0], pa.float32()), {0: 2, 1: 0, 2: 1}),
        ([7, 8, 9], dict(zip(pa.array([7, 8, 9]), torch.tensor([2.0, 0.0, 1.0]), strict=True))),
        (DAYS, dict(zip(DAYS, (2, 0, 1), strict=True))),
        (pa.array([2, 0, 1], pa.uint8()), None),
        ([decimal.Decimal(text) for text in ("2.0", "0.0", "1.0")], None),
    ],
)
def test_labels_and_weights_of_other_types_and_in_a_struct(tmp_path, column, rate):
    path = write(tmp_path, {"s": pa.StructArray.from_arrays([pa.array(column)], ["x"])})
    source = gl.Sampled(path, rate, by=("s", "x")) if rate else gl.Sampled(path, ("s", "x"))
    assert ids(gl.Loader(source, 9, columns=["id"])) == [[0, 0, 2]]


@pytest.mark.parametrize("cache", ["host", "folder"])
def test_a_cache_serves_every_epoch_and_the_index_keeps_the_counts(tmp_path, cache, loads, monkeypatch):
    path = write(tmp_path / "data", {"label": np.arange(200) % 2}, 20)

    def loader(rate, **options):
        source = gl.Sampled(gl.Dataset(path, index=tmp_path / "index"), {0: rate, 1: 1}, by="label")
        return gl.Loader(source, 7, shuffle=True, shuffle_window=30, **options)

    plain, cached = loader(0.25), loader(0.25, cache=tmp_path / "cache" if cache == "folder" else cache)
    expected = [ids(plain) for _ in range(3)]
    plain.close()
    loads.clear()
    assert [ids(cached) for _ in range(3)] == expected
    assert len(loads) == 10
    if cache == "folder":
        other = loader(0.5, cache=tmp_path / "cache", seed=3)
        assert (len(flat(ids(other))), other.stats().shards) == (150, 0)
        monkeypatch.setattr(RateSpec, "read_values", lambda *args: pytest.fail("it read the labels again"))
        assert ids(loader(0.25, cache=tmp_path / "cache")) == expected[0]
    with refused(ValueError, r"were \"Sampled\(\{0: 0.25, 1: 1\}, by='label'\)\", and these are .*0: 0.5"):
        loader(0.5).load_state_dict(plain.state_dict())


def test_where_the_rates_are_low_a_window_holds_no_more_row_groups_than_elsewhere(tmp_path, loads):
    path = write(tmp_path, {"rate": [0.02] * 5000 + [1] * 5000}, 100)
    loader = gl.Loader(gl.Sampled(path, "rate"), 2, shuffle_window=200, workers=1)
    next(iter(loader))
    loader.close()
    assert len(loads) < 15  # Its first 200 samples lie in 51 row groups.


@pytest.mark.parametrize("names", ["ab", "ba"])
def test_it_mixes_with_plain_rows_and_goes_on_through_a_change(tmp_path, names, small_blocks):
    plain, rates = write_shards(tmp_path / "a", [40, 7]), [0.5, 1, 2, 0] * 10
    sources = {"a": plain, "b": gl.Sampled(write(tmp_path / "b", {"rate": rates}, 6), "rate")}
    state, rows = None, {"a": [], "b": []}
    for weights, lanes, steps in ({"a": 1, "b": 1}, 1, 3), ({"a": 1, "b": 3}, 3, 4), ({"a": 2, "b": 1}, 1, 15):
        mix = gl.Mix({name: (sources[name], weights[name]) for name in names}, samples=999, source_column="s")
        options = {"shuffle": True, "shuffle_window": 25, "lanes": lanes, "steps": steps}
        loader = gl.Loader(mix, 6, columns=NUMBER | {"id": "id"}, **options)
        if state:
            loader.load_state_dict(state)
        for batch in loader:
            assert batch["id"].equal(batch["number"])
            for source, row in zip(batch["s"].tolist(), batch["id"].tolist(), strict=True):
                rows[names[source]].append(row)
        state = loader.state_dict()
    assert sorted(rows["a"][:47]) == list(range(47))
    drawn = Counter(rows["b"][:35])
    assert all(math.floor(rate) <= drawn[row] <= math.ceil(rate) for row, rate in enumerate(rates))


@pytest.mark.parametrize(
    ("bad", "shown"), [(-1.0, "has -1.0"), (None, "has a null"), (math.nan, "has nan"), (math.inf, "has inf")]
)
def test_a_bad_rate_names_its_row_group(tmp_path, bad, shown):
    with refused(ValueError, f"column 'rate' {shown} in row group 1 of '.*data.parquet'"):
        gl.Sampled(write(tmp_path, {"rate": [1.0, 1.0, 1.0, bad]}, 2), "rate")


def test_rates_that_change_after_counting_are_an_error(data):
    rate = [1]
    source = gl.Sampled(gl.Dataset(data).map(lambda table: {"rate": rate * len(table)}), "rate")
    rate[0] = 2
    with refused(ValueError, "The rates in row group 0 .* are not those that were counted"):
        list(gl.Loader(source, 5))


def test_a_label_that_the_default_window_cannot_mix_is_refused_as_it_is_for_plain_rows(tmp_path):
    source = gl.Sampled(write_large(tmp_path / "a.parquet", {"label": SORTED}), 0.5)
    with refused(ValueError, "stored in order of the label(.|\n)*gpuload prepare"):
        next(iter(gl.Loader(source, 10, columns=["label"], shuffle=True)))


def test_bad_arguments_are_refused(tmp_path):
    path = write(tmp_path, {"label": [0, 1, 2], "text": list("abc"), "list": [[1]] * 3, "big": [1e30] * 3}, 2)
    for rate, by, message in [
        ({0: 1, 1: 1}, "label", "'label' has the value 2 in row group 1 .* rates only for 0, 1"),
        ({"0": 1}, "label", "has the value 0 in row group 0 .* rates only for '0'"),
        ({0: -1}, "label", "The rate of 0 must be a number from 0"),
        ({0: None}, "label", "The rate of 0 must be"),
        ({}, "label", "is empty"),
        ({0: 1}, None, "needs by="),
        ({0: 1}, "list", "by takes a column of numbers"),
        ({0: 1}, "lable", "Did you mean 'label'"),
        (0.5, "label", "by= goes with a dict"),
        (math.nan, None, "rate must be a number from 0"),
        ([0.5], None, "rate must be a number, a column's name or a dict"),
        ("text", None, "A column of rates holds numbers"),
        ("big", None, r"rates of row group 0 .* add up to 2e\+30 samples"),
        (0, None, "an epoch has no step: .* Every row has the rate 0"),
    ]:
        with refused(ValueError, message):
            gl.Loader(gl.Sampled(path, rate, by=by), 1)
