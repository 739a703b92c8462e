"""Reads a storage client's exception: whether a retry can succeed, and how long the store asks us to wait."""

import re
import time
from collections.abc import Mapping
from contextlib import suppress
from email.utils import mktime_tz, parsedate_tz
from typing import Any

_PERMANENT_ERRORS = (
    PermissionError,
    IsADirectoryError,
    NotADirectoryError,
    NotImplementedError,
    ImportError,
    TypeError,
)
# Clients raise these classes when they have no token to send. They are matched by name, as the packages are optional.
_NO_CREDENTIALS_CLASS = re.compile("Credentials|ClientAuthenticationError|NonRetryableError")
_BAD_S3_TOKEN = ("ExpiredToken", "InvalidToken", "TokenRefreshRequired")  # These come with status 400.
# gcsfs and pyarrow raise built-in classes that keep no status, so only the text tells. Older releases of gcsfs
# report a 401 as "Bad Request". pyarrow receives an error's body into the buffer for the data, and often cannot parse
# it for the stale bytes that follow. A bad token then leaves only the status.
_REFUSAL_MESSAGE = re.compile(
    "^(Forbidden: |Bad Request: |Bucket is requester pays)"
    "|ACCESS_DENIED|INVALID_ACCESS_KEY_ID|SIGNATURE_DOES_NOT_MATCH|HTTP status 40[13]"
    r"|HTTP status 400\) during GetObject"
    f"|ExceptionName: ({'|'.join(_BAD_S3_TOKEN)})"
)
_SPENT_QUOTA = re.compile(r"\br=0\s*;\s*t=([0-9]+)")  # In a RateLimit header: no request is left for t seconds.


def permanent_failure(error: BaseException) -> type[Exception] | None:
    """Return PermissionError or FileNotFoundError if a retry would be useless, and otherwise None."""
    status = http_status(error)
    if status in (401, 403) or isinstance(error, _PERMANENT_ERRORS) or any(map(_is_refusal, _causes(error))):
        return PermissionError
    if status == 404:
        return FileNotFoundError
    # fsspec's HTTP lookup reports every failure as a missing file, with the real one as its cause.
    cause = error.__cause__
    is_transient = type(cause).__module__.startswith(("aiohttp", "asyncio")) or isinstance(cause, TimeoutError)
    return FileNotFoundError if isinstance(error, FileNotFoundError) and not is_transient else None


def http_status(error: BaseException) -> int | None:
    for cause in _causes(error):
        if isinstance(status := getattr(cause, "status", None), int):  # aiohttp
            return status
        status = (
            getattr(getattr(cause, "response", None), "status_code", None)  # requests, httpx and Azure
            or _boto_response(cause, "ResponseMetadata").get("HTTPStatusCode")
            or getattr(cause, "code", None)  # Google
        )
        if isinstance(status, int):
            return status
    return None


def requested_wait(error: BaseException) -> float:
    """Return the seconds that the response's Retry-After or RateLimit header asks for, or 0."""
    headers = _headers(error)
    retry_after = headers.get("retry-after", "").strip()
    if re.fullmatch(r"[0-9]+(\.[0-9]+)?", retry_after):
        return float(retry_after)
    if (until := _timestamp(retry_after)) is not None:  # The server's clock may differ from ours.
        return max(0, until - (_timestamp(headers.get("date", "")) or time.time()))
    return max(map(float, _SPENT_QUOTA.findall(headers.get("ratelimit", ""))), default=0)


def _causes(error: BaseException) -> list[BaseException]:
    """Return `error` and its chain of causes."""
    causes = [error]
    while (cause := causes[-1].__cause__) is not None and cause not in causes:
        causes.append(cause)
    return causes


def _is_refusal(error: BaseException) -> bool:
    if any(_NO_CREDENTIALS_CLASS.search(cls.__name__) for cls in type(error).__mro__):
        return True
    if type(error) in (OSError, ValueError) and _REFUSAL_MESSAGE.search(str(error)):
        return True
    return _boto_response(error, "Error").get("Code") in _BAD_S3_TOKEN


def _headers(error: BaseException) -> dict[str, str]:
    for cause in _causes(error):
        headers = (
            getattr(cause, "headers", None)
            or getattr(getattr(cause, "response", None), "headers", None)
            or _boto_response(cause, "ResponseMetadata").get("HTTPHeaders")
        )
        if isinstance(headers, Mapping):
            return {str(name).lower(): str(value) for name, value in headers.items()}
    return {}


def _boto_response(error: BaseException, name: str) -> Mapping[str, Any]:
    response = getattr(error, "response", None)
    return response.get(name, {}) if isinstance(response, dict) else {}


def _timestamp(date: str) -> float | None:
    with suppress(ValueError, OverflowError):
        if parsed := parsedate_tz(date):
            return mktime_tz(parsed)
    return None
