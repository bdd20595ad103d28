"""A stream as `save` takes it: rows that can be read again from any one, and a key for them."""

from collections.abc import Generator
from typing import Any

from padwise import _save
from padwise._data.view import CACHED_BATCH_BYTES
from padwise._stream.node import Context, Node, Share
from padwise._stream.policy import CURRENT
from padwise._stream.source import sources_of
from padwise._util.threads import ThreadGroup


def savable(root: Node, epoch: int, tallies: dict[Node, Any]) -> _save.Savable:
    def read(start: _save.Position) -> Generator[_save.Piece, None, None]:
        skip = start.offset
        with ThreadGroup() as threads:
            context = Context(threads, epoch, Share(), tallies, is_saving=True)
            for window in root.windows(context, start.cursor):
                for positions in window.view.pieces(
                    CACHED_BATCH_BYTES, min(skip, len(window.view))
                ):
                    first = _save.Position(window.cursor, positions.start)
                    yield _save.Piece(window.view.take(positions), first)
                skip = 0

    def key() -> object:
        return [root.identity(CURRENT), epoch, [node.stamp() for node in root.walk()]]

    is_cheap = all(source.data.has_cheap_stamp for source in sources_of(root))
    return _save.Savable(read, key, is_cheap)
