"""Loaders on two real ranks."""

from pathlib import Path

import pytest

from loading_samples import flat, write_files
from real_ranks import run_on_ranks

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    """By scenario of train_on_ranks.py, what each rank saw."""
    folder = tmp_path_factory.mktemp("ranks")
    for name, counts in {"24": [24], "many": [9, 14, 6, 11]}.items():
        (folder / name).mkdir()
        write_files(folder / name, counts)
    return run_on_ranks(Path(__file__).with_name("train_on_ranks.py"), folder)


def epochs_in_step(first, second):
    """The rows of each epoch, once it is certain that the ranks trained as one."""
    assert first["weights"] == second["weights"]
    pairs = list(zip(first["epochs"], second["epochs"], strict=True))
    assert all(len(own) == len(other) for own, other in pairs)
    return [flat(own + other) for own, other in pairs]


@pytest.mark.parametrize("engine", ["ddp", "accelerate"])
def test_a_dataset_gives_every_row_once_in_equal_steps(ranks, engine):
    first, second = epochs_in_step(*ranks[f"{engine} dataset"])
    assert sorted(first) == sorted(second) == list(range(23))
    assert first != second


@pytest.mark.parametrize("engine", ["ddp", "accelerate"])
def test_ranks_stop_together_on_a_row_left_over_and_warn(ranks, engine):
    for rows in epochs_in_step(*ranks[f"{engine} stream"]):
        assert len(rows) == len(set(rows)) == 8
    assert all(rank["left over"] for rank in ranks[f"{engine} stream"])


@pytest.mark.parametrize("workers", [0, 3])
@pytest.mark.parametrize("kind", ["sampler", "stream"])
def test_a_prepared_data_loader_gives_every_row_exactly_once(ranks, kind, workers):
    for rows in epochs_in_step(*ranks[f"prepared {kind} {workers}"]):
        assert sorted(rows) == list(range(24))


def test_each_rank_resumes_its_own_part_of_a_stream(ranks):
    for rank in ranks["resume"]:
        assert rank["rest"] == rank["unbroken"][3:] != []


def test_a_rank_with_a_row_left_over_gets_its_last_batch_after_skipping(ranks):
    first, second = ranks["skipped"]
    assert None not in first + second
    assert len(first) == len(second) == 3


def test_a_failure_on_one_rank_raises_on_all(ranks):
    first, second = ranks["failure"]
    assert "another rank failed" in first
    assert second == "ZeroDivisionError()"


@pytest.mark.parametrize(("scenario", "rows"), [("steps", 60), ("steps of a stream", 40)])
def test_steps_give_the_gradient_of_one_large_batch(ranks, scenario, rows):
    assert sum(rank["rows"] for rank in ranks[scenario]) == rows
    for rank in ranks[scenario]:
        assert len(rank["errors"]) > 2
        assert max(rank["errors"]) < 1e-6


def test_steps_raise_where_ranks_could_not_count_together(ranks):
    for differing, uneven, alone in ranks["refused steps"]:
        assert "accumulate differs" in differing
        assert "even_batches=True" in uneven
        assert "process_group" in alone
