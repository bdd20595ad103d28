"""Loader, Stream and BatchSampler beside `DataLoader` and `datasets` streaming.

- Loader: one shuffled epoch of each workload over a mapped file, with nothing done to the batches,
  which is the worst case for a background thread.
- Streaming: one pass over local tokenized Parquet, into padded batches of 32.
- Waiting: each file stalls when it is first opened, and each training step is a sleep. The share
  of the time not spent in steps is reported, the wait for the first batch included.
- Memory: the peak of a fresh process that shuffles, packs and loads a stream, and of one that
  reads it ten times over, both with a consumer that stalls after its first batch and without.
- Padding: the share of padded places in an epoch over tokenized docstrings.
- GPU: one epoch delivered to the device, beside `DataLoader(pin_memory=True)`.
"""

import gc
import time
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from fsspec.implementations.local import LocalFileSystem
from harness import (
    BERT,
    WORKLOADS,
    Workload,
    anonymous_growth,
    in_new_process,
    in_turns,
    mapped_dataset,
    report,
    token_lists,
)
from torch.utils.data import DataLoader

import padwise
from corpus import docstrings

BATCH_SIZE = 32
STALL_SECONDS = 0.150
STEP_SECONDS = 0.025
EPOCH_TOKENS = 20_000_000


def drain(batches: Iterable[Any]) -> None:
    for _batch in batches:
        pass


def write_files(folder: Path, files: int, rows: int) -> list[str]:
    folder.mkdir()
    paths = [str(folder / f"{index:04}.parquet") for index in range(files)]
    for index, path in enumerate(paths):
        table = pa.table({"input_ids": token_lists(rows, BERT.median, BERT.cap, index)})
        pq.write_table(table, path, row_group_size=5000)
    return paths


