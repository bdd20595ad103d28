"""Planning a mix, beside `interleave_datasets` and Grain, and batches from mixes and Megatron."""

import sys
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
from harness import (
    WORKLOADS,
    anonymous_growth,
    heading,
    in_new_process,
    in_turns,
    mapped_dataset,
    report,
    token_lists,
)
from numpy.typing import NDArray

import padwise

SOURCES = 100
WEIGHTS = np.full(SOURCES, 1 / SOURCES)
#: The medians of the sources' lengths run from 50 to 500.
MEDIANS = np.geomspace(50, 500, SOURCES)


def source_lengths(rows: int) -> list[NDArray[np.int64]]:
    """Each source has about as many tokens, so that a mix by tokens reads nearly all rows."""
    rng, counts = np.random.default_rng(0), rows / MEDIANS / (1 / MEDIANS).sum()
    return [
        rng.lognormal(np.log(median), 0.7, int(count) + 1).astype(np.int64) + 1
        for median, count in zip(MEDIANS, counts, strict=True)
    ]


def share_error(tokens: NDArray[np.floating]) -> float:
    """The percentage of all tokens that would have to move to another source."""
    return float(np.abs(tokens / tokens.sum() - WEIGHTS).sum() / 2 * 100)


def plan_with_padwise(rows: int) -> tuple[float, float, float, int]:
    sources = []
    for lengths in source_lengths(rows):
        offsets = np.concatenate([[0], np.cumsum(lengths)])
        # Planning reads no tokens, so the column needs none.
        tokens = pa.Array.from_buffers(pa.null(), offsets[-1], [None])
        sources.append(padwise.Dataset(pa.LargeListArray.from_arrays(offsets, tokens)))
    with anonymous_growth() as growth:
        start = time.perf_counter()
        mixed = padwise.mix(sources, WEIGHTS)
        seconds = time.perf_counter() - start
    error = share_error(np.array([source.tokens for source in mixed.report.values()]))
    return seconds, growth.peak / len(mixed), error, len(mixed)


def plan_with_datasets(rows: int) -> tuple[float, float, float, int]:
    import datasets

    sources = [
        datasets.Dataset(pa.table({"length": lengths, "source": np.full(len(lengths), number)}))
        for number, lengths in enumerate(source_lengths(rows))
    ]
    with anonymous_growth() as growth:
        start = time.perf_counter()
        mixed = datasets.interleave_datasets(sources, list(WEIGHTS), seed=0)
        seconds = time.perf_counter() - start
    table = padwise.Dataset(mixed)
    tokens = np.bincount(table["source"].to_numpy(), table["length"].to_numpy())
    return seconds, growth.peak / len(mixed), share_error(tokens), len(mixed)


def plan_with_grain(rows: int, sample: int = 200_000) -> tuple[float, float, float, int]:
    """Grain plans nothing ahead, so this times finding the first rows, and scales that up."""
    import grain

    sources = [
        grain.MapDataset.source(lengths).map(lambda length, number=number: (number, length))
        for number, lengths in enumerate(source_lengths(rows))
    ]
    with anonymous_growth() as growth:
        start = time.perf_counter()
        mixed = grain.MapDataset.mix(sources, list(WEIGHTS))
        tokens = np.zeros(SOURCES)
        for position in range(sample):
            number, length = mixed[position]
            tokens[number] += length
        seconds = (time.perf_counter() - start) * len(mixed) / sample
    return seconds, growth.peak / len(mixed), share_error(tokens), len(mixed)


def planning(rows: int = 50_200_000) -> None:
    heading(f"planning: {rows:,} rows in {SOURCES} sources of equal weight")
    peers = {"padwise": plan_with_padwise, "datasets": plan_with_datasets, "Grain": plan_with_grain}
    turns = {name: [] for name in peers}
    for name in ("padwise", "datasets", "padwise", "Grain", "padwise"):  # the peers take minutes
        turns[name].append(in_new_process(peers[name], rows))
    for name, own in turns.items():
        seconds, memory, error, mixed = np.median(own, 0)
        is_ours = name == "padwise"
        report(f"{name}: rows in the mix", mixed / 1e6, "M")
        report(f"{name}: time", seconds, "s", at_most=3 if is_ours else None)
        report(f"{name}: peak memory", memory, "B a row", at_most=16 if is_ours else None)
        report(f"{name}: tokens from the wrong source", error, "%")


def batches(folder: Path, rows: int = 100_000, parts: int = 4) -> None:
    import torch
    from torch.nn.utils.rnn import pad_sequence

    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    from megatron_peer import indexed_dataset

    megatron, collator = indexed_dataset(), padwise.Collator()
    for workload in WORKLOADS:
        lists, prefix = token_lists(rows, workload.median, workload.cap), folder / workload.name
        table = pa.table({"input_ids": lists})
        builder = megatron.IndexedDatasetBuilder(f"{prefix}.bin", np.int32)
        builder.add_document(lists.values.to_numpy(), np.diff(lists.offsets).tolist())
        builder.finalize(f"{prefix}.idx")
        sources = [
            padwise.Dataset(mapped_dataset(own, Path(f"{prefix}-{part}.arrow")))
            for part in range(parts)
            for own in [table.slice(part * rows // parts, rows // parts)]
        ]
        ours = {
            "Arrow": padwise.Dataset(mapped_dataset(table, Path(f"{prefix}.arrow"))),
            "a mix": padwise.mix(sources, [1] * parts, by="rows"),
            "Megatron's files": padwise.Dataset(prefix),
        }
        order = np.random.default_rng(0).permutation(rows)
        steps = order[: rows - rows % workload.batch_size].reshape(-1, workload.batch_size).tolist()
        theirs = megatron.IndexedDataset(str(prefix))

        def with_megatron(step: list[int], theirs: object = theirs) -> torch.Tensor:
            return pad_sequence(
                [torch.from_numpy(theirs[at].astype(np.int64)) for at in step], True
            )

        def epoch(data: padwise.Dataset, steps: list[list[int]] = steps) -> None:
            for step in steps:
                collator(data.__getitems__(step))

        first = collator(ours["Megatron's files"].__getitems__(steps[0]))["input_ids"]
        assert torch.equal(first, with_megatron(steps[0]))
        peers = {name: lambda data=data: epoch(data) for name, data in ours.items()}
        peers["IndexedDataset + pad_sequence"] = lambda steps=steps: [
            len(with_megatron(step)) for step in steps
        ]
        seconds = in_turns(peers)
        arrow = seconds.pop("Arrow")
        heading(
            f"{workload.name}: {arrow / len(steps) * 1e6:.1f} us a batch from one Arrow dataset"
        )
        for name, taken in seconds.items():
            report(f"time from {name}", taken / arrow, "x", at_most=1.3 if name in ours else None)


def main(folder: Path) -> None:
    planning()
    batches(folder)
