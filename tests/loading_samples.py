"""Rows whose tokens say which row they are, and ways to store and compare them."""

import io
import json
import os
import subprocess
import sys
import textwrap
import threading
import time

import pyarrow as pa
import pyarrow.parquet as pq

import padwise


def documents(count, start=0, longest=9):
    """Row `i` opens with the token `100 * (i + 1)` and counts up from it."""
    return [
        [100 * (row + 1) + at for at in range(row * 7 % longest + 1)]
        for row in range(start, start + count)
    ]


def table(rows):
    return pa.table({"input_ids": pa.array(rows, pa.list_(pa.int32()))})


def dataset(count):
    return padwise.Dataset(table(documents(count)))


def write(path, rows, chunk=10):
    if path.suffix == ".parquet":
        pq.write_table(table(rows), path, row_group_size=chunk)
    elif path.suffix == ".jsonl":
        path.write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in rows))
    else:
        with pa.ipc.new_stream(str(path), table(rows).schema) as writer:
            writer.write_table(table(rows), max_chunksize=chunk)
    return str(path)


def write_files(folder, counts, suffix=".parquet", chunk=10):
    """Together the files hold `documents(sum(counts))`."""
    return [
        write(folder / f"{at:04}{suffix}", documents(count, sum(counts[:at])), chunk)
        for at, count in enumerate(counts)
    ]


def streamed(stream, column="input_ids"):
    return [row for batch in stream.batches() for row in batch[column].to_pylist()]


def row_numbers(batches):
    """For each batch, the numbers of its rows."""
    return [[int(first) // 100 - 1 for first in batch["input_ids"][:, 0]] for batch in batches]


def flat(lists):
    return [item for each in lists for item in each]


def plain(batches):
    return [
        {key: value.tolist() if hasattr(value, "tolist") else value for key, value in batch.items()}
        for batch in batches
    ]


def through_disk(state):
    import torch

    stored = io.BytesIO()
    torch.save(state, stored)
    stored.seek(0)
    return torch.load(stored, weights_only=True)


def eventually(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline, "it never came true"
        time.sleep(0.005)


def threads_end():
    eventually(lambda: all(thread.name != "padwise" for thread in threading.enumerate()))


def start_python(code, *arguments, **environment):
    return subprocess.Popen(
        [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)],
        env={**os.environ, **environment},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(process, seconds=120):
    """The exit code, the output and the error output."""
    try:
        output, errors = process.communicate(timeout=seconds)
    finally:
        process.kill()
    return process.returncode, output, errors


def run_python(code, *arguments, **environment):
    exit_code, output, errors = finish(start_python(code, *arguments, **environment))
    assert exit_code == 0, errors
    return output
