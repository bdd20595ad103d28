"""BatchSampler, alone and under the loaders that take one."""

import itertools
import pickle

import numpy as np
import pytest
from accelerate.data_loader import prepare_data_loader
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from loading_samples import dataset, flat, row_numbers, run_python, through_disk
from padwise import BatchSampler, Collator, DataError

LENGTHS = np.random.default_rng(0).integers(0, 30, 101)


def greedy(order, lengths, batch_size, max_tokens):
    batches = []
    for row in order:
        grown = [*batches[-1], row] if batches else []
        cost = len(grown) * max((lengths[each] for each in grown), default=0)
        if grown and len(grown) <= (batch_size or np.inf) and cost <= (max_tokens or np.inf):
            batches[-1] = grown
        else:
            batches.append([row])
    return batches


def test_a_budget_counts_rows_times_the_longest():
    assert list(BatchSampler([2, 2, 2, 2, 8], max_tokens=8)) == [[0, 1, 2, 3], [4]]


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize(("batch_size", "max_tokens"), [(7, None), (None, 64), (3, 64), (500, 29)])
def test_batches_are_the_greedy_cut_of_every_row(batch_size, max_tokens, shuffle):
    sampler = BatchSampler(LENGTHS, batch_size=batch_size, max_tokens=max_tokens, shuffle=shuffle)
    for epoch in range(3):
        expected_count, batches = len(sampler), list(sampler)
        order = flat(batches)
        assert sorted(order) == list(range(101))
        assert (order != sorted(order)) == shuffle
        if epoch == 0 or not (shuffle and max_tokens):
            assert batches == greedy(order, LENGTHS, batch_size, max_tokens)
        assert all(greedy(it, LENGTHS, batch_size, max_tokens) == [it] for it in batches)
        assert len(batches) == expected_count


def test_grouping_puts_like_lengths_together_in_random_order():
    sampler = BatchSampler(LENGTHS, max_tokens=64, group_by_length=True)
    first, second = list(sampler), list(sampler)
    lengths = [LENGTHS[batch].tolist() for batch in first]
    by_length = np.argsort(LENGTHS).tolist()
    assert sorted(lengths) == sorted(
        LENGTHS[batch].tolist() for batch in greedy(by_length, LENGTHS, None, 64)
    )
    assert lengths != sorted(lengths)
    assert sorted(flat(first)) == list(range(101))
    assert sorted(map(sorted, first)) != sorted(map(sorted, second))


def test_drop_last_drops_only_a_short_last_batch():
    def batches(lengths, **options):
        return list(BatchSampler(lengths, drop_last=True, **options))

    assert batches([1] * 5, batch_size=2) == [[0, 1], [2, 3]]
    assert batches([1] * 4, batch_size=2) == [[0, 1], [2, 3]]
    assert batches([1], batch_size=2) == []
    assert batches([4, 1, 1, 1], batch_size=2, max_tokens=4) == [[0], [1, 2]]
    assert batches([1] * 5, max_tokens=2) == [[0, 1], [2, 3], [4]]


def test_grouping_does_not_drop_the_longest_rows_every_epoch():
    sampler = BatchSampler(range(11), batch_size=4, group_by_length=True, drop_last=True)
    epochs = [list(sampler) for _ in range(10)]
    assert all([len(batch) for batch in epoch] == [4, 4] for epoch in epochs)
    assert set(flat(flat(epochs))) == set(range(11))


def test_each_pass_that_is_begun_is_the_next_epoch():
    def sampler(seed=0):
        return BatchSampler(LENGTHS, max_tokens=64, shuffle=True, seed=seed)

    unbroken = sampler()
    epochs = [list(unbroken) for _ in range(6)]
    assert len({tuple(flat(epoch)) for epoch in epochs}) == 6
    assert list(sampler(seed=1)) not in epochs

    used = sampler()
    iter(used)
    for epoch in epochs[:-1]:
        batches = iter(used)
        assert next(batches) == epoch[0]
        assert len(used) == len(epoch)
        del batches
    assert len(used) == len(epochs[-1])
    used.set_epoch(2)
    assert [list(used), list(pickle.loads(pickle.dumps(used)))] == epochs[2:4]


