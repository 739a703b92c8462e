"""moto's S3 server, through s3fs and through pyarrow."""

import gzip
import itertools
import traceback

import pyarrow.fs
import pytest
import s3fs
from werkzeug.wrappers import Response

import gpuload as gl
from gpuload.cli.main import main
from tests.interop.conftest import KEY, SECRET
from tests.support import flat, ids, refused, write_at, write_shards

OPTIONS = {"shuffle": True, "shuffle_window": 40}


@pytest.fixture
def folder(tmp_path, s3):
    for day in "1", "2", "a b%3A":
        write_shards(tmp_path / f"data/day={day}", [10, 15], [5, 20])
    (tmp_path / "data/day=2/part-1.parquet").rename(tmp_path / "data/day=2/20240101_000000_00001_abcde")
    (tmp_path / "data/_SUCCESS").touch()
    s3.fs.put(str(tmp_path / "data"), f"{s3.bucket}/data", recursive=True)
    s3.fs.call_s3("put_object", Bucket=s3.bucket, Key="data/day=1/", Body=b"")  # a console's folder
    return tmp_path / "data"


@pytest.fixture(params=["s3fs", "pyarrow", "both"])
def remote(request, s3, monkeypatch):
    """A function that gives a Dataset. The clients' own retries are off, so that ours are what is tested."""
    monkeypatch.setattr(s3fs.S3FileSystem, "retries", 1)
    how = {"storage_options": s3.options | {"config_kwargs": {"retries": {"max_attempts": 0}}}}
    if request.param == "both":  # as by default
        how = {"storage_options": s3.options}
    if request.param == "pyarrow":
        once = pyarrow.fs.AwsStandardS3RetryStrategy(max_attempts=1)
        keys = {"access_key": KEY, "secret_key": SECRET, "region": "us-east-1"}
        # By default it gives up after 3 seconds, for which a busy machine may keep the server waiting. That is a retry.
        patient = {"connect_timeout": 120, "request_timeout": 120}
        how = {"filesystem": pyarrow.fs.S3FileSystem(endpoint_override=s3.url, retry_strategy=once, **keys, **patient)}
    return lambda path="data", **options: gl.Dataset(f"s3://{s3.bucket}/{path}", **how, **options)


def test_batches_and_states_are_those_of_the_local_copy(folder, remote):
    for path in "", "/", "/*/*", "/day=1/part-0.parquet":
        ours, local = (gl.Loader(data, 7, **OPTIONS) for data in (remote(f"data{path}"), gl.Dataset(f"{folder}{path}")))
        assert (ours.state_dict(), ours.columns) == (local.state_dict(), local.columns)
        assert ids(ours) == ids(local)
    assert remote().vocabulary("day") == ["1", "2", "a b:"]
    with refused(FileNotFoundError, "no file or folder .*/dta'. Did you mean 'data'"):
        remote("dta")


def test_a_pruned_partition_is_never_requested(folder, remote, s3):
    s3.requests.clear()
    assert len(flat(ids(gl.Loader(remote(filters=[("day", "!=", "1"), ("id", "<", 12)]), 7)))) == 24
    assert not [path for _, path in s3.requests if "day=1/" in path]


def test_errors_and_short_bodies_change_no_batch(folder, remote, s3):
    turns = itertools.count(1)

    def fault(environ):
        turn = next(turns)
        return [500, 503][turn % 2] if turn % 5 == 0 else "short" if turn % 7 == 0 and "HTTP_RANGE" in environ else None

    data = remote()
    s3.fault = fault
    assert ids(gl.Loader(data.filter([("id", "!=", 3)]), 7, **OPTIONS)) == ids(
        gl.Loader(gl.Dataset(folder, filters=[("id", "!=", 3)]), 7, **OPTIONS)
    )
    assert next(turns) > 35


@pytest.mark.parametrize(("status", "message"), [(503, "It was tried 7 times"), (403, "Check the credentials")])
def test_a_store_that_always_fails_is_an_error_that_names_the_file(folder, remote, s3, status, message):
    batches = iter(gl.Loader(remote("data/day=1/part-0.parquet"), 7))
    s3.fault = lambda environ: status
    with refused(OSError, f"Cannot read 's3://{s3.bucket}/data/day=1/part-0.parquet'. {message}"):
        next(batches)


