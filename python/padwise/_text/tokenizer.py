"""One interface to the user's tokenizer, whether it is from `transformers` or `tokenizers`.

A call through this interface leaves the tokenizer's settings as they were.
"""

import copy
import json
import os
import re
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from padwise._util.optional import is_a
from padwise._util.pickling import Picklable, Pickled

#: This lock is held while a tokenizer is in use, since a call changes the tokenizer's settings. A
#: fork waits until the lock is free.
LOCK = threading.RLock()
_ever_called = threading.Event()

_LARGE_TABLE = 1000
_STEPS_OF_A_CALL = ("__call__", "_call_one", "_encode_plus", "_batch_encode_plus")
#: The modules whose tokenizer methods do not change the ids: those of transformers' base classes,
#: and those of the version 4 models whose overrides only refuse text that is already split into
#: words.
_PLAIN_MODULES = re.compile(
    r"transformers\.(tokenization_utils.*|models\.(bart|blenderbot|bloom|codegen|cohere|deberta"
    r"|gpt2|led|longformer|mvp|roberta|whisper)\.tokenization_\w+_fast)"
)


def _in_forked_child() -> None:
    LOCK.release()
    if _ever_called.is_set():
        # An earlier call started the thread pool of the `tokenizers` library. A forked child does
        # not inherit those threads, and would wait for them forever.
        os.environ["TOKENIZERS_PARALLELISM"] = "false"


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=LOCK.acquire, after_in_parent=LOCK.release, after_in_child=_in_forked_child
    )


class Result(NamedTuple):
    ids: list[list[int]]
    type_ids: list[list[int]] | None
    offsets: list[list[tuple[int, int]]] | None


