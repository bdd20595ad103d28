"""The dict that collating returns."""

from multiprocessing.reduction import ForkingPickler
from typing import Any

from padwise._collate import _handover


class Batch(dict[str, Any]):
    """A dict of tensors, of nested dicts for structs, and of lists for what is no number.

    Example:
        >>> batch = padwise.pad_batch({"input_ids": [[5, 6], [7]], "name": ["a", "b"]}).to("cpu")
        >>> batch["attention_mask"].tolist(), batch["name"]
        ([[1, 1], [1, 0]], ['a', 'b'])
    """

    __module__ = "padwise"
    __slots__ = ()

    def to(self, device: Any, *, non_blocking: bool = False) -> "Batch":
        """A batch with every tensor on `device`. NumPy arrays become tensors.

        Args:
            device: Anything that `torch.device` takes.
            non_blocking: As in `Tensor.to`.
        """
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
