"""Saving a shuffled view of a large mapped dataset, beside `save_to_disk` of the same view.

padwise waits until its files are on the disk, and `save_to_disk` does not. The disk's share is
shown by writing and syncing as many bytes from one buffer, with no other work. Each peer runs
once at the full size, since the runs are long.
"""

import multiprocessing
import os
import shutil
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa
from harness import BERT, CHUNK_ROWS, anonymous_growth, report, token_lists

import padwise

BLOCK_ROWS = 100_000
BLOCKS = 30  # about 3 GB


def write_source(path: Path, blocks: int) -> None:
    ids = token_lists(BLOCK_ROWS, BERT.median, BERT.cap)
    mask = pa.ListArray.from_arrays(ids.offsets, np.ones(len(ids.values), np.int8))
    block = pa.table({"input_ids": ids, "attention_mask": mask})
    with pa.ipc.new_stream(str(path), block.schema) as writer:
        for _ in range(blocks):
            writer.write_table(block, max_chunksize=CHUNK_ROWS)


def write_plain(folder: Path, size: int) -> None:
    folder.mkdir()
    block = os.urandom(4 * 2**20)
    with (folder / "bytes").open("wb") as file:
        for _ in range(size // len(block)):
            file.write(block)
        file.flush()
        os.fsync(file.fileno())


def seconds_to(save: Callable[[Path], object], target: Path) -> float:
    os.sync()  # no peer pays for what another left unwritten
    start = time.perf_counter()
    save(target)
    seconds = time.perf_counter() - start
    shutil.rmtree(target)
    return seconds


def main(folder: Path) -> None:
    small, large = folder / "small.arrow", folder / "large.arrow"
    write_source(small, BLOCKS // 10)
    write_source(large, BLOCKS)
    # In a new process, so that memory which this one has freed cannot hide any growth.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        pool.submit(compare, small, large, folder / "saved").result()


def compare(small: Path, large: Path, target: Path) -> None:
    datasets.disable_progress_bars()
    size = large.stat().st_size
    order = np.random.default_rng(0).permutation(BLOCKS * BLOCK_ROWS)
    tenth, view = padwise.Dataset(small).shuffle(0), padwise.Dataset(large).select(order)
    stock_view = datasets.Dataset.from_file(str(large)).select(order, keep_in_memory=True)

    # First, so that neither peer is the one to touch the page cache's memory for the first time.
    disk = seconds_to(lambda path: write_plain(path, size), target)
    with anonymous_growth() as growth:
        ours = seconds_to(lambda path: view.save(path, progress=False), target)
    ours_tenth = seconds_to(lambda path: tenth.save(path, progress=False), target)
    stock = seconds_to(stock_view.save_to_disk, target)

    print(f"Saving a shuffled view of {len(view):,} rows, {size / 1e9:.1f} GB")
    report("padwise, synced to the disk", ours, "s")
    report("save_to_disk, not synced", stock, "s")
    report("writing and syncing as many plain bytes", disk, "s")
    report("the disk's share of padwise's time", 100 * disk / ours, "%")
    report("faster than save_to_disk", stock / ours, "times", at_least=3)
    report("anonymous memory added, beyond the view's index", growth.peak / 1e6, "MB", at_most=256)
    report("time for ten times the rows", ours / ours_tenth, "times")
