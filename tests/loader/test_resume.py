"""Saving a Loader's place, and going on from it."""

import dataclasses
import itertools
import json
import pickle
from pathlib import Path

import pyarrow as pa
import pytest

from loading_samples import (
    dataset,
    documents,
    flat,
    plain,
    row_numbers,
    table,
    through_disk,
    write,
    write_files,
)
from padwise import BatchSampler, Collator, Dataset, Loader, MaskedLM, Stream, _files, mix
from padwise._loader import schedules
from padwise._stream import pack

STORED = Path(__file__).parents[1] / "fixtures" / "states_v1.json"


def assert_resumes_after_every_batch(make):
    unbroken = make()
    list(unbroken)
    states, batches = [unbroken.state_dict()], []
    for batch in unbroken:
        batches += plain([batch])
        states.append(unbroken.state_dict())
    finished, following = unbroken.state_dict(), plain(unbroken)
    assert len(batches) > 3

    for taken, state in enumerate(states):
        resumed = make()
        resumed.load_state_dict(through_disk(state))
        assert resumed.state_dict() == state
        rest, later_states = [], []
        for batch in resumed:
            rest += plain([batch])
            later_states.append(resumed.state_dict())
        assert (rest, later_states) == (batches[taken:], states[taken + 1 :])
    assert plain(resumed) == following
    resumed.load_state_dict(json.loads(json.dumps(finished)))
    assert plain(resumed) == following


@pytest.mark.parametrize("seed", [None, 2**64 - 1])
@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 3, "shuffle": True},
        {"max_tokens": 40, "group_by_length": True, "prefetch": 0},
        {"batch_size": 2, "shuffle": True, "rank": 2, "world_size": 3},
    ],
)
def test_a_dataset_through_shuffling_packing_and_masking(bert, options, seed):
    data = dataset(60).pack(12, boundaries=False)
    assert_resumes_after_every_batch(
        lambda: Loader(data, Collator(bert, objective=MaskedLM(0.5, seed=seed)), **options)
    )


STAGES = {
    "plain": lambda stream: stream,
    "shuffled": lambda stream: stream.shuffle(0, 8),
    "best fit": lambda stream: stream.shuffle(0, 8).pack(12, boundaries=False),
    "concat": lambda stream: stream.pack(5, strategy="concat", separator=102).shuffle(0, 8),
}


@pytest.mark.parametrize("stages", STAGES)
@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 4, "prefetch": 4},
        {"max_tokens": 36, "group_by_length": True},
        {"max_tokens": 24, "rank": 1, "world_size": 2, "even_batches": False},
    ],
)
@pytest.mark.slow
def test_a_stream_through_shuffling_packing_and_masking(
    tmp_path, monkeypatch, bert, stages, options
):
    monkeypatch.setattr(pack, "_PACKS_A_WINDOW", 3)
    monkeypatch.setattr(pack, "_FEWEST_PACKS_A_WINDOW", 3)
    monkeypatch.setattr(schedules, "_BATCHES_GROUPED", 3)
    paths = write_files(tmp_path, [24, 3, 23])
    collator = Collator(bert, objective=MaskedLM(0.5, seed=1))
    assert_resumes_after_every_batch(
        lambda: Loader(STAGES[stages](Stream(paths, batch_size=7)), collator, **options)
    )


@pytest.mark.parametrize("source", [lambda: table(documents(30)).to_batches(11), dataset(30)])
def test_a_transform_that_drops_and_adds_rows(source):
    def transform(batch):
        return {"input_ids": [row for row in batch[0].to_pylist() for _ in range(len(row) - 6)]}

    stream = Stream(source, transform=transform, batch_size=2, num_threads=2).shuffle(0, 16)
    assert_resumes_after_every_batch(lambda: Loader(stream, batch_size=2))


@pytest.mark.parametrize("kind", [Dataset, Stream])
def test_resuming_twice_then_a_whole_epoch(kind):
    def make():
        return Loader(kind(dataset(20)), batch_size=2, shuffle=True)

    unbroken, loader = make(), make()
    first, second = row_numbers(unbroken), row_numbers(unbroken)
    for start in (0, 3):
        assert row_numbers(itertools.islice(loader, 3)) == first[start : start + 3]
        state, loader = loader.state_dict(), make()
        loader.load_state_dict(state)
    assert [row_numbers(loader), row_numbers(loader)] == [first[6:], second]


def test_set_epoch_keeps_a_loaded_place_only_in_the_same_epoch():
    loader = Loader(dataset(10), batch_size=2)
    loader.set_epoch(4)
    next(iter(loader))
    state = loader.state_dict()
    for epoch, batches in ((4, 4), (5, 5)):
        loader.load_state_dict(state)
        loader.set_epoch(epoch)
        assert (len(loader), len(row_numbers(loader))) == (5, batches)


