"""Interruptions, a full disk, and callers that meet."""

import errno
import itertools
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet as pq
import pytest

import gpuload as gl
from benchmarks.local_cluster import LocalProcesses
from gpuload.cli.main import main
from gpuload.preparing import claims
from gpuload.preparing.folders import LocalFolder, open_folder
from tests.preparing.support import USE_TINY_LIMITS, contents, receipts, run_until_killed, table_of
from tests.support import eventually, refused, torchrun, write, write_shards

pytestmark = pytest.mark.usefixtures("tiny_limits")


@pytest.fixture
def source(tmp_path):
    return write_shards(tmp_path / "in", [250] * 3, [250] * 3)


@pytest.fixture
def expected(source, tmp_path, tiny_limits):
    return table_of(gl.prepare(source, tmp_path / "expected", shuffle=True))


def assert_no_reader_takes(folder):
    for source in folder, folder / "*.parquet", folder / "part-*", folder.parent:
        with refused(ValueError, "is an unfinished output of prepare"):
            gl.Dataset(source)
    for read in pq.read_table, lambda path: pa.dataset.dataset(path).to_table():
        with pytest.raises(pa.ArrowInvalid, match="UNFINISHED"):
            read(folder)


def stop_at(stage):
    def before(name):
        if name.startswith(stage):
            raise KeyboardInterrupt

    return before


def test_the_folder_is_right_after_every_single_change_to_it(source, expected, tmp_path, monkeypatch, ran):
    """Each copy of the folder is what a kill at that moment would have left."""
    copies, out = [], tmp_path / "out"

    def copying(change):
        def changed(*args):
            change(*args)
            copies.append(shutil.copytree(out, tmp_path / f"copy {len(copies)}/out", ignore=lambda *_: ["claims"]))

        return changed

    with monkeypatch.context() as patch:
        patch.setattr("gpuload.preparing.target.REQUESTS", 1)
        patch.setattr(claims, "_RENEW_SECONDS", 1000)
        for method in "write", "move", "remove":
            patch.setattr(LocalFolder, method, copying(getattr(LocalFolder, method)))
        gl.prepare(source, out, shuffle=True, workers=1)
    all_tasks = set(ran)
    assert {name.partition("-")[0] for name in all_tasks} == {"read", "merge", "write"}

    for copy in copies:
        visible = [name for name in os.listdir(copy) if name[0] != "_"]
        if "UNFINISHED-gpuload-prepare.parquet" in visible:
            assert_no_reader_takes(copy)
        elif visible:
            assert pq.read_table(copy) == expected
        finished = {name.removesuffix(".json") for name in receipts(copy)}
        ran.clear()
        assert table_of(gl.prepare(source, copy, shuffle=True, workers=1)) == expected
        assert finished.isdisjoint(ran)
        assert sorted(os.listdir(copy)) == sorted(os.listdir(out))


def test_a_different_call_cannot_go_on_from_unfinished_work(source, tmp_path, ran):
    ran.before = stop_at("write")
    with pytest.raises(KeyboardInterrupt):
        gl.prepare(source, tmp_path / "out", shuffle=True)
    write_shards(source, [250, 250, 249])
    with refused(ValueError, "holds the unfinished output of a different call: its source had 1,500 rows"):
        gl.prepare(source, tmp_path / "out", shuffle=True)


def test_a_source_that_changes_during_the_work_is_an_error(tmp_path, ran):
    data = gl.Dataset(write(tmp_path / "in", {"x": [1, 2, 3]}))
    ran.before = lambda _: write(tmp_path / "in", {"x": [1, 3, 2]})
    with refused(OSError, "changed after it was listed"):
        gl.prepare(data, tmp_path / "out")


@pytest.mark.parametrize("files_that_fit", [0, 1, 5, 30])
def test_a_full_disk_loses_nothing(source, expected, tmp_path, monkeypatch, ran, files_that_fit):
    written, before = itertools.count(), contents(source)

    def fsync(descriptor):
        if next(written) >= files_that_fit:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    ran.clear()
    with monkeypatch.context() as patch, refused(OSError, "No space left on device. Free some space, and call"):
        patch.setattr(os, "fsync", fsync)
        gl.prepare(source, tmp_path / "out", shuffle=True)
    assert table_of(gl.prepare(source, tmp_path / "out", shuffle=True)) == expected
    assert len(set(ran)) == len(ran)
    assert contents(source) == before


@pytest.mark.parametrize(
    "damage", [os.remove, lambda path: os.truncate(path, 100), lambda path: path.write_bytes(path.read_bytes()[::-1])]
)
def test_a_damaged_scratch_file_is_noticed_and_written_again(source, expected, tmp_path, ran, damage):
    ran.before = stop_at("merge")
    with pytest.raises(KeyboardInterrupt):
        gl.prepare(source, tmp_path / "out", shuffle=True)
    ran.before = None
    damage(min(tmp_path.glob("out/_gpuload_work/*.blocks")))
    with refused(ValueError, "is missing or damaged. Call prepare again"):
        gl.prepare(source, tmp_path / "out", shuffle=True)
    assert table_of(gl.prepare(source, tmp_path / "out", shuffle=True)) == expected


