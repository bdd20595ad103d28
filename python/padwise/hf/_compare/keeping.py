"""Notes the state of models, trainers and loaders, and puts it back after a measurement."""

import contextlib
import random
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Sampler
from transformers import PretrainedConfig

from padwise._collate.masking import Seeds
from padwise._loader.loader import Loader
from padwise._loader.sampler import BatchSampler
from padwise._loader.state import Progress
from padwise.hf._skipping._patch import Patch

#: The attributes of these objects are kept too, wherever another kept object holds one.
_STATEFUL = (
    nn.Module,
    PretrainedConfig,
    Patch,
    DataLoader,
    Sampler,
    Loader,
    BatchSampler,
    Progress,
)


@contextlib.contextmanager
def kept(
    objects: Iterable[Any], devices: Iterable[torch.device]
) -> Iterator[Callable[[Tensor], None]]:
    """Restores the attributes of `objects` and all random generators when the block is left.

    The values of weights are not kept, since only an optimizer changes them. Their gradients are
    set aside. It yields a function that does the same for all weights that a loss depends on.
    """
    with contextlib.ExitStack() as undo:
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        undo.callback(torch.set_rng_state, torch.get_rng_state())
        for device in devices:
            backend = torch.get_device_module(device)
            undo.callback(backend.set_rng_state, backend.get_rng_state(device), device)
        seen: dict[int, Any] = {}
        for owner in objects:
            _keep(getattr(owner, "__dict__", None), undo, seen)

        def keep_weights_of(loss: Tensor) -> None:
            for weight in _leaves_of(loss):
                _keep(weight, undo, seen)

        yield keep_weights_of


def _leaves_of(loss: Tensor) -> Iterator[Tensor]:
    waiting: list[Any] = [loss.grad_fn]
    visited = {None}
    while waiting:
        if (node := waiting.pop()) not in visited:
            visited.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
            if isinstance(leaf := getattr(node, "variable", None), Tensor):
                yield leaf


def _keep(value: Any, undo: contextlib.ExitStack, seen: dict[int, Any]) -> None:
    if id(value) in seen:
        return
    seen[id(value)] = value
    is_leaf = isinstance(value, Tensor) and value.requires_grad and value.is_leaf
    if is_leaf or isinstance(value, nn.Parameter):
        undo.callback(setattr, value, "grad", value.grad)
        value.grad = None
    elif type(value) is Tensor and not value.is_meta:
        undo.callback(_overwrite, value, value.detach().to("cpu", copy=True))
    elif isinstance(value, dict):
        undo.callback(_refill, value, value.update, dict(value))
        for member in list(value.values()):
            _keep(member, undo, seen)
    elif isinstance(value, list | deque):
        # A list may be a whole dataset, so its members are left alone.
        undo.callback(_refill, value, value.extend, list(value))
    elif isinstance(value, set):
        undo.callback(_refill, value, value.update, set(value))
    elif isinstance(value, torch.Generator):
        undo.callback(value.set_state, value.get_state())
    elif isinstance(value, np.random.Generator):
        undo.callback(setattr, value.bit_generator, "state", value.bit_generator.state)
    elif isinstance(value, random.Random):
        undo.callback(value.setstate, value.getstate())
    elif isinstance(value, Seeds):
        undo.callback(value._from_data, value._to_data())
    elif isinstance(value, _STATEFUL):
        _keep(vars(value), undo, seen)


def _refill(container: Any, add: Any, members: Any) -> None:
    container.clear()
    add(members)


def _overwrite(tensor: Tensor, saved: Tensor) -> None:
    if not torch.equal(tensor.detach().cpu(), saved):
        tensor.data.copy_(saved)
