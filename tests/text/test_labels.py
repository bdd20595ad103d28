"""Words with their labels, and the targets of encoder-decoders."""

import pickle
import random

import pyarrow as pa
import pytest
import transformers
from text_support import SCRIPTS, byte_fallback_json, load, random_texts, shared, tokenize
from tokenizers import Tokenizer, processors

from padwise import Collator, DataError, Dataset, Loader, Stream
from padwise._text.engine import NO_ENGINE
from remedies import read_options_in

pytestmark = pytest.mark.slow

RNG = random.Random(0)
WORDS = [[], ["", " ", "a b", "[SEP]", "</s>", "\u200b", "a", "a"], *map(str.split, SCRIPTS)]
WORDS += [text.split(" ") for text in random_texts(0, 60)]
TAGGED = {"tokens": WORDS, "ner_tags": [[RNG.randrange(9) for _ in row] for row in WORDS]}
PAIRS = {"document": [*SCRIPTS, ""], "summary": ["", *reversed(SCRIPTS)]}
SPLIT = {"column": "tokens", "is_split_into_words": True, "word_labels": "ner_tags"}


def aligned(tokenizer, **options):
    """The usual code for token classification."""
    made = tokenizer(WORDS, is_split_into_words=True, truncation="max_length" in options, **options)
    words = [
        [-1 if word is None else word for word in made.word_ids(row)] for row in range(len(WORDS))
    ]
    labels = [
        [
            -100 if word in (-1, before) else tags[word]
            for before, word in zip([-1, *row], row, strict=False)
        ]
        for row, tags in zip(words, TAGGED["ner_tags"], strict=True)
    ]
    return {"input_ids": made["input_ids"], "word_ids": words, "labels": labels}


def with_targets(tokenizer, max_length=None, max_target_length=None, **options):
    def ids(limit, **texts):
        return tokenizer(**texts, truncation=bool(limit), max_length=limit, **options)["input_ids"]

    return {
        "input_ids": ids(max_length, text=PAIRS["document"]),
        "labels": ids(max_target_length or max_length, text_target=PAIRS["summary"]),
    }


@pytest.mark.parametrize("name", ["bert-cased", "roberta", "t5", "byte-fallback"])
def test_words_and_targets_are_the_tokenizers(name, monkeypatch):
    if name == "roberta":
        pytest.importorskip("transformers", "5")  # Before, it refuses words as it is loaded here.
    tokenizer = shared(name)
    for side, options in [
        ("right", {}),
        ("right", {"max_length": 7}),
        ("left", {"max_length": 6, "add_special_tokens": False}),
    ]:
        monkeypatch.setattr(tokenizer, "truncation_side", side)
        assert tokenize(tokenizer, TAGGED, **SPLIT, **options) == aligned(tokenizer, **options)
        if side == "left":
            options |= {"max_target_length": 3}
        made = tokenize(tokenizer, PAIRS, column="document", target="summary", **options)
        assert made == with_targets(tokenizer, **options)


def test_without_the_engine_and_with_a_bare_tokenizer(monkeypatch):
    tokenizer = shared("byte-fallback")
    bare = Tokenizer.from_str(byte_fallback_json())
    expected = aligned(tokenizer, max_length=5), with_targets(tokenizer, 5)

    def both(given):
        targets = tokenize(given, PAIRS, column="document", target="summary", max_length=5)
        return tokenize(given, TAGGED, **SPLIT, max_length=5), targets

    assert both(bare) == expected
    monkeypatch.setenv(NO_ENGINE, "1")
    with pytest.warns(UserWarning, match=NO_ENGINE):
        assert both(bare) == both(tokenizer) == expected


class Translating(transformers.PreTrainedTokenizerFast):
    """Ends each text in its language's code, as mBART's tokenizer does."""

    target_code = 300

    def _switch_to_input_mode(self):
        self._end_in(299)

    def _switch_to_target_mode(self):
        self._end_in(self.target_code)

    def _end_in(self, code):
        special_tokens = [("</s>", 2), ("code", code)]
        template = processors.TemplateProcessing("$A </s> code", special_tokens=special_tokens)
        self.backend_tokenizer.post_processor = template


def test_targets_have_their_own_language_code(tmp_path):
    tokenizer = Translating(tokenizer_object=Tokenizer.from_str(byte_fallback_json()))
    options = {"column": "document", "target": "summary", "max_length": 9, "cache_dir": tmp_path}
    for tokenizer.target_code in (300, 301):
        made = tokenize(tokenizer, PAIRS, **options)
        assert made == with_targets(tokenizer, 9)
        assert {row[-1] for row in made["labels"]} == {tokenizer.target_code}


def test_a_tokenizer_that_is_written_in_python():
    tokenizer = transformers.ByT5Tokenizer()
    with pytest.warns(UserWarning, match="cannot stand in"):
        made = tokenize(tokenizer, PAIRS, column="document", target="summary", max_target_length=9)
    assert made == with_targets(tokenizer, None, 9)
    with pytest.raises(TypeError, match="which word a token belongs to"):
        tokenize(tokenizer, TAGGED, **SPLIT)


