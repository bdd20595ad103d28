"""Arrow files (Feather too) and Arrow streams."""

import io
import struct
from collections.abc import Iterator
from dataclasses import replace
from itertools import accumulate, pairwise

import pyarrow as pa

from padwise._errors import DataError
from padwise._files.file import File, Part, cut_off, part_size, require_in_file, require_rows, runs
from padwise._files.formats.format import ColumnChoice, Format, SchemaAndBatches
from padwise._files.storage.content import Content
from padwise._schema.choosing import with_boundaries

_AS_BYTES = {pa.string().id: pa.binary(), pa.large_string().id: pa.large_binary()}


class ArrowFile(Format):
    name = "arrow file"
    may_be_mapped = True

    def recognizes(self, content: Content) -> bool:
        return content.head.startswith(b"ARROW1")

    def parts(self, content: Content, columns: ColumnChoice) -> list[Part]:
        file = content.file
        count = _open_file(content, columns).num_record_batches
        # Each batch is taken to have the average size, since pyarrow does not expose the sizes that
        # the footer holds.
        size = max(1, file.size // max(count, 1))
        return [
            Part(file, size * len(span), None, None if span.start else 0, self.name, span)
            for span in runs([size] * count, part_size(file))
        ]

    def counted(self, content: Content, parts: list[Part]) -> list[Part]:
        reader = _open_file(content, None)
        if not (parts and _can_map(content) and _is_mapped(reader.get_batch(0))):
            return parts
        rows = [len(reader.get_batch(at)) for at in range(reader.num_record_batches)]
        return [replace(part, rows=sum(rows[at] for at in part.span or ())) for part in parts]

    def read(self, content: Content, columns: ColumnChoice, span: range | None) -> SchemaAndBatches:
        reader = _open_file(content, columns)
        indices = range(reader.num_record_batches) if span is None else span
        # If pyarrow is told to read only some fields, it copies them, even out of a mapping. So it
        # is told only when the batches would be copied anyway.
        if (
            columns is not None
            and indices
            and not (_can_map(content) and _is_mapped(reader.get_batch(indices[0])))
        ):
            names = reader.schema.names
            reader = _open_file(
                content, columns, sorted(map(names.index, with_boundaries(names, columns)))
            )
        return _checked(reader.schema, map(reader.get_batch, indices), columns)

    def is_mapped(self, file: File, batch: pa.RecordBatch) -> bool:
        return file.is_local and _is_mapped(batch)


class ArrowStream(Format):
    name = "arrow stream"
    may_be_mapped = True

    def recognizes(self, content: Content) -> bool:
        if content.head.startswith(b"\xff\xff\xff\xff"):
            return True
        if len(content.head) < 8:
            return False
        # Before Arrow 0.15 a stream began with its schema's length, then a FlatBuffer's root.
        length, root = struct.unpack_from("<II", content.head)
        return bool(length % 4 == root % 4 == 0 and 0 < root <= 64 and root < length < 2**30)

    def parts(self, content: Content, columns: ColumnChoice) -> list[Part]:
        file = content.file
        if not file.is_local:
            # A stream has no index, and finding its batches would mean downloading it.
            return [Part.whole(file)]
        reader, source = _open_stream(content, columns)
        offsets, counts = [source.tell()], []
        for batch in _until_end_mark(file, reader, source):
            offsets.append(source.tell())
            counts.append(batch.num_rows)
        require_rows(file, file.rows, sum(counts))
        if reader.stats.num_dictionary_batches:
            # A batch cannot be read alone, since it depends on dictionaries earlier in the stream.
            return [Part.whole(file)]
        starts = [0, *accumulate(counts)]
        sizes = [stop - start for start, stop in pairwise(offsets)]
        return [
            Part(
                file,
                size=offsets[run.stop] - offsets[run.start],
                rows=starts[run.stop] - starts[run.start],
                first_row=starts[run.start],
                format=self.name,
                span=range(offsets[run.start], offsets[run.stop]),
            )
            for run in runs(sizes, part_size(file))
        ]

    def read(self, content: Content, columns: ColumnChoice, span: range | None) -> SchemaAndBatches:
        reader, source = _open_stream(content, columns)
        if span is None:
            return _checked(reader.schema, _until_end_mark(content.file, reader, source), columns)
        return _checked(reader.schema, _within(span, reader, source), columns)

    def is_mapped(self, file: File, batch: pa.RecordBatch) -> bool:
        return file.is_local and _is_mapped(batch)


def _is_mapped(batch: pa.RecordBatch) -> bool:
    """Returns whether a batch that was read from a local file is mapped, and not a copy.

    The buffers of a mapping are read-only, while those that pyarrow allocates are mutable.
    """
    buffers = (buffer for column in batch.columns for buffer in column.buffers())
    return not any(buffer.is_mutable for buffer in buffers if buffer is not None and buffer.size)


def _can_map(content: Content) -> bool:
    return content.file.is_local and not content.codec


def _open_file(
    content: Content, columns: ColumnChoice, fields: list[int] | None = None
) -> pa.ipc.RecordBatchFileReader:
    source = content.mapped() if _can_map(content) else content.seekable()
    options = pa.ipc.IpcReadOptions(use_threads=False, included_fields=fields)
    reader = pa.ipc.open_file(source, options=options)
    require_in_file(content.file, columns, reader.schema.names)
    return reader


def _open_stream(
    content: Content, columns: ColumnChoice
) -> tuple[pa.ipc.RecordBatchStreamReader, pa.NativeFile]:
    source = (
        content.mapped() if _can_map(content) else pa.PythonFile(_Counting(content.stream()), "r")
    )
    reader = pa.ipc.open_stream(source, options=pa.ipc.IpcReadOptions(use_threads=False))
    require_in_file(content.file, columns, reader.schema.names)
    return reader, source


class _Counting(io.RawIOBase):
    """Gives a position to pyarrow's buffered and decompressing streams, which have none."""

    def __init__(self, stream: pa.NativeFile) -> None:
        self._stream = stream
        self._position = 0

    def readable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def read(self, size: int = -1) -> bytes:
        data: bytes = self._stream.read(size)
        self._position += len(data)
        return data


def _within(
    span: range, reader: pa.RecordBatchReader, source: pa.NativeFile
) -> Iterator[pa.RecordBatch]:
    """Yields the batches of a stream that start within `span`, which is a range of bytes."""
    # Seeking is safe, because the reader already has the schema and keeps no position of its own.
    source.seek(span.start)
    while source.tell() < span.stop:
        yield reader.read_next_batch()


def _until_end_mark(
    file: File, reader: pa.RecordBatchReader, source: pa.NativeFile
) -> Iterator[pa.RecordBatch]:
    """Yields all batches of a stream, and raises DataError unless its end mark ends the file.

    pyarrow alone accepts a stream that is cut off between two batches, and ignores whatever follows
    the end mark.
    """
    position = source.tell()
    for batch in reader:
        position = source.tell()
        yield batch
    if source.tell() == position:
        raise cut_off(file, "the stream has no end mark")
    if source.read(1):
        raise DataError(
            f"{file.name} goes on after the end of its Arrow stream; "
            "keep each stream in a file of its own"
        )


def _checked(
    schema: pa.Schema, batches: Iterator[pa.RecordBatch], columns: ColumnChoice
) -> SchemaAndBatches:
    """Puts the columns in the chosen order, and checks every offset, which pyarrow trusts."""
    if columns is not None and list(columns) != schema.names:
        names = with_boundaries(schema.names, columns)
        schema = pa.schema([schema.field(name) for name in names], schema.metadata)
        batches = (batch.select(schema.names) for batch in batches)
    # Checking text as bytes looks at its offsets alone, so that it need not be read from disk.
    views = [_AS_BYTES.get(kind.id) for kind in schema.types]
    has_text = any(views)

    def check(batch: pa.RecordBatch) -> pa.RecordBatch:
        batch.validate(full=not has_text)
        if has_text:
            for column, view in zip(batch.columns, views, strict=True):
                (column.view(view) if view else column).validate(full=True)
        return batch

    return schema, map(check, batches)
