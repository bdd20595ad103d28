"""The checks that a recipe makes of each batch, and their messages.

A batch that may be wrong is refused. One that is right, but wastes work, gets a warning.
"""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from padwise._collate.builder import Group
from padwise._collate.options import CollateOptions, setting
from padwise._collate.recipe import Recipe
from padwise._collate.spec import Change, Effect, Excuse
from padwise._data.view import View
from padwise._errors import DataError
from padwise._schema.names import (
    ATTENTION_MASK,
    INPUT_IDS,
    INPUT_VALUES,
    LABELS,
    LOSS_MASK,
    POSITION_IDS,
    SEQ_LENGTHS,
    TARGET_MASKS,
    WORD_IDS,
    may_mark_documents,
    may_mark_targets,
)
from padwise._schema.roles import Column, Columns
from padwise._schema.types import Path

_NO_TARGET = (
    "a batch has no target at all, so the model learns nothing from it, and its loss may be NaN; "
)
NO_CAUSAL_TARGET = _NO_TARGET + (
    "its labels are all -100, or a mask such as assistant_masks is all 0. "
    "padwise.show(batch, tokenizer) shows them; tokenize_chat() makes such a mask for any template"
)
NO_MASKED_TARGET = _NO_TARGET + "use larger batches, or a higher probability in MaskedLM"


def cut_targets(name: str) -> str:
    return (
        f"truncation left a row with no target in {name!r}, so it adds nothing to the loss; "
        "raise max_length, or try the other truncation_side"
    )


def rounding(name: str) -> str:
    return (
        f"column {name!r} holds whole numbers, such as times or ids, that float32 would change; "
        'float_dtype="float64" keeps them'
    )


def _guessed(name: str) -> str:
    return (
        f"column {name!r} has no known role, and the options for text would change it, or move or "
        f'cut the tokens that it may belong to; say what it is: roles={{{name!r}: "per_token"}}, '
        'or "features", "concat", "labels" or "tokens"'
    )


def _multi_hot(name: str) -> str:
    return (
        f"column {name!r} looks like multi-hot classes, but would be widened or cut like the "
        f"labels of tokens; stack=[{name!r}] leaves it as it is, and "
        f'roles={{{name!r}: "labels"}} says that they are token labels'
    )


def _ignored_mask(column: Column) -> str:
    return (
        f"column {column.name!r} needs padding, but models ignore a mask named {column.mask!r}; "
        f"pass mask_names={{{column.name!r}: {ATTENTION_MASK!r}}}, or None there if yours takes no "
        "mask"
    )


def shifted(name: str) -> str:
    return (
        f"column {name!r} holds each next token, so it is shifted already, and a model would "
        "shift it again; leave it out with columns=[...], or for a loss that does not shift, leave "
        "out the objective"
    )


def numbered_mask(name: str) -> str:
    return (
        f"column {name!r} seems to number packed documents, which models would take for one; give "
        f"their lengths in a {SEQ_LENGTHS!r} column and leave it out, or if your model reads such "
        f'a mask, pass roles={{{name!r}: "per_token"}}'
    )


def kept_padding(name: str) -> str:
    return (
        f"column {name!r} is stored with padding at one end, so truncating the other would cut "
        "tokens and keep the padding; tokenize without padding, or pass the other truncation_side"
    )


def unmasked_padding(column: Column) -> str:
    return (
        f"column {column.name!r} is stored with padding that nothing marks, so it would count as "
        f"{column.role}; tokenize without padding, or if that is no padding, pass "
        f'roles={{{column.name!r}: "{column.role}"}}'
    )


def unknown_first_position(name: str) -> str:
    return (
        f"column {name!r} has a tokenizer of RoBERTa's kind, so it is not known where positions "
        "start; pass position_ids_start=2 for RoBERTa, XLM-R, MPNet or ESM, and 0 for a BERT"
    )


def check_misfits(names: Collection[str], recipe: Recipe, view: View) -> None:
    """Refuses word ids that hold nulls, if they are among the columns `names`.

    `names` are columns that turned out not to have the lengths of their tokens. Such word ids are
    padded as a text of their own, so a None in them would not become -1.
    """
    for column in recipe.columns:
        is_word_ids = column.name in names and column.key[-1] == WORD_IDS
        if is_word_ids and view.stored(column.leaf).has_nulls:
            raise DataError(
                f"column {column.name!r} does not have one value for each token in every row, so "
                f"its nulls would be padded like text, and not with -1; mend those rows, or pass "
                f"pad_value={{{column.name!r}: -1}}"
            )


def check_foreign_names(options: CollateOptions, columns: Columns) -> None:
    """Refuses a column that may say, in another trainer's words, what a batch must not ignore.

    Each is let through where the data also says the same under a name that is known.
    """
    names = {key[-1] for key in columns}
    lacks_targets = options.objective == "causal" and names.isdisjoint([LABELS, *TARGET_MASKS])
    lacks_boundaries = INPUT_IDS in names and names.isdisjoint([SEQ_LENGTHS, POSITION_IDS])
    for column in columns.values():
        name = column.name
        if column.basis == "option" or not (column.leaf.is_numeric and column.leaf.depth == 1):
            continue
        if lacks_targets and may_mark_targets(name):
            raise DataError(
                f"column {name!r} may say which tokens are targets, but the objective would ignore "
                f"it; rename it {LOSS_MASK!r} if it is 1 at the targets, or else pass "
                f'roles={{{name!r}: "per_token"}}'
            )
        if lacks_boundaries and may_mark_documents(name):
            raise DataError(
                f"column {name!r} may mark packed documents, which would attend to each other; "
                f"give their lengths in a {SEQ_LENGTHS!r} column in its place, or else pass "
                f'roles={{{name!r}: "features"}}'
            )


