"""Epochs, the place reached in one, and the saved state that records both."""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from padwise._util import _arguments

STATE_VERSION = 1


@dataclass
class Pass:
    """One run through the data. `place` is plain data, and None at the start of the epoch."""

    epoch: int
    place: Any = None


class Progress:
    """Counts passes. A pass begins when its first batch is asked for, because `DataLoader`
    makes iterators that it never uses."""

    def __init__(self) -> None:
        self._next = Pass(0)
        self._opening: Pass | None = None  # where the pass under way began
        self._reached: Pass | None = None  # outlives a `break`, after which users save

    @property
    def current(self) -> Pass:
        """The opening of the pass under way, else of the next."""
        return self._opening or self._next

    @contextmanager
    def begin(self) -> Iterator[tuple[Pass, Callable[[Any], None]]]:
        """Takes the next pass: its opening, and a function to call with each place it reaches."""
        opening, self._next = self._next, Pass(self._next.epoch + 1)
        reached = Pass(opening.epoch)

        def reach(place: Any) -> None:
            # Each time, since another pass may have been begun to look at a batch.
            self._opening, self._reached, reached.place = opening, reached, place

        reach(opening.place)
        try:
            yield opening, reach
            self._reached = None
        finally:
            if self._opening is opening:
                self._opening = None

    def leave(self) -> None:
        """Gives up the latest pass for the next."""
        self._opening = self._reached = None

    def set_epoch(self, epoch: int) -> None:
        epoch = _arguments.integer("epoch", epoch)
        # Training loops set the epoch again after loading a state, which must not rewind it.
        if epoch != self._next.epoch:
            self._next = Pass(epoch)
        if self._opening is None:
            self._reached = None

    def state(self, setup: Mapping[str, Any]) -> dict[str, Any]:
        """`setup` is whatever must be the same for the place to mean the same."""
        at = self._reached or self._next
        place = copy.deepcopy(at.place)
        return {
            "version": STATE_VERSION,
            "setup": copy.deepcopy(setup),
            "epoch": at.epoch,
            "place": place,
        }

    def load(self, state: Mapping[str, Any], setup: Mapping[str, Any]) -> None:
        _check_state(state, setup)
        self._next = Pass(
            _arguments.integer("epoch", state["epoch"]), copy.deepcopy(state["place"])
        )
        self.leave()


def _check_state(state: Mapping[str, Any], setup: Mapping[str, Any]) -> None:
    if not isinstance(state, Mapping):
        raise TypeError(f"the state must be a dict from state_dict(), not {type(state).__name__}")
    if "version" in state and state["version"] != STATE_VERSION:
        raise ValueError(
            f"the state has version {state['version']!r}, but this padwise reads version "
            f"{STATE_VERSION}: upgrade padwise"
        )
    if not {"version", "setup", "epoch", "place"} <= state.keys():
        raise ValueError("this is not a state from padwise's state_dict()")
    saved = state["setup"]
    differences = [
        f"{name} was {saved.get(name)!r} and is now {setup.get(name)!r}"
        for name in {**setup, **saved}
        if saved.get(name) != setup.get(name)
    ]
    if differences:
        raise ValueError(f"the state is from other data or options: {'; '.join(differences)}")
