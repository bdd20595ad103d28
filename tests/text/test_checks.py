"""What the engine gets wrong, or cannot do, the tokenizer does."""

import multiprocessing
import pickle
import threading
import time
import warnings

import pyarrow as pa
import pytest
import tokenizers
import transformers
from text_support import assert_exact, load, own_ids, shared, tokenize

from padwise import Dataset, Stream, _native
from padwise._data import tokenize as tokenize_module
from padwise._stream import tokenize as stream_module
from padwise._text import engine as engine_module

pytestmark = pytest.mark.usefixtures("no_engines")


def plant(monkeypatch, wrong_id):
    """The engine gives `wrong_id + 1` wherever it should give `wrong_id`."""
    real = _native.Engine

    class Faulty:
        def __init__(self, json):
            self.engine = real(json)

        def __getattr__(self, name):
            return getattr(self.engine, name)

        def encode(self, *arguments):
            ids, *rest = self.engine.encode(*arguments)
            return (ids + (ids == wrong_id).astype(ids.dtype), *rest)

    monkeypatch.setattr(_native, "Engine", Faulty)


@pytest.mark.parametrize("word", [" sure", " the"], ids=["on loading", "in the sample"])
@pytest.mark.parametrize("is_cached", [False, True])
def test_a_planted_fault_is_caught(gpt2, texts, word, is_cached, monkeypatch, tmp_path):
    plant(monkeypatch, gpt2.encode(word)[0])
    with pytest.warns(UserWarning, match="it gave other ids") as caught:
        got = tokenize(gpt2, texts[:500], cache_dir=tmp_path if is_cached else None)
    assert got == {"input_ids": own_ids(gpt2, texts[:500])}
    assert [warning.filename.rpartition("/")[2] for warning in caught] == ["text_support.py"]


def test_a_fault_that_shows_late_has_the_earlier_rows_done_again(gpt2, monkeypatch):
    plant(monkeypatch, gpt2.encode(" horse")[0])
    monkeypatch.setattr(tokenize_module, "PIECE_BYTES", 2**16)
    texts = ["one horse", *["no such animal " * 20] * 1000, *["a horse " * 40] * 4000]
    with pytest.warns(UserWarning, match="it gave other ids"):
        assert_exact(gpt2, texts)


LATE_FAULT = [*["no such animal " * 20] * 1000, *["a horse " * 40] * 4000]


def in_two_parts(first, second, may_go_on):
    def source():
        yield pa.record_batch({"text": first})
        may_go_on.wait(60)
        yield pa.record_batch({"text": second})

    return Stream(source)


@pytest.mark.parametrize("threads", [1, 3])
def test_a_stream_that_has_passed_on_rows_raises_with_a_remedy(gpt2, threads, monkeypatch):
    plant(monkeypatch, gpt2.encode(" horse")[0])
    may_go_on = threading.Event()
    stream = in_two_parts(LATE_FAULT[:1000], LATE_FAULT[1000:], may_go_on)
    stream = stream.tokenize(gpt2, num_threads=threads)
    rows = iter(stream)
    next(rows)
    may_go_on.set()
    with pytest.raises(RuntimeError, match="may be wrong too.*PADWISE_NO_ENGINE=1"):
        list(rows)
    # A new process knows nothing of the fault.
    engine_module._engines.clear()
    monkeypatch.setenv("PADWISE_NO_ENGINE", "1")
    assert [row["input_ids"] for row in stream] == own_ids(gpt2, LATE_FAULT)


def test_a_stream_raises_if_another_has_found_the_fault(gpt2, monkeypatch):
    plant(monkeypatch, gpt2.encode(" horse")[0])
    may_go_on = threading.Event()
    rows = iter(in_two_parts(["no such animal"], ["nor this"], may_go_on).tokenize(gpt2))
    next(rows)
    with pytest.warns(UserWarning, match="it gave other ids"):
        list(Stream({"text": ["a horse"]}).tokenize(gpt2))
    may_go_on.set()
    with pytest.raises(RuntimeError, match="may be wrong too"):
        list(rows)


def test_a_stream_that_has_passed_on_nothing_does_its_rows_again(gpt2, monkeypatch):
    plant(monkeypatch, gpt2.encode(" horse")[0])
    monkeypatch.setattr(stream_module, "PIECE_BYTES", 2**16)
    texts = ["one horse", *LATE_FAULT]
    stream = Stream({"text": texts}, batch_size=len(texts)).tokenize(gpt2, num_threads=3)
    with pytest.warns(UserWarning, match="it gave other ids"):
        assert [row["input_ids"] for row in stream] == own_ids(gpt2, texts)


