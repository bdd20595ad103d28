"""The patch of a backbone: the model that turns tokens into hidden states."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import torch

from padwise._errors import DataError
from padwise._models.door import may_be_packed
from padwise._models.twin import is_twin
from padwise._schema.names import ATTENTION_MASK, INPUT_IDS, USE_CACHE
from padwise._util.trees import map_tensors
from padwise.hf._skipping._arguments import (
    CACHE_FIELDS,
    MOVABLE,
    check_movable,
    check_no_prefix,
    has_cache,
    is_decoding,
    is_learning,
)
from padwise.hf._skipping._gradients import Guard
from padwise.hf._skipping._layout import Arguments, CannotLayOut
from padwise.hf._skipping._outcome import Outcome
from padwise.hf._skipping._patch import Patch, passed_through, uncompiled
from padwise.hf._skipping._planner import CallPlan, Planner
from padwise.hf._skipping._rows import EMBEDS, PaddingKind, Rows, tensors_of
from padwise.hf._skipping._scope import current_scope
from padwise.hf._skipping._survey import is_neftune

_NO_CACHE = "with skip_padding, pass use_cache=True to get a cache that you can read or copy"


class LateCache:
    """Stands for a cache that the caller did not ask for. It is computed if it is passed back."""

    def __init__(self, call: Callable[[], Any], field: str) -> None:
        self._compute = functools.cache(lambda: call()[field])

    def __reduce__(self) -> NoReturn:
        raise TypeError(_NO_CACHE)

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(_NO_CACHE)


class Backbone(Patch):
    def __init__(self) -> None:
        super().__init__()
        self.share_prefixes: bool | None = None
        #: The listener is told what became of each call, other than those of generation.
        self.listener: Callable[[Outcome], None] | None = None
        self._planner, self._guard = Planner(self._forward, self.warn), Guard()

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"share_prefixes": self.share_prefixes}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.share_prefixes = state.get("share_prefixes")

    @passed_through
    def run(self, module: Any, args: tuple[Any, ...], kwargs: Arguments) -> Any:
        def computed(value: Any) -> Any:
            return value._compute() if isinstance(value, LateCache) else value

        args = tuple(map(computed, args))
        kwargs = {name: computed(value) for name, value in kwargs.items()}
        arguments = self.by_name(args, kwargs)
        return_dict = arguments.pop("return_dict", None)
        rows, plan, failure = self._prepare(module, arguments)
        if plan is not None:
            try:
                moved = _embedded(module, arguments) if plan.embeds_first else arguments
                output = plan.layout.run(module, self._forward(module), moved)
                output = self._finish(module, output, plan, arguments, return_dict)
            except Exception as error:
                failure = self._failed(module, error)
            else:
                self._tell(module, rows, plan, None)
                return output
        self._require_apart(module, arguments, rows, failure)
        # If the call itself is at fault, this raises, and the layout is not blamed.
        output = self.stock(module, *args, **kwargs)
        self._report(plan, failure)
        self._tell(module, rows, None, failure)
        return output

    def _forward(self, module: Any) -> Callable[..., Any]:
        named = {} if module.config.return_dict else {"return_dict": True}
        return functools.partial(self.stock, module, **named)

    @uncompiled
    def _prepare(
        self, module: Any, arguments: Arguments
    ) -> tuple[Rows | None, CallPlan | None, str | None]:
        """Returns the call's rows, and either its plan or what is in the way of one."""
        outer, rows = current_scope(), self.read(module, arguments)
        try:
            if not outer.is_off:
                check_no_prefix(module, arguments)
                _check_mask(arguments, outer.rows)
            if rows is None:
                return None, None, None
            if rows.is_padded:
                outer.padded.append(rows)
            plan = self._planned(module, arguments, rows) or self.plan(module, arguments, rows)
        except CannotLayOut as obstacle:
            return rows, None, str(obstacle)
        if rows.is_padded and (plan or not self._may_skip(module, rows)):
            outer.skipped.add(_padding_kind(module, rows))
        return rows, plan, None

    def read(self, module: Any, arguments: Arguments) -> Rows | None:
        """Returns the rows of a call, unless it has none or is a step of generation."""
        outer, flag = current_scope(), self._guard.take_flag()
        arguments = arguments | outer.packing if outer.packing else arguments
        rows, is_reached = None, False
        if not tensors_of(arguments) or (is_decoding(arguments) and not may_be_packed(arguments)):
            is_reached = flag is not None and bool(flag)
        elif outer.rows is not None and flag is None and outer.rows.are_those_of(arguments):
            rows = outer.rows
        else:
            rows, is_reached = Rows.read(arguments, flag)
        if is_reached:
            self._zeros_were_read(module, is_in_time=False)
        return rows

    def _may_skip(self, module: Any, rows: Rows) -> bool:
        outer = current_scope()
        skippable = outer.skippable if self.enabled else ()
        if outer.is_off or not rows.is_padded or skippable is None:
            return not outer.is_off
        return _padding_kind(module, rows) in skippable

    def _planned(self, module: Any, arguments: Arguments, rows: Rows) -> CallPlan | None:
        """Returns the plan that the head has made, if it has passed on the same call."""
        own, plan = current_scope().planned or ({}, None)
        if plan is None or plan.layout.rows is not rows or arguments.get(USE_CACHE):
            return None
        for name, value in arguments.items():
            if (name in MOVABLE or isinstance(value, bool | str)) and value is not own.get(name):
                return None
        check_movable(module, arguments, self.__signature__.parameters, rows)
        return plan  # type: ignore[no-any-return]

    def plan(self, module: Any, arguments: Arguments, rows: Rows) -> CallPlan | None:
        """Returns a call's plan, or None if it has no gain. Raises if a gain is out of reach."""
        if not (rows.is_packed or self._may_skip(module, rows)):
            return None
        self._planner.refusals = {}
        if arguments.get(USE_CACHE) and not is_learning(module):
            return None
        survey, embedding = self.survey(module), _embedding(module)
        shares = self.share_prefixes is not False and INPUT_IDS in rows.values
        if not (rows.is_packed or self._planner.may_gain(survey, rows, shares)):
            return None
        if arguments.get(USE_CACHE):
            raise CannotLayOut("it is called with use_cache=True")
        check_movable(module, arguments, self.__signature__.parameters, rows)
        survey.check_hooks(embedding)
        hooks = () if embedding is None else embedding._forward_hooks.values()
        embeds_first = module.training and INPUT_IDS in rows.values and any(map(is_neftune, hooks))
        return self._planner.plan(survey, arguments, rows, self.share_prefixes, embeds_first)

    @uncompiled
    def _finish(
        self,
        module: Any,
        output: Any,
        plan: CallPlan,
        arguments: Arguments,
        return_dict: bool | None,
    ) -> Any:
        self.watch(module, output, plan.layout.rows)
        if plan.verdict.caches and arguments.get(USE_CACHE) is None:
            fields = {name: output.get(name) for name in output.__dataclass_fields__}
            field = next(name for name in CACHE_FIELDS if name in fields)
            # The caller may write to its tensors before it passes the cache back.
            call = functools.partial(self._forward(module), **map_tensors(torch.clone, arguments))
            output = type(output)(**fields | {field: LateCache(call, field)})
        return_dict = module.config.return_dict if return_dict is None else return_dict
        return output if return_dict else output.to_tuple()

    @uncompiled
    def watch(self, module: Any, output: Any, rows: Rows) -> None:
        """Guards the zeros at the padded places of `output`."""
        if rows.is_padded and torch.is_grad_enabled():
            self._guard.watch(output, rows.mask, functools.partial(self._zeros_were_read, module))

    def _zeros_were_read(self, module: Any, is_in_time: bool) -> NoReturn:
        self.give_up(module, None)
        step = "This step is wrong" if is_in_time else "The last step was wrong"
        raise DataError(
            f"the loss reads the outputs of {self._kind.__name__} at padded places, where "
            f"skip_padding leaves zeros, or it is not finite. {step}: select the real tokens "
            "before any division or pooling, or call skip_padding(model, False)"
        )

    @uncompiled
    def _failed(self, module: Any, error: Exception) -> str:
        """Returns why a layout failed on a real batch, or raises if the call cannot be repeated."""
        if isinstance(error, CannotLayOut):
            return str(error)
        if isinstance(error, torch.OutOfMemoryError) or self.survey(module).is_sharded():
            raise error
        return f"it fails on that layout ({error!r})"

    @uncompiled
    def _report(self, plan: CallPlan | None, failure: str | None) -> None:
        if failure is not None:
            if plan is not None:
                self._planner.refuse(plan, failure)
            self.warn(failure)

    @uncompiled
    def _tell(
        self, module: Any, rows: Rows | None, plan: CallPlan | None, failure: str | None
    ) -> None:
        if self.listener is not None and rows is not None and not is_twin(module):
            layout, refusals = plan and plan.layout, dict(self._planner.refusals)
            self.listener(Outcome(rows, layout, refusals, failure, self._may_skip(module, rows)))

    @uncompiled
    def _require_apart(
        self, module: Any, arguments: Arguments, rows: Rows | None, failure: str | None
    ) -> None:
        """Raises if the unpatched model, which is about to run, would let documents leak."""
        outer = current_scope()
        known = rows or outer.rows
        if not (known.is_packed if known else may_be_packed(arguments | outer.packing)):
            return
        # With a cache, a model does not look for documents in the positions.
        if has_cache(arguments) or (
            outer.leaks() if outer.leaks else self.leaks(module, arguments)
        ):
            raise cannot_keep_apart(module, failure or "this call is not a plain one")


