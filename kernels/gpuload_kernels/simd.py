"""CPU instructions that numba has no name for."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from gpuload_kernels.jit import shared

CACHE_LINE = 64
PREFETCH_ROWS = 64  # rows between a prefetch and its use
SQUARE_SIDE = 8  # `transpose` works on a square with this many elements on each side.

_I32, _I64, _BYTES = ir.IntType(32), ir.IntType(64), ir.IntType(8).as_pointer()


@intrinsic
def prefetch(typing: Any, address: Any) -> Any:
    """Start fetching the cache line at `address` into L1. Any address is safe."""

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        function_type = ir.FunctionType(ir.VoidType(), [_BYTES, _I32, _I32, _I32])
        function = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
        builder.call(function, [builder.inttoptr(args[0], _BYTES), _I32(0), _I32(3), _I32(1)])
        return context.get_dummy_value()

    return types.none(types.int64), lower


@intrinsic
def stack_line(typing: Any) -> Any:
    """Return the address of CACHE_LINE bytes on the calling function's stack."""

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.ptrtoint(cgutils.alloca_once(builder, ir.ArrayType(_I64, CACHE_LINE // 8)), _I64)

    return types.int64(), lower


def _byte_copier(emit: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        emit(builder, *(builder.inttoptr(address, _BYTES) for address in args[:2]), args[2], 1)
        return context.get_dummy_value()

    return intrinsic(lambda typing, target, source, count: (types.none(*[types.int64] * 3), lower))


copy_bytes = _byte_copier(cgutils.raw_memcpy)  # A constant count compiles to plain moves.
move_bytes = _byte_copier(cgutils.raw_memmove)  # Its source and target may overlap.


@intrinsic
def _stream_line(typing: Any, target: Any, source: Any) -> Any:
    """Copy one cache line with a non-temporal store."""

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        target, source = (builder.inttoptr(address, ir.VectorType(_I64, 8).as_pointer()) for address in args)
        store = builder.store(builder.load(source, align=1), target, align=CACHE_LINE)
        store.set_metadata("nontemporal", builder.module.add_metadata([_I32(1)]))
        return context.get_dummy_value()

    return types.none(types.int64, types.int64), lower


@shared
def stream_bytes(target: int, source: int, count: int, step: int) -> None:
    """Copy to memory that is not in cache, without reading it first as ordinary stores do. Call `finish_streams` after.

    `step` is 1, or 0 to repeat the cache line at `source`.
    """
    head = min(count, -target & CACHE_LINE - 1)
    tail = head + (count - head & -CACHE_LINE)
    copy_bytes(target, source, head)
    for at in range(head, tail, CACHE_LINE):
        _stream_line(target + at, source + at * step)
    copy_bytes(target + tail, source + tail * step, count - tail)


@intrinsic
def finish_streams(typing: Any) -> Any:
    """Make non-temporal stores visible to other threads."""

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        builder.fence("seq_cst")
        return context.get_dummy_value()

    return types.none(), lower


@intrinsic
def transpose(typing: Any, target: Any, row_bytes: Any, sources: Any, skip: Any, like: Any) -> Any:
    """Read SQUARE_SIDE elements at each address `sources[i] + skip`, and write them as column i of `target`."""
    vector = ir.VectorType(ir.IntType(like.bitwidth), SQUARE_SIDE)
    half = SQUARE_SIDE // 2
    interleavings = [
        ir.VectorType(_I32, SQUARE_SIDE)([first + i // 2 + i % 2 * SQUARE_SIDE for i in range(SQUARE_SIDE)])
        for first in (0, half)
    ]

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        def at(base: Any, offset: Any) -> Any:
            return builder.inttoptr(builder.add(base, offset), vector.as_pointer())

        target, row_bytes, sources, skip, _ = args
        vectors = [
            builder.load(at(builder.load(builder.gep(sources, [_I64(i)])), skip), align=1) for i in range(SQUARE_SIDE)
        ]
        for _ in range(SQUARE_SIDE.bit_length() - 1):
            vectors = [
                builder.shuffle_vector(vectors[i], vectors[i + half], mask)
                for i in range(half)
                for mask in interleavings
            ]
        for i, value in enumerate(vectors):
            builder.store(value, at(target, builder.mul(row_bytes, _I64(i))), align=1)
        return context.get_dummy_value()

    return types.none(types.int64, types.int64, sources, types.int64, like), lower
