"""A fragment: the record batches of one file or table, and the way to read them again."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import pyarrow as pa

from padwise._data.ipc import deserialize, serialize
from padwise._errors import DataError
from padwise._schema.implied import ids_that_imply, implied_fields, with_implied
from padwise._schema.metadata import projected_schema
from padwise._schema.types import empty_batch
from padwise._util.cached import cached_property
from padwise._util.pickling import Picklable, Pickled


class Origin(Picklable, ABC):
    """The location from which a fragment reads its batches again, so that pickles can omit them."""

    @abstractmethod
    def read(self) -> Sequence[pa.RecordBatch]: ...


@dataclass(frozen=True)
class Projection(Origin):
    """Some columns of another origin. `names` maps each column's old name to its new name."""

    _pickled = Pickled("projection", "origin", "names")

    origin: Origin
    names: Mapping[str, str]

    def read(self) -> Sequence[pa.RecordBatch]:
        return _project(self.origin.read(), self.names)


@dataclass(frozen=True)
class WithImplied(Origin):
    """Another origin, with the columns that its ids imply."""

    _pickled = Pickled("with implied", "origin", "fields")

    origin: Origin
    fields: Sequence[pa.Field]

    def read(self) -> Sequence[pa.RecordBatch]:
        return [with_implied(batch, self.fields) for batch in self.origin.read()]


@dataclass(frozen=True)
class WithMetadata(Origin):
    """Another origin, with other metadata."""

    _pickled = Pickled("with metadata", "origin", "metadata")

    origin: Origin
    metadata: Mapping[bytes, bytes] | None

    def read(self) -> Sequence[pa.RecordBatch]:
        return [batch.replace_schema_metadata(self.metadata) for batch in self.origin.read()]


@dataclass(frozen=True)
class Fragment(Picklable):
    """The record batches that came from one file or table.

    A fragment without rows needs one empty batch, which carries its schema.
    """

    _pickled = Pickled("fragment", "name", "first_row", "origin", "stamp")

    batches: Sequence[pa.RecordBatch]
    #: The name that error messages give for the rows, usually that of their file.
    name: str | None = None
    #: The row of that file at which the fragment starts.
    first_row: int = 0
    #: Where the batches can be read again. Without an origin, a pickle holds the batches.
    origin: Origin | None = field(default=None, repr=False)
    #: A string that identifies the rows in a cache key. Without one, the rows are hashed.
    stamp: str | None = None
    #: The view that the batches are a copy of, if there is one.
    copied_from: Any = field(default=None, repr=False)

    @cached_property
    def rows(self) -> int:
        return sum(batch.num_rows for batch in self.batches)

    def projected(self, names: Mapping[str, str]) -> "Fragment":
        """Returns a fragment of the columns `names`, each under its new name."""
        renames = _renames(names)
        return replace(
            self,
            batches=_project(self.batches, names),
            origin=self.origin and Projection(self.origin, names),
            stamp=self.stamp and f"{self.stamp}{names if renames else list(names)}",
            copied_from=None if renames else self.copied_from,
        )

    def with_implied(self, fields: Iterable[pa.Field]) -> "Fragment":
        """Returns a fragment that also has those of `fields` that its ids imply."""
        fields = [field for field in fields if ids_that_imply(field.name)]
        if not any(implied_fields(batch.schema, fields) for batch in self.batches):
            return self
        return replace(
            self,
            batches=[with_implied(batch, fields) for batch in self.batches],
            origin=self.origin and WithImplied(self.origin, fields),
            stamp=self.stamp and f"{self.stamp}{[field.name for field in fields]}",
        )

    def with_metadata(self, metadata: Mapping[bytes, bytes] | None) -> "Fragment":
        return replace(
            self,
            batches=[batch.replace_schema_metadata(metadata) for batch in self.batches],
            origin=self.origin and WithMetadata(self.origin, metadata),
        )

    def _to_data(self) -> dict[str, Any]:
        if self.origin:
            return super()._to_data() | {"rows": self.rows}
        # Pickling a slice would copy all of its parent. IPC writes only the slice.
        return super()._to_data() | {"batches": list(map(serialize, self.batches))}

    def _from_data(self, data: dict[str, Any]) -> None:
        super()._from_data(data)
        batches = self.origin.read() if self.origin else list(map(deserialize, data["batches"]))
        object.__setattr__(self, "batches", batches)
        if self.origin and self.rows != data["rows"]:
            raise DataError(
                f"{self.name or 'a file'} has changed since it was opened; open it again"
            )


@dataclass(frozen=True)
class Patchwork(Fragment):
    """Runs of rows from several places, copied together because many small chunks are slow."""

    #: The name of each run's place, the run's first row there, and its number of rows.
    runs: Sequence[tuple[str, int, int]] = ()

    def describe(self, row: int) -> str:
        for name, first_row, rows in self.runs:
            if row < rows:
                return f"row {first_row + row} of {name}"
            row -= rows
        raise IndexError("the fragment has no such row")


def _renames(names: Mapping[str, str]) -> bool:
    return any(old != new for old, new in names.items())


def _project(batches: Sequence[pa.RecordBatch], names: Mapping[str, str]) -> list[pa.RecordBatch]:
    chosen = [batch.select(list(names)) for batch in batches]
    if not _renames(names):
        return chosen
    return [
        pa.RecordBatch.from_arrays(batch.columns, schema=projected_schema(batch.schema, names))
        for batch in chosen
    ]


def table_batches(table: pa.Table) -> list[pa.RecordBatch]:
    """Returns `table` as at least one record batch, cut wherever a chunk of any column ends."""
    batches: list[pa.RecordBatch] = table.to_batches()
    return batches or [empty_batch(table.schema)]
