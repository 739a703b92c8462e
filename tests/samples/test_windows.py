"""Sliding windows over series."""

import datetime
import itertools
import random

import numpy as np
import pyarrow as pa
import pytest

import gpuload as gl
from gpuload.samples import series
from tests.bucket import Bucket
from tests.samples.checks import NUMBER, QUIET, check_order, check_resumes, real, table_of, write_randomly
from tests.support import flat, refused, write, write_at

pytestmark = pytest.mark.filterwarnings(QUIET)
COLUMNS = NUMBER | {"id": "id", "name": "name", "pair": gl.Stack(["id", "time"])}
TYPES = {"id": pa.int64(), "name": pa.string(), "time": pa.int32(), "keep": pa.bool_()}


def read(batch):
    ids, pair = batch["id"], batch["pair"]
    if isinstance(ids, gl.PaddedBatch):
        assert pair.values[..., 0].equal(ids.values)
        windows = [row[mask].tolist() for row, mask in zip(ids.values, pair.mask, strict=True)]
    else:
        assert pair[..., 0].equal(ids)
        windows = ids.tolist()
    return real(batch, zip(batch["number"].tolist(), windows, batch["name"], strict=True))


def random_case(folder, rng, admits_short=False, skip_filtered=False):
    length, stride, rows, time = rng.randint(1, 6), rng.choice([1, 1, 2, 3, 8]), [], 0
    by, filters, gap = rng.choice([None, "name", "name"]), rng.random() < 0.5, rng.choice([None, 2])
    for name in rng.sample("abcdefgh", rng.randint(1, 7)):
        time = time if by is None else 0
        for _ in range(rng.choice([1, 3, 7, 20])):
            time += rng.choice([0, 1, 1, 1, 1, 1, 2, 2, 2, 3])
            keep = rng.random() < (0.9 if not rows or rows[-1]["keep"] else 0.3)
            rows.append({"id": len(rows), "name": name, "time": time, "keep": keep})
    rows += [{"id": len(rows) + i, "name": "z", "time": time, "keep": True} for i in range(length + 2 * stride)]
    sizes = write_randomly(folder, table_of(rows, **TYPES), rng, rng.choice([2, 9, 40]))

    runs, min_length = [], rng.randint(1, length) if admits_short else None
    visible = [row for row in rows if row["keep"] or not (filters and skip_filtered)]
    for before, row in itertools.pairwise([None, *visible]):
        if row["keep"] or not filters:
            joins = before and (before["keep"] or not filters) and (not by or before["name"] == row["name"])
            if not (joins and (gap is None or row["time"] - before["time"] <= gap)):
                runs.append([])
            runs[-1].append(row["id"])
    runs = [run for run in runs if len(run) >= (min_length or length)]
    windows = [run[at : at + length] for run in runs for at in range(0, max(1, len(run) - length + 1), stride)]
    shards = flat([shard] * size for shard, size in enumerate(sizes))
    counts = [sum(shards[window[0]] == shard for window in windows) for shard in range(len(sizes))]

    data = gl.Dataset(folder, filters=[("keep", "=", True)] if filters else None)
    clock = "time" if gap or rng.random() < 0.5 else None
    options = {"static": "name", "min_length": min_length, "skip_filtered": skip_filtered}
    source = gl.Windows(data, length, stride, by=by, time=clock, max_gap=gap, **options)
    assert (len(source), source.dropped) == (len(windows), len(data) - len(set(flat(windows))))
    return source, counts, [(number, window, rows[window[0]]["name"]) for number, window in enumerate(windows)]


@pytest.mark.parametrize("seed", range(90))
def test_windows_and_their_order_are_the_references(tmp_path, seed, small_blocks, monkeypatch):
    monkeypatch.setattr("gpuload.parquet.row_group._SCAN_BYTES", 200)
    if seed % 2:  # loads then read the keys, as they do when the counts come from an index file
        monkeypatch.setattr(series, "_MOST_KEPT_BYTES", 0)
    rng = random.Random(seed)
    case = random_case(tmp_path / "data", rng, admits_short=seed >= 45, skip_filtered=seed % 3 == 0)
    check_order(*case, read, rng, columns=COLUMNS, cache=tmp_path if seed % 4 == 0 else None)


@pytest.mark.parametrize("seed", range(6))
def test_it_resumes_from_every_step_at_another_world_size(tmp_path, seed, small_blocks):
    rng = random.Random(seed)
    check_resumes(
        random_case(tmp_path, rng, admits_short=seed >= 4, skip_filtered=seed == 5)[0], read, rng, columns=COLUMNS
    )


def starts(source):
    return flat(batch["id"][:, 0].tolist() for batch in gl.Loader(source, 99, columns=["id"]))


def test_they_cross_row_groups_and_never_series(tmp_path):
    source = gl.Windows(write(tmp_path, {"series": [1] * 10 + [2] * 3}, 4), 4, by="series")
    assert starts(source) == list(range(7))
    assert repr(source) == "<Windows: 7 of 4 rows, from 13 rows; 3 are in none>"


