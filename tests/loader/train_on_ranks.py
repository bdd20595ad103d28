"""Run on each of two ranks: trains a tiny model on each kind of loader, and writes what it saw."""

import copy
import json
import sys
import warnings
from pathlib import Path

import torch
from accelerate import Accelerator, DataLoaderConfiguration, skip_first_batches
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader

from loading_samples import dataset, row_numbers
from padwise import BatchSampler, Collator, Dataset, Loader, Stream


def train(loader, wrap, epochs=1):
    torch.manual_seed(0)
    model = wrap(torch.nn.Embedding(4000, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    seen = []
    with warnings.catch_warnings(record=True, action="always") as caught:
        for _ in range(epochs):
            seen.append([])
            for batch in loader:
                optimizer.zero_grad()
                model(batch["input_ids"]).square().mean().backward()
                optimizer.step()
                seen[-1] += row_numbers([batch])
    return {
        "epochs": seen,
        "weights": next(model.parameters()).sum().item(),
        "left over": any("left over" in str(each.message) for each in caught),
    }


def fail_on_rank_1(batch):
    if torch.distributed.get_rank() == 1:
        raise ZeroDivisionError
    return batch


def resumed_stream(folder):
    def make():
        return Loader(Stream(folder / "many").shuffle(0, 8), batch_size=2)

    unbroken, resumed = make(), make()
    steps = [(row_numbers([batch])[0], unbroken.state_dict()) for batch in unbroken]
    resumed.load_state_dict(steps[2][1])
    return {"unbroken": [rows for rows, _ in steps], "rest": row_numbers(resumed)}


def skipped_while_accumulating(accelerator):
    """The loader then reads one batch ahead, so it counts the rest before the last is built."""
    accelerator.gradient_accumulation_steps = 2
    with warnings.catch_warnings(action="ignore"):
        rest = list(skip_first_batches(Loader(Stream(dataset(9)), batch_size=1), 1))
    accelerator.gradient_accumulation_steps = 1
    return [batch and row_numbers([batch])[0] for batch in rest]


def token_loss(model, batch):
    """The summed loss of a causal model that sees one token."""
    logits = model(batch["input_ids"][:, :-1] % 16).transpose(1, 2)
    labels = batch["labels"][:, 1:]
    return cross_entropy(logits, torch.where(labels < 0, labels, labels % 16), reduction="sum")


def accumulated(data):
    """For each step, how far its gradient is from that of one batch with all its rows."""
    torch.manual_seed(0)
    whole, collator = torch.nn.Embedding(16, 16), Collator(objective="causal")
    model = torch.nn.parallel.DistributedDataParallel(copy.deepcopy(whole))
    errors, seen = [], []
    for batches, targets in Loader(data, collator, max_tokens=40).steps(3):
        model.zero_grad()
        for batch in batches:
            (token_loss(model, batch) * 2 / targets).backward()
        own = [
            ids[mask == 1].tolist()
            for batch in batches
            for ids, mask in zip(batch["input_ids"], batch["attention_mask"], strict=True)
        ]
        torch.distributed.all_gather_object(both := [None, None], own)
        large = collator({"input_ids": both[0] + both[1]})
        whole.zero_grad()
        (token_loss(whole, large) / (large["labels"][:, 1:] != -100).sum()).backward()
        errors.append(float((model.module.weight.grad - whole.weight.grad).abs().max()))
        seen += own
    return {"errors": errors, "rows": len(seen)}


def refusal_of_steps(accumulate=1, **options):
    try:
        next(
            Loader(dataset(8), Collator(objective="causal"), batch_size=1, **options).steps(
                accumulate
            )
        )
    except ValueError as error:
        return str(error)


def main(folder):
    made_early = Loader(dataset(23), max_tokens=20, shuffle=True)
    torch.distributed.init_process_group("gloo")
    configuration = DataLoaderConfiguration(dispatch_batches=False)
    accelerator = Accelerator(cpu=True, dataloader_config=configuration)
    results = {}
    wrappers = {"ddp": torch.nn.parallel.DistributedDataParallel, "accelerate": accelerator.prepare}
    for name, wrap in wrappers.items():
        uneven = Loader(Stream(dataset(9)), batch_size=1)
        if name == "accelerate":
            uneven = accelerator.prepare(uneven)
        results[f"{name} dataset"] = train(made_early, wrap, epochs=2)
        results[f"{name} stream"] = train(uneven, wrap, epochs=2)

    for workers in (0, 3):
        data, options = dataset(24), {"collate_fn": Collator(), "num_workers": workers}
        sampler = BatchSampler(data.lengths(), batch_size=2, group_by_length=True)
        for name, loader in {
            "sampler": DataLoader(data, batch_sampler=sampler, **options),
            "stream": DataLoader(Stream(folder / "24"), batch_size=2, **options),
        }.items():
            prepared = accelerator.prepare(loader)
            results[f"prepared {name} {workers}"] = train(prepared, accelerator.prepare, epochs=2)

    skewed = Dataset({"input_ids": [[*range(row, row + 2 + row**2 % 37)] for row in range(60)]})
    results["steps"] = accumulated(skewed)
    results["steps of a stream"] = accumulated(
        Stream({"input_ids": [[5, 6 + row % 9, 7] * 6 for row in range(40)]})
    )
    results["refused steps"] = [
        refusal_of_steps(accelerator.process_index + 1),
        refusal_of_steps(even_batches=False),
        refusal_of_steps(world_size=1),
    ]
    results["resume"] = resumed_stream(folder)
    results["skipped"] = skipped_while_accumulating(accelerator)
    try:
        list(Loader(Stream(folder / "many", transform=fail_on_rank_1), batch_size=2))
    except (RuntimeError, ZeroDivisionError) as error:
        results["failure"] = repr(error)
    (folder / f"{accelerator.process_index}.json").write_text(json.dumps(results))
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
