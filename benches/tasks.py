"""Word labels and summaries beside the usual `datasets.map` code, and the memory of `map_batches`.

The text is that of the benchmark for tokenizing. Every run of padwise loads and checks its engine
anew.
"""

import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from harness import anonymous_growth, heading, in_new_process, report
from tokenizing import documents, load, one_core, timed

import padwise

SENTENCES, ARTICLES = 50_000, 3_000
#: These are about the sizes of an article and its summary in a news corpus, in characters.
ARTICLE, SUMMARY = 3_000, 300
WORD = re.compile(r"\w+|[^\w\s]")


def align_labels(tokenizer: Any, rows: dict[str, Any]) -> Any:
    made = tokenizer(rows["tokens"], is_split_into_words=True, truncation=True, max_length=512)
    made["labels"] = []
    for number, tags in enumerate(rows["ner_tags"]):
        labels, before = [], None
        for word in made.word_ids(number):
            labels.append(-100 if word is None or word == before else tags[word])
            before = word
        made["labels"].append(labels)
    return made


def add_summaries(tokenizer: Any, rows: dict[str, Any]) -> Any:
    made = tokenizer(rows["document"], truncation=True, max_length=1024)
    targets = tokenizer(text_target=rows["summary"], truncation=True, max_length=128)
    return {**made, "labels": targets["input_ids"]}


def compare(
    title: str, name: str, rows: dict[str, Any], usual: Callable[..., Any], **options: Any
) -> None:
    import datasets

    tokenizer, source = load(name), datasets.Dataset.from_dict(rows)
    peers = {
        "stock": lambda: source.map(
            partial(usual, tokenizer), batched=True, remove_columns=source.column_names
        ),
        "padwise": lambda: padwise.Dataset(source).tokenize(tokenizer, progress=False, **options),
    }
    with one_core():
        seconds, results = timed(peers)
    for column in ("input_ids", "labels"):
        ours = results["padwise"][column]
        assert ours.equals(results["stock"].data[column].cast(ours.type))
    heading(f"{len(source):,} {title}, with {name}")
    report("datasets.map, one core", seconds["stock"], "s")
    report("padwise over it", seconds["stock"] / seconds["padwise"], "x", at_least=5)


def word_labels(texts: list[str]) -> None:
    sentences = (sentence for text in texts for sentence in re.split(r"(?<=\.)\s", text))
    tokens = [words for words in map(WORD.findall, sentences) if 3 <= len(words) <= 60][:SENTENCES]
    rng = np.random.default_rng(0)
    rows = {"tokens": tokens, "ner_tags": [rng.integers(9, size=len(row)) for row in tokens]}
    options = {"is_split_into_words": True, "word_labels": "ner_tags", "max_length": 512}
    for name in ("google-bert/bert-base-cased", "FacebookAI/xlm-roberta-base"):
        compare("sentences with word labels", name, rows, align_labels, column="tokens", **options)


def summaries(texts: list[str]) -> None:
    text, step = " ".join(texts), ARTICLE + SUMMARY
    starts = range(0, ARTICLES * step, step)
    rows = {
        "document": [text[start : start + ARTICLE] for start in starts],
        "summary": [text[start + ARTICLE : start + step] for start in starts],
    }
    options = {"target": "summary", "max_length": 1024, "max_target_length": 128}
    for name in ("google-t5/t5-small", "facebook/bart-large-cnn"):
        compare("articles with summaries", name, rows, add_summaries, column="document", **options)


def lower_case(batch: pa.RecordBatch) -> dict[str, pa.Array]:
    return {"text": pc.utf8_lower(batch["text"])}


def memory_of_map(source: Path, target: Path) -> int:
    data = padwise.Dataset(source)
    with anonymous_growth() as growth:
        rows = len(data.map_batches(lower_case, path=target))
    assert rows == len(data)
    return growth.peak


def memory(texts: list[str], folder: Path) -> None:
    heading("map_batches with a path, from a saved folder")
    peaks, once = [], padwise.Dataset({"text": texts})
    for times in (4, 40):
        source = folder / f"source-{times}"
        padwise.Dataset([once] * times).save(source, progress=False)
        peaks.append(in_new_process(memory_of_map, source, folder / f"mapped-{times}"))
        report(f"anonymous memory added, for {times * len(texts):,} rows", peaks[-1] / 1e6, "MB")
    report("for ten times the rows, over that for one", peaks[1] / peaks[0], "x", at_most=1.25)


def main(folder: Path) -> None:
    texts = documents()
    word_labels(texts)
    summaries(texts)
    memory(texts, folder)
