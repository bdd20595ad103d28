import copy
import pickle
import resource
from collections.abc import Mapping

import datasets
import numpy as np
import pyarrow as pa
import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader, Subset, default_collate
from transformers import DataCollatorWithPadding

from padwise import Batch, Collator, DataError, Dataset, pad_batch
from reference import lists

ROWS = [{"input_ids": [n] * (n % 4 + 1), "label": n, "name": f"row {n}"} for n in range(10)]


@pytest.fixture
def dataset():
    return Dataset(pa.Table.from_batches(pa.Table.from_pylist(ROWS).to_batches(3)))


@pytest.fixture(scope="module")
def tokenized(bert, texts, tmp_path_factory):
    """Real text, memory-mapped."""
    columns = {**bert(texts[:1500], truncation=True), "label": [n % 3 for n in range(1500)]}
    path = tmp_path_factory.mktemp("tokenized")
    datasets.Dataset.from_dict(columns).save_to_disk(path, num_shards=3)
    return datasets.load_from_disk(path)


def labels(dataset):
    return [row["label"] for row in dataset]


def test_rows_and_description(dataset):
    assert (len(dataset), dataset.column_names) == (10, ["input_ids", "label", "name"])
    assert dataset.schema.field("label").type == pa.int64()
    assert [dataset[n] for n in range(10)] == list(dataset) == ROWS
    assert (type(dataset[0]), dataset[-1], dataset[np.int32(2)]) == (dict, ROWS[-1], ROWS[2])
    assert pa.table(dataset).to_pylist() == ROWS
    with pytest.raises(IndexError, match="index 10 is out of range for 10 rows"):
        dataset[10]


def test_lengths(dataset):
    lengths = dataset.select([3, 0]).lengths()
    assert (lengths.dtype, lengths.tolist()) == (np.int64, [4, 1])
    other = Dataset({"weights": [[0.5], []], "tokens": [None, [1, 2]], "words": [["a"], None]})
    assert (other.lengths().tolist(), other.lengths("words").tolist()) == ([0, 2], [1, 0])
    for name in ("label", "missing"):
        with pytest.raises(DataError, match=name):
            dataset.lengths(name)


def test_views_compose(dataset):
    indices = np.array([9, 2, 2, -3])
    view = dataset.select(indices)
    indices[:] = 0
    assert labels(view) == [9, 2, 2, 7]
    assert labels(view.select(range(3, 0, -2))) == [7, 2]
    assert list(dataset.select([])) == []
    shuffled = labels(dataset.shuffle(1))
    assert sorted(shuffled) == list(range(10))
    assert labels(dataset.shuffle(1)) == shuffled != labels(dataset.shuffle(2))
    shards = [labels(dataset.shuffle(1).shard(3, index)) for index in range(3)]
    assert shards == [shuffled[:4], shuffled[4:7], shuffled[7:]]
    assert labels(Dataset([view, dataset.shard(5, 0)], columns=["label"])) == [9, 2, 2, 7, 0, 1]
    for bad in (lambda: dataset.select(range(11)), lambda: dataset.shard(3, 3)):
        with pytest.raises(IndexError):
            bad()


def test_shuffles_never_change():
    """Stored loader states depend on it."""
    assert labels(Dataset({"label": range(10)}).shuffle(0)) == [1, 4, 5, 8, 6, 7, 0, 2, 9, 3]


def test_light_rows_act_as_dicts(dataset):
    rows = dataset.__getitems__([4, 1])
    assert type(rows) is list
    assert all(isinstance(row, Mapping) and not isinstance(row, dict) for row in rows)
    assert rows == [ROWS[4], ROWS[1]] == pickle.loads(pickle.dumps(rows))
    assert {**rows[0]} == dict(rows[0].items()) == copy.deepcopy(rows[0]) == ROWS[4]
    assert ("name" in rows[0], len(rows[0]), rows[0].get("other", 3)) == (True, 3, 3)
    assert default_collate(dataset.__getitems__([0, 4]))["label"].tolist() == [0, 4]


def test_light_rows_that_are_kept_or_changed_are_not_reused(dataset):
    kept = dataset.__getitems__([0, 1, 2])[1]
    dataset.__getitems__([3, 4, 5])[0]["label"] = 99
    assert dataset.__getitems__([6, 7, 8]) == ROWS[6:9]
    assert kept == ROWS[1]
    assert labels(dataset.__getitems__([9] * 5000)[-1:]) == [9]


