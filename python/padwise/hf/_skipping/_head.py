"""The patch of a module that calls backbones, and so must not depend on their padded places."""

import functools
from collections.abc import Hashable
from enum import Enum
from typing import Any, NamedTuple

from torch import Tensor
from transformers import PreTrainedModel

from padwise._models.door import may_be_packed
from padwise._models.twin import home_of, twin_of
from padwise._schema.names import (
    CU_SEQ_LENS,
    IGNORED_LABEL,
    LABELS,
    POSITION_IDS,
    SEQ_IDX,
    USE_CACHE,
)
from padwise._util.optional import initialized_distributed
from padwise.hf._skipping._arguments import MOVABLE, check_no_prefix, is_decoding, is_learning
from padwise.hf._skipping._backbone import Backbone, cannot_keep_apart
from padwise.hf._skipping._flat import Flat
from padwise.hf._skipping._layout import WORTHWHILE, Arguments, CannotLayOut
from padwise.hf._skipping._patch import Patch, passed_through, patch_of, uncompiled
from padwise.hf._skipping._planner import CallPlan
from padwise.hf._skipping._probe import refused
from padwise.hf._skipping._readers import is_only_loss_read
from padwise.hf._skipping._replay import Replay
from padwise.hf._skipping._rows import BOUNDS, PaddingKind, Rows
from padwise.hf._skipping._scope import current_scope, scope
from padwise.hf._skipping._token_head import TokenHead, loss_of

#: A `forward` or a loss from these packages only computes, so it may be called on other rows too.
_KNOWN = ("transformers.", "trl.", "accelerate.", "torch.")
_COVERED = (*MOVABLE, *CU_SEQ_LENS, SEQ_IDX)
_NOT_IN_FIRST_BATCH = (
    "on several ranks it can be checked only at its first call, which had no such padding on this "
    "rank; begin with a padded batch on every rank"
)


class _ByToken(NamedTuple):
    head: TokenHead
    backbone: Any
    rows: Rows
    plan: CallPlan | None
    #: Whether nothing but the loss is read of the head's output.
    only_loss: bool