class Tokenizer(Picklable):
    """Wraps the user's tokenizer, which is kept as `given`."""

    _pickled = Pickled("tokenizer", "given", "splits_special_tokens")

    def __init__(self, given: Any, is_private: bool = False) -> None:
        self.given = given
        #: Whether only padwise holds `given`, so that it never changes.
        self.is_private = is_private
        #: The fingerprint of its engine. Only a private tokenizer keeps it.
        self.fingerprint: str | None = None
        #: Whether it is a `tokenizers.Tokenizer`, with nothing of `transformers` around it.
        self.is_bare = is_a(given, "tokenizers", "Tokenizer")
        base = "transformers.tokenization_utils_base", "PreTrainedTokenizerBase"
        if not (self.is_bare or is_a(given, *base)):
            raise TypeError(
                "tokenizer must be a transformers tokenizer or a tokenizers.Tokenizer, not "
                f"{type(given).__name__}; load one with AutoTokenizer.from_pretrained"
            )
        #: The underlying `tokenizers.Tokenizer`. It is None for a tokenizer that is written in
        #: Python or built on another library.
        self.backend: Any = given if self.is_bare else getattr(given, "backend_tokenizer", None)

    def _to_data(self) -> dict[str, Any]:
        # Pickling a backend loses its setting for splitting special tokens, and rounds the scores
        # of a Unigram model. Both are therefore stored separately.
        unigram = None
        if self.backend is not None and type(self.backend.model).__name__ == "Unigram":
            unigram = self.backend.model.__getstate__()
        return super()._to_data() | {"unigram": unigram}

    def _from_data(self, data: dict[str, Any]) -> None:
        Tokenizer.__init__(self, data["given"])
        if self.is_bare:
            self.given.encode_special_tokens = data["splits_special_tokens"]
        if data["unigram"] is not None:
            exact, model_class = json.loads(data["unigram"]), type(self.backend.model)
            vocabulary = list(map(tuple, exact["vocab"]))
            self.backend.model = model_class(vocabulary, exact["unk_id"], exact["byte_fallback"])

    def private_copy(self) -> "Tokenizer":
        """Returns a copy for other threads to use while the user keeps calling the original."""
        if self.backend is None:
            return Tokenizer(copy.deepcopy(self.given))
        with LOCK:
            twin = _twin(self.backend)
            if self.is_bare:
                return Tokenizer(twin, is_private=True)
            # The transformers object still holds the vocabulary and merges that it was made from. A
            # deep copy of those is slow, so large tables get a shallow copy.
            tables = (
                value for value in vars(self.given).values() if isinstance(value, list | dict)
            )
            copies = {id(table): table.copy() for table in tables if len(table) > _LARGE_TABLE}
            return Tokenizer(
                copy.deepcopy(self.given, {**copies, id(self.backend): twin}), is_private=True
            )

    @property
    def splits_special_tokens(self) -> bool:
        given = self.given
        return bool(given.encode_special_tokens if self.is_bare else given.split_special_tokens)

    @property
    def added_tokens(self) -> list[str]:
        given = self.given
        by_id = given.get_added_tokens_decoder() if self.is_bare else given.added_tokens_decoder
        return [token.content for token in by_id.values()]

    def has_own(self, *methods: str) -> bool:
        """Returns whether the tokenizer overrides any of `methods` with code of its own.

        The overrides in `_PLAIN_MODULES` do not count, since they do not change the ids.
        """
        found = (getattr(self.given, name) for name in methods if hasattr(self.given, name))
        homes = (getattr(method, "__module__", None) or "" for method in found)
        return not all(map(_PLAIN_MODULES.fullmatch, homes))

    def serialized(self) -> str:
        """Returns the backend's JSON, which fully describes how the tokenizer encodes text.

        Raises a `ValueError` that gives the reason if no JSON can describe this tokenizer.
        """
        if self.backend is None:
            raise ValueError("it is not backed by the tokenizers library")
        if not self.is_bare and self.has_own(*_STEPS_OF_A_CALL):
            raise ValueError(f"{type(self.given).__name__} has code of its own around a call")
        with LOCK:
            # A multilingual tokenizer may set its language code only when it is called.
            self.call([""])
            try:
                return str(self.backend.to_str())
            except Exception as error:
                # The `tokenizers` library raises a plain `Exception` here.
                raise ValueError("it has a step that is written in Python") from error

    def truncation(self, max_length: int | None) -> dict[str, Any] | None:
        """Returns the truncation settings for `max_length`, or None for no truncation.

        Without `max_length`, a bare tokenizer applies its own settings. The settings on the backend
        of a transformers tokenizer are ignored, because they are left over from an earlier call.
        """
        own = self.given.truncation if self.is_bare else None
        if max_length is None:
            return own
        side = (own or {}).get("direction", "right") if self.is_bare else self.given.truncation_side
        return {"max_length": max_length, "direction": side, "strategy": "longest_first"}

    def special_token_count(self, is_pair: bool) -> int:
        return int(self.given.num_special_tokens_to_add(is_pair))

    def takes_type_ids(self) -> bool:
        """Returns whether pairs need `token_type_ids`.

        A bare tokenizer does not list the model's inputs, so a trial pair shows whether it gives
        any type id other than 0.
        """
        if self.is_bare:
            return any(any(row) for row in self.call(["a"], ["b"]).type_ids or ())
        return "token_type_ids" in self.given.model_input_names

    def call(
        self,
        first: list[str],
        second: list[str] | None = None,
        *,
        add_special_tokens: bool = True,
        truncation: dict[str, Any] | None = None,
        offsets: bool = False,
    ) -> Result:
        """Encodes the texts with the user's tokenizer, without padding.

        The result has type ids only for pairs. It has offsets only if they are requested and the
        tokenizer has a backend.
        """
        is_pair, offsets = second is not None, offsets and self.backend is not None
        with self._in_use():
            if self.is_bare:
                _set(self.backend, truncation, padding=None)
                inputs: Sequence[Any] = first
                if second is not None:
                    inputs = list(zip(first, second, strict=True))
                rows = self.backend.encode_batch(inputs, add_special_tokens=add_special_tokens)
                return Result(
                    [row.ids for row in rows],
                    [row.type_ids for row in rows] if is_pair else None,
                    [row.offsets for row in rows] if offsets else None,
                )
            made = self.given(
                first,
                second,
                return_token_type_ids=is_pair,
                return_offsets_mapping=offsets,
                **_keywords(add_special_tokens, truncation),
            )
        return Result(made["input_ids"], made.get("token_type_ids"), made.get("offset_mapping"))

    def call_on_words(
        self, rows: list[list[str]], add_special_tokens: bool, truncation: dict[str, Any] | None
    ) -> list[Any]:
        """Returns the backend's `Encoding` of each list of words, without padding."""
        with self._in_use():
            if self.is_bare:
                _set(self.backend, truncation, padding=None)
                options = {"is_pretokenized": True, "add_special_tokens": add_special_tokens}
                return list(self.backend.encode_batch(rows, **options))
            options = _keywords(add_special_tokens, truncation)
            return list(self.given(rows, is_split_into_words=True, **options).encodings)

    def call_on_targets(
        self, texts: list[str], add_special_tokens: bool, truncation: dict[str, Any] | None
    ) -> list[list[int]]:
        """Returns the ids of `text_target`, which may have another language code or vocabulary."""
        if self.is_bare:
            return self.call(
                texts, add_special_tokens=add_special_tokens, truncation=truncation
            ).ids
        with self._in_use():
            made = self.given(text_target=texts, **_keywords(add_special_tokens, truncation))
        return list(made["input_ids"])

    def unframed_encoding(self, text: str) -> Any:
        """Returns the backend's `Encoding` of `text`, uncut and without special tokens."""
        with self._in_use():
            _set(self.backend, truncation=None, padding=None)
            self.backend.encode_special_tokens = self.splits_special_tokens
            return self.backend.encode(text, add_special_tokens=False)

    @contextmanager
    def _in_use(self) -> Iterator[None]:
        """Holds the lock for one call, and then restores the backend's truncation and padding."""
        with LOCK:
            _ever_called.set()
            if self.backend is None:
                yield
                return
            settings = self.backend.truncation, self.backend.padding
            try:
                yield
            finally:
                _set(self.backend, *settings)


