"""ColumnMapping: how a table's columns are found in its files, which keep the names that they were written with."""

import functools
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from gpuload.digests import json_digest

# By a field's name: its value as text, in the form of a partition's; or else the defaults of the fields inside it.
Defaults = dict[str, Any]


class MappedField(NamedTuple):
    """A column, or a field of a struct. A list has the children of its element, and a map has `key` and `value`."""

    name: str  # in the table's schema
    id: int | None = None  # None if files are matched by name alone
    stored_names: tuple[str, ...] = ()  # what it may be called in a file that gives it no id
    default: str | None = None  # its value, as text, in a file that lacks it
    children: tuple["MappedField", ...] = ()


@dataclass(frozen=True)
class ColumnMapping:
    """It is kept as JSON, which index files store. Each of a table's files refers to it, and text is quick to pickle,
    to hash and to compare. docs/formats.md describes it.
    """

    text: str

    @classmethod
    def of(cls, fields: Iterable[MappedField], reused_names: Iterable[str] = ()) -> "ColumnMapping":
        record = {"fields": list(map(_encode, fields)), "reused_names": sorted(reused_names)}
        return cls(json.dumps(record, separators=(",", ":")))

    @property
    def fields(self) -> tuple[MappedField, ...]:
        return _parse(self.text).fields

    @property
    def reused_names(self) -> list[str]:
        """The names that have passed to another field since an Iceberg snapshot was made, each with its new id."""
        return _parse(self.text).reused_names

    @property
    def defaults(self) -> Defaults:
        return _parse(self.text).defaults

    @property
    def digest(self) -> str:
        return _parse(self.text).digest

    def has_default(self, path: Sequence[str]) -> bool:
        return default_text(functools.reduce(inner_defaults, path[:-1], self.defaults), path[-1]) is not None


def default_text(defaults: Defaults, name: str) -> str | None:
    default = defaults.get(name)
    return default if isinstance(default, str) else None


def inner_defaults(defaults: Defaults, name: str) -> Defaults:
    inner = defaults.get(name)
    return inner if isinstance(inner, dict) else {}


class _Parsed(NamedTuple):
    fields: tuple[MappedField, ...]
    reused_names: list[str]
    defaults: Defaults
    digest: str


@functools.lru_cache(32)
def _parse(text: str) -> _Parsed:
    record = json.loads(text)
    fields = tuple(map(_decode, record["fields"]))
    return _Parsed(fields, record["reused_names"], _defaults(fields), json_digest(text))


def _defaults(fields: Iterable[MappedField]) -> Defaults:
    by_name = {field.name: _defaults(field.children) or field.default for field in fields}
    return {name: default for name, default in by_name.items() if default is not None}


def _encode(field: MappedField) -> list[object]:
    return [field.name, field.id, field.stored_names, field.default, list(map(_encode, field.children))]


def _decode(record: list[Any]) -> MappedField:
    name, field_id, stored_names, default, children = record
    return MappedField(name, field_id, tuple(stored_names), default, tuple(map(_decode, children)))
