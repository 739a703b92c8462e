"""prepare's transform, which may drop and add rows, and the maps of its source."""

import importlib
import os
import subprocess
import threading

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest

import gpuload as gl
from gpuload.preparing import segments, workers
from tests.preparing.support import KILL_AFTER_TASKS, receipts, row_groups, start, table_of
from tests.support import HUNG, alive, eventually, refused, write, write_shards


def repeat_by_id(table):
    """Row n comes n % 4 times."""
    ids = table["id"].to_numpy()
    return {"id": np.repeat(ids, ids % 4), "copy": [copy for count in ids % 4 for copy in range(count)]}


@pytest.mark.parametrize("options", [{}, {"shuffle": True}, {"sort_by": "copy"}], ids=str)
def test_a_transform_may_drop_rows_and_add_them(tmp_path, tiny_limits, options):
    source = gl.Dataset(write_shards(tmp_path / "in", [1500, 3, 97]), filters=[("id", "!=", 7)])
    table = table_of(gl.prepare(source, tmp_path / "out", transform=repeat_by_id, **options))
    rows = list(zip(*table.to_pydict().values(), strict=True))
    expected = [(number, copy) for number in range(1600) for copy in range(number % 4) if number != 7]
    if "shuffle" in options:
        assert sorted(rows) == expected
        assert abs(np.corrcoef(table["id"], range(len(table)))[0, 1]) < 0.1
        assert np.count_nonzero(np.diff(table["id"]) == 0) < 10  # the copies of a row part too
    else:
        assert rows == (sorted(expected, key=lambda row: row[1]) if options else expected)


def test_rows_that_a_transform_makes_huge_are_not_held_at_once(tmp_path, tiny_limits, monkeypatch):
    held, real = [], segments.write_segment
    monkeypatch.setattr(segments, "write_segment", lambda *args: held.append(len(args[2])) or real(*args))
    source = write_shards(tmp_path / "in", [20] * 4)  # one task reads several of these row groups
    prepared = gl.prepare(source, tmp_path / "out", transform=lambda table: {"page": [bytes(1000)] * len(table)})
    assert held == [20] * 4
    assert max(map(len, row_groups(prepared))) <= 3
    assert len(prepared) == 80


def test_the_first_rows_may_all_be_dropped(tmp_path):
    def keep_the_last(table):
        return {"name": [f"row {number}" for number in table["id"].to_pylist() if number >= 998]}

    prepared = gl.prepare(write_shards(tmp_path / "in", [1000]), tmp_path / "out", transform=keep_the_last)
    assert table_of(prepared).to_pydict() == {"name": ["row 998", "row 999"]}


def test_all_rows_may_be_dropped(tmp_path, data):
    assert len(gl.prepare(data, tmp_path / "out", transform=lambda table: table[:0], shuffle=True)) == 0


def test_the_maps_of_the_source_come_first(tmp_path, data):
    mapped = gl.Dataset(data).map(lambda table: {"minus": pc.negate(table["id"])}, passthrough=True)
    mapped = mapped.filter([("minus", ">", -5)])
    prepared = gl.prepare(mapped, tmp_path / "out", transform=lambda t: t.filter(pc.field("id") != 2), sort_by="minus")
    assert table_of(prepared).to_pydict() == {"id": [4, 3, 1, 0], "minus": [-4, -3, -1, 0]}
    assert table_of(gl.prepare(mapped, tmp_path / "maps alone"))["minus"].to_pylist() == [0, -1, -2, -3, -4]


def test_a_transform_keeps_the_sources_metadata(tmp_path):
    schema = pa.schema([pa.field("x", pa.int64(), metadata={"unit": "m"})], {"origin": "a test"})
    source = write(tmp_path / "in", pa.table({"x": [1]}, schema))
    prepared = gl.prepare(source, tmp_path / "out", transform=lambda table: {"x": table["x"]})
    assert prepared.schema.equals(schema, check_metadata=True)


def test_a_transform_that_fails_at_once_leaves_no_folder(tmp_path, data):
    with pytest.raises(KeyError, match="text"):
        gl.prepare(data, tmp_path / "out", transform=lambda table: table["text"])
    with refused(ValueError, "'union'.* Parquet cannot store"):
        gl.prepare(
            data,
            tmp_path / "out",
            transform=lambda table: {"union": pa.UnionArray.from_sparse(pa.array([0], "int8"), [pa.array([1])])},
        )
    assert not (tmp_path / "out").exists()


def test_a_later_error_names_its_rows(tmp_path, data):
    with pytest.raises(ZeroDivisionError, match=r"Raised by transform, on row group 3 of .*part-1\.parquet"):
        gl.prepare(data, tmp_path / "out", transform=lambda t: {"x": [1 / (100 - i) for i in t["id"].to_pylist()]})


