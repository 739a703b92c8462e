"""NGram: windows of consecutive rows within a row group. `gpuload.Windows` also crosses row groups."""

import itertools
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

from gpuload.errors import OptionError, OptionTypeError
from gpuload.petastorm.errors import NotSupportedError
from gpuload.petastorm.unischema import Unischema, UnischemaField, match_unischema_fields

_Field = UnischemaField | str


class NGram:
    """As `schema_fields` of `make_reader`, it makes that give `{offset: row}` for each window.

    Args:
        fields: for each offset, the fields or regular expressions that its row has.
        delta_threshold: the largest step in `timestamp_field` that a window may contain.
        timestamp_overlap: False starts a window only after the last timestamp of the one before.
    """

    def __init__(
        self,
        fields: dict[int, list[_Field]],
        delta_threshold: Any,
        timestamp_field: _Field,
        timestamp_overlap: bool = True,
    ) -> None:
        lists = list(fields.values()) if isinstance(fields, dict) else []
        if not lists or not all(isinstance(own, list) and all(isinstance(f, _Field) for f in own) for own in lists):
            raise OptionTypeError(f"fields must be a dict from offset to a list of fields or patterns; got {fields!r}.")
        if not isinstance(delta_threshold, numbers.Number):
            raise OptionTypeError(f"delta_threshold must be a number; got {delta_threshold!r}.")
        if not isinstance(timestamp_field, _Field):
            raise OptionTypeError(f"timestamp_field must be a field or a pattern; got {timestamp_field!r}.")
        if not isinstance(timestamp_overlap, bool):
            raise OptionTypeError(f"timestamp_overlap must be True or False; got {timestamp_overlap!r}.")
        self._fields: dict[int, list[Any]] = fields
        self._timestamp_field: Any = timestamp_field
        self._delta_threshold: Any = delta_threshold
        self.timestamp_overlap = timestamp_overlap

    @property
    def length(self) -> int:
        return max(self._fields) - min(self._fields) + 1

    @property
    def fields(self) -> dict[int, list[Any]]:
        return self._fields

    @property
    def delta_threshold(self) -> Any:
        return self._delta_threshold

    def resolve_regex_field_names(self, schema: Unischema) -> None:
        def resolved(fields: list[_Field]) -> list[UnischemaField]:
            patterns = [field for field in fields if isinstance(field, str)]
            return [field for field in fields if not isinstance(field, str)] + match_unischema_fields(schema, patterns)

        if len(clocks := resolved([self._timestamp_field])) != 1:
            raise OptionError(
                f"timestamp_field={self._timestamp_field!r} must match one field; it matches {len(clocks)}."
            )
        self._fields = {offset: resolved(fields) for offset, fields in self._fields.items()}
        self._timestamp_field = clocks[0]

    def get_field_names_at_timestep(self, timestep: int) -> list[str]:
        return [field.name for field in self._fields.get(timestep, [])]

    def get_field_names_at_all_timesteps(self) -> list[Any]:
        """As in Petastorm, these are the fields themselves."""
        return list(dict.fromkeys(itertools.chain(*self._fields.values())))

    def get_schema_at_timestep(self, schema: Unischema, timestep: int) -> Unischema:
        names = self.get_field_names_at_timestep(timestep)
        return schema.create_schema_view([field for name, field in schema.fields.items() if name in names])

    def form_ngram(self, data: Sequence[Mapping[str, Any]], schema: Unischema) -> list[dict[int, dict[str, Any]]]:
        wanted = {offset: self.get_field_names_at_timestep(offset) for offset in self._offsets}
        return [
            {
                offset: {k: v for k, v in data[row].items() if k in wanted[offset]}
                for row, offset in enumerate(wanted, at)
            }
            for at in self._starts([row[self._timestamp_field.name] for row in data], "the rows")
        ]

    def make_namedtuple(self, schema: Unischema, ngram_as_dicts: Mapping[int, Mapping[str, Any]]) -> dict[int, Any]:
        rows = ngram_as_dicts.items()
        return {offset: self.get_schema_at_timestep(schema, offset).make_namedtuple(**row) for offset, row in rows}

    @property
    def _offsets(self) -> range:
        return range(min(self._fields), max(self._fields) + 1)

    def _starts(self, times: Sequence[Any], where: object) -> list[int]:
        starts, since, length = list[int](), 0, self.length  # the first row after the latest gap
        for row, time in enumerate(times if len(times) >= length else ()):
            if row and length > 1:
                if time is None or times[row - 1] is None or not times[row - 1] <= time:
                    raise NotSupportedError(
                        f"NGram needs rows sorted by {self._timestamp_field.name!r}, but in {where} it goes from "
                        f"{times[row - 1]} to {time}. Sort them, or use gpuload.Windows with by=."
                    )
                since = row if time - times[row - 1] > self._delta_threshold else since
            start = row - length + 1
            if start >= since and (
                self.timestamp_overlap or not starts or times[start] > times[starts[-1] + length - 1]
            ):
                starts.append(start)
        return starts

    def __eq__(self, other: object) -> bool:
        def spelt(ngram: NGram) -> dict[int, set[Any]]:
            return {offset: set(fields) for offset, fields in ngram.fields.items()}

        return isinstance(other, NGram) and spelt(self) == spelt(other)
