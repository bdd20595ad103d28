"""From text or tokens in Arrow to padded or packed batches, without Python lists.

Start with `Dataset` and `Collator`. `padwise.hf` speeds up the models and trainers of
`transformers`, and `padwise.ray` serves Ray Data.

Example:
    >>> from torch.utils.data import DataLoader
    >>> data = padwise.Dataset({"input_ids": [[5, 6, 7], [8]]})
    >>> for batch in DataLoader(data, batch_size=2, collate_fn=padwise.Collator()):
    ...     print(batch["input_ids"].tolist(), batch["attention_mask"].tolist())
    [[5, 6, 7], [8, 0, 0]] [[1, 1, 1], [1, 0, 0]]
"""

import importlib as _importlib
import typing as _typing

from padwise._collate.batch import Batch
from padwise._collate.collator import Collator, pad_batch
from padwise._collate.masking import MaskedLM
from padwise._collate.show import ShownBatch, show
from padwise._collate.unpad import unpad
from padwise._compat import pickles as _old_pickles
from padwise._data.dataset import Dataset
from padwise._data.mix_report import MixReport, SourceReport
from padwise._data.packs import PackReport
from padwise._errors import DataError
from padwise._loader.infer import infer
from padwise._loader.loader import Loader
from padwise._loader.sampler import BatchSampler
from padwise._stream.mix import mix
from padwise._stream.stream import Stream
from padwise._util.pickling import _rebuild  # noqa: F401  # Pickles refer to it here.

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

_old_pickles.install()


def __getattr__(name: str) -> _typing.Any:
    """Imports `padwise.hf` or `padwise.ray` on first use, since they need optional packages.

    The version is looked up on demand too, since that searches the installed packages.
    """
    if name == "__version__":
        return _importlib.import_module("importlib.metadata").version(__name__)
    if name in ("hf", "ray"):
        return _importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
