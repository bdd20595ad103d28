"""Epochs, the cursor reached in one, and the saved state that records both."""

import copy
import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from padwise._compat import states
from padwise._loader.frameworks import unannounced_epoch
from padwise._stream.policy import Policy
from padwise._util import arguments
from padwise._util.pickling import Picklable, Pickled

#: Returns whatever must stay the same, under a policy, for a cursor to mean the same rows.
Setup = Callable[[Policy], Mapping[str, Any]]


@dataclass
class Pass(Picklable):
    """One run through the data. `cursor` is plain data, and None at the start of the epoch."""

    _pickled = Pickled("pass", "epoch", "version", place="cursor")

    epoch: int
    cursor: Any = None
    #: The state version that decides the order of this epoch. It is older than the current version
    #: only in an epoch that was resumed from an older state.
    version: int = states.VERSION

    @property
    def policy(self) -> Policy:
        return states.policy_of(self.version)


class Progress(Picklable):
    """Counts passes, and tracks how far the latest one has come.

    A pass begins only when its first batch is asked for, because `DataLoader` makes iterators that
    it never uses.
    """

    _pickled = Pickled("progress", "_next", "_opening", "_reached", "_announced")

    _announced: int | None = None

    def __init__(self) -> None:
        self._next = Pass(0)
        #: Where the running pass began, or None if no pass is running.
        self._opening: Pass | None = None
        #: How far the latest pass has come. It outlives a `break` from the loop, since users save
        #: their state after one.
        self._reached: Pass | None = None

    @contextmanager
    def begin(self) -> Iterator[tuple[Pass, Callable[[Any], None]]]:
        """Begins the next pass.

        It yields the `Pass` to start from, and a function to call with each cursor reached.
        """
        if self._announced is not None:
            self.set_epoch(self._announced)
        if (epoch := unannounced_epoch() or 0) > self._next.epoch:
            self.set_epoch(epoch)
        opening, self._next = self._next, Pass(self._next.epoch + 1)
        reached = Pass(opening.epoch, None, opening.version)

        def reach(cursor: Any) -> None:
            # All three are set at every call, since the user may have begun another pass in between
            # to look at a batch.
            self._opening, self._reached, reached.cursor = opening, reached, cursor

        reach(opening.cursor)
        try:
            yield opening, reach
            self._reached = self._announced = None
        finally:
            if self._opening is opening:
                self._opening = None

    def leave(self) -> None:
        """Abandons the latest pass, so that a state describes the next one."""
        self._opening = self._reached = None

    def set_epoch(self, epoch: int) -> None:
        epoch, self._announced = arguments.integer("epoch", epoch), None
        # Training loops set the epoch again after loading a state, which must not rewind it.
        if epoch != self._next.epoch:
            self._next = Pass(epoch)
        if self._opening is None:
            self._reached = None

    def announce(self, epoch: int) -> None:
        """Records which epoch is starting, without disturbing a pass that has just begun.

        The epoch applies to the next pass, unless a running pass reaches its end first.
        """
        self._announced = arguments.integer("epoch", epoch)

    def state(self, setup: Setup) -> dict[str, Any]:
        at = self._reached or self._next
        return {
            "version": at.version,
            "setup": copy.deepcopy(setup(at.policy)),
            "epoch": at.epoch,
            # `torch.distributed.checkpoint` flattens dicts, and loads only the keys that a new
            # loader's state has. As text, every cursor is one value.
            "place": json.dumps(at.cursor) if isinstance(at.cursor, dict) else at.cursor,
        }

    def load(self, state: Mapping[str, Any], setup: Setup) -> None:
        check_form(state)
        usual, *others = states.policies_that_wrote(state["version"])
        if not any(state["setup"] == setup(policy) for policy in others):
            _check_setup(state["setup"], setup(usual))
        epoch = arguments.integer("epoch", state["epoch"])
        self._next = Pass(epoch, cursor_of(state), state["version"])
        self._announced = None
        self.leave()


def check_form(state: Mapping[str, Any]) -> None:
    """Raises unless `state` has the keys of a saved state, and a version that can be read."""
    if not isinstance(state, Mapping):
        raise TypeError(f"the state must be a dict from state_dict(), not {type(state).__name__}")
    # A later version may have other keys, so the version is checked first.
    states.policy_of(state.get("version", states.VERSION))
    if not {"version", "setup", "epoch", "place"} <= state.keys():
        raise ValueError("this is not a state from padwise's state_dict()")


def cursor_of(state: Mapping[str, Any]) -> Any:
    """Returns a copy of the state's cursor, which the state holds as it is or as JSON."""
    place = state["place"]
    return json.loads(place) if isinstance(place, str) else copy.deepcopy(place)


def for_rank(state: Mapping[str, Any], rank: int) -> Mapping[str, Any]:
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


def differences(first: Mapping[str, Any], second: Mapping[str, Any]) -> list[tuple[str, Any, Any]]:
    """Returns each key whose values differ, with the first value and the second."""
    pairs = ((name, first.get(name), second.get(name)) for name in {**second, **first})
    return [(name, one, other) for name, one, other in pairs if one != other]


def _check_setup(saved: Mapping[str, Any], setup: Mapping[str, Any]) -> None:
    if found := differences(saved, setup):
        said = "; ".join(f"{name} was {old!r} and is now {new!r}" for name, old, new in found)
        raise ValueError(f"the state is from other data or options: {said}")
