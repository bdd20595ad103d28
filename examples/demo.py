"""From a file of raw text to a few training steps, the stock way and with padwise.

It checks that the ids and the losses agree, and prints where the time went.
"""

import json
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

import datasets
import torch
from torch.utils.data import DataLoader
from transformers import AutoModelForSequenceClassification as Classifier
from transformers import AutoTokenizer, BertConfig, DataCollatorWithPadding

import padwise
from corpus import docstrings

BATCH_SIZE, MAX_LENGTH, STEPS = 32, 256, 12
CONFIG = BertConfig(
    hidden_size=128,
    num_hidden_layers=2,
    num_attention_heads=2,
    intermediate_size=512,
    # Dropout draws for padding too, so with it the losses would agree only on average.
    hidden_dropout_prob=0,
    attention_probs_dropout_prob=0,
)


class Run:
    """The batches and losses of one way, and the seconds of each stage."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = {}
        self.batches: list[dict[str, torch.Tensor]] = []
        self.losses: list[float] = []

    @contextmanager
    def timed(self, stage: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.seconds[stage] = time.perf_counter() - start

    def load(self, data: Any, collate_fn: Any) -> None:
        order = torch.Generator().manual_seed(0)
        loader = DataLoader(data, BATCH_SIZE, shuffle=True, generator=order, collate_fn=collate_fn)
        self.batches = [dict(batch) for batch in loader]

    def train(self, model: torch.nn.Module) -> None:
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
        for batch in islice(self.batches, STEPS):
            loss = model(**batch).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            self.losses.append(loss.item())


def new_model() -> torch.nn.Module:
    torch.manual_seed(0)
    return Classifier.from_config(CONFIG)


def the_stock_way(path: Path, tokenizer: Any) -> Run:
    def encode(rows: dict[str, Any]) -> Any:
        limits = {"truncation": True, "max_length": MAX_LENGTH}
        return tokenizer(rows["text"], return_token_type_ids=False, **limits)

    run, model = Run(), new_model()
    with run.timed("read and tokenize"):
        texts = datasets.Dataset.from_json(str(path), cache_dir=str(path.parent))
        data = texts.map(encode, batched=True, remove_columns="text")
    with run.timed("collate an epoch"):
        run.load(data, DataCollatorWithPadding(tokenizer))
    with run.timed(f"train {STEPS} steps"):
        run.train(model)
    return run


def with_padwise(path: Path, tokenizer: Any) -> Run:
    run, model = Run(), new_model()
    with run.timed("read and tokenize"):
        data = padwise.Dataset(path).tokenize(tokenizer, max_length=MAX_LENGTH, progress=False)
    with run.timed("collate an epoch"):
        run.load(data, padwise.Collator(tokenizer))
    with run.timed(f"train {STEPS} steps"):
        run.train(padwise.hf.skip_padding(model))
    return run


def compare(stock: Run, ours: Run) -> None:
    torch.testing.assert_close(ours.batches, stock.batches, rtol=0, atol=0)
    masks = torch.cat([batch["attention_mask"].flatten() for batch in ours.batches])
    padding = 1 - masks.float().mean()
    print(f"The ids of all {len(ours.batches)} batches are equal. They are {padding:.0%} padding.")
    torch.testing.assert_close(ours.losses, stock.losses, rtol=1e-4, atol=0)
    print(f"The losses of all {STEPS} steps agree. The last is {ours.losses[-1]:.4f}.\n")

    rows = {stage: (before, ours.seconds[stage]) for stage, before in stock.seconds.items()}
    rows["in all"] = sum(stock.seconds.values()), sum(ours.seconds.values())
    print(f"{'seconds':<20}{'stock':>8}{'padwise':>9}{'speed':>8}")
    for stage, (before, after) in rows.items():
        print(f"{stage:<20}{before:8.3f}{after:9.3f}{before / after:7.1f}x")
    print("\npadwise's times include checking the tokenizer and the model, which happens once.")


def main() -> None:
    datasets.disable_progress_bars()
    tokenizer = AutoTokenizer.from_pretrained("google-bert/bert-base-uncased")
    rows = [{"text": text, "label": int("return" in text.lower())} for text in docstrings()]
    print(f"Classifying {len(rows):,} docstrings with a small BERT, on the CPU.")
    # torch imports much at its first step, which would count against the way that goes first.
    torch.optim.AdamW(new_model().parameters()).step()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "docstrings.jsonl")
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        compare(the_stock_way(path, tokenizer), with_padwise(path, tokenizer))


if __name__ == "__main__":
    main()
