"""Filters, splits, column operations and joins, against plain lists of rows and `datasets`."""

import pickle
import random

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest

from loading_samples import documents, plain
from padwise import Collator, DataError, Dataset, Loader, Stream, pad_batch

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

IDS = documents(60)
COLUMNS = {
    "input_ids": IDS,
    "labels": [[-100, *row[1:]] for row in IDS],
    "lang": [["en", "de", None][row % 3] for row in range(60)],
    "score": [row / 4 for row in range(60)],
}
DATA = Dataset(COLUMNS)
TOKENS = DATA.select_columns(["input_ids", "labels"])


def assert_holds(data, rows):
    """By every way that rows leave a dataset."""
    copy = Dataset(pa.Table.from_pylist(rows, data.schema))
    assert [list(row.items()) for row in data] == [list(row.items()) for row in rows]
    assert [data[at] for at in range(len(rows))] == rows
    assert [dict(row) for row in data.__getitems__(range(len(rows)))] == rows
    assert list(pickle.loads(pickle.dumps(data))) == list(Stream(data)) == rows
    for name in data.column_names:
        assert data[name].to_pylist() == [row[name] for row in rows]
        assert data[name].type == data.schema.field(name).type
    if rows and "input_ids" in data.column_names:
        assert data.lengths().tolist() == [len(row["input_ids"]) for row in rows]
        ours, theirs = (Loader(each, batch_size=4, shuffle=True) for each in (data, copy))
        assert plain(ours) == plain(theirs)


def test_each_operation_gives_what_datasets_gives():
    stock = datasets.Dataset.from_dict(COLUMNS).shuffle(1)
    data = Dataset(stock)
    for name, arguments in [
        ("select_columns", [["score", "input_ids"]]),
        ("select_columns", ["lang"]),
        ("remove_columns", ["lang"]),
        ("remove_columns", [["score", "labels"]]),
        ("rename_columns", [{"lang": "language", "score": "weight"}]),
        ("add_column", ["number", list(range(60))]),
    ]:
        assert_holds(getattr(data, name)(*arguments), list(getattr(stock, name)(*arguments)))
    short = stock.filter(lambda row: len(row["input_ids"]) <= 4)
    assert_holds(data.filter(data.lengths() <= 4), list(short))
    english = stock.filter(lambda row: row["lang"] == "en")
    assert_holds(data.filter(pc.equal(data["lang"], "en")), list(english))


def random_step(rng, data, rows, number):
    extra = [name for name in data.column_names if name not in ("input_ids", "seq_lengths")]
    match rng.choice(["filter", "select", "add", "add lists", "rename", "remove", "join"]):
        case "filter":
            mask = [rng.random() < 0.8 for _ in rows]
            return data.filter(mask), [row for row, kept in zip(rows, mask, strict=True) if kept]
        case "select" if rows:
            chosen = rng.choices(range(len(rows)), k=12)
            return data.select(chosen), [rows[at] for at in chosen]
        case "add" | "add lists" as step if rows:
            name = f"added{number}" + "_mask" * (step == "add lists")
            values = [
                rng.randrange(9) if step == "add" else [rng.randrange(2) for _ in row["input_ids"]]
                for row in rows
            ]
            added = [row | {name: value} for row, value in zip(rows, values, strict=True)]
            return data.add_column(name, values), added
        case "rename" if extra:
            old = rng.choice(extra)
            new = f"again{number}_{old}"
            renamed = [{new if key == old else key: it for key, it in row.items()} for row in rows]
            return data.rename_columns({old: new}), renamed
        case "remove" if extra:
            name = rng.choice(extra)
            left = [{key: it for key, it in row.items() if key != name} for row in rows]
            return data.remove_columns(name), left
        case "join":
            other = Dataset(data.to_arrow()) if rng.random() < 0.5 else data
            return Dataset([data, other.select(range(len(rows))[::-2])]), rows + rows[::-2]
    return data, rows


@pytest.mark.filterwarnings("ignore:.*roles")
@pytest.mark.parametrize("seed", range(120))
def test_any_chain_of_views(seed):
    rng = random.Random(seed)
    data = [
        DATA,
        TOKENS.pack(16),
        TOKENS.pack(12, separator=7, overflow="split"),
        TOKENS.pack(8, strategy="concat", separator=7, boundaries=seed % 3 == 0),
    ][seed % 4]
    rows = list(data)
    for number in range(5):
        data, rows = random_step(rng, data, rows, number)
        assert list(data) == rows
    assert_holds(data, rows)


def test_two_columns_can_swap_names():
    swapped = TOKENS.pack(16, separator=7).rename_columns(
        {"input_ids": "labels", "labels": "input_ids"}
    )
    assert swapped["labels"].to_pylist() == TOKENS.pack(16, separator=7)["input_ids"].to_pylist()


def test_packs_of_different_kinds_are_joined():
    narrow = Dataset({"input_ids": pa.array([[1, 2], [3]], pa.list_(pa.uint8()))})
    ids = DATA.select_columns("input_ids")
    parts = [
        ids.pack(16, separator=70_000).shuffle(0),
        narrow.pack(4),
        ids.pack(6, overflow="split", separator=1).select([3, 3, 0]),
        Dataset(ids.pack(32).to_arrow()),
        ids.select([]).pack(8),
    ]
    assert_holds(Dataset(parts), [row for part in parts for row in part])


