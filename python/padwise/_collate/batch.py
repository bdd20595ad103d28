"""The dict that collating returns, and how it travels from a `DataLoader` worker.

torch gives each tensor a shared-memory file, whose descriptor takes a socket connection to pass and
stays open as long as the tensor lives. Ids and masks are mostly zero bytes, so it is faster to cast
them to a narrower integer type and send them through the queue's own pipe. That also keeps no
descriptor open.
"""

import sys
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np

from padwise._collate.dispatcher import guard_dispatcher
from padwise._models.door import guard_models
from padwise._schema.names import USE_CACHE
from padwise._util.trees import map_columns


class Batch(dict[str, Any]):
    """A dict of tensors, with nested dicts for structs and lists for non-numeric columns.

    Example:
        >>> batch = padwise.pad_batch({"input_ids": [[5, 6], [7]], "name": ["a", "b"]}).to("cpu")
        >>> batch["attention_mask"].tolist(), batch["name"]
        ([[1, 1], [1, 0]], ['a', 'b'])
    """

    __module__ = "padwise"
    __slots__ = ()

    def to(self, device: Any, *, non_blocking: bool = False) -> "Batch":
        """Returns a batch with every tensor on `device`. NumPy arrays become tensors.

        Args:
            device: Anything that `torch.device` takes.
            non_blocking: As in `Tensor.to`.
        """
        import torch

        # `Tensor.to` also accepts a dtype, which would turn the ids into floats. `torch.device`
        # refuses one.
        device = torch.device(device)

        def move(value: Any) -> Any:
            if isinstance(value, np.ndarray | torch.Tensor):
                return torch.as_tensor(value).to(device, non_blocking=non_blocking)
            return value

        if USE_CACHE in self:
            guard_models()
        moved = map_columns(move, self)
        if guard_dispatcher() is None:
            return Batch(moved)
        # The dispatcher takes the number of rows from the first value, which must be a tensor.
        return Batch(sorted(moved.items(), key=lambda item: not torch.is_tensor(item[1])))


#: For a tensor of more bytes than this, the pipe is slower than shared memory.
_MAX_PIPED_BYTES = 8 << 20
#: For a tensor of fewer bytes than this, narrowing costs more than it saves.
_MIN_NARROWED_BYTES = 16 << 10


def _reduce_batch(batch: dict[str, Any]) -> tuple[Any, ...]:
    return _received, (type(batch), map_columns(_pack, dict(batch)))


def _received(kind: type[Batch], columns: dict[str, Any]) -> Batch:
    if USE_CACHE in columns:
        guard_models()
    return kind(columns)


class _Piped:
    """Stands in for a tensor while a batch is pickled, and is unpickled as that tensor."""

    def __init__(self, *arguments: object) -> None:
        self._arguments = arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpack, self._arguments


def _pack(value: Any) -> Any:
    """Returns a `_Piped` for a tensor that can go through the pipe, and otherwise `value`."""
    if type(value) is not getattr(sys.modules.get("torch"), "Tensor", None):
        return value
    try:
        array = value.numpy()
    except (TypeError, RuntimeError):
        # The tensor is on a device, sparse, tracked by autograd, or of a type that NumPy lacks.
        return value
    narrow = array.dtype
    if array.dtype.kind == "i" and array.nbytes >= _MIN_NARROWED_BYTES:
        low, high = int(array.min()), int(array.max())
        # A signed type holds `high` if it holds `-high - 1`.
        narrow = np.min_scalar_type(high if low >= 0 else min(low, -high - 1))
    if array.size * narrow.itemsize > _MAX_PIPED_BYTES:
        return value
    data = array.astype(narrow, copy=False).tobytes()
    return _Piped(data, narrow.str, array.dtype.str, array.shape)


def _unpack(data: bytes, narrow: str, dtype: str, shape: tuple[int, ...]) -> Any:
    import torch

    return torch.from_numpy(np.frombuffer(data, narrow).astype(dtype).reshape(shape))


ForkingPickler.register(Batch, _reduce_batch)
