"""The rate of each row of a Sampled: one number for all, a column, or a dict from a column's values."""

import numbers
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpuload.arrays import Ints
from gpuload.columns.fields import Fields
from gpuload.columns.keys import is_key
from gpuload.columns.paths import ColumnPath, format_column
from gpuload.dataset.reading import ShardReader
from gpuload.dataset.scans import scan_column
from gpuload.digests import fields_beyond
from gpuload.errors import DataError, OptionError, OptionTypeError, quoted_list
from gpuload.parquet.footer import Footer
from gpuload.parquet.slices import ShardSlice
from gpuload_kernels.mixing import ONE, SHARE_BITS

_MOST_SAMPLES_PER_SHARD = 1 << 28  # A list of them is held with the shard's blocks, and takes 8 bytes for each.
_MOST_LISTED_LABELS = 4096


class RateSums(NamedTuple):
    """What counting needs of one shard."""

    whole: int
    fractions: int  # in units of 1 / ONE
    zeros: int  # the rows that are never drawn


class RateSpec(NamedTuple):
    """A row's *value* is its rate if `rates` is empty, and otherwise the position of its rate among them."""

    column: ColumnPath | None  # None if every row has the one rate
    labels: tuple[Any, ...]  # the dict's keys
    rates: tuple[float, ...]

    @classmethod
    def check(cls, fields: Fields, rate: object, by: object) -> "RateSpec":
        if isinstance(rate, Mapping):
            if by is None:
                raise OptionError("A dict of rates needs by=, the column whose values are its keys, such as 'label'.")
            plain = {_plain(label): _plain(own) for label, own in rate.items()}
            by_label = {label: _check_rate(f"The rate of {label!r}", own) for label, own in plain.items()}
            if not by_label:
                raise OptionError("The dict of rates is empty. Give a rate for each value, as in {0: 0.1, 1: 1}.")
            labels = tuple(sorted(by_label, key=repr))
            return cls(_check_labels(*fields.find(by)), labels, tuple(map(by_label.__getitem__, labels)))
        if by is not None:
            raise OptionError(f"by= goes with a dict of rates, such as {{0: 0.1, 1: 1}}, but rate is {rate!r}.")
        if isinstance(rate, str | tuple):
            return cls(_check_weights(*fields.find(rate)), (), ())
        if not isinstance(rate, numbers.Real):
            raise OptionTypeError(f"rate must be a number, a column's name or a dict; got {rate!r}.")
        return cls(None, (), (_check_rate("rate", rate),))

    def values_key(self) -> list[object]:
        """Identify what `read_values` returns."""
        return [self.column, list(map(repr, self.labels)), *fields_beyond(self, "column", "labels", "rates")]

    def describe(self) -> str:
        if not self.column:
            return f"{self.rates[0]:.9g}"
        if not self.labels:
            return format_column(self.column)
        pairs = [f"{label!r}: {rate:.9g}" for label, rate in zip(self.labels[:8], self.rates, strict=False)]
        more = f" and {len(self.labels) - len(pairs)} more" if len(self.labels) > len(pairs) else ""
        return f"{{{', '.join(pairs)}{more}}}, by={format_column(self.column)}"

    def read_values(self, reader: ShardReader, shard: ShardSlice, footer: Footer) -> Any:
        """Return the value of each of a shard's rows, in few bytes. Raise DataError if a row has no valid rate."""
        assert self.column
        convert = self._label_numbers if self.labels else self._weights
        return np.concatenate([convert(array, shard) for array in scan_column(reader, shard, footer, self.column)])

    def of_rows(self, values: Any, rows: int) -> Ints:
        """Return each row's rate, in units of 1 / ONE. `values` is None if there is no column."""
        if not self.rates:
            return _to_fixed_point(values)
        rates = _to_fixed_point(np.array(self.rates))
        return np.full(rows, rates[0]) if values is None else rates.take(values)

    def sums(self, values: Any, shard: ShardSlice) -> RateSums:
        if not self.rates:
            rates, rows = values, np.broadcast_to(1, len(values))
        elif values is None:
            rates, rows = np.array(self.rates), np.array([shard.shard_rows])
        else:
            rates, rows = np.array(self.rates), np.bincount(values, minlength=len(self.rates))
        if (expected := float((rates * rows).sum(dtype=np.float64))) > _MOST_SAMPLES_PER_SHARD:
            raise DataError(
                f"The rates of {shard} add up to {expected:.3g} samples, and a row group can give at most "
                f"{_MOST_SAMPLES_PER_SHARD:,}. A rate is the number of times that a row is drawn in an epoch, so "
                "scale the rates down."
            )
        fixed = _to_fixed_point(rates)
        whole = int(((fixed >> SHARE_BITS) * rows).sum())
        return RateSums(whole, fractions=int((fixed * rows).sum()) - whole * ONE, zeros=int(rows[fixed == 0].sum()))

    def _label_numbers(self, array: pa.Array, shard: ShardSlice) -> Any:
        assert self.column
        present, indices = _encode(array)
        positions = {label: position for position, label in enumerate(self.labels)}
        unknown = len(self.labels)
        found = np.array([positions.get(label, unknown) for label in present], np.min_scalar_type(unknown)).take(
            indices
        )
        if found.max() == unknown:
            raise DataError(
                f"Column {format_column(self.column)} has the value {present[indices[found.argmax()]]!r} in {shard}, "
                f"but the dict has rates only for {quoted_list(self.labels)}. Add a rate for it: 1 keeps its rows, "
                "and 0 drops them."
            )
        return found

    def _weights(self, array: pa.Array, shard: ShardSlice) -> Any:
        assert self.column
        array = array.dictionary_decode() if isinstance(array, pa.DictionaryArray) else array
        weights = array if array.type == pa.float32() else array.cast(pa.float64(), safe=False)
        values = weights.to_numpy(zero_copy_only=False)  # a null becomes NaN
        if not (is_valid := np.isfinite(values) & (values >= 0)).all():
            bad = array[int(is_valid.argmin())]
            raise DataError(
                f"A rate must be a finite number, 0 or more, but column {format_column(self.column)} has "
                f"{bad if bad.is_valid else 'a null'} in {shard}. Drop such rows with filters=, or give them a rate "
                "with Dataset.map."
            )
        return values


