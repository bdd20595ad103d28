"""The public `Loader`."""

from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from padwise import _native
from padwise._collate._collator import Collator
from padwise._collate._masking import MaskedLM
from padwise._collate._recipe import Cost
from padwise._data._dataset import Dataset, view_of
from padwise._data._rows import row_pool
from padwise._data._view import View
from padwise._loader import _building, _ranks
from padwise._loader._batching import Batching
from padwise._loader._checkpoints import Progress
from padwise._loader._schedules import DatasetSchedule, Job, StreamSchedule
from padwise._schema import _roles
from padwise._stream._shares import Share
from padwise._stream._shuffle import Shuffle
from padwise._stream._stream import Stream
from padwise._util import _arguments
from padwise._util._cached import cached_property
from padwise._util._pickles import Versioned
from padwise._util._threads import ThreadGroup

if TYPE_CHECKING:
    import torch


class Loader(Versioned):
    """Stands in for a `DataLoader`, with a thread in place of worker processes.

    Args:
        data: A `Dataset` or a `Stream`.
        collate_fn: Makes a batch of a list of rows. By default, `Collator()`.
        batch_size: The most rows in a batch.
        max_tokens: The most tokens in a batch, at the width that the `Collator` pads to.
        shuffle: Put the rows in a new order each epoch.
        seed: With the epoch, fixes the order. It must be the same on every rank.
        group_by_length: Put like lengths together, and the batches in random order.
        drop_last: Leave out a last batch of fewer than `batch_size` rows, and a last step that
            has no batch for some rank.
        prefetch: How many batches to keep ready. With 0 they are built in the caller.
        device: Where to deliver the tensors.
        rank: Which share of the rows to yield. By default, `torch.distributed`'s.
        world_size: How many shares there are. By default, `torch.distributed`'s.
        even_batches: Give every rank the same number of batches.
    """

    __module__ = "padwise"
    _not_pickled = ("_schedule",)

    def __init__(
        self,
        data: Dataset | Stream,
        collate_fn: Callable[[Any], Any] | None = None,
        *,
        batch_size: int | None = None,
        max_tokens: int | None = None,
        shuffle: bool = False,
        seed: int = 0,
        group_by_length: bool = False,
        drop_last: bool = False,
        prefetch: int = 2,
        device: "torch.device | str | int | None" = None,
        rank: int | None = None,
        world_size: int | None = None,
        even_batches: bool = True,
    ) -> None:
        if not isinstance(data, Dataset | Stream):
            raise TypeError(
                f"data must be a padwise.Dataset or a padwise.Stream, not {type(data).__name__}; "
                "wrap it in one"
            )
        if collate_fn is not None and not callable(collate_fn):
            raise TypeError(f"collate_fn must be a function, not {collate_fn!r}")
        self.dataset = data
        self.collate_fn = Collator() if collate_fn is None else collate_fn
        self._batching = Batching.checked(
            batch_size, max_tokens, shuffle, seed, group_by_length, drop_last
        )
        self._prefetch = _arguments.integer("prefetch", prefetch)
        self._device = None if device is None else _checked_device(device, self.collate_fn)
        self._rank = _arguments.optional_integer("rank", rank)
        self._world_size = _arguments.optional_integer("world_size", world_size, 1)
        self._even = _arguments.flag("even_batches", even_batches)
        self._must_agree(self._share)  # for its checks

        self._drawn_seed = _draw_seed(self.collate_fn)
        self._progress = Progress()
        self._stream_epochs_seen = -1
        self._schedule  # noqa: B018  # made now, so that bad data fails here

    @cached_property
    def _schedule(self) -> DatasetSchedule | StreamSchedule:
        data, batching = self.dataset, self._batching
        if isinstance(data, Dataset):
            view = view_of(data)
            return DatasetSchedule(view, batching, self._cost(view), self._even)
        is_shuffled = any(isinstance(node, Shuffle) for node in data._root.walk())
        stream = data.shuffle(batching.seed) if batching.shuffle and not is_shuffled else data
        return StreamSchedule(stream._root, data._tallies, batching, self._cost)

    @property
    def batch_size(self) -> int | None:
        return self._batching.batch_size

    def set_epoch(self, epoch: int) -> None:
        """Chooses the epoch of the next pass. Otherwise each pass is one more than the last."""
        self._follow_stream_epoch()
        self._progress.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """The place of the next batch not yet handed out, as plain Python values."""
        self._follow_stream_epoch()
        return {**self._progress.state(self._setup()), "drawn_seed": self._drawn_seed}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next pass go on from where `state` was taken."""
        self._follow_stream_epoch()
        self._progress.load(state, self._setup())
        if self._drawn_seed is not None and state.get("drawn_seed") is not None:
            self._drawn_seed = _arguments.random_seed(state["drawn_seed"])

    def __len__(self) -> int:
        return self._schedule.length(self._progress.current, self._share)

    def __iter__(self) -> Iterator[Any]:
        self._follow_stream_epoch()
        share = self._share
        must_agree = self._must_agree(share)
        with self._progress.begin() as (opening, reach), ThreadGroup() as threads:
            jobs = self._schedule.jobs(threads, opening, share)
            collate = self._collating(opening.epoch, share)
            delivery = None
            if self._device is not None:
                from padwise._loader._device import delivery_to

                delivery = delivery_to(self._device)
            build = collate if delivery is None else lambda job: delivery.send(collate(job))
            if self._prefetch:
                bundled = _is_native(self.collate_fn) and delivery is None
                batches = _building.ahead(threads, jobs, build, self._prefetch, bundled)
            else:
                batches = _building.in_caller(jobs, build)
            for batch, place in _ranks.in_step(batches) if must_agree else batches:
                reach(place)
                yield batch if delivery is None else delivery.receive(batch)

    def _collating(self, epoch: int, share: Share) -> Callable[[Job], Any]:
        collate: Any = self.collate_fn
        if not _is_native(collate):
            return lambda job: collate(self._light_rows(job))
        if collate._options.return_tensors == "pt":
            import torch  # noqa: F401  # here, since a thread in a long import cannot be stopped
        if (masking := _masking(collate)) is None:
            return lambda job: collate._run(job.view, job.positions, 0)
        own = masking.seed if self._drawn_seed is None else self._drawn_seed
        seed = _native.mix([own or 0, self._batching.seed, epoch, share.index])
        return lambda job: collate._run(job.view, job.positions, _native.mix([seed, job.key]))

    def _light_rows(self, job: Job) -> list[Any]:
        if isinstance(self.dataset, Dataset):
            return self.dataset.__getitems__(job.positions)
        return row_pool(job.view).handles(job.positions)

    def _cost(self, view: View) -> Cost:
        if not self._batching.needs_lengths:
            return Cost(np.zeros(len(view), np.int64))
        if isinstance(self.collate_fn, Collator):
            return self.collate_fn._cost(view)
        return Cost(view.lengths(_roles.main_column(view.columns).leaf))

    @property
    def _share(self) -> Share:
        """Looked up at each use, since a Loader may be made before the process group is."""
        return _ranks.own_share(self._rank, self._world_size)

    def _must_agree(self, share: Share) -> bool:
        must = isinstance(self.dataset, Stream) and self._even and share.count > 1
        if must:
            _ranks.require_process_group()
        return must

    def _follow_stream_epoch(self) -> None:
        """Takes a call of the stream's `set_epoch` as a call of this one's."""
        if isinstance(self.dataset, Stream):
            epoch = self.dataset._epoch
            if epoch.times_set != self._stream_epochs_seen:
                self._stream_epochs_seen = epoch.times_set
                self._progress.set_epoch(epoch.value)

    def _setup(self) -> dict[str, Any]:
        masking = _masking(self.collate_fn)
        return {
            **self._schedule.identity(self._share),
            **self._batching.identity(),
            "even_batches": self._even,
            "mask_seed": masking and masking.seed,
        }


def _is_native(collate_fn: object) -> bool:
    """Whether calling it does only what a `Collator` does, so that the call can be skipped."""
    return type(collate_fn).__call__ is Collator.__call__


def _masking(collate_fn: object) -> MaskedLM | None:
    objective = collate_fn._options.objective if isinstance(collate_fn, Collator) else None
    return objective if isinstance(objective, MaskedLM) else None


def _draw_seed(collate_fn: object) -> int | None:
    """A seed for masks that were given none, drawn once so that it can be saved."""
    masking = _masking(collate_fn)
    if masking is None or masking.seed is not None:
        return None
    import torch

    return int(torch.randint(2**62, (), device="cpu"))


def _checked_device(device: Any, collate_fn: object) -> "torch.device":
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
