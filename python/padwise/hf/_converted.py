"""What converted collators share: they write their own recipes, by a stock collator's rules."""

from collections.abc import Iterable
from typing import Any, ClassVar, Unpack

import numpy as np
from numpy.typing import NDArray

from padwise import _columns, _inputs
from padwise._batch import Batch
from padwise._collator import Collator, Cost
from padwise._columns import INPUT_IDS
from padwise._errors import DataError
from padwise._options import Keywords
from padwise._recipe import Draft, Group, Recipe
from padwise._schema import Leaf
from padwise._view import View

#: A `Padding` of the core. None stacks rows as they are.
Padding = dict[str, Any] | None

_MAX_RECIPES = 32


class Layout(Draft):
    """A draft that knows the columns of a view by name, as stock collators do."""

    def __init__(self, view: View, return_tensors: str) -> None:
        super().__init__()
        self.packs = view.packs
        self.found = {field.name: Leaf.of((field.name,), field.type) for field in view.schema}
        #: The columns that are None in every row. Some stock collators pass over them.
        self.unset = frozenset(name for name in self.found if _is_unset(view, name))
        self.float_dtype = "float32" if return_tensors == "pt" else "float64"

    def leaf(self, name: str, depth: int | None = None) -> Leaf:
        """The column `name`, which must hold numbers, in `depth` levels of lists if given."""
        _columns.require(self.found, [name])
        leaf = self.found[name]
        if self.packs and name not in self.packs.columns:
            raise DataError(
                f"this collator does not understand {name!r}; "
                "use padwise.Collator, or pack with boundaries=False"
            )
        if not leaf.is_numeric or depth not in (None, leaf.depth):
            raise DataError(
                f"column {name!r} holds {leaf.type}, but this collator needs "
                f"{'lists of ' * (depth or 0)}numbers; tokenize or remove the column"
            )
        return leaf

    def read(self, group: Group, name: str, depth: int | None = None, **more: Any) -> int:
        leaf = self.leaf(name, depth)
        separator = self.packs.columns[name][1] if self.packs else "repeat"
        return self.input(group, leaf, separator=separator, **more)

    def copy(
        self,
        group: Group,
        name: str,
        *,
        to: str | None = None,
        depth: int | None = None,
        dtype: str | None = None,
        pad: int = 0,
    ) -> int:
        """Makes a column an output. By default it gets the type that its Python values would."""
        index = self.read(group, name, depth)
        if dtype is None:
            by_kind = {"int": "int64", "float": self.float_dtype, "bool": "bool"}
            dtype = by_kind[self.found[name].kind]
        if dtype == "bool" and group.padding is not None:
            dtype = "int64"  # Stock collators pad with integers.
        self.output(group, (to or name,), {"values": index}, dtype, pad)
        return index

    def stack(self, name: str, *, to: str | None = None, dtype: str | None = None) -> None:
        self.copy(self.group(None), name, to=to, dtype=dtype)


def _is_unset(view: View, name: str) -> bool:
    if view.packs or (name,) in view.source.objects:
        return False
    chunks = view.source.chunks
    return len(view) > 0 and all(
        name not in chunk.schema.names or chunk[name].null_count == len(chunk) for chunk in chunks
    )


class Converted(Collator):
    """Takes the settings of a stock collator once, and then does without it."""

    #: The options of the stock collator that are understood, other than `return_tensors`.
    settings: ClassVar[tuple[str, ...]] = ()
    #: Whether the stock collator can return NumPy arrays.
    supports_numpy: ClassVar[bool] = True

    #: The column that decides the grid, and how it is padded.
    _ids = INPUT_IDS
    _padding: Padding = None

    def __init__(self, stock: Any, **options: Unpack[Keywords]) -> None:
        options["return_tensors"] = stock.return_tensors
        if stock.return_tensors == "np" and not self.supports_numpy:
            raise ValueError(f'{type(stock).__name__} does not support return_tensors="np"')
        options["pad_value"] = 0  # Unused, but then the tokenizer need not have one.
        super().__init__(getattr(stock, "tokenizer", None), **options)
        self._recipes: dict[object, Recipe] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_recipes": {}}

    def _lay_out(self, layout: Layout) -> None:
        """Adds the stock collator's outputs to `layout`."""
        raise NotImplementedError

    def _finish(self, batch: Batch) -> None:
        """Applies the quirks that no recipe can express, a whole tensor at a time."""

    def _recipe(self, view: View) -> Recipe:
        return_tensors = self._options.return_tensors
        layout = Layout(view, return_tensors)
        packing = view.packs and (view.packs.options.separator,)
        key = tuple(layout.found.values()), layout.unset, packing
        if (recipe := self._recipes.get(key)) is None:
            if len(self._recipes) >= _MAX_RECIPES:
                self._recipes.clear()
            self._lay_out(layout)
            recipe = self._recipes[key] = layout.finish(
                pad_nulls=False, max_bytes=self._options.max_bytes, return_tensors=return_tensors
            )
        return recipe

    def _run(self, view: View, indices: Iterable[Any], seed: int | None = None) -> Batch:
        batch = super()._run(view, indices, seed)
        self._finish(batch)
        return batch

    def _cost(self, dataset: _inputs.HasView) -> Cost:
        padding, widths = self._padding or {}, token_counts(dataset._view, self._ids)
        if padding.get("to_max_length"):
            widths.fill(padding["max_length"])
        return Cost(widths, padding.get("multiple") or 1, padding.get("joined", False))

    def _as_output(self, array: NDArray[Any]) -> Any:
        if self._options.return_tensors == "np":
            return array
        import torch

        return torch.from_numpy(array)


def token_counts(view: View, name: str) -> NDArray[np.int64]:
    _columns.require(view.names, [name])
    return view.token_counts(view.columns[(name,)])
