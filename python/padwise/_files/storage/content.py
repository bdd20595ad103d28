"""The bytes of one file, wherever it is and however it is compressed."""

import errno
import io
import lzma
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import chain
from typing import IO, Any

import pyarrow as pa

from padwise._errors import DataError
from padwise._files.file import File
from padwise._files.storage import remote
from padwise._files.storage.blocks import HEAD_BYTES, LARGEST_REQUEST
from padwise._files.storage.failures import explained
from padwise._files.storage.retry import Retry
from padwise._util.cached import cached_property

_BUFFER_BYTES = 2**20
_FAILURES = pa.ArrowException, OSError, MemoryError, EOFError, UnicodeError, lzma.LZMAError
_CODECS = {
    b"\x1f\x8b": "gzip",
    b"\x28\xb5\x2f\xfd": "zstd",
    b"\x50\x2a\x4d\x18": "zstd",  # The output of pzstd starts with a skippable frame.
    b"\x04\x22\x4d\x18": "lz4",
    b"BZh": "bz2",
    b"\xfd7zXZ\x00": "xz",
}


class Content:
    """Opens one file any number of times. All handles close when the `opened` block ends."""

    def __init__(self, file: File, retry: Retry, stack: ExitStack, copies: bool) -> None:
        self.file = file
        self._copies = copies
        self.connection: remote.Connection | None = None
        self._retry = retry
        self._stack = stack
        if not file.is_local and file.seekable:
            self.connection = remote.Connection(file, retry)
            stack.callback(self.connection.close)

    @cached_property
    def codec(self) -> str | None:
        """The name of the file's compression format, or None if it is not compressed."""
        # A flat token file is never taken as compressed, since its ids can look like any magic
        # bytes.
        head = b"" if self.file.layout else self._stored_head
        return next((codec for magic, codec in _CODECS.items() if head.startswith(magic)), None)

    @cached_property
    def head(self) -> bytes:
        """The first bytes, decompressed."""
        return self.stream().read(HEAD_BYTES) if self.codec else self._stored_head

    @cached_property
    def sidecar(self) -> "Content":
        if self.file.sidecar is None:
            raise DataError(f"{self.file.name} is one of a pair of files; give it its usual name")
        return self._stack.enter_context(opened(self.file.sidecar, self._retry, self._copies))

    def stream(self) -> pa.NativeFile:
        """Returns the decompressed bytes, to be read from start to end."""
        stream = self.stored()
        if not self.file.is_local:
            stream = pa.BufferedInputStream(stream, LARGEST_REQUEST)
        if self.codec == "xz":
            return pa.PythonFile(io.BufferedReader(_Xz(stream)), "r")
        return pa.CompressedInputStream(stream, self.codec) if self.codec else stream

    def text(self) -> pa.NativeFile:
        """Returns what `stream` does, converted to UTF-8 from the `encoding` of the options."""
        encoding = self.file.options.encoding or "utf-8"
        return pa.transcoding_input_stream(self.stream(), encoding, "utf-8")

    def seekable(self) -> pa.NativeFile:
        """Returns the decompressed bytes, to be read in any order. This may take a copy on disk."""
        return self._local(self._decompressed) if self.codec else self.stored()

    def mapped(self) -> pa.NativeFile:
        """Returns a local file's stored bytes, memory-mapped so that reads make no copy.

        A buffer that is read keeps the mapping alive, but holds no file descriptor open. If the
        file was opened with `copies`, it is not mapped after all.
        """
        if self._copies:
            return self.stored()
        with pa.memory_map(self.file.name) as mapping:
            buffer = mapping.read_buffer()
        require_unchanged(self.file)
        return pa.BufferReader(buffer)

    def stored(self) -> pa.NativeFile:
        """Returns the bytes as they are stored, not decompressed, to be read in any order."""
        if self.file.is_local:
            handle = self._local(self.file.name)
            require_unchanged(self.file)
            return handle
        if self.connection is None:
            return self._local(self._downloaded)
        return pa.PythonFile(remote.RemoteFile(self.connection), "r")

    def require_unchanged(self) -> None:
        """Raises DataError if a local file has changed, and so what was read may be new.

        A remote file needs no such call, because each of its replies is checked.
        """
        for file in (self.file, self.file.sidecar):
            if file and file.is_local:
                require_unchanged(file)

    def expect(self, ranges: Sequence[range], later: Iterable[range], readers: int = 1) -> None:
        """Announces reads, so that a remote file takes few requests. See `Blocks.expect`."""
        if self.connection and not self.codec:
            self.connection.blocks.expect(ranges, later, readers)

    @cached_property
    def _stored_head(self) -> bytes:
        return bytes(self.stored().read(HEAD_BYTES))

    @cached_property
    def _downloaded(self) -> str:
        with self._temporary() as copy:
            remote.download(self.file, copy, self._retry)
        return copy.name

    @cached_property
    def _decompressed(self) -> str:
        with self._temporary() as copy:
            shutil.copyfileobj(self.stream(), copy, _BUFFER_BYTES)
        return copy.name

    @contextmanager
    def _temporary(self) -> Iterator[IO[bytes]]:
        folder = self._stack.enter_context(tempfile.TemporaryDirectory(prefix="padwise-"))
        with open(os.path.join(folder, "copy"), "wb") as copy:
            yield copy

    def _local(self, path: str) -> pa.NativeFile:
        return self._stack.enter_context(pa.OSFile(path))


