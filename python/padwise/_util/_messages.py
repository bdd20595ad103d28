"""How a message names an option: as a keyword argument, or on the command line as its flag."""

from collections.abc import Iterator
from contextlib import contextmanager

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
