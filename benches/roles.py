"""Each role beside the same bytes as text, which is what a column without a role becomes."""

import warnings
from pathlib import Path

import numpy as np
import pyarrow as pa
from harness import BERT, in_turns, report, token_lists

import padwise

ROWS = 4096


def nested(values: np.ndarray, lengths: np.ndarray, *sizes: int) -> pa.Array:
    """Rows of `lengths` members, each of shape `sizes`, as lists of any length."""
    array = pa.array(values)
    for size in reversed(sizes):
        array = pa.ListArray.from_arrays(np.arange(0, len(array) + 1, size, np.int32), array)
    return pa.ListArray.from_arrays(np.cumsum([0, *lengths], dtype=np.int32), array)


def seconds_a_batch(
    data: padwise.Dataset, rows: int, **peers: padwise.Collator
) -> dict[str, float]:
    batches = np.random.default_rng(0).permutation(len(data)).reshape(-1, rows).tolist()

    def run(collator: padwise.Collator) -> None:
        for indices in batches:
            collator(data.__getitems__(indices))

    return in_turns({name: lambda it=it: run(it) for name, it in peers.items()}, rounds=9)


def main(folder: Path) -> None:
    rng = np.random.default_rng(0)
    ids = token_lists(ROWS, BERT.median, BERT.cap)
    lengths, tokens = ids.value_lengths().to_numpy(), len(ids.values)
    images = nested(rng.random(ROWS * 3 * 64 * 64, np.float32), np.full(ROWS, 3), 64, 64)
    cases = {
        "per_token, a number": ("per_token", ids),
        "per_token, a box": ("per_token", nested(rng.integers(0, 999, tokens * 4), lengths, 4)),
        "labels, frames": ("labels", nested(rng.random(tokens * 16, np.float32), lengths, 16)),
        "features, images": ("features", images),
        "concat, patches": ("concat", images),
    }
    warnings.simplefilter("error")
    for label, (role, column) in cases.items():
        data = padwise.Dataset(pa.table({"input_ids": ids, "x": column}))
        no_mask = {"mask_names": {"x": None}}
        seconds = seconds_a_batch(
            data,
            32,
            role=padwise.Collator(roles={"x": role}, **no_mask),
            text=padwise.Collator(**no_mask),
        )
        report(f"{label}: time over no role", seconds["role"] / seconds["text"], "x", at_most=1.1)
