"""Packing written out as Arrow, beside `group_texts` and TRL, and planning on real lengths."""

import json
import os
import time
from itertools import chain
from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa
import seqpacker
from harness import anonymous_growth, heading, in_turns, mapped_dataset, report, token_lists
from trl import pack_dataset

import padwise

#: The packs that best-fit-decreasing needs for the histograms of Krell et al. (arXiv:2107.02027).
BEST_FIT_DECREASING = {"wikipedia": 8_138_483, "squad_1_1": 40_631}
IN_MEMORY = {"keep_in_memory": True, "load_from_cache_file": False}


def show(seconds: dict[str, float], tokens: int) -> None:
    for name, time_taken in seconds.items():
        report(name, tokens / time_taken / 1e6, "M tok/s")


def concat(folder: Path, rows: int = 100_000, block: int = 384) -> None:
    lists = token_lists(rows, 40, 512)
    mapped = mapped_dataset(pa.table({"input_ids": lists}), folder / "concat.arrow")

    def cut(tokens: list[int]) -> dict[str, list[list[int]]]:
        starts = range(0, len(tokens) - block + 1, block)
        return {"input_ids": [tokens[start : start + block] for start in starts]}

    options = {"batched": True, "batch_size": 2000, **IN_MEMORY}
    seconds = in_turns(
        {
            "map(group_texts), joining with sum": lambda: mapped.map(
                lambda batch: cut(sum(batch["input_ids"], [])),  # noqa: RUF017
                **options,
            ),
            "map(group_texts), joining with chain": lambda: mapped.map(
                lambda batch: cut(list(chain(*batch["input_ids"]))), **options
            ),
            'trl.pack_dataset(strategy="wrapped")': lambda: pack_dataset(
                mapped, block, "wrapped", map_kwargs={"batch_size": 2000, **IN_MEMORY}
            ),
            "padwise": lambda: padwise.Dataset(mapped).pack(block, strategy="concat").to_arrow(),
        },
        rounds=3,
    )
    heading(f"concat: {rows:,} rows of median 40 into blocks of {block}")
    show(seconds, len(lists.values))
    # The target is for the form that people wait hours for, at half a million tokens a second.
    ours = seconds.pop("padwise")
    for name, time_taken in seconds.items():
        report(
            f"speed over {name}", time_taken / ours, "x", at_least=300 if "sum" in name else None
        )


def best_fit(folder: Path, rows: int = 100_000, length: int = 2048) -> None:
    lists = token_lists(rows, 300, length)
    mapped = mapped_dataset(pa.table({"input_ids": lists}), folder / "best_fit.arrow")
    peers = {
        "trl.pack_dataset": lambda: pack_dataset(mapped, length, "bfd", map_kwargs=IN_MEMORY),
        "padwise": lambda: padwise.Dataset(mapped).pack(length).to_arrow(),
    }
    seconds = in_turns(peers)
    heading(f"best fit: {rows:,} rows of median 300 into packs of {length}")
    show(seconds, len(lists.values))
    report("speed over TRL", seconds["trl.pack_dataset"] / seconds["padwise"], "x", at_least=15)
    for name, peer in peers.items():
        report(f"packs that {name} makes", len(peer()))


def planning(rows: int = 2_000_000, length: int = 2048) -> None:
    """From a column to the members of each pack. seqpacker is given the lengths ready."""
    lengths = np.random.default_rng(0).lognormal(np.log(300), 0.7, rows).astype(np.int64)
    lengths = lengths.clip(1, length)
    data, packer = without_tokens(lengths), seqpacker.Packer(length, "obfd")
    peers = {
        "padwise": lambda: len(data.pack(length)),
        "seqpacker": lambda: len(packer.pack_flat(lengths)[1]) + 1,
    }
    seconds = in_turns(peers)
    heading(f"planning best fit: {rows:,} rows of median 300 into packs of {length}")
    for name, peer in peers.items():
        report(f"{name}, making {peer():,} packs", seconds[name] * 1e3, "ms")
    report("speed over seqpacker", seconds["seqpacker"] / seconds["padwise"], "x")


def without_tokens(lengths: np.ndarray) -> padwise.Dataset:
    """Planning reads no tokens, so the column needs none."""
    offsets = np.concatenate([[0], np.cumsum(lengths)])
    tokens = pa.Array.from_buffers(pa.null(), offsets[-1], [None])
    return padwise.Dataset(pa.LargeListArray.from_arrays(offsets, tokens))


def histograms() -> None:
    if not os.environ.get("PADWISE_TEST_DATA"):
        print("published histograms: skipped, because PADWISE_TEST_DATA is not set")
        return
    path = Path(os.environ["PADWISE_TEST_DATA"]) / "length-histograms.json"
    for name, histogram in json.loads(path.read_text()).items():
        lengths = np.repeat(np.arange(1, len(histogram["counts"]) + 1), histogram["counts"])
        data = without_tokens(np.random.default_rng(0).permutation(lengths))
        with anonymous_growth() as growth:
            start = time.perf_counter()
            packed = data.pack(histogram["max_length"])
            seconds = time.perf_counter() - start
        heading(f"{name}: {len(data):,} rows into packs of {histogram['max_length']}")
        report(
            "packs beyond best-fit-decreasing", len(packed) - BEST_FIT_DECREASING[name], at_most=0
        )
        report("planning", seconds, "s", at_most=5)
        if name == "wikipedia":  # the other fits in memory that the process has already
            report("peak anonymous memory", growth.peak / len(data), "B a row", at_most=32)


def main(folder: Path) -> None:
    datasets.disable_progress_bars()
    concat(folder)
    best_fit(folder)
    planning()
    histograms()
