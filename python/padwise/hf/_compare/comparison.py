"""The result of `compare`, and the table that it prints as."""

from collections.abc import Mapping
from dataclasses import dataclass

from padwise._errors import escaped


@dataclass(frozen=True, repr=False)
class Comparison:
    """What `compare` measured, over all of its steps. It prints as a small table.

    Attributes:
        places: The tokens that the stock models compute, padding included.
        real_tokens: Those of them that are not padding.
        computed_tokens: The tokens that the models compute with padwise.
        stock_seconds: The time of the stock forward and backward passes, once warmed up.
        seconds: The same with padwise.
        stock_peak_bytes: The most memory in use on the accelerator, or None without one.
        peak_bytes: The same with padwise.
        gradient_error: The largest relative difference of a step's gradient, with dropout off.
        layout: "flat", "groups" or "stock", whichever most of the places took.
        reasons: For each better layout, and for "shared prefixes", why it was not taken.

    Example:
        >>> from transformers import BloomConfig, BloomForCausalLM
        >>> model = BloomForCausalLM(BloomConfig(vocab_size=99, hidden_size=8, n_head=1))
        >>> batch = padwise.pad_batch({"input_ids": [[5] * 100, [6, 7], [8]]}, objective="causal")
        >>> comparison = padwise.hf.compare(model, [batch])
        >>> comparison.layout, list(comparison.reasons)
        ('groups', ['flat'])
    """

    __module__ = "padwise.hf"

    places: int
    real_tokens: int
    computed_tokens: int
    stock_seconds: float
    seconds: float
    stock_peak_bytes: int | None
    peak_bytes: int | None
    gradient_error: float
    layout: str
    reasons: Mapping[str, str]
    #: The lines above the table, which name the versions, the model and the device.
    _heading: tuple[str, ...] = ()

    def __repr__(self) -> str:
        table = [
            f"{'':<16}{'stock':>12}{'padwise':>12}{'gain':>8}",
            _row("tokens computed", self.places, self.computed_tokens, ",d"),
            _row("seconds", self.stock_seconds, self.seconds, ",.3f"),
        ]
        if self.stock_peak_bytes and self.peak_bytes:
            peaks = self.stock_peak_bytes / 2**20, self.peak_bytes / 2**20
            table.append(_row("peak MiB", *peaks, ",.0f"))
        padding = 1 - self.real_tokens / self.places if self.places else 0
        summary = (
            f"{padding:.0%} padding, layout {self.layout}, gradient error {self.gradient_error:.0e}"
        )
        reasons = [f"why not {name}: {why}" for name, why in self.reasons.items()]
        return "\n".join(map(escaped, [*self._heading, *table, summary, *reasons]))


def _row(label: str, stock: float, own: float, form: str) -> str:
    return f"{label:<16}{stock:>12{form}}{own:>12{form}}{stock / own if own else 1:>7.2f}x"
