"""Counts the changes to modules in this process, so that a model is looked over only after one."""

from collections import Counter
from collections.abc import Callable

from torch import Tensor
from torch.nn.modules.module import register_module_module_registration_hook
from torch.utils.hooks import RemovableHandle

_counts: Counter[str] = Counter()
register_module_module_registration_hook(lambda *_: _counts.update(["modules"]))


def modules_added() -> int:
    return _counts["modules"]


def hooks_added() -> int:
    """Returns the number of hooks so far, on modules and on tensors, other than our own."""
    return RemovableHandle.next_id - _counts["own hooks"]


def add_own_hook(tensor: Tensor, hook: Callable[..., None]) -> None:
    _counts["own hooks"] += 1
    tensor.register_hook(hook)