def listen(patches: Iterable[Patch], listener: Callable[[Outcome], None] | None) -> None:
    """Has each backbone among `patches` tell `listener` what became of its calls."""
    for patch in patches:
        if isinstance(patch, Backbone):
            patch.listener = listener


def cannot_keep_apart(module: Any, why: str) -> DataError:
    return DataError(
        f"skip_padding cannot keep the packed documents apart in {type(module).__name__}, since "
        f"{why}; pad the rows in place of packing them"
    )


def _embedding(module: Any) -> Any:
    try:
        return module.get_input_embeddings()
    except NotImplementedError:
        return None


def _padding_kind(module: Any, rows: Rows) -> PaddingKind:
    return rows.padding_kind(getattr(module.config, "pad_token_id", None))


def _check_mask(arguments: Arguments, outer: Rows | None) -> None:
    """Raises if an outer model was given padding, and has made this one's masks itself."""
    mask = arguments.get(ATTENTION_MASK)
    is_made = mask is not None and getattr(mask, "ndim", 0) != 2
    if is_made and outer is not None and outer.is_padded:
        raise CannotLayOut("the model around it makes its masks; for text, use its text-only class")


@passed_through
def _embedded(module: Any, arguments: Arguments) -> Arguments:
    embeds = module.get_input_embeddings()(arguments[INPUT_IDS])
    return arguments | {INPUT_IDS: None, EMBEDS: embeds}
