"""Which rows prepare writes, and in which order."""

import itertools
import math
import tempfile
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gpuload as gl
from gpuload.preparing import prepare, tasks
from gpuload.preparing.ordering import shuffle_keys
from tests.preparing.support import TINY, contents, row_groups, table_of
from tests.support import write, write_at, write_shards

KEY_VALUES = {
    pa.int64(): [None, -(2**63), -1, 0, 7, 2**53, 2**53 + 1],
    pa.uint64(): [0, 2**63, 2**64 - 1],
    pa.float64(): [None, math.nan, -math.inf, -0.0, 0.0, 1.5],
    pa.string(): [None, "", "\0", "a", "a\0", "B", "é", "z" * 200],
    pa.bool_(): [None, False, True],
    pa.timestamp("ns"): [None, 1, 2, 10**18],
    pa.null(): [None],
}


def ids_of(data):
    return table_of(data)["id"].to_pylist()


def as_sorted(value):
    """Nulls come last, after NaN."""
    return (2, 0) if value is None else (1, 0) if value != value else (0, value)


@settings(max_examples=25)
@given(
    st.lists(st.sampled_from(list(KEY_VALUES)), min_size=1, max_size=3),
    st.sampled_from([1, 2, 40, 700, 1500]),
    st.sampled_from([2, 3, 100]),
    st.integers(0, 1000),
)
def test_a_sort_is_pythons_stable_sort(types, rows, most_merged_runs, seed):
    rng, keys = np.random.default_rng(seed), []
    for values in map(KEY_VALUES.get, types):
        skewed = rng.dirichlet(np.full(len(values), 0.5))
        keys.append([values[i] for i in rng.choice(len(values), rows, p=skewed)])
    columns = {f"key {i}": pa.array(values, types[i]) for i, values in enumerate(keys)}
    limits = replace(TINY, most_merged_runs=most_merged_runs)
    with tempfile.TemporaryDirectory() as folder, mock.patch.object(prepare, "LIMITS", limits):
        source = write(Path(folder, "in"), columns, int(rng.integers(30, 300)))
        prepared = gl.prepare(source, Path(folder, "out"), sort_by=list(columns), workers=1)
        assert ids_of(prepared) == sorted(range(rows), key=lambda row: [as_sorted(key[row]) for key in keys])


def test_no_task_holds_much_when_one_key_has_most_rows(tmp_path, tiny_limits, monkeypatch):
    rng, read, real = np.random.default_rng(0), [], tasks.segments.read_segments
    monkeypatch.setattr(tasks.segments, "read_segments", lambda *args: read.append(real(*args)) or read[-1])
    user = np.where(rng.random(10_000) < 0.9, 50, rng.integers(0, 100, 10_000))
    prepared = gl.prepare(write(tmp_path / "in", {"user": user}, 200), tmp_path / "out", sort_by="user")
    assert ids_of(prepared) == np.argsort(user, kind="stable").tolist()
    assert max(table.nbytes for table in read) < 2.5 * TINY.task < user.nbytes / 3


def test_a_first_key_that_fits_stays_in_one_row_group(tmp_path, tiny_limits):
    rng = np.random.default_rng(0)
    source = write(tmp_path / "in", {"user": rng.integers(0, 150, 4000), "time": rng.random(4000)}, 100)
    prepared = gl.prepare(source, tmp_path / "out", sort_by=["user", "time"])
    users = [pc.unique(group["user"]).to_pylist() for group in row_groups(prepared)]
    assert len(users) > 2 * len(prepared.files) > 10
    assert list(itertools.chain(*users)) == list(range(150))


def test_row_groups_stay_small_when_a_sort_gathers_the_large_rows(tmp_path, tiny_limits):
    lengths = np.where(np.arange(2000) % 20, 1, 400)
    source = write(tmp_path / "in", {"length": lengths, "text": [["x" * n] for n in lengths]}, 100)
    prepared = gl.prepare(source, tmp_path / "out", sort_by=["length", "id"])
    assert max(group.nbytes for group in row_groups(prepared)) < 2.5 * TINY.row_group


