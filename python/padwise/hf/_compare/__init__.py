"""`compare`, which measures what skipping gains on the user's model, batches and device."""

from collections.abc import Callable, Iterable
from typing import Any

from padwise._util.arguments import integer
from padwise._util.optional import is_a, require_version
from padwise.hf._compare.comparison import Comparison


def compare(
    model: Any,
    batches: Iterable[Any] | None = None,
    *,
    loss: Callable[[Any, Any], Any] | None = None,
    steps: int = 8,
) -> Comparison:
    """Times forward and backward passes on the first batches, with and without `skip_padding`.

    No optimizer steps. The weights, gradients, modes, random generators, the trainer's state and
    whether the model skips padding are afterwards as they were.

    Args:
        model: A `Trainer`, which brings its own batches and loss, or a model.
        batches: The batches for a model. They are moved to its device.
        loss: Takes the model and a batch, and returns the loss. By default, `model(**batch).loss`.
        steps: How many batches to take. Each is run about three times in each way.

    Example:
        >>> from transformers import GPT2Config, GPT2LMHeadModel
        >>> model = GPT2LMHeadModel(GPT2Config(n_embd=8, n_layer=1, n_head=1))
        >>> batch = padwise.pad_batch({"input_ids": [[5] * 100, [6, 7], [8]]}, objective="causal")
        >>> comparison = padwise.hf.compare(model, [batch])
        >>> comparison.places, comparison.computed_tokens
        (300, 103)
    """
    require_version("transformers", "compare")
    steps = integer("steps", steps, 1)
    from padwise.hf._compare import jobs, measuring  # These import torch.

    job: jobs.Job
    if is_a(model, "transformers.trainer", "Trainer"):
        if batches is not None or loss is not None:
            raise TypeError("a trainer has its own batches and loss; to use others, pass its model")
        job = jobs.TrainerJob(model)
    else:
        job = jobs.ModelJob(model, batches, loss)
    return measuring.measure(job, steps)
