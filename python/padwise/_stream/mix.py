"""The public `mix`, and the node that mixes streams.

Each rank or worker mixes its own share of every source.
"""

import math
import numbers
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa

from padwise import _native
from padwise._data.dataset import Dataset, view_of
from padwise._data.fragment import Patchwork
from padwise._data.mix import NO_LIMIT, Counts, MixOptions, mix_views, source_numbers
from padwise._data.mix_report import MixReport, SourceName
from padwise._data.source import Source
from padwise._data.source_view import SourceView
from padwise._errors import DataError
from padwise._schema.notes import is_same_schema
from padwise._stream.node import Context, Node, RowQueue, Window
from padwise._stream.policy import Policy
from padwise._stream.source import progress_of
from padwise._stream.stream import Stream
from padwise._util import arguments
from padwise._util.pickling import Picklable, Pickled

Data = TypeVar("Data", Dataset, Stream)

#: The core numbers the sources in 16 bits.
_MOST_SOURCES = 2**16
#: The rows of a stream are copied in blocks of this size.
_BLOCK_BYTES = 2**20


def mix(
    sources: Sequence[Data] | Mapping[str, Data],
    weights: Iterable[float] | Mapping[str, float],
    *,
    by: Literal["tokens", "rows"] = "tokens",
    size: int | None = None,
    seed: int = 0,
    source_column: str | None = None,
    after: MixReport | None = None,
) -> Data:
    """Returns the rows of several sources, interleaved in proportion to their weights.

    The proportions hold in every prefix of the result, and not only in the whole. The result's
    `report` says how much was taken from each source.

    Args:
        sources: A list or dict of `Dataset`s, which gives a view, or of `Stream`s.
        weights: A weight for each source, in a list or dict like `sources`. They need not add up
            to 1.
        by: Whether the weights, and `size`, count "tokens" or "rows".
        size: The size of the mix, over all ranks together. By default, it is the largest size for
            which no source has to be read twice.
        seed: Fixes the order in which each `Dataset` is read, which differs each time that the
            `Dataset` is repeated.
        source_column: The name of a column to add, with the number of each row's source.
        after: The report of an earlier mix of `Dataset`s. The new mix continues in each source
            where that mix stopped.

    Example:
        >>> web = padwise.Dataset({"input_ids": [[1] * 10] * 80})
        >>> books = padwise.Dataset({"input_ids": [[2] * 100] * 10})
        >>> mixed = padwise.mix({"web": web, "books": books}, {"web": 0.8, "books": 0.2})
        >>> mixed.report["web"].tokens, mixed.report["books"].tokens
        (800, 200)
    """
    named = _by_name("sources", sources)
    if not 0 < len(named) <= _MOST_SOURCES:
        raise ValueError(f"there must be 1 to {_MOST_SOURCES:,} sources, not {len(named):,}")
    if isinstance(weights, Mapping) != isinstance(sources, Mapping):
        raise TypeError("sources and weights must both be lists, or both be dicts")
    if not isinstance(source_column, str | None):
        raise TypeError(f"source_column must be a name, not {source_column!r}")
    options = MixOptions(
        tuple(named),
        _proportions(_by_name("weights", weights), list(named)),
        arguments.choice("by", by, ("tokens", "rows")),
        arguments.optional_integer("size", _whole(size), 1),
        arguments.random_seed(seed),
        source_column,
    )
    first, *others = named.values()
    if all(isinstance(source, Dataset) for source in named.values()):
        view, report = mix_views(list(map(view_of, named.values())), options, after)
        cache_dirs = (source._cache_dir for source in named.values())
        mixed = first._of(view, next(filter(None, cache_dirs), None))
        mixed._report = report
    elif all(isinstance(source, Stream) for source in named.values()):
        if after is not None:
            raise ValueError("after is for Datasets; a Stream goes on from a Loader's state")
        roots = tuple(source._root for source in named.values())
        mixed = first._derive(Mix(roots, options), *others)
    else:
        kinds = ", ".join(sorted({type(source).__name__ for source in named.values()}))
        raise TypeError(
            f"the sources must all be padwise.Dataset or all padwise.Stream, but are {kinds}; "
            "wrap each in one of these"
        )
    return mixed  # type: ignore[no-any-return]


def _by_name(what: str, values: Any) -> dict[SourceName, Any]:
    """Returns a list or a dict as a dict. The items of a list are named by their indices."""
    if isinstance(values, Mapping):
        return dict(values)
    if not isinstance(values, Sequence) and not getattr(values, "ndim", 0):
        raise TypeError(f"{what} must be a list or a dict, not a {type(values).__name__}")
    return dict(enumerate(values.tolist() if hasattr(values, "tolist") else values))


