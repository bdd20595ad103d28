"""Fetch plus collate, shuffled, from a memory-mapped dataset of 1,000-row chunks.

Every peer turns the same lists of indices into int64 ids and mask as torch tensors, and is checked
against the stock collator first. `take` + NumPy and Numba read one chunk in memory, which suits
them best. Each round takes batches that no earlier round took, so rows are never in the cache.

Batches are timed back to back, and also between steps that empty the caches, as a model does.
"""

import itertools
import os
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import numba
import numpy as np
import pandas as pd
import pyarrow as pa
import torch
from harness import (
    BERT,
    BIG,
    SHORT,
    WORKLOADS,
    Workload,
    heading,
    in_new_process,
    in_turns,
    mapped_dataset,
    report,
    token_lists,
)
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader
from transformers import AutoTokenizer, DataCollatorWithPadding

import padwise

Collate = Callable[[list[int]], Any]

TOKENS = 40_000_000
#: The quick peers are nearly level, so they take many short turns, apart from the slow ones. The
#: host's speed then drifts little between one and the next.
SLOW_ROUNDS, QUICK_ROUNDS = 5, 41
#: How many tokens a turn collates.
SLOW_TOKENS, QUICK_TOKENS = 400_000, 2_000_000
#: What a step writes, which is more than the caches hold, and how many steps each peer follows.
STEP_BYTES, STEPS = 128 << 20, 60

STOCK = "datasets + DataCollatorWithPadding"
PAD_SEQUENCE = 'with_format("torch") + pad_sequence'
SWAPPED = "datasets + padwise.Collator"
TAKE = "pyarrow take + NumPy"
NUMBA = "Numba loop"
PADWISE = "padwise"
FILL = "ndarray.fill of the output bytes"


@numba.njit
def numba_pad(offsets: Any, values: Any, indices: Any) -> tuple[Any, Any]:
    width = 0
    for row in indices:
        width = max(width, offsets[row + 1] - offsets[row])
    ids = np.empty((len(indices), width), np.int64)
    mask = np.empty((len(indices), width), np.int64)
    for line, row in enumerate(indices):
        tokens = values[offsets[row] : offsets[row + 1]]
        for at in range(len(tokens)):
            ids[line, at] = tokens[at]
        ids[line, len(tokens) :] = 0
        mask[line, : len(tokens)] = 1
        mask[line, len(tokens) :] = 0
    return ids, mask


def tensors(ids: Any, mask: Any) -> dict[str, torch.Tensor]:
    return {"input_ids": torch.from_numpy(ids), "attention_mask": torch.from_numpy(mask)}


def numba_on_buffers(batch: pa.RecordBatch) -> dict[str, torch.Tensor]:
    """`buffers` is the quickest way from a record batch to NumPy."""
    lists = batch.column(0)
    _, offsets, _, values = lists.buffers()
    rows = np.arange(lists.offset, lists.offset + len(lists))
    return tensors(
        *numba_pad(np.frombuffer(offsets, np.int32), np.frombuffer(values, np.int32), rows)
    )


def take_and_scatter(lists: pa.ListArray, indices: list[int]) -> dict[str, torch.Tensor]:
    taken = lists.take(np.asarray(indices))
    lengths = np.diff(taken.offsets.to_numpy())
    real = np.arange(lengths.max()) < lengths[:, None]
    ids = np.zeros(real.shape, np.int64)
    ids[real] = taken.values.to_numpy()
    return tensors(ids, real.astype(np.int64))


def pad_tensors(rows: list[torch.Tensor]) -> dict[str, torch.Tensor]:
    ids = pad_sequence(rows, batch_first=True)
    lengths = torch.tensor([len(row) for row in rows])
    return {
        "input_ids": ids,
        "attention_mask": (torch.arange(ids.shape[1]) < lengths[:, None]).long(),
    }


