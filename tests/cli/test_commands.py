"""inspect, bench, index and cache."""

import fcntl
import json
import os
import pty
import struct
import subprocess
import sys
import termios

import numpy as np
import pytest

import gpuload as gl
from gpuload.cli.main import main
from tests.support import ids, python, write, write_at, write_shards


@pytest.fixture
def cli(capsys):
    def call(*args, status=0):
        assert main(list(map(str, args))) == status
        out, err = capsys.readouterr()
        assert not (out if status else err)
        return err if status else json.loads(out) if "--json" in args else out

    return call


@pytest.fixture
def by_label(tmp_path):
    rng = np.random.default_rng(0)
    columns = {
        "label": np.arange(4000) // 1000,
        "x": rng.random(4000),
        "n": [None, 1] * 2000,
        "tags": [["a"], []] * 2000,
    }
    return write(tmp_path, columns | {"tokens": [[1, 2, 3]] * 4000, "s": [{"t": "a"}] * 4000}, 100)


def test_inspect_says_what_a_loader_will_do(cli, by_label):
    report = cli("inspect", by_label, "--shuffle-window", "40kB", "--json")
    window = gl.Loader(by_label, 1, fill=0, shuffle_window="40kB").state_dict()["window"]
    assert (report["rows"], report["row_groups"]["count"], report["window"]["rows"]) == (4000, 40, window)
    assert {own["name"]: own["becomes"] for own in report["columns"]} == {
        "label": "int64 [B]",
        "x": "float64 [B]",
        "n": "int64 [B]",
        "tags": "list of Python values",
        "tokens": "RaggedBatch of int64, 3 a row",
        "s.t": "list of str",
        "id": "int64 [B]",
    }
    assert {own["kind"]: own["columns"] for own in report["warnings"]} == {"nulls": ["n"], "sorted": ["label"]}
    options = {"fill": 0, "shuffle": True, "shuffle_window": "40kB"}
    assert next(iter(gl.Loader(by_label, 1, memory_limit=report["least_memory_bytes"] + 1, **options)))
    with pytest.raises(MemoryError):
        next(iter(gl.Loader(by_label, 1, memory_limit=report["least_memory_bytes"] - 9, **options)))


def test_the_fix_that_inspect_gives_for_sorted_data_silences_its_warning(cli, by_label):
    assert "shuffle_window=4000" in cli("inspect", by_label, "--shuffle-window", 400, "--columns", "label", "x")
    assert "Warning" not in cli("inspect", by_label, "--shuffle-window", 4000, "--columns", "label", "x")
    assert "Warning" not in cli("inspect", by_label, "--shuffle-window", 400, "--columns", "x", "id")
    assert "exceeds the window" in cli("inspect", by_label, "--shuffle-window", 50, "--columns", "x")


def test_names_stay_text(cli, tmp_path):
    write_at(tmp_path / "a.parquet", {"\x1b[2J{0}\n%s": [None, 1]})
    assert r"\x1b[2J{0}\n%s" in (shown := cli("inspect", tmp_path))
    assert "\x1b" not in shown + cli("inspect", tmp_path, "--columns", "nope", status=1)


@pytest.mark.parametrize(
    ("tests", "rows"),
    [
        (["id>=7"], 3),
        (["id = 03"], 1),
        (["id in 1,2, 3", "id != 2"], 2),
        (["id not in [1, 2]"], 8),
        (["my tag == '5'"], 5),
        (["my tag in a b,c"], 4),
        (["my tag == null"], 1),
        (["day >= 2024-01-02"], 10),
        (["id > 99"], 0),
    ],
)
def test_filters_as_typed(cli, tmp_path, tests, rows):
    write_at(tmp_path / "day=2024-01-02/a.parquet", {"id": range(10), "my tag": ["5"] * 5 + ["a b"] * 4 + [None]})
    assert cli("inspect", tmp_path, "--json", *(f"--filter={test}" for test in tests))["rows"] == rows


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["inspect", "--filter", "id"], "takes a column, an operator and a value"),
        (["inspect", "--filter", "id > 1 and id < 5"], "takes one test"),
        (["inspect", "--filter", "id not in 1 and id < 5"], "takes one test"),
        (["inspect", "--filter", "id > one"], "'id' is int64"),
        (["inspect", "--storage-option", "hunter2"], "takes KEY=VALUE"),
        (["inspect", "--partition-type", "zip"], "takes KEY=TYPE"),
        (["inspect", "--shuffle-window", "big"], "--shuffle-window must be"),
        (["bench", "--batch-size", "0"], "batch_size must be"),
        (["bench", "--seconds", "0"], "--seconds must be above 0"),
        (["bench", "--columns", "idd"], "Did you mean 'id'"),
        (["bench", "--transform", "my_file.py"], "--transform takes MODULE:NAME"),
        (["bench", "--transform", "no_such_module:f"], "cannot import 'no_such_module:f': No module"),
        (["bench", "--transform", "math:nope"], "has no attribute 'nope'"),
        (["bench", "--transform", "math:pi"], "must name a function or a Transform"),
        (["bench", "--windows"], "need a --length"),
        (["bench", "--windows", "--packed", "id"], "Pass only one"),
        (["bench", "--by", "id"], "Pass --windows too"),
        (["bench", "--mix", "1", "2"], "a weight for each"),
    ],
)
def test_a_mistake_is_one_line(cli, data, args, message):
    said = cli(args[0], data, *args[1:], status=1)
    assert (said.count("\n"), message in said, "hunter2" in said) == (1, True, False)