def test_the_collator_never_builds_rows(dataset, monkeypatch):
    monkeypatch.delattr(type(dataset._view), "row")
    monkeypatch.delattr(type(dataset._view), "value")
    rows = dataset.__getitems__([4, 1]) + dataset.select([7, 8]).__getitems__([1, 0])
    assert list(rows[0].keys()) == dataset.column_names
    assert Collator()(rows[:2])["labels"].tolist() == [4, 1]
    assert Collator()([rows[n] for n in (2, 0, 3, 1)])["labels"].tolist() == [8, 4, 7, 1]


def test_changes_to_light_rows_are_honoured(dataset):
    rows = dataset.__getitems__([0, 1])
    rows[0]["input_ids"].append(7)
    assert [row.pop("name") for row in rows] == ["row 0", "row 1"]
    batch = Collator()(rows)
    assert (batch["input_ids"].tolist(), "name" in batch) == ([[0, 7], [1, 1]], False)
    assert dataset[0] == ROWS[0]
    (row,) = dataset.__getitems__([1])
    row.update(input_ids=np.array(row["input_ids"]) + 1, label=1.0)
    batch = Collator()([row])
    assert (batch["input_ids"].tolist(), batch["labels"].dtype) == ([[2, 2]], torch.float32)


VIEWS = {
    "plain": lambda data: data,
    "shuffle": lambda data: data.shuffle(seed=0),
    "filter": lambda data: data.filter(lambda row: row["label"] == 1).shuffle(seed=1),
    "test_split": lambda data: data.train_test_split(0.3, seed=0)["test"],
    "contiguous": lambda data: data.select(range(400, 700)),
    "joined": lambda data: datasets.concatenate_datasets([data.shuffle(seed=0), data]),
    "formatted": lambda data: data.with_format("torch", columns=["input_ids", "label"]),
    "renamed": lambda data: data.remove_columns("attention_mask").rename_column("label", "n"),
}


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.slow
def test_the_same_tensors_as_the_stock_collator(tokenized, bert, view):
    data = VIEWS[view](tokenized)
    stock = DataLoader(data, 64, collate_fn=DataCollatorWithPadding(bert))
    swapped = DataLoader(data, 64, collate_fn=Collator(bert))
    fast = DataLoader(pickle.loads(pickle.dumps(Dataset(data))), 64, collate_fn=Collator(bert))
    for expected, *batches in zip(stock, swapped, fast, strict=True):
        for batch in batches:
            torch.testing.assert_close(dict(batch), dict(expected), rtol=0, atol=0)
    assert lists(Collator(bert)(data))["input_ids"] == lists(bert.pad(data[:])["input_ids"])


def test_the_stock_collator_works_on_light_rows(tokenized, bert):
    collator = DataCollatorWithPadding(bert)
    batch = collator(Dataset(tokenized).__getitems__([5, 3]))
    assert lists(dict(batch)) == lists(dict(collator(tokenized.__getitems__([5, 3]))))


def test_hugging_face_sources():
    data = datasets.Dataset.from_list(ROWS)
    splits = datasets.DatasetDict(train=data.select([1, 0]), test=data.select([5]))
    assert labels(Dataset(splits, split="train")) == [1, 0]
    assert labels(Dataset([splits["train"], pa.Table.from_pylist(ROWS[7:8]), splits["test"]])) == [
        1,
        0,
        7,
        5,
    ]
    assert Dataset(data, columns=["name", "label"]).column_names == ["name", "label"]
    with pytest.raises(DataError, match="several splits; choose one of 'train', 'test'"):
        Dataset(splits)
    with pytest.raises(DataError, match="transform"):
        Dataset(data.with_transform(dict))
    with pytest.raises(TypeError, match="padwise.Stream"):
        Dataset(data.to_iterable_dataset())
    with pytest.raises(DataError, match="'label' is in source 0 but not in source 1"):
        Dataset([data, data.remove_columns("label")])


def test_classes_that_are_numbered_differently_are_not_joined():
    data = datasets.Dataset.from_dict({"label": [0, 1]})
    one, other = (
        data.cast_column("label", datasets.ClassLabel(names=list(it))) for it in ("ab", "ba")
    )
    assert len(Dataset([one, one])) == 4
    with pytest.raises(DataError, match="'label' numbers its classes differently"):
        Dataset([one, other])


def test_arrays_of_a_declared_shape_are_not_cut():
    features = {
        "box": datasets.Array2D((2, 2), "int32"),
        "frames": datasets.Array2D((None, 2), "int32"),
    }
    rows = [[[1, 2], [3, 4]]]
    data = datasets.Dataset.from_dict({"box": rows, "frames": rows}, datasets.Features(features))
    batch = lists(pad_batch(data, max_length=1, truncation=True))
    assert batch == {"box": rows, "frames": [[[1, 2]]], "frames_mask": [[1]]}


