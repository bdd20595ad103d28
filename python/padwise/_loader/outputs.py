"""Converts what the function of `infer` returns to Arrow columns."""

import functools
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from padwise._data.cells import to_numpy, to_table
from padwise._data.map import owned
from padwise._data.view import View
from padwise._errors import DataError, escaped
from padwise._loader.per_token import Unpad, Unpadding
from padwise._schema.names import ATTENTION_MASK
from padwise._schema.types import lists_of, rows_of
from padwise._schema.unify import unify_schemas
from padwise._util import Integers


class Outputs:
    """Reads the outputs of each batch. Every batch must give the columns of the first."""

    def __init__(self, view: View, unpadding: Unpadding) -> None:
        self._view, self._unpadding = view, unpadding
        #: A schema that holds the outputs of all batches so far.
        self._schema: pa.Schema | None = None
        #: The widths of each output that has had the shape of the mask in every batch so far.
        self._widths: dict[str, set[int] | None] = defaultdict(set)
        self._has_padding = False

    def reader(self, batch: Any, positions: Integers) -> Callable[[Any], pa.RecordBatch]:
        """Returns a function that converts the outputs for `batch` to Arrow.

        Call this before the user's function sees `batch`, since that may remove the mask.
        """
        mask = batch.get(ATTENTION_MASK) if isinstance(batch, Mapping) else None
        grid = tuple(getattr(mask, "shape", ()))
        self._has_padding = self._has_padding or (len(grid) == 2 and not to_numpy(mask).all())
        unpads = self._unpadding.of(batch, positions)
        return functools.partial(self._read, len(positions), grid, unpads)

    def _read(
        self, rows: int, grid: tuple[int, ...], unpads: Mapping[str, Unpad], result: Any
    ) -> pa.RecordBatch:
        if not isinstance(result, Mapping):
            raise TypeError(
                "the function must return a mapping of names to outputs, such as "
                f"{{'logits': logits}}, not a {type(result).__name__}"
            )
        if not result:
            raise ValueError("the function returned no outputs")
        if missing := [name for name in unpads if name not in result]:
            raise ValueError(f"per_token names {missing[0]!r}, but the outputs are {list(result)}")
        columns = {}
        for name, value in result.items():
            if name in self._view.fields:
                raise ValueError(f"the data has a column {name!r}; give that output another name")
            try:
                columns[name] = _column(name, value, unpads.get(name))
                if len(columns[name]) != rows:
                    raise ValueError(f"it has {len(columns[name])} rows, but the batch has {rows}")
            except (TypeError, ValueError) as error:
                kind = TypeError if isinstance(error, TypeError) else ValueError
                raise kind(f"output {name!r}: {error}") from None
            if name not in unpads:
                self._refuse_padding(name, tuple(getattr(value, "shape", ()))[:2], grid)
        batch = pa.record_batch(columns)
        self._widen(batch.schema)
        return batch

    def _refuse_padding(self, name: str, shape: tuple[int, ...], grid: tuple[int, ...]) -> None:
        """Raises if an output widens with the batch, since its lists would then hold padding."""
        widths = self._widths[name]
        if widths is None or len(shape) < 2 or shape != grid:
            self._widths[name] = None
            return
        widths.add(shape[1])
        if len(widths) > 1 and self._has_padding:
            raise ValueError(
                f"output {name!r} is as wide as each padded batch, so it has values for the "
                "padding; name it in per_token to leave those out, or return list(tensor) to keep "
                "them"
            )

    def _widen(self, schema: pa.Schema) -> None:
        before = self._schema = self._schema or schema
        if set(before.names) != set(schema.names):
            raise ValueError(f"the outputs were {before.names}, and are now {schema.names}")
        fields = []
        for old in before:
            new = schema.field(old.name)
            try:
                fields += unify_schemas(("", pa.schema([field])) for field in (old, new))
            except DataError:
                raise ValueError(
                    f"output {old.name!r} had rows of {escaped(old.type)}, and now of "
                    f"{escaped(new.type)}; return the same kind of value for every batch"
                ) from None
        self._schema = pa.schema(fields)


def _column(name: str, value: Any, unpadded: Unpad | None) -> pa.Array:
    """Converts one output to an Arrow array, which shares no memory with a tensor."""
    if isinstance(value, list | tuple) and (joined := _from_tensors(value)) is not None:
        return joined
    if not _is_tensor(value):
        column = to_table(owned({name: value}), None).column(0)
        return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    if not value.shape:
        raise ValueError("it is one number for the batch, and not one for each row")
    if unpadded is None:
        return rows_of(to_numpy(value).copy())  # The function may fill the same tensor again.
    try:
        return unpadded(value)
    except ValueError as error:
        raise ValueError(
            f"{error}. If it has no value for each token, as generated ids have not, leave it out "
            "of per_token"
        ) from None


def _is_tensor(value: Any) -> bool:
    """Returns whether `value` is a tensor, or an array of numbers without a mask."""
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "iufb" and not isinstance(value, np.ma.MaskedArray)
    is_frame = hasattr(value, "iloc") or hasattr(value, "__arrow_c_stream__")
    return hasattr(value, "shape") and not is_frame


def _from_tensors(rows: list[Any] | tuple[Any, ...]) -> pa.Array | None:
    """Converts a tensor for each row in its own type, if only their first axes differ."""
    if not (rows and all(map(_is_tensor, rows))):
        return None
    arrays = list(map(to_numpy, rows))
    if len({(array.ndim, array.shape[1:]) for array in arrays}) > 1:
        return None
    if not arrays[0].ndim:
        return rows_of(np.stack(arrays))
    # An empty tensor is often made without a type, and must not turn integers into floats.
    values = np.concatenate([array for array in arrays if len(array)] or arrays)
    column = lists_of(rows_of(values), np.array([len(array) for array in arrays]))
    return column if len(values) else pa.array([[]] * len(rows))
