"""Trains under each framework, unbroken and then from each checkpoint, and says which rows it saw.

As a script, it does so on each of two ranks.
"""

import json
import logging
import sys
import warnings
from pathlib import Path

import lightning
import torch
import transformers
from accelerate import Accelerator, skip_first_batches
from accelerate.state import AcceleratorState, GradientState
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from loading_samples import dataset, row_numbers
from padwise import BatchSampler, Collator, Dataset, Loader, Stream

ROWS, EPOCHS = 36, 3
BUDGET = {"max_tokens": 30, "shuffle": True}
DATA = dataset(ROWS)


def sampled(kind=DataLoader, **options):
    sampler = BatchSampler(DATA.lengths(), **BUDGET)
    return kind(DATA, batch_sampler=sampler, collate_fn=Collator(), **options)


LOADERS = {
    "dataset": lambda: Loader(DATA, **BUDGET),
    "stream": lambda: Loader(Stream(DATA, batch_size=4).shuffle(0, 8), batch_size=3),
    "sampler": sampled,
}


def resume_points(steps_an_epoch):
    """In the middle of the first and of a later epoch, and at the end of each."""
    return [2, steps_an_epoch, steps_an_epoch + 2, 2 * steps_an_epoch]


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.embedding, self.seen, self.validated = torch.nn.Embedding(4000, 1), [], []

    def training_step(self, batch):
        self.seen.append([self.current_epoch, *row_numbers([batch])])
        return self.embedding(batch["input_ids"]).square().mean()

    def validation_step(self, batch):
        self.validated.append(self.current_epoch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


class SaveAlways(lightning.Callback):
    def __init__(self, folder):
        self.folder = folder

    def on_train_batch_end(self, trainer, *_):
        trainer.save_checkpoint(self.folder / f"step-{trainer.global_step}.ckpt")

    def on_validation_end(self, trainer, _):
        trainer.save_checkpoint(self.folder / f"validated-{trainer.global_step}.ckpt")


def under_lightning(make, folder, ranks=1):
    def fit(checkpoint=None):
        at_ends = lightning.pytorch.callbacks.ModelCheckpoint(
            folder, "ended-{step}", save_top_k=-1, auto_insert_metric_name=False
        )
        trainer = lightning.Trainer(
            accelerator="cpu",
            devices=ranks,
            strategy="ddp" if ranks > 1 else "auto",
            max_epochs=EPOCHS,
            num_sanity_val_steps=0,
            callbacks=[] if checkpoint else [SaveAlways(folder), at_ends],
            enable_checkpointing=not checkpoint,
            logger=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        module = Module()
        trainer.fit(module, make(), Loader(dataset(ranks), batch_size=1), ckpt_path=checkpoint)
        return module

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    unbroken = fit()
    steps = len(unbroken.seen) // EPOCHS
    names = [f"step-{step}" for step in resume_points(steps)]
    names += [f"{kind}-{steps}" for kind in ("validated", "ended")]
    resumed = {name: fit(folder / f"{name}.ckpt").seen for name in names}
    return {"unbroken": unbroken.seen, "validated": unbroken.validated, "resumed": resumed}


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.seen = torch.nn.Embedding(4000, 1), []

    def forward(self, input_ids, attention_mask):
        self.seen += row_numbers([{"input_ids": input_ids}])
        return {"loss": self.embedding(input_ids).square().mean()}


def under_trainer(make, folder, ranks=1, steps=None, points=None):
    """A loader without a length needs `steps`."""

    class Trainer(transformers.Trainer):
        def get_train_dataloader(self):
            return self.accelerator.prepare(make())

    def train(checkpoint=None):
        arguments = transformers.TrainingArguments(
            folder,
            num_train_epochs=EPOCHS,
            max_steps=steps or -1,
            save_strategy="no" if checkpoint else "steps",
            save_steps=1,
            use_cpu=True,
            ddp_backend="gloo" if ranks > 1 else None,
            disable_tqdm=True,
            report_to=[],
        )
        model = Model()
        Trainer(model, arguments, train_dataset=DATA).train(checkpoint)
        return model.seen

    unbroken = train()
    points = points or resume_points(len(unbroken) // EPOCHS)
    resumed = {f"step-{step}": train(str(folder / f"checkpoint-{step}")) for step in points}
    return {"unbroken": unbroken, "resumed": resumed}


def forget_accelerator():
    AcceleratorState._reset_state()
    GradientState._reset_state()


def new_accelerator(**options):
    forget_accelerator()
    return Accelerator(cpu=True, **options)


def under_accelerate(make):
    """Resumes as its own examples do, by skipping batches."""
    accelerator = new_accelerator()

    def train(first_epoch=0, skipped=0):
        loader, seen = accelerator.prepare(make()), []
        for epoch in range(first_epoch, EPOCHS):
            loader.set_epoch(epoch)
            is_resumed = epoch == first_epoch and skipped
            seen += row_numbers(skip_first_batches(loader, skipped) if is_resumed else loader)
        return seen

    unbroken = train()
    steps = len(unbroken) // EPOCHS
    resumed = {f"step-{step}": train(*divmod(step, steps)) for step in resume_points(steps)}
    return {"unbroken": unbroken, "resumed": resumed}


def accumulated(kind):
    """Whether each batch of two epochs ends a step, and every row, as the docs gather them."""
    accelerator = new_accelerator(gradient_accumulation_steps=3)
    model = accelerator.prepare(Model())
    loader, steps, rows = Loader(kind(dataset(7)), batch_size=2), [], []
    for batch in (batch for _ in range(2) for batch in loader):
        with accelerator.accumulate(model):
            accelerator.backward(model(**batch)["loss"])
            steps.append(accelerator.sync_gradients)
        rows += accelerator.gather_for_metrics(row_numbers([batch])[0], use_gather_object=True)
    return {"steps": steps, "rows": rows}


def message_of(run):
    """The error that `run` ends in, or else its warnings."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        try:
            run()
        except (TypeError, ValueError) as error:
            return str(error)
    return " ".join(str(each.message) for each in caught)


def fit_once(loader):
    options = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(
        accelerator="cpu", devices=2, strategy="ddp", max_epochs=1, **options
    )
    trainer.fit(Module(), loader)


def packed_stream_under_trainer(folder, **options):
    """The ids and the boundaries of each batch that a default `Trainer` trains on."""
    seen = []

    class PackedModel(Model):
        def forward(self, input_ids, cu_seq_lens_q, **_):
            seen.append([input_ids.flatten().tolist(), cu_seq_lens_q.tolist()])
            return {"loss": self.embedding(input_ids).square().mean()}

    documents = [[row + 1] * (4 - row % 2) for row in range(16)]
    packs = Stream(Dataset({"input_ids": documents})).pack(7)
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=2,
        per_device_train_batch_size=2,
        save_strategy="no",
        use_cpu=True,
        ddp_backend="gloo",
        disable_tqdm=True,
        report_to=[],
        **options,
    )
    transformers.Trainer(PackedModel(), arguments, Collator(), packs).train()
    return seen


def main(folder):
    torch.distributed.init_process_group("gloo")
    results = {}
    for kind, make in LOADERS.items():
        if kind != "sampler":
            results[f"lightning {kind}"] = under_lightning(make, folder / f"lightning-{kind}", 2)
        first_pass = {"steps": 18, "points": [2, 6]} if kind == "stream" else {}
        results[f"trainer {kind}"] = under_trainer(
            make, folder / f"trainer-{kind}", 2, **first_pass
        )
        results[f"accelerate {kind}"] = under_accelerate(make)
    results["lightning sampler"] = message_of(lambda: fit_once(sampled(StatefulDataLoader)))
    whole = DataLoader(Stream(DATA), batch_size=3, collate_fn=Collator())
    results["lightning whole stream"] = message_of(lambda: fit_once(whole))
    results["dispatched packs"] = message_of(lambda: packed_stream_under_trainer(folder / "packs"))
    results["undispatched packs"] = packed_stream_under_trainer(
        folder / "packs", accelerator_config={"dispatch_batches": False}
    )
    results["accumulated dataset"] = accumulated(lambda data: data)
    results["accumulated stream"] = accumulated(Stream)
    (folder / f"{torch.distributed.get_rank()}.json").write_text(json.dumps(results))
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
