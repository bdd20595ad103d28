"""From text to tokens, beside `datasets.map` and `apply_chat_template`.

The text is the docstrings of the installed packages, with each paragraph kept only once. Every
run of padwise loads and checks its engine anew. Loading the tokenizer itself is timed for no one.
"""

import inspect
import os
import re
import sysconfig
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from harness import heading, in_turns, report

import padwise
from padwise import _native
from padwise._text import engine as engine_module

TEXT_BYTES = 24_000_000
GPT2, SMOLLM2 = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
TARGETS = {
    GPT2: 20,
    SMOLLM2: 14,
    "google-bert/bert-base-uncased": 8,
    "google-t5/t5-small": 3,
    "FacebookAI/xlm-roberta-base": 3,
}
DOCSTRING = re.compile(r':\n *r?"""(.*?)"""', re.DOTALL)


def documents() -> list[str]:
    seen: set[str] = set()
    found, size = [], 0
    for path in sorted(Path(sysconfig.get_path("purelib")).rglob("*.py")):
        for docstring in DOCSTRING.findall(path.read_text(errors="replace")):
            paragraphs = dict.fromkeys(inspect.cleandoc(docstring).split("\n\n"))
            if text := "\n\n".join(each for each in paragraphs if each not in seen):
                seen.update(paragraphs)
                found.append(text)
                size += len(text.encode())
        if size >= TEXT_BYTES:
            return found
    raise RuntimeError(f"the installed packages have only {size:,} bytes of docstrings")


def load(name: str) -> Any:
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(name, model_max_length=2**62)


@contextmanager
def one_core() -> Iterator[None]:
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    try:
        yield
    finally:
        os.sched_setaffinity(0, cores)
        del os.environ["TOKENIZERS_PARALLELISM"]


def timed(peers: dict[str, Callable[[], Any]]) -> tuple[dict[str, float], dict[str, Any]]:
    """The seconds of each peer, and its result."""
    results: dict[str, Any] = {}

    def keeping(name: str) -> None:
        results[name] = peers[name]()

    seconds = in_turns(
        {name: partial(keeping, name) for name in peers},
        3,
        lambda _: engine_module._engines.clear(),
    )
    return seconds, results


def ids_of(tokenizer: Any, rows: dict[str, list[str]]) -> Any:
    return tokenizer(rows["text"], return_attention_mask=False, return_token_type_ids=False)


def same_ids(ours: padwise.Dataset, theirs: Any) -> bool:
    ids = ours.to_arrow()["input_ids"]
    return bool(ids.equals(theirs.data["input_ids"].cast(ids.type)))


def plain_texts(texts: Any, name: str) -> None:
    tokenizer, data = load(name), padwise.Dataset(texts)
    serialized = tokenizer.backend_tokenizer.to_str()
    strings = texts.data["text"].combine_chunks()

    def bare() -> None:
        engine = _native.Engine(serialized)
        engine.record("".join(map(chr, range(128))), "")
        options = {"add_special_tokens": True, "split_special_tokens": False}
        engine.encode(options, strings, None, None, False, lambda _: None)

    def stock() -> Any:
        with one_core():
            return texts.map(partial(ids_of, tokenizer), batched=True, remove_columns="text")

    def on_one_core() -> padwise.Dataset:
        with one_core():
            return data.tokenize(tokenizer, progress=False)

    two = partial(data.tokenize, tokenizer, num_threads=2, progress=False)
    seconds, results = timed({"stock": stock, "one": on_one_core, "two": two, "bare": bare})
    loaded = in_turns({"two": two, "one": on_one_core}, 7)
    assert same_ids(results["one"], results["stock"])
    assert same_ids(results["two"], results["stock"])
    heading(name)
    report("datasets.map, one core", seconds["stock"], "s")
    report("padwise over it", seconds["stock"] / seconds["one"], "x", at_least=TARGETS[name])
    report("the bare engine over it", seconds["stock"] / seconds["bare"], "x")
    report("of the bare engine's speed", 100 * seconds["bare"] / seconds["one"], "%", at_least=80)
    report("two threads over one", seconds["one"] / seconds["two"], "x", at_least=1.7)
    report("  once the engine is loaded", loaded["one"] / loaded["two"], "x")


def chats(texts: list[str]) -> None:
    import datasets

    roles = ["user", "assistant"] * 2
    messages = [
        [{"role": role, "content": text} for role, text in zip(roles, four, strict=True)]
        for four in zip(*[iter(texts)] * 4, strict=False)
    ]
    source, tokenizer = datasets.Dataset.from_dict({"messages": messages}), load(SMOLLM2)

    def by_row(row: dict[str, Any]) -> dict[str, Any]:
        return {"input_ids": tokenizer.apply_chat_template(row["messages"], return_dict=False)}

    with one_core():
        seconds, results = timed(
            {
                "stock": lambda: source.map(by_row, remove_columns="messages"),
                "padwise": lambda: padwise.Dataset(source).tokenize_chat(tokenizer, progress=False),
            }
        )
    assert same_ids(results["padwise"], results["stock"])
    heading(f"{len(messages):,} chats of four turns, with SmolLM2's template")
    report("apply_chat_template row by row, one core", seconds["stock"], "s")
    report("padwise over it, with masks", seconds["stock"] / seconds["padwise"], "x", at_least=10)


def main(folder: Path) -> None:
    import datasets

    texts = documents()
    source = datasets.Dataset.from_dict({"text": texts})
    print(f"{len(texts):,} documents, {sum(len(it.encode()) for it in texts) / 1e6:.0f} MB")
    for name in TARGETS:
        plain_texts(source, name)
    chats(texts)
