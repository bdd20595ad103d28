"""The public `Loader`."""

import functools
import itertools
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext, suppress
from typing import TYPE_CHECKING, Any

import numpy as np

from padwise._collate.collator import Collator, token_columns
from padwise._collate.cost import TokenCost, TokenCosts
from padwise._data.dataset import Dataset, view_of
from padwise._data.mix_report import MixReport
from padwise._data.view import View
from padwise._loader import building, frameworks, ranks
from padwise._loader.batching import Batching
from padwise._loader.meeting import Meeting, can_meet
from padwise._loader.ranks import LeftOver
from padwise._loader.schedules import DatasetSchedule, Job, StreamSchedule
from padwise._loader.state import Pass, Progress, check_form, cursor_of
from padwise._loader.steps import Steps
from padwise._stream.node import Share
from padwise._stream.policy import CURRENT, Policy
from padwise._stream.shuffle import unshuffled_branches
from padwise._stream.stream import Stream
from padwise._util import arguments
from padwise._util.cached import cached_property
from padwise._util.messages import Warnings
from padwise._util.pickling import Pickled, PublicObject
from padwise._util.threads import ThreadGroup

if TYPE_CHECKING:
    import torch

#: How long to go on reading a stream, only to count the rows that are left over.
_SECONDS_TO_COUNT = 1.0
#: The fraction of its rows that an epoch may leave unused because shares never come out equal.
_SLACK = 0.02


