"""Random chains of operations, and the rows that they must give, worked out on plain lists.

A row is a dict of lists and numbers. A token is a tuple of one value from each per-token column.
The functions work out and check rows, and `DatasetChain` takes the steps. That class is here
because the chains of streams start from it too.
"""

import itertools
import pickle
import random
from collections import Counter
from contextlib import contextmanager
from typing import ClassVar

import pyarrow as pa
import pytest

import reference
from padwise import Collator, DataError, Dataset, mix
from reference import IGNORE, lists

SEPARATORS = (1, 2)
FIRST_ID = 10
COLLATED = {"input_ids", "labels", "seq_lengths", *reference.COMPANION_PADS}
PER_TOKEN = (
    "input_ids",
    "labels",
    "ner_labels",
    "completion_mask",
    "special_tokens_mask",
    "token_type_ids",
)
ADDED = ("labels", "completion_mask", "token_type_ids", "number")
# The first two pairs of twins differ at a separator, and renaming must keep a pack's values.
TWINS = [("labels", "ner_labels"), ("completion_mask", "special_tokens_mask"), ("number", "rank")]
OTHER_NAME = dict(TWINS) | {new: old for old, new in TWINS}


def counted(rows):
    return Counter(repr(sorted(row.items())) for row in rows)


def projected(rows, names):
    return [{name: row[name] for name in names} for row in rows]


def per_token(columns):
    return [name for name in PER_TOKEN if name in columns]


def tokens_of(row):
    return list(zip(*(row[name] for name in per_token(row)), strict=True))


def flat(nested):
    return list(itertools.chain.from_iterable(nested))


def documents_of(rows, separator):
    """The tokens of each row that has any, with the separator after them."""
    documents = []
    for row in rows:
        if not row["input_ids"]:
            continue
        document = tokens_of(row)
        if separator is not None:
            end = {name: row[name][-1] for name in per_token(row)}
            label = separator if end.get("labels") == end["input_ids"] else IGNORE
            end |= {"input_ids": separator, "labels": label}
            end |= {"ner_labels": IGNORE, "special_tokens_mask": 1}
            document.append(tuple(end[name] for name in per_token(row)))
        documents.append(document)
    return documents


def pieces_of(rows, options):
    """What packing puts side by side. Only "concat" cuts these pieces any further."""
    documents = documents_of(rows, options["separator"])
    if options["strategy"] == "concat":
        return documents
    return reference.pieces(documents, options["length"], options["overflow"])


def has_boundaries(options):
    if options["boundaries"] is None:
        return options["strategy"] == "best_fit"
    return options["boundaries"]


def packed_columns(columns, options):
    names = [name for name in columns if name in PER_TOKEN]
    return [*names, "seq_lengths"] if has_boundaries(options) else names


def overflows(rows, options):
    """Whether packing must refuse a row for its length."""
    if (options["strategy"], options["overflow"]) != ("best_fit", "error"):
        return False
    return any(len(each) > options["length"] for each in documents_of(rows, options["separator"]))


def concatenated(rows, options):
    packs = []
    for pieces in reference.concat(
        pieces_of(rows, options), options["length"], options["drop_last"]
    ):
        values = map(list, zip(*flat(pieces), strict=True))
        packs.append(dict(zip(per_token(rows[0]), values, strict=True)))
        if has_boundaries(options):
            packs[-1]["seq_lengths"] = [len(piece) for piece in pieces]
    return packs


def bounds_of(pack):
    return list(itertools.accumulate(pack["seq_lengths"], initial=0))


def has_shape(pack, options):
    length = len(tokens_of(pack))
    if ("seq_lengths" in pack) != has_boundaries(options):
        return False
    if "seq_lengths" in pack and (sum(pack["seq_lengths"]) != length or 0 in pack["seq_lengths"]):
        return False
    return 0 < length <= options["length"]


