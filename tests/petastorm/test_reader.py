"""Readers: epochs, shards, passes, workers and the cache."""

import gc
import itertools
import os
import pickle
import threading

import numpy as np
import pytest

import gpuload as gl
from gpuload.decode import arrays
from gpuload.petastorm import NoDataAvailableError, TransformSpec, make_batch_reader, make_reader
from gpuload.petastorm.predicates import in_lambda, in_set
from gpuload.petastorm.weighted_sampling_reader import WeightedSamplingReader
from tests.bucket import Bucket
from tests.support import eventually, python, refused, run, write_at, write_shards

ALL = list(range(60))
both = pytest.mark.parametrize("make", [make_reader, make_batch_reader])


def rows(items, count=None):
    return [int(row) for item in itertools.islice(items, count) for row in np.ravel(item.id)]


@both
def test_each_epoch_has_every_row_in_an_order_of_its_own_that_a_seed_repeats(url, make):
    options = {"num_epochs": 3, "seed": 0, "shuffle_rows": True, "shuffle_row_drop_partitions": 2}
    found = rows(make(url, **options))
    epochs = [found[start : start + 60] for start in (0, 60, 120)]
    assert list(map(sorted, epochs)) == [ALL] * 3
    assert len(set(map(tuple, epochs))) == 3
    assert found == rows(make(url, reader_pool_type="dummy", **options)) != rows(make(url, **options | {"seed": 1}))
    assert rows(make(url)) != rows(make(url))
    assert rows(make(url, shuffle_row_groups=False, shuffle_row_drop_partitions=7)) == ALL


