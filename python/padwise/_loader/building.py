"""Builds the batches of a pass, either on the caller's thread or ahead of it on another."""

import sys
import time
from collections.abc import Callable, Generator, Iterator
from typing import TYPE_CHECKING, Any

from padwise import _native
from padwise._collate.collator import Collator
from padwise._collate.masking import MaskedLM, loader_rank
from padwise._data.dataset import Dataset
from padwise._data.rows import row_pool
from padwise._loader.schedules import Job, JobGroups
from padwise._util.threads import Prefetcher, ThreadGroup

if TYPE_CHECKING:
    import torch

    from padwise._loader.device import Delivery

# Passing a batch between threads takes longer than a Collator needs to build a small one, so small
# batches are passed in bundles. A bundle ends at whichever limit comes first.
_BUNDLE_SECONDS = 0.0004
_BUNDLE_BATCHES = 16

Built = tuple[Any, Job]


class BatchMaker:
    """Turns the jobs of one pass into batches on a device. Make it on the consumer's thread.

    `send` may run on another thread. The consumer passes its result to `receive`.
    """

    def __init__(
        self,
        data: object,
        collate_fn: Any,
        device: "torch.device | None",
        rank: int,
        mask_seed: int | None,
    ) -> None:
        self._data, self._collate_fn = data, collate_fn
        self._rank, self._mask_seed = rank, mask_seed
        # Unless a subclass has its own `__call__`, a Collator can read the view directly, and no
        # row objects have to be made.
        self._is_native = type(collate_fn).__call__ is Collator.__call__
        if self._is_native and collate_fn._options.return_tensors == "pt":
            # torch is imported on this thread, since a thread in a long import cannot be stopped.
            import torch  # noqa: F401
        self._delivery: Delivery | None = None
        if device is not None or (not self._is_native and "torch.cuda" in sys.modules):
            from padwise._loader.device import delivery_to

            self._delivery = delivery_to(device, is_foreign=not self._is_native)

    @property
    def is_quick(self) -> bool:
        """Whether a batch may take less time to make than to pass between threads."""
        return self._is_native and self._delivery is None

    def send(self, job: Job) -> Any:
        """Collates a job, and starts the batch on its way to the device."""
        if self._delivery is None:
            return self._collate(job)
        return self._delivery.send(lambda: self._collate(job))

    def receive(self, sent: Any) -> Any:
        """Returns the finished batch for a result of `send`."""
        return sent if self._delivery is None else self._delivery.receive(sent)

    def _collate(self, job: Job) -> Any:
        if self._is_native:
            seed = 0 if self._mask_seed is None else _native.mix([self._mask_seed, job.key])
            return self._collate_fn._run(job.view, job.positions, seed)
        data = self._data
        fetch = data.__getitems__ if isinstance(data, Dataset) else row_pool(job.view).handles
        rows = fetch(job.positions)
        token = loader_rank.set(self._rank)
        try:
            return self._collate_fn(rows)
        finally:
            loader_rank.reset(token)


class CountingMaker(BatchMaker):
    """Makes pairs of a batch and its `count`, which is taken before the batch leaves the host."""

    def __init__(self, count: Callable[[Any], int], *args: Any) -> None:
        super().__init__(*args)
        self._count = count

    def _collate(self, job: Job) -> Any:
        batch = super()._collate(job)
        return batch, self._count(batch)


def masking_of(collate_fn: object) -> MaskedLM | None:
    objective = collate_fn._options.objective if isinstance(collate_fn, Collator) else None
    return objective if isinstance(objective, MaskedLM) else None


def draw_seed(collate_fn: object) -> int | None:
    """Draws a seed for masks that were given none. It is drawn once, so that it can be saved."""
    masking = masking_of(collate_fn)
    if masking is None or masking.seed is not None:
        return None
    import torch

    return int(torch.randint(2**62, (), device="cpu"))


def mask_seed(
    collate_fn: object, drawn: int | None, seed: int = 0, epoch: int = 0, rank: int = 0
) -> int | None:
    """Returns the seed for the masks of one pass on one rank, or None if nothing is masked."""
    if (masking := masking_of(collate_fn)) is None:
        return None
    own = masking.seed if drawn is None else drawn
    return _native.mix([own or 0, seed, epoch, rank])


def checked_device(device: Any, collate_fn: object) -> "torch.device":
    """Returns `device` as a `torch.device`, or raises if batches cannot be delivered there."""
    import torch

    if isinstance(collate_fn, Collator) and collate_fn._options.return_tensors == "np":
        raise ValueError('device needs tensors, but the Collator has return_tensors="np"')
    try:
        checked = torch.device(device)
    except RuntimeError as error:
        raise ValueError(f"device cannot be {device!r}: {error}") from error
    if checked.type == "cuda" and not torch.cuda.is_available():
        raise ValueError(f"device is {device!r}, but torch finds no CUDA device")
    return checked


def in_caller(groups: JobGroups, build: Callable[[Job], Any]) -> Iterator[Built]:
    """Yields each job's batch with the job, building it on the thread that asks for it."""
    return ((build(job), job) for jobs in groups for job in jobs)


def ahead(
    threads: ThreadGroup,
    groups: JobGroups,
    build: Callable[[Job], Any],
    prefetch: int,
    bundled: bool,
) -> Iterator[Built]:
    """Yields each job's batch with the job, while a thread keeps `prefetch` bundles ready."""
    bundles = _bundles(groups, build, _BUNDLE_BATCHES if bundled else 1)
    for bundle in Prefetcher[list[Built]](threads, bundles, limit=prefetch):
        bundle.reverse()
        while bundle:
            # A batch leaves the bundle, so that its memory is free as soon as the user drops it.
            yield bundle.pop()


def _bundles(
    groups: JobGroups, build: Callable[[Job], Any], most: int
) -> Generator[list[Built], None, None]:
    """Builds the jobs, and yields the results in lists of at most `most`.

    A bundle never spans two groups, so that finished batches do not wait for more data.
    """
    for jobs in groups:
        while True:
            bundle: list[Built] = []
            deadline = time.perf_counter() + _BUNDLE_SECONDS
            try:
                for job in jobs:
                    bundle.append((build(job), job))
                    if len(bundle) == most or time.perf_counter() > deadline:
                        break
            except Exception:
                yield bundle  # The batches before the failed one are still delivered.
                raise
            if not bundle:
                break
            yield bundle
