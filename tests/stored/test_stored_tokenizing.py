"""What a release stored of its tokenizing opens in this one."""

import json
import shutil

import pytest
from stored_samples import FIXTURES, Unpickler, plain
from tokenized_samples import IDS, cached_in, loader_in, stream_in

pytestmark = pytest.mark.parametrize(
    "stored", sorted(FIXTURES.glob("tokenized-v*")), ids=lambda path: path.name
)


def test_a_stream_and_a_cached_dataset(stored, tmp_path):
    shutil.copytree(stored / "cache", tmp_path / "cache")
    stream_in(tmp_path)
    with (stored / "objects.pickle").open("rb") as file:
        stream, data = Unpickler(file, tmp_path, None).load()
    assert [row["input_ids"] for row in stream] == [row["input_ids"] for row in data] == IDS


def test_an_entry_of_the_first_engine_is_not_reused(stored, tmp_path):
    cached_in(tmp_path)
    old = {entry.name for entry in (FIXTURES / "tokenized-v1" / "cache").iterdir()}
    assert old.isdisjoint(entry.name for entry in (tmp_path / "cache").iterdir())


def test_a_state_finishes_its_epoch(stored, tmp_path):
    saved, loader = json.loads((stored / "state.json").read_text()), loader_in(tmp_path)
    loader.load_state_dict(saved["state"])
    assert plain(list(loader)) == saved["rest"] != []
