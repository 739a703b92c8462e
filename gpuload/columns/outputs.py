"""The outputs of a batch: what a spec becomes once it has been checked against the schema.

Each type of output knows its size, and which method writes it into a block and delivers it in a batch. Other code
calls these methods, or selects outputs with `Layout.outputs_of`, and does not ask an output for its type.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np

from gpuload.arrays import Ints
from gpuload.columns.casts import storage_dtype
from gpuload.columns.coders import Coder
from gpuload.columns.paths import ColumnPath
from gpuload.columns.table_info import TableInfo
from gpuload_kernels import tables as t

_PADDING_GUESS = 8  # a batch's longest list over the average one; this only sizes chunks
# Footers cannot say how large a Python value is, and making one holds the GIL. High guesses keep such chunks short.
_STRING_BYTES_GUESS, _NESTED_BYTES_GUESS = 512, 8192


class Conversion(NamedTuple):
    """What the host does to a decoded column before it is written into a block."""

    unit: str | None = None  # the unit that times are converted to, or "D" for dates
    checks_digits: bool = False  # whether a decimal with more digits than a float64 keeps is an error
    inner_sides: tuple[int, ...] = ()  # the lengths of the lists inside lists, which are flattened
    stored_shape: tuple[int, ...] = ()  # this and `permutation` describe a tensor that is stored in another order
    permutation: tuple[int, ...] = ()
    spelled_key: str | None = None  # a partition key whose text is hashed as the number that it spells, if it does

    @property
    def changes_values(self) -> bool:
        """Whether it does more than flatten lists."""
        return any(self._replace(inner_sides=()))


class InputColumn(NamedTuple):
    """A column or struct field that an output is made from, and how a decoder must present it."""

    path: ColumnPath
    form: Literal["scalar", "list", "object"]
    dtype: str = ""  # of its numbers
    coder: Coder | None = None  # which turns its values into ids
    conversion: Conversion | None = None
    # A Crossed is made from these columns of hashes, and no decoder sees it. It has the path of one with its form.
    crossed: tuple["InputColumn", ...] = ()

    @property
    def decoded(self) -> tuple["InputColumn", ...]:
        """The columns that a decoder must give for this one."""
        return self.crossed or (self,)


class CastGroup(NamedTuple):
    """Inputs of one output that have the same form and type, so that one kernel launch can write them all."""

    cast: t.Cast
    inputs: tuple[InputColumn, ...]
    widths: tuple[int, ...]  # each input's number of values in a row
    positions: tuple[int, ...]  # where each input starts in the output's row
    fills: tuple[Any, ...] = ()  # each input's own fill, as kernels store it, unless all have the cast's

    def select(self, members: Sequence[int]) -> "CastGroup":
        """Return the group of only those inputs with the numbers `members`."""
        by_input: list[Any] = [self.inputs, self.widths, self.positions, self.fills]
        return CastGroup(self.cast, *(items and tuple(items[i] for i in members) for items in by_input))


class Padding(NamedTuple):
    length: int | None  # None pads to the batch's longest list
    value: int  # the bits of the padding value, as a signed integer
    left: bool
    truncate: Literal["left", "right"] | None
    max_length: int | None = None  # only without a `length`, and always with `truncate`
    multiple_of: int = 1
    width_group: str | None = None

    @property
    def limit(self) -> int | None:
        """No list in a batch is longer than this."""
        return self.length or self.max_length

    def widths(self, longest: Ints) -> Ints:
        """Return each batch's width, given its longest list after cutting."""
        if self.length:
            return np.full_like(longest, self.length)
        return -(-longest // self.multiple_of) * self.multiple_of


class OutputWriter(Protocol):
    """Writes decoded columns into blocks. `number` is always the output's position in the layout."""

    def write_dense(self, number: int, output: "DenseOutput") -> None: ...

    def write_lists(self, number: int, output: "ListOutput") -> None: ...


class OutputDeliverer(Protocol):
    """Gathers an output for one chunk. Each method returns the output's value in each batch of that chunk."""

    def dense(self, number: int, output: "DenseOutput") -> list[Any]: ...

    def lists(self, number: int, output: "ListOutput") -> list[Any]: ...

    def jagged(self, output: "JaggedFeature") -> list[Any]: ...

    def objects(self, number: int, output: "ObjectOutput") -> list[Any]: ...

    def sample_numbers(self, number: int, output: "SampleNumberOutput") -> list[Any]: ...

    def source_numbers(self) -> list[Any]: ...


@dataclass(frozen=True)
class Output(ABC):
    key: ColumnPath  # its name in a batch; a struct's field lies in a nested dict
    inputs: tuple[InputColumn, ...]  # what decoders must give for it

    @abstractmethod
    def deliver(self, number: int, deliverer: OutputDeliverer) -> list[Any]:
        """Return this output's value in each batch of a chunk."""

    def block_bytes(self, info: TableInfo) -> float:
        """Estimate the size of one row in a block."""
        return 0

    def batch_bytes(self, info: TableInfo) -> float:
        """Estimate the size of one row in a batch."""
        return 8

    def describe(self) -> str:
        """Say what its values are. The sources of a Mix must agree on this."""
        return ""


@dataclass(frozen=True)
class NumericOutput(Output):
    """An output whose values lie in a block's own buffers, on the loader's device."""

    dtype: str
    groups: tuple[CastGroup, ...]

    @property
    def itemsize(self) -> int:
        return storage_dtype(self.dtype).itemsize

    @abstractmethod
    def write(self, number: int, writer: OutputWriter) -> None: ...


@dataclass(frozen=True)
class DenseOutput(NumericOutput):
    """The output of a Column or a Stack: every row has the same shape."""

    shape: tuple[int, ...]
    width: int  # the number of values in a row
    mask: bool

    def write(self, number: int, writer: OutputWriter) -> None:
        writer.write_dense(number, self)

    def deliver(self, number: int, deliverer: OutputDeliverer) -> list[Any]:
        return deliverer.dense(number, self)

    def block_bytes(self, info: TableInfo) -> float:
        return self.width * (self.itemsize + self.mask)

    batch_bytes = block_bytes

    def describe(self) -> str:
        return f"{self.dtype}, shape {list(self.shape)}" if self.shape else self.dtype


@dataclass(frozen=True)
class ListOutput(NumericOutput):
    """The output of a Ragged or a Padded. Blocks hold the lists without padding, and their offsets count items."""

    padding: Padding | None
    item_shape: tuple[int, ...] = field(default=(), kw_only=True)  # `(F,)` if each item is itself a list of F values

    @property
    def column(self) -> InputColumn:
        """The column whose lists it holds."""
        return self.groups[0].inputs[0]

    @property
    def item_width(self) -> int:
        return math.prod(self.item_shape)

    @property
    def item_bytes(self) -> int:
        return self.item_width * self.itemsize

    @property
    def longest_allowed(self) -> int | None:
        """The length above which a list is an error. Writing a block checks this, and gathering relies on it."""
        return self.padding.length if self.padding and not self.padding.truncate else None

    def write(self, number: int, writer: OutputWriter) -> None:
        writer.write_lists(number, self)

    def deliver(self, number: int, deliverer: OutputDeliverer) -> list[Any]:
        return deliverer.lists(number, self)

    def block_bytes(self, info: TableInfo) -> float:
        return info.values_of(self.column.path) * self.itemsize + 8

    def batch_bytes(self, info: TableInfo) -> float:
        if not (padding := self.padding):
            return self.block_bytes(info)
        if padding.length:
            return padding.length * self.item_bytes
        longest = min(self.block_bytes(info) * _PADDING_GUESS, (padding.max_length or math.inf) * self.item_bytes)
        return longest + (padding.multiple_of - 1) * self.item_bytes

    def describe(self) -> str:
        return f"lists of {self.dtype}" + (f", shape {list(self.item_shape)}" if self.item_shape else "")


@dataclass(frozen=True)
class JaggedFeature(ListOutput):
    """One column of a Jagged. In a block it is like any other list. In a batch, all that share a key are joined."""

    name: str
    is_weight: bool
    max_length: int | None = None
    keeps_end: bool = False  # whether a longer list loses its start, rather than its end

    def deliver(self, number: int, deliverer: OutputDeliverer) -> list[Any]:
        return deliverer.jagged(self)

    def batch_bytes(self, info: TableInfo) -> float:
        return self.block_bytes(info) + 8 * (1 + t.SPAN_FIELDS)


@dataclass(frozen=True)
class ObjectOutput(Output):
    """Python values, such as strings. They stay in Arrow arrays on the host until they are gathered."""

    value_type: Literal["text", "bytes", "other"]

    def deliver(self, number: int, deliverer: OutputDeliverer) -> list[Any]:
        return deliverer.objects(number, self)

    def block_bytes(self, info: TableInfo) -> float:
        return info.bytes_of(self.inputs[0].path)

    def batch_bytes(self, info: TableInfo) -> float:
        return max(self.block_bytes(info), _NESTED_BYTES_GUESS if self.value_type == "other" else _STRING_BYTES_GUESS)

    def describe(self) -> str:
        return self.value_type


@dataclass(frozen=True)
class SampleNumberOutput(Output):
    """The output of an Index, or of a Seed, which is a hash of the index and the epoch."""

    is_seed: bool
    seed_bits: int = 63

    def deliver(self, number: int, deliverer: OutputDeliverer) -> list[Any]:
        return deliverer.sample_numbers(number, self)


@dataclass(frozen=True)
class SourceNumberOutput(Output):
    """Which source of a Mix each sample comes from."""

    def deliver(self, number: int, deliverer: OutputDeliverer) -> list[Any]:
        return deliverer.source_numbers()