def _proportions(weights: dict[SourceName, Any], names: list[SourceName]) -> tuple[float, ...]:
    """Checks the weights, and returns them in the order of `names`, scaled to add up to 1."""
    if missing := [name for name in names if name not in weights]:
        raise ValueError(f"source {missing[0]!r} has no weight")
    if len(weights) > len(names):
        raise ValueError(
            f"weight {next(key for key in weights if key not in names)!r} has no source"
        )
    for name, weight in weights.items():
        if isinstance(weight, bool) or not isinstance(weight, numbers.Real):
            raise TypeError(f"the weight of source {name!r} must be a number, not {weight!r}")
        if not 0 <= float(weight) < math.inf:
            raise ValueError(f"the weight of source {name!r} must be 0 or more, not {weight}")
    if not (total := math.fsum(weights.values())):
        raise ValueError("all weights are 0")
    return tuple(float(weights[name]) / total for name in names)


def _whole(size: Any) -> Any:
    """Returns a whole float as an int, because people write 1e9 for a billion tokens."""
    return int(size) if isinstance(size, float) and size.is_integer() else size


#: The size of an imaginary row that follows the last row of a source. The mix ends when that row's
#: turn comes.
_END = np.ones(1, np.uint32)


@dataclass
class MixTally(Picklable):
    """What a mix has taken from one source. `tokens` is None if the source has none to count."""

    _pickled = Pickled("mix tally", "rows", "tokens", "passes", "rows_before", "tokens_before")

    rows: int = 0
    tokens: int | None = 0
    #: How many passes over the source are complete, and the rows and tokens in those passes.
    passes: int = 0
    rows_before: int = 0
    tokens_before: int | None = 0


@dataclass(frozen=True, eq=False)
class Mix(Node):
    _pickled = Pickled("mix stage", "options")

    options: MixOptions

    def identity(self, policy: Policy) -> dict[str, Any]:
        options = self.options
        spelled = options.weights, options.by, options.size, options.seed, options.source_column
        sources = [node.identity(policy) for node in self.inputs]
        return {"sources": sources, "stages": [f"mix{spelled!a}"]}

    def report(self, tallies: dict[Node, Any]) -> MixReport:
        own: list[MixTally] = tallies.get(self) or [MixTally() for _ in self.inputs]
        # The length of a source is known only once the first pass over it is complete.
        passes = [
            tally.rows * tally.passes / tally.rows_before
            if tally.passes
            else progress_of(node, tallies)
            for tally, node in zip(own, self.inputs, strict=True)
        ]
        return self.options.report(
            [tally.rows for tally in own], [tally.tokens for tally in own], passes
        )

    def windows(self, context: Context, cursor: Any) -> Iterator[Window]:
        options, share = self.options, context.share
        if context.policy.checks_size_of_mix:
            self._refuse_size_over_shares()
        context = replace(context, by_tokens=context.by_tokens or options.by == "tokens")
        cursors = list(cursor or [None] * len(self.inputs))
        inputs = [_MixInput(self, at, context, own) for at, own in enumerate(cursors)]
        context.tallies[self] = [source.tally for source in inputs]
        limit = NO_LIMIT
        if options.size is not None:
            limit = len(range(share.index, options.size, share.count))
        inputs, schema = [source for source in inputs if source.weight], None
        while sum(source.taken for source in inputs) < limit:
            sizes = [source.look_ahead() for source in inputs]
            if schema is None:
                schema = options.check_columns(
                    [
                        (source.number, source.schema)
                        for source in inputs
                        if source.schema is not None
                    ],
                    "map_batches(lambda batch: batch.select([...]))",
                )
            for source in inputs:
                cursors[source.number] = source.cursor
            cursor, weights = list(cursors), [source.weight for source in inputs]
            turns, counts = _native.interleave(
                sizes, weights, [source.taken for source in inputs], limit
            )
            if is_last := inputs[turns[-1]].schema is None:
                counts[turns[-1]], turns = 0, turns[:-1]
            if len(turns):
                taken = zip(inputs, counts, strict=True)
                runs = [run for source, count in taken if count for run in source.take(count)]
                fragments = [patchwork.with_implied(schema) for patchwork in _patchworks(runs)]
                order = np.argsort(np.argsort(turns, kind="stable"))
                yield Window(SourceView.of(Source(fragments, order)), cursor)
            if is_last:
                return

    def _refuse_size_over_shares(self) -> None:
        """Refuses a `size` over a share, which may be one rank's part or all that is wanted."""
        options = self.options
        for number, node in enumerate(self.inputs):
            shares = node.most_shares_made()
            if shares > 1 and options.weights[number] and options.size is not None:
                raise ValueError(
                    f"size counts all ranks together, but {options.label(number)} is one of "
                    f"{shares} shares already, so each would give the whole size; mix the whole "
                    "streams, and then give the mix to a Loader or call its shard()"
                )


class _Run(NamedTuple):
    """Consecutive rows that a mix has taken from one source."""

    name: str
    first_row: int
    batch: pa.RecordBatch
    is_whole_block: bool

    def joins(self, other: "_Run") -> bool:
        """Returns whether the runs have one schema, and are small enough to be copied again."""
        are_small = not (self.is_whole_block or other.is_whole_block)
        return are_small and is_same_schema(self.batch.schema, other.batch.schema)


