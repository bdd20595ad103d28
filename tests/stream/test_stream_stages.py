"""Shuffling, packing, batching and saving over a stream."""

import json
import random
import sys
from pathlib import Path

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import prepare_corpus
from loading_samples import documents, flat, row_numbers, streamed, table, write_files
from padwise import BatchSampler, Collator, DataError, Dataset, Loader, Stream
from padwise._stream import pack as pack_module


@pytest.fixture
def small_windows(monkeypatch):
    monkeypatch.setattr(pack_module, "_PACKS_A_WINDOW", 2)
    monkeypatch.setattr(pack_module, "_FEWEST_PACKS_A_WINDOW", 2)


def test_shuffling_mixes_several_files_from_the_start(tmp_path):
    paths = write_files(tmp_path, [1000] * 16, chunk=1000)
    for seed in range(3):
        rows = streamed(Stream(paths).shuffle(seed, 256))
        assert len({(row[0] // 100 - 1) // 1000 for row in rows[:64]}) >= 4
        assert sorted(rows) == documents(16_000)


def test_shuffling_mixes_the_row_groups_of_one_file(tmp_path):
    stream = Stream(write_files(tmp_path, [3200], chunk=100)).shuffle(0, 64)
    [first] = row_numbers([next(iter(Loader(stream, batch_size=64)))])
    assert len({row // 100 for row in first}) >= 4


def test_the_order_follows_the_seed_and_the_epoch_alone(tmp_path):
    paths = write_files(tmp_path, [30] * 5)

    def order(seed, epoch, **options):
        stream = Stream(paths, **options).shuffle(seed, 40)
        stream.set_epoch(epoch)
        return [row[0] // 100 - 1 for row in streamed(stream)]

    assert order(1, 0) == order(1, 0, num_threads=3, lookahead=1)
    assert len({tuple(order(seed, epoch)) for seed in (0, 1) for epoch in (0, 1)}) == 4

    stream = Stream(paths).shuffle(1, 40)
    loader = Loader(stream, batch_size=7)
    assert [flat(row_numbers(loader)) for _ in range(2)] == [order(1, 0), order(1, 1)]
    for owner, epoch in ((stream, 5), (loader, 3), (stream, 5)):
        owner.set_epoch(epoch)
        assert flat(row_numbers(loader)) == order(1, epoch)


def test_a_loader_shuffles_a_stream_that_is_not_yet_shuffled(tmp_path):
    stream = Stream(write_files(tmp_path, [30] * 3))
    shuffled = row_numbers(Loader(stream, batch_size=7, shuffle=True, seed=3))
    assert shuffled == row_numbers(Loader(stream.shuffle(3), batch_size=7))
    assert flat(shuffled) != list(range(90))


def random_documents(rng):
    lengths = [rng.choice([0, 1, 2, 3, 4, 7, 8, 30]) for _ in range(rng.randrange(1, 40))]
    return [[100 * row + at + 100 for at in range(length)] for row, length in enumerate(lengths)]


@pytest.mark.parametrize("seed", range(40))
@pytest.mark.slow
def test_concat_has_one_remainder_for_the_whole_stream(small_windows, seed):
    rng = random.Random(seed)
    rows, length = random_documents(rng), rng.randrange(1, 9)
    labels = [[rng.choice([-100, token]) for token in row] for row in rows]
    data = table(rows).append_column("labels", pa.array(labels, pa.list_(pa.int32())))
    separator, drop_last = rng.choice([None, 7]), rng.random() < 0.5
    options = {"separator": separator, "drop_last": drop_last, "boundaries": True}
    packs = Stream(data, batch_size=rng.randrange(1, 9)).pack(length, strategy="concat", **options)

    tokens = flat([*row, separator] if separator else row for row in rows if row)
    kept = len(tokens) - (len(tokens) % length if drop_last else 0)
    assert streamed(packs) == [tokens[at : at + length] for at in range(0, kept, length)]
    whole = Dataset(data).pack(length, strategy="concat", **options)
    assert flat(batch.to_pylist() for batch in packs.batches()) == list(whole)
    assert packs.report == whole.report


@pytest.mark.parametrize("overflow", ["split", "truncate", "drop"])
@pytest.mark.parametrize("seed", range(5))
def test_best_fit_keeps_or_counts_every_token(small_windows, seed, overflow):
    rows = random_documents(random.Random(seed))
    packs = Stream(table(rows), batch_size=3).pack(8, overflow=overflow)
    pieces = []
    for pack in packs:
        tokens = iter(pack["input_ids"])
        pieces += [[next(tokens) for _ in range(length)] for length in pack["seq_lengths"]]
        assert len(pack["input_ids"]) == sum(pack["seq_lengths"]) <= 8

    expected = {
        "split": [row[at : at + 8] for row in rows for at in range(0, len(row), 8)],
        "truncate": [row[:8] for row in rows if row],
        "drop": [row for row in rows if 0 < len(row) <= 8],
    }[overflow]
    assert sorted(pieces) == expected
    report = packs.report
    assert (report.rows_in, report.tokens_in) == (len(rows), len(flat(rows)))
    assert report.tokens_dropped == len(flat(rows)) - len(flat(expected))


def test_best_fit_over_windows_is_nearly_as_tight_as_over_all_rows():
    data = Dataset(table(documents(20_000, longest=23)))
    packs = Stream(data).pack(64)
    assert len(streamed(packs)) == packs.report.rows_out <= 1.005 * len(data.pack(64))


def test_packing_warns_once_of_the_columns_that_it_leaves_out(small_windows):
    stream = Stream({"input_ids": documents(50), "name": ["a"] * 50}, batch_size=5)
    with pytest.warns(UserWarning, match="'name'") as caught:
        names = {tuple(batch.schema.names) for batch in stream.pack(9).batches()}
    assert (names, len(caught)) == ({("input_ids", "seq_lengths")}, 1)


def test_a_packed_column_cannot_vanish_in_a_later_window(small_windows):
    weights = [[0.5] * len(row) for row in documents(49)] + [[]]
    stream = Stream({"input_ids": documents(50), "weight": weights}, batch_size=5)
    with pytest.raises(DataError, match="'weight', row 49"):
        streamed(stream.pack(9))


def test_packs_can_be_shuffled_and_collated(small_windows):
    packs = Stream(table(documents(80)), batch_size=9).pack(16)
    shuffled = streamed(packs.shuffle(0, 8))
    assert sorted(flat(shuffled)) == flat(documents(80))
    for batch in Loader(packs.shuffle(0, 8), Collator(objective="causal"), batch_size=3):
        is_token = batch["input_ids"] > 0
        assert (batch["position_ids"][is_token] == batch["input_ids"][is_token] % 100).all()


@pytest.mark.parametrize("chunk", [1, 7, 1000])
@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 8},
        {"batch_size": 8, "drop_last": True},
        {"max_tokens": 30},
        {"max_tokens": 26, "batch_size": 3, "drop_last": True},
    ],
)
def test_batches_do_not_depend_on_how_the_stream_is_chunked(chunk, options):
    data = Dataset(table(documents(101)))
    expected = list(BatchSampler(data.lengths(), **options))
    assert row_numbers(Loader(Stream(data, batch_size=chunk), **options)) == expected


@pytest.mark.parametrize("chunk", [1, 1000])
def test_grouping_a_stream_by_length(chunk):
    stream = Stream(table([[1] * length for length in (1, 9, 1, 9)]), batch_size=chunk)
    batches = list(Loader(stream, batch_size=2, group_by_length=True))
    assert sorted(batch["attention_mask"].tolist() for batch in batches) == [
        [[1]] * 2,
        [[1] * 9] * 2,
    ]


@pytest.mark.parametrize(
    ("options", "rows"),
    [
        ({"batch_size": 4}, 2003),
        ({"batch_size": 4, "drop_last": True}, 2000),
        ({"max_tokens": 36}, 2003),
    ],
)
def test_grouping_over_many_windows_keeps_every_row(options, rows):
    stream = Stream(table(documents(2003)), batch_size=90)
    batches = list(Loader(stream, group_by_length=True, **options))
    assert sorted(flat(row_numbers(batches))) == list(range(rows))
    masks = [batch["attention_mask"] for batch in batches]
    assert max(mask.numel() for mask in masks) <= 36
    assert sum(int(mask.sum()) for mask in masks) > 0.97 * sum(mask.numel() for mask in masks)


@pytest.mark.parametrize("shards", [{"max_shard_size": 500}, {"num_shards": 3}])
def test_other_tools_read_a_saved_stream(tmp_path, shards):
    stream = Stream(write_files(tmp_path, [40, 25])).shuffle(0, 16)
    stream.save(tmp_path / "arrow", progress=False, **shards)
    stream.save(tmp_path / "parquet", format="parquet", progress=False, **shards)
    assert list(datasets.load_from_disk(tmp_path / "arrow")["input_ids"]) == streamed(stream)
    assert pq.read_table(tmp_path / "parquet")["input_ids"].to_pylist() == streamed(stream)
    assert len(list((tmp_path / "parquet").glob("*.parquet"))) >= 3


def test_a_stream_that_fails_saves_nothing(tmp_path):
    def source():
        yield table(documents(5))
        raise OSError("the source went away")

    with pytest.raises(OSError, match="went away"):
        Stream(source).save(tmp_path / "out", progress=False)
    assert list(tmp_path.iterdir()) == []


def test_the_example_prepares_a_corpus(tmp_path, texts, gpt2, monkeypatch, capsys):
    raw, out = Path(tmp_path, "raw.jsonl"), tmp_path / "packed"
    raw.write_text("".join(json.dumps({"text": text, "n": 1}) + "\n" for text in texts[:300]))
    monkeypatch.setattr(sys, "argv", ["prepare_corpus.py", str(raw), str(out), "--length", "64"])
    prepare_corpus.main()

    expected = flat([*ids, gpt2.eos_token_id] for ids in gpt2(texts[:300])["input_ids"])
    packs = [row["input_ids"] for row in Dataset(out)]
    assert sorted(flat(packs)) == sorted(expected)
    assert max(map(len, packs)) == 64
    assert f"tokens_in={len(expected)}, tokens_dropped=0" in capsys.readouterr().out
