"""The interface that every file format implements."""

from collections.abc import Iterator, Sequence
from typing import Protocol

import pyarrow as pa

from padwise._files.file import File, Part
from padwise._files.storage.content import Content

#: The columns to read, in order. None reads all.
ColumnChoice = Sequence[str] | None
RecordBatches = Iterator[pa.RecordBatch]
SchemaAndBatches = tuple[pa.Schema, RecordBatches]


class Format(Protocol):
    name: str
    #: Whether the format is recognized by a file's extension instead of its first bytes.
    goes_by_name: bool = False
    #: Whether batches of this format can be memory-mapped.
    may_be_mapped: bool = False

    def recognizes(self, content: Content) -> bool:
        """Returns whether the first bytes (with `goes_by_name`, the name) fit this format."""

    def is_certain(self, content: Content) -> bool:
        """Returns whether recognized content is surely this format, not text that starts alike."""
        return b"\0" in content.head

    def parts(self, content: Content, columns: ColumnChoice) -> list[Part]:
        """Cuts a file that is not compressed into parts.

        Saved loader states count these parts, so the cuts must stay the same.
        """

    def counted(self, content: Content, parts: list[Part]) -> list[Part]:
        """Returns `parts` with their row counts, if those take some work but no decoding."""
        return parts

    def read(self, content: Content, columns: ColumnChoice, span: range | None) -> SchemaAndBatches:
        """Returns the schema and the batches of a part's span, or of all rows if it is None."""

    def read_all(self, content: Content, columns: ColumnChoice) -> SchemaAndBatches:
        """Returns the schema and all rows, in batches that all have that schema."""
        return self.read(content, columns, None)

    def schema(self, content: Content, columns: ColumnChoice = None) -> pa.Schema:
        return self.read(content, columns, None)[0]

    def names(self, content: Content) -> list[str]:
        """Returns the names of the columns, or at least those of the first row."""
        return list(self.schema(content).names)

    def is_mapped(self, file: File, batch: pa.RecordBatch) -> bool:
        """Returns whether a batch is memory-mapped, and so takes no memory of its own."""
        return False
