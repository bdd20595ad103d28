"""Views: which rows, in which order, joined how. They never change, and copy no token."""

from padwise._data.views._joining import joined
from padwise._data.views._projecting import plain, projected, with_columns, with_part
from padwise._data.views._source_view import SourceView
from padwise._data.views._view import CACHED_BATCH_BYTES, View
from padwise._data.views._zipped import Zipped

__all__ = [
    "CACHED_BATCH_BYTES",
    "SourceView",
    "View",
    "Zipped",
    "joined",
    "plain",
    "projected",
    "with_columns",
    "with_part",
]