def peers_for(lists: pa.ListArray, mapped: Any, tokenizer: Any) -> dict[str, Collate]:
    stock, collator = DataCollatorWithPadding(tokenizer), padwise.Collator(tokenizer)
    data, as_torch = padwise.Dataset(mapped), mapped.with_format("torch")
    offsets, values = lists.offsets.to_numpy(), lists.values.to_numpy()
    # Maps every page, as the first epoch does. benches/scale.py times that epoch.
    for _ in DataLoader(data, 1000, collate_fn=collator):
        pass
    return {
        STOCK: lambda indices: stock(mapped.__getitems__(indices)),
        PAD_SEQUENCE: lambda indices: pad_tensors(list(as_torch[indices]["input_ids"])),
        SWAPPED: lambda indices: collator(mapped.__getitems__(indices)),
        TAKE: lambda indices: take_and_scatter(lists, indices),
        NUMBA: lambda indices: tensors(*numba_pad(offsets, values, np.asarray(indices))),
        PADWISE: lambda indices: collator(data.__getitems__(indices)),
    }


def untargeted(label: str, value: float, unit: str, **_targets: float | None) -> None:
    """The targets are for two threads, so a figure from one thread is reported without them."""
    report(label, value, unit)


def compare(workload: Workload, tokenizer: Any, folder: Path, one_thread: bool) -> None:
    rows, size = TOKENS // workload.median, workload.batch_size
    lists = token_lists(rows, workload.median, workload.cap)
    mapped = mapped_dataset(pa.table({"input_ids": lists}), folder / f"{workload.name}.arrow")
    order = np.random.default_rng(0).permutation(rows)[: rows - rows % size].reshape(-1, size)
    peers = peers_for(lists, mapped, tokenizer)
    expected = dict(peers[STOCK](order[0].tolist()))
    for peer in peers.values():
        torch.testing.assert_close(dict(peer(order[0].tolist())), expected, rtol=0, atol=0)

    fresh = itertools.cycle(order)
    lengths = np.diff(lists.offsets.to_numpy())
    memory = np.ones(2 * size * workload.cap, np.int64)
    peers[FILL] = lambda output: output.fill(1)

    def argument(name: str) -> Any:
        batch = next(fresh)
        return memory[: 2 * size * lengths[batch].max()] if name == FILL else batch.tolist()

    slow = {name: peers[name] for name in (STOCK, PAD_SEQUENCE, SWAPPED, TAKE)}
    quick = {name: peers[name] for name in (NUMBA, PADWISE, FILL)}
    tokens = size * workload.median
    each = back_to_back(slow, argument, SLOW_TOKENS // tokens, SLOW_ROUNDS)
    each |= back_to_back(quick, argument, QUICK_TOKENS // tokens, QUICK_ROUNDS)
    title = f"{workload.name}, one thread" if one_thread else workload.name
    heading(f"{title}: {size} rows a batch, median {workload.median}, cap {workload.cap}")
    for name, taken in each.items():
        report(name, taken * 1e6, "us")
    small, ours = workload.name in ("short", "sft"), each[PADWISE]
    judged = untargeted if one_thread else report
    judged("speed over the stock path", each[STOCK] / ours, "x", at_least=120 if small else 300)
    judged("speed over take + NumPy", each[TAKE] / ours, "x", at_least=3)
    judged("speed over Numba", each[NUMBA] / ours, "x", at_least=1.2 if small else 2)
    judged("time over the fill", ours / each[FILL], "x", at_most=None if small else 2)
    report("swapping only the collate_fn, over the stock path", each[STOCK] / each[SWAPPED], "x")
    target = 1.1 if small or one_thread else 1.5
    between_steps({name: peers[name] for name in (STOCK, NUMBA, PADWISE)}, fresh, target)
    record_batches(workload, lists, judged)


def back_to_back(
    peers: dict[str, Callable[[Any], object]],
    argument: Callable[[str], Any],
    calls: int,
    rounds: int,
) -> dict[str, float]:
    """Returns the seconds of one call of each peer. `argument` makes a new one for that peer."""
    arguments: list[Any] = []

    def renew(name: str) -> None:
        arguments[:] = (argument(name) for _ in range(calls))

    def turn(peer: Callable[[Any], object]) -> None:
        for given in arguments:
            peer(given)

    seconds = in_turns({name: partial(turn, peer) for name, peer in peers.items()}, rounds, renew)
    return {name: taken / calls for name, taken in seconds.items()}


def between_steps(peers: dict[str, Collate], batches: Iterator[Any], target: float) -> None:
    memory, seconds = np.zeros(STEP_BYTES // 8), {name: [] for name in peers}
    for _ in range(STEPS):
        for name, peer in peers.items():
            indices = next(batches).tolist()
            memory += 1
            start = time.perf_counter()
            peer(indices)
            seconds[name].append(time.perf_counter() - start)
    each = {name: statistics.median(times) for name, times in seconds.items()}
    for name, taken in each.items():
        report(f"between steps: {name}", taken * 1e6, "us")
    report("between steps: speed over the stock path", each[STOCK] / each[PADWISE], "x")
    report("between steps: speed over Numba", each[NUMBA] / each[PADWISE], "x", at_least=target)


def record_batches(workload: Workload, lists: pa.ListArray, judged: Callable[..., None]) -> None:
    """Each call gets a record batch that is new, and so is its schema."""
    size = workload.batch_size
    starts = itertools.cycle(range(0, len(lists) - size, size))

    def new_batch(_peer: str = "") -> pa.RecordBatch:
        return pa.record_batch({"input_ids": lists.slice(next(starts), size)})

    peers = {NUMBA: numba_on_buffers, "pad_batch": padwise.pad_batch}
    for batch in new_batch(), new_batch():
        torch.testing.assert_close(*(dict(peer(batch)) for peer in peers.values()), rtol=0, atol=0)
    calls = QUICK_TOKENS // (size * workload.median)
    seconds = back_to_back(peers, new_batch, calls, QUICK_ROUNDS)
    for name, taken in seconds.items():
        report(f"a new record batch: {name}", taken * 1e6, "us")
    ratio, target = seconds[NUMBA] / seconds["pad_batch"], 1.0 if size <= 32 else 1.5
    judged("a new record batch: speed over Numba", ratio, "x", at_least=target)


class FrameDataset(torch.utils.data.Dataset[Any]):
    """Reads the columns' arrays, which is several times faster than `iloc`."""

    def __init__(self, frame: pd.DataFrame) -> None:
        self.queries, self.passages = frame["query"].to_numpy(), frame["passages"].to_numpy()

    def __len__(self) -> int:
        return len(self.queries)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, list[torch.Tensor]]:
        as_long = [torch.tensor(ids, dtype=torch.long) for ids in self.passages[index]]
        return torch.tensor(self.queries[index], dtype=torch.long), as_long


def pad_nested(rows: list[Any]) -> dict[str, torch.Tensor]:
    query = pad_tensors([row[0] for row in rows])
    passages = pad_tensors([passage for row in rows for passage in row[1]])
    return {
        "query": query["input_ids"],
        "query_mask": query["attention_mask"],
        "passages": passages["input_ids"].view(len(rows), 3, -1),
        "passages_mask": passages["attention_mask"].view(len(rows), 3, -1),
    }


def nested_job(folder: Path, rows: int = 100_000) -> None:
    passages = token_lists(3 * rows, BIG.median, BIG.cap, seed=1)
    table = pa.table(
        {
            "query": token_lists(rows, BIG.median, BIG.cap),
            "passages": pa.ListArray.from_arrays(np.arange(0, 3 * rows + 1, 3), passages),
        }
    )
    data = padwise.Dataset(mapped_dataset(table, folder / "nested.arrow"))
    frame = FrameDataset(table.to_pandas())
    expected = pad_nested([frame[index] for index in range(50)])
    torch.testing.assert_close(dict(padwise.pad_batch(data, range(50))), expected)
    seconds = in_turns(
        {
            "pandas + pad_sequence": epoch(frame, pad_nested, 1000),
            PADWISE: epoch(data, padwise.Collator(), 1000),
        },
        rounds=3,
    )
    heading(f"nested: an epoch of {rows:,} rows of one text and three more, through a DataLoader")
    for name, taken in seconds.items():
        report(name, taken * 1e3, "ms")
    ratio = seconds["pandas + pad_sequence"] / seconds[PADWISE]
    report("speed over pandas + pad_sequence", ratio, "x", at_least=15)


def epoch(data: Any, collate_fn: Any, batch_size: int, **options: Any) -> Callable[[], int]:
    loader = DataLoader(data, batch_size, shuffle=True, collate_fn=collate_fn, **options)
    return lambda: sum(1 for _ in loader)


def own_collate_fn(folder: Path, rows: int = 20_000) -> None:
    """The function only reads one column of each row, so what is timed is making its values."""
    ids = token_lists(3 * rows, SHORT.median, SHORT.cap)
    columns = {
        "a list of ids": ids[:rows],
        "three lists of ids": pa.ListArray.from_arrays(np.arange(0, 3 * rows + 1, 3), ids),
        "a label": pa.array(np.arange(rows) % 2),
        "a text": pa.array([f"Text number {row}. " * 10 for row in range(rows)]),
        "a chat": pa.array([[{"role": "user", "content": f"Hi {row}"}] * 4 for row in range(rows)]),
    }
    heading("a collate_fn of the user's own, over padwise's rows and over those of datasets")
    for number, (name, column) in enumerate(columns.items()):
        mapped = mapped_dataset(pa.table({"cell": column}), folder / f"own-{number}.arrow")
        seconds = in_turns(
            {
                peer: epoch(data, lambda rows: [row["cell"] for row in rows], 32)
                for peer, data in (("datasets", mapped), (PADWISE, padwise.Dataset(mapped)))
            }
        )
        report(f"{name}: speed", seconds["datasets"] / seconds[PADWISE], "x", at_least=1)


def worker_handover(folder: Path) -> None:
    """A plain dict of the same tensors travels torch's way, through shared memory."""
    heading("a batch from one DataLoader worker")
    collator = padwise.Collator()
    for workload in WORKLOADS:
        size = workload.batch_size
        batches = 40 if workload is BIG else 200
        data = padwise.Dataset(folder / f"{workload.name}.arrow").select(range(size * batches))
        worker = {"num_workers": 1, "persistent_workers": True}
        seconds = in_turns(
            {
                "dict": epoch(data, lambda rows: dict(collator(rows)), size, **worker),
                "Batch": epoch(data, collator, size, **worker),
            }
        )
        report(f"{workload.name}: as a Batch", seconds["Batch"] / batches * 1e6, "us")
        report(f"{workload.name}: speed over a plain dict", seconds["dict"] / seconds["Batch"], "x")


def compare_all(workloads: tuple[Workload, ...], folder: Path, one_thread: bool = False) -> None:
    tokenizer = AutoTokenizer.from_pretrained("google-bert/bert-base-uncased")
    for workload in workloads:
        compare(workload, tokenizer, folder, one_thread)


def main(folder: Path) -> None:
    compare_all(WORKLOADS, folder)
    nested_job(folder)
    own_collate_fn(folder)
    worker_handover(folder)
    print("With one thread. Only the target between steps holds here.")
    # In a new process glibc would unmap Numba's outputs after each batch, and fresh pages are slow.
    keeps_memory = {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(1 << 30)}
    with mock.patch.dict(os.environ, keeps_memory, PADWISE_NUM_THREADS="1"):
        in_new_process(compare_all, (BERT, BIG), folder, True)
