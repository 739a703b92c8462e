"""Dask workers decode, and the batches are those from threads."""

import copy
import itertools
import os
import pickle
import sys
import threading
import traceback

import pyarrow as pa
import pyarrow.compute as pc
import pytest

import gpuload as gl
from gpuload.cluster import connection, feed
from gpuload.parquet.footer import Footer
from gpuload.selftest import every_kind, samples
from gpuload.selftest.loaders import to_comparable
from tests.bucket import Bucket
from tests.loader.test_auto_window import SORTED, write_large
from tests.support import eventually, flat, global_batches, ids, python, ranks, refused, run, write, write_shards

pytestmark = pytest.mark.slow

OPTIONS = {"shuffle": True, "shuffle_window": 300}


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    return write_shards(tmp_path_factory.mktemp("shards"), [100] * 60)


@pytest.fixture
def submitted(monkeypatch):
    """The key and the size of each task."""
    seen, submit = [], connection.Cluster.submit

    def noting(self, key, function, *args, **options):
        seen.append((key, len(pickle.dumps(args))))
        return submit(self, key, function, *args, **options)

    monkeypatch.setattr(connection.Cluster, "submit", noting)
    return seen


def left_on(cluster):
    """Tasks, results, recipes and open files."""

    def held(dask_worker):
        import psutil

        feeder = sys.modules.get("gpuload.cluster.feeder")
        files = [file.path for file in psutil.Process().open_files() if file.path.endswith(".parquet")]
        return [*dask_worker.data, *map(str, feeder._jobs if feeder else ()), *files]

    return cluster.tasks() + flat(cluster.client.run(held).values())


@pytest.mark.filterwarnings("ignore:A (row group|pool)")
@pytest.mark.parametrize("window", [25, 2])
@pytest.mark.parametrize("kind", samples.KINDS)
def test_every_kind_of_sample_is_counted_and_decoded_by_workers(tmp_path, client, loads, kind, window):
    source, options = samples.make_source(kind, gl.Dataset(every_kind.write(tmp_path), client=client), 7)
    options |= {"shuffle": True, "shuffle_window": window}
    with gl.Loader(source, client=client, **options) as fed:
        found = list(map(to_comparable, fed))
    assert not loads
    assert found == list(
        map(to_comparable, gl.Loader(samples.make_source(kind, gl.Dataset(tmp_path), 7)[0], **options))
    )


@pytest.mark.filterwarnings("ignore:A row group")
@pytest.mark.parametrize("window", [25, 4])
def test_batches_equal_those_from_threads_and_closing_leaves_nothing(tmp_path, cluster, loads, window):
    options = {"columns": every_kind.COLUMNS, "shuffle": True, "shuffle_window": window, "lanes": 2}
    fed = gl.Loader(every_kind.write(tmp_path), 7, client=cluster.client, **options)
    found = [to_comparable(batch) for _ in range(2) for batch in fed]
    assert not loads  # not in this process
    assert {"decode", "pack", "transfer", "gather"} <= fed.stats().busy.keys()
    threaded = gl.Loader(tmp_path, 7, **options)
    assert found == [to_comparable(batch) for _ in range(2) for batch in threaded]
    assert left_on(cluster)
    fed.close()
    eventually(lambda: not left_on(cluster), 5)


def test_results_are_released_on_receipt_and_little_is_in_flight(shards, cluster, submitted):
    with gl.Loader(shards, 1, client=cluster.client, **OPTIONS) as loader:
        batches = iter(loader)
        next(batches)
        eventually(lambda: loader.stats().shards == 6 and [key[1] for key in cluster.tasks()] == ["anchor"])
        assert len(submitted) <= 1 + 2 * 6  # the footers; and two windows, some perhaps twice for the recipe


def test_the_scheduler_s_records_do_not_grow_with_a_slow_consumer(shards, cluster, monkeypatch):
    def records(dask_scheduler):
        spans = dask_scheduler.extensions["spans"].spans.values()
        return len(spans), sum(len((span.metadata or {}).get("collections", ())) for span in spans)

    monkeypatch.setattr(feed, "_TASKS_BETWEEN_TRIMS", 5)
    with gl.Loader(shards, 300, client=cluster.client, **OPTIONS) as loader:
        batches = iter(loader)
        next(batches)
        spans, entries = cluster.client.run_on_scheduler(records)
        for _ in batches:
            eventually(lambda: len(cluster.tasks()) == 1)
        later_spans, later_entries = cluster.client.run_on_scheduler(records)
    assert later_spans == spans
    assert later_entries <= entries + 10  # of 60 tasks


