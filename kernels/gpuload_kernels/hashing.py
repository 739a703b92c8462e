"""The arithmetic of the encode and cross kernels: XXH64 of a string or an integer, and the ids that are made of it.

Users' splits, ids and caches depend on these hashes bit for bit. Every constant is a uint64, because numba promotes a
mix of signed and unsigned integers to float64.
"""

from typing import Any

import numpy as np

from gpuload_kernels import tables as t
from gpuload_kernels.cells import is_valid
from gpuload_kernels.jit import shared
from gpuload_kernels.memory import pointer, table_row

_U = np.uint64
_P1, _P2, _P3 = _U(0x9E3779B185EBCA87), _U(0xC2B2AE3D27D4EB4F), _U(0x165667B19E3779F9)
_P4, _P5 = _U(0x85EBCA77C2B2AE63), _U(0x27D4EB2F165667C5)


@shared
def _rotate_left(x: Any, bits: int) -> Any:
    return x << _U(bits) | x >> _U(64 - bits)


@shared
def _read_32(address: int) -> Any:
    """Read byte by byte, because a GPU cannot load from an unaligned address. A CPU's compiler makes it one load."""
    b = pointer(address, np.uint8)
    return _U(b[0]) | _U(b[1]) << _U(8) | _U(b[2]) << _U(16) | _U(b[3]) << _U(24)


@shared
def _read_64(address: int) -> Any:
    return _read_32(address) | _read_32(address + 4) << _U(32)


@shared
def _round(state: Any, word: Any) -> Any:
    return _rotate_left(state + word * _P2, 31) * _P1


@shared
def _merge_round(state: Any, lane: Any) -> Any:
    return (state ^ _round(_U(0), lane)) * _P1 + _P4


@shared
def _consume_64(state: Any, word: Any) -> Any:
    return _rotate_left(state ^ _round(_U(0), word), 27) * _P1 + _P4


@shared
def _avalanche(state: Any) -> Any:
    state = (state ^ state >> _U(33)) * _P2
    state = (state ^ state >> _U(29)) * _P3
    return state ^ state >> _U(32)


@shared
def hash_bytes(address: Any, length: Any, seed: Any) -> Any:
    end, state = address + length, seed + _P5
    if length >= 32:
        a, b, c, d = seed + _P1 + _P2, seed + _P2, seed, seed - _P1
        while address + 32 <= end:
            a, b = _round(a, _read_64(address)), _round(b, _read_64(address + 8))
            c, d = _round(c, _read_64(address + 16)), _round(d, _read_64(address + 24))
            address += 32
        state = _rotate_left(a, 1) + _rotate_left(b, 7) + _rotate_left(c, 12) + _rotate_left(d, 18)
        state = _merge_round(_merge_round(_merge_round(_merge_round(state, a), b), c), d)
    state += _U(length)
    while address + 8 <= end:
        state, address = _consume_64(state, _read_64(address)), address + 8
    if address + 4 <= end:
        state, address = _rotate_left(state ^ _read_32(address) * _P1, 23) * _P2 + _P3, address + 4
    while address < end:
        state, address = _rotate_left(state ^ _U(pointer(address, np.uint8)[0]) * _P5, 11) * _P1, address + 1
    return _avalanche(state)


@shared
def read_integer(address: int, i: int, size: int) -> Any:
    """Read integer `i` as an int64. `size` is the item size in bytes, negated if the type is unsigned."""
    if size == 8 or size == -8:
        return np.int64(pointer(address, np.int64)[i])
    if size == 4 or size == -4:
        value = np.int64(pointer(address, np.int32)[i])
    elif size == 2 or size == -2:
        value = np.int64(pointer(address, np.int16)[i])
    else:
        value = np.int64(pointer(address, np.int8)[i])
    return value if size > 0 else value & ((1 << -8 * size) - 1)


