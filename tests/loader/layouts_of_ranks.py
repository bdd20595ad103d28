"""Run on four ranks: two share the data, and each has a second pipeline or tensor-parallel rank."""

import datetime
import json
import sys
import warnings
from pathlib import Path

import torch
from torch import distributed
from torch.utils.data import DataLoader

from loading_samples import dataset, flat, row_numbers
from padwise import Collator, Loader, MaskedLM, Stream
from padwise._loader import ranks

TIMEOUT = datetime.timedelta(hours=3)


class Tokenizer:
    """What `MaskedLM` reads of one, without the seconds that four imports of transformers take."""

    pad_token_id, mask_token_id, all_special_ids, padding_side = 0, 1, (0, 1), "right"

    def __len__(self):
        return 5000


def pipeline(group, stage, partner):
    """The second stage waits for the first one's output before it asks for its own batch."""
    batches, seen, is_more = (
        iter(Loader(Stream(dataset(24)), batch_size=3, process_group=group)),
        [],
        torch.ones(1),
    )
    while is_more:
        if stage:
            distributed.recv(is_more, partner)
        batch = next(batches, None)
        if not stage:
            distributed.send(is_more.fill_(batch is not None), partner)
        seen += row_numbers([batch])[0] if batch else []
    return seen


def masks(group, wrap):
    collator = Collator(Tokenizer(), objective=MaskedLM(0.5, seed=1))
    same_rows = dataset(9).select([5] * 8)
    loader = Loader(same_rows, wrap(collator), batch_size=2, process_group=group)
    return [batch["labels"].tolist() for batch in loader]


def tensor_parallel():
    """Returns the rows of two loaders under the mesh that `Accelerator` makes on GPUs."""
    from accelerate import Accelerator, ParallelismConfig
    from accelerate.utils import compare_versions

    if compare_versions("transformers", "<", "4.52"):
        return None
    layout = ParallelismConfig(dp_shard_size=2, tp_size=2)
    Accelerator(cpu=True).state.device_mesh = layout.get_device_mesh("cpu")
    return [
        flat(row_numbers(Loader(data, batch_size=2, shuffle=True)))
        for data in (dataset(24), Stream(dataset(24)))
    ]


def with_warnings(function):
    with warnings.catch_warnings(record=True, action="always") as caught:
        result = function()
    return {"result": result, "warnings": [str(each.message) for each in caught]}


def in_data_loader(stream, **options):
    return flat(row_numbers(DataLoader(stream, 2, collate_fn=Collator(), **options)))


def error_of(function):
    try:
        function()
    except ValueError as error:
        return str(error)


def main(folder):
    distributed.init_process_group("gloo", timeout=TIMEOUT)
    rank = distributed.get_rank()
    groups = [distributed.new_group([stage, stage + 2], timeout=2 * TIMEOUT) for stage in range(2)]
    stage, stream = rank % 2, Stream(dataset(24))
    group = groups[stage]
    kept = iter([1] * (5 if group.rank() else 12))
    uneven = Stream(dataset(24), batch_size=1, transform=lambda rows: rows[: next(kept, 0)])
    results = {
        "pipeline": pipeline(group, stage, rank ^ 1),
        "masks": masks(group, lambda collator: collator),
        "wrapped masks": masks(group, lambda collator: lambda rows: collator(rows)),
        "uneven": error_of(lambda: list(Loader(uneven, batch_size=1, process_group=group))),
        "whole": error_of(lambda: in_data_loader(stream)),
        "whole in a worker": error_of(lambda: in_data_loader(stream, num_workers=1)),
        "whole for a spawned worker": error_of(
            lambda: in_data_loader(stream, num_workers=1, multiprocessing_context="spawn")
        ),
        "rows": len(list(stream)),
        "meant whole": with_warnings(lambda: in_data_loader(stream.shard(1, 0))),
        "shard": with_warnings(lambda: in_data_loader(stream.shard(4, rank), num_workers=1)),
        "loader": with_warnings(lambda: flat(row_numbers(Loader(stream, batch_size=2)))),
        "split twice": error_of(lambda: Loader(stream.shard(4, rank), batch_size=2)),
        "stranger": error_of(lambda: Loader(stream, batch_size=2, process_group=groups[1 - stage])),
        "hours": [
            ranks._timeout(ranks._side_group(None)) / datetime.timedelta(hours=1),
            ranks._side_group(group).options._timeout / datetime.timedelta(hours=1),
        ],
        "tensor parallel": tensor_parallel(),
    }
    (folder / f"{rank}.json").write_text(json.dumps(results))
    distributed.barrier()
    distributed.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
