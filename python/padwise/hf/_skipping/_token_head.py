"""Gives a head that works token by token only the tokens that were computed, in one row.

With a large vocabulary, the head and the loss of a language model cost more than its layers.
"""

import functools
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.loss.loss_utils import LOSS_MAPPING, ForCausalLMLoss

from padwise._models.observer import Observer, made_up_ids, pad_id
from padwise._schema.names import ATTENTION_MASK, IGNORED_LABEL, INPUT_IDS, LABELS
from padwise._util.trees import tensors_in
from padwise.hf._skipping._blocks import Documents
from padwise.hf._skipping._flat import Flat
from padwise.hf._skipping._head_calls import (
    LOG_PROBS,
    DistinctTargets,
    DistinctTokens,
    HeadCall,
    RealTokens,
    with_tokens,
)
from padwise.hf._skipping._layout import HIDDEN, Arguments
from padwise.hf._skipping._patch import passed_through
from padwise.hf._skipping._replay import Recording, with_noise
from padwise.hf._skipping._rows import Rows, upload
from padwise.hf._skipping._scope import scope
from padwise.hf._skipping._tensors import are_close, with_entries, without_padding, zeros

_STOCK_PROPERTY = vars(PreTrainedModel)["loss_function"]
#: This is the mask of the made-up rows. Those that are not padded on the left begin alike.
_MASK = ("1111111", "1111100", "0011100", "1111000")
_SHARED_TOKENS = 3
#: Without gradients, logits are made in pieces of this share of the batch, and of no fewer values.
_PIECES, _SMALLEST_PIECE = 32, 2**16


@dataclass(frozen=True)
class TokenHead:
    #: Whether each token is scored on the label of the next.
    shifts: bool = False
    #: Whether a token that several rows share may go through the head once.
    shares: bool = False
    #: The size of a token's logits, if those are its only output and are larger than its state.
    large_logits: int = 0
    #: Whether its loss is the same if it gets only the tokens that predict a target.
    loss_needs_only_targets: bool = False
    #: Whether it returns scores for the targets in place of logits, and so needs no other token.
    scores_targets: bool = False

    @classmethod
    def of(cls, twin: Any, forward: Callable[..., Any], like: Arguments) -> Self | None:
        """Tries a call like `like` on made-up rows. Returns None if the results would differ.

        The padded places hold NaNs, so a head that reads them cannot pass in any precision.
        """
        sample, recording, observer = _sample(twin, like), Recording(), Observer(twin)
        rows = Rows.read(sample)[0]

        def padded(**changes: Any) -> Any:
            return recording.replay(functools.partial(forward, **sample | changes), _with_nans)

        def holds(head: Self, documents: Documents | None = None, only_loss: bool = False) -> bool:
            call = head._call(sample, rows, documents, only_loss)
            flat = functools.partial(forward, **call.arguments)
            output = recording.replay(flat, lambda output, _: call.flatten(output))
            got = call.finish(output, only_loss)
            if only_loss:
                return are_close(got["loss"], expected["loss"], observer.rounding)
            return are_close(without_padding(got, rows.mask), expected, observer.rounding)

        with observer.watching(), scope(padded=[], skipped=set(), rows=None, packing={}):
            with scope(is_off=True, intercept=recording.record):
                forward(**sample)
            observer.draws = False
            expected = without_padding(padded(), rows.mask)
            if not _is_per_token(expected, rows, has_labels=LABELS in sample):
                return None
            head = cls(shifts=LABELS in sample and _ignores_first_labels(padded, sample[LABELS]))
            if not holds(head):
                return None
            outputs = expected if isinstance(expected, Mapping) else {}
            shared = Flat.of(rows, "columns", 0, True, []).documents
            if LOG_PROBS in outputs and head.shifts:
                if not holds(scoring := replace(head, scores_targets=True)):
                    return head
                return replace(scoring, shares=not observer.draws and holds(scoring, shared))
            if "logits" not in outputs:
                return head
            size = outputs["logits"].shape[-1]
            may_share = not observer.draws and (LABELS not in sample or _takes_shifted(twin, head))
            return replace(
                head,
                shares=may_share and holds(head, shared),
                large_logits=size if size > twin.config.get_text_config().hidden_size else 0,
                loss_needs_only_targets="loss" in outputs and holds(head, only_loss=True),
            )

    @passed_through
    def run(
        self,
        forward: Callable[..., Any],
        arguments: Arguments,
        rows: Rows,
        shared: Documents | None,
        only_loss: bool,
    ) -> Any:
        """`shared` says which tokens are alike, if the backbone computes any of them once."""
        if self.needs_pieces(arguments):
            return _in_pieces(functools.partial(forward, **arguments), rows, self.large_logits)
        call = self._call(arguments, rows, shared if self.shares else None, only_loss)
        with scope(intercept=call.intercept):
            output = forward(**call.arguments)
        return call.finish(output, only_loss)

    def _call(
        self, arguments: Arguments, rows: Rows, shared: Documents | None, only_loss: bool
    ) -> HeadCall:
        if self.scores_targets:
            return DistinctTargets.of(arguments, rows, shared)
        if shared is not None:
            return DistinctTokens.of(arguments, rows, shared, only_loss)
        return RealTokens.of(arguments, rows, self.shifts, only_loss)

    def needs_pieces(self, arguments: Arguments) -> bool:
        """Returns whether the logits are all that the unpatched call would hold in memory."""
        has_loss = arguments.get(LABELS) is not None or torch.is_grad_enabled()
        return bool(self.large_logits) and not has_loss


