"""From text files to a folder of packs, on all machines of a Ray cluster.

    python examples/prepare_on_ray.py packs corpus/*.jsonl

Every machine must see the files and the folder at the same paths. Each file is one task, so have
more files than cores. After a failure, the same command does only the files that are left.
"""

import argparse
import hashlib
from pathlib import Path
from typing import Any

import ray
from transformers import AutoTokenizer

import padwise


def prepare(files: list[Path], output: Path, tokenizer_name: str, length: int) -> padwise.Dataset:
    tokenizer = AutoTokenizer.from_pretrained(tokenizer_name)
    files = [file.resolve() for file in files]
    # The folder gets its name only once it is whole. Another job does not take over its parts.
    job = [tokenizer_name, length, *((str(file), file.stat().st_mtime_ns) for file in files)]
    digest = hashlib.sha256(repr(job).encode()).hexdigest()[:16]
    unfinished = output.resolve().with_name(f".{output.name}-{digest}")

    def save_packs(task: dict[str, Any]) -> dict[str, Any]:
        part = unfinished / f"part-{task['id']:06}"
        if not part.exists():
            texts = padwise.Stream(files[task["id"]], columns=["text"])
            documents = texts.tokenize(tokenizer, num_threads=1)  # Ray gives a task one core.
            packs = documents.pack(length, overflow="split", separator=tokenizer.eos_token_id)
            packs.save(part, resume=True, progress=False)
        return task

    ray.data.range(len(files), override_num_blocks=len(files)).map(save_packs).materialize()
    return padwise.Dataset(unfinished.rename(output))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("output", type=Path)
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--tokenizer", default="openai-community/gpt2")
    parser.add_argument("--length", type=int, default=1024)
    given = parser.parse_args()
    if given.output.exists():
        parser.error(f"{given.output} exists already")
    print(prepare(given.files, given.output, given.tokenizer, given.length))