def _keywords(add_special_tokens: bool, truncation: dict[str, Any] | None) -> dict[str, Any]:
    """Returns the keywords that every call of a `transformers` tokenizer gets."""
    return {
        "add_special_tokens": add_special_tokens,
        "truncation": truncation is not None,
        "max_length": truncation and truncation["max_length"],
        "return_attention_mask": False,
        "verbose": False,
    }


def _set(backend: Any, truncation: dict[str, Any] | None, padding: dict[str, Any] | None) -> None:
    if backend.truncation != truncation:
        backend.no_truncation()
        if truncation:
            backend.enable_truncation(**truncation)
    if backend.padding != padding:
        backend.no_padding()
        if padding:
            backend.enable_padding(**padding)


def _twin(backend: Any) -> Any:
    """Returns a copy of `backend` that shares its model and has its own settings.

    A deep copy would parse the model again and round its scores. If the added tokens cannot be
    given the same ids, `backend` itself is returned.
    """
    twin = type(backend)(backend.model)
    for step in ("normalizer", "pre_tokenizer", "post_processor"):
        if getattr(backend, step) is not None:
            setattr(twin, step, _copy_of_step(getattr(backend, step)))
    added = backend.get_added_tokens_decoder()
    twin.add_tokens([added[token_id] for token_id in sorted(added)])
    twin.encode_special_tokens = backend.encode_special_tokens
    _set(twin, backend.truncation, backend.padding)
    # `add_tokens` assigns consecutive ids, so it cannot reproduce gaps between the ids.
    return twin if twin.get_added_tokens_decoder() == added else backend


def _copy_of_step(step: Any) -> Any:
    try:
        return copy.deepcopy(step)
    except Exception:
        # A step written in Python cannot be copied, and the library raises a plain `Exception`.
        return step
