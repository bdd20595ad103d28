"""Twins: copies of a model's modules that share its weights, on which checks run.

Whatever a check does to a twin, the model does not notice: its modes, buffers and hooks stay as
they are, and other threads go on using it. A twin of a sharded model has made-up weights in place
of the shards, so that a check never communicates and the ranks need not agree on when to make one.
"""

import functools
from collections.abc import Callable
from types import MethodType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

Module = TypeVar("Module", bound=nn.Module)

#: The wrappers of `torch.compile` and of FSDP hold the real module under these names.
WRAPPED = ("_orig_mod", "_fsdp_wrapped_module")

_MARK = "_padwise_twin"
_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
#: These packages' hooks are part of what a model computes, such as those that collect its outputs.
_OWN_HOOKS = ("transformers.utils.", "torch.nn.")
#: A weight whose values are smaller than this, on average, could hide what flows through it.
_FAINT = 2e-3
#: A larger buffer is a table that no call changes, so a twin shares it.
_LARGEST_COPIED_BUFFER = 2**16


def is_twin(module: nn.Module) -> bool:
    return _MARK in vars(module)


def twin_of(model: Module, keeps_hooks: bool = False) -> Module:
    """Returns a twin in which no weight is zero. It has none of the user's hooks, unless asked."""
    weights = _weights(model)
    twins: dict[nn.Module, Any] = {}

    def twin(module: Any) -> Any:
        if module is None or isinstance(module, torch.jit.ScriptModule):
            return module
        if wrapped := [module._modules[name] for name in WRAPPED if name in module._modules]:
            return twin(wrapped[0])
        if module not in twins:
            twins[module] = made = _copy(module, keeps_hooks)
            made._modules.update({name: twin(child) for name, child in module._modules.items()})
            made._parameters.update(weights.get(module, {}))
        return twins[module]

    return twin(model)  # type: ignore[no-any-return]


def _copy(module: nn.Module, keeps_hooks: bool) -> Any:
    # `fully_shard` puts a class of its own in front of the module's.
    kinds = (kind for kind in type(module).__mro__ if not kind.__name__.startswith("FSDP"))
    made: Any = object.__new__(next(kinds))
    for name, value in vars(module).items():
        if name in _HOOKS and not keeps_hooks:
            own = (pair for pair in value.items() if home_of(pair[1]).startswith(_OWN_HOOKS))
            value = type(value)(own)
        elif name.startswith("_") and isinstance(value, dict | set):
            value = value.copy()
        elif name.endswith("forward"):
            value = bound_to(made, value)
        vars(made)[name] = value
    vars(made).update({_MARK: True, "_compiled_call_impl": None})
    for name, buffer in module._buffers.items():
        if buffer is not None and buffer.numel() <= _LARGEST_COPIED_BUFFER:
            made._buffers[name] = buffer.clone()
    return made


def home_of(function: object) -> str:
    """Returns the name of the module that defines a function, a method or a callable object."""
    while isinstance(function, functools.partial):
        function = function.func
    return getattr(function, "__module__", None) or ""


def bound_to(module: nn.Module, method: Callable[..., Any]) -> Callable[..., Any]:
    """Returns `method`, which something has put on a module, as a method of `module`."""
    if isinstance(method, MethodType):
        return MethodType(method.__func__, module)
    if isinstance(method, functools.partial) and method.args[:1]:
        owner, *others = method.args
        if isinstance(owner, nn.Module):
            return type(method)(method.func, module, *others, **method.keywords)
    return method


def _weights(model: nn.Module) -> dict[nn.Module, dict[str, Tensor]]:
    """Returns what a twin has in place of the weights that are sharded or faint."""
    shapes = _sharded_shapes(model)
    whole: dict[tuple[nn.Module, str], Tensor] = {}
    for module in model.modules():
        for name, own in module.named_parameters(recurse=False, remove_duplicate=False):
            is_plain = type(own) is nn.Parameter and own.is_floating_point()
            if is_plain and not own.is_meta and (module, name) not in shapes:
                whole[module, name] = own.detach()

    made: dict[nn.Module, dict[str, Tensor]] = {}
    generator = torch.Generator().manual_seed(0)
    sizes = [torch.linalg.vector_norm(weight).float().cpu() for weight in whole.values()]
    for ((module, name), weight), size in zip(whole.items(), sizes, strict=True):
        if size < _FAINT * weight.numel() ** 0.5:
            scale = weight.shape[-1] ** -0.5 if weight.dim() > 1 else 0.2
            noise = scale * torch.randn(weight.shape, generator=generator)
            made.setdefault(module, {})[name] = noise.to(weight)
    if shapes:
        # The weights that are gathered now have the type that the model computes in.
        like = next(iter(whole.values()), None)
        like = next(model.parameters()) if like is None else like
        largest = max(shape.numel() for shape in shapes.values())
        drawn = 0.05 * torch.randn(2**16 + 1, generator=generator)
        values = drawn.to(like.device, like.dtype).repeat(largest // 2**16 + 1)
        for (module, name), shape in shapes.items():
            weight = values[: shape.numel()].view(shape)
            made.setdefault(module, {})[name] = weight if len(shape) > 1 else weight + 0.5
    return made


def _sharded_shapes(model: nn.Module) -> dict[tuple[nn.Module, str], torch.Size]:
    """Returns the whole shape of each weight of which this rank holds only a part."""
    shapes = {}
    for module in model.modules():
        for name, weight in module.named_parameters(recurse=False, remove_duplicate=False):
            if hasattr(weight, "ds_shape"):  # ZeRO-3
                shapes[module, name] = torch.Size(weight.ds_shape)
            elif hasattr(weight, "device_mesh"):  # `fully_shard`
                shapes[module, name] = weight.shape
        if "_fsdp_wrapped_module" in module._modules and module._flat_param is not None:
            flat: Any = module._flat_param
            for (name, owner, _), shape in zip(flat._param_infos, flat._shapes, strict=True):
                shapes[owner, name] = shape
    return shapes
