"""`infer`: a function over batches of like lengths, with its results back in the rows' order."""

import os
from collections.abc import Callable, Generator, Iterable, Mapping
from contextlib import closing
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from padwise import _save
from padwise._collate._collator import Collator
from padwise._data._dataset import Dataset, view_of
from padwise._data._source import Fragment, Source
from padwise._data._spool import spool_in
from padwise._data.views import SourceView, with_part
from padwise._loader._batching import Batches, Batching, sort_keys
from padwise._loader._loader import Loader, measure
from padwise._loader._outputs import Outputs
from padwise._stream._node import STATE_VERSION
from padwise._util import _arguments
from padwise._util._progress import with_progress

if TYPE_CHECKING:
    import torch

_BATCH_SIZE = 32


def infer(
    data: Dataset,
    function: Callable[[Any], Mapping[str, Any]],
    collate_fn: Callable[[Any], Any] | None = None,
    *,
    batch_size: int | None = None,
    max_tokens: int | None = None,
    per_token: str | Iterable[str] = (),
    device: "torch.device | str | int | None" = None,
    path: str | os.PathLike[str] | None = None,
    progress: bool = True,
) -> Dataset:
    """`data` in its own order, with what `function` makes of its rows as new columns.

    Args:
        data: A `Dataset`. All of it is done in this process, the longest rows first.
        function: Takes a batch, without gradients, and returns a mapping of tensors. Those of
            shape `[B]` become numbers, and those of shape `[B, ...]` fixed-size lists.
        collate_fn: Makes a batch of a list of rows. By default, `Collator()`.
        batch_size: The most rows in a batch. Without this or `max_tokens`, 32.
        max_tokens: The most tokens in a batch, as for `Loader`.
        per_token: The outputs of shape `[B, L, ...]` to unpad.
        device: Where to deliver the batches.
        path: A new folder to save the result in and map it from. Without it, it is in memory.
        progress: Whether to show a progress bar.

    Example:
        >>> data = padwise.Dataset({"input_ids": [[5], [6, 7]]})
        >>> list(padwise.infer(data, lambda batch: {"total": batch["input_ids"].sum(1)}))
        [{'input_ids': [5], 'total': 5}, {'input_ids': [6, 7], 'total': 13}]
    """
    if not isinstance(data, Dataset):
        raise TypeError(
            f"data must be a padwise.Dataset, not {type(data).__name__}; wrap it in one"
        )
    if not callable(function):
        raise TypeError(f"function must be a function of a batch, not {function!r}")
    collate_fn = Collator() if collate_fn is None else collate_fn
    if isinstance(collate_fn, Collator) and collate_fn._options.pack_rows:
        raise ValueError(
            "pack_rows=True reorders and joins rows, so their outputs cannot be told apart; "
            "leave it out, since infer pads very little"
        )
    if batch_size is None and max_tokens is None:
        batch_size = _BATCH_SIZE
    _arguments.flag("progress", progress)
    folder = None if path is None else _save.prepare_new(path, data.schema)
    plan = _longest_first(data, collate_fn, batch_size, max_tokens)
    ordered = data.select(plan.order)
    limits: dict[str, Any] = {"batch_size": batch_size, "max_tokens": max_tokens}
    loader = Loader(ordered, collate_fn, device=device, rank=0, world_size=1, **limits)
    outputs = Outputs(view_of(ordered), collate_fn, _arguments.column_names("per_token", per_token))
    results = _results(loader, plan, function, outputs)
    with (
        closing(results),
        closing(with_progress(results, "Inferring", len(data), progress)) as made,
    ):
        if folder is None:
            return _in_order(data, list(made), plan)
        return _saved(data, made, plan, folder, progress)


def _longest_first(
    data: Dataset, collate_fn: object, batch_size: int | None, max_tokens: int | None
) -> Batches:
    """So a batch that is too large for the device fails at once, and its memory is reused."""
    view = view_of(data)
    batching = Batching.checked(batch_size, max_tokens, False, 0, True, False)
    costs = measure(collate_fn, batching, None, view, STATE_VERSION)
    return batching.cut(costs, np.argsort(-sort_keys(costs), kind="stable"), view.describe_position)


def _results(
    loader: Loader, plan: Batches, function: Callable[[Any], Any], outputs: Outputs
) -> Generator[pa.RecordBatch, None, None]:
    import torch

    batches: Any = iter(loader)
    with closing(batches):
        for batch, (start, stop) in zip(batches, pairwise(plan.offsets), strict=True):
            read = outputs.reader(batch, range(start, stop))
            with torch.no_grad():
                result = function(batch)
            yield read(result)


def _in_order(data: Dataset, results: list[pa.RecordBatch], plan: Batches) -> Dataset:
    if not results:
        return data
    places = np.empty(len(data), np.int64)
    places[plan.order] = np.arange(len(data))
    return data._derive(
        with_part(view_of(data), SourceView(Source([Fragment(results)]), places, None))
    )


def _saved(
    data: Dataset, results: Iterable[pa.RecordBatch], plan: Batches, folder: Path, progress: bool
) -> Dataset:
    with spool_in(folder.parent) as spool:
        places = [spool.write(batch) for batch in results]
        _in_order(data, list(map(spool.read, places)), plan).save(folder, progress=progress)
    return Dataset(folder, cache_dir=data._cache_dir)
