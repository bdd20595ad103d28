"""Runs the named benchmarks, or all of them, each in a process of its own.

The exit status is 1 if any of them missed a target or failed.
"""

import importlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from harness import read_results, results_of, write_results

BENCHMARKS = (
    "collating",
    "roles",
    "scale",
    "training",
    "skipping",
    "sharing",
    "trainers",
    "packing",
    "mixing",
    "inference",
    "saving",
    "loading",
    "ranks",
    "files",
    "tokenizing",
    "tasks",
    "preparing",
)
HERE = Path(__file__).resolve().parent
#: This option makes the script the process of one benchmark.
MEASURE = "--measure"


def measure(name: str) -> None:
    os.environ.setdefault("HF_DATASETS_DISABLE_PROGRESS_BARS", "1")
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")
    sys.path.append(str(HERE.parent / "examples"))
    with tempfile.TemporaryDirectory() as folder:
        importlib.import_module(name).main(Path(folder))
    write_results(name)


def run(name: str) -> list[str]:
    """Returns a line for each target that the benchmark missed, or one that says it failed."""
    print(f"\n== {name}", flush=True)
    results_of(name).unlink(missing_ok=True)
    if status := subprocess.run([sys.executable, __file__, MEASURE, name]).returncode:
        return [f"{name}: failed with exit status {status}"]
    misses = []
    for figure in read_results(name):
        if not figure.is_met:
            where = " / ".join(filter(None, (name, figure.heading, figure.label)))
            amount = f"{figure.value:g} {figure.unit}".rstrip()
            misses.append(f"{where}: {amount}, but the target is {figure.target}")
    return misses


def main(names: list[str]) -> None:
    if misses := [miss for name in names for miss in run(name)]:
        sys.exit("\n  ".join(["\n== missed", *misses]))


if __name__ == "__main__":
    if sys.argv[1:2] == [MEASURE]:
        measure(sys.argv[2])
    else:
        main(sys.argv[1:] or list(BENCHMARKS))
