"""Chooses the remedy that an error about a row suggests.

The choice depends on all the columns, since an option that helps one could damage another.
"""

from collections.abc import Sequence

from padwise._data.view import View
from padwise._errors import RowError
from padwise._schema.names import SEQ_LENGTHS, TARGET_MASKS
from padwise._schema.roles import Column


def remedy_for(error: RowError, columns: Sequence[Column], view: View) -> str | None:
    """Returns the remedy to append to the message of `error`, or None if there is none.

    `columns` are all the columns that were read as numbers. For a converted collator it is empty.
    """
    column = next((candidate for candidate in columns if candidate.name == error.column), None)
    if column is None:
        return None
    others = [candidate for candidate in columns if candidate is not column]
    match error.kind:
        case "null":
            return _for_null(column, others, view)
        case "too long":
            return _for_length(column, others)
        case "ragged":
            return _for_ragged(column)
        case "misaligned":
            return _for_misaligned(column)
        case "restart" | "tangled":
            return (
                f"list the lengths of all documents in a {SEQ_LENGTHS!r} column, or pass "
                f"{_role(column, 'per_token')} if the positions mark none"
            )
    return None


def _role(column: Column, role: str) -> str:
    return f'roles={{{column.name!r}: "{role}"}}'


def _for_null(column: Column, others: Sequence[Column], view: View) -> str:
    if column.companion in TARGET_MASKS:
        return (
            "if all tokens of such rows are targets, fill their masks with ones, or open those "
            "rows without the column and join the two with padwise.Dataset([...])"
        )
    holding = (
        other for other in others if other.null is None and view.stored(other.leaf).has_nulls
    )
    if other := next(holding, None):
        return f"fill the nulls, or filter such rows out. Column {other.name!r} has some too"
    advice = 'nulls="pad" treats nulls as padding'
    if column.role == "tokens" and column.basis == "guess":
        return f"{advice}, and pad_value={{{column.name!r}: ...}} says with what"
    return advice


def _for_length(column: Column, others: Sequence[Column]) -> str:
    """Returns the remedy for a row that is too long.

    Truncation is suggested only if it would not also cut a column whose role is a guess.
    """
    if column.role == "features":
        return "raise its max_length"
    guessed = [
        candidate
        for candidate in (column, *others)
        if candidate.basis == "guess" and candidate.is_padded
    ]
    if not any(candidate.is_text or candidate.role == "labels" for candidate in (column, *others)):
        # The only token column is the text, whatever its name.
        tokens = [candidate for candidate in guessed if candidate.role == "tokens"]
        guessed = [candidate for candidate in guessed if [candidate] != tokens]
    if not guessed:
        is_plain_labels = column.role == "labels" and column.basis != "option"
        classes = f". Multi-hot classes need stack=[{column.name!r}]" if is_plain_labels else ""
        return f"truncation=True cuts the row{classes}"
    first = guessed[0]
    return (
        f"column {first.name!r} has no known role, so give it one before you truncate: "
        f'{_role(first, "features")} leaves it whole, and "per_token" or "tokens" cuts it as text'
    )


def _for_ragged(column: Column) -> str | None:
    if column.role not in ("stacked", "concat") or column.basis == "option":
        return None
    return f"{_role(column, 'labels' if column.is_labels else 'features')} pads them"


def _for_misaligned(column: Column) -> str:
    if column.token_depth and not column.companion:
        return f"{_role(column, 'per_token')} takes its further axes for features"
    if column.basis == "guess":
        return f"{_role(column, 'features')} pads it by itself"
    if column.role == "labels" and column.basis != "option":
        return "a row needs one label for each token here; columns=[...] leaves a column out"
    return "columns=[...] leaves a column out"
