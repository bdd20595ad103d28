"""The public `Loader`."""

import functools
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import numpy as np

from padwise import _native
from padwise._collate._collator import Collator
from padwise._collate._cost import Cost, Costs, column_cost
from padwise._collate._masking import MaskedLM, loader_rank
from padwise._data._dataset import Dataset, view_of
from padwise._data._rows import row_pool
from padwise._data.views import View
from padwise._loader import _building, _frameworks, _ranks
from padwise._loader._batching import Batching
from padwise._loader._checkpoints import Progress, check_form
from padwise._loader._schedules import DatasetSchedule, Job, StreamSchedule
from padwise._schema import _roles
from padwise._stream._one_share import shares_made
from padwise._stream._shares import Share
from padwise._stream._shuffle import unshuffled_branches
from padwise._stream._stream import Stream
from padwise._util import _arguments
from padwise._util._cached import cached_property
from padwise._util._pickles import Versioned
from padwise._util._threads import ThreadGroup

if TYPE_CHECKING:
    import torch

    from padwise._loader._device import Delivery

#: How long to go on reading a stream, only to count the rows that are left over.
_SECONDS_TO_COUNT = 1.0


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
        length_columns: The columns whose padded sizes are summed for `max_tokens` and for
            grouping. By default, the main token column.
        drop_last: Leave out a last batch of fewer than `batch_size` rows, and a last step that
            has no batch for some rank.
        prefetch: How many batches to keep ready. With 0 they are built in the caller.
        device: Where to deliver the tensors.
        process_group: The ranks that share the data. By default, all.
        rank: Which share of the rows to yield. By default, the rank in that group.
        world_size: How many shares there are. By default, the size of that group.
        even_batches: Give every rank the same number of batches.

    Example:
        >>> data = padwise.Dataset({"input_ids": [[5, 6], [7], [8, 9, 10]]})
        >>> loader = padwise.Loader(data, max_tokens=4)
        >>> [batch["input_ids"].tolist() for batch in loader]
        [[[5, 6], [7, 0]], [[8, 9, 10]]]
        >>> loader.load_state_dict(loader.state_dict())  # through a checkpoint, to resume
    """

    __module__ = "padwise"
    _not_pickled = ("_schedule",)
    # Also for the pickles that lack them.
    _length_columns: tuple[str, ...] | None = None
    _group: Any = None
    #: Without it, `accelerate` gives the `DataLoader` that it makes a value that needs workers.
    prefetch_factor = None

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
        length_columns: Iterable[str] | None = None,
        drop_last: bool = False,
        prefetch: int = 2,
        device: "torch.device | str | int | None" = None,
        process_group: "torch.distributed.ProcessGroup | None" = None,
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
        if length_columns is not None:
            self._length_columns = _checked_length_columns(length_columns, self._batching)
        self._group = _ranks.checked_group(process_group)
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

    # Pickles hold these two under their public names.

    @property
    def dataset(self) -> Dataset | Stream:
        data = vars(self)["dataset"]
        return _frameworks.BatchBuilder(data) if _frameworks.is_rebuilding() else data  # type: ignore[return-value]

    @dataset.setter
    def dataset(self, data: Dataset | Stream) -> None:
        vars(self)["dataset"] = data

    @property
    def collate_fn(self) -> Callable[[Any], Any]:
        return _frameworks.unchanged if _frameworks.is_rebuilding() else vars(self)["collate_fn"]

    @collate_fn.setter
    def collate_fn(self, function: Callable[[Any], Any]) -> None:
        vars(self)["collate_fn"] = function

    @property
    def batch_sampler(self) -> Any:
        """Only for `accelerate.skip_first_batches`."""
        return _frameworks.UnbuiltBatches(self) if _frameworks.is_rebuilding() else None

    @property
    def sampler(self) -> Any:
        """Only for Lightning, which may have fetched a batch by the time that it sets the epoch."""
        self._follow_stream_epoch()
        return _frameworks.EpochSetter(self._progress.announce)

    @cached_property
    def _schedule(self) -> DatasetSchedule | StreamSchedule:
        data, batching = self.dataset, self._batching
        costs = functools.partial(measure, self.collate_fn, batching, self._length_columns)
        if isinstance(data, Dataset):
            return DatasetSchedule(view_of(data), batching, costs, self._even)
        must_shuffle = batching.shuffle and unshuffled_branches(data._root)
        stream = data.shuffle(batching.seed) if must_shuffle else data
        return StreamSchedule(stream._root, data._tallies, batching, costs)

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
        return {**self._progress.state(self._setup), "drawn_seed": self._drawn_seed}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next pass go on from where `state` was taken."""
        self._follow_stream_epoch()
        check_form(state)
        self._progress.load(_for_rank(state, self._share.index), self._setup)
        if self._has_more_ranks_in_mid_epoch(state["place"]):
            _frameworks.warn_if_lightning_counts()
        if self._drawn_seed is not None and state.get("drawn_seed") is not None:
            self._drawn_seed = _arguments.random_seed(state["drawn_seed"])

    def _has_more_ranks_in_mid_epoch(self, place: Any) -> bool:
        ranks = (place or {}).get("world_size", self._share.count)
        return bool(
            ranks < self._share.count and place["steps"] < self._schedule.length(Share(0, ranks))
        )

    def _has_equal_batches(self, share: Share) -> bool:
        batching, data = self._batching, self.dataset
        if batching.max_tokens or not batching.batch_size:
            return False
        step = batching.batch_size * share.count
        return batching.drop_last or (isinstance(data, Dataset) and len(data) % step == 0)

    def __len__(self) -> int:
        """The batches of a whole epoch on this rank, which are as many in each."""
        return self._schedule.length(self._share)

    def __iter__(self) -> Iterator[Any]:
        return self._pass(is_built=True)

    def _unbuilt(self) -> Iterator[_frameworks.Unbuilt]:
        return self._pass(is_built=False)

    def _pass(self, is_built: bool) -> Iterator[Any]:
        self._follow_stream_epoch()
        share = self._share
        must_agree = self._must_agree(share)
        if not self._has_equal_batches(share):
            _frameworks.warn_if_trainer_evaluates()
        with self._progress.begin() as (opening, reach), ThreadGroup() as threads:
            jobs = self._schedule.jobs(threads, opening, share)
            collate, delivery = self._collating(opening.epoch, share), self._delivery()
            is_counting = threading.Event()

            def send(job: Job) -> Any:
                if is_counting.is_set():
                    return None
                return collate(job) if delivery is None else delivery.send(lambda: collate(job))

            def receive(sent: Any) -> Any:
                return sent if delivery is None else delivery.receive(sent)

            def count_rest(first: _building.Built) -> _ranks.LeftOver:
                is_counting.set()
                return self._left_over(first, batches, threads)

            if not is_built:
                batches = _building.in_caller(jobs, lambda job: lambda: receive(send(job)))
            elif self._prefetch:
                bundled = _is_native(self.collate_fn) and delivery is None
                batches = _building.ahead(threads, jobs, send, self._prefetch, bundled)
            else:
                batches = _building.in_caller(jobs, send)
            steps = _ranks.in_step(batches, self._group, count_rest) if must_agree else batches
            for batch, job in _frameworks.marking_the_end(steps):
                reach(job.place)
                yield receive(batch) if is_built else batch

    def _delivery(self) -> "Delivery | None":
        is_foreign = not _is_native(self.collate_fn)
        if self._device is None and not (is_foreign and "torch.cuda" in sys.modules):
            return None
        from padwise._loader._device import delivery_to

        return delivery_to(self._device, is_foreign)

    def _left_over(
        self, first: _building.Built, rest: Iterator[_building.Built], threads: ThreadGroup
    ) -> _ranks.LeftOver:
        assert isinstance(self._schedule, StreamSchedule)
        rows, unread, is_more = len(first[1].positions), self._schedule.unread, True
        deadline = time.monotonic() + _SECONDS_TO_COUNT
        # The source may be endless, or wait for ever. Its errors no longer matter.
        timer = threading.Timer(_SECONDS_TO_COUNT, threads.stop, [deadline])
        timer.start()
        with suppress(Exception):
            for _, job in rest:
                rows += len(job.positions)
                if time.monotonic() > deadline:
                    break
            else:
                is_more = time.monotonic() > deadline
        timer.cancel()
        return _ranks.LeftOver(rows, is_more, unread)

    def _collating(self, epoch: int, share: Share) -> Callable[[Job], Any]:
        collate: Any = self.collate_fn
        if not _is_native(collate):
            return functools.partial(self._call_collate_fn, share.index)
        if collate._options.return_tensors == "pt":
            import torch  # noqa: F401  # here, since a thread in a long import cannot be stopped
        if (masking := _masking(collate)) is None:
            return lambda job: collate._run(job.view, job.positions, 0)
        own = masking.seed if self._drawn_seed is None else self._drawn_seed
        seed = _native.mix([own or 0, self._batching.seed, epoch, share.index])
        return lambda job: collate._run(job.view, job.positions, _native.mix([seed, job.key]))

    def _call_collate_fn(self, rank: int, job: Job) -> Any:
        data = self.dataset
        fetch = data.__getitems__ if isinstance(data, Dataset) else row_pool(job.view).handles
        rows = fetch(job.positions)
        token = loader_rank.set(rank)
        try:
            return self.collate_fn(rows)
        finally:
            loader_rank.reset(token)

    @property
    def _share(self) -> Share:
        """Looked up at each use, since a Loader may be made before the process group is."""
        return _ranks.own_share(self._rank, self._world_size, self._group)

    def _must_agree(self, share: Share) -> bool:
        if not isinstance(self.dataset, Stream) or share.count == 1:
            return False
        self.dataset._warn_if_unseeded()
        # Only ranks that were given by hand can be those within one share, such as one machine's.
        split = max(count or 1 for count in shares_made(self.dataset._root))
        if split > 1 and self._world_size in (None, split):
            raise ValueError(
                f"the stream is one of {split} shares already, and splitting it again would lose "
                "rows; give the Loader the whole stream, without shard() or split_dataset_by_node"
            )
        if self._even:
            _ranks.require_process_group()
        return self._even

    def _follow_stream_epoch(self) -> None:
        """Takes a call of the stream's `set_epoch` as a call of this one's."""
        if isinstance(self.dataset, Stream):
            epoch = self.dataset._epoch
            if epoch.times_set != self._stream_epochs_seen:
                self._stream_epochs_seen = epoch.times_set
                self._progress.set_epoch(epoch.value)

    def _setup(self, version: int) -> dict[str, Any]:
        collate, masking = self.collate_fn, _masking(self.collate_fn)
        setup = {
            **self._schedule.identity(self._share, version),
            **self._batching.identity(),
            "even_batches": self._even,
            "mask_seed": masking and masking.seed,
        }
        if self._length_columns:
            setup["length_columns"] = list(self._length_columns)
        if version > 1 and isinstance(self.dataset, Stream) and self._batching.needs_lengths:
            setup["widths"] = collate._cost_options() if isinstance(collate, Collator) else None
        return setup


