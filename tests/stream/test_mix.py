"""`mix`, of datasets and of streams."""

import itertools
import pickle
import random
import tracemalloc
from collections import Counter

import numpy as np
import pyarrow as pa
import pytest

from loading_samples import plain, through_disk, write
from padwise import Collator, DataError, Dataset, Loader, Stream, mix
from padwise._stream.node import Share

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
both_kinds = pytest.mark.parametrize(
    "kind", [Dataset, lambda rows: Stream(Dataset(rows), batch_size=7)], ids=["Dataset", "Stream"]
)


def corpus(number, rows, longest):
    """Each token of a row is 10,000 times the source's number, plus the row's."""
    rng = random.Random(number)
    ids = [[10_000 * number + row] * rng.randint(1, longest) for row in range(rows)]
    return {"input_ids": pa.array(ids, pa.list_(pa.int32()))}


SHORT, LONG = corpus(0, 300, 4), corpus(1, 50, 30)


def origins(rows):
    return [divmod(row["input_ids"][0], 10_000) for row in rows]


def worst_error(rows, weights, by="tokens"):
    """How far any source ever is from its share."""
    amounts = np.zeros((len(rows), len(weights)))
    for at, (row, (source, _)) in enumerate(zip(rows, origins(rows), strict=True)):
        amounts[at, source] = len(row["input_ids"]) if by == "tokens" else 1
    taken = amounts.cumsum(axis=0)
    return np.abs(taken - taken.sum(axis=1, keepdims=True) * weights / np.sum(weights)).max()


@both_kinds
@pytest.mark.parametrize("seed", range(40))
@pytest.mark.slow
def test_shares_hold_in_every_prefix_and_no_row_comes_early(kind, seed):
    rng = random.Random(seed)
    shapes = [(rng.randint(1, 80), rng.choice([1, 3, 40])) for _ in range(rng.randint(1, 9))]
    weights = np.array([rng.choice([0.02, 1, 1, 3, rng.random()]) for _ in shapes])
    by, size = rng.choice(["tokens", "rows"]), rng.choice([None, 1, 700, 2500])
    sources = [kind(corpus(number, *shape)) for number, shape in enumerate(shapes)]
    mixed = mix(sources, weights, by=by, size=size, seed=seed, source_column="source")
    rows = list(mixed)
    longest = max(longest for _, longest in shapes) if by == "tokens" else 1
    assert worst_error(rows, weights, by) <= 2 * longest
    assert [row["source"] for row in rows] == [source for source, _ in origins(rows)]
    amounts = [len(row["input_ids"]) if by == "tokens" else 1 for row in rows]
    assert size is None or sum(amounts[:-1]) < size <= sum(amounts)
    for number, (count, _) in enumerate(shapes):
        own = [row for source, row in origins(rows) if source == number]
        passes = [own[start : start + count] for start in range(0, len(own), count)]
        assert all(len(set(each)) == len(each) for each in passes)
        tokens = sum(len(row["input_ids"]) for row in rows if row["source"] == number)
        report = mixed.report[number]
        assert (report.rows, report.tokens) == (len(own), tokens)
        assert report.share == pytest.approx(
            (tokens if by == "tokens" else len(own)) / sum(amounts)
        )
        assert kind is not Dataset or report.passes == len(own) / count
    assert size or max(report.passes for report in mixed.report.values()) == 1


def test_a_dataset_is_read_in_a_new_order_each_time_round():
    def order(seed):
        return [
            row for _, row in origins(mix([Dataset(LONG)], [1], by="rows", size=100, seed=seed))
        ]

    assert sorted(order(0)[:50]) == sorted(order(0)[50:]) == list(range(50))
    assert len({tuple(order(0)[:50]), tuple(order(0)[50:]), tuple(order(1)[:50])}) == 3
    assert order(0) == order(0)


def test_a_later_stage_goes_on_in_each_source():
    sources = {"short": Dataset(SHORT), "long": Dataset(LONG), "late": Dataset(corpus(2, 40, 9))}
    stages, report = [], None
    for seed, names in enumerate([["short", "long"], ["late", "long"], ["long", "late", "short"]]):
        weights = {name: 1 + at for at, name in enumerate(names)}
        own = {name: sources[name] for name in names}
        stages += origins(stage := mix(own, weights, size=900, seed=seed, after=report))
        report = pickle.loads(pickle.dumps(stage.report))
    for number, source in enumerate(sources.values()):
        own = [row for at, row in stages if at == number]
        passes = [own[start : start + len(source)] for start in range(0, len(own), len(source))]
        assert all(len(set(each)) == len(each) for each in passes)
    with pytest.raises(ValueError, match="'long' has 300 rows, but had 50"):
        mix({"long": Dataset(SHORT)}, {"long": 1}, after=report)


def test_the_report_is_a_table():
    one, two = (Dataset({"input_ids": [[1] * size] * 1000}) for size in (2, 4))
    mixed = mix({"web": one, "books\x1b": two}, {"books\x1b": 1, "web": 3}, size=1.6e3)
    assert str(mixed.shuffle(0).report).splitlines() == [
        "source       rows  tokens   share  passes",
        "web           600   1,200  75.00%    0.60",
        "'books\\x1b'   100     400  25.00%    0.10",
    ]