def _patchworks(runs: list[_Run]) -> Iterator[Patchwork]:
    """Yields the runs in order, with neighbours joined where they can be.

    So the later stages get a few chunks for each window, however many sources there are.
    """
    start = 0
    for end, run in enumerate(runs, 1):
        if end < len(runs) and run.joins(runs[end]):
            continue
        joined, start = runs[start:end], end
        table = pa.Table.from_batches([own.batch for own in joined]).combine_chunks()
        places = [(own.name, own.first_row, len(own.batch)) for own in joined]
        yield Patchwork(table.to_batches(), joined[0].name, runs=places)


class _MixInput:
    """One source within a pass of a mix. The source is restarted as often as `size` needs."""

    def __init__(self, mix: Mix, number: int, context: Context, cursor: Any) -> None:
        self.number, self.weight = number, mix.options.weights[number]
        self._node, self._options, self._context = mix.inputs[number], mix.options, context
        self.tally = MixTally(*cursor["tally"]) if cursor else MixTally()
        self._label = f"what the mix read of {mix.options.label(number)}"
        #: The schema of the rows that `look_ahead` found. It is None when those have all been
        #: taken, and stays None once the source has ended.
        self.schema: pa.Schema | None = None
        #: The sizes and the tokens of those rows, without the ones that have been taken.
        self._sizes = _END
        self._tokens: Counts | None = None
        #: The copies of those rows, the copy that is being taken from, and its next row.
        self._blocks: Iterator[pa.RecordBatch] = iter(())
        self._block: pa.RecordBatch | None = None
        self._at = 0
        has_ended = cursor is not None and cursor["from"] is None
        self._queue = None if has_ended else self._open(cursor and cursor["from"])

    def _open(self, cursor: Any) -> RowQueue:
        context = self._context
        if passes := self.tally.passes:
            # The epoch is kept small, since `datasets` adds it to an epoch of its own.
            epoch = _native.mix([self._options.seed, context.epoch, passes]) % 2**31
            context = replace(context, epoch=epoch)
        return RowQueue(self._node, context, cursor)

    @property
    def taken(self) -> int:
        """How much the mix has taken from this source, in the unit that the weights count."""
        return self.tally.rows if self._options.by == "rows" else self.tally.tokens or 0

    @property
    def cursor(self) -> dict[str, Any]:
        tally = self.tally
        counts = [tally.rows, tally.tokens, tally.passes, tally.rows_before, tally.tokens_before]
        return {"from": self._queue and self._queue.cursor, "tally": counts}

    def look_ahead(self) -> Counts:
        """Returns the size of each of the next rows: its tokens, or 1 in a mix by rows."""
        while self._queue and self._queue.at_end:
            self._end_pass()
        if self._queue is None:
            return _END
        if self.schema is None:
            view = next(self._queue.ahead())
            self.schema, self._blocks = view.schema, view.batches(_BLOCK_BYTES)
            tokens = self._options.tokens(view, self.number, self._context.policy.minds_padding)
            self._tokens = None if tokens is None else tokens.astype(np.uint32)
            counted = self._tokens if self._options.by == "tokens" else None
            self._sizes = np.ones(len(view), np.uint32) if counted is None else counted
        return self._sizes

    def _end_pass(self) -> None:
        """Records a complete pass over the source, and starts another if the mix has a `size`."""
        tally, options, share = self.tally, self._options, self._context.share
        has_no_tokens = options.by == "tokens" and tally.tokens == tally.tokens_before
        if tally.rows == tally.rows_before or has_no_tokens:
            problem = f"{options.label(self.number)} has no {options.by}"
            if share.count > 1:
                problem += (
                    f" for share {share.index} of {share.count}; each rank or worker needs some"
                )
            raise DataError(problem)
        tally.passes += 1
        tally.rows_before, tally.tokens_before = tally.rows, tally.tokens
        self._queue = None if options.size is None else self._open(None)

    def take(self, rows: int) -> list[_Run]:
        """Consumes the next rows, and returns them as runs of copied blocks.

        They are copied so that a window of the mix does not keep the windows of all its sources
        alive. A whole block is copied at once, since a window may take only a few of its rows.
        """
        assert self._queue is not None
        runs, tally, end = [], self.tally, self.tally.rows + rows
        while tally.rows < end:
            if self._block is None or self._at == len(self._block):
                self._block, self._at = self._numbered(next(self._blocks)), 0
            batch = self._block.slice(self._at, end - tally.rows)
            runs.append(_Run(self._label, tally.rows, batch, len(batch) == len(self._block)))
            self._at += len(batch)
            tally.rows += len(batch)
        if (tokens := self._tokens) is None:
            tally.tokens = None
        else:
            tally.tokens = (tally.tokens or 0) + int(tokens[:rows].sum())
            self._tokens = tokens[rows:]
        self._queue.advance(rows)
        self._sizes = self._sizes[rows:]
        if not len(self._sizes):
            self.schema, self._blocks, self._block = None, iter(()), None
        return runs

    def _numbered(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        """Returns `batch` with the source's number in `source_column`, if that option is set."""
        if (name := self._options.source_column) is None:
            return batch
        return batch.append_column(name, source_numbers(np.full(len(batch), self.number)))