def s3_error(status, code, headers=None):
    return Response(f"<Error><Code>{code}</Code><Message>No.</Message></Error>", status, headers, mimetype="text/xml")


@pytest.mark.parametrize(
    ("status", "code"),
    [(401, "Unauthorized"), (403, "InvalidAccessKeyId"), (403, "SignatureDoesNotMatch"), (400, "InvalidToken")],
)
def test_refused_credentials_are_an_error_at_once(s3, remote, tmp_path, pauses, status, code):
    s3.fs.put_file(str(write_at(tmp_path / "a.parquet", {"id": [1]})), f"{s3.bucket}/a.parquet")
    s3.fault = lambda environ: s3_error(status, code) if "HTTP_RANGE" in environ else None
    with refused(PermissionError, "a.parquet'. Check the credentials"):
        remote("a.parquet")
    assert pauses == []


@pytest.mark.parametrize("remote", ["s3fs"], indirect=True)  # pyarrow does not pass the headers on
def test_retry_after_is_honoured(s3, remote, tmp_path, pauses):
    s3.fs.put_file(str(write_at(tmp_path / "a.parquet", {"id": [1]})), f"{s3.bucket}/a.parquet")
    s3.fault = lambda environ: None if pauses else s3_error(503, "SlowDown", {"Retry-After": "9"})
    assert len(remote("a.parquet")) == 1
    assert pauses == [pytest.approx(9.01, abs=0.01)]


def test_a_listing_that_fails_loses_no_file(folder, remote, s3):
    for path in "data", "data/*/*", "data/day=*":
        turns = itertools.count()
        s3.fault = lambda environ, turns=turns: (
            503 if "delimiter" in environ["QUERY_STRING"] and next(turns) % 4 == 3 else None
        )
        assert len(remote(path)) == 150


def test_an_object_that_is_overwritten(tmp_path, s3):
    def upload(values):
        path = write_at(tmp_path / "a.parquet", {"id": values * 30}, 3, compression=None, use_dictionary=False)
        s3.fs.put_file(str(path), f"{s3.bucket}/a.parquet")

    def loader():
        data = gl.Dataset(f"s3://{s3.bucket}/", storage_options=s3.options)
        return gl.Loader(data, 3, shuffle_window=3, cache=tmp_path / "cache")

    upload([1, 2, 3])
    running = loader()
    assert ids(running) == [[1, 2, 3]] * 30
    upload([3, 2, 1])
    with refused(OSError, "a.parquet' changed after it was listed"):
        ids(running)
    assert ids(loader()) == [[3, 2, 1]] * 30


@pytest.mark.parametrize("where", ["url", "options"])
def test_credentials_appear_nowhere(folder, s3, tmp_path, capsys, where):
    login, options = (f"{KEY}:{SECRET}@", {"endpoint_url": s3.url}) if where == "url" else ("", s3.options)
    url, signers = f"s3://{login}{s3.bucket}/data", set()
    s3.fault = lambda environ: signers.add(environ["HTTP_AUTHORIZATION"].split("=")[1].split("/")[0])
    data = gl.Dataset(url, storage_options=options, index=f"{url}/_index")
    loader = gl.Loader(gl.Dataset(url, storage_options=options, index=f"{url}/_index"), 7, cache=tmp_path / "cache")
    assert (len(ids(loader)), signers) == (22, {KEY})
    for command in "inspect", "index":
        assert main([command, url, *(f"--storage-option={key}={value}" for key, value in options.items())]) == 0

    seen = [data, data.files, data._index.files, loader, loader.state_dict(), loader.stats(), capsys.readouterr()]
    seen += [gzip.decompress(s3.fs.cat_file(f"{s3.bucket}/data/_index"))]
    seen += [(path, path.is_file() and path.read_bytes()) for path in (tmp_path / "cache").rglob("*")]
    for source, fault in (f"{url}/nope", None), (url, lambda environ: 403):
        s3.fault = fault
        with pytest.raises(gl.Error) as caught:
            gl.Dataset(source, storage_options=options)
        seen.append(traceback.format_exception(caught.value))
    assert KEY not in repr(seen)
    assert SECRET[6:] not in repr(seen)
