"""The flat layout: a backbone runs on one row of the distinct tokens of a batch.

Only attention needs rows, and `_attention.py` rebuilds them there.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from padwise import _native
from padwise._schema.names import ATTENTION_MASK, INPUT_IDS, POSITION_IDS, TOKEN_TYPE_IDS
from padwise._util import Integers
from padwise.hf._skipping._attention import MaskMaker, row_masks
from padwise.hf._skipping._blocks import Documents
from padwise.hf._skipping._layout import (
    HIDDEN,
    POOLED,
    Arguments,
    Cost,
    Positions,
    gathered,
    hidden_size_of,
    joined_outputs,
    positions_of,
)
from padwise.hf._skipping._patch import passed_through, uncompiled
from padwise.hf._skipping._routing import Routing
from padwise.hf._skipping._rows import Rows, upload
from padwise.hf._skipping._tensors import Spread, with_entries


@dataclass(frozen=True)
class Flat:
    rows: Rows
    #: The position of each place of the batch.
    positions: Integers
    documents: Documents
    #: The configs that the model's attention reads.
    configs: list[Any]

    @classmethod
    def of(cls, rows: Rows, rule: Positions, pad_id: int, shares: bool, configs: list[Any]) -> Self:
        positions = positions_of(rows, rule, pad_id)
        if not shares:
            nodes, borrowed = np.arange(len(rows.places)), np.zeros_like(rows.lengths)
        else:
            nodes, borrowed = prefix_tree(rows, rule, positions)
        return cls(rows, positions, Documents(rows, nodes, borrowed), configs)

    @property
    def shares(self) -> bool:
        return self.documents.shares

    @property
    def description(self) -> str:
        """How the layout saves work, in the words of a message."""
        return "computing each distinct token once" if self.shares else "computing only real tokens"

    @cached_property
    def sources(self) -> Integers:
        """The place in the batch of each token of the flat row."""
        own = self.rows.places[self.documents.is_own]
        # RoPE may scale with the largest position of a call, so padding that has it comes along.
        last = self.positions.argmax()
        return np.append(own, last) if self.positions[last] > self.positions[own].max() else own

    @property
    def size(self) -> int:
        return len(self.sources)

    def cost(self, cost: Cost) -> float:
        return cost.fixed + self.size + cost.per_pair * self.documents.pairs()

    @passed_through
    def run(
        self,
        module: Any,
        forward: Callable[..., Any],
        arguments: Arguments,
        masks: MaskMaker | None = None,
    ) -> Any:
        """Returns what `forward(**arguments)` does, with zeros at padded places and no cache.

        A check passes `masks`, to put something else in the place of attention.
        """
        flat, spread = self._gather(module, arguments)
        routing = self._routing(module, masks)
        try:
            output = forward(**flat)
        finally:
            routing.leave()
        return self._put_back(module, output, spread)

    @uncompiled
    def _routing(self, module: Any, masks: MaskMaker | None) -> Routing:
        hidden_size = hidden_size_of(module.config)
        return Routing(self.configs, masks or row_masks(self.documents, self.size, hidden_size))

    @uncompiled
    def _gather(self, module: Any, arguments: Arguments) -> tuple[Arguments, Spread]:
        rows = self.rows
        indices = Spread.indices(rows, self.documents.nodes)
        sources, positions, *indices = upload(
            [self.sources[None], self.positions[self.sources][None], *indices], rows.device
        )
        flat = gathered(module, arguments, rows, sources)
        # With a mask, `transformers` does not look for documents in the positions.
        flat |= {POSITION_IDS: positions, ATTENTION_MASK: torch.ones_like(positions)}
        return flat, Spread(rows, *indices)

    @uncompiled
    def _put_back(self, module: Any, output: Any, spread: Callable[[Tensor], Tensor]) -> Any:
        restored = joined_outputs([output], [torch.Size([1, self.size])], spread)
        if POOLED in output:
            restored[POOLED] = module.pooler(restored[HIDDEN])
        return with_entries(output, restored)


def prefix_tree(rows: Rows, rule: Positions, positions: Integers) -> tuple[Integers, Integers]:
    """Returns each real token's node, and how many tokens each document borrows from another."""
    if rule not in rows.trees:
        given = (rows.values[name] for name in (INPUT_IDS, TOKEN_TYPE_IDS) if name in rows.values)
        # A window counts columns, so the holes before a token must be alike too.
        columns = [rows.offsets, *(values[rows.places] for values in (positions, *given))]
        keys = np.stack(columns, axis=1).ravel()
        rows.trees[rule] = _native.prefix_tree(keys, len(columns), rows.lengths)
    return rows.trees[rule]