def test_every_kind_of_column_gains_a_time_axis(tmp_path):
    table = {
        "x": [0.5, None, 2.5, 3.5],
        "vector": pa.array([[i, -i] for i in range(4)], pa.list_(pa.int8(), 2)),
        "items": [[1], [], [2, 3], [4]],
        "text": ["a", None, "c", "d"],
        "blob": [b"a", b"b", b"", None],
        "point": [{"u": i, "v": 9 - i} for i in range(4)],
    }
    columns = {name: name for name in table} | {
        "x": gl.Column("x", mask=True, fill=0),
        "padded": gl.Padded("items", side="left"),
        "jagged": gl.Jagged(["items", "id"]),
        "code": gl.Category("text", ["c", "a"], unknown=2),
    }
    (batch,) = gl.Loader(gl.Windows(write(tmp_path, table, 1), 3, static=[("point", "v")]), 5, columns=columns)
    assert batch["x"].values.tolist() == [[0.5, 0, 2.5], [0, 2.5, 3.5]]
    assert batch["x"].mask.tolist() == [[True, False, True], [False, True, True]]
    assert batch["vector"].tolist() == [[[i, -i] for i in range(start, start + 3)] for start in (0, 1)]
    assert [own.tolist() for own in batch["items"]] == [[1, 2, 3, 2, 3, 4], [0, 1, 1, 3, 3, 5, 6]]
    assert batch["padded"].values.tolist() == [[[0, 1], [0, 0], [2, 3]], [[0, 0], [2, 3], [0, 4]]]
    assert batch["padded"].mask.equal(batch["padded"].values > 0)
    assert (batch["jagged"].stride, batch["jagged"].values.tolist()) == (6, [1, 2, 3, 2, 3, 4, 0, 1, 2, 1, 2, 3])
    assert batch["text"] == [["a", None, "c"], [None, "c", "d"]]
    assert batch["blob"] == [[b"a", b"b", b""], [b"b", b"", None]]
    assert batch["code"].tolist() == [[1, 2, 0], [2, 0, 2]]
    assert (batch["point"]["u"].tolist(), batch["point"]["v"].tolist()) == ([[0, 1, 2], [1, 2, 3]], [9, 8])


def test_overlapping_windows_are_not_materialised(tmp_path):
    path = write(tmp_path, {"x": np.zeros(50_000)}, 10_000)
    sizes = []
    for source in path, gl.Windows(path, 128):
        loader = gl.Loader(source, 4096, cache="host")
        assert sum(len(batch["x"]) for batch in loader) > 49_000
        sizes.append(loader.stats().cache_bytes)
    assert sizes[1] < 1.1 * sizes[0]


@pytest.mark.parametrize(
    ("kind", "step", "gap"),
    [
        (pa.timestamp("ms", "UTC"), 1500, datetime.timedelta(seconds=1.5)),
        (pa.timestamp("ns"), 7, np.timedelta64(7, "ns")),
        (pa.date32(), 1, datetime.timedelta(hours=47)),
        (pa.duration("us"), 10**6, np.timedelta64(1, "s")),
        (pa.int8(), 40, 79.5),
        (pa.float32(), 2, 2),
    ],
    ids=str,
)
def test_a_gap_is_measured_in_the_columns_unit(tmp_path, kind, step, gap):
    times = pa.array([step * i for i in (-3, -2, 2, 3)], pa.int32()).cast(
        pa.int32() if kind == pa.date32() else pa.int64()
    )
    for rows in 2, 4:
        path = write(tmp_path, {"time": times.cast(kind)}, rows)
        assert starts(gl.Windows(path, 2, time="time", max_gap=gap)) == [0, 2]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_rounding_makes_no_gap_of_a_regular_step(tmp_path, dtype):
    path = write(tmp_path, {"time": np.delete(np.arange(-5000, 5000) / 100, 7000).astype(dtype)}, 3000)
    assert len(gl.Windows(path, 2, time="time", max_gap=0.01)) == 9997


def test_an_error_shows_times_as_times(tmp_path):
    with refused(ValueError, "goes back from 1970-01-03 to 1970-01-02"):
        gl.Windows(write(tmp_path, {"day": pa.array([2, 1], pa.date32())}), 2, time="day")


def test_rows_that_short_row_groups_borrow_count_as_memory(tmp_path):
    path = write(tmp_path, {"x": pa.FixedSizeListArray.from_arrays(np.zeros(3_000_000, np.float32), 1000)}, 30)
    with pytest.warns(gl.LoaderWarning, match="held about 10 times"), refused(MemoryError, "windows take about 120MB"):
        next(iter(gl.Loader(gl.Windows(path, 300), 2, shuffle=True, memory_limit="50MB")))


