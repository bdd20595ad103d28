"""Finding and reading data files: the one reader behind both Dataset and Stream."""

from padwise._files._file import File, Part
from padwise._files._find import find
from padwise._files._read import is_mapped, parts, read, read_part, schema_of, with_same_columns
from padwise._files._size import parse_size

__all__ = [
    "File",
    "Part",
    "find",
    "is_mapped",
    "parse_size",
    "parts",
    "read",
    "read_part",
    "schema_of",
    "with_same_columns",
]
