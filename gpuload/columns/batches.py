"""The values in a batch that are not plain tensors."""

from typing import Any, NamedTuple, Self

import torch


class MaskedBatch(NamedTuple):
    """Values, and which of them were not null."""

    values: torch.Tensor
    mask: torch.Tensor  # true where the value was not null


class RaggedBatch(NamedTuple):
    """Lists of any length. List i is `values[offsets[i]:offsets[i + 1]]`."""

    values: torch.Tensor
    offsets: torch.Tensor


class PaddedBatch(NamedTuple):
    """Lists that are padded to one length, and their lengths without the padding."""

    values: torch.Tensor
    lengths: torch.Tensor

    @property
    def mask(self) -> torch.Tensor:
        """True where `values` is not padding. It is `[B, T]`, even if the values are `[B, T, F]`."""
        width = self.values.shape[self.lengths.ndim]
        return torch.arange(width, device=self.lengths.device) < self.lengths[..., None]


class LeftPaddedBatch(PaddedBatch):
    """The padding is on the left. The class says so, since trainers rebuild a named tuple from its fields alone."""

    __slots__ = ()

    @property
    def mask(self) -> torch.Tensor:
        # This does not call super(), which torch.compile cannot trace in a named tuple.
        width = self.values.shape[self.lengths.ndim]
        return torch.arange(width, device=self.lengths.device) >= width - self.lengths[..., None]


class JaggedBatch(NamedTuple):
    """The first arguments of TorchRec's `KeyedJaggedTensor`, so that `KeyedJaggedTensor(*batch)` makes one.

    The features lie one after the other. `lengths[k * stride + i]` is the length of sample i's list for `keys[k]`.
    """

    keys: list[str]
    values: torch.Tensor
    weights: torch.Tensor | None
    lengths: torch.Tensor
    offsets: torch.Tensor
    stride: int
    stride_per_key_per_rank: None
    stride_per_key: None
    length_per_key: list[int]  # TorchRec would otherwise wait for the GPU to learn these


class ValueList(list[Any]):
    """A list of Python values. It has a `to` method, so that Lightning does not search every item for tensors."""

    __slots__ = ()

    def to(self, *args: Any, **kwargs: Any) -> Self:
        return self


class BytesList:
    """A sequence of bytes. Loops over it work, but it has no `__iter__`, so that Lightning does not walk each byte."""

    __slots__ = ("_items",)

    def __init__(self, items: list[bytes | None]) -> None:
        self._items = items

    def __len__(self) -> int:
        return len(self._items)

    def __getitem__(self, index: Any) -> Any:
        return self._items[index]

    def __eq__(self, other: object) -> bool:
        return self._items == (other._items if isinstance(other, BytesList) else other)

    def __repr__(self) -> str:
        return f"<{len(self)} bytes values>"
