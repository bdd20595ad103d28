"""Epochs, the place reached in one, and the saved state that records both."""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from padwise._compat import states
from padwise._loader.frameworks import unannounced_epoch
from padwise._stream.policy import Policy
from padwise._util import arguments
from padwise._util.pickling import Picklable, Pickled

#: Returns whatever must stay the same, under a policy, for a place to mean the same rows.
Setup = Callable[[Policy], Mapping[str, Any]]


@dataclass
class Pass(Picklable):
    """One run through the data. `place` is plain data, and None at the start of the epoch."""

    _pickled = Pickled("pass", "epoch", "place", "version")

    epoch: int
    place: Any = None
    #: The version whose order the epoch has. Only the epoch of an older state has an older one.
    version: int = states.VERSION

    @property
    def policy(self) -> Policy:
        return states.policy_of(self.version)


class Progress(Picklable):
    """Counts passes. A pass begins when its first batch is asked for, because `DataLoader`
    makes iterators that it never uses."""

    _pickled = Pickled("progress", "_next", "_opening", "_reached", "_announced")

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
        epoch, self._announced = arguments.integer("epoch", epoch), None
        # Training loops set the epoch again after loading a state, which must not rewind it.
        if epoch != self._next.epoch:
            self._next = Pass(epoch)
        if self._opening is None:
            self._reached = None

    def announce(self, epoch: int) -> None:
        """Says which epoch is starting: that of the pass just begun, or else of the next one."""
        self._announced = arguments.integer("epoch", epoch)

    def state(self, setup: Setup) -> dict[str, Any]:
        at = self._reached or self._next
        return {
            "version": at.version,
            "setup": copy.deepcopy(setup(at.policy)),
            "epoch": at.epoch,
            "place": copy.deepcopy(at.place),
        }

    def load(self, state: Mapping[str, Any], setup: Setup) -> None:
        check_form(state)
        _check_setup(state["setup"], setup(states.policy_of(state["version"])))
        epoch = arguments.integer("epoch", state["epoch"])
        self._next = Pass(epoch, copy.deepcopy(state["place"]), state["version"])
        self._announced = None
        self.leave()


def check_form(state: Mapping[str, Any]) -> None:
    if not isinstance(state, Mapping):
        raise TypeError(f"the state must be a dict from state_dict(), not {type(state).__name__}")
    # A later version may have other keys, so that is checked first.
    states.policy_of(state.get("version", states.VERSION))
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
