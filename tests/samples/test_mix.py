"""Weighted sources."""

import itertools
import math
import pickle
import random

import numpy as np
import pyarrow as pa
import pytest

import gpuload as gl
from tests.plan import reference
from tests.samples.checks import NUMBER, QUIET, any_order, check_resumes, real
from tests.support import ranks, refused, write_at, write_shards

pytestmark = pytest.mark.filterwarnings(QUIET)
COLUMNS = NUMBER | {"id": "id", "seed": gl.Seed()}


def read(batch):
    return real(batch, zip(*(batch[name].tolist() for name in ("source", "id", "seed")), strict=True))


def random_case(folder, rng):
    sources = {
        name: ([rng.choice([1, 2, 5, 13]) for _ in range(rng.randint(1, 6))], rng.choice([1, 2, 0.05, 0.3, 7]))
        for name in "abcde"[: rng.randint(1, 5)]
    }
    if rng.random() < 0.2:
        sources = {"none": ([3], 0)} | sources
    parts = {name: (write_shards(folder / name, counts), weight) for name, (counts, weight) in sources.items()}
    mix = gl.Mix(parts, samples=rng.choice([None, rng.randint(3, 90)]), source_column="source")
    return mix, sources


@pytest.mark.parametrize("seed", range(60))
def test_the_order_is_the_references(tmp_path, seed):
    rng = random.Random(seed)
    (mix, sources), order = random_case(tmp_path, rng), any_order(rng)
    size, world, ending = rng.randint(2, 9), rng.randint(1, min(3, len(mix))), {"pad_last": rng.random() < 0.3}
    endless = reference.Mixture(sources, order["shuffle"], order["seed"], order["lanes"], order["shuffle_window"])
    loaders, seeds = ranks(mix, size, world, columns=COLUMNS, **order, **ending), {}
    for epoch in range(3):
        samples = list(itertools.islice(endless, len(mix)))
        dealt = reference.batches(samples, order["lanes"], size, world, **ending, before=epoch * len(mix))
        for loader, batches in zip(loaders, dealt, strict=True):
            for batch, expected in zip(loader, batches, strict=True):
                assert len(batch["id"]) == len(expected)
                for (source, row, seed), sample in zip(
                    read(batch), [own for own in expected if own != -1], strict=True
                ):
                    assert (mix.names[source], row) == (sample[0], sample[2])
                    seeds[seed] = sample
    assert len(seeds) == len(set(seeds.values())) == 3 * len(mix)  # a source's every epoch has seeds of its own


@pytest.mark.parametrize("seed", range(8))
def test_it_resumes_from_every_step_at_another_world_size(tmp_path, seed):
    rng = random.Random(seed)
    check_resumes(random_case(tmp_path, rng)[0], read, rng, columns=COLUMNS)


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    return [
        write_shards(folder / name, sizes) for name, sizes in (("web", [100] * 20), ("code", [70] * 3), ("x", [31]))
    ]


