"""How evenly ranks are loaded, and what planning and buffers cost."""

import itertools
import time
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from harness import anonymous_growth, in_new_process, in_turns, report, token_lists

import padwise

NUMPY = padwise.Collator(return_tensors="np")
PLANNED_ROWS = 50_000_000


def loader_of(
    data: padwise.Dataset | padwise.Stream, rank: int, ranks: int, **options: Any
) -> padwise.Loader:
    return padwise.Loader(data, NUMPY, rank=rank, world_size=ranks, even_batches=False, **options)


def planning(options: dict[str, int]) -> tuple[float, float]:
    """The seconds for an epoch, and the most bytes a row over two, beyond the caller's lengths."""
    lengths = (
        np.random.default_rng(0).lognormal(5, 0.7, PLANNED_ROWS).clip(1, 4096).astype(np.int64)
    )
    with anonymous_growth() as growth:
        start = time.perf_counter()
        sampler = padwise.BatchSampler(lengths, group_by_length=True, **options)
        next(iter(sampler))
        seconds = time.perf_counter() - start
        next(iter(sampler))
    return seconds, growth.peak / PLANNED_ROWS


def percent_busy(data: padwise.Dataset | padwise.Stream, ranks: int) -> float:
    """A step lasts as long as its largest batch."""
    loaders = (
        loader_of(data, rank, ranks, batch_size=16, group_by_length=True) for rank in range(ranks)
    )
    sizes = [[batch["input_ids"].size for batch in loader] for loader in loaders]
    steps = np.array(list(itertools.zip_longest(*sizes, fillvalue=0)))
    return float(100 * steps.sum() / (ranks * steps.max(axis=1).sum()))


def percent_left_over(folder: Path) -> float:
    folder.mkdir()
    for number, (rows, median) in enumerate([(4000, 8)] * 8 + [(1000, 400)] * 8):
        table = pa.table({"input_ids": token_lists(rows, median, 4096, number)})
        pq.write_table(table, folder / f"{number:02}.parquet")
    loaders = (loader_of(padwise.Stream(folder), rank, 8, batch_size=16) for rank in range(8))
    rows = [[len(batch["input_ids"]) for batch in loader] for loader in loaders]
    steps = min(map(len, rows))
    return 100 * sum(sum(own[steps:]) for own in rows) / sum(map(sum, rows))


def megabytes_of_a_rank(path: Path, ranks: int, options: dict[str, int]) -> float:
    with anonymous_growth() as growth:
        batches = iter(loader_of(padwise.Stream(path), 0, ranks, **options))
        next(batches)
        time.sleep(4)  # for the look-ahead to fill
    return growth.peak / 1e6


def megabytes_of_shuffled_packs(path: Path) -> float:
    packs = padwise.Stream([path] * 8).pack(32_768)
    with anonymous_growth() as growth:
        for _batch in itertools.islice(
            padwise.Loader(packs, NUMPY, batch_size=4, shuffle=True), 2000
        ):
            pass
    return growth.peak / 1e6


def memory(path: Path) -> None:
    table = pa.table({"input_ids": token_lists(50_000, 500, 4096)})
    pq.write_table(pa.concat_tables([table] * 10), path, row_group_size=10**7, compression="none")
    for options in ({"batch_size": 16}, {"max_tokens": 16_384}):
        alone, shared = (in_new_process(megabytes_of_a_rank, path, n, options) for n in (1, 64))
        label = f"one row group of 1.3 GB, {next(iter(options))}"
        report(f"{label}, alone", alone, "MB")
        report(f"{label}, rank 0 of 64 over alone", shared / alone, "x", at_most=1.05)
    report(
        "shuffled packs of 32,768 tokens", in_new_process(megabytes_of_shuffled_packs, path), "MB"
    )


def grouping_after_a_large_buffer() -> float:
    stream = padwise.Stream(pa.table({"input_ids": token_lists(600_000, 16, 64)}))

    def run(buffer_size: int) -> None:
        shuffled = stream.shuffle(0, buffer_size)
        for _batch in padwise.Loader(shuffled, NUMPY, batch_size=16, group_by_length=True):
            pass

    seconds = in_turns({"small": lambda: run(10_000), "large": lambda: run(600_000)}, rounds=3)
    return seconds["large"] / seconds["small"]


def main(folder: Path) -> None:
    for options in ({"batch_size": 16}, {"max_tokens": 16_384}):
        seconds, bytes_a_row = in_new_process(planning, options)
        label = f"planning 50 million grouped rows, {next(iter(options))}"
        report(label, seconds, "s", at_most=4)
        report(label, bytes_a_row, "B a row", at_most=20)
    data = padwise.Dataset({"input_ids": token_lists(200_000, 100, 8192)})
    for ranks, target in ((8, 85), (64, 75)):
        report(f"busy, {ranks} ranks", percent_busy(data, ranks), "%", at_least=target)
        report(
            f"busy, {ranks} ranks of a stream",
            percent_busy(padwise.Stream(data), ranks),
            "%",
            at_least=target,
        )
    report("rows left over of uneven files", percent_left_over(folder / "uneven"), "%", at_most=1)
    memory(folder / "group.parquet")
    # "About the same", allowing for a large buffer's rows not being in the cache.
    report(
        "grouping after a buffer of 600,000, over 10,000",
        grouping_after_a_large_buffer(),
        "x",
        at_most=1.5,
    )
