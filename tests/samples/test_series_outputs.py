"""What each spec gives under Groups, and under Windows with `min_length`."""

import itertools
import random

import pyarrow as pa
import pytest
import torch

import gpuload as gl
from tests.samples.checks import QUIET, table_of, write_randomly
from tests.support import flat, refused, write

pytestmark = pytest.mark.filterwarnings(QUIET)


@pytest.fixture
def path(tmp_path):
    table = {
        "user": ["a", "a", "a", "b"],
        "age": [30, 31, 32, 50],
        "x": [0.5, None, 2.5, 3.5],
        "item": [7, None, 9, 6],
        "vector": pa.array([[i, -i] for i in range(1, 5)], pa.list_(pa.int8(), 2)),
        "tags": [[1], [], [2, 3], [4]],
        "blob": [b"a", b"b", b"", None],
        "seen": [[{"item": 5, "pair": [i, 1]}] * (i % 3) for i in range(4)],
        "point": [{"u": i, "v": 9 - i} for i in range(4)],
    }
    return write(tmp_path, table, 2)


def plain(value):
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, gl.JaggedBatch):
        assert value.offsets.tolist() == [0, *itertools.accumulate(value.lengths.tolist())]
        assert value.length_per_key == value.lengths.view(-1, value.stride).sum(1).tolist()
        return value.stride, value.values.tolist(), value.lengths.tolist()
    return (type(value).__name__, *(tensor.tolist() for tensor in value)) if isinstance(value, tuple) else value


