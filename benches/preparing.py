"""`Stream(files).tokenize(gpt2).pack(...).save(...)`, and how much of it can run in parallel.

The text is the Python source of the installed packages, each distinct file once. It is cut at line
breaks into documents of about 3 KB, or read as its lines. The engine is loaded before all figures
but the one for the whole job.
"""

import importlib.util
import json
import os
import shutil
import subprocess
import sys
import sysconfig
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any
from unittest.mock import patch

import pyarrow as pa
import pyarrow.parquet as pq
from harness import anonymous_growth, heading, in_new_process, in_turns, report
from tokenizing import GPT2, ids_of, load, one_core

import padwise
from padwise._text import engine

TEXT_BYTES, DOCUMENT_BYTES, FILES = 160_000_000, 3000, 4
PARQUET, JSON_LINES, LINES = "parquet", "jsonl", "txt"
KINDS = {PARQUET: "Parquet", JSON_LINES: "JSON Lines", LINES: "short lines of text"}
SAMPLES_A_SECOND = 400
BLOCK = 384


def documents() -> Iterator[str]:
    seen, size = set(), 0
    for path in sorted(Path(sysconfig.get_path("purelib")).rglob("*.py")):
        text = path.read_text(errors="replace").replace("\0", "")
        if hash(text) not in seen:
            seen.add(hash(text))
            size, start = size + len(text), 0
            while start < len(text):
                end = text.find("\n", start + DOCUMENT_BYTES) + 1 or len(text)
                yield text[start:end]
                start = end
        if size >= TEXT_BYTES:
            return
    raise RuntimeError(f"the installed packages have only {size:,} bytes of source")


def write_corpus(folder: Path) -> int:
    """Returns the number of bytes of text in the files of each kind."""
    texts = list(documents())
    for number in range(FILES):
        own = texts[number::FILES]
        pq.write_table(pa.table({"text": own}), folder / f"{number}.parquet", row_group_size=1000)
        rows = (json.dumps({"text": text}) + "\n" for text in own)
        (folder / f"{number}.jsonl").write_text("".join(rows))
        (folder / f"{number}.txt").write_text("# text\n" + "".join(own))
    return sum(len(text.encode()) for text in texts)


def files_of(folder: Path, kind: str) -> list[str]:
    return [str(folder / f"{number}.{kind}") for number in range(FILES)]


def prepared(files: list[str], tokenizer: Any, threads: int | None) -> Callable[[], None]:
    """Returns the job. Making the stream copies the tokenizer, and loads the engine."""
    tokenized = padwise.Stream(files).tokenize(tokenizer, num_threads=threads)
    packs = tokenized.pack(BLOCK, strategy="concat", separator=tokenizer.eos_token_id)
    return partial(packs.save, Path(files[0]).with_name("target"), progress=False)


def clear(files: list[str]) -> None:
    shutil.rmtree(Path(files[0]).with_name("target"), ignore_errors=True)
    os.sync()


def job(files: list[str], tokenizer: Any, threads: int | None) -> None:
    prepared(files, tokenizer, threads)()


def busiest_thread(files: list[str], tokenizer: Any) -> float:
    """Returns its share of the processor time of a job with 16 threads."""
    seconds, run = [], threading.Thread.run

    def timed(thread: threading.Thread) -> None:
        try:
            run(thread)
        finally:
            seconds.append(time.thread_time())

    save = prepared(files, tokenizer, 16)
    clear(files)
    with patch.object(threading.Thread, "run", timed):
        process, caller = time.process_time(), time.thread_time()
        save()
        return max(*seconds, time.thread_time() - caller) / (time.process_time() - process)


