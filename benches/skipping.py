"""Whole training runs with and without `skip_padding`, on a GPU if there is one.

The text is the standard library's docstrings, in a vocabulary of 4,096 learned from them, cut to
256 tokens. Models have four layers of width 256, and batches 32 rows. Each peer is a new trainer
with the same seed. What is timed is `speed_up` or `skip_padding`, its checks included, and then
`train()` or `predict()`. Dropout is off, so that the losses can be compared.

The limit is a stock run on as many real tokens in as many rows, all of one length. The peers that
change the batches get what they need to work: `group_by_length` an epoch four times as long, since
it sorts a quarter of the data at a time, and `batch_rebalance` steps of four accumulated batches.
Their times are scaled to the same number of real tokens.
"""

import contextlib
import io
import math
import os
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import torch
import transformers
import trl
from harness import anonymous_growth, heading, in_new_process, in_turns, report

import padwise
from corpus import docstrings

ON_GPU = torch.cuda.is_available()
DEVICE = torch.cuda.get_device_name() if ON_GPU else "the CPU"
BATCH_SIZE, MAX_LENGTH, VOCABULARY = 32, 256, 4096
STEPS = 48 if ON_GPU else 6
ROWS = STEPS * BATCH_SIZE
PRETRAINED = "distilbert/distilbert-base-uncased"
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 256,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "intermediate_size": 1024,
    "pad_token_id": 0,
}
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}


@cache
def tokenizer() -> Any:
    bert = transformers.AutoTokenizer.from_pretrained("google-bert/bert-base-uncased")
    learned = bert.train_new_from_iterator([docstrings()], VOCABULARY, show_progress=False)
    learned.model_max_length, learned.eos_token = MAX_LENGTH, learned.sep_token
    return learned


@dataclass(frozen=True)
class Setup:
    folder: Path
    #: Whether the tokens of the texts are dealt into rows of one length.
    equal_rows: bool = False
    sampling: str = "random"
    rows: int = ROWS
    accumulation: int = 1

    def texts(self, seed: int = 0) -> list[str]:
        chosen = np.random.default_rng(seed).permutation(len(docstrings()))[: self.rows]
        return [docstrings()[index] for index in chosen]

    def ids(self, encode: Any, seed: int = 0, max_length: int = MAX_LENGTH) -> list[list[int]]:
        ids = encode(self.texts(seed), truncation=True, max_length=max_length)["input_ids"]
        if not self.equal_rows:
            return ids
        tokens = np.concatenate(ids)
        return np.resize(tokens, (len(ids), round(len(tokens) / len(ids)))).tolist()

    def tokens(self) -> int:
        return sum(map(len, self.ids(tokenizer())))

    def arguments(self, kind: Any = transformers.TrainingArguments, **more: Any) -> Any:
        transformers.set_seed(0)
        return kind(
            str(self.folder),
            num_train_epochs=1,
            per_device_train_batch_size=BATCH_SIZE // self.accumulation,
            gradient_accumulation_steps=self.accumulation,
            per_device_eval_batch_size=BATCH_SIZE,
            train_sampling_strategy=self.sampling,
            save_strategy="no",
            logging_strategy="no",
            disable_tqdm=True,
            use_cpu=not ON_GPU,
            bf16=False,
            gradient_checkpointing=False,
            **more,
        )


def table(**columns: Any) -> Any:
    return datasets.Dataset.from_dict(columns)


def llama() -> Any:
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES, use_cache=False))


def classifier(setup: Setup, dropout: bool = False) -> Any:
    ids, arguments = setup.ids(tokenizer()), setup.arguments()
    config = transformers.BertConfig(**SIZES, **({} if dropout else NO_DROPOUT))
    data = table(input_ids=ids, label=[len(row) % 2 for row in ids])
    model = transformers.BertForSequenceClassification(config)
    return transformers.Trainer(model, arguments, train_dataset=data, processing_class=tokenizer())


