"""The batches that one rank is to build in one pass, over a Dataset or over a Stream."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from padwise import _native
from padwise._collate.cost import TokenCosts
from padwise._data.checksums import checksum, view_checksum
from padwise._data.huggingface import steps_of
from padwise._data.view import View
from padwise._errors import DataError
from padwise._loader.batching import Batches, Batching, row_sizes
from padwise._loader.epochs import Epochs, batches_from, evened
from padwise._loader.state import Pass
from padwise._stream.inputs import ShardedIterable
from padwise._stream.node import Context, Node, RowQueue, Share
from padwise._stream.policy import CURRENT, Policy
from padwise._stream.source import progress_of, sources_of
from padwise._util import Integers
from padwise._util.arguments import INT64_MAX
from padwise._util.threads import ThreadGroup

# Over a stream, lengths are grouped among the rows that would fill this many batches ungrouped.
_BATCHES_GROUPED = 128
# How many rows are measured at first to fill those batches. More follow if they are too few.
_ROWS_MEASURED = 4096


class Job(NamedTuple):
    """One batch to build, which is the rows of `view` at `positions`."""

    view: View
    positions: Integers
    #: A number for seeding the batch's masks. It differs between the batches of a rank's epoch, and
    #: stays the same after a resume.
    key: int
    #: The cursor to resume from once this batch has been handed out.
    cursor: dict[str, Any]


#: Jobs in groups. Moving to the next group may wait for data, but moving within a group never does.
JobGroups = Iterator[Iterator[Job]]


#: Returns what the rows of a view count against a token budget.
Measure = Callable[[View, Policy], TokenCosts]


def _refuse_large_rows(batching: Batching, view: View, costs: TokenCosts) -> None:
    if batching.has_large_rows(costs):
        sizes = row_sizes(costs)
        raise DataError(
            f"{view.describe_position(int(sizes.argmax()))} comes to {sizes.max():,} tokens with "
            f"all of its axes, which is more than max_tokens={batching.max_tokens}; raise it"
        )


class DatasetSchedule:
    """Plans one rank's batches over a `Dataset`.

    Its cursor says that "world_size" ranks have each taken "steps" batches, beginning at the index
    "start" of the epoch's rows. With balanced steps, "planned_for" is the number of ranks for which
    the epoch was ordered.
    """

    def __init__(self, view: View, batching: Batching, measure: Measure, even: bool) -> None:
        self._view, self._batching, self._even = view, batching, even
        self._costs = functools.cache(functools.partial(measure, view))
        self._epochs = functools.cache(lambda policy: Epochs(batching, self._costs(policy)))
        self._identity = functools.cache(self._describe)
        # Counting the batches now makes a row over the budget fail here, and not in the first pass.
        # Where several columns count, it waits, since a state may yet be loaded that counts fewer.
        if len(self._costs(CURRENT)) == 1:
            self.length(Share())

    def identity(self, share: Share, policy: Policy) -> dict[str, Any]:
        return self._identity(policy)

    def terms(self, opening: Pass, share: Share) -> dict[str, Any]:
        """Returns what decides the ranks' shares of a pass, as changes to the loader's setup."""
        cursor = opening.cursor
        if cursor and cursor["world_size"] == share.count:
            # Ranks that each saved their own state need not have come equally far.
            cursor = {key: value for key, value in cursor.items() if key != "steps"}
        order = {"epoch": opening.epoch} if self._batching.is_random else {"seed": None}
        return {**order, "the loaded place": cursor}

    def _describe(self, policy: Policy) -> dict[str, Any]:
        widths = [
            item
            for cost in (self._costs(policy) if self._batching.needs_lengths else ())
            for item in (
                checksum(cost.widths),
                cost.multiple,
                cost.joined,
                *map(checksum, cost.axes),
            )
        ]
        return {"data": view_checksum(self._view, policy.read_row), "widths": widths or None}

    def length(self, share: Share) -> int:
        count = self._epochs(CURRENT).count
        if not self._even:
            return len(range(share.index, count, share.count))
        return count // share.count if self._batching.drop_last else -(-count // share.count)

    def jobs(self, threads: ThreadGroup, opening: Pass, share: Share) -> JobGroups:
        cursor = opening.cursor or {"start": 0, "world_size": share.count, "steps": 0}
        epochs = self._epochs(opening.policy)
        # An epoch keeps the order that it began in, however many ranks go on with it.
        planned_for = cursor.get("planned_for", share.count)
        whole = epochs.batches(opening.epoch, opening.policy, planned_for)
        batches, done = self._dealt(whole, cursor, share.count)
        # An epoch from an older state must end as it would have, so nothing in it is refused.
        if opening.policy is CURRENT:
            _refuse_large_rows(self._batching, self._view, self._costs(CURRENT))
            if self._even and len(batches) % share.count:
                raise _too_few_rows(share.count, cursor["world_size"])
        more = {"planned_for": planned_for} if epochs.balances_steps else {}
        return iter([self._jobs(batches, share, done, more)])

    def _jobs(
        self, batches: Batches, share: Share, done: int, more: dict[str, int]
    ) -> Iterator[Job]:
        start = int(batches.offsets[0])
        for step, turn in enumerate(self._turns(batches, share)[done:], done + 1):
            cursor = {"start": start, "world_size": share.count, "steps": step, **more}
            yield Job(self._view, batches[turn % len(batches)], start + turn, cursor)

    def _turns(self, batches: Batches, share: Share) -> range:
        """Returns the numbers of a rank's batches. A number past the last batch wraps around."""
        short = -len(batches) % share.count if self._even else 0
        return range(share.index, len(batches) + short, share.count)

    def _dealt(self, whole: Batches, cursor: dict[str, int], ranks: int) -> tuple[Batches, int]:
        """Returns the batches for the ranks to take in turn, and how many each has taken.

        If the number of ranks has changed since `cursor`, the remaining rows are dealt anew.
        """
        batches = self._from(whole, cursor["start"], cursor["world_size"])
        if cursor["world_size"] == ranks:
            return batches, cursor["steps"]
        taken = min(cursor["steps"] * cursor["world_size"], len(batches))
        return self._from(whole, int(batches.offsets[taken]), ranks), 0

    def _from(self, whole: Batches, start: int, ranks: int) -> Batches:
        """Returns the batches from the row index `start` on, evened out for `ranks` if asked."""
        batches = batches_from(whole, start)
        return evened(batches, ranks, self._batching.drop_last) if self._even else batches


