"""What `speed_up(trainer, skip_padding=True)` does to the models of a trainer."""

import functools
import sys
from typing import Any

from transformers import TrainerCallback

from padwise.hf._skipping import _install
from padwise.hf._skipping._backbone import Backbone
from padwise.hf._skipping._patch import Trial

_WAITING = (
    "computes on padding until a training step shows that the trainer's own loss ignores it. "
    "If you know that it does, use padwise.hf.skip_padding(trainer.model) instead."
)


def install(trainer: Any, share_prefixes: bool | None) -> None:
    if trainer.args.n_gpu > 1:
        raise TypeError(_install.DATA_PARALLEL)
    others = [model for model in [getattr(trainer, "ref_model", None)] if model is not None]
    patcher = _Patcher(
        others, _has_own_loss(trainer), trainer.is_world_process_zero(), share_prefixes
    )
    patcher.patch(trainer.model)
    if trainer.model_init is not None:
        trainer.remove_callback(_Patcher)
        trainer.add_callback(patcher)


def _has_own_loss(trainer: Any) -> bool:
    """Returns whether code that no check of the model covers reads the model's outputs."""
    if trainer.compute_loss_func is not None or trainer.label_smoother is not None:
        return True
    names = ("compute_loss", "_compute_loss", "training_step", "prediction_step")
    methods = [getattr(trainer, name) for name in names if hasattr(trainer, name)]
    homes = (getattr(method, "__module__", None) or "" for method in methods)
    return not all(home.startswith(("transformers.", "trl.")) for home in homes)


class _Patcher(TrainerCallback):  # type: ignore[misc]
    """As a callback, it patches each model that `model_init` makes."""

    _share_prefixes: bool | None = None

    def __init__(
        self, others: list[Any], has_own_loss: bool, speaks: bool, share_prefixes: bool | None
    ) -> None:
        self._others, self._has_own_loss = others, has_own_loss
        self._speaks, self._share_prefixes = speaks, share_prefixes
        self._said: set[str] = set()

    def on_train_begin(self, *_: Any, model: Any, **__: Any) -> None:
        self.patch(model)

    def patch(self, model: Any) -> None:
        patches = _install.install(model, self._share_prefixes)
        for patch in patches:
            if isinstance(patch, Backbone):
                patch.announce = functools.partial(self._say_once, "layout")
        patches += [
            patch
            for other in self._others
            for patch in _install.install(other, self._share_prefixes)
        ]
        if self._has_own_loss:
            trial = Trial(patches, functools.partial(self._say_once, "waiting", _WAITING))
            for patch in patches:
                patch.trial = trial

    def _say_once(self, topic: str, what: str) -> None:
        if self._speaks and topic not in self._said:
            print(f"padwise {what}", file=sys.stderr)
        self._said.add(topic)
