"""Draws the README's chart from the figures that `make bench` left in benches/results/."""

import sys
from pathlib import Path
from typing import NamedTuple

import matplotlib as mpl
from harness import read_results, results_of
from matplotlib.figure import Figure

CHART = Path(__file__).resolve().parent.parent / "docs" / "speed.svg"


class Source(NamedTuple):
    """Says which figure of a benchmark a bar shows."""

    benchmark: str
    heading_start: str
    label: str

    def read(self) -> float | None:
        figures = read_results(self.benchmark) if results_of(self.benchmark).exists() else []
        for figure in figures:
            if figure.heading.startswith(self.heading_start) and figure.label == self.label:
                return figure.value
        return None


#: Each bar is named by its job and, below that, its conditions.
WHOLE_JOBS = {
    "training a BERT classifier\nover Trainer; 4 layers, 79% padding": Source(
        "skipping", "classifier, on the CPU", "padwise, over stock"
    ),
    "fine-tuning a Llama\nover SFTTrainer; 4 layers, 39% padding": Source(
        "trainers", "SFT on rows of 200", "padwise, over stock"
    ),
    "preference pairs\nover DPOTrainer; 4 layers, prompts of 200": Source(
        "trainers", "DPO", "padwise, over stock"
    ),
    "Parquet to saved blocks\nover map and save_to_disk; GPT-2, 160 MB": Source(
        "preparing", "the whole job", "padwise over datasets at its best"
    ),
}
COLLATING = {
    "32 short rows, between steps\nmedian 32 tokens; cold caches": Source(
        "collating", "short:", "between steps: speed over the stock path"
    ),
    "256 rows, between steps\nmedian 150 tokens; cold caches, two threads": Source(
        "collating", "bert:", "between steps: speed over the stock path"
    ),
    "32 short rows, back to back\nwarm caches": Source(
        "collating", "short:", "speed over the stock path"
    ),
    "256 rows, back to back\nwarm caches, two threads": Source(
        "collating", "bert:", "speed over the stock path"
    ),
}
PANELS = (
    ("Whole jobs, on a CPU", WHOLE_JOBS, "#2b6cb0"),
    ("Collating alone, over datasets + DataCollatorWithPadding", COLLATING, "#90a4bd"),
)


def read_speeds() -> dict[Source, float | None]:
    speeds = {source: source.read() for _, sources, _ in PANELS for source in sources.values()}
    if missing := [source for source, speed in speeds.items() if speed is None]:
        lines = "".join(f"  {' / '.join(source)}\n" for source in missing)
        names = " ".join(dict.fromkeys(source.benchmark for source in missing))
        sys.exit(f'benches/results/ lacks these figures:\n{lines}Run: make bench ONLY="{names}"')
    return speeds


def main() -> None:
    speeds = read_speeds()
    figure = Figure(figsize=(8, 5.5), layout="constrained")
    heights = [len(sources) for _, sources, _ in PANELS]
    panels = figure.subplots(len(PANELS), sharex=True, height_ratios=heights)
    for axes, (title, sources, color) in zip(panels, PANELS, strict=True):
        widths = [speeds[source] for source in sources.values()]
        bars = axes.barh(list(sources), widths, height=0.6, color=color, log=True)
        axes.bar_label(bars, [f"{width:.{1 if width < 10 else 0}f}" for width in widths], padding=3)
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
