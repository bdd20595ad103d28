"""Every epoch is as long as the first, budgets count whole tensors, and steps are balanced."""

import itertools
import random

import numpy as np
import pyarrow as pa
import pytest

from loading_samples import dataset, flat, row_numbers, table
from padwise import BatchSampler, Collator, DataError, Dataset, Loader, Stream

KINDS = [lambda data: data, Stream]


def numbered(lengths):
    return Dataset(table([[100 * (row + 1)] * length for row, length in enumerate(lengths)]))


@pytest.mark.parametrize("seed", range(60))
def test_every_epoch_has_one_length_and_keeps_its_rows_and_its_budget(seed):
    draw = random.Random(seed)
    lengths = [draw.choice([1, 2, 3, 9, 17, 30]) for _ in range(draw.randint(1, 120))]
    collator = Collator(
        padding_free=draw.random() < 0.4,
        pad_to_multiple_of=draw.choice([None, 4]),
        return_tensors="np",
    )
    options = {
        "max_tokens": draw.choice([32, 50, 128]),
        "batch_size": draw.choice([None, None, 3, 8]),
        "group_by_length": draw.random() < 0.3,
        "drop_last": draw.random() < 0.2,
    }
    loader = Loader(numbered(lengths), collator, shuffle=True, seed=seed, prefetch=0, **options)
    length = len(loader)
    for _ in range(8):
        batches = [batch["input_ids"] for batch in loader]
        of_batches = [set(ids[ids > 0] // 100 - 1) for ids in batches]
        rows = flat(of_batches)
        assert len(batches) == len(loader) == length
        assert all(0 < ids.size <= options["max_tokens"] for ids in batches)
        assert all(len(own) <= (options["batch_size"] or 128) for own in of_batches)
        assert len(rows) == len(set(rows))
        may_drop = (
            options["batch_size"] - 1 if options["drop_last"] and options["batch_size"] else 0
        )
        assert len(lengths) - len(rows) <= may_drop


def test_later_epochs_are_still_shuffled():
    sampler = BatchSampler(dataset(300).lengths(), max_tokens=128, shuffle=True)
    pairs = [
        {frozenset(pair) for it in sampler for pair in itertools.combinations(it, 2)}
        for _ in range(6)
    ]
    assert all(len(one & other) < len(one) / 4 for one, other in itertools.combinations(pairs, 2))


@pytest.mark.parametrize("make", [Loader, lambda data, **it: BatchSampler(data.lengths(), **it)])
def test_len_is_the_whole_epoch_after_a_resume(make):
    first, resumed = (make(dataset(12), batch_size=2) for _ in range(2))
    list(itertools.islice(first, 2))
    resumed.load_state_dict(first.state_dict())
    assert [(len(resumed), sum(1 for _ in resumed)) for _ in range(2)] == [(6, 4), (6, 6)]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("type", [None, pa.list_(pa.list_(pa.int32()), 3)])
def test_a_budget_counts_every_axis(kind, type):
    data = Dataset({"input_ids": pa.array([[[7] * 100] * 3] * 50, type)})
    shapes = [batch["input_ids"].shape for batch in Loader(kind(data), max_tokens=600)]
    assert shapes == [(2, 3, 100)] * 25


@pytest.mark.parametrize("kind", KINDS)
def test_a_row_that_is_over_only_by_its_outer_axes_is_refused(kind):
    data = Dataset({"input_ids": [[[1] * 4], [[2] * 4] * 3, [[3] * 4], [[4] * 4]]})
    with pytest.raises(DataError, match="row 1 .*12 tokens.*max_tokens=8"):
        list(Loader(kind(data), max_tokens=8))
    assert max(batch["input_ids"].numel() for batch in Loader(kind(data), max_tokens=12)) == 12


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("grouped", [False, True])
def test_length_columns_are_summed(kind, grouped):
    draw = random.Random(0)
    columns = {
        "anchor_input_ids": [[1] * draw.randint(1, 4) for _ in range(80)],
        "passage_input_ids": [[2] * draw.randint(1, 50) for _ in range(80)],
        "frames": [[[0.5, 1.5]] * draw.randint(1, 5) for _ in range(80)],
    }
    loader = Loader(
        kind(Dataset(columns)),
        Collator(roles={"frames": "features"}),
        max_tokens=128,
        length_columns=list(columns),
        group_by_length=grouped,
    )
    batches = list(loader)
    sizes = [sum(batch[name].numel() for name in columns) for batch in batches]
    assert 100 < max(sizes) <= 128
    assert sum(len(batch["frames"]) for batch in batches) == 80


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"length_columns": []}, ValueError, "is empty"),
        ({"length_columns": ["ids"]}, DataError, "'ids'"),
        ({"length_columns": ["label"]}, DataError, "'label'"),
        ({"length_columns": ["input_ids"], "max_tokens": None}, ValueError, "does nothing"),
        ({"process_group": "world"}, TypeError, "ProcessGroup"),
    ],
)
def test_bad_arguments(options, error, message):
    data = Dataset({"input_ids": [[1]], "label": [0]})
    with pytest.raises(error, match=message):
        Loader(data, **{"batch_size": 2, "max_tokens": 9, **options})


@pytest.mark.parametrize("kind", KINDS)
def test_the_ranks_of_a_step_get_batches_of_like_cost(kind):
    lengths = np.random.default_rng(0).lognormal(3, 0.7, 8192).astype(int) + 1
    data, options = kind(numbered(lengths)), {"group_by_length": True, "even_batches": False}
    ranks = [list(Loader(data, batch_size=16, rank=at, world_size=8, **options)) for at in range(8)]
    sizes = np.array([[batch["input_ids"].numel() for batch in own] for own in ranks])
    assert sizes.mean() > 0.85 * sizes.max(axis=0).mean()
    assert sorted(flat(row_numbers(flat(ranks)))) == list(range(8192))
    assert (np.diff(sizes[0]) < 0).sum() > 16  # The steps are not sorted by it.


PAIRS = {"anchor": [[1] * 2] * 40, "positive": [[2] * (30 + row % 31) for row in range(40)]}


@pytest.mark.parametrize("kind", [Dataset, Stream])
@pytest.mark.parametrize("names", [("anchor", "positive"), ("input_ids", "b_input_ids")])
@pytest.mark.parametrize("collate", [Collator(), lambda rows: Collator()(rows)])
def test_a_budget_counts_every_token_column(kind, names, collate):
    data = kind(dict(zip(names, PAIRS.values(), strict=True)))
    batches = list(Loader(data, collate, max_tokens=128))
    assert max(sum(batch[name].numel() for name in names) for batch in batches) <= 128
    assert sum(len(batch[names[0]]) for batch in batches) == 40
    assert len(list(Loader(data, collate, max_tokens=128, length_columns=names[:1]))) == 1


def test_a_budget_does_not_count_the_tags_of_tokens():
    ids = PAIRS["positive"]
    plain, tagged = Dataset({"input_ids": ids}), Dataset({"input_ids": ids, "ner_tags": ids})
    assert len(Loader(tagged, max_tokens=128)) == len(Loader(plain, max_tokens=128))


def test_columns_that_exceed_the_budget_together_are_refused():
    with pytest.raises(DataError, match="max_tokens=60"):
        list(Loader(Dataset(PAIRS), max_tokens=60))
