"""The tensors inside whatever a user's function has returned."""

import copy
import dataclasses
from collections import deque
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from contextlib import suppress
from types import MappingProxyType, ModuleType, SimpleNamespace
from typing import Any

import torch

_DEPTH = 8  # an object may refer to a whole tokenizer, or to itself
_LEAVES = (str, bytes, int, float, type(None), type, ModuleType)


def moved(value: Any, move: Callable[[torch.Tensor], torch.Tensor], device: torch.device) -> Any:
    """`value` with each tensor moved: inside the standard containers and dataclasses, and by an object's own `to`."""
    if isinstance(value, torch.Tensor):
        return move(value)
    if isinstance(value, _LEAVES):
        return value
    if callable(getattr(value, "to", None)):  # which knows what must stay behind, as a PackedSequence's sizes must
        return value.to(device)
    if isinstance(value, tuple):
        own = [moved(item, move, device) for item in value]
        return type(value)._make(own) if hasattr(value, "_make") else type(value)(own)  # type: ignore[attr-defined]
    if isinstance(value, MutableMapping | list | deque):
        result = copy.copy(value)
        for key, item in list(value.items() if isinstance(value, Mapping) else enumerate(value)):
            result[key] = moved(item, move, device)
        return result
    if isinstance(value, Mapping):
        items = {key: moved(item, move, device) for key, item in value.items()}
        with suppress(TypeError):  # its class may want other arguments
            return type(value)(items)  # type: ignore[call-arg]
        return items
    if isinstance(value, SimpleNamespace):
        value = copy.copy(value)
        value.__dict__.update(moved(vars(value), move, device))
    elif dataclasses.is_dataclass(value):
        value = copy.copy(value)
        for field in dataclasses.fields(value):
            object.__setattr__(value, field.name, moved(getattr(value, field.name), move, device))
    return value


def tensors_in(value: Any) -> Iterator[torch.Tensor]:
    """Also those among the attributes of objects of any class."""
    level, seen = [value], dict[int, Any]()
    for _ in range(_DEPTH):
        below: list[Any] = []
        for own in level:
            if isinstance(own, _LEAVES) or id(own) in seen:
                continue
            seen[id(own)] = own
            if isinstance(own, torch.Tensor):
                yield own
            elif isinstance(own, dict | MappingProxyType | list | tuple | deque):
                below += own.values() if isinstance(own, Mapping) else own
            else:
                below += getattr(own, "__dict__", {}).values()
                slots = (name for kind in type(own).__mro__ for name in vars(kind).get("__slots__", ()))
                below += (getattr(own, name, None) for name in slots)
        level = below
