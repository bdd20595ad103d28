"""Folders that hold several splits."""

import ast
import re

import pytest
from file_samples import ROWS, ThroughDataset, both_readers, json_lines, write

import padwise

TRAIN, TEST = ROWS[:40], ROWS[40:]


def hub_shards(folder):
    write(folder / "README.md", "# A dataset")
    write(folder / ".gitattributes", "*.parquet filter=lfs")
    write(folder / "data/train-00000-of-00002-9f3a.parquet", TRAIN[:10])
    write(folder / "data/train-00001-of-00002-77b0.parquet", TRAIN[10:])
    write(folder / "data/test-00000-of-00001-0c1d.parquet", TEST)


def subfolders(folder):
    write(folder / "train/0.parquet", TRAIN)
    write(folder / "test/0.parquet", TEST)


def named_files(folder):
    write(folder / "squad_train.jsonl", json_lines(TRAIN))
    write(folder / "squad_test.jsonl", json_lines(TEST))


def numbered_files(folder):
    for name, rows in {"train1": TRAIN[:10], "train2": TRAIN[10:], "test1": TEST}.items():
        write(folder / f"{name}.parquet", rows)


def partitions(folder):
    for name, rows in {"train/a": TRAIN[:10], "train/b": TRAIN[10:], "test/a": TEST}.items():
        write(folder / name / "0.parquet", rows)


def within_folders_named_like_a_split(folder):
    for name, rows in {"a/train": TRAIN[:10], "b/train": TRAIN[10:], "a/test": TEST}.items():
        write(folder / f"training_{name}.parquet", rows)


def named(train, test):
    def make(folder):
        write(folder / f"{train}.jsonl", json_lines(TRAIN))
        write(folder / f"{test}.jsonl", json_lines(TEST))

    return pytest.param(make, id=train)


def in_two_formats(folder):
    write(folder / "train.txt", json_lines(TRAIN))
    write(folder / "test.parquet", TEST)


def dataset_dict(folder):
    from datasets import Dataset, DatasetDict

    DatasetDict(train=Dataset.from_list(TRAIN), test=Dataset.from_list(TEST)).save_to_disk(folder)


@pytest.fixture(
    params=[
        hub_shards,
        subfolders,
        named_files,
        numbered_files,
        partitions,
        within_folders_named_like_a_split,
        dataset_dict,
        in_two_formats,
        named("training_data_train", "training_data_test"),
        named("train_data_train", "train_data_test"),
        named("train_test_split/train", "train_test_split/test"),
        named("TrainData", "TestData"),
        named("imdbTrain", "TestRows"),
        named("trainset", "testdata"),
        named("xtrain", "xtest"),
        named("TRAINFILE", "TESTFILE"),
    ]
)
def folder(request, tmp_path):
    request.param(tmp_path)
    return tmp_path


def test_split_chooses_one(folder):
    assert ThroughDataset.rows(folder, split="train") == TRAIN
    assert ThroughDataset.rows(folder, split="test") == TEST
    with pytest.raises(padwise.DataError, match="no split 'dev', only 'train', 'test'"):
        padwise.Dataset(folder, split="dev")


@both_readers
def test_with_none_chosen_the_error_gives_a_path_that_works(read, folder):
    with pytest.raises(padwise.DataError, match="several splits: 'train', 'test'") as caught:
        read.rows(folder)
    suggested = ast.literal_eval(re.search(r"as in ('.*?'),", str(caught.value))[1])
    assert read.rows(suggested) == TRAIN


@both_readers
def test_a_lone_split_needs_no_choice(read, tmp_path):
    write(tmp_path / "data/train-00000-of-00001.parquet", TRAIN)
    assert read.rows(tmp_path) == TRAIN


def test_splits_with_names_of_their_own(tmp_path):
    write(tmp_path / "data/train_sft-00000-of-00001.parquet", TRAIN)
    write(tmp_path / "data/holdout-00000-of-00001.parquet", TEST)
    assert ThroughDataset.rows(tmp_path, split="holdout") == TEST
    with pytest.raises(padwise.DataError, match="several splits"):
        padwise.Dataset(tmp_path)


def test_split_is_not_ignored_where_there_are_none(tmp_path):
    path = write(tmp_path / "latest.parquet", ROWS)
    for source in (path, tmp_path):
        with pytest.raises(padwise.DataError, match="has no splits"):
            padwise.Dataset(source, split="test")


@pytest.mark.parametrize(
    "name", ["train_val", "TrainDev", "train/test", "test/train", "train_held-out", "val_train"]
)
def test_a_path_that_names_two_splits_is_refused(tmp_path, name):
    write(tmp_path / "train.jsonl", json_lines(TRAIN))
    write(tmp_path / f"{name}.jsonl", json_lines(TEST))
    for split in ("train", None):
        with pytest.raises(padwise.DataError, match=f"{name}.jsonl names .* as a list"):
            padwise.Dataset(tmp_path, split=split)


def test_a_conflict_does_not_stand_in_the_way_of_another_split(tmp_path):
    write(tmp_path / "train_val.jsonl", json_lines(TRAIN))
    write(tmp_path / "test.jsonl", json_lines(TEST))
    assert ThroughDataset.rows(tmp_path, split="test") == TEST


@both_readers
@pytest.mark.parametrize(
    "names",
    [
        ("contest", "latest"),
        ("device", "pretraining"),
        ("Contest", "Latest"),
        ("DevOps", "PreTraining"),
        ("constraints", "interval"),
        ("Medieval", "Valley"),
        ("train/a", "train/training_b"),
        ("train_val_0", "train_val_1"),
    ],
)
def test_ordinary_names_are_no_splits(read, tmp_path, names):
    folder = tmp_path / "train_test" / "dev"
    write(folder / f"{names[0]}.parquet", TRAIN)
    write(folder / f"{names[1]}.parquet", TEST)
    assert read.rows(folder) == ROWS