def test_results_do_not_pass_through_the_scheduler(shards, cluster):
    def count_gathers(dask_scheduler):
        dask_scheduler.gathers, real = [], dask_scheduler.gather
        dask_scheduler.handlers["gather"] = lambda **message: dask_scheduler.gathers.append(1) or real(**message)

    cluster.client.run_on_scheduler(count_gathers)
    assert flat(ids(gl.Loader(shards, 50, client=cluster.client))) == list(range(6000))
    assert cluster.client.submit(abs, -1).result() == 1  # which does
    assert cluster.client.run_on_scheduler(lambda dask_scheduler: len(dask_scheduler.gathers)) == 1


def test_tasks_carry_their_own_shards_and_not_the_transform(shards, client, submitted):
    vocabulary = os.urandom(1 << 20)

    def transform(table):
        return table.append_column("size", pa.array([len(vocabulary)] * len(table)))

    with gl.Loader(shards, 50, client=client, transform=transform, **OPTIONS) as loader:
        assert {size for batch in loader for size in batch["size"].tolist()} == {1 << 20}
    assert "transform" in loader.stats().busy
    sizes = [size for key, size in submitted if key[0].startswith("gpuload-load")]
    assert len(sizes) >= 60
    assert sum(size > 1000 for size in sizes) <= 8


def test_task_names_say_what_is_done_and_to_what(shards, cluster, submitted):
    ids(gl.Loader(shards, 6000, client=cluster.client))
    assert submitted[-1][0][1] == "part-0.parquet"
    prefixes = cluster.client.run_on_scheduler(lambda dask_scheduler: list(dask_scheduler.task_prefixes))
    assert {"gpuload-load", "gpuload-footers"} <= set(prefixes)
    assert all(name.count("-") == 1 for name in prefixes if name.startswith("gpuload"))


def test_ranks_share_a_cluster_and_one_may_leave(shards, cluster):
    fed = ranks(shards, 20, 3, client=cluster.client, **OPTIONS)
    local = ranks(shards, 20, 3, **OPTIONS)
    assert global_batches(fed) == global_batches(local)
    fed[0].close()
    assert [ids(loader) for loader in fed[1:]] == [ids(loader) for loader in local[1:]]


def test_workers_forget_a_loader_that_is_silent_and_are_told_again(shards, cluster):
    def idle_after(seconds):
        import gpuload.cluster.feeder

        gpuload.cluster.feeder._IDLE_SECONDS = seconds

    batches = iter(gl.Loader(shards, 50, client=cluster.client, **OPTIONS))
    head = ids(batches, 1)
    cluster.client.run(idle_after, 0.5)
    eventually(lambda: all("anchor" in own for own in left_on(cluster)))
    cluster.client.run(idle_after, 60)
    assert head + ids(batches) == ids(gl.Loader(shards, 50, **OPTIONS))


def test_the_next_slice_of_a_large_row_group_is_sent_to_the_worker_that_has_its_reader(tmp_path, client, monkeypatch):
    calls, ask = [], feed.FeedLoad._run_task

    def noting(self, slices, worker, stop, with_recipe):
        answer = ask(self, slices, worker, stop, with_recipe)
        calls.append((slices[0].start, worker, answer.worker))
        return answer

    monkeypatch.setattr(feed.FeedLoad, "_run_task", noting)
    loader = gl.Loader(write_shards(tmp_path, [3000]), 100, shuffle_window=100, client=client)
    assert flat(ids(loader)) == list(range(3000))
    later = [(before[2], call[1]) for before, call in itertools.pairwise(calls[:30]) if call[0]]
    assert len(later) > 20
    assert all(had == asked for had, asked in later)


def test_a_cache_spares_the_cluster_later_epochs(shards, client):
    loader = gl.Loader(shards, 50, client=client, cache="host", **OPTIONS)
    assert [sorted(flat(ids(loader))) for _ in range(2)] == [list(range(6000))] * 2
    assert loader.stats().shards == 60


def test_footers_are_read_and_rows_counted_on_the_cluster(tmp_path, client, monkeypatch):
    def facts(**options):
        data = gl.Dataset(tmp_path, filters=[("id", "not in", range(0, 210, 4))], **options)
        indexes = [own._index for own in (data, *data.split("id", [0.5, 0.5]))]
        return data.vocabulary("id"), [(own.identity, own.size, own.info) for own in indexes]

    write_shards(tmp_path, *([[2, 1]] * 70))  # more tasks than may be in flight
    local = facts()
    with monkeypatch.context() as patch:
        patch.setattr(Footer, "__init__", None)
        assert facts(client=client) == local
    (tmp_path / "part-33.parquet").write_bytes(b"PAR1")
    with refused(ValueError, "part-33.parquet.*cut short"):
        gl.Loader(tmp_path, 1, client=client)


