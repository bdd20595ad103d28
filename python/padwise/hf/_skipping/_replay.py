"""Runs a head again on what its backbones gave before, to see what it makes of their padding."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from padwise._models.observer import Observer
from padwise._models.twin import twin_of
from padwise._util.trees import tensors_in
from padwise.hf._skipping._layout import Arguments
from padwise.hf._skipping._patch import passed_through, uncompiled
from padwise.hf._skipping._rows import Rows
from padwise.hf._skipping._scope import current_scope, scope
from padwise.hf._skipping._snapshot import Snapshot
from padwise.hf._skipping._tensors import are_close, copied, map_per_token, without_padding

#: Changes an output that belongs to these rows.
Edit = Callable[[Any, Rows], Any]

_READS_PADDING = (
    "its head reads the outputs at padded places, as question answering and pooling without the "
    "mask do"
)


class Recording:
    """The outputs of the patched modules that a head called, in order."""

    def __init__(self) -> None:
        self._outputs: list[tuple[Any, list[Rows]]] = []

    @passed_through
    def record(self, call: Callable[[], Any]) -> Any:
        padded = current_scope().padded
        before = len(padded)
        output = call()
        self._outputs.append((copied(output), padded[before:]))
        return output

    def replay(self, head: Callable[[], Any], edit: Edit) -> Any:
        outputs = iter(self._outputs)

        def recorded(_: Callable[[], Any]) -> Any:
            output, batches = next(outputs)
            return functools.reduce(edit, batches, copied(output))

        with scope(intercept=recorded):
            return head()


class Replay:
    """One call of a head. It is made before that call, and `recording` is filled during it."""

    @uncompiled
    def __init__(
        self,
        module: nn.Module,
        forward: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: Arguments,
        is_likely: bool,
    ) -> None:
        self.recording = Recording()
        self._module, self._forward = module, forward
        self._arguments = list(args), dict(kwargs)
        self._before = Snapshot(self._arguments, module if is_likely else None)

    @passed_through
    def _call(self, module: nn.Module) -> Any:
        args, kwargs = self._arguments
        return self._forward(module, *args, **kwargs)

    @passed_through
    def again(self) -> Any:
        self._before.restore()
        return self._call(self._module)

    @uncompiled
    def objection(self, batches: list[Rows], has_own_outputs: bool, is_sharded: bool) -> str | None:
        """Returns why the padding of `batches` must be computed, if it must."""
        after = Snapshot(self._arguments, self._module)
        try:
            results = []
            for edit in (_with_zeros, with_noise):
                after.restore()
                results.append(self._results(edit, batches, has_own_outputs, is_sharded))
        except Exception as error:
            return f"its head could not be checked ({error!r})"
        finally:
            after.restore()
        return None if are_close(results[0], results[1], 1e-6) else _READS_PADDING

    def _results(
        self, edit: Edit, batches: list[Rows], has_own_outputs: bool, is_sharded: bool
    ) -> list[Tensor]:
        """Returns what a twin makes of the edited outputs, without the padded places of that."""

        def undisturbed_call() -> Any:
            self._before.restore(with_copies=True)
            twin = twin_of(self._module, keeps_hooks=not is_sharded)
            with Observer(twin).watching():
                return self._call(twin)

        output = self.recording.replay(undisturbed_call, edit)
        if output is not None and not tensors_in(output):
            raise TypeError(f"found no tensor in its output, a {type(output).__name__}")
        # A `forward` may also leave its results in a dict that it was given.
        results = tensors_in(functools.reduce(_digested, batches, [output, self._arguments]))
        for rows in batches if has_own_outputs else ():
            # A stock head gives one score a token only to answer questions, by a softmax over all.
            results = [
                own.masked_fill(~rows.mask.to(own.device), 0) if own.shape == rows.shape else own
                for own in results
            ]
        return results


def _digested(output: Any, rows: Rows) -> Any:
    """Keeps of each real token's vector only its norm and its ends, since logits are large."""

    def digest(tensor: Tensor, is_real: Tensor) -> Tensor:
        if not tensor.is_floating_point():
            return tensor.masked_fill(~is_real, 0)
        norm = torch.linalg.vector_norm(tensor, dim=-1, keepdim=True)
        return torch.cat([norm, tensor[..., :4], tensor[..., -4:]], -1).masked_fill(~is_real, 0)

    return map_per_token(digest, output, rows.mask)


def _with_zeros(output: Any, rows: Rows) -> Any:
    return without_padding(output, rows.mask)


def with_noise(output: Any, rows: Rows) -> Any:
    """The noise is large, so that it also shows in a maximum."""

    def fill(tensor: Tensor, is_real: Tensor) -> Tensor:
        noise = 30 * torch.arange(1, tensor.shape[-1] + 1, device=tensor.device).sin()
        return torch.where(is_real, tensor, noise.to(tensor.dtype))

    return map_per_token(fill, output, rows.mask)
