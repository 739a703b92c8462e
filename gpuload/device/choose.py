"""From the `device` option to a device, importing CUDA libraries only once a GPU is to be used."""

import functools
import importlib
import re

import torch

from gpuload.device.base import Device
from gpuload.device.cpu import CPU
from gpuload.device.staged import StagedDevice
from gpuload.errors import DeviceError, OptionError, warn


def device_name(option: object) -> str:
    """The option as text. This touches no CUDA."""
    name = f"cuda:{option}" if type(option) is int else str(option)
    if not re.fullmatch(r"auto|(cpu|cuda)(:[0-9]+)?", name):
        raise OptionError(f"device must be 'auto', 'cpu', 'cuda' or 'cuda:N'; got {option!r}.")
    return "cpu" if name.startswith("cpu") else name


def choose_device(name: str) -> Device:
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return CPU
    if not torch.cuda.is_available():
        why = (
            "torch sees no GPU. Check nvidia-smi and CUDA_VISIBLE_DEVICES"
            if torch.version.cuda
            else f"torch {torch.__version__} is a build without CUDA. Install one with it "
            "(pip install --force-reinstall torch)"
        )
        raise DeviceError(f"device={name!r} cannot be had: {why}, or pass device='cpu'.")
    index = int(name.partition(":")[2] or torch.cuda.current_device())
    if index >= torch.cuda.device_count():
        raise DeviceError(
            f"device={name!r} cannot be had: torch sees {torch.cuda.device_count()} GPUs, from 0."
        )
    return _gpu(index)


def missing(*modules: str) -> str | None:
    """Why one of `modules` cannot be imported, or None if all can."""
    for module in modules:
        try:
            importlib.import_module(module)
        except Exception as error:  # a broken CUDA install raises all sorts
            return f"{module} cannot be imported: {error}"
    return None


def install_hint() -> str:
    major = "12" if (torch.version.cuda or "").startswith("12") else "13"
    return f'pip install ".[cuda{major}]" in a clone of gpuload'


@functools.cache
def _gpu(index: int) -> Device:
    """One for the process, since torch keeps freed memory for the stream that it was used on."""
    if why := missing("numba_cuda", "gpuload.device.cuda"):
        warn(
            f"Batches are made on the CPU and then copied to the GPU ({why}). To go faster: {install_hint()}."
        )
        return StagedDevice(index)
    from gpuload.device.cuda import CudaDevice

    return CudaDevice(index)
