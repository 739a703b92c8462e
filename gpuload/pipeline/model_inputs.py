"""Collate functions for Hugging Face's `transformers`. They use only torch, so they work without that package."""

import itertools
from collections.abc import Mapping
from typing import Any

import torch

from gpuload.columns.batches import BytesList, LeftPaddedBatch, PaddedBatch, RaggedBatch
from gpuload.errors import ColumnError, DataError, OptionTypeError, quoted_list
from gpuload.samples.packed_columns import IGNORED_LABEL
from gpuload.samples.packed_format import BOUNDARY_NAMES

_LOSS_MASKS = ("loss_mask", "completion_mask", "assistant_masks")  # the last two are TRL's names


def transformers_inputs(batch: Mapping[str, Any]) -> dict[str, Any]:
    """Turn a batch from `Padded`, `Buckets` or `Packed` into the arguments of a model, for `model(**batch)`.

    The batch needs "input_ids". Without "labels" or "label", the labels are the tokens, as a causal model takes them.
    Labels ignore padding, and the tokens where a "loss_mask", "completion_mask" or "assistant_masks" is 0. In a packed
    batch, no token attends to or is predicted from another example. Other outputs are passed on.
    """
    inputs = {"labels" if name == "label" and "labels" not in batch else name: value for name, value in batch.items()}
    if "input_ids" not in inputs:
        raise ColumnError(
            f"transformers_inputs needs the output 'input_ids', but the batch has {quoted_list(batch)}. Name the "
            "tokens so in the loader, as in columns={'input_ids': ...}."
        )
    if ragged := [name for name, value in inputs.items() if isinstance(value, RaggedBatch)]:
        raise OptionTypeError(
            f"transformers_inputs needs lists of one width, but {ragged[0]!r} is ragged. Give the loader "
            f"columns={{{ragged[0]!r}: Padded(...)}}, or use Buckets or Packed."
        )
    inputs.update({name: _at_least_one_wide(one) for name, one in inputs.items() if isinstance(one, PaddedBatch)})
    tokens = inputs["input_ids"]
    inputs.setdefault("labels", tokens)
    is_ignored = _from_padded(inputs) if isinstance(tokens, PaddedBatch) else _from_packed(inputs)

    inputs["input_ids"] = inputs["input_ids"].long()
    for name in (name for name in _LOSS_MASKS if name in inputs):
        is_ignored.append(_is_zero(name, inputs.pop(name), inputs["labels"], "label"))
    if isinstance(labels := inputs["labels"], torch.Tensor) and not labels.is_floating_point():
        inputs["labels"] = labels.long()
    for mask in is_ignored:
        inputs["labels"] = inputs["labels"].masked_fill(mask, IGNORED_LABEL)
    return inputs


def to_examples(batch: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Turn a batch of rows into a dict of plain Python values for each row, as Hugging Face's collators take them."""
    columns = (_by_row(name, value) for name, value in batch.items())
    return [dict(zip(batch, row, strict=True)) for row in zip(*columns, strict=True)]


def _from_padded(inputs: dict[str, Any]) -> list[torch.Tensor]:
    """Replace each padded list by its tensor, and add the attention mask. Return masks of the labels to ignore."""
    tokens, labels = inputs["input_ids"], inputs["labels"]
    for name in (name for name in ("labels", "attention_mask", *_LOSS_MASKS) if name in inputs):
        if isinstance(inputs[name], PaddedBatch) and type(inputs[name]) is not type(tokens):
            raise OptionTypeError(f"'input_ids' and {name!r} are padded on different sides. Give them the same side=.")
    inputs.update({name: value.values for name, value in inputs.items() if isinstance(value, PaddedBatch)})
    is_real = tokens.mask
    if "attention_mask" in inputs:  # the stored lists may have padding of their own
        is_real = is_real & ~_is_zero("attention_mask", inputs["attention_mask"], is_real, "token")
    inputs["attention_mask"] = is_real.long()

    if is_left := isinstance(tokens, LeftPaddedBatch):
        inputs["position_ids"] = (inputs["attention_mask"].cumsum(-1) - 1).clamp(min=0)

    if not isinstance(labels, PaddedBatch):
        return []
    is_ignored = [~(is_real if labels is tokens else labels.mask)]
    if labels is tokens or (is_left and labels.values.shape == is_real.shape):
        is_ignored.append(_comes_after(~is_real))  # such a token would be predicted from padding
    return is_ignored


def _from_packed(inputs: dict[str, Any]) -> list[torch.Tensor]:
    """Say where the examples start, for every kind of attention. Return masks of the labels to ignore."""
    if not all(name in inputs for name in BOUNDARY_NAMES.values()):
        options = ", ".join(f"{option}={name!r}" for option, name in BOUNDARY_NAMES.items())
        raise OptionTypeError(
            "transformers_inputs cannot tell where the examples in 'input_ids' end. Deliver rows with Padded. If you "
            f"call it from a collate function of your own on a Packed, give that {options}."
        )
    is_first = inputs["position_ids"] == 0
    is_ignored = [is_first | (inputs.pop("segments") < 0)]
    inputs["seq_idx"] = is_first.flatten().cumsum(0, dtype=torch.int32).sub_(1).view_as(is_first)  # for convolutions
    # Models keep packed examples apart by their positions, but only if they have no attention mask and no cache.
    if "attention_mask" in inputs:
        is_ignored.append(is_padding := inputs.pop("attention_mask") == 0)
        if (_comes_after(is_padding) & ~is_padding & ~is_first).any():
            raise DataError(
                "An example's 'attention_mask' has a 0 before a 1, and in a packed batch its tokens would attend to "
                "that padding. Store the examples without padding, or use Buckets."
            )
    starts, longest = inputs.pop("cu_seqlens")
    inputs.update(
        use_cache=False, cu_seq_lens_q=starts, cu_seq_lens_k=starts, max_length_q=longest, max_length_k=longest
    )
    return is_ignored


def _at_least_one_wide(lists: PaddedBatch) -> PaddedBatch:
    """Buckets puts empty lists together, and a model cannot take a tensor without columns."""
    rows, width, *item_shape = lists.values.shape
    return lists if width else type(lists)(lists.values.new_zeros(rows, 1, *item_shape), lists.lengths)


def _comes_after(mask: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.pad(mask[..., :-1], (1, 0))


def _is_zero(name: str, mask: Any, masked: Any, item: str) -> Any:
    """Say where a mask is 0. It must have a value for each `item` of `masked`."""
    if mask.shape != masked.shape:
        raise OptionTypeError(
            f"{name!r} has the shape {list(mask.shape)}, but the {item}s have {list(masked.shape)}. It needs a value "
            f"for each {item}, so pad and cut both alike."
        )
    return mask == 0


def _by_row(name: str, value: Any) -> list[Any]:
    if isinstance(value, RaggedBatch):
        values = value.values.tolist()
        return [values[start:stop] for start, stop in itertools.pairwise(value.offsets.tolist())]
    if isinstance(value, PaddedBatch):
        rows = zip(value.values.tolist(), value.lengths.tolist(), strict=True)
        is_left = isinstance(value, LeftPaddedBatch)
        return [row[len(row) - length :] if is_left else row[:length] for row, length in rows]
    if isinstance(value, Mapping):
        return to_examples(value)
    if isinstance(value, torch.Tensor):
        return value.tolist()
    if isinstance(value, list | BytesList):
        return list(value[:])
    raise OptionTypeError(f"to_examples cannot divide {name!r}, a {type(value).__name__}, by row. Use its bare name.")
