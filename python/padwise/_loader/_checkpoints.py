"""Epochs, the place reached in one, and the saved state that records both."""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from padwise._loader._frameworks import unannounced_epoch
from padwise._stream._node import STATE_VERSION
from padwise._util import _arguments

#: For a version, whatever must be the same for a place to mean the same.
Setup = Callable[[int], Mapping[str, Any]]


@dataclass
class Pass:
    """One run through the data. `place` is plain data, and None at the start of the epoch."""

    epoch: int
    place: Any = None
    #: The version whose order the epoch has. Only the epoch of an older state has an older one.
    version: int = STATE_VERSION

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"version": 1} | state)


class Progress:
    """Counts passes. A pass begins when its first batch is asked for, because `DataLoader`
    makes iterators that it never uses."""

    _announced: int | None = None

    def __init__(self) -> None:
        self._next = Pass(0)
        self._opening: Pass | None = None  # where the pass under way began
        self._reached: Pass | None = None  # outlives a `break`, after which users save

    @contextmanager
    def begin(self) -> Iterator[tuple[Pass, Callable[[Any], None]]]:
        """Takes the next pass: its opening, and a function to call with each place it reaches."""
        if self._announced is not None:
            self.set_epoch(self._announced)
        if (epoch := unannounced_epoch() or 0) > self._next.epoch:
            self.set_epoch(epoch)
        opening, self._next = self._next, Pass(self._next.epoch + 1)
        reached = Pass(opening.epoch, None, opening.version)

        def reach(place: Any) -> None:
            # Each time, since another pass may have been begun to look at a batch.
            self._opening, self._reached, reached.place = opening, reached, place

        reach(opening.place)
        try:
            yield opening, reach
            self._reached = self._announced = None
        finally:
            if self._opening is opening:
                self._opening = None

    def leave(self) -> None:
        """Gives up the latest pass for the next."""
        self._opening = self._reached = None

    def set_epoch(self, epoch: int) -> None:
        epoch, self._announced = _arguments.integer("epoch", epoch), None
        # Training loops set the epoch again after loading a state, which must not rewind it.
        if epoch != self._next.epoch:
            self._next = Pass(epoch)
        if self._opening is None:
            self._reached = None

    def announce(self, epoch: int) -> None:
        """Says which epoch is starting: that of the pass just begun, or else of the next one."""
        self._announced = _arguments.integer("epoch", epoch)

    def state(self, setup: Setup) -> dict[str, Any]:
        at = self._reached or self._next
        return {
            "version": at.version,
            "setup": copy.deepcopy(setup(at.version)),
            "epoch": at.epoch,
            "place": copy.deepcopy(at.place),
        }

    def load(self, state: Mapping[str, Any], setup: Setup) -> None:
        check_form(state)
        _check_setup(state["setup"], setup(state["version"]))
        epoch = _arguments.integer("epoch", state["epoch"])
        self._next = Pass(epoch, copy.deepcopy(state["place"]), state["version"])
        self._announced = None
        self.leave()


def check_form(state: Mapping[str, Any]) -> None:
    if not isinstance(state, Mapping):
        raise TypeError(f"the state must be a dict from state_dict(), not {type(state).__name__}")
    if "version" in state and state["version"] not in range(1, STATE_VERSION + 1):
        raise ValueError(
            f"the state has version {state['version']!r}, but this padwise reads up to version "
            f"{STATE_VERSION}: upgrade padwise"
        )
    if not {"version", "setup", "epoch", "place"} <= state.keys():
        raise ValueError("this is not a state from padwise's state_dict()")


def _check_setup(saved: Mapping[str, Any], setup: Mapping[str, Any]) -> None:
    differences = [
        f"{name} was {saved.get(name)!r} and is now {setup.get(name)!r}"
        for name in {**setup, **saved}
        if saved.get(name) != setup.get(name)
    ]
    if differences:
        raise ValueError(f"the state is from other data or options: {'; '.join(differences)}")