def test_a_sort_key_may_be_a_structs_field_a_dictionary_or_a_half_float(tmp_path):
    columns = {
        "point": [{"x": 2}, None, {"x": 1}, {"x": 1}, {"x": 1}],
        "name": pa.array(["a", "a", "z", "b", "b"]).dictionary_encode(),
        "half": np.array([0, 0, 0, 2, -1], np.float16),
    }
    prepared = gl.prepare(write(tmp_path / "in", columns), tmp_path / "out", sort_by=[("point", "x"), "name", "half"])
    assert ids_of(prepared) == [4, 3, 2, 0, 1]


def test_rows_keep_their_order_by_default(tmp_path, tiny_limits):
    prepared = gl.prepare(write_shards(tmp_path / "in", [700, 1, 0, 300], [2999]), tmp_path / "out")
    assert ids_of(prepared) == list(range(4000))
    assert len(prepared.files) > 3


def test_a_shuffle_depends_only_on_the_seed_and_the_rows_numbers(tmp_path, monkeypatch):
    one_file, many = write_shards(tmp_path / "a", [5000]), write_shards(tmp_path / "b", [100] * 30, [1, 1999])
    expected = ids_of(gl.prepare(one_file, tmp_path / "at once", shuffle=True, seed=3))
    assert sorted(expected) == list(range(5000)) != expected
    assert ids_of(gl.prepare(one_file, tmp_path / "other seed", shuffle=True, seed=4)) != expected
    assert ids_of(gl.prepare(many, tmp_path / "mapped", shuffle=True, seed=3, transform=lambda t: t)) == expected
    monkeypatch.setattr(prepare, "LIMITS", TINY)
    assert ids_of(gl.prepare(many, tmp_path / "in many passes", shuffle=True, seed=3)) == expected


def test_the_files_do_not_depend_on_the_workers(tmp_path, tiny_limits):
    source, outputs = write_shards(tmp_path / "in", [100] * 40), []
    for workers in 1, 5:
        prepared = gl.prepare(source, tmp_path / str(workers), shuffle=True, workers=workers)
        outputs.append({name: data for name, data in contents(tmp_path / str(workers)).items() if name[0] != "_"})
    assert outputs[0] == outputs[1]
    assert len(outputs[0]) == len(prepared.files) > 3


def test_every_order_of_four_rows_is_equally_likely():
    orders = [tuple(np.argsort(shuffle_keys(np.arange(4), seed))) for seed in range(4800)]
    counts = np.array([orders.count(order) for order in itertools.permutations(range(4))])
    assert ((counts - 200) ** 2 / 200).sum() < 50  # chi-squared with 23 degrees of freedom; 0.1% are above this


def test_a_rows_place_says_nothing_of_its_number_or_of_its_neighbours_place():
    places = np.argsort(np.argsort(shuffle_keys(np.arange(100_000), 0))) // 5000
    for first, second in (np.arange(100_000) // 5000, places), (places[:-1], places[1:]):
        counts = np.bincount(20 * first + second)
        assert 270 < ((counts - 250) ** 2 / 250).sum() < 460  # 361 degrees of freedom


def test_filters_splits_and_partition_keys_are_applied(tmp_path, tiny_limits):
    for day in range(4):
        write_at(tmp_path / f"in/day={day}/a.parquet", {"id": range(500 * day, 500 * day + 500)}, 70)
    part = gl.Dataset(tmp_path / "in", filters=[("day", "!=", 1), ("id", ">", 33)]).split("id", [0.7, 0.3])[0]
    (expected,) = gl.Loader(part, 2000)
    table = table_of(gl.prepare(part, tmp_path / "out"))
    assert table.to_pydict() == {name: values.tolist() for name, values in expected.items()}
    assert 900 < len(table) < 1100


@pytest.mark.parametrize("options", [{}, {"shuffle": True}, {"sort_by": "id"}, {"transform": lambda table: table}])
def test_no_rows_give_an_empty_data_set_with_the_schema(tmp_path, data, options):
    prepared = gl.prepare(gl.Dataset(data, filters=[("id", "<", 0)]), tmp_path / "out", **options)
    assert len(prepared) == 0
    assert pq.read_table(tmp_path / "out").schema == pa.schema({"id": pa.int64()})
