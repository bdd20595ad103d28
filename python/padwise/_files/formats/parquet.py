"""Parquet, by row group."""

from collections.abc import Iterable, Iterator
from itertools import accumulate, chain

import pyarrow as pa
import pyarrow.parquet as pq

from padwise._files.file import Part, part_size, require_in_file, require_rows, runs
from padwise._files.formats.format import ColumnChoice, Format, SchemaAndBatches
from padwise._files.storage.blocks import LARGEST_REQUEST
from padwise._files.storage.content import Content
from padwise._schema.choosing import with_boundaries

_BATCH_BYTES = 4 * 2**20
#: The most rows in a batch. A limit in bytes is not enough, because the footer understates the size
#: of dictionary-encoded strings.
_BATCH_ROWS = 16_384


class Parquet(Format):
    name = "parquet"

    def recognizes(self, content: Content) -> bool:
        return content.head.startswith(b"PAR1")

    def parts(self, content: Content, columns: ColumnChoice) -> list[Part]:
        metadata = _open(content, columns).metadata
        groups = [metadata.row_group(at) for at in range(metadata.num_row_groups)]
        sizes = [sum(chunk.total_compressed_size for chunk in _chunks(group)) for group in groups]
        starts = [0, *accumulate(group.num_rows for group in groups)]
        require_rows(content.file, content.file.rows, starts[-1])
        return [
            Part(
                content.file,
                size=sum(sizes[span.start : span.stop]),
                rows=starts[span.stop] - starts[span.start],
                first_row=starts[span.start],
                format=self.name,
                span=span,
            )
            for span in runs(sizes, part_size(content.file))
        ]

    def read(self, content: Content, columns: ColumnChoice, span: range | None) -> SchemaAndBatches:
        reader = _open(content, columns)
        schema = reader.schema_arrow
        names = None if columns is None else with_boundaries(schema.names, columns)
        if names is not None:
            schema = pa.schema([schema.field(name) for name in names], schema.metadata)
        groups = range(reader.num_row_groups) if span is None else span
        if not content.file.is_local:
            _announce(content, reader.metadata, names, groups)
        # Loader states count on these sizes, which go by the columns that the user named.
        sizes = (
            (index, _batch_rows(reader.metadata.row_group(index), columns)) for index in groups
        )
        return schema, _batches(content, reader, names, sizes)


def _open(content: Content, columns: ColumnChoice) -> pq.ParquetFile:
    # With its default buffering, pyarrow holds whole column chunks, or the whole file.
    reader = pq.ParquetFile(
        content.seekable(), pre_buffer=False, buffer_size=2**20, page_checksum_verification=True
    )
    require_in_file(content.file, columns, reader.schema_arrow.names)
    return reader


def _announce(
    content: Content, metadata: pq.FileMetaData, columns: ColumnChoice, groups: range
) -> None:
    """Tells a remote file which bytes the row groups `groups`, and those after them, will read."""

    def extents(index: int) -> list[range]:
        return list(map(_extent, _chunks(metadata.row_group(index), columns)))

    own = list(map(extents, groups))
    later = chain.from_iterable(map(extents, range(groups.stop, metadata.num_row_groups)))
    # A row group's columns are read side by side, so each counts as a reader. Small columns share a
    # block, and count as one.
    readers = (min(len(spans), 1 + sum(map(len, spans)) // LARGEST_REQUEST) for spans in own)
    content.expect(list(chain.from_iterable(own)), later, max(readers, default=1))


def _extent(chunk: pq.ColumnChunkMetaData) -> range:
    """Returns the bytes of the file that a column chunk takes, with its dictionary page."""
    start = min(chunk.dictionary_page_offset or chunk.data_page_offset, chunk.data_page_offset)
    return range(start, start + chunk.total_compressed_size)


def _batches(
    content: Content,
    reader: pq.ParquetFile,
    names: list[str] | None,
    sizes: Iterable[tuple[int, int]],
) -> Iterator[pa.RecordBatch]:
    """Yields the row groups in `sizes`, which pairs each group's index with its batches' size."""
    for index, size in sizes:
        group = reader.metadata.row_group(index)
        rows = 0
        for batch in reader.iter_batches(size, [index], names, use_threads=False):
            rows += batch.num_rows
            # For a name such as "a.b", pyarrow also fetches the field b of a struct a.
            yield batch if names is None else batch.select(names)
        require_rows(content.file, group.num_rows, rows)


def _batch_rows(group: pq.RowGroupMetaData, columns: ColumnChoice) -> int:
    """Returns how many rows of a row group make about `_BATCH_BYTES` once they are decoded."""
    chunks = _chunks(group, columns)
    decoded = sum(max(chunk.total_uncompressed_size, 8 * chunk.num_values) for chunk in chunks)
    return int(max(1, min(group.num_rows * _BATCH_BYTES // max(decoded, 1), _BATCH_ROWS)))


def _chunks(
    group: pq.RowGroupMetaData, columns: ColumnChoice = None
) -> Iterator[pq.ColumnChunkMetaData]:
    """Returns a row group's column chunks that belong to `columns`, nested fields included."""
    chunks = map(group.column, range(group.num_columns))
    if columns is None:
        return chunks
    names = set(columns)
    return (chunk for chunk in chunks if not names.isdisjoint(_parents(chunk.path_in_schema)))


def _parents(path: str) -> Iterator[str]:
    """Yields the names that a chunk's column may have: "a" and "a.b" for the path "a.b"."""
    return accumulate(path.split("."), "{}.{}".format)