def pretrained(setup: Setup) -> Any:
    own = transformers.AutoTokenizer.from_pretrained(PRETRAINED)
    ids, arguments = replace(setup, rows=setup.rows // 2).ids(own), setup.arguments()
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        PRETRAINED, dropout=0.0, attention_dropout=0.0, seq_classif_dropout=0.0
    )
    data = table(input_ids=ids, label=[len(row) % 2 for row in ids])
    return transformers.Trainer(model, arguments, train_dataset=data, processing_class=own)


def causal(setup: Setup) -> Any:
    data, arguments = table(input_ids=setup.ids(tokenizer())), setup.arguments()
    collator = transformers.DataCollatorForLanguageModeling(tokenizer(), mlm=False)
    return transformers.Trainer(llama(), arguments, collator, data)


def masked(setup: Setup) -> Any:
    data, arguments = table(input_ids=setup.ids(tokenizer())), setup.arguments()
    model = transformers.BertForMaskedLM(transformers.BertConfig(**SIZES, **NO_DROPOUT))
    collator = transformers.DataCollatorForLanguageModeling(tokenizer())
    return transformers.Trainer(model, arguments, collator, data)


def sft(setup: Setup, **options: Any) -> Any:
    data = table(input_ids=setup.ids(tokenizer()))
    arguments = setup.arguments(trl.SFTConfig, max_length=None, **options)
    return trl.SFTTrainer(llama(), arguments, train_dataset=data, processing_class=tokenizer())


