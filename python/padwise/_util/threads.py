"""Threads that work ahead of a consumer, keep results in order, and end when it leaves."""

import atexit
import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from typing import Any, Generic, Self, TypeVar

# This import registers pyarrow's exit handler, which shuts S3 down. That must happen after
# `_stop_all`, and exit handlers run in the reverse order of their registration.
import pyarrow.fs  # noqa: F401

from padwise._util import arguments

T = TypeVar("T")

# A thread inside a user's function or a blocking read cannot be interrupted, only waited for.
_SECONDS_TO_STOP = 0.25
_SECONDS_TO_STOP_AT_EXIT = 2.0
# Ctrl-C does not end a wait if it arrives just before the wait, or on another thread. So the
# consumer wakes up this often.
_SECONDS_TO_SEE_A_SIGNAL = 0.5


def thread_count(num_threads: int | None) -> int:
    """Returns `num_threads`, or by default the number of CPUs that this process may use."""
    if num_threads is not None:
        return arguments.integer("num_threads", num_threads, 1)
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Stopped(RuntimeError):
    """Unwinds a thread whose consumer has left."""


class ThreadGroup:
    """The threads of one pass over the data. Leaving its `with` block stops them all."""

    def __init__(self) -> None:
        self.cancelled = threading.Event()
        self._process = os.getpid()
        self._threads: dict[threading.Thread, threading.Condition] = {}
        #: The lock is re-entrant, since garbage collection can call `stop` while it is held.
        self._lock = threading.RLock()
        _groups.add(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.stop(time.monotonic() + _SECONDS_TO_STOP)

    @property
    def is_inherited(self) -> bool:
        """Returns whether this process is a forked child of the one that made the group.

        The child has none of the threads, and the locks that they held may never be released.
        """
        return self._process != os.getpid()

    def start(self, work: Callable[[], None], sleeps_on: threading.Condition) -> None:
        """Runs `work` on a new thread. `stop` wakes that thread by notifying `sleeps_on`."""
        thread = threading.Thread(target=work, name="padwise", daemon=True)
        with self._lock:
            self.check()
            self._threads = {
                other: condition for other, condition in self._threads.items() if other.is_alive()
            }
            self._threads[thread] = sleeps_on
            thread.start()

    def check(self) -> None:
        """Raises `Stopped` if the group has been stopped."""
        if self.cancelled.is_set():
            raise Stopped("this pass over the data has been stopped")

    def stop(self, deadline: float) -> None:
        """Tells the threads to stop, and waits for them until `time.monotonic()` is `deadline`."""
        if self.is_inherited:
            return
        self.cancelled.set()
        with self._lock:
            threads = dict(self._threads)
        for condition in threads.values():
            with condition:
                condition.notify_all()
        for thread in threads:
            if thread.is_alive() and thread is not threading.current_thread():
                thread.join(max(0.0, deadline - time.monotonic()))


_groups: weakref.WeakSet[ThreadGroup] = weakref.WeakSet()


@atexit.register
def _stop_all() -> None:
    """Stops every group at exit.

    A thread that returns from native code while Python shuts down can abort the process.
    """
    deadline = time.monotonic() + _SECONDS_TO_STOP_AT_EXIT
    for group in list(_groups):
        group.stop(deadline)


@dataclass(slots=True)
class _Slot:
    """Holds one result, at its position in the order.

    A slot that is `done` but has no `weight` marks the end: the items ran out, or `error` is set.
    """

    done: bool = False
    value: Any = None
    weight: int = 0
    error: BaseException | None = None


class Prefetcher(Generic[T]):
    """Computes `map(function, items)` on threads, ahead of the consumer.

    The threads start at once, and pause while the results that wait for the consumer weigh `limit`
    or more. `weigh` returns the weight of a result, which must be at least 1. An exception from
    either `items` or `function` is raised to the consumer, after the results that came before it.
    """

    def __init__(
        self,
        group: ThreadGroup,
        items: Generator[Any, None, None],
        function: Callable[[Any], T] = lambda item: item,
        *,
        limit: int,
        weigh: Callable[[T], int] = lambda _: 1,
        threads: int = 1,
    ) -> None:
        self._group, self._items, self._function = group, items, function
        self._limit, self._weigh = limit, weigh
        self._slots: deque[_Slot] = deque()
        self._waiting = 0
        self._ended = False
        self._changed = threading.Condition()
        self._taking = threading.Lock()
        for _ in range(threads):
            group.start(self._work, self._changed)

    def __iter__(self) -> Iterator[T]:
        while (slot := self._next_slot()).weight:
            yield slot.value
        if slot.error is not None:
            raise slot.error

    def _next_slot(self) -> _Slot:
        if self._group.is_inherited:
            raise RuntimeError("a pass cannot go on in a forked process; begin a new one there")
        with self._changed:
            while not (self._slots and self._slots[0].done):
                self._group.check()
                self._changed.wait(_SECONDS_TO_SEE_A_SIGNAL)
            slot = self._slots.popleft()
            self._waiting -= slot.weight
            self._changed.notify_all()
        return slot

    def _work(self) -> None:
        while self._fill_one():
            pass
        with self._taking:
            self._items.close()

    def _fill_one(self) -> bool:
        """Computes the next item's result into a new slot. Returns False once the work is over."""
        slot = _Slot()
        try:
            with self._taking:
                if not self._reserve(slot):
                    return False
                item = next(self._items, slot)
            if item is not slot:
                slot.value = self._function(item)
                slot.weight = self._weigh(slot.value)
        except BaseException as error:
            slot.error = error
        finally:
            with self._changed:
                slot.done = True
                self._waiting += slot.weight
                self._ended |= not slot.weight
                self._changed.notify_all()
        return True

    def _reserve(self, slot: _Slot) -> bool:
        """Waits for room under the limit and queues `slot`. Returns False if the work is over."""
        with self._changed:
            while not (self._ended or self._group.cancelled.is_set()):
                if self._waiting < self._limit:
                    self._slots.append(slot)
                    return True
                self._changed.wait()
        return False