class _Xz(io.RawIOBase):
    """Decompresses one xz stream, or several that are concatenated.

    `LZMAFile` is not used, because it stops without an error at padding between streams, and at a
    later stream that is damaged.
    """

    def __init__(self, stored: pa.NativeFile) -> None:
        self._chunks = iter(lambda: stored.read(_BUFFER_BYTES), b"")
        self._decoder = lzma.LZMADecompressor()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while True:
            stored = b""
            if self._decoder.eof:
                rest = chain([self._decoder.unused_data], self._chunks)
                if not (stored := next(filter(None, (chunk.lstrip(b"\0") for chunk in rest)), b"")):
                    return 0
                self._decoder = lzma.LZMADecompressor()
            elif self._decoder.needs_input and not (stored := next(self._chunks, b"")):
                raise EOFError("the xz stream has no end mark")
            if data := self._decoder.decompress(stored, len(buffer)):
                buffer[: len(data)] = data
                return len(data)


def require_unchanged(file: File) -> None:
    """Raises DataError if a local file's size or modification time changed since it was found."""
    status = os.stat(file.name)
    if (status.st_size, status.st_mtime_ns) != (file.size, file.modified):
        raise DataError(f"{file.name} has changed since it was opened; open it again")


@contextmanager
def opened(file: File, retry: Retry | None = None, copies: bool = False) -> Iterator[Content]:
    """Opens a file for the length of a `with` block, and translates the errors raised there.

    A failure to decode becomes a DataError, and a failure to read is an OSError.

    A caller that may cancel the reads passes its own `retry`. With `copies`, nothing is mapped,
    since mapped rows change with their file, and end the process with SIGBUS if it is truncated.
    """
    with ExitStack() as stack:
        content = Content(file, retry or Retry(file.retries), stack, copies)
        try:
            yield content
        except _FAILURES as error:
            if failure := content.connection and content.connection.failure:
                raise failure from failure.__cause__
            # pyarrow also raises a bare OSError, with no errno, for bytes that it cannot decode.
            is_os_failure = isinstance(error, OSError) and (
                error.errno or type(error) is not OSError
            )
            if is_os_failure and getattr(error, "errno", None) != errno.ENOMEM:
                raise
            content.require_unchanged()
            raise explained(file, error) from None
        except Exception:
            # A reader that meets a change may take it for any kind of damage.
            content.require_unchanged()
            raise
        content.require_unchanged()
