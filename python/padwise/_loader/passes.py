"""Runs one pass of a `Loader`: it meets the other ranks, builds the batches and records cursors."""

import threading
from collections.abc import Iterator
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

from padwise._data.dataset import Dataset
from padwise._data.mix_report import MixReport
from padwise._loader import building, frameworks, lockstep, ranks
from padwise._loader.building import Built
from padwise._loader.meeting import Meeting, can_meet
from padwise._loader.schedules import Job, StreamSchedule
from padwise._loader.state import Pass
from padwise._loader.steps import Steps
from padwise._stream.node import Share
from padwise._util.threads import ThreadGroup

if TYPE_CHECKING:
    from padwise._loader.loader import Loader

#: A mix that has this fraction of a source is taken to have all of it.
_NEARLY_ALL = 0.98


def run(loader: "Loader", *, is_built: bool = True, steps: Steps | None = None) -> Iterator[Any]:
    """Yields the batches of one pass, or its `steps`.

    Without `is_built`, it yields a function that builds each batch.
    """
    loader._follow_stream_epoch()
    share = loader._share
    must_agree = loader._must_agree(share)
    if frameworks.is_trainer_evaluating() and not _has_equal_batches(loader, share):
        raise ValueError(
            "Trainer takes the batches of an evaluation for equally large, so it would weight "
            "the losses of this Loader wrongly; evaluate with its own DataLoader, by passing "
            "a padwise.Dataset and a Collator"
        )
    if next(loader._pass_numbers) == 1:
        _warn_of_unused_rows(loader)
    is_held_back = frameworks.is_lightning_fetching_ahead()
    if steps is not None:
        steps.begin()
    with loader._progress.begin() as (opening, reach), ThreadGroup() as threads:
        meeting = _meet(loader, opening, share, must_agree)
        jobs = loader._schedule.jobs(threads, opening, share)
        maker, is_counting = _maker(loader, opening.epoch, share, steps), threading.Event()

        def send(job: Job) -> Any:
            return None if is_counting.is_set() else maker.send(job)

        if not is_built:
            # The last batch may be built after counting has begun, so this does not use `send`.
            batches = building.in_caller(jobs, lambda job: lambda: maker.receive(maker.send(job)))
        elif loader._prefetch:
            batches = building.ahead(threads, jobs, send, loader._prefetch, maker.is_quick)
        else:
            batches = building.in_caller(jobs, send)
        if must_agree:
            batches = _in_step(loader, batches, opening, meeting, threads, is_counting)
        if meeting is not None:
            batches = meeting.watching(batches)
        batches = frameworks.marking_the_end(batches)
        if steps is not None:
            for step in steps.grouped(batches):
                made, targets = zip(*(maker.receive(sent) for sent, _ in step), strict=True)
                total = steps.total(targets)
                reach(step[-1][1].cursor)
                yield list(made), total
            return
        previous = opening.cursor
        for batch, job in batches:
            # A batch that Lightning holds back is not done until it asks for the next one.
            reach(previous if is_held_back else job.cursor)
            previous = job.cursor
            yield maker.receive(batch) if is_built else batch


def _has_equal_batches(loader: "Loader", share: Share) -> bool:
    """Returns whether all batches on all ranks are sure to have the same number of rows."""
    batching, data = loader._batching, loader.dataset
    if batching.max_tokens or not batching.batch_size:
        return False
    step = batching.batch_size * share.count
    return batching.drop_last or (isinstance(data, Dataset) and len(data) % step == 0)


def _warn_of_unused_rows(loader: "Loader") -> None:
    """Warns if the data is a mix of `Dataset`s that leaves out much of some source."""
    report = loader.dataset._report if isinstance(loader.dataset, Dataset) else None
    for name, source in report.items() if isinstance(report, MixReport) else ():
        if 0 < source.passes < _NEARLY_ALL:
            loader._warnings.once(
                f"a mix of Datasets is fixed, so every epoch has the same {source.passes:.0%} "
                f"of source {name!r}, and never the rest; give mix() the size= of the whole "
                "run and train for one epoch, or mix shuffled Streams"
            )
            return


def _meet(loader: "Loader", opening: Pass, share: Share, must_agree: bool) -> Meeting | None:
    """Compares this pass with those of the other ranks, if it has anything to do with them."""
    if not can_meet() or (size := ranks.group_size(loader._group)) == 1:
        return None
    # With another `world_size`, the group may hold several sets of ranks with their own data.
    is_one_set = share.count * loader._peers == size
    if not (is_one_set or must_agree):
        return None
    terms = {}
    if is_one_set:
        terms = loader._setup(opening.policy) | loader._schedule.terms(opening, share)
        del terms["mask_seed"]
    remedy = (
        "A Loader takes its rank's share by itself, so give every rank the whole data, with "
        "the same options, seed and state. Every pass begins a new epoch, even a look at one "
        "batch, unless set_epoch() is called. world_size=1 says that this rank is meant to "
        "read all of its data"
    )
    return Meeting(loader._group, terms, remedy)


def _maker(loader: "Loader", epoch: int, share: Share, steps: Steps | None) -> building.BatchMaker:
    seed = building.mask_seed(
        loader.collate_fn, loader._drawn_seed, loader._batching.seed, epoch, share.index
    )
    given = loader.dataset, loader.collate_fn, loader._device, share.index, seed
    if steps is None:
        return building.BatchMaker(*given)
    return building.CountingMaker(steps.targets_in, *given)


def _in_step(
    loader: "Loader",
    batches: Iterator[Built],
    opening: Pass,
    meeting: Meeting | None,
    threads: ThreadGroup,
    is_counting: threading.Event,
) -> Iterator[Built]:
    """Yields `batches` until some rank has no more, and reports the rows that are left over.

    It sets `is_counting` before it reads those, so that no batches are built of them.
    """

    def count_rest(first: Built) -> lockstep.LeftOver:
        is_counting.set()
        assert isinstance(loader._schedule, StreamSchedule)
        return lockstep.left_over(first, batches, loader._schedule.unread, threads)

    # A resumed pass may have nothing left on some rank, so it waits for all of them.
    quorum = meeting.quorum() if meeting and not opening.cursor else nullcontext(lambda: True)
    left = yield from lockstep.in_step(batches, loader._group, quorum, count_rest)
    if left.rows:
        size = ranks.group_size(loader._group)
        lockstep.report(left, size, loader._peers, opening.policy, loader._warnings)
