"""Converting a given column to the type that it had in training, unless that could change what a value means."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from gpuload.columns import arrow_types
from gpuload.columns.nesting import stored_leaves
from gpuload.dataset.fitting import innermost_values
from gpuload.errors import DataError, one_line
from gpuload.parquet.conform import cast_exactly
from gpuload.serving.tables import WHERE
from gpuload.serving.uses import check_exact, with_plain_dictionaries

# Types of one family hold the same sort of value. An integer is no string, since "007" may have been parsed as 7.
_FAMILIES = {
    "number": (types.is_integer, types.is_floating, types.is_decimal, types.is_boolean),
    "string": (arrow_types.is_text, arrow_types.is_bytes),
    "instant": (lambda one: types.is_timestamp(one) and one.tz is not None,),
    "local timestamp": (types.is_timestamp,),
    "date": (types.is_date,),
    "time": (types.is_time,),
    "duration": (types.is_duration,),
}


def is_read_alike(given: pa.DataType, trained: pa.DataType) -> bool:
    """Say whether specs make the same batch from both types, so that no conversion is needed."""
    if given == trained or (arrow_types.is_text(given) and arrow_types.is_text(trained)):
        return True
    return bool(types.is_temporal(given)) and _family(given) == _family(trained)  # specs choose the unit themselves


def conform(name: str, array: pa.Array, trained: pa.DataType) -> pa.Array:
    if array.null_count == len(array):
        return pa.nulls(len(array), trained)
    try:
        if (decodable := with_plain_dictionaries(array.type)) != array.type:
            array = array.cast(decodable)
        if types.is_integer(array.type) and types.is_integer(trained):
            return array.cast(trained)
        became_floats = types.is_floating(array.type) and not types.is_floating(arrow_types.unwrap(trained))
        if became_floats and (is_nan := pc.is_nan(array)).true_count:  # only floats have a NaN, so it stands for a null
            return conform(name, pc.if_else(is_nan, None, array), trained)
        _check_leaves(name, array, trained)
        if types.is_integer(array.type) and types.is_floating(trained):
            return array.cast(trained, safe=False)  # rounded, as it was when the training data was written
        return cast_exactly(array, trained.value_type if types.is_dictionary(trained) else trained)
    except pa.ArrowException as error:
        raise _mismatch(name, array, trained, f"pyarrow said: {one_line(error)!r}") from error


def _check_leaves(name: str, array: pa.Array, trained: pa.DataType) -> None:
    if types.is_primitive(array.type) and types.is_primitive(trained):  # the usual case, and much quicker
        _check_values(name, array, trained)
        return
    targets = {leaf.path: leaf.type for leaf in stored_leaves([pa.field(name, trained)])}
    for leaf in stored_leaves([pa.field(name, array.type)]):
        if leaf.path in targets:
            _check_values(name, innermost_values(arrow_types.column_at(array, leaf.path)), targets[leaf.path])


def _check_values(name: str, values: pa.Array, target: pa.DataType) -> None:
    """Check for the changes of meaning that pyarrow's safe cast allows."""
    if values.type == target or types.is_null(values.type):
        return
    # A string says what it means, so it may be parsed, as a time in JSON must be.
    if _family(values.type) not in (_family(target), "string"):
        raise _mismatch(name, values, target, "Convert it to that type first.")
    if types.is_floating(values.type) and types.is_integer(target):
        check_exact(name, values.to_numpy(zero_copy_only=False))
    elif types.is_boolean(target) and _family(values.type) == "number":
        if not np.isin(values.drop_null().to_numpy(zero_copy_only=False), (0, 1)).all():
            raise _mismatch(name, values, target, "Only 0 and 1 stand for bools.")
    elif types.is_floating(target) and (types.is_floating(values.type) or arrow_types.is_text(values.type)):
        sizes = np.abs(values.cast(pa.float64()).to_numpy(zero_copy_only=False))
        if np.isfinite(sizes[sizes > np.finfo(f"float{target.bit_width}").max]).any():
            raise _mismatch(name, values, target, "A value is too large for that.")


def _family(arrow_type: pa.DataType) -> str | None:
    return next((name for name, tests in _FAMILIES.items() if any(test(arrow_type) for test in tests)), None)


def _mismatch(name: str, array: pa.Array, trained: pa.DataType, detail: str) -> DataError:
    return DataError(f"Column {name!r} is {str(array.type)!r} in {WHERE}, but must be {str(trained)!r}. {detail}")
