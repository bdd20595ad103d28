"""How a message reaches the user: with an option as a keyword or as a flag, and at their line."""

import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_on_command_line = False
_given: ContextVar[set[str] | None] = ContextVar("given", default=None)


@contextmanager
def naming_flags() -> Iterator[None]:
    global _on_command_line
    _on_command_line = True
    try:
        yield
    finally:
        _on_command_line = False


def option(keyword: str, flag: str) -> str:
    return flag if _on_command_line else keyword


def columns_option() -> str:
    return option("columns=[...]", "--columns")


def warn(message: str) -> None:
    """At the line that called padwise, however deep within it this is."""
    given = _given.get()
    if given is not None and message in given:
        return
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_code.co_filename.startswith(_PACKAGE):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)
    if given is not None:
        given.add(message)


class Warnings:
    """Gives each warning once, for a collator, a pass or a call."""

    def __init__(self) -> None:
        self.given: set[str] = set()

    def once(self, message: str) -> None:
        if message not in self.given:
            with self.covering():
                warn(message)

    @contextmanager
    def covering(self) -> Iterator[None]:
        """Also counts the warnings that any code gives within the block."""
        token = _given.set(self.given)
        try:
            yield
        finally:
            _given.reset(token)
