"""Inputs too rare for a sample to catch. Each lies where the running sample does not look."""

import itertools
import json
import random
import subprocess
import sys
import warnings

import pytest
import tokenizers
from random_words import START, TOKENIZERS, wrong_rows
from test_exact_ids import LLAMA_3
from text_support import (
    PRETRAINED,
    SCRIPTS,
    assert_exact,
    load,
    own_ids,
    random_texts,
    shared,
    tokenize,
)
from tokenizers import AddedToken, Regex, models, normalizers, pre_tokenizers

from padwise import _native
from padwise._text import encoder, engine, long_texts, reference
from padwise._text.tokenizer import Tokenizer

#: A tokenizer that normalizes does not trust the engine with this mark.
DOUBTED = "\u1df6"


@pytest.fixture(autouse=True)
def no_sample(monkeypatch):
    monkeypatch.setattr(encoder.Encoder, "_check_sample", lambda *_: None)


@pytest.fixture
def asked(monkeypatch):
    """The lengths of the texts that the tokenizer is given."""
    lengths, encode, unframed = [], reference.encode, Tokenizer.unframed_encoding

    def whole(*arguments):
        lengths.extend(map(len, arguments[2].first.to_pylist()))
        return encode(*arguments)

    def window(tokenizer, text):
        lengths.append(len(text))
        return unframed(tokenizer, text)

    monkeypatch.setattr(reference, "encode", whole)
    monkeypatch.setattr(Tokenizer, "unframed_encoding", window)
    return lengths


def bare_copy(name):
    return tokenizers.Tokenizer.from_str(shared(name).backend_tokenizer.to_str())


def assert_exact_bare(bare, texts):
    pairs = zip(texts, tokenize(bare, texts)["input_ids"], bare.encode_batch(texts), strict=True)
    assert [text for text, ours, theirs in pairs if ours != theirs.ids][:5] == []


def strings_of(parts, longest):
    sizes = range(1, longest + 1)
    return ["".join(each) for size in sizes for each in itertools.product(parts, repeat=size)]


def test_a_word_whose_short_digest_is_that_of_a_token():
    assert_exact(shared("gpt2"), [START + "Dear team,\nLzesbty is here."])


@pytest.mark.parametrize("name", TOKENIZERS)
def test_random_words(name, asked):
    assert wrong_rows(name, 50_000) == []
    assert max(asked, default=0) < len(START)


def test_an_added_token_that_starts_within_a_false_start():
    smollm2 = load("smollm2")
    smollm2.add_tokens(["<<SYS>>", "<</SYS>>"])
    assert_exact(smollm2, strings_of(["a", "<", "<<", "<<SYS>>", "<</SYS>>", "SYS>>"], 4))


@pytest.mark.parametrize("seed", range(30))
def test_added_tokens_that_overlap(seed):
    rng = random.Random(seed)
    bare = tokenizers.Tokenizer(models.BPE({it: at for at, it in enumerate("abAB ▁")}, []))
    bare.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=rng.choice(["always", "first"]))
    if seed % 2:
        bare.normalizer = normalizers.Lowercase()
    for content in rng.sample(strings_of("abA ", 4), 4):
        flags = ["single_word", "lstrip", "rstrip", "normalized", "special"]
        chosen = {flag: rng.random() < 0.3 for flag in flags}
        bare.add_tokens([AddedToken(content if content.strip() else "b", **chosen)])
    bare.encode_special_tokens = seed % 3 == 0
    # A doubtful token that is a single letter sends every row to the tokenizer, with a warning.
    with warnings.catch_warnings(action="ignore"):
        assert_exact_bare(bare, strings_of("abA ", 6))


def test_added_tokens_that_are_normalized_alike():
    bert = load("bert-uncased")
    bert.add_tokens([f"{it}wise" for it in ("pad", "Pad", "PAD", "pAd", "päd")])
    assert_exact(bert, ["a padwise b", "PADWISE"])


@pytest.mark.parametrize("name", ["xlm-r", "t5"])
def test_graphemes(name):
    bases = "a\xa0\xaa\u2122\u0958"
    joiners = "\u0301\u200d\u094d\u09cd\u0bcd\u1039\u17d2\u1cf5\u0d4e\u0600"
    parts = bases + joiners + "\u0915\u09af\u1000\u1780\u2701\U0001f469"
    texts = [f"a{text} b" for text in strings_of(parts, 3)]
    assert_exact(shared(name), [*texts, *(f"\u0915\u094d{text[1:]}" for text in texts[:500])])


def test_ordinary_graphemes_stay_with_the_engine(asked):
    others = "সমস্ত মানুষ স্বাধীনভাবে মর্যাদা নিয়ে জন্মগ্রহণ করে। น้ำ \u0645\u200c\u062e … ½\xa0™"
    texts = [" ".join([*SCRIPTS[:13], others])]
    assert_exact(shared("xlm-r"), texts)
    assert len(texts[0]) not in asked


def test_each_character_that_combines_otherwise_is_doubted():
    def pair(normalizer):
        bare = tokenizers.Tokenizer(models.WordLevel({"?": 0}, "?"))
        bare.normalizer = normalizer
        native = _native.Engine(bare.to_str())
        return lambda text: native.split(text)[0], normalizer.normalize_str

    (decompose, their_nfd), (compose, their_nfc) = pair(normalizers.NFD()), pair(normalizers.NFC())
    differing = []
    for character in map(chr, [*range(0xD800), *range(0xE000, 0x20000)]):
        # These two marks are the last and the first in the order of marks.
        parts, between = decompose(character), f"\u0345{character}\u0334"
        if parts != character:
            differing += [parts] * (compose(parts) != their_nfc(parts))
        elif decompose(between) != their_nfd(between):
            differing.append(character)
    assert DOUBTED in differing
    assert [it for it in differing if not engine._COMBINES_SINCE_UNICODE_9.search(it)] == []


