"""The Rust core. Every call that reads more than a row releases the GIL.

An error about a row is a `RowError`.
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
    """Numbers, or lists of them, over the buffers of `chunks`."""

    def __new__(cls, name: str, chunks: Sequence[pa.Array]) -> Self: ...
    @property
    def has_nulls(self) -> bool: ...

@final
class Recipe:
    """`spec` has the shape of `Recipe` in rust/core/src/recipe.rs, with a key for each output."""

    def __new__(
        cls,
        spec: dict[str, Any],
        keys: Sequence[object],
        new_batch: Callable[[], dict[Any, Any]],
        wrap: Callable[[NDArray[Any]], object] | None,
    ) -> Self: ...

@final
class KnownSchema:
    @staticmethod
    def of(
        batch: pa.RecordBatch, recipe: Recipe, columns: Sequence[tuple[str, int]], owner: object
    ) -> KnownSchema | None:
        """`columns` has the name and the index of each that the recipe reads."""

def collate_known(
    known: list[KnownSchema],
    batches: list[pa.RecordBatch],
    indices: Iterable[Any] | None,
    seed: int,
) -> tuple[Any, list[int] | None, Any] | None:
    """As `View.collate`, with the schema's owner. None for another schema, no rows or any fault."""

@final
class View:
    """`packs` is (offsets, rows, starts, sizes, separators). All arrays are int64."""

    def __new__(
        cls,
        chunk_lens: Sequence[int],
        order: pa.Array | None,
        packs: tuple[pa.Array, pa.Array, pa.Array | None, pa.Array, Sequence[int | None]] | None,
    ) -> Self: ...
    def __len__(self) -> int: ...
    def lend(self, column: Column) -> Column:
        """The column in this view's order, for `collate` of another view of the same length."""

    def positions(self, indices: Iterable[Any]) -> _Integers: ...
    def collate(
        self, recipe: Recipe, columns: tuple[Column, ...], indices: Iterable[Any], seed: int
    ) -> tuple[Any, list[int] | None]:
        """The batch, and the numbers of the recipe's checks that found something."""

    def export(
        self, columns: tuple[Column, ...], spec: Mapping[str, object], indices: Iterable[Any]
    ) -> tuple[NDArray[Any], _Integers, _Integers, _Integers]:
        """Values, offsets, piece lengths and their offsets, for an `Export` of the core."""

    def numbers(self, column: Column, floats: bool, position: int) -> list[Any]: ...
    def lengths(self, column: Column, depth: int, allow_nulls: bool) -> _Integers: ...

class Handle:
    """The base of a light row. `_values` is None until `_open`."""

    _view: Any
    _position: int
    _values: dict[str, Any] | None
    _changed: bool

    def __new__(cls, view: object, position: int) -> Self: ...
    def _open(self, names: dict[str, Any], unread: object) -> dict[str, Any]: ...
    def _remember(self, name: str, value: object) -> None:
        """Sets a value as it was read, so that `_changed` can tell if it is changed later."""

@final
class HandlePool:
    def __new__(cls, view: View, new_handle: Callable[[int], Handle]) -> Self: ...
    def handles(self, indices: Iterable[Any]) -> list[Any]: ...

@final
class Engine:
    """A tokenizer, from its `to_str()`. One that cannot be loaded is a `ValueError`."""

    def __new__(cls, json: str) -> Self: ...
    @property
    def id_count(self) -> int: ...
    @property
    def is_byte_level(self) -> bool: ...
    def record(self, trusted: str, doubted: str) -> None: ...
    def word_lengths(self, text: str) -> list[int] | None: ...
    def encode(
        self,
        options: Mapping[str, object],
        first: pa.Array,
        second: pa.Array | None,
        spans: Sequence[Sequence[tuple[int, int]]] | None,
        narrow: bool,
    ) -> tuple[NDArray[Any], NDArray[np.uint8], NDArray[np.int32], list[int], str]:
        """`Options` in and `Encoded` out, of rust/text/src/engine.rs. Narrow ids are uint16."""

def unpack(rows: object) -> tuple[Any, Iterable[int]] | None:
    """For a list of unchanged rows of one view, that view and indices that only it can read."""

def read_cells(
    name: str, cells: Sequence[object], simplify: Callable[[Any], object], max_depth: int
) -> list[tuple[NDArray[Any] | None, _Integers]] | None:
    """By depth, the offsets or values and where the nulls are. None if they are not numbers."""

def mix(parts: Sequence[int]) -> int: ...
def permutation(len: int, seed: int) -> _Integers: ...
def line_widths(lengths: _Integers, padding: Mapping[str, object]) -> _Integers: ...
def cut_batches(
    costs: Sequence[object], order: _Order, rows: int | None, tokens: int | None
) -> _Integers:
    """Each cost has the attributes `widths`, `multiple`, `joined` and `axes`."""

def shuffled_by_size(sizes: _Integers, count: int, seed: int) -> NDArray[np.uint32]: ...
def gather_runs(order: _Order, bounds: _Integers, chosen: _Integers) -> _Order: ...
def interleave(
    sizes: Sequence[NDArray[np.uint32]], weights: Sequence[float], taken: Sequence[int], limit: int
) -> tuple[NDArray[np.uint16], list[int]]: ...
def take_in_turn(
    turns: NDArray[np.uint16], rows: Sequence[NDArray[np.uint32]], firsts: Sequence[int]
) -> _Integers: ...
def group_by_length(lengths: _Integers, fixed: float, per_pair: float) -> _Integers: ...
def concat(lengths: _Integers, length: int, drop_last: bool, skip: int) -> _Packing: ...
def best_fit(lengths: _Integers, length: int, overflow: str, seed: int) -> _Packing: ...
