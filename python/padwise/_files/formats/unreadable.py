"""Says what a file is, when it is in no format that can be read."""

import re

from padwise._errors import DataError
from padwise._files import filenames
from padwise._files.file import cut_off
from padwise._files.formats.json_text import first_text
from padwise._files.options import TABLES, read_option
from padwise._files.storage.content import Content
from padwise._files.storage.web import HTML_PAGE
from padwise._util.messages import option

_REWRITE = "save the rows as Parquet, Arrow or JSON Lines"
LFS_POINTER = b"version https://git-lfs"
_UNREADABLE = {
    LFS_POINTER: "a Git LFS pointer, not the data; run `git lfs pull`",
    b"PK\x03\x04": f"a zip archive; unpack it or, if it is not one of data files, {_REWRITE}",
    b"PARE": "encrypted Parquet; decrypt it with pyarrow and pass the table",
    b"FEA1": f"Feather version 1, which cannot hold lists; {_REWRITE}",
    b"TNTIDX\0\0": "an index of fairseq or early Megatron; convert it to today's MMIDIDX",
    b"\x93NUMPY": "a NumPy array",
}


def is_foreign(content: Content) -> bool:
    """Returns whether the first bytes show an unreadable format, whatever the file's name says."""
    is_binary = b"\0" in content.head and content.head.startswith(tuple(_UNREADABLE))
    # Lines of HTML may be a corpus, but they are no table.
    is_page = content.file.named_format in TABLES and HTML_PAGE.match(content.head) is not None
    return is_binary or is_page or content.head.startswith(LFS_POINTER)


def lists_in_csv(line: str) -> str:
    """Returns the problem and its remedy for a CSV file of lists whose first line is `line`."""
    return (
        f"looks like CSV (line 1 is {line[:60]!r}), where a list is only a string; "
        f"parse the lists, with json.loads for instance, and {_REWRITE}"
    )


def unreadable(content: Content) -> DataError:
    """Returns the error for a file in no readable format, with a guess at what the file is."""
    name = content.file.name
    flat = option("open it with padwise.Dataset.from_tokens", "give --row-end or --row-length")
    for magic, what in _UNREADABLE.items():
        if content.head.startswith(magic):
            other = (
                f"; if it holds token ids, {flat}, or else {_REWRITE}" if "NumPy" in what else ""
            )
            return DataError(f"{name} is {what}{other}")
    if (format := content.file.options.format) and content.head:
        return DataError(f'{name} does not have the format "{format}"; give another, or none')
    if filenames.is_flat_tokens(name) and content.head:
        return DataError(
            f"{name} is not Arrow, Parquet or JSON Lines, and has no Megatron index beside it; "
            f"if it holds bare token ids, {flat}"
        )
    if text := first_text(content):
        return DataError(f"{name} {_what_else(text)}")
    return cut_off(content.file, "it is empty")


def _what_else(text: str) -> str:
    line = text.splitlines()[0]
    as_text = read_option(format="text", sample_by="document")
    if text.startswith("<"):
        return (
            "is a web page or XML, not data; use the address of the raw file or, to make a row of "
            f"it, pass {as_text}"
        )
    if re.search(r'[,;\t\n]"?\[\d', text):
        return lists_in_csv(line)
    return (
        f"is not Arrow, Parquet or JSON Lines (line 1 starts {line[:40]!r}); "
        f"if it is a table, pass {read_option(format='csv')}, and if it is text, pass {as_text}, "
        'or there "line" or "paragraph", and tokenize it'
    )
