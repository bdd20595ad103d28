"""Finding and reading data files: the one reader behind both Dataset and Stream."""

from padwise._files._file import File, Part
from padwise._files._find import find
from padwise._files._read import (
    RETRIES,
    can_map,
    counted_parts,
    is_mapped,
    parts,
    read,
    read_part,
    schema_of,
    warn_of_lost_boundaries,
)
from padwise._files.storage._stamp import stamp

__all__ = [
    "RETRIES",
    "File",
    "Part",
    "can_map",
    "counted_parts",
    "find",
    "is_mapped",
    "parts",
    "read",
    "read_part",
    "schema_of",
    "stamp",
    "warn_of_lost_boundaries",
]
