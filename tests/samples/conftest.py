import pytest

from gpuload.decode import load, stretches


@pytest.fixture
def small_blocks(monkeypatch):
    """A few rows a block, so that samples cross blocks as they do in large row groups."""
    monkeypatch.setattr(load, "LOAD_BYTES", 100)
    monkeypatch.setattr(load, "_COLUMN_BYTES", 1)
    monkeypatch.setattr(stretches, "_SPARE_TOKENS", 0)
