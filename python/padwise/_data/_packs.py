"""What packing is asked for, and what it comes to."""

from dataclasses import dataclass
from typing import Any, Literal

from padwise._util import Integers, _arguments

Strategy = Literal["best_fit", "concat"]
Overflow = Literal["error", "split", "truncate", "drop"]


@dataclass(frozen=True)
class PackOptions:
    length: int
    strategy: Strategy = "best_fit"
    overflow: Overflow = "error"
    separator: int | None = None
    boundaries: bool | None = None
    drop_last: bool = False
    seed: int = 0

    def __post_init__(self) -> None:
        _arguments.choice("strategy", self.strategy, ("best_fit", "concat"))
        _arguments.choice("overflow", self.overflow, ("error", "split", "truncate", "drop"))
        _arguments.flag("drop_last", self.drop_last)
        boundaries = self.strategy == "best_fit" if self.boundaries is None else self.boundaries
        checked = {
            # The lengths of documents are stored as int32.
            "length": _arguments.integer("length", self.length, 1, 2**31 - 1),
            "separator": _arguments.optional_integer("separator", self.separator),
            "boundaries": _arguments.flag("boundaries", boundaries),
            "seed": _arguments.random_seed(self.seed),
        }
        for name, value in checked.items():
            object.__setattr__(self, name, value)


@dataclass(frozen=True)
class PackReport:
    """What packing kept.

    Attributes:
        rows_in: The documents.
        rows_out: The packs.
        tokens_in: Separators count too.
        tokens_dropped: By `overflow` or `drop_last`.
        fill: The tokens kept, over `rows_out * length`.

    Example:
        >>> padwise.Dataset({"input_ids": [[5], [6, 7]]}).pack(4).report
        PackReport(rows_in=2, rows_out=1, tokens_in=3, tokens_dropped=0, fill=0.75)
    """

    __module__ = "padwise"

    rows_in: int
    rows_out: int
    tokens_in: int
    tokens_dropped: int
    fill: float

    @classmethod
    def of(
        cls, rows_in: int, rows_out: int, tokens_in: int, kept: int, length: int
    ) -> "PackReport":
        fill = kept / (rows_out * length) if rows_out else 0.0
        return cls(rows_in, rows_out, tokens_in, tokens_in - kept, fill)


@dataclass(frozen=True)
class Packs:
    """The arrays are those of `Packs` in rust/core/src/view.rs."""

    offsets: Integers
    rows: Integers
    starts: Integers | None
    sizes: Integers
    options: PackOptions
    report: PackReport
    #: The columns of the source that are packed.
    names: tuple[str, ...]
    #: Of joined packs, the separator of each fragment. `options` then has the largest.
    separators: tuple[int | None, ...] | None = None

    def separators_of(self, fragments: int) -> tuple[int | None, ...]:
        return self.separators or (self.options.separator,) * fragments

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Pickles before version 3 hold the rules for each column too, which are now made anew.
        if "columns" in state:
            state["names"] = tuple(state.pop("columns"))
        # Older ones also hold the pieces of a pack that `drop_last` dropped.
        kept = slice(state["offsets"][-1])
        starts = None if state["starts"] is None else state["starts"][kept]
        vars(self).update(state, rows=state["rows"][kept], starts=starts)
