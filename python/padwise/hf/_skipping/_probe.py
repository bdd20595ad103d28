"""Finds out which layouts give a backbone's own outputs, on a twin and a few made-up tokens.

Equal numbers on one sample prove little, since a weight may still be zero and bfloat16 hides much.
So the twin has no zero weights, and what matters is checked by structure: which tokens a NaN
reaches, which indices are looked up, and which functions run along the axis of tokens.
"""

import traceback
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from transformers.masking_utils import sdpa_mask

from padwise._models.observer import Observer, made_up_ids, pad_id, special_ids
from padwise._schema.names import ATTENTION_MASK, INPUT_IDS, POSITION_IDS, USE_CACHE
from padwise._util.trees import tensors_in
from padwise.hf._skipping._arguments import CACHE_FIELDS
from padwise.hf._skipping._attention import AttentionCall, RowMask, Rule
from padwise.hf._skipping._flat import Flat
from padwise.hf._skipping._groups import Groups
from padwise.hf._skipping._layout import HIDDEN, POOLED, Arguments, CannotLayOut, Cost, Positions
from padwise.hf._skipping._routing import attention_of
from padwise.hf._skipping._rows import EMBEDS, Rows
from padwise.hf._skipping._survey import Survey
from padwise.hf._skipping._tensors import are_close, map_per_token

#: Arguments that change no hidden state.
_HARMLESS = (USE_CACHE, "output_hidden_states", "output_attentions")
#: Settings that no backbone reads, and that `Trainer.train` copies from the tokenizer.
_FOR_GENERATION = ("bos_token_id", "eos_token_id")

#: The mask has a full row, one that begins like it, one padded on the left, and one with a hole.
_FLAT_MASK = ("1111111111111", "1111111110000", "0000000111111", "0011011000000")
_SHARED_TOKENS = 5
_NARROW = 29

_ALONG_AN_AXIS = {torch.cumsum: 1, Tensor.cumsum: 1, torch.topk: 2, Tensor.topk: 2}


class Conditions(NamedTuple):
    """What a verdict holds for."""

    attention: str
    modules: Hashable
    #: The config's flags and sizes, such as `is_causal` and `sliding_window`.
    settings: frozenset[tuple[str, int]]
    #: The flags and names among the arguments.
    options: frozenset[tuple[str, bool | str]]
    takes_embeds: bool
    takes_positions: bool

    @classmethod
    def of(cls, survey: Survey, arguments: Arguments) -> Self:
        config = survey.root.config
        return cls(
            attention_of(config),
            survey.state(),
            frozenset(
                (name, value if isinstance(value, int) else bool(value))
                for name, value in vars(config).items()
                if isinstance(value, int | float) and name not in _FOR_GENERATION
            ),
            frozenset(
                (name, value)
                for name, value in arguments.items()
                if isinstance(value, bool | str) and name not in _HARMLESS
            ),
            takes_embeds=arguments.get(EMBEDS) is not None,
            takes_positions=arguments.get(POSITION_IDS) is not None,
        )


@dataclass(frozen=True)
class Verdict:
    """Whether a model allows a layout, and how."""

    #: Why it does not, if it does not.
    refusal: str | None = None
    #: How the layout must number the tokens. In groups, None leaves that to the model.
    positions: Positions | None = None
    #: Whether the model returns a cache without being asked, and whether it has a pooler.
    caches: bool = False
    pools: bool = False
    #: Whether no token sees a later one, and whether a pass draws random numbers.
    is_causal: bool = False
    draws: bool = False
    #: Whether it matters which ids pad on the left, as it does for RoBERTa's positions.
    reads_pad_ids: bool = False
    #: The width of the widest batch that was tried.
    width: int = 0
    #: Whether the refusal is due to an exception in padwise's own code.
    is_our_fault: bool = False


def refused(error: Exception) -> Verdict:
    """Returns the verdict for a check that raised. Models fail on a layout in every way."""
    if isinstance(error, CannotLayOut):
        return Verdict(str(error))
    homes = (
        frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__)
    )
    *_, last = (home for home in homes if not home.startswith("torch."))
    # A `forward` that does not take a keyword raises in the frame of its caller.
    is_keyword_refused = "unexpected keyword argument" in str(error)
    if last.startswith("padwise.") and last != Observer.__module__ and not is_keyword_refused:
        return Verdict(f"padwise failed to check it ({error!r})", is_our_fault=True)
    return Verdict(f"it fails on that layout ({error!r})")


