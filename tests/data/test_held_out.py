"""`train_test_split` never puts copies or pieces of one document on both sides."""

import pickle

import pytest

from padwise import DataError, Dataset, mix

DOCUMENTS = Dataset({"input_ids": [[row] * 12 for row in range(40)]})
OTHERS = Dataset({"input_ids": [[100 + row] * 12 for row in range(200)]})


def saved(data, folder):
    data.save(folder, progress=False)
    return Dataset(folder)


def ids_in(data):
    return {id for row in data for id in row["input_ids"]}


REPEATING = {
    "mix": lambda: mix([DOCUMENTS, OTHERS], [1, 1], size=4000, source_column="source"),
    "select": lambda: DOCUMENTS.select([*range(40)] * 2),
    "join": lambda: Dataset([DOCUMENTS, OTHERS, DOCUMENTS.shuffle(0)]),
    "pieces": lambda: DOCUMENTS.pack(4, overflow="split"),
    "joined pieces": lambda: Dataset(
        [
            part.remove_columns("seq_lengths")
            for part in (
                OTHERS.pack(8, strategy="concat", boundaries=True),
                DOCUMENTS.pack(4, overflow="split"),
            )
        ]
    ),
    "packs of copies": lambda: Dataset([DOCUMENTS] * 3).pack(24),
    "blocks of copies": lambda: Dataset([DOCUMENTS] * 3).pack(16, strategy="concat"),
}
THEN = {
    "as it is": lambda data, folder: data,
    "viewed": lambda data, folder: data.shuffle(1).add_column("n", range(len(data))),
    "pickled": lambda data, folder: pickle.loads(pickle.dumps(data)),
    "copied": lambda data, folder: Dataset(data.to_arrow()),
    "saved": lambda data, folder: saved(data, folder).select_columns("input_ids"),
}


@pytest.mark.parametrize("then", THEN)
@pytest.mark.parametrize("name", REPEATING)
def test_a_split_that_would_leak_is_refused(name, then, tmp_path):
    data = THEN[then](REPEATING[name](), tmp_path / "saved")
    with pytest.raises(DataError, match="call train_test_split before"):
        data.train_test_split(0.3)


def test_a_file_that_is_read_twice_and_texts_that_were_tokenized(gpt2, tmp_path):
    saved(DOCUMENTS, tmp_path / "a")
    texts = Dataset({"text": list("abcdefgh")}).select([*range(8)] * 3)
    for data in (Dataset([tmp_path / "a"] * 2), texts.tokenize(gpt2, progress=False)):
        with pytest.raises(DataError, match="copies"):
            data.train_test_split(0.5)


APART = {
    "mix": lambda: mix([DOCUMENTS, OTHERS], [1, 2], source_column="source"),
    "halves": lambda: Dataset([DOCUMENTS.shard(2, 1), DOCUMENTS.shard(2, 0)]),
    "whole documents": lambda: OTHERS.pack(24, overflow="split"),
}


@pytest.mark.parametrize("then", THEN)
@pytest.mark.parametrize("name", APART)
def test_other_splits_are_those_of_a_shuffle(name, then, tmp_path):
    data = THEN[then](APART[name](), tmp_path / "saved")
    train, test = data.train_test_split(10, seed=3).values()
    assert [*test, *train] == list(data.shuffle(3))
    assert ids_in(train).isdisjoint(ids_in(test))


@pytest.mark.parametrize("then", THEN)
def test_the_blocks_of_concat_are_split_as_rows(then, tmp_path):
    blocks = THEN[then](DOCUMENTS.pack(16, strategy="concat"), tmp_path / "saved")
    assert list(blocks.train_test_split(5)["test"]) == list(blocks.shuffle(0))[:5]


def test_rows_that_merely_look_alike_are_no_copies():
    data = Dataset([{"input_ids": [[1]] * 5}, {"input_ids": [[1]] * 5}])
    assert len(data.train_test_split(5)["test"]) == 5
