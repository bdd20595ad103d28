"""Reading files of the usual size and of ten times that: time and memory should keep in step.

Each reading runs in a new process, so that none inherits the heap of another. Memory is the growth
of the resident peak as Linux records it, since a sampling thread would miss what happens within one
call of the JSON parser. That counts the touched pages of a mapped file too. A Dataset holds what it
decodes; a Stream holds only its look-ahead.
"""

import json
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from harness import BERT, heading, in_new_process, report, token_lists

import padwise

ROWS = 10_000
LINE_TOKENS = 1_000_000
BATCHES = 10_000


def table(rows: int) -> pa.Table:
    return pa.table({"input_ids": token_lists(rows, BERT.median, BERT.cap)})


def json_lines(path: Path, scale: int) -> None:
    path.write_text("".join(json.dumps(row) + "\n" for row in table(ROWS).to_pylist()) * scale)


def json_array(path: Path, scale: int) -> None:
    path.write_text(json.dumps(table(ROWS).to_pylist() * scale))


def one_long_line(path: Path, scale: int) -> None:
    path.write_text(
        json.dumps({"input_ids": list(range(1000, 2000)) * (LINE_TOKENS // 1000) * scale})
    )


def parquet(path: Path, scale: int) -> None:
    pq.write_table(table(5 * ROWS * scale), path)


def arrow_batches(path: Path, scale: int) -> None:
    rows = table(BATCHES * scale)
    with pa.ipc.new_stream(str(path), rows.schema) as writer:
        writer.write_table(rows, max_chunksize=1)


def open_dataset(path: Path) -> None:
    padwise.Dataset(path)


def drain_stream(path: Path) -> None:
    for _ in padwise.Stream(path).batches():
        pass


def peak_bytes() -> int:
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024


def measure(read: Callable[[Path], None], path: Path) -> tuple[float, int]:
    first = path.with_name("first.jsonl")  # pays for the imports
    first.write_text('{"input_ids": [1]}\n' * 20)
    read(first)
    Path("/proc/self/clear_refs").write_text("5")  # restarts the peak from the present level
    before, start = peak_bytes(), time.perf_counter()
    read(path)
    return time.perf_counter() - start, peak_bytes() - before


CASES = [
    ("JSON Lines", json_lines, [open_dataset, drain_stream]),
    ("a JSON array", json_array, [open_dataset]),
    ("one long line", one_long_line, [open_dataset]),
    ("Parquet", parquet, [open_dataset, drain_stream]),
    ("one-row Arrow batches", arrow_batches, [open_dataset]),
]


def main(folder: Path) -> None:
    heading("Reading ten times the input")
    for name, write, readers in CASES:
        usual, large = folder / "usual.data", folder / "large.data"
        write(usual, 1)
        write(large, 10)
        for read in readers:
            rounds = [
                [in_new_process(measure, read, path) for path in (usual, large)] for _ in range(3)
            ]
            (time_1, memory_1), (time_10, memory_10) = np.median(rounds, axis=0)
            label = f"{name}, {large.stat().st_size / 1e6:.0f} MB, {read.__name__}"
            report(f"{label}: time", time_10, "s")
            report("  over that of a tenth", time_10 / time_1, "x")
            report(f"{label}: memory", memory_10 / 1e6, "MB")
            report("  over that of a tenth", memory_10 / max(memory_1, 1), "x")