@pytest.mark.parametrize("kind", [Dataset, Stream])
def test_a_look_at_a_batch_in_mid_pass_does_not_take_over_the_state(kind):
    loader, resumed = (Loader(kind(dataset(8)), batch_size=2) for _ in range(2))
    batches = iter(loader)
    next(batches)
    next(iter(loader))
    next(batches)
    resumed.load_state_dict(loader.state_dict())
    assert row_numbers(resumed) == row_numbers(batches) == [[4, 5], [6, 7]]
    assert (loader.state_dict()["epoch"], loader.state_dict()["place"]) == (2, None)


def test_a_pickled_loader_keeps_its_place_after_the_stream_s_set_epoch():
    loader = Loader(Stream(dataset(10)).shuffle(0), batch_size=2)
    loader.dataset.set_epoch(1)
    list(loader)
    next(iter(loader))
    loader.load_state_dict(loader.state_dict())
    assert row_numbers(pickle.loads(pickle.dumps(loader))) == row_numbers(loader)


def test_a_dataset_resumes_without_building_earlier_batches():
    built = []
    loader = Loader(dataset(10), built.append, batch_size=1, prefetch=0)
    list(itertools.islice(loader, 8))
    loader.load_state_dict(loader.state_dict())
    assert len(list(loader)) == 2
    assert len(built) == 10


@pytest.mark.parametrize("sizes", [(2, 3, 1), (4, 1, 3), (1, 4, 4), (3, 2, 3)])
@pytest.mark.parametrize("limit", [{"batch_size": 5}, {"max_tokens": 50}])
@pytest.mark.parametrize("grouped", [False, True])
def test_a_dataset_resumes_on_another_world_size(sizes, limit, grouped):
    data = dataset(103)
    for steps in (1, 2, 50):
        state, seen = None, []
        for ranks, count in zip(sizes, (steps, steps, None), strict=True):
            options = {"shuffle": True, "group_by_length": grouped, "world_size": ranks, **limit}
            loaders = [Loader(data, rank=rank, **options) for rank in range(ranks)]
            for loader in loaders if state else ():
                loader.load_state_dict(state)
            taken = [row_numbers(itertools.islice(loader, count)) for loader in loaders]
            assert len({len(batches) for batches in taken}) == 1
            seen += flat(flat(taken))
            state = loaders[0].state_dict()
            if state["epoch"]:
                break
        assert sorted(seen) == list(range(103))


def test_a_stream_reads_again_only_what_its_buffers_held(tmp_path, monkeypatch):
    paths, transformed, opened = write_files(tmp_path, [200] * 80, chunk=50), [], set()
    stream = Stream(paths, transform=lambda batch: transformed.append(len(batch)) or batch)
    packs = stream.shuffle(0, 400).pack(16)
    loader = Loader(packs, batch_size=50)
    states = [loader.state_dict() for _ in loader]
    assert len(json.dumps(states[-5])) < 1000

    transformed.clear()
    list_parts = _files.parts
    monkeypatch.setattr(
        _files, "parts", lambda file, *a, **k: opened.add(file.name) or list_parts(file, *a, **k)
    )
    loader.load_state_dict(states[-5])
    assert len(list(loader)) == 4
    assert sum(transformed) < 3500
    assert len(opened) < 35


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (dataset(21), {}, "data was '20 rows"),
        (dataset(20).shuffle(0), {}, "data was"),
        (Stream(dataset(20)), {}, "stages was"),
        (dataset(20), {"max_tokens": 31}, "max_tokens was 30 and is now 31"),
        (dataset(20), {"shuffle": True}, "shuffle was False"),
        (dataset(20), {"collate_fn": Collator(pad_to_multiple_of=8)}, "widths was"),
    ],
)
def test_a_state_from_other_data_or_options_is_refused(data, options, message):
    state = Loader(dataset(20), max_tokens=30).state_dict()
    with pytest.raises(ValueError, match=message):
        Loader(data, **{"max_tokens": 30, **options}).load_state_dict(state)


def test_a_stream_state_fits_the_same_files_anywhere_and_nothing_else(tmp_path):
    def stream(folder, token):
        (tmp_path / folder).mkdir(exist_ok=True)
        return Stream(write(tmp_path / folder / "a.jsonl", [[token], [token + 1]]))

    loader = Loader(stream("here", 100), batch_size=1)
    next(iter(loader))
    state = loader.state_dict()
    moved = Loader(stream("there", 100), batch_size=1)
    moved.load_state_dict(state)
    assert [batch["input_ids"].item() for batch in moved] == [101]
    for other, message in [
        (Loader(stream("other", 200), batch_size=1), "data was"),
        (Loader(moved.dataset.shuffle(0), batch_size=1), "stages was"),
        (Loader(moved.dataset, batch_size=1, rank=0, world_size=2, even_batches=False), "world"),
    ]:
        with pytest.raises(ValueError, match=message):
            other.load_state_dict(state)


