"""A patch stands in for a module's `forward`. Pickled models name `Bound` by this module."""

import contextlib
import functools
import inspect
import warnings
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, TypeVar, cast

import torch
from torch import nn

from padwise._errors import escaped
from padwise._models.door import PATCH
from padwise._models.leaks import deciding, leaks
from padwise._models.twin import bound_to, is_twin
from padwise._util.trees import tensors_in
from padwise.hf._skipping._gradients import on_padded_gradient
from padwise.hf._skipping._layout import Arguments
from padwise.hf._skipping._rows import Rows
from padwise.hf._skipping._scope import current_scope, scope
from padwise.hf._skipping._survey import Survey

Function = TypeVar("Function", bound=Callable[..., Any])

_is_exporting = getattr(torch.compiler, "is_exporting", lambda: False)  # new in torch 2.7

_PICKLE_VERSION = 1
_signature = functools.cache(inspect.signature)


def uncompiled(function: Function) -> Function:
    """Hides from `torch.compile` what depends on the lengths of a batch."""
    return cast(Function, torch.compiler.disable(function))


def passed_through(function: Function) -> Function:
    """Hides `function` from `torch.compile`, but not the model's own code that it calls."""
    return cast(Function, torch.compiler.disable(function, recursive=False))


@dataclass
class Trial:
    """Models compute on padding until a gradient shows that the loss ignores their padding."""

    patches: list["Patch"]
    #: This is called if a model is used without gradients while the trial is open.
    explain: Callable[[], None]
    is_open: bool = True
    has_seen_gradient: bool = False
    #: The patches of the models whose outputs have turned out to have no padded places.
    cleared: set["Patch"] = field(default_factory=set)

    def end_step(self) -> bool:
        """Lets the models skip that this step has cleared, and returns whether there are any.

        They wait until now, since a cached loss repeats its calls within a step and needs the same
        dropout.
        """
        closes, cleared = self.is_open and self.has_seen_gradient, self.cleared
        self.is_open, self.cleared = self.is_open and not closes, set()
        for patch in cleared:
            patch.trial = None
        return closes or bool(cleared)


