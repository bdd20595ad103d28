"""Runs a backbone on a layout: gathers its inputs, and puts its outputs back."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from padwise._schema.names import ATTENTION_MASK, CU_SEQ_LENS, MAX_LENGTHS, POSITION_IDS, USE_CACHE
from padwise._util import Integers
from padwise.hf._skipping._layout import Call, CannotLayOut, Layout
from padwise.hf._skipping._patch import Arguments, passed_through, uncompiled
from padwise.hf._skipping._tensors import spread, with_entries

POOLED = "pooler_output"


def uses_flash_attention(module: Any) -> bool:
    return "flash" in (module.config._attn_implementation or "")


@passed_through
def run(module: Any, forward: Callable[..., Any], layout: Layout, arguments: Arguments) -> Any:
    """What `forward(**arguments)` gives, with zeros at padded places and without a cache."""
    outputs = []
    for call in layout.calls:
        outputs.append(forward(**_gather(module, layout, call, arguments)))
    return _put_back(module, layout, outputs)


@uncompiled
def _gather(module: Any, layout: Layout, call: Call, arguments: Arguments) -> Arguments:
    mask = layout.rows.mask
    sources = torch.from_numpy(call.sources).to(mask.device)

    def gather(value: Any) -> Any:
        if not isinstance(value, Tensor) or value.shape[1:2] != mask.shape[1:]:
            return value
        by_token = value.expand(*mask.shape, *value.shape[2:]).flatten(0, 1)
        return by_token.index_select(0, sources.flatten().to(value.device)).unflatten(
            0, sources.shape
        )

    gathered = {name: gather(value) for name, value in arguments.items()}
    if getattr(module.config, USE_CACHE, False) or USE_CACHE in arguments:
        gathered[USE_CACHE] = False
    if layout.method.positions is not None:
        positions = _positions(module, layout, call)
        gathered[POSITION_IDS] = torch.from_numpy(positions).to(mask.device)
    if layout.method.folds:
        # With any mask, transformers would not look for the documents in the positions.
        gathered[ATTENTION_MASK] = None
        if uses_flash_attention(module):
            gathered |= _document_bounds(layout, call, mask.device)
    return gathered


def _positions(module: Any, layout: Layout, call: Call) -> Integers:
    rows, rule = layout.rows, layout.method.positions
    row, positions = np.divmod(call.sources, rows.width)
    if rule != "columns":
        positions = np.maximum(positions - rows.starts[row], 0)
    if layout.method.folds:
        positions = np.where(call.is_real, positions, np.cumsum(~call.is_real, axis=1) - 1)
    first: int = module.config.pad_token_id + 1 if rule == "after pad id" else 0
    return positions + first


def _document_bounds(layout: Layout, call: Call, device: torch.device) -> Arguments:
    owners = np.where(call.is_real, call.sources // layout.rows.width, -1)
    is_start = np.diff(owners, axis=1, prepend=-2) != 0
    bounds = np.append(np.flatnonzero(is_start), owners.size)
    offsets = torch.tensor(bounds, dtype=torch.int32, device=device)
    return dict.fromkeys(CU_SEQ_LENS, offsets) | dict.fromkeys(
        MAX_LENGTHS, int(np.diff(bounds).max())
    )


@uncompiled
def _put_back(module: Any, layout: Layout, outputs: Sequence[Any]) -> Any:
    rows, calls = layout.rows, layout.calls
    is_real = np.concatenate([call.is_real.ravel() for call in calls])
    sources = np.concatenate([call.sources.ravel() for call in calls])
    kept = torch.from_numpy(np.flatnonzero(is_real)).to(rows.mask.device)
    places = torch.from_numpy(sources[is_real]).to(rows.mask.device)

    def join(name: str, parts: Sequence[Any]) -> Any:
        first = parts[0]
        if first is None:
            return None
        if isinstance(first, tuple | list):
            return type(first)(join(name, it) for it in zip(*parts, strict=True))
        if isinstance(first, Tensor):
            pairs = list(zip(parts, (call.sources for call in calls), strict=True))
            if all(part.dim() > 2 and part.shape[:2] == it.shape for part, it in pairs):
                return by_token([part.flatten(0, 1) for part in parts])
            if all(part.dim() == 2 and len(part) == it.size for part, it in pairs):
                return by_token(parts).flatten(0, 1)
        raise CannotLayOut(f"its output {name!r} has no value for each token")

    def by_token(parts: Sequence[Tensor]) -> Tensor:
        joined = parts[0] if len(parts) == 1 else torch.cat(list(parts))
        return spread(joined.index_select(0, kept.to(joined.device)), places, rows.mask.shape)

    if not isinstance(outputs[0], Mapping):
        raise CannotLayOut("its outputs have no names")
    names = [name for name in outputs[0] if name != POOLED]
    restored = {name: join(name, [output[name] for output in outputs]) for name in names}
    if POOLED in outputs[0] and layout.method.folds:
        restored[POOLED] = module.pooler(restored["last_hidden_state"])
    elif POOLED in outputs[0]:
        order = np.concatenate([call.sources[:, 0] for call in calls]).argsort()
        restored[POOLED] = torch.cat([output[POOLED] for output in outputs])[
            torch.from_numpy(order)
        ]
    return with_entries(outputs[0], restored)