def _encode(array: pa.Array) -> tuple[Sequence[Any], Any]:
    """Return a list that has all the array's values, and the position of each row's value in it."""
    if pa.types.is_integer(array.type) and not array.null_count:  # the usual label needs no hashing
        values = array.to_numpy()
        if values.min() >= 0 and (largest := int(values.max())) < _MOST_LISTED_LABELS:
            return range(largest + 1), values.astype(np.intp)
    encoded = array if isinstance(array, pa.DictionaryArray) else pc.dictionary_encode(array)
    present = [*encoded.dictionary.to_pylist(), None]
    return present, encoded.indices.cast(pa.int64()).fill_null(len(present) - 1).to_numpy()


def _to_fixed_point(rates: Any) -> Ints:
    """Round up, so that no positive rate becomes 0. Scaling by a power of two is exact."""
    return np.asarray(np.ceil(rates * ONE).astype(np.int64))


def _plain(value: Any) -> Any:
    """Turn a scalar of Arrow, NumPy or torch into Python's own."""
    if isinstance(value, pa.Scalar):
        return value.as_py()
    return value.item() if getattr(value, "shape", None) == () else value


def _check_rate(name: str, rate: object) -> float:
    wanted = f"{name} must be a number from 0 to {_MOST_SAMPLES_PER_SHARD:,}; got {rate!r}."
    if isinstance(rate, bool) or not isinstance(rate, numbers.Real):
        raise OptionTypeError(wanted)
    if not 0 <= float(rate) <= _MOST_SAMPLES_PER_SHARD:
        raise OptionError(wanted)
    return float(rate)


def _check_labels(path: ColumnPath, stored: pa.DataType) -> ColumnPath:
    if not (is_key(stored) or pa.types.is_date(stored) or stored in (pa.bool_(), pa.float32(), pa.float64())):
        raise OptionTypeError(
            f"by takes a column of numbers, strings, bools or dates, but {format_column(path)} is {str(stored)!r}."
        )
    return path


def _check_weights(path: ColumnPath, stored: pa.DataType) -> ColumnPath:
    if not (pa.types.is_integer(stored) or pa.types.is_floating(stored) or pa.types.is_decimal(stored)):
        raise OptionTypeError(
            f"A column of rates holds numbers, but {format_column(path)} is {str(stored)!r}. For a rate for each of "
            "its values, pass a dict as rate, and the column as by=."
        )
    return path
