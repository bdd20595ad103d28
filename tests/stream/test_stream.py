"""Stream: its sources, its transform and its look-ahead."""

import errno
import itertools
import pickle
import threading
import time

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from torch.utils.data import DataLoader

from loading_samples import (
    dataset,
    documents,
    eventually,
    flat,
    row_numbers,
    run_python,
    streamed,
    table,
    write,
    write_files,
)
from padwise import Collator, DataError, Dataset, Loader, Stream, _files

ROWS = documents(57)


def hugging_face(rows=ROWS):
    return datasets.Dataset(table(rows).append_column("n", pa.array(range(len(rows)))))


SOURCES = {
    "parquet": lambda folder: write_files(folder, [30, 0, 2, 25]),
    "arrow": lambda folder: write_files(folder, [30, 0, 2, 25], ".arrow") and folder,
    "json lines": lambda folder: write_files(folder, [30, 2, 25], ".jsonl") and f"{folder}/*.jsonl",
    "Dataset": lambda _: dataset(70).select(range(57)),
    "table": lambda _: table(ROWS),
    "datasets.Dataset": lambda _: hugging_face(ROWS[::-1]).select(range(56, -1, -1)),
    "IterableDataset": lambda _: hugging_face().to_iterable_dataset(num_shards=3),
    "mapped IterableDataset": lambda _: hugging_face().to_iterable_dataset().map(dict),
    "function": lambda _: lambda: table(ROWS).to_batches(20),
    "function of single rows": lambda _: lambda: table(ROWS).to_batches(1),
    "function of a table": lambda _: lambda: table(ROWS),
}


def by_rank(stream, ranks, **options):
    options = {"batch_size": 4, "world_size": ranks, "even_batches": False, **options}
    return [flat(row_numbers(Loader(stream, rank=rank, **options))) for rank in range(ranks)]


@pytest.mark.parametrize("kind", SOURCES)
@pytest.mark.slow
def test_every_source_gives_its_rows_in_order_and_once_over_ranks(tmp_path, kind):
    stream = Stream(SOURCES[kind](tmp_path), columns=["input_ids"], batch_size=8)
    assert streamed(stream) == ROWS
    assert [dict(row) for row in stream] == [{"input_ids": row} for row in ROWS]
    assert flat(row_numbers(Loader(stream, batch_size=5))) == list(range(57))
    for ranks, shuffle in itertools.product([2, 5], [False, True]):
        assert sorted(flat(by_rank(stream, ranks, shuffle=shuffle))) == list(range(57))


@pytest.mark.parametrize("kind", SOURCES)
def test_an_unknown_column_raises(tmp_path, kind):
    source = SOURCES[kind](tmp_path)
    with pytest.raises(DataError, match="absent"):
        streamed(Stream(source, columns=["absent"]))


def test_an_iterable_dataset_is_read_as_it_iterates():
    source = hugging_face().to_iterable_dataset(num_shards=4).shuffle(1, buffer_size=9).skip(5)
    source.set_epoch(2)
    assert streamed(Stream(source)) == [row["input_ids"] for row in source]
    assert source.epoch == 2


@pytest.mark.parametrize(
    "choose",
    [
        lambda rows: rows.take(10),
        lambda rows: rows.skip(10).map(lambda row: row),
        lambda rows: datasets.interleave_datasets([rows, rows.filter(lambda row: row["n"] < 9)]),
    ],
)
def test_ranks_get_the_rows_that_an_iterable_dataset_chose(choose):
    source = choose(hugging_face().to_iterable_dataset(num_shards=4))
    assert sorted(flat(by_rank(Stream(source), 2))) == sorted(row["n"] for row in source)


@pytest.mark.parametrize(
    ("counts", "suffix", "chunk"),
    [
        ([12_000], ".parquet", 100),
        ([12_000], ".parquet", 12_000),
        ([12_000], ".jsonl", None),
        ([12_000], ".arrow", 100),
        ([200, 9000, 300, 2000, 500], ".arrow", 500),
    ],
)
def test_one_large_file_or_uneven_files_leave_no_straggler(tmp_path, counts, suffix, chunk):
    shares = by_rank(Stream(write_files(tmp_path, counts, suffix, chunk)), 4, batch_size=500)
    assert sorted(flat(shares)) == list(range(12_000))
    assert all(2400 < len(share) < 3600 for share in shares)


