"""Ranks get equal shares of rows that nobody has counted."""

import collections
import itertools
import json
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from loading_samples import flat, plain, streamed, table
from padwise import Collator, DataError, Loader, Stream, _files
from padwise._stream import files as files_module
from padwise._stream import spread
from real_ranks import run_on_ranks

NUMPY = Collator(return_tensors="np")
STEP = [100] * 100 + [10] * 900


def write(folder, suffix, lengths_by_file):
    """A row's ids, or the words of its text, all are the row's number."""
    numbers = itertools.count()
    for at, lengths in enumerate(lengths_by_file):
        rows, path = [[next(numbers)] * length for length in lengths], folder / f"{at:03}{suffix}"
        if suffix == ".parquet":
            pq.write_table(table(rows), path, row_group_size=20, use_dictionary=False)
            continue
        if suffix.startswith(".jsonl"):
            lines = [json.dumps({"input_ids": row}) for row in rows]
        else:
            lines = ["text"] * (suffix == ".csv") + [" ".join(map(str, row)) for row in rows]
        with pa.output_stream(path) as file:
            file.write("".join(f"{line}\n" for line in lines).encode())
    return Stream(folder, transform=to_ids if suffix in (".csv", ".txt") else None)


def to_ids(batch):
    return {"input_ids": [list(map(int, text.split())) for text in batch["text"].to_pylist()]}


def of_rank(stream, rank, ranks, **options):
    options = options if "max_tokens" in options else {"batch_size": 10, **options}
    return Loader(stream, NUMPY, rank=rank, world_size=ranks, even_batches=False, **options)


def batches_by_rank(stream, ranks, epoch=0, **options):
    loaders = [of_rank(stream, rank, ranks, **options) for rank in range(ranks)]
    for loader in loaders:
        loader.set_epoch(epoch)
    return [[batch["input_ids"][:, 0].tolist() for batch in loader] for loader in loaders]


def left_over(shares, rows=None):
    """The rows after the step at which a rank runs out. Each of `rows` rows must occur once."""
    assert rows is None or sorted(flat(flat(shares))) == list(range(rows))
    return set(flat(flat(share[min(map(len, shares)) :] for share in shares)))


@pytest.fixture
def as_if_large(monkeypatch):
    monkeypatch.setattr(files_module, "_LEAST_BYTES", 100_000)
    monkeypatch.setattr(files_module, "_LEAST_OPAQUE_BYTES", 0)
    monkeypatch.setattr(files_module, "_BYTES_A_DISPERSION", 0)
    monkeypatch.setattr(spread, "_STRIPES_A_TEAM", 8)


@pytest.mark.parametrize("suffix", [".jsonl", ".jsonl.gz", ".csv", ".txt", ".parquet"])
@pytest.mark.parametrize(("rows_a_file", "ranks"), [(1000, 2), (250, 7), (50, 3)])
def test_small_files_are_shared_to_the_row(tmp_path, suffix, rows_a_file, ranks):
    files = [STEP[start : start + rows_a_file] for start in range(0, 1000, rows_a_file)]
    shares = batches_by_rank(write(tmp_path, suffix, files), ranks, shuffle=ranks == 7)
    assert len(left_over(shares, 1000)) < ranks
    assert np.ptp([len(flat(share)) for share in shares]) <= 1


def test_many_ranks_share_a_small_file(tmp_path):
    shares = batches_by_rank(write(tmp_path, ".jsonl", [STEP]), 64)
    assert not left_over(shares, 1000)


@pytest.mark.parametrize("suffix", [".jsonl", ".parquet", None])
@pytest.mark.parametrize("lengths", [STEP * 2, [100, 10] * 600, sorted(STEP * 2)])
@pytest.mark.slow
def test_tokens_are_shared_evenly(tmp_path, suffix, lengths):
    rows = [[row] * length for row, length in enumerate(lengths)]
    stream = write(tmp_path, suffix, [lengths]) if suffix else Stream(table(rows))
    assert len(left_over(batches_by_rank(stream, 2, max_tokens=200), len(rows))) <= len(rows) / 50
    packs = batches_by_rank(stream.pack(100, strategy="concat"), 4, batch_size=1)
    assert len(left_over(packs)) <= sum(map(len, packs)) / 50


@pytest.mark.parametrize("files", [[[*STEP, 5]], [STEP, [5]]])
def test_each_epoch_leaves_other_rows_over(tmp_path, files):
    stream = write(tmp_path, ".jsonl", files)
    left = [left_over(batches_by_rank(stream, 2, epoch), 1001) for epoch in range(3)]
    assert len(set.union(*left)) == sum(map(len, left)) == 3


