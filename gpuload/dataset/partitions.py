"""The types of partition keys: those that the user gives, and those that the folders' names suggest."""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress

import pyarrow as pa

from gpuload.columns import schema as arrow
from gpuload.decode.conform import NULLS, key_value
from gpuload.errors import ColumnError, OptionError, OptionTypeError, did_you_mean, listed
from gpuload.storage.files import File

KeyTypes = tuple[tuple[str, pa.DataType], ...]

_DAY = "[0-9]{4}-[0-9]{2}-[0-9]{2}"
_SUGGESTED = {
    "-?[0-9]+": pa.int64(),
    r"-?[0-9]{1,15}(\.[0-9]+)?": pa.float64(),
    "(?i:true|false)": pa.bool_(),
    _DAY: pa.date32(),
    _DAY + r"[ T][0-9:.]{8,}": pa.timestamp("us"),
}


def given_types(given: object) -> KeyTypes:
    """The option `partition_types`, checked and in order of key."""
    if given is None:
        return ()
    if not isinstance(given, Mapping) or not all(isinstance(key, str) for key in given):
        raise OptionTypeError(f"partition_types must be a dict such as {{'zip': 'string'}}; got {given!r}.")
    return tuple((key, _given_type(key, given[key])) for key in sorted(given))


def _given_type(key: str, given: object) -> pa.DataType:
    with suppress(ValueError):
        kind = pa.type_for_alias(given) if isinstance(given, str) else given
        if isinstance(kind, pa.DataType) and (
            kind in (pa.string(), *_SUGGESTED.values()) or pa.types.is_integer(kind) or pa.types.is_timestamp(kind)
        ):
            return kind
    raise OptionTypeError(
        f"partition_types gives {given!r} for {key!r}. Give 'string', an integer type such as 'int64', 'float64', "
        "'bool', 'date32' or 'timestamp[us]', by name or as a pyarrow type."
    )


def key_types(files: Iterable[File], given: KeyTypes) -> dict[str, pa.DataType]:
    """Each key's type: the given one, or the first that reads all its values and keeps them apart, or else string."""
    values: dict[str, dict[str, File]] = {}
    for partition, file in {file.partition: file for file in files}.items():
        for key, text in partition:
            values.setdefault(key, {}).update({} if text is None or text in NULLS else {text: file})
    for key, kind in given:
        if key not in values:
            hint = did_you_mean(key, values) or f" The source has {listed(values) or 'none'}."
            raise ColumnError(f"partition_types names {key!r}, which is not a partition key.{hint}")
        for text, file in values[key].items():
            _check_value(key, kind, text, file)
    return {key: _suggested(sorted(texts)) for key, texts in values.items()} | dict(given)


def check_kept(given: KeyTypes, schema: pa.Schema) -> None:
    """Where files store a key too, their type counts, so the user must not be left to believe in another."""
    for key, kind in given:
        stored = arrow.plain(schema.field(key).type)
        if kind != (pa.string() if stored == pa.large_string() else stored):
            raise OptionError(
                f"partition_types gives {str(kind)!r} for {key!r}, but the files store that column too, as "
                f"{str(stored)!r}. Leave it out."
            )


def _check_value(key: str, kind: pa.DataType, text: str, file: File) -> None:
    try:
        key_value(text, kind)
    except pa.ArrowException:
        raise OptionError(
            f"partition_types gives {str(kind)!r} for {key!r}, but that cannot read the value {text!r} in "
            f"{file.path!r}. Give another type, or rename the folder."
        ) from None


def _suggested(texts: list[str]) -> pa.DataType:
    for pattern, kind in _SUGGESTED.items() if texts else ():
        with suppress(pa.ArrowInvalid):
            if all(re.fullmatch(pattern, text) for text in texts):
                return kind if len(pa.array(texts).cast(kind).unique()) == len(texts) else pa.string()
    return pa.string()
