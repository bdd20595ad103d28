"""Says what a file is, when it is in no format that can be read."""

import re

from padwise._errors import DataError
from padwise._files._file import cut_off
from padwise._files.formats._json_text import first_text
from padwise._files.storage._content import Content

_REWRITE = "save the rows as Parquet, Arrow or JSON Lines"
_UNREADABLE = {
    b"version https://git-lfs": "a Git LFS pointer, not the data; run `git lfs pull`",
    b"PK\x03\x04": f"a zip archive; unpack it or, if it is not one of data files, {_REWRITE}",
    b"PARE": "encrypted Parquet; decrypt it with pyarrow and pass the table",
    b"FEA1": f"Feather version 1, which cannot hold lists; {_REWRITE}",
    b"\x93NUMPY": f"a NumPy array; {_REWRITE}",
}


def unreadable(content: Content) -> DataError:
    for magic, what in _UNREADABLE.items():
        if content.head.startswith(magic):
            return DataError(f"{content.file.name} is {what}")
    if text := first_text(content):
        return DataError(f"{content.file.name} {_what_else(text)}")
    return cut_off(content.file, "it is empty")


def _what_else(text: str) -> str:
    line = text.splitlines()[0]
    if text.startswith("<"):
        return "is a web page or XML, not data; use the address of the raw file"
    # A header of several names, or one over a list.
    if re.match(r'[\w" .:-]*([,;\t]\S|\r?\n"?\[)', text):
        return (
            f"looks like CSV (line 1 is {line[:60]!r}), where a list is only a string; "
            f"parse the lists, with json.loads for instance, and {_REWRITE}"
        )
    return (
        f"is not Arrow, Parquet or JSON Lines (line 1 starts {line[:40]!r}); "
        f"if it is text, tokenize it, and {_REWRITE}"
    )