class Head(Patch):
    """A head is checked for each kind of call, since labels or a flag change what it computes."""

    def __init__(self) -> None:
        super().__init__()
        #: By kind of call, the kinds of padding that it was checked with.
        self._checked: dict[Hashable, set[PaddingKind]] = {}
        #: The kinds whose first call waited for its check, and may yet be repeated with gradients.
        self._may_repeat: set[Hashable] = set()
        self._token_heads: dict[Hashable, TokenHead | None] = {}

    @property
    def is_stock(self) -> bool:
        return self._kind.__module__.startswith("transformers.")

    @passed_through
    def run(self, module: Any, args: tuple[Any, ...], kwargs: Arguments) -> Any:
        arguments = self.by_name(args, kwargs)
        kind, packing, rows = self._begin(module, arguments)
        leaks = functools.partial(self.leaks, module, arguments) if packing else None
        with scope(packing=packing, leaks=leaks, rows=rows):
            try:
                if found := self._token_head(module, arguments, kind, rows):
                    return self._run_by_token(module, arguments, found)
                if is_learning(module) or not is_decoding(arguments):
                    return self._run_checked(module, args, kwargs, kind)
            except CannotLayOut as obstacle:
                self.warn(str(obstacle))
            with scope(is_off=True):
                return self.stock(module, *args, **kwargs)

    @uncompiled
    def _begin(self, module: Any, arguments: Arguments) -> tuple[Hashable, Arguments, Rows | None]:
        """Returns the kind of a call, what it says of packed documents, and its rows."""
        given = {name: value for name, value in arguments.items() if value is not None}
        flags = frozenset(
            (name, value if isinstance(value, bool | str | Enum) else None)
            for name, value in given.items()
        )
        if not isinstance(module, PreTrainedModel):
            return (module.training, flags), {}, None
        kind = module.training, flags, self._kind.forward, loss_of(module)
        packing = {}
        if may_be_packed(given):
            packing = {
                name: given[name] for name in (BOUNDS, POSITION_IDS, USE_CACHE) if name in given
            }
        backbone = self._only_backbone(module)
        rows = None if backbone is None else _patch_on(backbone).read(backbone, arguments)
        is_packed = bool(packing) if rows is None else rows.is_packed
        if is_packed and module.config.is_encoder_decoder and self.leaks(module, arguments):
            raise cannot_keep_apart(module, "its decoder sees all of them")
        return kind, packing, rows

    def _only_backbone(self, module: Any) -> Any:
        patched = self.survey(module).patched
        is_one = len(patched) == 1 and isinstance(patch_of(patched[0]), Backbone)
        return patched[0] if is_one else None

    @uncompiled
    def _token_head(
        self, module: Any, arguments: Arguments, kind: Hashable, rows: Rows | None
    ) -> _ByToken | None:
        """Returns how to give the head only some of the tokens, if that is safe and gains."""
        check_no_prefix(module, arguments)
        if rows is None or self._token_heads.get(kind, True) is None:
            return None
        if not self._is_known(module, arguments, rows):
            return None
        survey, backbone = self.survey(module), self._only_backbone(module)
        try:
            survey.check_hooks(module.get_output_embeddings())
            # The backbone plans a pack by itself. Its head has a gain only if targets are few.
            without_labels = arguments | {LABELS: None}
            plan = (
                None if rows.is_packed else _patch_on(backbone).plan(backbone, without_labels, rows)
            )
        except CannotLayOut:
            return None  # The backbone says why, if it is the cause.
        if plan is None and not (self.enabled and _has_few_targets(rows)):
            return None
        if kind not in self._token_heads:
            self._token_heads[kind] = self._try_by_token(module, arguments)
        head = self._token_heads[kind]
        # The number of pieces would differ between ranks.
        if head is None or (head.needs_pieces(arguments) and survey.is_sharded()):
            return None
        only_loss = head.loss_needs_only_targets and is_only_loss_read(module, arguments)
        if plan is None and not (only_loss or head.scores_targets):
            return None
        return _ByToken(head, backbone, rows, plan, only_loss)

    def _is_known(self, module: Any, arguments: Arguments, rows: Rows) -> bool:
        """Returns whether all code and all tensors of this call are ones that a check covers."""
        if not self.is_stock or module.config.is_encoder_decoder or is_decoding(arguments):
            return False
        names = [
            name for name, value in arguments.items() if isinstance(value, Tensor) and value.dim()
        ]
        if not all(name in _COVERED or (name == LABELS and name in rows.values) for name in names):
            return False
        homes = map(_home_of_code, [self._kind.forward, loss_of(module), *self.wrapped()])
        return "ignore_index" not in arguments and all(home.startswith(_KNOWN) for home in homes)

    def _try_by_token(self, module: Any, arguments: Arguments) -> TokenHead | None:
        try:
            twin = twin_of(module)
            return TokenHead.of(twin, functools.partial(self.stock, twin), arguments)
        except Exception as error:
            # A head that is not flat fails in every way, and is then checked as any other.
            if (verdict := refused(error)).is_our_fault and verdict.refusal:
                self.warn(verdict.refusal)
            return None

    @passed_through
    def _run_by_token(self, module: Any, arguments: Arguments, how: _ByToken) -> Any:
        layout, forward = how.plan and how.plan.layout, functools.partial(self.stock, module)
        shared = layout.documents if isinstance(layout, Flat) and layout.shares else None
        with scope(planned=(arguments, how.plan)):
            output = how.head.run(forward, arguments, how.rows, shared, how.only_loss)
        if not how.only_loss:
            _patch_on(how.backbone).watch(how.backbone, output, how.rows)
        return output

    @passed_through
    def _run_checked(
        self, module: Any, args: tuple[Any, ...], kwargs: Arguments, kind: Hashable
    ) -> Any:
        is_new, checked = kind not in self._checked, self._checked.get(kind, set())
        is_sharded, skippable = self._is_sharded(module), current_scope().skippable
        # A user's `forward` may communicate, and then all ranks must run it equally often.
        is_in_step = not self.is_stock and initialized_distributed() is not None
        # A rank cannot repeat such a call by itself, so it skips only padding that was checked.
        waits = is_in_step or is_sharded
        if waits:
            skippable = checked if skippable is None else checked.intersection(skippable)
        # A cached loss repeats its calls in their order, with gradients and with the same dropout.
        # So the repeat of a call that waited computes on padding too.
        if is_in_step and is_new and not is_learning(module):
            self._may_repeat.add(kind)
        elif kind in self._may_repeat and is_learning(module):
            self._may_repeat.remove(kind)
            skippable = ()

        replay = Replay(module, self.stock, args, kwargs, is_new)
        with scope(intercept=replay.recording.record, skippable=skippable) as inner:
            output = self.stock(module, *args, **kwargs)
        kinds = inner.skipped
        is_unchecked = self.enabled and not inner.is_off and bool(kinds - checked)
        if is_in_step and is_unchecked and not is_new:
            self.warn(_NOT_IN_FIRST_BATCH)
        if not (is_new if is_in_step else is_unchecked):
            return output

        self._checked[kind] = checked | kinds
        why = replay.objection(
            inner.padded, has_own_outputs=not self.is_stock, is_sharded=is_sharded
        )
        if why is None:
            return output
        self.give_up(module, why)
        if waits:
            return output
        del output
        with scope(skippable=()):
            return replay.again()

    @uncompiled
    def _is_sharded(self, module: Any) -> bool:
        return initialized_distributed() is not None and self.survey(module).is_sharded()


def _patch_on(backbone: Any) -> Backbone:
    patch = patch_of(backbone)
    assert isinstance(patch, Backbone)
    return patch


def _has_few_targets(rows: Rows) -> bool:
    labels = rows.values.get(LABELS)
    if labels is None or not len(rows.places):
        return False
    return bool((labels != IGNORED_LABEL).mean() <= WORTHWHILE)


def _home_of_code(function: Any) -> str:
    """Returns where the code of `function` is, whatever name `functools.wraps` has given it."""
    while isinstance(function, functools.partial):
        function = function.func
    return str(getattr(function, "__globals__", {}).get("__name__") or home_of(type(function)))
