"""Runs the steps of a job with and without skipping, and measures them."""

import contextlib
import gc
import sys
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from importlib.metadata import version
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from padwise.hf._compare.comparison import Comparison
from padwise.hf._compare.jobs import Job
from padwise.hf._compare.keeping import kept
from padwise.hf._skipping import _in_trainer, _install
from padwise.hf._skipping._backbone import Backbone, listen
from padwise.hf._skipping._outcome import LAYOUTS, SHARING, STOCK, Outcome
from padwise.hf._skipping._patch import Patch, patches_in, unpatched
from padwise.hf._skipping._routing import attention_of

_LIBRARIES = ("padwise", "torch", "transformers", "trl", "peft", "sentence_transformers")
_NO_GAIN = "it would not save a tenth of these batches on this device"


def measure(job: Job, count: int) -> Comparison:
    meter = Meter(job.models)
    with kept([*job.models, *job.involved], meter.devices) as keep, warnings.catch_warnings():
        # The result gives these reasons.
        warnings.filterwarnings("ignore", "padwise lets")
        patches = _patch_anew(job)
        with unpatched(patches):
            steps = job.prepare(count)
        if not steps:
            raise ValueError("compare got no batches")

        # This warms up the kernels of each shape, and makes the one-time checks.
        trial = patches[0].trial
        for step in steps:
            _run(job, step, patches, skips=False, notice=keep)
            _run(job, step, patches, skips=True)
            if trial is not None and trial.end_step():
                _run(job, step, patches, skips=True)

        outcomes: list[Outcome] = []
        listen(patches, outcomes.append)
        seconds, peaks = {False: 0.0, True: 0.0}, {False: 0, True: 0}
        gc.collect()
        for number, step in enumerate(steps):
            # The two take turns at going first, so that neither always finds the caches warm.
            for skips in (False, True) if number % 2 else (True, False):
                meter.start()
                _run(job, step, patches, skips)
                seconds[skips] += meter.seconds()
                peaks[skips] = max(peaks[skips], meter.peak_bytes())
        listen(patches, None)
        layout, reasons = _layout_and_reasons(outcomes, patches)

        _turn_dropout_off(job.models)
        errors = torch.tensor([_gradient_error(job, step, patches, meter) for step in steps])
        return Comparison(
            places=sum(outcome.places for outcome in outcomes),
            real_tokens=sum(len(outcome.rows.places) for outcome in outcomes),
            computed_tokens=sum(outcome.computed for outcome in outcomes),
            stock_seconds=seconds[False],
            seconds=seconds[True],
            stock_peak_bytes=peaks[False] or None,
            peak_bytes=peaks[True] or None,
            gradient_error=float(errors.max()),
            layout=layout,
            reasons=reasons,
            _heading=_heading(job.models[0], meter, len(steps)),
        )


class Meter:
    """Reads the time and the memory of a step, on all accelerators that hold weights."""

    def __init__(self, models: Iterable[nn.Module]) -> None:
        used = (weight.device for model in models for weight in model.parameters())
        self.devices = [own for own in dict.fromkeys(used) if own.type not in ("cpu", "meta")]
        self._started = 0.0

    def start(self) -> None:
        self._wait()
        self._ask("reset_peak_memory_stats")
        self._started = time.perf_counter()

    def seconds(self) -> float:
        self._wait()
        return time.perf_counter() - self._started

    def peak_bytes(self) -> int:
        """Returns 0 where torch does not count memory."""
        return sum(self._ask("max_memory_allocated"))

    def name(self) -> str:
        names = self._ask("get_device_name") or [device.type for device in self.devices]
        return ", ".join(names) or f"the CPU, with {torch.get_num_threads()} threads"

    def _wait(self) -> None:
        for device in self.devices:
            # MPS has a single device, and its function takes none.
            torch.get_device_module(device).synchronize(*[device] * (device.type != "mps"))

    def _ask(self, function: str) -> list[Any]:
        """Calls `function` for each device whose backend has it."""
        backends = {device: torch.get_device_module(device) for device in self.devices}
        return [
            getattr(backend, function)(device)
            for device, backend in backends.items()
            if hasattr(backend, function)
        ]


