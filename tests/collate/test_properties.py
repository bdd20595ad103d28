"""Random data, layouts and options against the naive reference."""

import pickle
import random
import warnings

import numpy as np
import pyarrow as pa
import pytest

import padwise
import reference
from layouts import random_column, random_table
from reference import lists

pytestmark = pytest.mark.filterwarnings("ignore:truncation left a row", "ignore:a batch has no")
CASES = 150


def random_options(rng):
    options = {
        "pad_value": rng.choice([0, 2, 50]),
        "padding_side": rng.choice(["left", "right"]),
        "pad_to_multiple_of": rng.choice([None, None, 1, 3, 8]),
        "dtype": rng.choice(["int64", "int32"]),
        "mask_dtype": rng.choice(["int64", "int32", "bool"]),
        "return_tensors": rng.choice(["pt", "np"]),
    }
    if rng.random() < 0.5:
        options["max_length"] = rng.randint(1, 14)
        options["truncation"] = True
        options["truncation_side"] = rng.choice(["left", "right"])
        options["padding"] = rng.choice(["longest", "max_length"])
    return options


def random_rows(rng, *, nulls=False, zeros=True):
    choices = {name: [0, 1, 1] for name in reference.COMPANION_PADS} | {"labels": [-100, 3, 4, 5]}
    choices["attention_mask"] = [0, 1, 1, 1] if zeros else [1]
    choices = {name: values for name, values in choices.items() if rng.random() < 0.4}
    choices = {"input_ids": range(10), **choices}
    rows = []
    for _ in range(rng.randint(1, 9)):
        length = rng.choice([0, 1, rng.randint(0, 12), rng.randint(0, 40)])
        row = {name: rng.choices(values, k=length) for name, values in choices.items()}
        if nulls:
            row = {
                name: [None if rng.random() < 0.1 else it for it in values]
                or ([] if name == "labels" else None)
                for name, values in row.items()
            }
        rows.append(row)
    return rows


def check(rng, rows, options):
    table = random_table(rng, rows)
    indices = rng.choices(range(len(rows)), k=rng.randint(1, 8))
    expected = reference.collate([rows[index] for index in indices], **options)
    collator = padwise.Collator(**options)
    dataset = pickle.loads(pickle.dumps(padwise.Dataset(table)))
    assert lists(padwise.pad_batch(table, indices, **options)) == expected
    assert lists(collator(dataset.__getitems__(indices))) == expected
    assert lists(collator([rows[index] for index in indices])) == expected
    assert dataset.select(indices).to_arrow().to_pylist() == [rows[index] for index in indices]


@pytest.mark.parametrize("nulls", ["raise", "pad"])
@pytest.mark.parametrize("objective", [None, "causal"])
@pytest.mark.slow
def test_padded_batches(objective, nulls):
    for seed in range(CASES):
        rng = random.Random(seed)
        options = random_options(rng) | {"objective": objective, "nulls": nulls}
        options["return_position_ids"] = rng.random() < 0.5
        options["position_ids_start"] = rng.choice([None, 2])
        check(rng, random_rows(rng, nulls=nulls == "pad"), options)


@pytest.mark.parametrize(("listed", "padding_free"), [(True, False), (False, True), (True, True)])
@pytest.mark.slow
def test_packed_batches(listed, padding_free):
    for seed in range(CASES):
        rng = random.Random(seed)
        options = random_options(rng) | {"padding_free": padding_free}
        options |= {"padding": "longest"} if padding_free else {}
        options["objective"] = rng.choice([None, "causal"])
        options["position_ids_start"] = rng.choice([None, 2])
        rows = random_rows(rng, zeros=False)
        check(rng, with_documents(rng, rows) if listed else rows, options)


def with_documents(rng, rows):
    for row in rows:
        length = len(row["input_ids"])
        cuts = sorted(rng.choices(range(length + 1), k=rng.randint(0, 3)))
        row["seq_lengths"] = np.diff([0, *cuts, length]).tolist()
    return rows


