"""Dividing a wide table into groups of columns, so that each is written while it is still in the CPU's cache."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from gpuload.columns.layout import Layout
from gpuload.columns.outputs import InputColumn, NumericOutput, Output


class ColumnGroup(NamedTuple):
    names: tuple[str, ...]  # of top-level columns
    inputs: list[InputColumn]
    numeric: dict[int, NumericOutput]  # by output number; a Stack here has only this group's columns
    objects: dict[int, InputColumn]


def group_columns(layout: Layout, numbers: Sequence[int], width: int = 32) -> list[ColumnGroup]:
    """Group the columns that the outputs with these numbers are made from."""
    outputs, all_numeric = {number: layout.outputs[number] for number in numbers}, layout.outputs_of(NumericOutput)
    numeric = {number: all_numeric[number] for number in numbers if number in all_numeric}
    objects = {number: one.inputs[0] for number, one in outputs.items() if number not in numeric and one.inputs}
    written = [column for output in numeric.values() for group in output.groups for column in group.inputs]
    groups = []
    for members in _members_by_group([*written, *objects.values()], _names_by_group(outputs.values(), width), width):
        inputs = list(dict.fromkeys(column for member in members for column in member.decoded))
        restricted = {number: _restricted(output, members) for number, output in numeric.items()}
        groups.append(
            ColumnGroup(
                names=tuple(dict.fromkeys(column.path[0] for column in inputs)),
                inputs=inputs,
                numeric={number: output for number, output in restricted.items() if output},
                objects={number: column for number, column in objects.items() if column in members},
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


def _members_by_group(members: list[InputColumn], names: list[list[str]], width: int) -> list[dict[InputColumn, None]]:
    """Put each column in the group of its name. A Crossed whose columns lie apart has them decoded again, together."""
    home = {name: number for number, group in enumerate(names) for name in group}
    groups, extra = [dict[InputColumn, None]() for _ in names], list[dict[InputColumn, None]]()
    for member in dict.fromkeys(members):
        homes = {home[column.path[0]] for column in member.decoded}
        if len(homes) == 1:
            groups[homes.pop()][member] = None
        elif extra and len({column for cross in (*extra[-1], member) for column in cross.crossed}) <= width:
            extra[-1][member] = None
        else:
            extra.append({member: None})
    return [group for group in (*groups, *extra) if group]


def _restricted(output: NumericOutput, members: Mapping[InputColumn, None]) -> NumericOutput | None:
    """Return `output` with only those casts that write `members`, or None if it has none."""
    groups = []
    for group in output.groups:
        if kept := [number for number, column in enumerate(group.inputs) if column in members]:
            groups.append(group.select(kept))
    return dataclasses.replace(output, groups=tuple(groups)) if groups else None
