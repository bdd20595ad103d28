"""Run on each of two ranks: loaders that disagree, and ranks that come late or not at all."""

import itertools
import json
import sys
from pathlib import Path
from unittest import mock

import datasets
from accelerate import Accelerator
from torch import distributed
from torch.distributed import checkpoint
from torch.utils.data import DataLoader
from tqdm import tqdm

from loading_samples import dataset, documents, flat, row_numbers
from padwise import BatchSampler, Collator, Loader, Stream
from padwise._loader import meeting

DATA = dataset(40)


def loader(data=DATA, **options):
    return Loader(data, **{"batch_size": 4, **options})


def outcome(batches):
    """Returns the rows that were handed out, and the message of any error after them."""
    rows = []
    try:
        for batch in batches:
            rows += row_numbers([batch])[0]
    except ValueError as error:
        return {"rows": rows, "error": str(error)}
    return {"rows": rows, "error": None}


def in_epoch(made, epoch):
    made.set_epoch(epoch)
    return made


def resumed(data, is_loaded):
    made = loader(data)
    list(itertools.islice(made, 2))
    state = made.state_dict()
    made.set_epoch(0)
    if is_loaded:
        made.load_state_dict(state)
    return made


def cases(rank, accelerator):
    iterable = datasets.Dataset.from_dict({"input_ids": documents(40)}).to_iterable_dataset(4)
    sampler = BatchSampler(DATA.lengths(), batch_size=4, shuffle=True, seed=rank)
    return {
        "shard": loader(DATA.shard(2, rank)),
        "shard with a rank": loader(DATA.shard(2, rank), rank=rank, world_size=2),
        "shard with one progress bar": (iter if rank else tqdm)(loader(DATA.shard(2, rank))),
        "shuffled data": loader(DATA.shuffle(rank)),
        "seed": loader(shuffle=True, seed=rank),
        "epoch": in_epoch(loader(group_by_length=True), rank),
        "batch size": loader(batch_size=4 + rank),
        "one state": resumed(DATA, rank),
        "stream of a shard": loader(Stream(DATA.shard(2, rank))),
        "stream seed": loader(Stream(DATA), shuffle=True, seed=rank, even_batches=False),
        "one stream state": resumed(Stream(DATA), rank),
        "iterable seed": loader(Stream(iterable.shuffle(seed=rank))),
        "sampler": accelerator.prepare(
            DataLoader(DATA, batch_sampler=sampler, collate_fn=Collator())
        ),
        "unused seed": loader(seed=rank),
        "unused epoch": in_epoch(loader(), rank),
        "meant shard": loader(DATA.shard(2, rank), world_size=1),
        "same iterable seed": loader(Stream(iterable.shuffle(seed=1))),
    }


def after_rank_0_alone(rank, data):
    """Rank 0 looks at a batch, and evaluates by itself, before both train."""
    train = loader(data, shuffle=True)
    if rank == 0:
        with mock.patch.object(meeting, "_SECONDS_TO_WAIT", 0):
            next(iter(train))
            list(loader(type(data)(dataset(24))))
    distributed.barrier()
    return {"next epoch": outcome(train), "set epoch": outcome(in_epoch(train, 0))}


def with_rank_1_late(rank, made):
    """Rank 1 begins only after rank 0 has its first batch. From then on they wait at each step."""

    def steps():
        if rank == 1:
            distributed.barrier()
        for step, batch in enumerate(made):
            if rank == 0 and step == 0:
                distributed.barrier()
            yield batch
            distributed.barrier()

    with mock.patch.object(meeting, "_SECONDS_TO_WAIT", 0):
        return outcome(steps())


def in_different_loops(rank, made):
    def steps():
        for batch in made:
            yield batch
            distributed.barrier()

    with mock.patch.object(meeting, "_SECONDS_TO_WAIT", 0):
        if rank == 0:
            return outcome(steps())
        return outcome(steps())


def late_and_different(rank):
    batches = iter(loader(DATA.shard(2, rank)))
    results = []
    with mock.patch.object(meeting, "_SECONDS_TO_WAIT", 0):
        for turn in (0, 1, 0):
            if rank == turn:
                results.append(outcome(itertools.islice(batches, 1)))
            distributed.barrier()
    return results[-1]


def through_checkpoint(data, folder):
    saved, new = (loader(data, shuffle=True) for _ in range(2))
    first = row_numbers(itertools.islice(saved, 3))
    checkpoint.save({"loader": saved}, checkpoint_id=folder)
    checkpoint.load({"loader": new}, checkpoint_id=folder)
    return {"rows": flat(first + row_numbers(new)), "error": None}


def main(folder):
    distributed.init_process_group("gloo")
    rank = distributed.get_rank()
    meeting._SECONDS_TO_WAIT = 200
    results = {name: outcome(made) for name, made in cases(rank, Accelerator(cpu=True)).items()}
    for name, data in {"dataset": DATA, "stream": Stream(DATA, batch_size=3)}.items():
        for step, result in after_rank_0_alone(rank, data).items():
            results[f"{name} {step}"] = result
        results[f"{name} checkpoint"] = through_checkpoint(data, folder / name)
    results["late"] = with_rank_1_late(rank, loader(Stream(dataset(9)), batch_size=1))
    results["loops"] = in_different_loops(rank, loader(Stream(dataset(41)), batch_size=1))
    results["late and different"] = late_and_different(rank)
    (folder / f"{rank}.json").write_text(json.dumps(results))
    distributed.barrier()
    distributed.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
