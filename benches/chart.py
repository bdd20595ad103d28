"""Draws the README's chart."""

from pathlib import Path

import matplotlib as mpl
from matplotlib.figure import Figure

CHART = Path(__file__).resolve().parent.parent / "docs" / "speed.svg"
#: From docs/benchmarks.md. Each bar is named by its job and, below that, its conditions.
WHOLE_JOBS = {
    "training a BERT classifier\nover Trainer; 4 layers, 79% padding": 4.1,
    "fine-tuning a Llama\nover SFTTrainer; 4 layers, 79% padding": 5.4,
    "text to embeddings\nover SentenceTransformer.encode; MiniLM": 1.9,
    "text files to saved blocks\nover map and save_to_disk; GPT-2, 24 MB": 17,
}
COLLATING = {
    "32 short rows, between steps\nmedian 32 tokens; cold caches": 14,
    "256 rows, between steps\nmedian 150 tokens; cold caches, two threads": 108,
    "32 short rows, back to back\nwarm caches": 118,
    "256 rows, back to back\nwarm caches, two threads": 345,
}
PANELS = (
    ("Whole jobs, on a CPU", WHOLE_JOBS, "#2b6cb0"),
    ("Collating alone, over datasets + DataCollatorWithPadding", COLLATING, "#90a4bd"),
)


def main() -> None:
    figure = Figure(figsize=(8, 5), layout="constrained")
    panels = figure.subplots(len(PANELS), sharex=True)
    for axes, (title, speeds, color) in zip(panels, PANELS, strict=True):
        bars = axes.barh(list(speeds), speeds.values(), height=0.6, color=color, log=True)
        axes.bar_label(bars, padding=3)
        axes.set_title(title, loc="left", fontsize=10, fontweight="bold")
        axes.tick_params(axis="y", length=0, labelsize=9)
        axes.invert_yaxis()
        axes.spines[["top", "right"]].set_visible(False)
    panels[-1].set(xlim=(1, 1000), xlabel="times faster (log scale)")
    panels[-1].xaxis.set_major_formatter("{x:g}")
    # The same figures then give the same file.
    with mpl.rc_context({"svg.hashsalt": "padwise", "svg.fonttype": "none"}):
        figure.savefig(CHART, metadata={"Date": None})


if __name__ == "__main__":
    main()
