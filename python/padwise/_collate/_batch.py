"""The dict that collating returns."""

from multiprocessing.reduction import ForkingPickler
from typing import Any

from padwise._collate import _handover


class Batch(dict[str, Any]):
    """A dict of tensors, of nested dicts for structs, and of lists for what is no number."""

    __module__ = "padwise"
    __slots__ = ()

    def to(self, device: Any, *, non_blocking: bool = False) -> "Batch":
        """A batch with every tensor on `device`. NumPy arrays become tensors."""
        import numpy as np
        import torch

        # A dtype here would turn the ids into floats.
        device = torch.device(device)

        def move(value: Any) -> Any:
            if isinstance(value, dict):
                return {key: move(inner) for key, inner in value.items()}
            if isinstance(value, np.ndarray | torch.Tensor):
                return torch.as_tensor(value).to(device, non_blocking=non_blocking)
            return value

        return Batch(move(self))


ForkingPickler.register(Batch, _handover.reduce_batch)