def test_callers_that_start_together_do_the_work_once(source, expected, tmp_path, ran):
    together = threading.Barrier(8)
    ran.clear()

    def call(_):
        together.wait()
        return table_of(gl.prepare(source, tmp_path / "out", shuffle=True))

    with ThreadPoolExecutor(8) as pool:
        assert all(table == expected for table in pool.map(call, range(8)))
    assert len(set(ran)) == len(ran)
    assert sorted(os.listdir(tmp_path / "out")) == sorted(os.listdir(tmp_path / "expected"))


def test_of_different_calls_that_start_together_only_one_succeeds(source, tmp_path):
    with ThreadPoolExecutor(4) as pool:
        calls = [pool.submit(gl.prepare, source, tmp_path / "out", shuffle=True, seed=seed) for seed in range(4)]
    (seed,) = (seed for seed, call in enumerate(calls) if "a different call" not in str(call.exception()))
    assert table_of(calls[seed].result()) == table_of(gl.prepare(source, tmp_path / "alone", shuffle=True, seed=seed))


def test_a_claim_from_another_machine_holds_while_it_is_renewed_and_then_expires(tmp_path, monkeypatch):
    monkeypatch.setattr(claims, "_machine_id", lambda: os.urandom(8).hex())
    monkeypatch.setattr(claims, "_RENEW_SECONDS", 0.01)
    now = [0.0]
    monkeypatch.setattr(claims, "time", type("Clock", (), {"monotonic": lambda: now[0]}))
    folder = open_folder(tmp_path, None, None)
    holder, waiter = claims.Claim(folder), claims.Claim(folder)
    assert holder.try_to_hold()
    for _ in range(3):
        assert not waiter.try_to_hold()
        seen, now[0] = folder.read(holder.name), now[0] + 1000
        eventually(lambda seen=seen: folder.read(holder.name) != seen)

    holder._released.set()  # as if its machine had frozen
    holder._renewer.join()
    assert not waiter.try_to_hold()
    now[0] += 1000
    assert waiter.try_to_hold()
    with refused(OSError, "Another process has taken over"):
        holder.check_held()
    waiter.release()


@pytest.mark.slow
def test_a_call_goes_on_at_once_after_sigkill(source, expected, tmp_path, ran, monkeypatch):
    out = tmp_path / "killed/out"
    run_until_killed(7, f"{USE_TINY_LIMITS}prepare.prepare(*sys.argv[1:], shuffle=True)", source, out)
    assert_no_reader_takes(out)
    finished = {name.removesuffix(".json") for name in receipts(out)}
    monkeypatch.setattr(claims, "_EXPIRY_SECONDS", float("inf"))
    ran.clear()
    assert table_of(gl.prepare(source, out, shuffle=True)) == expected
    assert len(finished) >= 7
    assert finished.isdisjoint(ran)


EVERY_RANK = """
import sys, torch.distributed as dist, gpuload as gl
dist.init_process_group("gloo")
dist.barrier()
data = gl.prepare(*sys.argv[1:], shuffle=True)
gathered = [None] * dist.get_world_size()
dist.all_gather_object(gathered, [number for batch in gl.Loader(data, 50) for number in batch["id"].tolist()])
assert sorted(sum(gathered, [])) == list(range(1500))
dist.destroy_process_group()
"""


@pytest.mark.slow
def test_every_rank_of_a_job_may_make_the_call(source, expected, tmp_path):
    (script := tmp_path / "job.py").write_text(EVERY_RANK)
    torchrun(2, script, source, tmp_path / "out")
    assert table_of(gl.Dataset(tmp_path / "out")) == expected


@pytest.mark.slow
def test_a_cluster_writes_the_same_rows_even_if_it_loses_a_worker(source, expected, tmp_path):
    def note_worker(table):
        (tmp_path / f"pid {os.getpid()}").touch()
        return table

    with LocalProcesses(2) as cluster, ThreadPoolExecutor(1) as pool:
        call = pool.submit(
            gl.prepare, source, tmp_path / "out", shuffle=True, transform=note_worker, client=cluster.client
        )
        eventually(lambda: (tmp_path / f"pid {cluster.workers[0].pid}").exists(), 100)
        cluster.workers[0].kill()
        assert table_of(call.result()) == expected

        assert (
            main(["prepare", str(source), str(tmp_path / "by command"), "--shuffle", "--scheduler", cluster.address])
            == 0
        )
        assert table_of(gl.Dataset(tmp_path / "by command")) == expected
        with refused(OSError, "Every worker must reach the same folder"):
            gl.prepare(source, "memory://only-in-this-process", client=cluster.client)
        eventually(lambda: not cluster.tasks())


def test_work_whose_marker_was_deleted_is_not_taken_for_that_of_another_call(source, expected, tmp_path, ran):
    out, ran.before = tmp_path / "out", stop_at("write")
    with pytest.raises(KeyboardInterrupt):
        gl.prepare(source, out, shuffle=True, seed=1)
    (out / "UNFINISHED-gpuload-prepare.parquet").unlink()
    ran.before = None
    assert receipts(out)
    assert table_of(gl.prepare(source, out, shuffle=True)) == expected
