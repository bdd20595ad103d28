"""A stream as `save` takes it: rows that can be read again from any one, and a key for them."""

from collections.abc import Generator, Iterator
from itertools import chain, islice
from typing import Any

from padwise import _save
from padwise._data.source_view import SourceView
from padwise._data.view import CACHED_BATCH_BYTES
from padwise._stream.map import Map
from padwise._stream.node import CannotResume, Context, Node, Share, Window
from padwise._stream.pack import Pack
from padwise._stream.policy import CURRENT
from padwise._stream.source import StreamSource, sources_of
from padwise._stream.tokenize import Tokenize
from padwise._util.threads import ThreadGroup, thread_count


def savable(root: Node, epoch: int, tallies: dict[Node, Any]) -> _save.Savable:
    def read(start: _save.RowAddress) -> Generator[_save.Portion, None, None]:
        skip, bulk_threads = start.offset, _bulk_threads(root)
        with ThreadGroup() as threads:
            context = Context(
                threads, epoch, Share(), tallies, is_saving=True, bulk_threads=bulk_threads
            )
            for window in _windows_from(root, context, start.cursor):
                yield from _portions(window, skip, is_copy=isinstance(root, Pack))
                skip = 0

    def key() -> object:
        return [root.identity(CURRENT), epoch, [node.stamp() for node in root.walk()]]

    is_cheap = all(source.data.has_cheap_stamp for source in sources_of(root))
    return _save.Savable(read, key, is_cheap)


def _windows_from(root: Node, context: Context, cursor: Any) -> Iterator[Window]:
    """Yields the windows from `cursor` on, or none if a changed function has left no row there.

    The save then starts afresh. Other errors are raised, since they may be temporary, and must not
    cost the finished shards.
    """
    try:
        windows = root.windows(context, cursor)
        first = list(islice(windows, 1))
    except CannotResume:
        return
    yield from chain(first, windows)


def _bulk_threads(root: Node) -> int:
    """Returns the value for `Context.bulk_threads`. Only tokenizing gives many threads work."""
    nodes = list(root.walk())
    if not all(isinstance(node, StreamSource | Tokenize | Map | Pack) for node in nodes):
        return 0
    stages = (node for node in nodes if isinstance(node, Tokenize))
    return max((thread_count(stage.num_threads) for stage in stages), default=1)


def _portions(window: Window, skip: int, is_copy: bool) -> Iterator[_save.Portion]:
    """Yields the window's rows but the first `skip`. Packs were copied out when they were made."""
    view, start = window.view, _save.RowAddress(window.cursor)
    if is_copy and isinstance(view, SourceView) and not skip:
        for chunk, row in zip(view.source.chunks, view.source.starts.tolist(), strict=False):
            yield _save.Portion(chunk, start.after(row))
        return
    for positions in view.pieces(CACHED_BATCH_BYTES, min(skip, len(view))):
        yield _save.Portion(view.take(positions), start.after(positions.start))
