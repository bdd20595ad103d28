"""Compares padwise's ids with the tokenizer's on seeded random words, and counts the wrong rows.

PYTHONPATH=examples python tests/text/random_words.py 20_000_000 [gpt2 smollm2 bert-uncased xlm-r]

The running sample looks only at the start of a row, so the words follow a long and plain start.
"""

import string
import sys
import unicodedata
import warnings

import numpy as np
from text_support import SCRIPTS, own_ids, shared, tokenize

from padwise._text import encoder

TOKENIZERS = ["gpt2", "smollm2", "bert-uncased", "xlm-r"]
START = "the " * (encoder._CHARACTERS_CHECKED // 4 + 1)
WORDS_A_ROW, ROWS_AT_ONCE = 5000, 20
#: The letters of each kind of word, and how often that kind occurs.
ALPHABETS = {
    string.ascii_lowercase: 0.45,
    string.ascii_letters: 0.3,
    string.ascii_letters + string.digits + string.punctuation: 0.15,
    "".join(sorted(set(unicodedata.normalize("NFKC", "".join(SCRIPTS[:13]))))): 0.1,
}


def random_row(rng):
    """A word has 1 to 12 letters, since the engine looks up short and long ones differently."""
    lengths = rng.integers(2, 14, WORDS_A_ROW)
    kinds = np.repeat(rng.choice(len(ALPHABETS), WORDS_A_ROW, p=[*ALPHABETS.values()]), lengths)
    points = np.empty(len(kinds), "<u4")
    for kind, alphabet in enumerate(ALPHABETS):
        points[kinds == kind] = rng.choice([*map(ord, alphabet)], (kinds == kind).sum())
    points[lengths.cumsum() - 1] = rng.choice([*b"   \n"], WORDS_A_ROW)
    return START + points.tobytes().decode("utf-32-le")


def wrong_rows(name, words):
    """The numbers of the rows whose ids differ. A row's number is its seed."""
    tokenizer, wrong, rows = shared(name), [], range(words // WORDS_A_ROW)
    for start in rows[::ROWS_AT_ONCE]:
        seeds = rows[start : start + ROWS_AT_ONCE]
        texts = [random_row(np.random.default_rng(seed)) for seed in seeds]
        got = tokenize(tokenizer, texts, num_threads=1)["input_ids"]
        pairs = zip(seeds, got, own_ids(tokenizer, texts), strict=True)
        wrong += [seed for seed, ours, theirs in pairs if ours != theirs]
    return wrong


def main(words, *names):
    warnings.filterwarnings("error", "padwise's engine")
    has_failed = False
    for name in names or TOKENIZERS:
        wrong = wrong_rows(name, int(words))
        print(f"{name}: {int(words):,} words, {len(wrong)} wrong rows {wrong[:10]}", flush=True)
        has_failed |= bool(wrong)
    return has_failed


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