@both_kinds
def test_a_source_without_weight_gives_nothing(kind):
    rows = list(mix([kind(SHORT), kind(LONG)], [0, 2]))
    assert sorted(origins(rows)) == [(1, row) for row in range(50)]


@both_kinds
def test_a_mix_packs_and_saves(kind, tmp_path):
    mixed = mix([kind(SHORT), kind(LONG)], [1, 1])
    mixed.pack(32).save(tmp_path / "saved", progress=False)
    packed = Counter(
        Dataset(tmp_path / "saved")["input_ids"].combine_chunks().flatten().to_pylist()
    )
    assert packed == Counter(token for row in mixed for token in row["input_ids"])


@both_kinds
def test_texts_are_mixed_by_rows_and_nested_ids_by_all_their_tokens(kind):
    texts = mix([kind({"text": ["a"] * 9}), kind({"text": ["b"] * 9})], [2, 1], by="rows", size=9)
    assert Counter(row["text"] for row in texts) == {"a": 6, "b": 3}
    assert texts.report[0].tokens is None
    pairs, singles = {"input_ids": [[[1, 1], [1]]] * 9}, {"input_ids": [[[2]]] * 90}
    assert len(list(nested := mix([kind(pairs), kind(singles)], [1, 1], size=36))) == 24
    assert nested.report[0].tokens == 18


def test_a_mix_of_mapped_packs_is_a_view(tmp_path):
    ids = pa.ListArray.from_arrays(np.arange(0, 10**6 + 1, 10**4), np.arange(10**6))
    Dataset(ids).save(tmp_path / "saved", progress=False)
    data, before = Dataset(tmp_path / "saved"), pa.total_allocated_bytes()
    sources = [data.pack(2**15, separator=1), data.pack(2**16)]
    mixed = mix(sources, [1, 2], source_column="source")
    assert pa.total_allocated_bytes() - before < 50_000 > len(pickled := pickle.dumps(mixed))
    packs = [source["input_ids"].to_pylist() for source in sources]
    assert all(row["input_ids"] in packs[row["source"]] for row in pickle.loads(pickled))


@pytest.fixture
def streams(tmp_path):
    return [
        Stream(
            write(tmp_path / f"{number}.parquet", rows["input_ids"].to_pylist(), 5), batch_size=8
        )
        for number, rows in enumerate([SHORT, LONG])
    ]


@pytest.mark.parametrize("by", ["tokens", "rows"])
@pytest.mark.parametrize("size", [None, 2000])
def test_each_rank_gets_the_shares_and_rows_of_its_own(streams, by, size):
    mixed = mix(streams, [3, 1], by=by, size=size)
    ranks = [list(mixed.shard(3, rank)) for rank in range(3)]
    assert all(worst_error(rows, [3, 1], by) <= (60 if by == "tokens" else 2) for rows in ranks)
    seen = [set(origins(rows)) for rows in ranks]
    assert not any(one & other for one, other in itertools.combinations(seen, 2))
    total = sum(len(row["input_ids"]) if by == "tokens" else 1 for rows in ranks for row in rows)
    assert size is None or size <= total < size + 3 * 30


