"""The base of the converted collators, which build their recipes by a stock collator's rules."""

from collections.abc import Hashable, Iterable
from typing import Any, ClassVar, Unpack

from numpy.typing import NDArray

from padwise._collate.batch import Batch
from padwise._collate.builder import Builder, Group
from padwise._collate.collator import Collator
from padwise._collate.options import CollateOptions, Keywords
from padwise._collate.recipe import Evidence, Recipe
from padwise._collate.spec import Padding
from padwise._data.view import View
from padwise._errors import DataError
from padwise._schema.choosing import require_columns
from padwise._schema.names import INPUT_IDS, SEQ_LENGTHS
from padwise._schema.roles import Column
from padwise._schema.types import Leaf
from padwise._util.pickling import Pickled


class StockBuilder(Builder):
    """A builder that knows columns only by name, as stock collators do."""

    def __init__(self, view: View, options: CollateOptions, evidence: Evidence) -> None:
        super().__init__(view, options, evidence)
        self.found = view.fields
        self.unset = _unset_columns(view)

    def leaf(self, name: str, depth: int | None = None) -> Leaf:
        """Returns the column `name`, which must hold numbers, in `depth` list levels if given."""
        require_columns(self.found, [name])
        leaf = self.found[name]
        if name == SEQ_LENGTHS:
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
        """Adds the column `name` to `group` as an output, and returns its index as an input.

        The output is named `to` if that is given. By default, it gets the dtype that torch or NumPy
        would give the column's values as Python numbers.
        """
        index = group.read(self.leaf(name, depth))
        if dtype is None:
            floats = "float32" if self.options.return_tensors == "pt" else "float64"
            dtype = {"int": "int64", "float": floats, "bool": "bool"}[self.found[name].kind]
        if dtype == "bool" and group.spec["padding"] is not None:
            dtype = "int64"  # Stock collators pad with integers.
        group.add((to or name,), "values", index, dtype, pad)
        return index

    def stack(self, name: str, *, to: str | None = None, dtype: str | None = None) -> None:
        """Adds the column `name` as an output whose rows are stacked without padding."""
        self.copy(self.group(None), name, to=to, dtype=dtype)


def _unset_columns(view: View) -> frozenset[str]:
    """Returns the columns that are None in every row, which some stock collators skip."""
    return frozenset(filter(view.is_unset, view.fields if len(view) else ()))


class Converted(Collator):
    """A collator that copies a stock collator's settings once, and does not call it for batches."""

    _pickled = Pickled("hf.converted", "_ids", "_padding")

    #: The options of the stock collator that this class understands, other than `return_tensors`.
    settings: ClassVar[tuple[str, ...]] = ()
    #: Whether the stock collator can return NumPy arrays.
    supports_numpy: ClassVar[bool] = True

    #: Stock collators draw the same masks on every rank, which tensor parallelism relies on.
    _masks_by_rank = False
    #: The recipe also depends on which columns are all None, which a schema does not show.
    _knows_by_schema = False
    #: The name of the column that decides the grid.
    _ids = INPUT_IDS
    #: How that column is padded, or None if it is not.
    _padding: Padding | None = None

    def __init__(self, stock: Any, **options: Unpack[Keywords]) -> None:
        options["return_tensors"] = stock.return_tensors
        if stock.return_tensors == "np" and not self.supports_numpy:
            raise ValueError(f'{type(stock).__name__} does not support return_tensors="np"')
        # This value is never used. It is set so that the tokenizer need not have a pad token.
        options["pad_value"] = 0
        super().__init__(getattr(stock, "tokenizer", None), **options)

    def _add_outputs(self, builder: StockBuilder) -> None:
        """Adds the stock collator's outputs to `builder`."""
        raise NotImplementedError

    def _finish(self, batch: Batch) -> None:
        """Applies the quirks that no recipe can express, a whole tensor at a time."""

    def _build(self, view: View, evidence: Evidence) -> Builder:
        builder = StockBuilder(view, self._options, evidence)
        self._add_outputs(builder)
        return builder

    def _recipe_key(self, view: View) -> Hashable:
        return self._token, _unset_columns(view)

    def _main_column(self, view: View, recipe: Recipe) -> Column:
        require_columns(view.fields, [self._ids])
        return view.columns[(self._ids,)]

    def _cost_options(self) -> dict[str, Any]:
        return {"converted": type(self).__name__, **(self._padding or {})}

    def _run(self, view: View, indices: Iterable[Any], seed: int | None = None) -> Batch:
        batch = super()._run(view, indices, seed)
        self._finish(batch)
        return batch

    def _as_output(self, array: NDArray[Any]) -> Any:
        if self._options.return_tensors == "np":
            return array
        import torch

        return torch.from_numpy(array)
