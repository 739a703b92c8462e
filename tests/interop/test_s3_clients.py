"""An s3:// URL's bytes are fetched by pyarrow's client, but only as s3fs would have fetched them."""

import json
import multiprocessing
import sys
import threading
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import pytest
import s3fs
from werkzeug.serving import make_server, make_ssl_devcert
from werkzeug.wrappers import Response

import gpuload as gl
from gpuload.storage import s3 as backend
from tests.interop.conftest import KEY
from tests.support import flat, ids, write_at


@pytest.fixture
def fetches(s3, tmp_path):
    """Who has fetched bytes: the client, and the key, region and token of its signature."""
    for name in "a.parquet", "b c+d%3A=é.parquet":
        s3.fs.put_file(str(write_at(tmp_path / name, {"id": range(9)}, 3)), f"{s3.bucket}/{name}", ACL="public-read")
    s3fs.S3FileSystem.clear_instance_cache()
    noted = []

    def note(environ):
        if "HTTP_RANGE" in environ:
            scope = environ.get("HTTP_AUTHORIZATION", "=//").split("=")[1].split("/")
            client = "pyarrow" if "aws-sdk-cpp" in environ["HTTP_USER_AGENT"] else "s3fs"
            noted.append((client, scope[0], scope[2], environ.get("HTTP_X_AMZ_SECURITY_TOKEN")))

    s3.fault = note
    return noted


def read(s3, **options):
    data = gl.Dataset(f"s3://{s3.bucket}/", storage_options={"endpoint_url": s3.url} | options)
    assert flat(ids(gl.Loader(data, 4))) == [*range(9)] * 2


@pytest.mark.parametrize(
    ("options", "signature"),
    [
        ({}, ("dummy", "us-east-1", None)),
        ({"anon": True}, ("", "", None)),
        ({"key": "K", "secret": "S", "token": "T"}, ("K", "us-east-1", "T")),
        ({"username": "U", "password": "P", "client_kwargs": {"region_name": "eu-west-3"}}, ("U", "eu-west-3", None)),
        ({"profile": "training"}, ("FROMPROFILE", "eu-north-1", None)),
    ],
)
def test_pyarrow_signs_as_s3fs_would(s3, fetches, tmp_path, monkeypatch, options, signature):
    if "profile" in options:
        settings = "aws_access_key_id = FROMPROFILE\naws_secret_access_key = x\nregion = eu-north-1"
        (tmp_path / "config").write_text(f"[profile training]\n{settings}\n")
        monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
        monkeypatch.delenv("AWS_DEFAULT_REGION")
    if options.get("anon"):
        s3.fs.chmod(s3.bucket, "public-read")
    read(s3, **options)
    assert set(fetches) == {("pyarrow", *signature)}
    fetches.clear()
    read(s3, **options, default_cache_type="none")
    assert set(fetches) == {("s3fs", *signature)}


def test_credentials_that_expire_are_renewed(s3, fetches, tmp_path, monkeypatch):
    def issue(key):
        expiry = (datetime.now(UTC) + timedelta(minutes=5)).isoformat()  # so soon that botocore always renews them
        keys = {"Version": 1, "AccessKeyId": key, "SecretAccessKey": "x", "SessionToken": "T", "Expiration": expiry}
        (tmp_path / "keys").write_text(json.dumps(keys))

    (tmp_path / "config").write_text(f"[profile short]\ncredential_process = cat {tmp_path / 'keys'}\n")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    issue("FIRST")
    data = gl.Dataset(f"s3://{s3.bucket}/", storage_options={"endpoint_url": s3.url, "profile": "short"})
    issue("SECOND")
    assert len(flat(ids(gl.Loader(data, 4)))) == 18
    assert (fetches[0][:2], fetches[-1][:2]) == (("pyarrow", "FIRST"), ("pyarrow", "SECOND"))


@pytest.mark.parametrize(
    "setting",
    [
        {"requester_pays": True},
        {"config_kwargs": {"read_timeout": 99}},
        {"client_kwargs": {"verify": False}},
        "http_proxy",
    ],
)
def test_a_setting_that_pyarrow_would_miss_keeps_s3fs(s3, fetches, monkeypatch, setting):
    if isinstance(setting, str):
        for name in "no_proxy", "NO_PROXY":
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv(setting, s3.url)
    read(s3, **({} if isinstance(setting, str) else setting))
    assert {client for client, *_ in fetches} == {"s3fs"}


@pytest.mark.parametrize("variable", ["AWS_CA_BUNDLE", "REQUESTS_CA_BUNDLE"])
def test_both_clients_trust_the_same_certificates(s3, fetches, tmp_path, monkeypatch, variable):
    certificate, key = make_ssl_devcert(str(tmp_path / "tls"), host="localhost")
    monkeypatch.delenv("AWS_CA_BUNDLE", raising=False)
    monkeypatch.setenv(variable, certificate)
    server = make_server("127.0.0.1", 0, s3.inner.app, threaded=True, ssl_context=(certificate, key))
    threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
    try:
        read(s3, endpoint_url=f"https://localhost:{server.port}")
    finally:
        server.shutdown()
    assert {client for client, *_ in fetches} == {"pyarrow"}


def test_a_store_that_refuses_pyarrow_is_read_by_s3fs(s3, fetches, monkeypatch):
    monkeypatch.setattr(backend, "_MOST_FAILURES", 1)
    refusals = []
    s3.fault = lambda environ: refusals.append(1) or 403 if "aws-sdk-cpp" in environ["HTTP_USER_AGENT"] else None
    data = gl.Dataset(f"s3://{s3.bucket}/", storage_options=s3.options)
    assert len(refusals) >= 2
    refusals.clear()
    assert (flat(ids(gl.Loader(data, 4))), refusals) == ([*range(9)] * 2, [])


def test_retry_after_is_honoured(s3, fetches, pauses):
    slow_down = Response("<Error><Code>SlowDown</Code></Error>", 503, {"Retry-After": "9"}, mimetype="text/xml")
    s3.fault = lambda environ: slow_down if "HTTP_RANGE" in environ and not pauses else None
    assert len(gl.Dataset(f"s3://{s3.bucket}/a.parquet", storage_options=s3.options)) == 9
    assert pauses == [pytest.approx(9.01, abs=0.01)]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_process_does_not_use_its_parent_s_client(s3, fetches):
    data = gl.Dataset(f"s3://{s3.bucket}/", storage_options=s3.options)
    assert {fetch[:2] for fetch in fetches} == {("pyarrow", KEY)}
    fetches.clear()
    child = multiprocessing.get_context("fork").Process(target=lambda: sys.exit(len(flat(ids(gl.Loader(data, 4))))))
    child.start()
    child.join()
    assert (child.exitcode, {fetch[:2] for fetch in fetches}) == (18, {("s3fs", KEY)})


def test_on_aws_the_bucket_s_own_region_is_used(s3):
    """Only the question is put to the local server. Nothing is sent to the endpoint that comes out."""
    s3.fault = lambda environ: Response("", 403, {"x-amz-bucket-region": "ap-south-1"})
    meta = SimpleNamespace(endpoint_url="https://s3.amazonaws.com", region_name=None)
    on_aws = SimpleNamespace(s3=SimpleNamespace(meta=meta), call_s3=s3.fs.call_s3)
    assert backend._place_of(s3.bucket, on_aws) == ("https://s3.ap-south-1.amazonaws.com", "ap-south-1")
