"""Fetches from a web server, and refuses each reply that is not what was asked for."""

import io
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import pyarrow as pa
from fsspec.asyn import reset_lock, sync

from padwise._files import filenames
from padwise._files.storage.blocks import LARGEST_REQUEST
from padwise._files.storage.filesystems import locate, require_content
from padwise._files.storage.retry import NotTheFile

#: pyarrow's codec for each Content-Encoding.
_CODECS = {"gzip": "gzip", "x-gzip": "gzip", "deflate": "gzip", "br": "brotli", "zstd": "zstd"}
_CONTENT_RANGE = re.compile(r"bytes[ =](\d+)-(\d+)/(\d+|\*)")
HTML_PAGE = re.compile(rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype html|html[\s>])")
_MARKUP = re.compile(
    rb"(?i)(\xef\xbb\xbf)?\s*<(!|\?xml|(html|head|body|meta|link|title|script|style|iframe|form"
    rb"|div|span|center|table|font|h[1-6]|a|b|br|p)[\s/>])"
)
_SIGN_IN = re.compile(r"(?i)((log|sign)[-_]?[io]n|sso|auth|authorize)(\.(php|html?|aspx?|jsp))?")
_HTML = ("text/html", "application/xhtml+xml")

# A forked child inherits fsspec's event loop, but not the thread that runs it. Newer versions of
# fsspec make a new loop by themselves, but `datasets` may pin one that would hang.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=reset_lock)


class _Body(io.RawIOBase):
    """The body of a response as it arrives, not decoded."""

    def __init__(self, response: Any, loop: Any) -> None:
        self._content, self._loop = response.content, loop

    def readable(self) -> bool:
        return True

    def read(self, size: int = -1) -> bytes:
        return bytes(sync(self._loop, self._read, size))

    async def _read(self, size: int) -> bytes:
        pieces = []
        while size and (piece := await self._content.read(size)):
            pieces.append(piece)
            size -= len(piece)
        return b"".join(pieces)


class Reply:
    """The reply to one GET."""

    def __init__(self, response: Any, loop: Any) -> None:
        self._response = response
        self.headers = response.headers
        self.is_html = response.content_type in _HTML
        self.has_next_page = "next" in " ".join(map(str, _relations(response))).lower().split()
        asked = response.history[0].url if response.history else response.url
        self._asked, self._reached = _last_name(asked), _last_name(response.url)
        #: Whether a redirect led to another name, and not just to another host or folder.
        self.is_renamed = self._reached != self._asked
        self._body: Any = _Body(response, loop)
        encoding = self.headers.get("Content-Encoding", "").lower()
        self._is_encoded = encoding in _CODECS
        if self._is_encoded:
            self._body = pa.CompressedInputStream(pa.PythonFile(self._body, "r"), _CODECS[encoding])
        elif any(codec in encoding for codec in (*_CODECS, "compress")):
            raise NotTheFile(f"its reply is encoded as {encoding!r}; download it first")
        stated = _CONTENT_RANGE.fullmatch(self.headers.get("Content-Range", ""))
        self.is_partial = response.status == 206 or bool(stated)
        #: The bytes of the file that the reply says it holds.
        self.span = range(int(stated[1]), int(stated[2]) + 1) if stated else None
        #: The size of the whole file, if the reply gives it.
        self.size: int | None = int(stated[3]) if stated and stated[3] != "*" else None
        if not (self.is_partial or self._is_encoded):
            self.size = response.content_length

    def read(self, size: int) -> bytes:
        """Returns the next `size` decoded bytes, or fewer if the body ends."""
        return bytes(self._body.read(size))

    def chunks(self) -> Iterator[bytes]:
        """Yields the whole body, decoded. Raises OSError if it can be seen to be incomplete."""
        size = 0
        while chunk := self.read(LARGEST_REQUEST):
            size += len(chunk)
            yield chunk
        if self._is_encoded and not self._response.content.total_bytes:
            raise OSError("no bytes arrived")
        if self.is_partial and size != self.size:
            raise OSError(f"only a part of {size} bytes arrived")

    def require_data(self, start: bytes) -> None:
        """Raises NotTheFile if the body, which begins with `start`, is a page for a browser.

        The type alone does not show that, since scripts also send data as text/html. Nor does the
        body alone, since a text file may hold HTML.
        """
        if self.is_html:
            is_text = filenames.text_extension(self._asked) is not None
            is_page = bool(_MARKUP.match(start)) or (self.is_renamed and is_text)
        else:
            is_in_doubt = self.is_renamed or "Content-Type" not in self.headers
            is_page = is_in_doubt and bool(HTML_PAGE.match(start))
        if is_page or (self.is_renamed and _SIGN_IN.fullmatch(self._reached)):
            raise web_page()


def web_page() -> NotTheFile:
    return NotTheFile(
        "the server sent a web page in its place, such as one for signing in; give credentials in "
        "storage_options, use the address of the raw file, or download it first"
    )


@contextmanager
def get(url: str, options: Mapping[str, Any], span: range | None = None) -> Iterator[Reply]:
    """Asks for the bytes `span` of `url`, or for all of it, through the session of fsspec."""
    filesystem, path = locate(url, options)
    settings = filesystem.kwargs | {
        "auto_decompress": False,
        "raise_for_status": require_content,
    }
    if span is not None:
        settings["headers"] = {**settings["headers"], "Range": f"bytes={span[0]}-{span[-1]}"}

    async def request() -> Any:
        session = await filesystem.set_session()
        return await session.get(filesystem.encode_url(path), **settings)

    response = sync(filesystem.loop, request)
    try:
        yield Reply(response, filesystem.loop)
    finally:
        filesystem.loop.call_soon_threadsafe(response.close)


def _relations(response: Any) -> list[Any]:
    """Returns the relation of each link in the Link headers."""
    try:
        return [link.get("rel") for link in response.links.values()]
    except ValueError:
        return []


def _last_name(url: Any) -> str:
    return str(url.path).removesuffix("/index.html").rstrip("/").rpartition("/")[2]
