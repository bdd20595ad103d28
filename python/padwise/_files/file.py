"""What the readers agree on: a file, a part of one, and the errors they share."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote

import numpy as np

from padwise._errors import DataError
from padwise._files.paths import is_url
from padwise._files.route import Route, is_http
from padwise._util import arguments
from padwise._util.messages import columns_option
from padwise._util.pickling import Picklable, Pickled, PublicObject

#: A failed read is tried again this many times, unless the user says otherwise.
RETRIES = 5

_PARTS_A_FILE = 32
_LARGEST_PART = 64 * 2**20


@dataclass(frozen=True)
class TokenLayout(Picklable):
    """How the user says that a flat file of token ids is to be read."""

    _pickled = Pickled("token layout", "dtype", "separator", "length")

    dtype: str | None
    separator: int | None
    length: int | None

    @classmethod
    def checked(cls, dtype: Any, separator: object, length: object) -> "TokenLayout":
        name = None
        if dtype is not None:
            with suppress(TypeError):
                found = np.dtype(str(dtype).removeprefix("torch.") if _is_named(dtype) else dtype)
                name = found.name if found.kind in "iu" and found.byteorder != ">" else None
            if name is None:
                raise ValueError(
                    f'dtype must be a little-endian integer type, such as "uint16", not {dtype!r}'
                )
        return cls(
            name,
            arguments.optional_integer("separator", separator),
            arguments.optional_integer("length", length, 1),
        )


def _is_named(dtype: object) -> bool:
    """Whether it is one of torch or of Arrow, which NumPy knows only by name."""
    return type(dtype).__module__.startswith(("torch", "pyarrow"))


@dataclass(frozen=True)
class File(Picklable):
    """A file as it was when it was found."""

    _pickled = Pickled(
        "file",
        "name",
        "size",
        "modified",
        "rows",
        "seekable",
        "storage_options",
        "sidecar",
        "layout",
        "checksum",
        "route",
        "retries",
    )

    name: str
    """An absolute path, or a URL without its secrets."""
    size: int
    modified: int | None = None
    """Nanoseconds. Known for local files."""
    rows: int | None = None
    """Known where a manifest records it."""
    seekable: bool = True
    """False behind an HTTP server that only sends whole files."""
    storage_options: Mapping[str, Any] = field(default_factory=dict, compare=False, repr=False)
    sidecar: "File | None" = None
    """The second file of a format that has one."""
    layout: TokenLayout | None = None
    """Set for a flat file of tokens, whose bytes need not show what it is."""
    checksum: str | None = None
    """Known where a manifest records it."""
    route: Route = field(default=Route(), compare=False, repr=False)
    retries: int = field(default=RETRIES, compare=False, repr=False)
    """How many times in a row a failed read of it is tried again."""

    @property
    def url(self) -> str:
        """To open it by, and never to show."""
        return self.route.url(self.name)

    @property
    def whole_size(self) -> int:
        return self.size + (self.sidecar.size if self.sidecar else 0)

    @property
    def is_local(self) -> bool:
        return not is_url(self.name)


@dataclass(frozen=True)
class Part:
    """Consecutive rows of a file, which can be read without reading the others."""

    file: File
    size: int
    rows: int | None = None
    first_row: int | None = None
    format: str | None = None
    """The name of the format. None for a file that is read whole."""
    span: range | None = None
    """Row groups of Parquet, batches of an Arrow file, bytes otherwise."""

    @classmethod
    def whole(cls, file: File) -> "Part":
        return cls(file, file.size, file.rows, first_row=0)


class MissingFiles(PublicObject, DataError, FileNotFoundError):  # type: ignore[misc]
    """A set of files is incomplete or empty. That is both bad data and a missing file."""

    _pickled = Pickled("missing files", "args")


def readable(name: str, piece: str) -> str:
    """A piece of `name` as its author spelled it. Only HTTP escapes names."""
    return unquote(piece) if is_http(name) else piece


def part_size(file: File) -> int:
    """Small enough for one file to feed many readers, large enough to be worth opening it."""
    return max(1, min(file.size // _PARTS_A_FILE, _LARGEST_PART))


def runs(sizes: Sequence[int], target: int) -> Iterator[range]:
    """Cuts `sizes` into consecutive runs, each ending once it reaches `target`."""
    start = total = 0
    for stop, size in enumerate(sizes, 1):
        total += size
        if total >= target or stop == len(sizes):
            yield range(start, stop)
            start, total = stop, 0


def cut_off(file: File, detail: str) -> DataError:
    return DataError(f"{file.name} is cut off or damaged ({detail}); copy or write it again")


def require_rows(file: File, expected: int | None, rows: int) -> None:
    if expected is not None and rows != expected:
        raise cut_off(file, f"{rows:,} rows were read where {expected:,} were written")


def require_in_file(file: File, wanted: Sequence[str] | None, present: Sequence[str]) -> None:
    for name in present if wanted is None else wanted:
        if name not in present:
            raise DataError(
                f"{file.name} has no column {name!r}; "
                f"set {columns_option()} to some of {list(present)[:50]}"
            )
        if present.count(name) > 1:
            raise DataError(
                f"{file.name} has several columns named {name!r}; "
                f"leave them out with {columns_option()}"
            )
