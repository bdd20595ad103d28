"""`map_batches` on datasets and streams, and the things that a function may return."""

import json
import pickle

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest

from loading_samples import threads_end
from padwise import DataError, Dataset, Loader, Stream, mix
from padwise._schema.notes import separator_ids

COLUMNS = {"n": list(range(100)), "input_ids": [[row] * (row % 5 + 1) for row in range(100)]}
DATA = Dataset(COLUMNS)


def uneven(batch):
    """Drops some rows, doubles others, and tells the size of its batch."""
    numbers = [n for n in batch["n"].to_pylist() for _ in range(n % 3) if not 20 <= n < 50]
    return {"n": numbers, "input_ids": [[n, len(batch)] for n in numbers]}


def as_dataset(function, data=DATA, **options):
    return list(data.map_batches(function, **options))


def as_stream(function, data=DATA, **options):
    return list(map(dict, Stream(data, batch_size=9).map_batches(function, **options)))


both_kinds = pytest.mark.parametrize("run", [as_dataset, as_stream])


@pytest.mark.slow
@both_kinds
@pytest.mark.parametrize("num_threads", [1, 3])
def test_the_rows_are_those_of_datasets(run, num_threads):
    import datasets

    stock = datasets.Dataset.from_dict(COLUMNS).shuffle(0)
    expected = stock.map(
        lambda rows: uneven(pa.record_batch(dict(rows))), batched=True, batch_size=7
    )
    assert run(uneven, Dataset(stock), batch_size=7, num_threads=num_threads) == expected.to_list()


@both_kinds
def test_types_widen_and_arrays_may_be_filled_again(run):
    out = np.zeros(10, np.int64)

    def function(batch):
        out[:] = batch["n"]
        return {"n": out, "late": [None if n < 50 else str(n) for n in out]}

    expected = [{"n": n, "late": None if n < 50 else str(n)} for n in range(100)]
    assert run(function, batch_size=10) == expected


@both_kinds
@pytest.mark.parametrize("num_threads", [1, 2])
def test_a_failure_names_its_rows(run, num_threads):
    with pytest.raises(ZeroDivisionError) as caught:
        run(
            lambda batch: {"x": [1 / (batch["n"][0].as_py() - 30)]},
            batch_size=10,
            num_threads=num_threads,
        )
    assert "the 10 rows from row 30" in caught.value.__notes__[0]
    with pytest.raises(DataError, match="have the function return the same columns"):
        run(lambda batch: {str(batch["n"][0]): [1]}, batch_size=10, num_threads=num_threads)
    with pytest.raises(TypeError, match="cannot read a NoneType"):
        run(lambda batch: None)
    del caught
    threads_end()


def test_with_a_path_the_result_is_saved_and_mapped(tmp_path):
    def wide(batch):
        return {"x": np.ones((len(batch), 1000))}

    before = pa.total_allocated_bytes()
    saved = DATA.map_batches(wide, batch_size=7, path=tmp_path / "wide")
    assert pa.total_allocated_bytes() - before < 8000
    assert len(pickle.dumps(saved)) < 8000
    assert list(saved) == list(Dataset(tmp_path / "wide")) == as_dataset(wide)
    with pytest.raises(FileExistsError):
        DATA.map_batches(lambda batch: pytest.fail("it ran"), path=tmp_path / "wide")
    with pytest.raises(KeyError):
        DATA.map_batches(lambda batch: batch["absent"], path=tmp_path / "failed")
    assert [path.name for path in tmp_path.iterdir()] == ["wide"]


@pytest.mark.parametrize("data", [DATA, DATA.select([])], ids=["all dropped", "none given"])
def test_a_result_without_rows_keeps_its_columns(data, tmp_path):
    for path in (None, tmp_path / "saved"):
        result = data.map_batches(lambda batch: batch.slice(0, 0), batch_size=30, path=path)
        assert (len(result), result.column_names) == (0, ["n", "input_ids"])


def test_what_is_known_of_the_rows_stays():
    packs = DATA.select_columns("input_ids").pack(4, separator=7, overflow="split")
    same = packs.map_batches(lambda batch: batch.to_pydict())
    assert list(same) == list(packs)
    assert separator_ids(same.schema) == [7]
    pieces = DATA.map_batches(lambda batch: {"token": batch["input_ids"].flatten()})
    for data in (same, pieces):
        with pytest.raises(DataError, match="copies or pieces"):
            data.train_test_split(0.5)
    fewer = DATA.map_batches(lambda batch: batch.filter(pc.less(batch["n"], 10)))
    assert len(fewer.train_test_split(0.5)["test"]) == 5


