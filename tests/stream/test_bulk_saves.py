"""A save reads, tokenizes and packs in larger steps on more threads, and gives the same rows."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from padwise import DataError, Dataset, Loader, Stream
from padwise._files.formats import json as json_format
from padwise._files.formats import text as text_format
from padwise._stream import pack

pytestmark = pytest.mark.slow


@pytest.fixture
def corpus(tmp_path, texts, monkeypatch):
    """Each file has many parts, and the stream many windows."""
    monkeypatch.setattr(text_format, "_SMALLEST_PART", 1000)
    monkeypatch.setattr(json_format, "_SMALLEST_PART", 1000)
    monkeypatch.setattr(pack, "_PACKS_A_WINDOW", 32)
    monkeypatch.setattr(pack, "_TOKENS_A_BULK_WINDOW", 7000)
    for number in range(3):
        own = texts[number:900:3]
        pq.write_table(pa.table({"text": own}), tmp_path / f"{number}.parquet", row_group_size=20)
        lines = (json.dumps({"text": text}) for text in own)
        (tmp_path / f"{number}.jsonl").write_text("\n".join(lines))
        (tmp_path / f"{number}.txt").write_text("\r\n".join(own), encoding="utf-8")
    return tmp_path


@pytest.mark.parametrize("strategy", ["concat", "best_fit"])
@pytest.mark.parametrize("kind", ["parquet", "jsonl", "txt"])
def test_rows_and_states_do_not_depend_on_the_threads(corpus, gpt2, kind, strategy):
    def packs(threads):
        documents = Stream(f"{corpus}/*.{kind}").tokenize(gpt2, num_threads=threads)
        options = {"overflow": "split"} if strategy == "best_fit" else {}
        return documents.pack(64, strategy=strategy, separator=gpt2.eos_token_id, **options)

    expected, states = pa.Table.from_batches((plain := packs(1)).batches()), []
    for threads in (1, 2, 24):
        (stream := packs(threads)).save(corpus / "saved", overwrite=True, progress=False)
        assert Dataset(corpus / "saved").to_arrow() == expected
        assert stream.report == plain.report
        batches = iter(loader := Loader(stream, batch_size=100))
        states.append([loader.state_dict() for _ in zip(range(3), batches, strict=False)])
    assert states[0] == states[1] == states[2]


def test_the_first_fault_in_the_order_of_the_rows_is_raised(corpus, gpt2):
    for number, line in (1, 250), (2, 3):
        lines = (corpus / f"{number}.jsonl").read_text().split("\n")
        lines[line] = "{"
        (corpus / f"{number}.jsonl").write_text("\n".join(lines))
    with pytest.raises(DataError, match="1.jsonl, line 251"):
        Stream(f"{corpus}/*.jsonl").tokenize(gpt2, num_threads=64).save(corpus / "saved")
