"""What each role makes of a column, and the names that have one without being told."""

import pickle

import numpy as np
import pyarrow as pa
import pytest
import torch

from padwise import Collator, DataError, Dataset, Loader, Stream, pad_batch
from reference import lists

pytestmark = pytest.mark.filterwarnings("error")

IDS = [[1, 2, 3], [4, 5]]
BOXES = [[[1, 1, 2, 2], [3, 3, 4, 4], [5, 5, 6, 6]], [[7, 7, 8, 8], [9, 9, 9, 9]]]
SCORES = [[[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]], [[7.0, 8.0], [9.0, 10.0]]]
TEXT_OPTIONS = {
    "pad_value": 9,
    "max_length": 2,
    "truncation": True,
    "padding": "max_length",
    "padding_side": "left",
    "pad_to_multiple_of": 8,
}


def test_suffixed_companions_and_labels():
    data = {
        "input_ids_chosen": IDS,
        "attention_mask_chosen": [[1, 1, 1], [1, 1]],
        "special_tokens_mask_chosen": [[1, 0, 0], [1, 0]],
        "labels_chosen": IDS,
    }
    batch = lists(pad_batch(data, pad_value=7))
    assert batch["input_ids_chosen"] == [[1, 2, 3], [4, 5, 7]]
    assert batch["attention_mask_chosen"] == [[1, 1, 1], [1, 1, 0]]
    assert batch["special_tokens_mask_chosen"] == [[1, 0, 0], [1, 0, 1]]
    assert batch["labels_chosen"] == [[1, 2, 3], [4, 5, -100]]
    assert batch.keys() == {*data, *(f"{name}_mask" for name in data)}


def test_suffixed_companions_are_cut_with_their_own_ids():
    ones = [[1, 1, 1], [1, 1]]
    data = {
        "input_ids_a": IDS,
        "attention_mask_a": ones,
        "input_ids_b": IDS,
        "attention_mask_b": ones,
    }
    batch = pad_batch(data, max_length={"input_ids_a": 1}, truncation=True)
    assert (batch["attention_mask_a"].shape, batch["attention_mask_b"].shape) == ((2, 1), (2, 3))


@pytest.mark.parametrize("make", [dict, pa.table, Dataset])
def test_word_ids(make):
    data = make({"input_ids": [[5, 6, 7, 8], [5, 8]], "word_ids": [[None, 0, 1, None], [None, 0]]})
    assert pad_batch(data, pad_value=1)["word_ids"].tolist() == [[-1, 0, 1, -1], [-1, 0, -1, -1]]


@pytest.mark.parametrize("type", [pa.int32(), pa.uint8()])
@pytest.mark.parametrize("kind", [Dataset, Stream])
def test_word_ids_and_boxes_are_packed_and_saved(kind, type, tmp_path):
    words = pa.array([[None, 0, 1], [0, None]], pa.list_(type))
    source = kind(pa.table({"input_ids": IDS, "word_ids": words, "bbox": BOXES}))
    packed = source.pack(8, separator=0)
    packed.save(tmp_path / "packs", progress=False)
    zeros = [0, 0, 0, 0]
    for data in (packed, Dataset(tmp_path / "packs")):
        (batch,) = map(
            lists, Loader(data, Collator(pad_value=1, pad_to_multiple_of=8), batch_size=1)
        )
        assert batch["word_ids"] == [[-1, 0, 1, -1, 0, -1, -1, -1]]
        assert batch["bbox"] == [[*BOXES[0], zeros, *BOXES[1], zeros, zeros]]


@pytest.mark.parametrize(
    ("type", "mask"), [(pa.list_(pa.int64()), (2, 8, 4)), (pa.list_(pa.int64(), 4), (2, 8))]
)
def test_boxes_follow_their_tokens(type, mask):
    data = pa.table({"input_ids": IDS, "bbox": pa.array(BOXES, pa.list_(type))})
    batch = pad_batch(data, pad_value=1, pad_to_multiple_of=8, padding_side="left")
    assert batch["bbox"].tolist() == [[[0] * 4] * (8 - len(row)) + row for row in BOXES]
    assert batch["bbox_mask"].shape == mask
    joined = pad_batch(data, padding_free=True, max_length=2, truncation=True)
    assert joined["bbox"].tolist() == [BOXES[0][:2] + BOXES[1]]


