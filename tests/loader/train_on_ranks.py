"""Run on each of two ranks: trains a tiny model on each kind of loader, and writes what it saw."""

import json
import sys
import warnings
from pathlib import Path

import torch
from accelerate import Accelerator, DataLoaderConfiguration
from torch.utils.data import DataLoader

from loading_samples import dataset, row_numbers
from padwise import BatchSampler, Collator, Loader, Stream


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

    results["resume"] = resumed_stream(folder)
    try:
        list(Loader(Stream(folder / "many", transform=fail_on_rank_1), batch_size=2))
    except (RuntimeError, ZeroDivisionError) as error:
        results["failure"] = repr(error)
    (folder / f"{accelerator.process_index}.json").write_text(json.dumps(results))
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
