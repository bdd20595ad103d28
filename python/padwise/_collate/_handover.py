"""How a batch travels from a `DataLoader` worker to the main process.

torch gives each tensor a shared-memory file, whose descriptor takes a socket connection to pass
and stays open as long as the tensor lives. Ids and masks are mostly zero bytes, so it is faster to
narrow them and send them through the queue's own pipe, and that holds no descriptor.
"""

import sys
from typing import Any

import numpy as np

#: Above this, the pipe is slower than shared memory.
_MAX_PIPED_BYTES = 8 << 20
#: Below this, narrowing costs more than it saves.
_MIN_NARROWED_BYTES = 16 << 10


def reduce_batch(batch: dict[str, Any]) -> tuple[Any, ...]:
    return type(batch), ({key: _pack(value) for key, value in batch.items()},)


class _Piped:
    """Unpickles as a tensor."""

    def __init__(self, *arguments: object) -> None:
        self._arguments = arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpack, self._arguments


def _pack(value: Any) -> Any:
    if type(value) is dict:
        return {key: _pack(inner) for key, inner in value.items()}
    if type(value) is not getattr(sys.modules.get("torch"), "Tensor", None):
        return value
    try:
        array = value.numpy()
    except (TypeError, RuntimeError):
        # On a device, sparse, tracked by autograd, or of a type that NumPy lacks.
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
