"""How a stream is split among ranks, and what a state of one rank is good for."""

import itertools
import warnings

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from datasets.distributed import split_dataset_by_node
from torch.utils.data import DataLoader

from loading_samples import (
    dataset,
    documents,
    flat,
    plain,
    row_numbers,
    streamed,
    table,
    write_files,
)
from padwise import Collator, Loader, Stream
from padwise._stream import stream as stream_module


def of_rank(stream, rank, ranks, **options):
    options = {"batch_size": 4, **options}
    return Loader(stream, rank=rank, world_size=ranks, even_batches=False, **options)


def rows_by_rank(stream, ranks, steps=None):
    loaders = (of_rank(stream, rank, ranks) for rank in range(ranks))
    return [flat(row_numbers(itertools.islice(loader, steps))) for loader in loaders]


def iterable():
    return datasets.Dataset.from_dict({"input_ids": documents(80)}).to_iterable_dataset(8)


@pytest.mark.parametrize("suffix", [".parquet", ".arrow"])
@pytest.mark.parametrize("shuffled", [False, True])
def test_files_of_short_and_of_long_rows_are_shared_by_rows(tmp_path, suffix, shuffled):
    start = 0
    for number, (rows, length) in enumerate([(200, 1)] * 4 + [(50, 300)] * 4):
        ids = table([[100 * (row + 1), *range(length)] for row in range(start, start + rows)])
        path, start = str(tmp_path / f"{number}{suffix}"), start + rows
        writer = pq.ParquetWriter if suffix == ".parquet" else pa.ipc.new_file
        with writer(path, ids.schema) as file:
            file.write_table(ids)
    stream = Stream(tmp_path).shuffle(0) if shuffled else Stream(tmp_path)
    shares = rows_by_rank(stream, 7)
    assert sorted(flat(shares)) == list(range(1000))
    assert {len(share) for share in shares} == {142, 143}


@pytest.mark.parametrize("workers", [0, 2])
def test_shards_hold_every_row_once(tmp_path, workers):
    stream = Stream(write_files(tmp_path, [31, 4, 25])).shuffle(1)
    shards = (stream.shard(3, index) for index in range(3))
    loaders = (DataLoader(it, 5, collate_fn=Collator(), num_workers=workers) for it in shards)
    shares = [flat(row_numbers(loader)) for loader in loaders]
    assert sorted(flat(shares)) == list(range(60))
    assert [len(share) for share in shares] == [20] * 3


def test_a_shard_of_a_shard_and_a_bad_index():
    half = Stream(dataset(12)).shard(2, 1)
    assert streamed(half.shard(2, 0)) + streamed(half.shard(2, 1)) == streamed(half)
    with pytest.raises(IndexError, match="out of range"):
        half.shard(2, 2)


@pytest.mark.skipif(not hasattr(datasets.IterableDataset, "repeat"), reason="datasets is too old")
def test_a_repeated_iterable_dataset_gives_all_of_its_rows():
    shares = rows_by_rank(Stream(iterable().repeat(None), batch_size=8), 2, steps=30)
    assert sorted(flat(shares)) == sorted([*range(80)] * 3)


