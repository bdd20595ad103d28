"""`show`, which displays a batch as the text that a model reads and is asked to predict."""

import html
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sized
from dataclasses import dataclass
from itertools import groupby
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from padwise._errors import DataError
from padwise._schema.names import (
    ATTENTION_MASK,
    DECODER_INPUT_IDS,
    IGNORED_LABEL,
    INPUT_IDS,
    LABELS,
    POSITION_IDS,
    SEQ_IDX,
    TARGET_MASKS,
    suffix_of,
)
from padwise._util import arguments
from padwise._util.pickling import Picklable, Pickled

TokenKind = Literal["target", "ignored", "text", "padding"]

#: Labels of this value or more are taken to be the token ids of another text, not classes.
_MOST_CLASSES = 256


@dataclass(frozen=True)
class TokenRun(Picklable):
    """Neighbouring tokens of one kind and one document."""

    _pickled = Pickled("token run", "kind", "tokens", "text", "document")

    kind: TokenKind
    tokens: int
    #: The decoded tokens, quoted and escaped. For padding, this is empty.
    text: str
    document: int


@dataclass(frozen=True)
class _Text:
    """One token column of a batch, with its mask, labels and documents, all of the same shape."""

    name: str
    ids: NDArray[Any]
    is_real: NDArray[np.bool_]
    labels: NDArray[Any] | None = None
    documents: NDArray[Any] | None = None

    def runs(self, at: tuple[int, ...], tokenizer: Any) -> list[TokenRun]:
        """Returns the runs of the line of tokens at the index `at`."""
        ids = self.ids[at].tolist()
        labels = ids if self.labels is None else self.labels[at].tolist()
        kinds = np.where(np.less(labels, 0), "ignored", "target")
        kinds = np.where(self.is_real[at], "text" if self.labels is None else kinds, "padding")
        documents = [0] * len(ids) if self.documents is None else self.documents[at].tolist()
        is_masked, decoded = _has_mask_token(self.ids, tokenizer), _decoder(tokenizer)
        runs, start = [], 0
        for (kind, document), members in groupby(zip(kinds.tolist(), documents, strict=True)):
            span = slice(start, start := start + len(list(members)))
            text = "" if kind == "padding" else decoded(ids[span])
            if kind == "target" and labels[span] != ids[span]:
                # Labels that differ from the ids are the tokens behind a mask token, or classes.
                text += f" -> {decoded(labels[span]) if is_masked else labels[span]}"
            runs.append(TokenRun(kind, span.stop - span.start, text, document))
        return runs


def _decoder(tokenizer: Any) -> Callable[[list[int]], str]:
    """Returns a function that spells ids as quoted text.

    It gives the numbers if any is outside the vocabulary, since the tokenizer would skip that id.
    """
    # A tokenizer may count by building its whole vocabulary, so it is not asked for each run.
    size = len(tokenizer) if isinstance(tokenizer, Sized) else tokenizer.get_vocab_size()

    def decoded(ids: list[int]) -> str:
        if min(ids) < 0 or max(ids) >= size:
            return str(ids)
        return repr(tokenizer.decode(ids, skip_special_tokens=False))

    return decoded


def _texts_of(batch: Mapping[str, Any], parent: str, tokenizer: Any) -> Iterator[_Text]:
    """Yields the token columns of `batch` and of its nested dicts, named with `parent` first."""
    values = {name: value for name, value in batch.items() if not isinstance(value, Mapping)}
    arrays = {
        name: array for name in values if (array := _as_array(name, values[name])) is not None
    }
    grids = {
        name: array for name, array in arrays.items() if array.ndim > 1 and array.dtype.kind in "iu"
    }
    names = [name for name in grids if _is_named_as_ids(name)]
    # If no name says that it holds ids, a token column is recognized by having a mask.
    names = names or [name for name in grids if f"{name}_mask" in arrays and name.lower() != LABELS]
    unused = grids.get(LABELS)
    for name in names:
        text = _text(parent + name, name, arrays, tokenizer)
        unused = None if text.labels is unused else unused
        yield text
    # Labels that go with no ids, as in an encoder-decoder, are shown as a text of their own. Labels
    # that never exceed 1 are multi-hot classes, and are not shown.
    if unused is not None and unused.max(initial=0) > 1:
        yield _Text(parent + LABELS, unused, unused >= 0, unused)
    for name, value in batch.items():
        if isinstance(value, Mapping):
            yield from _texts_of(value, f"{parent}{name}.", tokenizer)