def pack_test(rows, options):
    """A function that says whether a pack can be made from some of `rows`, in some order."""
    pieces = pieces_of(rows, options)
    firsts, lasts = {piece[0] for piece in pieces}, {piece[-1] for piece in pieces}
    neighbours = {pair for piece in pieces for pair in itertools.pairwise(piece)}

    def is_possible(pack):
        if not has_shape(pack, options):
            return False
        tokens = tokens_of(pack)
        bounds = bounds_of(pack) if "seq_lengths" in pack else None
        for at, (before, after) in enumerate(itertools.pairwise(tokens), 1):
            goes_on = (before, after) in neighbours and (bounds is None or at not in bounds)
            starts_anew = before in lasts and after in firsts and (bounds is None or at in bounds)
            if not (goes_on or starts_anew):
                return False
        return options["strategy"] == "concat" or (tokens[0] in firsts and tokens[-1] in lasts)

    return is_possible


def check_packs(packs, report, rows, options):
    if options["strategy"] == "concat":
        assert packs == concatenated(rows, options)
    else:
        pieces = pieces_of(rows, options)
        assert Counter(flat(map(tokens_of, packs))) == Counter(flat(pieces))
        assert list(itertools.filterfalse(pack_test(rows, options), packs)) == []
        if has_boundaries(options):
            found = [
                tokens_of(pack)[start:end]
                for pack in packs
                for start, end in itertools.pairwise(bounds_of(pack))
            ]
            assert sorted(found) == sorted(pieces)
    tokens = len(flat(documents_of(rows, options["separator"])))
    kept = sum(len(pack["input_ids"]) for pack in packs)
    assert (report.rows_in, report.rows_out) == (len(rows), len(packs))
    assert (report.tokens_in, report.tokens_dropped) == (tokens, tokens - kept)


def amount(row, by):
    return 1 if by == "rows" else len(row["input_ids"])


def check_mix(rows, turns, sources, options):
    """`turns` has the number of each row's source. Returns the rows that each source gave."""
    by, size, weights = options["by"], options["size"], options["weights"]
    longest = max(amount(row, by) for row in flat(sources))
    taken, amounts = [[] for _ in sources], [0] * len(sources)
    for row, turn in zip(rows, turns, strict=True):
        assert weights[turn]
        taken[turn].append(row)
        amounts[turn] += amount(row, by)
        for own, weight in zip(amounts, weights, strict=True):
            assert abs(own - sum(amounts) * weight / sum(weights)) <= 2 * longest
    if size is None:
        assert min(len(source) - len(own) for own, source in zip(taken, sources, strict=True)) == 0
    else:
        assert sum(amounts) - amount(rows[-1], by) < size <= sum(amounts)
    return taken


def check_passes(taken, source):
    """A mix uses up a source before it repeats any of its rows."""
    for start in range(0, len(taken), len(source)):
        assert counted(taken[start : start + len(source)]) <= counted(source)


def check_batch(rng, light_rows, rows):
    names = [name for name in rows[0] if name in COLLATED]
    options = {"objective": rng.choice([None, "causal"]), "padding_free": rng.random() < 0.2}
    if "special_tokens_mask" in names:
        options["objective"] = None
    columns = None if len(names) == len(rows[0]) else names
    found = lists(Collator(columns=columns, return_tensors="np", **options)(light_rows))
    expected = reference.collate(projected(rows, names), **options)
    for batch in (found, expected):
        batch.pop("use_cache", None)
    assert found == expected


def random_values(rng, name, ids):
    """What the column `name` holds beside these ids."""
    if name == "seq_lengths":
        return [len(ids)] if ids else []
    if name not in PER_TOKEN:
        return rng.randrange(1000)
    if name.endswith("labels"):
        return [rng.choice([token, token, IGNORE, token + 1]) for token in ids]
    return [rng.randrange(2) for _ in ids]


def arrow_column(rng, name, values):
    number = rng.choice([pa.int32(), pa.int64()])
    if name in PER_TOKEN or name == "seq_lengths":
        return pa.array(values, rng.choice([pa.list_, pa.list_, pa.large_list])(number))
    return pa.array(values, number)


