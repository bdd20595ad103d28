"""Tells from the paths of a folder's files which split each file is in."""

import functools
import operator
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from padwise._files.filenames import SHARD

#: Each group holds the words that mean the same split.
_WORD = re.compile(
    r"(train(?:ing)?)|(val(?:id(?:ation)?)?|dev)|(test(?:ing)?)|(eval(?:uation)?)|(h[oe]ldout)"
)
_WHOLE_WORD = re.compile(rf"(?P<word>{_WORD.pattern})(data)?(set)?")
_LETTERS = re.compile(r"h[oe]ld[-_ ]out(?![a-z])|[a-z]+", re.IGNORECASE)
_CAMEL_CASE = re.compile(r"DevOps|[Pp]reTrain[a-z]*|[A-Z]?[a-z]+|[A-Z]+(?![a-z])")

#: The names that a path gives to its file's split. Most paths give one or none.
Names = tuple[str, ...]


def splits_of(paths: Sequence[str]) -> list[Names]:
    """Returns the split names in each of `paths`, which are relative to a dataset's folder.

    Words that every path shares do not count if the other words tell splits apart. So
    training_data_train and training_data_test are in "train" and "test". A path with several names,
    such as train_val, is in conflict with itself.
    """
    runs = [_LETTERS.findall(path) for path in paths]
    distinct = {run for own in runs for run in own}
    glued = _glued_words(run.lower() for run in distinct)
    words_in = {run: _words(run) or glued.get(run.lower(), []) for run in distinct}
    words = [[word for run in own for word in words_in[run]] for own in runs]
    if any(words):
        shared = functools.reduce(operator.and_, map(Counter, filter(None, words)))
        unshared = [_without(own, shared) for own in words]
        if len({tuple(own) for own in unshared if own}) > 1:
            words = unshared
    return [_names(path, own, words_in) for path, own in zip(paths, words, strict=True)]


def _words(letters: str) -> list[str]:
    """Returns the split words in a run of letters, such as "test" for testset or MyTestData."""
    for pieces in ([re.sub("[-_ ]", "", letters)], _CAMEL_CASE.findall(letters)):
        matches = (_WHOLE_WORD.fullmatch(piece.lower()) for piece in pieces)
        if words := [match["word"] for match in matches if match]:
            return words
    return []


def _glued_words(runs: Iterable[str]) -> dict[str, list[str]]:
    """Returns the split word in each run of letters that differs from another only in that word.

    One of the two must say "train". So xtest counts beside xtrain, but contest is no split.
    """
    by_rest: dict[tuple[str, str], list[re.Match[str]]] = defaultdict(list)
    for run in set(runs):
        for match in _WORD.finditer(run):
            by_rest[run[: match.start()], run[match.end() :]].append(match)
    groups = (group for group in by_rest.values() if len(group) > 1)
    return {
        match.string: [match[0]]
        for group in groups
        if any(match[1] for match in group)
        for match in group
    }


def _without(words: list[str], shared: Counter[str]) -> list[str]:
    left = list(words)
    for word in shared.elements() if words else ():
        left.remove(word)
    return left


def _names(path: str, words: list[str], words_in: dict[str, list[str]]) -> Names:
    """Returns the first of `words` for each meaning, or the name that a shard of the Hub has."""
    folder, _, base = path.rpartition("/")
    shard = SHARD.match(base)
    if shard and (words or folder == "data") and (stem := shard["stem"][:-1]).isidentifier():
        in_folder = [word for run in _LETTERS.findall(folder) for word in words_in[run]]
        in_base = [word for run in _LETTERS.findall(base) for word in words_in[run]]
        if not in_folder or words == in_base:
            # The whole stem names the split, as "train_sft" does in train_sft-00000-of-00002.
            return (stem,)
    by_meaning: dict[int | None, str] = {}
    for match in filter(None, map(_WORD.fullmatch, words)):
        by_meaning.setdefault(match.lastindex, match[0])
    return tuple(by_meaning.values())
