"""Implements `skip_padding`. docs/architecture.md says how its parts fit together."""

from typing import TypeVar

from padwise._util.arguments import flag, optional_flag
from padwise._util.optional import require_version

Model = TypeVar("Model")


def skip_padding(
    model: Model, enabled: bool = True, *, share_prefixes: bool | None = None
) -> Model:
    """Changes `model` in place so that it computes each token once, and returns it.

    It computes no padding, and keeps packed documents apart. Outputs keep their shapes, and their
    values at real tokens. Where a result would change, it warns and runs unpatched.

    Args:
        model: A `transformers` model, or a module that holds some.
        enabled: False undoes it.
        share_prefixes: Whether a causal model computes the tokens once that rows begin with alike.
            By default it does so unless a pass draws random numbers, as dropout does.

    Raises:
        TypeError: If `model` holds no `transformers` model that takes `input_ids` and a mask.

    Example:
        >>> from transformers import GPT2Config, GPT2Model
        >>> model = padwise.hf.skip_padding(GPT2Model(GPT2Config(n_embd=8, n_layer=1, n_head=1)))
        >>> model(**padwise.pad_batch({"input_ids": [[5] * 100, [6], [7]]})).last_hidden_state.shape
        torch.Size([3, 100, 8])
    """
    require_version("transformers", "skip_padding")
    from padwise.hf._skipping import _install  # This imports torch.

    if flag("enabled", enabled):
        _install.install(model, optional_flag("share_prefixes", share_prefixes))
    else:
        _install.uninstall(model)
    return model
