"""From the `decoder` option to the load that this process runs."""

from collections.abc import Callable, Sequence
from threading import Event
from typing import Any

from gpuload.columns.layout import Layout
from gpuload.decode.arrow import ArrowDecoder
from gpuload.decode.blocks import Loaded, Piece
from gpuload.decode.footers import Footers
from gpuload.decode.load import HostLoad
from gpuload.device.base import Device
from gpuload.device.choose import install_hint, missing, why_staged
from gpuload.errors import DeviceError

# A load gives up early, with CancelledError, once the event is set.
Load = Callable[[Sequence[Piece], Event], Loaded]


def choose_load(layout: Layout, device: Device, decoder: str, lanes: int) -> Load:
    footers = Footers()
    host = HostLoad(layout, device, ArrowDecoder(footers, open_readers=lanes + 1))
    if decoder == "arrow":
        return host
    if device.name == "cpu":
        why: str | None = "it decodes on a GPU, and this loader's device is the CPU"
    else:
        why = why_staged() or missing("pylibcudf", "gpuload.decode.gpu_load")
    if not why:
        from gpuload.decode.gpu_load import GpuLoad

        gpu: Any = device
        return GpuLoad(layout, gpu, host, footers, insist=decoder == "cudf")
    if decoder == "cudf":
        raise DeviceError(
            f"decoder='cudf' cannot be had: {why}. Pass decoder='auto'; or, on a machine with a GPU, use "
            f"device='cuda' and run {install_hint()}."
        )
    return host
