"""Reaching URLs: the file system for each, and reads that outlast a failing network."""

import functools
import os
from collections.abc import Mapping
from typing import IO, Any

import fsspec

from padwise._files._file import File
from padwise._files.storage._retry import Retry

_LARGEST_REQUEST = 4 * 2**20  # also the most that a failure makes us fetch again

# `datasets` users write S3 options the way s3fs and boto name them.
_S3_OPTIONS = {
    "key": "access_key",
    "aws_access_key_id": "access_key",
    "secret": "secret_key",
    "aws_secret_access_key": "secret_key",
    "token": "session_token",
    "aws_session_token": "session_token",
    "anon": "anonymous",
    "endpoint_url": "endpoint_override",
    "region_name": "region",
}


def is_http(url: str) -> bool:
    return url.startswith(("http://", "https://"))


def locate(url: str, options: Mapping[str, Any]) -> tuple[Any, str]:
    """The fsspec file system that serves `url`, and the path within it."""
    scheme, _, path = url.partition("://")
    if scheme in ("s3", "s3a"):
        flat = {**options, **options.get("client_kwargs", {})}
        flat.pop("client_kwargs", None)
        settings = tuple((_S3_OPTIONS.get(key, key), value) for key, value in flat.items())
        return _s3(os.getpid(), path.partition("/")[0], _Settings(settings)), path
    if is_http(url):
        # Sizes and ranges must count the stored bytes, not a compressed reply.
        headers = {**options.get("headers", {}), "Accept-Encoding": "identity"}
        return fsspec.filesystem("http", **{**options, "headers": headers}), url
    filesystem, path = fsspec.core.url_to_fs(url, **options)
    return filesystem, path


class _Settings(tuple[tuple[str, Any], ...]):
    """Hashable even when a value, such as `proxy_options`, is a dict."""

    def __hash__(self) -> int:
        return hash(repr(self))


@functools.lru_cache(maxsize=16)
def _s3(process: int, bucket: str, settings: _Settings) -> Any:
    """Cached by process, because a forked child must not share its parent's connections."""
    from fsspec.implementations.arrow import ArrowFSWrapper
    from pyarrow import fs

    options = dict(settings)
    if endpoint := os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL"):
        options.setdefault("endpoint_override", endpoint)
    if not options.get("region") and not options.get("endpoint_override"):
        options["region"] = fs.resolve_s3_region(bucket)
    return ArrowFSWrapper(fs.S3FileSystem(**options), skip_instance_cache=True)


def _open(file: File, **how: Any) -> Any:
    filesystem, path = locate(file.name, file.storage_options)
    return filesystem.open(path, "rb", **how)


def serves_ranges(file: File) -> bool:
    """Whether the HTTP server can send the end of the file alone."""
    with _open(file, cache_type="none") as handle:
        try:
            handle.seek(file.size - 1)
            handle.read(1)
        except ValueError:
            return False
    return True


def download(file: File, target: IO[bytes], retry: Retry) -> None:
    """Fetches a file that cannot be read in ranges."""

    def attempt() -> None:
        target.seek(0)
        target.truncate()
        with _open(file, block_size=0) as handle:
            while chunk := handle.read(_LARGEST_REQUEST):
                retry.check(file.name)
                target.write(chunk)
        if file.size and target.tell() != file.size:
            raise OSError(f"{target.tell()} bytes arrived, not {file.size}")

    retry.run(file.name, attempt)


class Connection:
    """Fetches ranges of one file. After a failure it reconnects and asks for that range again."""

    def __init__(self, file: File, retry: Retry) -> None:
        self.file = file
        self.failure: Exception | None = None
        """Kept because a reader in C++ may report it as damage to the file."""
        self._retry = retry
        self._handle: Any = None

    def fetch(self, start: int, stop: int) -> bytes:
        requests = (
            functools.partial(self._request, at, min(_LARGEST_REQUEST, stop - at))
            for at in range(start, stop, _LARGEST_REQUEST)
        )
        try:
            return b"".join(self._retry.run(self.file.name, request) for request in requests)
        except Exception as error:
            self.failure = error
            raise

    def _request(self, start: int, length: int) -> bytes:
        try:
            if self._handle is None:
                self._handle = _open(self.file, cache_type="none")
                self._handle.seek(0, os.SEEK_END)
                if self._handle.tell() != self.file.size:
                    raise ValueError("its size has changed since it was found")
            self._handle.seek(start)
            data: bytes = self._handle.read(length)
            if len(data) != length:
                raise OSError(f"{len(data)} of {length} bytes arrived from byte {start}")
        except Exception:
            self.close()
            raise
        return data

    def close(self) -> None:
        handle, self._handle = self._handle, None
        if handle is not None:
            handle.close()


class RemoteFile(fsspec.spec.AbstractBufferedFile):  # type: ignore[misc]
    """A connection as the file object that pyarrow reads."""

    def __init__(self, connection: Connection) -> None:
        super().__init__(None, connection.file.name, cache_type="none", size=connection.file.size)
        self._connection = connection

    def _fetch_range(self, start: int, end: int) -> bytes:
        return self._connection.fetch(start, min(end, self.size))
