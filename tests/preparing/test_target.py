"""What prepare accepts as a target and as the same call, and what it leaves alone."""

import json
import os
import random
import shutil

import fsspec
import pyarrow as pa
import pyarrow.fs
import pyarrow.parquet as pq
import pytest

import gpuload as gl
from gpuload.cli.main import main
from tests.preparing.support import contents, table_of
from tests.support import ROOT, refused, write, write_at, write_shards


def add(amount):
    return lambda table: {"id": table["id"].to_numpy() + amount}


def test_the_same_call_returns_at_once_and_writes_nothing(tmp_path, data, ran):
    first = gl.prepare(data, tmp_path / "out", shuffle=True, transform=add(1))
    assert sorted(os.listdir(tmp_path / "out")) == ["_gpuload_prepared.json", "part-00000-of-00001.parquet"]
    ran.clear()
    changed_at = os.stat(tmp_path / "out").st_mtime_ns
    moved = shutil.copytree(data, tmp_path / "moved")
    assert gl.prepare(moved, tmp_path / "out", shuffle=True, transform=add(1), workers=3).files == first.files
    assert (ran, os.stat(tmp_path / "out").st_mtime_ns) == ([], changed_at)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seed": 1}, "it had seed=0, and this one has seed=1"),
        ({"shuffle": False, "sort_by": "id"}, "it had shuffle=True"),
        ({"transform": None}, "and this one's are none"),
        ({"transform": add(2)}, "or a value that it uses, has changed"),
        ({"transform": gl.Transform(add(1), schema={"id": pa.int32()})}, "the types of its results"),
        ({"transform": gl.Transform(add(1), version=2)}, "another version"),
        ({"filters": [("id", "<", 50)]}, "its source had 103 rows in 2 files, and this one has 50 in 2"),
    ],
)
def test_a_different_call_is_refused(tmp_path, data, change, message):
    options = {"shuffle": True, "transform": add(1)}
    gl.prepare(data, tmp_path / "out", **options)
    before, options = contents(tmp_path / "out"), options | change
    with refused(ValueError, f"holds the output of a different call: .*{message}"):
        gl.prepare(gl.Dataset(data, filters=options.pop("filters", None)), tmp_path / "out", **options)
    assert contents(tmp_path / "out") == before


def test_a_source_with_other_values_is_a_different_call(tmp_path):
    gl.prepare(write(tmp_path / "in", {"x": [1, 2, 3]}), tmp_path / "out")
    with refused(ValueError, "as many rows, but other files, values or filters"):
        gl.prepare(write(tmp_path / "in", {"x": [1, 3, 2]}), tmp_path / "out")


def test_a_transform_that_reads_a_changed_file_is_a_different_call(tmp_path, data):
    def tokenise(table):
        return {"token": [(tmp_path / "vocabulary").read_text()] * len(table)}

    (tmp_path / "vocabulary").write_text("old")
    gl.prepare(data, tmp_path / "out", transform=tokenise)
    (tmp_path / "vocabulary").write_text("new")
    with refused(ValueError, "other results for the first rows"):
        gl.prepare(data, tmp_path / "out", transform=tokenise)


def test_a_transform_that_counts_loads_lazily_or_is_random_is_still_the_same(tmp_path, data):
    state = {"late rows": 0}

    def transform(table):
        state.setdefault("model", object())
        state["late rows"] += table["id"][0].as_py() > 90
        return {"noise": [random.random() for _ in range(len(table))]}

    first = table_of(gl.prepare(data, tmp_path / "out", transform=transform))
    assert table_of(gl.prepare(data, tmp_path / "out", transform=transform)) == first


@pytest.mark.parametrize("name", ["notes.txt", ".hidden", "part-00000-of-00001.parquet", "folder/a.parquet"])
def test_a_folder_with_other_files_is_refused_and_untouched(tmp_path, data, name):
    write_at(tmp_path / "out" / name, {"x": [1]})
    before = contents(tmp_path / "out")
    with refused(ValueError, "is not empty"):
        gl.prepare(data, tmp_path / "out")
    assert contents(tmp_path / "out") == before
    assert len(os.listdir(tmp_path / "out")) == 1


