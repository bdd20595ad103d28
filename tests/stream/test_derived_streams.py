"""Streams share their nodes, but not what they count. An epoch passes from each to those below."""

import itertools
import pickle

import pytest

from loading_samples import dataset, flat, row_numbers, streamed
from padwise import Loader, Stream, mix


@pytest.mark.parametrize("copy", [lambda it: it, lambda it: pickle.loads(pickle.dumps(it))])
def test_each_stream_has_its_own_report(copy):
    packs = Stream(dataset(30)).pack(16)
    packs, first, second = copy((packs, packs.shuffle(0), packs.shuffle(1)))
    assert len(streamed(first)) == first.report.rows_out > 0
    assert (packs.report.rows_in, second.report.rows_in) == (0, 0)
    assert first.shuffle(2).report.rows_in == 0
    assert len(streamed(packs)) == packs.report.rows_out == first.report.rows_out


def test_a_loader_that_adds_a_shuffle_reports_to_the_stream_it_was_given():
    packs = Stream(dataset(30)).pack(16)
    assert len(list(Loader(packs, batch_size=1, shuffle=True))) == packs.report.rows_out > 0


@pytest.mark.parametrize("copy", [lambda it: it, lambda it: pickle.loads(pickle.dumps(it))])
def test_set_epoch_reaches_streams_that_were_derived_before(copy):
    def order(epoch):
        stream = Stream(dataset(40)).shuffle(0).pack(16)
        stream.set_epoch(epoch)
        return streamed(stream)

    source = Stream(dataset(40))
    shuffled = source.shuffle(0)
    derived = source, shuffled, shuffled.pack(16), source.shuffle(0).pack(16)
    source, shuffled, packs, cousin = copy(derived)
    shuffled.set_epoch(1)
    assert streamed(packs) == order(1) != order(0) == streamed(cousin)
    before = streamed(shuffled)
    packs.set_epoch(2)
    assert (streamed(packs), streamed(shuffled)) == (order(2), before)
    source.set_epoch(3)
    assert streamed(packs) == streamed(cousin) == order(3)


def test_a_loader_follows_the_epoch_of_an_earlier_stream():
    shuffled = Stream(dataset(40)).shuffle(0)
    later = shuffled.shuffle(1)
    loader = Loader(later, batch_size=7)
    shuffled.set_epoch(5)
    assert flat(row_numbers(loader)) == [row[0] // 100 - 1 for row in streamed(later)]
    assert loader.state_dict()["epoch"] == 6


def test_a_mix_of_streams_that_share_a_source_resumes_like_any_other():
    def make():
        source = Stream(dataset(12), batch_size=5)
        mixed = mix([source, source.shuffle(1, 4)], [1, 1], by="rows")
        return Loader(mixed.shuffle(0, 6), batch_size=5)

    whole = row_numbers(make())
    assert sorted(flat(whole)) == sorted(2 * list(range(12)))
    for taken in range(1, len(whole)):
        loader, resumed = make(), make()
        list(itertools.islice(loader, taken))
        resumed.load_state_dict(loader.state_dict())
        assert row_numbers(resumed) == whole[taken:]
