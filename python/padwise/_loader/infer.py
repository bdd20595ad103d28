"""The public `infer`, which runs a function over batches and returns the results in row order."""

import os
from collections.abc import Callable, Generator, Iterable, Mapping
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from padwise import _save
from padwise._collate.collator import Collator, token_columns, token_costs
from padwise._data.dataset import Dataset, view_of
from padwise._data.fragment import Fragment
from padwise._data.ipc import spool_in
from padwise._data.project import with_part
from padwise._data.source import Source
from padwise._data.source_view import SourceView
from padwise._data.view import View
from padwise._loader import building
from padwise._loader.batching import Batches, Batching, sort_keys
from padwise._loader.outputs import Outputs
from padwise._loader.per_token import Unpadding
from padwise._loader.schedules import Job
from padwise._util import arguments
from padwise._util.messages import warn, with_progress
from padwise._util.threads import ThreadGroup

if TYPE_CHECKING:
    import torch

_BATCH_SIZE = 32
_BATCHES_AHEAD = 2


def infer(
    data: Dataset,
    function: Callable[[Any], Mapping[str, Any]],
    collate_fn: Callable[[Any], Any] | None = None,
    *,
    batch_size: int | None = None,
    max_tokens: int | None = None,
    per_token: str | Iterable[str] | Mapping[str, str] = (),
    device: "torch.device | str | int | None" = None,
    path: str | os.PathLike[str] | None = None,
    progress: bool = True,
) -> Dataset:
    """Returns `data` in its own order, with the outputs of `function` as new columns.

    Args:
        data: A `Dataset`. All of its rows are run in this process, the longest first.
        function: Takes a batch, without gradients, and returns a mapping of outputs, each with a
            value for each row: a tensor, a list of strings, lists or tensors, or an Arrow array.
            A tensor of shape `[B, ...]` gives fixed-size lists, or lists if its width varies.
        collate_fn: Makes a batch of a list of rows. By default, `Collator()`, which pads as the
            tokenizer does if `tokenize` made the ids.
        batch_size: The most rows in a batch. Without this or `max_tokens`, 32.
        max_tokens: The most tokens in a batch, as for `Loader`.
        per_token: The outputs of shape `[B, L, ...]` to unpad. `{output: name}` says which mask
            of the batch, or which labels, an output goes with.
        device: Where to deliver the batches.
        path: A new folder in which the result is saved, and from which it is memory-mapped. By
            default, the result is held in memory.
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
    if collate_fn is not None and not callable(collate_fn):
        raise TypeError(f"collate_fn must be a function, not {collate_fn!r}")
    if collate_fn is None:
        # Padding on the left would shift the positions, and only generating needs it.
        collate_fn = Collator(padding_side="right") if per_token else Collator()
    if isinstance(collate_fn, Collator) and collate_fn._options.pack_rows:
        raise ValueError(
            "pack_rows=True reorders and joins rows, so their outputs cannot be told apart; "
            "leave it out, since infer pads very little"
        )
    if batch_size is None and max_tokens is None:
        batch_size = _BATCH_SIZE
    arguments.flag("progress", progress)
    folder = None if path is None else _save.prepare_new(path, data.schema)
    view = view_of(data)
    plan = _longest_first(view, collate_fn, batch_size, max_tokens)
    target = None if device is None else building.checked_device(device, collate_fn)
    seed = building.mask_seed(collate_fn, building.draw_seed(collate_fn))
    maker = building.BatchMaker(data, collate_fn, target, 0, seed)
    outputs = Outputs(view, Unpadding(view, collate_fn, per_token))
    results = _results(view, plan, maker, function, outputs)
    with (
        closing(results),
        closing(with_progress(results, "Inferring", len(data), progress)) as made,
    ):
        if folder is None:
            return _in_order(data, list(made), plan)
        return _saved(data, made, plan, folder, progress)


def _longest_first(
    view: View, collate_fn: object, batch_size: int | None, max_tokens: int | None
) -> Batches:
    """Returns batches of similar lengths, with the longest rows first.

    In this order, a batch that is too large for the device fails at once, and later batches can
    reuse the memory of the first.
    """
    batching = Batching.checked(
        batch_size, max_tokens, shuffle=False, seed=0, group_by_length=True, drop_last=False
    )
    costs = token_costs(
        collate_fn, view, None if max_tokens is None else token_columns(collate_fn, view)
    )
    if batching.has_large_rows(costs):
        warn(
            f"some rows alone come to more than max_tokens={batching.max_tokens} with all of their "
            "axes, so each gets a batch to itself, which is over the budget; raise max_tokens"
        )
    return batching.cut(costs, np.argsort(-sort_keys(costs), kind="stable"), view.describe_position)


def _results(
    view: View,
    plan: Batches,
    maker: building.BatchMaker,
    function: Callable[[Any], Any],
    outputs: Outputs,
) -> Generator[pa.RecordBatch, None, None]:
    """Yields the outputs of `function` for each batch of `plan`, as Arrow columns."""
    import torch

    jobs = (Job(view, plan[number], number, {}) for number in range(len(plan)))
    with ThreadGroup() as threads:
        built = building.ahead(threads, iter([jobs]), maker.send, _BATCHES_AHEAD, maker.is_quick)
        for sent, job in built:
            batch = maker.receive(sent)
            read = outputs.reader(batch, job.positions)
            with torch.no_grad():
                result = function(batch)
            yield read(result)


def _in_order(data: Dataset, results: list[pa.RecordBatch], plan: Batches) -> Dataset:
    """Returns `data` with the columns of `results`, whose rows are in the order of `plan`."""
    if not results:
        return data
    result_rows = np.empty(len(data), np.int64)
    result_rows[plan.order] = np.arange(len(data))
    return data._derive(
        with_part(view_of(data), SourceView(Source([Fragment(results)]), result_rows, None))
    )


def _saved(
    data: Dataset, results: Iterable[pa.RecordBatch], plan: Batches, folder: Path, progress: bool
) -> Dataset:
    """Saves `data` with the results in `folder`, and returns the saved dataset.

    The results wait in a temporary file until they can be put in order.
    """
    with spool_in(folder.parent) as spool:
        spans = [spool.write(batch) for batch in results]
        _in_order(data, list(map(spool.read, spans)), plan).save(folder, progress=progress)
    return Dataset(folder, cache_dir=data._cache_dir)