def ids_only(batch):
    return batch.select(["input_ids"])


CHAINS = {
    "last": lambda rows: rows.shuffle(0, 20).map_batches(uneven, batch_size=7, num_threads=2),
    "first": lambda rows: rows.map_batches(uneven, batch_size=7).shuffle(0, 20),
    "around packs": lambda rows: (
        rows.map_batches(ids_only).pack(8).map_batches(lambda batch: batch[1:], batch_size=6)
    ),
    "around a mix": lambda rows: mix(
        [rows.map_batches(uneven, batch_size=7), rows], [1, 1]
    ).map_batches(ids_only, batch_size=11),
}


@pytest.mark.parametrize("chain", CHAINS)
@pytest.mark.slow
def test_a_pass_resumes_at_every_step(chain):
    def loader():
        stream = CHAINS[chain](Stream(DATA, batch_size=9))
        return Loader(stream, lambda rows: [row["input_ids"] for row in rows], batch_size=5)

    first = loader()
    steps = [(batch, json.dumps(first.state_dict())) for batch in first]
    assert len(steps) > 5
    for done, (_, state) in enumerate(steps, 1):
        resumed = loader()
        resumed.load_state_dict(json.loads(state))
        assert list(resumed) == [batch for batch, _ in steps[done:]]


def test_a_stage_enters_pickles_states_and_shares():
    stream = Stream(DATA).map_batches(uneven, batch_size=7)
    assert list(map(dict, pickle.loads(pickle.dumps(stream)))) == list(map(dict, stream))
    other = Loader(Stream(DATA).map_batches(uneven, batch_size=8), batch_size=5)
    with pytest.raises(ValueError, match="map_batches"):
        other.load_state_dict(Loader(stream, batch_size=5).state_dict())
    shares = [[row["n"] for row in stream.shard(2, rank)] for rank in range(2)]
    assert sorted(shares[0] + shares[1]) == [row["n"] for row in stream]


def test_ranks_stay_even_if_the_function_drops_one_end():
    stream = Stream(DATA).map_batches(lambda batch: batch.filter(pc.less(batch["n"], 50)))
    assert all(20 <= len(list(stream.shard(2, rank))) <= 30 for rank in range(2))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["lazy", "dataset", "splits", "iterable", "list"])
def test_a_source_function_may_return(kind):
    import datasets
    import polars

    stock = datasets.Dataset.from_dict(COLUMNS).shuffle(0)
    lazy = polars.from_dicts(stock.to_list()).lazy()
    source = {
        "lazy": lazy,
        "dataset": stock,
        "splits": datasets.DatasetDict(train=stock),
        "iterable": stock.to_iterable_dataset(),
        "list": [lazy.head(10), stock.select(range(10, 100))],
    }[kind]
    assert list(map(dict, Stream(lambda: source))) == stock.to_list()
    assert (
        list(map(dict, Stream(lambda: source, columns=["n"])))
        == stock.select_columns("n").to_list()
    )
    if kind in ("lazy", "dataset"):
        assert list(Dataset(source)) == as_dataset(lambda batch: source) == stock.to_list()


@pytest.mark.parametrize("result", [None, "rows.parquet"])
def test_a_source_function_that_returns_no_rows_is_named(result):
    with pytest.raises(TypeError, match="the source function returned a"):
        list(Stream(lambda: result))


def test_the_remedies_of_a_mix_work():
    other = DATA.remove_columns("n")
    with pytest.raises(DataError, match=r"calling select_columns\("):
        mix([DATA, other], [1, 1])
    assert len(mix([DATA.select_columns("input_ids"), other], [1, 1])) > 100
    with pytest.raises(DataError, match=r"calling map_batches\(lambda batch: batch.select"):
        list(mix([Stream(DATA), Stream(other)], [1, 1]))
    assert len(list(mix([Stream(DATA).map_batches(ids_only), Stream(other)], [1, 1]))) > 100


@pytest.mark.parametrize("kind", [Dataset, Stream])
def test_a_mix_takes_no_stored_padding_for_tokens(kind):
    padded = kind({"input_ids": [[5, 0, 0, 0]] * 10, "attention_mask": [[1, 0, 0, 0]] * 10})
    with pytest.raises(DataError, match='stored with padding.*by="rows"'):
        list(mix([padded], [1]))
    mixed = mix([padded], [1], by="rows")
    assert len(list(mixed)) == mixed.report[0].tokens == 10
