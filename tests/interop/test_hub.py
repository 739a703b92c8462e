"""hf:// through the real client, against a mock of the Hub's few routes."""

import gzip
import io
import json
import pickle
import traceback

import flask
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import gpuload as gl
from benchmarks.local_cluster import LocalProcesses
from tests.interop.conftest import serve
from tests.interop.hub import API, Repository, blob_id
from tests.support import flat, ids, refused

URL = "hf://datasets/org/data"
ROWS = list(range(600))


def parquet(number, step=1):
    columns = {"id": (np.arange(100) + 100 * number)[::step], "wide": [bytes([n]) * 999 for n in range(100)]}
    pq.write_table(pa.table(columns), file := io.BytesIO(), 25, compression=None)
    return file.getvalue()


FILES = {f"train/day={number // 2}/{number} é.parquet": parquet(number) for number in range(6)}
FIRST, *_, LAST = FILES


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """The server, with its `repository` and the `options` that reach it."""
    monkeypatch.setenv("HF_HOME", str(tmp_path / ".hf"))
    repository = Repository()
    repository.push(FILES | {"README.md": str(tmp_path).encode()})  # a commit that no other test has listed
    for server in serve(repository.app):
        server.repository, server.options = repository, {"endpoint": server.url, "token": False}
        yield server


def dataset(hub, source="/train", **options):
    return gl.Dataset(URL + source, storage_options=hub.options, **options)


def rows(data, **options):
    return flat(ids(gl.Loader(data, 99, columns=["id"], **options)))


def api_calls(hub):
    """Those since it was last asked."""
    calls = [path.removeprefix(API) for _, path in hub.requests if path.startswith("/api/")]
    hub.requests.clear()
    return calls


@pytest.mark.parametrize("source", ["", "/train", "/train/*/*.parquet", "@main/train/"])
def test_a_repository_is_listed_once_and_only_the_wanted_bytes_are_fetched(hub, source):
    data, sizes = dataset(hub, source), []
    assert len(api_calls(hub)) <= 4

    def note(environ):
        if environ["PATH_INFO"].startswith("/cdn/"):
            first, last = map(int, environ["HTTP_RANGE"].removeprefix("bytes=").split("-"))
            sizes.append(last - first)

    hub.fault = note
    assert sorted(rows(data, shuffle=True)) == ROWS
    assert (len(sizes), max(sizes) < 1000) == (24, True)
    assert rows(pickle.loads(pickle.dumps(data))) == ROWS
    assert api_calls(hub) == []


def test_a_given_file_system_and_a_list_of_files_share_one_commit(hub):
    from huggingface_hub import HfFileSystem

    data = gl.Dataset([f"datasets/org/data/{name}" for name in FILES], filesystem=HfFileSystem(**hub.options))
    assert len([call for call in api_calls(hub) if "/tree/" in call]) == 3  # one for each folder
    hub.repository.push({LAST: None})
    assert (rows(data), api_calls(hub)) == (ROWS, [])


def test_a_push_changes_nothing_until_the_source_is_opened_again(hub):
    data = dataset(hub)
    hub.repository.push({FIRST: None, LAST: parquet(5, step=-1), "train/day=3/6.parquet": parquet(6)})
    assert rows(data) == ROWS
    assert rows(dataset(hub)) == [*range(100, 500), *range(599, 499, -1), *range(600, 700)]


def test_a_dask_worker_reads_the_same_commit_and_lists_it_once(hub, tmp_path):
    dataset(hub, index=tmp_path / "index")
    data, sha = dataset(hub, index=tmp_path / "index"), hub.repository.revisions["main"][0]
    hub.repository.push({LAST: parquet(5, step=-1)})
    api_calls(hub)
    with LocalProcesses(1) as cluster:
        assert rows(data, client=cluster.client, shuffle_window=25) == ROWS
    assert api_calls(hub) == [f"/tree/{sha}/train"]


