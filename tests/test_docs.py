"""The code in the docs runs."""

import inspect
import operator
import re

import pytest

import gpuload as gl
from tests.support import ROOT

MANUAL = sorted((ROOT / "docs").glob("*.md"))
PAGES = [ROOT / name for name in ("README.md", "CHANGELOG.md", "CONTRIBUTING.md", "benchmarks/README.md")] + MANUAL


def page_id(page):
    return str(page.relative_to(ROOT))


def examples_on(page):
    """The blocks marked `python` run. Those marked `py` are fragments, apart from the guide's setup."""
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)


def test_the_readme_example_runs_as_pasted_into_an_empty_folder(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (example,) = examples_on(ROOT / "README.md")
    exec(example, {})
    assert capsys.readouterr().out.splitlines() == ["torch.Size([200, 2])"] * 5 + ["2"]


@pytest.mark.parametrize("page", [page for page in MANUAL if examples_on(page)], ids=page_id)
def test_the_examples_on_a_page_train_after_the_guides_setup(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    batches, names = [], {}
    exec(re.search(r"```py\n(.*?)```", (ROOT / "docs/guide.md").read_text(), re.DOTALL)[1], names)
    names["train_step"] = batches.append
    for example in examples_on(page):
        exec(example, names)
    assert batches


@pytest.mark.parametrize("page", PAGES, ids=page_id)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)", page.read_text()):
        target = page.parent / (path or page.name)
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", own).replace(" ", "-") for own in headings], path


def test_the_reference_has_every_public_name_with_its_true_signature():
    page = (ROOT / "docs/reference.md").read_text()
    name = rf"(?:[A-Z]|cluster\.|{'|'.join(filter(str.islower, gl.__all__))})[\w.]*"
    given = dict(re.findall(rf"`({name})(\([^`]*\))?`", page))
    given |= re.findall(rf"`({name})(\([^`]*\))`", page)
    kinds = "Loader", "Dataset", "Packed", "Buckets", "Windows", "Groups", "Mix"
    members = [f"{kind}.{name}" for kind in kinds for name in dir(getattr(gl, kind)) if name[0] != "_"]
    assert {*gl.__all__, *members, "cluster.launch"} - set(given) == set()
    for name in filter(given.get, given):
        found = inspect.signature(operator.attrgetter(name)(gl)).parameters.values()
        is_shown = "**" in given[name]  # some methods take other keywords only to refuse them helpfully
        kept = (own for own in found if own.name != "self" and (is_shown or own.kind != own.VAR_KEYWORD))
        bare = [own.replace(annotation=own.empty) for own in kept]
        assert name + given[name] == name + str(inspect.Signature(bare))
