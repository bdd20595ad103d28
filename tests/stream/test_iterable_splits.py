"""An `IterableDataset` gives a stream the rows that it gives to a loop."""

import datasets
import numpy as np
import pyarrow as pa
import pytest

from loading_samples import flat, streamed
from padwise import Collator, Loader, Stream, mix


def rows(count=300):
    data = datasets.Dataset.from_dict({"input_ids": [[n] for n in range(count)], "n": range(count)})
    return data.to_iterable_dataset(4)


def cut(data):
    return data.take(60), data.skip(60)


def by_index(data):
    return [
        data.filter(lambda _, at, side=side: (at % 5 == 0) == side, with_indices=True)
        for side in (True, False)
    ]


SPLITS = {
    "shuffled": lambda: cut(rows().shuffle(seed=0, buffer_size=100)),
    "odd buffer": lambda: cut(rows().shuffle(seed=0, buffer_size=77)),
    "mapped": lambda: cut(rows().map(dict).shuffle(seed=0, buffer_size=77)),
    "formatted": lambda: cut(rows().shuffle(seed=0, buffer_size=77).with_format("numpy")),
    "shuffled again": lambda: [side.shuffle(1) for side in cut(rows().shuffle(0, buffer_size=77))],
    "interleaved": lambda: cut(
        datasets.interleave_datasets([rows().shard(2, 0), rows().shard(2, 1)], [0.5, 0.5], seed=0)
    ),
    "joined": lambda: [datasets.concatenate_datasets([side, side]) for side in cut(rows())],
    "by index": lambda: by_index(rows()),
    "plain": lambda: cut(rows()),
}


def read(stream, epoch, **options):
    loader = Loader(stream, Collator(return_tensors="np"), batch_size=50, **options)
    loader.set_epoch(epoch)
    return flat(batch["input_ids"][:, 0].tolist() for batch in loader)


@pytest.mark.parametrize("split", SPLITS.values(), ids=SPLITS)
@pytest.mark.slow
def test_no_row_crosses_a_split(split):
    if split is SPLITS["interleaved"]:
        pytest.importorskip("numpy", "2")  # NumPy 1 hides its seed, so the ranks refuse it.
    for side in split():
        own, stream = sorted(int(row["n"]) for row in side), Stream(side, columns=["input_ids"])
        assert sorted(read(stream, 0)) == own
        assert sorted(read(stream, 1, shuffle=True)) == own
        assert read(stream.shuffle(3), 1) != read(stream.shuffle(3), 2)
        options = {"world_size": 2, "even_batches": False, "shuffle": True}
        assert sorted(flat(read(stream, 2, rank=rank, **options) for rank in range(2))) == own
        repeated = mix([stream.shuffle(0)], [1], by="rows", size=2 * len(own))
        assert sorted(read(repeated, 0)) == sorted(own * 2)


def test_a_shuffle_after_a_split_differs_between_epochs():
    stream = Stream(rows().skip(60).shuffle(0)).shuffle(0, buffer_size=1)
    assert read(stream, 0) != read(stream, 1)


@pytest.mark.parametrize("batch_size", [1, 4, 1000])
@pytest.mark.parametrize("empty", [0, 5])
@pytest.mark.parametrize("is_typed", [False, True])
def test_a_mapped_row_may_be_empty(batch_size, empty, is_typed):
    features = datasets.Features({"input_ids": datasets.Sequence(datasets.Value("int32"))})
    data = rows(8).map(
        lambda row: {"input_ids": [] if row["n"] == empty else np.array([row["n"]])},
        remove_columns="n",
        features=features if is_typed else None,
    )
    stream = Stream(data, batch_size=batch_size)
    assert streamed(stream) == [[] if n == empty else [n] for n in range(8)]
    assert [int(batch["attention_mask"].sum()) for batch in Loader(stream, batch_size=8)] == [7]
    values = list(stream.batches())[-1]["input_ids"].type.value_type
    assert values == (pa.int32() if is_typed else pa.int64())


def test_mapped_rows_may_differ_in_other_ways():
    cells = [{"x": None}, {"x": 1, "y": "a"}, {"x": 0.5}, {"x": 2}]
    stream = Stream(rows(4).map(lambda row: cells[row["n"]]))
    assert streamed(stream, "x") == [None, 1, 0.5, 2]
    assert streamed(stream, "y") == [None, "a", None, None]
