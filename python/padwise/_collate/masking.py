"""The masked-language-model objective."""

import itertools
import numbers
import os
from contextvars import ContextVar
from dataclasses import KW_ONLY, dataclass
from typing import Any

from padwise import _native
from padwise._errors import DataError
from padwise._util import arguments
from padwise._util.optional import initialized_distributed
from padwise._util.pickling import Picklable, Pickled, PublicObject

#: Byte-level and SentencePiece vocabularies put one of these before a token that follows a space.
_SPACE_MARKS = ("Ġ", "Ċ", "▁")
#: WordPiece vocabularies put this before a token that continues a word.
_CONTINUATION_MARK = "##"

#: While a `Loader` calls a user's function, this holds the loader's rank among the ranks that share
#: the data.
loader_rank: ContextVar[int | None] = ContextVar("loader_rank", default=None)


@dataclass(frozen=True)
class MaskedLM(PublicObject):
    """BERT's objective, for `Collator(tokenizer, objective=MaskedLM())`.

    Args:
        probability: The chance that a token, or a word, is chosen as a target.
        mask_replace_prob: The share of chosen tokens that become the mask token.
        random_replace_prob: The share that become a random token. The rest stay as they are.
        whole_word: Whether to choose words rather than tokens.
        seed: Fixes the masks. By default they are drawn from torch's generator.

    Example:
        >>> from transformers import AutoTokenizer
        >>> tokenizer = AutoTokenizer.from_pretrained("google-bert/bert-base-uncased")
        >>> collate = padwise.Collator(tokenizer, objective=padwise.MaskedLM(0.5, seed=0))
        >>> batch = collate([tokenizer("Some of these words are hidden.")])
        >>> tokenizer.decode(batch["input_ids"][0])
        '[CLS] some of [MASK] words [MASK] [MASK]. [SEP]'
    """

    __module__ = "padwise"
    _pickled = Pickled(
        "masked lm", "probability", "mask_replace_prob", "random_replace_prob", "whole_word", "seed"
    )

    probability: float = 0.15
    _: KW_ONLY
    mask_replace_prob: float = 0.8
    random_replace_prob: float = 0.1
    whole_word: bool = False
    seed: int | None = None

    def __post_init__(self) -> None:
        for name in ("probability", "mask_replace_prob", "random_replace_prob"):
            value = getattr(self, name)
            if not isinstance(value, numbers.Real) or isinstance(value, bool):
                raise TypeError(f"{name} must be a number, not {value!r}")
            if not 0 <= float(value) <= 1:
                raise ValueError(f"{name} must be between 0 and 1, not {value}")
        if self.mask_replace_prob + self.random_replace_prob > 1 + 1e-9:
            raise ValueError("mask_replace_prob and random_replace_prob add up to more than 1")
        arguments.flag("whole_word", self.whole_word)
        if self.seed is not None:
            object.__setattr__(self, "seed", arguments.random_seed(self.seed))


@dataclass(frozen=True)
class Vocabulary(Picklable):
    """What masking needs to know of a tokenizer."""

    _pickled = Pickled("vocabulary", "size", "mask_id", "special_ids", "after_space", "continues")

    size: int
    mask_id: int
    special_ids: tuple[int, ...]
    #: These two are filled only for whole-word masking, with a byte for each id. The byte is 1 in
    #: `after_space` if the token follows a space, and in `continues` if it continues a word.
    after_space: bytes = b""
    continues: bytes = b""

    @classmethod
    def of(cls, tokenizer: Any, whole_word: bool) -> "Vocabulary":
        if getattr(tokenizer, "mask_token_id", None) is None:
            raise ValueError("MaskedLM needs a Collator with a tokenizer that has a mask token")
        size = len(tokenizer)
        added = getattr(tokenizer, "added_tokens_decoder", {})
        special = {*tokenizer.all_special_ids, *(i for i, token in added.items() if token.special)}
        tokens = tokenizer.convert_ids_to_tokens(list(range(size))) if whole_word else []
        tokens = [token or "" for token in tokens]
        after_space = bytes(token.startswith(_SPACE_MARKS) for token in tokens)
        continues = bytes(token.startswith(_CONTINUATION_MARK) for token in tokens)
        return cls(size, tokenizer.mask_token_id, tuple(sorted(special)), after_space, continues)

    def word_starts(self, has_offsets: bool) -> list[bool]:
        """Returns, for each id, whether that token starts a word whatever its offsets say.

        The list is empty if the offsets alone are to decide.
        """
        uses_spaces = sum(self.after_space) > sum(self.continues)
        if uses_spaces:
            return list(map(bool, self.after_space))
        if has_offsets:
            return []
        if not any(self.continues):
            raise DataError(
                "the tokenizer's vocabulary does not show where words start; for whole_word=True, "
                "tokenize with return_offsets_mapping=True"
            )
        return [not continues for continues in self.continues]


class Seeds(Picklable):
    """Draws a seed for each batch. Seeds differ by batch, epoch, `DataLoader` worker and rank."""

    _pickled = Pickled("seeds", "_seed", "_rank", "_drawn")

    def __init__(self, seed: int | None, rank: int | None = None, drawn: int = 0) -> None:
        self._seed, self._rank, self._drawn = seed, rank, drawn
        # Unlike `+= 1`, `itertools.count` is safe between threads.
        self._numbers = itertools.count(drawn)

    def _to_data(self) -> dict[str, Any]:
        # A spawned worker has no process group to ask for its rank.
        return super()._to_data() | {"rank": self._known_rank()}

    def _from_data(self, data: dict[str, Any]) -> None:
        Seeds.__init__(self, **data)

    def _known_rank(self) -> int | None:
        distributed = initialized_distributed()
        return int(distributed.get_rank()) if distributed else self._rank

    def _data_rank(self) -> int:
        ranks = (loader_rank.get(), self._known_rank(), os.environ.get("RANK", 0))
        return int(next(rank for rank in ranks if rank is not None))

    def draw(self, by_rank: bool) -> int:
        import torch

        rank = self._data_rank() if by_rank else 0
        if self._seed is None:
            return _native.mix([int(torch.randint(2**62, ())), rank])
        # Workers start from the same count each epoch, but torch seeds them anew.
        worker = torch.utils.data.get_worker_info()
        number = next(self._numbers)
        self._drawn = number + 1
        return _native.mix([self._seed, rank, worker.seed if worker else 0, number])
