"""Dataset.statistics, and vocabularies of several columns."""

import datetime
import json
import re
from collections import Counter
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest

import gpuload as gl
from gpuload.selftest import every_kind
from gpuload.transform import progress
from tests.support import local_cluster, refused, write, write_at

ROWS = 30_000
RNG = np.random.default_rng(0)
TABLE = pa.table(
    {
        "id": np.arange(ROWS),
        "real": pa.array(RNG.lognormal(size=ROWS).astype("f4"), mask=RNG.random(ROWS) < 0.1),
        "offset": 10**9 + RNG.normal(size=ROWS),  # whose sum of squares would lose the variance
        "cat_10": pa.array([f"é{n}" * (n % 9) for n in RNG.zipf(1.1, ROWS) % 10**6], mask=RNG.random(ROWS) < 0.1),
        "cat_2": (RNG.zipf(1.03, ROWS) % 10**6 - 5).astype("i4"),
        "cat_3": RNG.integers(2**63 - 9, 2**63 + 9, ROWS, "u8"),
    }
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fitting")
    write_at(folder / "a.parquet", TABLE[:20_000], 12_000)
    write_at(folder / "b.parquet", TABLE[20_000:], 250)  # more row groups than one job takes
    return folder


def ranked(values, min_count=1):
    counts = Counter(value for value in values.to_pylist() if value is not None)
    return sorted((word for word in counts if counts[word] >= min_count), key=lambda word: (-counts[word], word))


def test_vocabularies_of_a_glob_or_a_list_come_as_a_dict(folder):
    data, kept = gl.Dataset(folder, filters=[("id", ">=", 77)]), TABLE[77:]
    expected = {name: ranked(kept[name]) for name in ("cat_2", "cat_3", "cat_10")}
    assert list(json.loads(json.dumps(data.vocabulary("cat_*"))).items()) == list(expected.items())
    assert data.vocabulary(["cat_10"]) == data.vocabulary("cat_1?") == {"cat_10": data.vocabulary("cat_10")}
    assert data.vocabulary(("cat_10", "cat_2"), min_count=3) == {n: ranked(kept[n], 3) for n in ("cat_10", "cat_2")}
    assert data.vocabulary("cat_*", max_size=2000) == {name: words[:2000] for name, words in expected.items()}


def test_strings_that_share_their_first_bytes_are_ranked_by_the_rest(tmp_path):
    words = ["", "\0", "a", "a\0", "abcdefgh", "abcdefgh\0", "abcdefghi", "abcdefghé", "b", "é" * 200_000]
    data = gl.Dataset(write(tmp_path, {"x": RNG.permutation(np.array(words, object)), "none": pa.nulls(10, "string")}))
    assert data.vocabulary(["x", "none"]) == {"x": words, "none": []}


def test_several_columns_are_read_in_one_pass(folder):
    seen = []
    data = gl.Dataset(folder).map(lambda table: seen.append(len(table)) or table)
    for fit in data.vocabulary, data.statistics:
        assert data.schema  # which tries the function on a few rows
        seen.clear()
        fit("cat_*")
        assert sum(seen) == ROWS


def test_statistics_are_numpys_and_quantiles_have_nearly_the_right_rank(folder):
    fractions = np.linspace(0, 1, 21)
    found = gl.Dataset(folder, filters=[("id", ">=", 77)]).statistics(["real", "offset", "id"], quantiles=fractions)
    assert list(found) == ["real", "offset", "id"]
    for name, described in found.items():
        values = TABLE[name][77:].drop_null().to_numpy().astype(float)
        ranks = np.sort(values).searchsorted(described.pop("quantiles"), "right") / len(values)
        assert np.abs(ranks - fractions).max() < 0.001
        assert described == {
            "count": len(values),
            "nulls": ROWS - 77 - len(values),
            "not_finite": 0,
            "min": values.min(),
            "max": values.max(),
            "mean": pytest.approx(values.mean(), rel=1e-12),
            "std": pytest.approx(values.std(), rel=1e-6),
        }


def test_statistics_are_in_the_numbers_that_batches_hold_and_leave_out_what_json_cannot(tmp_path):
    columns = {
        "odd": [1.0, np.nan, -np.inf, 3.0],
        "none": pa.nulls(4, pa.float32()),
        "constant": [0.1, 0.1, 0.1, None],
        "large": [2**62 + 1, 2**62 + 3, None, None],
        "flag": [True, False, True, True],
        "when": pa.array([1, 2, 3, None], pa.timestamp("s")),
        "fine": pa.array([1001, 2002, 3003, None], pa.timestamp("ns")),
        "day": [datetime.date(1970, 1, 1 + n) for n in range(4)],
        "price": [Decimal("0.1"), Decimal("0.7"), None, None],
        "text": ["a", None, "b", "c"],
        "events": [[{"item": 4}, {"item": None}, {"item": 8}], None, [], [{"item": 6}]],
    }
    data = gl.Dataset(write(tmp_path, columns, row_group_size=3))
    found = json.loads(json.dumps(data.statistics(["*", ("events", "item")], quantiles=[0.5]), allow_nan=False))
    fields = "count", "nulls", "not_finite", "min", "max", "quantiles"
    assert {name: [found[name][field] for field in fields] for name in found.keys() - {"id", "events"}} == {
        "odd": [4, 0, 2, 1, 3, [1]],
        "none": [0, 4, 0, None, None, [None]],
        "constant": [3, 1, 0, 0.1, 0.1, [0.1]],
        "large": [2, 2, 0, 2**62 + 1, 2**62 + 3, [2**62 + 1]],
        "flag": [4, 0, 0, 0, 1, [1]],
        "when": [3, 1, 0, 10**6, 3 * 10**6, [2 * 10**6]],
        "fine": [3, 1, 0, 1, 3, [2]],
        "day": [4, 0, 0, 0, 3, [1]],
        "price": [2, 2, 0, 0.1, 0.7, [0.1]],
        "text": [3, 1, 0, None, None, [None]],
        "events.item": [3, 1, 0, 4, 8, [6]],
    }
    moments = [(found[name]["mean"], found[name]["std"]) for name in ("odd", "none", "constant")]
    assert moments == [(2, 1), (None, None), (0.1, 0)]
    assert found["events.item"]["lengths"] == {"min": 0, "max": 3, "mean": 1, "std": 1.5**0.5, "quantiles": [0]}
    assert data.vocabulary(("events", "item")) == [4, 6, 8]
    assert data.filter([("id", ">", 9)]).statistics("odd")["odd"]["count"] == 0


def test_every_kind_of_column_has_statistics(tmp_path):
    table, found = every_kind.table(60), gl.Dataset(every_kind.write(tmp_path)).statistics("*", quantiles=[0.5])
    assert json.loads(json.dumps(found, allow_nan=False)) == found
    flat = [name for name in table.schema.names if "lengths" not in found[name]]
    assert {name: found[name]["nulls"] for name in flat} == {name: table[name].null_count for name in flat}


def test_a_pass_that_takes_a_while_shows_its_progress(folder, monkeypatch, capsys):
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    gl.Dataset(folder).statistics("real")
    assert re.search(r"gpuload: statistics: 100%.* 30.0k/30.0k", capsys.readouterr().err)


@pytest.mark.slow
def test_dask_gives_the_same_bits_as_threads(folder):
    from distributed import Client

    def fit(data):
        return data.vocabulary("cat_*"), data.statistics("*", quantiles=[0.3])

    with local_cluster(1, scheduler_kwargs={"dashboard": False}) as cluster, Client(cluster) as client:
        assert fit(gl.Dataset(folder, client=client)) == fit(gl.Dataset(folder))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda data: data.vocabulary("*"), "column 'offset' is 'double'"),
        (lambda data: data.vocabulary([]), "a name, a glob or a list"),
        (lambda data: data.statistics("dense_*"), "No column matches"),
        (lambda data: data.statistics(["reel"]), "Did you mean 'real'"),
        (lambda data: data.statistics("real", quantiles=0.5), "a list of numbers from 0 to 1"),
        (lambda data: data.statistics("real", quantiles=[50]), "a list of numbers from 0 to 1"),
    ],
)
def test_bad_arguments_are_refused(folder, call, message):
    with refused(ValueError, message):
        call(gl.Dataset(folder))
