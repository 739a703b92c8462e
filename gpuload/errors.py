"""The error classes, and helpers for their messages.

Every error that gpuload raises on purpose is an `Error`, and also an instance of the built-in exception that fits.
"""

import difflib
import sys
import textwrap
import warnings
from collections.abc import Callable, Iterable
from concurrent.futures import CancelledError
from pathlib import Path
from typing import Any


class Error(Exception):
    """The base of every error that gpuload raises on purpose."""


class LoaderWarning(UserWarning):
    """The category of every warning that gpuload gives."""


class OptionError(Error, ValueError):
    """An argument's value cannot be used."""


class OptionTypeError(OptionError, TypeError):
    """An argument has the wrong type."""


class ColumnError(OptionError, KeyError):
    """A column is not in the data."""

    __str__ = Exception.__str__  # KeyError's would quote the whole message


class PathError(Error, FileNotFoundError):
    """A source names no Parquet file."""


class ReadError(Error, OSError):
    """A file cannot be read, or has changed."""


class AccessError(ReadError, PermissionError):
    """A store refuses a request."""


class WriteError(Error, OSError):
    """A file cannot be written."""


class DataError(Error, ValueError):
    """A file is damaged, or holds values that cannot be delivered as asked."""


class StateError(Error, ValueError):
    """A saved state does not belong to this loader."""


class UsageError(Error, RuntimeError):
    """A call is not allowed at this moment."""


class UnsupportedError(Error, TypeError):
    """The object does not support this protocol."""


class DeviceError(Error, RuntimeError):
    """A device or decoder is not available."""


class MemoryLimitError(Error, MemoryError):
    """The windows do not fit in memory."""


class ClusterError(Error, ConnectionError):
    """A Dask cluster cannot do the work."""


class RankError(Error, RuntimeError):
    """A launched rank has failed."""


def quoted_list(names: Iterable[object], most: int = 8) -> str:
    """Quote the first `most` names, and say how many more there are."""
    items = list(names)
    more = f" and {len(items) - most} more" if len(items) > most else ""
    return ", ".join(map(repr, items[:most])) + more


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """Return a sentence that suggests similar names, with a leading space, or "" if there are none."""
    by_lowercase = {candidate.lower(): candidate for candidate in known}
    matches = difflib.get_close_matches(name.lower(), by_lowercase, n=3)
    return f" Did you mean {' or '.join(repr(by_lowercase[match]) for match in matches)}?" if matches else ""


def one_line(error: BaseException) -> str:
    """Shorten another library's error message so that it can be quoted."""
    return textwrap.shorten(str(error), 300, placeholder=" ...").rstrip(".") or type(error).__name__


class _UserFunctionNote(str):
    """A note whose type marks an exception as raised by a user's function.

    An attribute would not do: Dask keeps the notes of every exception that it pickles, but not always its attributes.
    """


def call_user_function(name: str, function: Callable[[Any], Any], argument: Any, where: Callable[[], object]) -> Any:
    """Call a user's function. If it raises, the same exception propagates, with a note that says `where`."""
    try:
        return function(argument)
    except (StopIteration, CancelledError) as error:  # These would look like the end of the epoch, or of the loader.
        misleading = error
    except Exception as error:
        error.add_note(_UserFunctionNote(f"Raised by {name}, on {where()}."))
        raise
    # There is no `from`, because contextlib unwraps a RuntimeError whose cause is a StopIteration.
    raise UsageError(f"{name} raised {misleading!r}, on {where()}.").with_traceback(misleading.__traceback__)


def is_from_user_function(error: BaseException) -> bool:
    return any(isinstance(note, _UserFunctionNote) for note in getattr(error, "__notes__", ()))


def warn(message: str) -> None:
    """Issue a LoaderWarning that points at the nearest line of the user's code."""
    frame, level = sys._getframe(), 1
    while frame.f_back and Path(frame.f_code.co_filename).is_relative_to(Path(__file__).parent):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, LoaderWarning, stacklevel=level)
