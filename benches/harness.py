"""What the benchmarks share: workloads, timing in turns, memory, and reporting."""

import gc
import json
import multiprocessing
import statistics
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

CHUNK_ROWS = 1000
ENOUGH_SECONDS = 15
RESULTS = Path(__file__).resolve().parent / "results"


@dataclass(frozen=True)
class Figure:
    heading: str
    label: str
    value: float
    unit: str
    at_least: float | None
    at_most: float | None

    @property
    def target(self) -> str:
        bounds = {"at least": self.at_least, "at most": self.at_most}
        return " and ".join(
            f"{kind} {bound:g}" for kind, bound in bounds.items() if bound is not None
        )

    @property
    def is_met(self) -> bool:
        is_enough = self.at_least is None or self.value >= self.at_least
        return is_enough and (self.at_most is None or self.value <= self.at_most)


_figures: list[Figure] = []
_heading = ""


@dataclass(frozen=True)
class Workload:
    name: str
    batch_size: int
    median: int
    cap: int


SHORT = Workload("short", 32, 32, 128)
SFT = Workload("sft", 8, 600, 4096)
BERT = Workload("bert", 256, 150, 512)
BIG = Workload("big", 1000, 150, 512)
WORKLOADS = (SHORT, SFT, BERT, BIG)


def token_lists(rows: int, median: int, cap: int, seed: int = 0) -> pa.ListArray:
    """Random int32 ids in rows of log-normal length (sigma 0.7)."""
    rng = np.random.default_rng(seed)
    lengths = np.clip(rng.lognormal(np.log(median), 0.7, rows).astype(np.int64), 1, cap)
    offsets = np.concatenate([[0], np.cumsum(lengths)]).astype(np.int32)
    return pa.ListArray.from_arrays(offsets, rng.integers(1000, 30000, offsets[-1], np.int32))


def mapped_dataset(table: pa.Table, path: Path) -> Any:
    """Writes `table` in 1,000-row chunks and maps it as a `datasets.Dataset`."""
    import datasets

    with pa.ipc.new_stream(str(path), table.schema) as writer:
        writer.write_table(table, max_chunksize=CHUNK_ROWS)
    return datasets.Dataset.from_file(str(path))


def in_turns(
    peers: Mapping[str, Callable[[], object]],
    rounds: int = 5,
    before: Callable[[str], object] = lambda _: gc.collect(),
    enough: float = ENOUGH_SECONDS,
) -> dict[str, float]:
    """The median seconds of each peer. They take turns, so that drift hits all alike.

    `before` gets the name of the peer that is next. A peer that has run for `enough` seconds takes
    no more turns, since so long a time averages its own noise.
    """
    seconds: dict[str, list[float]] = {name: [] for name in peers}
    for _ in range(rounds):
        for name, run in peers.items():
            if sum(seconds[name]) >= enough:
                continue
            before(name)
            start = time.perf_counter()
            run()
            seconds[name].append(time.perf_counter() - start)
    return {name: statistics.median(times) for name, times in seconds.items()}


def in_new_process(function: Callable[..., Any], *arguments: object) -> Any:
    """For measuring memory, whose growth would be hidden by what this process has freed."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        result, figures = pool.submit(_with_figures, _heading, function, *arguments).result()
    _figures.extend(figures)
    return result


def _with_figures(
    under: str, function: Callable[..., Any], *arguments: object
) -> tuple[Any, list[Figure]]:
    global _heading
    _heading = under
    return function(*arguments), _figures


def anonymous_bytes() -> int:
    """Resident memory that no file backs. Linux only."""
    status = Path("/proc/self/status").read_text()
    return int(status.partition("RssAnon:")[2].split()[0]) * 1024


@dataclass
class Growth:
    peak: int = 0


@contextmanager
def anonymous_growth() -> Iterator[Growth]:
    """Samples how far anonymous memory rises above its level on entry."""
    gc.collect()
    growth, before, done = Growth(), anonymous_bytes(), threading.Event()

    def sample() -> None:
        while not done.wait(0.002):
            growth.peak = max(growth.peak, anonymous_bytes() - before)

    sampler = threading.Thread(target=sample)
    sampler.start()
    try:
        yield growth
    finally:
        done.set()
        sampler.join()
        growth.peak = max(growth.peak, anonymous_bytes() - before)


def heading(text: str) -> None:
    """Prints what the next figures are about, and files them under that text."""
    global _heading
    _heading = text
    print(text, flush=True)


def report(
    label: str,
    value: float,
    unit: str = "",
    *,
    at_least: float | None = None,
    at_most: float | None = None,
) -> None:
    """Records and prints one figure, and how it stands against its target if it has one."""
    figure = Figure(_heading, label.strip(), float(value), unit, at_least, at_most)
    _figures.append(figure)
    verdict = f"{figure.target}: {'met' if figure.is_met else 'MISSED'}" if figure.target else ""
    print(f"  {label:<66}{value:>12,.2f} {unit:<9}{verdict}".rstrip(), flush=True)


def results_of(name: str) -> Path:
    return RESULTS / f"{name}.json"


def write_results(name: str) -> None:
    RESULTS.mkdir(exist_ok=True)
    results_of(name).write_text(json.dumps(list(map(asdict, _figures)), indent=2) + "\n")


def read_results(name: str) -> list[Figure]:
    return [Figure(**fields) for fields in json.loads(results_of(name).read_text())]
