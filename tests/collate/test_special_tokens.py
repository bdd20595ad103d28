"""`keep_special_tokens`, against the tokenizers' own truncation."""

import copy
import itertools

import pytest
from transformers import AutoTokenizer

from padwise import Collator, DataError
from reference import lists

pytestmark = pytest.mark.filterwarnings("error")

TEXTS = ["a b c d e f g h i", "a", "a b c", "a b c d [MASK]"]
KEEP = {"max_length": 5, "truncation": True, "keep_special_tokens": True}


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize(
    "name", ["google-bert/bert-base-uncased", "google-t5/t5-small", "openai-community/gpt2"]
)
@pytest.mark.slow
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


def test_the_end_is_kept_unless_that_is_turned_off(bert):
    def cut(**options):
        batch = Collator(bert, max_length=5, truncation=True, **options)(dict(bert(["a b c d"])))
        return bert.decode(batch["input_ids"][0])

    assert cut() == "[CLS] a b c [SEP]"
    assert cut(keep_special_tokens=False) == "[CLS] a b c d"


@pytest.mark.parametrize(("padded", "cut"), [("left", "right"), ("right", "left")])
def test_stored_padding_is_not_kept_in_place_of_tokens(bert, padded, cut):
    rows = dict(bert(["a b"], padding="max_length", max_length=8, padding_side=padded))
    with pytest.raises(DataError, match="truncation_side"):
        Collator(bert, max_length=5, truncation=True, truncation_side=cut)(rows)
    batch = Collator(bert, max_length=5, truncation=True, truncation_side=padded)(rows)
    assert batch["attention_mask"].sum() == 4


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("name", ["google-bert/bert-base-uncased", "FacebookAI/roberta-base"])
@pytest.mark.parametrize("padding", [False, "max_length"])
@pytest.mark.slow
def test_a_pair_is_cut_as_the_tokenizer_would_cut_it_or_refused(name, side, padding):
    tokenizer = AutoTokenizer.from_pretrained(name, truncation_side=side, padding_side=side)
    collator, refused = Collator(tokenizer, max_length=12, truncation=True), set()
    for lengths in itertools.product(range(1, 13), repeat=2):
        first, second = (" ".join("abcdefghijkl"[:length]) for length in lengths)
        row = tokenizer(first, second, padding=padding, max_length=30 if padding else None)
        try:
            batch = collator([row])
        except DataError as error:
            assert "pair of texts" in str(error)  # noqa: PT017
            refused.add(lengths)
        else:
            expected = tokenizer(first, second, max_length=12, truncation=True, padding=padding)
            assert lists(batch) == {key: [value] for key, value in expected.items()}, lengths
    assert ((12, 2) if side == "right" else (2, 12)) in refused
    assert ((2, 12) if side == "right" else (12, 2)) not in refused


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


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.slow
def test_a_pair_without_an_opening_token_is_cut_as_its_tokenizer_does_or_refused(side):
    t5 = AutoTokenizer.from_pretrained("google-t5/t5-small", truncation_side=side)
    outcomes = set()
    for first, second in itertools.product(range(1, 8), repeat=2):
        pair = " ".join(["one"] * first), " ".join(["two"] * second)
        expected = t5(*pair, truncation=True, max_length=8)["input_ids"]
        try:
            batch = Collator(t5, truncation=True, max_length=8)([t5(*pair)])
        except DataError:
            outcomes.add("refused")
        else:
            assert batch["input_ids"][0].tolist() == expected, (first, second)
            outcomes.add("cut" if first + second > 6 else "whole")
    assert outcomes == {"refused", "cut", "whole"}
