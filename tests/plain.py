import torch


def plain(value):
    """A batch as Python values that are equal only if types, shapes and bits are."""
    if isinstance(value, torch.Tensor):
        return str(value.dtype), tuple(value.shape), value.cpu().flatten().view(torch.uint8).numpy().tobytes()
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, tuple):
        return type(value).__name__, [plain(item) for item in value]
    return list(value)