def test_files_that_appear_during_the_work_are_neither_deleted_nor_replaced(tmp_path, data, ran):
    mine = [tmp_path / "out/_gpuload_work/mine.json", tmp_path / "out/part-00000-of-00001.parquet"]
    ran.before = lambda _: [path.write_text("mine") for path in mine]
    with refused(ValueError, "also 'part-00000-of-00001.parquet', which prepare did not write"):
        gl.prepare(data, tmp_path / "out")
    ran.before = None
    assert mine[1].read_text() == "mine"
    mine[1].unlink()
    assert len(gl.prepare(data, tmp_path / "out")) == 103
    assert mine[0].read_text() == "mine"


def test_an_output_that_has_lost_or_gained_a_file_is_refused(tmp_path, tiny_limits):
    source = write_shards(tmp_path / "in", [1000, 1000])
    last = gl.prepare(source, tmp_path / "out").files[-1]
    extra = write_at(tmp_path / "out/extra.parquet", {"id": [1]})
    with refused(ValueError, "extra.parquet' was added"):
        gl.prepare(source, tmp_path / "out")
    extra.unlink()
    os.remove(last)
    with refused(ValueError, "has lost or changed 'part-0"):
        gl.prepare(source, tmp_path / "out")


@pytest.mark.parametrize(
    ("source", "target"),
    [
        ("in", "in"),
        ("in", "in/a/out"),
        ("in", "link/out"),
        ("link", "in/out"),
        ("in/**/*.parquet", "in/out"),
        ("i*", "in2"),
    ],
)
def test_a_target_inside_the_source_is_refused(tmp_path, source, target):
    (tmp_path / "link").symlink_to(write_shards(tmp_path / "in", [5]))
    with refused(ValueError, "lies inside the source"):
        gl.prepare(tmp_path / source, tmp_path / target)
    assert os.listdir(tmp_path / "in") == ["part-0.parquet"]


@pytest.mark.parametrize(
    ("source", "target"), [("in", "in2"), ("in/*.parquet", "in/out"), ("in/part-0.parquet", "in/out"), ("in", "o [1]*")]
)
def test_a_target_beside_the_source_is_accepted(tmp_path, source, target):
    write_shards(tmp_path / "in", [5])
    for _ in range(2):
        assert len(gl.prepare(tmp_path / source, tmp_path / target)) == 5


@pytest.mark.parametrize(
    ("options", "builtin", "message"),
    [
        ({"shuffle": True, "sort_by": "id"}, ValueError, "Pass only one"),
        ({"shuffle": "local"}, ValueError, "shuffle must be True or False"),
        ({"seed": -1}, ValueError, "seed must be a whole number"),
        ({"sort_by": []}, TypeError, "sort_by must be a column's name"),
        ({"sort_by": "idd"}, KeyError, "Did you mean 'id'"),
        ({"sort_by": [("id", "descending")]}, KeyError, "has no field 'descending'"),
        ({"sort_by": "tokens"}, TypeError, "has no order"),
        ({"workers": 0}, ValueError, "workers must be"),
        ({"client": "tcp://127.0.0.1:9"}, TypeError, "client must be"),
        ({"transform": "tokenise"}, TypeError, "transform must be a function"),
        ({"path": "in/data.parquet"}, ValueError, "is a file"),
        ({"path": "hf://datasets/a/b"}, ValueError, "cannot write to 'hf://'"),
        ({"path": None}, TypeError, "prepare's path is a path or a URL"),
    ],
    ids=str,
)
def test_a_bad_option_is_refused_before_anything_is_written(tmp_path, monkeypatch, options, builtin, message):
    monkeypatch.chdir(tmp_path)
    with refused(builtin, message):
        gl.prepare(write(tmp_path / "in", {"tokens": [[1]]}), **{"path": "out"} | options)
    assert os.listdir(tmp_path) == ["in"]


def test_samples_are_no_source(tmp_path, data):
    with refused(TypeError, "prepare takes a Dataset or a path"):
        gl.prepare(gl.Windows(data, 2), tmp_path / "out")


