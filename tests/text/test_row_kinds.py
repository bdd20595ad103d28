"""Pairs, completions, lists and truncation, and the columns around them."""

import datasets
import pyarrow as pa
import pytest
from text_support import load, own_ids, random_texts, shared, tokenize

import padwise
from padwise import DataError, Dataset

FIRST, SECOND = random_texts(0, 300), random_texts(1, 300)


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("max_length", [None, 4, 9, 16])
@pytest.mark.parametrize("special", [True, False])
def test_texts_and_pairs(tokenizer, side, max_length, special, monkeypatch):
    monkeypatch.setattr(tokenizer, "truncation_side", side)
    options = {"max_length": max_length, "add_special_tokens": special}
    stock = {**options, "truncation": max_length is not None}
    assert tokenize(tokenizer, FIRST, **options) == {
        "input_ids": own_ids(tokenizer, FIRST, **stock)
    }
    expected = tokenizer(FIRST, SECOND, return_attention_mask=False, **stock)
    assert tokenize(tokenizer, {"text": FIRST, "b": SECOND}, pair="b", **options) == dict(expected)


def test_what_an_earlier_call_left_in_the_tokenizer_plays_no_part():
    bert = load("bert-uncased")
    expected = own_ids(bert, FIRST)
    bert(["a"], truncation=True, padding="max_length", max_length=5)
    left = bert.backend_tokenizer.to_str()
    assert tokenize(bert, FIRST) == {"input_ids": expected}
    assert bert.backend_tokenizer.to_str() == left


@pytest.mark.parametrize("name", ["gpt2", "smollm2", "byte-fallback"])
@pytest.mark.parametrize("max_length", [None, 12])
def test_completions_are_those_of_trl(name, max_length, tmp_path):
    trl = pytest.importorskip("trl")
    import transformers

    tokenizer = load(name)
    rows = {
        "prompt": ["The sky is", "The sky is ", "unbeliev", "Done?", "a", *FIRST[:60]],
        "completion": [" blue.", "blue.", "able", "Yes" + tokenizer.eos_token, "", *SECOND[:60]],
    }
    config = transformers.GPT2Config(n_embd=2, n_layer=1, n_head=1, vocab_size=len(tokenizer))
    trainer = trl.SFTTrainer(
        transformers.GPT2LMHeadModel(config),
        trl.SFTConfig(tmp_path, max_length=None, use_cpu=True, bf16=False, report_to=[]),
        train_dataset=datasets.Dataset.from_dict(rows),
        processing_class=tokenizer,
    )
    prepared = trainer.train_dataset
    masks = [[int(label != -100) for label in row] for row in prepared["labels"]]
    got = tokenize(tokenizer, rows, column="prompt", completion="completion", max_length=max_length)
    assert got == {
        "input_ids": [row[:max_length] for row in prepared["input_ids"]],
        "completion_mask": [row[:max_length] for row in masks],
    }


def test_one_text_and_three_more_a_row(bert):
    others = [FIRST[at : at + 3] for at in range(0, 15, 3)]
    data = Dataset({"query": SECOND[:5], "passages": others})
    data = data.tokenize(bert, "query", progress=False)
    data = data.tokenize(bert, "passages", prefix="passage_", max_length=8, progress=False)
    batch = padwise.pad_batch(data, pad_value=0)
    assert batch["input_ids"].tolist() == own_ids(bert, SECOND[:5], padding=True)
    flat = own_ids(bert, FIRST[:15], padding=True, truncation=True, max_length=8)
    assert batch["passage_input_ids"].shape == (5, 3, 8)
    assert batch["passage_input_ids"].flatten(0, 1).tolist() == flat


def test_a_text_is_paired_with_each_of_a_list(bert):
    got = tokenize(bert, {"text": ["q", "r", "s"], "b": [["x", "y z"], [], ["w"]]}, pair="b")
    first, second, third = bert(["q", "q", "s"], ["x", "y z", "w"])["input_ids"]
    assert got["input_ids"] == [[first, second], [], [third]]


@pytest.mark.parametrize(
    "type", [pa.large_string(), pa.string_view(), pa.dictionary(pa.int32(), pa.string())]
)
def test_each_layout_of_text(gpt2, type):
    chunks = [pa.array(FIRST[:100], type)[7:], pa.array([], type), pa.array(FIRST[100:], type)]
    assert tokenize(gpt2, pa.table({"text": pa.chunked_array(chunks)})) == tokenize(gpt2, FIRST[7:])


def test_other_columns_stay_with_their_rows(gpt2):
    data = Dataset({"id": range(300), "Text": FIRST, "note": SECOND})
    for view in (data, data.shuffle(0), data.select([5, 5, 2]), data.select([])):
        ids = view.tokenize(gpt2, progress=False)
        assert ids.column_names == ["id", "input_ids", "note"]
        assert list(ids) == [
            {"id": row["id"], "input_ids": own_ids(gpt2, [row["Text"]])[0], "note": row["note"]}
            for row in view
        ]
    assert list(tokenize(gpt2, FIRST, keep_text=True, prefix="a_")) == ["text", "a_input_ids"]


def test_a_progress_bar(gpt2, capsys):
    Dataset({"text": FIRST}).tokenize(gpt2)
    assert "Tokenizing: 100%" in capsys.readouterr().err


NOT_UTF8 = pa.array([b"a", b"b", b"\xff"]).view(pa.string())


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ({"text": ["a", None]}, {}, "column 'text', row 1: the text is null"),
        ({"text": [None, None]}, {}, "row 0: the text is null"),
        ({"text": [["a", "b"], ["c", None]]}, {}, "row 1: the text is null"),
        ({"text": ["a"] * 3, "b": ["a", "b", None]}, {"pair": "b"}, "column 'b', row 2"),
        ({"text": [["a"], ["a"]], "b": [["a"], []]}, {"pair": "b"}, "row 1: its list is not as"),
        ({"text": NOT_UTF8}, {}, "row 2.*UTF"),
        ({"body": ["a"]}, {}, "no column 'text'; the columns are: 'body'"),
        ({"text": [1]}, {}, "holds int64, not text"),
        ({"text": [[{"role": "user"}]]}, {}, "tokenize_chat"),
        ({"text": ["a"], "input_ids": [[1]]}, {}, "'input_ids' already.*prefix"),
    ],
)
def test_bad_data(bert, columns, options, message):
    with pytest.raises(DataError, match=message):
        tokenize(bert, pa.table(columns), **options)


def test_a_null_is_named_by_its_file_and_row(gpt2, tmp_path):
    path = tmp_path / "a.jsonl"
    path.write_text('{"text": "some words"}\n' * 100_000 + '{"text": null}\n')
    with pytest.raises(DataError, match="row 100000 of .*a.jsonl"):
        Dataset(path).shuffle(0).tokenize(gpt2, progress=False)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"pair": "b", "completion": "b"}, ValueError, "either"),
        ({"completion": "b"}, ValueError, "eos_token"),
        ({"max_length": 1}, ValueError, "2 special tokens"),
        ({"num_threads": 0}, ValueError, "num_threads"),
        ({"column": ["text"]}, TypeError, "column must be"),
        ({"cache_dir": "s3://bucket"}, ValueError, "local folder"),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        tokenize(shared("bert-cased"), {"text": ["a"], "b": ["b"]}, **options)


def test_a_name_is_no_tokenizer():
    with pytest.raises(TypeError, match="from_pretrained"):
        tokenize("gpt2", ["a"])
