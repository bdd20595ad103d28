"""What a `Loader` shows to Lightning and `accelerate`, which expect a `DataLoader`."""

import sys
from collections.abc import Callable, Iterator, Sized
from typing import Any, Protocol, TypeVar

from padwise._util.messages import warn
from padwise._util.optional import ACCELERATE_LOADERS, calls_from

T = TypeVar("T")

_LIGHTNING_LOOPS = ("lightning.pytorch.loops.fit_loop", "pytorch_lightning.loops.fit_loop")

#: Builds one batch when it is called.
Unbuilt = Callable[[], Any]


class Resumable(Protocol):
    def __len__(self) -> int: ...
    def set_epoch(self, epoch: int) -> None: ...
    def _unbuilt(self) -> Iterator[Unbuilt]: ...


class EpochSetter:
    """`loader.sampler`, where Lightning looks for `set_epoch`."""

    def __init__(self, set_epoch: Callable[[int], None]) -> None:
        self.set_epoch = set_epoch


def unannounced_epoch() -> int | None:
    """The epoch of a framework that is asking for a first batch, and may not have set it.

    Lightning fetches a batch before it sets the epoch, and loads no state after an epoch's end.
    `accelerate` cannot reach a batch sampler that it has both split over ranks and made to skip.
    """
    for call in calls_from(*_LIGHTNING_LOOPS, ACCELERATE_LOADERS):
        caller: Any = call.f_locals.get("self")
        if call.f_code.co_name == "setup_data":
            return int(caller.epoch_progress.current.processed)
        if isinstance(epoch := getattr(caller, "iteration", None), int):
            return epoch
    return None


def is_lightning_starting() -> bool:
    return any(call.f_code.co_name == "setup_data" for call in calls_from(*_LIGHTNING_LOOPS))


def warn_if_lightning_counts() -> None:
    if is_lightning_starting():
        warn(
            "Lightning counts the steps that fewer ranks took against the shorter epoch of these, "
            "so it ends this epoch before all of its rows; finish it on as many ranks as began it"
        )


def warn_if_trainer_evaluates() -> None:
    calls = calls_from("transformers.trainer")
    if any(call.f_code.co_name == "evaluation_loop" for call in calls):
        warn(
            "Trainer takes the batches of an evaluation for equally large, so it weights the "
            "losses of this Loader wrongly, and on several ranks may abort; evaluate with its own "
            "DataLoader, by passing a padwise.Dataset and a Collator"
        )


def is_rebuilding() -> bool:
    """Whether the attribute that calls this is being read by `accelerate.skip_first_batches`.

    That function has no hook. It makes a `DataLoader` of a loader's `dataset`, `batch_sampler` and
    `collate_fn`, and from the real ones it would lose the rank's share, the masks and the device.
    So it is given the three below, which only pass on the loader's own batches.
    """
    return sys._getframe(2).f_globals.get("__name__") == ACCELERATE_LOADERS


class UnbuiltBatches:
    """The `batch_sampler`. A batch that is skipped is never built."""

    def __init__(self, loader: Resumable) -> None:
        self._loader, self.set_epoch = loader, loader.set_epoch

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Unbuilt]:
        skipping = sys._getframe(1).f_locals.get("self")
        return self._batches(getattr(skipping, "skip_batches", 0))

    def _batches(self, skipped: int) -> Iterator[Unbuilt]:
        count = 0
        for build in self._loader._unbuilt():
            count += 1
            yield build
        # Without a `len`, `Trainer` takes every step so far for one of the first epoch.
        if count < skipped:
            raise ValueError(
                f"cannot skip {skipped} batches of a pass that has {count}, so rows would repeat; "
                "Trainer resumes a Loader over a Stream only in its first pass. Use a Loader over "
                "a Dataset, or make one pass last the whole run, as padwise.mix does with size="
            )


class UnbuiltDataset:
    """The `dataset`."""

    def __init__(self, data: Sized) -> None:
        self._data = data

    def __len__(self) -> int:
        return len(self._data)

    def __getitems__(self, build: Unbuilt) -> Any:
        return build()


def unchanged(batch: T) -> T:
    """The `collate_fn`."""
    return batch


class _Position:
    """What `accelerate` reads of the loader that is being iterated."""

    end_of_dataloader = False
    #: No row is repeated to fill the last step, so `gather_for_metrics` has none to remove.
    remainder = 0


def marking_the_end(items: Iterator[T]) -> Iterator[T]:
    """Tells `accelerator.accumulate`, if it is in use, which batch is the last of the epoch."""
    state_class = getattr(sys.modules.get("accelerate.state"), "GradientState", None)
    if state_class is None or not state_class._shared_state or state_class().num_steps <= 1:
        return items
    return _marked(items, state_class())


def _marked(items: Iterator[T], gradient_state: Any) -> Iterator[T]:
    position = _Position()
    gradient_state._add_dataloader(position)
    try:
        following = next(items, None)
        while (item := following) is not None:
            try:
                following = next(items, None)
            except Exception:
                yield item  # the batch before a bad one is good
                raise
            position.end_of_dataloader = following is None
            yield item
    finally:
        gradient_state._remove_dataloader(position)
