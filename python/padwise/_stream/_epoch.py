"""An epoch number that reaches derived streams, and `DataLoader` workers that are running."""

import ctypes
import weakref
from collections.abc import Sequence
from multiprocessing import context, sharedctypes
from typing import Any


class SharedEpoch:
    """Shared with forked and spawned processes. Any other copy is a number of its own.

    Setting one of its `parents` sets it too.
    """

    def __init__(
        self,
        value: int = 0,
        cell: Any = None,
        times_set: int = 0,
        parents: Sequence["SharedEpoch"] = (),
    ) -> None:
        self._cell = sharedctypes.RawValue(ctypes.c_int64, value) if cell is None else cell
        self.times_set = times_set
        self._parents = parents
        self._children: weakref.WeakSet[SharedEpoch] = weakref.WeakSet()
        for parent in parents:
            parent._children.add(self)

    @property
    def value(self) -> int:
        return int(self._cell.value)

    def set(self, value: int) -> None:
        self._cell.value = value
        self.times_set += 1
        for child in list(self._children):
            child.set(value)

    def __reduce__(self) -> tuple[Any, ...]:
        cell = self._cell if context.get_spawning_popen() is not None else None
        return SharedEpoch, (self.value, cell, self.times_set, self._parents)
