"""Whole `train()` runs of TRL's trainers with and without `speed_up`, on a GPU if there is one.

The model is the Llama of sharing.py, and a step has 8 rows. Texts are random words, each of which
is one token, and lengths are log-normal around the medians that a case names. What is timed is
`speed_up` with its checks, and then `train()`.
"""

import os
import time
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
import transformers
import trl
from harness import heading, report
from sharing import llama
from skipping import (
    DEVICE,
    ON_GPU,
    SIZES,
    VOCABULARY,
    Case,
    Peer,
    Setup,
    padding_share,
    race,
    table,
)

STEPS, ROWS, LARGE_VOCABULARY = 48 if ON_GPU else 10, 8, 32_000


@cache
def tokenizer(size: int = VOCABULARY) -> Any:
    words = {f"w{number}": number for number in range(size)}
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="w2"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    special = {"pad_token": "w0", "eos_token": "w1", "bos_token": "w2"}
    named = {name: tokenizers.AddedToken(word, single_word=True) for name, word in special.items()}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, **named)


def texts(count: int, median: int, seed: int, size: int = VOCABULARY, sigma: float = 0.4) -> Any:
    rng = np.random.default_rng(seed)
    lengths = np.maximum(2, np.rint(median * rng.lognormal(0, sigma, count))).astype(int)
    return [
        "".join(f" w{word}" for word in rng.integers(3, size, length)) + " " for length in lengths
    ]


def arguments(setup: Setup, kind: Any, rows: int = ROWS, **more: Any) -> Any:
    made = setup.arguments(kind, max_steps=STEPS, **more)
    made.per_device_train_batch_size = rows
    return made


def pairs() -> Any:
    count = STEPS * ROWS // 2
    return table(
        prompt=texts(count, 200, 0), chosen=texts(count, 60, 1), rejected=texts(count, 60, 2)
    )


def dpo(setup: Setup) -> Any:
    settings = arguments(setup, trl.DPOConfig, ROWS // 2, max_length=None)
    return trl.DPOTrainer(
        llama(), llama(), settings, train_dataset=pairs(), processing_class=tokenizer()
    )


def reward(setup: Setup) -> Any:
    settings = arguments(setup, trl.RewardConfig, ROWS // 2, max_length=None)
    config = transformers.LlamaConfig(**SIZES, num_labels=1, use_cache=False)
    model = transformers.LlamaForSequenceClassification(config)
    return trl.RewardTrainer(model, settings, train_dataset=pairs(), processing_class=tokenizer())


def system_prompt(setup: Setup, **options: Any) -> Any:
    size, count = LARGE_VOCABULARY, STEPS * ROWS
    [system] = texts(1, 200, 0, size, sigma=0)
    prompts = [system + question for question in texts(count, 40, 1, size)]
    data = table(prompt=prompts, completion=texts(count, 40, 2, size))
    settings = arguments(setup, trl.SFTConfig, max_length=None, **options)
    model = llama(vocab_size=size)
    return trl.SFTTrainer(model, settings, train_dataset=data, processing_class=tokenizer(size))


def ordinary(setup: Setup, **options: Any) -> Any:
    data = table(text=texts(STEPS * ROWS, 200, 0))
    settings = arguments(setup, trl.SFTConfig, max_length=None, **options)
    return trl.SFTTrainer(llama(), settings, train_dataset=data, processing_class=tokenizer())


class TimedGRPO(trl.GRPOTrainer):
    seconds_generating = 0.0

    def _generate(self, *args: Any, **kwargs: Any) -> Any:
        start = time.perf_counter()
        completions = super()._generate(*args, **kwargs)
        self.seconds_generating += time.perf_counter() - start
        return completions


def grpo(setup: Setup) -> Any:
    def first_word(completion_ids: list[list[int]], **_: Any) -> list[float]:
        return [ids[0] / VOCABULARY for ids in completion_ids]

    settings = arguments(
        setup,
        trl.GRPOConfig,
        num_generations=ROWS,
        max_completion_length=80,
        generation_kwargs={"use_cache": True},
    )
    data = table(prompt=texts(STEPS, 300, 0, sigma=0))
    return TimedGRPO(llama(), first_word, settings, data, processing_class=tokenizer())


CASES = {
    "DPO": Case("DPO, with prompts of 200 and answers of 60", dpo, 2),
    "SFT": Case("SFT on answers, after a system prompt of 200, with 32,000 ids", system_prompt, 3),
    "Reward": Case("Reward, on DPO's pairs", reward, None),
    "GRPO": Case("GRPO, with 8 completions of 80 for a prompt of 300", grpo, None),
    "ordinary": Case("SFT on rows of 200 that share nothing", ordinary, None),
}


def measure(case: Case, setup: Setup) -> None:
    build: Callable[..., Any] = partial(case.build, setup)
    peers = {"stock": Peer(case, build), "padwise": Peer(case, build, changed=True)}
    if case.build in (system_prompt, ordinary):
        peers["padding_free"] = Peer(case, partial(build, padding_free=True))
    seconds = race(peers)

    heading(f"{case.name}, on {DEVICE}")
    stock, own = peers["stock"], peers["padwise"]
    report("stock", seconds["stock"], "s")
    for name in list(peers)[1:]:
        target = case.target if name == "padwise" else None
        report(f"{name}, over stock", seconds["stock"] / seconds[name], "x", at_least=target)
    if case.build is grpo:
        before, after = (peer.seconds - peer.trainer.seconds_generating for peer in (stock, own))
        report("padwise, over stock, without generation, in the last turn", before / after, "x")
    else:
        report("padding in the stock batches", 100 * padding_share(stock.trainer), "%")
        report(
            "difference of the mean losses",
            1e6 * abs(own.loss / stock.loss - 1),
            "ppm",
            at_most=100,
        )


def main(folder: Path) -> None:
    """`CASES="DPO;ordinary"` runs some of them."""
    chosen = os.environ.get("CASES")
    for name, case in CASES.items():
        if not chosen or name in chosen.split(";"):
            measure(case, Setup(folder))
