"""Reading the pickles in `_common_metadata` without running anything that they name.

Each name on the allow-list becomes a recorder of how it was called. The records are then read as plain data.
"""

import contextlib
import io
import itertools
import pickle
from collections.abc import Iterator
from decimal import Decimal
from typing import Any

import numpy as np

from gpuload.errors import Error, one_line
from gpuload.petastorm import codecs
from gpuload.petastorm.errors import PetastormMetadataError
from gpuload.petastorm.etl.rowgroup_indexers import FieldNotNullIndexer, SingleFieldIndexer
from gpuload.petastorm.unischema import Unischema, UnischemaField

_NUMPY = "bool_ int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64 complex64 complex128 str_ "
_NUMPY += "bytes_ datetime64 timedelta64 object_ longlong ulonglong"
# In the spellings that Petastorm on NumPy 1 can read. Older and newer ones come after them.
TYPES: dict[str, Any] = {f"numpy {name}": getattr(np, name) for name in _NUMPY.split()} | {"decimal Decimal": Decimal}
TYPES |= {f"builtins {kind.__name__}": kind for kind in (bool, int, float, str, bytes, object)}
TYPES |= {"numpy string_": np.bytes_, "numpy unicode_": np.str_, "numpy bool": np.bool_}
TYPES |= {"builtins unicode": str, "builtins long": int}

_PLAIN_SPARK = "Binary Boolean Byte Date Double Float Integer Long Null Short String Timestamp TimestampNTZ"
SPARK_TYPES = dict.fromkeys((f"{name}Type" for name in _PLAIN_SPARK.split()), tuple[str, ...]())
SPARK_TYPES |= {"DecimalType": ("precision", "scale"), "ArrayType": ("elementType", "containsNull")}
SPARK_TYPES |= dict.fromkeys(("CharType", "VarcharType"), ("length",))
CODECS = ("ScalarCodec", "NdarrayCodec", "CompressedNdarrayCodec", "CompressedImageCodec")

_ALLOWED = {
    *TYPES,
    *(f"pyspark.sql.types {name}" for name in SPARK_TYPES),
    *(f"petastorm.codecs {name}" for name in CODECS),
    *("petastorm.unischema Unischema", "petastorm.unischema UnischemaField", "pyspark.serializers _restore"),
    *(f"petastorm.etl.rowgroup_indexers {name}" for name in ("SingleFieldIndexer", "FieldNotNullIndexer")),
    *("numpy dtype", "numpy.core.multiarray scalar", "collections OrderedDict", "collections defaultdict"),
    *("copyreg _reconstructor", "builtins set", "builtins tuple", "_codecs encode"),
}
_MODULES = {"__builtin__": "builtins", "copy_reg": "copyreg", "numpy._core.multiarray": "numpy.core.multiarray"}
_OLD_PACKAGES = ("av.ml.dataset_toolkit.", "av.experimental.deepdrive.dataset_toolkit.")


class _Record:
    """What a pickle asked of one name."""

    named: str
    arguments: tuple[Any, ...]
    state: Any
    entries: list[tuple[Any, Any]]

    def __new__(cls, *arguments: Any) -> "_Record":
        self = object.__new__(cls)
        self.arguments, self.state, self.entries = arguments, {}, []
        return self

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.entries.append((key, value))