def test_a_stream_state_does_not_fit_files_that_can_only_be_read_whole(tmp_path, monkeypatch):
    paths = write_files(tmp_path, [30])
    state = Loader(Stream(paths), batch_size=1).state_dict()
    whole = [dataclasses.replace(file, seekable=False) for file in _files.find(paths)]
    monkeypatch.setattr(_files, "find", lambda *_, **__: whole)
    with pytest.raises(ValueError, match="without range requests"):
        Loader(Stream(paths), batch_size=1).load_state_dict(state)


def test_the_checksum_does_not_depend_on_how_python_prints_a_value():
    # repr() escapes a character that this Python's Unicode tables lack, and the type of a time
    # depends on whether pandas and pytz are installed.
    times = pa.array([1], pa.timestamp("ns", "UTC"))
    data = Dataset(pa.table({"text": ["\xe9\U0001fae8"], "time": times, "weight": [0.5]}))
    assert Loader(data, batch_size=1).state_dict()["setup"]["data"] == "1 rows, c83be74f"


def test_a_function_that_now_gives_fewer_rows_is_noticed():
    rows = documents(10)
    loader = Loader(Stream(lambda: table(rows), batch_size=2), batch_size=2)
    list(itertools.islice(loader, 4))
    loader.load_state_dict(loader.state_dict())
    del rows[3:]
    with pytest.raises(ValueError, match="no longer gives"):
        list(loader)


CHECKPOINTED = {
    "dataset": lambda: Loader(dataset(20), batch_size=2, shuffle=True),
    "stream": lambda: Loader(Stream(dataset(20), batch_size=3), batch_size=2, shuffle=True),
    "mix": lambda: Loader(mix([Stream(dataset(20))] * 2, [1, 2]).pack(16), max_tokens=16),
    "sampler": lambda: BatchSampler([1] * 20, batch_size=2, shuffle=True),
}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("make", CHECKPOINTED.values(), ids=CHECKPOINTED)
@pytest.mark.parametrize(("taken", "taken_by_new"), [(3, 0), (0, 2), (3, 1)])
def test_a_distributed_checkpoint_loads_into_a_new_loader(tmp_path, make, taken, taken_by_new):
    from torch.distributed import checkpoint

    saved, resumed = make(), make()
    list(itertools.islice(saved, taken))
    list(itertools.islice(resumed, taken_by_new))
    checkpoint.save({"loader": saved}, checkpoint_id=tmp_path)
    checkpoint.load({"loader": resumed}, checkpoint_id=tmp_path)
    assert first_tokens(resumed) == first_tokens(make())[taken:] != []


def test_the_place_of_one_rank_beside_the_setup_of_another_is_not_misread():
    def make(rank):
        stream = Stream(dataset(40), batch_size=3).shuffle(0, 8)
        return Loader(stream, batch_size=2, rank=rank, world_size=2, even_batches=False)

    first, second, resumed = make(0), make(1), make(0)
    for loader in (first, second):
        list(itertools.islice(loader, 6))
    resumed.load_state_dict({**first.state_dict(), "place": second.state_dict()["place"]})
    assert row_numbers(resumed) == row_numbers(make(0))[6:]


def test_a_newer_or_foreign_state_is_refused():
    loader = Loader(dataset(4), batch_size=2)
    with pytest.raises(ValueError, match="version 99.*upgrade"):
        loader.load_state_dict({"version": 99})
    with pytest.raises(ValueError, match="not a state"):
        loader.load_state_dict({"_num_yielded": 3})


def stored_runs(folder):
    """What made the stored states. Each was taken after 3 batches of epoch 1."""
    stream = Stream(write_files(folder, [14, 3, 23], ".jsonl")).shuffle(5, 16)
    return {
        "sampler": BatchSampler(dataset(40).lengths(), max_tokens=30, group_by_length=True),
        "dataset": Loader(dataset(40), batch_size=3, shuffle=True, rank=1, world_size=2),
        "best_fit": Loader(stream.pack(24), batch_size=2),
        "concat": Loader(stream.pack(16, strategy="concat", separator=1), batch_size=2),
    }


def first_tokens(batches):
    return [
        each if isinstance(each, list) else each["input_ids"][:, 0].tolist() for each in batches
    ]


@pytest.mark.parametrize("name", ["sampler", "dataset", "best_fit", "concat"])
def test_a_stored_state_still_resumes_at_the_same_rows(tmp_path, name):
    stored, run = json.loads(STORED.read_text())[name], stored_runs(tmp_path)[name]
    run.load_state_dict(stored["state"])
    assert first_tokens(run) == stored["rest"]
