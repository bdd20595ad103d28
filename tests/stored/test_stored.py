"""What a release stored opens in this one, and gives what it gave then."""

import copy
import io
import json
import pickle

import pytest
from stored_samples import (
    FIXTURES,
    Unpickler,
    pickled_objects,
    rest_of,
    resumable_runs,
    use,
    write_sources,
)

from padwise import Collator, Dataset
from padwise._util import pickling

PICKLES = sorted(FIXTURES.glob("pickles-v*/*.pickle"))
STATES = {
    f"{path.stem}/{name}": (name, stored)
    for path in sorted(FIXTURES.glob("loader-states-v*.json"))
    for name, stored in json.loads(path.read_text()).items()
}


def without_use_cache(value):
    """Earlier releases put `use_cache` into only some packed batches."""
    if isinstance(value, dict):
        return {key: inner for key, inner in value.items() if key != "use_cache"}
    return list(map(without_use_cache, value)) if isinstance(value, list) else value


def unpickled(path, folder, bert):
    if path.stem == "stream-chat":
        pytest.importorskip("transformers", "4.57")
    with path.open("rb") as file:
        return Unpickler(file, folder, bert).load()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    write_sources(folder)
    return folder


@pytest.fixture(scope="module")
def runs(folder, bert):
    return resumable_runs(folder, bert)


@pytest.mark.parametrize("path", PICKLES, ids=lambda path: f"{path.parent.name}/{path.stem}")
@pytest.mark.slow
def test_a_stored_pickle_gives_what_it_gave(path, folder, bert):
    expected = json.loads(path.with_name("expected.json").read_text())[path.stem]
    loaded = unpickled(path, folder, bert)
    assert without_use_cache(use(path.stem, loaded)) == without_use_cache(expected)


@pytest.mark.parametrize(("name", "stored"), STATES.values(), ids=STATES)
def test_a_stored_state_finishes_its_epoch(name, stored, runs):
    if name == "uneven-split":
        # The order is that of the shuffle of `datasets`, which differs between its versions.
        pytest.importorskip("datasets", "5.2")
    run = runs[name]
    run.load_state_dict(stored["state"])
    assert without_use_cache(rest_of(name, run)) == without_use_cache(stored["rest"]) != []


@pytest.mark.parametrize("duplicate", [pickle.dumps, copy.deepcopy])
@pytest.mark.slow
def test_pickling_changes_nothing(duplicate, folder, bert):
    pytest.importorskip("trl")
    untouched, duplicated = pickled_objects(folder, bert), pickled_objects(folder, bert)
    for name, value in duplicated.items():
        duplicate(value)
        assert use(name, value) == use(name, untouched[name]), name


@pytest.mark.slow
def test_a_pickle_goes_on_as_its_original_does(folder, bert):
    pytest.importorskip("trl")
    for name, value in pickled_objects(folder, bert).items():
        twice = pickle.loads(pickle.dumps(pickle.loads(pickle.dumps(value))))
        assert use(name, twice) == use(name, value), name


@pytest.mark.slow
def test_a_pickle_names_one_private_symbol(folder, bert):
    pytest.importorskip("trl")
    named = set()

    class Recording(pickle.Unpickler):
        def find_class(self, module, name):
            named.add(f"{module}.{name}")
            return super().find_class(module, name)

    Recording(io.BytesIO(pickle.dumps(pickled_objects(folder, bert)))).load()
    ours = {name for name in named if name.startswith("padwise")}
    assert ours == {"padwise._rebuild", "padwise.Batch", "padwise.DataError"}


@pytest.mark.slow
def test_every_attribute_is_declared_or_cached(folder, bert):
    """An attribute that is neither would be stored under its private name, as a user's is."""
    pytest.importorskip("trl")
    for name, value in pickled_objects(folder, bert).items():
        use(name, value)
        if isinstance(value, pickling.PublicObject):
            added = value.__getstate__().keys() - {pickling.OWN_PART}
            assert added == ({"_name"} if name == "collator-subclass" else set()), name


@pytest.mark.parametrize("path", PICKLES, ids=lambda path: f"{path.parent.name}/{path.stem}")
@pytest.mark.slow
def test_a_stored_pickle_can_be_stored_again(path, folder, bert):
    loaded = unpickled(path, folder, bert)
    again = pickle.dumps(loaded)
    assert b"padwise._" not in again
    assert use(path.stem, pickle.loads(again)) == use(path.stem, loaded)


def test_an_object_that_refers_to_itself_can_be_pickled():
    collator = Collator()
    collator.owner = [collator]
    loaded = pickle.loads(pickle.dumps(collator))
    assert loaded.owner[0] is loaded


def test_a_kind_from_a_later_release_is_refused():
    pickled = pickle.dumps(Collator()).replace(b"collator", b"invented")
    with pytest.raises(ValueError, match="'invented'.*upgrade padwise"):
        pickle.loads(pickled)


def test_a_pickle_from_a_later_release_is_refused(monkeypatch):
    with monkeypatch.context() as later:
        later.setattr(pickling, "VERSION", pickling.VERSION + 1)
        pickled = pickle.dumps(Collator())
    with pytest.raises(ValueError, match="upgrade padwise"):
        pickle.loads(pickled)


def test_the_notes_of_a_saved_folder(bert):
    """The folder holds `tokenize` of the texts below, by BERT's tokenizer padding on the left."""
    data, texts = Dataset(FIXTURES / "notes-v1"), ["a b c", "d"]
    batch = Collator(max_length=4, truncation=True)(data)
    expected = bert(texts, max_length=4, truncation=True, padding=True, padding_side="left")
    assert batch["input_ids"].tolist() == expected["input_ids"]
    assert len(Dataset([data, Dataset({"text": texts}).tokenize(bert, progress=False)])) == 4


def test_the_keys_of_a_state(runs):
    shared = ["batch_size", "max_tokens", "shuffle", "seed", "group_by_length", "drop_last"]
    loader = [*shared, "even_batches", "mask_seed"]
    stream = ["columns", "transform", "stream_batch_size", "stages", "rank", "world_size"]
    for name, keys in {
        "sampler": ["lengths", *shared],
        "dataset-packed": ["data", "widths", *loader],
        "stream-concat": ["data", *stream, *loader],
    }.items():
        assert list(runs[name].state_dict()["setup"]) == keys


def test_the_dropped_tokens_of_stored_packs_stay_out_of_a_join(folder):
    with (FIXTURES / "pickles-v3-release" / "dataset-dropped.pickle").open("rb") as file:
        packs = Unpickler(file, folder, None).load()
    assert packs.report.tokens_dropped > 0
    assert list(Dataset([packs, packs])) == list(packs) * 2


class RestoredByHand(Dataset):
    def __setstate__(self, state):
        vars(self).update(state)


def test_a_subclass_may_restore_its_attributes_itself():
    data = RestoredByHand({"input_ids": [[1], [2, 3]]})
    twice = pickle.loads(pickle.dumps(pickle.loads(pickle.dumps(data))))
    assert list(twice) == list(data)