@pytest.mark.parametrize(
    "step",
    [
        lambda data: datasets.concatenate_datasets([data, data]),
        lambda data: data.shuffle(0, buffer_size=16).take(30),
        lambda data: data.filter(lambda _, at: at % 3 == 0, with_indices=True),
        lambda data: data.map(lambda it: it, batched=True, batch_size=7, drop_last_batch=True),
        lambda data: datasets.concatenate_datasets([data.take(5), data.skip(70)]),
    ],
)
def test_ranks_together_read_what_an_iterable_dataset_gives(step):
    source = step(iterable())
    expected = sorted(row["input_ids"][0] // 100 - 1 for row in source)
    assert sorted(flat(rows_by_rank(Stream(source, batch_size=6), 2))) == expected


@pytest.mark.parametrize("split", [lambda it: of_rank(it, 0, 2), lambda it: it.shard(2, 0)])
def test_splitting_an_iterable_dataset_that_is_shuffled_without_a_seed_is_refused(split):
    with pytest.raises(ValueError, match="without a seed.*seed="):
        split(Stream(iterable().shuffle().map(dict)))
    with warnings.catch_warnings(action="error"):
        split(Stream(iterable().shuffle(2**63)))


def test_an_iterable_dataset_is_not_split_twice():
    own = Stream(split_dataset_by_node(iterable(), 1, 2))
    with pytest.raises(ValueError, match="without shard\\(\\) or split_dataset_by_node"):
        of_rank(own, 1, 2)
    assert len(flat(row_numbers(of_rank(own, 0, 1)))) == 40


def test_an_iterable_dataset_s_own_shuffle_mixes_its_shards():
    shares = rows_by_rank(Stream(iterable().shuffle(0, buffer_size=40)), 2)
    assert sorted(flat(shares)) == list(range(80))
    assert all(len({row // 10 for row in share[:10]}) > 2 for share in shares)


@pytest.mark.parametrize(
    "changed",
    [
        {"padding_free": True},
        {"max_length": 4, "truncation": True},
        {"pad_to_multiple_of": 8},
        {"padding": "max_length", "max_length": 10},
    ],
)
def test_a_state_under_a_budget_refuses_other_widths(changed):
    loader = Loader(Stream(dataset(60)), max_tokens=30)
    next(iter(loader))
    with pytest.raises(ValueError, match="widths was"):
        Loader(Stream(dataset(60)), Collator(**changed), max_tokens=30).load_state_dict(
            loader.state_dict()
        )


@pytest.mark.parametrize("options", [{}, {"max_tokens": 20, "group_by_length": True}])
def test_the_state_of_another_rank_resumes_exactly(tmp_path, options):
    stream = Stream(write_files(tmp_path, [40, 9, 31]), batch_size=6).shuffle(3, 16)
    first, unbroken = of_rank(stream, 0, 2, **options), plain(of_rank(stream, 1, 2, **options))
    for done, _ in zip(range(1, len(unbroken)), first, strict=False):
        resumed = of_rank(stream, 1, 2, **options)
        resumed.load_state_dict(first.state_dict())
        assert plain(resumed) == unbroken[done:]
    assert done > 5


def sorted_labels(path):
    labels = np.arange(20_000) // 10_000
    if path.suffix == ".parquet":
        pq.write_table(pa.table({"label": labels}), path)
    else:
        with pa.output_stream(path) as file:
            file.write("".join(f'{{"label": {label}}}\n' for label in labels).encode())
    return Stream(path)


@pytest.mark.parametrize("suffix", [".parquet", ".jsonl.gz"])
def test_the_default_buffer_mixes_a_file_of_one_long_part(tmp_path, monkeypatch, suffix):
    monkeypatch.setattr(stream_module, "DEFAULT_ROWS", 500)
    stream = sorted_labels(tmp_path / f"sorted{suffix}")
    with warnings.catch_warnings(action="error"):
        assert 200 < sum(streamed(stream.shuffle(0), "label")[:500]) < 300
        assert sum(streamed(stream.shuffle(0, 500), "label")[:500]) == 0


def test_a_part_that_no_default_buffer_can_mix_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(stream_module, "DEFAULT_BYTES", 100)
    stream = sorted_labels(tmp_path / "sorted.jsonl.gz")
    with pytest.raises(ValueError, match="cannot mix.*cache_dir.*buffer_size=10000"):
        next(iter(Loader(stream, batch_size=4, shuffle=True)))
    assert len(list(Loader(stream.shuffle(0, 10_000), batch_size=10_000, shuffle=True))) == 2


def test_a_shuffle_over_enough_parts_keeps_its_small_buffer(tmp_path, monkeypatch):
    monkeypatch.setattr(stream_module, "DEFAULT_ROWS", 500)
    pq.write_table(pa.table({"n": range(20_000)}), tmp_path / "a.parquet", row_group_size=500)
    stream = Stream(tmp_path)
    assert streamed(stream.shuffle(0), "n") == streamed(stream.shuffle(0, 500), "n")


def test_the_default_buffer_is_bounded_in_bytes(monkeypatch):
    monkeypatch.setattr(stream_module, "DEFAULT_BYTES", 10 * 4004)
    source = table([[100 * (row + 1)] * 1000 for row in range(60)])
    stream = Stream(lambda: source.to_batches(7))
    rows = [row[0] // 100 - 1 for row in streamed(stream.shuffle(0))]
    assert [row // 10 for row in rows] == [row // 10 for row in range(60)]
    assert rows != sorted(rows)
    assert streamed(stream.shuffle(0, 10_000))[:10] != streamed(stream.shuffle(0))[:10]


def test_a_share_of_a_row_group_does_not_keep_the_rest_alive(tmp_path):
    pq.write_table(table([[7] * 100] * 6400), tmp_path / "group.parquet")
    held = []

    def measure(batch):
        held.append((batch.get_total_buffer_size(), batch.nbytes))
        return batch

    assert len(list(of_rank(Stream(tmp_path, transform=measure), 0, 64, batch_size=1))) > 90
    assert all(total < 2 * own for total, own in held)
