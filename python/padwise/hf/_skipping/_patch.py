"""What stands in for a module's `forward`, and how a patch speaks to the patches inside it."""

import contextlib
import functools
import inspect
import warnings
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from types import CodeType
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn

from padwise.hf._skipping._layout import Rows
from padwise.hf._skipping._tensors import map_per_token, tensors_in

Arguments = dict[str, Any]

Function = TypeVar("Function", bound=Callable[..., Any])

_is_exporting = getattr(torch.compiler, "is_exporting", lambda: False)  # new in torch 2.7

_ATTRIBUTE = "_padwise_patch"
_PICKLE_VERSION = 1
_signature = functools.cache(inspect.signature)


def uncompiled(function: Function) -> Function:
    """Hides from `torch.compile` what depends on the lengths of a batch."""
    return cast(Function, torch.compiler.disable(function))


def passed_through(function: Function) -> Function:
    """The same, but the model's own code is still compiled where `function` calls it."""
    return cast(Function, torch.compiler.disable(function, recursive=False))


@dataclass(frozen=True)
class Scope:
    """What the patch of an outer module asks of those that it calls."""

    as_before: bool = False
    #: Gets the call of the next patch inside, and returns its output.
    intercept: Callable[[Callable[[], Any]], Any] | None = None
    #: Each backbone adds the rows of its batch, if they are padded.
    padded: list[Rows] = field(default_factory=list)


_scope: ContextVar[Scope | None] = ContextVar("scope", default=None)


def current_scope() -> Scope:
    return _scope.get() or Scope()


@contextlib.contextmanager
def scope(**changes: Any) -> Iterator[Scope]:
    inner = replace(current_scope(), **changes)
    token = _scope.set(inner)
    try:
        yield inner
    finally:
        _scope.reset(token)


@dataclass
class Trial:
    """Models compute as before until a gradient shows that the loss ignores their padding."""

    patches: list["Patch"]
    #: Is called if a model is used without gradients while the trial is open.
    explain: Callable[[], None]
    is_open: bool = True


