"""Tells a damaged file from a sound one that meets a limit, such as a lack of memory.

pyarrow shows the difference only in the text of its errors.
"""

import errno
import re
from contextlib import suppress
from pathlib import Path

import pyarrow as pa

from padwise._errors import DataError, escaped
from padwise._files.file import File, cut_off

_OUT_OF_MEMORY = re.compile(
    r"out of memory|alloc of size|bad_alloc|cannot allocate|allocation error"
)
#: An allocation of this many bytes can only come from a damaged length field.
_ABSURD_SIZE = 2**40


def explained(file: File, error: BaseException) -> Exception:
    """Returns the error to show the user for `error`, which was raised while reading `file`."""
    detail = str(error).strip().partition("\n")[0]
    words = detail.lower()
    if isinstance(error, UnicodeError) and file.options.encoding:
        return DataError(
            f"{file.name} is not {file.options.encoding} text ({detail}); give the encoding that "
            "it was saved with"
        )
    if "memory mapping file failed" in words:
        return _cannot_map(file, detail)
    if "frame requires too much memory" in words:
        return DataError(
            f"{file.name} was compressed with a zstd window of over 128 MiB, which pyarrow does "
            "not read; unpack it with `zstd -d --long=31`"
        )
    size = re.search(r"of size (-?\d+)", words)
    if size and not 0 <= int(size[1]) < _ABSURD_SIZE:
        return cut_off(file, detail)
    if isinstance(error, MemoryError) or _OUT_OF_MEMORY.search(words):
        return MemoryError(
            f"there is not enough memory to read {escaped(file.name)} "
            f"({escaped(detail) or 'none is left'}); "
            "give Dataset a cache_dir or fewer columns, or use padwise.Stream"
        )
    if isinstance(error, pa.ArrowNotImplementedError | pa.ArrowCapacityError):
        return DataError(
            f"{file.name} holds what pyarrow {pa.__version__} cannot read ({detail}); "
            "upgrade pyarrow or, if no other reader opens it, copy or write it again"
        )
    return cut_off(file, detail)


def most_mappings() -> int | None:
    """Returns how many memory mappings the system allows a process, or None if it does not say."""
    with suppress(OSError, ValueError):
        return int(Path("/proc/sys/vm/max_map_count").read_text())
    return None


def _cannot_map(file: File, detail: str) -> OSError:
    if "allocate" not in detail:
        return OSError(escaped(f"{file.name} cannot be mapped ({detail}); copy it to a local disk"))
    most = most_mappings()
    limit = f"the {most:,} mappings of vm.max_map_count" if most else "its mappings"
    return OSError(
        errno.ENOMEM,
        f"{escaped(file.name)} cannot be mapped, since this process has used up {limit}, or its "
        "address space; raise that limit, or use padwise.Stream, which can also save fewer shards",
    )
