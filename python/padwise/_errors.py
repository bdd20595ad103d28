"""The exceptions that padwise adds, and the escaping that all of its messages share."""

from collections.abc import Callable


def escaped(text: object) -> str:
    """Returns `text` on one line, with unprintable characters escaped.

    In a terminal, such characters could move the cursor or hide text. `DataError`, `warn` and the
    logger apply this to the whole message, so a name needs no care on its way there.
    """
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in str(text))


class DataError(ValueError):
    """The data cannot be used as asked. The message says where, and what would allow it.

    Example:
        >>> padwise.pad_batch({"input_ids": [[5, 6, 7]]}, max_length=2)
        Traceback (most recent call last):
        padwise.DataError: column 'input_ids', row 0: ...
    """

    __module__ = "padwise"

    def __str__(self) -> str:
        return escaped(super().__str__())


class WrongSoFar(RuntimeError):
    """The rows that were made before this error may be wrong, so no save may keep them."""


class RowError(Exception):
    """An error that the core raises about a row, which it knows only by its number.

    Callers catch it and raise the `DataError` that `named` returns.
    """

    def __init__(self, column: str | None, row: int, problem: str, kind: str | None = None) -> None:
        self.column, self.row, self.problem = column, row, problem
        #: The kind of fault, such as "null" or "too long". It is set if the remedy depends on the
        #: other columns, in which case `problem` suggests no remedy.
        self.kind = kind

    def named(
        self, describe: Callable[[int], str] = "row {}".format, remedy: str | None = None
    ) -> DataError:
        """Returns the error to show to the user, with the row named by `describe(row)`."""
        column = "" if self.column is None else f"column '{self.column}', "
        advice = f"; {remedy}" if remedy else ""
        return DataError(f"{column}{describe(self.row)}: {self.problem}{advice}")
