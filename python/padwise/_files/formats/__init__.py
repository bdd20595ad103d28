"""The file formats that can be read.

To add one, write a module with a `Format`, and list that format here.
"""

from padwise._files import filenames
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
#: The formats by name, in the order in which they are tried.
FORMATS: dict[str, Format] = {format.name: format for format in _ALL}
#: The formats that each value of the read option `format` stands for.
_NAMED: dict[str, list[Format]] = {
    "arrow": [ArrowFile(), ArrowStream()],
    "parquet": [Parquet()],
    "json": [JsonDocument(), JsonLines()],
    "jsonl": [JsonLines()],
    "csv": [Csv()],
    "tsv": [Csv()],
    "text": [PlainText()],
}


def format_of(content: Content) -> Format:
    """Returns the format of a file, or raises DataError if it has none that can be read.

    The first bytes decide, unless the file is named as CSV, TSV or text. Such a name gives way only
    to a format that is certain, so a .txt file that merely starts with "{" is still text.
    """
    file = content.file
    if file.layout:
        return FORMATS[FlatTokens.name]
    candidates = _NAMED[file.options.format] if file.options.format else FORMATS.values()
    found = [format for format in candidates if format.recognizes(content)]
    if file.options.format is None and filenames.is_document(file.name):
        found = [format for format in found if format.is_certain(content)]
    if not found or is_foreign(content):
        raise unreadable(content)
    if not found[-1].goes_by_name:
        return found[0]
    if file.options.given():
        # The options say that the name is right, whatever the text looks like.
        found = [format for format in found if not isinstance(format, JsonDocument | JsonLines)]
    return next(format for format in found if format.goes_by_name or format.is_certain(content))
