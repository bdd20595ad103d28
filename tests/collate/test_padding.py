"""What each column becomes, and what each option does."""

import pickle
import subprocess
import sys
import warnings
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pytest
import torch

from padwise import Batch, Collator, DataError, MaskedLM, pad_batch
from reference import lists

IDS = {"input_ids": [[1, 2], [3]]}
PAIRS = pa.array([[[1, 1], [1, 1]], [[1, 1]]], pa.list_(pa.list_(pa.int8(), 2)))


def padded(columns, **options):
    return lists(pad_batch(pa.table(columns), **options))


def tokenizer(**attributes):
    return SimpleNamespace(**{"pad_token_id": 50256, "model_max_length": int(1e30), **attributes})


def test_a_bare_list_array_is_input_ids():
    batch = pad_batch(pa.array([[1, 2], [3]]))
    assert isinstance(batch, Batch)
    assert lists(batch) == {"input_ids": [[1, 2], [3, 0]], "attention_mask": [[1, 1], [1, 0]]}
    assert all(tensor.dtype == torch.int64 for tensor in batch.values())


def test_real_tokens_that_equal_the_pad_id_stay_targets():
    batch = padded({"input_ids": [[5, 2], [6, 7, 2]]}, pad_value=2, objective="causal")
    assert batch["labels"] == [[5, 2, -100], [6, 7, 2]]
    assert batch["attention_mask"] == [[1, 1, 0], [1, 1, 1]]


def test_labels_and_float_lists():
    rows = [[4, 5], [6]]
    batch = pad_batch(pa.table({"input_ids": rows, "labels": rows, "weight": [[0.5, 1], [2.0]]}))
    assert batch["labels"].tolist() == [[4, 5], [6, -100]]
    assert batch["weight"].tolist() == [[0.5, 1.0], [2.0, 0.0]]
    assert batch["weight"].dtype == torch.float32
    assert batch.keys() == {"input_ids", "attention_mask", "labels", "weight", "weight_mask"}


def test_labels_have_their_own_width():
    table = pa.table({"input_ids": [[1] * 2, [1] * 3], "labels": [[1], [1] * 5]})
    batch = pad_batch(table, pad_to_multiple_of=4)
    assert batch["input_ids"].shape == batch["attention_mask"].shape == (2, 4)
    assert batch["labels"].shape == (2, 8)
    with pytest.raises(DataError, match="'labels', row 0: its length differs"):
        pad_batch(table, objective="causal")


def test_a_stored_mask_is_kept():
    columns = {"input_ids": [[7, 8, 0], [9]], "attention_mask": [[1, 1, 0], [1]]}
    batch = padded(columns, objective="causal")
    assert batch["attention_mask"] == [[1, 1, 0], [1, 0, 0]]
    assert batch["labels"] == [[7, 8, -100], [9, -100, -100]]


def test_left_padding_with_positions_and_labels():
    options = {"padding_side": "left", "return_position_ids": True, "objective": "causal"}
    batch = padded({"input_ids": [[5, 6, 7], [8, 9]]}, **options)
    assert batch["input_ids"][1] == [0, 8, 9]
    assert batch["position_ids"][1] == [0, 0, 1]
    assert batch["labels"] == [[5, 6, 7], [-100, -100, 9]]


@pytest.mark.parametrize(
    ("targets", "objective"),
    [
        ({"labels": [[-100, -100, -100, 4]]}, None),
        ({"labels": [[-100, -100, -100, 4]]}, "causal"),
        ({"completion_mask": [[0, 0, 0, 1]]}, "causal"),
    ],
)
def test_truncating_every_target_warns(targets, objective):
    columns = {"input_ids": [[1, 2, 3, 4]], **targets}
    options = {"max_length": 3, "truncation": True, "objective": objective}
    with pytest.warns(UserWarning, match="no target"):
        padded(columns, **options)
    with warnings.catch_warnings(action="error"):
        assert padded(columns, truncation_side="left", **options)["labels"] == [[-100, -100, 4]]


def test_scalars_and_strings():
    columns = IDS | {"label": [1, 0], "name": ["a", "b"], "score": [0.5, 1], "ok": [True, False]}
    batch = pad_batch(pa.table(columns), [1, 0])
    assert batch["labels"].tolist() == [0, 1]
    assert batch["name"] == ["b", "a"]
    assert (batch["score"].dtype, batch["ok"].dtype) == (torch.float32, torch.bool)
    assert "label" not in batch


