"""The specs, with which users say how columns arrive in a batch. `resolve` checks them against the schema."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal

Name = str | tuple[str, ...]  # a tuple names a struct's field
Number = bool | int | float
Unit = Literal["s", "ms", "us", "ns"]


@dataclass(frozen=True)
class Category:
    """A string or integer column as int64 ids from a vocabulary. It may stand for a name in any other spec.

    Args:
        vocabulary: a list of values, whose ids are their positions in it, or a dict from value to id.
        unknown: the id of every other value, and of a null unless a spec around this one has a `fill`. Without it,
            a value that is not in the vocabulary is an error.
    """

    name: Name
    vocabulary: Iterable[Any] | Mapping[Any, int] = field(repr=False)
    _: KW_ONLY
    unknown: int | None = None

    def __post_init__(self) -> None:
        if isinstance(self.vocabulary, Iterator):  # it is read again for each loader, source and column
            object.__setattr__(self, "vocabulary", list(self.vocabulary))


@dataclass(frozen=True)
class Hashed:
    """A string or integer column as int64 ids below `buckets`. It may stand for a name in any other spec.

    An id is the XXH64 hash under `seed`, modulo `buckets`, of a string's bytes or of an integer's eight little-endian
    bytes.
    """

    name: Name
    buckets: int
    _: KW_ONLY
    seed: int = 0


@dataclass(frozen=True)
class Crossed:
    """Several string or integer columns, hashed together into int64 ids below `buckets`. Use it wherever `Hashed` fits.

    Starting from `seed`, each column in turn replaces the hash by XXH64, under the hash so far, of eight little-endian
    bytes: the XXH64 hash of the column's value under seed 0. An id is null if any of its values is.

    Lists are crossed value by value, so they must be equally long. A scalar is crossed with each value of its row.
    """

    names: str | Sequence[Name]
    buckets: int
    seed: int = 0


Ids = Category | Hashed | Crossed
Numeric = Name | Ids


@dataclass(frozen=True)
class Column:
    """One column as a tensor: `[B]` from scalars, `[B, K]` from fixed-size lists, `[B, *shape]` from tensors.

    Args:
        dtype: a name such as "float32", or a torch or NumPy type. A value that does not fit is an error.
        fill: what nulls become. Without one they are NaN in a float type, and an error in any other.
        mask: deliver a `MaskedBatch`, which says which values were not null.
        shape: read lists of one length, or nested lists of one shape, as `[B, *shape]`.
        unit: the unit of times, which is microseconds by default. A time with finer digits is an error.
    """

    name: Numeric
    _: KW_ONLY
    dtype: Any = None
    fill: Number | None = None
    mask: bool = False
    shape: int | Sequence[int] | None = None
    unit: Unit | None = None


@dataclass(frozen=True)
class Stack:
    """Scalar and fixed-size list columns side by side, as one `[B, F]` tensor.

    `names` is a glob, or a list of names and globs. Columns come in the order given. A glob's columns come in
    natural order of name, with `f2` before `f10`. `fill` may also be a dict from names and globs to numbers, which
    gives each column its own. The other arguments are those of `Column`.
    """

    names: Numeric | Sequence[Numeric]
    _: KW_ONLY
    dtype: Any = None
    fill: Number | Mapping[Any, Number | None] | None = None
    mask: bool = False
    unit: Unit | None = None


@dataclass(frozen=True)
class Ragged:
    """A list column as a `RaggedBatch`. A null list is empty. `fill` and `shape` are as in `Padded`."""

    name: "Numeric | Column | Stack | Ragged | Padded"  # only a group's rows can be a list of another spec
    _: KW_ONLY
    dtype: Any = None
    fill: Number | None = None
    shape: int | Sequence[int] | None = None
    unit: Unit | None = None


@dataclass(frozen=True)
class Padded:
    """A list column as a `PaddedBatch`, whose values are `[B, T]`, or `[B, T, F]` from lists of fixed-size lists.

    Args:
        length: T. By default it is the batch's longest list.
        max_length: cut longer lists to this length. Unlike with `length`, T is still the batch's longest list.
        multiple_of: round T up to a multiple of this.
        width_group: a name. The outputs that share it have the same T in each batch.
        value: the padding.
        side: where the padding goes.
        truncate: what to do with a list that is too long. True or "right" cuts off its end, and "left" its start.
            By default, `max_length` cuts off its end, and a list longer than `length` is an error.
        fill: what nulls inside lists become.
        shape: read inner lists that all have one length or shape, though their type does not say so.
    """

    name: "Numeric | Column | Stack | Ragged | Padded"
    _: KW_ONLY
    length: int | None = None
    max_length: int | None = None
    multiple_of: int = 1
    width_group: str | None = None
    value: Number = 0
    dtype: Any = None
    side: Literal["left", "right"] = "right"
    truncate: bool | Literal["left", "right"] = False
    fill: Number | None = None
    shape: int | Sequence[int] | None = None
    unit: Unit | None = None


@dataclass(frozen=True)
class Jagged:
    """Sparse features as one `JaggedBatch`, for TorchRec. A scalar is a list of one, and a null an empty list.

    Args:
        columns: a glob, a list of names and globs, or a dict from feature name to one column.
        fill: what nulls inside lists become.
        weights: for each feature, a column with one weight for each value. Name them in the same way as `columns`.
            They arrive as float32.
        max_length: cut longer lists to this length. A dict gives a length for some features, by name.
        truncate: "right" cuts off the end of such a list, and "left" its start.
    """

    columns: Numeric | Sequence[Numeric] | Mapping[str, Numeric]
    _: KW_ONLY
    dtype: Any = None
    fill: Number | None = None
    weights: Name | Sequence[Name] | Mapping[str, Name] | None = None
    max_length: int | Mapping[str, int] | None = None
    truncate: Literal["left", "right"] = "right"
    unit: Unit | None = None


@dataclass(frozen=True)
class Index:
    """Each sample's number in stored order, as int64; -1 marks the repeats that `pad_last` adds."""


@dataclass(frozen=True)
class Seed:
    """For each sample, a random int64 that depends on `seed`, the epoch and the sample, and nothing else.

    Seed a generator with it in `collate`, and augmentation repeats after a resume and at any world size.

    Args:
        bits: the values are below `2**bits`. NumPy's `RandomState` and `np.random.seed` take at most 32 bits.
    """

    _: KW_ONLY
    bits: int = 63


Spec = Column | Stack | Ragged | Padded | Jagged | Ids | Index | Seed
