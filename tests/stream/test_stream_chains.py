"""Random chains of `Stream` operations give the rows that plain lists do.

A shuffle or a shard changes how the source is read, and so what every earlier stage is given. A
chain therefore holds all the shards of its stream, and a `Promise` of what they give together.
"""

import itertools
import math
import pickle
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import pyarrow as pa
import pytest

import chain_reference as model
from chain_reference import Chain, DatasetChain, counted, flat, projected, seeded_run, spelled
from padwise import DataError, Dataset, Stream, mix

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@dataclass(frozen=True)
class Promise:
    """What holds of a stream in whatever order, and in however many shards, it is read."""

    # `is_possible` says whether a row can occur.
    is_possible: Callable
    # `tokens` counts the tokens that can occur, other than separators.
    tokens: Counter
    # `rows` lists the rows that can occur, and is None once packing has made them unknown.
    rows: list | None
    gives_every_row: bool = False
    most_lost_in_a_shard: float = 0
    may_repeat: bool = False
    is_mixed: bool = False

    @classmethod
    def of(cls, rows):
        known = counted(rows)
        tokens = without_separators(map(model.tokens_of, rows))
        return cls(lambda row: counted([row]) <= known, tokens, rows, gives_every_row=True)

    def packed(self, options):
        tokens, lost = self.tokens, self.most_lost_in_a_shard
        if self.rows is None:
            is_possible = partial(model.has_shape, options=options)
            if options["strategy"] == "best_fit" and options["overflow"] != "split":
                lost = math.inf
        else:
            is_possible = model.pack_test(self.rows, options)
            tokens = without_separators(model.pieces_of(self.rows, options))
        if options["strategy"] == "concat" and options["drop_last"]:
            lost += options["length"] - 1
        return Promise(is_possible, tokens, None, False, lost, self.may_repeat, self.is_mixed)

    @classmethod
    def mixed(cls, promises, size, column):
        def is_possible(row):
            if column is None:
                return any(promise.is_possible(row) for promise in promises)
            (own,) = projected([row], row.keys() - {column})
            return row[column] in range(len(promises)) and promises[row[column]].is_possible(own)

        rows = None
        if all(promise.rows is not None for promise in promises):
            rows = flat(promise.rows for promise in promises)
        tokens = sum((promise.tokens for promise in promises), Counter())
        may_repeat = size is not None or any(promise.may_repeat for promise in promises)
        return cls(is_possible, tokens, rows, False, math.inf, may_repeat, is_mixed=True)

    def check(self, shards):
        rows = flat(shards)
        if self.gives_every_row:
            assert counted(rows) == counted(self.rows)
        assert list(itertools.filterfalse(self.is_possible, rows)) == []
        tokens = without_separators(map(model.tokens_of, rows))
        assert tokens.keys() <= self.tokens.keys()
        assert self.may_repeat or tokens <= self.tokens
        assert (self.tokens - tokens).total() <= self.most_lost_in_a_shard * len(shards)


def without_separators(documents):
    return Counter(token for token in flat(documents) if token[0] not in model.SEPARATORS)


def is_kept(ids, modulus):
    return sum(ids) % modulus != 1


def keep_some(batch, modulus):
    mask = [is_kept(ids, modulus) for ids in batch["input_ids"].to_pylist()]
    return batch.filter(pa.array(mask, pa.bool_()))


def read(stream):
    return flat(batch.to_pylist() for batch in stream.batches())