@pytest.mark.parametrize(
    ("lengths", "options", "error", "message"),
    [
        ([1], {}, ValueError, "batch_size, max_tokens or both"),
        ([1], {"batch_size": 0}, ValueError, "batch_size"),
        ([1], {"max_tokens": 2.5}, TypeError, "max_tokens"),
        ([1], {"batch_size": 1, "shuffle": "no"}, TypeError, "shuffle"),
        ([1.5], {"batch_size": 1}, TypeError, "lengths"),
        ([[1]], {"batch_size": 1}, TypeError, "lengths"),
        ([1, -1], {"batch_size": 1}, DataError, "row 1"),
        ([1, 2, 9], {"max_tokens": 8, "shuffle": True}, DataError, "row 2.*max_tokens"),
    ],
)
def test_bad_arguments(lengths, options, error, message):
    with pytest.raises(error, match=message):
        BatchSampler(lengths, **options)


def test_no_rows():
    assert list(BatchSampler([], max_tokens=4, group_by_length=True, drop_last=True)) == []


def test_a_state_from_other_lengths_or_options_is_refused():
    state = BatchSampler([1, 2], batch_size=1).state_dict()
    with pytest.raises(ValueError, match="lengths was"):
        BatchSampler([2, 1], batch_size=1).load_state_dict(state)
    with pytest.raises(ValueError, match="seed was 0 and is now 1"):
        BatchSampler([1, 2], batch_size=1, seed=1).load_state_dict(state)


def test_it_does_not_import_torch():
    code = "import sys, padwise; list(padwise.BatchSampler([1], batch_size=1)); print(*sys.modules)"
    assert "torch" not in run_python(code).split()


def loader_of(kind, rows=20, workers=0, persistent=False, **options):
    data = dataset(rows)
    sampler = BatchSampler(data.lengths(), **(options or {"max_tokens": 27, "shuffle": True}))
    workers = {"num_workers": workers, "persistent_workers": persistent}
    return kind(data, batch_sampler=sampler, collate_fn=Collator(), **workers)


@pytest.mark.parametrize(("workers", "persistent"), [(0, False), (2, False), (2, True)])
def test_a_data_loader_goes_through_the_epochs_in_turn(workers, persistent):
    sampler = loader_of(DataLoader).batch_sampler
    expected = [list(sampler), list(sampler)]
    loader = loader_of(DataLoader, workers=workers, persistent=persistent)
    assert [row_numbers(loader), row_numbers(loader)] == expected
    assert expected[0] != expected[1]


@pytest.mark.parametrize(("workers", "persistent"), [(0, False), (1, False), (1, True)])
@pytest.mark.slow
def test_a_stateful_data_loader_resumes_after_any_batch(workers, persistent):
    def loader():
        return loader_of(StatefulDataLoader, workers=workers, persistent=persistent)

    sampler = loader().batch_sampler
    _, second, third = (list(sampler) for _ in range(3))
    original = loader()
    list(original)
    states = [through_disk(original.state_dict()) for _ in original]
    finished = original.state_dict()
    for taken, state in enumerate(states, 1):
        resumed = loader()
        resumed.load_state_dict(state)
        assert [row_numbers(resumed), row_numbers(resumed)] == [second[taken:], third]
    resumed = loader()
    resumed.load_state_dict(finished)
    assert row_numbers(resumed) == third


@pytest.mark.parametrize("even_batches", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 4, "shuffle": True},
        {"batch_size": 4, "group_by_length": True},
        {"batch_size": 4, "max_tokens": 20, "shuffle": True},
    ],
)
def test_accelerate_loses_no_row_and_reaches_set_epoch(options, even_batches):
    for rows, processes in itertools.product([23, 24, 29], [2, 3]):
        ranks = [
            prepare_data_loader(
                loader_of(DataLoader, rows, **options),
                num_processes=processes,
                process_index=rank,
                even_batches=even_batches,
            )
            for rank in range(processes)
        ]
        sampler = loader_of(DataLoader, rows, **options).batch_sampler
        for each in (sampler, *ranks):
            each.set_epoch(5)
        shares = [row_numbers(rank) for rank in ranks]
        dealt = flat(filter(None, flat(itertools.zip_longest(*shares))))
        assert (dealt[:rows] if even_batches else dealt) == flat(sampler)
        assert not even_batches or len(set(map(len, shares))) == 1
