"""The code in the docs runs."""

import re

import numpy as np
import pytest

import gpuload as gl
from tests.support import ROOT, write

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("page", [page for page in PAGES if "```python\n" in page.read_text()], ids=lambda p: p.name)
def test_the_code_on_a_page_trains_on_something(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "clicks").mkdir()
    numbers = {name: np.arange(50) for name in ("dense_0", "dense_1", "cat_0", "label")}
    write(tmp_path / "clicks", numbers | {"tokens": [[1, 2]] * 50, "title": ["a"] * 50})
    batches = []
    names = {"gl": gl, "train_step": batches.append, "checkpoint": {}}
    for code in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL):
        exec(code, names)
    assert batches


@pytest.mark.parametrize("page", PAGES, ids=lambda p: p.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