@pytest.mark.usefixtures("as_if_large")
@pytest.mark.parametrize(
    ("suffix", "files", "ranks"),
    [
        (".jsonl", [[100] * 1000 + [10] * 9000], 2),
        (".jsonl", [np.linspace(2, 40, 10_000).astype(int).tolist()], 3),
        (".jsonl", [[100] * 500, [10] * 4500] * 2, 2),
        (".csv", [[50] * 125, [5] * 125] * 40, 3),
    ],
)
@pytest.mark.slow
def test_large_files_are_shared_without_reading_all(tmp_path, monkeypatch, suffix, files, ranks):
    monkeypatch.setattr(spread, "_STRIPES_A_TEAM", 100)
    stream, read_part, sizes = write(tmp_path, suffix, files), _files.read_part, []
    left = [left_over(batches_by_rank(stream, ranks, epoch), 10_000) for epoch in range(2)]
    assert max(map(len, left)) <= 200
    assert not set.intersection(*left)

    def recording(part, *arguments, **options):
        sizes.append(part.size)
        return read_part(part, *arguments, **options)

    monkeypatch.setattr(_files, "read_part", recording)
    list(of_rank(stream, 1, ranks))
    assert sum(sizes) < 0.55 * sum(path.stat().st_size for path in tmp_path.iterdir())


@pytest.mark.usefixtures("as_if_large")
def test_row_groups_are_shared_by_their_rows_before_a_transform(tmp_path):
    write(tmp_path, ".parquet", [[400] * 500, [3] * 4500])
    shares = batches_by_rank(Stream(tmp_path, transform=lambda batch: batch), 2)
    assert not left_over(shares, 5000)


def test_rows_of_very_unequal_sizes_are_dealt_by_larger_teams(tmp_path, monkeypatch):
    monkeypatch.setattr(files_module, "_LEAST_BYTES", 20_000)
    lengths = np.random.default_rng(0).lognormal(3, 1.5, 1200).astype(int) + 1
    assert not left_over(batches_by_rank(write(tmp_path, ".jsonl", [lengths]), 8), 1200)


@pytest.mark.usefixtures("as_if_large")
@pytest.mark.parametrize("ranks", [2, 8])
@pytest.mark.parametrize("options", [{}, {"shuffle": True}, {"max_tokens": 2000}])
@pytest.mark.slow
def test_a_share_resumes_exactly(tmp_path, ranks, options):
    write(tmp_path, ".jsonl", [STEP, [100] * 100, STEP[::-1]])
    stream = Stream(tmp_path, batch_size=7)
    loader, batches, states = of_rank(stream, 1, ranks, **options), [], []
    loader.set_epoch(1)
    for batch in loader:
        batches += plain([batch])
        states.append(json.dumps(loader.state_dict()))
    for done in range(0, len(batches), len(batches) // 4):
        resumed = of_rank(Stream(tmp_path, batch_size=7), 1, ranks, **options)
        resumed.load_state_dict(json.loads(states[done]))
        assert plain(resumed) == batches[done + 1 :]


@pytest.mark.usefixtures("as_if_large")
@pytest.mark.parametrize(("suffix", "count"), [(".jsonl", 2), (".jsonl", 3), (".csv", 2)])
def test_a_shard_keeps_its_rows_in_any_epoch_and_for_any_workers(tmp_path, suffix, count):
    stream, seen = write(tmp_path, suffix, [STEP] * 2), []
    for index in range(count):
        shard = stream.shard(count, index)
        own = sorted(row[0] for row in streamed(shard))
        shard.set_epoch(index + 1)
        workers = [shard.shard(index + 2, worker) for worker in range(index + 2)]
        assert sorted(row[0] for worker in workers for row in streamed(worker)) == own
        seen += own
    assert sorted(seen) == list(range(2000))


@pytest.mark.slow
def test_the_workers_of_shards_get_equally_many_batches(tmp_path):
    from torch.utils.data import DataLoader

    stream = write(tmp_path, ".jsonl", [STEP])
    shards = (stream.shard(2, index) for index in range(2))
    loaders = (DataLoader(shard, 10, collate_fn=NUMPY, num_workers=2) for shard in shards)
    shares = [[batch["input_ids"][:, 0].tolist() for batch in loader] for loader in loaders]
    assert not left_over(shares, 1000)


def test_a_transform_gets_no_more_than_batch_size_rows(tmp_path):
    write(tmp_path, ".jsonl", [STEP])
    sizes = collections.Counter()
    stream = Stream(
        tmp_path, transform=lambda rows: sizes.update([len(rows)]) or rows, batch_size=4
    )
    batches_by_rank(stream, 3)
    assert max(sizes) == 4
    assert sum(size * count for size, count in sizes.items()) == 1000


def test_an_error_names_the_row_of_the_file(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"input_ids": [1]}\n' * 7 + '{"input_ids": [1, null]}\n')
    with pytest.raises(DataError, match="row 7 of .*a.jsonl"):
        batches_by_rank(Stream(tmp_path), 2)


@pytest.mark.slow
def test_real_ranks_read_all_of_an_uneven_file(tmp_path):
    (tmp_path / "data").mkdir()
    write(tmp_path / "data", ".jsonl", [STEP])
    for first, second in run_on_ranks(__file__, tmp_path).values():
        assert sorted(first + second) == list(range(1000))


if __name__ == "__main__":
    import torch.distributed

    torch.distributed.init_process_group("gloo")
    folder = Path(sys.argv[1])
    loader = Loader(Stream(folder / "data"), NUMPY, batch_size=10)
    epochs = {at: flat(batch["input_ids"][:, 0].tolist() for batch in loader) for at in range(2)}
    (folder / f"{torch.distributed.get_rank()}.json").write_text(json.dumps(epochs))
    torch.distributed.destroy_process_group()
