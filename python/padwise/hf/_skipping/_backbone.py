"""The patch of a backbone: the model that turns tokens into hidden states."""

import functools
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from padwise._schema.names import INPUT_IDS, USE_CACHE
from padwise.hf._skipping import _ranks
from padwise.hf._skipping._arguments import (
    CACHE_FIELDS,
    check_movable,
    check_no_prefix,
    is_learning,
    padding_mask,
)
from padwise.hf._skipping._layout import CannotLayOut, Cost, Layout, Method, Rows
from padwise.hf._skipping._patch import Arguments, Patch, current_scope, passed_through, uncompiled
from padwise.hf._skipping._probe import Conditions, Verdict, probe, safe_width
from padwise.hf._skipping._run import run, uses_flash_attention

#: A batch is left alone unless a layout costs at most this share of it.
WORTHWHILE = 0.9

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
        #: Is told what becomes of the next padded batch.
        self.announce: Callable[[str], None] | None = None
        self._verdicts: dict[Conditions, Verdict] = {}

    @property
    def has_refused(self) -> bool:
        return not self.enabled or any(it.refusal for it in self._verdicts.values())

    def check_ahead(self, module: Any) -> None:
        conditions = Conditions.of(module, {}, pads_left=False)
        if refusal := self._verdict(module, conditions, safe_width(module)).refusal:
            self.warn(refusal)

    @passed_through
    def run(self, module: Any, args: tuple[Any, ...], kwargs: Arguments) -> Any:
        def computed(value: Any) -> Any:
            return value._compute() if isinstance(value, LateCache) else value

        args = tuple(map(computed, args))
        kwargs = {name: computed(it) for name, it in kwargs.items()}
        arguments = self.by_name(args, kwargs)
        return_dict = arguments.pop("return_dict", None)
        try:
            if layout := self._plan(module, arguments):
                output = run(module, self._forward(module), layout, arguments)
                return self._finish(module, output, layout.rows, arguments, return_dict)
        except CannotLayOut as obstacle:
            self.warn(str(obstacle))
        return self.stock(module, *args, **kwargs)

    def _forward(self, module: Any) -> Callable[..., Any]:
        named = {} if module.config.return_dict else {"return_dict": True}
        return functools.partial(self.stock, module, **named)

    @uncompiled
    def _plan(self, module: Any, arguments: Arguments) -> Layout | None:
        """None if there is nothing to gain."""
        mask, scope = padding_mask(arguments), current_scope()
        if not scope.as_before:
            check_no_prefix(module, arguments)
        if mask is None:
            return None
        rows = Rows.of(mask)
        scope.padded.extend([rows] if rows.is_padded else [])
        conditions = Conditions.of(module, arguments, rows.pads_left)
        if is_sharded := _ranks.is_sharded(module):
            # Every rank must probe when any does.
            width, pads_left = _ranks.largest([rows.width, rows.pads_left])
            self._checked(module, conditions._replace(pads_left=bool(pads_left)), width)
            if pads_left != rows.pads_left:
                return None
        if scope.as_before or not rows.is_padded:
            return None
        if arguments.get(USE_CACHE):
            if is_learning(module):
                raise CannotLayOut("it is called with use_cache=True")
            return None
        check_movable(module, arguments, self.__signature__.parameters, rows)
        rows.check_plain()

        cost = Cost.on(mask.device, module.config.get_text_config().hidden_size)
        limit = WORTHWHILE * cost.of(*mask.shape)
        # Before the probe, which a batch with little padding need not pay for.
        if cost.fixed + rows.lengths.sum() * (1 + cost.per_pair * rows.width) > limit:
            return self._announced(None, rows)
        verdict = self._checked(module, conditions, rows.width)
        layouts = _layouts(module, arguments, rows, verdict, cost, is_sharded)
        best = min(layouts, key=lambda layout: layout.cost(cost))
        return self._announced(best if best.cost(cost) <= limit else None, rows)

    def _checked(self, module: Any, conditions: Conditions, width: int) -> Verdict:
        try:
            verdict = self._verdict(module, conditions, width)
        except Exception as error:
            verdict = Verdict(width, refusal=f"it could not be checked ({error!r})")
            self._verdicts[conditions] = verdict
        if verdict.refusal:
            raise CannotLayOut(verdict.refusal)
        return verdict

    def _verdict(self, module: Any, conditions: Conditions, width: int) -> Verdict:
        forward = self._forward(module)
        verdict = self._verdicts.get(conditions)
        verdict = verdict or probe(module, forward, conditions, safe_width(module), None)
        if verdict.width < width and not verdict.refusal:
            verdict = probe(module, forward, conditions, width, verdict)
        self._verdicts[conditions] = verdict
        return verdict

    def _announced(self, layout: Layout | None, rows: Rows) -> Layout | None:
        announce, self.announce = self.announce, None
        if announce:
            announce(_describe(layout, rows))
        return layout

    @uncompiled
    def _finish(
        self, module: Any, output: Any, rows: Rows, arguments: Arguments, return_dict: bool | None
    ) -> Any:
        self.watch(module, output, rows.mask, self.ZEROS_WERE_READ)
        verdict = self._verdicts[Conditions.of(module, arguments, rows.pads_left)]
        if verdict.caches and arguments.get(USE_CACHE) is None:
            fields = {name: output.get(name) for name in output.__dataclass_fields__}
            field = next(name for name in CACHE_FIELDS if name in fields)
            cache = LateCache(functools.partial(self._forward(module), **arguments), field)
            output = type(output)(**fields | {field: cache})
        return_dict = module.config.return_dict if return_dict is None else return_dict
        return output if return_dict else output.to_tuple()


