"""Two real ranks find out that they disagree, and neither waits for a rank that never comes."""

from pathlib import Path

import pytest

from loading_samples import flat
from real_ranks import run_on_ranks

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    script = Path(__file__).with_name("disagreeing_ranks.py")
    return run_on_ranks(script, tmp_path_factory.mktemp("ranks"))


@pytest.mark.parametrize(
    ("case", "cause"),
    [
        ("shard", "data is '20 rows"),
        ("shard with a rank", "world_size=1"),
        ("shard with one progress bar", "data is"),
        ("shuffled data", "data is"),
        ("seed", "seed is"),
        ("epoch", "epoch is"),
        ("batch size", "batch_size is"),
        ("one state", "the loaded place is"),
        ("stream of a shard", "data is"),
        ("stream seed", "stages is"),
        ("one stream state", "resuming is"),
        ("iterable seed", "seed of an IterableDataset"),
        ("sampler", "seed is"),
        ("dataset next epoch", "set_epoch()"),
        ("stream next epoch", "set_epoch()"),
        ("late and different", "data is"),
    ],
)
def test_every_rank_raises_before_another_batch(ranks, case, cause):
    for rank in ranks[case]:
        assert rank["rows"] == []
        assert cause in rank["error"]


@pytest.mark.parametrize(
    "case",
    [
        "unused seed",
        "unused epoch",
        "meant shard",
        "same iterable seed",
        "dataset set epoch",
        "stream set epoch",
        "dataset checkpoint",
        "stream checkpoint",
    ],
)
def test_every_row_comes_once(ranks, case):
    assert [rank["error"] for rank in ranks[case]] == [None, None]
    assert sorted(flat(rank["rows"] for rank in ranks[case])) == list(range(40))


@pytest.mark.parametrize(("case", "steps"), [("late", 4), ("loops", 20)])
def test_ranks_that_do_not_begin_a_stream_together_still_stop_together(ranks, case, steps):
    assert [(len(rank["rows"]), rank["error"]) for rank in ranks[case]] == [(steps, None)] * 2
