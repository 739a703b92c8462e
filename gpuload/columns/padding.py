"""Checking how lists are padded and cut, and that a padding or a fill fits its output."""

from collections.abc import Iterable
from typing import Any

from gpuload import checks
from gpuload.columns.casts import to_storage
from gpuload.columns.outputs import (
    ListOutput,
    Output,
    Padding,
)
from gpuload.columns.paths import ColumnPath, format_column
from gpuload.columns.specs import Padded
from gpuload.errors import OptionError, OptionTypeError, quoted_list


def check_fits(key: ColumnPath, option: str, value: object, dtype: str) -> Any:
    """Return an option's value as kernels store a `dtype`."""
    if (stored := to_storage(value, dtype)) is None:
        raise OptionError(
            f"{option}={value!r} does not fit {format_column(key)}, which is {dtype}. Choose another value, or a "
            "dtype=."
        )
    return stored


def check_padding(key: ColumnPath, spec: Padded, dtype: str) -> Padding:
    length = None if spec.length is None else checks.check_int("length", spec.length, 1)
    max_length = None if spec.max_length is None else checks.check_int("max_length", spec.max_length, 1)
    multiple_of = checks.check_int("multiple_of", spec.multiple_of, 1)
    truncate = checks.check_choice("truncate", spec.truncate, (False, True, "left", "right"))
    if truncate and not (length or max_length):
        raise OptionError(f"truncate={truncate!r} needs a length= or a max_length= to cut {format_column(key)} to.")
    if not isinstance(spec.width_group, str | None):
        raise OptionTypeError(f"width_group must be a name, such as 'pair'; got {spec.width_group!r}.")
    if length and (max_length or spec.width_group is not None):
        option = "max_length" if max_length else "width_group"
        raise OptionError(f"length= fixes the width of {format_column(key)}, so it cannot have {option}= too.")
    if length and length % multiple_of:
        raise OptionError(f"length={length} of {format_column(key)} is not a multiple of multiple_of={multiple_of}.")
    side = checks.check_choice("side", spec.side, ("right", "left"))
    value = check_fits(key, "value", spec.value, dtype)
    return Padding(
        length=length,
        value=int(value.view(f"i{value.itemsize}")),
        left=side == "left",
        truncate="left" if truncate == "left" else "right" if truncate or max_length else None,
        max_length=max_length,
        multiple_of=multiple_of,
        width_group=spec.width_group,
    )


def check_width_groups(outputs: Iterable[Output]) -> None:
    multiples: dict[str, dict[str, int]] = {}  # by group and output
    for output in outputs:
        if isinstance(output, ListOutput) and output.padding and output.padding.width_group is not None:
            multiples.setdefault(output.padding.width_group, {})[output.key[0]] = output.padding.multiple_of
    for group, members in multiples.items():
        if len(members) == 1:
            raise OptionError(
                f"Only {quoted_list(members)} has width_group={group!r}. Give the same name to each Padded that must "
                "have its width."
            )
        if len(set(members.values())) > 1:
            raise OptionError(f"{quoted_list(members)} share width_group={group!r}, so they need one multiple_of=.")