def test_it_detects_no_rank_and_shards_by_row_group_in_the_order_of_text(tmp_path, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    url = f"file://{write_shards(tmp_path, *[[1]] * 11)}"
    assert len(rows(make_batch_reader(url))) == 11
    for seed in 1, 2:  # part-0, part-1, part-10, part-2...
        assert sorted(rows(make_batch_reader(url, cur_shard=2, shard_count=3, seed=seed))) == [4, 7, 10]
    with refused(NoDataAvailableError, "has 11 row groups"):
        make_batch_reader(url, cur_shard=0, shard_count=12)


@both
def test_reset_works_at_the_end_and_in_mid_epoch(url, make):
    reader = make(url)
    first = rows(reader)
    assert (reader.last_row_consumed, rows(reader), reader.ventilator.completed()) == (True, [], True)
    reader.reset()
    next(reader)
    reader.reset()
    assert not reader.last_row_consumed
    assert sorted(again := rows(reader)) == sorted(first) == ALL
    assert again != first


@both
def test_an_endless_reader_goes_on_until_its_block_ends_and_then_says_so(url, make):
    with make(url, num_epochs=None) as reader:
        assert len(rows(reader, 1001)) >= 1001
        assert reader.diagnostics["output_queue_size"] >= 0
    for use in reader.next, reader.reset:
        with refused(RuntimeError, "the `with` block that it came from has ended"):
            use()


def test_an_endless_reader_with_no_rows_does_not_hang(url):
    with refused(NoDataAvailableError, "a whole epoch has given no row"):
        next(make_reader(url, num_epochs=None, predicate=in_set([-1], "id")))


def test_stopping_wakes_a_thread_that_waits(url):
    begun, release, errors = threading.Event(), threading.Event(), []
    reader = make_reader(url, transform_spec=TransformSpec(lambda row: (begun.set(), release.wait(20), row)[2]))

    def consume():
        with pytest.raises(RuntimeError, match="has stopped") as caught:
            list(reader)
        errors.append(caught)

    (thread := threading.Thread(target=consume)).start()
    begun.wait(20)
    threading.Timer(0.1, release.set).start()
    reader.stop()
    thread.join(20)
    assert errors


def test_a_dropped_reader_ends_its_threads_and_one_left_open_does_not_hold_up_the_exit(url):
    def threads():
        return [thread for thread in threading.enumerate() if thread.name == "gpuload-petastorm"]

    gc.collect()
    next(reader := make_batch_reader(url, num_epochs=None))
    assert threads()
    del reader
    eventually(lambda: not threads())
    script = """
        import sys
        from gpuload.petastorm import make_batch_reader
        reader = make_batch_reader(sys.argv[1], num_epochs=None)
        print(len(next(reader).id), [name for name in ("pyspark", "tensorflow", "cv2") if name in sys.modules])
    """
    done = run(python(script, url))
    assert (done.stdout, done.stderr) == ("5 []\n", "")


def test_a_failed_row_group_is_named_and_not_skipped(url):
    failing = [True]

    def func(frame):
        if failing and frame["id"][0] == 25:
            raise KeyError("no such thing")
        return frame

    reader = make_batch_reader(url, shuffle_row_groups=False, transform_spec=TransformSpec(func))
    assert rows(reader, 5) == ALL[:25]
    with pytest.raises(KeyError, match=r"Raised by func, on row group 1 of .*part-1"):
        next(reader)
    failing.clear()
    assert rows(reader) == ALL[25:]


def test_processes_run_closures_and_give_the_order_of_threads(url):
    spec = TransformSpec(lambda row: row | {"pid": os.getpid()}, [("pid", np.int64, (), False)])
    with make_reader(url, reader_pool_type="process", workers_count=1, seed=3, transform_spec=spec) as reader:
        found = list(reader)
    assert rows(found) == rows(make_reader(url, seed=3))
    assert os.getpid() not in {row.pid for row in found}
    assert pickle.loads(pickle.dumps(found[0])) == found[0]


def test_callers_can_count_rows(url):
    dataset = make_batch_reader(url, cur_shard=0, shard_count=2).dataset
    assert (dataset.metadata.num_rows, dataset.metadata.num_row_groups) == (60, 12)
    assert [piece.get_metadata().num_rows for piece in dataset.pieces] == [20] * 3


def test_urls_may_be_a_list_in_any_order_or_lie_in_a_store(url, tmp_path):
    urls = [url.replace("file://", "file:") + f"/part-{n}.parquet" for n in (2, 0)]
    assert rows(make_batch_reader(urls, shuffle_row_groups=False)) == ALL[40:] + ALL[:20]
    write_shards(tmp_path / "data", [3, 4])
    assert sorted(rows(make_batch_reader("bucket://data", filesystem=Bucket(tmp_path)))) == ALL[:7]


def test_filters_choose_partitions_and_are_refused_if_they_would_do_nothing(tmp_path):
    for day in 1, 2, 10:
        write_at(tmp_path / f"day={day}/a.parquet", {"id": [day]})
    url = f"file://{tmp_path}"
    for filters, kept in [
        ([("day", ">=", 2)], [2, 10]),
        ([("day", "in", {"1"})], [1]),
        ([[("day", "=", 1)], [("day", "=", 2)]], [1, 2]),
    ]:
        assert sorted(rows(make_batch_reader(url, filters=filters))) == kept
    with refused(ValueError, "the terms on 'id' would drop no row"):
        make_batch_reader(url, filters=[("id", "=", 1)])
    assert next(make_batch_reader(url))._fields == ("day", "id")


def test_the_cache_follows_columns_transforms_and_files_and_spares_other_files(tmp_path, monkeypatch):
    path, opened, real = write_at(tmp_path / "data/a.parquet", {"id": [1, 2], "x": [3, 4]}), [], arrays.open_slice
    monkeypatch.setattr(arrays, "open_slice", lambda *args: opened.append(1) or real(*args))
    (tmp_path / "cache").mkdir()
    (tmp_path / "cache/mine").touch()

    def read(fields=None, **options):
        opened.clear()
        cache = {"cache_type": "local-disk", "cache_location": tmp_path / "cache", "cache_size_limit": 10**6}
        with make_batch_reader(f"file://{path}", fields, **cache, **options) as reader:
            return [own.tolist() for own in next(reader)], len(opened)

    assert [read(["id"]), read(["id"]), read()] == [([[1, 2]], 1), ([[1, 2]], 0), ([[1, 2], [3, 4]], 1)]
    later = {"transform_spec": TransformSpec(lambda frame: frame * 2), "predicate": in_lambda(["id"], lambda n: n > 1)}
    assert read(["id"], **later) == ([[4]], 0)
    write_at(path, {"id": [5, 6], "x": [3, 4]})
    assert [read(["id"], cache_extra_settings={"cleanup": True}), read(["id"])] == [([[5, 6]], 1)] * 2
    assert (tmp_path / "cache/mine").exists()


def test_the_cache_notices_a_rewrite_that_keeps_the_size_and_the_time(tmp_path):
    cache = {"cache_type": "local-disk", "cache_location": tmp_path / "cache"}
    before = os.stat(path := write_at(tmp_path / "a.parquet", {"id": [1, 2]}))
    assert rows(make_batch_reader(path.as_uri(), **cache)) == [1, 2]
    os.utime(write_at(path, {"id": [3, 4]}), ns=(before.st_atime_ns, before.st_mtime_ns))
    assert (path.stat().st_size, rows(make_batch_reader(path.as_uri(), **cache))) == (before.st_size, [3, 4])


def test_each_epoch_from_the_cache_shows_what_the_function_gives_now(tmp_path):
    def func(frame):
        frame["id"] *= factors[-1]
        return frame

    url, factors = write_at(tmp_path / "a.parquet", {"id": [1, 2]}).as_uri(), []
    cache = {"cache_type": "local-disk", "cache_location": tmp_path / "cache"}
    reader = make_batch_reader(url, transform_spec=TransformSpec(func), **cache)
    for factor in 2, 3, 5:
        factors.append(factor)
        assert rows(reader) == [factor, 2 * factor]
        reader.reset()


def test_weighted_sampling_draws_by_weight_and_ends_with_a_reader(url, tmp_path):
    other = write_at(tmp_path / "a.parquet", {"id": [-1]})
    np.random.seed(0)
    with WeightedSamplingReader([make_reader(url), make_reader(f"file://{other}", num_epochs=None)], [1, 3]) as reader:
        for _ in range(2):
            found = rows(reader)
            assert sorted(row for row in found if row >= 0) == ALL
            assert 120 < found.count(-1) < 260
            reader.reset()
    assert reader.stopped
    with refused(ValueError, "number 1 differs"):
        WeightedSamplingReader([make_reader(url), make_batch_reader(url)], [1, 1])


@pytest.mark.parametrize(
    ("options", "builtin", "message"),
    [
        ({"dataset_url": "/data"}, ValueError, "has no scheme"),
        ({"dataset_url": "file://data"}, ValueError, "three slashes"),
        ({"dataset_url": []}, ValueError, "is empty"),
        ({"dataset_url": 3}, ValueError, "must be a string"),
        ({"dataset_url": ["file:///a", "s3://b/c"]}, ValueError, "same scheme and host"),
        ({"schema_fields": "id"}, ValueError, "must be a list"),
        ({"schema_fields": ["x"]}, RuntimeError, "No field is chosen. The data set has 'id'"),
        ({"schema_fields": ["("]}, ValueError, "not a regular expression"),
        ({"reader_pool_type": "threads"}, ValueError, "Did you mean 'thread'"),
        ({"num_epochs": 0}, ValueError, "num_epochs must be"),
        ({"cur_shard": 0}, ValueError, "go together"),
        ({"cur_shard": 2, "shard_count": 2}, ValueError, "cur_shard must be at most 1"),
        ({"cache_type": "memory"}, ValueError, "cache_type must be"),
        ({"cache_type": "local-disk"}, ValueError, "needs a local folder"),
        ({"predicate": len}, ValueError, "derive from PredicateBase"),
        ({"predicate": in_set([1], "x")}, ValueError, "no column 'x'"),
        ({"transform_spec": len}, ValueError, "must be a TransformSpec"),
        ({"filters": [("id", "~", 1)]}, ValueError, "with the operators"),
        ({"rowgroup_selector": "id"}, ValueError, "derive from RowGroupSelectorBase"),
    ],
)
def test_bad_arguments_are_refused(url, options, builtin, message):
    with refused(builtin, message):
        make_reader(**{"dataset_url": url} | options)


def test_a_cache_that_cannot_be_written_says_so(url, tmp_path, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "replace", full)
    reader = make_batch_reader(url, None, "dummy", 0, cache_type="local-disk", cache_location=tmp_path)
    with pytest.warns(gl.LoaderWarning, match="No space left"):
        assert sorted(rows(reader)) == ALL


def test_a_reader_is_no_source_for_the_native_loader_and_loses_no_row_by_it(tmp_path):
    with make_batch_reader(write_shards(tmp_path, [30, 30]).as_uri()) as reader:
        with refused(TypeError, "got a Petastorm reader. Pass the URL"):
            gl.Loader(reader, 10)
        assert sorted(rows(reader)) == ALL