def random_pack_options(rng, rows):
    longest = max((len(row["input_ids"]) for row in rows), default=0)
    return {
        "length": rng.choice([rng.randint(1, 4), rng.randint(3, 12), longest + 1]),
        "strategy": rng.choice(["best_fit", "concat"]),
        "overflow": rng.choice(["error", "split", "truncate", "drop"]),
        "separator": rng.choice([None, None, *SEPARATORS]),
        "boundaries": rng.choice([None, True, False]),
        "drop_last": rng.random() < 0.5,
        "seed": rng.randrange(100),
    }


def random_mix_options(rng, sources):
    weights = [rng.choice([0, 1, 1, 2, 5]) for _ in sources]
    weights[rng.randrange(len(sources))] += 1
    by = rng.choice(["tokens", "rows"])
    size = rng.choice([None, rng.randint(1, 60 if by == "tokens" else 20)])
    return {"weights": weights, "by": by, "size": size, "seed": rng.randrange(100)}


def random_save_options(rng):
    options = {"format": rng.choice(["arrow", "parquet"]), "progress": False}
    return options | rng.choice([{}, {}, {"num_shards": rng.randint(1, 3)}])


def spelled(options):
    return ", ".join(f"{name}={value!r}" for name, value in options.items())


class Run:
    """What the chains of one seed share."""

    def __init__(self, seed, folder):
        self.rng, self.log = random.Random(seed), []
        self.ids, self.numbers = itertools.count(FIRST_ID), itertools.count()
        self.folders = (str(folder / f"{seed}-{number}") for number in itertools.count())


@contextmanager
def seeded_run(seed, folder):
    run = Run(seed, folder)
    try:
        yield run
    except (Exception, pytest.fail.Exception) as error:
        error.add_note("\n".join([f"The chain of seed {seed}:", *run.log]))
        raise


class Chain:
    def __init__(self, run, letter, depth):
        self.run, self.rng, self.depth = run, run.rng, depth
        self.name = f"{letter}{next(run.numbers)}"

    def note(self, code):
        """Logs a step before it is taken. A `$` stands for this chain."""
        self.run.log.append(f"$ = {code}".replace("$", self.name))

    def random_columns(self):
        """Some columns in a random order, always with the ids and any `seq_lengths`."""
        always = ("input_ids", "seq_lengths")
        names = [name for name in self.columns if name in always or self.rng.random() < 0.7]
        return self.rng.sample(names, len(names))

    def take_steps(self, count):
        for name in self.rng.choices(list(self.STEPS), list(self.STEPS.values()), k=count):
            if name not in ("join", "mix") or self.depth < 2:
                getattr(self, name)()
        return self


