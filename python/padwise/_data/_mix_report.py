"""What a mix took from each of its sources."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

#: A source's key in a dict, or its place in a list.
Name = str | int


@dataclass(frozen=True)
class SourceReport:
    """What a mix took from one source."""

    __module__ = "padwise"

    rows: int
    #: None if the rows hold no tokens.
    tokens: int | None
    #: Of the tokens, or under `by="rows"` of the rows.
    share: float
    #: Its rows in the mix, over the rows that it has.
    passes: float


class Bookmark(NamedTuple):
    """Where a later mix goes on in a `Dataset`."""

    rows: int
    #: The rows read so far, by this mix and those before it.
    read: int
    #: Fixes the order of the pass that is under way.
    seed: int


@dataclass(frozen=True, repr=False)
class MixReport(Mapping[Name, SourceReport]):
    """A `SourceReport` for each source, by its name or number. It prints as a table."""

    __module__ = "padwise"

    _sources: dict[Name, SourceReport]
    #: Also of the sources that only earlier mixes had. None for a stream.
    _bookmarks: dict[Name, Bookmark] | None = field(default=None, compare=False)

    def __getitem__(self, name: Name) -> SourceReport:
        return self._sources[name]

    def __iter__(self) -> Iterator[Name]:
        return iter(self._sources)

    def __len__(self) -> int:
        return len(self._sources)

    def __repr__(self) -> str:
        table = [("source", "rows", "tokens", "share", "passes")]
        for name, it in self.items():
            shown = str(name) if str(name).isprintable() else repr(name)
            tokens = "" if it.tokens is None else f"{it.tokens:,}"
            table.append((shown, f"{it.rows:,}", tokens, f"{it.share:.2%}", f"{it.passes:.2f}"))
        first, *others = (max(map(len, cells)) for cells in zip(*table, strict=True))
        return "\n".join(
            "  ".join([name.ljust(first), *map(str.rjust, cells, others)]) for name, *cells in table
        )
