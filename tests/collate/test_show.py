import html.parser

import pytest

import padwise
from padwise import Collator, DataError, Dataset, MaskedLM, show


def runs(shown):
    return [" ".join(line.split()) for line in str(shown).splitlines()]


@pytest.mark.parametrize("tensors", ["pt", "np"])
def test_targets_ignored_tokens_and_padding(gpt2, tensors):
    data = Dataset({"q": ["One two", "A"], "a": [" three", " b"]}).tokenize(
        gpt2, "q", completion="a", progress=False
    )
    shown = show(Collator(gpt2, objective="causal", return_tensors=tensors)(data), gpt2)
    assert isinstance(shown, padwise.ShownBatch)
    assert runs(shown) == [
        "row 0 of 'input_ids': 4 tokens, 2 targets, 2 ignored, 0 padding",
        "ignored 2 'One two'",
        "target 2 ' three<|endoftext|>'",
        "row 1 of 'input_ids': 3 tokens, 2 targets, 1 ignored, 1 padding",
        "ignored 1 'A'",
        "target 2 ' b<|endoftext|>'",
        "padding 1",
        "2 of 2 rows shown",
    ]


@pytest.mark.parametrize("seq_idx", [True, False])
def test_documents_and_the_padding_of_a_pack(gpt2, seq_idx):
    packed = Dataset(dict(gpt2(["One two", "A"]))).pack(8, separator=gpt2.eos_token_id)
    collator = Collator(gpt2, objective="causal", pad_to_multiple_of=8, return_seq_idx=seq_idx)
    assert runs(show(collator(packed), gpt2))[:-1] == [
        "row 0 of 'input_ids': 5 tokens, 3 targets, 2 ignored, 3 padding, 2 documents",
        "--- document 1 ---",
        "ignored 1 'One'",
        "target 2 ' two<|endoftext|>'",
        "--- document 2 ---",
        "ignored 1 'A'",
        "target 1 '<|endoftext|>'",
        "padding 3",
    ]


def test_labels_that_are_not_the_tokens(bert):
    ids = bert(["red fox"])["input_ids"]
    objective = MaskedLM(1.0, mask_replace_prob=1.0, random_replace_prob=0.0)
    masked = Collator(bert, objective=objective)({"input_ids": ids})
    assert "target 2 '[MASK] [MASK]' -> 'red fox'" in runs(show(masked, bert))
    tagged = Collator(bert)({"input_ids": ids, "labels": [[-100, 3, 4, -100]]})
    assert "target 2 'red fox' -> [3, 4]" in runs(show(tagged, bert))
    for answer in ("yes", "oh yes"):  # The second has the length of the ids.
        translated = Collator(bert)({"input_ids": ids, "labels": bert([answer])["input_ids"]})
        assert f"target {len(answer.split()) + 2} '[CLS] {answer} [SEP]'" in runs(
            show(translated, bert)
        )


def test_pairs_choices_and_the_number_of_rows(bert):
    ids = bert(["a", "b c"])["input_ids"]
    data = {"input_ids_chosen": ids * 3, "other": {"input_ids": [ids] * 6}, "label": [0] * 6}
    lines = runs(show(Collator(bert)(data), bert, rows=1))
    assert [line for line in lines if "row" in line] == [
        "row 0 of 'input_ids_chosen': 3 tokens, 1 padding",
        "row 0 of 'other.input_ids'[0]: 3 tokens, 1 padding",
        "row 0 of 'other.input_ids'[1]: 4 tokens, 0 padding",
        "1 of 6 rows shown",
    ]


def test_text_stays_text(gpt2):
    text = "<script>alert(1)</script> &amp; \x1b[2J\n\u202e $x$"
    batch = Collator(gpt2)({"<b>input_ids": gpt2([text])["input_ids"]})
    shown = show(batch, gpt2.backend_tokenizer)
    assert repr(text) in str(shown)
    assert str(shown).replace("\n", "").isprintable()

    tags, read = [], []
    parser = html.parser.HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.append(tag), read.append
    parser.feed(shown._repr_html_())
    assert repr(text) in read
    assert tags == ["div", "p", "b", "br", "small", "span", "p"]


def test_bad_arguments(gpt2):
    with pytest.raises(DataError, match="no padded token ids"):
        show(padwise.pad_batch({"x": [1.0]}), gpt2)
    with pytest.raises(TypeError, match="what a collator returned"):
        show([{"input_ids": [1]}], gpt2)
    with pytest.raises(ValueError, match="rows must be at least 1"):
        show({}, gpt2, rows=0)


def test_other_collators_batches_and_ids_that_the_tokenizer_lacks(bert):
    ids = [[0, 101, 102], [101, 10**11, 102]]
    for mask in ({}, {"attention_mask": [[0.0, 1.0, 1.0], [1.0, 1.0, 1.0]]}):
        lines = runs(show({"input_ids": ids, **mask}, bert))
        assert lines[1:3] == ["padding 1", "text 2 '[CLS] [SEP]'"]
        assert lines[4] == f"text 3 {ids[1]}"