@shared
def _hash_word(word: Any, seed: Any) -> Any:
    return _avalanche(_consume_64(seed + _P5 + _U(8), _U(word)))


@shared
def hash_integer(address: int, i: int, size: int, seed: Any) -> Any:
    """Hash integer `i` as its eight bytes. No two integers have the same hash."""
    return _hash_word(read_integer(address, i, size), seed)


@shared
def _equals_word(task: Any, word: int, address: Any, length: Any) -> Any:
    """Return whether the string at `address` is the vocabulary's string number `word`."""
    offsets = pointer(task[t.WORD_EDGES], np.int64)
    same, i = offsets[word + 1] - offsets[word] == length, 0
    while same and i < length:
        same, i = pointer(task[t.WORDS], np.uint8)[offsets[word] + i] == pointer(address, np.uint8)[i], i + 1
    return same


@shared
def encode_key(task: Any, i: int) -> Any:
    """Return the id of the task's key `i`. It is -1 if the key is not in a vocabulary that has no UNKNOWN."""
    if task[t.KEY_VALIDITY] != 0 and not is_valid(task[t.KEY_VALIDITY], task[t.KEY_BIT] + i):
        return np.int64(0)
    address = length = np.int64(0)
    if task[t.KEY_EDGES]:
        address = min(max(read_integer(task[t.KEY_EDGES], i, task[t.KEY_SIZE]), 0), task[t.TEXT_BYTES])
        length = (
            min(max(read_integer(task[t.KEY_EDGES], i + 1, task[t.KEY_SIZE]), address), task[t.TEXT_BYTES]) - address
        )
        address += task[t.KEYS]
        hashed = hash_bytes(address, length, _U(task[t.SEED]))
    else:
        hashed = hash_integer(task[t.KEYS], i, task[t.KEY_SIZE], _U(task[t.SEED]))
    if not task[t.SLOTS]:
        return np.int64(hashed % _U(task[t.BUCKETS]) if task[t.BUCKETS] else hashed)
    probe = np.int64(hashed) & (task[t.BUCKETS] - 1)
    while True:
        slot = table_row(task[t.SLOTS], probe, t.SLOT_FIELDS)
        if slot[t.SLOT_WORD] < 0:
            return task[t.UNKNOWN]
        if slot[t.SLOT_HASH] == np.int64(hashed):
            if not task[t.KEY_EDGES]:
                return slot[t.SLOT_WORD]
            if _equals_word(task, slot[t.SLOT_WORD], address, length):
                return pointer(task[t.WORD_IDS], np.int64)[slot[t.SLOT_WORD]]
        probe += 1


@shared
def _hash_index(column: Any, i: int) -> Any:
    return pointer(column[t.HASH_INDICES], np.int64)[i] if column[t.HASH_INDICES] else i


@shared
def crossed_id(task: Any, inputs: int, i: int) -> Any:
    """Return the task's id `i`. Each column's hash is hashed in turn, with the result so far as the seed."""
    state = _U(task[t.CROSS_SEED])
    for c in range(task[t.INPUTS]):
        column = table_row(inputs, task[t.FIRST_INPUT] + c, t.HASH_FIELDS)
        state = _hash_word(pointer(column[t.HASHES], np.int64)[_hash_index(column, i)], state)
    return np.int64(state % _U(task[t.CROSS_BUCKETS]))


@shared
def crossed_validity(task: Any, inputs: int, first: int) -> Any:
    """Return the byte of the task's bitmap that starts with id `first`."""
    bits = 255
    for c in range(task[t.INPUTS]):
        column = table_row(inputs, task[t.FIRST_INPUT] + c, t.HASH_FIELDS)
        for bit in range(min(8, task[t.CROSS_COUNT] - first) if column[t.HASH_VALIDITY] else 0):
            if not is_valid(column[t.HASH_VALIDITY], column[t.HASH_BIT] + _hash_index(column, first + bit)):
                bits &= ~(1 << bit)
    return bits
