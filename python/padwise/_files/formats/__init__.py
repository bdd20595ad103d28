"""The formats that can be read. A new one is a module with a `Format`, and an entry here."""

from padwise._files.formats.arrow import ArrowFile, ArrowStream
from padwise._files.formats.csv import Csv
from padwise._files.formats.flat_tokens import FlatTokens
from padwise._files.formats.format import Format
from padwise._files.formats.json import JsonDocument, JsonLines
from padwise._files.formats.megatron import Megatron
from padwise._files.formats.parquet import Parquet
from padwise._files.formats.text import PlainText
from padwise._files.formats.unreadable import is_foreign, unreadable
from padwise._files.storage.content import Content

_BINARY = FlatTokens(), Megatron(), Parquet(), ArrowFile(), ArrowStream()
_ALL = *_BINARY, JsonDocument(), JsonLines(), Csv(), PlainText()
#: In the order in which they are tried.
FORMATS: dict[str, Format] = {each.name: each for each in _ALL}


def format_of(content: Content) -> Format:
    if content.file.layout:
        return FORMATS[FlatTokens.name]
    found = [each for each in FORMATS.values() if each.recognizes(content)]
    if not found or is_foreign(content):
        raise unreadable(content)
    if found[-1].goes_by_name:
        return next(each for each in found if each.goes_by_name or each.is_certain(content))
    return found[0]
