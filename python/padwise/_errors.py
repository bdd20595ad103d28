"""The exceptions that padwise adds."""

from collections.abc import Callable


class DataError(ValueError):
    """The data cannot be used as asked. The message says where, and what would allow it."""

    __module__ = "padwise"


class RowError(Exception):
    """The core's error about a row, which it knows only by number. Callers raise it `named`."""

    def __init__(self, column: str | None, row: int, problem: str) -> None:
        self.column, self.row, self.problem = column, row, problem

    def named(self, describe: Callable[[int], str] = "row {}".format) -> DataError:
        column = "" if self.column is None else f"column '{self.column}', "
        return DataError(f"{column}{describe(self.row)}: {self.problem}")
