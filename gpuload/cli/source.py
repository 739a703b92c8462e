"""Defines and parses the arguments that name a data set, which several commands share."""

import argparse
import ast
import json
import os
import pkgutil
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from gpuload.cli.terminal import progress_bar
from gpuload.columns.fields import Fields
from gpuload.dataset.dataset import Dataset
from gpuload.dataset.runner import progress_hook
from gpuload.errors import OptionError, one_line
from gpuload.transform.spec import Transform

_FILTER = re.compile(r"\s*(.+?)(?:\s*(==|!=|<=|>=|=|<|>)|\s+(not in|in)\s)\s*(\S.*?)\s*", re.DOTALL)
_KEYWORDS = {"true": True, "false": False, "null": None, "none": None}


def add_arguments(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "path",
        nargs="+",
        metavar="PATH",
        help="a Parquet file, folder, glob or URL, a Delta table, or an Iceberg table's metadata file",
    )
    command.add_argument(
        "--split", action="append", metavar="NAME", help="of a folder that has several, as in train; or all"
    )
    command.add_argument(
        "--exclude", action="append", metavar="GLOB", help="leave these files or folders out; repeat it for more"
    )
    command.add_argument(
        "--filter",
        action="append",
        default=[],
        metavar="TEST",
        help="keep the rows that pass, as in 'day >= 2' or 'country in DE,FR'; repeat it for more. Quote a string "
        "that looks like a number",
    )
    command.add_argument(
        "--partition-type",
        action="append",
        default=[],
        metavar="KEY=TYPE",
        help="a partition key's type, as in zip=string; repeat it for more",
    )
    command.add_argument(
        "--storage-option",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="for the store, as in anon=true or endpoint_url=URL; repeat it for more. Others on this machine can "
        "see arguments, so leave keys in the environment",
    )
    command.add_argument(
        "--table-version",
        type=int,
        metavar="N",
        help="of a Delta table, or an Iceberg snapshot's id (default: the latest)",
    )
    command.add_argument("--json", action="store_true", help="print the result as JSON")


def open_dataset(args: argparse.Namespace, index: str | None, paths: list[str] | None = None) -> Dataset:
    """Open the data set that the arguments name, or with their options the one at `paths`."""
    token = progress_hook.set(progress_bar)
    try:
        return Dataset(
            paths or args.path,
            split=args.split,
            exclude=args.exclude,
            filters=list(map(_parse_filter, args.filter)),
            storage_options=storage_options(args),
            partition_types=dict(map(_parse_partition_type, args.partition_type)),
            index=index,
            version=args.table_version,
        )
    finally:
        progress_hook.reset(token)


def load_function(option: str, text: str) -> Callable[[Any], Any] | Transform:
    """Import the function or the Transform that `MODULE:NAME` names. `option` is the argument, for errors."""
    module, _, name = text.partition(":")
    if not all(part.isidentifier() for part in (*module.split("."), *name.split("."))):
        raise OptionError(f"{option} takes MODULE:NAME, as in my_file:tokenise for my_file.py; got {text!r}.")
    if os.getcwd() not in sys.path:  # an installed command does not look there, as `python -m` does
        sys.path.insert(0, os.getcwd())
    try:
        function = pkgutil.resolve_name(text)
    except (ImportError, AttributeError) as error:
        raise OptionError(f"{option} cannot import {text!r}: {one_line(error)}.") from error
    if not (callable(function) or isinstance(function, Transform)):
        raise OptionError(f"{option} must name a function or a Transform, but {text!r} is {type(function).__name__}.")
    return function  # type: ignore[no-any-return]


def column_names(data: Dataset, patterns: list[str] | None) -> list[str]:
    """Return the top-level columns that match the patterns, or all the columns if there are no patterns."""
    fields = Fields(data.schema)
    matches = [path[0] for pattern in patterns or () for path, _ in fields.match(pattern)]
    return list(dict.fromkeys(matches)) or data.schema.names


def storage_options(args: argparse.Namespace) -> dict[str, Any]:
    return dict(map(_parse_storage_option, args.storage_option))


def _parse_storage_option(text: str) -> tuple[str, Any]:
    """Parse KEY=VALUE. Numbers stay strings, because an access key may be all digits."""
    key, separator, value = text.partition("=")
    if not separator:
        raise OptionError("--storage-option takes KEY=VALUE, as in anon=true.")
    with suppress(ValueError):
        if value.startswith("{"):
            return key, json.loads(value)
    return key, _KEYWORDS.get(value.lower(), value)


def _parse_partition_type(text: str) -> tuple[str, str]:
    key, separator, type_name = text.partition("=")
    if not separator:
        raise OptionError(f"--partition-type takes KEY=TYPE, as in zip=string; got {text!r}.")
    return key, type_name


def _parse_filter(text: str) -> tuple[str, str, Any]:
    if not (match := _FILTER.fullmatch(text)):
        raise OptionError(f"--filter takes a column, an operator and a value, as in 'day >= 2'; got {text!r}.")
    name, comparison, membership, value_text = match.groups()
    value = _parse_value(value_text)
    is_bare_text = value == value_text
    if is_bare_text and re.search(r"[<>=]|\s(and|or)\s", value_text, re.IGNORECASE):
        raise OptionError(f"--filter takes one test, and got {text!r}. Repeat it for more, or quote the value.")
    if membership and not isinstance(value, list | tuple | set):
        value = (
            [_parse_value(item.strip()) for item in value_text.strip("[]()").split(",")] if is_bare_text else [value]
        )
    return name, comparison or membership, value


def _parse_value(text: str) -> Any:
    """Return a Python literal, an integer with leading zeros, a keyword such as true, or else the text itself."""
    with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return ast.literal_eval(text)
    return int(text) if text.isascii() and text.isdigit() else _KEYWORDS.get(text.lower(), text)
