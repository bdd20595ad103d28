"""What tokenizing lets users store: a cache, pickles and a loader's state.

python tests/stored/tokenized_samples.py tests/fixtures/tokenized-vN
"""

import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

import tokenizers
from stored_samples import Pickler, advanced, plain

from padwise import Dataset, Loader, Stream

TEXTS = [" ".join("abc"[word * row % 3] for word in range(row % 5 + 1)) for row in range(20)]
IDS = [["?abc".index(word) for word in text.split()] for text in TEXTS]


def tokenizer():
    made = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "a": 1, "b": 2, "c": 3}, "?"))
    made.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return made


def stream_in(folder):
    (folder / "a.txt").write_text("\n".join(TEXTS[:9]), newline="")
    (folder / "b.csv").write_text("\n".join(["text", *TEXTS[9:]]), newline="")
    set_times(folder)
    return Stream([folder / "a.txt", folder / "b.csv"], batch_size=4).tokenize(tokenizer())


def loader_in(folder):
    return Loader(stream_in(folder), batch_size=3, shuffle=True)


def cached_in(folder):
    return Dataset({"text": TEXTS}).tokenize(
        tokenizer(), cache_dir=folder / "cache", progress=False
    )


def set_times(folder):
    for path in folder.rglob("*"):
        os.utime(path, (1_700_000_000, 1_700_000_000))


def main(target):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        cached_in(folder)
        stream = stream_in(folder)
        shutil.copytree(folder / "cache", target / "cache", ignore=shutil.ignore_patterns("*.lock"))
        with (target / "objects.pickle").open("xb") as file:
            Pickler(file, folder, object()).dump([stream, cached_in(folder)])
        loader = advanced(loader_in(folder))
        state = loader.state_dict()
        loader.load_state_dict(state)
        stored = {"state": state, "rest": plain(list(loader))}
        (target / "state.json").write_text(json.dumps(stored) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
