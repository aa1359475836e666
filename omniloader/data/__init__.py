"""Datasets, their schemas, and their lengths."""

from omniloader.data.chunked import ChunkedDataset
from omniloader.data.lengths import sequence_lengths
from omniloader.data.memory import DictTensorDataset, SequenceDataset
from omniloader.data.omni import OmniLoader
from omniloader.data.schema import DatasetSchema, TensorSpec, UnifiedSchema
from omniloader.data.token_file import TokenFile

__all__ = [
    "ChunkedDataset",
    "DatasetSchema",
    "DictTensorDataset",
    "OmniLoader",
    "SequenceDataset",
    "TensorSpec",
    "TokenFile",
    "UnifiedSchema",
    "sequence_lengths",
]
