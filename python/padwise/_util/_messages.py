"""How a message reaches the user: with an option as a keyword or as a flag, and at their line."""

import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_on_command_line = False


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
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_code.co_filename.startswith(_PACKAGE):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)