def test_boxes_of_a_fixed_number_are_cut_and_gain_no_mask():
    boxes = pa.array([BOXES[0]] * 2, pa.list_(pa.list_(pa.int64(), 4), 3))
    batch = pad_batch({"input_ids": [IDS[0]] * 2, "bbox": boxes}, max_length=2, truncation=True)
    assert batch["bbox"].tolist() == [BOXES[0][:2]] * 2
    assert "bbox_mask" not in batch


@pytest.mark.parametrize(
    "column",
    [
        {"bbox": [[[1, 1, 2, 2]], [[3, 3, 4, 4], [5, 5, 6, 6], [7, 7, 8, 8], [9, 9, 9, 9]]]},
        {"bbox": [[1, 2, 3], [4, 5]]},
        {"segment_ids": [[3], [1, 2, 3, 4]]},
        {"word_ids": [[3], [1, 2, 3, 4]]},
        {"word_ids": [[0.5, 1.0, 2.0], [0.0, 1.0]]},
        {"pixel_values": [[0.5], [1.0, 2.0]]},
        {"input_ids_scores": [[0.5], [1.0, 2.0]]},
        {"attention_mask_other": [[1, 1, 1], [1, 1]]},
    ],
    ids=str,
)
def test_a_known_name_that_does_not_fit_is_any_other_name(column):
    ((name, cells),) = column.items()
    options = {"pad_value": 7, "pad_to_multiple_of": 5}
    with pytest.raises(DataError, match=f"'{name}' has no known role"):
        pad_batch({"input_ids": IDS, name: cells}, **options)
    batch, alone = lists(pad_batch({"input_ids": IDS, name: cells})), lists(pad_batch({"x": cells}))
    assert (batch[name], batch[f"{name}_mask"]) == (alone["x"], alone["x_mask"])


def test_options_that_name_a_column_always_apply():
    data = {"input_ids": IDS, "bbox": BOXES, "pixel_values": [[[1.0, 2.0, 3.0]], [[4.0]]]}
    limits = {"input_ids": 3, "bbox": 2, "pixel_values": 2}
    batch = pad_batch(data, max_length=limits, truncation=True, pad_value={"pixel_values": -1})
    assert batch["bbox"].shape == (2, 3, 2)
    assert batch["pixel_values"].tolist() == [[[1, 2]], [[4, -1]]]


@pytest.mark.parametrize(
    "name", ["pixel_values", "pixel_values_videos", "pixel_mask", "input_features", "image_sizes"]
)
@pytest.mark.parametrize("text", ["input_ids", "labels"])
def test_no_text_option_touches_features(name, text):
    images = [np.ones((3, 5, 7), np.int64), np.ones((3, 6, 4), np.int64)]
    expected = np.zeros((2, 3, 6, 7))
    expected[0, :, :5, :7] = expected[1, :, :6, :4] = 1
    batch = pad_batch({text: [[3, 4, 5], [6]], name: images}, **TEXT_OPTIONS)
    assert np.array_equal(batch[name], expected)
    assert (f"{name}_mask" in batch) == (name != "pixel_mask")


def test_beside_no_text_the_options_are_meant_for_the_features():
    data = {"input_features": np.ones((2, 3, 10)), "label": [0, 1]}
    assert pad_batch(data, max_length=4, truncation=True)["input_features"].shape == (2, 3, 4)


def test_grids_stay_whole_where_rows_are_joined():
    data = {"input_ids": [[1, 2, 3], [4, 5, 6]], "image_grid_thw": [[1, 2, 2], [1, 4, 4]]}
    assert pad_batch(data, padding_free=True)["image_grid_thw"].tolist() == data["image_grid_thw"]


def test_per_token_scores_lie_under_their_tokens():
    data = {"input_ids": IDS, "scores": SCORES}
    batch = pad_batch(data, roles={"scores": "per_token"}, padding_side="left")
    assert batch["scores"].tolist() == [SCORES[0], [[0, 0], *SCORES[1]]]
    assert batch.keys() == {"input_ids", "attention_mask", "scores"}


