"""How padwise speaks to the user: warnings, log lines, the names of options, and progress bars."""

import logging
import os
import sys
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator, Sized
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

from padwise._errors import escaped

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_on_command_line = False
_given: ContextVar[set[str] | None] = ContextVar("given", default=None)


@contextmanager
def naming_flags() -> Iterator[None]:
    """Makes messages name command-line flags in place of Python keywords, within the block."""
    global _on_command_line
    _on_command_line = True
    try:
        yield
    finally:
        _on_command_line = False


def option(keyword: str, flag: str) -> str:
    """Returns an option's name for a message: `flag` on the command line, and else `keyword`."""
    return flag if _on_command_line else keyword


def columns_option() -> str:
    return option("columns=[...]", "--columns")


def _escape_record(record: logging.LogRecord) -> bool:
    record.msg, record.args = escaped(record.getMessage()), ()
    return True


logging.getLogger("padwise").addFilter(_escape_record)


def warn(message: str) -> None:
    """Warns at the line that called padwise, however deep within padwise the warning arises.

    Within `Warnings.covering`, a message that was given already is skipped.
    """
    given = _given.get()
    if given is not None and message in given:
        return
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_code.co_filename.startswith(_PACKAGE):
        frame, level = frame.f_back, level + 1
    warnings.warn(escaped(message), stacklevel=level)
    if given is not None:
        given.add(message)


class Warnings:
    """Remembers the warnings of one collator, pass or call, so that each is given only once."""

    def __init__(self) -> None:
        self.given: set[str] = set()

    def once(self, message: str) -> None:
        if message not in self.given:
            with self.covering():
                warn(message)

    @contextmanager
    def covering(self) -> Iterator[None]:
        """Makes every call of `warn` within the block give its message only once, like `once`."""
        token = _given.set(self.given)
        try:
            yield
        finally:
            _given.reset(token)


@contextmanager
def progress_bar(
    label: str, rows: int | None, is_shown: bool, done: int = 0
) -> Iterator[Callable[[int], object]]:
    """Yields a function that counts rows, on a progress bar if `is_shown` is set."""
    if not is_shown:
        yield lambda _: None
        return
    from tqdm.auto import tqdm

    with tqdm(total=rows, initial=done, desc=escaped(label), unit=" rows", unit_scale=True) as bar:
        yield bar.update


T = TypeVar("T", bound=Sized)


def with_progress(
    batches: Iterable[T], label: str, rows: int | None, is_shown: bool = True
) -> Generator[T, None, None]:
    """Yields `batches`, and counts their rows on a progress bar if `is_shown` is set."""
    with progress_bar(label, rows, is_shown) as advance:
        for batch in batches:
            yield batch
            advance(len(batch))
