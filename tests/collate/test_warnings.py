"""A batch that may be wrong is refused, a wasteful one is warned of once, and others are silent."""

import contextlib
import json
import warnings

import datasets
import numpy as np
import polars as pl
import pyarrow as pa
import pytest
import torch
from pyarrow import feather

from padwise import Collator, DataError, Dataset, Loader, MaskedLM, Stream, pad_batch
from reference import lists

pytestmark = pytest.mark.filterwarnings("error")

IDS = [[1, 2, 3], [4, 5]]
SCORES = [[[1.0, 2.0]] * 3, [[3.0, 4.0]] * 2]
CUT = {"max_length": 2, "truncation": True}
TEXT_OPTIONS = [
    {"pad_value": 1},
    CUT,
    CUT | {"truncation_side": "left"},
    {"max_length": 6, "padding": "max_length"},
    {"padding_side": "left"},
    {"pad_to_multiple_of": 8},
    {"padding_free": True},
]


@contextlib.contextmanager
def one_warning(*words):
    with warnings.catch_warnings(record=True) as given:
        warnings.simplefilter("always")
        yield
    (warning,) = given
    assert [word for word in words if word not in str(warning.message)] == []


@contextlib.contextmanager
def refused(*words):
    with pytest.raises(DataError) as raised:
        yield
    assert [word for word in words if word not in str(raised.value)] == []


@pytest.mark.parametrize("options", TEXT_OPTIONS, ids=str)
def test_a_guess_that_matters_is_refused(options):
    collator, data = Collator(**options), {"input_ids": IDS, "tags": IDS}
    for rows in (data, data, Dataset(data), pa.record_batch(data)):
        with refused("'tags'", "roles"):
            collator(rows)
    for role in ("tokens", "labels", "per_token", "features"):
        assert "tags" in pad_batch(data, roles={"tags": role}, **options)


@pytest.mark.parametrize(
    "options", [{"padding_side": "left"}, {"padding_free": True}, CUT], ids=str
)
def test_scores_that_slip(options):
    with refused("'scores'", "per_token"):
        pad_batch({"input_ids": IDS, "scores": SCORES}, **options)


@pytest.mark.parametrize(
    "cells", [pa.array([[1.0] * 3] * 2, pa.list_(pa.float32(), 3)), [["a", "b", "c"]] * 2]
)
def test_a_column_that_is_not_cut_with_its_tokens(cells):
    with refused("'x'", "roles"):
        pad_batch({"input_ids": [[1, 2, 3]] * 2, "x": cells}, **CUT)
    assert len(pad_batch({"input_ids": [[1, 2, 3, 4]] * 2, "x": cells}, **CUT)["x"][0]) == 3


def test_the_error_waits_for_the_batch_where_it_matters():
    collator = Collator(pad_value=1)
    collator(pa.record_batch({"input_ids": IDS, "x": [[1], [2]]}))
    with refused("'x'"):
        collator(pa.record_batch({"input_ids": IDS, "x": [[1], [2, 3]]}))


@pytest.mark.parametrize(
    ("data", "options"),
    [
        ({"input_ids": IDS, "x": IDS}, {}),
        ({"input_ids": IDS, "x": IDS}, {"max_length": 3, "truncation": True}),
        ({"input_ids": IDS, "x": IDS}, {"pad_value": {"input_ids": 1, "x": 2}}),
        (
            {"input_ids": IDS, "x": IDS},
            {"max_length": {"input_ids": 2, "x": 2}, "truncation": True},
        ),
        ({"input_ids": IDS, "x": [[0.5], [1.0, 2.0]]}, {"pad_value": 1}),
        ({"input_ids": IDS, "x": [[1] * 9] * 2}, {"stack": ["x"], "pad_to_multiple_of": 8, **CUT}),
        ({"query": IDS, "passage": IDS}, {"pad_value": 1, **CUT}),
        ({"ids": IDS, "attention_mask": [[1, 1, 1], [1, 1]], "labels": IDS}, CUT),
    ],
)
def test_a_guess_that_changes_nothing_is_silent(data, options):
    assert data.keys() <= pad_batch(data, **options).keys()


@pytest.mark.parametrize("options", TEXT_OPTIONS, ids=str)
@pytest.mark.parametrize("objective", [None, "causal"])
def test_ordinary_text_warns_of_nothing(options, objective):
    ones = [[1, 1, 1], [1, 1]]
    data = {"input_ids": IDS, "attention_mask": ones, "token_type_ids": ones, "loss_mask": ones}
    data |= {"labels": ones, "text": ["a", "b"], "weight": [0.1, 0.2], "tags": [["a"], []]}
    data["messages"] = [[{"role": "user", "content": "a"}]] * 2
    assert "labels" in pad_batch(data, objective=objective, **options)


def test_a_mask_is_silent_only_beside_what_it_masks():
    data = {"input_ids": IDS, "labels": [[7] * 4, [8]], "decoder_attention_mask": [[1] * 4, [1]]}
    pad_batch(data, **CUT)
    with refused("'feature_attention_mask'"):
        pad_batch(data | {"feature_attention_mask": [[1] * 9] * 2}, **CUT)


