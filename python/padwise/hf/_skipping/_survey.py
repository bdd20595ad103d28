"""What a call must know of a model's modules, kept so that no call has to walk through them."""

from collections.abc import Hashable, Iterator
from itertools import chain, compress, count
from operator import itemgetter
from typing import Any

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from padwise._models.door import PATCH
from padwise._models.twin import home_of
from padwise._util.optional import initialized_distributed
from padwise.hf._skipping import _changes
from padwise.hf._skipping._layout import CannotLayOut

#: The hooks of these packages gather weights or collect outputs, whatever the layout.
_HARMLESS_HOOKS = (
    "transformers.utils.",
    "transformers.modeling_utils",
    "torch.nn.",
    "torch.distributed.fsdp",
    "torch.distributed._composable",
    "deepspeed.",
    "peft.utils.",
    "peft.peft_model",
    "trl.",
)
#: NEFTune's hook scales its noise by the width of the batch.
_NEFTUNE = "neftune_post_forward_hook"


class Survey:
    """Holds the dicts of all modules within `root`, so that reading them now takes microseconds.

    It does not look into a module that has a patch of its own.
    """

    def __init__(self, root: Any) -> None:
        self.root = root
        self._names = {part: name for name, part in _walk(root, "")}
        self._parts = parts = list(self._names)
        self._attributes = [vars(part) for part in parts]
        self._children = [
            part._modules
            for part in parts
            if part._modules and not (part is not root and PATCH in vars(part))
        ]
        self._all_children = list(chain.from_iterable(map(dict.values, self._children)))
        self._hooks_before = [part._forward_pre_hooks for part in parts[1:]]
        self._hooks_after = [part._forward_hooks for part in parts[1:]]
        #: The modules within `root` that have patches.
        self.patched = [part for part in parts[1:] if PATCH in vars(part)]
        self._rates = [
            (attributes, name)
            for attributes in self._attributes
            for name, value in attributes.items()
            if type(value) is float or ("drop" in name and type(value) is int)
        ]
        self._with_rates = [self._attributes[0], *(attributes for attributes, _ in self._rates)]
        #: The counts of `_changes` at which the modules, and their hooks, were last found in order.
        self._modules_seen, self._hooks_seen = _changes.modules_added(), -1
        self._structure = hash(tuple(type(part).__name__ for part in parts))
        configs = (getattr(part, "config", None) for part in parts if "config" in vars(part))
        config_class = type(getattr(root, "config", None))
        alike = (config for config in configs if type(config) is config_class)
        #: The configs by which the modules choose their attention. It is usually a single one.
        self.configs = list({id(config): config for config in alike}.values())
        self.has_batch_norm = any(isinstance(part, _BatchNorm) for part in parts)
        kinds = str([vars(part).get("rope_type") for part in parts])
        #: Whether the model's RoPE changes with the largest position of a call.
        self.scales_rope = "dynamic" in kinds or "longrope" in kinds

    def is_of(self, root: nn.Module) -> bool:
        """Returns whether `root` still has the modules that were surveyed."""
        if root is self.root and self._modules_seen != (added := _changes.modules_added()):
            children = chain.from_iterable(map(dict.values, self._children))
            self._modules_seen = added if list(children) == self._all_children else -1
        return root is self.root and self._modules_seen >= 0

    def state(self) -> Hashable:
        """Returns what a check holds for: the kinds of modules, their modes and dropout rates."""
        modes = bytes(map(itemgetter("training"), self._with_rates))
        rates = bytes([bool(attributes.get(name)) for attributes, name in self._rates])
        return self._structure, modes, rates

    def check_hooks(self, end: nn.Module | None) -> None:
        """Raises if an inner module has a hook, since that may expect the rows of the batch.

        A hook that looks at the input of `end` is let through.
        """
        if self._hooks_seen == (added := _changes.hooks_added()):
            return
        for hooks in self._hooks_before, self._hooks_after:
            for number in compress(count(1), hooks):
                part = self._parts[number]
                if part is end and hooks is self._hooks_before:
                    continue
                homes = [
                    home_of(hook) for hook in hooks[number - 1].values() if not is_neftune(hook)
                ]
                for home in (home for home in homes if not home.startswith(_HARMLESS_HOOKS)):
                    # PEFT hands `adapter_names` to its layers in hooks that last for one call.
                    if home.startswith("peft."):
                        raise CannotLayOut("its adapters differ from row to row")
                    name = self._names[part]
                    raise CannotLayOut(f"its module {name!r} has a hook, which may expect rows")
        self._hooks_seen = added

    def is_sharded(self) -> bool:
        """Returns whether FSDP or ZeRO-3 holds the weights, so that each layer communicates."""
        if initialized_distributed() is None:
            return False
        is_managed = any("_is_fsdp_managed_module" in attributes for attributes in self._attributes)
        inner = (vars(part)[PATCH].survey(part) for part in self.patched if PATCH in vars(part))
        is_managed = is_managed or any(survey.is_sharded() for survey in inner)
        return is_managed or hasattr(next(self.root.parameters(), None), "ds_id")

    def reduces_in_each_call(self) -> bool:
        """Returns whether the model trains on several ranks with reentrant checkpointing.

        DDP then fails if a layer runs twice before a backward pass.
        """
        if initialized_distributed() is None or not self.root.training:
            return False
        functions = (held.get("_gradient_checkpointing_func") for held in self._attributes)
        return any(getattr(function, "keywords", {}).get("use_reentrant") for function in functions)


def _walk(module: nn.Module, name: str) -> Iterator[tuple[str, nn.Module]]:
    yield name, module
    if not name or PATCH not in vars(module):
        for key, child in module.named_children():
            yield from _walk(child, f"{name}.{key}" if name else key)


def is_neftune(hook: object) -> bool:
    return getattr(hook, "__name__", None) == _NEFTUNE
