"""Finds the texts in any collator's batch, and decodes them into runs of like tokens."""

from collections.abc import Iterator, Mapping, Sized
from dataclasses import dataclass
from itertools import groupby
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from padwise._schema import _columns
from padwise._schema._columns import ATTENTION_MASK, INPUT_IDS, LABELS

Kind = Literal["target", "ignored", "text", "padding"]

#: Labels beyond this are taken for the tokens of another text.
_MOST_CLASSES = 256


class Run(NamedTuple):
    """Neighbouring tokens of one kind and one document."""

    kind: Kind
    tokens: int
    #: Quoted and escaped. Padding has none.
    text: str
    document: int


@dataclass(frozen=True)
class Text:
    """The arrays have one shape."""

    name: str
    ids: NDArray[Any]
    is_real: NDArray[np.bool_]
    labels: NDArray[Any] | None = None
    documents: NDArray[Any] | None = None

    def runs(self, at: tuple[int, ...], tokenizer: Any) -> list[Run]:
        ids = self.ids[at].tolist()
        labels = ids if self.labels is None else self.labels[at].tolist()
        kinds = np.where(np.less(labels, 0), "ignored", "target")
        kinds = np.where(self.is_real[at], "text" if self.labels is None else kinds, "padding")
        documents = [0] * len(ids) if self.documents is None else self.documents[at].tolist()
        is_masked = _has_mask_token(self.ids, tokenizer)
        runs, start = [], 0
        for (kind, document), members in groupby(zip(kinds.tolist(), documents, strict=True)):
            span = slice(start, start := start + len(list(members)))
            text = "" if kind == "padding" else _decoded(ids[span], tokenizer)
            if kind == "target" and labels[span] != ids[span]:
                # Labels that are not the tokens themselves are hidden tokens, or else classes.
                text += f" -> {_decoded(labels[span], tokenizer) if is_masked else labels[span]}"
            runs.append(Run(kind, span.stop - span.start, text, document))
        return runs


def _decoded(ids: list[int], tokenizer: Any) -> str:
    """Ids that the tokenizer lacks are shown as numbers, since it would pass over them."""
    size = len(tokenizer) if isinstance(tokenizer, Sized) else tokenizer.get_vocab_size()
    if min(ids) < 0 or max(ids) >= size:
        return str(ids)
    return repr(tokenizer.decode(ids, skip_special_tokens=False))


def texts_of(batch: Mapping[str, Any], parent: str, tokenizer: Any) -> Iterator[Text]:
    values = {name: it for name, it in batch.items() if not isinstance(it, Mapping)}
    arrays = {name: it for name in values if (it := _as_array(name, values[name])) is not None}
    grids = {name: it for name, it in arrays.items() if it.ndim > 1 and it.dtype.kind in "iu"}
    names = [name for name in grids if _is_named_as_ids(name)]
    # A token column of any other name is known by its mask.
    names = names or [it for it in grids if f"{it}_mask" in arrays and it.lower() != LABELS]
    unused = grids.get(LABELS)
    for name in names:
        text = _text(parent + name, name, arrays, tokenizer)
        unused = None if text.labels is unused else unused
        yield text
    # The labels of an encoder-decoder are a text of their own. Multi-hot classes are none.
    if unused is not None and unused.max(initial=0) > 1:
        yield Text(parent + LABELS, unused, unused >= 0, unused)
    for name, value in batch.items():
        if isinstance(value, Mapping):
            yield from texts_of(value, f"{parent}{name}.", tokenizer)


def _is_named_as_ids(name: str) -> bool:
    is_suffixed = _columns.suffix_of(name, INPUT_IDS) and not name.endswith("_mask")
    return bool(name.endswith(INPUT_IDS) or is_suffixed)


def _as_array(name: str, value: Any) -> NDArray[Any] | None:
    """Of floats, only an attention mask is of use here."""
    is_mask = ATTENTION_MASK in name
    if hasattr(value, "detach"):
        if value.is_floating_point():
            return np.asarray((value != 0).cpu()) if is_mask else None
        return np.asarray(value.cpu())
    try:
        array = np.asarray(value)
    except ValueError:  # lists of several lengths
        return None
    return array if array.dtype.kind in "iub" or (is_mask and array.dtype.kind == "f") else None


def _text(title: str, name: str, arrays: Mapping[str, NDArray[Any]], tokenizer: Any) -> Text:
    ids = arrays[name]

    def beside(*companions: str) -> NDArray[Any] | None:
        named = (name.replace(INPUT_IDS, it) if INPUT_IDS in name else it for it in companions)
        found = (arrays.get(it) for it in named)
        return next((it for it in found if it is not None and it.shape == ids.shape), None)

    mask, labels = beside(ATTENTION_MASK), beside(LABELS)
    mask = arrays.get(f"{name}_mask") if mask is None else mask
    documents = None
    if mask is not None and mask.shape == ids.shape:
        is_real = mask != 0
    else:
        documents = _documents(beside(_columns.SEQ_IDX), beside(_columns.POSITION_IDS))
        is_real = ~_unmasked_padding(ids, labels, documents, tokenizer)
    has_decoder = _columns.DECODER_INPUT_IDS in arrays
    if labels is not None and (has_decoder or not _are_aligned(ids, labels, is_real, tokenizer)):
        labels = None
    if labels is None and (gate := beside(*_columns.TARGET_GATES)) is not None:
        labels = np.where(gate != 0, ids.astype(np.int64), _columns.IGNORED_LABEL)
    return Text(title, ids, is_real, labels, documents)


def _are_aligned(
    ids: NDArray[Any], labels: NDArray[Any], is_real: NDArray[np.bool_], tokenizer: Any
) -> bool:
    """Whether labels of the ids' shape go with them token for token, and not by chance."""
    is_target = labels >= 0
    are_shifted = (labels[..., :-1] == ids[..., 1:])[is_target[..., :-1]].all()
    if (labels == ids)[is_target].all() or are_shifted or _has_mask_token(ids, tokenizer):
        return True
    return bool(labels.max() < _MOST_CLASSES and not (is_target & ~is_real).any())


def _has_mask_token(ids: NDArray[Any], tokenizer: Any) -> bool:
    return bool((ids == getattr(tokenizer, "mask_token_id", None)).any())


def _documents(numbers: NDArray[Any] | None, positions: NDArray[Any] | None) -> NDArray[Any] | None:
    if numbers is not None or positions is None:
        return numbers
    return np.cumsum(np.diff(positions, prepend=positions[..., :1]) != 1, axis=-1)


def _unmasked_padding(
    ids: NDArray[Any], labels: NDArray[Any] | None, documents: NDArray[Any] | None, tokenizer: Any
) -> NDArray[np.bool_]:
    """Without a mask, padding is a run of pad ids at an end, or a last document of them."""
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
