"""The backend for s3:// URLs, which fetches bytes with pyarrow's client and does everything else with s3fs.

pyarrow's client takes much less CPU time, and none of it under the GIL. But it has other options than s3fs, and finds
credentials in other ways. So s3fs still interprets the user's options, and pyarrow is given what they come to: an
endpoint, a region, certificates and keys. A request that fails is made again by s3fs, whose errors say more.
"""

import functools
import os
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote

import fsspec
import pyarrow as pa
import pyarrow.fs
from fsspec.asyn import sync

from gpuload.storage.backends import FsspecBackend, read_range
from gpuload.storage.files import Data
from gpuload.storage.secrets import Url

# With any other option, s3fs may send a request that pyarrow would not.
_MAPPED_OPTIONS = {"anon", "key", "secret", "token", "username", "password", "profile", "endpoint_url", "use_ssl"}
_MAPPED_OPTIONS |= {"client_kwargs.endpoint_url", "client_kwargs.region_name", "config_kwargs.max_pool_connections"}
_PLAIN_BUCKET = re.compile(r"[a-z0-9.-]+(?<!--x-s3)")  # neither an access point nor S3 Express, which sign differently
_PLAIN_ENDPOINT = re.compile(r"https?://[^/]+/?")
_AWS_ENDPOINT = re.compile(r"(https?)://s3(\.[a-z0-9-]+)?\.amazonaws\.com/?")
_CONNECTIONS = 128  # botocore's default is 10.
_CONNECT_SECONDS, _STALL_SECONDS = 5, 15  # as in s3fs
_MOST_FAILURES = 100  # in a row, of requests that s3fs could then make; after that pyarrow is no longer tried
_ARROW_VERSION = int(pa.__version__.split(".")[0])

_client_pids: set[int] = set()  # pyarrow's client has threads, which a forked process lacks


@dataclass(frozen=True)
class _ClientSettings:
    endpoint: str
    region: str
    certificates: str | None  # the path of a bundle
    keys: tuple[str | None, ...] = field(repr=False)


class S3Backend(FsspecBackend):
    def __init__(self, url: Url, options: Mapping[str, Any]) -> None:
        super().__init__(url, options)
        self._places: dict[str, tuple[str, str] | None] = {}  # for each bucket, its endpoint and region
        self._failures = 0

    def reader(self, path: str, size: int) -> Callable[[int, int], Data]:
        read_with_s3fs = super().reader(path, size)
        if not (settings := self._settings_for(path.partition("/")[0])):
            return read_with_s3fs
        _client_pids.add(os.getpid())

        def read(start: int, stop: int) -> Data:
            with suppress(OSError, pa.ArrowException):
                if len(data := read_range(_open(settings, path, size), start, stop)) == stop - start:
                    self._failures = 0
                    return data
            data = read_with_s3fs(start, stop)
            self._failures += 1
            return data

        return read

    def _open(self) -> Any:
        user, _, password = map(unquote, self._url.login.partition(":"))
        tuning = {"max_pool_connections": _CONNECTIONS} | dict(self._options.get("config_kwargs") or {})
        options = ({"key": user, "secret": password} if user else {}) | self._options | {"config_kwargs": tuning}
        return fsspec.url_to_fs(self._url.public, **options)[0]

    def _settings_for(self, bucket: str) -> _ClientSettings | None:
        if self._failures > _MOST_FAILURES or _client_pids - {os.getpid()}:
            return None
        if bucket not in self._places:
            self._places[bucket] = _place_of(bucket, self.fs) if _maps_exactly(bucket, self.fs) else None
        if not (place := self._places[bucket]) or not (keys := _current_keys(self.fs)):
            return None
        certificates = self.fs.session.get_config_variable("ca_bundle") or os.environ.get("REQUESTS_CA_BUNDLE")
        return _ClientSettings(*place, certificates, keys)


def _maps_exactly(bucket: str, fs: Any) -> bool:
    """Return whether pyarrow would make the same requests as `fs`, to the same machine."""
    from botocore.utils import get_environ_proxies  # s3fs is optional.

    options = {name for name in fs.storage_options if not name.endswith("_kwargs")}
    for group in fs.storage_options.keys() - options:
        options.update(f"{group}.{name}" for name in fs.storage_options[group] or ())
    client = fs.s3.meta
    return bool(
        _ARROW_VERSION >= 21  # Older ones ask EC2's metadata service for a region, even if they are given one.
        and options <= _MAPPED_OPTIONS
        and _PLAIN_BUCKET.fullmatch(bucket)
        and _PLAIN_ENDPOINT.fullmatch(client.endpoint_url)
        and not (client.config.s3 or client.config.use_fips_endpoint or client.config.use_dualstack_endpoint)
        and not get_environ_proxies(client.endpoint_url)
    )


def _place_of(bucket: str, fs: Any) -> tuple[str, str]:
    """Return the endpoint and the region of a bucket. On AWS, s3fs follows a redirect there, and pyarrow would not."""
    endpoint, region = fs.s3.meta.endpoint_url.rstrip("/"), fs.s3.meta.region_name or "us-east-1"
    if not (on_aws := _AWS_ENDPOINT.fullmatch(endpoint)):
        return endpoint, region
    try:
        response = fs.call_s3("head_bucket", Bucket=bucket)
    except OSError as error:  # A refusal names the region too.
        response = getattr(error.__cause__, "response", {})
    region = response.get("ResponseMetadata", {}).get("HTTPHeaders", {}).get("x-amz-bucket-region", region)
    return f"{on_aws[1]}://s3.{region}.amazonaws.com", region


def _current_keys(fs: Any) -> tuple[str | None, ...]:
    """Return the key, secret and token with which `fs` would sign a request now. If it has none, return nothing."""

    async def from_session() -> tuple[str | None, ...]:
        credentials = await fs.session.get_credentials()
        return tuple((await credentials.get_frozen_credentials())[:3]) if credentials else ()

    if fs.anon:
        return None, None, None
    return (fs.key, fs.secret, fs.token) if fs.key else sync(fs.loop, from_session)


@functools.lru_cache(1024)
def _open(settings: _ClientSettings, path: str, size: int) -> pa.NativeFile:
    """Opening takes a request, and holds no connection. It learns only the size, so that is part of the cache's key."""
    return _client(settings).open_input_file(path)


@functools.lru_cache(8)
def _client(settings: _ClientSettings) -> pyarrow.fs.FileSystem:
    key, secret, token = settings.keys
    return pyarrow.fs.S3FileSystem(
        endpoint_override=settings.endpoint,
        force_virtual_addressing=bool(_AWS_ENDPOINT.fullmatch(settings.endpoint)),
        region=settings.region,
        tls_ca_file_path=settings.certificates,
        anonymous=key is None,
        access_key=key,
        secret_key=secret,
        session_token=token,
        connect_timeout=_CONNECT_SECONDS,
        request_timeout=_STALL_SECONDS,
        retry_strategy=pyarrow.fs.AwsStandardS3RetryStrategy(max_attempts=1),
    )
