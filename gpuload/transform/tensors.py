"""Recognising torch's values without importing torch, which would cost each of `prepare`'s worker processes seconds."""

import sys
from typing import Any


def is_torch(value: object, class_name: str = "Tensor") -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), class_name, ()))


def tensor_to_numpy(tensor: Any) -> Any:
    return (tensor.float() if tensor.dtype == sys.modules["torch"].bfloat16 else tensor).numpy(force=True)
