"""Light rows read only what is asked for, notice every change, and are collected."""

import gc
import random
import weakref

import numpy as np
import pyarrow as pa
import pytest

from layouts import random_column
from padwise import Collator, Dataset, Stream
from padwise._data import cells, export

TABLE = pa.table(
    {
        "input_ids": pa.array([[1000, 2000], [3000], []], pa.list_(pa.uint16())),
        "scores": pa.array([[0.5, float("inf")], [1.0], []], pa.list_(pa.float32())),
        "passages": [[[1], [2, 3]], [[4]], [[5]]],
        "inner": [{"tags": [7]}, {"tags": [8, 9]}, {"tags": []}],
        "hash": pa.array([2**63 - 1, 1, 0], pa.uint64()),
        "flags": [[True], [False], []],
        "label": pa.array([-1, 0, 1], pa.int8()),
        "name": ["a", None, "c"],
    }
)


def test_each_value_is_what_pyarrow_makes_of_it():
    table = TABLE.append_column("gaps", [[[None], None, [1]]])
    table = table.append_column("huge", pa.array([2**64 - 1, 0, 0], pa.uint64()))
    rows = Dataset(table).select([2, 0, 1]).__getitems__([1, 2, 0])
    read = [{name: row[name] for name in table.column_names} for row in rows]
    assert repr(read) == repr(table.to_pylist())


@pytest.mark.parametrize("seed", range(20))
def test_cells_in_any_layout_with_nulls_and_slices(seed):
    rng = random.Random(seed)

    def value(depth):
        if rng.random() < 0.1:
            return None
        return [value(depth - 1) for _ in range(rng.randint(0, 3))] if depth else rng.randint(0, 90)

    def message():
        members = {"n": value(0), "is": rng.choice([True, False, None]), "text": f"é{value(1)}"}
        return rng.choice([members, members, None])

    rows = 12
    columns = {
        f"depth {depth}": random_column(rng, [value(depth) for _ in range(rows)], depth)
        for depth in range(1, 4)
    }
    columns["struct"] = pa.array([message() for _ in range(rows + 3)])[3:]
    columns["chat"] = pa.array([[message(), message()] for _ in range(rows + 9)])[9:]
    columns["date"] = pa.array(range(rows), pa.timestamp("s"))
    table = pa.table(columns)
    read = [dict(row) for row in Dataset(table).__getitems__(range(rows))]
    assert repr(read) == repr(table.to_pylist())


def test_only_the_column_that_is_asked_for_is_read(monkeypatch):
    monkeypatch.delattr(export, "gather")
    (row,) = Dataset(TABLE).__getitems__([0])
    assert (row["input_ids"], row.get("label"), row.get("other", 3)) == ([1000, 2000], -1, 3)


@pytest.mark.parametrize("names", [["label"], ["input_ids"], TABLE.column_names])
def test_rows_that_were_only_read_are_not_read_again_to_be_collated(monkeypatch, names):
    data, collator = Dataset(TABLE), Collator(return_tensors="np")
    expected, rows = collator(data), data.__getitems__([0, 1, 2])
    assert [[row[name] for name in names] for row in rows]
    monkeypatch.delattr(cells, "to_table")
    monkeypatch.delattr(type(data._view), "value")
    monkeypatch.delattr(type(data._view), "take")
    np.testing.assert_equal(dict(collator(rows)), dict(expected))


@pytest.mark.parametrize(
    "change",
    [
        lambda row: row["input_ids"].pop(),
        lambda row: row["input_ids"].reverse(),
        lambda row: row["passages"][1].append(6),
        lambda row: row["inner"]["tags"].append(6),
        lambda row: row["inner"].update(tags=[7.5]),
        lambda row: row.update(label=float(row["label"])),
        lambda row: row.__setitem__("label", 5),
        lambda row: row.__delitem__("scores"),
        lambda row: row.setdefault("more", 1),
        lambda row: row.update(renamed=row.pop("name")),
    ],
)
def test_every_kind_of_change_reaches_the_batch(change):
    (light,), plain = Dataset(TABLE).__getitems__([0]), TABLE.to_pylist()[0]
    change(light)
    change(plain)
    collator = Collator(return_tensors="np")
    assert repr(collator([light])) == repr(collator([plain]))


class Holder:
    pass


@pytest.mark.parametrize("through", ["itself", "its dataset", "a stream's row"])
def test_a_cycle_through_a_row_is_collected(through):
    data, holder = Dataset(TABLE), Holder()
    row = next(iter(Stream(data))) if through == "a stream's row" else data.__getitems__([0])[0]
    row["holder"], holder.back = holder, data if through == "its dataset" else row
    alive = weakref.ref(holder)
    del data, holder, row
    gc.collect()
    assert alive() is None


def test_a_dataset_that_keeps_its_own_rows_is_collected():
    data = Dataset(TABLE)
    data.first = data.__getitems__([0, 1])
    data._view.owner = data
    alive = weakref.ref(data)
    del data
    gc.collect()
    assert alive() is None


def test_a_dataset_is_freed_at_once_without_a_cycle():
    data = Dataset(TABLE)
    assert data.__getitems__([0])[0]["label"] == -1
    alive = weakref.ref(data._view)
    del data
    assert alive() is None
