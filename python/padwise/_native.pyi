"""The Rust core. Every call that reads more than a row releases the GIL.

An error about one row is raised as a `RowError`.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Self, TypeAlias, final

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

_Integers: TypeAlias = NDArray[np.int64]
_Order: TypeAlias = NDArray[np.int64] | NDArray[np.uint32]
_Packing: TypeAlias = tuple[_Integers, _Integers, _Integers | None, _Integers]

@final
class Column:
    """A column of numbers, or of lists of them, that reads the buffers of `chunks` in place."""

    def __new__(cls, name: str, chunks: Sequence[pa.Array]) -> Self: ...
    @property
    def has_nulls(self) -> bool: ...

@final
class Objects:
    """Makes Python objects of the cells of one Arrow array."""

    def __new__(cls, array: pa.Array, name: str) -> Self: ...
    def get(self, row: int) -> Any:
        """Returns NotImplemented for a cell that is corrupt, or whose type is not known here."""

@final
class Recipe:
    """The core's instructions for making a batch.

    `spec` has the shape of `Recipe` in rust/core/src/recipe.rs. `keys` has the key in the batch of
    each output. Tensors are what `from_dlpack` makes of a DLPack capsule, or else NumPy arrays.
    """

    def __new__(
        cls,
        spec: dict[str, Any],
        keys: Sequence[object],
        new_batch: Callable[[], dict[Any, Any]],
        from_dlpack: Callable[[object], object] | None,
    ) -> Self: ...

@final
class KnownSchema:
    """A recipe, and where its columns are in the record batches of one schema."""

    @staticmethod
    def of(
        batch: pa.RecordBatch, recipe: Recipe, columns: Sequence[tuple[str, int]], owner: object
    ) -> KnownSchema | None:
        """Ties `recipe` to the schema of `batch`, for use by `collate_known`.

        `columns` has the name and the index of each column that the recipe reads.
        """

def collate_known(
    known: list[KnownSchema],
    batches: list[pa.RecordBatch],
    indices: Iterable[Any] | None,
    seed: int,
) -> tuple[Any, list[int] | None, Any] | None:
    """Collates record batches whose schema is one of those in `known`, in a single call.

    Returns what `View.collate` does, followed by the `owner` of that schema. Returns None if the
    schema is not known, if there are no rows, or if the data has any fault.
    """

@final
class View:
    """An order over the rows of a source, or over packs of them.

    `packs` is (offsets, rows, starts, sizes, separators), as in the core's `Packs`. All arrays are
    int64.
    """

    def __new__(
        cls,
        chunk_lens: Sequence[int],
        order: pa.Array | None,
        packs: tuple[pa.Array, pa.Array, pa.Array | None, pa.Array, Sequence[int | None]] | None,
    ) -> Self: ...
    def __len__(self) -> int: ...
    def lend(self, column: Column) -> Column:
        """Returns `column` in this view's order, for `collate` of another view of equal length."""

    def positions(self, indices: Iterable[Any]) -> _Integers:
        """Returns the position of each index, and raises if one is out of range."""
    def collate(
        self, recipe: Recipe, columns: tuple[Column, ...], indices: Iterable[Any], seed: int
    ) -> tuple[Any, list[int] | None]:
        """Returns the batch, and the numbers of the recipe's checks that found something."""

    def export(
        self, columns: tuple[Column, ...], spec: Mapping[str, object], indices: Iterable[Any]
    ) -> tuple[NDArray[Any], _Integers, _Integers, _Integers]:
        """Returns the rows as the values, offsets, piece lengths and piece offsets of lists.

        `spec` has the shape of the core's `Export`.
        """

    def lengths(self, column: Column, depth: int, allow_nulls: bool) -> _Integers: ...

class Handle:
    """The base class of a light row. `_values` is None until `_open` has been called."""

    _view: Any
    _position: int
    _values: dict[str, Any] | None
    _changed: bool

    def __new__(cls, view: object, position: int) -> Self: ...
    def _open(self, names: dict[str, Any], unread: object) -> dict[str, Any]:
        """Creates and returns `_values`, in which each of `names` starts out as `unread`."""
    def _remember(self, name: str, value: object) -> None:
        """Stores a value that was just read, so that `_changed` can tell if it changes later."""

@final
class HandlePool:
    """Hands out the handles of one view, and reuses those that nobody holds any more."""

    def __new__(cls, view: View, new_handle: Callable[[int], Handle]) -> Self: ...
    def handles(self, indices: Iterable[Any]) -> list[Any]: ...