def _is_named_as_ids(name: str) -> bool:
    is_suffixed = suffix_of(name, INPUT_IDS) and not name.endswith("_mask")
    return bool(name.endswith(INPUT_IDS) or is_suffixed)


def _as_array(name: str, value: Any) -> NDArray[Any] | None:
    """Returns `value` as a NumPy array, or None if `show` has no use for it.

    Floats are of use only as an attention mask.
    """
    is_mask = ATTENTION_MASK in name
    if hasattr(value, "detach"):
        if value.is_floating_point():
            return np.asarray((value != 0).cpu()) if is_mask else None
        return np.asarray(value.cpu())
    try:
        array = np.asarray(value)
    except ValueError:  # The lists differ in length.
        return None
    return array if array.dtype.kind in "iub" or (is_mask and array.dtype.kind == "f") else None


def _text(title: str, name: str, arrays: Mapping[str, NDArray[Any]], tokenizer: Any) -> _Text:
    """Returns the token column `name`, with the mask, labels and documents that go with it."""
    ids = arrays[name]

    def beside(*companions: str) -> NDArray[Any] | None:
        named = (
            name.replace(INPUT_IDS, companion) if INPUT_IDS in name else companion
            for companion in companions
        )
        found = (arrays.get(key) for key in named)
        return next(
            (array for array in found if array is not None and array.shape == ids.shape), None
        )

    mask, labels = beside(ATTENTION_MASK), beside(LABELS)
    mask = arrays.get(f"{name}_mask") if mask is None else mask
    documents = None
    if mask is not None and mask.shape == ids.shape:
        is_real = mask != 0
    else:
        documents = _documents(beside(SEQ_IDX), beside(POSITION_IDS))
        is_real = ~_unmasked_padding(ids, labels, documents, tokenizer)
    has_decoder = DECODER_INPUT_IDS in arrays
    if labels is not None and (has_decoder or not _are_aligned(ids, labels, is_real, tokenizer)):
        labels = None
    if labels is None and (gate := beside(*TARGET_MASKS)) is not None:
        labels = np.where(gate != 0, ids.astype(np.int64), IGNORED_LABEL)
    return _Text(title, ids, is_real, labels, documents)


def _are_aligned(
    ids: NDArray[Any], labels: NDArray[Any], is_real: NDArray[np.bool_], tokenizer: Any
) -> bool:
    """Returns whether `labels` go with `ids` token for token, beyond having the same shape."""
    is_target = labels >= 0
    are_shifted = (labels[..., :-1] == ids[..., 1:])[is_target[..., :-1]].all()
    if (labels == ids)[is_target].all() or are_shifted or _has_mask_token(ids, tokenizer):
        return True
    return bool(labels.max() < _MOST_CLASSES and not (is_target & ~is_real).any())


def _has_mask_token(ids: NDArray[Any], tokenizer: Any) -> bool:
    return bool((ids == getattr(tokenizer, "mask_token_id", None)).any())


def _documents(numbers: NDArray[Any] | None, positions: NDArray[Any] | None) -> NDArray[Any] | None:
    """Returns a document number for each token, or None if both arguments are None.

    Without `numbers`, a document starts wherever `positions` does not go up by 1.
    """
    if numbers is not None or positions is None:
        return numbers
    return np.cumsum(np.diff(positions, prepend=positions[..., :1]) != 1, axis=-1)


def _unmasked_padding(
    ids: NDArray[Any], labels: NDArray[Any] | None, documents: NDArray[Any] | None, tokenizer: Any
) -> NDArray[np.bool_]:
    """Returns which tokens are padding, for a batch that has no mask.

    Padding is a run of pad ids at either end of a row. In a row with `documents`, it is a last
    document that holds nothing but pad ids.
    """
    known = (getattr(tokenizer, f"{kind}_token_id", None) for kind in ("pad", "eos"))
    pad_ids = [0, *(id for id in known if id is not None)]
    is_like = (ids == ids[..., -1:]) & np.isin(ids, pad_ids)
    if labels is not None:
        is_like &= labels < 0
    if documents is None:
        leading = np.logical_and.accumulate(
            ids == getattr(tokenizer, "pad_token_id", None), axis=-1
        )
        return np.asarray(
            leading | np.logical_and.accumulate(is_like[..., ::-1], axis=-1)[..., ::-1]
        )
    is_last = documents == documents[..., -1:]
    return np.asarray(is_last & (is_like | ~is_last).all(axis=-1, keepdims=True))


