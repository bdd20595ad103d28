"""Attention within a flat call: it gathers the flat row into rows, and the result back.

The model asks for its mask once, and hands it to every layer. In a flat call it gets a `RowMask`,
which knows the rows and calls the model's own attention on them.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS, causal_mask_function

from padwise._schema.names import CU_SEQ_LENS, MAX_LENGTHS, POSITION_IDS
from padwise._util import Integers
from padwise.hf._skipping import _varlen
from padwise.hf._skipping._blocks import Block, Documents, takes_any_shape
from padwise.hf._skipping._layout import CannotLayOut
from padwise.hf._skipping._patch import uncompiled
from padwise.hf._skipping._rows import upload

Attention = Callable[..., Any]
#: The arguments with which a model asks for its mask. Among them is its `mask_function`.
Rule = dict[str, Any]


class RowMask:
    """Stands in for the attention mask of a flat row of `size` tokens."""

    #: This keeps the model routed while a checkpointed layer may run again.
    routing: object = None

    def __init__(self, size: int, rule: Rule) -> None:
        if any(tensor.numel() > 1 for tensor in _captured(rule["mask_function"])):
            raise CannotLayOut("its attention mask depends on the tokens")
        if rule["kv_length"] != size:
            raise CannotLayOut("its attention has other keys than its tokens")

    def attend(
        self,
        own: Attention,
        module: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        *args: Any,
        **kwargs: Any,
    ) -> Tensor:
        """Takes the shape `[1, heads, tokens, size]`, and returns `[1, tokens, heads, size]`."""
        # FlashAttention would look for documents in the positions.
        kwargs.pop(POSITION_IDS, None)
        by_token = [tensor[0].transpose(0, 1) for tensor in (query, key, value)]
        return self._attend(AttentionCall(own, module, args, kwargs), *by_token).unsqueeze(0)

    def _attend(self, call: "AttentionCall", query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Takes and returns tensors of shape `[tokens, heads, size]`."""
        raise NotImplementedError


#: Takes the name of the model's attention, whether the model is being compiled, and its rule.
MaskMaker = Callable[[str, bool, Rule], RowMask]


class AttentionCall:
    """The model's own attention for one layer, on the shape `[rows, tokens, heads, size]`."""

    def __init__(self, own: Attention, module: nn.Module, args: Any, kwargs: Any) -> None:
        self.own, self.module, self.args, self.kwargs = own, module, args, kwargs

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, mask: Any, **more: Any) -> Tensor:
        by_head = [tensor.transpose(1, 2) for tensor in (query, key, value)]
        output: Tensor = self.own(self.module, *by_head, mask, *self.args, **self.kwargs, **more)[0]
        return output.reshape(-1, query.shape[2], value.shape[3])


def row_masks(documents: Documents, size: int, hidden_size: int) -> MaskMaker:
    """Returns what makes the masks of a flat call, as its attention and its device need."""
    rows = documents.rows

    def make(name: str, is_compiled: bool, rule: Rule) -> RowMask:
        if "flash" in name:
            return _EndToEnd(documents, size, rule)
        if takes_any_shape(rows.device) and not is_compiled:
            return _InBlocks(documents, documents.by_length(hidden_size), size, name, rule)
        if not rows.is_packed:
            return _InBlocks(documents, documents.in_own_shape(), size, name, rule)
        return _OfPacks(documents, size, name, rule)

    return make


