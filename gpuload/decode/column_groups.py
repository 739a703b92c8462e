"""Dividing a wide table into groups of columns, so that each is written while it is still in the CPU's cache."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from gpuload.columns.layout import Layout
from gpuload.columns.outputs import CastGroup, InputColumn, NumericOutput, Output


class ColumnGroup(NamedTuple):
    names: tuple[str, ...]  # of top-level columns
    inputs: list[InputColumn]
    numeric: dict[int, NumericOutput]  # by output number; a Stack here has only this group's columns
    objects: dict[int, InputColumn]


def group_columns(layout: Layout, numbers: Sequence[int], width: int = 32) -> list[ColumnGroup]:
    """Group the columns that the outputs with these numbers are made from."""
    outputs, numeric = {number: layout.outputs[number] for number in numbers}, layout.outputs_of(NumericOutput)
    inputs = dict.fromkeys(column for output in outputs.values() for column in output.inputs)
    groups = []
    for names in _names_by_group(outputs.values(), width):
        members = set(names)
        fed = [number for number in numbers if any(column.path[0] in members for column in outputs[number].inputs)]
        groups.append(
            ColumnGroup(
                names=tuple(names),
                inputs=[column for column in inputs if column.path[0] in members],
                numeric={number: _restricted(numeric[number], members) for number in fed if number in numeric},
                objects={number: outputs[number].inputs[0] for number in fed if number not in numeric},
            )
        )
    return groups


def _names_by_group(outputs: Iterable[Output], width: int) -> list[list[str]]:
    """Each group is a pass over an output's memory, so an output is divided only if it is over twice a group's size."""
    groups: list[list[str]] = []
    placed: set[str] = set()
    for output in outputs:
        names = [name for name in dict.fromkeys(column.path[0] for column in output.inputs) if name not in placed]
        placed.update(names)
        if groups and len(groups[-1]) + len(names) <= width:
            groups[-1] += names
        else:
            size = 2 * width
            groups += [names[start : start + size] for start in range(0, len(names), size)]
    return groups


def _restricted(output: NumericOutput, names: set[str]) -> NumericOutput:
    """Return `output` with only those casts that read the columns `names`."""
    groups = []
    for group in output.groups:
        members = zip(group.inputs, group.widths, group.positions, strict=True)
        if kept := [member for member in members if member[0].path[0] in names]:
            groups.append(CastGroup(group.cast, *zip(*kept, strict=True)))
    return dataclasses.replace(output, groups=tuple(groups))
