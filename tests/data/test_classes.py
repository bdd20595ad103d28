"""`class_encode_column`, and splits that keep each class's share."""

import pickle
from collections import Counter

import numpy as np
import pyarrow as pa
import pytest

from padwise import DataError, Dataset, Stream, mix
from padwise._schema.metadata import class_names


@pytest.mark.slow
@pytest.mark.parametrize(
    "values",
    [["pos", "Neg", None, "é", "pos", ""], [10, 2, 2, 1], [0.5, 10.0], [True, None, False]],
    ids=["texts", "integers", "floats", "booleans"],
)
def test_classes_are_those_of_datasets(values, tmp_path):
    import datasets

    columns = {"before": list(range(len(values))), "label": values, "after": values}
    expected = datasets.Dataset.from_dict(columns).class_encode_column("label")
    data = Dataset(columns).class_encode_column("label")
    assert list(data) == expected.to_list()
    data.save(tmp_path / "saved", progress=False)
    assert (
        datasets.load_from_disk(tmp_path / "saved").features["label"] == expected.features["label"]
    )


@pytest.mark.slow
def test_lists_of_classes(tmp_path):
    import datasets

    tags = pa.array([["O"], ["O", "B-PER"], [], None], pa.large_list(pa.string()))[1:]
    Dataset({"tags": tags}).class_encode_column("tags").save(tmp_path / "saved", progress=False)
    saved = datasets.load_from_disk(tmp_path / "saved")
    assert list(saved["tags"]) == [[1, 0], [], None]
    assert saved.features["tags"].feature.names == ["B-PER", "O"]


def test_the_names_follow_the_column():
    labels = pa.chunked_array([pa.array(part).dictionary_encode() for part in (["b", "c"], ["a"])])
    data = Dataset({"ids": [[1], [2], [3]], "y": labels, "z": ["x"] * 3}).select([2, 0])
    data = data.class_encode_column("y").class_encode_column("z")
    assert list(data) == [{"ids": [3], "y": 0, "z": 0}, {"ids": [1], "y": 1, "z": 0}]
    derived = [
        data.shuffle(0),
        data.select_columns("y"),
        data.add_column("n", [1, 2]),
        data.rename_columns({"y": "label"}).rename_columns({"label": "y"}),
        Dataset([data, data]),
        data.map_batches(lambda batch: batch.to_pydict()),
        pickle.loads(pickle.dumps(data)),
        next(Stream(data).batches()),
    ]
    assert [class_names(each.schema)["y"] for each in derived] == [["a", "b"]] * len(derived)
    swapped = data.map_batches(lambda batch: {"y": 1 - batch["y"].to_numpy()})
    assert not class_names(swapped.schema)


def test_what_cannot_be_encoded_or_joined():
    data = Dataset({"y": ["a", "b"], "meta": [{"k": 1}] * 2})
    with pytest.raises(DataError, match="ClassLabel already"):
        data.class_encode_column("y").class_encode_column("y")
    with pytest.raises(DataError, match="single text or number"):
        data.class_encode_column("meta")
    with pytest.raises(DataError, match="numbers its classes differently"):
        Dataset([data.select([row]).class_encode_column("y") for row in (0, 1)])
    assert len(data.select([]).class_encode_column("y")) == 0


@pytest.mark.parametrize("test_size", [0.1, 0.5, 1, 37, 0.99])
def test_each_class_keeps_its_share(test_size):
    sizes = {"a": 150, "b": 41, None: 7, "d": 2}
    labels = [label for label, size in sizes.items() for _ in range(size)]
    data = Dataset({"n": np.arange(200), "y": labels})
    split = data.train_test_split(test_size, 1, stratify_by_column="y")
    count = len(data.train_test_split(test_size)["test"])
    assert len(split["test"]) == count
    assert sorted(row["n"] for side in split.values() for row in side) == list(range(200))
    found = Counter(split["test"]["y"].to_pylist())
    assert all(abs(found[label] - size * count / 200) < 1 for label, size in sizes.items())
    for seed, is_same in ((1, True), (2, False)):
        other = data.train_test_split(test_size, seed, stratify_by_column="y")
        assert (list(other["train"]) == list(split["train"])) == is_same


def test_what_cannot_be_stratified():
    data = Dataset({"input_ids": [[1]] * 5, "y": [0, 0, 1, 1, 2]})
    with pytest.raises(DataError, match="only one row of the class 2"):
        data.train_test_split(2, stratify_by_column="y")
    with pytest.raises(DataError, match="single text or number"):
        data.train_test_split(2, stratify_by_column="input_ids")
    repeated = mix([data], [1], size=40).select_columns("y").class_encode_column("y")
    with pytest.raises(DataError, match="copies or pieces"):
        repeated.train_test_split(0.5, stratify_by_column="y")
