"""The test files of the Arrow and Parquet projects collate to their published values."""

import gzip
import json
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pytest
from file_samples import both_readers

NESTED = ["nested", "nested_large_offsets", "recursive_nested"]
ARROW = [
    "0.14.1/generated_nested",
    *(f"1.0.0-{order}endian/generated_{name}" for order in ("big", "little") for name in NESTED),
    *(f"cpp-21.0.0/generated_{name}" for name in [*NESTED, "list_view", "custom_metadata"]),
]

# These files come with no list of their values, so these are as pyarrow.parquet reads them.
THREES = [[1, 2, 3], [4, 5, 6], [7, 8, 9]]
PARQUET = {
    "datapage_v2.snappy": {"e": [[1, 2, 3], None, None, [1, 2, 3], [1, 2]], "b": [1, 2, 3, 4, 5]},
    "list_columns": {"int64_list": [[1, 2, 3], [None, 1], [4]]},
    "map_no_value": {"my_list": THREES, "my_map_no_v": THREES},
    "nested_lists.snappy": {"b": [1, 1, 1]},
    "nonnullable.impala": {"Int_Array": [[-1]], "int_array_array": [[[-1, -2], []]]},
    "null_list": {"emptylist": [[]]},
    "nullable.impala": {
        "int_array": [[1, 2, 3], [None, 1, 2, None, 3, None], [], None, None, None, None],
        "int_array_Array": [
            [[1, 2], [3, 4]],
            [[None, 1, 2, None], [3, None, 4], [], None],
            [None],
            [],
            None,
            None,
            [None, [5, 6]],
        ],
    },
    "old_list_structure": {"a": [[[1, 2], [3, 4]]]},
    "repeated_no_annotation": {"id": [1, 2, 3, 4, 5, 6]},
    "repeated_primitive_no_list": {"Int32_list": [[0, 1, 2, 3], [], [4], [5, 6, 7, 8]]},
}


def published(field, column):
    """The Python values of a column in the JSON format of Arrow's integration tests."""
    kind = field["type"]["name"]
    children = list(map(published, field["children"], column.get("children", [])))
    starts = [int(offset) for offset in column.get("OFFSET", [])]
    if kind in ("list", "largelist"):
        values = [children[0][a:b] for a, b in pairwise(starts)]
    elif kind in ("listview", "largelistview"):
        values = [children[0][a : a + int(n)] for a, n in zip(starts, column["SIZE"], strict=True)]
    elif kind == "fixedsizelist":
        size = field["type"]["listSize"]
        values = [children[0][at * size : (at + 1) * size] for at in range(column["count"])]
    elif kind == "struct":
        names = [child["name"] for child in field["children"]]
        values = [dict(zip(names, row, strict=True)) for row in zip(*children, strict=True)]
    else:
        convert = {"int": int, "floatingpoint": lambda value: float(np.float32(value)), "utf8": str}
        values = [convert[kind](value) for value in column["DATA"]]
    return [v if valid else None for v, valid in zip(values, column["VALIDITY"], strict=True)]


def leaves(value, place=()):
    if isinstance(value, list):
        for at, inner in enumerate(value):
            yield from leaves(inner, (*place, at))
    elif value is not None:
        yield place, value


def check(read, path, columns):
    rows = read.rows(path)
    for name, values in columns.items():
        assert [row[name] for row in rows] == values
        numbers = dict(leaves(values))
        if not all(isinstance(number, int | float) for number in numbers.values()):
            continue
        batch = read.batch(path, columns=[name], nulls="pad")
        expected, mask = np.zeros_like(batch[name]), np.zeros(batch[name].shape, np.int64)
        for place, number in numbers.items():
            expected[place], mask[place] = number, 1
        np.testing.assert_array_equal(batch[name], expected)
        np.testing.assert_array_equal(batch.get(f"{name}_mask", mask), mask)


@both_readers
@pytest.mark.parametrize("suffix", [".arrow_file", ".stream"])
@pytest.mark.parametrize("name", ARROW)
def test_arrow(read, public_data, name, suffix):
    stem = public_data / "format-tests/arrow-testing" / name
    with gzip.open(f"{stem}.json.gz") as file:
        described = json.load(file)
    columns = {
        field["name"]: [
            value
            for batch in described["batches"]
            for value in published(field, batch["columns"][at])
        ]
        for at, field in enumerate(described["schema"]["fields"])
    }
    check(read, f"{stem}{suffix}", columns)


@both_readers
@pytest.mark.parametrize("name", PARQUET)
def test_parquet(read, public_data, name):
    if name == "old_list_structure" and pa.__version__.startswith("18."):
        pytest.skip("pyarrow 18 reads these lists as structs")
    check(read, public_data / f"format-tests/parquet-testing/{name}.parquet", PARQUET[name])
