"""Runs a twin without gradients or random draws, and notes what it does on the way."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

#: How far results move, relative to their size, if only the order of their sums changes.
_ROUNDING = {torch.bfloat16: 4e-2, torch.float16: 5e-3}
_FULL_PRECISION = 1e-4
#: What is masked out adds exact zeros, so this holds in any precision.
_ISOLATION = 1e-5

_DROPOUTS = {functional.dropout, functional.dropout1d, functional.dropout2d, torch.dropout}


class Observer(TorchFunctionMode):
    """Sees each torch function that this thread calls. Dropout and noise do nothing under it."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self._device = next(model.parameters()).device
        self._is_mixture = any("experts" in part._modules for part in model.modules())
        #: Whether the calls so far would have drawn random numbers.
        self.draws = False
        #: How far rounding may move the results of the calls so far.
        self.rounding = _FULL_PRECISION
        if self._device.type == "cuda" and _allows_tf32():
            self.rounding = _ROUNDING[torch.float16]  # TF32 has as many digits as float16.

    @property
    def isolation(self) -> float:
        """How far a result may move when something changes that it does not depend on."""
        # An expert's sums depend on how many tokens it gets.
        return self.rounding if self._is_mixture else _ISOLATION

    @property
    def may_reroute(self) -> bool:
        """Whether rounding is coarse enough to send a few tokens to other experts."""
        return self._is_mixture and self.rounding > _FULL_PRECISION

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        result = self.call(function, args, dict(kwargs or {}))
        if isinstance(result, Tensor):
            self.rounding = max(self.rounding, _ROUNDING.get(result.dtype, 0))
        return result

    def call(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        if function in _DROPOUTS:
            given = dict(zip(("p", "train"), args[1:], strict=False)) | kwargs
            self.draws |= bool(given.get("p") and (given.get("train") or given.get("training")))
            return args[0]
        if function is functional.scaled_dot_product_attention and kwargs.get("dropout_p"):
            self.draws, kwargs["dropout_p"] = True, 0.0
        elif function is Tensor.uniform_ and len(args) == 3:
            self.draws = True
            return args[0].fill_((args[1] + args[2]) / 2)
        elif function is torch.rand and args == ([],):
            # The layers that LayerDrop leaves out are the same for all rows.
            return torch.ones([])
        return function(*args, **kwargs)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Observes the block, and then puts the random generators back."""
        kind, before = self._device.type, self._generators()
        try:
            with torch.no_grad(), self:
                yield
        finally:
            # Otherwise, earlier releases of torch would train on the weights that were cast here.
            torch.clear_autocast_cache()
            if not all(map(torch.equal, before, self._generators())):
                self.draws = True
                torch.set_rng_state(before[0])
                for state in before[1:]:
                    torch.get_device_module(kind).set_rng_state(state, self._device)

    def _generators(self) -> list[Tensor]:
        if self._device.type in ("cpu", "meta"):
            return [torch.get_rng_state()]
        own = torch.get_device_module(self._device.type).get_rng_state(self._device)
        return [torch.get_rng_state(), own]


def _allows_tf32() -> bool:
    matmul = torch.backends.cuda.matmul
    # torch 2.9 added `fp32_precision`, and raises on reading `allow_tf32` once that is set.
    if hasattr(matmul, "fp32_precision"):
        return bool(matmul.fp32_precision == "tf32")
    return bool(matmul.allow_tf32)


def relative_errors(got: Tensor, expected: Tensor) -> Tensor:
    """Returns the error of each vector along the last axis, which is NaN if just one has a NaN."""
    got, expected = got.float(), expected.float().to(got.device)
    is_same = (got == expected) | (got.isnan() & expected.isnan())
    error = (got - expected).masked_fill(is_same, 0).norm(dim=-1)
    return error / expected.nan_to_num(0, 0, 0).norm(dim=-1).clamp(min=1e-30)  # type: ignore[no-any-return]


def made_up_ids(config: Any, shape: tuple[int, ...], seed: int = 0) -> Tensor:
    """Returns random ids, of which none has a special meaning to the model."""
    special = torch.tensor([pad_id(config), *special_ids(config)])
    generator = torch.Generator().manual_seed(seed)
    drawn = torch.randint(
        config.get_text_config().vocab_size, (64 * torch.Size(shape).numel(),), generator=generator
    )
    return drawn[~torch.isin(drawn, special)][: torch.Size(shape).numel()].view(shape)


def pad_id(config: Any) -> int:
    return max(getattr(config.get_text_config(), "pad_token_id", None) or 0, 0)


def special_ids(config: Any) -> list[int]:
    """Returns the ids that the config names, such as `mask_token_id`, except for the pad id."""
    text = config.get_text_config()
    settings = vars(config) | vars(text)
    named = (
        value for name, value in settings.items() if name.endswith(("_token_id", "_token_index"))
    )
    valid = (id for id in named if isinstance(id, int) and 0 <= id < text.vocab_size)
    return sorted(set(valid) - {pad_id(config)})
