"""Draws the README's chart."""

from pathlib import Path

import matplotlib as mpl
from matplotlib.figure import Figure

CHART = Path(__file__).resolve().parent.parent / "docs" / "speed.svg"
#: From docs/benchmarks.md.
HEADLINES = {
    "training a BERT classifier on a CPU\nover the stock Trainer": 4.1,
    "text files to saved blocks\nover datasets.map and save_to_disk": 17,
    "tokenizing with GPT-2 on one core\nover datasets.map": 23,
    "padding 256 rows\nover datasets + DataCollatorWithPadding": 607,
    "padding 32 short rows\nover the same": 146,
    "masked language modelling\nover the stock collator": 212,
    "best-fit packing\nover trl.pack_dataset": 65,
    "packing end to end\nover group_texts with itertools.chain": 38,
    "streaming Parquet into batches\nover datasets streaming": 24,
    "saving a shuffled view\nover save_to_disk": 8.2,
}


def main() -> None:
    figure = Figure(figsize=(8, 0.45 * len(HEADLINES) + 0.6), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh(list(HEADLINES), HEADLINES.values(), height=0.6, color="#2b6cb0", log=True)
    axes.bar_label(bars, padding=3)
    axes.set(xlim=(1, 1000), xlabel="times faster (log scale)")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.tick_params(axis="y", length=0, labelsize=9)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    # The same figures then give the same file.
    with mpl.rc_context({"svg.hashsalt": "padwise", "svg.fonttype": "none"}):
        figure.savefig(CHART, metadata={"Date": None})


if __name__ == "__main__":
    main()
