"""Errors shaped like those of clients that are not installed here. tests/interop has the real ones."""

import pytest

from gpuload.storage.failures import permanent_failure, requested_wait


def error(name="HttpError", **attributes):
    return type(name, (Exception,), attributes)()


@pytest.mark.parametrize(
    ("raised", "expected"),
    [
        (error(code=401), PermissionError),
        (OSError("Forbidden: b/bucket/o\nThe caller has no access."), PermissionError),
        (ValueError("Bad Request: b/bucket/o\nRequest had invalid authentication credentials."), PermissionError),
        (error("ClientAuthenticationError", response=None), PermissionError),
        (OSError("AWS Error UNKNOWN (HTTP status 400) during GetObject operation: "), PermissionError),
        (error(code=404), FileNotFoundError),
        (error(code=429), None),
        (error(code=503), None),
        (OSError("Reading Forbidden: Planet.parquet timed out"), None),
    ],
)
def test_only_what_cannot_pass_is_final(raised, expected):
    assert permanent_failure(raised) is expected


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({"retry-after": " 1.5 "}, 1.5),
        ({"Retry-After": "Mon, 01 Jan 2024 00:02:00 GMT", "Date": "Mon, 01 Jan 2024 00:00:30 GMT"}, 90),
        ({"Retry-After": "Mon, 01 Jan 2024 00:02:00 GMT"}, 0),
        ({"Retry-After": "Mon, 01 Jan 99999 00:02:00 GMT"}, 0),
        *(({"Retry-After": text}, 0) for text in ("soon", "-5", "nan", "")),
        ({"RateLimit": '"pages";r=9;t=200, "api";r=0;t=55'}, 55),
        ({"RateLimit": '"api";r=10;t=55'}, 0),
    ],
)
def test_the_wait_is_read_from_the_headers(headers, seconds):
    assert requested_wait(error(headers=headers)) == seconds
