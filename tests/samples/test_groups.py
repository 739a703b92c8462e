"""Groups: which rows make a sample, and the guarantees of rows. test_series_outputs.py has what the specs give."""

import itertools
import random
import shlex

import numpy as np
import pyarrow as pa
import pytest

import gpuload as gl
from gpuload.cli.main import main
from gpuload.samples import series_kind
from gpuload.samples.series import runs_in_shard
from tests.bucket import Bucket
from tests.samples.checks import NUMBER, QUIET, check_order, check_resumes, real, table_of, write_randomly
from tests.support import flat, refused, write, write_at

pytestmark = pytest.mark.filterwarnings(QUIET)
COLUMNS = NUMBER | {"id": "id", "name": "name", "ragged": gl.Ragged("id")}


def unpadded(padded):
    return [row[:length] for row, length in zip(padded.values.tolist(), padded.lengths.tolist(), strict=True)]


def read(batch):
    ids = unpadded(batch["id"])
    assert batch["ragged"].values.tolist() == flat(ids)
    return real(batch, zip(batch["number"].tolist(), ids, batch["name"], strict=True))


def ids_by_group(source, **options):
    return flat(unpadded(batch["id"]) for batch in gl.Loader(source, 7, columns=["id"], **options))


def random_case(folder, rng):
    last, filters, rows = rng.choice([None, None, 1, 2, 5, 30]), rng.random() < 0.5, []
    for name in rng.sample("abcdefghijklmnopqrstuvwxy", rng.randint(1, 25)):
        for time in range(rng.choice([1, 1, 2, 3, 7, 40])):
            keep = rng.random() < (0.8 if not rows or rows[-1]["keep"] else 0.3)
            rows.append({"id": len(rows), "name": name, "time": time // 2, "keep": keep})
    rows += [{"id": len(rows) + i, "name": name, "time": 0, "keep": True} for i, name in enumerate("AAB")]
    table = table_of(rows, id=pa.int64(), name=pa.string(), time=pa.int32(), keep=pa.bool_())
    sizes = write_randomly(folder, table, rng, rng.choice([4, 12, 90]))

    kept = [row for row in rows if row["keep"] or not filters]
    groups = [[row["id"] for row in group] for _, group in itertools.groupby(kept, lambda row: row["name"])]
    groups = [group[-last:] if last else group for group in groups]
    shards = flat([shard] * size for shard, size in enumerate(sizes))
    counts = [sum(shards[group[0]] == shard for group in groups) for shard in range(len(sizes))]

    data = gl.Dataset(folder, filters=[("keep", "=", True)] if filters else None)
    source = gl.Groups(data, "name", time=rng.choice([None, "time"]), last=last, static="name")
    assert (len(source), source.longest) == (len(groups), max(map(len, groups)))
    assert source.dropped == len(kept) - len(flat(groups))
    return source, counts, [(number, group, rows[group[0]]["name"]) for number, group in enumerate(groups)]


@pytest.mark.parametrize("seed", range(40))
def test_groups_and_their_order_are_the_references(tmp_path, seed, request, monkeypatch):
    if seed % 3 == 0:  # loads then read the keys, as they do when the counts come from an index file
        monkeypatch.setattr("gpuload.samples.series._MOST_KEPT_BYTES", 0)
    if seed % 2:
        request.getfixturevalue("small_blocks")
        monkeypatch.setattr("gpuload.parquet.row_group._SCAN_BYTES", 200)
        monkeypatch.setattr("gpuload.samples.strided_load._MOST_HEAD_BYTES", 100)
    rng = random.Random(seed)
    cache = rng.choice([None, None, "host", tmp_path / "cache"])
    check_order(*random_case(tmp_path / "data", rng), read, rng, columns=COLUMNS, cache=cache)


@pytest.mark.parametrize("seed", range(4))
def test_it_resumes_from_every_step_at_another_world_size(tmp_path, seed, small_blocks):
    rng = random.Random(seed)
    check_resumes(random_case(tmp_path, rng)[0], read, rng, columns=COLUMNS)


@pytest.mark.filterwarnings("ignore:.*shuffle_window")
@pytest.mark.parametrize("last", [None, 3])
@pytest.mark.parametrize("window", [1, 2, 5])
def test_a_shard_may_have_more_groups_than_a_window(tmp_path, small_blocks, window, last):
    sizes = np.random.default_rng(0).integers(1, 12, 40)
    path = write(tmp_path, {"key": np.repeat(np.arange(40), sizes)}, 100)
    groups = [part.tolist()[-(last or 99) :] for part in np.split(np.arange(sizes.sum()), sizes.cumsum()[:-1])]
    assert sorted(ids_by_group(gl.Groups(path, "key", last=last), shuffle=True, shuffle_window=window)) == groups


def test_a_state_of_other_groups_is_refused(tmp_path):
    path = write(tmp_path, {"a": [1, 1, 2, 2], "b": [1, 2, 2, 2]})
    state = gl.Loader(gl.Groups(path, "a"), 1).state_dict()
    for other, shown in (gl.Groups(path, "b"), r"by=\['b'\]"), (gl.Groups(path, "a", last=1), "last=1"):
        with refused(ValueError, shown):
            gl.Loader(other, 1).load_state_dict(state)


def test_filters_and_splits_remove_rows_and_whole_files_without_splitting_a_group(tmp_path):
    for day in range(3):
        write_at(tmp_path / f"day={day}/a.parquet", {"user": [0, 0], "id": [2 * day, 2 * day + 1]})
    data = gl.Dataset(tmp_path)
    assert ids_by_group(gl.Groups(data.filter([("day", "!=", 1), ("id", "!=", 4)]), "user")) == [[0, 1, 5]]
    (one,), (other,) = (ids_by_group(gl.Groups(part, "user")) for part in data.split("id", [0.5, 0.5]))
    assert sorted(one + other) == list(range(6))
    assert ids_by_group(gl.Groups(data, "day")) == [[0, 1], [2, 3], [4, 5]]


@pytest.mark.parametrize("rows", [1, 3, 9])
@pytest.mark.parametrize(
    "keys",
    [
        pa.array([0, 0, None, None, 2, 1], pa.int16()),
        pa.array(["", "", None, None, "a", "b"]),
        pa.array(["x", "x", None, None, "a", "b"]).dictionary_encode(),
        pa.array([b"xx", b"xx", None, None, b"ab", b"ba"], pa.binary(2)),
        pa.array([0, 0, None, None, 2, 1], pa.date32()),
    ],
    ids=lambda keys: str(keys.type),
)
def test_a_null_is_a_key_like_any_other(tmp_path, keys, rows):
    assert ids_by_group(gl.Groups(write(tmp_path, {"key": keys}, rows), "key")) == [[0, 1], [2, 3], [4], [5]]


def test_a_key_may_be_several_columns_or_a_field(tmp_path):
    path = write(tmp_path, {"user": [{"id": i // 4} for i in range(6)], "session": list("aabbbc")}, 4)
    assert ids_by_group(gl.Groups(path, [("user", "id"), "session"])) == [[0, 1], [2, 3], [4], [5]]
    assert ids_by_group(gl.Groups(path, ("user", "id"))) == [[0, 1, 2, 3], [4, 5]]


def test_a_key_may_come_from_a_map_and_the_loader_may_transform_too(tmp_path):
    data = gl.Dataset(write(tmp_path, {"x": range(10)}, 4))
    groups = gl.Groups(data.map(lambda t: {"key": t["x"].to_numpy() // 3}, passthrough=True), "key", time="x", last=2)
    assert ids_by_group(groups) == [[1, 2], [4, 5], [7, 8], [9]]
    assert ids_by_group(groups, transform=lambda t: {"id": -t["key"].to_numpy()}) == [[0, 0], [-1, -1], [-2, -2], [-3]]


@pytest.mark.parametrize("new_size", [2, 6])
def test_a_map_that_changes_its_keys_after_they_were_counted_is_an_error(tmp_path, new_size):
    size = np.array([3])
    data = gl.Dataset(write(tmp_path, {"x": range(12)}))
    groups = gl.Groups(data.map(lambda t: {"key": t["x"].to_numpy() // size}, passthrough=True), "key")
    size[0] = new_size
    with refused(ValueError, "other results for row group 0"):
        ids_by_group(groups)


def test_a_mix_of_groups_keeps_each_sources_own_last(tmp_path):
    path = write(tmp_path, {"key": [0, 0, 0, 1, 1, 1, 1, 2]}, 3)
    mix = gl.Mix({"all": (gl.Groups(path, "key"), 1), "new": (gl.Groups(path, "key", last=2), 1)}, source_column="s")
    (batch,) = gl.Loader(mix, 6, columns=["id"], shuffle=True)
    assert sorted(zip(batch["s"].tolist(), unpadded(batch["id"]), strict=True)) == [
        *((0, group) for group in ([0, 1, 2], [3, 4, 5, 6], [7])),
        *((1, group) for group in ([1, 2], [5, 6], [7])),
    ]
    with refused(TypeError, "'a' gives groups and 'b' gives windows of up to 2"):
        gl.Mix({"a": (gl.Groups(path, "key"), 1), "b": (gl.Windows(path, 2, min_length=1), 1)})
    with refused(ValueError, "where 'a' gives 'key' .int64 .*'b' gives 'key' .static"):
        gl.Loader(gl.Mix({"a": (gl.Groups(path, "key"), 1), "b": (gl.Groups(path, "key", static="key"), 1)}), 2)


def test_the_index_file_keeps_the_counts(tmp_path):
    path = write(tmp_path, {"key": [1, 1, 1, 2, 2]}, 4)
    for is_first, (last, expected) in itertools.product((True, False), ((None, [0, 1, 2]), (2, [1, 2]))):
        bucket = Bucket(tmp_path)
        groups = gl.Groups(gl.Dataset(path.name, filesystem=bucket, index=tmp_path / "_index"), "key", last=last)
        assert bool(bucket.reads) == is_first
        assert (ids_by_group(groups), groups.longest) == ([expected, [3, 4]], len(expected))


def test_the_keys_are_read_only_once(tmp_path, monkeypatch):
    path, reads = write(tmp_path, {"key": [1, 1, 2, 3, 3, 4]}, 3), []
    monkeypatch.setattr(series_kind, "runs_in_shard", lambda *args: reads.append(args) or runs_in_shard(*args))
    for expected_reads in 0, 2:  # the second time, the counts come from the index file
        groups = gl.Groups(gl.Dataset(path, index=tmp_path / "_index"), "key")
        assert ids_by_group(groups) == ids_by_group(groups) == [[0, 1], [2], [3, 4], [5]]
        assert len(reads) == expected_reads


def test_a_folder_cache_serves_any_arrangement_and_tells_keys_apart(tmp_path):
    path, cache = write(tmp_path / "data", {"a": [0, 1, 1, 2], "b": [0, 0, 1, 2]}), tmp_path / "cache"
    assert ids_by_group(gl.Groups(path, "a"), cache=cache) == [[0], [1, 2], [3]]
    assert ids_by_group(gl.Groups(path, "b"), cache=cache) == [[0, 1], [2], [3]]
    loader = gl.Loader(gl.Groups(path, "a"), 3, columns={"id": gl.Padded("id", side="left", value=9)}, cache=cache)
    assert [batch["id"].values.tolist() for batch in loader] == [[[9, 0], [1, 2], [9, 3]]]
    assert loader.stats().shards == 0


@pytest.fixture
def with_long_group(tmp_path):
    """A group of 200,000 rows, which spans ten files, between 100 groups of two rows and 100 more."""
    keys = np.repeat(np.arange(201), [2] * 100 + [200_000] + [2] * 100)
    for number, rows in enumerate(np.array_split(np.arange(len(keys)), 10)):
        write_at(tmp_path / f"{number}.parquet", {"key": keys[rows], "id": rows}, 5010)
    return tmp_path


def test_a_long_group_comes_whole(with_long_group):
    loader = gl.Loader(gl.Groups(with_long_group, "key"), 64, columns={"id": gl.Ragged("id")}, memory_limit="8MB")
    batches = [batch["id"] for batch in loader]
    assert np.array_equal(np.concatenate([batch.values for batch in batches]), np.arange(200_400))
    assert flat(batch.offsets.diff().tolist() for batch in batches) == [2] * 100 + [200_000] + [2] * 100


def test_last_loads_only_the_end_of_a_long_group(with_long_group):
    groups = gl.Groups(with_long_group, "key", last=10)
    assert repr(groups) == "<Groups: 201 of up to 10 rows, from 200,400 rows; 199,990 are in none>"
    loader = gl.Loader(groups, 201, columns=["id"], memory_limit="200KB", cache="host")
    assert [unpadded(batch["id"])[100] for batch in loader] == [list(range(200_190, 200_200))]
    assert loader.stats().shards == 2
    assert loader.stats().cache_bytes < 200_000


@pytest.mark.parametrize(
    ("spec", "limit", "message"),
    [
        ("id", "50MB", "longest group has 200,000 rows.* batch of 64 take about 104MB.* last=.* Ragged"),
        (gl.Padded("id", max_length=5), "1MB", "longest group has 200,000 rows.* take about 1.6MB.* group out.$"),
    ],
)
def test_a_group_that_cannot_fit_is_refused_before_the_first_batch(with_long_group, spec, limit, message):
    loader = gl.Loader(
        gl.Groups(with_long_group, "key"), 64, columns={"id": spec}, memory_limit=limit, shuffle_window=2
    )
    with refused(MemoryError, message):
        next(iter(loader))


@pytest.mark.parametrize(("spec", "size"), [(gl.Padded("tags", length=32), "47.MB"), ("tags", "89.9MB")])
def test_the_padding_of_lists_counts_towards_the_size_of_a_long_groups_batch(tmp_path, spec, size):
    keys = np.repeat(np.arange(80), [20_000] + [1] * 79)
    groups = gl.Groups(write(tmp_path, {"key": keys, "tags": [[1]] * len(keys)}), "key")
    with refused(MemoryError, f"longest group has 20,000 rows.* take about {size}.* nest two specs"):
        next(iter(gl.Loader(groups, 80, columns={"tags": spec}, memory_limit="50MB")))


@pytest.mark.parametrize("rows", [1, 2, 9])
def test_the_command_in_the_error_for_scattered_rows_sorts_them(tmp_path, monkeypatch, rows):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "my log", {"user id": [7, 8, 7, 8, 7], "time": [1, 2, 3, 4, 5]}, rows)
    with refused(ValueError, "Groups needs the rows of each group together.* 'user id' is [78] begins") as caught:
        gl.Groups(gl.Dataset("my log", filters=[("time", ">", 1)]), "user id", time="time")
    program, *arguments = shlex.split(str(caught.value).splitlines()[-1])
    assert (program, main(arguments)) == ("gpuload", 0)
    assert ids_by_group(gl.Groups("sorted", "user id", time="time")) == [[2, 4], [1, 3]]


def test_the_error_gives_a_call_where_no_command_can_name_the_rows(tmp_path):
    data = gl.Dataset(write(tmp_path, {"user": [{"id": 1}, {"id": 2}, {"id": 1}]}))
    with refused(ValueError, r"""gl.prepare\(dataset, "sorted", sort_by=\[\('user', 'id'\)\]\)"""):
        gl.Groups(data, ("user", "id"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"by": None}, "Groups needs a key"),
        ({"by": []}, "Groups needs a key"),
        ({"by": "x"}, "by takes integers, strings or dates"),
        ({"by": "usr"}, "Did you mean 'user'"),
        ({"last": 0}, "last must be"),
        ({"time": "x"}, "Groups needs sorted rows.* 'x' goes back from 1.0 to 0.5(.|\n)*--sort-by user x"),
        ({"static": ["usr"]}, "Did you mean 'user'"),
    ],
)
def test_bad_arguments_are_refused(tmp_path, arguments, message):
    with refused(ValueError, message):
        gl.Loader(gl.Groups(write(tmp_path, {"user": ["a", "a"], "x": [1, 0.5]}), **{"by": "user"} | arguments), 1)


def test_a_data_set_without_rows_has_no_groups(tmp_path):
    groups = gl.Groups(gl.Dataset(write(tmp_path, {"key": [1]}), filters=[("key", "=", 2)]), "key")
    assert repr(groups) == "<Groups: 0 of up to 0 rows, from 0 rows>"
    with refused(ValueError, "There are no rows"):
        gl.Loader(groups, 1)
