"""Tokenizes and loads real text the stock way and with padwise, and compares the tensors."""

import time
from collections.abc import Callable
from typing import Any

import datasets
import torch
from torch.utils.data import DataLoader
from transformers import AutoTokenizer, DataCollatorWithPadding

import padwise
from corpus import docstrings

BATCH_SIZE = 64
EPOCHS = 3


def shuffled(data: Any, collate_fn: Callable[..., Any]) -> DataLoader[Any]:
    generator = torch.Generator().manual_seed(0)
    return DataLoader(data, BATCH_SIZE, shuffle=True, generator=generator, collate_fn=collate_fn)


def rows_per_second(loader: DataLoader[Any]) -> float:
    start = time.perf_counter()
    rows = sum(len(batch["input_ids"]) for _ in range(EPOCHS) for batch in loader)
    return rows / (time.perf_counter() - start)


def main() -> None:
    datasets.disable_progress_bars()
    tokenizer = AutoTokenizer.from_pretrained("google-bert/bert-base-uncased")
    texts = datasets.Dataset.from_dict({"text": docstrings()})

    by_stock = texts.map(
        lambda rows: tokenizer(rows["text"], truncation=True, return_token_type_ids=False),
        batched=True,
        remove_columns="text",
    )
    by_padwise = padwise.Dataset(texts).tokenize(tokenizer, max_length=512, progress=False)
    stock = shuffled(by_stock, DataCollatorWithPadding(tokenizer))
    fast = shuffled(by_padwise, padwise.Collator(tokenizer))

    for expected, batch in zip(stock, fast, strict=True):
        torch.testing.assert_close(dict(batch), dict(expected), rtol=0, atol=0)
    print(f"All {len(stock)} batches of {len(texts):,} docstrings are equal.")
    before, after = rows_per_second(stock), rows_per_second(fast)
    print(f"datasets + DataCollatorWithPadding {before:12,.0f} rows a second")
    print(
        f"padwise                            {after:12,.0f} rows a second ({after / before:.0f}x)"
    )


if __name__ == "__main__":
    main()
