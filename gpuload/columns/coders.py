"""Coder: what the encode kernel needs to turn a column's values into the ids of a Category or a Hashed."""

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from gpuload import checks
from gpuload.arrays import Ints, offsets_from_sizes
from gpuload.columns import arrow_types
from gpuload.columns.keys import as_int64_bits, hash_keys, is_key, plain_keys
from gpuload.columns.specs import Category, Crossed, Hashed, Ids
from gpuload.errors import OptionError, OptionTypeError
from gpuload_kernels import tables as t

_LARGEST_ID = 2**63 - 1


class Vocabulary(NamedTuple):
    """A hash table with linear probing, as `gpuload_kernels.tables` explains it. Integers need only `slots`."""

    slots: Ints
    word_offsets: Ints = np.empty(0, np.int64)
    word_bytes: NDArray[np.uint8] = np.empty(0, np.uint8)
    word_ids: Ints = np.empty(0, np.int64)


@dataclass(frozen=True, eq=False)
class Coder:
    seed: int
    buckets: int
    vocabulary: Vocabulary | None = None  # None for a Hashed or a Crossed
    unknown: int = -1  # the id of a value that is not in the vocabulary; -1 makes that an error
    digest: str = ""  # of the vocabulary's words and ids

    def is_id(self, number: Any) -> bool:
        """Say whether `number` is the id of some value."""
        if number is None or not 0 <= number <= _LARGEST_ID or number != int(number):
            return False
        if (vocabulary := self.vocabulary) is None:
            return bool(number < self.buckets)
        return int(number) in (vocabulary.word_ids if len(vocabulary.word_ids) else vocabulary.slots[:, t.SLOT_WORD])


WHOLE_HASH = Coder(seed=0, buckets=0)  # for the columns of a Crossed: all 64 bits


def check_keys(spec: Ids, column: str, key_type: pa.DataType) -> None:
    if not is_key(key_type):
        raise OptionTypeError(
            f"{type(spec).__name__} takes strings or integers, but column {column} holds {str(key_type)!r}. Cast it in "
            "a transform."
        )


def hashing_coder(spec: Hashed | Crossed) -> Coder:
    seed = checks.check_int("seed", spec.seed, 0, 2**64 - 1)
    return Coder(as_int64_bits(seed), checks.check_int("buckets", spec.buckets, 1, _LARGEST_ID))


