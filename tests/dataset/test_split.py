"""Dataset.split and Dataset.vocabulary."""

from collections import Counter

import numpy as np
import pyarrow as pa
import pytest
import xxhash

import gpuload as gl
from tests.support import flat, ids, refused, write, write_at


def rows(data):
    return flat(ids(gl.Loader(data, 500, columns=["id"]))) if len(data) else []


def test_a_split_follows_the_frozen_hash_of_the_key_s_value(tmp_path):
    users = [f"user {i % 300}" for i in range(900)] + [None]
    parts = gl.Dataset(write(tmp_path, {"user": users}, 200)).split(
        "user", {"train": 0.7, "val": 0.2, "test": 0.1}, seed=5
    )
    places = [xxhash.xxh64_intdigest(user.encode(), 5) / 2**64 if user else 0 for user in users]
    for name, (low, high) in {"train": (0, 0.7), "val": (0.7, 0.9), "test": (0.9, 1)}.items():
        assert rows(parts[name]) == [i for i, place in enumerate(places) if low <= place < high]


def test_rows_stay_in_their_part_as_data_is_appended_in_another_type(tmp_path):
    write_at(tmp_path / "b.parquet", {"id": range(100), "user": pa.array(range(-50, 50), pa.int8())})
    before = list(map(rows, gl.Dataset(tmp_path).split("user", [0.5, 0.5])))
    write_at(tmp_path / "a.parquet", {"id": range(100, 200), "user": pa.array(range(-50, 50), pa.int64())}, 7)
    after = list(map(rows, gl.Dataset(tmp_path).split("user", [0.5, 0.5])))
    assert after == [[i + 100 for i in own] + own for own in before]


def test_splits_and_filters_compose(tmp_path):
    data = gl.Dataset(write(tmp_path, {"x": np.arange(4000) % 4}, 1000), filters=[("x", ">", 0)])
    train, test = data.split("id", (0.8, 0.2))
    halves = train.filter([("x", "<", 3)]).split("id", [0.5, 0.0, 0.5])
    assert sorted(rows(train) + rows(test)) == rows(data)
    assert sorted(flat(map(rows, halves))) == [i for i in rows(train) if i % 4 < 3]
    assert [len(own) for own in halves] == pytest.approx([800, 0, 800], rel=0.1)


def test_a_partition_can_be_the_key(tmp_path):
    for day in range(1, 21):
        write_at(tmp_path / f"day=2024-01-{day:02}/a.parquet", {"id": [2 * day, 2 * day + 1]})
    first, second = ({i // 2 for i in rows(own)} for own in gl.Dataset(tmp_path).split("day", [0.5, 0.5]))
    assert (bool(first), bool(second), first & second, len(first | second)) == (True, True, set(), 20)


def test_bad_splits_and_vocabularies_are_refused(tmp_path):
    data = gl.Dataset(write(tmp_path, {"real": [0.5]}))
    for call, message in [
        (lambda: data.split("id", [0.8, 0.1]), "add up to 1"),
        (lambda: data.split("id", [1.5, -0.5]), "add up to 1"),
        (lambda: data.split("id", 0.8), "must be a list or a dict"),
        (lambda: data.split("real", [1]), "split takes a key of integers, strings or dates"),
        (lambda: data.split("idd", [1]), "Did you mean 'id'"),
        (lambda: data.vocabulary("real"), "is of strings or integers"),
        (lambda: data.vocabulary("id", max_size=0), "max_size must be"),
    ]:
        with refused(ValueError, message):
            call()


def test_a_vocabulary_counts_the_selected_rows_in_all_files(tmp_path):
    lists = [[f"w{n}" for n in own] + [None] for own in np.random.default_rng(0).geometric(0.05, (600, 3))]
    for start in range(0, 600, 150):
        write_at(
            tmp_path / f"{start}.parquet", {"id": range(start, start + 150), "words": lists[start : start + 150]}, 40
        )
    data, counts = gl.Dataset(tmp_path, filters=[("id", ">=", 100)]), Counter(filter(None, flat(lists[100:])))
    ranked = sorted(counts, key=lambda word: (-counts[word], word))
    assert data.vocabulary("words") == ranked
    assert data.vocabulary("words", min_count=5) == [word for word in ranked if counts[word] >= 5]
    assert data.vocabulary("id", max_size=3) == [100, 101, 102]
