"""A format is one class, and may keep a second file beside the first."""

import pickle

import numpy as np
import pyarrow as pa
import pytest
from file_samples import both_readers, write

from padwise import DataError, Dataset
from padwise._files import Part
from padwise._files.formats import FORMATS
from padwise._files.formats._format import Format


class Pair(Format):
    """`a.lengths` has a byte for the length of each row, and `a.tokens` one for each token."""

    name = "pair"

    def recognizes(self, content):
        return content.head.startswith(b"PAIR")

    def sidecar_of(self, name):
        return name.removesuffix("lengths") + "tokens" if name.endswith(".lengths") else None

    def parts(self, content, columns):
        return [Part.whole(content.file)]

    def read(self, content, columns, span):
        offsets = np.cumsum([0, *content.stream().read()[4:]])
        ids = pa.LargeListArray.from_arrays(offsets, list(content.sidecar.stream().read()))
        batch = pa.record_batch({"input_ids": ids})
        return batch.schema, iter([batch])


@pytest.fixture
def pair(tmp_path, monkeypatch):
    monkeypatch.setitem(FORMATS, Pair.name, Pair())
    write(tmp_path / "a.tokens", b"\5\6\7")
    return write(tmp_path / "a.lengths", b"PAIR\2\1")


@both_readers
@pytest.mark.filterwarnings("error")
def test_a_sidecar_is_read_with_its_file_and_is_no_data_itself(read, pair):
    for source in (pair, pair.parent, pair.parent / "a.*"):
        assert read.rows(source) == [{"input_ids": [5, 6]}, {"input_ids": [7]}]


def test_a_changed_or_missing_sidecar_is_named(pair):
    pickled = pickle.dumps(Dataset(pair))
    write(pair.with_suffix(".tokens"), b"\5\6\7\7")
    with pytest.raises(DataError, match="a.tokens has changed"):
        pickle.loads(pickled)
    pair.with_suffix(".tokens").unlink()
    with pytest.raises(FileNotFoundError, match="a.tokens is missing"):
        Dataset(pair)