@pytest.mark.parametrize("revision", ["refs/convert/parquet", "feature%2Fx", "the commit"])
def test_a_revision_is_read_and_keeps_its_spelling(hub, revision):
    sha = hub.repository.push({"a/0.parquet": parquet(7)}, branch=revision.replace("%2F", "/"))
    source = f"@{revision.replace('the commit', sha)}/a"
    data = dataset(hub, source)
    assert (data.files, rows(data)) == ([f"{URL}{source}/0.parquet"], list(range(700, 800)))


def test_an_index_and_a_cache_name_no_commit_and_outlive_a_push_of_other_files(hub, tmp_path):
    index, cache = tmp_path / "index", tmp_path / "cache"
    assert rows(dataset(hub, index=index), cache=cache) == ROWS
    # This is what release 0.1.0 wrote.
    assert [file[1:4] for file in json.loads(gzip.decompress(index.read_bytes()))["files"]] == [
        [f"{URL}/{name}", len(contents), blob_id(contents)] for name, contents in FILES.items()
    ]
    hub.repository.push({"train/day=3/6.parquet": parquet(6)})
    data, downloads = dataset(hub, index=index), []
    hub.fault = lambda environ: downloads.append(environ["PATH_INFO"]) if "/cdn/" in environ["PATH_INFO"] else None
    assert rows(data, cache=cache) == ROWS
    assert len(downloads) <= len(FILES)  # footers at most
    for contents, message in (parquet(5, step=-1), "changed after it was listed"), (None, "No such file"):
        hub.repository.push({LAST: contents})
        with refused(OSError, f"5 é.parquet'.*{message}"):
            rows(dataset(hub, index=index))


def test_an_index_may_lie_in_the_repository_itself(hub):
    hub.options["token"] = "hf_dummy"
    assert len(dataset(hub, index=f"{URL}/_index")) == 600
    saved = json.loads(gzip.decompress(hub.repository.revisions["main"][1]["_index"]))
    assert (len(saved["files"]), len(saved["choices"])) == (6, 1)
    hub.repository.push({"train/day=3/6.parquet": parquet(6)})
    assert rows(dataset(hub, index=f"{URL}/_index")) == ROWS


def test_a_listing_that_fails_half_way_loses_no_file(hub):
    hub.repository.page_size, faults = 2, iter([418])  # a status that the client does not retry by itself
    hub.fault = lambda environ: next(faults, None) if "cursor=6" in environ["QUERY_STRING"] else None
    assert rows(dataset(hub)) == ROWS
    assert next(faults, None) is None


@pytest.mark.parametrize("route", ["/revision/", "/resolve/"])
@pytest.mark.parametrize("headers", [{"Retry-After": "280"}, {"RateLimit": '"resolvers";r=0;t=280'}])
def test_the_rate_limit_is_waited_out(hub, pauses, route, headers):
    limited = flask.Response(status=429, headers=headers)
    hub.fault = lambda environ: limited if route in environ["PATH_INFO"] and not pauses else None
    assert len(dataset(hub, f"/{FIRST}")) == 100
    assert pauses == [pytest.approx(280.01, abs=0.01)]


def test_what_is_missing_or_refused_is_an_error_at_once(hub, pauses):
    for source, message in [
        ("set/train", "no repository or revision for 'hf://datasets/org/dataset/train'"),
        ("@v9/train", "no repository or revision for 'hf://datasets/org/data@v9/train'"),
        ("*/train", "no repository or revision"),
        ("/trian", "no file or folder .*trian'. Did you mean 'train'"),
        ("/no/such.parquet", "no file or folder .*such.parquet'"),
    ]:
        with refused(FileNotFoundError, message):
            dataset(hub, source)
    token = "_".join(["hf", "private"])
    hub.options["token"] = token
    hub.fault = lambda environ: None if environ.get("HTTP_AUTHORIZATION") == f"Bearer {token}" else 401
    data = dataset(hub)
    hub.fault = lambda environ: flask.Response(f"{token} may not read this", 403)
    with refused(PermissionError, "Check the credentials") as caught:
        rows(data)
    assert token not in "".join(traceback.format_exception(caught.value))
    assert pauses == []