@pytest.mark.parametrize("size", [None, 2500])
@pytest.mark.parametrize(
    "build",
    [
        lambda streams, size: mix(streams, [1, 2], size=size, source_column="source"),
        lambda streams, size: mix([it.shuffle(1, 16) for it in streams], [1, 2], size=size).pack(
            32
        ),
        lambda streams, size: mix([it.pack(32) for it in streams], [1, 1], size=size).shuffle(2, 9),
        lambda streams, size: mix([mix(streams, [1, 1]), streams[0]], [3, 1], size=size),
    ],
)
@pytest.mark.slow
def test_a_mix_of_streams_resumes_at_every_step(streams, build, size):
    def loader():
        made = Loader(build(streams, size), batch_size=5, rank=1, world_size=2, even_batches=False)
        made.set_epoch(1)
        return made

    first, batches, states = loader(), [], []
    for batch in first:
        batches += plain([batch])
        states.append(through_disk(first.state_dict()))
    assert len(batches) > 3
    for step, state in list(enumerate(states[:-1], 1))[:: 1 + len(states) // 12]:
        resumed = loader()
        resumed.load_state_dict(state)
        assert plain(resumed) == batches[step:]


def test_a_state_refuses_other_weights(streams):
    first = Loader(mix(streams, [1, 2]), batch_size=2)
    next(iter(first))
    with pytest.raises(ValueError, match="stages"):
        Loader(mix(streams, [1, 3]), batch_size=2).load_state_dict(first.state_dict())


@both_kinds
@pytest.mark.parametrize(
    ("second", "options", "error", "message"),
    [
        (LONG, {"weights": [1]}, ValueError, "source 1 has no weight"),
        (LONG, {"weights": [1, 1, 1]}, ValueError, "weight 2 has no source"),
        (LONG, {"weights": [1, -1]}, ValueError, "source 1 must be 0 or more"),
        (LONG, {"weights": [1, float("nan")]}, ValueError, "source 1 must be 0 or more"),
        (LONG, {"weights": [0, 0]}, ValueError, "all weights are 0"),
        (LONG, {"weights": [1, "1"]}, TypeError, "must be a number"),
        (LONG, {"weights": {0: 1, 1: 1}}, TypeError, "both be lists"),
        (LONG, {"by": "bytes"}, ValueError, "by"),
        (LONG, {"size": 0}, ValueError, "size"),
        (LONG, {"source_column": "input_ids"}, DataError, "another name"),
        ({"input_ids": LONG["input_ids"][:0]}, {}, DataError, "source 1 has no"),
        ({"input_ids": [[], []]}, {"size": 99}, DataError, "source 1"),
        ({"input_ids": [[1]], "extra": [1]}, {}, DataError, "extra"),
        ({"input_ids": [["a"]]}, {}, DataError, "source 1"),
    ],
)
def test_bad_input_is_named(kind, second, options, error, message):
    with pytest.raises(error, match=message):
        list(mix([kind(SHORT), kind(second)], **{"weights": [1, 1]} | options))


def test_datasets_and_streams_do_not_mix(streams):
    with pytest.raises(TypeError, match="all be padwise.Dataset or all padwise.Stream"):
        mix([Dataset(SHORT), streams[0]], [1, 1])
    with pytest.raises(ValueError, match="after is for Datasets"):
        mix(streams, [1, 1], after=mix([Dataset(SHORT)], [1]).report)


def test_a_size_over_sharded_streams_is_refused(streams):
    shares = [stream.shard(4, 1) for stream in streams]
    for sources in (shares, [streams[0], shares[1].shuffle(0)], [mix(shares, [1, 1]), streams[0]]):
        with pytest.raises(ValueError, match="one of 4 shares already"):
            list(mix(sources, [1, 1], by="rows", size=400))
    assert list(mix(shares, [1, 1]))
    assert len(list(mix([streams[0].shard(1, 0), shares[1]], [1, 0], by="rows", size=400))) == 400
    whole = mix(streams, [1, 1], by="rows", size=400)
    assert sum(len(list(whole.shard(4, rank))) for rank in range(4)) == 400


@pytest.mark.parametrize(
    "rows",
    [
        SHORT,
        {"input_ids": [[row] * 4 for row in range(300)]},
        {"input_ids": [[[row], [1]] for row in range(300)]},
        {"text": [str(row) for row in range(300)], "lang": ["en"] * 300},
    ],
)
def test_a_later_stage_refuses_a_source_in_another_order(rows, tmp_path):
    def stage(data, size, after=None):
        return mix({"a": data}, {"a": 1}, by="rows", size=size, after=after)

    data = Dataset(rows).shuffle(0)
    first = stage(data, 100)
    report = pickle.loads(pickle.dumps(first.report))
    for other in (Dataset(rows), data.shuffle(1), data.select(range(299, -1, -1))):
        with pytest.raises(ValueError, match="another order"):
            stage(other, 200, report)
    data.save(tmp_path / "saved", progress=False)
    for same in (Dataset(rows).shuffle(0), Dataset(tmp_path / "saved")):
        both = [*first, *stage(same, 200, report)]
        assert len({repr(dict(row)) for row in both}) == 300
    # Between two passes, the order does not matter.
    assert len(stage(data.shuffle(1), 200, stage(data, 300).report)) == 200


def test_a_report_without_checksums_still_goes_on():
    first = mix([Dataset(SHORT)], [1], by="rows", size=100)
    del vars(first.report._bookmarks[0])["checksums"]
    second = mix([Dataset(SHORT)], [1], by="rows", after=first.report)
    assert len(set(origins([*first, *second]))) == 300


@pytest.mark.parametrize(("weights", "size"), [([1, 1], 1000), ([1, 1e-6], 10**6), ([1, 9], 50)])
def test_a_long_row_does_not_line_up_a_tiny_source_in_vain(weights, size):
    ids = pa.ListArray.from_arrays([0, 10**7], np.ones(10**7, np.uint8))
    sources = [Dataset({"input_ids": ids}), Dataset({"input_ids": [[1], [2]]})]
    tracemalloc.start()
    try:
        mixed = mix(sources, weights, size=size)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert mixed.report[1].rows == min(size, round(5e6 * weights[1] / weights[0]))
    assert peak < 2**24


def test_a_window_of_many_streams_has_few_chunks_and_names_its_rows():
    def stream(number):
        ids = [[number] * (9 if (number, row) == (17, 25) else 1 + row % 3) for row in range(60)]
        return Stream(Dataset({"input_ids": ids}), batch_size=20 + number)

    mixed = mix([stream(number) for number in range(30)], [1] * 30)
    assert max(len(view.source.chunks) for view in mixed._windows(Share())) <= 3
    with pytest.raises(DataError, match="row 25 of what the mix read of source 17"):
        list(Loader(mixed, Collator(max_length=8, return_tensors="np"), batch_size=50))
