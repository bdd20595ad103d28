"""Four real ranks, of which 0 and 2 share the data, and so do 1 and 3."""

from pathlib import Path

import pytest

from loading_samples import flat
from real_ranks import run_on_ranks

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    script = Path(__file__).with_name("layouts_of_ranks.py")
    return run_on_ranks(script, tmp_path_factory.mktemp("ranks"), 4)


def test_pipeline_stages_get_the_same_rows_and_do_not_wait_for_each_other(ranks):
    seen = ranks["pipeline"]
    assert (seen[0], seen[2]) == (seen[1], seen[3])
    assert sorted(seen[0] + seen[2]) == list(range(24))


@pytest.mark.parametrize("kind", ["masks", "wrapped masks"])
def test_masks_follow_the_rank_in_the_group(ranks, kind):
    masks = ranks[kind]
    assert masks[0] == masks[1] != masks[2] == masks[3]


def test_the_peers_of_accelerate_s_tensor_parallelism_get_the_same_rows(ranks):
    pytest.importorskip("transformers", "4.52")
    for seen in zip(*ranks["tensor parallel"], strict=True):
        assert (seen[0], seen[2]) == (seen[1], seen[3])
        assert sorted(seen[0] + seen[2]) == list(range(24))


def test_many_rows_left_over_are_an_error_that_counts_them(ranks):
    assert all("had 7 of their rows left over" in message for message in ranks["uneven"])


@pytest.mark.parametrize("kind", ["whole", "whole in a worker", "whole for a spawned worker"])
def test_a_data_loader_refuses_a_stream_that_nothing_splits(ranks, kind):
    for message in ranks[kind]:
        assert "padwise.Loader" in message
        assert "stream.shard(1, 0)" in message


def test_a_whole_stream_can_be_read_where_that_is_meant(ranks):
    assert ranks["meant whole"] == ({"result": list(range(24)), "warnings": []},) * 4
    assert ranks["rows"] == (24,) * 4


@pytest.mark.parametrize("kind", ["shard", "loader"])
def test_a_stream_that_is_split_gives_every_row_once_and_no_warning(ranks, kind):
    assert sorted(flat(rank["result"] for rank in ranks[kind])) == list(range(24))
    assert not any(rank["warnings"] for rank in ranks[kind])


def test_mistakes_are_refused(ranks):
    assert all("one of 4 shares already" in message for message in ranks["split twice"])
    assert all("no member" in message for message in ranks["stranger"])


def test_agreeing_on_the_end_has_the_timeout_of_the_group(ranks):
    assert ranks["hours"] == ([3, 6],) * 4
