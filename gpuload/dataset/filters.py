"""Filter: the `filters` option, which becomes an expression that is known to fit a schema."""

import functools
import hashlib
import pickle
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from gpuload.columns.fields import Fields
from gpuload.dataset import filter_keys
from gpuload.dataset.implied_terms import implied_terms
from gpuload.dataset.terms import Term, all_of, any_of
from gpuload.errors import OptionTypeError
from gpuload.parquet.selection import evaluate

# pyarrow has no other way to say which column an expression lacks.
_UNKNOWN_NAME = re.compile(r"No match for FieldRef\.(?:Nested\(FieldRef\.)?Name\((.*?)\)(?: in| FieldRef)", re.DOTALL)


class Filter:
    """A pyarrow expression, or lists of terms. A row passes those if it passes every term of at least one list."""

    def __init__(self, option: object) -> None:
        self.term_lists = [] if isinstance(option, pc.Expression) else _parse_term_lists(option)
        self._unbound = _to_expression(self.term_lists, None) if self.term_lists else option
        try:
            # The key that release 0.1.0 stored counts under. It can change with the release of pyarrow.
            self.legacy_key = hashlib.sha256(pickle.dumps(self._unbound, 4)).hexdigest()
        except pa.ArrowException:
            raise OptionTypeError("filters must name columns by their names, and not by their numbers.") from None

    @functools.cached_property
    def key(self) -> str:
        """What identifies the filter in an index file."""
        if self.term_lists:
            return filter_keys.key_of_terms(self.term_lists)
        return filter_keys.key_of_expression(self._unbound)

    def bind(self, schema: pa.Schema) -> tuple[pc.Expression, list[str]]:
        """Check the filter against `schema`. Return its expression, and the columns that it reads."""
        fields = Fields(schema)
        expression = _to_expression(self.term_lists, fields) if self.term_lists else self._unbound
        try:
            result_type = evaluate(expression, schema.empty_table()).type
        except pa.ArrowException as error:
            if unknown := _UNKNOWN_NAME.search(str(error)):
                fields.find(unknown[1])  # this raises, with a hint
            types = [f"{field.name!r} is {field.type}" for field in schema if field.name in str(expression)]
            hint = ", or a float16 column with a Python float" if "halffloat" in str(error) else ""
            raise OptionTypeError(
                f"filters cannot be applied: {_quote(expression)}, where {', '.join(types[:8])}. Compare each column "
                f"with a value of its own type{hint}. pyarrow said: {str(error).splitlines()[0][:300]!r}"
            ) from None
        if result_type != pa.bool_():
            raise OptionTypeError(
                f"filters must be true or false for a row, but {_quote(expression)} is {result_type}."
            )
        return expression, _columns_read(expression, schema)

    def conditions(self, schema: pa.Schema) -> list[list[tuple[str, str, pa.Array]]]:
        """Return lists of terms such that each row that passes meets all of one list, for a table's manifests.

        They are on whole columns, and have their values in the columns' own types. Other terms are left out.
        """
        types = dict(zip(schema.names, schema.types, strict=True))
        return [
            [
                (term.name, term.operator, values)
                for term in terms
                if term.name in types and (values := term.exact_values(types[term.name])) is not None
            ]
            for terms in self.term_lists or implied_terms(self._unbound)
        ]

    def bind_to_keys(self, key_types: Mapping[str, pa.DataType]) -> tuple[pc.Expression, pa.Schema] | None:
        """Bind the filter before any file is opened, when only the partition keys have known types.

        Terms on other columns are dropped, and in an expression those columns get the null type. Return the expression
        and that schema, or None if they do not fit each other.
        """
        types, expression = dict(key_types), self._unbound
        if self.term_lists:
            on_keys = [[term for term in terms if term.name in key_types] for terms in self.term_lists]
            try:
                expression = _to_expression(on_keys, Fields(pa.schema(key_types)))
            except OptionTypeError:
                return None
        while True:
            try:
                evaluate(expression, pa.schema(types).empty_table())
                return expression, pa.schema(types)
            except pa.ArrowException as error:
                if not (unknown := _UNKNOWN_NAME.search(str(error))) or unknown[1] in types:
                    return None
                types[unknown[1]] = pa.null()


def check_filters(option: object) -> Filter | None:
    """None and an empty list both mean that there is no filter."""
    return None if option is None or (isinstance(option, list | tuple) and not option) else Filter(option)


def _parse_term_lists(option: Any) -> list[list[Term]]:
    """Accept one term, a list of terms, or a list of such lists."""

    def is_term(item: object) -> bool:
        return isinstance(item, list | tuple) and len(item) == 3 and isinstance(item[1], str)

    def is_term_list(items: object) -> bool:
        return isinstance(items, list | tuple) and bool(items) and all(map(is_term, items))

    lists = [[option]] if is_term(option) else [option] if is_term_list(option) else option
    if not isinstance(lists, list | tuple) or not all(map(is_term_list, lists)):
        raise OptionTypeError(
            "filters must be a pyarrow expression, or a list of (column, operator, value) such as "
            f"[('day', '<', 23)], or a list of such lists; got {option!r}."
        )
    return [[Term.of(*term) for term in terms] for terms in lists]


def _to_expression(term_lists: list[list[Term]], fields: Fields | None) -> pc.Expression:
    """With `fields`, the terms' values are converted to the types of their columns."""
    return any_of(
        [all_of([term.expression(fields and fields.find(term.name)[1]) for term in terms]) for terms in term_lists]
    )


def _columns_read(expression: pc.Expression, schema: pa.Schema) -> list[str]:
    """pyarrow does not list an expression's columns, so find those without which it refuses the expression."""

    def suffice(fields: list[pa.Field]) -> bool:
        with suppress(pa.ArrowException):
            return evaluate(expression, pa.schema(fields).empty_table()) is not None
        return False

    text = str(expression)
    mentioned = [field for field in schema if field.name in text]
    if not suffice(mentioned):
        return list(schema.names)
    return [field.name for field in mentioned if not suffice([other for other in mentioned if other is not field])]


def _quote(expression: pc.Expression) -> str:
    return repr(" ".join(str(expression).split())[:300])
