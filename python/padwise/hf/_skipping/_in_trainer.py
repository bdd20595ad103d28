"""What `speed_up(trainer, skip_padding=True)` does to the models of a trainer."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn
from transformers import TrainerCallback

from padwise._errors import escaped
from padwise.hf._skipping import _install
from padwise.hf._skipping._backbone import listen
from padwise.hf._skipping._outcome import Outcome
from padwise.hf._skipping._patch import Patch, Trial, patches_in

_WAITING = (
    "padwise computes on padding until a training step shows that the trainer's own loss ignores "
    "it. If you know that it does, use padwise.hf.skip_padding(trainer.model) instead."
)


def install(trainer: Any, share_prefixes: bool | None, loading_refusal: str | None) -> None:
    """Patches all models of `trainer`, or raises and patches none."""
    model, *others = models_of(trainer)
    speaker = _Speaker(trainer.is_world_process_zero(), loading_refusal)
    is_remade = trainer.model_init is not None
    patcher = _Patcher(others, has_own_loss(trainer), is_remade, share_prefixes, speaker)
    patcher.patch(model)
    trainer.remove_callback(_Patcher)
    trainer.add_callback(patcher)


def models_of(trainer: Any) -> list[Any]:
    """Returns the model that is trained, and then each other one that an attribute holds.

    A module that shares a backbone with an earlier one, such as a wrapper or a loss, is left out.
    It raises if the trained model or its reference cannot be patched.
    """
    if trainer.args.n_gpu > 1:
        raise TypeError(_install.DATA_PARALLEL)
    models, taken = [trainer.model], set(_install.checked_backbones(trainer.model))
    if (reference := getattr(trainer, "ref_model", None)) is not None:
        _install.checked_backbones(reference)
    for module in _modules_in(vars(trainer)):
        backbones = _install.backbones_in(module)
        if backbones and taken.isdisjoint(backbones):
            models.append(module)
            taken.update(backbones)
    return models


def _modules_in(attributes: Mapping[str, Any]) -> Iterator[nn.Module]:
    for value in attributes.values():
        members = value.values() if isinstance(value, dict) else value
        members = members if isinstance(value, dict | list | tuple) else [value]
        yield from (member for member in members if isinstance(member, nn.Module))


def has_own_loss(trainer: Any) -> bool:
    """Returns whether code that no check of the model covers reads the model's outputs."""
    if trainer.compute_loss_func is not None or trainer.label_smoother is not None:
        return True
    names = ("compute_loss", "_compute_loss", "training_step", "prediction_step")
    methods = [getattr(trainer, name) for name in names if hasattr(trainer, name)]
    homes = (getattr(method, "__module__", None) or "" for method in methods)
    return not all(home.startswith(("transformers.", "trl.")) for home in homes)


def patch_all(
    models: Sequence[Any], share_prefixes: bool | None, explain_trial: Callable[[], None] | None
) -> list[list[Patch]]:
    """Returns the patches of each model. With `explain_trial`, they are all put on one trial."""
    by_model = [_install.install(model, share_prefixes) for model in models]
    if explain_trial is not None:
        trial = Trial([patch for patches in by_model for patch in patches], explain_trial)
        for patch in trial.patches:
            patch.trial = trial
    return by_model


@dataclass(eq=False)
class _Patcher(TrainerCallback):  # type: ignore[misc]
    """As a callback, it patches a model that `train` has made anew or given another `forward`."""

    _others: list[Any]
    _is_on_trial: bool
    _is_remade: bool
    _share_prefixes: bool | None
    _speaker: "_Speaker"
    _trial: Trial | None = None

    def __getstate__(self) -> dict[str, Any]:
        """The copies of the models are on no trial, so `train` begins another."""
        return vars(self) | {"_trial": None}

    def on_train_begin(self, *_: Any, model: Any, **__: Any) -> None:
        is_new = self._is_remade and not patches_in(model)
        is_copy = self._is_on_trial and self._trial is None and patches_in(model)
        if is_new or is_copy or _install.has_lost_a_patch(model):
            self.patch(model)

    def on_step_end(self, *_: Any, **__: Any) -> None:
        if self._trial is not None:
            self._trial.end_step()

    on_substep_end = on_step_end

    def patch(self, model: Any) -> None:
        def explain() -> None:
            # In a training step, only a frozen model runs without gradients, and the trial ends.
            if not model.training:
                self._speaker.say_once("waiting", _WAITING)

        explain_trial = explain if self._is_on_trial else None
        own, *_ = patch_all([model, *self._others], self._share_prefixes, explain_trial)
        self._trial = own[0].trial
        listen(own, self._speaker.announce)


class _Speaker:
    """Prints what padwise does for a trainer, on the first rank."""

    def __init__(self, speaks: bool, loading_refusal: str | None) -> None:
        self._speaks, self._loading_refusal = speaks, loading_refusal
        self._said: set[str] = set()

    def say_once(self, topic: str, line: str) -> None:
        if self._speaks and topic not in self._said:
            print(escaped(line), file=sys.stderr)
        self._said.add(topic)

    def announce(self, outcome: Outcome) -> None:
        if "layout" in self._said or not outcome.was_allowed:
            return
        sentences = [_described(outcome)]
        if outcome.why_unshared:
            sentences.append(f"It shares no prefixes, since {outcome.why_unshared}.")
        if self._loading_refusal:
            sentences.append(f"It leaves the loading as it is ({self._loading_refusal}).")
        self.say_once("layout", " ".join(sentences))


def _described(outcome: Outcome) -> str:
    rows, layout = outcome.rows, outcome.layout
    first = f"The first batch is {1 - len(rows.places) / outcome.places:.0%} padding"
    if outcome.failure:
        return f"padwise skips nothing of the first batch, since {outcome.failure}."
    if layout is not None and rows.is_packed:
        documents = f"{len(rows.lengths):,} documents"
        return f"padwise lets attention cost only what the first batch's {documents} do."
    if layout is not None:
        saving = f"it takes {outcome.computed:,} places of {outcome.places:,}"
        return f"padwise skips padding by {layout.description}. {first}: {saving}."
    if rows.is_padded or outcome.why_unshared:
        return f"padwise skips padding where that pays. {first}, and is as fast here as it is."
    return (
        "padwise finds nothing to skip in the first batch, which has no padding and no repeated "
        "prompt, so expect no gain. If its rows are blocks of joined texts, padwise.Dataset's "
        "tokenize and pack would prepare them faster, and with boundaries=True attention would "
        "cost only what the documents do."
    )
