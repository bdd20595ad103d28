"""The public `Loader`."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from padwise._collate.collator import Collator, token_columns
from padwise._collate.cost import TokenCost, TokenCosts
from padwise._data.dataset import Dataset, view_of
from padwise._data.view import View
from padwise._loader import building, frameworks, passes, ranks
from padwise._loader.batching import Batching
from padwise._loader.schedules import DatasetSchedule, StreamSchedule
from padwise._loader.state import Progress, check_form, cursor_of, for_rank
from padwise._loader.steps import Steps
from padwise._stream.node import Share
from padwise._stream.policy import Policy
from padwise._stream.shuffle import unshuffled_branches
from padwise._stream.stream import Stream
from padwise._util import arguments
from padwise._util.cached import cached_property
from padwise._util.messages import Warnings
from padwise._util.pickling import Pickled, PublicObject

if TYPE_CHECKING:
    import torch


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
        self._progress.load(for_rank(state, self._share.index), self._setup)
        if self._drawn_seed is not None and state.get("drawn_seed") is not None:
            self._drawn_seed = arguments.random_seed(state["drawn_seed"])

    def _has_more_ranks_in_mid_epoch(self, state: Mapping[str, Any]) -> bool:
        """Returns whether `state` is from an unfinished epoch that ran on fewer ranks than now."""
        cursor = cursor_of(state)
        before = (cursor or {}).get("world_size", self._share.count)
        return bool(
            before < self._share.count and cursor["steps"] < self._schedule.length(Share(0, before))
        )

    def __len__(self) -> int:
        """Returns the number of batches in a whole epoch on this rank, the same for all epochs."""
        return self._schedule.length(self._share)

    def __iter__(self) -> Iterator[Any]:
        return passes.run(self)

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
            self._peers,
            self._even,
        )
        return passes.run(self, steps=steps)

    def _unbuilt(self) -> Iterator[frameworks.Unbuilt]:
        return passes.run(self, is_built=False)

    @cached_property
    def _pass_numbers(self) -> Iterator[int]:
        """Numbers the passes that this object begins, from 0."""
        return itertools.count()

    @cached_property
    def _warnings(self) -> Warnings:
        return Warnings()

    @property
    def _share(self) -> Share:
        """This rank's share, looked up at each use since the process group may be made later."""
        return ranks.own_share(self._rank, self._world_size, self._group)

    @property
    def _peers(self) -> int:
        """How many ranks take each share."""
        return ranks.peers_in(self._group, self._world_size)

    def _must_agree(self, share: Share) -> bool:
        """Returns whether the ranks must agree at each step that they all have another batch.

        It also raises if the stream cannot be shared out correctly.
        """
        if not isinstance(self.dataset, Stream) or share.count == 1:
            return False
        self.dataset._require_seed()
        # A stream that is split already may be split again only among the ranks within that share,
        # such as those of one machine. That takes an explicit `world_size` other than `split`.
        split = self.dataset._root.most_shares_made()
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
