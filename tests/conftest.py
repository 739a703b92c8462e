import threading

import pytest
from hypothesis import HealthCheck, settings

from gpuload.decode.load import HostLoad
from tests.support import write_shards

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _no_launcher(monkeypatch):
    for name in ("RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    """103 rows in two files of uneven row groups."""
    return write_shards(tmp_path_factory.mktemp("data"), [7, 1, 12, 3, 20], [15, 15, 10, 20])


@pytest.fixture
def loads(monkeypatch):
    """The pieces that threads have loaded. Set `loads.before` to run something ahead of each."""

    class Loads(list):
        before = None

    seen, lock, real = Loads(), threading.Lock(), HostLoad.blocks

    def blocks(self, piece, *args):
        if seen.before:
            seen.before(piece)
        with lock:
            seen.append(piece)
        return real(self, piece, *args)

    monkeypatch.setattr(HostLoad, "blocks", blocks)
    return seen
