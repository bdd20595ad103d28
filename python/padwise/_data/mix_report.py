"""What a mix took from each of its sources."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from padwise._util.pickling import Picklable, Pickled

#: A source's key in a dict, or its index in a list.
SourceName = str | int


@dataclass(frozen=True)
class SourceReport(Picklable):
    """What a mix took from one source.

    Attributes:
        rows: The number of rows taken, including repeats.
        tokens: The number of tokens in those rows, or None if the source has no token column.
        share: The source's fraction of the mix's tokens or, with `by="rows"`, of its rows.
        passes: The number of rows taken, divided by the number of rows in the source.

    Example:
        >>> web = padwise.Dataset({"input_ids": [[5, 6]] * 4})
        >>> padwise.mix({"web": web}, {"web": 1}, size=12).report["web"]
        SourceReport(rows=6, tokens=12, share=1.0, passes=1.5)
    """

    __module__ = "padwise"
    _pickled = Pickled("source report", "rows", "tokens", "share", "passes")

    rows: int
    tokens: int | None
    share: float
    passes: float


@dataclass(frozen=True)
class Bookmark(Picklable):
    """The point in a `Dataset` at which a later mix continues."""

    _pickled = Pickled("bookmark", "rows", "read", "seed", "checksums")

    #: The length of the dataset, which must be the same in the later mix.
    rows: int
    #: The rows read so far, by this mix and those before it.
    read: int
    #: The seed that fixes the order of the current pass.
    seed: int
    #: These tell the dataset's order from another, by column. Older reports have None.
    checksums: dict[str, str] | None = None


@dataclass(frozen=True, repr=False)
class MixReport(Picklable, Mapping[SourceName, SourceReport]):
    """A `SourceReport` for each source, by its name or number. It prints as a table.

    Example:
        >>> data = padwise.Dataset({"input_ids": [[5, 6]] * 6})
        >>> padwise.mix([data, data], [3, 1]).report
        source  rows  tokens   share  passes
        0          6      12  75.00%    1.00
        1          2       4  25.00%    0.33
    """

    __module__ = "padwise"
    _pickled = Pickled("mix report", "_sources", "_bookmarks")

    _sources: dict[SourceName, SourceReport]
    #: The bookmark of each source, including sources that only earlier mixes had. A mix of streams
    #: has None.
    _bookmarks: dict[SourceName, Bookmark] | None = field(default=None, compare=False)

    def __getitem__(self, name: SourceName) -> SourceReport:
        return self._sources[name]

    def __iter__(self) -> Iterator[SourceName]:
        return iter(self._sources)

    def __len__(self) -> int:
        return len(self._sources)

    def __repr__(self) -> str:
        table = [("source", "rows", "tokens", "share", "passes")]
        for name, source in self.items():
            shown = str(name) if str(name).isprintable() else repr(name)
            tokens = "" if source.tokens is None else f"{source.tokens:,}"
            table.append(
                (shown, f"{source.rows:,}", tokens, f"{source.share:.2%}", f"{source.passes:.2f}")
            )
        first, *others = (max(map(len, cells)) for cells in zip(*table, strict=True))
        return "\n".join(
            "  ".join([name.ljust(first), *map(str.rjust, cells, others)]) for name, *cells in table
        )
