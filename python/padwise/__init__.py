"""Padded tensors straight from Arrow lists."""

from padwise._batch import Batch
from padwise._collator import Collator, pad_batch
from padwise._dataset import Dataset
from padwise._errors import DataError
from padwise._masking import MaskedLM

__all__ = ["Batch", "Collator", "DataError", "Dataset", "MaskedLM", "pad_batch"]