def only(source, spec):
    (batch,) = gl.Loader(source, 9, columns={"it": spec})
    return batch["it"].tolist() if isinstance(batch["it"], torch.Tensor) else plain(batch["it"])


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        ("id", ("PaddedBatch", [[0, 1, 2], [3, 0, 0]], [3, 1])),
        ("age", [30, 50]),
        (gl.Stack(["age"]), [[30], [50]]),
        ("user", ["a", "b"]),
        (gl.Index(), [0, 1]),
        (gl.Column("item", fill=-1), ("PaddedBatch", [[7, -1, 9], [6, 0, 0]], [3, 1])),
        (gl.Column("x", fill=0, mask=True), ("MaskedBatch", [[0.5, 0, 2.5], [3.5, 0, 0]], [[1, 0, 1], [1, 0, 0]])),
        (gl.Stack(["id", "age"]), ("PaddedBatch", [[[0, 30], [1, 31], [2, 32]], [[3, 50], [0, 0], [0, 0]]], [3, 1])),
        ("vector", ("PaddedBatch", [[[1, -1], [2, -2], [3, -3]], [[4, -4], [0, 0], [0, 0]]], [3, 1])),
        (gl.Category("item", [9, 7, 6], unknown=5), ("PaddedBatch", [[1, 5, 0], [2, 0, 0]], [3, 1])),
        (
            "point",
            {
                "u": ("PaddedBatch", [[0, 1, 2], [3, 0, 0]], [3, 1]),
                "v": ("PaddedBatch", [[9, 8, 7], [6, 0, 0]], [3, 1]),
            },
        ),
        ("blob", [[b"a", b"b", b""], [None]]),
        (gl.Ragged("item", fill=0), ("RaggedBatch", [7, 0, 9, 6], [0, 3, 4])),
        (gl.Ragged("vector"), ("RaggedBatch", [[1, -1], [2, -2], [3, -3], [4, -4]], [0, 3, 4])),
        (gl.Ragged(gl.Stack(["id", "age"])), ("RaggedBatch", [[0, 30], [1, 31], [2, 32], [3, 50]], [0, 3, 4])),
        (gl.Ragged(gl.Column("item", mask=True)), ("MaskedBatch", [7, 0, 9, 6], [1, 0, 1, 1])),
        (gl.Padded("id", length=4, value=-1), ("PaddedBatch", [[0, 1, 2, -1], [3, -1, -1, -1]], [3, 1])),
        (
            gl.Padded("x", fill=1, value=-0.5, side="left"),
            ("LeftPaddedBatch", [[0.5, 1, 2.5], [-0.5, -0.5, 3.5]], [3, 1]),
        ),
        (gl.Padded("id", length=2, truncate=True), ("PaddedBatch", [[0, 1], [3, 0]], [2, 1])),
        (gl.Padded("id", max_length=2, truncate="left"), ("PaddedBatch", [[1, 2], [3, 0]], [2, 1])),
        (gl.Padded("id", max_length=9, multiple_of=2), ("PaddedBatch", [[0, 1, 2, 0], [3, 0, 0, 0]], [3, 1])),
        (gl.Padded(gl.Hashed("item", 1), fill=2, value=3), ("PaddedBatch", [[0, 2, 0], [0, 3, 3]], [3, 1])),
        (gl.Padded(gl.Stack(["id"]), side="left"), ("LeftPaddedBatch", [[[0], [1], [2]], [[0], [0], [3]]], [3, 1])),
        ("tags", ("RaggedBatch", [1, 2, 3, 4], [0, 1, 1, 3, 4, 4, 4])),
        (gl.Ragged(gl.Ragged("tags")), ("RaggedBatch", [1, 2, 3, 4], [0, 1, 1, 3, 4])),
        (gl.Padded(gl.Ragged("tags"), side="left"), ("RaggedBatch", [1, 2, 3, 4], [0, 1, 1, 3, 3, 3, 4])),
        (gl.Padded("tags", max_length=1), ("PaddedBatch", [[[1], [0], [2]], [[4], [0], [0]]], [[1, 0, 1], [1, 0, 0]])),
        (gl.Jagged(["item", "tags", "age"]), (2, [7, 9, 6, 1, 2, 3, 4, 30, 50], [2, 1, 3, 1, 1, 1])),
        (gl.Jagged(["tags", "id"], max_length=2), (2, [1, 2, 4, 0, 1, 3], [2, 1, 2, 1])),
        (gl.Jagged(["tags", "id"], max_length={"id": 1}, truncate="left"), (2, [1, 2, 3, 4, 2, 3], [3, 1, 1, 1])),
        (("seen", "item"), ("RaggedBatch", [5, 5, 5], [0, 0, 1, 3, 3, 3, 3])),
        (gl.Jagged([("seen", "item")]), (2, [5, 5, 5], [3, 0])),
        (
            gl.Padded(("seen", "pair"), shape=2, max_length=1, value=9),
            ("PaddedBatch", [[[[9, 9]], [[1, 1]], [[2, 1]]], [[[9, 9]]] * 3], [[0, 1, 1], [0, 0, 0]]),
        ),
    ],
    ids=str,
)
def test_what_a_spec_gives_for_groups(path, spec, expected):
    assert only(gl.Groups(path, "user", static=["user", "age"]), spec) == expected


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        ("id", ("PaddedBatch", [[0, 1, 2, 0], [3, 0, 0, 0]], [3, 1])),
        ("age", [30, 50]),
        ("blob", [[b"a", b"b", b""], [None]]),
        (gl.Column("item", mask=True), ("MaskedBatch", [[7, 0, 9, 0], [6, 0, 0, 0]], [[1, 0, 1, 0], [1, 0, 0, 0]])),
        (gl.Padded("id", side="left", value=9), ("LeftPaddedBatch", [[9, 0, 1, 2], [9, 9, 9, 3]], [3, 1])),
        (gl.Padded("id", max_length=4), ("PaddedBatch", [[0, 1, 2], [3, 0, 0]], [3, 1])),
        (gl.Ragged("id"), ("RaggedBatch", [0, 1, 2, 3], [0, 3, 4])),
        ("tags", ("RaggedBatch", [1, 2, 3, 4], [0, 1, 1, 3, 3, 4, 4, 4, 4])),
        (gl.Jagged(["id"]), (8, [0, 1, 2, 3], [1, 1, 1, 0, 1, 0, 0, 0])),
    ],
    ids=str,
)
def test_what_a_spec_gives_for_short_windows(path, spec, expected):
    assert only(gl.Windows(path, 4, by="user", static="age", min_length=1), spec) == expected


