"""Batches by a budget of tokens."""

import itertools
import random

import numpy as np
import pyarrow as pa
import pytest

import gpuload as gl
from tests.plan import reference
from tests.samples import pools
from tests.samples.checks import QUIET, any_order, table_of, write_randomly
from tests.support import flat, ids, ranks, refused, write

pytestmark = pytest.mark.filterwarnings(QUIET)


def random_case(folder, rng):
    """A Buckets, its columns, each shard's count, the buckets as lists of rows, and a function that reads a batch."""
    rows = [
        {"source": [n] * rng.randint(0, 12), "target": [-n] * rng.randint(0, 9), "id": n, "text": str(n)}
        | {"keep": rng.random() < 0.8}
        for n in range(rng.randint(60, 120))
    ]
    types = {"source": pa.list_(pa.int32()), "target": pa.list_(pa.float32()), "id": pa.int64(), "text": pa.string()}
    group_rows = write_randomly(folder, table_of(rows, **types, keep=pa.bool_()), rng, rng.choice([3, 20, 200]))
    filters = rng.choice([None, [("keep", "=", True)]])
    shard_rows = pools.kept_per_shard(group_rows, (row["keep"] or not filters for row in rows))
    rows = [row for row in rows if row["keep"] or not filters]

    names, max_tokens = rng.choice([["source"], ["source", "target"]]), rng.randint(12, 50)
    multiple_of, max_length, max_rows = rng.choice([1, 1, 4]), rng.choice([None, None, 7]), rng.choice([None, 3])
    pool_tokens = rng.choice([1, 60, 200, 10**6])

    def width(length):
        return -(-min(length, max_length or length) // multiple_of) * multiple_of

    lengths = [[len(row[name]) for row in rows] for name in names]
    widths = [list(map(width, own)) for own in zip(*lengths, strict=True)]
    sizes = [max(multiple_of, *own) for own in widths]
    by_shard = [
        flat(
            pools.samples_of(pool, lengths, lambda own: pools.fill_buckets(own, sizes, widths, max_tokens, max_rows))
            for pool in shard
        )
        for shard in pools.pools_of(shard_rows, sizes, pool_tokens)
    ]
    buckets = flat(by_shard)
    options = {"multiple_of": multiple_of, "max_length": max_length, "max_rows": max_rows, "pool_tokens": pool_tokens}
    source = gl.Buckets(gl.Dataset(folder, filters=filters), names, max_tokens, **options)
    slots = sum(len(one) * max(widths[row][n] for row in one) for one in buckets for n in range(len(names)))
    kept = sum(min(length, max_length or length) for length in flat(lengths))
    assert (len(source), source.dropped) == (len(buckets), sum(flat(lengths)) - kept)
    assert source.padding == pytest.approx(1 - kept / slots)

    def read(batch):
        numbers = batch["number"].tolist()
        assert all(batch[name].values.numel() <= max_tokens for name in names)
        if numbers[0] < 0:
            return []
        assert list(zip(batch["id"].tolist(), batch["text"], strict=True)) == [
            (rows[n]["id"], rows[n]["text"]) for n in numbers
        ]
        for name in "source", "target":
            lists = [rows[n][name][:max_length] for n in numbers]
            columns = width(max(map(len, lists)))
            assert batch[name].values.tolist() == [own + [0] * (columns - len(own)) for own in lists]
            assert batch[name].lengths.tolist() == list(map(len, lists))
        return numbers

    target = "target" if "target" in names else gl.Padded("target", max_length=max_length)
    columns = {"source": "source", "target": target, "id": "id", "text": "text", "number": gl.Index()}
    return source, columns, list(map(len, by_shard)), buckets, read


@pytest.mark.parametrize("seed", range(30))
def test_buckets_and_their_order_are_the_references(tmp_path, seed, small_blocks):
    rng = random.Random(seed)
    (source, columns, counts, buckets, read), order = random_case(tmp_path / "data", rng), any_order(rng)
    cache = rng.choice([None, "host", tmp_path / "cache"])
    loader = gl.Loader(source, None, columns=columns, cache=cache, **order)
    for epoch in range(2):
        numbers = reference.epoch_order(
            counts, order["shuffle"], order["seed"], epoch, order["lanes"], order["shuffle_window"]
        )
        assert len(loader) == len(buckets)
        assert list(map(read, loader)) == [buckets[number] for number in numbers]


@pytest.mark.parametrize("seed", range(4))
def test_with_pad_last_it_resumes_from_every_step_at_another_world_size(tmp_path, seed):
    rng = random.Random(seed)
    source, columns, _, buckets, read = random_case(tmp_path, rng)
    options, seen = {"columns": columns, "pad_last": True}, []
    first = ranks(source, None, 5, **any_order(rng), **options)
    for step in zip(*first, strict=True):
        seen += map(read, step)
        loaders = ranks(source, None, rng.choice([1, 3]), **options)
        for loader in loaders:
            loader.load_state_dict(first[0].state_dict())
            loader.set_epoch(0)
        assert sorted(filter(None, seen + flat(map(read, loader) for loader in loaders))) == sorted(buckets)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    lengths = np.random.default_rng(0).lognormal(2, 0.6, 200).clip(1, 32).astype(int)
    columns = {"tokens": [[row] * length for row, length in enumerate(lengths)], "labels": [[1] * n for n in lengths]}
    return gl.Dataset(write(tmp_path_factory.mktemp("buckets"), columns | {"text": ["a"] * 200}, 20))


@pytest.mark.parametrize(("world", "lanes"), [(2, 2), (3, 3), (4, 1), (5, 2), (7, 7), (8, 8), (11, 3)])
@pytest.mark.parametrize("is_mixed", [False, True])
def test_ranks_take_equal_steps_with_no_repeat_by_sharing_the_last_buckets(data, world, lanes, is_mixed):
    source = gl.Buckets(data, "tokens", 96, pool_tokens=500)
    assert len(source) == 22
    source = gl.Mix({"only": (source, 1)}) if is_mixed else source
    loaders = ranks(source, None, world, shuffle=True, lanes=lanes, shuffle_window=12)
    for _ in range(2):
        by_rank = [ids(loader) for loader in loaders]
        assert [len(batches) for batches in by_rank] == [len(loaders[0])] * world == [-(-22 // world)] * world
        assert all(flat(by_rank))
        assert sorted(flat(flat(by_rank))) == list(range(200))


def test_a_resume_between_two_shared_steps_is_exact(data):
    source = gl.Buckets(data, "tokens", 96, pool_tokens=500)
    first, later = ranks(source, None, 7, shuffle=True), ranks(source, None, 5)
    seen = flat(flat(ids(loader, 3)) for loader in first)
    assert first[0].state_dict()["position"] == 18  # which leaves four buckets for the seven ranks
    for loader in later:
        loader.load_state_dict(first[0].state_dict())
    assert sorted(seen + flat(flat(ids(loader)) for loader in later)) == list(range(200))


def test_a_bucket_of_one_row_cannot_be_shared(tmp_path):
    source = gl.Buckets(write(tmp_path, {"tokens": [[1] * 3] * 3}), "tokens", 5)
    with refused(ValueError, "Pass pad_last=True"):
        gl.Loader(source, None, world_size=2, rank=0)


def test_lengths_come_in_random_order_and_rows_of_one_length_are_mixed(tmp_path):
    path = write(tmp_path, {"tokens": [[1] * (1 + row % 20) for row in range(4000)]}, 100)
    batches = list(gl.Loader(gl.Buckets(path, "tokens", 400)))
    assert abs(np.corrcoef(range(len(batches)), [batch["tokens"].values.shape[1] for batch in batches])[0, 1]) < 0.25
    assert all(batch["id"].min() < 2000 < batch["id"].max() for batch in batches)


def test_a_sorted_label_is_refused_unless_one_pool_holds_all_the_rows(tmp_path):
    path = write(tmp_path, {"tokens": [[1] * 10] * 2000, "label": [0] * 1000 + [1] * 1000}, 100)
    with refused(ValueError, "in order of the label 'label'.*one pool(.|\n)*gpuload prepare"):
        next(iter(gl.Loader(gl.Buckets(path, "tokens", 400, pool_tokens=5000), shuffle=True)))
    assert all(0 < batch["label"].sum() < 40 for batch in gl.Loader(gl.Buckets(path, "tokens", 400), shuffle=True))


def test_seeds_and_sources_are_those_of_the_rows(data):
    columns = {"id": "id", "tokens": "tokens", "seed": gl.Seed()}

    def seeds(loader):
        return [dict(flat(zip(*ids([b]), b["seed"].tolist(), strict=True) for b in loader)) for _ in range(2)]

    source = gl.Buckets(data, "tokens", 96)
    assert seeds(gl.Loader(source, columns=columns, shuffle=True)) == seeds(gl.Loader(data, 9, columns=columns))
    halves = {op: (gl.Buckets(data.filter([("id", op, 100)]), "tokens", 64), 1) for op in ("<", ">=")}
    for batch in gl.Loader(gl.Mix(halves, source_column="half"), shuffle=True):
        assert batch["half"].equal(batch["id"] // 100)


def test_specs_keep_their_other_options(data):
    columns = {
        "tokens": gl.Padded("tokens", value=-1, side="left"),
        "labels": gl.Ragged("labels"),
        "fixed": gl.Padded("labels", length=2, truncate=True),
    }
    for batch in itertools.islice(gl.Loader(gl.Buckets(data, "tokens", 96, multiple_of=8), columns=columns), 5):
        assert batch["tokens"].mask.equal(batch["tokens"].values >= 0)
        assert (batch["tokens"].values.shape[1] % 8, batch["fixed"].values.shape[1]) == (0, 2)
        assert batch["labels"].offsets.diff().equal(batch["tokens"].lengths)


def test_max_length_cuts_another_list_only_if_it_goes_with_the_tokens_or_its_spec_says_so(tmp_path):
    lists = {"tokens": [[1], [2, 3, 4]], "labels": [[5], [6, 7, 8]], "audio": [[0.5] * 2, [0.5] * 9]}
    source = gl.Buckets(write(tmp_path, lists), "tokens", 99, max_length=2)
    with refused(ValueError, "Row 1 of the data set, .* has 9 values in column 'audio'.*Ragged.'audio'"):
        list(gl.Loader(source))
    for spec, kept in (gl.Ragged("audio"), 9), (gl.Padded("audio", max_length=2), 2):
        columns = {"tokens": "tokens", "labels": "labels", "audio": spec}
        ((_, row),) = gl.Loader(source, columns=columns, collate=gl.to_examples)
        assert row == {"tokens": [2, 3], "labels": [6, 7], "audio": [0.5] * kept}


@pytest.mark.parametrize("named", ["tokens", ["tokens", "labels"]])
def test_labels_do_not_lose_their_end_while_their_tokens_lose_their_start(tmp_path, named):
    source = gl.Buckets(write(tmp_path, {"tokens": [[1, 2, 3]], "labels": [[4, 5, 6]]}), named, 99, max_length=2)
    columns = {name: gl.Padded(name, max_length=2, truncate="left") for name in ("tokens", "labels")}
    assert list(gl.Loader(source, columns=columns, collate=gl.to_examples)) == [[{"tokens": [2, 3], "labels": [5, 6]}]]
    with refused(ValueError, "'tokens' loses its start, so say where to cut 'labels'"):
        gl.Loader(source, columns=columns | {"labels": "labels"})


def test_lists_of_a_fixed_size_need_padded(tmp_path):
    source = gl.Buckets(write(tmp_path, {"tokens": pa.array([[1, 2]], pa.list_(pa.int32(), 2))}), "tokens", 99)
    with refused(Exception, "Lists of a fixed size need Padded"):
        gl.Loader(source)
    (batch,) = gl.Loader(source, columns={"tokens": gl.Padded("tokens")})
    assert batch["tokens"].values.tolist() == [[1, 2]]


def test_large_columns_that_come_along_end_a_pool_early(tmp_path, monkeypatch):
    monkeypatch.setattr("gpuload.samples.pooled._POOL_BYTES", 10_000)
    rng = random.Random(0)
    path = write(tmp_path, {"tokens": [[1]] * 40, "image": [rng.randbytes(1000) for _ in range(40)]}, 5)
    assert sorted(map(sorted, ids(gl.Loader(gl.Buckets(path, "tokens", 99))))) == np.arange(40).reshape(4, 10).tolist()


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        (
            {"max_tokens": 20},
            {},
            r"Row \d+ of the data set, in row group \d .* would exceed max_tokens=20.*max_length=",
        ),
        ({"column": "text"}, {}, "Tokenise it once"),
        ({"column": []}, {}, "needs a column"),
        ({"max_length": 95, "multiple_of": 10}, {}, "max_length must be at most 90"),
        ({}, {"batch_size": 8}, "Pass batch_size=None"),
        ({}, {"columns": ["id"]}, "columns must deliver it"),
        ({}, {"columns": {"x": gl.Padded("tokens", length=32)}}, "decide the width of 'x'"),
        ({}, {"columns": {"x": gl.Padded("tokens", multiple_of=8)}}, "decide the width of 'x'"),
        ({"max_length": 8}, {"columns": {"x": gl.Ragged("tokens")}}, "decide the width of 'x'"),
    ],
)
def test_bad_arguments_are_refused(data, arguments, options, message):
    with refused(Exception, message):
        gl.Loader(gl.Buckets(data, **{"column": "tokens", "max_tokens": 96} | arguments), **options)


def test_other_sources_need_a_batch_size(data):
    with refused(TypeError, "needs a batch_size"):
        gl.Loader(data)