def test_a_small_source_has_its_share_of_every_few_batches_and_each_row_once_an_epoch(sources):
    mix = gl.Mix(dict(zip("abc", zip(sources, (0.7, 0.25, 0.05), strict=True), strict=True)), source_column="source")
    assert repr(mix).startswith("<Mix: 2,241 samples; 'a' 70% (0.784 of its epochs), 'b' 25% (2.67 ")
    batches = list(gl.Loader(mix, 20, shuffle=True, shuffle_window=300, steps=400))
    which, rows = (np.concatenate([batch[name] for batch in batches]) for name in ("source", "id"))
    assert set(np.convolve(which == 2, np.ones(100, int), "valid")) <= {4, 5, 6}
    for source, size in enumerate((2000, 210, 31)):
        own = rows[which == source]
        epochs = own[: len(own) // size * size].reshape(-1, size)
        assert (np.sort(epochs) == np.arange(size)).all()
        assert len(set(map(tuple, epochs))) == len(epochs) > 1


def test_sources_of_one_shape_are_shuffled_apart(sources):
    rows = next(iter(gl.Loader(gl.Mix({"a": (sources[0], 1), "b": (sources[0], 1)}), 100, shuffle=True)))["id"]
    assert (rows[::2] == rows[1::2]).sum() < 3


def test_a_far_step_is_reached_in_closed_form_and_a_copy_goes_on_alike(sources):
    loader = gl.Loader(gl.Mix({"a": (sources[0], 95), "b": (sources[2], 5)}), 40, shuffle=True, steps=math.inf)
    loader.seek(10**12)
    copy = pickle.loads(pickle.dumps(loader))
    assert next(iter(copy))["id"].equal(next(iter(loader))["id"])
    loader.seek(2**62)
    with pytest.raises(gl.Error, match="Seek an earlier step"):
        next(iter(loader))


def test_a_window_is_not_read_again_when_the_mixtures_epoch_ends(sources, loads):
    mix = gl.Mix({"a": (sources[0], 99), "b": (sources[1], 1)}, samples=41)
    loader = gl.Loader(mix, 4, shuffle=True, shuffle_window=200, rank=1, world_size=2)
    assert sum(len(batch["id"]) for _ in range(30) for batch in loader) == 615
    assert len(loads) == len(set(loads))


def test_local_keeps_shards_on_their_rank(sources):
    loader = gl.Loader(gl.Mix({"a": (sources[1], 1)}), 7, shuffle="local", shuffle_window=70, rank=0, world_size=4)
    assert len({row // 70 for _ in range(6) for batch in loader for row in batch["id"].tolist()}) == 1


def test_packed_sources_keep_their_own_marks_and_strides(tmp_path):
    a = write_at(tmp_path / "a.parquet", {"tokens": pa.array([[1, 2], [3, 4, 5]] * 2, pa.list_(pa.int16()))}, 1)
    b = write_at(tmp_path / "b.parquet", {"tokens": [[11, 12, 13, 14, 15, 16, 17]]})
    parts = gl.Packed(a, "tokens", 4, eos=0, positions="p"), gl.Packed(b, "tokens", 4, bos=9, overlap=2, positions="p")
    (batch,) = gl.Loader(gl.Mix({"a": (parts[0], 1), "b": (parts[1], 1)}), 9)
    alone = [next(iter(gl.Loader(part, 9))) for part in parts]
    assert all(batch[key][turn::2].equal(alone[turn][key]) for key in batch for turn in (0, 1))


def test_windows_and_other_column_orders_mix(tmp_path):
    a = write_at(tmp_path / "a.parquet", {"x": [1, 2, 3], "text": list("abc")}, 2)
    b = write_at(tmp_path / "b.parquet", {"text": list("wxyz"), "x": [6, 7, 8, 9]})
    mix = gl.Mix({"a": (gl.Windows(a, 2), 1), "b": (gl.Windows(b, 2, 2), 1)})
    for _ in range(2):
        (batch,) = gl.Loader(mix, 9, cache=tmp_path / "cache")
        assert batch["x"].tolist() == [[1, 2], [6, 7], [2, 3], [8, 9]]
        assert list(map("".join, batch["text"])) == ["ab", "wx", "bc", "yz"]


def stamps(unit):
    return pa.array([1], pa.timestamp(unit))


@pytest.mark.parametrize(
    ("ours", "theirs", "columns", "message"),
    [
        ({"x": [1]}, {"x": [1], "y": [1]}, None, "'b' has the column 'y' and 'a' does not"),
        ({"x": [1]}, {"y": [1]}, ["x"], "In source 'b' of the Mix: There is no column 'x'"),
        ({"x": [1]}, {"x": [1.0]}, None, r"'a' gives 'x' \(int64 from 'x'\), 'b' gives 'x' \(float64"),
        ({"x": [1]}, {"x": ["1"]}, None, r"'b' gives 'x' \(text"),
        ({"x": stamps("ms")}, {"x": [1]}, None, r"'x' in us\).*'x'\)"),
        ({"x1": [1], "x2": [2]}, {"x3": [2], "x1": [1]}, {"x": gl.Stack("x*")}, "from 'x1', 'x2'.*from 'x1', 'x3'"),
        ({"x": [{"u": 1}]}, {"x": [{"u": 1, "v": 2}]}, None, r"gives nothing, 'b' gives \('x', 'v'\)"),
        ({"x": [1]}, {"x": [[1]]}, {"j": gl.Jagged(["x"])}, r"from 'x'\), 'b' gives .* from 'x'\[\]"),
    ],
)
def test_schemas_that_do_not_match_are_an_error_that_names_the_column(tmp_path, ours, theirs, columns, message):
    mix = gl.Mix({"a": (write_at(tmp_path / "a", ours), 1), "b": (write_at(tmp_path / "b", theirs), 1)})
    with refused(ValueError, message):
        gl.Loader(mix, 1, columns=columns)


def test_a_spec_makes_types_match(tmp_path):
    mix = gl.Mix({"a": (write_at(tmp_path / "a", {"x": [1]}), 1), "b": (write_at(tmp_path / "b", {"x": [0.5]}), 1)})
    assert next(iter(gl.Loader(mix, 2, columns={"x": gl.Column("x", dtype="float32")})))["x"].tolist() == [1, 0.5]


def test_columns_and_vocabularies_that_are_iterators_serve_every_source(tmp_path):
    mix = gl.Mix({name: (write_at(tmp_path / name, {"x": [name], "y": [1]}), 1) for name in "ab"})
    assert next(iter(gl.Loader(mix, 2, columns=iter(["x"])))) == {"x": ["a", "b"]}
    columns = {"x": gl.Category("x", reversed("ab"))}
    assert next(iter(gl.Loader(mix, 2, columns=columns)))["x"].tolist() == [1, 0]


@pytest.mark.parametrize(("lanes", "size", "weights"), [(8, 1, (1, 1)), (8, 1, (7, 3)), (64, 16, (99, 1))])
def test_every_global_batch_of_two_sources_is_within_one_sample_of_the_weights(sources, lanes, size, weights):
    mix = gl.Mix({"a": (sources[0], weights[0]), "b": (sources[1], weights[1])}, samples=10**6, source_column="source")
    loader = gl.Loader(mix, size * lanes, lanes=lanes, steps=40)
    assert all(abs(batch["source"].sum() - size * lanes * weights[1] / sum(weights)) < 1 for batch in loader)


def test_eight_ranks_with_one_sample_each_have_all_of_four_sources_in_every_step(sources):
    mix = gl.Mix(dict.fromkeys("abcd", (sources[0], 1)), source_column="source")
    for step in zip(*ranks(mix, 1, 8, shuffle_window=100, steps=30), strict=True):
        assert {batch["source"].item() for batch in step} == {0, 1, 2, 3}


def test_bad_arguments_are_refused(sources):
    a = sources[2]
    for given, options, message in [
        ([a], {}, "takes a dict"),
        ({"a": a}, {}, "takes a dict"),
        ({"a": (a, -1)}, {}, "weight of 'a'"),
        ({"a": (a, math.nan)}, {}, "weight of 'a'"),
        ({"a": (a, 0)}, {}, "Every weight"),
        ({"a": (a, 1)}, {"samples": 0}, "samples must be"),
        ({"a": (a, 1)}, {"source_column": "id"}, "is the name of a column"),
        ({"a": (gl.Mix({"b": (a, 1)}), 1)}, {}, "itself a Mix"),
        ({"a": (a, 1), "b": (gl.Windows(a, 2), 1)}, {}, "'a' gives rows and 'b' gives windows of 2"),
        ({"a": (gl.Windows(a, 99), 1)}, {}, "Source 'a' of the Mix has no samples"),
    ]:
        with refused(ValueError, message):
            gl.Loader(gl.Mix(given, **options), 1)