def test_per_token_finds_its_ids():
    data = {"a_input_ids": IDS, "input_ids_b": IDS[::-1], "a_w": IDS, "w_b": IDS[::-1]}
    batch = pad_batch(data, roles={"a_w": "per_token", "w_b": "per_token"}, padding_side="left")
    assert torch.equal(batch["a_w"], batch["a_input_ids"])
    assert torch.equal(batch["w_b"], batch["input_ids_b"])
    nested = pad_batch({"ids": IDS, "extra": {"w": IDS}}, roles={"w": "per_token"})
    assert nested["extra"].keys() == {"w"}
    with pytest.raises(DataError, match="no one column holds its ids"):
        pad_batch(data | {"w": IDS}, roles={"w": "per_token"})


def test_per_token_follows_nested_ids():
    data = {"input_ids": [[[1], [2, 3]]], "w": [[[[4, 5]], [[6, 7], [8, 9]]]]}
    batch = pad_batch(data, roles={"w": "per_token"}, padding_side="left")
    assert batch["w"].tolist() == [[[[0, 0], [4, 5]], [[6, 7], [8, 9]]]]


@pytest.mark.parametrize("make", [dict, pa.table])
@pytest.mark.parametrize("cell", [str, lambda day: np.datetime64(day, "D").item()])
@pytest.mark.parametrize(("side", "kept"), [("right", [1, 2]), ("left", [2, 3])])
def test_lists_of_strings_and_times_are_cut(make, cell, side, kept):
    data = make({"input_ids": IDS, "x": [list(map(cell, row)) for row in IDS]})
    options = {"roles": {"x": "per_token"}, "max_length": 2, "truncation": True}
    batch = pad_batch(data, truncation_side=side, **options)
    assert batch["x"] == [list(map(cell, kept)), list(map(cell, IDS[1]))]
    assert list(batch) == ["input_ids", "attention_mask", "x"]


@pytest.mark.parametrize("cells", [[["a"], ["b", "c"]], ["abc", "de"], [[1.0], [1.0, 2.0]]])
def test_per_token_needs_the_lengths_of_the_ids(cells):
    with pytest.raises(DataError, match=r"column 'x', row 0: .*'input_ids'"):
        pad_batch({"input_ids": IDS, "x": cells}, roles={"x": "per_token"})


def test_float_labels_and_frames():
    frames = {"labels": [[[0.5, 1.5], [2.5, 3.5]], [[4.5, 5.5]]]}
    with pytest.raises(DataError, match="""roles={'labels': "labels"} pads them"""):
        pad_batch(frames)
    batch = pad_batch(frames, roles={"labels": "labels"}, pad_to_multiple_of=3)
    ignored = [-100, -100]
    assert lists(batch) == {
        "labels": [[[0.5, 1.5], [2.5, 3.5], ignored], [[4.5, 5.5], ignored, ignored]]
    }
    tags = pad_batch({"input_ids": IDS, "tags": IDS}, roles={"tags": "labels"}, pad_value=1)
    assert (tags["tags"].tolist(), "tags_mask" in tags) == ([[1, 2, 3], [4, 5, -100]], False)


def test_concat_joins_rows():
    patches = [np.arange(24.0).reshape(4, 6), np.arange(12.0).reshape(2, 6)]
    options = {"roles": {"pixel_values": "concat"}, **TEXT_OPTIONS}
    batch = pad_batch({"input_ids": IDS, "pixel_values": patches}, **options)
    assert np.array_equal(batch["pixel_values"], np.concatenate(patches))
    assert "pixel_values_mask" not in batch
    for absent, more in (([], {}), (None, {"nulls": "pad"})):
        batch = pad_batch(
            {"input_ids": IDS, "pixel_values": [absent, patches[1]]}, **options, **more
        )
        assert np.array_equal(batch["pixel_values"], patches[1])
    with pytest.raises(DataError, match="row 1: has length 5 where 6 is needed"):
        pad_batch({"input_ids": IDS, "pixel_values": [patches[0], np.ones((2, 5))]}, **options)


@pytest.mark.parametrize(("role", "shape"), [("concat", (6, 4)), ("features", (2, 3, 4))])
def test_fixed_shape_tensors_keep_their_axes(role, shape):
    values = np.arange(24.0).reshape(2, 3, 4)
    table = pa.table({"x": pa.FixedShapeTensorArray.from_numpy_ndarray(values)})
    assert np.array_equal(pad_batch(table, roles={"x": role})["x"], values.reshape(shape))