@pytest.mark.parametrize("listed", [False, True])
def test_packed_rows(listed):
    for seed in range(CASES):
        rng = random.Random(seed)
        options = random_options(rng) | {"objective": rng.choice([None, "causal"])}
        options["pad_value"] = 2
        options["position_ids_start"] = rng.choice([None, 2])
        rows = random_rows(rng, zeros=False)
        for number, row in enumerate(rows):  # Each id tells its row.
            row["input_ids"] = [10 * (number + 1) + it for it in row["input_ids"]]
        table = random_table(rng, with_documents(rng, rows) if listed else rows)
        batch = lists(padwise.pad_batch(table, pack_rows=True, **options))

        lines = batch["input_ids"]
        packs = [[*dict.fromkeys(it // 10 - 1 for it in line if it >= 10)] for line in lines]
        assert batch == reference.collate(rows, packs=packs, **options)
        kept = [reference.cut(row["input_ids"], options) for row in rows]
        assert sorted(np.concatenate(packs)) == [number for number, it in enumerate(kept) if it]
        lengths, width = [len(it) for it in kept if it], reference.width_of(kept, options)
        assert len(packs) == max(reference.best_fit_decreasing(lengths, width), 1)


def random_nested(rng, depth):
    if rng.random() < 0.08:
        return None
    return [random_nested(rng, depth - 1) for _ in range(rng.randint(0, 4))] if depth else 7


@pytest.mark.parametrize("depth", [2, 3, 4])
def test_nested_lists(depth):
    for seed in range(CASES):
        rng = random.Random(seed)
        options = random_options(rng) | {"nulls": "pad"}
        rows = [random_nested(rng, depth) for _ in range(rng.randint(1, 5))]
        table = pa.table({"x": random_column(rng, rows, depth)})
        values, mask = reference.pad_nested(rows, depth, options["pad_value"], options)
        batch = padwise.pad_batch(table, **options)
        assert batch["x"].shape == batch["x_mask"].shape == values.shape
        assert lists(batch) == {"x": values.tolist(), "x_mask": mask.tolist()}
        assert padwise.Dataset(table).to_arrow()["x"].to_pylist() == rows


def random_ragged(rng, length, depth):
    """A list of `length` members, with `depth` more levels within it."""
    if not depth:
        return [rng.randint(1, 9) for _ in range(length)]
    return [random_ragged(rng, rng.randint(0, 3), depth - 1) for _ in range(length)]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("depth", [0, 1, 2])
def test_roles(depth):
    roles = {"w": "per_token", "y": "labels", "f": "features", "c": "concat"}
    for seed in range(CASES):
        rng = random.Random(seed)
        options = random_options(rng) | {"roles": roles}
        ids = [random_ragged(rng, rng.randint(0, 12), 0) for _ in range(rng.randint(1, 5))]
        size = [rng.randint(1, 3) for _ in range(depth)]
        columns = {
            "w": [random_ragged(rng, len(row), depth) for row in ids],
            "y": [random_ragged(rng, rng.randint(0, 12), depth) for _ in ids],
            "f": [random_ragged(rng, rng.randint(0, 20), depth) for _ in ids],
            "c": [np.full([rng.randint(0, 20), *size], len(row)).tolist() for row in ids],
        }
        table = {name: random_column(rng, rows, depth + 1) for name, rows in columns.items()}
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "truncation left a row")
            batch = padwise.pad_batch({"input_ids": random_column(rng, ids), **table}, **options)

        features, mask = reference.pad_nested(columns["f"], depth + 1, 0, {})
        assert lists(batch) == reference.collate([{"input_ids": it} for it in ids], **options) | {
            "w": reference.pad_frames(columns["w"], depth, 0, options),
            "y": reference.pad_frames(columns["y"], depth, reference.IGNORE, options),
            "f": features.tolist(),
            "f_mask": mask.tolist(),
            "c": [member for row in columns["c"] for member in row],
        }
