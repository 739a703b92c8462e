"""Parquet to shuffled PyTorch tensors, on the GPU or the CPU, with exact restarts.

The names below, `gpuload.cluster.launch` and `gpuload.petastorm` are the public interface. Other submodules are
internal, and any release may change them.
"""

import importlib
from typing import TYPE_CHECKING

from gpuload.version import __version__ as __version__

__all__ = [
    "Buckets",
    "Category",
    "Column",
    "Crossed",
    "CumulativeLengths",
    "Dataset",
    "Error",
    "Groups",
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
    "Sampled",
    "Seed",
    "Stack",
    "Stats",
    "Transform",
    "Windows",
    "prepare",
    "to_batch",
    "to_examples",
    "transformers_inputs",
]

if TYPE_CHECKING:
    from gpuload import cluster as cluster
    from gpuload.columns.batches import JaggedBatch, MaskedBatch, PaddedBatch, RaggedBatch
    from gpuload.columns.specs import Category, Column, Crossed, Hashed, Index, Jagged, Padded, Ragged, Seed, Stack
    from gpuload.dataset.dataset import Dataset
    from gpuload.errors import Error, LoaderWarning
    from gpuload.loader.loader import Loader
    from gpuload.pipeline.model_inputs import to_examples, transformers_inputs
    from gpuload.pipeline.stats import Stats
    from gpuload.preparing.prepare import prepare
    from gpuload.samples.buckets import Buckets
    from gpuload.samples.groups import Groups
    from gpuload.samples.mix import Mix
    from gpuload.samples.packed import Packed
    from gpuload.samples.packed_gather import CumulativeLengths
    from gpuload.samples.sampled import Sampled
    from gpuload.samples.windows import Windows
    from gpuload.serving.to_batch import to_batch
    from gpuload.transform.spec import Transform
else:
    _MODULES = (
        *("columns.batches", "columns.specs", "dataset.dataset", "errors", "loader.loader", "pipeline.stats"),
        *("preparing.prepare", "samples.mix", "samples.packed", "samples.sampled", "samples.windows", "transform.spec"),
        *("pipeline.model_inputs", "samples.buckets", "samples.groups", "samples.packed_gather"),
        "serving.to_batch",
    )

    def __getattr__(name):
        """Import on first use. torch takes seconds, and the worker processes of `prepare` do not need it."""
        if name == "cluster":  # apart from the rest, since it imports Dask
            return importlib.import_module("gpuload.cluster")
        if name not in __all__:
            raise AttributeError(f"module 'gpuload' has no attribute {name!r}")
        for module in (importlib.import_module(f"gpuload.{path}") for path in _MODULES):
            globals().update({public: value for public, value in vars(module).items() if public in __all__})
        return globals()[name]

    def __dir__():
        return sorted({*globals(), *__all__, "cluster"})
