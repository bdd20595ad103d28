"""The ways to call a head on one flat row of chosen tokens, and to restore what it returns."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from torch import Tensor

from padwise._schema.names import IGNORED_LABEL, LABELS
from padwise._util import Integers
from padwise._util.trees import map_tensors
from padwise.hf._skipping._blocks import Documents
from padwise.hf._skipping._layout import HIDDEN, Arguments, CannotLayOut
from padwise.hf._skipping._patch import passed_through, uncompiled
from padwise.hf._skipping._rows import Rows, upload
from padwise.hf._skipping._tensors import Spread, with_entries, zeros

LOG_PROBS = "log_probs"

_TARGET_COUNT = "num_items_in_batch"


@dataclass(frozen=True)
class HeadCall:
    """One call of a head on a flat row."""

    arguments: Arguments
    rows: Rows
    #: The place in the batch of each token of that row.
    sources: Tensor

    @passed_through
    def intercept(self, backbone: Callable[[], Any]) -> Any:
        return self.flatten(backbone())

    @uncompiled
    def flatten(self, output: Any) -> Any:
        return with_tokens(output, self.sources)

    @uncompiled
    def finish(self, output: Any, only_loss: bool) -> Any:
        """Returns the head's output with the loss of all targets, in the shape of the batch.

        With `only_loss`, the other outputs stay flat, since nothing reads them.
        """
        if (left_out := self._loss_left_out(output)) is not None:
            count, device = self.arguments[_TARGET_COUNT], output.loss.device
            count = count.to(device) if isinstance(count, Tensor) else count
            output = with_entries(output, {"loss": output.loss + left_out.to(device) / count})
        return output if only_loss else map_tensors(self._put_back, output)

    def _loss_left_out(self, output: Any) -> Tensor | None:
        """Returns the summed loss of the targets that the head was not given, if there are any."""
        return None

    def _put_back(self, tensor: Tensor) -> Tensor:
        size = len(self.sources)
        if tensor.shape[:2] not in ((1, size), (1, size - 1)):
            return tensor
        batch = self._in_batch(tensor[0])
        # A head may leave out the last token, which predicts nothing.
        return batch if tensor.shape[1] == size else batch[:, :-1].contiguous()

    def _in_batch(self, values: Tensor) -> Tensor:
        return _among_zeros(values, self.sources[: len(values)], self.rows)


class RealTokens(HeadCall):
    """The head gets each real token or, with `only_targets`, each that its loss needs."""

    @classmethod
    @uncompiled
    def of(cls, arguments: Arguments, rows: Rows, shifts: bool, only_targets: bool) -> Self:
        if LABELS not in rows.values:
            return cls(arguments, rows, *upload([rows.places], rows.device))
        labels = _labels_of_real_tokens(rows, shifts)
        kept = _needed_for(labels, shifts) if only_targets else slice(None)
        sources, own = upload([rows.places[kept], labels[kept][None]], rows.device)
        return cls(arguments | {LABELS: own}, rows, sources)


class _Repeats(NamedTuple):
    """The targets of shared tokens other than the first of each, which the stock loss gets."""

    tokens: Tensor
    #: For each such target, the index of its token in `tokens`, and its label.
    indices: Tensor
    labels: Tensor


@dataclass(frozen=True)
class DistinctTokens(HeadCall):
    """A causal head gets each distinct token or, with `only_targets`, each that has a target."""

    spread: Spread
    repeats: _Repeats | None = None

    @classmethod
    @uncompiled
    def of(cls, arguments: Arguments, rows: Rows, shared: Documents, only_targets: bool) -> Self:
        places, spread = rows.places[shared.is_own], Spread.indices(rows, shared.nodes)
        if LABELS not in rows.values:
            sources, *indices = upload([places, *spread], rows.device)
            return cls(arguments, rows, sources, Spread(rows, *indices))

        labels = _labels_of_real_tokens(rows, shifts=True)
        targets = np.flatnonzero(labels != IGNORED_LABEL)
        predicting, labels = shared.nodes[targets - 1], labels[targets]
        if only_targets and len(targets):
            kept, predicting = np.unique(predicting, return_inverse=True)
            places = places[kept]
        tokens, first = np.unique(predicting, return_index=True)
        firsts = np.full((1, len(places)), IGNORED_LABEL)
        firsts[0, tokens] = labels[first]
        repeating = np.unique(np.delete(predicting, first), return_inverse=True)

        arrays = [places, firsts, *spread, *repeating, np.delete(labels, first)]
        sources, own, by_place, padded, *repeats = upload(arrays, rows.device)
        changes = {LABELS: own, "shift_labels": own} | _count(arguments, len(targets))
        left_out = _Repeats(*repeats) if len(first) < len(targets) else None
        return cls(arguments | changes, rows, sources, Spread(rows, by_place, padded), left_out)

    def _loss_left_out(self, output: Any) -> Tensor | None:
        if self.repeats is None:
            return None
        tokens, indices, labels = (part.to(output.logits.device) for part in self.repeats)
        scores: Tensor = output.logits[0].index_select(0, tokens).float().log_softmax(-1)
        return -scores[indices, labels].sum()

    def _in_batch(self, values: Tensor) -> Tensor:
        return self.spread(values)


@dataclass(frozen=True)
class DistinctTargets(HeadCall):
    """A head that returns scores for its targets, and zeros elsewhere, scores each target once.

    TRL's fused head is one. Two targets are the same if one shared token predicts one label.
    """

    #: For each target, the place that predicts it, and the token of the row that has its scores.
    places: Tensor
    scorers: Tensor
    #: The scorers of the targets that repeat another.
    repeats: Tensor

    @classmethod
    @uncompiled
    def of(cls, arguments: Arguments, rows: Rows, shared: Documents | None) -> Self:
        labels = _labels_of_real_tokens(rows, shifts=True)
        originals = targets = np.flatnonzero(labels != IGNORED_LABEL)
        if shared is not None:
            pairs = (shared.nodes[targets - 1].astype(np.int64) << 32) + labels[targets]
            _, first, inverse = np.unique(pairs, return_index=True, return_inverse=True)
            originals = targets[first][inverse]
        is_repeat = originals != targets
        labels[targets[is_repeat]] = IGNORED_LABEL
        kept = _needed_for(labels, shifts=True)
        scorers = np.searchsorted(kept, originals - 1)

        arrays = [rows.places[kept], rows.places[targets - 1], scorers, scorers[is_repeat]]
        own, *indices = upload([labels[kept][None], *arrays], rows.device)
        count = _count(arguments, len(targets)) if is_repeat.any() else {}
        return cls(arguments | {LABELS: own} | count, rows, *indices)

    def _loss_left_out(self, output: Any) -> Tensor | None:
        if not len(self.repeats):
            return None
        scores: Tensor = output[LOG_PROBS][0]
        return -scores.index_select(0, self.repeats.to(scores.device)).sum()

    def _in_batch(self, values: Tensor) -> Tensor:
        scores = values.index_select(0, self.scorers.to(values.device))
        return _among_zeros(scores, self.places, self.rows)


def _labels_of_real_tokens(rows: Rows, shifts: bool) -> Integers:
    labels, scored = rows.values[LABELS].reshape(rows.shape), rows.is_real.copy()
    if shifts:
        scored &= np.pad(rows.is_real[:, :-1], ((0, 0), (1, 0)))
    if ((labels != IGNORED_LABEL) & ~scored)[:, int(shifts) :].any():
        raise CannotLayOut(
            "its labels score padding, or a token that is predicted from padding; "
            f"set those to {IGNORED_LABEL}"
        )
    return np.where(scored, labels, IGNORED_LABEL).ravel()[rows.places]


def _needed_for(labels: Integers, shifts: bool) -> Integers:
    """Returns the tokens that a loss needs: the targets and, if it shifts, the token before each.

    The first two are always among them, so that a batch without targets still makes a row.
    """
    is_needed = labels != IGNORED_LABEL
    if shifts:
        is_needed[:-1] |= is_needed[1:]
    is_needed[:2] = True
    return np.flatnonzero(is_needed)


def _count(arguments: Arguments, targets: int) -> Arguments:
    """Returns the argument that makes a loss divide by all targets, and not by those it gets."""
    given = arguments.get(_TARGET_COUNT)
    return {_TARGET_COUNT: targets if given is None else given}


def _among_zeros(values: Tensor, places: Tensor, rows: Rows) -> Tensor:
    batch = zeros((rows.is_real.size, *values.shape[1:]), values)
    batch.index_copy_(0, places.to(values.device), values)
    return batch.view(*rows.shape, *values.shape[1:])


def with_tokens(output: Any, places: Tensor) -> Any:
    """Returns a backbone's output with the states at `places` in one row."""
    hidden = output[HIDDEN].flatten(0, 1)
    return with_entries(output, {HIDDEN: hidden.index_select(0, places.to(hidden.device))[None]})