def test_label_is_not_renamed_over_labels():
    batch = padded(IDS | {"label": [1, 0], "labels": [[5], [6]]})
    assert (batch["label"], batch["labels"]) == ([1, 0], [[5], [6]])
    assert padded(IDS | {"label_ids": [[5, 6], [7]]})["labels"] == [[5, 6], [7, -100]]


def test_only_token_columns_get_the_pad_id():
    rows = [[1, 1], [1]]
    names = ["input_ids", "loss_mask", "special_tokens_mask", "x_token_type_ids", "ner_labels", "x"]
    batch = Collator(tokenizer(), roles={"x": "tokens"})(pa.table(dict.fromkeys(names, rows)))
    assert {name: tensor[1, 1].item() for name, tensor in batch.items()} == {
        "input_ids": 50256,
        "attention_mask": 0,
        "special_tokens_mask": 1,
        "loss_mask": 0,
        "x_token_type_ids": 0,
        "ner_labels": -100,
        "x": 50256,
        "x_mask": 0,
    }


def test_companions_follow_the_ids_with_their_prefix():
    columns = {"q_input_ids": [[1, 2, 3]], "q_token_type_ids": [[0, 0, 1]], "d_input_ids": [[4, 5]]}
    assert padded(columns, max_length={"q_input_ids": 2}, truncation=True) == {
        "q_input_ids": [[1, 2]],
        "q_attention_mask": [[1, 1]],
        "q_token_type_ids": [[0, 0]],
        "d_input_ids": [[4, 5]],
        "d_attention_mask": [[1, 1]],
    }


def test_nested_lists():
    assert padded({"x": [[[1], [2, 3]], [[4]]]}) == {
        "x": [[[1, 0], [2, 3]], [[4, 0], [0, 0]]],
        "x_mask": [[[1, 0], [1, 1]], [[1, 0], [0, 0]]],
    }


def test_a_fixed_outer_level_and_its_companion():
    choices = pa.array([[[1], [2, 3]]], pa.list_(pa.list_(pa.int32()), 2))
    batch = padded({"input_ids": choices, "token_type_ids": [[[1], [0, 1]]]}, padding_side="left")
    assert batch["input_ids"] == [[[0, 1], [2, 3]]]
    assert batch["token_type_ids"] == [[[0, 1], [0, 1]]]


def test_feature_axes():
    frames = pa.array([[[1, 2], [3, 4], None], [[5, None]]], pa.list_(pa.list_(pa.float64(), 2)))
    batch = padded({"frames": frames}, nulls="pad", max_length=2, truncation=True)
    assert batch["frames"] == [[[1, 2], [3, 4]], [[5, 0], [0, 0]]]
    assert batch["frames_mask"] == [[1, 1], [0, 0]]
    offsets = {"offset_mapping": [[[0, 2], [3, 5]], [[0, 1]]]}
    batch = padded(IDS | offsets, padding_side="left", pad_to_multiple_of=3)
    assert batch["offset_mapping"] == [[[0, 0], [0, 2], [3, 5]], [[0, 0], [0, 0], [0, 1]]]


def test_a_stored_mask_with_a_feature_axis():
    type = pa.list_(pa.list_(pa.int32(), 2))
    columns = {
        "input_ids": [[[1, 2], [3, 0]], [None]],
        "attention_mask": [[[1, 1], [1, 0]], [[1, 1]]],
    }
    columns = {name: pa.array(rows, type) for name, rows in columns.items()}
    assert padded(columns, nulls="pad")["attention_mask"] == [[[1, 1], [1, 0]], [[0, 0], [0, 0]]]


def test_a_null_bool_label_is_no_class():
    assert padded(IDS | {"label": [False, None]}, nulls="pad")["labels"] == [0, -100]


def test_ids_under_another_name_keep_their_stored_mask():
    batch = padded({"ids": [[1, 2]], "attention_mask": [[1, 0]]}, objective="causal")
    assert batch == {"ids": [[1, 2]], "attention_mask": [[1, 0]], "labels": [[1, -100]]}