class _Recorder(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type:
        old = next((prefix for prefix in _OLD_PACKAGES if module.startswith(prefix)), None)
        known = f"petastorm.{module.removeprefix(old)}" if old else _MODULES.get(module, module)
        if f"{known} {name}" not in _ALLOWED:
            raise PetastormMetadataError(f"it names {f'{module}.{name}'!r}, which is not on the allow-list")
        return type("Record", (_Record,), {"named": f"{known} {name}"})


@contextlib.contextmanager
def _records(data: bytes, path: str) -> Iterator[Any]:
    try:
        yield _Recorder(io.BytesIO(data), encoding="latin1").load()
    except Exception as error:
        why = str(error) if isinstance(error, Error) else f"it is damaged ({one_line(error)!r})"
        raise PetastormMetadataError(
            f"The pickle in {path!r} is refused, and nothing in it has run: {why}. To read the stored cells as they "
            "are, give make_batch_reader the list of the files, or use gpuload.Loader."
        ) from error


def schema_in(data: bytes, path: str) -> Unischema:
    with _records(data, path) as found:
        if _class_of(found) != "Unischema":
            raise ValueError("not a Unischema")
        return Unischema(
            _as(str, found.state["_name"]), [_field(field) for _, field in _entries(found.state["_fields"])]
        )


def indexers_in(data: bytes, path: str) -> dict[str, Any]:
    with _records(data, path) as found:
        return {_as(str, name): _indexer(record) for name, record in _entries(found)}


def _as(kind: Any, value: Any) -> Any:
    if not isinstance(value, kind):
        raise TypeError(f"a {type(value).__name__} is out of place")
    return value


def _class_of(record: _Record) -> str:
    named: str = record.arguments[0].named if record.named == "copyreg _reconstructor" else record.named
    return named.partition(" ")[2]


def _entries(mapping: Any) -> list[tuple[Any, Any]]:
    if isinstance(mapping, dict):
        return list(mapping.items())
    given = mapping.arguments[0] if mapping.named == "collections OrderedDict" and mapping.arguments else []
    return [*given, *mapping.entries]


def _field(record: _Record) -> UnischemaField:
    is_wrapped = record.named in ("copyreg _reconstructor", "pyspark.serializers _restore")
    name, kind, shape, codec, nullable = record.arguments[2] if is_wrapped else record.arguments
    dtype = _dtype(kind).type if isinstance(kind, _Record) else kind and TYPES[kind.named]
    sides = tuple(_as(int | None, _value(side)) for side in shape or ())
    return UnischemaField(_as(str, _value(name)), dtype, sides, codec and _codec(codec), bool(nullable))


def _codec(record: _Record) -> codecs.DataframeColumnCodec:
    if (name := _class_of(record)) == "ScalarCodec":
        return codecs.ScalarCodec(_spark_type(record.state["_spark_type"]))
    if name == "CompressedImageCodec":
        return codecs.CompressedImageCodec(
            _as(str, record.state["_image_codec"])[1:], _as(int, record.state.get("_quality", 80))
        )
    return {"NdarrayCodec": codecs.NdarrayCodec, "CompressedNdarrayCodec": codecs.CompressedNdarrayCodec}[name]()


def _spark_type(record: _Record) -> codecs._StoredSparkType:
    arguments = {key: record.state[key] for key in SPARK_TYPES[_class_of(record)]}
    plain = {key: _spark_type(own) if isinstance(own, _Record) else _as(int, own) for key, own in arguments.items()}
    return codecs._StoredSparkType(_class_of(record), plain)


def _indexer(record: _Record) -> Any:
    kind = {"SingleFieldIndexer": SingleFieldIndexer, "FieldNotNullIndexer": FieldNotNullIndexer}[_class_of(record)]
    indexer, data = (
        kind(_as(str, record.state["_index_name"]), _as(str, record.state["_column_name"])),
        record.state["_index_data"],
    )
    if kind is SingleFieldIndexer:
        indexer._index_data.update((_value(key), _numbers(groups)) for key, groups in _entries(data))
    else:
        indexer._index_data = _numbers(data)
    return indexer


def _numbers(found: Any) -> set[int]:
    return {_as(int, own) for own in (found if isinstance(found, set) else itertools.chain(*found.arguments))}


def _dtype(record: _Record) -> np.dtype[Any]:
    """From its code and unit alone. NumPy would take the rest of the state on trust."""
    code, state = _as(str, record.arguments[0]), record.state
    unit = f"[{_bytes(state[-1][1][0]).decode()}]" if code in ("M8", "m8") else ""
    dtype: np.dtype[Any] = np.dtype(_as(str, state[1]) + code + unit)
    if dtype.kind not in "biufcSUMm":
        raise TypeError(f"{dtype} is not a plain type")
    return dtype


def _bytes(value: Any) -> bytes:
    text = next(iter(value.arguments), "") if isinstance(value, _Record) else value
    return text.encode("latin1") if isinstance(text, str) else bytes(_as(bytes, text))


def _value(value: Any) -> Any:
    if not isinstance(value, _Record):
        return _as(str | bytes | int | float | None, value)
    if value.named == "decimal Decimal":
        return Decimal(_as(str, value.arguments[0]))
    if value.named != "numpy.core.multiarray scalar":
        return _bytes(value)
    dtype = _dtype(value.arguments[0])
    return np.frombuffer(_bytes(value.arguments[1]), dtype)[0] if dtype.itemsize else dtype.type()
