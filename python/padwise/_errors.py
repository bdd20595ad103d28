"""The one exception that padwise adds."""


class DataError(ValueError):
    """The data cannot be used as asked. The message says where, and what would allow it."""

    __module__ = "padwise"
