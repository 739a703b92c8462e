"""Partition keys as Petastorm reads them, since a split hashes their spelling; and the filters on them."""

import functools
import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from gpuload.dataset.terms import COMPARISONS, OPERATORS
from gpuload.errors import OptionError, OptionTypeError, listed, warn
from gpuload.storage import names
from gpuload.storage.files import File


def respelt(files: list[File], roots: Collection[str], texts: Collection[str]) -> tuple[list[File], set[str]]:
    """With only the keys below `roots`, and their escapes left in. Also the keys, not among `texts`, of integers."""

    def pairs(file: File) -> dict[str, str]:
        root = next((own for own in (file.path, *names.folders_above(file.path, "")) if own in roots), "")
        folders = file.path[len(root) :].split("/")[:-1]
        return {key: text for key, _, text in (own.partition("=") for own in folders) if key in dict(file.partition)}

    found = list(map(pairs, files))
    others = {key for own in found for key, text in own.items() if not _is_integer(text)}
    numbers = {key for own in found for key in own} - others - set(texts)
    spelt = (tuple((key, str(int(text)) if key in numbers else text) for key, text in own.items()) for own in found)
    return [replace(file, partition=own) for file, own in zip(files, spelt, strict=True)], numbers


def _is_integer(text: str) -> bool:
    return bool(re.fullmatch("[-+]?[0-9]+", text)) and -(2**63) <= int(text) < 2**63


def passing(filters: Any, keys: Sequence[str]) -> Any:
    """Whether a file's partition passes. A folder's text takes the type of the value that it is compared with."""
    if filters is None:
        return lambda file: True
    wanted = "filters must be a list of (key, operator, value), or a list of such lists"
    try:
        given = [filters] if isinstance(filters[0][0], str) else filters
        alternatives = [[(key, op, value) for key, op, value in terms] for terms in given]
    except (TypeError, ValueError, IndexError, KeyError):
        raise OptionTypeError(f"{wanted}; got {filters!r}.") from None
    if odd := [op for terms in alternatives for _, op, _ in terms if op not in OPERATORS]:
        raise OptionError(f"{wanted}, with the operators {listed(OPERATORS, 9)}; got {odd[0]!r}.")
    if idle := sorted({key for terms in alternatives for key, *_ in terms if key not in keys}):
        warn(
            f"As in Petastorm, filters choose partitions only, so the terms on {listed(idle)} drop no row. Use a "
            "predicate, or gpuload.Dataset(filters=)."
        )

    def holds(key: str, text: str | None, op: str, value: Any) -> bool:
        if op in ("in", "not in"):
            return text is not None and any(holds(key, text, "=", own) for own in value) == (op == "in")
        try:
            read = {bool: lambda own: own.lower() in ("true", "1")}.get(type(value)) or getattr(
                value, "fromisoformat", type(value)
            )
            return text is not None and bool(COMPARISONS[op](read(text), value))
        except (TypeError, ValueError, ArithmeticError):
            raise OptionTypeError(
                f"filters compare {key!r} with {value!r}, but a folder has {text!r} for it."
            ) from None

    @functools.cache
    def passes(partition: Any) -> bool:
        texts = dict(partition)
        return any(all(key not in texts or holds(key, texts[key], *rest) for key, *rest in own) for own in alternatives)

    return lambda file: passes(file.partition)
