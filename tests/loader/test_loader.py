"""Loader over a Dataset: what it yields, on which rank and on which device."""

import itertools
import pickle
import re
import threading
import warnings

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from loading_samples import dataset, documents, eventually, flat, plain, row_numbers, table
from padwise import BatchSampler, Collator, DataError, Dataset, Loader, MaskedLM, Stream, mix


@pytest.mark.parametrize("prefetch", [0, 1, 3])
@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 3},
        {"batch_size": 7, "shuffle": True, "seed": 4, "drop_last": True},
        {"max_tokens": 20, "shuffle": True},
        {"max_tokens": 30, "batch_size": 5, "group_by_length": True},
    ],
)
def test_it_yields_what_a_data_loader_does(options, prefetch):
    data, collator = dataset(200), Collator(objective="causal")
    sampler = BatchSampler(data.lengths(), **options)
    stock = DataLoader(data, batch_sampler=sampler, collate_fn=collator)
    loader = Loader(data, collator, prefetch=prefetch, **options)
    for _ in range(2):
        assert len(loader) == len(stock)
        assert plain(loader) == plain(stock)
    assert plain(pickle.loads(pickle.dumps(loader))) == plain(stock)


def test_each_pass_that_is_begun_is_the_next_epoch():
    loader = Loader(dataset(60), max_tokens=20, shuffle=True)
    epochs = [row_numbers(loader) for _ in range(5)]
    assert len({str(epoch) for epoch in epochs}) == 5
    loader.set_epoch(0)
    for epoch in epochs:
        assert len(loader) == len(epoch)
        for batch in loader:
            assert (row_numbers([batch]), len(loader)) == (epoch[:1], len(epoch))
            break


@pytest.mark.parametrize("kind", [Dataset, Stream])
def test_any_collate_fn_gets_a_list_of_rows(kind):
    def collate(rows):
        assert type(rows) is list
        return [row["input_ids"] for row in rows]

    batches = list(Loader(kind(table(documents(10))), collate, max_tokens=18))
    assert flat(batches) == documents(10)
    assert max(len(batch) * max(map(len, batch)) for batch in batches) <= 18


def test_a_subclass_of_collator_is_called():
    class Tagging(Collator):
        def __call__(self, rows):
            return {**super().__call__(rows), "tag": 7}

    assert [batch["tag"] for batch in Loader(dataset(4), Tagging(), batch_size=2)] == [7, 7]


def test_rows_without_tokens_can_be_batched_by_count():
    batches = Loader(Dataset({"x": [1, 2, 3]}), batch_size=2)
    assert plain(batches) == [{"x": [1, 2]}, {"x": [3]}]


@pytest.mark.parametrize("kind", [Dataset, Stream])
@pytest.mark.parametrize(
    ("options", "shapes"),
    [
        ({}, [(4, 3), (1, 9), (1, 1)]),
        ({"pad_to_multiple_of": 4}, [(3, 4), (1, 4), (1, 12), (1, 4)]),
        ({"padding": "max_length", "max_length": 12}, [(1, 12)] * 6),
        ({"truncation": True, "max_length": 2}, [(6, 2)]),
        ({"padding_free": True}, [(1, 9), (1, 10)]),
    ],
)
def test_a_budget_counts_the_width_that_the_collator_makes(kind, options, shapes):
    data = kind(table([[1] * length for length in (3, 2, 1, 3, 9, 1)]))
    loader = Loader(data, Collator(**options), max_tokens=12)
    assert [batch["input_ids"].shape for batch in loader] == shapes


def test_batches_are_built_ahead_on_a_thread_and_no_further():
    builders = []

    def collate(rows):
        builders.append(threading.current_thread())

    batches = iter(Loader(dataset(50), collate, batch_size=1, prefetch=3))
    for taken in range(1, 20):
        next(batches)
        eventually(lambda: len(builders) >= taken + 3)  # noqa: B023
        assert len(builders) == taken + 3
    assert threading.current_thread() not in builders

    builders = []
    next(iter(Loader(dataset(50), collate, batch_size=1, prefetch=0)))
    assert builders == [threading.current_thread()]


def shares(data, ranks, **options):
    loaders = [Loader(data, rank=r, world_size=ranks, prefetch=0, **options) for r in range(ranks)]
    lengths = [len(loader) for loader in loaders]
    batches = [row_numbers(loader) for loader in loaders]
    assert [len(own) for own in batches] == lengths
    return batches


