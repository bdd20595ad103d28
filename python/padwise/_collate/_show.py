"""`show`: a batch as the text that a model reads, and what it is asked to predict."""

import html
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from padwise._collate._decoding import Kind, Run, texts_of
from padwise._errors import DataError
from padwise._util import _arguments

_STYLES: dict[Kind, str] = {
    "target": "font-weight:bold;text-decoration:underline;background:#2a22",
    "ignored": "opacity:.7",
    "text": "",
    "padding": "opacity:.5;font-style:italic",
}


@dataclass(frozen=True)
class _Row:
    title: str
    runs: list[Run]

    @property
    def documents(self) -> int:
        return len({run.document for run in self.runs if run.kind != "padding"})

    def heading(self) -> str:
        counts: Counter[Kind] = Counter()
        for run in self.runs:
            counts[run.kind] += run.tokens
        parts = [_counted(counts.total() - counts["padding"], "token")]
        if not counts["text"]:
            parts += [_counted(counts["target"], "target"), f"{counts['ignored']:,} ignored"]
        parts.append(f"{counts['padding']:,} padding")
        if self.documents > 1:
            parts.append(_counted(self.documents, "document"))
        return f"{self.title}: {', '.join(parts)}"

    def marked(self) -> Iterator[Run | str]:
        """The runs, with a line before each document if there are several."""
        has_several, last, number = self.documents > 1, None, 0
        for run in self.runs:
            if has_several and run.kind != "padding" and run.document != last:
                last, number = run.document, number + 1
                yield f"--- document {number} ---"
            yield run


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


class ShownBatch:
    """What `show` returns. It prints in a terminal, and renders in a notebook.

    Example:
        >>> from transformers import AutoTokenizer
        >>> tokenizer = AutoTokenizer.from_pretrained("google-bert/bert-base-uncased")
        >>> shown = padwise.show(padwise.pad_batch([tokenizer("Yes.")]), tokenizer)
        >>> str(shown).splitlines()[0]
        "row 0 of 'input_ids': 4 tokens, 0 padding"
    """

    __module__ = "padwise"

    def __init__(self, rows: list[_Row], note: str) -> None:
        self._rows, self._note = rows, note

    def __repr__(self) -> str:
        lines = []
        for row in self._rows:
            lines.append(row.heading())
            for it in row.marked():
                line = it if isinstance(it, str) else f"{it.kind:<7} {it.tokens:>5,}  {it.text}"
                lines.append(f"  {line}".rstrip())
        return "\n".join([*lines, self._note])

    def _repr_html_(self) -> str:
        parts = []
        for row in self._rows:
            marked = " ".join(map(_as_html, row.marked()))
            parts.append(f"<p><b>{html.escape(row.heading())}</b><br>{marked}</p>")
        # Without these classes, a notebook would typeset the text between two dollar signs.
        return (
            '<div class="tex2jax_ignore mathjax_ignore" '
            'style="font-family:monospace;white-space:pre-wrap">'
            f"{''.join(parts)}<p>{html.escape(self._note)}</p></div>"
        )


def _as_html(part: Run | str) -> str:
    if isinstance(part, str):
        return f"<br><i>{part}</i><br>"
    text = f'<span style="{_STYLES[part.kind]}">{html.escape(part.text)}</span>'
    return f"<small>[{part.kind} {part.tokens:,}]</small>{text}"


def show(batch: Mapping[str, Any], tokenizer: Any, *, rows: int = 4) -> ShownBatch:
    """The first `rows` rows as text, with their targets, padding and documents marked and counted.

    Args:
        batch: What a collator returned, padwise's or any other.
        tokenizer: A `transformers` tokenizer, or a `tokenizers.Tokenizer`.
        rows: How many rows to show.

    Example:
        >>> from transformers import AutoTokenizer
        >>> tokenizer = AutoTokenizer.from_pretrained("google-bert/bert-base-uncased")
        >>> batch = padwise.pad_batch([tokenizer("Yes."), tokenizer("No, not yet.")])
        >>> padwise.show(batch, tokenizer, rows=1)
        row 0 of 'input_ids': 4 tokens, 3 padding
          text        4  '[CLS] yes. [SEP]'
          padding     3
        1 of 2 rows shown
    """
    rows = _arguments.integer("rows", rows, 1)
    if not isinstance(batch, Mapping):
        raise TypeError(f"batch must be what a collator returned, not a {type(batch).__name__}")
    if not hasattr(tokenizer, "decode"):
        raise TypeError(f"tokenizer must be a tokenizer, not {tokenizer!r}")
    texts = list(texts_of(batch, "", tokenizer))
    if not texts:
        names = ", ".join(map(repr, batch)) or "none"
        raise DataError(f"the batch has no padded token ids to show; its keys are: {names}")
    total = max(len(text.ids) for text in texts)
    shown = [
        _Row(f"row {row} of {text.name!r}{list(at) or ''}", text.runs((row, *at), tokenizer))
        for row in range(min(rows, total))
        for text in texts
        if row < len(text.ids)
        for at in np.ndindex(text.ids.shape[1:-1])
    ]
    return ShownBatch(shown, f"{min(rows, total):,} of {_counted(total, 'row')} shown")