class Patch:
    """A function that takes the module first, as the `forward` of its class does."""

    __name__ = "forward"

    def __init__(self) -> None:
        self.enabled = True
        self.trial: Trial | None = None
        self._is_attached = True
        #: The module's own `forward`, if something else had replaced that of its class.
        self._previous: Callable[..., Any] | None = None
        self._kind: type[nn.Module] = nn.Module
        #: Each reason that this patch has given for computing as the unpatched module does.
        self.objections: list[str] = []
        self._survey: Survey | None = None
        self._leaks: dict[object, bool] = {}

    def __getstate__(self) -> dict[str, Any]:
        """Leaves out what checks have found, since a copy may be run in other conditions."""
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
        """`torch.export` reads the code of a `forward`."""
        return self._kind.forward.__code__

    def attach(self, module: nn.Module) -> None:
        # A hook would not do, because PEFT and sentence-transformers call `forward` directly.
        attributes = vars(module)
        self._kind, self._previous = type(module), attributes.get("forward")
        attributes[PATCH], attributes["forward"] = self, Bound(self, module)

    def is_outermost(self, module: nn.Module) -> bool:
        return getattr(vars(module).get("forward"), "__func__", None) is self

    def is_lost(self, module: nn.Module) -> bool:
        """Returns whether something has replaced this patch, as Liger does, and not wrapped it."""
        return not any(layer is self for layer in _layers_of(vars(module).get("forward")))

    def wrapped(self) -> Iterator[Any]:
        """Yields each function that stands between this patch and the `forward` of the class."""
        for layer in _layers_of(self._previous):
            if isinstance(layer, Patch):
                yield from layer.wrapped()
            elif not isinstance(layer, Bound):
                yield layer

    def detach(self, module: nn.Module) -> None:
        """Removes this patch. If something has been wrapped around it, it stays but is idle."""
        attributes = vars(module)
        if self.is_outermost(module):
            del attributes["forward"]
            if self._previous:
                attributes["forward"] = self._previous
        del attributes[PATCH]
        self._is_attached = False

    @property
    def __call__(self) -> Callable[..., Any]:
        """This is a property, since `torch.export` does not enter what is passed through."""
        is_recorded = torch.jit.is_tracing() or _is_exporting()  # type: ignore[attr-defined, no-untyped-call]
        return self._intercepted if self._is_attached and not is_recorded else self._stock

    @passed_through
    def _intercepted(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if current_scope().is_unpatched:
            return self.stock(module, *args, **kwargs)
        call = functools.partial(self._call, module, args, kwargs)
        intercept = current_scope().intercept
        return intercept(call) if intercept else call()

    @passed_through
    def _call(self, module: nn.Module, args: tuple[Any, ...], kwargs: Arguments) -> Any:
        outer = current_scope()
        is_on_trial = self.trial is not None and self.trial.is_open and outer.skippable is None
        skippable = () if is_on_trial or not self.enabled else outer.skippable
        with scope(skippable=skippable, intercept=None, padded=[], skipped=set()) as inner:
            output = self.run(module, args, kwargs)
        outer.padded.extend(inner.padded)
        outer.skipped.update(inner.skipped)
        if is_on_trial and inner.padded and not outer.is_off:
            self._put_on_trial(module, output, inner.padded)
        return output

    def run(self, module: Any, args: tuple[Any, ...], kwargs: Arguments) -> Any:
        raise NotImplementedError

    def _stock(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if self._previous is None:
            return self._kind.forward(module, *args, **kwargs)
        previous = bound_to(module, self._previous) if is_twin(module) else self._previous
        return previous(*args, **kwargs)

    stock = passed_through(_stock)

    @uncompiled
    def by_name(self, args: tuple[Any, ...], kwargs: Arguments) -> Arguments:
        names = list(self.__signature__.parameters)[1:]
        return dict(zip(names, args, strict=False)) | kwargs

    def survey(self, module: nn.Module) -> Survey:
        if self._survey is not None and self._survey.is_of(module):
            return self._survey
        survey = Survey(module)
        if not is_twin(module):
            self._survey = survey
        return survey

    def leaks(self, module: Any, arguments: Arguments) -> bool:
        """Returns whether the unpatched module lets the documents of such a call see each other."""
        key = deciding(arguments), module.config._attn_implementation
        if key not in self._leaks:
            with scope(is_unpatched=True):
                self._leaks[key] = leaks(module, key[0], self.stock)
        return self._leaks[key]

    def warn(self, why: str) -> None:
        if why not in self.objections:
            self.objections.append(why)
            warnings.warn(
                f"padwise lets {self._kind.__name__} compute on padding: {escaped(why)}. "
                "skip_padding(model, False) ends this warning",
                stacklevel=1,
            )

    def give_up(self, module: nn.Module, why: str | None) -> None:
        """Has all of `module` compute on padding from now on, and warns if there is a `why`."""
        was_enabled = self.enabled
        for patch in (self, *patches_in(module)):
            patch.enabled = False
        if was_enabled and why:
            self.warn(why)

    @uncompiled
    def _put_on_trial(self, module: nn.Module, output: Any, batches: list[Rows]) -> None:
        trial = self.trial
        assert trial is not None

        def judge(is_reached: object) -> None:
            if is_reached:
                why = "the trainer's loss reads outputs at padded places; mask them out there"
                self.give_up(module, why)
                for patch in trial.patches:
                    patch.enabled = False

        shows_padding = [on_padded_gradient(output, rows.mask, judge) for rows in batches]
        if not any(shows_padding):
            # Other models, whose outputs do have padded places, stay on trial.
            if module.training:
                trial.cleared.update(patches_in(module))
            else:
                for patch in patches_in(module):
                    patch.trial = None
            return
        if not torch.is_grad_enabled():
            trial.explain()
        for tensor in tensors_in(output):
            if tensor.requires_grad:
                tensor.register_hook(lambda _: setattr(trial, "has_seen_gradient", True))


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


def _layers_of(forward: Callable[..., Any] | None) -> Iterator[Any]:
    """Yields a replaced `forward`, and each function that it says it wraps."""
    while forward is not None:
        yield forward.__func__ if inspect.ismethod(forward) else forward
        forward = getattr(forward, "__wrapped__", None)


@contextlib.contextmanager
def unpatched(patches: Collection[Patch]) -> Iterator[None]:
    """Has no patch do anything in this thread, and `patches` do nothing in any other either.

    An accelerator's backward pass has threads of its own, in which a loss may call a model again.
    """
    attached = [patch for patch in patches if patch._is_attached]
    for patch in attached:
        patch._is_attached = False
    try:
        with scope(is_unpatched=True):
            yield
    finally:
        for patch in attached:
            patch._is_attached = True


def patch_of(module: nn.Module) -> Patch | None:
    return vars(module).get(PATCH)


def patches_in(module: nn.Module) -> list[Patch]:
    return [patch for patch in map(patch_of, module.modules()) if patch is not None]
