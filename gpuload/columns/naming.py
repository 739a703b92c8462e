"""What a column's name and metadata suggest about it: that it is a label, or an id or a time."""

import json
import re
from contextlib import suppress

import pyarrow as pa

_CLASS_NAMES = frozenset({"label", "labels", "class"})
_TARGET_NAMES = frozenset({"target", "y"})  # these may also be measurements
_CLASS_WORDS = _CLASS_NAMES | _TARGET_NAMES | {"category", "cat", "cls"}  # so that class_id is not taken for an id
_ID_WORDS = frozenset(
    {
        "id",
        "idx",
        "index",
        "key",
        "uuid",
        "row",
        "seq",
        "shard",
        "part",
        "partition",
        "bucket",
        "chunk",
        "batch",
        "file",
    }
)
_TIME_WORD = re.compile(
    r"(.*(time|stamp|date|year|quarter|month|week|day|hour|minute)|second)s?|[tmdh]|ts|dt|ds|yr|hr|epoch|step"
)
_WORD = re.compile("[A-Z]?[a-z]+|[A-Z]+(?![a-z])")


def is_label_name(name: str) -> bool:
    return name.lower() in _CLASS_NAMES | _TARGET_NAMES


def class_columns(schema: pa.Schema) -> set[str]:
    """Name the columns that surely hold classes: by their names, or as a ClassLabel of the Hugging Face Hub."""
    names = {name for name in schema.names if name.lower() in _CLASS_NAMES}
    with suppress(ValueError, KeyError, TypeError, AttributeError):
        features = json.loads((schema.metadata or {})[b"huggingface"])["info"]["features"]
        names |= {
            name for name, kind in features.items() if isinstance(kind, dict) and kind.get("_type") == "ClassLabel"
        }
    return names


def names_id_or_time(name: str) -> bool:
    """Go by the words of a name, as in user_id, eventDate or day."""
    words = {word.lower() for word in _WORD.findall(name)}
    return words.isdisjoint(_CLASS_WORDS) and any(word in _ID_WORDS or _TIME_WORD.fullmatch(word) for word in words)