@pytest.mark.parametrize(
    "normalizer",
    [normalizers.Strip(), normalizers.Replace("b", ""), normalizers.Replace("ab", "b")],
)
def test_a_first_word_whose_start_is_normalized_away(normalizer):
    bare = tokenizers.Tokenizer(models.BPE({it: at for at, it in enumerate("ab▁")}, []))
    bare.normalizer = normalizer
    bare.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    assert_exact_bare(bare, strings_of("ab ", 4))


def test_entries_outside_the_byte_level_alphabet():
    file = json.loads(shared("gpt2").backend_tokenizer.to_str())
    file["model"]["vocab"] |= {" horse": 50257, " zebroid": 50258, "▁▁": 50259}
    file["model"]["ignore_merges"] = True
    assert_exact_bare(tokenizers.Tokenizer.from_str(json.dumps(file)), ["a horse zebroid", "▁▁"])


def test_bytes_that_the_vocabulary_lacks():
    assert_exact(shared("smollm2"), strings_of(["th", "e", " ", "\x04", "\x1d", "\U00040000"], 4))


@pytest.mark.parametrize(
    "patterns",
    [
        [LLAMA_3.replace("{1,3}", "{1,2}")],
        [LLAMA_3.replace("{1,3}", "+")],
        [r"\p{N}{1,3}", "a", "b", "c"],
    ],
)
def test_a_pattern_that_the_engine_may_mistake(patterns):
    bare = bare_copy("gpt2")
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in patterns]
    last = pre_tokenizers.ByteLevel(False, use_regex=False)
    bare.pre_tokenizer = pre_tokenizers.Sequence([*splits, last])
    with pytest.warns(UserWarning, match="mistakes for another"):
        assert_exact_bare(bare, ["in 2019 and 100000"])


@pytest.mark.parametrize("strategy", ["longest_first", "only_first", "only_second"])
@pytest.mark.parametrize("direction", ["left", "right"])
def test_every_cut_of_a_pair(strategy, direction):
    bare, texts = bare_copy("bert-uncased"), [" ".join("abcdefg"[:size]) for size in range(8)]
    for max_length in range(3, 12):
        bare.enable_truncation(max_length, strategy=strategy, direction=direction)
        kept = {"longest_first": None, "only_first": 1, "only_second": 0}[strategy]
        pairs = [
            pair
            for pair in itertools.product(texts, texts)
            if kept is None or max_length == 3 or len(pair[kept].split()) < max_length - 3
        ]
        first, second = map(list, zip(*pairs, strict=True))
        got = tokenize(bare, {"text": first, "other": second}, pair="other")
        expected = bare.encode_batch(pairs)
        assert got["input_ids"] == [row.ids for row in expected]
        assert got["token_type_ids"] == [row.type_ids for row in expected]


def test_a_historic_letter_stays_with_the_engine(asked):
    assert_exact(shared("bert-uncased"), [f"{START}\U00010400"])
    assert max(asked, default=0) < len(START)


@pytest.mark.parametrize("name", ["bert-uncased", "xlm-r", "gpt2", "byte-fallback"])
def test_a_long_text_in_doubt_is_encoded_in_windows(name, texts, asked, monkeypatch):
    monkeypatch.setattr(long_texts, "_WINDOW", 2**11)
    tokenizer = load(name)
    tokenizer.add_tokens([AddedToken("<word>", single_word=True), AddedToken("<l>", lstrip=True)])
    runs = [f"\n{each * 1500}\n<l>" for each in (" ", "1", "ab", "語", "-")]
    parts = [*texts[:150], *random_texts(4, 1500, tokenizer.all_special_tokens), *runs]
    random.Random(0).shuffle(parts)
    text = f"{' '.join(parts)} <word> {DOUBTED}"
    assert_exact(tokenizer, ["before", text, "after"])
    got = tokenize(tokenizer, {"text": ["a"], "other": [text]}, pair="other", max_length=9000)
    assert got["input_ids"] == own_ids(
        tokenizer, ["a"], text_pair=[text], truncation=True, max_length=9000
    )
    assert 2**11 <= max(asked) < len(text) / 4


def test_an_error_of_the_tokenizer_on_a_long_text_is_raised():
    bare = tokenizers.Tokenizer(models.WordLevel({"a": 0}, "?"))
    native = _native.Engine(bare.to_str())
    options = {"add_special_tokens": True, "split_special_tokens": False}
    with pytest.raises(ZeroDivisionError):
        native.encode(
            options, engine.Texts.of(["b" * 70_000]).first, None, None, True, lambda _: 1 / 0
        )


MEASURE = """
import pathlib, re, sys, padwise, transformers

def peak():
    status = pathlib.Path("/proc/self/status").read_text()
    return 1024 * int(re.search(r"VmHWM:\\s*(\\d+)", status)[1])

bert = transformers.AutoTokenizer.from_pretrained(sys.argv[1])
padwise.Dataset({"text": ["warm"]}).tokenize(bert, progress=False)
for character in sys.argv[2]:
    data = padwise.Dataset({"text": ["Plain words, in a line.\\n" * 210_000 + character]})
    pathlib.Path("/proc/self/clear_refs").write_text("5")
    before = peak()
    data.tokenize(bert, progress=False)
    print(peak() - before)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_the_memory_for_a_document_of_5_megabytes():
    command = [sys.executable, "-c", MEASURE, PRETRAINED["bert-uncased"], f"\U00010400{DOUBTED}"]
    growths = subprocess.run(command, capture_output=True, check=True).stdout.split()
    assert [int(growth) < 80e6 for growth in growths] == [True, True]
