"""The patch of a module that calls backbones, and so must not depend on their padded places."""

import functools
from collections.abc import Hashable
from enum import Enum
from typing import Any

from torch import Tensor

from padwise._schema.names import LABELS, USE_CACHE
from padwise._util.optional import initialized_distributed
from padwise.hf._skipping import _ranks
from padwise.hf._skipping._arguments import check_no_prefix, is_decoding, is_learning, padding_mask
from padwise.hf._skipping._backbone import WORTHWHILE, Backbone
from padwise.hf._skipping._flat import FlatHead
from padwise.hf._skipping._layout import CannotLayOut, Rows
from padwise.hf._skipping._patch import (
    Arguments,
    Patch,
    current_scope,
    passed_through,
    patches_in,
    scope,
    uncompiled,
)
from padwise.hf._skipping._replay import READS_PADDING, Replay
from padwise.hf._skipping._tensors import tensors_in


class Head(Patch):
    """It is checked once for each kind of call, since labels or a flag change what it computes."""

    def __init__(self) -> None:
        super().__init__()
        #: By kind of call, the padding sides that it was checked with.
        self._checked: dict[Hashable, set[bool]] = {}
        self._flat_heads: dict[Hashable, FlatHead | None] = {}

    @property
    def is_stock(self) -> bool:
        """A head of `transformers` only computes, so it may be called on other rows too."""
        return self._kind.__module__.startswith("transformers.")

    @passed_through
    def run(self, module: Any, args: tuple[Any, ...], kwargs: Arguments) -> Any:
        arguments = self.by_name(args, kwargs)
        kind = _kind_of_call(module, arguments)
        try:
            check_no_prefix(module, arguments)
            if flat := self._flat_head(module, arguments, kind):
                head, rows = flat
                output = head.run(functools.partial(self.stock, module), arguments, rows)
                self.watch(module, output, rows.mask, self.ZEROS_WERE_READ)
                return output
            if is_learning(module) or not is_decoding(arguments):
                return self._run_checked(module, args, kwargs, kind)
        except CannotLayOut as obstacle:
            self.warn(str(obstacle))
        with scope(as_before=True):
            return self.stock(module, *args, **kwargs)

    @uncompiled
    def _flat_head(
        self, module: Any, arguments: Arguments, kind: Hashable
    ) -> tuple[FlatHead, Rows] | None:
        mask = padding_mask(arguments)
        if (
            mask is None
            or current_scope().as_before
            or not self._may_flatten(module, arguments, mask)
        ):
            return None
        if kind in self._flat_heads and self._flat_heads[kind] is None:
            return None
        rows = Rows.of(mask)
        if rows.is_real.mean() > WORTHWHILE or rows.lengths.max() < 2:
            return None
        if kind not in self._flat_heads:
            try:
                self._flat_heads[kind] = FlatHead.of(
                    module, functools.partial(self.stock, module), arguments, rows
                )
            except Exception:  # A head that is not flat fails in every way, and is checked later.
                self._flat_heads[kind] = None
        head = self._flat_heads[kind]
        return None if head is None else (head, rows)

    def _may_flatten(self, module: Any, arguments: Arguments, mask: Tensor) -> bool:
        if not self.is_stock or module.config.is_encoder_decoder or arguments.get(USE_CACHE):
            return False
        if not all(it.dim() == 0 or it.shape[:2] == mask.shape for it in tensors_in(arguments)):
            return False
        labels = arguments.get(LABELS)
        if labels is not None and (labels.is_floating_point() or labels.dim() != 2):
            return False
        backbones = [it for it in patches_in(module) if isinstance(it, Backbone)]
        # Ranks could not agree on when to try it.
        return (
            len(backbones) == 1 and not backbones[0].has_refused and not _ranks.is_sharded(module)
        )

    @passed_through
    def _run_checked(
        self, module: Any, args: tuple[Any, ...], kwargs: Arguments, kind: Hashable
    ) -> Any:
        is_new = kind not in self._checked
        # Its `forward` may communicate, and then all ranks must run it equally often.
        is_in_step = not self.is_stock and initialized_distributed() is not None
        is_sharded = _ranks.is_sharded(module)
        waits = is_new and is_in_step and not is_sharded

        replay = Replay(module, functools.partial(self.stock, module), args, kwargs, is_new)
        with scope(
            intercept=replay.recording.record, as_before=current_scope().as_before or waits
        ) as inner:
            output = self.stock(module, *args, **kwargs)
        sides = {rows.pads_left for rows in inner.padded}
        is_due = self.enabled and not sides <= self._checked.get(kind, set())
        if is_sharded:
            is_due = _ranks.on_any_rank(is_due)
        elif is_in_step:
            is_due = is_new
        if not is_due:
            return output

        self._checked.setdefault(kind, set()).update(sides)
        why = replay.objection(inner.padded, has_own_outputs=not self.is_stock)
        if is_sharded and _ranks.on_any_rank(why is not None):
            why = why or READS_PADDING
        if why is None:
            return output
        self.give_up(module, why)
        if waits:
            return output
        with scope(as_before=True):
            return replay.again()


@uncompiled
def _kind_of_call(module: Any, arguments: Arguments) -> Hashable:
    given = {name: value for name, value in arguments.items() if value is not None}
    flags = frozenset(
        (name, it if isinstance(it, bool | str | Enum) else None) for name, it in given.items()
    )
    return module.training, flags
