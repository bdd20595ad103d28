"""Gives a head that works token by token only the real tokens, in one row.

With a large vocabulary, the head and the loss of a language model cost more than its layers.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from padwise._schema.names import ATTENTION_MASK, IGNORED_LABEL, LABELS
from padwise._util.trees import map_tensors
from padwise.hf._skipping._layout import CannotLayOut, Rows
from padwise.hf._skipping._patch import Arguments, passed_through, scope, uncompiled
from padwise.hf._skipping._probe import undisturbed
from padwise.hf._skipping._replay import Recording, with_noise
from padwise.hf._skipping._tensors import (
    are_close,
    rounding,
    spread,
    tensors_in,
    with_entries,
    without_padding,
)


@dataclass(frozen=True)
class FlatHead:
    #: Whether each token is scored on the label of the next.
    shifts: bool

    @classmethod
    def of(
        cls, module: Any, forward: Callable[..., Any], arguments: Arguments, rows: Rows
    ) -> Self | None:
        """Tries it on the shortest and the longest row. None if the results would differ."""
        chosen = [int(rows.lengths.argmin()), int(rows.lengths.argmax())]
        sample = map_tensors(lambda it: it[chosen] if it.dim() and len(it) > 1 else it, arguments)
        rows, recording = Rows.of(sample[ATTENTION_MASK]), Recording()
        if (labels := sample.get(LABELS)) is not None:
            # So few that a mistake where the rows meet outweighs any rounding of the loss.
            scored = cls(shifts=True)._scored(rows)
            scored &= scored.cumsum(1) <= torch.tensor([[2], [5]], device=scored.device)
            sample[LABELS] = labels.clamp(min=0).masked_fill(~scored, IGNORED_LABEL)

        def padded(**changes: Any) -> Any:
            return recording.replay(functools.partial(forward, **sample | changes), with_noise)

        with undisturbed(module, evaluate=True), scope(padded=[]):
            with scope(as_before=True, intercept=recording.record):
                forward(**sample)
            expected = padded()
            if not _is_per_token(expected, rows, has_labels=labels is not None):
                return None
            head = cls(shifts=labels is not None and _ignores_first_labels(padded, labels))
            flat_sample = functools.partial(forward, **head.flat_arguments(sample, rows))
            got = _spread_outputs(recording.replay(flat_sample, _flat_hidden_states), rows)
        got, expected = (without_padding(it, rows.mask) for it in (got, expected))
        return head if are_close(got, expected, rounding(module)) else None

    def _scored(self, rows: Rows) -> Tensor:
        """The places whose labels involve only real tokens."""
        scored = rows.is_real.copy()
        if self.shifts:
            scored &= np.pad(rows.is_real[:, :-1], ((0, 0), (1, 0)))
        return torch.from_numpy(scored).to(rows.mask.device)

    @uncompiled
    def flat_arguments(self, arguments: Arguments, rows: Rows) -> Arguments:
        if (labels := arguments.get(LABELS)) is None:
            return arguments
        scored = self._scored(rows).to(labels.device)
        if ((labels != IGNORED_LABEL) & ~scored)[:, int(self.shifts) :].any():
            raise CannotLayOut(
                "its labels score padding, or a token that is predicted from padding; "
                f"set those to {IGNORED_LABEL}"
            )
        labels = labels.masked_fill(~scored, IGNORED_LABEL)
        return arguments | {LABELS: _real_tokens(labels, rows)}

    @passed_through
    def run(self, forward: Callable[..., Any], arguments: Arguments, rows: Rows) -> Any:
        arguments = self.flat_arguments(arguments, rows)
        with scope(intercept=functools.partial(_flattened, rows)):
            return _spread_outputs(forward(**arguments), rows)


def _ignores_first_labels(head: Callable[..., Any], like: Tensor) -> bool:
    """With no other label, a first one that counts changes the loss in any precision."""
    losses = []
    for first in (0, 1):  # A model that is sure of one has a loss of zero, but not for both.
        labels = torch.full_like(like, IGNORED_LABEL)
        labels[:, 0] = first
        losses.append(head(labels=labels).loss)
    unlabelled = head(labels=torch.full_like(like, IGNORED_LABEL)).loss
    return are_close(losses, [unlabelled] * 2, tolerance=0)


def _is_per_token(output: Any, rows: Rows, has_labels: bool) -> bool:
    """A head that picks a token from each row would index beyond the flat one."""
    by_row = [it for it in tensors_in(output) if it.dim() and len(it) == len(rows.mask)]
    widths = (rows.width, rows.width - 1)
    return bool(by_row) and all(
        it.dim() > 2 - has_labels and it.shape[1] in widths for it in by_row
    )


def _real_tokens(batch: Tensor, rows: Rows) -> Tensor:
    return batch.flatten(0, 1).index_select(0, rows.places.to(batch.device)).unsqueeze(0)


@passed_through
def _flattened(rows: Rows, backbone: Callable[[], Any]) -> Any:
    return _flat_hidden_states(backbone(), rows)


@uncompiled
def _flat_hidden_states(output: Any, rows: Rows) -> Any:
    return with_entries(output, {"last_hidden_state": _real_tokens(output.last_hidden_state, rows)})


@uncompiled
def _spread_outputs(output: Any, rows: Rows) -> Any:
    places, shape = rows.places, rows.mask.shape

    def put_back(tensor: Tensor) -> Tensor:
        if tensor.shape[:2] == (1, len(places)):
            return spread(tensor[0], places, shape)
        if tensor.shape[:2] == (1, len(places) - 1):  # The last token predicts nothing.
            return spread(tensor[0], places[:-1], shape)[:, :-1].contiguous()
        return tensor

    return map_tensors(put_back, output)