def test_the_cache_is_not_shared_with_a_switched_off_engine(gpt2, monkeypatch, tmp_path):
    plant(monkeypatch, gpt2.encode(" horse")[0])
    texts = ["no such animal " * 100 + "as a horse"]
    expected = {"input_ids": own_ids(gpt2, texts)}
    assert tokenize(gpt2, texts, cache_dir=tmp_path) != expected
    monkeypatch.setenv("PADWISE_NO_ENGINE", "1")
    with pytest.warns(UserWarning, match="PADWISE_NO_ENGINE is set"):
        assert tokenize(gpt2, texts, cache_dir=tmp_path) == expected


def test_a_fault_with_one_character_costs_only_its_rows(gpt2, texts, monkeypatch):
    plant(monkeypatch, gpt2.encode("☃")[-1])
    assert_exact(gpt2, [*texts[:2000], "a ☃ once"])


class Shouting(transformers.GPT2TokenizerFast):
    def __call__(self, texts, *arguments, **options):
        return super().__call__([text.upper() for text in texts], *arguments, **options)


class Reversing:
    def normalize(self, text):
        text.replace("a", "b")


def with_python_step():
    tokenizer = load("gpt2")
    tokenizer.backend_tokenizer.normalizer = tokenizers.normalizers.Normalizer.custom(Reversing())
    return tokenizer


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (transformers.ByT5Tokenizer, "not backed by"),
        (lambda: Shouting.from_pretrained("openai-community/gpt2"), "Shouting has code of its own"),
        (with_python_step, "written in Python"),
    ],
)
@pytest.mark.parametrize("through", [Dataset, Stream])
def test_a_tokenizer_that_the_engine_cannot_follow(make, reason, through, texts):
    tokenizer = make()
    with pytest.warns(UserWarning, match=reason) as caught:
        got = [
            row["input_ids"] for row in through(Dataset({"text": texts[:40]})).tokenize(tokenizer)
        ]
    assert [warning.filename for warning in caught] == [__file__]
    assert got == own_ids(tokenizer, texts[:40])


def test_an_engine_is_loaded_once_and_again_after_a_change(monkeypatch):
    loads, real = [], _native.Engine
    monkeypatch.setattr(_native, "Engine", lambda json: loads.append(json) or real(json))
    bert, texts = load("bert-uncased"), ["Padwise Pads"]
    assert_exact(bert, texts)
    bert(texts, truncation=True, max_length=3)
    assert_exact(bert, texts)
    assert_exact(pickle.loads(pickle.dumps(bert)), texts)
    assert len(loads) == 1
    bert.add_tokens(["padwise"])
    assert_exact(bert, texts)
    bert.backend_tokenizer.normalizer.lowercase = False
    assert_exact(bert, texts)
    assert len(loads) == 3


def test_only_one_thread_reads_the_vocabulary(gpt2, texts, monkeypatch):
    reads, real = [], engine_module.vocabulary_note

    def slowly(tokenizer):
        reads.append(tokenizer)
        time.sleep(0.2)
        return real(tokenizer)

    monkeypatch.setattr(engine_module, "vocabulary_note", slowly)
    monkeypatch.setattr(tokenize_module, "PIECE_BYTES", 5000)
    Dataset({"text": texts[:1000]}).tokenize(gpt2, num_threads=4, progress=False)
    assert len(reads) == 1


def test_the_result_does_not_depend_on_the_threads_or_on_who_encodes(texts, monkeypatch):
    monkeypatch.setattr(tokenize_module, "PIECE_BYTES", 5000)
    t5, data = shared("t5"), Dataset({"text": texts[:1000], "row": range(1000)})
    tables = [data.tokenize(t5, num_threads=n, progress=False).to_arrow() for n in (1, 2, 7)]
    (engine,) = engine_module._engines.values()
    engine.refusal = "a test says so"
    with warnings.catch_warnings(action="ignore"):
        by_tokenizer = data.tokenize(t5, progress=False).to_arrow()
    assert all(table.equals(by_tokenizer) for table in tables)


def test_forks_while_other_threads_tokenize(gpt2, texts, monkeypatch):
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "true")
    expected = {"input_ids": own_ids(gpt2, texts[:200])}
    running = iter(Stream(Dataset({"text": texts * 50})).tokenize(gpt2))
    context = multiprocessing.get_context("fork")

    def check():
        assert tokenize(gpt2, texts[:200]) == expected

    for _ in range(5):
        next(running)
        child = context.Process(target=check, daemon=True)
        child.start()
        child.join(60)
        assert child.exitcode == 0
    running.close()
