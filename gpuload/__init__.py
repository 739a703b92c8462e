"""Parquet to shuffled PyTorch tensors, on the GPU or the CPU, with exact restarts.

The names below, `gpuload.cluster.launch` and `gpuload.petastorm` are the public interface. Other submodules are
internal, and any release may change them.
"""

import importlib
from typing import TYPE_CHECKING

from gpuload.columns.batches import JaggedBatch, MaskedBatch, PaddedBatch, RaggedBatch
from gpuload.columns.specs import Category, Column, Hashed, Index, Jagged, Padded, Ragged, Seed, Stack
from gpuload.dataset.dataset import Dataset
from gpuload.errors import Error, LoaderWarning
from gpuload.loader.loader import Loader
from gpuload.pipeline.stats import Stats
from gpuload.preparing.prepare import prepare
from gpuload.samples.mix import Mix
from gpuload.samples.packed import Packed
from gpuload.samples.windows import Windows
from gpuload.transform.spec import Transform
from gpuload.version import __version__ as __version__

__all__ = [
    "Category",
    "Column",
    "Dataset",
    "Error",
    "Hashed",
    "Index",
    "Jagged",
    "JaggedBatch",
    "Loader",
    "LoaderWarning",
    "MaskedBatch",
    "Mix",
    "Packed",
    "Padded",
    "PaddedBatch",
    "Ragged",
    "RaggedBatch",
    "Seed",
    "Stack",
    "Stats",
    "Transform",
    "Windows",
    "prepare",
]

if TYPE_CHECKING:
    from gpuload import cluster as cluster
else:

    def __getattr__(name):
        if name == "cluster":  # on first use, since it imports Dask
            return importlib.import_module("gpuload.cluster")
        raise AttributeError(f"module 'gpuload' has no attribute {name!r}")