@pytest.mark.parametrize("min_length", [None, 1])
def test_specs_of_rows_give_the_same_values_in_windows(path, min_length):
    columns = {
        "crossed": gl.Crossed(["user", "id"], 10**9),
        "items": gl.Padded(("seen", "item"), max_length=1, multiple_of=2),
        "pairs": gl.Ragged(("seen", "pair"), shape=2),
        "jagged": gl.Jagged(["tags"], max_length=1, truncate="left"),
    }
    (rows,), (windows,) = (
        gl.Loader(source, 4, columns=columns) for source in (path, gl.Windows(path, 2, 2, min_length=min_length))
    )
    crossed = windows["crossed"].values if min_length else windows["crossed"]
    assert crossed.equal(rows["crossed"].view(2, 2))
    assert windows["items"].values.equal(rows["items"].values.view(2, 2, 2))
    assert windows["items"].mask.equal(rows["items"].mask.view(2, 2, 2))
    assert (plain(windows["pairs"]), plain(windows["jagged"])) == (plain(rows["pairs"]), plain(rows["jagged"]))


def test_a_crossed_is_static_only_if_all_its_columns_are(path):
    groups, (mixed, static) = gl.Groups(path, "user", static=["user", "age"]), (["user", "id"], ["user", "age"])
    by_row = only(path, gl.Crossed(mixed, 10**9))
    assert only(groups, gl.Ragged(gl.Crossed(mixed, 10**9))) == ("RaggedBatch", by_row, [0, 3, 4])
    assert only(groups, gl.Crossed(static, 10**9)) == only(path, gl.Crossed(static, 10**9))[::3]


def test_lists_share_a_width_only_if_they_take_the_same_rows(path):
    columns = {"a": gl.Padded("tags", max_length=1, width_group="g"), "b": gl.Padded(("seen", "item"), width_group="g")}
    (batch,) = gl.Loader(gl.Groups(path, "user"), 2, columns=columns)
    assert batch["a"].values.shape == batch["b"].values.shape == (2, 3, 2)
    with refused(ValueError, "'a' and 'b' share width_group='g', so they must take the same rows"):
        gl.Loader(gl.Windows(path, 2, static="tags"), 2, columns=columns)


def test_full_windows_have_no_rows_to_pad(path):
    with refused(ValueError, "needs no Padded around its Stack.* min_length="):
        only(gl.Windows(path, 2), gl.Padded(gl.Stack(["id"])))


def test_the_mask_has_no_axis_for_features_and_outputs_share_no_lengths(path):
    columns = {"id": "id", "right": "vector", "left": gl.Padded("vector", side="left")}
    (batch,) = gl.Loader(gl.Groups(path, "user"), 2, columns=columns)
    batch["id"].lengths.sub_(1)
    assert batch["right"].mask.tolist() == [[True, True, True], [True, False, False]]
    assert batch["left"].mask.tolist() == [[True, True, True], [False, False, True]]


