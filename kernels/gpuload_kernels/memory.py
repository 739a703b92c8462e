"""Access to memory by address, on both targets. The Python bodies serve numba's CUDA simulator."""

import ctypes
from types import SimpleNamespace
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic, overload

from gpuload_kernels.jit import shared


def pointer(address: int, element: Any) -> Any:
    """The memory at `address`, to be indexed as elements of the NumPy scalar type `element`."""
    if not address:
        return None
    interface = {
        "data": (int(address), False),
        "shape": (1 << 40,),
        "typestr": np.dtype(element).str,
        "version": 3,
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))


@shared
def table_row(table: int, row: int, fields: int) -> Any:
    """One row of the int64 table at address `table`."""
    return pointer(table + 8 * row * fields, np.int64)


def size_of(value: Any) -> int:
    """The bytes in a NumPy scalar."""
    return int(value.itemsize)


def copy_16_bytes(target: int, source: int) -> None:
    """One load and one store. Both addresses are multiples of 16."""
    ctypes.memmove(int(target), int(source), 16)


def float_bits(value: np.float32) -> Any:
    """The bit pattern of a float32, as an int64."""
    return np.int64(value.view(np.uint32))


@intrinsic
def _pointer(typing: Any, address: Any, element: Any) -> Any:
    result = types.CPointer(element.instance_type)

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], context.get_value_type(result))

    return result(types.int64, element), lower


@intrinsic
def _size_of(typing: Any, value: Any) -> Any:
    return types.int64(value), lambda *_: ir.IntType(64)(value.bitwidth // 8)


@intrinsic
def _copy_16_bytes(typing: Any, target: Any, source: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        target, source = (builder.inttoptr(a, ir.VectorType(ir.IntType(32), 4).as_pointer()) for a in args)
        builder.store(builder.load(source, align=16), target, align=16)
        return context.get_dummy_value()

    return types.none(types.int64, types.int64), lower


@intrinsic
def _float_bits(typing: Any, value: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.zext(builder.bitcast(args[0], ir.IntType(32)), ir.IntType(64))

    return types.int64(types.float32), lower


# Inlined by LLVM, not by numba: its own inlining is followed by a pass that takes `pointer(...)[i] = x` for a
# dead store and removes it.
_INLINE = {"forceinline": True}
overload(pointer, _INLINE)(lambda address, element: lambda address, element: _pointer(address, element))
overload(size_of, _INLINE)(lambda value: lambda value: _size_of(value))
overload(copy_16_bytes, _INLINE)(lambda target, source: lambda target, source: _copy_16_bytes(target, source))
overload(float_bits, _INLINE)(lambda value: lambda value: _float_bits(value))
