"""SubsetSpec: the filters and splits that lead from a source's files to one data set."""

import functools
import hashlib
import itertools
import json
import math
import operator
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from numbers import Real
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from gpuload import checks
from gpuload.columns import roles, times
from gpuload.columns.fields import Fields
from gpuload.columns.keys import is_key
from gpuload.columns.paths import format_column
from gpuload.dataset.filters import Filter
from gpuload.dataset.mapped_selection import MappedCondition, MappedSelection
from gpuload.dataset.partitions import KeyTypes
from gpuload.dataset.terms import all_of
from gpuload.dataset.transform_trial import MappedTable
from gpuload.errors import OptionError, OptionTypeError
from gpuload.parquet.selection import HashRange, Selection
from gpuload.plan.order import hash_key
from gpuload.transform.chain import TransformChain
from gpuload.transform.spec import BoundTransform


class MappedSubset(NamedTuple):
    """Filters and splits on the columns that the data set had after some of its transforms."""

    steps: tuple[BoundTransform, ...]
    schema: pa.Schema  # that they leave
    subset: "SubsetSpec"
    digest: str | None = None  # of the transforms as they were when they chose the rows; None without a version

    def condition(self) -> MappedCondition:
        selection = self.subset.selection(self.schema)
        return MappedCondition(TransformChain.giving(selection.reads, self.steps), selection)


