"""Finds out whether anything but the loss will be read of what a model returns.

A model is not told that, so the answer comes from the call stack. The stock `compute_loss` of a
`Trainer` takes the loss and drops the rest, unless it is asked for the outputs.
"""

import sys
from types import FrameType
from typing import Any

from torch.nn.modules.module import _global_forward_hooks

from padwise._models.twin import home_of
from padwise._schema.names import INPUT_IDS, LABELS
from padwise.hf._skipping._layout import Arguments

#: The code of these packages passes a model's output on, and reads no value of it.
_PASSING = ("padwise.", "torch.", "accelerate.", "peft.", "deepspeed.", "transformers.utils.")


def is_only_loss_read(module: Any, arguments: Arguments) -> bool:
    # PEFT passes embeddings for prompt learning, and one of those methods has a loss of its own.
    if arguments.get(INPUT_IDS) is None:
        return False
    frame: FrameType | None = sys._getframe()
    while frame is not None and _module_of(frame).startswith(_PASSING):
        frame = frame.f_back
    if frame is None or _module_of(frame) != "transformers.trainer":
        return False
    variables = frame.f_locals
    if frame.f_code.co_name != "compute_loss" or variables.get("return_outputs", True):
        return False
    # For a loss function or label smoothing, the trainer takes the labels out of the batch.
    if variables.get(LABELS, True) is not None or variables["self"].compute_loss_func is not None:
        return False
    callers = module, variables["self"].model, variables["model"]
    hooks = [_global_forward_hooks, *(caller._forward_hooks for caller in callers)]
    return all(home_of(hook).startswith(_PASSING) for held in hooks for hook in held.values())


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))
