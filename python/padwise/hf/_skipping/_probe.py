"""Finds out, on made-up rows, which layouts give a backbone's own outputs."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.dropout import _DropoutNd
from transformers.pytorch_utils import Conv1D

from padwise._schema.names import ATTENTION_MASK, INPUT_IDS, POSITION_IDS, USE_CACHE
from padwise.hf._skipping._arguments import CACHE_FIELDS, EMBEDS
from padwise.hf._skipping._layout import CannotLayOut, Cost, Layout, Method, Rows
from padwise.hf._skipping._patch import Arguments
from padwise.hf._skipping._run import run, uses_flash_attention
from padwise.hf._skipping._tensors import are_close, rounding, without_padding

_GROUPS = (Method(False, None), Method(False, "columns"))
_FOLDS = (Method(True, "columns"), Method(True, "counted"), Method(True, "after pad id"))
#: What is masked out contributes exact zeros. So this holds in any precision, and finds a leak
#: that the rounding of bfloat16 would hide.
_ISOLATION = 1e-5
#: Arguments that change no hidden state.
_HARMLESS = (USE_CACHE, "output_hidden_states", "output_attentions")
#: Settings that no backbone reads, and that `Trainer.train` copies from the tokenizer.
_FOR_GENERATION = ("bos_token_id", "eos_token_id")


class Conditions(NamedTuple):
    """What a verdict holds for."""

    attention: str | None
    #: The config's flags and sizes, such as `is_causal` and `sliding_window`.
    settings: frozenset[tuple[str, int]]
    #: The flags and names among the arguments.
    options: frozenset[tuple[str, bool | str]]
    pads_left: bool
    takes_embeds: bool
    takes_positions: bool

    @classmethod
    def of(cls, module: Any, arguments: Arguments, pads_left: bool) -> Self:
        return cls(
            module.config._attn_implementation,
            frozenset(
                it
                for it in vars(module.config).items()
                if isinstance(it[1], int) and it[0] not in _FOR_GENERATION
            ),
            frozenset(
                it
                for it in arguments.items()
                if isinstance(it[1], bool | str) and it[0] not in _HARMLESS
            ),
            pads_left,
            takes_embeds=arguments.get(EMBEDS) is not None,
            takes_positions=arguments.get(POSITION_IDS) is not None,
        )


@dataclass(frozen=True)
class Verdict:
    #: Of the widest batch that was tried. Windows and scaled RoPE show only from some width on.
    width: int
    groups: Method | None = None
    fold: Method | None = None
    #: Whether the model returns a cache without being asked.
    caches: bool = False
    #: Whether it matters which ids pad on the left, as it does for RoBERTa's positions.
    reads_pad_ids: bool = False
    #: Why there is no layout.
    refusal: str | None = None


def safe_width(module: Any) -> int:
    """Beyond its positions, a model on a GPU fails for good. RoBERTa keeps two for itself."""
    positions = getattr(module.config, "max_position_embeddings", None) or 0
    return min(64, positions - 2) if positions > 2 else 64


def made_up_batch(module: Any, width: int, pads_left: bool = False, seed: int = 0) -> Arguments:
    """A full row, two that fold into one with the second across the middle, and a tiny one."""
    config = module.config.get_text_config()
    pad_id = getattr(config, "pad_token_id", None) or 0
    lengths = torch.tensor([width, width * 0.55, width * 0.4, width / 64 + 1]).long().clamp(min=1)
    mask = torch.arange(width) < lengths[:, None]
    mask = mask.flip(1) if pads_left else mask
    ids = torch.randint(
        config.vocab_size - 1, mask.shape, generator=torch.Generator().manual_seed(seed)
    )
    ids += ids >= pad_id
    # A model may count its special tokens in a row, as ESM does its masks.
    named = (value for name, value in vars(config).items() if name.endswith("_token_id"))
    special = [
        it for it in named if isinstance(it, int) and it != pad_id and 0 <= it < config.vocab_size
    ]
    columns = mask[2].nonzero()[1 : len(special) + 1, 0]
    ids[2, columns] = torch.tensor(special[: len(columns)], dtype=ids.dtype)
    ids = ids.masked_fill(~mask, max(pad_id, 0))
    device = next(module.parameters()).device
    return {INPUT_IDS: ids.to(device), ATTENTION_MASK: mask.long().to(device)}


@contextlib.contextmanager
def undisturbed(module: nn.Module, evaluate: bool) -> Iterator[None]:
    """Runs without dropout or gradients, and leaves random numbers and statistics as they were."""
    modes = [(it, it.training) for it in module.modules()]
    norms = [it for it, _ in modes if isinstance(it, _BatchNorm) and it.track_running_stats]
    device = next(module.parameters()).device
    accelerators = [] if device.type == "cpu" else [device]
    try:
        for part, was_training in modes:
            part.training = was_training and not evaluate and not isinstance(part, _DropoutNd)
        for norm in norms:
            norm.track_running_stats = False
        with torch.no_grad(), torch.random.fork_rng(accelerators, device_type=device.type):
            yield
    finally:
        # Or earlier releases of torch train on the weights that were cast here, and skip them.
        torch.clear_autocast_cache()
        for part, was_training in modes:
            part.training = was_training
        for norm in norms:
            norm.track_running_stats = True


@contextlib.contextmanager
def _unchanged(module: nn.Module) -> Iterator[None]:
    """Refuses, and puts together again, a model that swaps its layers for short rows: BigBird."""
    parts = list(module.modules())
    saved = [vars(it) | {"_modules": dict(it._modules)} for it in parts]
    try:
        yield
    finally:
        if parts != list(module.modules()):
            for part, attributes in zip(parts, saved, strict=True):
                vars(part).update(attributes)
            raise CannotLayOut("it changes its layers with the width of a batch")


def probe(
    module: Any,
    forward: Callable[..., Any],
    conditions: Conditions,
    width: int,
    known: Verdict | None,
) -> Verdict:
    """With a `known` verdict, only checks that its layouts still hold at the greater `width`."""
    if any(isinstance(it, _BatchNorm) for it in module.modules()):
        return Verdict(width, refusal="its batch normalization counts the padding")
    # FlashAttention needs the half precision that autocast gives it.
    device = next(module.parameters()).device.type
    keeps_autocast = uses_flash_attention(module) and torch.is_autocast_enabled(device)
    precision = (
        contextlib.nullcontext() if keeps_autocast else torch.autocast(device, enabled=False)
    )
    try:
        with undisturbed(module, evaluate=True), _unchanged(module), precision:
            trial = _Probe(module, forward, conditions, width)
            return trial.again(known) if known else trial.first()
    except CannotLayOut as refusal:
        return Verdict(width, refusal=str(refusal))


class _Probe:
    def __init__(
        self, module: Any, forward: Callable[..., Any], conditions: Conditions, width: int
    ) -> None:
        self.module, self.forward, self.conditions = module, forward, conditions
        self.batch = made_up_batch(module, width, conditions.pads_left)
        self.rows = Rows.of(self.batch[ATTENTION_MASK])
        self.expected = self.stock(self.batch[INPUT_IDS])
        self.tolerance = rounding(module)

    def first(self) -> Verdict:
        # Where groups fail, the width matters, and a fold could only pass by luck.
        groups = next(filter(self.holds, _GROUPS), None)
        reads_pad_ids = not self.ignores_padding()
        if groups is None or (reads_pad_ids and not self.conditions.pads_left):
            raise self.refusal()
        fold = next(filter(self.holds, _FOLDS), None)
        fold = fold if fold and self.keeps_apart(fold) else None
        # Asking the output for the old name would have it log a deprecation.
        caches = any(name in CACHE_FIELDS for name in self.expected)
        return Verdict(self.rows.width, groups, fold, caches, reads_pad_ids)

    def again(self, known: Verdict) -> Verdict:
        if not (known.groups and self.holds(known.groups)):
            raise self.refusal()
        fold = known.fold if known.fold and self.holds(known.fold) else None
        return replace(known, width=self.rows.width, fold=fold)

    def refusal(self) -> CannotLayOut:
        if self.conditions.pads_left:
            return CannotLayOut("its outputs depend on the padding to their left; pad on the right")
        return CannotLayOut(
            f"its outputs depend on the padding, or on a batch's width of {self.rows.width}"
        )

    def arguments(self, ids: Tensor) -> Arguments:
        arguments: Arguments = dict(self.conditions.options)
        arguments |= {ATTENTION_MASK: self.batch[ATTENTION_MASK], INPUT_IDS: ids}
        if self.conditions.takes_embeds:
            arguments[EMBEDS] = self.module.get_input_embeddings()(arguments.pop(INPUT_IDS))
        if self.conditions.takes_positions:
            arguments[POSITION_IDS] = (self.rows.mask.cumsum(1) - 1).clamp(min=0)
        return arguments

    def stock(self, ids: Tensor) -> Any:
        output = self.forward(**self.arguments(ids))
        if not isinstance(output, Mapping):
            raise CannotLayOut("its outputs have no names")
        return without_padding(output, self.rows.mask)

    def layout(self, method: Method) -> Layout:
        rows = self.rows
        if not method.folds:
            return Layout.groups(rows, method, Cost(rows.width / 6, 0))
        width = int(rows.lengths.sum()) if uses_flash_attention(self.module) else rows.width
        return Layout.fold(rows, method, width)

    def laid_out(self, layout: Layout, ids: Tensor) -> Any:
        return run(self.module, self.forward, layout, self.arguments(ids))

    def holds(self, method: Method) -> bool:
        if method.positions and self.conditions.takes_positions:
            return False
        if method.positions == "after pad id" and not self.counts_from_pad_id():
            return False
        try:
            got = self.laid_out(self.layout(method), self.batch[INPUT_IDS])
        except CannotLayOut:
            raise
        except Exception:  # Models that take no positions fail in every way.
            return False
        return are_close(got, self.expected, self.tolerance)

    def counts_from_pad_id(self) -> bool:
        """Whether that rule is worth a try, and within the model's positions."""
        config = self.module.config
        pad_id, positions = (
            getattr(config, it, None) for it in ("pad_token_id", "max_position_embeddings")
        )
        return pad_id is not None and positions is not None and self.rows.width + pad_id < positions

    def ignores_padding(self) -> bool:
        # An expert's sums depend on how many tokens it gets, so a mixture is not exact.
        is_mixture = any("experts" in it._modules for it in self.module.modules())
        real = self.rows.mask
        return self.is_blind(self.stock, ~real, real, self.tolerance if is_mixture else _ISOLATION)

    def keeps_apart(self, fold: Method) -> bool:
        """Whether the other rows are blind to the second, which some are folded behind."""
        layout, second = self.layout(fold), torch.zeros_like(self.rows.mask)
        second[1] = self.rows.mask[1]
        (call,) = layout.calls
        others = torch.from_numpy(call.is_real & (call.sources // self.rows.width != 1))
        return self.is_blind(functools.partial(self.laid_out, layout), second, others, _ISOLATION)

    def is_blind(
        self, call: Callable[[Tensor], Any], changed: Tensor, watched: Tensor, tolerance: float
    ) -> bool:
        """Whether other ids at `changed` leave all linear layers the same inputs at `watched`.

        The outputs alone would hide a leak behind weights that are still zero, or small.
        """
        seen: list[Tensor] = []

        def note(_: nn.Module, args: tuple[Any, ...]) -> None:
            if args and args[0].dim() == 3 and args[0].shape[:2] == watched.shape:
                seen.append(args[0][watched.to(args[0].device)])

        ids = self.batch[INPUT_IDS]
        other_ids = made_up_batch(self.module, self.rows.width, seed=1)[INPUT_IDS][0]
        with contextlib.ExitStack() as hooks:
            for layer in self.module.modules():
                if isinstance(layer, nn.Linear | Conv1D):
                    hooks.enter_context(layer.register_forward_pre_hook(note))
            for each in ids, torch.where(changed, other_ids, ids):
                seen.append(call(each)[0][~changed])
        return are_close(seen[len(seen) // 2 :], seen[: len(seen) // 2], tolerance)