class _InBlocks(RowMask):
    """Calls attention once for each block, with the mask that the model's rule gives its rows."""

    def __init__(
        self, documents: Documents, blocks: list[Block], size: int, name: str, rule: Rule
    ) -> None:
        super().__init__(size, rule)
        nodes, offsets = documents.nodes, documents.rows.offsets
        queries = np.concatenate([block.queries.ravel() for block in blocks])
        keys = np.concatenate([block.keys.ravel() for block in blocks])
        is_query = np.concatenate([block.is_query.ravel() for block in blocks])
        results = _results(documents, queries, is_query, size)
        columns = (
            array
            for block in blocks
            for array in (offsets[block.queries], offsets[block.keys], block.is_key)
        )
        self._queries, self._keys, self._results, *uploaded = upload(
            [nodes[queries], nodes[keys], results, *columns], documents.rows.device
        )
        self._query_columns, self._key_columns = uploaded[::3], uploaded[1::3]
        self._masks = [
            _own_mask(name, rule, block, offsets, *uploaded[3 * number : 3 * number + 3])
            for number, block in enumerate(blocks)
        ]

    def _attend(self, call: AttentionCall, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        blocks = zip(
            _in_rows(query, self._queries, self._query_columns),
            _in_rows(key, self._keys, self._key_columns),
            _in_rows(value, self._keys, self._key_columns),
            self._masks,
            strict=True,
        )
        outputs = [call(*block[:3], _on(block[3], query.device)) for block in blocks]
        joined = outputs[0] if len(outputs) == 1 else torch.cat(outputs)
        return joined.index_select(0, self._results.to(joined.device))


def _in_rows(tokens: Tensor, indices: Tensor, likes: list[Tensor]) -> list[Tensor]:
    """Gathers `tokens`, and cuts them into blocks that have the shapes of `likes`."""
    chosen = tokens.index_select(0, indices.to(tokens.device))
    parts = chosen.split([like.numel() for like in likes]) if len(likes) > 1 else [chosen]
    return [part.unflatten(0, like.shape) for part, like in zip(parts, likes, strict=True)]


def _on(mask: Any, device: torch.device) -> Any:
    return None if mask is None else mask.to(device)


def _results(documents: Documents, queries: Integers, is_query: Any, size: int) -> Integers:
    """Returns, for each token of the flat row, where attention has put its result."""
    own = np.flatnonzero(is_query & documents.is_own[queries])
    results = np.zeros(size, np.int64)
    results[documents.nodes[queries[own]]] = own
    return results


def _own_mask(
    name: str,
    rule: Rule,
    block: Block,
    offsets: Integers,
    query_columns: Tensor,
    key_columns: Tensor,
    is_key: Tensor,
) -> Any:
    """Returns the mask that the model would make for a block. It never waits for the device."""
    own_rule, ends = rule["mask_function"], block.keys[:, -1]

    def in_block(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Any:
        return own_rule(row * 0, head, query_columns[row, query], key_columns[row, key])

    is_square = block.queries is block.keys
    is_plain = is_square and np.array_equal(offsets[ends], block.is_key.sum(1) - 1)
    # Under a causal rule, no token sees the padding to its right.
    is_causal = own_rule is causal_mask_function
    needs_none = is_plain and (is_causal or block.is_key.all())
    changes = {
        "batch_size": len(block.keys),
        "q_length": block.queries.shape[1],
        "kv_length": block.keys.shape[1],
        "mask_function": own_rule if is_plain and is_causal else in_block,
        "attention_mask": None if needs_none else is_key != 0,
        "device": is_key.device,
    }
    if not needs_none:
        changes |= {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
    if name not in ALL_MASK_ATTENTION_FUNCTIONS:
        raise CannotLayOut(f"its attention, {name!r}, takes no mask")
    return ALL_MASK_ATTENTION_FUNCTIONS[name](**rule | changes)


class _EndToEnd(RowMask):
    """Calls attention once, with the documents end to end and their bounds."""

    def __init__(self, documents: Documents, size: int, rule: Rule) -> None:
        super().__init__(size, rule)
        rows, tokens = documents.rows, np.arange(len(documents.nodes))
        results = _results(documents, tokens, True, size)
        bounds = np.append(rows.starts, len(tokens))
        self._nodes, self._results, uploaded = upload(
            [documents.nodes, results, bounds], rows.device
        )
        self._is_flat_row = not documents.shares and size == len(tokens)
        self._bounds, self._longest = uploaded.int(), int(rows.lengths.max())

    def _attend(self, call: AttentionCall, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        def with_bounds(*tensors: Tensor, bounds: Tensor, longest: int) -> Tensor:
            named = dict.fromkeys(CU_SEQ_LENS, bounds) | dict.fromkeys(MAX_LENGTHS, longest)
            return call(tensors[0][None], tensors[1][None], tensors[2][None], None, **named)

        return self.through(with_bounds, query, key, value)

    def through(self, kernel: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
        device = tensors[0].device
        bounded = functools.partial(kernel, bounds=self._bounds.to(device), longest=self._longest)
        if self._is_flat_row:
            return bounded(*tensors)
        output = bounded(*(tensor.index_select(0, self._nodes.to(device)) for tensor in tensors))
        return output.index_select(0, self._results.to(device))


class _OfPacks(RowMask):
    """Serves packs where the shapes of attention must be few, and its memory no more than stock's.

    It takes torch's variable-length kernel where that is allowed, and else buckets. Those hold
    much padding, so they are computed again in the backward pass and not kept.
    """

    def __init__(self, documents: Documents, size: int, name: str, rule: Rule) -> None:
        self._in_buckets = _InBlocks(documents, documents.in_buckets(), size, name, rule)
        is_plain = name == "sdpa" and rule["mask_function"] is causal_mask_function
        self._end_to_end = _EndToEnd(documents, size, rule) if is_plain else None

    @uncompiled
    def _attend(self, call: AttentionCall, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if self._end_to_end and (kernel := _varlen.kernel_for(call, query, key, value)):
            return self._end_to_end.through(kernel, query, key, value)
        in_buckets = functools.partial(self._in_buckets._attend, call)
        output: Tensor = checkpoint(in_buckets, query, key, value, use_reentrant=False)
        return output


def _captured(value: object) -> Iterator[Tensor]:
    """Yields the tensors that a mask's rule holds, however deep within its closures."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple | list):
        for member in value:
            yield from _captured(member)
    elif isinstance(value, functools.partial):
        yield from _captured([value.func, value.args, list(value.keywords.values())])
    elif cells := getattr(value, "__closure__", None):
        yield from _captured([cell.cell_contents for cell in cells])
