"""The recipes for Groups run from files to a trained model."""

import runpy

import pytest
import torch

from tests.support import ROOT

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def one_thread():
    """On a busy machine, threads that wait for each other make these tiny models many times slower."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.mark.parametrize(
    ("name", "least"),
    [
        ("predict_next_item", 0.8),  # a tenth of the events are random, and guessing gives 0.025
        ("learn_to_rank", 0.93),
    ],
)
def test_a_recipe_learns(name, least, tmp_path):
    torch.manual_seed(0)
    assert runpy.run_path(str(ROOT / "examples" / f"{name}.py"))["main"](tmp_path) > least
