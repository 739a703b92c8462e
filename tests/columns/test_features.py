"""Crossed columns, a fill for each column of a Stack, and sparse features that are cut."""

import re

import numpy as np
import pyarrow as pa
import pytest
import xxhash

import gpuload as gl
from tests.support import refused, write

DECODERS = pytest.mark.parametrize("decoder", ["auto", "arrow"])


def crossed(values, buckets, seed=0):
    """The definition in docs/columns.md."""
    if None in values:
        return -1
    for value in values:
        data = value.encode() if isinstance(value, str) else value.to_bytes(8, "little", signed=True)
        seed = xxhash.xxh64_intdigest(xxhash.xxh64_intdigest(data).to_bytes(8, "little"), seed)
    return seed % buckets


def whole(path, spec, **options):
    (batch,) = gl.Loader(path, 10**6, columns={"x": spec}, **options)
    return batch["x"]


def lists_of(batch):
    return [part.tolist() for part in batch.values.split(batch.offsets.diff().tolist())]


def test_the_ids_of_a_cross_never_change(tmp_path):
    path = write(tmp_path, {"user": [7, -1], "page": ["home", "é"]})
    assert whole(path, gl.Crossed(["user", "page"], 2**62)).tolist() == [3243418080230621164, 3548284460696166971]
    assert whole(path, gl.Crossed(["page", "user"], 1000, seed=2**64 - 1)).tolist() == [876, 869]


@DECODERS
def test_a_cross_follows_its_definition_whatever_the_integer_type_or_row_group(tmp_path, decoder):
    rng = np.random.default_rng(0)
    users = [None if n == 0 else int(n) - 9 for n in rng.integers(0, 30, 300)]
    pages = [None if n == 0 else "p" * n for n in rng.integers(0, 45, 300)]
    path = write(tmp_path, {"user": pa.array(users, pa.int8()), "page": pages}, row_group_size=37)
    spec = gl.Stack([gl.Crossed(["user", "page", "id"], 10**9, seed=5), gl.Crossed(["page", "page"], 99)], fill=-1)
    rows = enumerate(zip(users, pages, strict=True))
    expected = [[crossed([user, page, i], 10**9, 5), crossed([page, page], 99)] for i, (user, page) in rows]
    assert whole(path, spec, decoder=decoder).tolist() == expected


@DECODERS
def test_lists_are_crossed_value_by_value_and_with_their_rows_scalars(tmp_path, decoder):
    items, kinds, users = [[1, 2], None, [], [None, 4], [5]], [["a", "b"], [], None, ["c", "d"], ["e"]], [*"uvwx", None]
    path = write(tmp_path, {"items": items, "kinds": kinds, "user": users})
    spec = gl.Crossed(["user", "items", "kinds"], 10**9)
    expected = [
        [crossed([user, *pair], 10**9) for pair in zip(row_items or [], row_kinds or [], strict=True)]
        for user, row_items, row_kinds in zip(users, items, kinds, strict=True)
    ]
    assert lists_of(whole(path, gl.Ragged(spec, fill=-1), decoder=decoder)) == expected
    sparse = whole(path, gl.Jagged([spec, gl.Crossed(["id", "user"], 50)], fill=-1), decoder=decoder)
    assert sparse.keys == ["user_x_items_x_kinds", "id_x_user"]
    assert lists_of(sparse) == [*expected, *([crossed([i, user], 50)] if user else [] for i, user in enumerate(users))]


@DECODERS
def test_a_cross_of_columns_that_are_decoded_in_different_groups(tmp_path, decoder):
    path = write(tmp_path, {f"c{i}": np.arange(20) * i for i in range(200)})
    crosses = [gl.Crossed([f"c{i}", f"c{199 - i}"], 10**9) for i in range(100)]
    (batch,) = gl.Loader(path, 20, columns={"all": gl.Stack("c*"), "x": gl.Stack(crosses)}, decoder=decoder)
    assert batch["all"].tolist() == np.outer(range(20), range(200)).tolist()
    assert batch["x"].tolist() == [[crossed([n * i, n * (199 - i)], 10**9) for i in range(100)] for n in range(20)]


