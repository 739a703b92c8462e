"""Each part imports only from those above it, there is no circle of imports, and heavy libraries stay in place."""

import ast
import graphlib
from collections import Counter

import pytest

from tests.support import ROOT

LAYERS = """version errors checks threads finalizers arrays digests storage plan device columns parquet
    transform decode cluster dataset preparing cache gather serving samples pipeline loader __init__ petastorm
    selftest cli __main__"""
PATHS = [*(ROOT / "gpuload").rglob("*.py"), *(ROOT / "kernels").rglob("*.py")]
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removeprefix("kernels."): ast.parse(path.read_text())
    for path in PATHS
}


def imports(module):
    """Every name that a module imports, even inside a function or only for type checking."""
    for node in ast.walk(MODULES[module]):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def imported_modules(module):
    """Those of this project, without packages' __init__ files, which only export."""
    return {found for name in imports(module) for found in (name, name.rpartition(".")[0]) if found in MODULES}


@pytest.mark.parametrize("part", sorted({name.split(".")[1] for name in MODULES if name.startswith("gpuload.")}))
def test_a_part_imports_only_from_above(part):
    order = LAYERS.split().index
    for module in (name for name in MODULES if f"{name}.".startswith(f"gpuload.{part}.")):
        for other in imported_modules(module):
            assert not other.startswith("gpuload.") or order(other.split(".")[1]) <= order(part), module


def test_no_modules_import_each_other_in_a_circle():
    graph = {module: imported_modules(module) for module in MODULES}
    assert "gpuload.decode.chain" in graph["gpuload.samples.kind"]
    graphlib.TopologicalSorter(graph).prepare()


@pytest.mark.parametrize(
    ("library", "homes"),
    [
        ("dask", ("gpuload.cluster.",)),
        # The last three only annotate.
        (
            "distributed",
            ("gpuload.cluster.", "gpuload.dataset.dataset", "gpuload.loader.loader", "gpuload.preparing.prepare"),
        ),
        ("pylibcudf", ("gpuload.decode.cudf.",)),
    ],
)
def test_a_heavy_library_stays_in_its_package(library, homes):
    users = [module for module in MODULES if any(name.split(".")[0] == library for name in imports(module))]
    assert users
    assert [module for module in users if not module.startswith(homes)] == []


def test_kernels_stand_alone():
    used = {
        name.split(".")[0] for module in MODULES if module.startswith("gpuload_kernels") for name in imports(module)
    }
    assert "numba" in used
    assert not used & {"gpuload", "torch", "pyarrow"}


def test_no_two_classes_share_a_name():
    names = Counter(node.name for tree in MODULES.values() for node in tree.body if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []
