"""Warm training steps on batches that repeat a prompt or are packed, on a GPU if there is one.

The model is a Llama with four layers of width 256 and 4,096 ids. Lengths are log-normal around the
medians that a case names, and only the answers are targets. A step is a forward and a backward
pass. The limit is a stock step on as many distinct tokens, in equal rows of about 32.
"""

import copy
import math
import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import peft
import torch
import transformers
from harness import heading, in_turns, report
from skipping import DEVICE, ON_GPU, SIZES, VOCABULARY

import padwise

BATCHES, ROWS, LIMIT_WIDTH = 4, 8, 32
PLACE = "cuda" if ON_GPU else "cpu"

Batch = dict[str, Any]


def text(rng: np.random.Generator, median: int) -> list[int]:
    length = max(2, round(median * rng.lognormal(0, 0.4)))
    return rng.integers(1, VOCABULARY, length).tolist()


def answered(prompts: Sequence[list[int]], answers: Sequence[list[int]]) -> Batch:
    pairs = list(zip(prompts, answers, strict=True))
    rows = {
        "input_ids": [prompt + answer for prompt, answer in pairs],
        "completion_mask": [[0] * len(prompt) + [1] * len(answer) for prompt, answer in pairs],
    }
    return padwise.pad_batch(rows, objective="causal")


def system_prompt(rng: np.random.Generator) -> Batch:
    system = rng.integers(1, VOCABULARY, 200).tolist()
    return answered(
        [system + text(rng, 40) for _ in range(ROWS)], [text(rng, 40) for _ in range(ROWS)]
    )


def completions(rng: np.random.Generator) -> Batch:
    prompt = rng.integers(1, VOCABULARY, 300).tolist()
    return answered([prompt] * ROWS, [text(rng, 80) for _ in range(ROWS)])


def one_pack(rng: np.random.Generator) -> Batch:
    documents = padwise.Dataset({"input_ids": [text(rng, 150) for _ in range(60)]})
    packs = documents.pack(4096, strategy="concat", boundaries=True)
    return padwise.pad_batch(packs, [0], objective="causal")


def equal_rows(rng: np.random.Generator, tokens: int = 2048, width: int = 128) -> Batch:
    rows = round(tokens / width)
    return padwise.pad_batch(
        {"input_ids": rng.integers(1, VOCABULARY, (rows, round(tokens / rows)))}, objective="causal"
    )


CASES: dict[str, tuple[Callable[[np.random.Generator], Batch], float]] = {
    "8 rows of one system prompt of 200, + 40 + 40": (system_prompt, 2.5),
    "8 completions of 80 for one prompt of 300": (completions, 2.5),
    "one pack of 4,096": (one_pack, 2),
    "rows of equal length with nothing shared": (equal_rows, 0.98),
}


def distinct_tokens(batch: Batch) -> int:
    if "attention_mask" not in batch:
        return batch["input_ids"].numel()
    pairs = zip(batch["input_ids"].tolist(), batch["attention_mask"].sum(1).tolist(), strict=True)
    return len({tuple(ids[: end + 1]) for ids, length in pairs for end in range(length)})


def steps(model: Any, batches: Sequence[Batch]) -> None:
    for batch in batches:
        model.zero_grad()
        model(**batch).loss.backward()
    if ON_GPU:
        torch.cuda.synchronize()


def llama(**changes: int) -> Any:
    transformers.set_seed(0)
    config = transformers.LlamaConfig(
        **SIZES | changes, max_position_embeddings=4096, use_cache=False
    )
    return transformers.LlamaForCausalLM(config).to(PLACE)


def measure(name: str, make: Callable[[np.random.Generator], Batch], target: float) -> None:
    rng, stock = np.random.default_rng(0), llama()
    batches = [make(rng).to(PLACE) for _ in range(BATCHES)]
    short = [equal_rows(rng, distinct_tokens(own), LIMIT_WIDTH).to(PLACE) for own in batches]
    peers = {
        "stock": partial(steps, stock, batches),
        "padwise": partial(steps, padwise.hf.skip_padding(copy.deepcopy(stock)), batches),
        "the limit": partial(steps, stock, short),
    }
    in_turns(peers, rounds=1)
    # Telling two peers apart that are nearly level takes more turns.
    seconds = in_turns(peers, rounds=9, enough=math.inf) if target < 1 else in_turns(peers)
    heading(f"{name}, on {DEVICE}")
    report("a stock step", seconds["stock"] / BATCHES, "s")
    report("padwise, over stock", seconds["stock"] / seconds["padwise"], "x", at_least=target)
    report("the limit, over stock", seconds["stock"] / seconds["the limit"], "x")
    report("padwise, of the limit", 100 * seconds["the limit"] / seconds["padwise"], "%")


def time_before_the_first_kernel() -> None:
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear")
    model = peft.get_peft_model(
        llama(num_hidden_layers=32, hidden_size=16, intermediate_size=16), config
    )
    batch, waits = system_prompt(np.random.default_rng(0)).to(PLACE), []
    embedding = padwise.hf.skip_padding(model).get_input_embeddings()
    embedding.register_forward_pre_hook(lambda *_: waits.append(time.perf_counter() - start))
    for _ in range(15):
        start = time.perf_counter()
        model(**batch)
    heading("LoRA on 32 layers")
    report("Python before the first kernel", 1e3 * statistics.median(waits), "ms", at_most=2)


def main(folder: Path) -> None:
    for name, (make, target) in CASES.items():
        measure(name, make, target)
    time_before_the_first_kernel()