def test_a_type_that_changes_is_refused(tmp_path, data):
    with refused(ValueError, "Name its type"):
        gl.prepare(
            data, tmp_path / "out", transform=lambda t: {"x": [i if i < 99 else 0.5 for i in t["id"].to_pylist()]}
        )


def test_a_slow_transform_that_cannot_be_pickled_runs_on_threads(tmp_path, data, monkeypatch):
    monkeypatch.setattr(workers, "_is_worth_processes", lambda job, count: count > 1)
    lock = threading.Lock()
    with pytest.warns(gl.LoaderWarning, match="cannot be pickled.*runs on threads"):
        assert len(gl.prepare(data, tmp_path / "out", transform=lambda table: lock and table, workers=2)) == 103


SLOW_SCRIPT = """
import os, sys, time
import gpuload as gl
from gpuload.preparing import workers

print("The script runs.", flush=True)
workers._WORTH_PROCESSES_SECONDS = 1
source, target, pids = sys.argv[1:]

def slow(table):
    time.sleep(0.001 * len(table))
    open(f"{pids}/{os.getpid()}", "w").close()
    return table

gl.prepare(source, target, transform=slow, shuffle=True, workers=2)
"""


@pytest.mark.slow
def test_a_slow_transform_runs_in_processes_that_need_no_main_guard_and_die_with_the_script(tmp_path):
    (pids := tmp_path / "pids").mkdir()
    (script := tmp_path / "script.py").write_text(KILL_AFTER_TASKS + SLOW_SCRIPT)
    arguments = write_shards(tmp_path / "in", [1200]), tmp_path / "out", pids

    def run_script(tasks_before_kill):
        process = start(script, tasks_before_kill, *arguments, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
        assert process.communicate(timeout=HUNG)[0] == "The script runs.\n"
        return process

    killed = run_script(5)
    children = {int(name) for name in os.listdir(pids)} - {killed.pid}
    assert killed.returncode == -9
    assert children
    eventually(lambda: not alive(children))
    assert len(receipts(tmp_path / "out")) >= 5
    assert run_script(0).returncode == 0
    on_threads = gl.prepare(arguments[0], tmp_path / "plain", shuffle=True)
    assert table_of(gl.Dataset(tmp_path / "out")) == table_of(on_threads)


@pytest.mark.slow
def test_a_value_that_worker_processes_would_not_see_keeps_the_work_on_threads(tmp_path, data, monkeypatch):
    (tmp_path / "my_cap.py").write_text("MOST = 999\ndef cap(t): return {'x': t['id'].to_numpy().clip(0, MOST)}")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(workers, "_is_worth_processes", lambda job, count: count > 1)
    module = importlib.import_module("my_cap")
    module.MOST = 90  # the first rows do not show this
    with pytest.warns(gl.LoaderWarning, match="uses 'MOST', which differs"):
        prepared = gl.prepare(data, tmp_path / "out", transform=module.cap, workers=2)
    assert table_of(prepared)["x"].to_pylist() == [min(number, 90) for number in range(103)]


@pytest.mark.slow
def test_a_library_that_differs_in_worker_processes_is_an_error(tmp_path, data, monkeypatch):
    code = "import math\ndef scale(t): return {'x': t['id'].to_numpy() * getattr(math, 'scale', 1.0)}"
    (tmp_path / "my_scaling.py").write_text(code)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(workers, "_is_worth_processes", lambda job, count: count > 1)
    module = importlib.import_module("my_scaling")
    monkeypatch.setattr(module.math, "scale", 1.1, raising=False)
    with refused(ValueError, "other results in a worker process"):
        gl.prepare(data, tmp_path / "out", transform=module.scale, workers=2)
    prepared = gl.prepare(data, tmp_path / "out", transform=module.scale, workers=1)
    assert table_of(prepared)["x"].to_pylist() == [1.1 * number for number in range(103)]


@pytest.mark.slow
def test_a_worker_process_that_dies_is_reported(tmp_path, data, monkeypatch):
    monkeypatch.setattr(workers, "_is_worth_processes", lambda job, count: count > 1)
    parent = os.getpid()
    with refused(ConnectionError, "A worker process died.*fewer workers="):
        gl.prepare(data, tmp_path / "out", transform=lambda t: t if os.getpid() == parent else os._exit(1), workers=2)


def test_a_function_that_drops_the_rows_it_has_seen_is_refused(tmp_path, data):
    seen = set()

    def drop_duplicates(table):
        new = sorted(set(table["id"].to_pylist()) - seen)
        seen.update(new)
        return {"id": new}

    with refused(ValueError, "must not remember earlier calls"):
        gl.prepare(data, tmp_path / "out", transform=drop_duplicates)
    assert not (tmp_path / "out").exists()
