"""What a file format must be able to do."""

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
    goes_by_name: bool = False
    may_be_mapped: bool = False

    def recognizes(self, content: Content) -> bool:
        """By the first bytes, unless it goes by name."""

    def is_certain(self, content: Content) -> bool:
        """Of content that it recognizes: whether this is no text that merely starts that way."""
        return b"\0" in content.head

    def parts(self, content: Content, columns: ColumnChoice) -> list[Part]:
        """Cuts a file that is not compressed. Loader states count these parts."""

    def counted(self, content: Content, parts: list[Part]) -> list[Part]:
        """The same parts with their numbers of rows, if those take some work but no decoding."""
        return parts

    def read(self, content: Content, columns: ColumnChoice, span: range | None) -> SchemaAndBatches:
        """The rows of a part's span, or all of them."""

    def read_all(self, content: Content, columns: ColumnChoice) -> SchemaAndBatches:
        """All rows, in batches of one schema."""
        return self.read(content, columns, None)

    def schema(self, content: Content) -> pa.Schema:
        return self.read(content, None, None)[0]

    def names(self, content: Content) -> list[str]:
        """The columns, or at least those of the first row."""
        return list(self.schema(content).names)

    def is_mapped(self, file: File, batch: pa.RecordBatch) -> bool:
        """Whether a batch still lies in the file, and takes no memory of its own."""
        return False
