"""Parquet to shuffled PyTorch tensors, on the GPU or the CPU, with exact restarts.

The names below are the public interface. Submodules are internal, and any release may change them.
"""

from gpuload.columns.batches import MaskedBatch, PaddedBatch, RaggedBatch
from gpuload.columns.specs import Column, Index, Padded, Ragged, Stack
from gpuload.dataset.dataset import Dataset
from gpuload.errors import Error, LoaderWarning
from gpuload.loader import Loader
from gpuload.pipeline.stats import Stats

__version__ = "0.1.0"

__all__ = [
    "Column",
    "Dataset",
    "Error",
    "Index",
    "Loader",
    "LoaderWarning",
    "MaskedBatch",
    "Padded",
    "PaddedBatch",
    "Ragged",
    "RaggedBatch",
    "Stack",
    "Stats",
]
