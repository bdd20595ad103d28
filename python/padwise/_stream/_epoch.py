"""An epoch number that reaches `DataLoader` workers that are already running."""

import ctypes
from multiprocessing import context, sharedctypes
from typing import Any


class SharedEpoch:
    """Shared with forked and spawned processes. Any other copy is a number of its own."""

    def __init__(self, value: int = 0, cell: Any = None, times_set: int = 0) -> None:
        self._cell = sharedctypes.RawValue(ctypes.c_int64, value) if cell is None else cell
        self.times_set = times_set

    @property
    def value(self) -> int:
        return int(self._cell.value)

    def set(self, value: int) -> None:
        self._cell.value = value
        self.times_set += 1

    def __reduce__(self) -> tuple[Any, ...]:
        is_spawning = context.get_spawning_popen() is not None
        return SharedEpoch, (self.value, self._cell if is_spawning else None, self.times_set)
