"""Shuffles a reader's rows or row groups, and divides them into batches of one size."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from gpuload.columns.batches import ValueList
from gpuload.errors import DataError, OptionTypeError
from gpuload.gather.garbage import postponed_collections

Columns = dict[str, Any]  # Each is a tensor, or a NumPy array if its values cannot be a tensor.

NUMERIC_KINDS = "biufc"  # the values of `numpy.dtype.kind` that torch can hold
_NUMPY_COMPATIBLE_DTYPES = {
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.float32, torch.float64),
}
_SINGLE_THREAD_VALUES = 8192  # For this many values or fewer, torch does not wake its other threads.


def num_rows(columns: Columns) -> int:
    return int(next(iter(columns.values())).shape[0])


def shuffle_rows(groups: Iterable[Sequence[Any]], capacity: int) -> Iterator[Any]:
    """Yield the rows at random from a buffer that holds at least `capacity` of them until the input ends.

    This uses NumPy's global generator.
    """
    buffer = list[Any]()

    def draw(count: int) -> Iterator[Any]:
        for fraction in np.random.random(count).tolist():
            position = int(fraction * len(buffer))
            buffer[position], buffer[-1] = buffer[-1], buffer[position]
            yield buffer.pop()

    for group in groups:
        buffer += group
        if len(buffer) > capacity:
            yield from draw(len(buffer) - capacity)
    yield from draw(len(buffer))


def shuffle_columns(groups: Iterable[Columns], capacity: int) -> Iterator[Columns]:
    """Do what `shuffle_rows` does, for whole columns and with torch's global generator.

    Many rows are drawn at once, so that each row is copied only a few times.
    """
    buffer, buffered_rows = list[Columns](), 0
    for group in groups:
        buffer.append(group)
        buffered_rows += num_rows(group)
        if buffered_rows > capacity * 3 // 2:
            combined, order = concatenate(buffer), torch.randperm(buffered_rows, device="cpu")
            buffer, buffered_rows = [take(combined, order[:capacity])], capacity
            # Rebinding both names frees the unshuffled rows while this generator is suspended.
            group, combined = take(combined, order[capacity:]), {}
            yield group
    if buffer:
        yield take(concatenate(buffer), torch.randperm(buffered_rows, device="cpu"))


def rebatch(groups: Iterable[Columns], batch_size: int) -> Iterator[Columns]:
    """Yield the same rows in batches of `batch_size`. The last batch may be shorter."""
    pending, pending_rows = list[Columns](), 0
    for group in groups:
        rows = num_rows(group)
        head = min(rows, (batch_size - pending_rows) % batch_size)  # These rows complete the pending batch.
        full_batches, tail = divmod(rows - head, batch_size)
        sizes = [size for size in (head, *[batch_size] * full_batches, tail) if size]
        # One call splits a whole column, which matters when there are hundreds of columns.
        with postponed_collections(len(group) * len(sizes)):
            parts = zip(*[_split(column, sizes) for column in group.values()], strict=True)
        for size, part in zip(sizes, parts, strict=True):
            pending.append(dict(zip(group, part, strict=True)))
            if (pending_rows := pending_rows + size) == batch_size:
                yield _with_value_lists(concatenate(pending))
                pending, pending_rows = [], 0
    if pending:
        yield _with_value_lists(concatenate(pending))


def take(columns: Columns, rows: torch.Tensor) -> Columns:
    """Return a copy of the rows with these indices."""
    indices = rows.numpy()

    def take_column(column: Any) -> Any:
        if not isinstance(column, torch.Tensor):
            return column[indices]
        if _can_use_numpy(column):
            return torch.from_numpy(column.numpy().take(indices, 0, mode="wrap"))  # faster than checking each index
        return column.index_select(0, rows.to(column.device))

    return {name: take_column(column) for name, column in columns.items()}


def concatenate(parts: list[Columns]) -> Columns:
    if len(parts) == 1:
        return parts[0]
    return {
        name: _concatenate_tensors(name, [part[name] for part in parts])
        if isinstance(column, torch.Tensor)
        else _concatenate_arrays([part[name] for part in parts])
        for name, column in parts[0].items()
    }


def ragged_column_error(name: str) -> OptionTypeError:
    return OptionTypeError(
        f"Column {name!r} has lists of unequal lengths, or nulls, so it is no tensor. Give DataLoader a collate_fn, "
        "even them out in a TransformSpec, or use gpuload.Loader with Ragged or Padded."
    )


def rounded_integer_error(name: str, dtype: object) -> DataError:
    return DataError(
        f"Column {name!r} has nulls in some row groups or lists, which make it {dtype}, and an integer that this "
        "cannot hold exactly. Use gpuload.Loader with fill=."
    )


def _can_use_numpy(tensor: torch.Tensor) -> bool:
    """Return whether NumPy can copy this tensor. We prefer that, as torch's threads spin on the cores that decode."""
    return (
        tensor.is_cpu
        and tensor.dtype in _NUMPY_COMPATIBLE_DTYPES
        and type(tensor) is torch.Tensor
        and not tensor.requires_grad
    )


def _concatenate_arrays(arrays: list[Any]) -> Any:
    if all(array.dtype.kind in "Mm" for array in arrays) and len({array.dtype for array in arrays}) > 1:
        # Times after the year 2262 keep their stored unit, and would overflow in the nanoseconds of the others.
        coarse_dtype = next(array.dtype for array in arrays if np.datetime_data(array.dtype)[0] != "ns")
        coarse = [array.astype(coarse_dtype) for array in arrays]
        if all(
            np.array_equal(converted.astype(original.dtype), original, equal_nan=True)
            for converted, original in zip(coarse, arrays, strict=True)
        ):
            return np.concatenate(coarse)
        return np.fromiter(itertools.chain(*arrays), object)
    return np.concatenate(arrays)


def _concatenate_tensors(name: str, tensors: list[Any]) -> torch.Tensor:
    first = tensors[0]
    if first.numel() > _SINGLE_THREAD_VALUES and all(
        _can_use_numpy(tensor) and tensor.dtype == first.dtype and tensor.shape[1:] == first.shape[1:]
        for tensor in tensors
    ):
        return torch.from_numpy(np.concatenate([tensor.numpy() for tensor in tensors]))
    try:
        combined = torch.cat(tensors)
    except (RuntimeError, TypeError) as error:
        if any(tensor.shape[1:] != first.shape[1:] for tensor in tensors):
            raise ragged_column_error(name) from error
        raise
    # A row group with nulls holds its integers as floats, and torch.cat then converts those of the others too.
    for tensor in tensors:
        if (
            tensor.dtype != combined.dtype
            and not tensor.is_floating_point()
            and not tensor.to(combined.dtype).to(tensor.dtype).equal(tensor)
        ):
            raise rounded_integer_error(name, combined.dtype)
    return combined


def _split(column: Any, sizes: list[int]) -> Sequence[Any]:
    if isinstance(column, torch.Tensor):
        return column.split_with_sizes(sizes)
    return np.split(column, np.cumsum(sizes[:-1], dtype=int))


def _with_value_lists(batch: Columns) -> Columns:
    """Replace each array that is not numeric with a list. A `transform_fn` may leave numbers as arrays."""
    if np.ndarray not in set(map(type, batch.values())):
        return batch
    return batch | {
        name: ValueList(column.tolist() if column.dtype.kind in "OU" else column)
        for name, column in batch.items()
        if isinstance(column, np.ndarray) and column.dtype.kind not in NUMERIC_KINDS
    }