def test_audio_that_is_cut_like_its_transcript():
    data = {"input_values": [[0.5] * 9] * 2, "labels": [[7], [8]]}
    pad_batch(data, pad_to_multiple_of=8, mask_names={"input_values": None})
    with refused("'input_values'", "features"):
        pad_batch(data, **CUT)


def test_labels_with_more_axes_than_their_tokens():
    with refused("'labels'", "roles"):
        pad_batch({"input_ids": IDS, "labels": [[[0, 1]] * 3, [[1, 0]] * 2]}, padding_side="left")


@pytest.mark.parametrize("options", [{"pad_to_multiple_of": 8}, CUT], ids=str)
@pytest.mark.parametrize("text", [{}, {"input_ids": IDS}])
def test_multi_hot_labels(options, text):
    data = {"labels": [[1, 0, 1], [0, 1, 0]], **text}
    with refused("stack=['labels']"):
        pad_batch(data, **options)
    assert pad_batch(data, stack=["labels"], **options)["labels"].tolist() == data["labels"]
    pad_batch(data, roles={"labels": "labels"}, **options)
    pad_batch(data | {"labels": [[2, 0, 1], [0, 1, 0]]}, **options)
    pad_batch(data | {"input_ids": [[1, 2, 3]] * 2}, **options)


@pytest.mark.parametrize("make", [dict, pa.table])
@pytest.mark.parametrize("labels", [["good", "bad"], [None, "bad"], [["O", "B"], ["O"]]])
def test_labels_that_are_text(make, labels):
    assert pad_batch(make({"input_ids": IDS, "label": labels}))["labels"] == labels


def test_an_audio_mask_that_models_ignore():
    data = {"input_values": [[0.5] * 3, [0.5]]}
    with refused("mask_names={'input_values': 'attention_mask'}"):
        pad_batch(data)
    assert "attention_mask" in pad_batch(data, mask_names={"input_values": "attention_mask"})
    pad_batch(data | {"attention_mask": [[1, 1, 1], [1]]})


@pytest.mark.parametrize("make", [dict, pa.table])
def test_token_lists_within_a_list_of_structs(make):
    with one_warning("'passages'", "struct of lists"):
        pad_batch(make({"input_ids": IDS, "passages": [[], [{"input_ids": [1, 2]}]]}))


@pytest.mark.parametrize("times", [[1700000001.0, 1.0], [[0.5, -1700000001.0], [0.25]]])
def test_narrowing_that_changes_a_whole_number(times):
    with refused("'t'", 'float_dtype="float64"'):
        pad_batch({"t": times})
    exact = pad_batch({"t": times}, float_dtype=torch.float64)["t"]
    assert (exact.dtype, exact[0].tolist()) == (torch.float64, times[0])
    pad_batch({"t": [0.1, 2.0**40, 1700000000.5, -np.inf, np.nan]})


@pytest.mark.parametrize(
    "column",
    [
        {"assistant_masks": [[0, 0, 0], [0, 0]]},
        {"labels": [[-100] * 3, [-100] * 2]},
        {"completion_mask": [[1, 0, 0], [1, 0]]},  # Nothing predicts a first token.
    ],
)
@pytest.mark.parametrize("options", [{}, {"padding_free": True}, {"dtype": "int32"}])
def test_a_batch_with_nothing_to_learn(column, options):
    with one_warning("no target at all"):
        pad_batch({"input_ids": IDS, **column}, objective="causal", **options)


def test_a_masked_batch_with_nothing_to_learn(bert):
    with one_warning("no target at all", "MaskedLM"):
        Collator(bert, objective=MaskedLM(1.0))({"input_ids": [[101, 102]]})


def test_truncation_that_cuts_all_targets_is_one_warning():
    with one_warning("truncation left a row"):
        pad_batch(
            {"input_ids": [[1, 2, 3]], "labels": [[-100, -100, 3]]}, objective="causal", **CUT
        )


@pytest.mark.parametrize("kind", [Dataset, Stream])
@pytest.mark.parametrize(
    "column", [{"completion_mask": [0, 0, 0, 0, 1, 1]}, {"labels": [1, -100, -100, -100, 5, 6]}]
)
def test_packing_that_cuts_all_targets(kind, column):
    table = pa.Table.from_pylist([{"input_ids": [1, 2, 3, 4, 5, 6], **column}] * 1500)
    with one_warning("cut every target", "overflow="):
        list(kind(table).pack(4, overflow="truncate"))
    assert list(kind(table).pack(5, overflow="truncate"))
    assert list(kind(table).pack(4, overflow="split"))


PACKS = Dataset({"input_ids": IDS * 4}).pack(5)


def saved(folder, **options):
    PACKS.save(folder / "packs", progress=False, num_shards=2, **options)
    return folder / "packs"


