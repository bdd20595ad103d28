"""Training batches and whole training runs, with stock collators and with padwise.

Fetch plus collate: shuffled batches of the bert workload from a memory-mapped `datasets.Dataset`,
through a `DataLoader` without workers. The stock collator reads that dataset; its converted form
reads a `padwise.Dataset` over it. Both get the same batches of indices.

Whole runs: `Trainer.train` on the CPU, before and after `speed_up`, for a BERT classifier in two
sizes. The share of a step that collation takes, and so the gain, falls as the model grows.
Throughout, torch has one thread.
"""

import contextlib
import io
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
import transformers
from harness import BERT, SHORT, Workload, in_turns, mapped_dataset, report, token_lists
from torch.utils.data import DataLoader
from trl.trainer.dpo_trainer import DataCollatorForPreference

import padwise

ROWS = 50_000
STOCK_BATCHES = 8
#: So many more that a turn is long enough to time.
FAST_BATCHES = 190


def lists(workload: Workload, seed: int = 0, share: float = 1) -> pa.ListArray:
    return token_lists(ROWS, int(workload.median * share), int(workload.cap * share), seed)


def encoded(workload: Workload) -> dict[str, pa.Array]:
    """The ids and the mask that a tokenizer leaves in a dataset."""
    ids = lists(workload)
    ones = pa.ListArray.from_arrays(ids.offsets, np.ones(len(ids.values), np.int8))
    return {"input_ids": ids, "attention_mask": ones}


def cases(tokenizer: Any) -> Iterator[tuple[str, Any, dict[str, pa.Array]]]:
    language_modeling = partial(transformers.DataCollatorForLanguageModeling, tokenizer)
    t5 = transformers.T5Config(d_model=8, d_ff=8, num_layers=1, decoder_start_token_id=0)
    seq2seq = transformers.DataCollatorForSeq2Seq(
        tokenizer, transformers.T5ForConditionalGeneration(t5)
    )
    columns = encoded(BERT)
    yield "causal", language_modeling(mlm=False), columns
    yield "masked", language_modeling(), columns
    yield "seq2seq", seq2seq, columns | {"labels": lists(BERT, seed=1)}
    yield "flattening", transformers.DataCollatorWithFlattening(), columns
    names = ("prompt_ids", "chosen_ids", "rejected_ids")
    # A prompt and a completion together are as long as a row of the workload.
    halves = {name: lists(BERT, seed, share=0.5) for seed, name in enumerate(names)}
    yield "DPO", DataCollatorForPreference(tokenizer.pad_token_id), halves


def drain(data: Any, collate: Any, batches: list[list[int]]) -> None:
    for _ in DataLoader(data, batch_sampler=batches, collate_fn=collate):
        pass


def collation(folder: Path, tokenizer: Any) -> None:
    order = np.random.default_rng(0).permutation(ROWS)[: FAST_BATCHES * BERT.batch_size]
    batches = order.reshape(FAST_BATCHES, -1).tolist()
    for name, stock, columns in cases(tokenizer):
        data = mapped_dataset(pa.table(columns), folder / f"{name}.arrow")
        fast, converted = padwise.Dataset(data), padwise.hf.convert(stock)
        seconds = in_turns(
            {
                "stock": partial(drain, data, stock, batches[:STOCK_BATCHES]),
                "padwise": partial(drain, fast, converted, batches),
            },
            rounds=3,
        )
        before, after = seconds["stock"] / STOCK_BATCHES, seconds["padwise"] / FAST_BATCHES
        report(f"{name}: stock", before * 1e6, "us/batch")
        report(f"{name}: padwise", after * 1e6, "us/batch")
        report(f"{name}: speed-up", before / after, "x", at_least=50)


def training_run(
    folder: Path, data: Any, tokenizer: Any, width: int, layers: int, steps: int
) -> Any:
    transformers.set_seed(0)
    config = transformers.BertConfig(
        hidden_size=width,
        num_hidden_layers=layers,
        num_attention_heads=max(width // 64, 1),
        intermediate_size=4 * width,
        attention_probs_dropout_prob=0,
    )
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=steps,
        per_device_train_batch_size=SHORT.batch_size,
        save_strategy="no",
        disable_tqdm=True,
        use_cpu=True,
    )
    model = transformers.BertForSequenceClassification(config)
    return transformers.Trainer(model, arguments, train_dataset=data, processing_class=tokenizer)


def quietly(run: Callable[[], object]) -> None:
    with contextlib.redirect_stdout(io.StringIO()):
        run()


def training(folder: Path, tokenizer: Any) -> None:
    table = pa.table(encoded(SHORT) | {"label": np.arange(ROWS) % 2})
    data = mapped_dataset(table, folder / "classes.arrow")
    for name, width, layers, steps in [("tiny", 8, 1, 60), ("small", 128, 2, 8)]:
        build = partial(training_run, folder, data, tokenizer, width, layers, steps)
        trainers = {"stock": build(), "speed_up": padwise.hf.speed_up(build())}
        seconds = in_turns({key: partial(quietly, it.train) for key, it in trainers.items()}, 3)
        for key, taken in seconds.items():
            label = f"{name} BERT ({layers} x {width}), short workload: {key}"
            report(label, steps / taken, "steps/s")


def main(folder: Path) -> None:
    torch.set_num_threads(1)
    tokenizer = transformers.AutoTokenizer.from_pretrained("google-bert/bert-base-uncased")
    collation(folder, tokenizer)
    training(folder, tokenizer)