def test_errors_name_the_row_as_the_user_knows_it(tmp_path):
    table = pa.table({"input_ids": [[1], [2], [3], None]})
    with pytest.raises(DataError, match="'input_ids', row 3:"):
        pad_batch(table, [3])
    with pytest.raises(DataError, match="'input_ids', row 1:"):
        pad_batch(datasets.Dataset(table).select([2, 3, 0]))
    with pytest.raises(DataError, match=r"row 3 \(row 0 of this view\)"):
        pad_batch(Dataset(table).select([3]))
    Dataset(table).save(tmp_path / "saved", num_shards=2, progress=False)
    with pytest.raises(DataError, match=r"row 3 \(row 1 of .*saved.*\.arrow\)"):
        pad_batch(Dataset(tmp_path / "saved"))


@pytest.mark.parametrize("format", ["arrow", "parquet"])
def test_pickles_hold_no_tokens_of_files(tokenized, tmp_path, format):
    Dataset(tokenized).save(tmp_path / "saved", format=format, progress=False)
    for source in (tokenized, tmp_path / "saved"):
        view = Dataset(source).select([700, 3])
        pickled = pickle.dumps(view)
        assert len(pickled) < tokenized.data.nbytes / 20
        assert list(pickle.loads(pickled)) == list(tokenized.select([700, 3]))


def test_a_pickle_holds_only_a_slice():
    table = pa.table({"input_ids": [[n] * 100 for n in range(1000)]})
    assert len(pickle.dumps(Dataset(table.slice(5, 2)))) < 5000


@pytest.mark.parametrize("context", [None, "fork", "forkserver", "spawn"])
@pytest.mark.slow
def test_dataloader_workers(tokenized, context):
    subset = Subset(Dataset(tokenized).shuffle(0), range(100, 200))
    workers = {"num_workers": 2, "multiprocessing_context": context} if context else {}
    batches = list(DataLoader(subset, 25, collate_fn=Collator(), **workers))
    for start, batch in zip(range(100, 200, 25), batches, strict=True):
        assert isinstance(batch, Batch)
        expected = pad_batch(subset.dataset, range(start, start + 25))
        torch.testing.assert_close(batch, expected, rtol=0, atol=0)


def test_every_kind_of_value_survives_a_worker():
    def collate(rows):
        batch = Collator(padding_free=True, objective="causal", mask_dtype="bool")(rows)
        extremes = torch.tensor([-(2**63), 2**63 - 1]).repeat(5000)
        odd = {"half": torch.ones(2).bfloat16(), "empty": torch.ones(0, 3), "zero": torch.tensor(1)}
        batch.update(extremes=extremes, strided=torch.arange(20_000).view(2, -1).T, odd=odd)
        return batch

    data = Dataset({"input_ids": [list(range(70_000))], "w": [[0.5] * 70_000], "s": [{"n": 1}]})
    (batch,) = DataLoader(data, collate_fn=collate, num_workers=1)
    torch.testing.assert_close(batch, collate(data), rtol=0, atol=0)
    assert batch["input_ids"].add_(1)[0, 0] == 1


def test_kept_batches_hold_no_descriptors():
    data = Dataset({"input_ids": [[n] * 50 for n in range(2000)]})
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    try:
        batches = list(DataLoader(data, collate_fn=Collator(), num_workers=1))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert [batch["input_ids"][0, 0].item() for batch in batches] == list(range(2000))


def test_other_collate_functions_and_wrappers(dataset):
    names = DataLoader(dataset, 5, collate_fn=lambda rows: [row["name"] for row in rows])
    assert [name for batch in names for name in batch] == [row["name"] for row in ROWS]
    (batch,) = DataLoader(ConcatDataset([dataset, dataset]), 20, collate_fn=Collator())
    assert batch["labels"].tolist() == [*range(10)] * 2


def test_choosing_columns_of_a_dataset():
    packed = Dataset({"input_ids": [[5], [6, 7]]}).pack(4)
    assert Dataset(packed, columns=packed.column_names).report == packed.report
    with pytest.raises(ValueError, match="columns is empty"):
        Dataset(packed, columns=[])


def test_the_items_of_a_torch_mask_are_no_indices():
    data = Dataset({"a": [1, 2, 3]})
    assert list(data.select(list(torch.tensor([1, 0])))) == [{"a": 2}, {"a": 1}]
    with pytest.raises(TypeError, match="must be integers"):
        data.select(list(torch.tensor([True, False, True])))