def test_partitions_tell_series_apart_and_one_that_is_filtered_out_breaks_a_run(tmp_path):
    for day in range(4):
        write_at(tmp_path / f"day={day}/a.parquet", {"id": [2 * day, 2 * day + 1]})
    write_at(tmp_path / "day=0/b.parquet", {"id": pa.array([], pa.int64())})
    assert starts(gl.Windows(tmp_path, 2, by="day")) == [0, 2, 4, 6]
    assert starts(gl.Windows(gl.Dataset(tmp_path, filters=[("day", "!=", 2)]), 2)) == [0, 1, 2, 6]
    assert starts(gl.Windows(gl.Dataset(tmp_path, filters=[("day", "!=", 2)]), 2, skip_filtered=True)) == [
        0,
        1,
        2,
        3,
        6,
    ]


def test_a_state_is_refused_if_the_new_options_differ_though_the_counts_agree(tmp_path):
    path = write(tmp_path, {"s": [1, 1, 1]})
    state = gl.Loader(gl.Windows(path, 2), 1).state_dict()
    for option, value in ("min_length", 1), ("skip_filtered", True):
        with refused(ValueError, f"{option}={value}"):
            gl.Loader(gl.Windows(path, 2, **{option: value}), 1).load_state_dict(state)


def test_no_command_is_offered_whose_copy_would_hide_the_breaks_that_a_filter_makes(tmp_path):
    data = gl.Dataset(write(tmp_path, {"s": [1, 2, 2, 1]}), filters=[("id", "!=", 1)])
    for skip_filtered in False, True:
        with refused(ValueError, "Sort the data by 's'") as caught:
            gl.Windows(data, 2, by="s", skip_filtered=skip_filtered)
        assert ("gpuload prepare" in str(caught.value)) == skip_filtered


def test_several_columns_may_name_a_series(tmp_path):
    path = write(tmp_path, {"store": [1, 1, 1, 1, 2, 2, None, None], "item": list("aabbbbbb")}, 3)
    assert starts(gl.Windows(path, 2, by=["store", "item"])) == [0, 2, 4, 6]


@pytest.mark.parametrize("rows", [1, 2, 3, 9])
@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"s": list("aaab"), "t": [1, 3, 2, 0]}, "'t' goes back from 3 to 2 in row group .* by 's' and then 't'"),
        ({"s": list("aabba"), "t": range(5)}, "the series in which 's' is 'a' begins (twice in|in row group 0 of)"),
        ({"s": list("aaa"), "t": [1, None, 2]}, "'t' has a null, NaN or infinity in row group"),
        ({"s": list("aaa"), "t": [1, np.nan, 2]}, "'t' has a null, NaN or infinity in row group"),
    ],
)
def test_unsorted_input_is_an_error(tmp_path, table, message, rows):
    with refused(ValueError, message):
        gl.Windows(write(tmp_path, table, rows), 2, by="s", time="t")


def test_two_series_with_one_hash_are_not_taken_for_one(tmp_path, monkeypatch):
    monkeypatch.setattr(series, "hash_keys", lambda column, seed: column.to_numpy().astype(np.uint64) % 2)
    assert starts(gl.Windows(write(tmp_path, {"s": [0, 0, 1, 1, 2, 2]}, 3), 2, by="s")) == [0, 2, 4]


def test_the_index_file_keeps_the_counts(tmp_path):
    path = write(tmp_path, {"s": [1, 1, 1, 2, 2]}, 4)
    for is_first in True, False:
        bucket = Bucket(tmp_path)
        windows = gl.Windows(gl.Dataset(path.name, filesystem=bucket, index=tmp_path / "_index"), 2, by="s")
        assert bool(bucket.reads) == is_first
        assert starts(windows) == [0, 1, 3]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"stride": 0}, "stride must be"),
        ({"min_length": 0}, "min_length must be"),
        ({"min_length": 3}, "min_length must be"),
        ({"skip_filtered": "yes"}, "skip_filtered must be"),
        ({"by": "x"}, "by takes integers, strings or dates"),
        ({"by": 3}, "by must be a column's name"),
        ({"time": "s"}, "time takes numbers or times"),
        ({"max_gap": 1}, "Name that with time="),
        ({"time": "when", "max_gap": 60}, "must be a length of time"),
        ({"time": "id", "max_gap": datetime.timedelta(1)}, "holds plain numbers"),
        ({"time": "id", "max_gap": -1}, "not negative"),
        ({"static": ["wen"]}, "Did you mean 'when'"),
        ({"length": 3}, "too short for one sample"),
    ],
)
def test_bad_arguments_are_refused(tmp_path, arguments, message):
    path = write(tmp_path, {"s": ["a", "a"], "x": [0.5, 1], "when": pa.array([1, 2], pa.timestamp("ms"))})
    with refused(ValueError, message):
        gl.Loader(gl.Windows(path, **{"length": 2} | arguments), 1)