def test_a_rank_reads_only_its_own_files_and_transforms_only_its_own_rows(tmp_path, monkeypatch):
    paths, read, seen = write_files(tmp_path, [20] * 24, ".arrow", chunk=20), set(), []
    read_part = _files.read_part
    monkeypatch.setattr("padwise._stream.files._LEAST_BYTES", 1)
    monkeypatch.setattr(
        _files, "read_part", lambda part, *a, **k: read.add(part.file) or read_part(part, *a, **k)
    )
    stream = Stream(paths, transform=lambda batch: seen.append(len(batch)) or batch)
    loader = Loader(stream, batch_size=4, rank=1, world_size=4, even_batches=False)
    assert len(flat(row_numbers(loader))) == sum(seen) == 120
    assert len(read) == 6


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
@pytest.mark.parametrize("kind", ["parquet", "IterableDataset", "function"])
def test_it_splits_itself_over_workers(tmp_path, kind):
    stream = Stream(SOURCES[kind](tmp_path), columns=["input_ids"], batch_size=7)
    loader = DataLoader(stream, batch_size=4, num_workers=3, collate_fn=Collator())
    assert sorted(flat(row_numbers(loader))) == list(range(57))


@pytest.mark.parametrize("start", ["fork", "spawn"])
@pytest.mark.slow
def test_set_epoch_reaches_persistent_workers(tmp_path, start):
    stream = Stream(write_files(tmp_path, [20] * 3)).shuffle(0, 16)
    workers = {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": start}
    loader = DataLoader(stream, batch_size=4, collate_fn=Collator(), **workers)
    orders = []
    for epoch in range(2):
        stream.set_epoch(epoch)
        orders.append(flat(row_numbers(loader)))
        assert orders[-1] == [row[0] // 100 - 1 for row in streamed(stream)]
    assert orders[0] != orders[1]


def test_a_copy_has_an_epoch_of_its_own(tmp_path):
    stream = Stream(write_files(tmp_path, [20] * 3)).shuffle(0, 16)
    stream.set_epoch(3)
    expected, copy = streamed(stream), pickle.loads(pickle.dumps(stream))
    stream.set_epoch(4)
    assert streamed(copy) == expected != streamed(stream)


@pytest.mark.slow
def test_saving_does_not_import_torch_and_a_later_torch_takes_it_as_iterable(tmp_path):
    code = """
        import sys, padwise
        stream = padwise.Stream({"input_ids": [[1], [2, 3]]})
        stream.shuffle(0).pack(4).save(sys.argv[1], progress=False)
        print({"torch", "datasets", "transformers"} & set(sys.modules))
        from torch.utils.data import DataLoader
        loader = DataLoader(stream, 2, collate_fn=padwise.Collator())
        print([batch["input_ids"].tolist() for batch in loader])
    """
    assert run_python(code, tmp_path / "out").splitlines() == ["set()", "[[[1, 0], [2, 3]]]"]


@pytest.mark.slow
def test_a_tokenizer_as_the_transform(tmp_path, texts, bert):
    pq.write_table(pa.table({"text": texts[:50], "n": range(50)}), tmp_path / "a.parquet")
    given = []

    def tokenize(batch):
        given.append((type(batch), batch.schema.names, len(batch)))
        return bert(batch["text"].to_pylist(), truncation=True)

    stream = Stream(tmp_path, columns=["text"], transform=tokenize, batch_size=20)
    assert streamed(stream) == bert(texts[:50], truncation=True)["input_ids"]
    assert given == [(pa.RecordBatch, ["text"], rows) for rows in (20, 20, 10)]


def test_a_transform_may_drop_and_add_rows():
    def transform(batch):
        return {"input_ids": [row for row in batch[0].to_pylist() if len(row) > 7 for _ in "ab"]}

    expected = [row for row in ROWS if len(row) > 7 for _ in "ab"]
    assert streamed(Stream(table(ROWS), transform=transform, batch_size=2)) == expected


def test_threads_transform_at_once_and_keep_the_order():
    together = threading.Barrier(3, timeout=20)

    def transform(batch):
        together.wait()
        time.sleep(0.002 * (-batch[0][0][0].as_py() // 100 % 3))
        return batch

    assert streamed(Stream(table(ROWS), transform=transform, batch_size=1, num_threads=3)) == ROWS


@pytest.mark.parametrize("threads", [1, 3])
def test_it_runs_ahead_until_lookahead_bytes_of_output_wait(threads):
    read, made = [], []
    megabyte = table([[1] * 250_000])

    def source():
        while True:
            read.append(None)
            yield table([[1]])

    def transform(batch):
        made.append(None)
        return megabyte

    rows = iter(Stream(source, transform=transform, lookahead="10MB", num_threads=threads))
    for taken in (1, 2):
        next(rows)
        eventually(lambda: len(made) >= taken + 10)  # noqa: B023
        time.sleep(0.1)
        assert len(made) < taken + 10 + threads
        assert len(read) <= len(made) + 1


def test_a_batch_does_not_wait_for_rows_that_it_does_not_need():
    asked = threading.Event()

    def source():
        yield table(ROWS[:4])
        assert asked.wait(20)

    batches = iter(Loader(Stream(source), batch_size=2))
    assert row_numbers([next(batches), next(batches)]) == [[0, 1], [2, 3]]
    asked.set()
    assert list(batches) == []


def test_files_may_differ_in_width_and_order_but_not_in_columns(tmp_path):
    narrow = pa.array([[1]], pa.list_(pa.int8()))
    pq.write_table(pa.table({"input_ids": narrow, "n": [1]}), tmp_path / "a.parquet")
    pq.write_table(pa.table({"n": [2], "input_ids": [[2**40]]}), tmp_path / "b.parquet")
    [batch] = Loader(Stream(tmp_path), batch_size=2)
    assert (batch["input_ids"].tolist(), batch["n"].tolist()) == ([[1], [2**40]], [1, 2])
    Stream(tmp_path).save(tmp_path / "_saved", progress=False)
    assert [row["input_ids"] for row in Dataset(tmp_path / "_saved")] == [[1], [2**40]]

    write(tmp_path / "c.parquet", [[3]])
    with pytest.raises(DataError, match="'n' is in .* but not in .*c.parquet"):
        list(Loader(Stream(f"{tmp_path}/*.parquet"), batch_size=1))


def test_a_pandas_index_is_left_out(tmp_path):
    table(ROWS).to_pandas().iloc[[5, 1, 2]].to_parquet(tmp_path / "a.parquet")
    assert next(Stream(tmp_path).batches()).schema.names == ["input_ids"]


@pytest.mark.parametrize(
    "use",
    [
        lambda stream: Loader(stream, Collator(max_length=20), batch_size=4),
        lambda stream: Loader(stream, Collator(max_length=20), batch_size=4, shuffle=True),
        lambda stream: Loader(stream, max_tokens=20, group_by_length=True),
        lambda stream: stream.shuffle(0, 16).pack(20).batches(),
    ],
)
def test_a_bad_row_is_named_by_its_file_and_its_row_there(tmp_path, use):
    write(tmp_path / "a.parquet", ROWS)
    write(tmp_path / "b.parquet", [*ROWS[:33], [1] * 21, *ROWS[:5]])
    with pytest.raises(DataError, match="row 33 of .*b.parquet"):
        list(use(Stream(tmp_path, batch_size=7)))


@pytest.mark.parametrize("library", [np, torch])
def test_a_buffer_that_is_filled_again_does_not_alter_earlier_rows(library):
    buffer = library.zeros((1, 2), dtype=library.int64)

    def fill(number):
        buffer[:] = number
        return {"input_ids": buffer}

    made = Stream(lambda: map(fill, range(4)))
    numbers = Stream({"n": range(4)}, transform=lambda b: fill(b[0][0].as_py()), batch_size=1)
    for stream in (made, numbers):
        assert sorted(streamed(stream.shuffle(0))) == [[0, 0], [1, 1], [2, 2], [3, 3]]


@pytest.mark.parametrize("make", [lambda rows: (each for each in [rows]), pa.Table.to_reader])
def test_a_function_that_returns_a_used_iterator_raises(make):
    batches = make(table(ROWS))
    stream = Stream(lambda: batches)
    assert streamed(stream) == ROWS
    with pytest.raises(ValueError, match="earlier pass"):
        streamed(stream)


@pytest.mark.parametrize("retries", [0, 1])
def test_a_mounted_file_system_that_falters_is_tried_again(tmp_path, monkeypatch, retries):
    pq.write_table(table(ROWS), tmp_path / "a.parquet")
    iter_batches, faults = pq.ParquetFile.iter_batches, iter([2, 5])

    def faltering(self, _size, *arguments, **keywords):
        fault = next(faults, None)
        for index, batch in enumerate(iter_batches(self, 3, *arguments, **keywords)):
            if index == fault:
                raise OSError(errno.ESTALE, "Stale file handle")
            yield batch

    monkeypatch.setattr(pq.ParquetFile, "iter_batches", faltering)
    stream = Stream(tmp_path / "a.parquet", retries=retries)
    if retries:
        assert streamed(stream) == ROWS
    else:
        with pytest.raises(OSError, match="Stale file handle"):
            streamed(stream)


def test_no_rows(tmp_path):
    stream = Stream(write(tmp_path / "a.parquet", [])).shuffle(0).pack(4)
    assert list(Loader(stream, max_tokens=8)) == list(stream) == streamed(stream) == []


def test_a_loader_over_a_stream_has_no_length():
    with pytest.raises(TypeError, match="no len"):
        len(Loader(Stream(dataset(3)), batch_size=1))


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: Stream([]), ValueError, "empty"),
        (lambda: Stream(3), TypeError, "int"),
        (lambda: Stream("absent.parquet"), FileNotFoundError, "absent"),
        (lambda: Stream(iter([table(ROWS)])), TypeError, "only once"),
        (lambda: Stream(datasets.DatasetDict(a=None, b=None)), ValueError, "pass one of them"),
        (lambda: streamed(Stream(lambda: table(ROWS).to_pylist())), DataError, "give rows"),
        (lambda: Stream(Stream(dataset(1))), TypeError, "batches"),
        (lambda: Stream(dataset(1), columns=[]), ValueError, "columns"),
        (lambda: Stream(dataset(1), transform="upper"), TypeError, "transform"),
        (lambda: Stream(dataset(1), batch_size=0), ValueError, "batch_size"),
        (lambda: Stream(dataset(1), num_threads=0), ValueError, "num_threads"),
        (lambda: Stream(dataset(1), lookahead="far"), ValueError, "lookahead"),
        (lambda: Stream(dataset(1), retries=-1), ValueError, "retries"),
        (lambda: Stream(dataset(1)).shuffle(0, 0), ValueError, "buffer_size"),
        (lambda: Stream(dataset(1)).pack(4, strategy="tight"), ValueError, "strategy"),
        (lambda: Stream(dataset(1)).set_epoch(-1), ValueError, "epoch"),
        (lambda: streamed(Stream(dataset(1), transform=lambda _: None)), TypeError, "NoneType"),
    ],
)
def test_bad_arguments(make, error, message):
    with pytest.raises(error, match=message):
        make()


@pytest.mark.parametrize("reader", [Dataset, Stream])
@pytest.mark.parametrize("classes", [("ab", "ba"), (None, "ab", "ba"), ("ab", None, "ba")])
def test_files_that_number_their_classes_differently_are_refused(tmp_path, reader, classes):
    for number, names in enumerate(classes):
        data = datasets.Dataset.from_dict({"input_ids": [[5], [6]], "label": [0, 1]})
        if names:
            data = data.cast_column("label", datasets.ClassLabel(names=list(names)))
        data.to_parquet(tmp_path / f"{number}.parquet")
    with pytest.raises(DataError, match="'label' numbers its classes differently"):
        list(reader(tmp_path))


@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_a_function_may_return_one_frame(library):
    columns = {"input_ids": [[1], [2]], "labels": [[7], [8]]}
    frame = pytest.importorskip(library).DataFrame(columns)
    assert pa.Table.from_batches(Stream(lambda: frame).batches()).to_pydict() == columns


@pytest.mark.parametrize(
    ("library", "name"), [("pandas", "Series"), ("polars", "Series"), ("pyarrow", "array")]
)
def test_a_function_may_return_one_column(library, name):
    rows = [[1, 2], [3]]
    column = getattr(pytest.importorskip(library), name)(rows)
    assert [row["input_ids"] for row in Stream(lambda: column)] == rows


def test_a_pandas_index_that_was_asked_for_stays(tmp_path):
    columns = {"input_ids": [[1], [2]], "key": ["x", "y"]}
    path = tmp_path / "frame.parquet"
    pa.table(columns).to_pandas().set_index("key").to_parquet(path)
    stream = Stream(path, columns=list(columns), transform=lambda batch: batch)
    assert pa.Table.from_batches(stream.batches()).to_pydict() == columns
    assert Dataset(Dataset(path, columns=list(columns)).to_arrow()).column_names == list(columns)
    assert Dataset(path).column_names == list(columns)