@dataclass(frozen=True)
class SubsetSpec:
    initial_filter: Filter | None = None  # the Dataset's `filters`, which also decide what files the schema comes from
    later_filters: tuple[Filter, ...] = ()  # from calls of `filter`
    hash_ranges: tuple[HashRange, ...] = ()  # from calls of `split`
    key_types: KeyTypes = ()  # the Dataset's `partition_types`, which decide what values filters and splits see
    mapped: tuple[MappedSubset, ...] = ()  # from calls of `filter` and `split` on columns that transforms compute

    def index_keys(self) -> list[str]:
        """Return its key in an index file, followed by the one that release 0.1.0 used if that differs.

        It has no key if its rows depend on a transform that has no version.
        """
        if not all(part.digest for part in self.mapped):
            return []
        return list(dict.fromkeys(self._key(operator.attrgetter(name)) for name in ("key", "legacy_key")))

    def _key(self, key_of: Callable[[Filter], str]) -> str:
        parts: list[object] = [
            self.initial_filter and key_of(self.initial_filter),
            list(map(key_of, self.later_filters)),
            [[part.key, part.seed, part.low, part.high] for part in self.hash_ranges],
        ]
        if self.key_types:
            parts.append([(key, str(arrow_type)) for key, arrow_type in self.key_types])
        parts += [[part.digest, part.subset._key(key_of)] for part in self.mapped]
        return hashlib.sha256(json.dumps(parts).encode()).hexdigest()

    def selection(self, schema: pa.Schema) -> Selection:
        """Check the filters against `schema`, and combine them with the splits."""
        bound = [row_filter.bind(schema) for row_filter in (self.initial_filter, *self.later_filters) if row_filter]
        reads = {name for _, names in bound for name in names} | {part.key[0] for part in self.hash_ranges}
        expression = all_of([expression for expression, _ in bound]) if bound else None
        _check_casts_of_times(expression, schema)
        conditions = tuple(part.condition() for part in self.mapped)
        reads.update(name for condition in conditions for name in condition.transform.reads)
        make = functools.partial(MappedSelection, conditions=conditions) if conditions else Selection
        return make(
            expression=expression,
            hash_ranges=self.hash_ranges,
            reads=tuple(name for name in schema.names if name in reads),
            mixed_keys=tuple(field.name for field in schema if roles.role_of(field) == roles.MIXED_KEY),
        )

    def filter(self, table: MappedTable, row_filter: Filter) -> "SubsetSpec":
        """Return the subset of these rows that pass a filter on the columns of `table`."""
        if not table.steps or not table.chain(row_filter.bind(table.info.schema)[1]):
            return self._with_filter(row_filter)
        earlier, latest = self._split_off_mapped(table)
        return earlier._with_mapped(table, latest._with_filter(row_filter))

    def split(self, table: MappedTable, key: object, fractions: Sequence[object], seed: object) -> list["SubsetSpec"]:
        """Check the arguments of `Dataset.split`, and return a subset for each fraction."""
        schema, seed = table.info.schema, checks.check_int("seed", seed, 0, 2**64 - 1)
        if not table.chain(Fields(schema).find(key)[0][:1]):
            return self._split(schema, key, fractions, _independent_seed(seed, [one.subset for one in self.mapped]))
        earlier, latest = self._split_off_mapped(table)
        seed = _independent_seed(seed, [earlier, *(one.subset for one in earlier.mapped)])
        return [earlier._with_mapped(table, part) for part in latest._split(schema, key, fractions, seed)]

    def _with_filter(self, row_filter: Filter) -> "SubsetSpec":
        return replace(self, later_filters=(*self.later_filters, row_filter))

    def _split_off_mapped(self, table: MappedTable) -> tuple["SubsetSpec", "SubsetSpec"]:
        """Separate what already selects by the computed columns of `table`, so that its transforms run only once."""
        if self.mapped and len(self.mapped[-1].steps) == len(table.steps):
            return replace(self, mapped=self.mapped[:-1]), self.mapped[-1].subset
        return self, SubsetSpec()

    def _with_mapped(self, table: MappedTable, subset: "SubsetSpec") -> "SubsetSpec":
        part = MappedSubset(table.steps, table.info.schema, subset)
        if (transform := part.condition().transform).is_versioned:
            part = part._replace(digest=transform.digest())
        return replace(self, mapped=(*self.mapped, part))

    def _split(self, schema: pa.Schema, key: object, fractions: Sequence[object], seed: int) -> list["SubsetSpec"]:
        path, key_type = Fields(schema).find(key)
        if not (is_key(key_type) or key_type in (pa.date32(), pa.bool_())):
            raise OptionTypeError(
                f"split takes a key of integers, strings or dates, but column {format_column(path)} is "
                f"{str(key_type)!r}."
            )
        numbers = [float(item) for item in fractions if isinstance(item, Real) and 0 <= float(item) <= 1]
        if len(numbers) < len(fractions) or not math.isclose(sum(numbers), 1, abs_tol=1e-6):
            raise OptionError(f"fractions must be numbers that add up to 1, such as [0.9, 0.1]; got {list(fractions)}.")
        # A second split by the same hash divides the first one's range. Starting afresh would skew its parts.
        whole = HashRange(path, seed, low=0, high=2**64)
        whole = next((part for part in self.hash_ranges if (part.key, part.seed) == (path, whole.seed)), whole)
        others = tuple(part for part in self.hash_ranges if part != whole)
        totals = itertools.accumulate(Fraction(repr(number)) for number in numbers[:-1])
        inner_bounds = (whole.low + int((whole.high - whole.low) * min(total, Fraction(1))) for total in totals)
        return [
            replace(self, hash_ranges=(*others, whole._replace(low=low, high=high)))
            for low, high in itertools.pairwise([whole.low, *inner_bounds, whole.high])
        ]


def _independent_seed(seed: int, others: Sequence[SubsetSpec]) -> int:
    """A transform may have copied the key of another split. Hashed with the same seed, it would skew the parts."""
    taken = {part.seed for subset in others for part in subset.hash_ranges}
    while seed in taken:
        seed = hash_key("split", seed)
    return seed


def _check_casts_of_times(expression: pc.Expression | None, schema: pa.Schema) -> None:
    """Filters see times in their stored unit, with all their digits. As plain integers, those would be ambiguous."""
    for name in re.findall(r"cast\(([^(]*?), \{to_type=int", str(expression)):
        if name in schema.names and (stored := schema.field(name).type) != (
            usual := times.type_with_unit(stored, "us")
        ):
            raise OptionError(
                f"filters cast {name!r} to an integer, whose unit would depend on the files: here it is "
                f"{str(stored)!r}. Compare it with a time, or cast it to {str(usual)!r} first."
            )
