"""Plans a mix of views from the lengths of their rows."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, Literal, TypeVar

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from padwise import _native
from padwise._data.checksums import checksum, view_checksum
from padwise._data.inputs import open_columns
from padwise._data.join import joined
from padwise._data.mix_report import Bookmark, MixReport, SourceName, SourceReport
from padwise._data.padding import real_lengths, seems_padded
from padwise._data.project import with_part
from padwise._data.source import member
from padwise._data.view import View
from padwise._errors import DataError
from padwise._schema.roles import Column, main_column
from padwise._schema.types import Leaf, is_list, list_lengths, offsets_of, storage_array
from padwise._schema.unify import unify_schemas
from padwise._util import Integers
from padwise._util.pickling import Picklable, Pickled
from padwise._util.threads import Prefetcher, ThreadGroup

T = TypeVar("T")

#: Row numbers or token counts. They have 32 bits because planning holds both for every row.
Counts = NDArray[np.uint32]
_MAX_COUNT = 2**32 - 1
NO_LIMIT = 2**63
#: More threads would gain little, and each thread holds a source's whole order while it works.
_THREADS = 2
_ROWS_SUMMED_AT_ONCE = 1024
#: The most values of one row that go into a checksum.
_VALUES_SAMPLED = 4096


@dataclass(frozen=True)
class MixOptions(Picklable):
    _pickled = Pickled("mix options", "names", "weights", "by", "size", "seed", "source_column")

    names: tuple[SourceName, ...]
    #: The weight of each source. The weights add up to 1.
    weights: tuple[float, ...]
    by: Literal["tokens", "rows"]
    size: int | None
    seed: int
    source_column: str | None

    def label(self, number: int) -> str:
        """Returns the name of a source as error messages give it."""
        return f"source {self.names[number]!r}"

    def check_columns(self, schemas: Sequence[tuple[int, pa.Schema]], chooser: str) -> pa.Schema:
        """Raises an error if the sources' schemas conflict, or already have `source_column`.

        `chooser` is the call that chooses the columns of a source.
        """
        remedy = f"keep only the columns that agree, by calling {chooser} on each source"
        schema = unify_schemas(((self.label(number), own) for number, own in schemas), remedy)
        if self.source_column in schema.names:
            raise DataError(
                f"the sources have a column {self.source_column!r} already; "
                "give source_column another name"
            )
        return schema

    def tokens(self, view: View, number: int, minds_padding: bool = True) -> NDArray[Any] | None:
        """Returns the number of tokens in the main column of each row of source `number`.

        With `by="rows"`, a source does not need a token column. The result is then None if it has
        none. With `minds_padding`, stored padding is not taken for tokens.
        """
        try:
            main = main_column(view.columns)
        except DataError as error:
            if self.by == "rows":
                return None
            raise DataError(f'{self.label(number)}: {error}; or mix with by="rows"') from None
        tokens = _nested_tokens(view, main) if main.token_depth else view.token_counts(main)
        if minds_padding and seems_padded(view, main):
            if self.by == "tokens":
                raise DataError(
                    f"{self.label(number)} is stored with padding, which would count towards its "
                    'weight; tokenize without padding, or mix with by="rows"'
                )
            tokens = real_lengths(view, main)
        if max(len(view), tokens.max(initial=0)) > _MAX_COUNT:
            raise DataError(f"{self.label(number)} has 2**32 rows, or tokens in a row; split it")
        return tokens.astype(np.min_scalar_type(tokens.max(initial=0)))

    def report(
        self,
        rows: Sequence[int],
        tokens: Sequence[int | None],
        passes: Sequence[float],
        bookmarks: dict[SourceName, Bookmark] | None = None,
    ) -> MixReport:
        amounts = rows if self.by == "rows" else [count or 0 for count in tokens]
        total = max(sum(amounts), 1)
        sources = map(SourceReport, rows, tokens, (amount / total for amount in amounts), passes)
        return MixReport(dict(zip(self.names, sources, strict=True)), bookmarks)


def _nested_tokens(view: View, column: Column) -> Integers:
    """Returns the total tokens of each row of nested lists. `[[5, 6], [7]]` has 3."""
    counts = []
    for piece in view.pieces():
        lists = member(view.array(column.leaf.path[0], piece), column.leaf.path)
        bounds = np.arange(len(lists) + 1)
        for _ in range(column.token_depth + 1):
            bounds = offsets_of(list_lengths(lists))[bounds]
            lists = storage_array(lists).flatten()
        counts.append(np.diff(bounds))
    return np.concatenate(counts)


def source_numbers(numbers: Iterable[int]) -> pa.Array:
    """Returns the numbers of sources as the array that `source_column` holds."""
    return pa.array(numbers, pa.int32())


def mix_views(
    views: Sequence[View], options: MixOptions, after: MixReport | None
) -> tuple[View, MixReport]:
    """Returns a view that interleaves the rows of `views` by weight, and its report.

    With `after`, each source continues from where that earlier mix stopped.
    """
    for number, view in enumerate(views):
        if not len(view):
            raise DataError(f"{options.label(number)} has no rows")
    options.check_columns(list(enumerate(view.schema for view in views)), "select_columns([...])")
    earlier = _bookmarks(options, after)

    def open_source(number: int) -> _LineUp:
        return _LineUp(views[number], options, number, earlier.get(options.names[number]))

    plan, reach = None, 1
    while plan is None:
        sources = list(_on_threads(open_source, range(len(views))))
        plan, reach = _turns(sources, options, reach), 8 * reach
    turns, counts = plan
    tokens = [source.finish(count) for source, count in zip(sources, counts, strict=True)]
    firsts = list(accumulate(map(len, views), initial=0))
    positions = _native.take_in_turn(turns, [source.rows for source in sources], firsts)
    bookmarks = earlier | {options.names[source.number]: source.bookmark for source in sources}
    del sources

    mixed = joined(views).reordered(positions)
    if options.source_column is not None:
        numbers = open_columns({options.source_column: source_numbers(range(len(views)))})
        mixed = with_part(mixed, numbers.reordered(turns.astype(np.int64)))
    passes = [count / len(view) for count, view in zip(counts, views, strict=True)]
    return mixed, options.report(counts, tokens, passes, bookmarks)


def _on_threads(function: Callable[[Any], T], items: Iterable[Any]) -> Iterator[T]:
    """Yields `map(function, items)`. On Ctrl-C, it does not wait for the calls to finish."""
    with ThreadGroup() as group:
        yield from Prefetcher(
            group, (item for item in items), function, limit=_THREADS, threads=_THREADS
        )


def _bookmarks(options: MixOptions, after: MixReport | None) -> dict[SourceName, Bookmark]:
    """Checks `after`, and returns where that earlier mix stopped in each source."""
    if after is None:
        return {}
    if not isinstance(after, MixReport) or after._bookmarks is None:
        raise TypeError("after must be the report of an earlier mix of Datasets")
    if after._bookmarks.keys().isdisjoint(options.names):
        raise ValueError(f"after knows none of these sources, only {list(after._bookmarks)}")
    return after._bookmarks


def _checksums(view: View, tokens: NDArray[Any] | None) -> dict[str, str]:
    """Returns checksums that tell the order of the rows from another, however they are stored.

    They cover the lengths of all rows and the ids of a few or, without ids, a few whole rows.
    """
    if tokens is None:
        return {name: _sampled(view, leaf) for name, leaf in view.fields.items()}
    ids = _sampled(view, main_column(view.columns).leaf)
    lengths = [checksum(tokens[at : at + 2**20]) for at in range(0, len(tokens), 2**20)]
    return {"": checksum(ascii([ids, lengths]).encode())}


def _sampled(view: View, leaf: Leaf) -> str:
    def read_cell(view: View, position: int) -> dict[str, Any]:
        cell = storage_array(member(view.array(leaf.path[0], [position]), leaf.path))
        while is_list(cell.type):
            cell = storage_array(cell.flatten())
        if leaf.is_numeric:
            values = cell.to_numpy(zero_copy_only=False)[:: len(cell) // _VALUES_SAMPLED + 1]
            return {"": checksum(values.astype("<f8").tobytes())}
        return {"": cell.to_pylist()}

    return view_checksum(view, read_cell)


class _LineUp:
    """The rows that a mix may read from one view, in the order in which it would read them."""

    def __init__(
        self, view: View, options: MixOptions, number: int, bookmark: Bookmark | None
    ) -> None:
        self.number, self._seed, self._len = number, options.seed, len(view)
        self.weight = options.weights[number]
        self.bookmark = bookmark or Bookmark(len(view), 0, 0)
        if self.bookmark.rows != len(view):
            raise ValueError(
                f"{options.label(number)} has {len(view):,} rows, but had {self.bookmark.rows:,} "
                "in the earlier mix; give it another name to start it anew"
            )
        self.rows: Counts = np.empty(0, np.uint32)
        #: The token count of each row of the view or, after `line_up`, of each row in `rows`.
        self.tokens = options.tokens(view, number)
        self._checksums = _checksums(view, self.tokens)
        if not self._can_go_on():
            raise ValueError(
                f"{options.label(number)} has other rows than in the earlier mix, or another "
                "order, so some would repeat and others be skipped; pass it as it was then, "
                "or give it another name to start it anew"
            )
        counted = self.tokens if options.by == "tokens" else None
        self.total = len(view) if counted is None else int(counted.sum(dtype=np.int64))
        self.longest = 1 if counted is None else int(counted.max())
        self._is_counted = counted is not None
        if not self.total:
            raise DataError(f"{options.label(number)} has no tokens")

    def _can_go_on(self) -> bool:
        """Returns whether the rows are those of the bookmark, or no pass over them is under way."""
        earlier = self.bookmark.checksums
        if earlier is None or self.bookmark.read % self._len == 0:
            return True
        common = earlier.keys() & self._checksums.keys()
        return bool(common) and all(earlier[name] == self._checksums[name] for name in common)

    def line_up(self, amount: float, may_repeat: bool) -> None:
        """Sets `rows` to the next shuffled rows, enough to exceed `amount` tokens or rows.

        Unless `may_repeat` is true, they go no further than the end of the current pass. One extra
        row follows the last pass. A mix reaches that row only if it would have to repeat the
        source.
        """
        first, read = divmod(self.bookmark.read, self._len)
        passes = int(amount // self.total) + 1 + bool(read) if may_repeat else 1
        key = self._seed, self.number
        rows = _native.shuffled_passes(self._len, key, first, passes, self._seed_of(first))[read:]
        tokens = None if self.tokens is None else self.tokens[rows]
        enough = int(amount)
        if tokens is not None and self._is_counted:
            starts = np.arange(0, len(tokens), _ROWS_SUMMED_AT_ONCE)
            sums = np.add.reduceat(tokens, starts, dtype=np.int64).cumsum()
            enough = (int(sums.searchsorted(enough, "right")) + 1) * _ROWS_SUMMED_AT_ONCE
        self.rows = rows[: enough + 1]
        self.tokens = None if tokens is None else tokens[: enough + 1]

    def compact(self) -> None:
        """Copies the arrays, so that the large ones that `line_up` sliced can be freed.

        Call this on the main thread of the mix, because memory that a pool thread allocates is slow
        to go back to the system.
        """
        self.rows = self.rows.copy()
        self.tokens = None if self.tokens is None else self.tokens.astype(np.uint32)

    def _seed_of(self, number: int) -> int:
        """Returns the seed of pass `number`. A pass that an earlier mix began keeps its seed."""
        if number * self._len < self.bookmark.read:
            return self.bookmark.seed
        return _native.mix([self._seed, self.number, number])

    def finish(self, count: int) -> int | None:
        """Moves the bookmark past `count` rows, and returns the number of tokens in them."""
        read, tokens, self.tokens = self.bookmark.read + count, self.tokens, None
        self.bookmark = Bookmark(self._len, read, self._seed_of(read // self._len), self._checksums)
        return None if tokens is None else int(tokens[:count].sum(dtype=np.int64))


def _turns(
    sources: Sequence[_LineUp], options: MixOptions, reach: int
) -> tuple[NDArray[np.uint16], list[int]] | None:
    """Returns the source of each row of the mix, and the number of rows that each source gives.

    A source is lined up to at most `reach` times its share beyond that share. Otherwise one long
    row would have a tiny source repeated millions of times in vain. The result is None if that
    was too little.
    """
    # The slack is three of the longest rows: a source always stays within two rows of its share,
    # and the last row may go past the size.
    slack = 3 * max(source.longest for source in sources)
    most = options.size or min(
        (source.total + slack) / source.weight for source in sources if source.weight
    )
    may_repeat = options.size is not None

    def own_slack(source: _LineUp) -> float:
        near = reach * (source.weight * most + 3 * source.longest)
        return min(slack, near) if may_repeat else slack

    lined_up = _on_threads(
        lambda source: source.line_up(source.weight * most + own_slack(source), may_repeat), sources
    )
    for source, _ in zip(sources, lined_up, strict=True):
        source.compact()
    ones = np.ones(
        max(len(source.rows) for source in sources) if options.by == "rows" else 0, np.uint32
    )
    sizes: list[Any] = [
        ones[: len(source.rows)] if options.by == "rows" else source.tokens for source in sources
    ]
    limit = options.size or NO_LIMIT
    turns, counts = _native.interleave(sizes, options.weights, [0] * len(sources), limit)
    for source, count in zip(sources, counts, strict=True):
        # The last row may be the extra one, whose length must not have decided any turn.
        if count >= len(source.rows) - 1 and own_slack(source) < slack:
            return None
    if options.size is None:
        # The mix stopped at the extra row that follows a source's pass, so that row is removed.
        counts[turns[-1]] -= 1
        turns = turns[:-1]
    return turns, counts
