"""A schema that a collator has met takes one native call, with the same results and errors."""

import copy
import pickle
import warnings

import numpy as np
import polars
import pyarrow as pa
import pytest

from padwise import Collator, DataError, Dataset, MaskedLM, pad_batch
from padwise._data.source_view import SourceView

IDS = pa.list_(pa.int32())
VALUES = pa.array([1, 2, 3], pa.int32())


def batch_of(rng, rows=6):
    ids = [rng.integers(5, 90, rng.integers(2, 9)).tolist() for _ in range(rows + 2)]
    columns = {
        "labels": pa.array(ids, pa.large_list(pa.int16())),
        "input_ids": pa.array(ids, IDS),
        "weight": pa.array(rng.random(rows + 2), pa.float32()),
        "__index_level_0__": np.arange(rows + 2),
    }
    return pa.record_batch(columns).slice(1, rows)


def plain(batch):
    return [(key, np.asarray(it).dtype, np.asarray(it).tolist()) for key, it in batch.items()]


FORMS = {
    "batch": lambda batch: batch,
    "table": lambda batch: pa.Table.from_batches([batch[:2], batch[:0], batch[2:]]),
    "polars": polars.from_arrow,
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"columns": ["weight", "input_ids"], "padding_side": "left", "pad_to_multiple_of": 4},
        {"objective": "causal", "padding_free": True, "columns": ["input_ids", "labels"]},
        {"max_length": 5, "truncation": True, "return_tensors": "np"},
    ],
)
def test_later_batches_need_no_view_and_equal_those_of_a_dataset(form, options, monkeypatch):
    rng, collator = np.random.default_rng(0), Collator(**options)
    batches = [batch_of(rng) for _ in range(5)]
    expected = [plain(collator(Dataset(batch))) for batch in batches]
    collator(FORMS[form](batches[0]))
    monkeypatch.delattr(SourceView, "of")
    assert [plain(collator(FORMS[form](batch))) for batch in batches] == expected


def test_indices_of_any_kind():
    batch = pa.record_batch({"input_ids": pa.array([[1], [2, 3], None], IDS)})
    for indices in ([1, -3], np.array([1, 0]), range(1, -1, -1), iter([1, 0])):
        assert pad_batch(batch, indices)["input_ids"].tolist() == [[2, 3], [1, 0]]
    with pytest.raises(IndexError):
        pad_batch(batch, [3])
    with pytest.raises(DataError, match="row 2"):
        pad_batch(batch, iter([0, 2]))


def with_offsets(offsets):
    buffer = np.array([0, 1, 3], np.int32)
    lists = pa.Array.from_buffers(IDS, 2, [None, pa.py_buffer(buffer)], children=[VALUES])
    batch = pa.record_batch({"input_ids": lists})
    buffer[:] = offsets
    return batch


@pytest.mark.parametrize(
    "make",
    [
        lambda: pa.record_batch({"input_ids": pa.array([[1], None], IDS)}),
        lambda: pa.record_batch({"input_ids": pa.array([[1], [1] * 9], IDS)}),
        lambda: with_offsets([0, 7, 3]),
        lambda: with_offsets([0, 1, 10**6]),
    ],
)
def test_a_fault_has_the_message_that_it_has_in_a_first_batch(make):
    new, used, messages = Collator(max_length=4), Collator(max_length=4), []
    used(with_offsets([0, 1, 3]))
    for collator in (new, used):
        with pytest.raises(DataError) as caught:
            collator(make())
        messages.append(str(caught.value))
    assert messages[0] == messages[1]


def test_schemas_that_differ_only_in_names_types_or_metadata():
    base = pa.record_batch({"input_ids": pa.array([[1], [2, 3]], IDS), "id": [7, 8]})
    variants = [
        base,
        base[:0],
        base.rename_columns(["labels", "id"]),
        base.select([1, 0]),
        base.cast(pa.schema({"input_ids": pa.list_(pa.float64()), "id": pa.int64()})),
        base.set_column(1, "id", pa.array([7, 8]).dictionary_encode()),
        base.set_column(1, "id", pa.array(["a", "b"])),
        base.replace_schema_metadata({"pandas": '{"index_columns": ["id"]}'}),
        base.replace_schema_metadata({b"\xff": b"\xfe"}),
    ]
    used = Collator()
    for batch in variants * 2:
        assert plain(used(batch)) == plain(Collator()(batch))


def test_a_later_batch_is_checked_for_warnings():
    collator, labels = Collator(objective="causal"), ([[5, 6]], [[-100, -100]])
    sound, empty = (pa.record_batch({"input_ids": [[5, 6]], "labels": it}) for it in labels)
    with warnings.catch_warnings(action="error"):
        collator(sound)
    with pytest.warns(UserWarning, match="no target"):
        collator(empty)


def test_masks_are_drawn_as_through_a_view_and_copies_work(bert):
    batch = batch_of(np.random.default_rng(0), 40).select(["input_ids"])
    one, other = (Collator(bert, objective=MaskedLM(seed=0)) for _ in range(2))
    for again in (copy.deepcopy, lambda it: pickle.loads(pickle.dumps(it))):
        assert [plain(one(batch)) for _ in range(3)] == [
            plain(other(Dataset(batch))) for _ in range(3)
        ]
        one = again(one)