def test_stacked_columns():
    embedding = pa.array([[1, 2], [3, 4]], pa.list_(pa.int8(), 2))
    images = pa.FixedShapeTensorArray.from_numpy_ndarray(np.arange(12.0).reshape(2, 2, 3))
    columns = {"labels": [[0.5], [1.0]], "embedding": embedding, "box": [[1], [2]], "image": images}
    batch = padded(IDS | columns, stack=["box"], pad_to_multiple_of=4)
    assert batch.keys() == {"input_ids", "attention_mask", *columns}
    assert [batch["labels"], batch["box"]] == [[[0.5], [1.0]], [[1], [2]]]
    assert batch["embedding"] == [[1, 2], [3, 4]]
    assert batch["image"] == np.arange(12.0).reshape(2, 2, 3).tolist()


def test_structs_follow_the_same_rules():
    pairs = [{"input_ids": [1], "label": 1, "tag": "a"}, None, {"input_ids": [2, 3], "label": 0}]
    batch = padded({"pair": pairs}, nulls="pad", pad_value={"pair.input_ids": 9})
    assert batch == {
        "pair": {
            "input_ids": [[1, 9], [9, 9], [2, 3]],
            "attention_mask": [[1, 0], [0, 0], [1, 1]],
            "labels": [1, -100, 0],
            "tag": ["a", None, None],
        }
    }


def test_whole_floats_are_ids():
    batch = pad_batch(pa.table({"input_ids": [[1.0, 2.0]]}), objective="causal")
    assert batch["input_ids"].dtype == batch["labels"].dtype == torch.int64


def test_mask_names():
    columns = IDS | {"x": [[1], [2]], "labels": [[1], []]}
    batch = padded(columns, mask_names={"input_ids": "m", "x": None, "labels": "decoder_mask"})
    assert batch.keys() == {"input_ids", "m", "x", "labels", "decoder_mask"}
    assert batch["decoder_mask"] == [[1], [0]]
    stored = padded(IDS | {"attention_mask": [[1, 0], [1]]}, mask_names={"input_ids": "m"})
    assert stored == {"input_ids": [[1, 2], [3, 0]], "m": [[1, 0], [1, 0]]}


def test_the_tokenizer_supplies_defaults():
    left = tokenizer(padding_side="left", truncation_side="left", model_max_length=2)
    collator = pickle.loads(pickle.dumps(Collator(left, truncation=True)))
    assert collator.tokenizer == left
    assert collator(pa.array([[1, 2, 3], [4]]))["input_ids"].tolist() == [[2, 3], [50256, 4]]
    assert Collator(left, pad_value=0, padding_side="right")(IDS)["input_ids"][1].tolist() == [3, 0]
    partial = Collator(left, truncation=True, max_length={"labels": 1})
    batch = lists(partial({"input_ids": [[1, 2, 3]], "labels": [[4, 5]]}))
    assert (batch["input_ids"], batch["labels"]) == ([[2, 3]], [[5]])
    no_pad = tokenizer(pad_token_id=None, eos_token_id=7)
    assert Collator(no_pad)(IDS)["input_ids"][1].tolist() == [3, 7]


def test_padding_free():
    batch = pad_batch(pa.array([[1, 2, 3], [4, 5]]), padding_free=True, objective="causal")
    assert batch["position_ids"].tolist() == [[0, 1, 2, 0, 1]]
    assert batch["labels"].tolist() == [[-100, 2, 3, -100, 5]]
    assert batch["cu_seq_lens_q"].tolist() == [0, 3, 5]
    assert batch["cu_seq_lens_q"].dtype == batch["seq_idx"].dtype == torch.int32
    assert (type(batch["max_length_q"]), batch["max_length_q"]) == (int, 3)
    assert batch["use_cache"] is False


def test_pack_rows():
    rows = {"input_ids": [[1], [2, 3, 4, 5, 6], [], [7, 8]], "text": [*"abcd"]}
    batch = padded(rows, pack_rows=True, objective="causal", truncation=True, max_length=4)
    assert sorted(zip(batch["input_ids"], batch["position_ids"], batch["labels"], strict=True)) == [
        ([2, 3, 4, 5], [0, 1, 2, 3], [-100, 3, 4, 5]),
        ([7, 8, 1, 0], [0, 1, 0, 0], [-100, 8, -100, -100]),
    ]
    assert batch["text"] == rows["text"]
    assert "attention_mask" not in batch


def test_pack_rows_counts_the_packed_size_against_max_bytes():
    rows = {"input_ids": [[1] * 100, *[[2]] * 100]}
    assert pad_batch(rows, pack_rows=True, max_bytes=10_000)["input_ids"].shape == (2, 100)
    with pytest.raises(DataError, match="max_bytes"):
        pad_batch(rows, pack_rows=True, max_bytes=150)


