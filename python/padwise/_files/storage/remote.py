"""Reads a remote file, retrying after network failures and never mixing two versions of it."""

import functools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain
from typing import IO, Any

import fsspec

from padwise._files.file import File
from padwise._files.route import is_http
from padwise._files.storage import web
from padwise._files.storage.blocks import LARGEST_REQUEST, Blocks
from padwise._files.storage.filesystems import CHECK_VERSION, locate
from padwise._files.storage.retry import Replaced, Retry

#: The keys under which stores report a digest of the content. The modification time is not used,
#: because a time in seconds would miss a quick second write.
_DIGESTS = ("etag", "blob_id", "md5hash", "content-md5", "digest")


def described(file: File) -> tuple[int, list[str]]:
    """Returns the size that the store states now, and its digests of the content, if it has any."""
    filesystem, path = locate(file.url, file.storage_options)
    if file.name.startswith(("s3://", "s3a://")):
        # pyarrow tells an ETag only of an open file. Opening it fetches no data.
        with filesystem.fs.open_input_file(path) as handle:
            tag = handle.metadata().get("ETag")
            return handle.size(), [tag.decode()] if tag else []
    filesystem.invalidate_cache(path)
    info = filesystem.info(path)
    found = (str(value) for key, value in info.items() if value and key.lower() in _DIGESTS)
    return info["size"], sorted(found)


@contextmanager
def _open(file: File) -> Iterator[Any]:
    """Opens a remote file with fsspec, and keeps its file system alive meanwhile.

    The file system of an archive closes its files when it is garbage collected.
    """
    filesystem, path = locate(file.url, file.storage_options)
    with filesystem.open(path, "rb", cache_type="none") as handle:
        yield handle


def _require_same_reply(file: File, reply: web.Reply, size: int | None) -> None:
    """Raises if an HTTP reply comes from another version of the file. `size` is that file's."""
    headers = reply.headers
    # A server that generates its replies says that each was modified just now. Such a time does not
    # identify a version.
    time = headers.get("Last-Modified") != headers.get("Date") and headers.get("Last-Modified")
    tag = headers.get("ETag", "").removeprefix("W/")
    _require_same(file, size if size is not None and file.size else file.size, tag or time)


def _get_range(file: File, span: range) -> bytes | None:
    """Returns the bytes `span` of an HTTP file, or the first of them if the server sends fewer.

    Returns None if the server sends the whole file instead, and `span` is not its start.
    """
    with web.get(file.url, file.storage_options, span) as reply:
        data = reply.read(len(span) + reply.is_partial)
        if not (span.start and reply.is_partial):
            reply.require_data(data)
        # Some servers send a range with the status of a whole file, and the length of the range.
        is_bare_range = not reply.is_partial and reply.size == len(span)
        size = None if is_bare_range else reply.size
        if reply.is_html and reply.is_renamed and size not in (None, file.size):
            raise web.web_page()
        _require_same_reply(file, reply, size)
    if span.start and not (reply.is_partial or is_bare_range):
        return None
    stated = reply.span or span
    if stated.start != span.start or len(data) > len(stated):
        raise ValueError("the server sends other bytes than were asked for; download the file")
    if len(data) < (1 if reply.is_partial else len(span)):
        raise OSError(f"{len(data)} of {len(span)} bytes arrived from byte {span.start}")
    return data[: len(span)]


def _needs_asking(file: File) -> bool:
    """Returns whether it takes a request of its own to learn the file's version.

    An HTTP reply carries the version, and a file that is pinned to a commit cannot change.
    """
    return not (file.is_local or is_http(file.name) or file.route.is_pinned)


def note_version(file: File) -> None:
    """Records the file's version in its route, so that all workers expect the same one.

    Over HTTP there is nothing to do, because `serves_ranges` has already recorded it.
    """
    if _needs_asking(file):
        Retry(file.retries).run(file.name, lambda: _check_store(file))