@passed_through
def _in_pieces(head: Callable[[], Any], rows: Rows, vocabulary: int) -> Any:
    """Fills the batch's logits a piece at a time, so that they are never held twice."""
    states: list[Any] = []

    @passed_through
    def once(piece: Tensor, backbone: Callable[[], Any]) -> Any:
        if not states:
            states.append(backbone())
        return with_tokens(states[0], piece)

    [places], logits = upload([rows.places], rows.device), None
    for piece in places.split(max(rows.is_real.size // _PIECES, _SMALLEST_PIECE // vocabulary, 1)):
        with scope(intercept=functools.partial(once, piece)):
            output = head()
        logits = zeros((rows.is_real.size, vocabulary), output.logits) if logits is None else logits
        logits.index_copy_(0, piece.to(logits.device), output.logits[0])
        output["logits"] = logits.view(*rows.shape, vocabulary)
    return output


def _sample(twin: Any, like: Arguments) -> Arguments:
    """Returns a call with the flags and numbers of `like`, and with made-up rows."""
    device = like[ATTENTION_MASK].device if like.get(ATTENTION_MASK) is not None else twin.device
    mask = torch.tensor([[place == "1" for place in row] for row in _MASK])
    ids = made_up_ids(twin.config, mask.shape)
    ids[[1, 3], :_SHARED_TOKENS] = ids[0, :_SHARED_TOKENS]
    made = {INPUT_IDS: ids.masked_fill(~mask, pad_id(twin.config)), ATTENTION_MASK: mask.long()}
    if like.get(LABELS) is not None:
        # Any head has the classes 0 and 1.
        labels = (torch.arange(mask.numel()).view(mask.shape) // 2) % 2
        made[LABELS] = labels.masked_fill(~(mask & mask.roll(1, 1)), IGNORED_LABEL)
        made[LABELS][:, 0] = made[LABELS][0, _SHARED_TOKENS + 1 : -1] = IGNORED_LABEL
    given = {name: value for name, value in like.items() if value is not None}
    flags = {name: value for name, value in given.items() if not getattr(value, "ndim", 0)}
    return flags | {name: tensor.to(device) for name, tensor in made.items()}


def _with_nans(output: Any, rows: Rows) -> Any:
    """A mixture's auxiliary loss multiplies by the mask, so its router's logits only get noise."""
    hidden = output[HIDDEN]
    poisoned = hidden.masked_fill(~rows.mask[..., None].to(hidden.device), torch.nan)
    return with_entries(with_noise(output, rows), {HIDDEN: poisoned})


def _ignores_first_labels(head: Callable[..., Any], like: Tensor) -> bool:
    """Returns whether the loss leaves out the first label of a row, as one that shifts does.

    With no other label, a first one that counts changes the loss in any precision.
    """
    losses = []
    for first in (0, 1):  # A model that is sure of one has a loss of zero, but not for both.
        labels = torch.full_like(like, IGNORED_LABEL)
        labels[0, 0] = first
        losses.append(head(labels=labels).loss)
    unlabelled = head(labels=torch.full_like(like, IGNORED_LABEL)).loss
    return are_close(losses, [unlabelled] * 2, tolerance=0)


def _takes_shifted(module: Any, head: TokenHead) -> bool:
    """Returns whether the stock `forward` hands its logits to the stock loss of a causal model."""
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    names = () if code is None else code.co_names + code.co_varnames
    calls_loss = "loss_function" in names and "kwargs" in names
    return head.shifts and calls_loss and loss_of(module) is ForCausalLMLoss


def loss_of(module: Any) -> object:
    """Returns the model's `loss_function`, without the notice that reading it may log."""
    if "_loss_function" in vars(module) or "loss_function" in vars(module):
        return module.loss_function
    if (own := inspect.getattr_static(type(module), "loss_function")) is not _STOCK_PROPERTY:
        return own
    return LOSS_MAPPING.get(getattr(module, "loss_type", None), LOSS_MAPPING["ForCausalLM"])


def _is_per_token(output: Any, rows: Rows, has_labels: bool) -> bool:
    """Returns whether `output` has values for each token, none for a whole row, and no NaN.

    A head that picks a token from each row would index beyond the flat one.
    """
    tensors = tensors_in(output)
    by_row = [tensor for tensor in tensors if tensor.dim() and len(tensor) == len(rows.mask)]
    widths = (rows.width, rows.width - 1)
    is_wide = all(tensor.dim() > 2 - has_labels and tensor.shape[1] in widths for tensor in by_row)
    return bool(by_row) and is_wide and not any(tensor.isnan().any() for tensor in tensors)
