"""Counts on the CPU what an accelerator would mind: live bytes, waits and shapes of attention."""

import weakref

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_WAITS = {"cpu", "item", "tolist", "nonzero", "unique", "equal", "__bool__", "__int__", "__float__"}


class LiveBytes(TorchDispatchMode):
    """The most bytes that the tensors made within the block hold at once."""

    def __init__(self):
        super().__init__()
        self.now, self.peak, self._seen = 0, 0, weakref.WeakSet()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        given = [
            leaf.untyped_storage() for leaf in tree_leaves((args, kwargs)) if torch.is_tensor(leaf)
        ]
        result = function(*args, **kwargs or {})
        for leaf in filter(torch.is_tensor, tree_leaves(result)):
            storage = leaf.untyped_storage()
            if storage not in self._seen and not any(storage is own for own in given):
                self._seen.add(storage)
                self.now += storage.nbytes()
                weakref.finalize(storage, self._free, storage.nbytes())
        self.peak = max(self.peak, self.now)
        return result

    def _free(self, size):
        self.now -= size


class Events(TorchFunctionMode):
    """The waits for the device, the embeddings and the calls of attention, in order."""

    def __init__(self):
        super().__init__()
        self.names, self.shapes, self.places = [], set(), 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name = getattr(function, "__name__", "")
        if name in _WAITS:
            self.names.append("wait")
        elif name == "embedding":
            self.names.append(name)
            self.places += 0 if torch.is_grad_enabled() else args[0].numel()
        elif name == "scaled_dot_product_attention" and torch.is_grad_enabled():
            self.shapes.add((args[0].shape, args[1].shape))
        return function(*args, **kwargs or {})