def _for_rank(state: Mapping[str, Any], rank: int) -> Mapping[str, Any]:
    """Another rank's place in a stream is none of this one's, but they took the same steps."""
    setup, place = state["setup"], state["place"]
    if setup.get("rank", rank) == rank:
        return state
    replayed = place and {"from": None, "before": 0, "steps": place["steps"]}
    return {**state, "setup": {**setup, "rank": rank}, "place": replayed}


def measure(
    collate_fn: object, batching: Batching, names: tuple[str, ...] | None, view: View, version: int
) -> Costs:
    if not batching.needs_lengths:
        return [Cost(np.zeros(len(view), np.int64))]
    if isinstance(collate_fn, Collator):
        return collate_fn._costs(view, names) if version > 1 else [collate_fn._version_1_cost(view)]
    if version == 1:
        main = _roles.main_column(_roles.classify(view.schema, by_fit=False))
        return [Cost(view.lengths(main.leaf))]
    columns = (_roles.named_or_main(view.columns, name) for name in names or [None])
    return [column_cost(view, column) for column in columns]


def _checked_length_columns(names: Iterable[str], batching: Batching) -> tuple[str, ...]:
    if not (checked := _arguments.column_names("length_columns", names)):
        raise ValueError("length_columns is empty; name at least one, or leave it out")
    if not batching.needs_lengths:
        raise ValueError("length_columns does nothing without max_tokens or group_by_length")
    return checked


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
