"""The rows that a `collate_fn` is given: light rows, and dicts that know their schema."""

import functools
from collections.abc import Iterator, KeysView, MutableMapping, Sequence
from typing import Any

import pyarrow as pa

from padwise import _native
from padwise._data.view import View
from padwise._schema.notes import merged_metadata

_UNREAD = object()


class Row(_native.Handle):
    """A row that acts as a dict, but reads a value only when it is asked for.

    A `Collator` reads directly from the row's view, unless the row has been changed.
    """

    __slots__ = ()
    _view: View

    def __getitem__(self, name: str) -> Any:
        value = self._opened()[name]
        if value is _UNREAD:
            value = self._view.value(self._position, name)
            self._remember(name, value)
        return value

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self.keys() else default

    def __setitem__(self, name: str, value: Any) -> None:
        self._opened()[name] = value

    def __delitem__(self, name: str) -> None:
        del self._opened()[name]

    def keys(self) -> KeysView[str]:
        return (self._view.fields if self._values is None else self._values).keys()

    def __iter__(self) -> Iterator[str]:
        return iter(self.keys())

    def __len__(self) -> int:
        return len(self.keys())

    def __contains__(self, name: object) -> bool:
        return name in self.keys()

    def __eq__(self, other: object) -> bool:
        return self._whole() == other

    def __or__(self, other: dict[str, Any]) -> dict[str, Any]:
        return self._whole() | other

    def __ror__(self, other: dict[str, Any]) -> dict[str, Any]:
        return other | self._whole()

    def __repr__(self) -> str:
        return repr(self._whole())

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (self._whole(),)

    def __getattr__(self, name: str) -> Any:
        """Provides `items`, `pop` and the other dict methods, after reading the whole row."""
        # Libraries probe objects for attributes. A name that dicts lack must raise here, before the
        # row is read.
        getattr({}, name)
        return getattr(self._whole(), name)

    def _opened(self) -> dict[str, Any]:
        """Returns the row's dict, in which a value that has not been read yet is `_UNREAD`."""
        values = self._values
        return self._open(self._view.fields, _UNREAD) if values is None else values

    def _whole(self) -> dict[str, Any]:
        """Reads every value that is still unread, and returns the row's dict."""
        values = self._opened()
        unread = [name for name, value in values.items() if value is _UNREAD]
        # A pack is copied out whole, so asking column by column would repeat the work.
        pack = self._view.row(self._position) if unread and self._view.packs else None
        for name in unread:
            self._remember(name, pack[name] if pack else self._view.value(self._position, name))
        return values


MutableMapping.register(Row)


class _NotedRow(dict[str, Any]):
    """A dict that brings the notes of its columns, such as their pad id, to a `Collator`."""

    __slots__ = ("schema",)
    schema: pa.Schema

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


def as_noted(values: dict[str, Any], schema: pa.Schema | None) -> dict[str, Any]:
    """Returns the row `values` with the notes in `schema`, if there is one."""
    if schema is None:
        return values
    row = _NotedRow(values)
    row.schema = schema
    return row


def metadata_of_rows(rows: Sequence[object]) -> dict[bytes, bytes]:
    """Returns the merged notes of `rows`. Only a row that padwise made has any."""
    schemas = {
        id(schema): schema
        for row in rows
        if type(row) is not dict and (schema := _schema_of(row)) is not None
    }
    return merged_metadata(schemas.values(), "two rows of the batch") if schemas else {}


def _schema_of(row: object) -> pa.Schema | None:
    if isinstance(row, Row):
        return row._view.schema
    return row.schema if isinstance(row, _NotedRow) else None


def row_pool(view: View) -> _native.HandlePool:
    """Returns a pool of light rows for `view`, which reuses a row once nobody holds it."""
    return _native.HandlePool(view.native, functools.partial(Row, view))
