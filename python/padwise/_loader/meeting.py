"""Lets ranks compare their loaders when a pass begins, though some of them may never begin it.

A collective would hang where one rank alone looks at a batch. So the ranks meet in their process
group's key-value store, where a rank can give up waiting, and a late rank still finds what the
others left.
"""

import hashlib
import inspect
import json
import os
import sys
import time
import traceback
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import count
from typing import Any, TypeVar

from padwise._loader.state import differences
from padwise._util.optional import data_loader_worker, initialized_distributed

T = TypeVar("T")

#: How long a rank waits for the others before it hands out its first batch.
_SECONDS_TO_WAIT = 5.0
_SECONDS_BETWEEN_LOOKS = 0.005
#: A pass that has taken this many steps is more than a look at the data.
_STEPS_OF_A_PEEK = 16

#: How many passes this process has begun in each loop.
_passes: Counter[str] = Counter()
#: The loops to which some rank has not come. Nobody waits there a second time.
_deserted: set[str] = set()


class Meeting:
    """One rank's attendance at the start of a pass, which raises if the ranks' `terms` differ.

    Passes belong together if each is the nth that the same loop has begun. So a rank that looks
    at a batch elsewhere in the program is not compared with the ranks that train.

    Args:
        group: The process group, or None for all ranks.
        terms: Plain data that must be the same on every rank.
        remedy: The advice that ends the error's message.
    """

    def __init__(self, group: Any, terms: Mapping[str, Any], remedy: str) -> None:
        distributed = initialized_distributed()
        group = group or distributed.group.WORLD
        self._rank, self._size = distributed.get_rank(), group.size()
        self._terms, self._remedy = json.loads(json.dumps(terms)), remedy
        self._loop = _digest([distributed.get_process_group_ranks(group), _calling_loop()])
        _passes[self._loop] += 1

        # The store of torchrun outlives the ranks that it restarts.
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        store = distributed.distributed_c10d._get_process_group_store(group)
        self._by_loop, self._by_terms = (
            distributed.PrefixStore(f"padwise/{attempt}/{name}", store)
            for name in (f"{self._loop}/{_passes[self._loop]}", _digest(terms))
        )
        self._is_open = True
        #: Whether every rank came in time. All ranks get the same answer.
        self._is_punctual = False
        with suppress(RuntimeError):  # The rank that serves the store may have finished.
            self._arrive()
        self._look()

    def _arrive(self) -> None:
        store, own = self._by_loop, json.dumps([self._rank, self._terms])
        first_rank, first_terms = json.loads(store.compare_set("first", "", own))
        if found := differences(first_terms, self._terms):
            said = (
                f"{name} is {first!r} on rank {first_rank} and {other!r} on rank {self._rank}"
                for name, first, other in found
            )
            store.set("differences", "; ".join(said))
        store.add("arrived", 1)
        deadline = time.monotonic() + (0 if self._loop in _deserted else _SECONDS_TO_WAIT)
        while not self._have_all_arrived() and time.monotonic() < deadline:
            time.sleep(_SECONDS_BETWEEN_LOOKS)
        self._is_punctual = _decide(store, "punctual", self._have_all_arrived())
        _deserted.add(self._loop)

    def _have_all_arrived(self) -> bool:
        return bool(self._by_loop.add("arrived", 0) >= self._size)

    def _look(self) -> None:
        """Raises if a rank that has arrived so far disagrees, and leaves once all have."""
        store, problem, self._is_open = self._by_loop, None, False
        with suppress(RuntimeError):
            self._is_open = not self._have_all_arrived()
            if store.check(["differences"]):
                problem = store.get("differences").decode()
            if not self._is_open:
                _deserted.discard(self._loop)
                if store.add("left", 1) == self._size:
                    for key in ("first", "differences", "arrived", "punctual", "left"):
                        store.delete_key(key)
        if problem:
            raise ValueError(
                f"the ranks disagree, so rows would be lost or repeated: {problem}. {self._remedy}"
            )

    def watching(self, items: Iterator[T]) -> Iterator[T]:
        """Yields `items`, and after each one looks for the ranks that have not arrived yet."""
        for item in items:
            yield item
            if self._is_open:
                self._look()

    @contextmanager
    def quorum(self) -> Iterator[Callable[[], bool]]:
        """Yields a function to call once at each step, which says whether all ranks take part.

        All ranks get the same answer for the same step. If they were not punctual, they take part
        from a step after the last one has arrived. Ranks that read with the same terms in different
        loops take part too, once they are past a peek.
        """
        if self._is_punctual:
            yield lambda: True
            return
        store, steps = self._by_terms, count()

        def are_all_present() -> bool:
            step = next(steps)
            if step < _STEPS_OF_A_PEEK:
                return step > 0 and _decide(self._by_loop, str(step), not self._is_open)
            return _decide(store, str(step), store.add("present", 0) >= self._size)

        store.add("present", 1)
        try:
            yield are_all_present
        finally:
            with suppress(RuntimeError):
                store.add("present", -1)


def can_meet() -> bool:
    """Returns whether this process is a rank. A forked worker must not use its rank's socket."""
    return bool(initialized_distributed()) and not data_loader_worker()


def _decide(store: Any, question: str, proposal: bool) -> bool:
    """Returns the answer to `question` that any rank proposed first."""
    return bool(store.compare_set(question, "", str(proposal)) == b"True")


def _calling_loop() -> list[tuple[str, int]]:
    """Returns the functions and lines that led here.

    Generators are left out, because often only one rank wraps its loader in a progress bar.
    """
    return [
        (frame.f_code.co_qualname, line)
        for frame, line in traceback.walk_stack(sys._getframe())
        if not frame.f_code.co_flags & inspect.CO_GENERATOR
    ]


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]
