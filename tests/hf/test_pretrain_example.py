"""examples/pretrain.py on two ranks, killed and resumed."""

import json
import subprocess

import psutil
import pyarrow as pa
import pyarrow.parquet as pq

import pretrain
from real_ranks import torchrun


def test_a_killed_run_ends_as_an_unbroken_one(tmp_path, texts):
    for name in ("web", "books", "code"):
        (tmp_path / name).mkdir()
    lines = (json.dumps({"text": text}) for text in texts[:60])
    (tmp_path / "web" / "0.jsonl").write_text("\n".join(lines))
    (tmp_path / "books" / "0.txt").write_text("\n".join(texts[60:90]), encoding="utf-8")
    pq.write_table(pa.table({"text": texts[90:120]}), tmp_path / "code" / "0.parquet")

    def steps(output, kill_at=None):
        arguments = f"web=6 books=3 code=1 --output {output} --tokens 3000 --length 16".split()
        options = {"cwd": tmp_path, "stdout": subprocess.PIPE, "text": True}
        with torchrun(pretrain.__file__, *arguments, **options) as process:
            printed = []
            for line in process.stdout:
                printed += [line] * line.startswith("step")
                if len(printed) == kill_at:
                    for rank in psutil.Process(process.pid).children():
                        rank.kill()
                    return printed
            assert process.wait() == 0
            return printed

    unbroken = steps("unbroken")
    assert steps("broken", kill_at=7) == unbroken[:7]
    rest = steps("broken")
    assert 0 < len(rest) <= len(unbroken) - 5
    assert rest == unbroken[-len(rest) :]
