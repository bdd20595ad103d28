"""`Loader.steps` on one rank. test_real_ranks.py has it on two."""

import pytest
import torch

from padwise import Collator, DataError, Dataset, Loader, Stream

ROWS = {
    "input_ids": [[row + 1] * (row % 7 + 1) for row in range(23)],
    "completion_mask": [[1, 0, 1, 1, 0, 1, 1][: row % 7 + 1] for row in range(23)],
}


def loader(kind=Dataset, collate_fn=None, **options):
    collate_fn = collate_fn or Collator(objective="causal")
    return Loader(kind(ROWS), collate_fn, max_tokens=12, shuffle=True, **options)


def plain(steps):
    return [([batch["labels"].tolist() for batch in batches], count) for batches, count in steps]


@pytest.mark.parametrize("kind", [Dataset, Stream])
@pytest.mark.parametrize("accumulate", [1, 4, 100])
@pytest.mark.parametrize("shifted", [True, False])
@pytest.mark.parametrize("options", [{}, {"prefetch": 0, "device": "cpu"}])
def test_steps_are_the_batches_of_a_pass_with_their_targets(kind, accumulate, shifted, options):
    stepping, batching = loader(kind, **options), loader(kind, **options)
    for _ in range(2):
        batches = [batch["labels"].tolist() for batch in batching]
        steps = [batches[at : at + accumulate] for at in range(0, len(batches), accumulate)]
        counts = [
            sum(label != -100 for batch in step for row in batch for label in row[shifted:])
            for step in steps
        ]
        got = plain(stepping.steps(accumulate, shifted=shifted))
        assert got == list(zip(steps, counts, strict=True))


@pytest.mark.parametrize("kind", [Dataset, Stream])
def test_a_state_between_steps_resumes_at_the_next(kind):
    unbroken, steps, states = loader(kind), [], []
    for step in unbroken.steps(4):
        steps += plain([step])
        states.append(unbroken.state_dict())
    for done, state in enumerate(states, 1):
        resumed = loader(kind)
        resumed.load_state_dict(state)
        assert plain(resumed.steps(4)) == steps[done:]


def test_a_failure_within_a_step_loses_none_of_its_batches():
    collator, calls = Collator(objective="causal"), iter(range(5, -99, -1))
    broken = loader(collate_fn=lambda rows: 1 / next(calls) and collator(rows))
    with pytest.raises(ZeroDivisionError):
        list(broken.steps(4))
    resumed = loader(collate_fn=lambda rows: collator(rows))
    expected = plain(resumed.steps(4))[1:]
    resumed.load_state_dict(broken.state_dict())
    assert plain(resumed.steps(4)) == expected


@pytest.mark.parametrize("return_tensors", ["pt", "np"])
def test_one_label_for_each_row_is_never_shifted(return_tensors):
    data = Dataset({"input_ids": [[5], [6], [7]], "labels": [0, -100, 1]})
    steps = Loader(data, Collator(return_tensors=return_tensors), batch_size=2).steps(2)
    assert [count for _, count in steps] == [2]


def test_refusals():
    with pytest.raises(ValueError, match="accumulate must be at least 1"):
        loader().steps(0)
    with pytest.raises(ValueError, match="init_process_group"):
        loader(rank=0, world_size=2).steps(2)
    for collate_fn in (Collator(), lambda rows: torch.zeros(1)):
        with pytest.raises(DataError, match="needs a tensor 'labels'"):
            next(loader(collate_fn=collate_fn).steps(2))
