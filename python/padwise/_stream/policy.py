"""The behaviours that decide the order of an epoch, and depend on the version of a loader state."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from padwise._collate.collator import token_costs
from padwise._collate.cost import TokenCosts
from padwise._data import huggingface
from padwise._data.view import View


@dataclass(frozen=True)
class Policy:
    """The rules by which an epoch is ordered. The defaults are the current rules.

    An epoch that is resumed from an older loader state must finish in the order that it began in.
    `padwise._compat.states` has the policy for each such state.
    """

    #: Under `max_tokens`, later epochs are recut into as many batches as the first one has.
    equal_epochs: bool = True
    #: With `batch_size` and `group_by_length`, the ranks get batches of similar cost in each step.
    balanced_steps: bool = True
    #: Without `max_tokens`, the ranks' shares of a stream are equal in rows, and not in bytes.
    shares_by_rows: bool = True
    #: Shares that are not cut by counted rows are spread over all the data, and not one interval.
    spreads_shares: bool = True
    #: An `IterableDataset` that chooses rows by position is read just as iterating it would.
    keeps_splits: bool = True
    #: Over a few long parts, the default buffer of `Stream.shuffle` is limited in bytes alone.
    mixes_long_parts: bool = True
    #: The default buffer of `Stream.shuffle` is limited in bytes as well as in rows.
    limits_shuffle_bytes: bool = True
    #: The state of a stream records the collator's options that decide what a row costs.
    records_widths: bool = True
    #: Without `length_columns`, `max_tokens` counts every token column, and not only the main one.
    counts_all_columns: bool = True
    #: Chats take tools and variables from the usual columns, and ShareGPT's roles are renamed.
    infers_chats: bool = True
    #: A mix refuses a `size` over streams that are shares already.
    checks_size_of_mix: bool = True
    #: A mix does not take the padding that rows are stored with for tokens.
    minds_padding: bool = True
    #: Returns what the rows of a view count against `max_tokens`. See `token_costs`.
    costs: Callable[[object, View, Sequence[str] | None], TokenCosts] = token_costs
    #: Returns a row of a view, for the checksum by which a state recognizes its data.
    read_row: Callable[[View, int], dict[str, Any]] = lambda view, position: view.row(position)
    #: Returns into how many shards an `IterableDataset` is cut, for a number of shares.
    iterable_shards: Callable[[Any, int], int] = huggingface.shards_to_read


CURRENT = Policy()
