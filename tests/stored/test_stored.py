"""What a release stored opens in this one, and gives what it gave then."""

import json

import pytest
from stored_samples import FIXTURES, Unpickler, rest_of, resumable_runs, use, write_sources

PICKLES = sorted(FIXTURES.glob("pickles-v*/*.pickle"))
STATES = {
    f"{path.stem}/{name}": (name, stored)
    for path in sorted(FIXTURES.glob("loader-states-v*.json"))
    for name, stored in json.loads(path.read_text()).items()
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    write_sources(folder)
    return folder


@pytest.fixture(scope="module")
def runs(folder, bert):
    return resumable_runs(folder, bert)


@pytest.mark.parametrize("path", PICKLES, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_a_stored_pickle_gives_what_it_gave(path, folder, bert):
    expected = json.loads(path.with_name("expected.json").read_text())[path.stem]
    with path.open("rb") as file:
        loaded = Unpickler(file, folder, bert).load()
    assert use(path.stem, loaded) == expected


@pytest.mark.parametrize(("name", "stored"), STATES.values(), ids=STATES)
def test_a_stored_state_finishes_its_epoch(name, stored, runs):
    run = runs[name]
    run.load_state_dict(stored["state"])
    assert rest_of(name, run) == stored["rest"] != []
