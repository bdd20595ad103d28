"""How a patch passes its wishes to the patches inside it, through a context variable."""

import contextlib
from collections.abc import Callable, Collection, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any

from padwise.hf._skipping._layout import Arguments
from padwise.hf._skipping._rows import PaddingKind, Rows


@dataclass(frozen=True)
class Scope:
    """What the patch of an outer module asks of those that it calls."""

    #: Whether the patches do nothing at all.
    is_unpatched: bool = False
    #: Whether to compute on every place. Packed documents stay apart all the same.
    is_off: bool = False
    #: The kinds of padding that may be skipped, or None for all.
    skippable: Collection[PaddingKind] | None = None
    #: Gets the call of the next patch inside, and returns its output.
    intercept: Callable[[Callable[[], Any]], Any] | None = None
    #: What the outer model was told of packed documents. It may not pass that on.
    packing: Arguments = field(default_factory=dict)
    #: Returns whether the outer model leaks when nothing in it is patched.
    leaks: Callable[[], bool] | None = None
    #: The rows that the outer model has read already.
    rows: Rows | None = None
    #: The outer model's arguments, and the backbone's plan for them if it has asked for that.
    planned: tuple[Arguments, Any] | None = None
    #: Each backbone adds the rows of its batch, if they are padded.
    padded: list[Rows] = field(default_factory=list)
    #: Each backbone adds its kind of padding, if it skipped that or was only kept from doing so.
    skipped: set[PaddingKind] = field(default_factory=set)


_scope: ContextVar[Scope | None] = ContextVar("scope", default=None)


def current_scope() -> Scope:
    return _scope.get() or Scope()


@contextlib.contextmanager
def scope(**changes: Any) -> Iterator[Scope]:
    inner = replace(current_scope(), **changes)
    token = _scope.set(inner)
    try:
        yield inner
    finally:
        _scope.reset(token)