class Patch:
    """A function that takes the module first, as the `forward` of its class does."""

    __name__ = "forward"
    ZEROS_WERE_READ = (
        "the loss reads its outputs at padded places, and saw zeros there in this one step; "
        "mask them out in the loss"
    )

    def __init__(self) -> None:
        self.enabled = True
        self.trial: Trial | None = None
        self._is_attached = True
        #: The module's own `forward`, if something else had replaced that of its class.
        self._previous: Callable[..., Any] | None = None
        self._kind: type[nn.Module] = nn.Module
        self._warned: set[str] = set()

    def __getstate__(self) -> dict[str, Any]:
        """Without what checks have found, since a copy may be run in other conditions."""
        return {
            "version": _PICKLE_VERSION,
            "kind": self._kind,
            "previous": self._previous,
            "is_attached": self._is_attached,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["version"] > _PICKLE_VERSION:
            raise ValueError("the model was pickled with a later padwise: upgrade padwise")
        type(self).__init__(self)
        self._kind, self._previous = state["kind"], state["previous"]
        self._is_attached = state["is_attached"]

    @property
    def __signature__(self) -> inspect.Signature:
        return _signature(self._kind.forward)

    @property
    def __code__(self) -> CodeType:
        """`torch.export` reads it."""
        return self._kind.forward.__code__

    def attach(self, module: nn.Module) -> None:
        # Not a hook, because PEFT and sentence-transformers call `forward` directly.
        attributes = vars(module)
        self._kind, self._previous = type(module), attributes.get("forward")
        attributes[_ATTRIBUTE], attributes["forward"] = self, Bound(self, module)

    def is_outermost(self, module: nn.Module) -> bool:
        return getattr(vars(module).get("forward"), "__func__", None) is self

    def detach(self, module: nn.Module) -> None:
        """If something was wrapped around it since, it stays there and does nothing."""
        attributes = vars(module)
        if self.is_outermost(module):
            del attributes["forward"]
            attributes.update({"forward": self._previous} if self._previous else {})
        del attributes[_ATTRIBUTE]
        self._is_attached = False

    @property
    def __call__(self) -> Callable[..., Any]:
        """A property, because `torch.export` refuses to enter a function that is passed through."""
        is_recorded = torch.jit.is_tracing() or _is_exporting()  # type: ignore[attr-defined, no-untyped-call]
        return self._intercepted if self._is_attached and not is_recorded else self._stock

    @passed_through
    def _intercepted(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        call = functools.partial(self._call, module, args, kwargs)
        intercept = current_scope().intercept
        return intercept(call) if intercept else call()

    @passed_through
    def _call(self, module: nn.Module, args: tuple[Any, ...], kwargs: Arguments) -> Any:
        outer = current_scope()
        is_on_trial = self.trial is not None and self.trial.is_open and not outer.as_before
        as_before = outer.as_before or is_on_trial or not self.enabled
        with scope(as_before=as_before, intercept=None, padded=[]) as inner:
            output = self.run(module, args, kwargs)
        outer.padded.extend(inner.padded)
        if is_on_trial and inner.padded:
            self._put_on_trial(module, output, inner.padded)
        return output

    def run(self, module: Any, args: tuple[Any, ...], kwargs: Arguments) -> Any:
        raise NotImplementedError

    def _stock(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if self._previous is not None:
            return self._previous(*args, **kwargs)
        return self._kind.forward(module, *args, **kwargs)

    stock = passed_through(_stock)

    @uncompiled
    def by_name(self, args: tuple[Any, ...], kwargs: Arguments) -> Arguments:
        names = list(self.__signature__.parameters)[1:]
        return dict(zip(names, args, strict=False)) | kwargs

    def warn(self, why: str) -> None:
        if why not in self._warned:
            self._warned.add(why)
            warnings.warn(
                f"padwise lets {self._kind.__name__} compute on padding as before: {why}. "
                "skip_padding(model, False) ends this warning",
                stacklevel=1,
            )

    def give_up(self, module: nn.Module, why: str) -> None:
        """From now on, all of `module` computes as before."""
        was_enabled = self.enabled
        for patch in (self, *patches_in(module), *(self.trial.patches if self.trial else ())):
            patch.enabled = False
        if was_enabled:
            self.warn(why)

    @uncompiled
    def watch(self, module: nn.Module, output: Any, mask: Tensor, why: str) -> bool:
        """Gives up if a gradient reaches the padding of `output`. Returns whether it has any."""
        watched = []

        def check(is_real: Tensor, gradient: Tensor | None) -> None:
            # A comparison leaves out the NaNs of a float16 step that overflowed.
            if gradient is not None and (gradient.abs().amax(-1, True) * ~is_real > 0).any():
                self.give_up(module, why)

        def add_hook(tensor: Tensor, is_real: Tensor) -> Tensor:
            watched.append(tensor)
            if tensor.requires_grad:
                tensor.register_hook(functools.partial(check, is_real))
            return tensor

        map_per_token(add_hook, output, mask)
        return bool(watched)

    @uncompiled
    def _put_on_trial(self, module: nn.Module, output: Any, batches: list[Rows]) -> None:
        trial = self.trial
        assert trial is not None
        why = "the trainer's loss reads outputs at padded places; mask them out there"
        shows_padding = [self.watch(module, output, rows.mask, why) for rows in batches]
        if not any(shows_padding):
            trial.is_open = False
        elif not torch.is_grad_enabled():
            trial.explain()
        for tensor in tensors_in(output):
            if tensor.requires_grad:
                tensor.register_hook(lambda _: setattr(trial, "is_open", False))


class Bound(functools.partial[Any]):
    """A patch as a method. Unlike a real one, it survives pickling and `deepcopy`.

    accelerate takes a method apart to add autocast, and Trainer reads its signature.
    """

    __name__ = "forward"

    @property
    def __func__(self) -> Callable[..., Any]:
        return self.func

    __wrapped__ = __func__

    @property
    def __self__(self) -> Any:
        return self.args[0]

    @property
    def __signature__(self) -> inspect.Signature:
        signature = inspect.signature(self.func)
        return signature.replace(parameters=list(signature.parameters.values())[1:])


def patch_of(module: nn.Module) -> Patch | None:
    return vars(module).get(_ATTRIBUTE)


def patches_in(module: nn.Module) -> list[Patch]:
    return [patch for patch in map(patch_of, module.modules()) if patch is not None]