class Loader(PublicObject):
    """Stands in for a `DataLoader`, with a thread in place of worker processes.

    Args:
        data: A `Dataset` or a `Stream`.
        collate_fn: Makes a batch of a list of rows. By default, `Collator()`.
        batch_size: The most rows in a batch.
        max_tokens: The most tokens in a batch, at the width that the `Collator` pads to.
        shuffle: Put the rows in a new order each epoch.
        seed: With the epoch, fixes the order. It must be the same on every rank.
        group_by_length: Put similar lengths together, and the batches in random order.
        length_columns: The columns whose padded sizes are summed for `max_tokens` and for
            grouping. By default, every token column under `max_tokens`, and else the main one.
        drop_last: Leave out a last batch of fewer than `batch_size` rows, and a last step that
            has no batch for some rank.
        prefetch: How many batches to keep ready. With 0 they are built in the caller.
        device: Where to deliver the tensors.
        process_group: The ranks that share the data. By default, all, or the data-parallel ones
            under accelerate's tensor or context parallelism.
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
    _pickled = Pickled(
        "loader",
        "dataset",
        "collate_fn",
        "_batching",
        "_length_columns",
        "_group",
        "_prefetch",
        "_device",
        "_rank",
        "_world_size",
        "_even",
        "_drawn_seed",
        "_progress",
        "_stream_epochs_seen",
    )

    _length_columns: tuple[str, ...] | None = None
    _group: Any = None
    #: Without this attribute, `accelerate` would give the `DataLoader` that it makes a
    #: `prefetch_factor` that is only valid with workers.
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
        self._group = ranks.checked_group(process_group)
        self._prefetch = arguments.integer("prefetch", prefetch)
        self._device = None if device is None else building.checked_device(device, self.collate_fn)
        self._rank = arguments.optional_integer("rank", rank)
        self._world_size = arguments.optional_integer("world_size", world_size, 1)
        self._even = arguments.flag("even_batches", even_batches)
        self._must_agree(self._share)  # This is called only for its errors.

        self._drawn_seed = building.draw_seed(self.collate_fn)
        self._progress = Progress()
        self._stream_epochs_seen = -1
        # The schedule is made now, so that bad data fails here and not in the first pass.
        self._schedule  # noqa: B018

    @property
    def dataset(self) -> Dataset | Stream:
        data = vars(self)["dataset"]
        return frameworks.UnbuiltDataset(data) if frameworks.is_rebuilding() else data  # type: ignore[return-value]

    @dataset.setter
    def dataset(self, data: Dataset | Stream) -> None:
        vars(self)["dataset"] = data

    @property
    def collate_fn(self) -> Callable[[Any], Any]:
        return frameworks.unchanged if frameworks.is_rebuilding() else vars(self)["collate_fn"]

    @collate_fn.setter
    def collate_fn(self, function: Callable[[Any], Any]) -> None:
        vars(self)["collate_fn"] = function

    @property
    def batch_sampler(self) -> Any:
        """A stand-in that only `accelerate.skip_first_batches` sees. Other callers get None."""
        return frameworks.UnbuiltBatches(self) if frameworks.is_rebuilding() else None

    @property
    def sampler(self) -> Any:
        """The object on which Lightning calls `set_epoch`.

        Lightning may have fetched a batch by then, so the call only announces the epoch.
        """
        self._follow_stream_epoch()
        return frameworks.EpochSetter(self._progress.announce)

    @cached_property
    def _schedule(self) -> DatasetSchedule | StreamSchedule:
        data, batching = self.dataset, self._batching
        costs = functools.partial(_measure, self.collate_fn, batching, self._length_columns)
        if isinstance(data, Dataset):
            return DatasetSchedule(view_of(data), batching, costs, self._even)
        must_shuffle = batching.shuffle and unshuffled_branches(data._root)
        stream = data.shuffle(batching.seed) if must_shuffle else data
        return StreamSchedule(stream._root, data._tallies, batching, costs)

    @property
    def batch_size(self) -> int | None:
        return self._batching.batch_size

    def set_epoch(self, epoch: int) -> None:
        """Chooses the epoch of the next pass. By default, each pass takes the following epoch."""
        self._follow_stream_epoch()
        self._progress.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """Returns the state from which to resume at the next batch, as plain Python values.

        Batches that have been prefetched but not handed out do not count as done.
        """
        self._follow_stream_epoch()
        return {**self._progress.state(self._setup), "drawn_seed": self._drawn_seed}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next pass go on from where `state` was taken."""
        self._follow_stream_epoch()
        check_form(state)
        if frameworks.is_lightning_starting() and self._has_more_ranks_in_mid_epoch(state):
            raise ValueError(
                "Lightning counts the steps that fewer ranks took against the shorter epoch of "
                "these, so it would end this epoch before all of its rows; finish it on as many "
                "ranks as began it, or resume from the checkpoint at an epoch's end"
            )
        self._progress.load(_for_rank(state, self._share.index), self._setup)
        if self._drawn_seed is not None and state.get("drawn_seed") is not None:
            self._drawn_seed = arguments.random_seed(state["drawn_seed"])

    def _has_more_ranks_in_mid_epoch(self, state: Mapping[str, Any]) -> bool:
        """Returns whether `state` is from an unfinished epoch that ran on fewer ranks than now."""
        cursor = cursor_of(state)
        before = (cursor or {}).get("world_size", self._share.count)
        return bool(
            before < self._share.count and cursor["steps"] < self._schedule.length(Share(0, before))
        )

    def _has_equal_batches(self, share: Share) -> bool:
        """Returns whether all batches on all ranks are sure to have the same number of rows."""
        batching, data = self._batching, self.dataset
        if batching.max_tokens or not batching.batch_size:
            return False
        step = batching.batch_size * share.count
        return batching.drop_last or (isinstance(data, Dataset) and len(data) % step == 0)

    def __len__(self) -> int:
        """Returns the number of batches in a whole epoch on this rank, the same for all epochs."""
        return self._schedule.length(self._share)

    def __iter__(self) -> Iterator[Any]:
        return self._pass(is_built=True)

    def steps(self, accumulate: int, *, shifted: bool = True) -> Iterator[tuple[list[Any], int]]:
        """Makes a pass that yields the batches of each optimizer step, and their number of targets.

        Targets are the labels that are not -100, on all ranks together. A loss that is summed and
        divided by that number is the mean over the step's tokens, however they are batched.

        Args:
            accumulate: How many batches make a step. The last step of an epoch may have fewer.
            shifted: Leave out each row's first label, as a causal loss does.

        Example:
            >>> data = padwise.Dataset({"input_ids": [[5, 6], [7, 8], [8, 9, 10]]})
            >>> loader = padwise.Loader(data, padwise.Collator(objective="causal"), batch_size=1)
            >>> [(len(batches), targets) for batches, targets in loader.steps(2)]
            [(2, 2), (1, 2)]
        """
        steps = Steps.on_ranks(
            arguments.integer("accumulate", accumulate, 1),
            arguments.flag("shifted", shifted),
            self._share,
            self._group,
            ranks.peers_in(self._group, self._world_size),
            self._even,
        )
        return self._pass(is_built=True, steps=steps)

    def _unbuilt(self) -> Iterator[frameworks.Unbuilt]:
        return self._pass(is_built=False)

    def _pass(self, is_built: bool, steps: Steps | None = None) -> Iterator[Any]:
        """Yields the batches of one pass, or its `steps`.

        Without `is_built`, it yields a function that builds each batch.
        """
        self._follow_stream_epoch()
        share = self._share
        must_agree = self._must_agree(share)
        if frameworks.is_trainer_evaluating() and not self._has_equal_batches(share):
            raise ValueError(
                "Trainer takes the batches of an evaluation for equally large, so it would weight "
                "the losses of this Loader wrongly; evaluate with its own DataLoader, by passing "
                "a padwise.Dataset and a Collator"
            )
        if next(self._passes) == 1:
            self._warn_of_unused_rows()
        is_held_back = frameworks.is_lightning_fetching_ahead()
        if steps is not None:
            steps.begin()
        with self._progress.begin() as (opening, reach), ThreadGroup() as threads:
            meeting = self._meet(opening, share, must_agree)
            jobs = self._schedule.jobs(threads, opening, share)
            maker, is_counting = self._maker(opening.epoch, share, steps), threading.Event()

            def send(job: Job) -> Any:
                return None if is_counting.is_set() else maker.send(job)

            def count_rest(first: building.Built) -> LeftOver:
                is_counting.set()
                return self._left_over(first, batches, threads)

            if not is_built:
                batches = building.in_caller(jobs, lambda job: lambda: maker.receive(send(job)))
            elif self._prefetch:
                batches = building.ahead(threads, jobs, send, self._prefetch, maker.is_quick)
            else:
                batches = building.in_caller(jobs, send)
            agreed = batches
            if must_agree:
                agreed = self._in_step(agreed, opening, meeting, count_rest)
            if meeting is not None:
                agreed = meeting.watching(agreed)
            agreed = frameworks.marking_the_end(agreed)
            if steps is not None:
                for step in steps.grouped(agreed):
                    made, targets = zip(*(maker.receive(sent) for sent, _ in step), strict=True)
                    total = steps.total(targets)
                    reach(step[-1][1].cursor)
                    yield list(made), total
                return
            previous = opening.cursor
            for batch, job in agreed:
                # A batch that Lightning holds back is not done until it asks for the next one.
                reach(previous if is_held_back else job.cursor)
                previous = job.cursor
                yield maker.receive(batch) if is_built else batch

    def _meet(self, opening: Pass, share: Share, must_agree: bool) -> Meeting | None:
        """Compares this pass with those of the other ranks, if it has anything to do with them."""
        if not can_meet() or (size := ranks.group_size(self._group)) == 1:
            return None
        # With another `world_size`, the group may hold several sets of ranks with their own data.
        is_one_set = share.count * ranks.peers_in(self._group, self._world_size) == size
        if not (is_one_set or must_agree):
            return None
        terms = {}
        if is_one_set:
            terms = self._setup(opening.policy) | self._schedule.terms(opening, share)
            del terms["mask_seed"]
        remedy = (
            "A Loader takes its rank's share by itself, so give every rank the whole data, with "
            "the same options, seed and state. Every pass begins a new epoch, even a look at one "
            "batch, unless set_epoch() is called. world_size=1 says that this rank is meant to "
            "read all of its data"
        )
        return Meeting(self._group, terms, remedy)

    def _in_step(
        self,
        batches: Iterator[building.Built],
        opening: Pass,
        meeting: Meeting | None,
        count_rest: Callable[[building.Built], LeftOver],
    ) -> Iterator[building.Built]:
        """Yields `batches` until some rank has no more, and raises if that leaves many over."""
        # A resumed pass may have nothing left on some rank, so it waits for all of them.
        quorum = meeting.quorum() if meeting and not opening.cursor else nullcontext(lambda: True)
        left = yield from ranks.in_step(batches, self._group, quorum, count_rest)
        if not left.rows:
            return
        size = ranks.group_size(self._group)
        amount = f"{left.rows / ranks.peers_in(self._group, self._world_size):,.0f} of their rows"
        if left.is_more:
            amount = f"at least {amount}, and up to about {left.unread / size:.0%} of the data,"
        message = (
            f"one rank ran out of rows, so all stopped, and the others had {amount} left over; "
            "a Loader over a Dataset gives every row, and so does even_batches=False"
        )
        # An epoch from an older state must end as it would have.
        if left.excess / size > _SLACK and opening.policy is CURRENT:
            raise ValueError(message)
        if not self._warnings.given:
            self._warnings.once(message)

    def _warn_of_unused_rows(self) -> None:
        """Warns if the data is a mix of `Dataset`s that leaves out much of some source."""
        report = self.dataset._report if isinstance(self.dataset, Dataset) else None
        for name, source in report.items() if isinstance(report, MixReport) else ():
            if 0 < source.passes < 1 - _SLACK:
                self._warnings.once(
                    f"a mix of Datasets is fixed, so every epoch has the same {source.passes:.0%} "
                    f"of source {name!r}, and never the rest; give mix() the size= of the whole "
                    "run and train for one epoch, or mix shuffled Streams"
                )
                return

    @cached_property
    def _passes(self) -> Iterator[int]:
        """Numbers the passes that this object begins, from 0."""
        return itertools.count()

    @cached_property
    def _warnings(self) -> Warnings:
        return Warnings()

    def _left_over(
        self, first: building.Built, rest: Iterator[building.Built], threads: ThreadGroup
    ) -> LeftOver:
        """Counts the rows that this rank has left after another ran out, for a limited time."""
        assert isinstance(self._schedule, StreamSchedule)
        rows, unread, is_more = len(first[1].positions), self._schedule.unread, True
        further = 0
        deadline = time.monotonic() + _SECONDS_TO_COUNT
        # The source may be endless, or wait for ever. Its errors no longer matter.
        timer = threading.Timer(_SECONDS_TO_COUNT, threads.stop, [deadline])
        timer.start()
        with suppress(Exception):
            for _, job in rest:
                rows, further = rows + len(job.positions), further + 1
                if time.monotonic() > deadline:
                    break
            else:
                is_more = time.monotonic() > deadline
        timer.cancel()
        return LeftOver(rows, further / first[1].cursor["steps"], is_more, unread)

    def _maker(self, epoch: int, share: Share, steps: Steps | None) -> building.BatchMaker:
        seed = building.mask_seed(
            self.collate_fn, self._drawn_seed, self._batching.seed, epoch, share.index
        )
        given = self.dataset, self.collate_fn, self._device, share.index, seed
        if steps is None:
            return building.BatchMaker(*given)
        return building.CountingMaker(steps.targets_in, *given)

    @property
    def _share(self) -> Share:
        """This rank's share, looked up at each use since the process group may be made later."""
        return ranks.own_share(self._rank, self._world_size, self._group)

    def _must_agree(self, share: Share) -> bool:
        """Returns whether the ranks must agree at each step that they all have another batch.

        It also raises if the stream cannot be shared out correctly.
        """
        if not isinstance(self.dataset, Stream) or share.count == 1:
            return False
        self.dataset._require_seed()
        # A stream that is split already may be split again only among the ranks within that share,
        # such as those of one machine. That takes an explicit `world_size` other than `split`.
        split = max(count or 1 for count in self.dataset._root.shares_made())
        if split > 1 and self._world_size in (None, split):
            raise ValueError(
                f"the stream is one of {split} shares already, and splitting it again would lose "
                "rows; give the Loader the whole stream, without shard() or split_dataset_by_node"
            )
        if self._even:
            ranks.require_process_group()
        return self._even

    def _follow_stream_epoch(self) -> None:
        """Applies any new call of the stream's `set_epoch` to this loader too."""
        if isinstance(data := vars(self)["dataset"], Stream):
            epoch = data._epoch
            if epoch.times_set != self._stream_epochs_seen:
                self._stream_epochs_seen = epoch.times_set
                self._progress.set_epoch(epoch.value)

    def _setup(self, policy: Policy) -> dict[str, Any]:
        """Returns the data's identity and the options, which a state must match to be loaded."""
        collate, masking = self.collate_fn, building.masking_of(self.collate_fn)
        setup = {
            **self._schedule.identity(self._share, policy),
            **self._batching.identity(),
            "even_batches": self._even,
            "mask_seed": masking and masking.seed,
        }
        if self._length_columns:
            setup["length_columns"] = list(self._length_columns)
        if (
            policy.records_widths
            and isinstance(self.dataset, Stream)
            and self._batching.needs_lengths
        ):
            setup["widths"] = collate._cost_options() if isinstance(collate, Collator) else None
        return setup