@pytest.mark.parametrize("more", [[], ["--stack", "--no-shuffle"]])
def test_bench_runs_one_epoch_and_names_a_stage(cli, by_label, more):
    report = cli("bench", by_label, "--batch-size", 300, "--json", *more)
    assert report["rows"] == report["stats"]["samples"] == 4000
    assert report["rows_per_second"] == 4000 / report["seconds"]
    assert report["slowest_stage"] in report["stats"]["busy"]
    assert "7.5% of an epoch" in cli("bench", by_label, "--batch-size", 300, "--seconds", 1e-9, *more)


def test_bench_times_a_transform_and_every_kind_of_sample(cli, by_label, tmp_path, monkeypatch):
    (tmp_path / "my_bench_file.py").write_text("def pairs(table):\n    return {'pair': [[1, 2]] * len(table)}\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    other = write_at(tmp_path / "other.parquet", {"tokens": [[1] * 10] * 10})
    mapped = ["--transform", "my_bench_file:pairs"]
    for args, count, unit in [
        ([*mapped, "--stack"], 4000, "rows"),
        ([*mapped, "--packed", "pair", "--length", 8], 1000, "sequences"),
        (
            ["--windows", "--length", 10, "--stride", 5, "--by", "label", "--time", "id", "--columns", "x"],
            796,
            "windows",
        ),
        ([other, "--mix", 3, 1, "--packed", "tokens", "--length", 10], 1210, "sequences"),
    ]:
        report = cli("bench", by_label, *args, "--json")
        assert (report["rows"], report["stats"]["samples"], report["unit"]) == (count, count, unit)
        assert ("transform" in report["stats"]["busy"]) == (args[:2] == mapped)
    assert "sequences/s" in cli("bench", by_label, "--packed", "tokens", "--length", 10)


def test_index_writes_what_a_dataset_then_uses(cli, tmp_path):
    folder = write_shards(tmp_path / "data", [5, 5])
    report = cli("index", folder, "--filter", "id > 2", "--json")
    assert report == {"index": str(folder / "_gpuload.index"), "existed": False, "rows": 7, "files": 1}
    (folder / "part-0.parquet").rename(tmp_path / "gone")
    assert len(gl.Dataset(folder, filters=[("id", ">", 2)], index=report["index"])) == 7
    assert "Kept the file list" in cli("index", folder, "--filter", "id > 2")
    assert "pass --output" in cli("index", tmp_path / "gone", status=1)
    assert "10 rows in 1 file." in cli("index", tmp_path / "gone", "-o", tmp_path / "other")


def test_index_counts_with_a_key_s_given_type(cli, tmp_path):
    path = write_at(tmp_path / "zip=007/a.parquet", {"id": [1, 2]})
    index = cli("index", tmp_path, "--partition-type", "zip=string", "--filter", "zip == '007'", "--json")["index"]
    path.unlink()
    assert (
        len(gl.Dataset(tmp_path, filters=[("zip", "==", "007")], partition_types={"zip": "string"}, index=index)) == 2
    )


def test_cache_shows_and_clears_only_its_own_files(cli, tmp_path):
    ids(gl.Loader(write_shards(tmp_path, [5, 5, 5]), 5, cache=tmp_path))
    entry = next(tmp_path.rglob("*.blocks"))
    entry.with_name("notes.txt").touch()
    report = cli("cache", tmp_path, "--json")
    assert (report["entries"], report["bytes"]) == (3, sum(path.stat().st_size for path in tmp_path.rglob("*.blocks")))
    assert "deleted         3 shards" in cli("cache", tmp_path, "--clear")
    assert sorted(path.name for path in tmp_path.rglob("*") if path.is_file()) == ["notes.txt", "part-0.parquet"]
    assert "There is no folder" in cli("cache", tmp_path / "nope", status=1)


def test_a_terminal_gets_a_progress_bar_and_the_json_stays_clean(data):
    script = """
        import sys, time, gpuload.dataset.catalog as catalog, gpuload.cli.main as cli
        catalog.summarise_file = lambda file, real=catalog.summarise_file: time.sleep(0.5) or real(file)
        cli.main(["inspect", sys.argv[1], "--json"])
    """
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
    done = subprocess.run(python(script, data), stdout=subprocess.PIPE, stderr=theirs, check=True)
    os.close(theirs)
    with open(ours, "rb", buffering=0) as terminal:
        assert b"footers:" in terminal.read(9999)
    assert json.loads(done.stdout)["rows"] == 103
