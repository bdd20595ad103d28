"""Runs the named benchmarks, or all of them, each in a process of its own."""

import importlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from harness import results_of, write_results

BENCHMARKS = (
    "collating",
    "roles",
    "scale",
    "training",
    "skipping",
    "packing",
    "mixing",
    "inference",
    "saving",
    "loading",
    "ranks",
    "files",
    "tokenizing",
)
HERE = Path(__file__).resolve().parent


def main(names: list[str]) -> None:
    if len(names) > 1:
        for name in names:
            subprocess.run([sys.executable, __file__, name], check=True)
        return
    os.environ.setdefault("HF_DATASETS_DISABLE_PROGRESS_BARS", "1")
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")
    sys.path.append(str(HERE.parent / "examples"))
    print(f"\n== {names[0]}", flush=True)
    results_of(names[0]).unlink(missing_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        importlib.import_module(names[0]).main(Path(folder))
    write_results(names[0])


if __name__ == "__main__":
    main(sys.argv[1:] or list(BENCHMARKS))
