"""The width of padded batches, and seeds of fewer bits."""

import re

import numpy as np
import pyarrow as pa
import pytest

import gpuload as gl
from tests.support import refused, write

RNG = np.random.default_rng(0)
LISTS = {
    name: [None if length == 3 else list(range(1, length + 1)) for length in RNG.integers(0, most, 200)]
    for name, most in (("a", 14), ("b", 9))
}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    columns = {name: pa.array(lists, pa.list_(pa.int32())) for name, lists in LISTS.items()}
    return gl.Dataset(write(tmp_path_factory.mktemp("padding"), columns, row_group_size=17))


def kept(name, rows, max_length=None, truncate=False):
    lists = [LISTS[name][row] or [] for row in rows.tolist()]
    return [one[-max_length:] if truncate == "left" else one[:max_length] for one in lists]


def check(padded, lists, width, side="right"):
    padding = [[-1] * (width - len(one)) for one in lists]
    rows = [one + pad if side == "right" else pad + one for one, pad in zip(lists, padding, strict=True)]
    assert padded.values.tolist() == rows
    assert padded.lengths.tolist() == list(map(len, lists))


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize(
    ("max_length", "truncate", "multiple_of"), [(8, False, 1), (8, "left", 4), (7, True, 4), (None, False, 8)]
)
def test_the_width_is_the_longest_list_after_cutting_rounded_up(data, side, max_length, truncate, multiple_of):
    spec = gl.Padded("a", max_length=max_length, truncate=truncate, multiple_of=multiple_of, side=side, value=-1)
    widths = set()
    for batch in gl.Loader(data, 2, columns={"a": spec, "id": "id"}, shuffle=True, shuffle_window=40):
        lists = kept("a", batch["id"], max_length, truncate)
        widths.add(width := -(-max(map(len, lists)) // multiple_of) * multiple_of)
        check(batch["a"], lists, width, side)
    assert len(widths) > 1


def test_a_group_has_the_width_of_its_widest_member(data):
    columns = {
        "a": gl.Padded("a", max_length=6, multiple_of=2, width_group="pair", value=-1),
        "b": gl.Padded("b", multiple_of=2, width_group="pair", value=-1, side="left", dtype="int64"),
        "alone": gl.Padded("a", value=-1),
        "id": "id",
    }
    for batch in gl.Loader(data, 2, columns=columns, shuffle=True, shuffle_window=40):
        a, b, whole = kept("a", batch["id"], 6), kept("b", batch["id"]), kept("a", batch["id"])
        longest = max(map(len, a + b))
        check(batch["a"], a, longest + longest % 2)
        check(batch["b"], b, longest + longest % 2, "left")
        check(batch["alone"], whole, max(map(len, whole)))


def test_options_of_the_gather_share_one_folder_cache(data, tmp_path):
    list(gl.Loader(data, 8, columns={"a": gl.Padded("a"), "seed": gl.Seed()}, cache=tmp_path))
    entries = set(tmp_path.rglob("*.blocks"))
    columns = {"a": gl.Padded("a", max_length=4, multiple_of=4), "seed": gl.Seed(bits=32)}
    assert {batch["a"].values.shape[1] for batch in gl.Loader(data, 8, columns=columns, cache=tmp_path)} == {4}
    assert entries
    assert set(tmp_path.rglob("*.blocks")) == entries


@pytest.mark.parametrize(
    ("specs", "message"),
    [
        ([gl.Padded("a", length=4, max_length=8)], "cannot have max_length="),
        ([gl.Padded("a", length=4, width_group="pair")], "cannot have width_group="),
        ([gl.Padded("a", length=6, multiple_of=4)], "not a multiple"),
        ([gl.Padded("a", max_length=0)], "max_length must be a whole number, 1 or more"),
        ([gl.Padded("a", multiple_of=0)], "multiple_of must be a whole number, 1 or more"),
        ([gl.Padded("a", width_group="pair"), gl.Padded("b", width_group="piar")], "Only 'x' has width_group='pair'"),
        ([gl.Padded("a", width_group="p"), gl.Padded("b", width_group="p", multiple_of=2)], "one multiple_of="),
        ([gl.Seed(bits=64)], "bits must be at most 63"),
    ],
)
def test_options_that_conflict_are_refused(data, specs, message):
    with refused(ValueError, re.escape(message)):
        gl.Loader(data, 4, columns=dict(zip("xy", specs, strict=False)))


def test_numpy_takes_a_seed_of_32_bits(data):
    (batch,) = gl.Loader(data, 200, columns={"short": gl.Seed(bits=32), "long": gl.Seed()})
    draws = {np.random.RandomState(seed).rand() for seed in batch["short"].tolist()}
    assert len(draws) == 200
    assert 2**31 < batch["short"].max() < 2**32 < batch["long"].min()
