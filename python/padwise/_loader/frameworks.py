"""What a `Loader` shows to Lightning and `accelerate`, which expect a `DataLoader`."""

import sys
from collections.abc import Callable, Iterator, Sized
from typing import Any, Protocol, TypeVar

from padwise._util.optional import ACCELERATE_LOADERS, calls_from, is_a

T = TypeVar("T")

_LIGHTNING_LOOPS = ("lightning.pytorch.loops.fit_loop", "pytorch_lightning.loops.fit_loop")
_LIGHTNING_FETCHERS = ("lightning.pytorch.loops.fetchers", "pytorch_lightning.loops.fetchers")

#: Builds one batch when it is called.
Unbuilt = Callable[[], Any]


class Resumable(Protocol):
    """What `UnbuiltBatches` needs of a `Loader`."""

    def __len__(self) -> int: ...
    def set_epoch(self, epoch: int) -> None: ...
    def _unbuilt(self) -> Iterator[Unbuilt]: ...


class EpochSetter:
    """The value of `loader.sampler`, on which Lightning looks for `set_epoch`."""

    def __init__(self, set_epoch: Callable[[int], None]) -> None:
        self.set_epoch = set_epoch


def unannounced_epoch() -> int | None:
    """Returns the epoch of a framework that is asking for a first batch, or None if none is.

    The epoch is read from the call stack, because the framework may not have called `set_epoch`.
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
    """Returns whether Lightning's fit loop is on the call stack, setting up its data."""
    return any(call.f_code.co_name == "setup_data" for call in calls_from(*_LIGHTNING_LOOPS))


def is_lightning_fetching_ahead() -> bool:
    """Returns whether the caller is Lightning, which holds a batch back if it knows no length."""
    fetchers: Iterator[Any] = (
        call.f_locals.get("self") for call in calls_from(*_LIGHTNING_FETCHERS)
    )
    return any(
        getattr(fetcher, "prefetch_batches", 0) and fetcher.length is None for fetcher in fetchers
    )


def is_trainer_evaluating() -> bool:
    calls = calls_from("transformers.trainer")
    return any(call.f_code.co_name == "evaluation_loop" for call in calls)


def is_accelerate_splitting() -> bool:
    """Returns whether `accelerate` is reading a batch sampler, to keep one rank's batches."""
    callers: Iterator[Any] = (call.f_locals.get("self") for call in calls_from(ACCELERATE_LOADERS))
    return any(
        is_a(caller, ACCELERATE_LOADERS, "BatchSamplerShard") and caller.num_processes > 1
        for caller in callers
    )


def is_rebuilding() -> bool:
    """Returns whether `accelerate.skip_first_batches` is reading a loader, perhaps through a proxy.

    That function has no hook. It makes a `DataLoader` from a loader's `dataset`, `batch_sampler`
    and `collate_fn`, and with the real ones it would lose the rank's share, the masks and the
    device. So it is given `UnbuiltDataset`, `UnbuiltBatches` and `unchanged`, which only pass on
    the loader's own batches.
    """
    calls = calls_from(ACCELERATE_LOADERS)
    return any(call.f_code.co_name == "skip_first_batches" for call in calls)


class UnbuiltBatches:
    """The stand-in `batch_sampler`, which yields a function that builds each batch.

    A batch that is skipped is therefore never built.
    """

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
        # If a loader has no `len`, `Trainer` assumes that all steps so far were in the first epoch,
        # and asks to skip that many batches.
        if count < skipped:
            raise ValueError(
                f"cannot skip {skipped} batches of a pass that has {count}, so rows would repeat; "
                "Trainer resumes a Loader over a Stream only in its first pass. Use a Loader over "
                "a Dataset, or make one pass last the whole run, as padwise.mix does with size="
            )


class UnbuiltDataset:
    """The stand-in `dataset`, which builds a batch by calling what `UnbuiltBatches` yielded."""

    def __init__(self, data: Sized) -> None:
        self._data = data

    def __len__(self) -> int:
        return len(self._data)

    def __getitems__(self, build: Unbuilt) -> Any:
        return build()


def unchanged(batch: T) -> T:
    """Returns `batch` as it is. This is the stand-in `collate_fn`."""
    return batch


class _Position:
    """The attributes that `accelerate` reads from the loader that is being iterated."""

    end_of_dataloader = False
    #: No row is repeated to fill the last step, so `gather_for_metrics` has none to remove.
    remainder = 0


def marking_the_end(items: Iterator[T]) -> Iterator[T]:
    """Tells `accelerate`, where it would otherwise go wrong, that this loader is the current one.

    `accumulate` must know which batch is the last of the epoch. And within the last step of a
    prepared loader, `gather_for_metrics` would cut every batch down to that loader's remainder.
    """
    state_class = getattr(sys.modules.get("accelerate.state"), "GradientState", None)
    if state_class is None or not state_class._shared_state:
        return items
    state = state_class()
    return _marked(items, state) if state.num_steps > 1 or state.end_of_dataloader else items


def _marked(items: Iterator[T], gradient_state: Any) -> Iterator[T]:
    """Yields `items` while reading one ahead, to set `end_of_dataloader` before the last one."""
    position = _Position()
    gradient_state._add_dataloader(position)
    try:
        following = next(items, None)
        while (item := following) is not None:
            try:
                following = next(items, None)
            except Exception:
                yield item  # The batch before the failed one is still delivered.
                raise
            position.end_of_dataloader = following is None
            yield item
    finally:
        gradient_state._remove_dataloader(position)
