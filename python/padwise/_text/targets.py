"""Encodes the texts that an encoder-decoder model is to write, as `text_target` does.

Most tokenizers encode a target like any text. Multilingual ones put another language code around
it. If a probe shows any other difference, the tokenizer encodes every target itself.
"""

import pyarrow as pa

from padwise._schema.types import list_lengths
from padwise._text.encoder import Encoder
from padwise._text.engine import PROBES, Engine
from padwise._text.frame import Frame, Framing, unframed
from padwise._text.texts import EncodeOptions, Texts
from padwise._text.tokenizer import Tokenizer


class TargetEncoder:
    """Encodes the targets of one run. It may be called from several threads."""

    def __init__(self, tokenizer: Tokenizer, engine: Engine, options: EncodeOptions) -> None:
        self._tokenizer, self._engine, self._options = tokenizer, engine, options
        self._encoder = Encoder(tokenizer, engine, unframed(options))
        texts = ["a", *PROBES]
        #: The ids of a few targets. They tell one target language from another.
        self.probe = tokenizer.call_on_targets(texts, options.add_special_tokens, None)
        inner = tokenizer.call(texts, add_special_tokens=False).ids
        frame = Frame.around(inner[0], self.probe[0])
        framed = frame and [[*frame.leading, *ids, *frame.trailing] for ids in inner]
        #: The special tokens around a target, or None if the tokenizer has to encode it.
        self.frame = frame if framed == self.probe else None

    def encode(self, texts: pa.Array) -> pa.Array:
        adds, truncation = self._options.add_special_tokens, self._options.truncation
        if self.frame is None or self._tokenizer.backend is None:
            rows = texts.to_pylist()
            lists = self._tokenizer.call_on_targets(rows, adds, truncation) if rows else []
            # A vocabulary of its own may be larger than that of the inputs.
            return pa.array(lists, pa.list_(pa.int32()))
        ids = self._encoder.encode(Texts(texts)).ids
        framing = Framing(list_lengths(ids), self.frame, truncation)
        return framing.lists(framing.apply(ids.flatten().to_numpy(), *self.frame))
