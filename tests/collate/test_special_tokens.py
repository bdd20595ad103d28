"""`keep_special_tokens`, against the tokenizers' own truncation."""

import copy

import pytest
from transformers import AutoTokenizer

from padwise import Collator
from reference import lists

pytestmark = pytest.mark.filterwarnings("error")

TEXTS = ["a b c d e f g h i", "a", "a b c", "a b c d [MASK]"]
KEEP = {"max_length": 5, "truncation": True, "keep_special_tokens": True}


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize(
    "name", ["google-bert/bert-base-uncased", "google-t5/t5-small", "openai-community/gpt2"]
)
def test_the_batch_is_the_tokenizers_own(name, side):
    tokenizer = AutoTokenizer.from_pretrained(name)
    tokenizer.truncation_side, tokenizer.pad_token = (
        side,
        tokenizer.pad_token or tokenizer.eos_token,
    )
    extra = {"return_special_tokens_mask": True, "return_offsets_mapping": True}
    expected = tokenizer(TEXTS, max_length=5, truncation=True, padding=True, **extra)
    expected["offset_mapping"] = [list(map(list, row)) for row in expected["offset_mapping"]]
    assert lists(Collator(tokenizer, **KEEP)(dict(tokenizer(TEXTS, **extra)))) == dict(expected)


def test_by_default_the_end_is_lost(bert):
    batch = Collator(bert, max_length=5, truncation=True)(dict(bert(["a b c d"])))
    assert bert.decode(batch["input_ids"][0]) == "[CLS] a b c d"


def test_rows_that_are_padded_already_or_have_no_special_tokens(bert):
    collator = Collator(copy.deepcopy(bert), **KEEP)
    expected = bert(TEXTS, max_length=5, truncation=True, padding=True)
    assert lists(collator(dict(bert(TEXTS, padding="max_length", max_length=20)))) == dict(expected)
    bare = bert(TEXTS[:1], add_special_tokens=False)["input_ids"]
    assert collator({"input_ids": bare})["input_ids"].tolist() == [bare[0][:5]]


def test_what_goes_with_the_tokens_is_cut_with_them(bert):
    ids, counted = [101, 1, 2, 3, 4, 5, 102], list(range(7))
    data = {"input_ids": ids, "labels": counted, "loss_mask": counted, "position_ids": counted}
    data |= {"word_ids": [None, 0, 1, 2, 3, 4, None], "words": list("abcdefg")}
    batch = lists(Collator(bert, roles={"words": "per_token"}, **KEEP)([data]))
    assert batch["labels"] == batch["loss_mask"] == [[0, 1, 2, 3, 6]]
    assert (batch["word_ids"], batch["words"]) == ([[-1, 0, 1, 2, -1]], [list("abcdg")])
    assert batch["position_ids"] == [[0, 1, 2, 3, 4]]


def test_labels_of_their_own_length_keep_their_own_end(bert):
    data = {"input_ids": [[101, 1, 102]], "labels": [[101, 1, 2, 3, 4, 5, 102]]}
    assert Collator(bert, **KEEP)(data)["labels"].tolist() == [[101, 1, 2, 3, 102]]


@pytest.mark.parametrize("layout", ["padding_free", "pack_rows"])
def test_a_cut_row_stays_one_document(bert, layout):
    batch = Collator(bert, **KEEP, **{layout: True})({"input_ids": [[101, 1, 2, 3, 4, 5, 102]] * 2})
    assert batch["input_ids"].flatten().tolist() == [101, 1, 2, 3, 102] * 2
    assert batch["cu_seq_lens_q"].tolist() == [0, 5, 10]


def test_labels_that_are_padded_already(bert):
    data = {"input_ids": [[101, 102]], "labels": [[101, 1, 2, 3, 4, 5, 102, -100, -100]]}
    assert Collator(bert, **KEEP)(data)["labels"].tolist() == [[101, 1, 2, 3, 102]]


def test_a_pack_gains_no_document(bert):
    data = {"input_ids": [[101, 1, 2, 3, 102, 101, 102]], "seq_lengths": [[5, 2]]}
    assert Collator(bert, **KEEP)(data)["cu_seq_lens_q"].tolist() == [0, 5]