@pytest.mark.parametrize("kind", ["fsspec", "pyarrow"])
def test_the_target_may_be_on_another_file_system(tmp_path, data, tiny_limits, kind):
    if kind == "fsspec":
        options = {"path": f"memory://{tmp_path.name}/out"}
    else:
        options = {"path": "deep/out", "filesystem": pa.fs.SubTreeFileSystem(str(tmp_path), pa.fs.LocalFileSystem())}
    for _ in range(2):
        (batch,) = gl.Loader(gl.prepare(gl.Dataset(data), shuffle=True, **options), 200)
        assert batch["id"].tolist() == table_of(gl.prepare(data, tmp_path / "local", shuffle=True))["id"].to_pylist()


def test_the_frozen_output_is_still_that_of_its_call(tmp_path, ran):
    frozen = shutil.copytree(ROOT / "tests/frozen/prepared-v1", tmp_path / "frozen")
    source = ROOT / "tests/frozen/series"
    stored = table_of(gl.prepare(source, frozen, shuffle=True, seed=7))
    assert not ran
    assert table_of(gl.prepare(source, tmp_path / "anew", shuffle=True, seed=7)) == stored


def test_the_frozen_unfinished_output_is_refused_and_then_completed(tmp_path):
    frozen = shutil.copytree(ROOT / "tests/frozen/prepared-unfinished-v1", tmp_path / "frozen")
    with refused(ValueError, "unfinished output of prepare"):
        gl.Dataset(frozen)
    prepared = gl.prepare(ROOT / "tests/frozen/series", frozen, shuffle=True, seed=7)
    assert table_of(prepared) == pq.read_table(ROOT / "tests/frozen/prepared-v1")


@pytest.mark.parametrize(
    ("text", "message"),
    [("{", "is damaged"), ("[]", "is damaged"), ('{"format": "gpuload-prepared", "version": 2}', "later release")],
)
def test_a_manifest_that_cannot_be_read_is_refused(tmp_path, data, text, message):
    (tmp_path / "_gpuload_prepared.json").write_text(text)
    with refused(ValueError, message):
        gl.prepare(data, tmp_path)


def test_progress_is_shown_on_request(tmp_path, data, capsys):
    gl.prepare(data, tmp_path / "out", progress=True)
    shown = capsys.readouterr().err
    assert "prepare, read: 100%" in shown
    assert "prepare, write: 100%" in shown


def test_the_command_takes_the_sources_options_and_a_transform(tmp_path, data, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "my_steps.py").write_text("def odd(t): return {'odd': t['id'].to_numpy() % 2, 'id': t['id']}")
    options = ["--filter", "id < 5", "--transform", "my_steps:odd", "--sort-by", "odd", "id", "--workers", "1"]
    assert main(["prepare", str(data), "out", *options, "--json"]) == 0
    assert json.loads(capsys.readouterr().out).items() >= {"path": str(tmp_path / "out"), "rows": 5}.items()
    assert pq.read_table("out")["id"].to_pylist() == [0, 2, 4, 1, 3]
    assert main(["prepare", str(data), "out", "--shuffle"]) == 1
    assert "a different call" in capsys.readouterr().err
    assert main(["prepare", str(data), "shuffled", "--shuffle", "--seed", "3"]) == 0
    assert table_of(gl.Dataset("shuffled")) == table_of(gl.prepare(data, "by hand", shuffle=True, seed=3))


@pytest.mark.parametrize("in_store", [False, True])
def test_a_source_that_is_edited_in_its_middle_is_a_different_call(tmp_path, in_store):
    values, memory = list(range(30_000)), fsspec.filesystem("memory")

    def prepare():
        path = tmp_path / "in.parquet"
        pq.write_table(pa.table({"x": values}), path, 10_000, compression="none", use_dictionary=False)
        if in_store:
            memory.put_file(str(path), path := f"memory://{path}")
        return gl.prepare(path, tmp_path / "out")

    first = prepare()
    if not in_store:
        assert prepare().files == first.files
    values[5000] += 1
    with refused(ValueError, "a file of its source has been changed"):
        prepare()