class StreamChain(Chain):
    """All the shards of a `Stream`, beside the rows that each must give."""

    STEPS: ClassVar = {"shuffle": 3, "shard": 2, "pack": 4, "mix": 3, "reopen": 2, "pickle": 1}

    def __init__(self, data, may_narrow=True):
        super().__init__(data.run, "s", data.depth)
        self.columns = data.columns
        if self.rng.random() < 0.3:
            folder = data.save()
            self.open(folder, repr(folder), data.rows, may_narrow)
        else:
            self.open(data.data, data.name, data.rows, may_narrow)

    def open(self, source, name, rows, may_narrow=True):
        rng = self.rng
        options = {"batch_size": rng.choice([1, 3, 1000] if len(rows) < 50 else [70, 1000])}
        if may_narrow and rng.random() < 0.3:
            self.columns = options["columns"] = self.random_columns()
            rows = projected(rows, self.columns)
        if rng.random() < 0.3:
            modulus = rng.randint(2, 5)
            options["transform"] = partial(keep_some, modulus=modulus)
            options["num_threads"] = rng.randint(1, 2)
            rows = [row for row in rows if is_kept(row["input_ids"], modulus)]
        self.note(f"Stream({name}, {spelled(options)})")
        self.adopt([Stream(source, **options)], Promise.of(rows))
        assert self.shards == [rows]

    def become(self, streams, shards, promise):
        """`shards` is what `batches` gave, which iterating and collating must give too."""
        self.streams, self.shards, self.promise = streams, shards, promise
        promise.check(shards)
        for stream, rows in zip(streams, shards, strict=True):
            light_rows = list(stream)
            assert [dict(row) for row in light_rows] == rows
            assert all(row.keys() == set(self.columns) for row in rows)
            if rows:
                indices = [*self.rng.choices(range(len(rows)), k=3), len(rows) - 1]
                chosen = [rows[index] for index in indices]
                model.check_batch(self.rng, [light_rows[index] for index in indices], chosen)

    def adopt(self, streams, promise, columns=None):
        """Takes on streams of which no more is known than the promise."""
        try:
            shards = [read(stream) for stream in streams]
        except DataError as error:
            # A mix refuses a shard in which one of its sources has nothing.
            if not (promise.is_mixed and len(streams) > 1 and " has no " in str(error)):
                raise
            self.run.log[-1] += "  # This was rightly refused."
            return
        self.columns = columns or self.columns
        self.become(streams, shards, promise)

    def shuffle(self):
        sizes = [None, 1, 4, 16] if len(flat(self.shards)) < 50 else [None, 200]
        seed, size = self.rng.randrange(100), self.rng.choice(sizes)
        self.note(f"$.shuffle({seed}, {size})")
        self.adopt([stream.shuffle(seed, size) for stream in self.streams], self.promise)

    def shard(self):
        count = self.rng.randint(1, 4 // len(self.streams))
        self.note(f"$.shard({count}, each)")
        shards = [stream.shard(count, index) for stream in self.streams for index in range(count)]
        self.adopt(shards, self.promise)

    def pack(self, **fixed):
        rows = flat(self.shards)
        options = model.random_pack_options(self.rng, rows) | fixed
        if "seq_lengths" in self.columns:
            options["boundaries"] = False
        # A row that is too long may first turn up when the stream is read in another order.
        possible = self.promise.rows
        may_overflow = possible is None or model.overflows(possible, options)
        if options["overflow"] == "error" and may_overflow:
            if len(self.streams) == 1 and model.overflows(rows, options):
                self.run.log.append(
                    f"{self.name}.pack({spelled(options)})  # This must be refused."
                )
                with pytest.raises(DataError, match="overflow="):
                    read(self.streams[0].pack(**options))
            options["overflow"] = "split"
        self.note(f"$.pack({spelled(options)})")
        streams = [stream.pack(**options) for stream in self.streams]
        self.adopt(
            streams, self.promise.packed(options), model.packed_columns(self.columns, options)
        )
        if len(streams) == 1:
            model.check_packs(self.shards[0], streams[0].report, rows, options)

    def other(self):
        """A new chain in one shard, which has the columns of this one."""
        columns = [name for name in self.columns if name != "seq_lengths"]
        packs = set(columns) <= set(model.PER_TOKEN) and self.rng.random() < 0.5
        data = DatasetChain.random(self.run, 1, depth=2).conform(columns if packs else self.columns)
        other = StreamChain(data, may_narrow=False)
        if self.rng.random() < 0.3:
            other.shuffle()
        if packs:
            other.pack(boundaries="seq_lengths" in self.columns)
        return other

    def mix(self):
        other, count = self.other(), len(self.streams)
        chains = self.rng.sample([self, other], 2)
        sources = [flat(chain.shards) for chain in chains]
        if not all(any(row["input_ids"] for row in rows) for rows in sources):
            return
        options = model.random_mix_options(self.rng, chains)
        column = None if "source" in self.columns else self.rng.choice([None, None, "source"])
        if count > 1:
            other.note(f"$.shard({count}, each)")
            other.streams = [other.streams[0].shard(count, index) for index in range(count)]
        names = ", ".join(chain.name for chain in chains)
        self.note(f"mix([{names}], {spelled(options)}, source_column={column!r})")
        pairs = list(zip(*(chain.streams for chain in chains), strict=True))
        promises = [chain.promise for chain in chains]
        promise = Promise.mixed(promises, options["size"], column)
        columns = self.columns
        streams = [mix(pair, **options, source_column=column) for pair in pairs]
        self.adopt(streams, promise, columns + [column] * bool(column))
        if count == 1:
            turns = [row["turn"] for row in mix(pairs[0], **options, source_column="turn")]
            taken = model.check_mix(projected(self.shards[0], columns), turns, sources, options)
            for own, rows, each in zip(taken, sources, promises, strict=True):
                assert own[: len(rows)] == rows[: len(own)]
                # A later pass is a new epoch, in which a shuffled source makes other packs.
                if each.gives_every_row:
                    model.check_passes(own, rows)

    def reopen(self):
        """Goes on with one of the shards, as the source of a new stream."""
        index = self.rng.randrange(len(self.streams))
        stream, rows = self.streams[index], self.shards[index]
        if self.rng.random() < 0.3:
            self.open(stream.batches, f"$[{index}].batches", rows)
            return
        folder, options = next(self.run.folders), model.random_save_options(self.rng)
        self.run.log.append(f"{self.name}[{index}].save({folder!r}, {spelled(options)})")
        stream.save(folder, **options)
        assert list(Dataset(folder)) == rows
        # A stream without rows saves no columns, so there are none to choose from.
        self.open(folder, repr(folder), rows, may_narrow=bool(rows))

    def pickle(self):
        self.note("pickle.loads(pickle.dumps($))")
        self.become(pickle.loads(pickle.dumps(self.streams)), self.shards, self.promise)


def run_chain(seed, folder):
    with seeded_run(seed, folder) as run:
        StreamChain(DatasetChain.random(run, 1, depth=1)).take_steps(run.rng.randint(2, 4))


@pytest.mark.parametrize("first_seed", range(0, 20, 10))
def test_random_chains_against_the_reference(first_seed, tmp_path):
    for seed in range(first_seed, first_seed + 10):
        run_chain(seed, tmp_path)


@pytest.mark.parametrize(("seed", "strategy"), [(0, "best_fit"), (1, "concat")])
def test_a_chain_longer_than_a_window_of_packs(seed, strategy, tmp_path):
    """Packing works on about 512 packs at a time, and this source makes more."""
    with seeded_run(seed, tmp_path) as run:
        chain = StreamChain(DatasetChain(run, count=700))
        chain.pack(length=2, strategy=strategy, overflow="split")
