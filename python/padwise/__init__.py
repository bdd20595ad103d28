"""Padded tensors straight from Arrow lists."""

from padwise._batch import Batch
from padwise._collator import Collator, pad_batch
from padwise._dataset import Dataset
from padwise._errors import DataError
from padwise._loader import Loader
from padwise._masking import MaskedLM
from padwise._sampler import BatchSampler
from padwise._stream import Stream

__all__ = [
    "Batch",
    "BatchSampler",
    "Collator",
    "DataError",
    "Dataset",
    "Loader",
    "MaskedLM",
    "Stream",
    "pad_batch",
]