def test_a_given_role_decides_the_budget_and_survives_pickling():
    data = Dataset({"grid": [[1] * 50] * 8, "words": [[1, 2]] * 8})
    collator = pickle.loads(pickle.dumps(Collator(roles={"words": "tokens", "grid": "features"})))
    assert [len(batch["words"]) for batch in Loader(data, collator, max_tokens=8)] == [4, 4]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"roles": {"x": "image"}}, ValueError, "must be one of 'tokens'"),
        ({"roles": ["x"]}, TypeError, "roles must be a dict"),
        ({"roles": {"y": "tokens"}}, DataError, "there is no column 'y'"),
        ({"roles": {"n": "features"}}, DataError, "needs lists of numbers"),
        ({"roles": {"x": "features"}, "stack": ["x"]}, ValueError, "both roles and stack"),
        ({"roles": {"x": "concat"}, "pack_rows": True}, DataError, "reorders"),
        ({"float_dtype": "float16"}, ValueError, "float_dtype must be one of"),
        ({"keep_special_tokens": True}, ValueError, "needs a Collator with a tokenizer"),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=message):
        pad_batch({"input_ids": IDS, "x": IDS, "n": [1, 2]}, **options)


@pytest.mark.parametrize(
    ("last_label", "at_separator"), [(6, 102), (2, -100), (-100, -100)], ids=["id", "class", "none"]
)
@pytest.mark.parametrize("strategy", ["best_fit", "concat"])
def test_the_label_of_a_separator(last_label, at_separator, strategy):
    data = Dataset({"input_ids": [[101, 5, 6]], "labels": [[-100, 1, last_label]]})
    packed, expected = data.pack(8, separator=102, strategy=strategy), [1, last_label, at_separator]
    assert packed[0]["labels"][1:] == pad_batch(packed)["labels"][0, 1:].tolist() == expected


def test_unsigned_labels_widen_to_be_ignored():
    labels = pa.array([[0, 1]], pa.list_(pa.uint8()))
    packed = Dataset({"input_ids": [[5, 6]], "labels": labels}).pack(4, separator=9)
    assert packed[0]["labels"] == [0, 1, -100]


@pytest.mark.parametrize("options", [{"padding_free": True}, {"pack_rows": True}, {}])
def test_a_mask_that_numbers_documents_is_refused(options):
    data = Dataset({"input_ids": [[1, 2, 3, 4, 5]], "attention_mask": [[1, 1, 1, 2, 2]]})
    with pytest.raises(DataError, match=r"'attention_mask', row 0: .*seq_lengths"):
        pad_batch(data if options else data.pack(8), **options)


def test_fixed_shape_tensors_have_their_axes_in_every_role():
    values = np.arange(36.0).reshape(3, 3, 4)
    tensors = pa.FixedShapeTensorArray.from_numpy_ndarray(values)[1:]
    cut = {"max_length": 2, "truncation": True}

    def collated(name, **options):
        return pad_batch(pa.table({"input_ids": [IDS[0]] * 2, name: tensors}), **options)[name]

    assert np.array_equal(collated("bbox", **cut), values[1:, :2])
    for role in ("per_token", "labels"):
        assert np.array_equal(collated("x", roles={"x": role}, **cut), values[1:, :2])
    with pytest.raises(DataError, match="'x' has no known role"):
        collated("x", **cut)


@pytest.mark.parametrize("names", [("input_ids_a", "labels_a"), ("a_input_ids", "a_labels")])
def test_an_objective_takes_the_labels_of_its_ids(names):
    labels = [[-100, -100, 3], [-100, 5]]
    batch = pad_batch(dict(zip(names, (IDS, labels), strict=True)), objective="causal")
    assert batch["labels"].tolist() == [[-100, -100, 3], [-100, 5, -100]]


def test_a_suffixed_mask_may_not_number_documents_either():
    with pytest.raises(DataError, match="seq_lengths"):
        pad_batch({"input_ids_a": [[1, 2]], "attention_mask_a": [[1, 2]]}, padding_free=True)


def test_integer_features_beside_labels_still_have_a_budget():
    data = Dataset({"pixel_values": np.ones((6, 2, 3), int), "labels": [[4]] * 6})
    assert [len(batch["labels"]) for batch in Loader(data, max_tokens=18)] == [3, 3]