def test_a_folder_cache_tells_crosses_and_fills_apart(tmp_path):
    path = write(tmp_path / "data", {"a": [1, None], "b": [None, 4], "c": [5, 6]})
    specs = [
        gl.Hashed("c", 10**9),
        *(gl.Crossed(names, 10**9) for names in (["c", "id"], ["c", "c"], ["id", "c"], ["c", "id", "c"])),
        gl.Crossed(["c", "id"], 10**9, seed=1),
        *(gl.Stack(["a", "b"], fill={"a": 1, "b": fill}) for fill in (1, 2, 3)),
    ]
    for spec in specs * 2:
        assert whole(path, spec, cache=tmp_path / "cache").tolist() == whole(path, spec).tolist()


@DECODERS
@pytest.mark.parametrize("dtype", ["float64", "bfloat16", "int16"])
def test_each_column_of_a_stack_gets_its_own_fill(tmp_path, dtype, decoder):
    rng = np.random.default_rng(0)
    values, nulls = rng.integers(0, 9, (90, 70)).astype(float), rng.random((90, 70)) < 0.3
    path = write(tmp_path, {f"f{i}": pa.array(values[:, i], mask=nulls[:, i]) for i in range(70)}, row_group_size=50)
    fill = {"f6?": -3, "f[56]?": -4, **{f"f{i}": 10 + i for i in range(40)}, "f61": -5, "f0": None}
    fills = [-1, *range(11, 50), *[-1] * 10, *[-4] * 10, -3, -5, *[-3] * 8]  # -1 is the loader's
    batch = whole(path, gl.Stack("f*", dtype=dtype, fill=fill), fill=-1, decoder=decoder)
    assert batch.tolist() == np.where(nulls, fills, values).tolist()


@pytest.mark.parametrize(("truncate", "kept"), [("right", slice(2)), ("left", slice(-2, None))])
def test_jagged_cuts_values_and_weights_alike(tmp_path, truncate, kept):
    lists = [list(range(i, i + i % 5)) for i in range(60)]
    path = write(tmp_path, {"a": lists, "w": [[n / 2 for n in row] for row in lists]}, row_group_size=7)
    features, weights = {"cut": "a", "whole": "a", "id": "id"}, ["w", "w", "id"]
    spec = gl.Jagged(features, weights=weights, max_length={"cut": 2, "id": 1}, truncate=truncate)
    for batch in gl.Loader(path, 8, columns={"x": spec, "id": "id"}, shuffle=True, shuffle_window=21):
        rows, sparse = batch["id"].tolist(), batch["x"]
        assert lists_of(sparse) == [*(lists[i][kept] for i in rows), *(lists[i] for i in rows), *([i] for i in rows)]
        assert (2 * sparse.weights[: -len(rows)]).tolist() == sparse.values[: -len(rows)].tolist()


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (gl.Crossed(["id"], 9), "two columns or more"),
        (gl.Crossed(["id", "real"], 9), "Crossed takes strings or integers, but column 'real'"),
        (gl.Crossed(["id", gl.Hashed("id", 3)], 9), "give it their names"),
        (gl.Crossed(["id", "holes"], 0), "buckets must be"),
        (gl.Crossed(["id", "holes"], 9), "Column 'holes' has nulls"),
        (gl.Crossed(["long", "short"], 9), "column 'long' has a list of 4 where 'short' has one of 3"),
        (gl.Stack(["holes", "id"], fill={"hole": 0}), "'hole', which is not a column of its Stack. Did you mean"),
        (gl.Stack(["holes", "id"], fill={"id": 0}), "Column 'holes' has nulls"),
        (gl.Stack(["holes", "id"], fill={"holes": 0.5}), "fill=0.5 does not fit"),
        (gl.Stack(["holes", "id"], fill=[0, 1]), "or a dict from each column's name"),
        (gl.Jagged("long", max_length={"lng": 2}), "max_length names 'lng'"),
        (gl.Jagged("long", max_length=0), "max_length must be"),
        (gl.Jagged("long", truncate="left"), "needs a max_length="),
        (gl.Jagged("long", weights="short", max_length=2), "does not have a weight for each value"),
    ],
)
def test_what_cannot_be_delivered_is_refused(tmp_path, spec, message):
    columns = {"real": [0.5, 1], "holes": [1, None], "long": [[1], [1, 2, 3, 4]], "short": [[1], [1, 2, 3]]}
    with refused(ValueError, re.escape(message)):
        whole(write(tmp_path, columns), spec)
