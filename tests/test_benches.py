"""The benchmarks' runner and chart, in a copy of benches/ where the figures are made up."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

BENCHES = Path(__file__).resolve().parent.parent / "benches"
BENCHMARK = """
from harness import heading, in_new_process, report

def main(folder):
    {}
"""
BETWEEN_STEPS, BACK_TO_BACK = (
    "between steps: speed over the stock path",
    "speed over the stock path",
)
CHARTED = {
    "skipping": [
        ("classifier, predict, on the CPU", "padwise, over stock", 9.9),
        ("classifier, on the CPU", "padwise, over stock", 2.34),
    ],
    "trainers": [
        ("DPO, with prompts", "padwise, over stock", 3.4),
        ("SFT on rows of 200", "padwise, over stock", 1.6),
    ],
    "preparing": [("the whole job from Parquet", "padwise over datasets at its best", 56.2)],
    "collating": [
        ("bert, one thread: 256 rows", BACK_TO_BACK, 999),
        ("short: 32 rows", BETWEEN_STEPS, 67),
        ("short: 32 rows", BACK_TO_BACK, 189),
        ("bert: 256 rows", BETWEEN_STEPS, 78),
        ("bert: 256 rows", BACK_TO_BACK, 291),
    ],
}


@pytest.fixture
def benches(tmp_path):
    for folder in "benches", "docs":
        (tmp_path / folder).mkdir()
    for name in "chart.py", "harness.py", "run.py":
        shutil.copy(BENCHES / name, tmp_path / "benches")
    return tmp_path / "benches"


def python(*arguments):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True)


def run(benches, **bodies):
    for name, body in bodies.items():
        (benches / f"{name}.py").write_text(BENCHMARK.format(body))
    return python(benches / "run.py", *bodies)


def reporting(figures):
    return "; ".join(
        f"heading({heading!r}); report({label!r}, {value})" for heading, label, value in figures
    )


def results(benches, name):
    figures = json.loads((benches / "results" / f"{name}.json").read_text())
    return [(figure["heading"], figure["label"], figure["value"]) for figure in figures]


def test_targets_that_are_met_give_success(benches):
    done = run(benches, one="report('speed', 2, at_least=2); report('growth', 0, at_most=0)")
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize(
    "body",
    [
        "report('speed', 1, at_least=2)",
        "report('growth', 1, at_most=0)",
        "report('speed', 1, at_least=2, at_most=3)",
        "report('speed', float('nan'), at_least=2)",
        "from functools import partial; in_new_process(partial(report, at_least=2), 'speed', 1)",
    ],
)
def test_a_miss_gives_an_error(body, benches):
    done = run(benches, one=body)
    assert done.returncode == 1
    assert "MISSED" in done.stdout
    assert "but the target is" in done.stderr


def test_all_benchmarks_run_and_the_misses_are_listed_last(benches):
    done = run(
        benches,
        slow="heading('job'); report('speed', 1.5, 'x', at_least=2); report('time', 1, at_most=2)",
        broken="raise RuntimeError",
        large="report('memory', 3, 'MB', at_most=2)",
        fine="report('speed', 3, at_least=2)",
    )
    assert done.returncode == 1
    assert results(benches, "fine") == [("", "speed", 3)]
    assert done.stderr.splitlines()[-4:] == [
        "== missed",
        "  slow / job / speed: 1.5 x, but the target is at least 2",
        "  broken: failed with exit status 1",
        "  large / memory: 3 MB, but the target is at most 2",
    ]


def test_the_results_hold_the_figures_of_other_processes_too(benches):
    body = "heading('job'); report('here', 1); in_new_process(report, 'there', 2)"
    assert run(benches, one=body).returncode == 0
    assert results(benches, "one") == [("job", "here", 1), ("job", "there", 2)]


def test_a_benchmark_that_fails_leaves_no_older_results(benches):
    assert run(benches, one="report('speed', 1)").returncode == 0
    assert run(benches, one="raise RuntimeError('It fails')").returncode == 1
    assert not (benches / "results" / "one.json").exists()


def test_the_chart_shows_the_figures_of_a_run(benches):
    run(benches, **{name: reporting(figures) for name, figures in CHARTED.items()})
    drawn = python(benches / "chart.py")
    assert drawn.returncode == 0, drawn.stderr
    chart = (benches.parent / "docs" / "speed.svg").read_text()
    numbers = re.findall(r">([\d.]+)</text>", chart)
    bars = [number for number in numbers if number not in ("1", "10", "100", "1000")]
    assert bars == ["2.3", "1.6", "3.4", "56", "67", "78", "189", "291"]


def test_the_chart_names_the_benchmarks_whose_figures_it_lacks(benches):
    partly = reporting(CHARTED["skipping"][:1])
    run(benches, skipping=partly, trainers=reporting(CHARTED["trainers"]))
    drawn = python(benches / "chart.py")
    assert drawn.returncode == 1
    assert drawn.stderr.endswith('Run: make bench ONLY="skipping preparing collating"\n')
    assert not (benches.parent / "docs" / "speed.svg").exists()