def test_padding_is_a_last_document():
    pack = {"input_ids": [[1, 2, 3]], "seq_lengths": [[2, 1]]}
    batch = padded(pack, padding="max_length", max_length=6)
    assert batch["position_ids"] == [[0, 1, 0, 0, 1, 2]]
    assert batch["cu_seq_lens_k"] == [0, 2, 3, 6]
    bare = padded(pack, return_flash_attn_kwargs=False, return_seq_idx=False)
    assert bare.keys() == {"input_ids", "position_ids", "use_cache"}


def test_an_empty_batch_has_no_rows():
    assert pad_batch(pa.table(IDS), [])["input_ids"].shape == (0, 0)
    assert pad_batch([]) == {}


def test_outputs_are_separate_writable_memory():
    table = pa.table({"input_ids": pa.array([[1, 2], [3, 4]], pa.list_(pa.int64()))})
    first = pad_batch(table, objective="causal")
    row = first["input_ids"][1]
    first["labels"].fill_(-1)
    del first
    for _ in range(200):
        for tensor in pad_batch(table).values():
            assert tensor.is_contiguous()
            tensor.fill_(-2)
    assert row.tolist() == [3, 4]
    assert table["input_ids"].to_pylist() == [[1, 2], [3, 4]]


def test_batches_move_to_a_device():
    batch = pad_batch(pa.table({"pair": [{"x": [1]}], "name": ["a"]})).to("meta", non_blocking=True)
    assert isinstance(batch, Batch)
    assert (batch["pair"]["x"].device.type, batch["name"]) == ("meta", ["a"])


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ({"input_ids": [[1], None, []]}, {}, "'input_ids', row 1: .*nulls=\"pad\""),
        ({"x": [[1], [2], [None]]}, {}, "'x', row 2: .*null"),
        (IDS | {"label": [1, None]}, {}, "'label', row 1: .*null"),
        (IDS, {"max_length": 1}, "'input_ids', row 0: .*truncation=True"),
        (IDS, {"columns": ["ids"]}, "no column 'ids'; the columns are: 'input_ids'"),
        (IDS, {"pad_value": {"inputs": 1}}, "no column 'inputs'"),
        (IDS, {"max_bytes": 63}, "max_bytes=63"),
        (IDS, {"pad_to_multiple_of": 2**62}, "max_bytes"),
        (IDS, {"padding": "max_length", "max_length": 2**63 - 1}, "max_bytes"),
        (IDS | {"attention_mask": [[1, 1], [1, 1]]}, {}, "'attention_mask', row 1: .*'input_ids'"),
        (IDS | {"attention_mask": [[1, 2], [1]]}, {"mask_dtype": "bool"}, "row 0: .*2 .*bool"),
        (IDS | {"labels": [[0.5], [1.0, 2.0]]}, {}, "'labels', row 1: .*equally long"),
        (IDS | {"x": [[[1]], [[2], [3]]]}, {"stack": "x"}, "'x', row 1: .*equally long"),
        (IDS | {"offset_mapping": [[[0, 1], [2]], [[0, 1]]]}, {}, "'offset_mapping', row 0"),
        (IDS | {"x": [[1], [2]], "x_mask": [[1], [1]]}, {}, "'x_mask'; mask_names="),
        (IDS | {"name": ["a", "b"]}, {"mask_names": {"input_ids": "name"}}, "named 'name'"),
        (IDS | {"label": [0, 1]}, {"objective": "causal"}, "'label' is no list"),
        (IDS | {"x": [[1], [2]]}, {"padding_free": True}, "'x', row 0: its length differs"),
        (IDS | {"x": [[1], [2]]}, {"pack_rows": True}, "'x', row 0: its length differs"),
        (IDS | {"label": [0, 1]}, {"pack_rows": True}, "'label' has values for whole rows"),
        (IDS | {"x": [[1], [2]]}, {"pack_rows": True, "stack": "x"}, "'x' has values for whole"),
        (IDS | {"x": [[[1]], [[2]]]}, {"pack_rows": True}, "'x' has values for whole rows"),
        (IDS | {"s": [{"w": 0.5}, {"w": 1.0}]}, {"pack_rows": True}, "'s.w' has values for whole"),
        (IDS | {"attention_mask": [[1, 0], [1]]}, {"pack_rows": True}, "row 0: holds padding"),
        (IDS | {"seq_lengths": [[2], [2]]}, {}, "'seq_lengths', row 1: .*add up"),
        (IDS | {"seq_lengths": [[3, -1], [1]]}, {}, "'seq_lengths', row 0"),
        (IDS | {"seq_lengths": [2, 1]}, {}, "must list the lengths"),
        (IDS | {"attention_mask": [[1, 0], [1]]}, {"padding_free": True}, "row 0: holds padding"),
        (IDS | {"position_ids": [[0, 0], [0]], "seq_lengths": [[2], [1]]}, {}, "positions restart"),
        (IDS | {"position_ids": [[3, 2], [0]]}, {}, "row 0: positions repeat or fall back"),
        (IDS | {"labels": PAIRS}, {"objective": "causal"}, "'labels' must hold one number"),
        (IDS | {"attention_mask": PAIRS}, {"return_position_ids": True}, "must hold one number"),
        (
            {"input_ids": [[1]], "completion_mask": [[0]]},
            {"objective": "causal", "stack": ["completion_mask"]},
            "cannot be stacked",
        ),
        ({"input_ids": [[1.0], [1.5]]}, {}, "row 1: the value 1.5 does not fit int64"),
        ({"input_ids": [[float("nan")]]}, {}, "NaN does not fit"),
        ({"x": [[1e300]]}, {}, "does not fit float32"),
        ({"input_ids": ["[1, 2]"]}, {}, "stored as strings"),
        (IDS | {"labels": ["[1, 2]", "[3]"]}, {}, "stored as strings"),
        ({"input_ids": [1, 2]}, {}, "not lists of numbers"),
        ({"text": ["a"], "label": [1]}, {}, "'text' holds text.*tokenize"),
        ({"a_input_ids": [[1]], "b_input_ids": [[1]]}, {"objective": "causal"}, "one column"),
        ({"x": [[[[[[[[[[1]]]]]]]]]]}, {}, "more than 8 deep"),
    ],
)
def test_bad_data_is_named(columns, options, message):
    with pytest.raises(DataError, match=message):
        pad_batch(pa.table(columns), **options)


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"paddding": True}, TypeError),
        ({"padding": False}, ValueError),
        ({"padding": "max_length"}, ValueError),
        ({"padding": "max_length", "max_length": 4, "padding_free": True}, ValueError),
        ({"pack_rows": True, "padding_free": True}, ValueError),
        ({"truncation": True}, ValueError),
        ({"truncation": True, "tokenizer": tokenizer()}, ValueError),
        ({"tokenizer": tokenizer(pad_token_id=None)}, ValueError),
        ({"tokenizer": "gpt2"}, TypeError),
        ({"max_length": 0}, ValueError),
        ({"max_length": {"x": 1.5}}, TypeError),
        ({"pad_to_multiple_of": 0}, ValueError),
        ({"pad_value": 0.5}, TypeError),
        ({"pad_value": 2**31, "dtype": "int32"}, ValueError),
        ({"padding_side": "top"}, ValueError),
        ({"dtype": "bool"}, ValueError),
        ({"mask_names": ["m"]}, TypeError),
        ({"nulls": "skip"}, ValueError),
        ({"objective": "mlm"}, ValueError),
        ({"objective": MaskedLM()}, ValueError),
        ({"return_tensors": "tf"}, ValueError),
    ],
)
def test_bad_options_fail_at_construction(options, error):
    with pytest.raises(error):
        Collator(**options)


@pytest.mark.parametrize(
    ("indices", "error"),
    [
        ([2], IndexError),
        ([-3], IndexError),
        ([2**70], IndexError),
        ([0.0], TypeError),
        ([True], TypeError),
        (np.array([True, False]), TypeError),
        (torch.tensor([True, False]), TypeError),
    ],
)
def test_bad_indices(indices, error):
    with pytest.raises(error):
        pad_batch(pa.table(IDS), indices)


@pytest.mark.parametrize(
    "indices",
    [[-1, 0], range(1, -1, -1), np.arange(2)[::-1], np.uint8([1, 0]), torch.tensor([1, 0])],
)
def test_indices_of_any_kind(indices):
    assert pad_batch(pa.table(IDS), indices)["input_ids"].tolist() == [[3, 0], [1, 2]]


def test_numpy_batches_need_no_heavy_import():
    script = (
        "import sys, padwise; padwise.pad_batch({'x': [[1]]}, return_tensors='np');"
        "assert not {'torch', 'datasets', 'transformers'} & sys.modules.keys()"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