def test_the_weights_of_a_jagged_are_joined_and_checked(path):
    groups = gl.Groups(path, "user")
    (batch,) = gl.Loader(groups, 2, columns={"it": gl.Jagged(["item"], weights=["x"])})
    assert batch["it"].weights.tolist() == [0.5, 2.5, 3.5]
    with refused(ValueError, "'id' does not have a weight for each value of 'item'"):
        only(groups, gl.Jagged(["item"], weights=["id"]))
    shifted = gl.Groups(write(path.parent / "shifted", {"user": [1, 1], "item": [7, None], "x": [None, 0.5]}), "user")
    with refused(ValueError, "'x' does not have a weight for each value of 'item'"):
        only(shifted, gl.Jagged(["item"], weights=["x"]))


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (gl.Padded("id", length=2), "longest sample has 3 rows, but the Padded of 'it' was given length=2"),
        (gl.Padded("age"), "'it' is static.* Leave out the Padded"),
        (gl.Ragged(gl.Stack(["age"])), "'it' is static.* Leave out the Ragged"),
        (gl.Padded("user"), "Padded takes numbers, but column 'user'"),
        (gl.Padded("id", width_group="a"), "takes no width_group="),
        (gl.Padded("id", value=0.5), "value=0.5 does not fit 'it'"),
        (gl.Padded(gl.Stack(["id"]), dtype="int8"), "Give dtype= to the Stack inside it"),
        (gl.Padded(gl.Ragged("tags"), value=1), "padded with empty lists"),
        (gl.Padded(gl.Jagged("item")), "Padded cannot go around a Jagged"),
    ],
    ids=str,
)
def test_a_spec_that_has_no_meaning_for_groups_is_refused(path, spec, message):
    with refused(Exception, message):
        gl.Loader(gl.Groups(path, "user", static="age"), 2, columns={"it": spec})


@pytest.mark.parametrize("seed", range(12))
def test_arrangements_agree_with_plain_python_across_blocks_and_batches(tmp_path, seed, small_blocks):
    rng, groups = random.Random(seed), []
    for key in range(60):
        first = sum(map(len, groups))
        ids = range(first, first + rng.choice([1, 2, 3, 5, 14]))
        groups.append([{"key": key, "id": i, "tags": [i] * rng.randrange(3), "text": str(i)} for i in ids])
    table = table_of(flat(groups), key=pa.int32(), id=pa.int64(), tags=pa.list_(pa.int64()), text=pa.string())
    write_randomly(tmp_path, table, rng, rng.choice([8, 60]))
    side, truncate, limit = rng.choice(["left", "right"]), rng.choice(["left", "right"]), rng.choice([1, 4, 99])
    how = {"side": side, "truncate": truncate, "max_length": limit, "multiple_of": rng.choice([1, 3])}
    columns = {
        "key": "key",
        "text": "text",
        "pairs": gl.Padded(gl.Stack(["id", "key"]), value=-1, **how),
        "tags": gl.Padded(gl.Padded("tags", length=2), **how),
        "ragged": gl.Ragged("id"),
        "jagged": gl.Jagged(["tags", "key", "id"], max_length=limit, truncate=truncate),
    }

    def arranged(rows, width, padding):
        rows = rows[-limit:] if truncate == "left" else rows[:limit]
        return [padding] * (width - len(rows)) + rows if side == "left" else rows + [padding] * (width - len(rows))

    seen = []
    for batch in gl.Loader(gl.Groups(tmp_path, "key", static="key"), 7, columns=columns, shuffle=True):
        seen += (keys := batch["key"].tolist())
        ids, tags = ([[row[name] for row in groups[key]] for key in keys] for name in ("id", "tags"))
        width = -(-min(limit, max(map(len, ids))) // how["multiple_of"]) * how["multiple_of"]
        pairs = [[[i, key] for i in group] for key, group in zip(keys, ids, strict=True)]
        assert batch["pairs"].values.tolist() == [arranged(group, width, [-1, -1]) for group in pairs]
        assert batch["pairs"].mask.equal(batch["pairs"].values[..., 0] >= 0)
        expected_tags = [arranged(group, width, []) for group in tags]
        assert batch["tags"].values.tolist() == [[[*row, 0, 0][:2] for row in group] for group in expected_tags]
        assert batch["tags"].lengths.tolist() == [list(map(len, group)) for group in expected_tags]
        assert batch["text"] == [list(map(str, group)) for group in ids]
        assert plain(batch["ragged"])[1:] == (flat(ids), [0, *itertools.accumulate(map(len, ids))])
        lists = [*map(flat, tags), *([key] for key in keys), *ids]
        lists = [values[-limit:] if truncate == "left" else values[:limit] for values in lists]
        assert plain(batch["jagged"]) == (len(keys), flat(lists), list(map(len, lists)))
    assert sorted(seen) == list(range(60))