def mapped(folder: Path, workload: Workload) -> padwise.Dataset:
    lists = token_lists(
        min(EPOCH_TOKENS // workload.median, 200_000), workload.median, workload.cap
    )
    return padwise.Dataset(mapped_dataset(pa.table({"input_ids": lists}), folder / workload.name))


def stock_stream(paths: list[str], tokenizer: Any) -> DataLoader[Any]:
    import datasets
    from transformers import DataCollatorWithPadding

    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # or it reports each use over the network
    rows = datasets.load_dataset("parquet", data_files=paths, split="train", streaming=True)
    return DataLoader(rows, BATCH_SIZE, collate_fn=DataCollatorWithPadding(tokenizer))


def against_data_loader(data: padwise.Dataset, workload: Workload) -> None:
    options = {"batch_size": workload.batch_size, "shuffle": True}
    loader = padwise.Loader(data, **options)
    stock = DataLoader(data, collate_fn=padwise.Collator(), **options)
    seconds = in_turns({"ours": partial(drain, loader), "stock": partial(drain, stock)}, rounds=21)
    report(f"Loader, {workload.name}", seconds["ours"] / len(loader) * 1e6, "us/batch")
    ratio = seconds["stock"] / seconds["ours"]
    report(f"Loader over DataLoader with no workers, {workload.name}", ratio, "x", at_least=1)


def streaming(folder: Path, tokenizer: Any) -> None:
    paths = write_files(folder / "local", files=4, rows=5000)
    loader = padwise.Loader(
        padwise.Stream(paths), padwise.Collator(tokenizer), batch_size=BATCH_SIZE
    )
    peers = {
        "ours": partial(drain, loader),
        "stock": partial(drain, stock_stream(paths, tokenizer)),
    }
    seconds = in_turns(peers, rounds=3)
    report("Parquet to padded batches", 20_000 / seconds["ours"], "rows/s")
    ratio = seconds["stock"] / seconds["ours"]
    report("Parquet to padded batches, over datasets streaming", ratio, "x", at_least=10)


class StallingFiles(LocalFileSystem):
    """Local files, each of which stalls the next time that it is opened after `opened.clear()`."""

    protocol = "stalling"
    local_file = False
    opened: ClassVar[set[str]] = set()

    @classmethod
    def _strip_protocol(cls, path: str) -> str:
        return str(super()._strip_protocol("/" + path.removeprefix("stalling://").lstrip("/")))

    def _open(self, path: str, *arguments: Any, **keywords: Any) -> Any:
        if path not in self.opened:
            self.opened.add(path)
            time.sleep(STALL_SECONDS)
        return super()._open(path, *arguments, **keywords)


def waiting(folder: Path, tokenizer: Any) -> None:
    fsspec.register_implementation("stalling", StallingFiles, clobber=True)
    paths = write_files(folder / "stalling", files=70, rows=8 * BATCH_SIZE)
    urls = [f"stalling://{path}" for path in paths]

    def percent_waiting(batches: Iterable[Any]) -> float:
        gc.collect()  # as in_turns does, so that no run pays for the garbage of the one before
        StallingFiles.opened.clear()
        start, working = time.perf_counter(), 0.0
        for _batch in batches:
            step_start = time.perf_counter()
            time.sleep(STEP_SECONDS)
            working += time.perf_counter() - step_start
        return 100 * (1 - working / (time.perf_counter() - start))

    loader = padwise.Loader(
        padwise.Stream(urls), padwise.Collator(tokenizer), batch_size=BATCH_SIZE
    )
    report("waiting on stalling files", percent_waiting(loader), "%", at_most=2)
    stock = stock_stream(urls[:20], tokenizer)
    report("waiting on stalling files, datasets streaming", percent_waiting(stock), "%")


def peak_megabytes(paths: list[str], stall_seconds: float) -> float:
    stream = padwise.Stream(paths).shuffle(0).pack(2048)
    with anonymous_growth() as growth:
        batches = iter(padwise.Loader(stream, batch_size=8))
        next(batches)
        time.sleep(stall_seconds)
        drain(batches)
    return growth.peak / 1e6


def memory(folder: Path) -> None:
    paths = write_files(folder / "long", files=24, rows=10_000)
    for label, stall_seconds in (("eager", 0.0), ("stalled", 2.0)):
        short, long = (in_new_process(peak_megabytes, paths * n, stall_seconds) for n in (1, 10))
        report(f"peak memory of a stream, {label} consumer", short, "MB")
        # "The same", allowing for how threads and the allocator vary from run to run.
        report(f"ten times as long, {label} consumer", long / short, "x", at_most=1.1)


def padding(tokenizer: Any) -> None:
    ids = tokenizer(list(docstrings()), truncation=True)["input_ids"]
    lengths = np.array([len(row) for row in ids])

    def percent(**options: Any) -> float:
        batches = padwise.BatchSampler(lengths, shuffle=True, **options)
        return float(100 * (1 - lengths.sum() / sum(len(b) * lengths[b].max() for b in batches)))

    report("padding in random batches of 32", percent(batch_size=32), "%")
    grouped = percent(max_tokens=4096, group_by_length=True)
    report("padding with max_tokens=4096 and group_by_length", grouped, "%", at_most=5)


def to_gpu(data: padwise.Dataset, workload: Workload) -> None:
    options = {"batch_size": workload.batch_size, "shuffle": True}
    loader = padwise.Loader(data, device="cuda", **options)
    stock = DataLoader(data, collate_fn=padwise.Collator(), pin_memory=True, **options)

    def ours() -> None:
        drain(loader)
        torch.cuda.synchronize()

    def pinned() -> None:
        drain({k: v.to("cuda", non_blocking=True) for k, v in batch.items()} for batch in stock)
        torch.cuda.synchronize()

    seconds = in_turns({"ours": ours, "stock": pinned})
    ratio = seconds["stock"] / seconds["ours"]
    report(f"to the GPU, over DataLoader(pin_memory=True), {workload.name}", ratio, "x")


def main(folder: Path) -> None:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained("google-bert/bert-base-uncased")
    for workload in WORKLOADS:
        data = mapped(folder, workload)
        against_data_loader(data, workload)
        if torch.cuda.is_available():
            to_gpu(data, workload)
    if not torch.cuda.is_available():
        print("  delivery to a GPU: skipped, since there is none")
    streaming(folder, tokenizer)
    waiting(folder, tokenizer)
    memory(folder)
    padding(tokenizer)