class Placed(NamedTuple):
    """A column, with the group that reads it and its number among that group's inputs.

    `lead` is the column that decides the grid of the group.
    """

    column: Column
    lead: Column
    group: Group
    input: int


def add_checks(options: CollateOptions, placed: Mapping[Path, Placed]) -> None:
    """Adds to each column's group the checks that apply to that column."""
    checks = _Checks(options, list(placed.values()))
    for own in placed.values():
        checks.check_guess(own)
        checks.check_multi_hot(own)
        checks.check_audio_mask(own)


class _Checks:
    """Decides which checks a column needs. In each method, `own` is the column to check."""

    def __init__(self, options: CollateOptions, placed: list[Placed]) -> None:
        self._options, self._placed = options, placed
        self._roles = {member.column.role for member in placed}
        self._texts = [member for member in placed if member.column.is_text]

    def check_guess(self, own: Placed) -> None:
        """Adds a check for whether the text options changed a column whose role is uncertain."""
        column = own.column
        is_mask = column.role == "mask"
        # Labels with more axes than any text would be padded along the wrong one.
        depths = [text.column.token_depth for text in self._texts]
        is_deep = column.role == "labels" and column.token_depth > max(depths, default=0)
        is_deep &= column.basis != "option" and bool(depths or "features" in self._roles)
        if not (column.basis == "guess" or is_mask or is_deep):
            return
        effects: list[Effect] = [*self._text_effects(own), "slipped"]
        if not self._texts:
            # No column is known to be text. With labels and no token column, as for audio beside
            # its transcript, the options may be meant for this column. So only a cut is reported,
            # unless a `features` column shows that the options are meant for the labels.
            if "tokens" in self._roles or "labels" not in self._roles:
                return
            if not ((is_mask or is_deep) and "features" in self._roles):
                effects = [effect for effect in effects if effect == "cut"]
        if is_mask:
            owners = [other for other in self._placed if other.column.role in ("tokens", "labels")]
            self._add(own, effects, owners, "aligned", _guessed(column.name))
        else:
            is_flags = column.is_labels and column.leaf.kind == "bool"
            message = _multi_hot if is_flags else _guessed
            self._add(own, effects, self._texts, None, message(column.name))

    def check_multi_hot(self, own: Placed) -> None:
        """Adds a check for labels that were cut or widened but look like multi-hot classes."""
        column = own.column
        if column.role == "labels" and column.basis != "option" and column.leaf.depth == 1:
            effects: list[Effect] = [
                effect for effect in self._text_effects(own) if effect in ("cut", "widened")
            ]
            texts = [other for other in self._placed if other.column.role == "tokens"]
            self._add(own, effects, texts, "not_multi_hot", _multi_hot(column.name))

    def check_audio_mask(self, own: Placed) -> None:
        """Adds a check for `input_values` that were padded under a mask that models ignore."""
        column = own.column
        if column.key[-1] != INPUT_VALUES or not column.mask:
            return
        stored = (*column.key[:-1], ATTENTION_MASK)
        has_stored = any(
            other.column.key == stored and not other.column.ids for other in self._placed
        )
        if not has_stored and setting(self._options.mask_names, column, "") == "":
            self._add(own, ["padded"], [], None, _ignored_mask(column))

    def _text_effects(self, own: Placed) -> list[Effect]:
        """Returns the effects that the general text options can have on a column.

        An option that names the column, such as `max_length={"x": 8}`, does not count.
        """
        options, column = self._options, own.column
        if not column.is_padded:
            return []
        limit = setting(options.max_lengths, own.lead, None)
        multiple = options.pad_to_multiple_of or 1
        if options.to_max_length and limit is not None:
            widens = limit % multiple != 0
        else:
            widens = multiple > 1 or (options.to_max_length and options.max_length is not None)
        has_own_pad = setting(options.pad_values, column, None) is not None
        possible: dict[Effect, object] = {
            "padded": column.role == "tokens" and options.pad_id and not has_own_pad,
            "cut": options.truncation and limit is None and options.max_length,
            "widened": widens,
            "moved": not options.pack_rows
            and (options.padding_free or options.padding_side == "left"),
        }
        return [effect for effect, is_possible in possible.items() if is_possible]

    def _add(
        self,
        own: Placed,
        effects: list[Effect],
        texts: list[Placed],
        unless: Excuse | None,
        message: str,
    ) -> None:
        """Adds a check that raises `message` if any of `effects` happens to the column `own`.

        `texts` are the columns that `own` may belong to. `unless` names a condition under which the
        batch is let through.
        """
        if effects:
            groups = list(dict.fromkeys(text.group.number for text in texts))
            change = Change(input=own.input, effects=effects, texts=groups, unless=unless)
            own.group.refuse({"change": change}, message)
