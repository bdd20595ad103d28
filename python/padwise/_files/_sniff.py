"""Telling formats apart by their first bytes."""

import json
import re
import struct

from padwise._errors import DataError
from padwise._files._content import Content
from padwise._files._file import Format, cut_off

_REWRITE = "save the rows as Parquet, Arrow or JSON Lines"
_UNREADABLE = {
    b"version https://git-lfs": "a Git LFS pointer, not the data; run `git lfs pull`",
    b"PK\x03\x04": f"a zip archive; unpack it or, if it is not one of data files, {_REWRITE}",
    b"PARE": "encrypted Parquet; decrypt it with pyarrow and pass the table",
    b"FEA1": f"Feather version 1, which cannot hold lists; {_REWRITE}",
    b"\x93NUMPY": f"a NumPy array; {_REWRITE}",
}


def format_of(content: Content) -> Format:
    head, name = content.head, content.file.name
    if head.startswith(b"PAR1"):
        return "parquet"
    if head.startswith(b"ARROW1"):
        return "arrow file"
    if head.startswith(b"\xff\xff\xff\xff") or _is_old_arrow_stream(head):
        return "arrow stream"
    for magic, what in _UNREADABLE.items():
        if head.startswith(magic):
            raise DataError(f"{name} is {what}")

    text = head.decode(encoding_of(head), "replace").lstrip("\ufeff \t\r\n")
    if not text and len(head) < 16 and not re.search(r"\.(nd)?jsonl?(\.\w+)?$", name, re.I):
        raise cut_off(content.file, "it is empty")  # only JSON Lines has an empty form
    if text.startswith("[") or _opens_indented_object(text):
        return "json"
    if not text or text.startswith("{"):
        return "json lines"
    raise DataError(f"{name} {_what_else(text)}")


def encoding_of(head: bytes) -> str:
    """JSON starts with ASCII, so its zero bytes give the encoding away even with no mark."""
    return json.detect_encoding(head)


def _is_old_arrow_stream(head: bytes) -> bool:
    """Before Arrow 0.15 a stream began with its schema's length, then a FlatBuffer's root."""
    if len(head) < 8:
        return False
    length, root = struct.unpack_from("<II", head)
    return bool(length % 4 == root % 4 == 0 and 0 < root <= 64 and root < length < 2**30)


def _opens_indented_object(text: str) -> bool:
    return re.match(r"\{[ \t]*[\r\n]", text) is not None


def _what_else(text: str) -> str:
    line = text.splitlines()[0]
    if text.startswith("<"):
        return "is a web page or XML, not data; use the address of the raw file"
    if re.match(
        r'[\w" .:-]*([,;\t]\S|\r?\n"?\[)', text
    ):  # a header of several names, or one over a list
        return (
            f"looks like CSV (line 1 is {line[:60]!r}), where a list is only a string; "
            f"parse the lists, with json.loads for instance, and {_REWRITE}"
        )
    return (
        f"is not Arrow, Parquet or JSON Lines (line 1 starts {line[:40]!r}); "
        f"if it is text, tokenize it, and {_REWRITE}"
    )