def _patch_anew(job: Job) -> list[Patch]:
    """Sets aside the patches that the models have, so that their verdicts stay as they are."""
    own = [patch for patch in patches_in(job.models[0]) if isinstance(patch, Backbone)]
    for model in job.models:
        _install.uninstall(model)
    explain_trial = (lambda: None) if job.has_own_loss else None
    by_model = _in_trainer.patch_all(
        job.models, own[0].share_prefixes if own else None, explain_trial
    )
    return [patch for patches in by_model for patch in patches]


def _run(
    job: Job,
    step: Any,
    patches: Sequence[Patch],
    skips: bool,
    notice: Callable[[Tensor], None] = lambda loss: None,
) -> None:
    for model in job.models:
        model.zero_grad()
    with contextlib.nullcontext() if skips else unpatched(patches), torch.enable_grad():
        loss = job.loss(step)
        if not isinstance(loss, Tensor) or not loss.requires_grad:
            raise ValueError(
                "compare needs a loss that has a gradient; give the batches labels and the model "
                "weights that train, or pass loss="
            )
        notice(loss)
        loss.backward()


def _layout_and_reasons(
    outcomes: Sequence[Outcome], patches: Iterable[Patch]
) -> tuple[str, dict[str, str]]:
    places = Counter({STOCK: 0})
    for outcome in outcomes:
        places[outcome.name] += outcome.places
    layout = places.most_common(1)[0][0]
    chosen = [outcome for outcome in outcomes if outcome.name == layout]
    objections = [why for patch in patches for why in patch.objections]
    reasons = {}
    for better in LAYOUTS[: LAYOUTS.index(layout)]:
        refusals = [outcome.refusals[better] for outcome in chosen if better in outcome.refusals]
        reasons[better] = [*refusals, *objections, _NO_GAIN][0]
    if unshared := next(filter(None, (outcome.why_unshared for outcome in chosen)), None):
        reasons[SHARING] = unshared
    return layout, reasons


def _turn_dropout_off(models: Iterable[nn.Module]) -> None:
    """Sets the rates to zero. Evaluation mode would also end checkpointing, and change a loss."""
    for module in (module for model in models for module in model.modules()):
        for attributes in vars(module), getattr(vars(module).get("config"), "__dict__", {}):
            for name, value in attributes.items():
                is_rate = "drop" in name or (name == "p" and "Dropout" in type(module).__name__)
                if isinstance(value, float) and (is_rate or "jitter" in name):
                    attributes[name] = 0.0


def _gradient_error(job: Job, step: Any, patches: Sequence[Patch], meter: Meter) -> float:
    """Returns the norm of the difference of the two gradients, over that of the stock one."""
    weights = [weight for weight in job.models[0].parameters() if weight.requires_grad]

    def gradient_of(weight: Tensor) -> Tensor:
        """Returns the gradient on the host, since an accelerator may have no room for two."""
        return torch.zeros(()) if weight.grad is None else weight.grad.cpu()

    with kept([], meter.devices):
        _run(job, step, patches, skips=False)
    expected = [gradient_of(weight) for weight in weights]
    _run(job, step, patches, skips=True)
    pairs = zip(map(gradient_of, weights), expected, strict=True)
    difference = _norm(got.float() - stock.float() for got, stock in pairs)
    return float(difference / _norm(expected)) if difference != 0 else 0.0


def _norm(tensors: Iterable[Tensor]) -> Any:
    return torch.stack([tensor.float().norm() for tensor in tensors]).double().norm()


def _heading(model: nn.Module, meter: Meter, steps: int) -> tuple[str, ...]:
    versions = [f"{name} {version(name)}" for name in _LIBRARIES if name in sys.modules]
    own = next(part for part in model.modules() if isinstance(part, PreTrainedModel))
    dtype = str(own.dtype).removeprefix("torch.")
    described = f"{type(own).__name__} ({dtype}, {attention_of(own.config)})"
    return ", ".join(versions), f"{steps} steps of {described} on {meter.name()}"
