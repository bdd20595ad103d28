"""Finding and reading data files: the one reader behind both Dataset and Stream."""

from padwise._files._file import File, Part
from padwise._files._find import find
from padwise._files._read import is_mapped, parts, read, read_part, schema_of

__all__ = ["File", "Part", "find", "is_mapped", "parts", "read", "read_part", "schema_of"]