_STYLES: dict[TokenKind, str] = {
    "target": "font-weight:bold;text-decoration:underline;background:#2a22",
    "ignored": "opacity:.7",
    "text": "",
    "padding": "opacity:.5;font-style:italic",
}


@dataclass(frozen=True)
class ShownRow(Picklable):
    _pickled = Pickled("shown row", "title", "runs")

    title: str
    runs: list[TokenRun]

    @property
    def documents(self) -> int:
        return len({run.document for run in self.runs if run.kind != "padding"})

    def heading(self) -> str:
        counts: Counter[TokenKind] = Counter()
        for run in self.runs:
            counts[run.kind] += run.tokens
        parts = [_counted(counts.total() - counts["padding"], "token")]
        if not counts["text"]:
            parts += [_counted(counts["target"], "target"), f"{counts['ignored']:,} ignored"]
        parts.append(f"{counts['padding']:,} padding")
        if self.documents > 1:
            parts.append(_counted(self.documents, "document"))
        return f"{self.title}: {', '.join(parts)}"

    def marked(self) -> Iterator[TokenRun | str]:
        """Yields the runs, with a heading before each document if there are several."""
        has_several, last, number = self.documents > 1, None, 0
        for run in self.runs:
            if has_several and run.kind != "padding" and run.document != last:
                last, number = run.document, number + 1
                yield f"--- document {number} ---"
            yield run


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


class ShownBatch(Picklable):
    """What `show` returns. It prints in a terminal, and renders in a notebook.

    Example:
        >>> from transformers import AutoTokenizer
        >>> tokenizer = AutoTokenizer.from_pretrained("google-bert/bert-base-uncased")
        >>> shown = padwise.show(padwise.pad_batch([tokenizer("Yes.")]), tokenizer)
        >>> str(shown).splitlines()[0]
        "row 0 of 'input_ids': 4 tokens, 0 padding"
    """

    __module__ = "padwise"
    _pickled = Pickled("shown batch", "_rows", "_note")

    def __init__(self, rows: list[ShownRow], note: str) -> None:
        self._rows, self._note = rows, note

    def __repr__(self) -> str:
        lines = []
        for row in self._rows:
            lines.append(row.heading())
            for part in row.marked():
                line = (
                    part
                    if isinstance(part, str)
                    else f"{part.kind:<7} {part.tokens:>5,}  {part.text}"
                )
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


def _as_html(part: TokenRun | str) -> str:
    if isinstance(part, str):
        return f"<br><i>{part}</i><br>"
    text = f'<span style="{_STYLES[part.kind]}">{html.escape(part.text)}</span>'
    return f"<small>[{part.kind} {part.tokens:,}]</small>{text}"


def show(batch: Mapping[str, Any], tokenizer: Any, *, rows: int = 4) -> ShownBatch:
    """Returns the first rows as text, with targets, padding and documents marked and counted.

    Args:
        batch: A batch from any collator, whether or not it is one of padwise's.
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
    rows = arguments.integer("rows", rows, 1)
    if not isinstance(batch, Mapping):
        raise TypeError(f"batch must be what a collator returned, not a {type(batch).__name__}")
    if not hasattr(tokenizer, "decode"):
        raise TypeError(f"tokenizer must be a tokenizer, not {tokenizer!r}")
    texts = list(_texts_of(batch, "", tokenizer))
    if not texts:
        names = ", ".join(map(repr, batch)) or "none"
        raise DataError(f"the batch has no padded token ids to show; its keys are: {names}")
    total = max(len(text.ids) for text in texts)
    shown = [
        ShownRow(f"row {row} of {text.name!r}{list(at) or ''}", text.runs((row, *at), tokenizer))
        for row in range(min(rows, total))
        for text in texts
        if row < len(text.ids)
        for at in np.ndindex(text.ids.shape[1:-1])
    ]
    return ShownBatch(shown, f"{min(rows, total):,} of {_counted(total, 'row')} shown")