def dpo(setup: Setup) -> Any:
    """Each pair is two rows, so a step has half as many pairs as the others have rows."""
    setup = replace(setup, rows=setup.rows // 2)
    prompts, chosen, rejected = (
        tokenizer().batch_decode(setup.ids(tokenizer(), seed, length), skip_special_tokens=True)
        for seed, length in enumerate((16, MAX_LENGTH - 16, MAX_LENGTH - 16))
    )
    arguments = setup.arguments(trl.DPOConfig, max_length=MAX_LENGTH)
    arguments.per_device_train_batch_size //= 2
    data = table(prompt=[f"{it} " for it in prompts], chosen=chosen, rejected=rejected)
    return trl.DPOTrainer(
        llama(), llama(), arguments, train_dataset=data, processing_class=tokenizer()
    )


def contrastive(setup: Setup) -> Any:
    import sentence_transformers as st
    from sentence_transformers.sentence_transformer import losses

    arguments = setup.arguments(st.SentenceTransformerTrainingArguments)
    folder = setup.folder / "encoder"
    transformers.BertModel(transformers.BertConfig(**SIZES, **NO_DROPOUT)).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    model = st.SentenceTransformer(str(folder), device="cuda" if ON_GPU else "cpu")
    anchors, positives = (
        tokenizer().batch_decode(
            replace(setup, rows=setup.rows // 2).ids(tokenizer(), seed), skip_special_tokens=True
        )
        for seed in range(2)
    )
    data, loss = (
        table(anchor=anchors, positive=positives),
        losses.MultipleNegativesRankingLoss(model),
    )
    return st.SentenceTransformerTrainer(model, arguments, data, loss=loss)


def train(trainer: Any) -> float:
    return trainer.train().training_loss


def predict(trainer: Any) -> float:
    return trainer.predict(trainer.train_dataset).metrics["test_loss"]


def speed_up(trainer: Any) -> None:
    padwise.hf.speed_up(trainer, skip_padding=True)


def skip_padding(trainer: Any) -> None:
    padwise.hf.skip_padding(trainer.model)


@dataclass(frozen=True)
class Case:
    name: str
    build: Callable[[Setup], Any]
    target: float | None
    run: Callable[[Any], float] = train
    change: Callable[[Any], None] = speed_up
    #: Whether to run the trainer's ways of sampling by length too.
    has_samplers: bool = False


CASES = (
    Case("classifier", classifier, 3, has_samplers=True),
    Case("classifier, predict", classifier, 3, run=predict),
    Case("classifier with dropout", partial(classifier, dropout=True), 3),
    Case("causal", causal, 2.8, has_samplers=True),
    Case("SFT", sft, 2.8),
    Case("contrastive", contrastive, 3, change=skip_padding),
    Case("contrastive, under speed_up", contrastive, None),
    Case("DPO", dpo, 2),
    Case("masked", masked, 1.5),
    Case("pretrained DistilBERT", pretrained, None),
)


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        yield


class Peer:
    def __init__(self, case: Case, build: Callable[[], Any], changed: bool = False) -> None:
        self.case, self.build, self.changed = case, build, changed

    def prepare(self) -> None:
        with quiet():
            self.trainer = self.build()

    def __call__(self) -> None:
        start = time.perf_counter()
        with quiet():
            if self.changed:
                self.case.change(self.trainer)
            self.loss = self.case.run(self.trainer)
        self.seconds = time.perf_counter() - start


def race(peers: dict[str, Peer], rounds: int = 3, **options: float) -> dict[str, float]:
    return in_turns(peers, rounds, before=lambda name: peers[name].prepare(), **options)


def peak_bytes(case: Case, setup: Setup, changed: bool) -> int:
    peer = Peer(case, partial(case.build, setup), changed)
    peer.prepare()
    with anonymous_growth() as growth:
        peer()
    return torch.cuda.max_memory_allocated() if ON_GPU else growth.peak


def padding_share(trainer: Any) -> float:
    batches = list(trainer.get_train_dataloader())
    masks = [
        it for batch in batches for name, it in batch.items() if name.endswith("attention_mask")
    ]
    return 1 - sum(int(it.sum()) for it in masks) / sum(it.numel() for it in masks)


def measure(case: Case, setup: Setup) -> None:
    build = partial(case.build, setup)
    peers = {"stock": Peer(case, build), "padwise": Peer(case, build, changed=True)}
    peers["the limit"] = Peer(case, partial(case.build, replace(setup, equal_rows=True)))
    samplers = [
        replace(setup, sampling="group_by_length", rows=4 * ROWS),
        replace(setup, sampling="batch_rebalance", accumulation=4),
    ]
    samplers = samplers if case.has_samplers else []
    peers |= {it.sampling: Peer(case, partial(case.build, it)) for it in samplers}
    if case.build is sft:
        peers["padding_free"] = Peer(case, partial(build, padding_free=True))
    seconds = race(peers)
    for other in samplers:
        seconds[other.sampling] *= setup.tokens() / other.tokens()

    heading(f"{case.name}, on {DEVICE}")
    report("padding in the stock batches", 100 * padding_share(peers["stock"].trainer), "%")
    report("stock", seconds["stock"], "s")
    for name in list(peers)[1:]:
        target = case.target if name == "padwise" else None
        report(f"{name}, over stock", seconds["stock"] / seconds[name], "x", at_least=target)
    if "padding_free" in peers:
        speed = seconds["padding_free"] / seconds["padwise"]
        report("padwise, over padding_free", speed, "x", at_least=1)
    report("padwise, of the limit", 100 * seconds["the limit"] / seconds["padwise"], "%")
    if "dropout" not in case.name:
        difference = abs(peers["padwise"].loss / peers["stock"].loss - 1)
        report("difference of the mean losses", 1e6 * difference, "ppm", at_most=100)
    short = replace(setup, rows=2 * BATCH_SIZE)
    before, after = (in_new_process(peak_bytes, case, short, changed) for changed in (False, True))
    report("peak memory: stock", before / 2**20, "MiB")
    report("peak memory: padwise", after / 2**20, "MiB")


def nothing_to_save(setup: Setup) -> None:
    heading(f"rows of equal length, on {DEVICE}")
    for case in (it for it in CASES if it.name in ("classifier", "causal")):
        build = partial(case.build, replace(setup, equal_rows=True, rows=2 * ROWS))
        peers = {"stock": Peer(case, build), "padwise": Peer(case, build, changed=True)}
        seconds = race(peers, rounds=5, enough=math.inf)
        report(
            f"{case.name}, over stock", seconds["stock"] / seconds["padwise"], "x", at_least=0.97
        )


def main(folder: Path) -> None:
    """`CASES="causal;SFT;equal"` runs some of them."""
    chosen = os.environ.get("CASES")
    for case in CASES:
        if not chosen or case.name in chosen.split(";"):
            measure(case, Setup(folder))
    if not chosen or "equal" in chosen.split(";"):
        nothing_to_save(Setup(folder))
