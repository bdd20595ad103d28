"""Memory, very many rows, a cold file, and a long run. Linux only."""

import os
import threading
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pyarrow as pa
from harness import (
    BERT,
    CHUNK_ROWS,
    SHORT,
    anonymous_bytes,
    anonymous_growth,
    heading,
    in_new_process,
    in_turns,
    mapped_dataset,
    report,
    token_lists,
)
from torch.utils.data import DataLoader

import padwise

MB = 1e6


def write_repeated(path: Path, chunk: pa.Array, rows: int) -> None:
    batch = pa.record_batch({"input_ids": chunk})
    with pa.ipc.new_stream(str(path), batch.schema) as writer:
        for _ in range(rows // len(chunk)):
            writer.write_batch(batch)


def evict(path: Path) -> None:
    """Drops the file from the page cache. It must not be mapped."""
    with path.open() as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def memory_and_cold_epoch(folder: Path, rows: int = 1_000_000) -> None:
    path = folder / "bert.arrow"
    write_repeated(path, token_lists(CHUNK_ROWS, BERT.median, BERT.cap), rows)
    heading(
        f"a file of {path.stat().st_size / MB:,.0f} MB, in shuffled batches of {BERT.batch_size}"
    )
    collator = padwise.Collator()
    order = np.array_split(np.random.default_rng(0).permutation(rows), rows // BERT.batch_size)

    def epoch() -> None:
        data = padwise.Dataset(path)
        for indices in order:
            collator(data.__getitems__(indices))

    def cold(read: Callable[[], None]) -> None:
        evict(path)
        read()

    def read_through() -> None:
        with path.open("rb", buffering=0) as file:
            while file.read(1 << 20):
                pass

    seconds = in_turns(
        {
            "open, and an epoch, out of the page cache": lambda: cold(epoch),
            "reading it in order, out of the page cache": lambda: cold(read_through),
            "open, and an epoch, in the page cache": epoch,
        },
        rounds=3,
    )
    for name, time_taken in seconds.items():
        report(name, time_taken, "s")

    opening, first, rest = in_new_process(growth_to_open_and_load, path, order)
    report("anonymous memory that opening adds", opening / MB, "MB", at_most=10)
    report("that the first tenth of an epoch adds, as the pool fills", first / MB, "MB")
    report("that the rest of the epoch adds", rest / MB, "MB", at_most=10)


def growth_to_open_and_load(path: Path, order: list[np.ndarray]) -> list[int]:
    collator = padwise.Collator()
    collator([{"input_ids": [1]}])  # pays for the imports
    with anonymous_growth() as opening:
        data = padwise.Dataset(path)
        collator(data.__getitems__([0]))
    peaks, tenth = [opening.peak], len(order) // 10
    for batches in (order[:tenth], order[tenth:]):
        with anonymous_growth() as loading:
            for _ in DataLoader(data, batch_sampler=batches, collate_fn=collator):
                pass
        peaks.append(loading.peak)
    return peaks


def many_rows(folder: Path, rows: int = 100_000_000) -> None:
    path = folder / "many.arrow"
    write_repeated(path, token_lists(CHUNK_ROWS, 3, 8), rows)
    heading(f"{rows:,} rows in {rows // CHUNK_ROWS:,} chunks")

    def timed(label: str, start: float) -> float:
        report(label, time.perf_counter() - start, "s")
        return time.perf_counter()

    with anonymous_growth() as growth:
        start = time.perf_counter()
        data = padwise.Dataset(path)
        start = timed("open", start)
        padwise.pad_batch(data, [0])
        start = timed("first batch, which imports the chunks", start)
        shuffled = data.shuffle(0)
        timed("shuffle", start)
    report("anonymous memory for all three", growth.peak / len(shuffled), "B a row")
    path.unlink()


def soak(folder: Path, batches: int = 1_000_000, threads: int = 4) -> None:
    lists = token_lists(100_000, SHORT.median, SHORT.cap)
    data = padwise.Dataset(mapped_dataset(pa.table({"input_ids": lists}), folder / "soak.arrow"))
    collator = padwise.Collator(objective="causal")

    def collate(count: int) -> None:
        rng = np.random.default_rng(threading.get_ident())
        for step in range(count):
            # Now and then a batch is large enough for the second thread.
            size = 2000 if step % 1000 == 0 else step % 64 + 1
            collator(data.__getitems__(rng.integers(len(data), size=size)))

    def run(total: int) -> np.ndarray:
        workers = [
            threading.Thread(target=collate, args=[total // threads]) for _ in range(threads)
        ]
        for worker in workers:
            worker.start()
        for worker in workers:
            worker.join()
        time.sleep(0.1)
        counts = (len(os.listdir(f"/proc/self/{name}")) for name in ("task", "fd"))
        return np.array([anonymous_bytes() / MB, *counts])

    before = run(batches // 10)
    memory, tasks, descriptors = run(batches) - before
    heading(f"{batches:,} batches on {threads} threads that share a Collator and a Dataset")
    report("growth in anonymous memory", memory, "MB", at_most=20)
    report("growth in threads", tasks, at_most=0)
    report("growth in descriptors", descriptors, at_most=0)


def main(folder: Path) -> None:
    memory_and_cold_epoch(folder)
    many_rows(folder)
    soak(folder)
