"""Finding the simple terms that a pyarrow expression implies, so that a table's manifests can prune by them."""

import itertools
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from gpuload.dataset.filter_keys import expression_nodes
from gpuload.dataset.terms import Term

_OPERATORS = {"equal": "==", "not_equal": "!=", "less": "<", "less_equal": "<=", "greater": ">", "greater_equal": ">="}
_MIRRORED = {"==": "==", "!=": "!=", "<": ">", "<=": ">=", ">": "<", ">=": "<="}
_MOST_LISTS = 64


class _Call(NamedTuple):
    function: str
    arguments: list[object]  # calls, the names of columns, arrays of one literal, and None for a struct's field
    options: pa.StructArray | None


def implied_terms(expression: pc.Expression) -> list[list[Term]]:
    """Every row that passes `expression` passes all the terms of one of the lists. Other rows may do so too."""
    with suppress(pa.ArrowException, LookupError, StopIteration, TypeError, ValueError):  # as in another pyarrow
        nodes = iter(expression_nodes(expression))
        return _term_lists(_parse(*next(nodes), nodes))
    return [[]]


def _parse(tag: str, content: object, nodes: Iterator[tuple[str, object]]) -> object:
    """Parse the expression that starts with this node, and goes on in `nodes`."""
    if tag in ("literal", "field_ref"):
        return content
    if tag == "nested_field_ref":
        for _ in range(int(str(content))):
            _parse(*next(nodes), nodes)
        return None
    if tag != "call":
        raise ValueError(tag)
    arguments, options = [], None
    while (node := next(nodes))[0] != "end":
        if node[0] == "options":
            options = node[1]
        else:
            arguments.append(_parse(*node, nodes))
    return _Call(str(content), arguments, options)


def _term_lists(node: object) -> list[list[Term]]:
    match node:
        case _Call("and" | "and_kleene", [left, right]):
            lefts, rights = _term_lists(left), _term_lists(right)
            if len(lefts) * len(rights) > _MOST_LISTS:
                return min(lefts, rights, key=len)
            return [first + second for first, second in itertools.product(lefts, rights)]
        case _Call("or" | "or_kleene", [left, right]):
            return _term_lists(left) + _term_lists(right)
        case _Call(function, [str(name), pa.Array() as value]) if function in _OPERATORS and not value.null_count:
            return [[Term.of(name, _OPERATORS[function], value[0])]]
        case _Call(function, [pa.Array() as value, str(name)]) if function in _OPERATORS and not value.null_count:
            return [[Term.of(name, _MIRRORED[_OPERATORS[function]], value[0])]]
        case _Call("is_in", [str(name)], pa.StructArray() as options):
            return [[Term.of(name, "in", options.field("value_set")[0].values)]]
        case _Call("is_valid", [str(name)]):
            return [[Term.of(name, "!=", None)]]
        case _Call("is_null", [str(name)], pa.StructArray() as options) if not options.field("nan_is_null")[0].as_py():
            return [[Term.of(name, "==", None)]]
    return [[]]
