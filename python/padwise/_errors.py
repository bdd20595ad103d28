"""The exceptions that padwise adds."""

from collections.abc import Callable


class DataError(ValueError):
    """The data cannot be used as asked. The message says where, and what would allow it.

    Example:
        >>> padwise.pad_batch({"input_ids": [[5, 6, 7]]}, max_length=2)
        Traceback (most recent call last):
        padwise.DataError: column 'input_ids', row 0: ...
    """

    __module__ = "padwise"


class RowError(Exception):
    """The core's error about a row, which it knows only by number. Callers raise it `named`."""

    def __init__(self, column: str | None, row: int, problem: str, kind: str | None = None) -> None:
        self.column, self.row, self.problem = column, row, problem
        #: Set where the way out depends on the other columns, so that `problem` has none.
        self.kind = kind

    def named(
        self, describe: Callable[[int], str] = "row {}".format, way_out: str | None = None
    ) -> DataError:
        column = "" if self.column is None else f"column '{self.column}', "
        advice = f"; {way_out}" if way_out else ""
        return DataError(f"{column}{describe(self.row)}: {self.problem}{advice}")
