"""`make valgrind`: runs every `unsafe` path, and fails on any report with our code on its stack.

CPython, NumPy and the loader have reports of their own, which are why the exit code is no use.
"""

import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest import mock
from xml.etree import ElementTree


def exercise():
    import numpy as np
    import pyarrow as pa

    import padwise
    import reference
    from layouts import random_column, random_table, raw_list

    for seed in range(60):
        rng = random.Random(seed)
        rows = [{"input_ids": [7] * rng.randint(0, 300)} for _ in range(rng.randint(1, 8))]
        options = {"objective": "causal", "padding_free": seed % 2 == 0, "return_tensors": "np"}
        data = padwise.Dataset(random_table(rng, rows))
        assert data.__getitems__([0])[0]["input_ids"] == rows[0]["input_ids"]
        data.__getitems__([0])  # leaves a row to be reused
        batch = padwise.Collator(**options)(data.__getitems__(range(len(rows))))
        exported = data.shuffle(seed).pack(64, overflow="split", separator=1).to_arrow()
        # What was handed out must outlive the source.
        del data
        assert reference.lists(batch) == reference.collate(rows, **options)
        assert reference.lists(padwise.pad_batch(rows, **options)) == reference.lists(batch)
        exported.validate(full=True)
        nested = random_column(rng, [[[1, None], None], [], None], 2)
        assert padwise.pad_batch(nested, nulls="pad", return_tensors="np")["input_ids"].sum() == 1
    for _ in range(3):
        large = padwise.pad_batch({"x": np.ones((1000, 500), np.int32)}, return_tensors="np")
        assert large["x"].sum() == large["x_mask"].sum() == 500_000
    # torch is too slow under valgrind, so NumPy takes one capsule, and the other is left unused.
    capsules = []
    with mock.patch("padwise._collate.builder._from_dlpack", return_value=capsules.append):
        padwise.pad_batch({"input_ids": [[1, 2], [3]]})
    owner = SimpleNamespace(__dlpack__=lambda **_: capsules[0], __dlpack_device__=lambda: (1, 0))
    assert np.from_dlpack(owner).tolist() == [[1, 2], [3, 0]]
    capsules.clear()
    for offsets in ([0, 1, 1000, 3], [0, 1, -5, 3], [0, 1, 1000]):
        try:
            padwise.pad_batch(raw_list(offsets, [1, 2, 3], pa.int64()), return_tensors="np")
        except padwise.DataError:
            continue
        raise AssertionError(f"{offsets} were accepted")


def is_ours(report):
    def mentions(tag, text):
        return any(text in (element.text or "") for element in report.iter(tag))

    # PyO3 and rust-numpy each keep a few bytes for good when they are first used.
    leaks_once = mentions("kind", "Leak_") and mentions("fn", "OnceCell")
    return mentions("obj", "padwise/_native") and not leaks_once


def main():
    allocators = {"PYTHONMALLOC": "malloc", "ARROW_DEFAULT_MEMORY_POOL": "system"}
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder) / "valgrind.xml"
        valgrind = ["valgrind", "--xml=yes", f"--xml-file={log}", "--fair-sched=yes"]
        command = [*valgrind, "--show-leak-kinds=definite", sys.executable, __file__, "exercise"]
        subprocess.run(command, env=os.environ | allocators, check=True)
        reports = ElementTree.parse(log).findall("error")
    ours = list(filter(is_ours, reports))
    for report in ours:
        print(report.findtext("what") or report.findtext("xwhat/text"))
        for frame in report.iter("frame"):
            print("   ", frame.findtext("fn") or frame.findtext("obj"))
    print(f"{len(ours)} of {len(reports)} reports involve padwise")
    sys.exit(bool(ours))


if __name__ == "__main__":
    exercise() if sys.argv[1:] else main()
