"""`Collator` and `pad_batch`."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, SupportsIndex, TypeAlias, Unpack

import numpy as np

from padwise import _columns, _inputs, _native, _options
from padwise._batch import Batch
from padwise._masking import MaskedLM, Seeds
from padwise._options import Keywords, Options
from padwise._recipe import Recipe, assemble
from padwise._rules import Rules
from padwise._source import Integers
from padwise._view import View

Data: TypeAlias = _inputs.ArrowArray | _inputs.ArrowStream | Mapping[str, Any] | Sequence[Any] | Any

#: Collators and schemas come in small numbers. These only bound a caller that makes them endlessly.
_MAX_RECIPES = 256
_MAX_PREPARED = 32
_recipes: dict[object, Recipe] = {}


class Cost(NamedTuple):
    """What rows count against a token budget."""

    widths: Integers
    #: The width of a batch is rounded up to a multiple of this.
    multiple: int
    #: Whether rows are joined end to end, and not padded to the longest.
    summed: bool


class Collator:
    """A picklable `collate_fn` that pads Arrow data, light rows or Python rows.

    Pad ids, sides and the length to truncate to come from `tokenizer` unless they are given.
    docs/collating.md lists the options, and what each column becomes.
    """

    __module__ = "padwise"

    def __init__(self, tokenizer: Any = None, **options: Unpack[Keywords]) -> None:
        self.tokenizer = tokenizer
        self._options = _options.resolve(tokenizer, options)
        objective = self._options.objective
        self._seeds = Seeds(objective.seed) if isinstance(objective, MaskedLM) else None
        # Hashes faster than the options, and unlike `id(self)` is never reused.
        self._token = object()

    def __call__(self, data: Data) -> Batch:
        if (unpacked := _native.unpack(data)) is not None:
            view, indices = unpacked
            return self._run(view, indices)
        return self._run_on(data, None)

    def _run_on(self, data: Any, indices: Iterable[SupportsIndex] | None) -> Batch:
        view = _inputs.open_batch(data, self._options.columns)
        positions = np.arange(len(view)) if indices is None else view.positions(indices)
        return self._run(view, positions)

    def _collate(self, dataset: _inputs.HasView, indices: Integers, seed: int | None) -> Batch:
        return self._run(dataset._view, indices, seed)

    def _run(self, view: View, indices: Iterable[Any], seed: int | None = None) -> Batch:
        native, columns, draft = view.prepared.get(self._token) or self._prepare(view)
        if seed is None:
            seed = self._seeds.draw() if self._seeds else 0
        batch: Batch = view.collate(native, columns, indices, seed)
        return batch if draft is None else assemble(draft, batch, view, indices)

    def _prepare(self, view: View) -> tuple[Any, ...]:
        recipe = self._recipe(view)
        if len(view.prepared) >= _MAX_PREPARED:
            view.prepared.clear()
        view.prepared[self._token] = prepared = recipe.native, recipe.columns(view), recipe.draft
        return prepared

    def _recipe(self, view: View) -> Recipe:
        """Streams and Python rows make a new view for each batch, but rarely a new schema."""
        packing = view.packs and (view.packs.options.separator,)
        key = self._options, view.schema.serialize().to_pybytes(), packing
        if (recipe := _recipes.get(key)) is None:
            if len(_recipes) >= _MAX_RECIPES:
                _recipes.clear()
            recipe = _recipes[key] = Rules(self._options, view).recipe()
        return recipe

    def _cost(self, dataset: _inputs.HasView) -> Cost:
        options: Options = self._options
        rules = Rules(options, dataset._view)
        main = _columns.main_column(rules.columns)
        widths, limit = dataset._view.token_counts(main), rules.max_length(main)
        if limit is not None and options.to_max_length:
            widths.fill(limit)
        elif limit is not None and options.truncation:
            np.minimum(widths, limit, out=widths)
        return Cost(widths, options.pad_to_multiple_of or 1, options.padding_free)


def pad_batch(
    data: Data, indices: Iterable[SupportsIndex] | None = None, **options: Unpack[Keywords]
) -> Batch:
    """Pads the rows `indices` of `data`, or all of them. The options are those of `Collator`.

    Each call imports the chunks of `data` anew. To take many batches from one large table, wrap
    it in a `Dataset` first.
    """
    is_simple = all(type(value) in (bool, int, str, type(None)) for value in options.values())
    collator = (_cached_collator if is_simple else Collator)(**options)
    return collator(data) if indices is None else collator._run_on(data, indices)


_cached_collator: Callable[..., Collator] = functools.lru_cache(maxsize=32, typed=True)(Collator)