def as_lines(folder):
    (folder / "packs.jsonl").write_text("\n".join(map(json.dumps, PACKS)))
    return folder / "packs.jsonl"


def as_feather(folder):
    feather.write_feather(PACKS.to_arrow(), folder / "packs.arrow", compression="zstd")
    return folder / "packs.arrow"


SOURCES = {
    "arrow": saved,
    "parquet": lambda folder: saved(folder, format="parquet"),
    "json": as_lines,
    "feather": as_feather,
    "view": lambda _: PACKS,
    "tables": lambda _: [PACKS.to_arrow()] * 2,
    "dict": lambda _: PACKS.to_arrow().to_pydict(),
    "polars": lambda _: pl.from_arrow(PACKS.to_arrow()),
    "datasets": lambda _: datasets.Dataset(PACKS.to_arrow()),
}
STREAMED = {
    "function": lambda _: lambda: PACKS.to_arrow().to_batches(1),
    "iterable": lambda _: datasets.Dataset(PACKS.to_arrow()).to_iterable_dataset(2),
}


@pytest.mark.parametrize(
    ("kind", "name"),
    [*((Dataset, it) for it in SOURCES), *((Stream, it) for it in SOURCES | STREAMED)],
)
def test_the_boundaries_come_along_with_their_ids(kind, name, tmp_path):
    source = (SOURCES | STREAMED)[name](tmp_path)
    data = kind(source, columns=["input_ids"])
    assert [dict(row) for row in data] == list(PACKS) * (2 if name == "tables" else 1)
    assert all("cu_seq_lens_q" in batch for batch in Loader(data, batch_size=2))


@pytest.mark.parametrize("rows", [PACKS, PACKS.to_arrow(), list(PACKS), PACKS.__getitems__([0])])
def test_a_collator_reads_the_boundaries_with_their_ids(rows):
    collator = Collator(columns=["input_ids"])
    assert lists(collator(rows)) == lists(collator(rows)) == lists(Collator()(rows))
    assert "cu_seq_lens_q" in collator(rows)


@pytest.mark.parametrize("way", ["dataset", "stream", "saved dataset", "saved stream"])
def test_every_separator_of_joined_folders_is_spared(way, bert, tmp_path):
    folders = [tmp_path / "a", tmp_path / "b"]
    for folder, separator in zip(folders, (2000, 3000), strict=True):
        packed = Dataset({"input_ids": [[5000, 5001]] * 4}).pack(
            6, separator=separator, boundaries=False
        )
        packed.save(folder, progress=False)
    data = (Stream if "stream" in way else Dataset)(folders)
    if "saved" in way:
        data.save(tmp_path / "both", progress=False)
        data = Dataset(tmp_path / "both")
    batches = Loader(data, Collator(bert, objective=MaskedLM(1.0)), batch_size=3)
    assert {it for batch in batches for it in batch["labels"].flatten().tolist()} == {
        -100,
        5000,
        5001,
    }


@pytest.mark.parametrize(
    ("data", "options", "advised", "not_advised"),
    [
        ({"input_ids": IDS}, {"max_length": 2}, "truncation=True", "roles"),
        ({"ids": IDS}, {"max_length": 2}, "truncation=True", "roles"),
        ({"input_ids": IDS, "wave": [[0.5] * 9] * 2}, {"max_length": 2}, "'wave'", "truncation="),
        ({"input_ids": IDS, "wave": [[0.5] * 9] * 2}, {"max_length": 4}, "features", "truncation="),
        ({"input_ids": [[1], None]}, {}, 'nulls="pad"', "filter"),
        ({"input_ids": [[1], None], "score": [None, 1.0]}, {}, "'score'", "nulls="),
        ({"input_ids": IDS, "x": [[1], [2]]}, {"padding_free": True}, "features", "columns="),
    ],
)
def test_an_error_advises_nothing_that_damages_another_column(data, options, advised, not_advised):
    with pytest.raises(DataError) as raised:
        pad_batch(data, **options)
    assert advised in str(raised.value)
    assert not_advised not in str(raised.value)


def test_word_ids_that_lose_their_role_in_one_batch():
    data = {"input_ids": IDS, "word_ids": [[None, 0, None], None]}
    with refused("'word_ids'", "pad_value"):
        pad_batch(data, nulls="pad")
    batch = pad_batch(data, nulls="pad", pad_value={"word_ids": -1})
    assert batch["word_ids"].tolist() == [[-1, 0, -1], [-1, -1, -1]]


@pytest.mark.parametrize("options", [{"pad_to_multiple_of": 8}, CUT], ids=str)
def test_labels_of_pixels_that_no_longer_lie_on_their_image(options):
    with refused("'labels'", "features"):
        pad_batch(
            {"pixel_values": np.ones((2, 3, 6, 6)), "labels": np.ones((2, 6, 6), int)}, **options
        )


def test_multi_hot_labels_of_bools():
    with refused("stack=['labels']"):
        pad_batch({"input_ids": IDS, "labels": [[True, False]] * 2}, pad_to_multiple_of=4)
