"""Tokenizes, packs and saves a corpus of any size, in bounded memory.

python examples/prepare_corpus.py "raw/*.jsonl" packed --length 2048
"""

import argparse

from transformers import AutoTokenizer

import padwise


def prepare(source: str, destination: str, tokenizer_name: str, column: str, length: int) -> None:
    tokenizer = AutoTokenizer.from_pretrained(tokenizer_name)
    if tokenizer.eos_token_id is None:
        raise SystemExit("the tokenizer has no end-of-text token to put between documents")
    documents = padwise.Stream(source, columns=[column]).tokenize(tokenizer, column)
    packs = documents.pack(length, overflow="split", separator=tokenizer.eos_token_id)
    packs.save(destination)
    print(packs.report)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("source", help="a path, glob or URL of files that hold text")
    parser.add_argument("destination", help="a folder, for padwise.Dataset or load_from_disk")
    parser.add_argument("--tokenizer", default="openai-community/gpt2")
    parser.add_argument("--column", default="text")
    parser.add_argument("--length", type=int, default=1024)
    given = parser.parse_args()
    prepare(given.source, given.destination, given.tokenizer, given.column, given.length)


if __name__ == "__main__":
    main()