@final
class Engine:
    """A tokenizer, loaded from its `to_str()`. JSON that cannot be loaded raises `ValueError`."""

    def __new__(cls, json: str) -> Self: ...
    @property
    def id_count(self) -> int:
        """Returns one more than the highest id."""
    @property
    def is_byte_level(self) -> bool: ...
    def record(self, trusted: str, doubted: str) -> None:
        """Records which of the unchecked characters the engine can be trusted with."""
    def split(self, text: str) -> tuple[str, list[int]] | None:
        """Returns `text` as it is normalized, and the number of bytes in each of its words."""
    def encode(
        self,
        options: Mapping[str, object],
        first: pa.Array,
        second: pa.Array | None,
        spans: Sequence[Sequence[tuple[int, int]]] | None,
        narrow: bool,
        stand_in: Callable[[str], NDArray[np.uint32]],
    ) -> tuple[NDArray[Any], NDArray[np.uint8], NDArray[np.int32], list[int], str]:
        """Tokenizes the rows, and returns the fields of `Encoded` in rust/text/src/engine.rs.

        `options` and `stand_in` are the `Options` and `StandIn` of that file. With `narrow`, the
        ids are uint16.
        """

def unpack(rows: object) -> tuple[Any, Iterable[int]] | None:
    """Returns the view of `rows` and their indices, if they are unchanged light rows of one view.

    The indices are an opaque object, to be passed to the methods of that view.
    """

def read_cells(
    name: str, cells: Sequence[object], simplify: Callable[[Any], object], max_depth: int
) -> list[tuple[NDArray[Any] | None, _Integers]] | None:
    """Reads a column of Python values into buffers, or returns None if they are not numbers.

    The result has a pair for each depth: the offsets of its lists (or at the last depth, the
    values), and the positions of its nulls.
    """

def mix(parts: Sequence[int]) -> int:
    """Returns one seed that depends on all of `parts` and on their order."""

def permutation(len: int, seed: int) -> _Integers: ...
def line_widths(lengths: _Integers, padding: Mapping[str, object]) -> _Integers: ...
def cut_batches(
    costs: Sequence[object], order: _Order, rows: int | None, tokens: int | None
) -> _Integers:
    """Returns the bounds within `order` of batches that are as long as `rows` and `tokens` allow.

    Each cost has the attributes `widths`, `multiple`, `joined` and `axes`.
    """

def shuffled_by_size(sizes: _Integers, count: int, seed: int) -> NDArray[np.uint32]:
    """Returns the first `count` rows of a random order, sorted by size. Ties keep that order."""

def gather_runs(order: _Order, bounds: _Integers, chosen: _Integers) -> _Order:
    """Joins the runs `chosen` of `order`. Run `i` is `order[bounds[i]:bounds[i + 1]]`."""

def interleave(
    sizes: Sequence[NDArray[np.uint32]], weights: Sequence[float], taken: Sequence[int], limit: int
) -> tuple[NDArray[np.uint16], list[int]]:
    """Returns which source gives each row of a mix, and how many rows each source gives."""

def shuffled_passes(
    len: int, key: Sequence[int], first: int, count: int, first_seed: int
) -> NDArray[np.uint32]:
    """Returns `count` permutations end to end, for the passes from `first` on, and then a 0.

    Pass `first` has the seed `first_seed`, and a later pass `n` has `mix([*key, n])`.
    """

def take_in_turn(
    turns: NDArray[np.uint16], rows: Sequence[NDArray[np.uint32]], firsts: Sequence[int]
) -> _Integers:
    """Returns for each turn the next of that source's `rows`, plus its entry in `firsts`."""

def group_by_length(lengths: _Integers, fixed: float, per_pair: float) -> _Integers:
    """Returns the bounds of the cheapest way to cut ascending `lengths` into padded batches."""

def split_lines(block: bytes, keep_breaks: bool) -> tuple[NDArray[np.int32], NDArray[np.uint8]]:
    """Returns the offsets and bytes of the lines in `block`. A break that is kept becomes LF."""

def prefix_tree(keys: _Integers, stride: int, lengths: _Integers) -> tuple[_Integers, _Integers]:
    """Returns the node of each token, and how many tokens each row borrows from another."""

def concat(lengths: _Integers, length: int, drop_last: bool, skip: int) -> _Packing: ...
def best_fit(lengths: _Integers, length: int, overflow: str, seed: int) -> _Packing: ...