def test_streams_pickles_states_and_caches(tmp_path):
    tokenizer = shared("byte-fallback")
    rows = {"tokens": [["a b", "cd"]], "tags": [[1, 2]], "other": [[3, 4]], "text": ["a b c d"]}
    choices = [
        {"column": "tokens"},
        {"column": "tokens", "is_split_into_words": True},
        {"column": "tokens", "is_split_into_words": True, "word_labels": "tags"},
        {"column": "tokens", "is_split_into_words": True, "word_labels": "other"},
        {"target": "tokens"},
        {"target": "text"},
        {"target": "text", "max_target_length": 2},
    ]
    setups = set()
    for options in choices:
        expected = tokenize(tokenizer, rows, **options)
        assert tokenize(tokenizer, rows, cache_dir=tmp_path, **options) == expected
        stream = pickle.loads(pickle.dumps(Stream(rows).tokenize(tokenizer, **options)))
        assert pa.Table.from_batches(stream.batches()).to_pydict() == expected
        setups.add(str(Loader(stream, batch_size=1).state_dict()["setup"]))
    assert len(setups) == len(choices)


def test_the_batches_are_those_of_the_stock_collators():
    bert, t5 = shared("bert-cased"), shared("t5")
    for tokenizer, data, stock in [
        (
            bert,
            Dataset(TAGGED).tokenize(bert, **SPLIT),
            transformers.DataCollatorForTokenClassification,
        ),
        (
            t5,
            Dataset(PAIRS).tokenize(t5, "document", target="summary"),
            transformers.DataCollatorForSeq2Seq,
        ),
    ]:
        expected = stock(tokenizer)(list(data.select_columns(["input_ids", "labels"])))
        batch = Collator()(data)
        assert all(batch[name].equal(expected[name]) for name in expected)


def test_which_columns_stay():
    tokenizer = shared("byte-fallback")
    rows = pa.table({"id": [1], "Tokens": [["a"]], "labels": [[0]]})
    options = SPLIT | {"word_labels": "labels"}
    assert list(tokenize(tokenizer, rows, **options)) == ["id", "input_ids", "word_ids", "labels"]
    kept = tokenize(tokenizer, rows, **options, keep_text=True, prefix="a_")
    assert list(kept) == ["id", "Tokens", "a_input_ids", "a_word_ids", "a_labels", "labels"]
    assert tokenize(tokenizer, rows[:0], **options)["labels"] == []
    assert tokenize(tokenizer, {"tokens": [[]], "labels": [[]]}, **options)["labels"] == [[-100]]


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({"ner_tags": [[0], [0]]}, {}, "'ner_tags', row 1: it has 1 labels for 2 words"),
        ({"ner_tags": [[0], None]}, {}, "'ner_tags', row 1: it has 0 labels"),
        ({"ner_tags": [[0], [None, 1]]}, {}, "'ner_tags', row 1: a label is null"),
        ({"ner_tags": [[0], [1, 2**40]]}, {}, "row 1: a label is null or too large"),
        ({"ner_tags": [0, 1]}, {}, "an integer for each word"),
        ({"tokens": [["a"], ["b", None]]}, {}, "'tokens', row 1: the text is null"),
        ({"tokens": ["a", "b c"]}, {}, "one list of words in each row"),
        ({}, {"is_split_into_words": False}, "word_labels needs is_split_into_words"),
        ({}, {"pair": "tokens"}, "either pair or is_split_into_words"),
        ({}, {"max_target_length": 5}, "max_target_length needs target"),
        ({}, {"word_labels": [[0], [0, 1]]}, "must be the name of a column"),
    ],
    ids=range(11),
)
def test_a_fault_is_named(changes, options, message):
    rows = {"tokens": [["a"], ["b", "c"]], "ner_tags": [[0], [1, 2]]} | changes
    with pytest.raises((TypeError, ValueError), match=message):
        tokenize(shared("byte-fallback"), rows, **SPLIT | options)


def test_the_remedies_work(tmp_path):
    tokenizer = load("byte-fallback")
    named = Dataset({"tokens": [["a", "b"]], "ner_tags": [["O", "B-PER"]]})
    with pytest.raises(DataError, match=r"class_encode_column\('ner_tags'\)"):
        named.tokenize(tokenizer, **SPLIT)
    [row] = named.class_encode_column("ner_tags").tokenize(tokenizer, **SPLIT)
    assert [label for label in row["labels"] if label != -100] == [1, 0]

    (path := tmp_path / "a.csv").write_text("text,answer\nNine halves?,4.50\n")
    with pytest.raises(DataError, match="not text") as caught:
        Dataset(path).tokenize(tokenizer, target="answer")
    [offer] = read_options_in(caught.value)
    [row] = Dataset(path, read_options=offer).tokenize(tokenizer, target="answer")
    assert row["labels"] == tokenizer("4.50")["input_ids"]
