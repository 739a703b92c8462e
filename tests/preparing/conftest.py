import pytest

from gpuload.preparing import prepare, tasks
from tests.preparing.support import TINY


@pytest.fixture
def tiny_limits(monkeypatch):
    """A few thousand rows then take as many runs, merges, files and row groups as terabytes would."""
    monkeypatch.setattr(prepare, "LIMITS", TINY)


@pytest.fixture
def ran(monkeypatch):
    """The names of the tasks that finish in this process. Set `ran.before` to run something ahead of each."""

    class Ran(list):
        before = None

    names, real = Ran(), tasks.run_task

    def run_task(job, name, task):
        if names.before:
            names.before(name)
        receipt = real(job, name, task)
        names.append(name)
        return receipt

    monkeypatch.setattr(tasks, "run_task", run_task)
    return names
