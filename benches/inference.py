"""`infer` from text to embeddings, beside `SentenceTransformer.encode`, and its memory."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from harness import anonymous_growth, heading, in_new_process, in_turns, report, token_lists

import padwise
from corpus import docstrings

TEXTS = 5000


def embeddings() -> None:
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu").eval()
    whole = docstrings()
    paragraphs = (paragraph for text in whole for paragraph in text.split("\n\n"))
    texts = list(dict.fromkeys([*whole, *paragraphs]))[:TEXTS]
    masks, results = [], {}

    def embed(batch: Any) -> dict[str, torch.Tensor]:
        masks.append(batch["attention_mask"].flatten())
        return {"embedding": model(batch)["sentence_embedding"]}

    def ours() -> None:
        data = padwise.Dataset({"text": texts})
        data = data.tokenize(model.tokenizer, max_length=model.max_seq_length, progress=False)
        collator = padwise.Collator(model.tokenizer)
        results["ours"] = padwise.infer(data, embed, collator, max_tokens=2048, progress=False)

    seconds = in_turns(
        {"ours": ours, "theirs": lambda: results.update(theirs=model.encode(texts))}, rounds=3
    )
    found = results["ours"]["embedding"].combine_chunks().flatten().to_numpy()
    heading(f"all-MiniLM-L6-v2 on {len(texts):,} docstrings")
    report("encode", seconds["theirs"], "s")
    report("speed over encode", seconds["theirs"] / seconds["ours"], "x", at_least=1)
    report("padding", 100 * (1 - torch.cat(masks).double().mean().item()), "%", at_most=5)
    difference = np.abs(found - results["theirs"].ravel()).max()
    report("largest difference in an embedding", difference * 1e6, "ppm", at_most=10)


def peak_memory(source: Path, result: Path) -> int:
    """With a model that costs nothing, and gives 384 floats for each token."""
    table = torch.randn(30_000, 384)
    with anonymous_growth() as growth:
        padwise.infer(
            padwise.Dataset(source),
            lambda batch: {"states": table[batch["input_ids"]]},
            max_tokens=4096,
            per_token=["states"],
            path=result,
            progress=False,
        )
    return growth.peak


def memory(folder: Path) -> None:
    peaks = []
    heading("with path, and 384 floats for each token")
    for rows in (TEXTS, 10 * TEXTS):
        padwise.Dataset(token_lists(rows, 32, 256)).save(folder / f"{rows}", progress=False)
        peaks.append(in_new_process(peak_memory, folder / f"{rows}", folder / f"{rows}-result"))
        size = sum(path.stat().st_size for path in (folder / f"{rows}-result").iterdir())
        report(f"peak anonymous memory, {rows:,} rows, {size / 1e6:,.0f} MB", peaks[-1] / 1e6, "MB")
    report("ten times the rows", peaks[1] / peaks[0], "x", at_most=1.5)


def main(folder: Path) -> None:
    embeddings()
    memory(folder)