def coder_for(spec: Category | Hashed, column: str, key_type: pa.DataType) -> Coder:
    """Check `spec` against the type of a column's values, and make its Coder. `column` names it in errors."""
    check_keys(spec, column, key_type)
    if isinstance(spec, Hashed):
        return hashing_coder(spec)
    unknown = -1 if spec.unknown is None else checks.check_int("unknown", spec.unknown, 0, _LARGEST_ID)
    words, ids = _check_vocabulary(spec.vocabulary, column, key_type)
    if not len(words) and unknown < 0:
        raise OptionError(f"The vocabulary for column {column} is empty, so no value has an id. Pass unknown=.")
    hashes, buckets = hash_keys(words, 0).view(np.int64), 1 << (len(words) * 3 // 2).bit_length()
    if pa.types.is_integer(key_type):
        vocabulary = Vocabulary(_fill_slots(hashes, ids, buckets))
    else:
        offsets = offsets_from_sizes(pc.binary_length(words).to_numpy())
        start = np.frombuffer(words.buffers()[1], np.int64)[words.offset]
        text = np.frombuffer(words.buffers()[2] or b"", np.uint8)[start : start + offsets[-1]]
        vocabulary = Vocabulary(_fill_slots(hashes, np.arange(len(words)), buckets), offsets, text, ids)
    digest = hashlib.sha256(hashes.tobytes() + ids.tobytes()).hexdigest()
    return Coder(seed=0, buckets=buckets, vocabulary=vocabulary, unknown=unknown, digest=digest)


class CoderCache:
    """Makes a vocabulary's table once for each type of key, however many columns and specs share the vocabulary."""

    def __init__(self) -> None:
        self._coders: dict[object, tuple[Coder, object]] = {}

    def coder_for(self, spec: Category | Hashed, column: str, key_type: pa.DataType) -> Coder:
        options = (id(spec.vocabulary), spec.unknown) if isinstance(spec, Category) else (spec.buckets, spec.seed)
        if (key := (type(spec), repr(options), key_type)) not in self._coders:
            self._coders[key] = coder_for(spec, column, key_type), spec  # which keeps the vocabulary's id its own
        return self._coders[key][0]


def _fill_slots(hashes: Ints, values: Ints, buckets: int) -> Ints:
    """Insert all words at once. In order of bucket, each takes its bucket's slot, or the one after the last word's."""
    order, ranks = np.argsort(hashes & (buckets - 1), kind="stable"), np.arange(len(hashes))
    positions = np.maximum.accumulate((hashes[order] & (buckets - 1)) - ranks) + ranks
    slots = np.full((max(buckets, positions.max(initial=0) + 2), t.SLOT_FIELDS), -1)
    slots[positions, t.SLOT_HASH], slots[positions, t.SLOT_WORD] = hashes[order], values[order]
    return slots


def _check_vocabulary(vocabulary: Any, column: str, key_type: pa.DataType) -> tuple[pa.Array, Ints]:
    """Return the words, as int64, uint64 or large_binary, and their ids."""
    subject = f"The vocabulary for column {column}"
    if isinstance(vocabulary, str | bytes | set | frozenset) or not isinstance(vocabulary, Iterable):
        raise OptionTypeError(
            f"{subject} must be a list of values, or a dict from value to id; got a {type(vocabulary).__name__}. "
            "Dataset.vocabulary makes one."
        )
    is_integer, is_text = pa.types.is_integer(key_type), arrow_types.is_text(key_type)
    integer_type = pa.uint64() if key_type == pa.uint64() else pa.int64()
    word_type = integer_type if is_integer else pa.large_binary()
    try:
        words = _to_array(vocabulary, word_type)
        if len(words) and not (is_key(words.type) and pa.types.is_integer(words.type) == is_integer):
            raise pa.ArrowTypeError
        words = words.cast(word_type)
    except (pa.ArrowException, OverflowError):
        what = "integers" if is_integer else "strings" if is_text else "bytes"
        raise OptionTypeError(f"{subject} must hold {what} alone, since the column holds {str(key_type)!r}.") from None
    if not len(words):  # as `Dataset.vocabulary` gives for a column whose values are all rare or null
        return words, np.empty(0, np.int64)
    if words.null_count:
        raise OptionError(f"{subject} has a None. Nulls become unknown=, or the spec's fill=.")
    if len(counts := pc.value_counts(words)) < len(words):
        duplicate = counts.field("values").filter(pc.greater(counts.field("counts"), 1))[0].as_py()
        duplicate = duplicate.decode(errors="replace") if is_text else duplicate
        raise OptionError(f"{subject} has {duplicate!r} twice, so its id is unclear. Give each value once.")
    ids = np.array(list(vocabulary.values())) if isinstance(vocabulary, Mapping) else np.arange(len(words))
    if ids.dtype.kind not in "iu" or ids.ndim != 1 or not 0 <= ids.min() <= ids.max() <= _LARGEST_ID:
        raise OptionError(f"{subject} must give each value an id that is a whole number, 0 or more.")
    return words, ids.astype(np.int64)


def _to_array(words: Any, word_type: pa.DataType) -> pa.Array:
    """Convert the words in the type that they suggest. `word_type` is used only where inference falls short."""
    if isinstance(words, pa.Array | pa.ChunkedArray):
        return plain_keys(pa.chunked_array(getattr(words, "chunks", [words]), words.type).combine_chunks())
    values = words.tolist() if hasattr(words, "tolist") else list(words)
    try:
        array = pa.array(values)
    except OverflowError:  # pyarrow does not infer uint64
        array = pa.array(values, word_type)
    return array.cast(word_type).combine_chunks() if isinstance(array, pa.ChunkedArray) else array