def _too_few_rows(ranks: int, ranks_before: int) -> ValueError:
    remedy = "set drop_last=True to leave out the last step, or even_batches=False"
    if ranks != ranks_before:
        remedy = f"finish this epoch with world_size {ranks_before}, or set_epoch() to the next"
    return ValueError(
        f"there are too few rows to give {ranks} ranks the same number of batches without "
        f"repeating some; {remedy}"
    )


class StreamSchedule:
    """Plans one rank's batches over a `Stream`, one group of batches at a time.

    In its cursor, "from" is the stream's cursor at the start of the current group, "before" counts
    the batches before that group, and "steps" counts all batches handed out. It names its "rank",
    because `torch.distributed.checkpoint` may keep one rank's cursor with another's setup.
    """

    def __init__(
        self, root: Node, tallies: dict[Node, Any], batching: Batching, measure: Measure
    ) -> None:
        self._root, self._tallies, self._batching, self._measure = root, tallies, batching, measure
        self._identity = functools.cache(root.identity)

    def identity(self, share: Share, policy: Policy) -> dict[str, Any]:
        return {**self._identity(policy), "rank": share.index, "world_size": share.count}

    def terms(self, opening: Pass, share: Share) -> dict[str, Any]:
        """Returns what decides the ranks' shares of a pass, as changes to the loader's setup."""
        # The loader's seed changes the shares only through a shuffle, which the setup describes.
        return {
            "rank": None,
            "seed": None,
            "epoch": opening.epoch,
            "resuming": opening.cursor is not None,
            "the seed of an IterableDataset": [
                str(getattr(step.generator.bit_generator.seed_seq, "entropy", None))
                for source in sources_of(self._root)
                if isinstance(source.data, ShardedIterable)
                for step in steps_of(source.data.data)
                if getattr(step, "generator", None)
            ],
        }

    def length(self, share: Share) -> int:
        raise TypeError("a Loader over a Stream has no len()")

    @property
    def unread(self) -> float:
        """Roughly the fraction of its share that the latest pass has not read."""
        return 1 - progress_of(self._root, self._tallies)

    def jobs(self, threads: ThreadGroup, opening: Pass, share: Share) -> JobGroups:
        batching, policy = self._batching, opening.policy
        by_rows = policy.shares_by_rows and batching.max_tokens is None
        context = Context(threads, opening.epoch, share, self._tallies, policy, by_rows)
        cursor = opening.cursor or {"from": None, "before": 0, "steps": 0}
        queue = RowQueue(self._root, context, cursor["from"])
        # If the ranks use the same seed, they take their short and their long batches at the same
        # steps.
        own = 0 if policy.balanced_steps and batching.batch_size else share.index
        before, done = cursor["before"], cursor["steps"]
        while not queue.at_end:
            view, batches, rows = self._next_batches(queue, policy)
            if batching.group_by_length:
                batches = batches.shuffled(_native.mix([batching.seed, opening.epoch, own, before]))
            group = {"rank": share.index, "from": queue.cursor, "before": before}
            yield self._jobs(view, batches, group, max(0, done - before))
            queue.advance(rows)
            before += len(batches)

    @staticmethod
    def _jobs(view: View, batches: Batches, group: dict[str, Any], done: int) -> Iterator[Job]:
        for index in range(done, len(batches)):
            key = group["before"] + index
            yield Job(view, batches[index], key, {**group, "steps": key + 1})

    def _next_batches(self, queue: RowQueue, policy: Policy) -> tuple[View, Batches, int]:
        """Returns a view of the next rows, their batches, and how many rows those use up."""
        batching = self._batching
        wanted = _BATCHES_GROUPED if batching.group_by_length else 1
        asked = wanted * (1 if batching.max_tokens else batching.batch_size or 1)
        # A window can hold far more rows than one round of grouping needs.
        most = max(asked, _ROWS_MEASURED) if batching.group_by_length else INT64_MAX
        while True:
            held = queue.hold(asked)
            is_last = held < asked
            view = queue.peek(held if is_last else min(held, most))
            costs = self._measure(view, policy)
            batches = batching.cut(costs, view.positions(range(len(view))), view.describe_position)
            if not is_last and len(batches[len(batches) - 1]) != batching.batch_size:
                # The last batch is left for later, since rows yet to come may belong in it.
                batches = batches.first(len(batches) - 1)
            if is_last or len(batches) >= wanted:
                break
            if len(view) == held:
                asked = held * 5 // 4 + 1
            else:
                most *= 2
        if policy is CURRENT:
            _refuse_large_rows(batching, view, costs)
        if batching.group_by_length and not is_last:
            batches = batches.first(wanted)
        used = int(batches.offsets[-1])
        if is_last and batching.drop_last:
            batches = batching.without_short_end(batches)
        if batching.group_by_length:
            batches = batching.group(costs, batches.order[: batches.offsets[-1]])
        return view, batches, used
