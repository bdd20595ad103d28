"""Stores record batches in Arrow's IPC format, either as bytes or in a temporary file."""

import mmap
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import pyarrow as pa

from padwise._util.cached import cached_property


def serialize(batch: pa.RecordBatch) -> pa.Buffer:
    sink, options = pa.BufferOutputStream(), pa.ipc.IpcWriteOptions(allow_64bit=True)
    with pa.ipc.new_stream(sink, batch.schema, options=options) as writer:
        writer.write_batch(batch)
    return sink.getvalue()


def deserialize(stream: pa.Buffer) -> pa.RecordBatch:
    return pa.ipc.open_stream(stream).read_next_batch()


class Spool:
    """A temporary file that holds record batches.

    Write all batches before reading any, because the first read memory-maps the file. A batch that
    was read stays valid after the file is closed.
    """

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file

    def write(self, batch: pa.RecordBatch) -> slice:
        """Appends `batch`, and returns the byte range to pass to `read`."""
        start = self._file.tell()
        with pa.ipc.new_stream(self._file, batch.schema) as writer:
            writer.write_batch(batch)
        return slice(start, self._file.tell())

    def read(self, byte_range: slice) -> pa.RecordBatch:
        return deserialize(self._mapped[byte_range])

    @cached_property
    def _mapped(self) -> pa.Buffer:
        self._file.flush()
        return pa.py_buffer(mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ))


@contextmanager
def spool_in(folder: Path) -> Iterator[Spool]:
    with tempfile.TemporaryFile(dir=folder) as file:
        yield Spool(file)
