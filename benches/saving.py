"""Saving a shuffled view of a large mapped dataset, beside `save_to_disk` of the same view.

padwise waits until its files are on the disk, and `save_to_disk` does not. The disk's share is
shown by writing and syncing as many bytes from one buffer, with no other work.
"""

import os
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow as pa
from harness import (
    BERT,
    CHUNK_ROWS,
    anonymous_growth,
    heading,
    in_new_process,
    in_turns,
    report,
    token_lists,
)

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


def save_without_checksums(view: padwise.Dataset, target: Path) -> None:
    with mock.patch.object(pa, "PythonFile", lambda sink, mode: sink._file):
        view.save(target, progress=False)


def copy_out(view: padwise.Dataset) -> None:
    for _batch in pa.RecordBatchReader.from_stream(view):
        pass


def memory_to_save(source: Path, target: Path) -> int:
    view = padwise.Dataset(source).shuffle(0)
    with anonymous_growth() as growth:
        view.save(target, progress=False)
    shutil.rmtree(target)
    return growth.peak


def main(folder: Path) -> None:
    import datasets

    small, large, target = folder / "small.arrow", folder / "large.arrow", folder / "saved"
    write_source(small, BLOCKS // 10)
    write_source(large, BLOCKS)
    memory = in_new_process(memory_to_save, large, target)

    size = large.stat().st_size
    order = np.random.default_rng(0).permutation(BLOCKS * BLOCK_ROWS)
    tenth, view = padwise.Dataset(small).shuffle(0), padwise.Dataset(large).select(order)
    stock_view = datasets.Dataset.from_file(str(large)).select(order, keep_in_memory=True)

    def clear() -> None:
        shutil.rmtree(target, ignore_errors=True)
        os.sync()  # no peer pays for what another left unwritten

    seconds = in_turns(
        {
            "disk": lambda: write_plain(target, size),
            "disk, a tenth": lambda: write_plain(target, size // 10),
            "save": lambda: view.save(target, progress=False),
            "no checksums": lambda: save_without_checksums(view, target),
            "save, a tenth": lambda: tenth.save(target, progress=False),
            "copy": lambda: copy_out(view),
            "copy, a tenth": lambda: copy_out(tenth),
            "stock": lambda: stock_view.save_to_disk(target),
        },
        rounds=3,
        before=lambda _: clear(),
    )
    heading(f"Saving a shuffled view of {len(view):,} rows, {size / 1e9:.1f} GB")
    for name, label in [
        ("save", "padwise, synced to the disk"),
        ("copy", "only copying the rows out"),
        ("disk", "only writing and syncing as many bytes"),
    ]:
        report(label, seconds[name], "s")
        report("  over that of a tenth", seconds[name] / seconds[f"{name}, a tenth"], "x")
    report("time over no checksums", seconds["save"] / seconds["no checksums"], "x", at_most=1.1)
    report("save_to_disk, not synced", seconds["stock"], "s")
    report("speed over save_to_disk", seconds["stock"] / seconds["save"], "x", at_least=3)
    report("the disk's share of padwise's time", 100 * seconds["disk"] / seconds["save"], "%")
    report("anonymous memory added, beyond the view's index", memory / 1e6, "MB", at_most=256)
