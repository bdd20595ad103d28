"""The formats that can be read. A new one is a module with a `Format`, and an entry here."""

from padwise._files.formats._arrow import ArrowFile, ArrowStream
from padwise._files.formats._format import Format
from padwise._files.formats._json import JsonDocument, JsonLines
from padwise._files.formats._parquet import Parquet
from padwise._files.formats._unreadable import unreadable
from padwise._files.storage._content import Content

#: In the order in which they are tried.
FORMATS: dict[str, Format] = {
    each.name: each for each in (Parquet(), ArrowFile(), ArrowStream(), JsonDocument(), JsonLines())
}


def format_of(content: Content) -> Format:
    for each in FORMATS.values():
        if each.recognizes(content):
            return each
    raise unreadable(content)


def sidecar_of(name: str) -> str | None:
    return next(filter(None, (each.sidecar_of(name) for each in FORMATS.values())), None)