def _for_rank(state: Mapping[str, Any], rank: int) -> Mapping[str, Any]:
    """Returns `state` adapted to `rank`, if another rank saved it over a stream.

    The other rank's cursor does not apply to this rank's share, but both took the same number of
    steps. So the new cursor reads the share from its start, and skips that many batches.
    """
    setup, cursor = state["setup"], cursor_of(state)
    if "rank" not in setup:
        return state
    if cursor and cursor.get("rank", setup["rank"]) != rank:
        cursor = {"from": None, "before": 0, "steps": cursor["steps"]}
    return {**state, "setup": {**setup, "rank": rank}, "place": cursor and {**cursor, "rank": rank}}


def _measure(
    collate_fn: object, batching: Batching, names: Sequence[str] | None, view: View, policy: Policy
) -> TokenCosts:
    """Returns the token costs of the rows, or zeros if the batching does not need lengths."""
    if not batching.needs_lengths:
        return [TokenCost(np.zeros(len(view), np.int64))]
    if names is None and batching.max_tokens is not None and policy.counts_all_columns:
        names = token_columns(collate_fn, view)
    return policy.costs(collate_fn, view, names)


def _checked_length_columns(names: Iterable[str], batching: Batching) -> tuple[str, ...]:
    if not (checked := arguments.column_names("length_columns", names)):
        raise ValueError("length_columns is empty; name at least one, or leave it out")
    if not batching.needs_lengths:
        raise ValueError("length_columns does nothing without max_tokens or group_by_length")
    return checked