def _layouts(
    module: Any, arguments: Arguments, rows: Rows, verdict: Verdict, cost: Cost, is_sharded: bool
) -> list[Layout]:
    """Those that give this batch its own result."""
    ids = arguments.get(INPUT_IDS) if verdict.reads_pad_ids else None
    if ids is not None and (ids[~rows.mask] != (module.config.pad_token_id or 0)).any():
        raise CannotLayOut("it counts left padding as tokens, unless that has its pad_token_id")
    # NEFTune scales its noise by the width.
    keeps_width = module.training and any(
        hasattr(it, "neftune_noise_alpha") for it in module.modules()
    )
    needs_one_call = is_sharded or _ranks.reduces_in_each_call(module)
    layouts = []
    if verdict.groups and not (keeps_width or needs_one_call):
        layouts.append(Layout.groups(rows, verdict.groups, cost))
    if verdict.fold and _can_fold(module, arguments, rows, verdict.fold, is_sharded):
        width = rows.lengths.sum() if uses_flash_attention(module) else rows.lengths.max()
        layouts.append(Layout.fold(rows, verdict.fold, rows.width if keeps_width else int(width)))
    if not layouts:
        cause = (
            "NEFTune" if keeps_width else "sharding" if is_sharded else "reentrant checkpointing"
        )
        raise CannotLayOut(
            f"{cause} allows it only one call, and its rows cannot be packed into one"
        )
    return layouts


def _can_fold(
    module: Any, arguments: Arguments, rows: Rows, fold: Method, is_sharded: bool
) -> bool:
    pooler, ids = getattr(module, "pooler", None), arguments.get(INPUT_IDS)
    if is_sharded and pooler is not None and _ranks.gathers_its_weights(pooler):
        return False  # A fold calls it once more.
    if fold.positions == "after pad id" and ids is not None:
        # Such a model finds its padding by the ids, and not by the mask.
        return torch.equal(ids != module.config.pad_token_id, rows.mask)
    return True


def _describe(layout: Layout | None, rows: Rows) -> str:
    size, tokens = rows.mask.numel(), int(rows.lengths.sum())
    first = f"The first batch is {1 - tokens / size:.0%} padding"
    if layout is None:
        return f"skips padding where that pays. {first}, and is as fast on this device as it is."
    how = "packing rows together" if layout.method.folds else "grouping rows of like lengths"
    return f"skips padding by {how}. {first}: it takes {layout.size:,} places instead of {size:,}."
