"""Tokenizing as a stage of a stream, and on the command line."""

import itertools
import json
import pickle

import pytest
from text_support import PRETRAINED, load, own_ids, shared
from torch.utils.data import DataLoader

import padwise
import prepare_corpus
from padwise import DataError, Dataset, Loader, Stream
from padwise._cli.main import main

CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello."}]


@pytest.fixture(scope="module")
def path(texts, tmp_path_factory):
    path = tmp_path_factory.mktemp("texts") / "train.jsonl"
    rows = ({"text": text, "label": row} for row, text in enumerate(texts))
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.fixture(scope="module")
def expected(texts, gpt2):
    return [{"input_ids": ids, "label": row} for row, ids in enumerate(own_ids(gpt2, texts))]


def rows_of(stream):
    return [row for batch in stream.batches() for row in batch.to_pylist()]


@pytest.mark.parametrize("threads", [1, 3])
def test_the_rows_of_a_stream(path, gpt2, expected, threads):
    stream = Stream(path, batch_size=300)
    assert rows_of(stream.tokenize(gpt2, num_threads=threads)) == expected
    for mixed in (stream.shuffle(0, 500).tokenize(gpt2), stream.tokenize(gpt2).shuffle(0, 500)):
        rows = rows_of(mixed)
        assert sorted(rows, key=lambda row: row["label"]) == expected != rows


def test_chats():
    data, smollm2 = Dataset({"messages": [CHAT] * 5}), shared("smollm2")
    streamed = Stream(data, batch_size=2).tokenize_chat(smollm2)
    assert rows_of(streamed) == list(data.tokenize_chat(smollm2, progress=False))


def test_a_stream_keeps_the_tokenizer_as_it_was(path, expected):
    gpt2 = load("gpt2")
    stream = Stream(path).tokenize(gpt2)
    gpt2.add_tokens(["the"])
    gpt2.backend_tokenizer.pre_tokenizer.add_prefix_space = True
    assert rows_of(stream) == expected


def test_a_pickle_keeps_the_scores_of_a_unigram_model():
    t5, texts = shared("t5"), [f"a {'-' * length} b {'.' * length}" for length in range(60)]
    stream = pickle.loads(pickle.dumps(Stream(Dataset({"text": texts})).tokenize(t5)))
    assert [row["input_ids"] for row in stream] == own_ids(t5, texts)


def test_workers_share_the_rows(path, gpt2, expected):
    loader = DataLoader(
        Stream(path).tokenize(gpt2), 500, num_workers=2, collate_fn=padwise.Collator()
    )
    lengths = [
        pair
        for batch in loader
        for pair in zip(
            batch["labels"].tolist(), batch["attention_mask"].sum(1).tolist(), strict=True
        )
    ]
    assert sorted(lengths) == [(row["label"], len(row["input_ids"])) for row in expected]


def test_a_state_resumes_and_refuses_another_tokenizer(path, gpt2, bert):
    def loader(tokenizer, **options):
        ids = Stream(path, columns=["text"], batch_size=200).tokenize(tokenizer, **options)
        return Loader(ids.shuffle(0, 300).pack(256, overflow="split"), batch_size=8)

    first = loader(gpt2)
    batches = iter(first)
    list(itertools.islice(batches, 30))
    state, resumed = first.state_dict(), loader(load("gpt2"), num_threads=1)
    resumed.load_state_dict(state)
    rest = [batch["input_ids"].tolist() for batch in batches]
    assert [batch["input_ids"].tolist() for batch in resumed] == rest != []
    for other in (loader(bert), loader(gpt2, max_length=9)):
        with pytest.raises(ValueError, match="tokenize"):
            other.load_state_dict(state)


def test_a_null_is_named_by_its_file(gpt2, tmp_path):
    (tmp_path / "a.jsonl").write_text('{"text": "a"}\n{"text": "b"}\n{"text": null}\n')
    with pytest.raises(DataError, match="row 2 of .*a.jsonl: the text is null"):
        list(Stream(tmp_path, batch_size=2).tokenize(gpt2))


def test_the_command(path, expected, tmp_path, capsys):
    options = ["--tokenizer", PRETRAINED["gpt2"], "--max-length", "9", "--format", "parquet"]
    assert main(["tokenize", str(path.parent), str(tmp_path), "--split", "train", *options]) == 0
    saved = list(Dataset(tmp_path))
    assert saved == [{**row, "input_ids": row["input_ids"][:9]} for row in expected]
    out, err = capsys.readouterr()
    assert f"{sum(len(row['input_ids']) for row in saved):,}" in out
    assert "Tokenizing" in err


def test_the_command_on_chats(tmp_path, capsys):
    (tmp_path / "a.jsonl").write_text(json.dumps({"messages": CHAT}))
    command = ["tokenize", str(tmp_path / "a.jsonl"), str(tmp_path / "out"), "--no-progress"]
    command += ["--tokenizer", PRETRAINED["smollm2"]]
    assert main(command) == 1
    assert capsys.readouterr().err.endswith("no column 'text'; the columns are: 'messages'\n")
    assert main([*command, "--chat"]) == 0
    ids = shared("smollm2").apply_chat_template(CHAT, return_dict=False)
    assert Dataset(tmp_path / "out")[0]["input_ids"] == ids


def test_the_example(path, expected, tmp_path):
    prepare_corpus.prepare(str(path), str(tmp_path), PRETRAINED["gpt2"], "text", 128)
    assert Dataset(tmp_path).lengths().sum() == sum(len(row["input_ids"]) + 1 for row in expected)
