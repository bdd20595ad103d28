"""An epoch number that is passed on to derived streams and to running `DataLoader` workers."""

import ctypes
import weakref
from collections.abc import Sequence
from multiprocessing import context, sharedctypes
from typing import Any

from padwise._util.pickling import Picklable, Pickled


class SharedEpoch(Picklable):
    """An epoch number in shared memory, which forked and spawned processes see too.

    Any other copy, such as one from an ordinary pickle, has an independent number. Setting the
    epoch of one of the `parents` sets this epoch too.
    """

    _pickled = Pickled("shared epoch", "value", "times_set", "_parents")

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

    def _to_data(self) -> dict[str, Any]:
        is_for_worker = context.get_spawning_popen() is not None
        return super()._to_data() | {"cell": self._cell if is_for_worker else None}

    def _from_data(self, data: dict[str, Any]) -> None:
        SharedEpoch.__init__(self, **data)
