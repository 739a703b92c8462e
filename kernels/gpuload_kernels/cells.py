"""The arithmetic of the pack kernels: read one value, and fill it in if it is null or convert it if it is not."""

from typing import Any

import numpy as np

from gpuload_kernels import tables as t
from gpuload_kernels.jit import shared
from gpuload_kernels.memory import float_bits, pointer


@shared
def _shift_and_round(bits: Any, shift: Any) -> Any:
    """Return `bits >> shift`, rounded to the nearest integer, with ties to even."""
    return (bits + (1 << (shift - 1)) - 1 + ((bits >> shift) & 1)) >> shift


@shared
def float16_bits(value: np.float32) -> Any:
    bits = float_bits(value)
    sign, magnitude = (bits >> 16) & 0x8000, bits & 0x7FFFFFFF
    if magnitude > 0x7F800000:
        return sign | 0x7E00  # NaN
    if magnitude >= 0x38800000:
        return sign | min(_shift_and_round(magnitude - 0x38000000, 13), 0x7C00)  # normal, or infinite
    return sign | _shift_and_round((magnitude & 0x7FFFFF) | 0x800000, min(126 - (magnitude >> 23), 26))  # subnormal


@shared
def bfloat16_bits(value: np.float32) -> Any:
    bits = float_bits(value)
    return 0x7FC0 if bits & 0x7FFFFFFF > 0x7F800000 else _shift_and_round(bits, 16)


@shared
def _cast(target: Any, value: Any) -> Any:
    """Cast `value`. Every NaN becomes the same NaN, because processors treat its sign and payload differently."""
    return target(value) if value == value else target(np.nan)


@shared
def convert(value: Any, mode: int, cast: t.Cast) -> tuple[Any, Any]:
    """Return `value` in the target's type, and whether it fits. Rounding to a float fits, and overflow does not.

    `mode` equals `cast.mode`. It is passed separately so that a loop can make it a constant.
    """
    target = type(cast.fill)
    if mode <= t.PLAIN:
        return _cast(target, value), True
    if mode == t.TO_BOOL:
        return target(value != type(value)(0)), True
    in_range = (value >= cast.low) & (value <= cast.high)
    if mode == t.TO_INTEGER:
        result = target(value if in_range else cast.low)
        return result, in_range & (type(value)(result) == value)
    gap = value - value
    fits = in_range | (gap != gap)  # The gap is NaN for infinities and NaN, which stay what they are.
    if mode == t.TO_FLOAT:
        return _cast(target, value), fits
    if mode == t.TO_FLOAT16:
        return target(float16_bits(_cast(np.float32, value))), fits
    return target(bfloat16_bits(_cast(np.float32, value))), fits


@shared
def row_start(column: Any, row: int) -> Any:
    """Return the index of the row's first value in `column`, or -1 if the row is a null list."""
    return pointer(column[t.STARTS], np.int64)[row] if column[t.STARTS] else row * column[t.WIDTH]


@shared
def is_valid(validity: int, bit: int) -> Any:
    return (np.int64(pointer(validity, np.uint8)[bit >> 3]) >> (bit & 7)) & 1 == 1


@shared
def fill_of(column: Any, cast: t.Cast) -> Any:
    return pointer(column[t.FILL], type(cast.fill))[0] if column[t.FILL] else cast.fill


@shared
def read_cell(column: Any, start: int, offset: int, cast: t.Cast) -> tuple[Any, bool, int]:
    """Return what to write for one value of `column`, whether it was valid, and FINE or its problem."""
    index = start + offset
    if start < 0 or (column[t.VALIDITY] != 0 and not is_valid(column[t.VALIDITY], column[t.BIT] + index)):
        return fill_of(column, cast), False, t.NO_PROBLEM if cast.has_fill else t.UNFILLED_NULL
    value, fits = convert(pointer(column[t.VALUES], type(cast.low))[index], cast.mode, cast)
    return value, True, t.NO_PROBLEM if fits else t.DOES_NOT_FIT


@shared
def problem_code(problem: int, column: int) -> int:
    """Combine a problem and the number of its column into a task's PROBLEM field."""
    return problem << t.PROBLEM_BITS | column if problem else 0
