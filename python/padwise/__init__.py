"""Padded tensors straight from Arrow lists."""

import importlib as _importlib
import types as _types

from padwise import _legacy  # noqa: F401
from padwise._collate._batch import Batch
from padwise._collate._collator import Collator, pad_batch
from padwise._collate._masking import MaskedLM
from padwise._collate._show import ShownBatch, show
from padwise._collate._unpad import unpad
from padwise._data._dataset import Dataset
from padwise._data._mix_report import MixReport, SourceReport
from padwise._data._packs import PackReport
from padwise._errors import DataError
from padwise._loader._infer import infer
from padwise._loader._loader import Loader
from padwise._loader._sampler import BatchSampler
from padwise._stream._mixing import mix
from padwise._stream._stream import Stream

__all__ = [
    "Batch",
    "BatchSampler",
    "Collator",
    "DataError",
    "Dataset",
    "Loader",
    "MaskedLM",
    "MixReport",
    "PackReport",
    "ShownBatch",
    "SourceReport",
    "Stream",
    "infer",
    "mix",
    "pad_batch",
    "show",
    "unpad",
]


def __getattr__(name: str) -> _types.ModuleType:
    """The integrations load on first use, since they need optional packages."""
    if name in ("hf", "ray"):
        return _importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
