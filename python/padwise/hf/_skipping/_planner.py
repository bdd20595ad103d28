"""Chooses the layout for a call, and has a model checked when a layout is first wanted."""

import contextlib
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np
import torch

from padwise._models.observer import pad_id
from padwise._models.twin import twin_of
from padwise._schema.names import INPUT_IDS
from padwise.hf._skipping._flat import Flat
from padwise.hf._skipping._groups import Groups
from padwise.hf._skipping._layout import (
    POOLS_PADDING,
    WORTHWHILE,
    Arguments,
    CannotLayOut,
    Cost,
    Positions,
    hidden_size_of,
)
from padwise.hf._skipping._outcome import FLAT, SHARING
from padwise.hf._skipping._probe import Conditions, FlatProbe, GroupProbe, Verdict, refused
from padwise.hf._skipping._rows import Rows
from padwise.hf._skipping._survey import Survey


class CallPlan(NamedTuple):
    layout: Flat | Groups
    verdict: Verdict
    #: The key under which the planner keeps that verdict.
    key: Hashable
    #: Whether the ids are embedded in the shape of the batch, as NEFTune's noise needs.
    embeds_first: bool = False


class Planner:
    """Keeps the verdicts on one backbone. `forward_of` returns a twin's unpatched `forward`."""

    def __init__(
        self, forward_of: Callable[[Any], Callable[..., Any]], warn: Callable[[str], None]
    ) -> None:
        self._forward_of, self._warn = forward_of, warn
        self._verdicts: dict[Hashable, Verdict] = {}
        #: What the model did not allow for the latest call, and why.
        self.refusals: dict[str, str] = {}

    def may_gain(self, survey: Survey, rows: Rows, shares: bool) -> bool:
        """Returns whether the best case would pay, so that a batch with no gain needs no check."""
        if not len(rows.places):
            return False
        # Only rows that begin with the same id can have anything in common.
        firsts = rows.values[INPUT_IDS][rows.places[rows.starts]] if shares else ()
        shares = len(np.unique(firsts)) < len(firsts)
        if not (shares or rows.is_padded):
            return False
        cost = _cost(survey, rows)
        return _pays(Flat.of(rows, "counted", 0, shares, []).cost(cost), cost, rows)

    def plan(
        self,
        survey: Survey,
        arguments: Arguments,
        rows: Rows,
        share_prefixes: bool | None,
        embeds_first: bool,
    ) -> CallPlan | None:
        """Returns None if no layout that the model allows would pay."""
        conditions = Conditions.of(survey, arguments)
        conditions = conditions._replace(takes_embeds=conditions.takes_embeds or embeds_first)
        plan = self._flat(survey, conditions, rows, share_prefixes)
        if isinstance(plan, str):
            self.refusals[FLAT] = plan
            if not (rows.is_packed or self.may_gain(survey, rows, shares=False)):
                if share_prefixes:
                    raise CannotLayOut(f"it cannot share prefixes, since {plan}")
                return None
            plan = self._groups(survey, conditions, rows, plan)
        cost = _cost(survey, rows)
        if not (rows.is_packed or _pays(plan.layout.cost(cost), cost, rows)):
            return None
        if plan.verdict.pools and not rows.is_real[:, 0].all():
            raise CannotLayOut(POOLS_PADDING)
        return plan._replace(embeds_first=embeds_first)

    def refuse(self, plan: CallPlan, why: str) -> None:
        """Withdraws a verdict, because its layout has failed on a real batch."""
        self._verdicts[plan.key] = Verdict(why)

    def _flat(
        self, survey: Survey, conditions: Conditions, rows: Rows, share_prefixes: bool | None
    ) -> CallPlan | str:
        """Returns the plan for the flat layout, or why there is none."""
        if conditions not in self._verdicts:
            self._check(conditions, survey, conditions, lambda *given: FlatProbe(*given).run())
        verdict = self._verdicts[conditions]
        if verdict.refusal:
            return verdict.refusal
        if verdict.pools and survey.is_sharded() and _gathers_its_weights(survey.root.pooler):
            return "its pooler is sharded by itself, and would be called twice"
        shares = not verdict.draws if share_prefixes is None else share_prefixes
        if verdict.draws and verdict.is_causal and share_prefixes is None:
            self.refusals[SHARING] = (
                "the model draws random numbers, as dropout does; share_prefixes=True lets rows "
                "share those draws"
            )
        shares &= verdict.is_causal and not conditions.takes_embeds
        rule: Positions = verdict.positions or "columns"
        layout = Flat.of(rows, rule, pad_id(survey.root.config), shares, survey.configs)
        return CallPlan(layout, verdict, conditions)

    def _groups(
        self, survey: Survey, conditions: Conditions, rows: Rows, not_flat: str
    ) -> CallPlan:
        cost, pads_left = _cost(survey, rows), rows.pads_left and not rows.is_packed
        needs_one_call = survey.is_sharded() or survey.reduces_in_each_call()
        if needs_one_call and not rows.is_packed:
            cause = "sharding" if survey.is_sharded() else "reentrant checkpointing"
            raise CannotLayOut(f"{cause} allows it only one call, and {not_flat}")
        key = conditions, pads_left
        width = int(rows.lengths.max()) if rows.is_packed else rows.width
        known = self._verdicts.get(key)
        if known is None or (not known.refusal and width >= 2 * known.width):
            self._check(
                key,
                survey,
                conditions,
                lambda *given: GroupProbe(*given).run(width, pads_left, known),
            )
        verdict = self._verdicts[key]
        if rows.is_packed and not (verdict.refusal and needs_one_call):
            # If calls cost nothing, each length gets its own. That needs no padding, so any model
            # takes it. If they cost more than any batch does, there is only one.
            fixed = 0 if verdict.refusal else 1e18 if needs_one_call else cost.fixed
            return CallPlan(Groups.of_documents(rows, cost._replace(fixed=fixed)), verdict, key)
        if verdict.refusal:
            raise CannotLayOut(verdict.refusal)
        if verdict.reads_pad_ids and rows.padding_kind(pad_id(survey.root.config)).has_other_ids:
            raise CannotLayOut("it counts left padding as tokens, unless that has its pad_token_id")
        return CallPlan(Groups.of_rows(rows, cost, verdict.positions is not None), verdict, key)

    def _check(
        self, key: Hashable, survey: Survey, conditions: Conditions, probe: Callable[..., Verdict]
    ) -> None:
        # Full precision shows more, but FlashAttention needs the half that autocast gives it.
        device = next(survey.root.parameters()).device.type
        keeps_autocast = "flash" in conditions.attention or device == "meta"
        try:
            with (
                contextlib.nullcontext()
                if keeps_autocast
                else torch.autocast(device, enabled=False)
            ):
                twin = twin_of(survey.root)
                verdict = torch.no_grad()(probe)(twin, self._forward_of(twin), conditions)
        except Exception as error:
            verdict = refused(error)
        self._verdicts[key] = verdict
        if verdict.is_our_fault and verdict.refusal:
            self._warn(verdict.refusal)


def _cost(survey: Survey, rows: Rows) -> Cost:
    return Cost.on(rows.device, hidden_size_of(survey.root.config))


def _pays(own: float, cost: Cost, rows: Rows) -> bool:
    return own <= WORTHWHILE * cost.of(*rows.shape)


def _gathers_its_weights(module: torch.nn.Module) -> bool:
    """Returns whether calling this part of a sharded model may communicate."""
    parts = module.modules()
    return any(part._forward_pre_hooks or "_fsdp_wrapped_module" in part._modules for part in parts)
