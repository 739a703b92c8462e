"""Host loops that count strings or integers in a hash table with linear probing.

Words are numbered as they are first met. `counts` has each word's count, and `words` has either the integers
themselves, or the offsets of the strings in `text`. A slot is 0 if it is empty. Otherwise it has the upper half of a
word's hash, which also says where probing starts, and below that the word's number plus one.
"""

from typing import Any

import numpy as np

from gpuload_kernels import tables as t
from gpuload_kernels.hashing import read_integer
from gpuload_kernels.jit import cpu_loop, shared
from gpuload_kernels.memory import pointer
from gpuload_kernels.simd import PREFETCH_ROWS, prefetch

MOST_WORDS = 1 << 31
_HALF = (1 << 32) - 1
_CACHED_WORDS = 2048  # a table with no more than this is soon in the CPU's cache


@shared
def _is_same_text(ours: int, theirs: int, length: Any) -> bool:
    difference = done = 0
    while done + 8 <= length:
        difference |= pointer(ours + done, np.int64)[0] ^ pointer(theirs + done, np.int64)[0]
        done += 8
    while done < length:
        difference |= pointer(ours, np.int8)[done] ^ pointer(theirs, np.int8)[done]
        done += 1
    return not difference


@cpu_loop
def count_keys(
    keys: Any, hashes: Any, weights: Any, first: int, slots: Any, counts: Any, words: Any, text: Any, size: int
) -> tuple[int, int]:
    """Count the keys from number `first` on, until they end or a new word finds no room.

    `keys` begins a task of the encode kernel, and has no nulls. Each key counts once, unless there are `weights`. The
    table has `size` words. Returns the number of the next key to count, and the new size.
    """
    address, edges, key_size, text_bytes = keys[t.KEYS], keys[t.KEY_EDGES], keys[t.KEY_SIZE], keys[t.TEXT_BYTES]
    first_slot, first_byte, mask = np.int64(slots.ctypes.data), np.int64(text.ctypes.data), len(slots) - 1
    first_word, first_count = np.int64(words.ctypes.data), np.int64(counts.ctypes.data)
    for i in range(first, len(hashes)):
        if size > _CACHED_WORDS:  # First fetch a later key's slot, and when that has arrived, the word in it.
            prefetch(first_slot + 8 * (hashes[min(i + 2 * PREFETCH_ROWS, len(hashes) - 1)] >> 32 & mask))
            likely = max(0, (slots[hashes[min(i + PREFETCH_ROWS, len(hashes) - 1)] >> 32 & mask] & _HALF) - 1)
            prefetch(first_word + 8 * likely)
            prefetch(first_count + 8 * likely)
        if edges:
            value = min(max(read_integer(edges, i, key_size), 0), text_bytes)  # where its text starts
            length = min(max(read_integer(edges, i + 1, key_size), value), text_bytes) - value
        else:
            value, length = read_integer(address, i, key_size), 0
        tag, probe, word = hashes[i] & ~_HALF, hashes[i] >> 32 & mask, size
        while slots[probe]:
            if slots[probe] & ~_HALF == tag:
                other = (slots[probe] & _HALF) - 1
                if edges:
                    is_as_long = words[other + 1] - words[other] == length
                    is_same = is_as_long and _is_same_text(address + value, first_byte + words[other], length)
                else:
                    is_same = words[other] == value
                if is_same:
                    word = other
                    break
            probe = (probe + 1) & mask
        if word == size:
            if size == len(counts) or (edges != 0 and words[size] + length > len(text)):
                return i, size
            slots[probe], counts[word], size = tag | (word + 1), 0, size + 1
            if edges:
                words[size] = words[word] + length
                for byte in range(length):
                    text[words[word] + byte] = pointer(address, np.uint8)[value + byte]
            else:
                words[word] = value
        counts[word] += weights[i] if len(weights) else 1
    return len(hashes), size


@cpu_loop
def move_slots(old: Any, new: Any) -> None:
    """Insert the words of one table into a larger, empty one."""
    mask = len(new) - 1
    for slot in old:
        if slot:
            probe = slot >> 32 & mask
            while new[probe]:
                probe = (probe + 1) & mask
            new[probe] = slot
