"""Encodes texts, pairs, completions and chats with the user's own tokenizer.

This is the reference: the native engine must give the same results.
"""

import bisect

import pyarrow as pa

from padwise._text.texts import Encoded, EncodeOptions, Spans, Texts, shared_length
from padwise._text.tokenizer import Tokenizer

Lists = list[list[int]]


def encode(
    tokenizer: Tokenizer, options: EncodeOptions, rows: Texts, id_type: pa.DataType
) -> Encoded:
    ids, marks = _lists(tokenizer, options, rows) if len(rows) else ([], [])
    return Encoded(
        pa.array(ids, pa.list_(id_type)),
        pa.array(marks, pa.list_(pa.uint8())) if rows.has_marks else None,
    )


def _lists(tokenizer: Tokenizer, options: EncodeOptions, rows: Texts) -> tuple[Lists, Lists | None]:
    """Returns the ids of each row, and its type ids or target mask if it has either."""
    first = rows.first.to_pylist()
    second = None if rows.second is None else rows.second.to_pylist()
    if rows.spans is not None:
        ids, masks = _chats(tokenizer, first, list(rows.spans))
    elif second is not None and options.end_of_text is not None:
        ids, masks = _completions(tokenizer, options, first, second, options.end_of_text)
    else:
        adds, truncation = options.add_special_tokens, options.truncation
        return tokenizer.call(first, second, add_special_tokens=adds, truncation=truncation)[:2]
    if options.truncation is None:
        return ids, masks
    length, cuts_left = options.truncation["max_length"], options.truncation["direction"] == "left"
    kept = slice(-length, None) if cuts_left else slice(length)
    return [row[kept] for row in ids], [row[kept] for row in masks]


def _completions(
    tokenizer: Tokenizer,
    options: EncodeOptions,
    prompts: list[str],
    completions: list[str],
    end: str,
) -> tuple[Lists, Lists]:
    """Returns the ids and completion masks, as TRL's `SFTTrainer` prepares them.

    A prompt and its completion are encoded as one text that finishes with `end`. The mask is 1 from
    the first token that differs from the ids of the prompt alone.
    """
    texts = [
        prompt + completion.removesuffix(end) + end
        for prompt, completion in zip(prompts, completions, strict=True)
    ]
    alone, whole = (
        tokenizer.call(batch, add_special_tokens=options.add_special_tokens).ids
        for batch in (prompts, texts)
    )
    starts = map(shared_length, alone, whole)
    masks = [[0] * at + [1] * (len(ids) - at) for at, ids in zip(starts, whole, strict=True)]
    return whole, masks


def _chats(tokenizer: Tokenizer, texts: list[str], spans: list[Spans]) -> tuple[Lists, Lists]:
    """Returns the ids and assistant masks of rendered chats."""
    ids, _, offsets = tokenizer.call(texts, add_special_tokens=False, offsets=True)
    if offsets is None:
        # This tokenizer gives no character offsets, so both the spans and the offsets are measured
        # in tokens.
        spans = [_token_spans(tokenizer, *row) for row in zip(texts, ids, spans, strict=True)]
        offsets = [[(at, at + 1) for at in range(len(row))] for row in ids]
    return ids, list(map(_mask, offsets, spans))


def _mask(offsets: Spans, spans: Spans) -> list[int]:
    """Returns 1 for each token whose offsets overlap one of `spans`, and 0 for the others."""
    ends = [end for _, end in spans]
    nearest = (bisect.bisect_right(ends, start) for start, _ in offsets)
    return [
        int(at < len(spans) and spans[at][0] < end)
        for at, (_, end) in zip(nearest, offsets, strict=True)
    ]


def _token_spans(tokenizer: Tokenizer, text: str, ids: list[int], spans: Spans) -> Spans:
    """Converts spans of characters to spans of tokens, by encoding the text up to each bound."""
    found = []
    for span in spans:
        before, through = tokenizer.call([text[:at] for at in span], add_special_tokens=False).ids
        # A token that reaches over the end of the span still belongs to it.
        end = min(shared_length(through, ids) + 1, len(through))
        found.append((shared_length(before, ids), end))
    return found
