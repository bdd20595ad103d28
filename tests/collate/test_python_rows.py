"""Rows and columns that are Python objects already."""

import numpy as np
import pytest
import torch

from padwise import Collator, DataError, Dataset, pad_batch
from reference import lists

CELLS = [
    list,
    tuple,
    np.array,
    np.uint16,
    lambda row: np.array(row, ">i4"),
    lambda row: np.repeat(row, 2)[::2],
    lambda row: np.array(row, object),
    lambda row: list(np.int32(row)),
    torch.tensor,
    lambda row: list(torch.tensor(row)),
    lambda row: torch.tensor(row, dtype=torch.bfloat16, requires_grad=True),
]


@pytest.mark.parametrize("cell", CELLS)
def test_cells_of_any_kind(cell):
    batch = Collator()([{"input_ids": cell(row)} for row in ([1, 2], [], [3])])
    assert batch["input_ids"].tolist() == [[1, 2], [0, 0], [3, 0]]
    assert batch["input_ids"].dtype == torch.int64


def test_other_values_pass_through_untouched():
    image = object()
    rows = [{"x": [1], "image": image, "meta": {"tags": ["a"], "n": np.int8(3)}, "none": None}] * 2
    batch = pad_batch(rows, [1])
    assert batch["image"][0] is image
    assert (lists(batch["meta"]), batch["none"]) == ({"tags": [["a"]], "n": [3]}, [None])


def test_types_widen_as_cells_arrive():
    batch = pad_batch({"x": [[], [1], [0.5]], "y": [[True], [2], []], "z": [[True], [], [False]]})
    assert (batch["x"].tolist(), batch["y"].tolist()) == ([[0], [1], [0.5]], [[1], [2], [0]])
    assert batch["z"].dtype == torch.bool


def test_arrays_of_several_axes():
    rows = [{"x": np.ones((2, 1), int)}, {"x": torch.ones(1, 2, dtype=torch.long)}]
    assert pad_batch(rows)["x"].tolist() == [[[1, 0], [1, 0]], [[1, 1], [0, 0]]]
    columns = {"input_ids": torch.tensor([[1, 2], [3, 4]]).T, "label": np.array([0, 1])}
    assert pad_batch(columns)["input_ids"].tolist() == [[1, 3], [2, 4]]


def test_a_dataset_reads_a_list_of_dicts_as_columns():
    rows = [{"input_ids": [1, 2]}, {"input_ids": [3]}]
    assert list(Dataset([{"input_ids": [[1, 2]]}, {"input_ids": [[3]]}])) == rows
    with pytest.raises(DataError, match="look like rows"):
        Dataset(rows)


def test_a_null_struct_stays_null():
    assert [row["m"] for row in Dataset({"m": [{"a": 1}, None]})] == [{"a": 1}, None]


def test_labels_that_are_all_none():
    rows = [{"input_ids": None, "labels": None}]
    assert pad_batch(rows, nulls="pad")["labels"].tolist() == [-100]
    assert pad_batch(rows, nulls="pad", objective="causal")["labels"].shape == (1, 0)


def looped():
    cell = []
    cell.append(cell)
    return cell


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([{"x": [1]}, {"x": [2], "y": 1}], "'y' is missing from row 0"),
        ([{"x": [1]}, [2]], "row 1 is a list"),
        ([{"x": [1]}, {"x": ["a"]}], "'x', row 1: mixes"),
        ([{"x": [1]}, {"x": [[1]]}], "'x', row 1: mixes"),
        ([{"x": [1]}, {"x": [2**63]}], "'x', row 1: .*too large"),
        ([{"x": np.uint64([2**63])}], "'x', row 0: .*too large"),
        ([{"input_ids": [2**53 + 1]}, {"input_ids": [1.0]}], "row 1: .*too large"),
        ([{"x": looped()}], "more than 8 deep"),
        ([{"x": [1]}, {"x": None}], "'x', row 1: .*null"),
        ([{"x": np.ma.array([1, 2], mask=[0, 1])}], "'x', row 0: .*null"),
        ({"x": [[1]], "y": [[1], [2]]}, "differ in their number of rows"),
        ({"x": np.ma.array([[1, 2]], mask=[[0, 1]])}, "'x', row 0: .*null"),
        ({"x": np.ones(2, np.longdouble)}, "'x' cannot be held"),
        ({"x": np.array(3)}, "'x' is one ndarray"),
        ({"x": [[1]], "y": 3}, "'y' is one int"),
    ],
)
def test_bad_rows_are_named(data, message):
    with pytest.raises(DataError, match=message):
        pad_batch(data)


@pytest.mark.parametrize("data", [3, None, "data.arrow", [[1, 2], [3]]])
def test_what_is_no_batch(data):
    with pytest.raises(TypeError):
        pad_batch(data)
