"""Tokenizes, packs and saves a corpus of any size, in bounded memory.

python examples/prepare_corpus.py "raw/*.jsonl" packed --length 2048
"""

import argparse

import pyarrow as pa
from transformers import AutoTokenizer

import padwise


def prepare(source: str, destination: str, tokenizer_name: str, column: str, length: int) -> None:
    tokenizer = AutoTokenizer.from_pretrained(tokenizer_name)

    def tokenize(batch: pa.RecordBatch) -> dict[str, pa.Array]:
        # Not verbose: it would warn of each document that is longer than the model's context.
        ids = tokenizer(batch[column].to_pylist(), verbose=False)["input_ids"]
        return {"input_ids": pa.array(ids, pa.list_(pa.int32()))}

    documents = padwise.Stream(source, columns=[column], transform=tokenize)
    packs = documents.pack(length, overflow="split", separator=tokenizer.eos_token_id)
    packs.save(destination)
    print(packs.report)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("source", help="a path, glob or URL of Parquet, Arrow or JSON Lines")
    parser.add_argument("destination", help="a folder, for padwise.Dataset or load_from_disk")
    parser.add_argument("--tokenizer", default="openai-community/gpt2")
    parser.add_argument("--column", default="text")
    parser.add_argument("--length", type=int, default=1024)
    given = parser.parse_args()
    prepare(given.source, given.destination, given.tokenizer, given.column, given.length)


if __name__ == "__main__":
    main()
