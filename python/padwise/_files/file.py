"""The types and errors that all file formats share, such as a file and a part of one."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from padwise._errors import DataError
from padwise._files import filenames
from padwise._files.options import ReadOptions
from padwise._files.paths import is_url
from padwise._files.route import Route
from padwise._util import arguments
from padwise._util.messages import columns_option
from padwise._util.pickling import Picklable, Pickled, PublicObject

#: A failed read is tried again this many times, unless the user says otherwise.
RETRIES = 5

_PARTS_A_FILE = 32
_LARGEST_PART = 64 * 2**20
_NO_OPTIONS = ReadOptions()

#: The key, the Arrow type and the value of each column that the names of a file's folders give.
Partition = tuple[tuple[str, str, int | str | None], ...]


@dataclass(frozen=True)
class TokenLayout(Picklable):
    """The user's options for reading a flat file of token ids."""

    _pickled = Pickled("token layout", "dtype", "separator", "length")

    dtype: str | None
    separator: int | None
    length: int | None

    @classmethod
    def checked(cls, dtype: Any, separator: object, length: object) -> "TokenLayout":
        """Returns the layout for the user's arguments, or raises if one of them is invalid."""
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
    """Returns whether `dtype` is a torch or Arrow type, which NumPy knows only by its name."""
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
        "options",
        "partition",
        "keeps_index",
        "strict_csv",
    )

    #: An absolute path, or a URL without its secrets.
    name: str
    size: int
    #: The modification time in nanoseconds. It is known only for local files.
    modified: int | None = None
    #: The number of rows, if a manifest records it.
    rows: int | None = None
    #: False if the file is on an HTTP server that only sends whole files.
    seekable: bool = True
    storage_options: Mapping[str, Any] = field(default_factory=dict, compare=False, repr=False)
    #: The second file of a format that has two, such as the `.bin` beside Megatron's `.idx`.
    sidecar: "File | None" = None
    #: How to read a flat file of tokens, whose bytes need not show its format. None for any other
    #: file.
    layout: TokenLayout | None = None
    #: The checksum of the stored bytes, if a manifest records it.
    checksum: str | None = None
    route: Route = field(default=Route(), compare=False, repr=False)
    #: How many times in a row a failed read of this file is tried again.
    retries: int = field(default=RETRIES, compare=False, repr=False)
    options: ReadOptions = _NO_OPTIONS
    partition: Partition = ()
    #: Whether a named pandas index is read without being asked for. `find` turns this on.
    keeps_index: bool = False
    #: Whether a CSV file is refused if it may lack a header or have stray quotes in its only
    #: column, and whether "NA" among numbers is a missing value. `find` turns this on.
    strict_csv: bool = False

    def __fspath__(self) -> str:
        """Lets a file that was found stand wherever a path does, with all that is known of it."""
        return self.name

    @property
    def url(self) -> str:
        """The URL that opens the file. It may hold secrets, so messages show `name` instead."""
        return self.route.url(self.name)

    @property
    def named_format(self) -> str | None:
        """The `format` of the options or else, by the extension, "csv", "tsv", "text" or None."""
        extension = filenames.text_extension(self.name, self.url)
        return self.options.format or ("text" if extension == "txt" else extension)

    @property
    def whole_size(self) -> int:
        """The size in bytes of the file and its sidecar together."""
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
    #: The name of the format, or None if it is found out when the part is read.
    format: str | None = None
    #: What the part covers: row groups of Parquet, batches of an Arrow file, rows of a Megatron
    #: pair, and bytes in other formats. None stands for the whole file.
    span: range | None = None

    @classmethod
    def whole(cls, file: File) -> "Part":
        return cls(file, file.size, file.rows, first_row=0)


class MissingFiles(PublicObject, DataError, FileNotFoundError):  # type: ignore[misc]
    """A set of files is incomplete or empty. That is both bad data and a missing file."""

    _pickled = Pickled("missing files", "args")


def part_size(file: File) -> int:
    """Returns the number of bytes that a part of `file` should have.

    A part is small enough for one file to feed many readers, and large enough to be worth opening
    the file for.
    """
    return max(1, min(file.size // _PARTS_A_FILE, _LARGEST_PART))


def runs(sizes: Sequence[int], target: int) -> Iterator[range]:
    """Yields consecutive ranges of indices into `sizes`, each ending once it sums to `target`.

    For the sizes `[3, 3, 5, 1]` and a target of 5, the ranges hold `[0, 1]`, `[2]` and `[3]`.
    """
    start = total = 0
    for stop, size in enumerate(sizes, 1):
        total += size
        if total >= target or stop == len(sizes):
            yield range(start, stop)
            start, total = stop, 0


def cut_off(file: File, detail: str) -> DataError:
    """Returns the error for a truncated or damaged file."""
    return DataError(f"{file.name} is cut off or damaged ({detail}); copy or write it again")


def require_rows(file: File, expected: int | None, rows: int) -> None:
    if expected is not None and rows != expected:
        raise cut_off(file, f"{rows:,} rows were read where {expected:,} were written")


def require_in_file(file: File, wanted: Sequence[str] | None, present: Sequence[str]) -> None:
    """Raises DataError unless each wanted column occurs exactly once. None wants all columns."""
    counts = Counter(present)
    for name in present if wanted is None else wanted:
        if name not in counts:
            raise DataError(
                f"{file.name} has no column {name!r}; "
                f"set {columns_option()} to some of {list(present)[:50]}"
            )
        if counts[name] > 1:
            raise DataError(
                f"{file.name} has several columns named {name!r}; "
                f"leave them out with {columns_option()}"
            )