class _Tracer(Observer):
    """Also notes how tokens are numbered, and refuses what depends on their place in a call."""

    def __init__(self, twin: Any) -> None:
        super().__init__(twin)
        #: The indices of each embedding that was looked up, and the angles of RoPE.
        self.numbers: list[Tensor] = []
        #: The number of tokens in the call that is running, and whether that is a flat one.
        self.size, self.is_flat = -1, False
        #: The token whose next embedding becomes NaN.
        self.victim: int | None = None

    def call(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        if function is torch.arange and self.is_flat and self.size in args[:2]:
            raise CannotLayOut("it numbers its tokens by itself")
        if (at := _ALONG_AN_AXIS.get(function)) and args[0].dim():
            axis = args[at] if len(args) > at else kwargs.get("dim", -1)
            is_mask = args[0].dtype == torch.bool and args[0].dim() == 2
            if args[0].shape[axis] == self.size and not is_mask:
                raise CannotLayOut("it counts or ranks the tokens of a call, which then compete")
        if function in (functional.embedding, Tensor.cos, torch.cos):
            self.numbers.append(args[0])
        result = super().call(function, args, kwargs)
        if function is functional.embedding and self.victim is not None:
            result.view(-1, result.shape[-1])[self.victim], self.victim = torch.nan, None
        return result


class _TokenWise(RowMask):
    """Stands in for attention, and mixes no tokens. It notes whether attention would look ahead."""

    def __init__(self, size: int, rule: Rule, looks_ahead: list[bool]) -> None:
        super().__init__(size, rule)
        skips = {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
        seen = sdpa_mask(**rule | skips | {"attention_mask": None, "q_length": 8, "kv_length": 8})
        self._size, self._looks_ahead = size, looks_ahead
        self._rule_looks_ahead = bool(seen.triu(1).any())

    def _attend(self, call: AttentionCall, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        others = tensors_in([call.args, call.kwargs])
        if any(tensor.dim() > 2 and self._size in tensor.shape for tensor in others):
            raise CannotLayOut("its attention takes a bias for each pair of tokens")
        is_causal = call.kwargs.get("is_causal")
        is_causal = getattr(call.module, "is_causal", True) if is_causal is None else is_causal
        self._looks_ahead.append(self._rule_looks_ahead or not is_causal)
        mixed = (query.mean((1, 2)) + key.mean((1, 2)))[:, None, None]
        for_each_head = value.repeat_interleave(query.shape[1] // value.shape[1], 1)
        return (for_each_head + mixed).to(value.dtype)


class _Probe:
    """Calls a twin on made-up rows. `forward` is the twin's unpatched one."""

    def __init__(self, twin: Any, forward: Callable[..., Any], conditions: Conditions) -> None:
        self.twin, self.conditions, self._forward = twin, conditions, forward
        self.survey, self.tracer = Survey(twin), _Tracer(twin)
        self.device = next(twin.parameters()).device
        self.device = torch.device("cpu") if self.device.type == "meta" else self.device
        if self.survey.has_batch_norm:
            raise CannotLayOut("its batch normalization counts the padding")

    def made_up(self, is_real: Any, seed: int = 0) -> Tensor:
        config, mask = self.twin.config, torch.from_numpy(is_real)
        ids = made_up_ids(config, mask.shape, seed)
        # A model may count its special tokens in a row, as ESM does its masks.
        special = torch.tensor(special_ids(config), dtype=torch.int64)
        columns = mask[-2].nonzero()[1 : len(special) + 1, 0]
        ids[-2, columns] = special[: len(columns)]
        return ids.masked_fill(~mask, pad_id(config)).to(self.device)

    def arguments(self, ids: Tensor, is_real: Any) -> Arguments:
        mask = torch.from_numpy(is_real).long().to(self.device)
        arguments: Arguments = {
            **dict(self.conditions.options),
            ATTENTION_MASK: mask,
            INPUT_IDS: ids,
        }
        if self.conditions.takes_embeds:
            with self.tracer.watching():
                arguments[EMBEDS] = self.twin.get_input_embeddings()(arguments.pop(INPUT_IDS))
        if self.conditions.takes_positions:
            arguments[POSITION_IDS] = (mask.cumsum(1) - 1).clamp(min=0)
        return arguments

    def forward(self, **arguments: Any) -> Any:
        mask = arguments[ATTENTION_MASK]
        # Within a row of its own, a model may count what it likes.
        self.tracer.size = mask.numel() if len(mask) > 1 or self.tracer.is_flat else -1
        try:
            with self.tracer.watching():
                output = self._forward(**arguments)
        finally:
            if not self.survey.is_of(self.twin):
                raise CannotLayOut("it changes its layers with the width of a batch")
        if not isinstance(output, Mapping):
            raise CannotLayOut("its outputs have no names")
        return output

    def agree(self, got: Any, expected: Any, rows: Rows) -> bool:
        """Returns whether two outputs are the same at real tokens, up to rounding."""
        compared: list[list[Tensor]] = []
        for output in (got, expected):
            compared.append(_at(output, rows.mask))
            if POOLED in output:
                compared[-1].append(output[POOLED][rows.mask[:, 0].to(output[POOLED].device)])
        tracer = self.tracer
        return are_close(compared[0], compared[1], tracer.rounding, 0.25 * tracer.may_reroute)

    def verdict(self, expected: Any, **found: Any) -> Verdict:
        # Asking the output for the old name of its cache would have it log a deprecation.
        caches = any(name in CACHE_FIELDS for name in expected)
        return Verdict(caches=caches, pools=POOLED in expected, draws=self.tracer.draws, **found)


def _at(output: Any, mask: Tensor) -> list[Tensor]:
    """Returns the vectors of the places in `mask`, for each output that has one for each token."""
    found = []

    def note(tensor: Tensor, is_chosen: Tensor) -> Tensor:
        found.append(tensor.reshape(mask.numel(), -1)[is_chosen.flatten()])
        return tensor

    map_per_token(note, {name: output[name] for name in output if name not in CACHE_FIELDS}, mask)
    return found


class FlatProbe(_Probe):
    def run(self) -> Verdict:
        is_real = np.array([[place == "1" for place in row] for row in _FLAT_MASK])
        ids = self.made_up(is_real)
        ids[1, :_SHARED_TOKENS] = ids[0, :_SHARED_TOKENS]
        arguments = self.arguments(ids, is_real)
        rows, self.tracer.numbers = Rows.read(arguments)[0], []
        expected, numbers = self.forward(**arguments), self.tracer.numbers
        self.tracer.is_flat = True
        for rule in self._rules():
            if self._holds(rule, arguments, rows, expected, numbers):
                break
        else:
            raise CannotLayOut("its outputs depend on where a token is in the batch")
        is_causal = self._check_mixing(rule, ids, is_real)
        if is_causal and not self.conditions.takes_embeds:
            shared = self._layout(rows, rule, shares=True).run(self.twin, self.forward, arguments)
            is_causal = self.agree(shared, expected, rows)
        return self.verdict(expected, positions=rule, is_causal=is_causal)

    def _rules(self) -> list[Positions]:
        if self.conditions.takes_positions:
            return ["given"]
        # A position beyond the model's table would leave a GPU unusable for the whole process.
        positions = getattr(self.twin.config, "max_position_embeddings", None) or 0
        has_room = pad_id(self.twin.config) + len(_FLAT_MASK[0]) < positions
        return ["columns", "counted", "after pad id"] if has_room else ["columns", "counted"]

    def _layout(self, rows: Rows, rule: Positions, shares: bool = False) -> Flat:
        return Flat.of(rows, rule, pad_id(self.twin.config), shares, self.survey.configs)

    def _holds(
        self,
        rule: Positions,
        arguments: Arguments,
        rows: Rows,
        expected: Any,
        numbers: list[Tensor],
    ) -> bool:
        layout, self.tracer.numbers = self._layout(rows, rule), []
        got = layout.run(self.twin, self.forward, arguments)
        for own, flat in zip(numbers, self.tracer.numbers, strict=False):
            if own.shape[1:2] == rows.shape[1:] and flat.shape[:2] == (1, layout.size):
                by_place = own.expand(*rows.shape, *own.shape[2:]).flatten(0, 1)[rows.places]
                if not torch.allclose(by_place, flat[0, : len(rows.places)]):
                    return False
        return self.agree(got, expected, rows)

    def _check_mixing(self, rule: Positions, ids: Tensor, is_real: Any) -> bool:
        """Raises if any token affects another outside attention. Returns whether it is causal.

        One token of the first row becomes NaN, and the row before the last gets other ids.
        """
        looks_ahead: list[bool] = []
        changed, is_changed = ids.clone(), torch.zeros_like(ids, dtype=torch.bool)
        changed[-2], victim = self.made_up(is_real[[-2, -2, -2]], seed=1)[0], len(ids[0]) // 2
        is_changed[-2], is_changed[0, victim] = True, True
        outputs = []
        for own, own_victim in (ids, None), (changed, victim):
            self.tracer.victim = own_victim
            arguments = self.arguments(own, is_real)
            rows = Rows.read(arguments)[0]
            layout = self._layout(rows, rule)

            def masks(_: str, __: bool, rule: Rule, size: int = layout.size) -> RowMask:
                return _TokenWise(size, rule, looks_ahead)

            outputs.append(layout.run(self.twin, self.forward, arguments, masks))
        before, after = (_at(output, rows.mask & ~is_changed) for output in outputs)
        has_nan = outputs[1][HIDDEN][0, victim].isnan().any()
        if not (has_nan and are_close(after, before, self.tracer.isolation)):
            raise CannotLayOut("it mixes tokens outside attention")
        return not any(looks_ahead)


class GroupProbe(_Probe):
    def run(self, width: int, pads_left: bool, known: Verdict | None) -> Verdict:
        """With a `known` verdict, it only checks that this still holds at the greater `width`."""
        if self.survey.scales_rope:
            raise CannotLayOut("its RoPE changes with the width of a batch")
        if known is None:
            known = self._first(min(width, _NARROW), pads_left)
        if width >= 2 * known.width:
            _, arguments, rows = self._batch(width, (1, 0.55), pads_left)
            if not self._holds(known.positions, arguments, rows, self.forward(**arguments)):
                raise _depends_on_padding(width, pads_left)
            return replace(known, width=width)
        return known

    def _batch(
        self, width: int, shares: tuple[float, ...], pads_left: bool
    ) -> tuple[Tensor, Arguments, Rows]:
        is_real = np.arange(width) < np.maximum(np.multiply(shares, width).astype(int), 1)[:, None]
        is_real = is_real[:, ::-1].copy() if pads_left else is_real
        ids = self.made_up(is_real)
        arguments = self.arguments(ids, is_real)
        return ids, arguments, Rows.read(arguments)[0]

    def _first(self, width: int, pads_left: bool) -> Verdict:
        ids, arguments, rows = self._batch(width, (1, 0.55, 0.1), pads_left)
        self.tracer.numbers = []
        expected, numbers = self.forward(**arguments), self.tracer.numbers
        rules: list[Positions | None] = [None]
        rules += ["columns"] if pads_left and not self.conditions.takes_positions else []
        holding = [rule for rule in rules if self._holds(rule, arguments, rows, expected)]
        if not holding:
            raise _depends_on_padding(width, pads_left)

        other_ids = torch.where(rows.mask, ids, made_up_ids(self.twin.config, ids.shape, 1).to(ids))
        other, self.tracer.numbers = self.arguments(other_ids, rows.is_real), []
        moved = _at(self.forward(**other), rows.mask)
        reads_pad_ids = not are_close(moved, _at(expected, rows.mask), self.tracer.isolation)
        # The ids of padding may decide positions, but nothing else.
        pairs = zip(numbers, self.tracer.numbers, strict=False)
        renumbers = any(a.shape == ids.shape and (a != b)[rows.mask].any() for a, b in pairs)
        if reads_pad_ids and not renumbers:
            raise _depends_on_padding(width, pads_left)
        return self.verdict(
            expected, positions=holding[-1], reads_pad_ids=reads_pad_ids, width=width
        )

    def _holds(
        self, rule: Positions | None, arguments: Arguments, rows: Rows, expected: Any
    ) -> bool:
        layout = Groups.of_rows(rows, Cost(0, 0), passes_columns=rule is not None)
        try:
            return self.agree(layout.run(self.twin, self.forward, arguments), expected, rows)
        except (TypeError, ValueError):
            if rule is None:
                raise
            return False  # The model takes no positions.


def _depends_on_padding(width: int, pads_left: bool) -> CannotLayOut:
    if pads_left:
        return CannotLayOut("its outputs depend on the padding to their left; pad on the right")
    return CannotLayOut(f"its outputs depend on the padding, or on a batch's width of {width}")
