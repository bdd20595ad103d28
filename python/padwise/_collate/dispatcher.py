"""Keeps the dispatcher of `accelerate` from cutting a packed batch as if it were padded.

A dispatcher does not tell a dataset or a collator that it is at work, so it is found on the call
stack.
"""

import sys
from collections.abc import Mapping
from typing import Any

from padwise._errors import DataError
from padwise._util.optional import ACCELERATE_LOADERS, calls_from


def guard_dispatcher() -> Any:
    """Returns accelerate's dispatcher if it is the caller, and keeps it from cutting a batch.

    The dispatcher serves every iterable dataset. It gives each process a slice of every tensor, as
    if all had one entry for each row. That cuts `cu_seq_lens_q`, even for a single process.
    """
    if (module := sys.modules.get(ACCELERATE_LOADERS)) is None:
        return None
    for call in calls_from(ACCELERATE_LOADERS):
        caller = call.f_locals.get("self")
        if isinstance(caller, module.DataLoaderDispatcher):
            if caller.slice_fn is module.slice_tensors:
                caller.slice_fn = _share_of
            return caller
    return None


def cannot_dispatch(what: str) -> DataError:
    return DataError(
        f"accelerate would cut {what} among the processes as if each tensor had one entry for each "
        'row; pass accelerator_config={"dispatch_batches": False} to TrainingArguments, or use a '
        "padwise.Loader"
    )


def _share_of(batch: Any, rows: slice, process_index: int, num_processes: int) -> Any:
    if num_processes == 1:
        return batch
    values = batch.values() if isinstance(batch, Mapping) else ()
    if len({value.shape[:1] for value in values if hasattr(value, "shape")}) > 1:
        raise cannot_dispatch("this batch")
    return sys.modules[ACCELERATE_LOADERS].slice_tensors(batch, rows)