def _check_store(file: File) -> None:
    """Asks the store for the file's size and version, and raises Replaced if either changed.

    This serves stores whose replies to reads cannot be inspected. A check after a read shows that
    the bytes came from the expected version.
    """
    size, digests = described(file)
    _require_same(file, size, " ".join(digests))


def _require_same(file: File, size: int, version: str | None) -> None:
    """Raises Replaced if the size or version has changed. The first version seen is recorded."""
    if size != file.size:
        raise Replaced("its size has changed; open it again")
    if not file.storage_options.get(CHECK_VERSION, True):
        return
    if version and file.route.versions.setdefault(file.name, version) != version:
        raise Replaced(
            "its content has changed; open it again or, if mirrors give one content different "
            f'ETags, set "{CHECK_VERSION}": False in storage_options'
        )


def serves_ranges(file: File) -> bool:
    """Returns whether the HTTP server sends byte ranges, by asking for the file's last byte."""
    return _get_range(file, range(file.size - 1, file.size)) is not None


def download(file: File, target: IO[bytes], retry: Retry) -> None:
    """Fetches an HTTP file that cannot be read in ranges."""

    def attempt() -> None:
        target.seek(0)
        target.truncate()
        with web.get(file.url, file.storage_options) as reply:
            chunks = reply.chunks()
            first = next(chunks, b"")
            reply.require_data(first)
            _require_same_reply(file, reply, reply.size)
            for chunk in chain([first], chunks):
                retry.check(file.name)
                target.write(chunk)
        if file.size and target.tell() != file.size:
            raise OSError(f"{target.tell()} bytes arrived, not {file.size}")

    retry.run(file.name, attempt)


class Connection:
    """Fetches ranges of one file. After a failure it reconnects and asks for that range again."""

    def __init__(self, file: File, retry: Retry) -> None:
        self.file = file
        self.blocks = Blocks(file, self._fetch)
        #: The error of the last failed fetch. It is kept because pyarrow's C++ readers may report
        #: it as damage to the file.
        self.failure: Exception | None = None
        self._retry = retry
        self._handle: Any = None
        self._opened = ExitStack()

    def _fetch(self, span: range) -> bytes:
        pieces = []
        try:
            while span:
                request = functools.partial(self._request, span[:LARGEST_REQUEST])
                pieces.append(self._retry.run(self.file.name, request))
                span = span[len(pieces[-1]) :]
        except Exception as error:
            self.failure = error
            raise
        return b"".join(pieces)

    def _request(self, span: range) -> bytes:
        """Returns the bytes `span`, or at least the first of them."""
        if not is_http(self.file.name):
            return self._read(span.start, len(span))
        if (data := _get_range(self.file, span)) is None:
            raise ValueError("the server has stopped sending ranges; open the file again")
        return data

    def _read(self, start: int, length: int) -> bytes:
        asks_store = _needs_asking(self.file)
        try:
            if self._handle is None:
                if asks_store:
                    _check_store(self.file)
                self._handle = self._opened.enter_context(_open(self.file))
            self._handle.seek(start)
            data: bytes = self._handle.read(length)
            if asks_store:
                _check_store(self.file)
            if len(data) != length:
                raise OSError(f"{len(data)} of {length} bytes arrived from byte {start}")
        except Exception:
            self._disconnect()
            raise
        return data

    def _disconnect(self) -> None:
        self._handle = None
        self._opened.close()

    def close(self) -> None:
        self.blocks.close()
        self._disconnect()


class RemoteFile(fsspec.spec.AbstractBufferedFile):  # type: ignore[misc]
    """Wraps a connection in a file object that pyarrow can read."""

    def __init__(self, connection: Connection) -> None:
        super().__init__(None, connection.file.name, cache_type="none", size=connection.file.size)
        self._blocks = connection.blocks

    def _fetch_range(self, start: int, end: int) -> bytes:
        return self._blocks.read(start, min(end, self.size))
