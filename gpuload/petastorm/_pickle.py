"""Writing the pickles in `_common_metadata` under Petastorm's own names, so that it can read them too.

The opcodes are written here, since `pickle` names only classes that it can import.
"""

import pickle
import pickletools
from collections.abc import Iterable, Mapping
from decimal import Decimal
from typing import Any

import numpy as np

from gpuload.errors import OptionError
from gpuload.petastorm import codecs
from gpuload.petastorm._unpickle import CODECS, SPARK_TYPES, TYPES
from gpuload.petastorm.etl.rowgroup_indexers import FieldNotNullIndexer, SingleFieldIndexer
from gpuload.petastorm.unischema import Unischema, UnischemaField

_NAMES = {kind: name for name, kind in reversed(TYPES.items())}


def of_schema(schema: Unischema) -> bytes:
    fields = {name: _field(field) for name, field in schema.fields.items()}
    ordered = _call("collections OrderedDict") + _items((_plain(name), own) for name, own in fields.items())
    attributes = {name: own for name, own in fields.items() if not hasattr(Unischema, name)}
    return _whole(
        _object("petastorm.unischema Unischema", attributes | {"_name": _plain(schema._name), "_fields": ordered})
    )


def of_indexers(indexers: Mapping[str, Any]) -> bytes:
    return _whole(pickle.EMPTY_DICT + _items((_plain(name), _indexer(own)) for name, own in indexers.items()))


def _field(field: UnischemaField) -> bytes:
    kind = field.numpy_dtype.type if isinstance(field.numpy_dtype, np.dtype) else field.numpy_dtype
    if kind not in _NAMES:
        raise OptionError(f"Field {field.name!r} has the type {kind!r}, which cannot be stored. Use one of NumPy's.")
    parts = (
        _plain(field.name),
        _name(_NAMES[kind]),
        _tuple(*map(_plain, field.shape)),
        _codec(field),
        _plain(bool(field.nullable)),
    )
    return _call("petastorm.unischema UnischemaField", *parts)


def _codec(field: UnischemaField) -> bytes:
    if (codec := field.codec) is None:
        return pickle.NONE
    if (name := type(codec).__name__) not in CODECS or type(codec) is not getattr(codecs, name):
        raise OptionError(
            f"Field {field.name!r} has a codec of your own, which a reader would refuse to run. Store its bytes with "
            "ScalarCodec(BinaryType()), and decode them in a TransformSpec."
        )
    state = {key: _spark_type(field, own) if key == "_spark_type" else _plain(own) for key, own in vars(codec).items()}
    return _object(f"petastorm.codecs {name}", state)


def _spark_type(field: UnischemaField, kind: Any) -> bytes:
    name, values = kind if isinstance(kind, codecs._StoredSparkType) else (type(kind).__name__, vars(kind))
    if name not in SPARK_TYPES:
        raise OptionError(f"Field {field.name!r} has a ScalarCodec of {name}, which cannot be stored.")
    given = (values[key] for key in SPARK_TYPES[name])
    arguments = dict(
        zip(
            SPARK_TYPES[name],
            (_plain(own) if isinstance(own, int) else _spark_type(field, own) for own in given),
            strict=True,
        )
    )
    # Called, since each release of pyspark has other attributes; and with the state that all of them share.
    return _call(f"pyspark.sql.types {name}", *arguments.values()) + _state(arguments)


def _indexer(indexer: Any) -> bytes:
    def numbers(groups: set[int]) -> bytes:
        return _call("builtins set", _tuple(*map(_plain, sorted(groups))))

    if type(indexer) is SingleFieldIndexer:
        entries = ((_plain(key), numbers(groups)) for key, groups in indexer._index_data.items())
        data = _call("collections defaultdict", _name("builtins set")) + _items(entries)
    elif type(indexer) is FieldNotNullIndexer:
        data = numbers(indexer._index_data)
    else:
        raise OptionError(f"Only SingleFieldIndexer and FieldNotNullIndexer can be stored; got {indexer!r}.")
    state = {
        "_index_name": _plain(indexer.index_name),
        "_column_name": _plain(indexer._column_name),
        "_index_data": data,
    }
    return _object(f"petastorm.etl.rowgroup_indexers {type(indexer).__name__}", state)


def _plain(value: Any) -> bytes:
    if isinstance(value, np.datetime64 | np.timedelta64):
        unit = _tuple(_plain(None), _tuple(*map(_plain, (np.datetime_data(value.dtype)[0].encode(), 1, 1, 1))))
        dtype = _call("numpy dtype", *map(_plain, (value.dtype.str[1:3], False, True)))
        dtype += _tuple(*map(_plain, (4, "<", None, None, None, -1, -1, 0)), unit) + pickle.BUILD
        return _call("numpy.core.multiarray scalar", dtype, _plain(value.tobytes()))
    if isinstance(value, Decimal):
        return _call("decimal Decimal", _plain(str(value)))
    value = value.item() if isinstance(value, np.generic) else value
    if type(value) not in (str, bytes, bool, int, float, type(None)):
        raise OptionError(f"A value of the type {type(value).__name__} cannot be stored in _common_metadata.")
    data = pickle.dumps(value, 3)
    (_, _, start), (_, _, stop) = list(pickletools.genops(data))[1:3]  # its one opcode, without the memo's
    return data[start:stop]


def _name(name: str) -> bytes:
    return pickle.GLOBAL + name.replace(" ", "\n").encode() + b"\n"


def _tuple(*items: bytes) -> bytes:
    return pickle.MARK + b"".join(items) + pickle.TUPLE


def _call(name: str, *arguments: bytes) -> bytes:
    return _name(name) + _tuple(*arguments) + pickle.REDUCE


def _items(pairs: Iterable[tuple[bytes, bytes]]) -> bytes:
    return b"".join(key + value + pickle.SETITEM for key, value in pairs)


def _state(state: Mapping[str, bytes]) -> bytes:
    return pickle.EMPTY_DICT + _items((_plain(key), own) for key, own in state.items()) + pickle.BUILD


def _object(name: str, state: Mapping[str, bytes]) -> bytes:
    return _name(name) + pickle.EMPTY_TUPLE + pickle.NEWOBJ + _state(state)


def _whole(value: bytes) -> bytes:
    return pickle.PROTO + b"\x03" + value + pickle.STOP
