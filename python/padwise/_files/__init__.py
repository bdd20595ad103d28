"""Finds and reads data files, for both Dataset and Stream."""

from padwise._files.file import RETRIES, File, Part, TokenLayout
from padwise._files.finding import find, find_tokens
from padwise._files.formats.text import notes_of
from padwise._files.options import ReadOptions, read_option
from padwise._files.paths import is_url
from padwise._files.reading import (
    can_map,
    counted_parts,
    is_mapped,
    parts,
    read,
    read_part,
    schema_of,
)
from padwise._files.secrets import without_secrets
from padwise._files.storage.stamp import checksum, stamp

__all__ = [
    "RETRIES",
    "File",
    "Part",
    "ReadOptions",
    "TokenLayout",
    "can_map",
    "checksum",
    "counted_parts",
    "find",
    "find_tokens",
    "is_mapped",
    "is_url",
    "notes_of",
    "parts",
    "read",
    "read_option",
    "read_part",
    "schema_of",
    "stamp",
    "without_secrets",
]
