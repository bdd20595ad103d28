"""Megatron's indexed datasets, in which each sequence becomes a row.

The `.idx` file holds a header, the int32 length of each sequence, the int64 byte offset of each
sequence in the `.bin` file, the int64 index of each document's first sequence, and optionally an
int8 mode for each sequence.
"""

import struct
from itertools import pairwise

import numpy as np
import pyarrow as pa

from padwise._errors import DataError
from padwise._files.file import File, Part, cut_off, require_in_file
from padwise._files.formats.format import ColumnChoice, Format, RecordBatches, SchemaAndBatches
from padwise._files.storage.content import Content
from padwise._schema.names import INPUT_IDS
from padwise._util import Integers

MAGIC = b"MMIDIDX\0\0"
#: The header holds the magic bytes, the version, the code of the token type, the number of
#: sequences and the number of documents.
HEADER = struct.Struct("<9sQBQQ")
DTYPES = dict(enumerate(["u1", "i1", "<i2", "<i4", "<i8", "<f8", "<f4", "<u2"], 1))

_PART_BYTES = 64 * 2**20
_FEWEST_PARTS, _MOST_PARTS = 32, 1024
_BATCH_BYTES = 4 * 2**20
_ROWS_CHECKED_AT_ONCE = 2**18


class Megatron(Format):
    name = "megatron"
    may_be_mapped = True

    def recognizes(self, content: Content) -> bool:
        return content.head.startswith(MAGIC)

    def parts(self, content: Content, columns: ColumnChoice) -> list[Part]:
        pair = _Pair(content, columns)
        count = min(max(pair.size // _PART_BYTES, _FEWEST_PARTS), _MOST_PARTS)
        rows = sorted({pair.rows * part // count for part in range(count + 1)})
        return [
            Part(
                content.file,
                max(end - begin, 0),
                stop - start,
                start,
                self.name,
                range(start, stop),
            )
            for (start, begin), (stop, end) in pairwise((row, pair.pointer(row)) for row in rows)
        ]

    def read(self, content: Content, columns: ColumnChoice, span: range | None) -> SchemaAndBatches:
        pair = _Pair(content, columns)
        return pair.schema, pair.batches(range(pair.rows) if span is None else span, _BATCH_BYTES)

    def read_all(self, content: Content, columns: ColumnChoice) -> SchemaAndBatches:
        pair = _Pair(content, columns)
        return pair.schema, pair.batches(range(pair.rows), max(pair.size, 1))

    def is_mapped(self, file: File, batch: pa.RecordBatch) -> bool:
        return file.is_local


class _Pair:
    """An open `.idx` file and its `.bin` file, which are checked against each other."""

    def __init__(self, content: Content, columns: ColumnChoice) -> None:
        self._file = file = content.file
        require_in_file(file, columns, [INPUT_IDS])
        tokens = content.sidecar
        self._tokens_name, self.size = tokens.file.name, tokens.file.size
        self._index, self._tokens = _bytes_of(content), _bytes_of(tokens)
        if file.size < HEADER.size:
            raise cut_off(file, "it ends in its header")
        _, version, code, self.rows, documents = HEADER.unpack(self._index.read(HEADER.size))
        if version != 1:
            raise DataError(f"{file.name} has version {version} of Megatron's format, and not 1")
        if code not in DTYPES:
            raise cut_off(file, f"no type has the code {code}")
        self._dtype = np.dtype(DTYPES[code])
        self._type = pa.from_numpy_dtype(self._dtype)
        self.schema = pa.schema([(INPUT_IDS, pa.large_list(self._type))])
        size = HEADER.size + 12 * self.rows + 8 * documents
        if file.size not in (size, size + self.rows):
            raise cut_off(file, f"it has {file.size:,} bytes, and its header says {size:,}")
        # Checking the first and the last sequence finds most mismatches before any row is used.
        if self.pointer(0) != 0:
            raise self._mismatch("its tokens do not start with the first sequence")
        self._offsets(range(self.rows)[-1:])

    def pointer(self, row: int) -> int:
        """Returns the byte offset of `row` in the `.bin`, or that file's size past the last row."""
        return int(self._pointers(range(row, row + 1))[0]) if row < self.rows else self.size

    def _pointers(self, rows: range) -> Integers:
        return self._read(HEADER.size + 4 * self.rows, "<i8", rows)

    def _read(self, start: int, dtype: str, rows: range) -> Integers:
        """Returns the entries for `rows` of the array that begins at byte `start` of the index."""
        width = np.dtype(dtype).itemsize
        self._index.seek(start + width * rows.start)
        return np.frombuffer(self._index.read(width * len(rows)), dtype).astype(np.int64)

    def _offsets(self, rows: range) -> Integers:
        """Returns the offsets, in tokens, at which each row starts and the last one ends.

        Raises DataError unless each row starts where the one before it ends.
        """
        width = self._dtype.itemsize
        lengths = self._read(HEADER.size, "<i4", rows)
        pointers = np.append(self._pointers(rows), self.pointer(rows.stop))
        is_wrong = (np.diff(pointers) != lengths * width) | (lengths < 0) | (pointers[:-1] < 0)
        is_wrong |= (pointers[1:] > self.size) | (pointers[:-1] % width != 0)
        if is_wrong.any():
            at = int(is_wrong.argmax())
            raise self._mismatch(
                f"sequence {rows[at]:,} is said to lie from byte {pointers[at]:,} to "
                f"{int(pointers[at]) + int(lengths[at]) * width:,}, but "
                + ("the file ends" if rows[at] + 1 == self.rows else "the next starts")
                + f" at {pointers[at + 1]:,}"
            )
        return np.asarray(pointers // width)

    def _mismatch(self, detail: str) -> DataError:
        return DataError(
            f"{self._tokens_name} does not match {self._file.name}: {detail}; one is cut off, "
            "damaged or from another dataset, so copy or write both again"
        )

    def batches(self, span: range, most_bytes: int) -> RecordBatches:
        """Yields the rows of `span` in batches of at most `most_bytes` of tokens, or of one row."""
        width = self._dtype.itemsize
        for first in span[::_ROWS_CHECKED_AT_ONCE]:
            offsets = self._offsets(range(first, min(first + _ROWS_CHECKED_AT_ONCE, span.stop)))
            while len(offsets) > 1:
                rows = max(offsets.searchsorted(offsets[0] + most_bytes // width, "right") - 1, 1)
                own, offsets = offsets[: rows + 1] - offsets[0], offsets[rows:]
                self._tokens.seek((offsets[0] - own[-1]) * width)
                tokens = self._tokens.read_buffer(own[-1] * width)
                values = pa.Array.from_buffers(self._type, own[-1], [None, tokens])
                yield pa.record_batch(
                    [pa.LargeListArray.from_arrays(own, values)], schema=self.schema
                )


def _bytes_of(content: Content) -> pa.NativeFile:
    return content.mapped() if content.file.is_local else content.stored()