class DatasetChain(Chain):
    """A `Dataset`, beside the columns and rows that it must have. Every step compares them."""

    STEPS: ClassVar = {
        "select": 2,
        "filter": 2,
        "shuffle": 2,
        "shard": 2,
        "select_columns": 2,
        "remove_columns": 1,
        "rename_columns": 2,
        "add_column": 2,
        "join": 4,
        "mix": 3,
        "pack": 3,
        "reopen": 1,
        "pickle": 2,
        "to_arrow": 1,
    }

    def __init__(self, run, depth=0, count=None):
        super().__init__(run, "d", depth)
        rng = self.rng
        if count is None:
            count = rng.randrange(14)
        columns = ["input_ids", *rng.sample(ADDED[:2], rng.randint(1, 2))]
        rows = []
        for _ in range(count):
            length = rng.choice([0, rng.randint(1, 3), rng.randint(1, 5), rng.randint(1, 12)])
            ids = list(itertools.islice(run.ids, length))
            rows.append({"input_ids": ids})
            rows[-1] |= {name: random_values(rng, name, ids) for name in columns[1:]}
        values = {name: [row[name] for row in rows] for name in columns}
        table = pa.table({name: arrow_column(rng, name, values[name]) for name in columns})
        batches = table.to_batches(rng.randint(1, max(count, 1)))
        self.note(f"Dataset({values})")
        self.may_be_packed = False
        self.become(Dataset(pa.Table.from_batches(batches, table.schema)), rows, columns)

    @classmethod
    def random(cls, run, most_steps, depth=0):
        """Half of all chains begin by packing, since most can go wrong with packs."""
        chain = cls(run, depth)
        if run.rng.random() < 0.5:
            chain.pack()
        return chain.take_steps(run.rng.randint(0, most_steps))

    def become(self, data, rows, columns=None):
        self.data, self.rows = data, rows
        self.columns = columns = columns or self.columns
        assert (len(data), data.column_names) == (len(rows), columns)
        assert list(data) == rows
        assert data.to_arrow().to_pylist() == rows
        for name in columns:
            assert data[name].to_pylist() == [row[name] for row in rows], name
            if name in PER_TOKEN or name == "seq_lengths":
                assert data.lengths(name).tolist() == [len(row[name]) for row in rows], name
        assert data.lengths().tolist() == [len(row["input_ids"]) for row in rows]
        if rows:
            indices = [*self.rng.choices(range(len(rows)), k=2), len(rows) - 1]
            chosen = [rows[index] for index in indices]
            assert [data[index] for index in indices] == chosen
            light_rows = data.__getitems__(indices)
            check_batch(self.rng, light_rows, chosen)
            assert dict(light_rows[0]) == chosen[0]

    def select(self):
        count = self.rng.randint(0, 12) if self.rows else 0
        indices = self.rng.choices(range(len(self.rows)), k=count)
        self.note(f"$.select({indices})")
        self.become(self.data.select(indices), [self.rows[index] for index in indices])

    def filter(self):
        mask = [self.rng.random() < 0.7 for _ in self.rows]
        self.note(f"$.filter({mask})")
        kept = list(itertools.compress(self.rows, mask))
        self.become(self.data.filter(pa.array(mask, pa.bool_())), kept)

    def shuffle(self):
        seed = self.rng.randrange(100)
        self.note(f"$.shuffle({seed})")
        shuffled = self.data.shuffle(seed)
        rows = list(shuffled)
        assert counted(rows) == counted(self.rows)
        self.become(shuffled, rows)

    def shard(self):
        count = self.rng.randint(1, 3)
        index = self.rng.randrange(count)
        self.note(f"$.shard({count}, {index})")
        sizes = [len(self.rows[number::count]) for number in range(count)]
        self.become(self.data.shard(count, index), self.rows[sum(sizes[:index]) :][: sizes[index]])

    def select_columns(self):
        names = self.random_columns()
        if self.rng.random() < 0.7:
            self.note(f"$.select_columns({names})")
            data = self.data.select_columns(names)
        else:
            self.note(f"Dataset($, columns={names})")
            data = Dataset(self.data, columns=names)
        self.become(data, projected(self.rows, names), names)

    def remove_columns(self, names=None):
        if names is None:
            others = [name for name in self.columns if name != "input_ids"]
            names = [name for name in others if self.rng.random() < 0.4]
        self.note(f"$.remove_columns({names})")
        kept = [name for name in self.columns if name not in names]
        self.become(self.data.remove_columns(names), projected(self.rows, kept), kept)

    def rename_columns(self):
        old = self.rng.choice(self.columns)
        new = OTHER_NAME.get(old, "elsewhere")
        mapping = {old: new, new: old} if new in self.columns else {old: new}
        self.note(f"$.rename_columns({mapping})")
        data = self.data.rename_columns(mapping)
        rows = [{mapping.get(name, name): row[name] for name in row} for row in self.rows]
        if old in OTHER_NAME:
            self.become(data, rows, [mapping.get(name, name) for name in self.columns])
        else:
            # The reference knows this column by its name, so it gets that name back.
            assert list(data) == rows
            self.note(f"$.rename_columns({ {new: old} })")
            self.become(data.rename_columns({new: old}), self.rows)

    def add_column(self, name=None):
        name = name or self.rng.choice(ADDED)
        if name in self.columns:
            return
        values = [random_values(self.rng, name, row["input_ids"]) for row in self.rows]
        self.note(f"$.add_column({name!r}, {values})")
        rows = [row | {name: value} for row, value in zip(self.rows, values, strict=True)]
        data = self.data.add_column(name, arrow_column(self.rng, name, values))
        self.become(data, rows, [*self.columns, name])

    def conform(self, columns):
        """Removes and adds columns until the chain has `columns`, in any order."""
        if extra := [name for name in self.columns if name not in columns]:
            self.remove_columns(extra)
        for name in columns:
            self.add_column(name)
        return self

    def with_others(self):
        """This chain among new ones that have its columns, and at times itself again."""
        count = self.rng.choice([1, 1, 1, 2])
        others = [DatasetChain.random(self.run, 1, self.depth + 1) for _ in range(count)]
        if self.rng.random() < 0.5:
            self.conform([name for name in self.columns if name in others[0].columns])
        chains = [self, *(other.conform(self.columns) for other in others)]
        if self.rng.random() < 0.15:
            chains.append(self)
        self.may_be_packed = any(chain.may_be_packed for chain in chains)
        return self.rng.sample(chains, len(chains))

    def join(self):
        chains = self.with_others()
        self.note(f"Dataset([{', '.join(chain.name for chain in chains)}])")
        joined = Dataset([chain.data for chain in chains])
        self.become(joined, flat(chain.rows for chain in chains), chains[0].columns)

    def mix(self):
        chains = self.with_others()
        sources, rows_of_each = [chain.data for chain in chains], [chain.rows for chain in chains]
        options = random_mix_options(self.rng, sources)
        column = None if "source" in self.columns else self.rng.choice([None, None, "source"])
        names = ", ".join(chain.name for chain in chains)
        self.note(f"mix([{names}], {spelled(options)}, source_column={column!r})")
        if not all(any(amount(row, options["by"]) for row in rows) for rows in rows_of_each):
            self.run.log[-1] += "  # This must be refused."
            with pytest.raises(DataError, match="has no (rows|tokens)"):
                mix(sources, **options)
            return
        mixed = mix(sources, **options, source_column=column)
        # Equal rows can come from several sources, so a twin of the mix says whose each one is.
        turns = mix(sources, **options, source_column="turn")["turn"].to_pylist()
        rows = projected(mixed, self.columns)
        taken = check_mix(rows, turns, rows_of_each, options)
        for own, source in zip(taken, rows_of_each, strict=True):
            check_passes(own, source)
        assert [each.rows for each in mixed.report.values()] == [len(own) for own in taken]
        if column:
            rows = [row | {column: turn} for row, turn in zip(rows, turns, strict=True)]
        self.become(mixed, rows, chains[0].columns + [column] * bool(column))

    def pack(self):
        options = random_pack_options(self.rng, self.rows)
        self.note(f"$.pack({spelled(options)})")
        loses_boundaries = "seq_lengths" in self.columns and has_boundaries(options)
        try:
            packed = self.data.pack(**options)
        except ValueError as error:
            reasons = {
                "packed already": self.may_be_packed or loses_boundaries,
                "overflow=": overflows(self.rows, options),
            }
            if not any(holds and words in str(error) for words, holds in reasons.items()):
                raise
            self.run.log[-1] += "  # This was rightly refused."
            return
        assert not loses_boundaries
        assert not overflows(self.rows, options)
        packs = list(packed)
        check_packs(packs, packed.report, self.rows, options)
        self.may_be_packed = True
        self.become(packed, packs, packed_columns(self.columns, options))

    def save(self):
        folder, options = next(self.run.folders), random_save_options(self.rng)
        self.run.log.append(f"{self.name}.save({folder!r}, {spelled(options)})")
        self.data.save(folder, **options)
        return folder

    def reopen(self):
        folder = self.save()
        self.note(f"Dataset({folder!r})")
        self.may_be_packed = False
        self.become(Dataset(folder), self.rows)

    def pickle(self):
        self.note("pickle.loads(pickle.dumps($))")
        self.become(pickle.loads(pickle.dumps(self.data)), self.rows)

    def to_arrow(self):
        self.note("Dataset($.to_arrow())")
        self.may_be_packed = False
        self.become(Dataset(self.data.to_arrow()), self.rows)
