import os
import threading

import pytest
import torch
from hypothesis import HealthCheck, settings

from gpuload.decode.arrow import reader
from gpuload.decode.arrow.decoder import ArrowDecoder
from gpuload.decode.pages.decoder import PageDecoder
from gpuload.finalizers import wait_for_dropped
from tests.support import write_shards

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# Hugging Face's client reads these when it is imported, which collecting a test may do. No test may reach the real Hub.
os.environ |= {"HF_ENDPOINT": "http://127.0.0.1:9", "HF_HUB_DISABLE_TELEMETRY": "1"}


@pytest.fixture(autouse=True)
def _no_launcher(monkeypatch):
    for name in ("RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture(autouse=True)
def _no_gpu_unless_marked(request, monkeypatch):
    """So that the other tests mean the same on every machine."""
    if not request.node.get_closest_marker("gpu"):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    """103 rows in two files of uneven row groups."""
    return write_shards(tmp_path_factory.mktemp("data"), [7, 1, 12, 3, 20], [15, 15, 10, 20])


@pytest.fixture
def loads(monkeypatch):
    """The slices that threads have decoded on the host. Set `loads.before` to run something ahead of each."""

    class Loads(list):
        before = None

        def clear(self):
            wait_for_dropped()  # a dropped loader may still be loading
            super().clear()

    wait_for_dropped()  # of earlier tests
    seen, lock = Loads(), threading.Lock()

    def recorded(real):
        def decode(self, shard_slice, *args, **options):
            if seen.before:
                seen.before(shard_slice)
            with lock:
                seen.append(shard_slice)
            return real(self, shard_slice, *args, **options)

        return decode

    monkeypatch.setattr(ArrowDecoder, "read_blocks", recorded(ArrowDecoder.read_blocks))
    monkeypatch.setattr(PageDecoder, "read_groups", recorded(PageDecoder.read_groups))
    return seen


@pytest.fixture
def opened(monkeypatch):
    """The row at which pyarrow began, each time that it opened a row group to decode it."""
    wait_for_dropped()  # of earlier tests
    starts, real = [], reader.open_slice

    def open_slice(shard_slice, *args):
        starts.append(shard_slice.start)
        return real(shard_slice, *args)

    monkeypatch.setattr(reader, "open_slice", open_slice)
    return starts