def share_with_the_gil(files: list[str], tokenizer: Any) -> float:
    """Returns the time for which py-spy sees the GIL held, over the job's processor time.

    The job has one thread, since a holder that waits for a core would count too.
    """
    samples = Path(files[0]).with_name("samples")
    spy = [Path(sys.executable).with_name("py-spy"), "record", "--gil", "--nonblocking"]
    spy += [f"--pid={os.getpid()}", f"--rate={SAMPLES_A_SECOND}", "--format=raw", "-o", samples]
    save = prepared(files, tokenizer, 1)
    clear(files)
    with subprocess.Popen(spy, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        start = time.process_time()
        save()
        seconds = time.process_time() - start
        process.send_signal(2)
        process.communicate()
    held = sum(int(line.rpartition(" ")[2]) for line in samples.read_text().splitlines())
    return held / SAMPLES_A_SECOND / seconds


def memory_with_64_threads(files: list[str]) -> int:
    tokenizer = load(GPT2)
    with anonymous_growth() as growth:
        job(files, tokenizer, 64)
    return growth.peak


def scaling(folder: Path, kind: str, size: int, tokenizer: Any) -> float:
    """Reports the figures for one kind of file, and returns its MB a second on two threads."""
    files = files_of(folder, kind)

    one, two = (prepared(files, tokenizer, threads) for threads in (1, 2))
    clear(files)
    job(files, tokenizer, 16)
    seconds = in_turns({"one": one_core()(one), "two": two}, 5, lambda _: clear(files))
    heading(KINDS[kind])
    report("on two threads", size / 1e6 / seconds["two"], "MB/s")
    report("two threads over one", seconds["one"] / seconds["two"], "x", at_least=1.8)
    busiest = sorted(busiest_thread(files, tokenizer) for _ in range(3))[1]
    report("the busiest of all threads, with 16", 100 * busiest, "%", at_most=8.5)
    report("under the GIL", 100 * share_with_the_gil(files, tokenizer), "%", at_most=10)
    return size / 1e6 / seconds["two"]


def group_texts(rows: dict[str, list[list[int]]]) -> dict[str, list[list[int]]]:
    ids = list(chain(*rows["input_ids"]))
    return {"input_ids": [ids[at : at + BLOCK] for at in range(0, len(ids) - BLOCK + 1, BLOCK)]}


def stock_job(files: list[str], tokenizer: Any, target: Path, processes: int | None) -> None:
    import datasets

    texts = datasets.Dataset.from_parquet(files, cache_dir=str(target / "cache"))
    how = {"batched": True, "num_proc": processes}
    ids = texts.map(partial(ids_of, tokenizer), remove_columns="text", **how)
    ids.map(group_texts, **how).save_to_disk(target / "saved")


def datatrove_job(folder: Path, tokenizer_file: str, target: Path) -> None:
    from datatrove.executor import LocalPipelineExecutor
    from datatrove.pipeline.readers import ParquetReader
    from datatrove.pipeline.tokens import DocumentTokenizer

    steps = [
        ParquetReader(str(folder), glob_pattern="*.parquet", recursive=False),
        DocumentTokenizer(
            str(target / "saved"), tokenizer_file, "<|endoftext|>", shuffle_documents=False
        ),
    ]
    LocalPipelineExecutor(steps, logging_dir=str(target / "logs")).run()


def whole_job(folder: Path, tokenizer: Any) -> None:
    files, target = files_of(folder, PARQUET), folder / "target"

    def unload(_peer: str) -> None:
        engine._engines.clear()
        clear(files)

    peers = {
        f"datasets, num_proc={processes}": partial(stock_job, files, tokenizer, target, processes)
        for processes in (None, 2)
    }
    stock = list(peers)
    if importlib.util.find_spec("datatrove"):
        tokenizer.backend_tokenizer.save(saved := str(folder / "tokenizer"))
        peers["datatrove"] = partial(datatrove_job, folder, saved, target)
    # The peers take a minute each, so they run once, between padwise's turns.
    turns = [
        in_turns({name: run, "padwise": partial(job, files, tokenizer, None)}, 1, unload)
        for name, run in peers.items()
    ]
    own = sum(turn["padwise"] for turn in turns) / len(turns)
    seconds = {name: turn[name] for name, turn in zip(peers, turns, strict=True)}

    first = pq.read_table(files[0])["text"][:200].to_pylist()
    ids = [id for row in tokenizer(first)["input_ids"] for id in (*row, tokenizer.eos_token_id)]
    blocks = padwise.Dataset(target).select(range(len(ids) // BLOCK))
    assert [block["input_ids"] for block in blocks] == group_texts({"input_ids": [ids]})[
        "input_ids"
    ]

    heading("the whole job from Parquet, on all cores, with loading the engine")
    for name, value in {**seconds, "padwise": own}.items():
        report(name, value, "s")
    report(
        "padwise over datasets at its best", min(map(seconds.get, stock)) / own, "x", at_least=25
    )
    if "datatrove" in seconds:
        report("padwise over datatrove, which does not pack", seconds["datatrove"] / own, "x")
    for times in (2, 20):
        clear(files)
        peak = in_new_process(memory_with_64_threads, files * times)
        report(f"anonymous memory with 64 threads, for {times} times the text", peak / 1e6, "MB")


def main(folder: Path) -> None:
    size, tokenizer = write_corpus(folder), load(GPT2)
    speeds = {kind: scaling(folder, kind, size, tokenizer) for kind in KINDS}
    report("over documents in Parquet", speeds[LINES] / speeds[PARQUET], "x", at_least=0.55)
    whole_job(folder, tokenizer)