def test_workers_filter_and_encode_partitions_of_a_remote_store(tmp_path, client):
    for day in range(3):
        write_shards(tmp_path / f"data/day={day}", [20, 30])
    data = gl.Dataset("data", filesystem=Bucket(tmp_path), filters=[("id", "not in", [3, 40]), ("day", ">", 0)])
    columns = {"id": "id", "sparse": gl.Jagged([gl.Hashed("id", 7), gl.Category("day", [2, 1])])}
    fed, own = (gl.Loader(data, 16, columns=columns, shuffle=True, client=which) for which in (client, None))
    assert list(map(to_comparable, fed)) == list(map(to_comparable, own))


def test_a_pickled_loader_finds_its_cluster(data, client):
    assert flat(ids(pickle.loads(pickle.dumps(gl.Loader(data, 10, client=client))))) == list(range(103))


def test_a_pickled_loader_with_no_keys_for_tls_says_so(data, client):
    loader = gl.Loader(data, 10, client=client)
    assert flat(ids(copy.deepcopy(loader))) == list(range(103))
    loader._factory.cluster.address = "tls://127.0.0.1:1"
    with refused(ConnectionError, "carries no keys.*distributed.comm.tls"):
        list(pickle.loads(pickle.dumps(loader)))


def test_a_stalled_fetch_gives_advice(data, client, monkeypatch):
    monkeypatch.setattr(feed, "_STALL_SECONDS", 0)
    with pytest.warns(gl.LoaderWarning, match="direct_to_workers=False"):
        ids(gl.Loader(data, 10, client=client))


def test_leaving_without_closing_is_quiet_and_leaves_nothing(shards, cluster):
    script = """
        import sys, distributed, gpuload
        client = distributed.Client(sys.argv[2])
        batches = iter(gpuload.Loader(sys.argv[1], 1, shuffle=True, shuffle_window=1000, client=client))
        next(batches)
    """
    assert run(python(script, shards, cluster.address)).stderr == ""
    eventually(lambda: not cluster.tasks())


def test_a_worker_s_exception_arrives_with_its_traceback(tmp_path, client):
    loader = gl.Loader(write(tmp_path, {"x": [[1, None]]}), 1, client=client)
    with refused(ValueError, "(?s)Column 'x' has nulls in row group 0.*on the Dask worker at tcp") as caught:
        list(loader)
    assert "feeder.py" in "".join(traceback.format_tb(caught.tb))


def test_a_mapped_data_set_is_counted_filtered_and_fed_by_the_workers(data, client):
    rank = os.getpid()

    def tokenise(table):
        return {
            "tokens": [[row] * (row % 4) for row in table["id"].to_pylist()],
            "here": [int(os.getpid() == rank)] * len(table),
        }

    mapped = gl.Dataset(data, client=client).map(tokenise, passthrough=True)
    mapped = mapped.filter(pc.list_value_length(pc.field("tokens")) > 0)
    sources = {
        "a": (gl.Packed(mapped, "tokens", 3), 1),
        "b": (gl.Packed(mapped.filter(("id", ">", 99)), "tokens", 3), 0),
    }
    with gl.Loader(gl.Mix(sources), 100, client=client) as loader:
        assert next(iter(loader))["tokens"].ravel().tolist() == [row for row in range(103) for _ in range(row % 4)]
    assert (len(mapped), mapped.vocabulary("here")) == (77, [0])


def test_the_workers_read_the_footers_that_show_a_sorted_label(client, tmp_path):
    path = write_large(tmp_path / "a.parquet", {"label": SORTED})
    with refused(ValueError, "stored in order of the label"):
        next(iter(gl.Loader(path, 10, columns=["label"], shuffle=True, client=client)))


def test_a_transform_that_cannot_travel_is_an_error(data, client, tmp_path, monkeypatch):
    lock = threading.Lock()
    with refused(TypeError, "transform cannot be sent to Dask workers: cannot pickle"):
        list(gl.Loader(data, 10, client=client, transform=lambda table: lock and table))
    (tmp_path / "only_here.py").write_text("def same(table): return table")
    monkeypatch.syspath_prepend(tmp_path)
    with refused(ConnectionError, "cannot unpickle transform: No module named 'only_here'"):
        list(gl.Loader(data, 10, client=client, transform=__import__("only_here").same))


def test_workers_that_cannot_see_the_files_say_so(tmp_path, client, monkeypatch):
    monkeypatch.chdir(write_shards(tmp_path, [5]))
    ours_alone = "/proc/self/cwd/part-0.parquet"
    for source in ours_alone, gl.Dataset(ours_alone):
        with refused(OSError, "(?s)must see the file at this path.*on the Dask worker at tcp"):
            list(gl.Loader(source, 5, client=client))


def test_insisting_on_cudf_is_an_error_on_workers_with_no_gpu(data, client):
    with refused(RuntimeError, "(?s)cannot be had.*on the Dask worker"):
        list(gl.Loader(data, 10, client=client, decoder="cudf", device="cpu"))
