"""Record batches in Arrow's IPC format: as bytes, or waiting in a nameless file."""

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
    """Write all batches, then read any. Those that were read outlive the spool."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file

    def write(self, batch: pa.RecordBatch) -> slice:
        start = self._file.tell()
        with pa.ipc.new_stream(self._file, batch.schema) as writer:
            writer.write_batch(batch)
        return slice(start, self._file.tell())

    def read(self, place: slice) -> pa.RecordBatch:
        return deserialize(self._mapped[place])

    @cached_property
    def _mapped(self) -> pa.Buffer:
        self._file.flush()
        return pa.py_buffer(mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ))


@contextmanager
def spool_in(folder: Path) -> Iterator[Spool]:
    with tempfile.TemporaryFile(dir=folder) as file:
        yield Spool(file)