@pytest.mark.parametrize("limit", [{"batch_size": 1}, {"batch_size": 4}, {"max_tokens": 12}])
def test_ranks_take_equal_steps_or_refuse_to_repeat_rows(limit):
    for rows, ranks in itertools.product(range(26), [2, 3, 8]):
        data = dataset(rows)
        whole = row_numbers(Loader(data, shuffle=True, prefetch=0, **limit))
        steps = -(-len(whole) // ranks)
        if rows < steps * ranks:
            with pytest.raises(ValueError, match="too few rows.*drop_last=True"):
                shares(data, ranks, shuffle=True, **limit)
            assert len(set(map(len, shares(data, ranks, drop_last=True, **limit)))) == 1
            continue
        batches = shares(data, ranks, shuffle=True, **limit)
        assert [len(own) for own in batches] == [steps] * ranks
        assert all(any(set(batch) <= set(own) for own in whole) for batch in flat(batches))
        assert all(flat(batches))
        assert sorted(flat(flat(batches))) == list(range(rows))


def test_an_older_state_ends_its_epoch_with_the_repeats_that_it_had():
    loader = Loader(dataset(3), batch_size=1, rank=1, world_size=2)
    loader.load_state_dict({**loader.state_dict(), "version": 2})
    assert row_numbers(loader) == [[1], [0]]


def test_too_few_rows_after_a_resume_on_more_ranks_name_the_old_number():
    one, four = (Loader(dataset(8), batch_size=1, rank=0, world_size=size) for size in (1, 4))
    list(itertools.islice(one, 7))
    four.load_state_dict(one.state_dict())
    with pytest.raises(ValueError, match="finish this epoch with world_size 1"):
        list(four)


@pytest.mark.parametrize("derive", [lambda data: data, lambda data: data.shuffle(0)])
def test_a_mix_that_leaves_rows_unused_says_so_once_at_the_second_epoch(derive):
    sources = [dataset(10), dataset(100)]
    short = Loader(derive(mix(sources, [1, 1], by="rows")), batch_size=5)
    whole = Loader(mix(sources, [1, 1], by="rows", size=200), batch_size=5)
    with warnings.catch_warnings(record=True, action="always") as caught:
        said = [list(short) and list(whole) and len(caught) for _ in range(4)]
    assert said == [0, 1, 1, 1]
    assert re.search("same 1.% of source 1.*size=.*Streams", str(caught[0].message))


def test_a_last_batch_is_split_evenly():
    batches = shares(dataset(32 + 8), 4, batch_size=8)
    assert [[len(batch) for batch in each] for each in batches] == [[8, 2]] * 4


def test_drop_last_drops_an_uneven_step():
    batches = shares(dataset(11), 2, batch_size=2, drop_last=True)
    assert batches == [[[0, 1], [4, 5]], [[2, 3], [6, 7]]]


@pytest.mark.parametrize("batch_size", [1, 2, 8])
def test_uneven_batches_give_every_row_exactly_once(batch_size):
    batches = shares(dataset(5), 2, batch_size=batch_size, even_batches=False)
    assert sorted(flat(flat(batches))) == [0, 1, 2, 3, 4]


def test_masks_follow_the_seed_and_differ_by_batch_epoch_and_rank(bert):
    data = Dataset(table([list(range(2000, 2100))] * 8))

    def masks(seed, **options):
        collator = Collator(bert, objective=MaskedLM(seed=seed))
        loader = Loader(data, collator, batch_size=1, **options)
        return [tuple(batch["labels"][0].tolist()) for _ in range(2) for batch in loader]

    assert masks(1) == masks(1, prefetch=0)
    by_rank = [masks(1, rank=rank, world_size=2) for rank in range(2)]
    assert len({*flat(by_rank), *masks(2)}) == 32
    torch.manual_seed(0)
    drawn, other = masks(None), masks(None)
    torch.manual_seed(0)
    assert masks(None) == drawn != other


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"data": [[1]]}, TypeError, "padwise.Dataset or a padwise.Stream"),
        ({"collate_fn": 8}, TypeError, "collate_fn"),
        ({"batch_size": None}, ValueError, "batch_size, max_tokens or both"),
        ({"max_tokens": 7}, DataError, "row 1"),
        ({"prefetch": -1}, ValueError, "prefetch"),
        ({"rank": 2, "world_size": 2}, ValueError, "less than world_size"),
        ({"rank": 1}, ValueError, "less than world_size"),
        ({"world_size": 2}, ValueError, "give rank"),
        ({"device": "abacus"}, ValueError, "device"),
        ({"device": "cpu", "collate_fn": Collator(return_tensors="np")}, ValueError, "tensors"),
        ({"data": Stream(dataset(2)), "rank": 0, "world_size": 2}, ValueError, "process group"),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        Loader(**{"data": dataset(4), "batch_size": 2, **options})


def test_kept_batches_are_not_overwritten():
    rows = np.arange(3000).reshape(-1, 1).tolist()
    kept = list(Loader(Dataset(table(rows)), batch_size=1))
    assert flat(batch["input_ids"].tolist() for batch in kept) == rows
