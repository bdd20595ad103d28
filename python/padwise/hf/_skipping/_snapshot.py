"""Takes back what a `forward` did to its arguments and its module, so that it can run again."""

import random
from collections.abc import Iterator, MutableMapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

#: These attributes are not looked into. FSDP swaps the parameters in the middle of a call.
_TORCHS_OWN = vars(nn.Module()).keys() - {"_buffers", "_forward_hooks", "_forward_pre_hooks"}


class Snapshot:
    def __init__(self, arguments: Any, module: nn.Module | None) -> None:
        """Without `module`, a snapshot is cheap: it notes only what the dicts and lists hold."""
        self._copies_tensors = module is not None
        self._saved: dict[int, tuple[Any, Any]] = {}
        self._note(arguments)
        self._random: tuple[Any, Any, Tensor] | None = None
        if module is not None:
            for part in _own_parts(module):
                self._note(vars(part))
            self._random = random.getstate(), np.random.get_state(), torch.get_rng_state()

    def _note(self, value: Any) -> None:
        saved: Any
        if id(value) in self._saved:
            return
        if isinstance(value, Tensor) and self._copies_tensors and not value.requires_grad:
            saved, members = value.clone(), []
        elif isinstance(value, MutableMapping):
            saved = dict(value)
            members = [member for key, member in saved.items() if key not in _TORCHS_OWN]
        elif isinstance(value, list | tuple):
            saved = members = list(value)
        else:
            return
        self._saved[id(value)] = value, saved
        for member in members:
            self._note(member)

    def restore(self, with_copies: bool = False) -> None:
        """`with_copies` swaps tensors for copies: autograd fails if those that it holds change."""

        def put(member: Any) -> Any:
            is_copied = with_copies and isinstance(member, Tensor) and not member.requires_grad
            return member.clone() if is_copied else member

        for value, saved in self._saved.values():
            if isinstance(value, Tensor) and not torch.equal(value, saved):
                value.data.copy_(saved)
        for value, saved in self._saved.values():
            if isinstance(value, list):
                value[:] = map(put, saved)
            elif isinstance(value, MutableMapping):
                for key in value.keys() - saved.keys():
                    del value[key]
                for key, member in saved.items():
                    value[key] = put(member)
        if self._random is not None:
            random.setstate(self._random[0])
            np.random.set_state(self._random[1])
            torch.set_rng_state(self._random[2])


def _own_parts(module: nn.Module) -> Iterator[nn.Module]:
    """Yields the modules of `module`, except for the `transformers` models within it.

    Those only compute, and what they note of the hooks that they have added must stay.
    """
    yield module
    for child in module.children():
        if not isinstance(child, PreTrainedModel):
            yield from _own_parts(child)
