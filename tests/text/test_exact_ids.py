"""The ids are the tokenizer's own. PADWISE_ALL_CODE_POINTS=1 tries each one, and not a sample."""

import os
import random
import sys
import unicodedata

import numpy as np
import pyarrow as pa
import pytest
import tokenizers
from text_support import (
    NAMES,
    SCRIPTS,
    assert_exact,
    load,
    own_ids,
    random_texts,
    shared,
    tokenize,
)
from tokenizers import AddedToken, Regex, models, normalizers, pre_tokenizers

import padwise
from padwise._text import reference


def test_real_text(tokenizer, texts):
    assert_exact(tokenizer, [*texts[::3], *SCRIPTS])


def test_the_engine_encodes_ordinary_text(tokenizer, texts, monkeypatch):
    asked, encode = [], reference.encode
    tokenize(tokenizer, SCRIPTS[:13])
    monkeypatch.setattr(reference, "encode", lambda *it: asked.append(len(it[2])) or encode(*it))
    tokenize(tokenizer, [*texts, *SCRIPTS[:13] * 100])
    assert sum(asked) < 200


def test_random_strings(tokenizer):
    assert_exact(tokenizer, random_texts(0, 3000, tokenizer.all_special_tokens))


def test_code_points(tokenizer):
    characters = map(chr, range(sys.maxunicode + 1))
    assigned = [it for it in characters if unicodedata.category(it) not in ("Cn", "Cs", "Co")]
    if not os.environ.get("PADWISE_ALL_CODE_POINTS"):
        assigned = assigned[:800] + random.Random(0).sample(assigned, 3000)
    assert_exact(tokenizer, [f"{it}The{it}{it} 1{it}, {it} x\u0323{it}" for it in assigned])


@pytest.mark.parametrize("name", [name for name in NAMES if name != "bert-cased"])
def test_added_tokens_of_each_kind(name):
    tokenizer, added = load(name), []
    if type(tokenizer).__name__ == "RobertaTokenizerFast":
        pytest.skip("in transformers 4, its <mask> among such tokens sends all rows the slow way")
    for number in range(32):
        flags = [bool(number >> bit & 1) for bit in range(5)]
        kinds = dict(
            zip(["lstrip", "rstrip", "single_word", "normalized", "special"], flags, strict=True)
        )
        added.append(AddedToken(f"Tok{number}é" if number % 3 else f"<t {number}>", **kinds))
    tokenizer.add_tokens([*added, AddedToken("  "), AddedToken("Tok1")])
    spelled = [form for it in added for form in (it.content, it.content.lower())]
    assert_exact(tokenizer, random_texts(1, 2000, spelled))


def test_special_tokens_can_be_split(tokenizer, monkeypatch):
    texts = random_texts(2, 200, tokenizer.all_special_tokens)
    whole = tokenize(tokenizer, texts)
    monkeypatch.setattr(tokenizer, "split_special_tokens", True)
    assert_exact(tokenizer, texts)
    assert tokenize(tokenizer, texts) != whole


def test_a_document_of_50_megabytes(texts):
    # No token spans this break, so the tokenizer can give the ids in pieces, in less memory.
    piece = "".join(f"{text.strip()}\n" for text in texts[:1500]) + "The end."
    piece, gpt2 = f"\n{piece}", shared("gpt2")
    times = 50_000_000 // len(piece) + 1
    data = padwise.Dataset({"text": ["before", piece * times, "after"]})
    before, long, after = data.tokenize(gpt2, progress=False).to_arrow()["input_ids"]
    assert np.array_equal(long.values, np.tile(own_ids(gpt2, [piece])[0], times))
    assert [before.as_py(), after.as_py()] == own_ids(gpt2, ["before", "after"])


def test_long_words(tokenizer):
    assert_exact(tokenizer, [each * 5000 for each in ("a", " ", "-", "ab", "9", "\n", "語")])


def test_the_type_of_the_ids():
    def type_of(tokenizer):
        data = padwise.Dataset({"text": ["a"]}).tokenize(tokenizer, progress=False)
        return data.schema.field("input_ids").type.value_type

    def with_highest(token_id):
        return tokenizers.Tokenizer(models.WordLevel({"?": 0, "a": token_id}, "?"))

    assert type_of(shared("gpt2")) == type_of(with_highest(65_535)) == pa.uint16()
    assert type_of(shared("xlm-r")) == type_of(with_highest(65_536)) == pa.int32()


LLAMA_3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)


@pytest.mark.parametrize("digits", [r"\p{N}{1,3}", r"\p{N}"], ids=["llama 3", "qwen 2"])
def test_a_bare_tokenizer_that_splits_by_a_pattern(digits, texts):
    bare = tokenizers.Tokenizer.from_str(shared("gpt2").backend_tokenizer.to_str())
    bare.normalizer = normalizers.NFC()
    split = pre_tokenizers.Split(Regex(LLAMA_3.replace(r"\p{N}{1,3}", digits)), "isolated")
    bare.pre_tokenizer = pre_tokenizers.Sequence(
        [split, pre_tokenizers.ByteLevel(False, use_regex=False)]
    )
    bare.enable_truncation(40, direction="left")
    texts = [*texts[:300], *random_texts(3, 1000)]
    expected = [row.ids for row in bare.encode_batch(texts)]
    bare.enable_padding(length=50)
    assert tokenize(bare, texts) == {"input_ids": expected}
    assert bare.padding["length"] == 50