def test_views_of_files_copy_no_token_and_pickle_as_paths(tmp_path):
    ids = pa.ListArray.from_arrays(np.arange(0, 10**6 + 1, 10**4), np.arange(10**6))
    Dataset({"input_ids": ids, "tokens": ids}).save(tmp_path / "saved", progress=False)
    data, before = Dataset(tmp_path / "saved"), pa.total_allocated_bytes()
    packed = data.pack(2**15, separator=1)
    views = [
        data.filter(np.arange(100) % 2 == 0),
        data.train_test_split(0.1)["train"],
        data.rename_columns({"tokens": "others"}).remove_columns("input_ids"),
        data.add_column("number", np.arange(100)).shuffle(0),
        packed.remove_columns("tokens").add_column("number", np.arange(len(packed))),
        Dataset([packed, data.pack(2**16).shuffle(0)]),
    ]
    column = data["input_ids"]
    assert pa.total_allocated_bytes() - before < 50_000
    assert column.equals(pa.chunked_array([ids]))
    for view in views:
        pickled = pickle.dumps(view)
        assert len(pickled) < 50_000
        assert pickle.loads(pickled).to_arrow().equals(view.to_arrow())


def test_features_follow_their_columns(tmp_path):
    stock = datasets.Dataset.from_dict({"input_ids": IDS[:2], "kind": ["a", "b"], "other": [1, 2]})
    stock = stock.class_encode_column("kind")
    data = Dataset(stock).rename_columns({"kind": "label"}).remove_columns("other")
    data.add_column("kind", [0.5, 1.5]).save(tmp_path / "saved", progress=False)
    features = datasets.load_from_disk(str(tmp_path / "saved")).features
    assert (features["label"], features["kind"].dtype) == (stock.features["kind"], "float64")


def test_an_added_column_is_packed_and_collated_with_the_rest():
    masks = [[at % 2 for at in range(len(row))] for row in IDS[::-1]]
    added = DATA.select_columns("input_ids").select(range(59, -1, -1))
    added = added.add_column("completion_mask", masks)
    copy = Dataset(added.to_arrow())
    assert list(added.pack(16, separator=1)) == list(copy.pack(16, separator=1))
    collator = Collator(objective="causal", padding_free=True)
    assert plain([collator(added)]) == plain([collator(copy)])


@pytest.mark.parametrize(("test_size", "count"), [(0.25, 15), (0.05, 3), (0.001, 1), (7, 7)])
def test_a_split_has_every_row_once(test_size, count):
    split = DATA.train_test_split(test_size, seed=3)
    assert (list(split), len(split["test"])) == (["train", "test"], count)
    assert sorted(row["input_ids"] for part in split.values() for row in part) == IDS
    assert list(split["test"]) == list(DATA.train_test_split(test_size, 3)["test"])
    assert list(split["train"]) != list(DATA.train_test_split(test_size, 4)["train"])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: DATA.filter(lambda row: True), TypeError, r"d.filter\(d.lengths\(\) <= 512\)"),
        (lambda: DATA.filter([True]), ValueError, "1 values for 60 rows"),
        (lambda: DATA.filter(np.arange(60)), TypeError, "not booleans.*select"),
        (lambda: DATA[5:-5], TypeError, r"select\(range\(5, 55\)\)"),
        (lambda: DATA[[1, 2]], TypeError, r"select\(indices\)"),
        (lambda: DATA["nothing"], DataError, "nothing"),
        (lambda: DATA.train_test_split(1.0), ValueError, "between 0 and 1"),
        (lambda: DATA.train_test_split(60), ValueError, "leaves none"),
        (lambda: DATA.remove_columns(["nothing"]), DataError, "nothing"),
        (lambda: DATA.remove_columns(list(COLUMNS)), ValueError, "no column would be left"),
        (lambda: DATA.rename_columns({"lang": "score"}), ValueError, "two columns.*'score'"),
        (lambda: DATA.add_column("lang", IDS), ValueError, "two columns.*'lang'"),
        (lambda: DATA.add_column("new", [1, 2]), ValueError, "2 values for 60 rows"),
    ],
)
def test_a_wrong_call_shows_the_right_one(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_the_boundaries_go_only_if_they_are_removed_by_name():
    packs = TOKENS.pack(16)
    assert "position_ids" not in pad_batch(packs.remove_columns("seq_lengths"))
    assert packs.select_columns("input_ids").column_names == ["input_ids", "seq_lengths"]
    assert packs.select_columns("labels").column_names == ["labels"]


def test_an_error_in_an_added_column_names_its_row():
    data = TOKENS.shuffle(0).add_column(
        "extra_input_ids", [None if at == 4 else [1] for at in range(60)]
    )
    with pytest.raises(DataError, match=r"extra_input_ids.*row 4\b|row 4\b.*extra_input_ids"):
        pad_batch(data)
